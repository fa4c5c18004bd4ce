"""Place the results of an op that needs no other rank, by arithmetic on sizes and strides.

DTensor takes milliseconds to find a sharding for each new shape, and real data brings a new length at every step. But
most of a model's ops leave each element on its rank, whatever the length. Of `x` as `[1, n, 64]` and `Shard(1)`:

    x * weight            is Shard(1), since the op is elementwise
    x.transpose(0, 1)     is Shard(0), since the view leaves that dim as it is
    x.mean(-1)            is Shard(1), since the op's declaration says so

Each answer is a function of the call alone, so ranks agree whatever they have cached. What calls at different lengths
share is decided on their miniatures, and cached under those very miniatures. It never sees a real size.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from meshfold._cache import BoundedCache
from meshfold._torch import compat, dispatch, dtensor
from meshfold._torch.proposal import Placed, Proposal, Sharding
from meshfold.dtensor import keys
from meshfold.dtensor.boundary import communicator, layout_of
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.dtensor.views.reshape import keeps_elements, nearest_layout
from meshfold.engine import arguments
from meshfold.engine.dry_run import small_sizes
from meshfold.engine.nesting import Nesting, inner_first, nested, nesting_of
from meshfold.folds import Dims
from meshfold.kernel.ir.strides import dense_strides, row_major
from meshfold.mesh.layout import Layout, shard_lengths

Term = Sequence[Any]  # a label for each dim of a tensor
Placements = tuple[Placement, ...]

_PRODUCTS = {"mm": "mk kn mn", "bmm": "bmk bkn bmn", "addmm": "mn mk kn mn", "baddbmm": "bmn bmk bkn bmn"}
_COPIES = frozenset({"_to_copy", "clone", "copy", "fill", "zero", "empty_like", "full_like", "ones_like", "zeros_like"})
_RESHAPES = frozenset({"view", "_unsafe_view"})
_VIEWS_OF_DIMS = frozenset(
    {"alias", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze"}
    | {"select", "slice", "split", "split_with_sizes", "unbind"}
)


class _Miniature(NamedTuple):
    """A small tensor whose sizes and strides compare with each other as those of a real one do."""

    placements: Placements
    shape: tuple[int, ...]
    nesting: Nesting
    dtype: torch.dtype

    def make(self) -> Tensor:
        return nested(torch.ones, self.shape, self.nesting, dtype=self.dtype, device="cpu")


class _Result(NamedTuple):
    shape: tuple[int, ...]  # in miniature
    order: Dims  # of its dims in memory, from the outermost
    dtype: torch.dtype

    def placed(self, placements: Placements, real_sizes: Sequence[int]) -> Placed:
        shape = tuple([real_sizes[size] for size in self.shape])
        return Placed(placements, shape, dense_strides(shape, self.order), self.dtype)


class _Decision(NamedTuple):
    """It serves all calls with the same miniatures."""

    results: Sequence[_Result] = ()  # none if the call needs another way
    placements: Placements = ()
    inputs: Sequence[Placements] = ()  # in which the op needs its operands, unless it takes all as they are


_Decide = Callable[[Proposal, Sequence[_Miniature]], _Decision]
_decisions: BoundedCache[_Decision] = keys.plan_cache(1024)


def _decided(decide: _Decide, call: Proposal, operands: Sequence[Placed]) -> tuple[_Decision, Sequence[int]]:
    """Also gives the real size for each size in miniature."""
    small, miniatures = small_sizes([x.shape for x in operands]), []
    for x in operands:
        if (nesting := nesting_of(x.shape, x.strides)) is None:
            return _Decision(), ()
        miniatures.append(_Miniature(x.placements, tuple(map(small.__getitem__, x.shape)), nesting, x.dtype))
    key = keys.without_tensors((decide, call.op, torch.get_default_dtype(), *miniatures), call.args, call.kwargs)
    return _decisions.get(key) or _decisions.store(key, decide(call, miniatures)), [*small]


def _rehearse(call: Proposal, miniatures: Sequence[_Miniature]) -> list[Tensor]:
    """Nothing if the op raises, or gives anything but dense tensors. The other ways then deal with that."""
    try:
        with dispatch.unobserved(), dispatch.below_autograd(), warnings.catch_warnings(action="ignore"):
            args, kwargs = arguments.replaced(call.args, call.kwargs, [each.make() for each in miniatures])
            kwargs |= {name: None for name in ("device", "pin_memory") if name in kwargs}
            returned = call.op(*args, **kwargs)
            results = list(returned) if isinstance(returned, tuple) else [returned]
            return results if dispatch.mutates(call.op) or all(map(dispatch.is_dense, results)) else []
    except Exception:
        return []


def _described(x: Tensor) -> _Result:
    return _Result(x.shape, tuple(-negated for *_, negated in reversed(inner_first(x.shape, x.stride()))), x.dtype)


def _terms(name: str, operands: Sequence[_Miniature]) -> Sequence[Term]:
    """Those of the operands, and then that of the result."""
    if name not in _PRODUCTS:
        terms = [range(-len(x.shape), 0) for x in operands]
        return [*terms, max(terms, key=len)]
    first, *others = _PRODUCTS[name].split()
    return [first[len(first) - len(operands[0].shape) :], *others]  # A bias broadcasts.


def _split_labels(call: Proposal, operands: Sequence[_Miniature]) -> _Decision:
    """Each mesh dim splits one label, in all operands that have it. A result without that label is `Partial`."""
    if len(results := _rehearse(call, operands)) != 1:
        return _Decision()
    *terms, output = _terms(dispatch.op_name(call.op), operands)
    inputs, placements = [list(x.placements) for x in operands], list(operands[0].placements)
    for mesh_dim, column in enumerate(zip(*inputs, strict=True)):
        shardings = zip(terms, map(dtensor.sharding, column), strict=True)
        if not (splits := {(term[own[0]], own[1]) for term, own in shardings if own}):
            continue
        (label, factor), *others = splits
        if others or (label not in output and not all(label in term for term in terms)):
            return _Decision()
        placements[mesh_dim] = dtensor.make_shard(output.index(label), factor) if label in output else Partial()
        for x, term, wanted in zip(operands, terms, inputs, strict=True):
            if type(wanted[mesh_dim]) is Replicate and label in term and x.shape[dim := term.index(label)] > 1:
                # A rank can cut its part from a whole dim, but that of a shard could lie on another rank.
                if factor > 1 or label not in output or any(getattr(each, "dim", -1) == dim for each in x.placements):
                    return _Decision()
                wanted[mesh_dim] = Shard(dim)
    stays = inputs == [list(x.placements) for x in operands]
    return _Decision([_described(results[0])], tuple(placements), () if stays else [*map(tuple, inputs)])


def _by_labels(call: Proposal, operands: Sequence[Placed]) -> Sharding | None:
    """For an elementwise op or a product."""
    decision, sizes = _decided(_split_labels, call, operands)
    if not decision.results:
        return None
    if not dispatch.mutates(call.op):
        return call.sharding([decision.results[0].placed(decision.placements, sizes)], decision.inputs)
    keeps_target = isinstance(call.args[0], DTensor) and operands[0].placements == decision.placements
    return call.sharding(operands[:1], decision.inputs) if keeps_target else None


def _on_meta(op: dispatch.Overload, call: Proposal, x: Placed, strides: Sequence[int]) -> Sequence[Tensor]:
    """Nothing if the op raises. The other ways then report that."""
    try:
        with dispatch.unobserved():
            meta = torch.empty_strided(x.shape, strides, dtype=x.dtype, device="meta")
            found = op(meta, *call.args[1:], **call.kwargs)
            return found if isinstance(found, list) else [found]
    except (RuntimeError, IndexError, ValueError):
        return []


def _viewed(x: Placed, result: Tensor, place_of: Callable[[int], int | None]) -> Placed | None:
    """`place_of` finds a sharded dim of `x` in the result, if it has come through whole."""
    placements = list(x.placements)
    for mesh_dim, own in enumerate(map(dtensor.sharding, x.placements)):
        if own and (dim := place_of(own[0])) != own[0]:
            if dim is None:
                return None
            placements[mesh_dim] = dtensor.make_shard(dim, own[1])
    return Placed(tuple(placements), result.shape, result.stride(), result.dtype) if result.numel() else None


def _resized(call: Proposal, result: Placed) -> Sharding:
    """For a view whose argument is the shape of its result. Each rank gives that of its shard."""
    comm = communicator(call.args[0].device_mesh)
    layout = Layout(comm.shape, result.placements, tuple(result.shape), result.dtype)
    return call.sharding([result], sizes=layout.local_shape(comm.coordinate) if any(layout.cuts) else None)


def _view_of_dims(call: Proposal, operands: Sequence[Placed]) -> Sharding | None:
    """For a view that only adds, drops, reorders or cuts dims. Each sharded dim must come through it whole."""
    x, name, outputs = operands[0], dispatch.op_name(call.op), []
    # A sharded dim is recognised in the results by a stride that no other dim has.
    sharded = {own[0] for own in map(dtensor.sharding, x.placements) if own}
    marked = _on_meta(call.op, call, x, [dim + 1 if dim in sharded else 0 for dim in range(len(x.shape))])
    for result, marks in zip(_on_meta(call.op, call, x, x.strides), marked, strict=False):
        places = {
            step - 1: n for n, step in enumerate(marks.stride()) if (step - 1, marks.shape[n]) in enumerate(x.shape)
        }
        if not (output := _viewed(x, result, places.get)):
            return None
        outputs.append(output)
    if not outputs or (name == "split_with_sizes" and len(outputs) == 1):  # One size may be a sharded dim's.
        return None
    if name == "squeeze":  # It would drop a shard of length 1.
        layout = layout_of(call.args[0])
        if any(1 in shard_lengths(layout.shape[dim], layout.cuts[dim]) for dim in sharded):
            return None
    return _resized(call, outputs[0]) if name == "expand" else call.sharding(outputs)


def _reshape(call: Proposal, operands: Sequence[Placed], allows_irregular: bool = False) -> Sharding | None:
    """An irregular one joins or splits a sharded dim in a way that DTensor itself might refuse to undo."""
    x = operands[0]
    if not (results := _on_meta(torch.ops.aten.view.default, call, x, x.strides)):
        return None
    # A dim comes through whole if the result has one as long, with as many elements before it.
    shape = tuple(results[0].shape)
    places = {each: dim for dim, each in enumerate(zip(accumulate(shape, mul, initial=1), shape, strict=False))}
    if found := _viewed(x, results[0], lambda dim: places.get((math.prod(x.shape[:dim]), x.shape[dim]))):
        is_regular = compat.VIEWS_STRIDED_SHARDS or all(type(each) in (Shard, Replicate) for each in x.placements)
        return _resized(call, found) if is_regular or allows_irregular else None
    source = layout_of(call.args[0])
    # Where several mesh dims would be interleaved, DTensor has its own names for the result.
    if sum(not each.is_replicate() for each in x.placements) != 1:
        return None
    viewed = nearest_layout(source, shape)
    is_regular = compat.VIEWS_STRIDED_SHARDS and not (source.is_uneven or viewed.is_uneven)
    if not ((is_regular or allows_irregular) and keeps_elements(source, viewed)):
        return None
    return _resized(call, Placed(viewed.placements, shape, results[0].stride(), x.dtype))


def _joined(call: Proposal, operands: Sequence[Placed], dim: int) -> Sharding | None:
    """Along a dim that is whole, if the result is sure to be row-major and not channels-last."""
    first = operands[0]
    if call.kwargs or len({(x.placements, x.dtype, *x.shape[:dim], *x.shape[dim + 1 :]) for x in operands}) > 1:
        return None
    if len(first.shape) > 3 and all(x.strides[1] <= x.strides[-1] for x in operands):
        return None
    shape = (*first.shape[:dim], sum(x.shape[dim] for x in operands), *first.shape[dim + 1 :])
    return call.sharding([Placed(first.placements, shape, row_major(shape), first.dtype)])


def _cat(call: Proposal, operands: Sequence[Placed]) -> Sharding | None:
    is_local = dtensor.join_on_each_shard(call.args[0], dim := call.args[1] if call.args[1:] else 0)
    return _joined(call, operands, dim % len(operands[0].shape)) if is_local else None


def _unsqueezed(x: Placed, dim: int) -> Placed:
    shardings = map(dtensor.sharding, x.placements)
    placements = [dtensor.make_shard(own[0] + (own[0] >= dim), own[1]) if own else Replicate() for own in shardings]
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    shape, strides = (*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:])
    return Placed(tuple(placements), shape, strides, x.dtype)


def _stack(call: Proposal, operands: Sequence[Placed]) -> Sharding | None:
    dim, count = call.args[1] if call.args[1:] else 0, len(operands[0].shape) + 1
    fits = -count <= dim < count and len({x.shape for x in operands}) == 1
    return _joined(call, [_unsqueezed(x, dim % count) for x in operands], dim % count) if fits else None


@cache
def _rule(op: dispatch.Overload) -> Callable[[Proposal, Sequence[Placed]], Sharding | None] | None:
    name = dispatch.op_name(op)
    if dispatch.is_composite(op) or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if op is torch.ops.aten.cat.default:
        return _cat
    if op is torch.ops.aten.stack.default:
        return _stack
    if dispatch.is_view(op):
        is_reshape = name in _RESHAPES and op is not torch.ops.aten.view.dtype
        return _reshape if is_reshape else _view_of_dims if name in _VIEWS_OF_DIMS else None
    is_in_place = torch.Tag.pointwise in op.tags and name.endswith("_") and len(dispatch.mutated_names(op)) == 1
    is_elementwise = dispatch.is_pointwise(op) or is_in_place or name.removesuffix("_") in _COPIES
    return _by_labels if (is_elementwise or name in _PRODUCTS) and not dispatch.out_names(op) else None


def _operands(call: Proposal) -> Sequence[Placed]:
    """Nothing unless each is replicated or sharded, along dims that are at least as long as there are ranks."""
    mesh, operands = call.operands()
    if mesh is None or issubclass(type(mesh), GroupMesh):
        return ()
    mesh_shape = communicator(mesh).shape
    for placements, shape, _, _ in operands:
        if 0 in shape:
            return ()
        for ranks, each in zip(mesh_shape, placements, strict=True):
            if type(each) is not Replicate and not ((own := dtensor.sharding(each)) and 1 < shape[own[0]] >= ranks):
                return ()
    return operands


def sharding(call: Proposal) -> Sharding | None:
    """For an elementwise op, product, join or view in which no element changes its rank. None for any other call."""
    rule = _rule(call.op)
    return rule(call, operands) if rule and (operands := _operands(call)) else None


def of_irregular_reshape(call: Proposal) -> Sharding | None:
    """Its backward needs meshfold even after `disable()`, so meshfold must see each call."""
    operands = _operands(call) if _rule(call.op) is _reshape else ()
    return _reshape(call, operands, allows_irregular=True) if operands else None


def of_slice_gradient(call: Proposal) -> Sharding | None:
    """For the derivative of a slice of a dim that is whole. Where the gradient is replicated, its base may not be."""
    if call.op is not torch.ops.aten.slice_backward.default or not (operands := _operands(call)):
        return None
    (gradient,), shape, dim = operands, tuple(call.args[1]), call.args[2]
    shardings = [*map(dtensor.sharding, gradient.placements)]
    if not all(own and own[0] != dim % len(shape) for own in shardings):
        return None
    return _resized(call, Placed(gradient.placements, shape, row_major(shape), gradient.dtype))


def _if_row_major(call: Proposal, operands: Sequence[_Miniature]) -> _Decision:
    """In any other order, a kernel may choose that of its results by the sizes or the device."""
    results, largest = _rehearse(call, operands), max((3, *(size for x in operands for size in x.shape)))
    fits = all(x.is_contiguous() and max(x.shape, default=0) <= largest for x in results)
    return _Decision([*map(_described, results)] if fits else ())


def as_planned(call: Proposal, outputs: Sequence[Layout]) -> Sharding | None:
    """For a declared op that comes to PyTorch's own on the shards as they are, and gives them these layouts."""
    if torch.Tag.nondeterministic_seeded in call.op.tags or any(each.is_pending for each in outputs):
        return None
    if not (operands := _operands(call)) or not all(x.is_contiguous() for x in call.tensors):
        return None
    decision, sizes = _decided(_if_row_major, call, operands)
    found = [each.placed(layout.placements, sizes) for each, layout in zip(decision.results, outputs, strict=False)]
    agrees = [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in outputs]
    return call.sharding(found) if agrees and len(decision.results) == len(outputs) else None
