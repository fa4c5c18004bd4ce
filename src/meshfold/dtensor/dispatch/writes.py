"""Ops that write to an argument. The target keeps its layout, so that its views stay right."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from meshfold._torch import dispatch, dtensor, spellings
from meshfold._torch.proposal import Proposal
from meshfold.dtensor import partials
from meshfold.dtensor.boundary import layout_of
from meshfold.dtensor.dispatch import gather, stock
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.dry_run import MINIATURES, rehearse
from meshfold.engine.registry import REGISTRY

Way = Callable[[dispatch.Overload, Args, Kwargs], Any]

_SCALINGS, _SUMS = ("mul_", "div_", "neg_", "zero_"), ("add_", "sub_")


def targets(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return arguments.tensors_in(*spellings.written(op, args, kwargs))


def _is_pending_sum(x: Tensor) -> bool:
    return all(each in (Partial("sum"), Partial("avg")) for each in layout_of(x).placements if each.is_partial())


def _is_linear(call: Proposal, target: DTensor) -> bool:
    """Whether doing it to each rank's share does it to the sum. Gradient accumulation and clipping rely on this."""
    name, others = dispatch.op_name(call.op), call.args[1:]
    if name in (*_SUMS, "copy_"):
        return (
            isinstance(others[0], DTensor)
            and others[0].placements == target.placements
            and (name == "copy_" or _is_pending_sum(target))
        )
    factors = all(isinstance(x, numbers.Number | Tensor) and not partials.is_pending(x) for x in others)
    return name in _SCALINGS and factors and _is_pending_sum(target) and not call.kwargs.get("rounding_mode")


def _puts_by_mask(call: Proposal) -> bool:
    """DTensor takes a mask for an index into one dim, and a meta kernel does not notice."""
    is_put = dispatch.op_name(call.op) in ("index_put_", "_index_put_impl_")
    return is_put and any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in call.args[1])


def _is_stock_right(call: Proposal, written: list[Tensor]) -> bool:
    if not all(isinstance(x, DTensor) for x in written) or _puts_by_mask(call) or not stock.is_sound(call):
        return False
    if any(x is target for x in stock.moved(call) for target in written):
        return False
    pairs = zip(written, call.outputs, strict=False) if len(written) == len(call.outputs) else ()
    if any((layout_of(x).placements, x.shape) != (tuple(spec.placements), spec.shape) for x, spec in pairs):
        return False
    return all(_is_linear(call, x) for x in written if isinstance(x, DTensor) and partials.is_pending(x))


def each_by_itself(function: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """A `_foreach` op as calls on lists of one. They may overlap, or lie on different meshes."""
    results: list[Tensor] = []
    for n in range(len(args[0])):
        own = [[x[n]] if isinstance(x, list | tuple) else x for x in args]
        results += function(*own, **kwargs) or ()
    return results or None


def _one_of_list(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> None:
    name = dispatch.op_name(op).removeprefix("_foreach_")
    target, *others = (x[0] if isinstance(x, list | tuple) else x for x in args)
    if name in ("addcmul_", "addcdiv_") and others[2:]:
        kwargs = {"value": others.pop()}
    getattr(target, {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}.get(name, name))(*others, **kwargs)


def _copy(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    target, source = args[:2]
    partials.assign("copy_", target, source.to(target.device).expand(target.shape))
    return target


def _add(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """A write to a `Partial` tensor, which stays so."""
    target, term = args[:2]
    if not isinstance(term, Tensor):
        term = torch.full((), term, dtype=torch.result_type(target, term), device=target.device)
    share = partials.local_share(term.to(target.device).expand(target.shape), layout_of(target), target.device_mesh)
    op(dtensor.local_of(target), share, *args[2:], **kwargs)
    return target


def _refuse_bad_out(functional: dispatch.Overload, op: dispatch.Overload, args: Args, kwargs: Kwargs) -> None:
    """Some ops cast their results to the dtype of `out=`, and others raise. Only a real kernel tells which."""
    others = {name: x for name, x in kwargs.items() if name not in dispatch.out_names(op)}
    given = arguments.tensors_in(*args, *others.values())
    try:
        rehearse(MINIATURES, (), functional, args, others, given, ())
    except Exception:  # The other arguments do not fit the miniatures.
        return
    rehearse(MINIATURES, (), op, args, others | kwargs, given, targets(op, args, kwargs))


def _aside(functional: dispatch.Overload, op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    written, outs = targets(op, args, kwargs), dispatch.out_names(op)
    results = functional(*args, **{name: x for name, x in kwargs.items() if name not in outs})
    for target, result in zip(written, arguments.tensors_in(results), strict=True):
        assert isinstance(target, DTensor)
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"{gather.name_of(op)} gives {result.dtype}, which cannot be cast to {target.dtype}")
        if outs and result.dtype != target.dtype:
            _refuse_bad_out(functional, op, args, kwargs)
        if not outs and result.shape != target.shape:
            raise RuntimeError(f"{gather.name_of(op)} cannot write {list(result.shape)} to {list(target.shape)}")
        partials.assign(gather.name_of(op), target, result)
    return written[0] if len(written) == 1 else tuple(written)


def _put(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """The form of `index_put_` that autograd calls has one more argument."""
    return torch.ops.aten.index_put_(*args[:4])


def change_view(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """`t_`, `squeeze_` and their like."""
    functional = spellings.functional(op)
    assert functional
    dtensor.become(args[0], functional(args[0], *args[1:], **kwargs))
    return args[0]


def choose(call: Proposal) -> Way | None:
    """How to run such calls; None if DTensor's own way serves."""
    name, written = dispatch.op_name(call.op), targets(call.op, call.args, call.kwargs)
    functional = spellings.functional(call.op)
    has_cheaper_way = name == "_index_put_impl_" or (functional and dispatch.op_name(functional) in REGISTRY)
    if _is_stock_right(call, written) and not (has_cheaper_way and stock.moved(call)):
        return None
    if name.startswith("_foreach_") and name.endswith("_"):
        return each_by_itself if len(written) > 1 else _one_of_list
    gather.refuse_bad_arguments(call.op, call.args, call.kwargs)
    if not all(isinstance(x, DTensor) for x in written):
        return gather.run
    if name in _SUMS and partials.is_pending(written[0]) and _is_pending_sum(written[0]):
        return _add
    if name in (special := {"copy_": _copy, "_index_put_impl_": _put}):
        return special[name]
    if functional is None or dispatch.fresh_tensors_returned(functional) != len(written):
        return gather.run
    return partial(_aside, functional)
