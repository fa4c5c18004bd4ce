"""`@op`: the one way to declare an op. The hook, docs/ops.md and `meshfold verify` all read the registry."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import Tensor

from meshfold._torch import spellings
from meshfold.engine import arguments, library
from meshfold.engine.arguments import Kwargs
from meshfold.engine.dry_run import MINIATURES, DryRun
from meshfold.engine.op import Op


@dataclass(frozen=True)
class Recipe:
    """An op that is made of others. `steps` takes the call's own arguments, and may return NotImplemented."""

    steps: Callable[..., Any]
    only_reads: bool = False  # It gives Python's or NumPy's values, and so also serves inside a transform.


@dataclass(frozen=True)
class View:
    """A view of the first argument that lies on other ranks than its elements, and so has to be a copy."""

    read: Callable[[Tensor], Tensor]  # from the base to the copy
    write: Callable[[Tensor, Tensor], None] | None  # the copy into the base; None if `read` gives a true view after all


@dataclass(frozen=True)
class Views:
    """Several, which `read` makes at once."""

    each: Sequence[View]
    read: Callable[[Tensor], Sequence[Tensor]]


Decide = Callable[..., Op | View | Views | Recipe | None]
Declared = TypeVar("Declared", bound=Decide | Recipe)


@dataclass(frozen=True, eq=False)
class Declaration:
    name: str
    decide: Decide | Recipe
    dry_run: DryRun = MINIATURES
    when: Callable[..., bool] | None = None
    sends: str | None = None
    sample: str | None = None

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self._function).parameters

    @property
    def _function(self) -> Callable[..., Any]:
        return self.decide.steps if isinstance(self.decide, Recipe) else self.decide

    @property
    def family(self) -> str:
        return (self._function.func if isinstance(self._function, partial) else self._function).__module__

    @property
    def public_name(self) -> str:
        return spellings.public_name(self.name)

    def keywords(self, kwargs: Kwargs) -> Kwargs:
        """Under the names of `parameters`. Only PyTorch's own ops have several names for one."""
        if "::" in self.name or not kwargs:
            return kwargs
        kwargs = arguments.canonical(kwargs)
        return {"input" if name == "A" and "input" in self.parameters else name: v for name, v in kwargs.items()}


REGISTRY: dict[str, Declaration] = {}


def op(
    *names: str,
    also: Sequence[str] = (),
    sends: str | None = None,
    sample: str | None = None,
    dry_run: DryRun = MINIATURES,
    when: Callable[..., bool] | None = None,
    schema: str | None = None,
) -> Callable[[Declared], Declared]:
    """Take over every spelling of the ops with these names.

    It marks a function with their signature, which gets an `Operand` for each tensor. That returns an `Op`, a `View`,
    a `Recipe`, or None to leave the call to DTensor, and the answer is cached. It may also mark a `Recipe` itself.

    also: more names, which the docs and `meshfold verify` leave out.
    sends: for the docs, what is sent along a sharded dim.
    sample: for `meshfold verify`, a call on the tensors of `tools.samples`, with `OP` for the name.
    dry_run: how a new kind of call is tried, before the function sees it.
    when: a cheap test of the call's own arguments. If it fails, the call goes to DTensor at once.
    schema: defines a `torch.library` op of this name, which runs the `FusedOp` on plain tensors too.
    """
    if (sends is None) != (sample is None):
        raise TypeError(f"{names[0]} needs both sends and sample, or neither")

    def register(decide: Declared) -> Declared:
        for name in (*names, *also):
            if name in REGISTRY and is_built_in(name):
                raise ValueError(f"{name} is declared twice")
            how = library.define(name, schema, decide) if schema else dry_run  # type: ignore[arg-type]
            REGISTRY[name] = Declaration(name, decide, how, when, *((sends, sample) if name in names else ()))
        return decide

    return register


def is_built_in(name: str) -> bool:
    return "::" not in name or name.startswith("meshfold::")


def documented() -> list[Declaration]:
    return sorted((each for each in REGISTRY.values() if each.sends), key=lambda each: each.family)
