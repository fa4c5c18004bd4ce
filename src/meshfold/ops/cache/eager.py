"""The end of eager attention to a cache, with the one collective that `scaled_dot_product_attention` takes.

    shifted = scores - scores.max(-1, keepdim=True).values  # A softmax does not notice this, so it is not computed.
    weights = shifted.softmax(-1)                           # Each rank takes the softmax of its own scores.
    weights @ values                                        # One all-gather merges the ranks' results.

What lies between is `_Postponed`: if anything else reads it, the call is made after all.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from meshfold import _scope
from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold.dtensor.boundary import as_meta, communicator, layout_of
from meshfold.dtensor.deferred.base import Deferred
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs
from meshfold.folds import compute_dtype
from meshfold.mesh.comm.communicator import mechanism
from meshfold.ops.cache.appended import Appended, Rows
from meshfold.ops.cache.decoding import of_all_ranks
from meshfold.ops.cache.positionwise import MATMUL, dealt
from meshfold.ops.formulas.calls import spelled

_MAXIMA, _SUBTRACT, _SOFTMAX = spelled("max", "amax"), spelled("sub") | {Tensor.__sub__}, spelled("softmax")


class _Peak(NamedTuple):
    """Each row's greatest score."""

    scores: Rows
    watcher: object  # of the tensor that had the scores


class _Shifted(NamedTuple):
    """The scores less their peak."""

    scores: Rows


class _Weights(NamedTuple):
    rows: Rows  # the softmax of this rank's own scores
    statistics: Tensor  # their peak and total, side by side


class _Postponed(Deferred):
    def __init__(self, x: DTensor, make: Callable[[], Tensor], meaning: object, base: DTensor | None = None) -> None:
        """`make` gives the values. `base` is for a view."""
        super().__init__(layout_of(x))
        self._make, self.meaning, self._of_base = make, meaning, watched.watcher(base)
        watched.watch(x, self)

    @property
    def is_usable(self) -> bool:
        return not self.is_computed and (self._of_base is None or self._of_base.is_usable)

    def cost(self) -> None:
        """It costs what it would have at once."""

    def compute(self) -> None:
        self.meaning = None

    def release(self, x: Any) -> None:
        with dispatch.inference_like(x), copies.below_autograd(), dispatch.without_autocast():
            made = cast(DTensor, self._make())
            dtensor.local_of(made)
            watched.take_over(x, made)


def _postponed(rows: Rows, like: Tensor, make: Callable[[], Tensor], meaning: object, base: Any = None) -> DTensor:
    """`like` has the shape, strides and dtype of the result. Its last dim is sharded, unless that is reduced."""
    placements = [dtensor.make_shard(like.ndim - 1) if like.shape[-1] > 1 else Replicate()] * rows.mesh.ndim
    spec = dtensor.make_spec(rows.mesh, tuple(placements), like.shape, like.stride(), like.dtype, False)
    local = rows.local.new_empty((0,) * like.ndim, dtype=like.dtype)
    x = dtensor.wrap(local, spec) if base is None else dtensor.wrap_as_view(base, local, spec)
    _Postponed(x, make, meaning, base)
    return x


def _meaning(x: Any) -> Any:
    found = _Postponed.of(x)
    return found.meaning if found and _scope.running.get() and not x.requires_grad else None


def _like(x: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    with dispatch.without_dispatch_modes():
        return torch.empty((*x.shape[:-1], length), dtype=dtype, device="meta")


def _scores(x: Any) -> Rows | None:
    rows = dealt(x)
    return rows if rows and rows.dim == x.ndim - 1 and x.is_floating_point() and x.is_contiguous() else None


def _snapshot(x: Any) -> Rows | None:
    """A copy of the scores, which later writes cannot reach."""
    return (rows := _scores(x)) and rows.with_local(rows.local.clone(), rows.dim)


def _tensor(rows: Rows) -> DTensor:
    """An ordinary one."""
    dtensor.local_of(x := Appended(rows).tensor())
    return x


def _maximum(function: hook.Function, input: Any, dim: Any = None, keepdim: Any = False, **others: Any) -> Any:
    if others or keepdim is not True or not ((rows := _snapshot(input)) and dim in (-1, rows.dim)):
        return NotImplemented
    both = cache(lambda: _tensor(rows).max(-1, keepdim=True))
    values = _postponed(rows, _like(input, 1, input.dtype), lambda: both().values, _Peak(rows, watched.watcher(input)))
    if function.__name__ == "amax":
        return values
    indices = _postponed(rows, _like(input, 1, torch.int64), lambda: both().indices, None)
    return torch.return_types.max((values, indices))


def _shifted(x: Any, peak: Any) -> Any:
    source = _meaning(peak)
    if not (isinstance(source, _Peak) and source.watcher is watched.watcher(x) and (rows := _snapshot(x))):
        return NotImplemented

    def make() -> Tensor:
        return _tensor(rows) - _tensor(source.scores).amax(-1, keepdim=True)

    return _postponed(rows, as_meta(x), make, _Shifted(rows))


def _softmax(input: Any, dim: Any, dtype: Any = None, _stacklevel: Any = None) -> Any:
    rows = found.scores if isinstance(found := _meaning(input), _Shifted) else _scores(input)
    if not rows or dim not in (-1, rows.dim):
        return NotImplemented
    own = rows.local.softmax(-1, dtype=dtype)
    # The further column is for a rank that has no scores.
    wide = F.pad(rows.local.to(own.dtype).to(compute_dtype(own.dtype)), (0, 1), value=-math.inf)
    peak = wide.amax(-1, keepdim=True)
    is_blind = peak == -math.inf
    statistics = torch.cat([peak, (wide - peak).exp_().sum(-1, keepdim=True).masked_fill_(is_blind, 0)], -1)
    weights = _Weights(rows.with_local(own.masked_fill_(is_blind, 0), rows.dim), statistics)
    return _postponed(rows, _like(input, input.shape[-1], own.dtype), partial(_normalised, weights), weights)


def _shares(statistics: Tensor, of_all: Tensor) -> Tensor:
    """The part of each row's weight that `statistics` stand for. `of_all` has those of each rank, stacked."""
    top = of_all[..., :1].amax(0)
    own, every = ((x[..., :1] - top).exp() * x[..., 1:] for x in (statistics, of_all))
    return own / every.sum(0)


@mechanism("fold (Attention)")
def _normalised(weights: _Weights) -> DTensor:
    rows, statistics = weights
    shares = _shares(statistics, of_all_ranks(statistics, communicator(rows.mesh)))
    return _tensor(rows.with_local((rows.local * shares).to(rows.local.dtype), rows.dim))


@mechanism("fold (Attention)")
def _weighted(function: hook.Function, left: Any, right: Any) -> Any:
    if not (isinstance(weights := _meaning(left), _Weights) and (values := dealt(right))):
        return NotImplemented
    if left.ndim < 2 or values.dim != right.ndim - 2 or not values.lies_like(weights.rows):
        return NotImplemented
    own = function(weights.rows.local, values.local)
    statistics = weights.statistics.expand(*own.shape[:-1], 2)
    states = of_all_ranks(torch.cat([own.to(statistics.dtype), statistics], -1), communicator(values.mesh))
    return (states[..., :-2] * _shares(states[..., -2:], states[..., -2:])).sum(0).to(own.dtype)


def _whole_call(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    with hook.unhooked():
        if function in _MAXIMA:
            return _maximum(function, *args, **kwargs) if len(args) != 2 or type(args[1]) is int else NotImplemented
        if function in _SOFTMAX:
            return _softmax(*args, **kwargs) if "out" not in kwargs else NotImplemented
        if kwargs or len(args) != 2:
            return NotImplemented
        if function in _SUBTRACT:
            return _shifted(*args)
        return _weighted(function, *args) if function in MATMUL else NotImplemented


def _dispatched(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Weights stay so through a cast, a shorter run of the positions, and another shape of the leading dims."""
    if dispatch.is_composite(op) or not isinstance(weights := _meaning(x := args[0]), _Weights):
        return NotImplemented
    (rows, statistics), name = weights, dispatch.op_name(op)
    if name == "_to_copy" and kwargs.keys() == {"dtype"} and (dtype := kwargs["dtype"]).is_floating_point:
        weights = _Weights(rows.with_local(rows.local.to(dtype), rows.dim), statistics)
        return _postponed(rows, _like(x, x.shape[-1], dtype), partial(_normalised, weights), weights)
    if op not in (torch.ops.aten.alias.default, torch.ops.aten.slice.Tensor, torch.ops.aten.view.default):
        return NotImplemented
    with dispatch.without_dispatch_modes():
        like = op(as_meta(x), *args[1:], **kwargs)
    if name == "view" and like.shape[-1:] == x.shape[-1:]:
        rows = rows.with_local(rows.local.reshape(*like.shape[:-1], rows.local.shape[-1]), like.ndim - 1)
        statistics = statistics.reshape(*like.shape[:-1], 2)
    elif (like.shape[:-1], like.stride()) == (x.shape[:-1], x.stride()) and like.shape[-1] > 1:
        rows = rows.narrowed(start := like.storage_offset(), start + like.shape[-1])
    else:
        return NotImplemented

    def again() -> Any:
        dtensor.local_of(x)
        return op(*args, **kwargs)

    return _postponed(rows, like, again, _Weights(rows, statistics), base=x)


Appended.uses.append(_whole_call)
_Postponed.uses.append(_whole_call)
_Postponed.dispatched_uses.append(_dispatched)
