"""A placeholder is a tensor without memory, which turns into a plain tensor or a DTensor when its values are needed.

Unlike a `Deferred` tensor it has no placements yet, and it is the very object that changes, so a write is seen through
every reference to it:

    buffer = torch.zeros(6, 4096, 64)  # a placeholder, whose `Source` is a `Constant`
    row = buffer[0]  # another one, which knows how to make this view again
    row.copy_(sharded)  # `buffer` is now a DTensor, and `row` a view of it

A source has calls that it can answer as it is. Any other call *settles* the placeholder first, which is always right.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import autograd, compiling, dispatch, hook, spellings
from meshfold._torch.lazy import identity
from meshfold.dtensor.deferred import observers
from meshfold.dtensor.deferred.base import current_checkpoint
from meshfold.dtensor.deferred.placeholders import calls
from meshfold.engine.arguments import Args, Kwargs, replaced, replaying, tensors_in

_PLACE, _MARK = "_meshfold_place", "_meshfold_mark"

# The placeholders of the running forward that are no views, by their ids, whatever they have turned into since.
made: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


class Source(ABC):
    """The values that a placeholder stands for. It never changes: a write gives the placeholder another source."""

    # Handlers for calls whose target or first argument is of this kind. Each may give NotImplemented.
    uses: ClassVar[list[hook.Handler]]

    def __init_subclass__(cls) -> None:
        cls.uses = []

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = torch.Size(shape), dtype, device

    @property
    def inputs(self) -> Sequence[Tensor]:
        """The tensors through which gradients go back. Nothing else has them."""
        return ()

    @abstractmethod
    def compute(self) -> Tensor:
        """A new tensor with the values."""

    def stand_in(self, x: "Placeholder", func: hook.Function, args: Args, kwargs: Kwargs) -> Tensor | None:
        """A cheaper tensor to give a call in the place of `x`, if the call is known to do no more than read it."""
        return None


class Step(NamedTuple):
    """One call that makes a view."""

    make: Callable[[Tensor], Tensor]
    is_recorded: bool
    like: Tensor  # its result, on the meta device

    def __call__(self, x: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.is_recorded):
            return self.make(x)


@dataclass(frozen=True)
class Place:
    """All that a placeholder knows. Either it has a source, or it is a view of `root`."""

    like: Tensor  # on the meta device
    checkpoint: Callable[[], object]  # gives the saved-tensor hook under which it was made
    source: Source | None = None
    root: Tensor | None = None
    steps: tuple[Step, ...] = ()


class Placeholder(identity.Changeable):
    __slots__ = ()

    # Tensor's own forms of these would go on in its code after the class has changed.
    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(settle(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return settle(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return settle(self).__deepcopy__(memo)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        """C++ has got hold of one. Autograd has seen the call already, and would put a write into the old history."""

        def with_values(x: Placeholder) -> Tensor:
            if dispatch.mutates(op) and root_of(x).requires_grad:
                raise RuntimeError(f"{op} cannot write to a deferred tensor from C++. Pass it x.clone()")
            return settle(x)

        args, kwargs = dispatch.tree_map_only(Placeholder, with_values, (args, kwargs or {}))
        return op(*args, **kwargs)


def place_of(x: Tensor) -> Place:
    found: Place = vars(x)[_PLACE]
    return found


def root_of(x: Tensor) -> Tensor:
    while isinstance(x, Placeholder) and (root := place_of(x).root) is not None:
        x = root
    return x


def source_of(x: object) -> Source | None:
    """None unless `x` is a placeholder, or a view of one, that still has no values."""
    return place_of(root).source if isinstance(x, Placeholder) and isinstance(root := root_of(x), Placeholder) else None


def is_view(x: Tensor) -> bool:
    return place_of(x).root is not None


def _needs_gradient(source: Source) -> bool:
    return any(x.requires_grad for x in source.inputs)


def _viewed(x: Tensor, steps: Sequence[Step]) -> Tensor:
    for step in steps:
        x = step(x)
    return x


def _blank(place: Place, device: torch.device) -> Placeholder:
    x = identity.without_memory(Placeholder, place.like, device)
    vars(x)[_PLACE] = place
    return x


class _Late(dispatch.AutogradFunction):
    """The history of a placeholder. Only what takes one unseen, as C++ code may, leads here."""

    @staticmethod
    def forward(ctx: Any, place: Place, source: Source, *inputs: Tensor) -> Tensor:
        ctx.source, ctx.steps = source, place.steps
        return _blank(place, source.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        again, wanted = torch.is_grad_enabled(), [x for x in ctx.source.inputs if x.requires_grad]
        with torch.enable_grad():
            values = _viewed(ctx.source.compute(), ctx.steps)
        found = iter(torch.autograd.grad(values, wanted, gradient, create_graph=again, allow_unused=True))
        return None, None, *(next(found) if x.requires_grad else None for x in ctx.source.inputs)


def _with_history(place: Place, source: Source) -> Tensor:
    if not (_needs_gradient(source) and place.like.requires_grad):
        return _blank(place, source.device)
    with torch.enable_grad(), hook.unhooked():
        x: Tensor = _Late.apply(place, source, *source.inputs)
    vars(place.like)[_MARK] = observers.mark_of(x)  # A view of `x` has only this of it.
    return x


def placeholder(source: Source) -> Tensor:
    like = torch.empty(source.shape, dtype=source.dtype, device="meta", requires_grad=_needs_gradient(source))
    x = _with_history(Place(like, current_checkpoint(), source), source)
    made[id(x)] = x
    return x


def become(x: Tensor, value: Tensor) -> None:
    """Turn the placeholder `x` into `value`, which must be new, and is used up. Views of `x` follow."""
    assert isinstance(x, Placeholder)
    with hook.unhooked():
        place = vars(x).pop(_PLACE)
        identity.turn_into(x, value, _blank(replace(place, source=None, root=x, steps=()), x.device))


@contextmanager
def as_when_made(x: Tensor) -> Iterator[None]:
    """Values that come late must not depend on the modes of the call that happens to need them."""
    with (
        identity.above_autograd(),
        torch.inference_mode(x.is_inference()),
        torch.enable_grad(),
        identity.without_transforms(),
        dispatch.without_saved_tensor_hooks() if _is_from_outside_checkpoint(x) else nullcontext(),
    ):
        yield


def settle(x: Tensor, keeps_history: bool = False) -> Tensor:
    """Give `x` its values, if it is a placeholder, and return it. They bring their own history, by default."""
    if not isinstance(x, Placeholder):
        return x
    place = place_of(x)
    with as_when_made(x):
        if place.source:
            value = place.source.compute()
        else:
            assert place.root is not None
            value = _viewed(root := settle(place.root), place.steps)
            value = torch.ops.aten.alias(value) if value is root else value
        if keeps_history:
            with hook.unhooked():
                value = autograd.WithGradientOf.apply(value.detach(), x)
    observers.mark_of(value).is_bypassed = observers.mark_of(x).is_bypassed
    become(x, value)
    return x


def _without_values(x: Tensor) -> Tensor:
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)


def _view(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """Placeholders for the results of a call, if they turn out to be views of its first argument."""
    x, name = args[0], calls.name_of(func)
    rest = tuple(_without_values(each) for each in args[1:]) if name in calls.LIKE_ANOTHER else args[1:]
    has_tensors = tensors_in(*kwargs.values()) or (name not in calls.LIKE_ANOTHER and tensors_in(rest))
    if has_tensors or (name == "getitem" and not calls.is_basic(rest[0])):
        return NotImplemented
    place, source = place_of(x), source_of(x)
    assert source
    with dispatch.unobserved():
        result = func(place.like, *rest, **kwargs)
    if result is place.like:
        return x
    likes = tensors_in(result)
    if any(each.untyped_storage() is not place.like.untyped_storage() for each in likes):
        return NotImplemented

    views = []
    for number, like in enumerate(likes):
        steps = (*place.steps, Step(replaying(func, rest, kwargs, number), torch.is_grad_enabled(), like))
        root = x if place.root is None else place.root
        with dispatch.inference_like(x):
            views.append(_with_history(Place(like, place.checkpoint, None, root, steps), source))
    return views[0] if isinstance(result, Tensor) else type(result)(views)


def _is_from_outside_checkpoint(x: Tensor) -> bool:
    """A checkpoint must save alike in both passes, and by the second one its input may have been settled."""
    pack = dispatch.saving_hook()
    return pack is not None and pack is not place_of(x).checkpoint()


def _is_current(x: Tensor) -> bool:
    """False for a view whose base has been written to since."""
    return bool(source_of(x)) and place_of(x).like.untyped_storage() is place_of(root_of(x)).like.untyped_storage()


def _as_it_is(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    name = calls.name_of(func)
    if name in calls.LIKE_ANOTHER and args[1:] and isinstance(args[1], Placeholder):
        return func(args[0], _without_values(args[1]), *args[2:], **kwargs)
    if not (args and isinstance(args[0], Placeholder)):
        return NotImplemented
    if name.startswith("new_") and calls.is_pytorchs(func):
        return func(_without_values(args[0]), *args[1:], **kwargs)
    return _view(func, args, kwargs) if calls.may_be_view(func) else NotImplemented


def _placeholders_in(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return [x for x in tensors_in(*dispatch.tree_flatten((args, kwargs))[0]) if isinstance(x, Placeholder)]


def _note_bypass(x: Tensor) -> None:
    """The source has answered a call, so the gradient passes neither `x` nor those that it is a view of."""
    likes = [place_of(root_of(x)).like, *(step.like for step in place_of(x).steps)]
    for like in likes if torch.is_grad_enabled() else ():
        vars(like).get(_MARK, observers.Mark()).is_bypassed = True


def _call(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    name = calls.name_of(func)
    if name in calls.METADATA or (name == "requires_grad" and _is_current(args[0])):
        with hook.unhooked():
            return func(*args, **kwargs)
    are_usable = all(source_of(x) and not _is_from_outside_checkpoint(x) for x in _placeholders_in(args, kwargs))
    if are_usable and not (compiling.is_active() or dispatch.is_transforming()):
        if (result := _as_it_is(func, args, kwargs)) is not NotImplemented:
            return result
        targets = [x for x in tensors_in(*spellings.written(func, args, kwargs)) if isinstance(x, Placeholder)]
        for x in targets or args[:1]:
            for use in source.uses if (source := source_of(x)) else ():
                if (result := use(func, args, kwargs)) is not NotImplemented:
                    if not targets:
                        _note_bypass(x)
                    return result
        given = tensors_in(*args, *kwargs.values())
        for n, x in enumerate(given):
            source = None if any(root_of(x) is root_of(each) for each in targets) else source_of(x)
            if source and (stand_in := source.stand_in(x, func, args, kwargs)) is not None:  # type: ignore[arg-type]
                given[n] = stand_in
                _note_bypass(x)
        args, kwargs = replaced(args, kwargs, given)
    for x in _placeholders_in(args, kwargs):
        settle(x)
    return func(*args, **kwargs)
