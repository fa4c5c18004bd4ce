"""Choose a way for each op that reaches DTensor's dispatcher: from the hook, from a composite op, or from autograd.

DTensor's C++ dispatcher asks Python for a sharding whenever it has none cached, and meshfold answers. The first row of
`WAYS` whose test passes gives the way. If that is `STOCK`, DTensor's own proposal is the answer, and later such calls
never leave C++. Otherwise the way runs the op, and its result is the answer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import compiling, dispatch, hook, propagation, spellings, stack, watched
from meshfold._torch.graphs import symbols
from meshfold._torch.proposal import Proposal, Sharding
from meshfold._torch.short import ops
from meshfold.dtensor import calls, keys, partials
from meshfold.dtensor.boundary import is_here, layout_of
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.dispatch import derived, failures, gather, local, noise, short, stock, views, writes
from meshfold.dtensor.dispatch.writes import Way
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.dtensor.views import bases, copies
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import REGISTRY, Declaration, Recipe

STOCK = None
DECLARED = "its own rule"

_MOST_SHAPES = 4096  # for which DTensor's caches may keep entries

# This hears the name of each way that is taken, but not of those which DTensor's cache would answer the next time.
running_way = ContextVar[Callable[[str], None] | None]("running_way", default=None)
_bypassed = ContextVar("bypassed", default=False)


@contextmanager
def bypassed() -> Iterator[None]:
    """Inside, calls run as in stock DTensor."""
    before = _bypassed.set(True)
    try:
        with hook.unhooked():
            yield
    finally:
        _bypassed.reset(before)


def is_bypassed() -> bool:
    return _bypassed.get()


class Row(NamedTuple):
    name: str
    test: Callable[[Proposal], object]
    way: Callable[[Proposal], Way | None]  # A way may give NotImplemented, and the rows after its own are then tried.
    sees_every_call: bool = False  # It looks at more than DTensor's cache does, so that must not answer for it.


def _just(way: Way | None) -> Callable[[Proposal], Way | None]:
    return lambda call: way


def _is_whole(call: Proposal) -> bool:
    return all(each.is_replicate() for x in call.tensors for each in layout_of(x).placements)


def _has_copies(call: Proposal) -> bool:
    return any(map(watched.is_marked, call.tensors))


def _has_several_meshes(call: Proposal) -> bool:
    return len({x.device_mesh for x in call.tensors if isinstance(x, DTensor)}) > 1


def _is_of_lists(call: Proposal) -> bool:
    return dispatch.op_name(call.op).startswith("_foreach_") and len(call.args[0]) > 1


def _changes_own_shape(call: Proposal) -> bool:
    return torch.Tag.inplace_view in call.op.tags and dispatch.op_name(call.op) != "detach_"


def _change_shape(call: Proposal) -> Way:
    return writes.change_view if getattr(spellings.functional(call.op), "is_view", False) else gather.run


def _of_lists_on_several_meshes(call: Proposal) -> Way | None:
    is_right = stock.is_sound(call) and not any(map(partials.is_pending, call.tensors))
    return STOCK if is_right else writes.each_by_itself


def _declaration(call: Proposal) -> Declaration | None:
    declaration = REGISTRY.get(dispatch.op_name(call.op)) or REGISTRY.get(call.op.name())
    if declaration is None or dispatch.is_view(call.op) or dispatch.out_names(call.op):
        return None
    return declaration if declaration.when is None or declaration.when(*call.args, **call.kwargs) else None


def _declared(call: Proposal) -> Way | None:
    declaration = _declaration(call)
    assert declaration
    if isinstance(declaration.decide, Recipe):
        return partial(calls.follow, declaration, declaration.decide)
    outputs = calls.local_outputs(declaration, call.op, call.args, call.kwargs)
    if outputs and call.adopt(local.as_planned(call, outputs)):
        return STOCK
    is_right = outputs is not None and stock.is_sound(call) and not stock.moved(call)
    return STOCK if is_right else partial(calls.call, declaration)


def _needs_no_other_rank(call: Proposal) -> bool:
    if (sharding := local.sharding(call)) is None:
        return call.adopt(local.of_slice_gradient(call))
    return not _declaration(call) and call.adopt(sharding)


def _on_each_shard(call: Proposal) -> Way | None:
    """On a mesh of one dim, DTensor can cut a whole operand itself, if it knows the dtype."""
    if not call.moves_operands:
        return STOCK
    is_easy = call.outputs[0].mesh.ndim == 1 and all(x.dtype in stock.PORTABLE for x in call.tensors)
    return STOCK if is_easy else stock.way(call)


def _write(call: Proposal) -> Way | None:
    return writes.choose(call) or (stock.way(call) if call.exists else STOCK)


def _is_stock_right(call: Proposal) -> bool:
    if call.needs_long_search and (_is_whole(call) or derived.has_decomposition(call)):
        return False
    return stock.is_sound(call) and not (dispatch.is_pointwise(call.op) and stock.gathers(call))


def _is_decomposable(call: Proposal) -> bool:
    gather.refuse_bad_arguments(call.op, call.args, call.kwargs)
    return derived.has_decomposition(call)


WAYS = (
    Row("on each shard", _needs_no_other_rank, _on_each_shard),
    Row("a change of shape in place", _changes_own_shape, _change_shape),
    Row(
        "a composite op", lambda call: _has_copies(call) and dispatch.is_composite(call.op), _just(dispatch.decomposed)
    ),
    Row("a view of a copy", lambda call: _has_copies(call) and dispatch.is_view(call.op), _just(views.of_copy)),
    Row(
        "one by one",
        lambda call: _has_copies(call) and _is_of_lists(call) and dispatch.mutates(call.op),
        _just(writes.each_by_itself),
    ),
    Row("on copies that stand in for views", _has_copies, _just(copies.run)),
    Row(
        "lists on several meshes",
        lambda call: _has_several_meshes(call) and _is_of_lists(call),
        _of_lists_on_several_meshes,
    ),
    Row("several meshes", _has_several_meshes, _just(gather.on_one_mesh)),
    Row("the gradient of a split", views.may_be_gradient_of_split, _just(views.joined_like_base)),
    Row("finishing a Partial operand first", partials.is_at_risk, _just(partials.finishing_if_needed), True),
    Row("a share of a weight's gradient", partials.sums_across_ranks, _just(partials.sum_as_share), True),
    Row(DECLARED, _declaration, _declared),
    Row("a composite op", lambda call: dispatch.is_composite(call.op), _just(dispatch.decomposed)),
    Row("noise for each shard", lambda call: noise.is_elementwise(call.op), _just(noise.run)),
    Row(
        "the first rank's noise",
        lambda call: noise.draws(call.op, call.args, call.kwargs) and _is_whole(call),
        _just(gather.run),
    ),
    Row("a question about memory", views.is_about_memory, _just(views.about_memory)),
    Row("a reshape on each shard", lambda call: call.adopt(local.of_irregular_reshape(call)), _just(STOCK), True),
    Row("a view", lambda call: dispatch.is_view(call.op), views.choose),
    Row("a write", lambda call: dispatch.mutates(call.op), _write),
    Row(
        "a copy of a view",
        lambda call: torch.Tag.view_copy in call.op.tags and not _is_whole(call),
        _just(views.as_copy),
    ),
    Row("DTensor's own", _is_stock_right, stock.way),
    Row("on whole tensors", _is_whole, _just(gather.run)),
    Row("pointwise", lambda call: dispatch.is_pointwise(call.op), _just(derived.pointwise)),
    Row("its decomposition", _is_decomposable, _just(derived.decomposed)),
    Row("a gather", lambda call: True, _just(gather.run)),
)


class _Choice(NamedTuple):
    row: int
    way: Way | None
    is_cached_by_stock: bool  # If not, DTensor's own way needs something done around it.
    may_fail: bool
    sharding: Sharding | None  # for DTensor's own way, which would otherwise look for it again
    step: ops.Step | None  # if that way sends nothing


_choices: BoundedCache[_Choice] = keys.plan_cache(_MOST_SHAPES)
_shapes_seen = 0


def _choice(call: Proposal, row: int, is_watched: bool = False) -> _Choice:
    global _shapes_seen
    if (_shapes_seen := _shapes_seen + 1) % _MOST_SHAPES == 0:
        propagation.forget_shapes()
    way, may_fail = WAYS[row].way(call), failures.may_fail(call) and not _has_copies(call)
    is_watched = is_watched or WAYS[row].sees_every_call
    needs_nothing = way is STOCK and not (is_watched or may_fail or stock.leaves_small_partial(call))
    step = None
    if needs_nothing and not _has_copies(call):
        step = short.step_for(call)
    elif way is partials.sum_as_share or (way is STOCK and not (is_watched or may_fail or _has_copies(call))):
        step = short.step_for_share(call, way is STOCK)
    return _Choice(row, way, needs_nothing, may_fail, call.found if way is STOCK else None, step)


def _choose(call: Proposal, key: tuple[Any, ...], after_row: int) -> _Choice:
    if found := _choices.get((key, after_row)):
        return found
    row = next(n for n in range(after_row + 1, len(WAYS)) if WAYS[n].test(call))
    return _choices.store((key, after_row), _choice(call, row, WAYS[after_row].sees_every_call))


def _announce(call: Proposal, choice: _Choice) -> None:
    if not choice.is_cached_by_stock and (listener := running_way.get()):
        listener(WAYS[choice.row].name)
    call.adopt(choice.sharding)


def _by_step(call: Proposal, step: ops.Step | None) -> Any:
    """Send this call, and later ones like it, down the short path. NotImplemented if it cannot go there."""
    if not step or (step.only_if and not step.only_if()):
        return NotImplemented
    if (handler := ops.take_over(call.op, _ask)) and ops.learn(call.op, call.args, call.kwargs, step):
        return handler(call.op, call.args, call.kwargs)
    return NotImplemented


def _run(call: Proposal, key: tuple[Any, ...], choice: _Choice) -> Any:
    while True:
        _announce(call, choice)
        if (result := _by_step(call, choice.step)) is not NotImplemented:
            return result
        if choice.is_cached_by_stock:
            return call.accept()
        work = partial(choice.way, call.op, call.args, call.kwargs) if choice.way else call.run
        if (result := failures.together(call, work) if choice.may_fail else work()) is not NotImplemented:
            # Later calls of a composite op go straight to its pieces, and this one must send what those do.
            is_final = dispatch.is_view(call.op) or dispatch.mutates(call.op) or choice.way is dispatch.decomposed
            return result if is_final else partials.for_user(result)
        choice = _choose(call, key, choice.row)


def _with_symbolic_sizes(call: Proposal, key: tuple[Any, ...]) -> Any:
    """A plan needs numbers, so DTensor's own way is preferred while sizes are dynamic."""
    op, args, kwargs = call.op, call.args, call.kwargs
    if partials.is_at_risk(call) and (result := partials.finishing_if_needed(op, args, kwargs)) is not NotImplemented:
        return result
    if (declaration := _declaration(call)) and not isinstance(declaration.decide, Recipe):
        result = calls.in_graph(declaration, op, args, kwargs)
        if result is not NotImplemented:
            return result
    changes_target = call.op.is_view or dispatch.mutates(call.op)
    is_usable = call.exists and not (changes_target and any(x is call.args[0] for x in stock.moved(call)))
    if is_usable and not noise.draws(call.op, call.args, call.kwargs):
        # Whether a result of an open size is small would depend on the length that is being compiled.
        is_open = any(symbols.is_open(size) for spec in call.outputs if spec.tensor_meta for size in spec.shape)
        return call.accept() if is_open or not stock.leaves_small_partial(call) else partials.for_user(call.run())
    args, kwargs = compiling.with_static_sizes(dispatch.op_name(call.op), key, (call.args, call.kwargs)) or ((), {})
    return call.op(*args, **kwargs)


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _is_on(x: DTensor) -> bool:
    """Results of meshfold keep their backward after it is switched off."""
    if _bypassed.get():
        return False
    is_on = hook.is_installed() or copies.carrying.get() or isinstance(x.device_mesh, GroupMesh)
    return is_on or bases.recall(x.device_mesh) is not None


@stack.entrance
def _answer(call: Proposal, func: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    described, given = keys.described(func, args, kwargs)
    spread = [x for x in given if isinstance(x, DTensor)]
    if has_copies := any(map(watched.is_marked, spread)):
        if (result := deferred.below_autograd(func, args, kwargs, spread)) is not NotImplemented:
            return result
    elif not _is_on(spread[0]):
        ops.give_back(func)
        return call.accept_unchecked()
    elif not all(map(is_here, spread)):
        return call.accept()
    if compiling.is_active():
        compiling.admit(dispatch.op_name(func), eager=False)
    if any(x.is_complex() for x in spread):
        expect_complex_numbers()  # Derivatives make some of their own.
    key, has_numbers = (*described, has_copies), not compiling.is_active() or _is_hashable(described)
    choice = _choices.get((key, 0)) if has_numbers else None
    if has_numbers and not choice and WAYS[0].test(call):
        # Most calls at a new length end here. Only the short path needs to remember them.
        if (choice := _choice(call, 0)).step and choice.is_cached_by_stock:
            return choice.step if call.takes_step else _run(call, key, choice)
        _choices.store((key, 0), choice)
    if dispatch.is_composite(func) and dispatch.op_name(func) not in REGISTRY and hook.is_installed():
        propagation.always_decompose(func)
    is_of_view = dispatch.is_differentiable_view(func) or (has_copies and dispatch.mutates(func))
    with bases.remembering(spread[0], not func.is_view) if is_of_view else nullcontext(), copies.below_autograd():
        if has_numbers:
            return _run(call, key, choice or _choose(call, key, 0))
        row = next((row for row in WAYS[1:6] if row.test(call)), None)
        return row.way(call)(func, args, kwargs) if row else _with_symbolic_sizes(call, described)  # type: ignore[misc]


def _ask(op: dispatch.Overload, args: Args, kwargs: Kwargs, takes_step: bool) -> Any:
    """For a call that the short path has taken from DTensor's dispatcher, and has no step for."""
    call = Proposal.of(op, args, kwargs, takes_step)
    with hook.unhooked():
        return call.carry_out(_answer(call, op, args, kwargs))


def expect_complex_numbers() -> None:
    """Keep ops such as `x ** 1j` from DTensor's dispatcher, which would fail on the number before it asks."""
    for op in ops.with_hashed_numbers():
        ops.take_over(op, _ask)


def answer(call: Proposal) -> Any:
    with hook.unhooked():
        found = _answer(call, call.op, call.args, call.kwargs)
        if call.op.is_view and _is_on(call.args[0]) and not dispatch.is_composite(call.op):
            # In inference mode, DTensor's dispatcher would make an inference tensor of an ordinary one's view.
            ops.take_over(call.op, _ask)
            return call.carry_out(found)
        return found
