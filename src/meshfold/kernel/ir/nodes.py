"""The fusion IR: one kind of node, from the traced graph down to a kernel's scalar expressions.

Nodes are interned, so equal expressions are one object and a whole kernel hashes cheaply.
`kinds` says what a node can be.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from meshfold.folds import Dims, TypedFold
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.loops import Dim

Shape = tuple[int, ...]
Expected = TypeVar("Expected")

STORABLE = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


class UnsupportedOpError(NotImplementedError):
    """The function does something that the kernel compiler cannot express."""


class Place(NamedTuple):
    """Where a view lies in the memory of its base."""

    strides: Shape
    offset: int


class Sources(NamedTuple):
    dims: tuple[int | None, ...]  # for each dim of the result, that of the argument; None where it is broadcast


class FoldOver(NamedTuple):
    fold: TypedFold
    dims: Dims


class Address(NamedTuple):
    """Where an element lies, with a stride for each dim of the domain. No buffer: the position itself is the value."""

    buffer: int | None
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Slot:
    """A place for one value for each iteration of the `private` loops. Each GPU thread has its own, unless shared."""

    dtype: torch.dtype
    private: tuple[Dim, ...] = ()
    shared: bool = False
    stored_as: torch.dtype | None = None  # if it holds a tensor's elements as they lie in memory

    def read(self) -> "Node":
        return node(Kind.READ, self.dtype, attr=self)


Attribute = float | torch.dtype | Place | Sources | FoldOver | TypedFold | Address | Primitive | Slot | None


class _AttributeAs(Generic[Expected]):
    """Reads a node's attribute as the type that its kind has."""

    def __init__(self, *types: type[Expected]) -> None:
        self._types = types

    def __get__(self, of: "Node", owner: type) -> Expected:
        assert isinstance(of.attr, self._types), f"a {of.op} node has the attribute {of.attr!r}"
        return of.attr


@dataclass(frozen=True, eq=False)
class Node:
    op: Kind | Primitive
    dtype: torch.dtype
    args: tuple["Node", ...]
    attr: Attribute
    shape: Shape

    literal = _AttributeAs[float](float, int)
    index = _AttributeAs(int)
    narrow_dtype = _AttributeAs(torch.dtype)
    place = _AttributeAs(Place)
    sources = _AttributeAs(Sources)
    over = _AttributeAs(FoldOver)
    fold = _AttributeAs[TypedFold](TypedFold)
    address = _AttributeAs(Address)
    combiner = _AttributeAs(Primitive)
    slot = _AttributeAs(Slot)


_interned: "weakref.WeakValueDictionary[tuple[object, ...], Node]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


def node(op: Kind | Primitive, dtype: torch.dtype, *args: Node, attr: Attribute = None, shape: Shape = ()) -> Node:
    key = (op, dtype, args, repr(attr) if op is Kind.CONST else attr, shape)  # repr tells -0.0 from 0.0
    with _interning:
        return _interned.get(key) or _interned.setdefault(key, Node(op, dtype, args, attr, shape))


def register_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that holds values of `dtype` inside a kernel."""
    if dtype == torch.bool or dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """Each node once, arguments first. The arguments of a node that `enter` refuses are skipped."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if enter(current):
                stack += [(arg, False) for arg in current.args[::-1]]


def rewrite(roots: Iterable[Node], replace: Callable[[Node], Node | None]) -> tuple[Node, ...]:
    """Rebuild expressions with each node for which `replace` has an answer swapped for it."""
    roots = tuple(roots)
    done: dict[Node, Node] = {}

    def needs_rebuilding(old: Node) -> bool:
        if (new := replace(old)) is not None:
            done[old] = new
        return new is None

    for old in walk(roots, needs_rebuilding):
        if old not in done:
            args = tuple(map(done.__getitem__, old.args))
            done[old] = old if args == old.args else node(old.op, old.dtype, *args, attr=old.attr, shape=old.shape)
    return tuple(done[root] for root in roots)


def in_rounds(
    roots: Iterable[Node], chosen: Callable[[Node], bool], enter: Callable[[Node], bool] = lambda _: True
) -> list[list[Node]]:
    """The `chosen` nodes, grouped so that each needs only those of earlier groups."""
    depth: dict[Node, int] = {}
    rounds: list[list[Node]] = []
    for current in walk(roots, enter):
        depth[current] = max((depth[arg] for arg in current.args if enter(current)), default=0)
        if chosen(current):
            if depth[current] == len(rounds):
                rounds.append([])
            rounds[depth[current]].append(current)
            depth[current] += 1
    return rounds
