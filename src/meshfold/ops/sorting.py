"""sort and argsort."""

import math
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from meshfold.kernel.fused import local_kernel
from meshfold.kernel.grouping import Grouping
from meshfold.kernel.memory import filled
from meshfold.kernel.ordering import sort_keys, sorted_rows
from meshfold.mesh.route import Route, rank_dtype
from meshfold.mesh.rule import Rule, dim_names, term
from meshfold.mesh.select import select
from meshfold.mesh.site import Site
from meshfold.ops.op import Op, Operand, Tensors, owns

_ALONG = "exact splitters, then one exchange; the result is stable and stays sharded"


@local_kernel
def _row_of(name: Tensor, length: int) -> Tensor:
    return torch.div(name, length, rounding_mode="trunc")


class Sort(Op):
    """Each rank learns which of its elements end up where, and sends each with its index straight there."""

    def __init__(
        self, indices_only: bool, input: Operand, dim: int = -1, descending: bool = False, stable: bool | None = None
    ) -> None:
        self.operands, self.input, self.dim = (input,), input, input.dim(dim)
        self.descending, self.indices_only = descending, indices_only
        self.reads_outputs = () if indices_only else (1,)

    def rule(self, dtype: torch.dtype) -> Rule:
        same, along = term(self.input.ndim), dim_names(self.input.dims(self.dim))
        return Rule(f"{same} -> {same}, {same}", folded=along, ordered=along)

    def _cuts(self, site: Site, keys: Tensor) -> Tensor:
        """Where this rank's sorted rows divide among the ranks. Equal keys divide by index, which keeps the balance."""
        length, dim = self.input.shape[self.dim], self.dim
        boundaries = torch.tensor([*accumulate(span.size for span in site.spans(dim))][:-1], device=keys.device)
        places = boundaries.clamp(max=length - 1).expand(len(keys), -1)
        splitters, equal_before = select(site.group(), keys, places, length, presorted=True)
        less = torch.searchsorted(keys, splitters)
        equal = torch.searchsorted(keys, splitters, right=True) - less
        everyone = site.group().gather(equal)
        wanted = equal_before + (boundaries - places) - everyone[: site.group().rank].sum(0)
        return less + torch.minimum(wanted.clamp(min=0), equal)

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        x, length = inputs[0].movedim(self.dim, -1), self.input.shape[self.dim]
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        keys, order = sorted_rows(sort_keys(rows, self.descending))
        integer = torch.int32 if len(rows) * length < 2**31 else torch.int64
        steps = torch.zeros((len(rows), rows.shape[1] + 1), dtype=rank_dtype(site.group()), device=x.device)
        if len(rows) and length:
            cuts = self._cuts(site, keys)
            steps.scatter_add_(1, cuts, steps.new_ones(cuts.shape))
        destinations = steps[:, :-1].cumsum(1, dtype=steps.dtype)
        # One number tells both the row and the index.
        starts = torch.arange(len(rows), dtype=integer, device=x.device)[:, None] * length
        name = order.to(integer).add_(starts + site.span(self.dim).run.start)
        values = filled(torch.gather, rows, 1, order)
        values, name = Route(site.group(), destinations.flatten()).send(values.flatten(), name.flatten())

        if len(rows) > 1 and rows.numel():
            by_row = Grouping(_row_of(name, length), len(rows))
            values, name = by_row.apply(values), by_row.apply(name)
        _, order = sorted_rows(sort_keys(values.view(rows.shape), self.descending))
        values, name = (filled(torch.gather, each.view(rows.shape), 1, order) for each in (values, name))
        values, indices = (each.view(x.shape).movedim(-1, self.dim) for each in (values, name.sub_(starts)))
        return [indices] if self.indices_only else [values, indices]


owns("sort", along=_ALONG, eager=True)(partial(Sort, False))
owns("argsort", along=_ALONG, eager=True)(partial(Sort, True))
