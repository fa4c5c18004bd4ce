"""sort and argsort."""

import math
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from meshfold.engine.op import Op, Operand, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import integer_holding
from meshfold.kernel.fused import local_kernel
from meshfold.kernel.targets.memory import filled
from meshfold.local.grouping import Grouping
from meshfold.local.sort import key_bits, sort_keys, sorted_rows
from meshfold.mesh.algorithms.route import Route, is_short_list, rank_dtype
from meshfold.mesh.algorithms.select import cheapest_rounds, select
from meshfold.mesh.algorithms.whole_rows import WholeRows
from meshfold.mesh.constants import constant
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names, term

_ALONG = "exact splitters and one exchange, or short rows resharded and sent back; stable, and sharded like its input"


@local_kernel
def _row_of(name: Tensor, length: int) -> Tensor:
    return (name.double() / length).to(name.dtype)  # exact below 2**53, and unlike an integer division vectorized


_holding = partial(integer_holding, narrowest=torch.int16)  # names and indices travel


class Sort(Op):
    """Each rank learns which of its elements end up where, and sends each with its index straight there.

    Where finding that out costs more than a second trip, each rank sorts some whole rows instead.
    """

    traceable = False

    def __init__(
        self, indices_only: bool, input: Operand, dim: int = -1, descending: bool = False, stable: bool | None = None
    ) -> None:
        self.operands, self.input, self.dim = (input,), input, input.dim(dim)
        self.descending, self.indices_only = descending, indices_only
        self.saves = Saves(outputs=() if indices_only else (1,))

    def rule(self, dtype: torch.dtype) -> Rule:
        same, along = term(self.input.ndim), dim_names(self.input.dims(self.dim))
        return Rule([same], [same, same], folded=along, ordered=along)

    def prepare(self, context: RankContext) -> None:
        group, dtype, length = context.group(), self.input.dtype, self.input.shape[self.dim]
        largest = context.plan.inputs[0].local_shape((0,) * len(context.coordinate))  # so that all ranks choose alike
        rows = math.prod(largest[: self.dim] + largest[self.dim + 1 :])
        routed = math.prod(largest) * (dtype.itemsize + _holding(rows * length).itemsize)
        by_splitters = cheapest_rounds(group, rows * (group.size - 1), key_bits(dtype), length)[0]
        by_splitters += 3 * group.comm.prices.collective + routed * (group.size - 1) // group.size
        whole = WholeRows(group, (rows, length))
        returned = [_holding(length), *[dtype] * (not self.indices_only)]
        by_whole_rows = whole.cost(dtype) + sum(whole.cost(each, back=True) for each in returned)
        self.reshards = rows >= group.size and by_whole_rows < by_splitters
        self.reshards |= self.input.on_accelerator and is_short_list(self.input.shape, dtype)

    def _cuts(self, context: RankContext, keys: Tensor) -> Tensor:
        """Where this rank's sorted rows divide among the ranks. Equal keys divide by index, which keeps the balance."""
        length, dim = self.input.shape[self.dim], self.dim
        boundaries = constant(accumulate(held.size for held in context.held_by_group(dim)[:-1]), keys.device)
        places = boundaries.clamp(max=length - 1).expand(len(keys), -1)
        splitters, equal_before = select(context.group(), keys, places, length, presorted=True)
        less = torch.searchsorted(keys, splitters)
        equal = torch.searchsorted(keys, splitters, right=True) - less
        everyone = context.group().gather(equal)
        wanted = equal_before + (boundaries - places) - everyone[: context.group().rank].sum(0)
        return less + torch.minimum(wanted.clamp(min=0), equal)

    def _by_whole_rows(self, context: RankContext, rows: Tensor, length: int) -> Tensors:
        trade = WholeRows(context.group(), (len(rows), length))
        whole = trade(rows.detach() if self.indices_only else rows)
        _, order = sorted_rows(sort_keys(whole, self.descending))
        indices = trade(order.to(_holding(length)), back=True)
        return [indices] if self.indices_only else [trade(filled(torch.gather, whole, 1, order), back=True), indices]

    def _by_splitters(self, context: RankContext, rows: Tensor, length: int) -> Tensors:
        keys, order = sorted_rows(sort_keys(rows, self.descending))
        integer = _holding(max(len(rows), 1) * length)
        steps = torch.zeros((len(rows), rows.shape[1] + 1), dtype=rank_dtype(context.group()), device=rows.device)
        if len(rows) and length:
            cuts = self._cuts(context, keys)
            steps.scatter_add_(1, cuts, steps.new_ones(cuts.shape))
        destinations = steps[:, :-1].cumsum(1, dtype=steps.dtype)
        # One number tells both the row and the index.
        starts = torch.arange(len(rows), dtype=integer, device=rows.device)[:, None] * length
        name = order.to(integer, copy=True).add_(starts + context.held(self.dim).run.start)
        values = filled(torch.gather, rows, 1, order)
        values, name = Route(context.group(), destinations.flatten()).send(values.flatten(), name.flatten())

        if len(rows) > 1 and rows.numel():
            by_row = Grouping(_row_of(name, length), len(rows))
            values, name = by_row.apply(values), by_row.apply(name)
        _, order = sorted_rows(sort_keys(values.view(rows.shape), self.descending), runs=context.group().size)
        values, name = (filled(torch.gather, each.view(rows.shape), 1, order) for each in (values, name))
        return [name.sub_(starts)] if self.indices_only else [values, name.sub_(starts)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, sort = inputs[0].movedim(self.dim, -1), self._by_whole_rows if self.reshards else self._by_splitters
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        return [each.reshape(x.shape).movedim(-1, self.dim) for each in sort(context, rows, self.input.shape[self.dim])]


op("sort", sends=_ALONG, sample="torch.OP(ties, stable=True)")(partial(Sort, False))
op("argsort", sends=_ALONG, sample="torch.OP(ties, stable=True)")(partial(Sort, True))
