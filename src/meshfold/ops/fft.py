"""Fourier transforms. They go dim by dim, so a sharded dim can wait, and then trade its shards for another's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from meshfold._torch import dtensor, hook
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import Exit, communicator, layout_of, relayout
from meshfold.engine.dry_run import on_miniatures, shrinking
from meshfold.engine.op import Choice, Op, Operand, Runs, Tensors
from meshfold.engine.registry import REGISTRY, Recipe, op
from meshfold.mesh.algorithms.trade import Trade
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.comm.reshard import move
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Gather, Plan, Split
from meshfold.mesh.plan.rule import BoundRule, Rule, dim_name, dim_names, term

Lengths = Mapping[int, int]  # of the signal along each transformed dim; a half spectrum's dim is the last
Ints = int | Sequence[int] | None


@dataclass(frozen=True)
class Kind:
    is_inverse: bool
    halves_output: bool = False
    halves_input: bool = False

    @property
    def on_full_spectra(self) -> "Kind":
        return Kind(self.is_inverse)

    def __call__(self, x: Tensor, lengths: Lengths, norm: str | None) -> Tensor:
        function = getattr(torch.fft, f"{NAMES[self]}n")
        return cast(Tensor, function(x, list(lengths.values()), list(lengths), norm))


NAMES = {
    Kind(False): "fft",
    Kind(True): "ifft",
    Kind(False, halves_output=True): "rfft",
    Kind(True, halves_output=True): "ihfft",
    Kind(True, halves_input=True): "irfft",
    Kind(False, halves_input=True): "hfft",
}


class OnWholeDims(Op):
    runs = Runs.ON_EMPTY_SHARD

    def __init__(self, input: Operand, sizes: Lengths) -> None:
        self.operands, self.ndim, self.sizes = (input,), input.ndim, sizes

    def rule(self, dtype: torch.dtype) -> Rule:
        names = {dim: f"transformed{dim}" for dim in self.sizes}
        sizes = {names[dim]: size for dim, size in self.sizes.items()}
        return Rule([term(self.ndim)], [term(self.ndim, names)], whole=dim_names(names), sizes=sizes)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return [inputs[0].sum().real.expand(context.output_layout().local_shape(context.coordinate))]


_TRADE = "fft's all-to-all"


def _unchanged(input: Tensor, dim: int, other: int) -> Tensor:
    return input.clone()


@op(_TRADE, dry_run=on_miniatures(_unchanged))
class Traded(Op):
    """The same values, with the shards of `dim` along `other` instead."""

    runs = Runs.ALWAYS

    def __init__(self, input: Operand, dim: int, other: int) -> None:
        self.operands, self.input, self.dim, self.other = (input,), input, dim, other

    def rule(self, dtype: torch.dtype) -> Rule:
        names = term(self.input.ndim, {self.dim: "joined", self.other: "divided"})
        sizes = {"joined": self.input.shape[self.dim], "divided": self.input.shape[self.other]}
        return Rule([term(self.input.ndim)], [names], sizes=sizes, follows={"divided": dim_name(self.other)})

    def plan(
        self, rule: BoundRule, sources: Sequence[Layout], comm: Communicator, dtypes: Sequence[torch.dtype]
    ) -> Choice:
        shardings = map(dtensor.sharding, sources[0].placements)
        roles = tuple(own and Split(dim_name(own[0]), own[1], (dim_name(self.other),)) for own in shardings)
        plan = Plan(rule, tuple(sources), roles, comm.prices)
        return Choice(plan, [plan.output(0, dtypes[0])], ())

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        old, new = context.plan.inputs[0], context.output_layout()
        group = context.group_splitting(dim_name(self.dim))
        are_last = all(cut.mesh_dim < min(group.mesh_dims) and cut.split_factor == 1 for cut in old.cuts[self.other])
        if len(group.mesh_dims) > 1 and are_last:
            return [Trade(group, (old, self.dim), (new, self.other))(inputs[0])]

        def moved(tensors: Tensors, back: bool) -> Tensors:
            return [move(tensors[0], *((new, old) if back else (old, new)), context.comm)]

        return group.carry(moved, inputs)


def _traded(x: Tensor, dim: int, other: int) -> Tensor:
    return cast(Tensor, calls.call(REGISTRY[_TRADE], _unchanged, (x, dim, other), {}))


def _turns(kind: Kind, x: Tensor, dim: int, length: int) -> DTensor:
    """A factor for each place of `dim` and the next, sharded as those are in `x`."""
    mesh, own = cast(DTensor, x).device_mesh, layout_of(x)
    shardings = map(dtensor.sharding, own.placements)
    placements = [
        dtensor.make_shard(each[0] - dim, each[1]) if each and each[0] - dim in (0, 1) else Replicate()
        for each in shardings
    ]
    layout = own.beside(placements, (*x.shape[dim : dim + 2], *[1] * (x.ndim - dim - 2)), x.dtype)
    coordinate = communicator(mesh).coordinate
    steps = torch.outer(*(layout.held(each, coordinate).indices(x.device) for each in (0, 1)))
    angles = steps.double() * ((2 if kind.is_inverse else -2) * math.pi / length)
    local = torch.polar(torch.ones_like(angles), angles).to(x.dtype)
    return Exit(mesh, layout, layout).wrap(local.view(layout.local_shape(coordinate)))


def _gathered(x: Tensor, dim: int, name: str) -> Tensor:
    with hook.unhooked():
        layout, comm = layout_of(x), communicator(cast(DTensor, x).device_mesh)
        cutting = [cut.mesh_dim for cut in layout.cuts[dim]]
        sent = layout.nbytes * (math.prod(comm.shape[m] for m in cutting) - 1)
        gather = Gather(0, cutting[0], sent, f"dim {dim} whole, as its length has no two factors to shard")
        reports.report(reports.describe(f"fft.{name}", [gather], [layout], comm.dim_names))
        placements = [Replicate() if m in cutting else each for m, each in enumerate(layout.settled().placements)]
        return relayout(cast(DTensor, x), layout.placed(placements))


def _fitted(x: Tensor, dim: int, length: int) -> Tensor:
    """Cropped, or padded with zeros."""
    extra = length - x.shape[dim]
    return torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - dim) + [0, extra]) if extra else x


def _in_four_steps(kind: Kind, x: Tensor, dim: int, rows: int, length: int, norm: str | None) -> Tensor:
    """See the dim as a matrix: transform its columns, turn each element by an angle, transform its rows, transpose."""
    x = _fitted(x, dim, length // 2 + 1 if kind.halves_input else length)
    if kind.halves_input:
        mirrored = x.narrow_copy(dim, 1, length - x.shape[dim]).flip(dim)
        x = torch.cat([x, mirrored.conj_physical()], dim)
    shape, transform = x.shape, kind.on_full_spectra
    x = x.reshape(*shape[:dim], rows, length // rows, *shape[dim + 1 :])
    x = transform(_traded(x, dim, dim + 1), {dim: rows}, norm)
    x = transform(_traded(x * _turns(kind, x, dim, length), dim + 1, dim), {dim + 1: length // rows}, norm)
    x = _traded(x.transpose(dim, dim + 1), dim + 1, dim).reshape(shape)
    if kind.halves_output:
        return _fitted(x, dim, length // 2 + 1)
    return (x.real if kind.halves_input else x).clone()


def _dim_by_dim(kind: Kind, lengths: Lengths, norm: str | None, input: Tensor) -> Tensor:
    x, due, halved = input, dict(lengths), list(lengths)[-1]

    def kind_of(dims: Lengths) -> Kind:
        return kind if halved in dims else kind.on_full_spectra

    while due:
        cuts = layout_of(x).cuts
        whole = {dim: length for dim, length in due.items() if not cuts[dim]}
        dim = next(iter(due))
        if kind.halves_output and halved in due:  # that comes first
            dim, whole = halved, whole if halved in whole else {}
        elif kind.halves_input and whole != due:  # and this last
            whole.pop(halved, None)
        if whole:
            x = kind_of(whole)(x, whole, norm)
            due = {dim: length for dim, length in due.items() if dim not in whole}
            continue
        ranks = math.prod(cut.ranks for cut in cuts[dim])
        room = {d: size // math.prod(cut.ranks for cut in cuts[d]) for d, size in enumerate(x.shape) if d != dim}
        other = max(room, key=lambda d: (min(room[d], ranks), d not in due, not cuts[d], room[d]), default=None)
        rows = next(n for n in range(math.isqrt(due[dim]), 0, -1) if not due[dim] % n)
        if other is not None and (room[other] >= ranks or rows <= x.shape[other] > 1):
            x = _traded(x, dim, other)
        elif rows > 1:
            x = _in_four_steps(kind_of({dim: rows}), x, dim, rows, due.pop(dim), norm)
        else:
            x = _gathered(x, dim, NAMES[kind])
    return x


def _listed(given: int | Sequence[int]) -> list[int]:
    return list(given) if isinstance(given, Sequence) else [given]


def lengths_of(kind: Kind, shape: Sequence[int], s: Ints, dim: Ints) -> dict[int, int]:
    count = len(shape) if s is None else len(_listed(s))
    dims = [each % len(shape) for each in (range(-count, 0) if dim is None else _listed(dim))]
    given = dict(zip(dims, [-1] * len(dims) if s is None else _listed(s), strict=True))
    lengths = {dim: shape[dim] if length == -1 else int(length) for dim, length in given.items()}
    if kind.halves_input and given[dims[-1]] == -1:
        lengths[dims[-1]] = 2 * (shape[dims[-1]] - 1)
    return lengths


def _of_any_dims(kind: Kind, input: Operand, s: Ints = None, dim: Ints = None, norm: str | None = None) -> Op | Recipe:
    dims = list(lengths := lengths_of(kind, input.shape, s, dim))
    if input.sharded.intersection(dims):
        return Recipe(lambda input, *args, **kwargs: _dim_by_dim(kind, lengths, norm, input))
    return OnWholeDims(input, lengths | ({dims[-1]: lengths[dims[-1]] // 2 + 1} if kind.halves_output else {}))


def _of_two_dims(kind: Kind, input: Operand, s: Ints = None, dim: Ints = (-2, -1), norm: str | None = None) -> Any:
    return _of_any_dims(kind, input, s, dim, norm)


def _of_one_dim(kind: Kind, input: Operand, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    return _of_any_dims(kind, input, n, dim, norm)


def _short(lengths: Ints, _: Mapping[int, int]) -> Ints:
    if isinstance(lengths, Sequence):
        return [min(each, 4) for each in lengths]
    return lengths and min(lengths, 4)


_ALONG = "an all-to-all that shards another dim instead, or three for a lone vector, whose length must not be prime"
_SHORT = shrinking(n=_short, s=_short)
for _kind, _name in NAMES.items():
    for _suffix, _decide in {"": _of_one_dim, "2": _of_two_dims, "n": _of_any_dims}.items():
        _sample = f"torch.fft.{_name}{_suffix}(x)"
        op(f"fft_{_name}{_suffix}", sends=_ALONG, sample=_sample, dry_run=_SHORT)(partial(_decide, _kind))


def _norm(normalization: int, is_inverse: bool) -> str:
    """ATen counts how many times it divides by the root of the length."""
    return ("backward", "ortho", "forward")[2 - normalization if is_inverse else normalization]


@op("_fft_c2c")
def _complex_to_complex(input: Operand, dim: Sequence[int], normalization: int, forward: bool) -> Op | Recipe:
    return _of_any_dims(Kind(not forward), input, None, dim, _norm(normalization, not forward))


@op("_fft_r2c")
def _real_to_complex(input: Operand, dim: Sequence[int], normalization: int, onesided: bool) -> Op | Recipe:
    return _of_any_dims(Kind(False, halves_output=onesided), input, None, dim, _norm(normalization, False))


def _try_to_real(input: Tensor, dim: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    return torch.fft.irfftn(input, [2] * len(dim), dim)


@op("_fft_c2r", dry_run=on_miniatures(_try_to_real))
def _complex_to_real(input: Operand, dim: Sequence[int], normalization: int, last_dim_size: int) -> Op | Recipe:
    lengths = [*[-1] * (len(dim) - 1), last_dim_size]
    return _of_any_dims(Kind(True, halves_input=True), input, lengths, dim, _norm(normalization, True))


def _shifted(direction: int, input: Tensor, dim: Ints = None) -> Tensor:
    dims = list(range(input.ndim)) if dim is None else _listed(dim)
    return input.roll([direction * (input.size(each) // 2) for each in dims], dims)


op("fft_fftshift", sends="as roll", sample="torch.fft.fftshift(x)")(Recipe(partial(_shifted, 1)))
op("fft_ifftshift", sends="as roll", sample="torch.fft.ifftshift(x)")(Recipe(partial(_shifted, -1)))
