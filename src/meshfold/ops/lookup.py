"""Read and write by global index, each rank in its own range; and gather."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.folds import Owned
from meshfold.mesh.layout import Layout
from meshfold.mesh.rule import Rule, dim_name, term
from meshfold.mesh.site import Site
from meshfold.mesh.span import Span
from meshfold.ops.op import Gradients, Op, Operand, Saved, Tensors, owns


def read_owned(x: Tensor, dim: int, span: Span, index: Tensor) -> Tensor:
    """`gather` by global index, with zeros for what other ranks hold: the state of an `Owned` fold."""
    if span.size == 0:
        return x.new_zeros(index.shape)
    local, owned = span.to_local(index)
    return x.gather(dim, local).masked_fill(~owned, 0)


def add_owned(values: Tensor, dim: int, span: Span, index: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of `read_owned`: zeros of `shape`, plus the values whose index this rank holds."""
    local, owned = span.to_local(index)
    values = values.masked_fill(~owned, 0)
    if span.size == 0:
        return values.sum(dim, keepdim=True).expand(shape)  # stays in the graph, as on the other ranks
    return values.new_zeros(shape).scatter_add_(dim, local, values)


@owns("gather", along="one number for each index")
class GatherOp(Op):
    """Sends one number for each index. The gradient stays sharded, and sends nothing."""

    reads_inputs = (1,)

    def __init__(self, input: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> None:
        if sparse_grad and input.needs_gradient:
            raise NotImplementedError("gather of a DTensor needs sparse_grad=False: DTensors cannot be sparse")
        self.operands, self.input, self.index, self.dim = (input, index), input, index, input.dim(dim)
        # PyTorch checks little of an empty index, and takes a 0-d tensor for one of length 1.
        self.aligned = input.ndim == index.ndim > 0 and 0 not in index.shape
        # An index may be shorter than the input on other dims too. It then reads the start of them.
        self.cropped = [
            d for d in range(input.ndim) if self.aligned and d != self.dim and input.shape[d] != index.shape[d]
        ]

    def rule(self, dtype: torch.dtype) -> Rule:
        if not self.aligned:
            names = frozenset(term(self.input.ndim).split())
            index = " ".join(f"i{d}" for d in range(self.index.ndim))
            return Rule(f"{term(self.input.ndim)}, {index} -> {index}", whole=names)
        own = {d: f"i{d}" for d in (self.dim, *self.cropped)}
        index = term(self.index.ndim, own)
        return Rule(
            f"{term(self.input.ndim)}, {index} -> {index}",
            folded=frozenset(map(dim_name, own)),
            indexed=frozenset(own[d] for d in self.cropped),
            linear=frozenset({0}),
            state_bytes=dtype.itemsize,
        )

    def validate(self, site: Site, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        (index, layout), size = inputs[1], self.input.shape[self.dim] if self.input.ndim else 1
        message = f"is out of bounds for dimension {self.dim} with size {size}"
        site.note_faults(
            index, (index < 0) | (index >= size), layout, lambda bad: RuntimeError(f"index {bad} {message}")
        )

    def _crop_index(self, site: Site, dim: int, shape: Sequence[int], device: torch.device) -> Tensor:
        wanted = site.span(dim, operand=1).indices(device)
        return wanted.view([-1 if d == dim else 1 for d in range(len(shape))]).expand(shape)

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        x, index = inputs
        for dim in self.cropped:
            shape = (*x.shape[:dim], index.shape[dim], *x.shape[dim + 1 :])
            x = read_owned(x, dim, site.span(dim), self._crop_index(site, dim, shape, x.device))
        return site.merge(Owned(x.dtype), (read_owned(x, self.dim, site.span(self.dim), index),))

    def backward(self, site: Site, saved: Saved, *gradients: Tensor) -> Gradients:
        gradient = gradients[0]
        for dim in (self.dim, *self.cropped):
            index = saved.inputs[1] if dim == self.dim else self._crop_index(site, dim, gradient.shape, gradient.device)
            shape = (*gradient.shape[:dim], site.span(dim).size, *gradient.shape[dim + 1 :])
            gradient = add_owned(gradient, dim, site.span(dim), index, shape)
        return [gradient]
