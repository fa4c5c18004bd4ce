"""Place the results of an op that needs no other rank, by arithmetic on sizes and strides.

DTensor takes milliseconds to find a sharding for each new shape, and real data brings a new length at every step. But
most of a model's ops leave each element on its rank, whatever the length. Of `x` as `[1, n, 64]` and `Shard(1)`:

    x * weight            is Shard(1), since the op is elementwise
    x.transpose(0, 1)     is Shard(0), since the view leaves that dim as it is
    x.mean(-1)            is Shard(1), since the op's declaration says so

Each answer is a function of the call alone, so ranks agree whatever they have cached. All that is reused between
lengths is a run on miniature tensors, whose key is those very miniatures.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, watched
from meshfold._torch.dtensor import Spec
from meshfold._torch.propagation import Placed, Proposal, Sharding
from meshfold.dtensor import keys
from meshfold.dtensor.boundary import communicator, layout_of
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.dtensor.views.reshape import keeps_elements, nearest_layout
from meshfold.engine import arguments
from meshfold.engine.dry_run import small_sizes
from meshfold.folds import Dims
from meshfold.kernel.ir.strides import dense_strides
from meshfold.mesh.layout import Layout, shard_lengths

Term = Sequence[Any]  # a label for each dim of a tensor

_PRODUCTS = {"mm": "mk kn mn", "bmm": "bmk bkn bmn", "addmm": "mn mk kn mn", "baddbmm": "bmn bmk bkn bmn"}
_COPIES = frozenset({"_to_copy", "clone", "copy", "fill", "zero", "empty_like", "full_like", "ones_like", "zeros_like"})
_RESHAPES = frozenset({"view", "_unsafe_view"})
_VIEWS_OF_DIMS = frozenset(
    {"alias", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze"}
    | {"select", "slice", "split", "split_with_sizes", "unbind"}
)


class _Miniature(NamedTuple):
    """A small tensor whose sizes and strides compare with each other as those of a real one do."""

    shape: tuple[int, ...]
    nesting: tuple[tuple[int, bool], ...]
    dtype: torch.dtype

    def make(self) -> Tensor:
        strides, span = [0] * len(self.shape), 1
        for dim, follows_gap in self.nesting:
            strides[dim] = span * 2 if follows_gap else span
            span = strides[dim] * self.shape[dim]
        return torch.ones(span, dtype=self.dtype, device="cpu").as_strided(self.shape, strides)


class _Result(NamedTuple):
    shape: tuple[int, ...]  # in miniature
    order: Dims  # of its dims in memory, from the outermost
    dtype: torch.dtype
    is_contiguous: bool


_rehearsals: BoundedCache[list[_Result]] = BoundedCache(1024)


def _inner_first(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    return sorted(reversed(range(len(shape))), key=lambda dim: (strides[dim], shape[dim]))


@lru_cache(maxsize=256)
def _nesting(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, bool], ...] | None:
    """The dims that are not expanded, from the innermost, each with whether a gap comes first. None if they overlap."""
    found, span = [], 1
    for dim in _inner_first(shape, strides):
        if strides[dim] >= span:
            found.append((dim, strides[dim] > span))
            span = strides[dim] * shape[dim]
        elif strides[dim]:
            return None
    return tuple(found)


def _try(call: Proposal, miniatures: Sequence[_Miniature]) -> list[_Result]:
    """Nothing if the op raises, or gives anything but dense tensors."""
    try:
        with dispatch.unobserved(), dispatch.below_autograd(), warnings.catch_warnings(action="ignore"):
            args, kwargs = arguments.replaced(call.args, call.kwargs, [each.make() for each in miniatures])
            kwargs |= {name: None for name in ("device", "pin_memory") if name in kwargs}
            returned = call.op(*args, **kwargs)
            results = returned if isinstance(returned, tuple) else (returned,)
            if not (dispatch.mutates(call.op) or all(map(dispatch.is_dense, results))):
                return []
            orders = [tuple(reversed(_inner_first(x.shape, x.stride()))) for x in results]
            return [_Result(x.shape, each, x.dtype, x.is_contiguous()) for x, each in zip(results, orders, strict=True)]
    except Exception:
        return []


def _rehearse(call: Proposal, specs: Sequence[Spec]) -> list[_Result]:
    """The op's results, with real sizes wherever their miniature has the size of some operand's dim."""
    small, miniatures = small_sizes(spec.shape for spec in specs), []
    for spec in specs:
        if (nesting := _nesting(spec.shape, spec.stride)) is None or spec.tensor_meta is None:
            return []
        miniatures.append(_Miniature(tuple([small[size] for size in spec.shape]), nesting, spec.tensor_meta.dtype))
    key = keys.without_tensors((call.op, torch.get_default_dtype(), *miniatures), call.args, call.kwargs)
    if (results := _rehearsals.get(key)) is None:
        results = _rehearsals.store(key, _try(call, miniatures))
    real = dict(enumerate(small))
    return [_Result(tuple([real.get(size, -1) for size in shape]), *rest) for shape, *rest in results]  # type: ignore[arg-type]


def _placed(result: _Result, placements: tuple[Placement, ...]) -> Placed:
    return Placed(placements, result.shape, dense_strides(result.shape, result.order), result.dtype)


def _is_shared_out(spec: Spec, mesh_shape: Sequence[int]) -> bool:
    """Whether it is only replicated or sharded, along dims that are at least as long as there are ranks."""
    for ranks, each in zip(mesh_shape, spec.placements, strict=True):
        if type(each) is not Replicate:
            own = dtensor.sharding(each)
            if own is None or spec.shape[own[0]] < max(ranks, 2):
                return False
    return True


def _by_labels(call: Proposal, specs: Sequence[Spec], terms: Sequence[Term], output: Term) -> Sharding | None:
    """Each mesh dim splits one label, in all operands that have it. A result without that label is `Partial`."""
    inputs, placements = [list(spec.placements) for spec in specs], list(specs[0].placements)
    for mesh_dim, column in enumerate(zip(*inputs, strict=True)):
        shardings = zip(terms, map(dtensor.sharding, column), strict=True)
        if not (splits := {(term[own[0]], own[1]) for term, own in shardings if own}):
            continue
        (label, factor), *others = splits
        if others or (label not in output and not all(label in term for term in terms)):
            return None
        placements[mesh_dim] = dtensor.make_shard(output.index(label), factor) if label in output else Partial()
        for spec, term, wanted in zip(specs, terms, inputs, strict=True):
            if type(wanted[mesh_dim]) is Replicate and label in term and spec.shape[dim := term.index(label)] > 1:
                # A rank can cut its part from a whole dim, but that of a shard could lie on another rank.
                if factor > 1 or label not in output or any(getattr(x, "dim", -1) == dim for x in spec.placements):
                    return None
                wanted[mesh_dim] = Shard(dim)
    if len(results := _rehearse(call, specs)) != 1:
        return None
    if not dispatch.mutates(call.op):
        return call.sharding([_placed(results[0], tuple(placements))], inputs)
    if not isinstance(target := call.args[0], DTensor) or target.placements != tuple(placements):
        return None
    return call.sharding([Placed(target.placements, specs[0].shape, specs[0].stride, target.dtype)], inputs)


def _elementwise(call: Proposal, specs: Sequence[Spec]) -> Sharding | None:
    terms = [range(-len(spec.shape), 0) for spec in specs]
    return _by_labels(call, specs, terms, max(terms, key=len))


def _product(call: Proposal, specs: Sequence[Spec]) -> Sharding | None:
    *terms, output = _PRODUCTS[dispatch.op_name(call.op)].split()
    if len(terms) == 3:  # The bias broadcasts.
        terms[0] = terms[0][max(len(output) - len(specs[0].shape), 0) :]
    fits = [*map(len, terms)] == [len(spec.shape) for spec in specs]
    return _by_labels(call, specs, terms, output) if fits else None


def _on_meta(op: dispatch.Overload, call: Proposal, strides: Sequence[int]) -> list[Tensor]:
    """Nothing if the op raises. The other ways then report that."""
    x, *rest = call.args
    try:
        with dispatch.unobserved():
            meta = torch.empty_strided(x.shape, strides, dtype=x.dtype, device="meta")
            return arguments.tensors_in(op(meta, *rest, **call.kwargs))
    except (RuntimeError, IndexError, ValueError):
        return []


def _resized(call: Proposal, result: Tensor, layout: Layout) -> Sharding:
    """For a view whose argument is the shape of its result. Each rank gives that of its shard."""
    local = layout.local_shape(communicator(call.args[0].device_mesh).coordinate) if any(layout.cuts) else None
    return call.sharding([Placed(layout.placements, layout.shape, result.stride(), layout.dtype)], sizes=local)


def _reshape(call: Proposal, specs: Sequence[Spec]) -> Sharding | None:
    source, results = layout_of(call.args[0]), _on_meta(torch.ops.aten.view.default, call, specs[0].stride)
    if not results or max(source.shape, default=1) == 1:
        return None
    viewed = nearest_layout(source, tuple(results[0].shape))
    # Where a reshape would interleave several mesh dims, DTensor has its own names for the result.
    is_plain = all(type(each) in (Shard, Replicate) for each in (*source.placements, *viewed.placements))
    is_simple = len(source.sharding_mesh_dims) == sum(not each.is_replicate() for each in source.placements) <= 1
    if not (is_simple or is_plain) or not keeps_elements(source, viewed):
        return None
    return _resized(call, results[0], viewed)


def _view_of_dims(call: Proposal, specs: Sequence[Spec]) -> Sharding | None:
    """A view that only adds, drops, reorders or cuts dims. Each sharded dim must come through it whole."""
    spec, name = specs[0], dispatch.op_name(call.op)
    if not (results := _on_meta(call.op, call, spec.stride)):
        return None
    # A sharded dim is recognised in the results by a stride that no other dim has.
    shardings = [dtensor.sharding(each) for each in spec.placements]
    sharded = {own[0] for own in shardings if own}
    marked = _on_meta(call.op, call, [dim + 1 if dim in sharded else 0 for dim in range(len(spec.shape))])
    outputs = []
    for result, marks in zip(results, marked, strict=True):
        dims = list(zip(marks.shape, marks.stride(), strict=True))
        if 0 in result.shape or any((spec.shape[dim], dim + 1) not in dims for dim in sharded):
            return None
        placements = [
            dtensor.make_shard(dims.index((spec.shape[own[0]], own[0] + 1)), own[1]) if own else each
            for each, own in zip(spec.placements, shardings, strict=True)
        ]
        outputs.append(Placed(tuple(placements), result.shape, result.stride(), result.dtype))
    if name == "expand":
        viewed = Layout(communicator(spec.mesh).shape, outputs[0].placements, tuple(results[0].shape), results[0].dtype)
        return _resized(call, results[0], viewed)
    if name == "squeeze":  # It would drop a shard of length 1.
        layout = layout_of(call.args[0])
        if any(1 in shard_lengths(layout.shape[dim], layout.cuts[dim]) for dim in sharded):
            return None
    # The one size of a split into one piece may be that of a sharded dim.
    return None if name == "split_with_sizes" and len(outputs) == 1 else call.sharding(outputs)


@cache
def _rule(op: dispatch.Overload) -> Callable[[Proposal, Sequence[Spec]], Sharding | None] | None:
    name = dispatch.op_name(op)
    if dispatch.is_composite(op):
        return None
    if dispatch.is_view(op):
        is_reshape = name in _RESHAPES and op is not torch.ops.aten.view.dtype
        return _reshape if is_reshape else _view_of_dims if name in _VIEWS_OF_DIMS else None
    if name in _PRODUCTS and not dispatch.mutates(op):
        return _product
    is_in_place = torch.Tag.pointwise in op.tags and name.endswith("_") and len(dispatch.mutated_names(op)) == 1
    return _elementwise if dispatch.is_pointwise(op) or is_in_place or name.removesuffix("_") in _COPIES else None


@cache
def _is_random(op: dispatch.Overload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _operands(call: Proposal) -> Sequence[Spec]:
    """Nothing for a call that arithmetic alone does not serve."""
    specs = () if _is_random(call.op) or any(map(watched.is_marked, call.tensors)) else call.operands
    if not specs or issubclass(type(mesh := specs[0].mesh), GroupMesh):
        return ()
    mesh_shape = communicator(mesh).shape
    for spec in specs:
        is_unusual = spec.use_strided_shard_as_shard_order or (spec.mesh is not mesh and spec.mesh != mesh)
        if is_unusual or 0 in spec.shape or not _is_shared_out(spec, mesh_shape):
            return ()
    return specs


def sharding(call: Proposal) -> Sharding | None:
    """For an elementwise op, a product or a view in which no element changes its rank. None for any other call."""
    rule = _rule(call.op)
    return rule(call, specs) if rule and (specs := _operands(call)) else None


def as_planned(call: Proposal, outputs: Sequence[Layout]) -> Sharding | None:
    """For a declared op that comes to PyTorch's own on the shards as they are, and gives them these layouts."""
    specs = _operands(call)
    if not specs or any(each.is_pending for each in outputs):
        return None
    results = _rehearse(call, specs)
    if [(each.shape, each.dtype) for each in results] != [(each.shape, each.dtype) for each in outputs]:
        return None
    # In any other order, a kernel may choose its result's by the sizes or the device.
    if not all(each.is_contiguous for each in results) or not all(x.is_contiguous() for x in call.tensors):
        return None
    return call.sharding([_placed(each, layout.placements) for each, layout in zip(results, outputs, strict=True)])
