"""What a loop nest is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from meshfold.folds import TypedFold
from meshfold.kernel.ir.loops import Dim
from meshfold.kernel.ir.nodes import Node, Slot


@dataclass(frozen=True)
class Loop:
    dim: Dim
    body: tuple["Statement", ...]
    serial: bool = False  # even if the dim is parallel


@dataclass(frozen=True)
class Declare:
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Update:
    """Set slots all at once. While every loop of `over` is at its start, `first` is used instead of `values`."""

    slots: tuple[Slot, ...]
    values: tuple[Node, ...]
    first: tuple[Node, ...] = ()
    over: tuple[Dim, ...] = ()


@dataclass(frozen=True)
class Reduce:
    """One pass over a tile: each slot gets the result of its node, which is one of `TILE_REDUCTIONS`."""

    slots: tuple[Slot, ...]
    values: tuple[Node, ...]
    tile: tuple[Dim, ...]
    prefetch: int


@dataclass(frozen=True)
class Write:
    accesses: tuple[int, ...]
    values: tuple[Node, ...]
    only_if: Slot | None = None  # set on the one GPU thread that has the result


@dataclass(frozen=True, eq=False)
class Share:
    """All threads of a block together fill a slot in shared memory."""

    slot: Slot
    value: Node


@dataclass(frozen=True)
class Fetch:
    """A GPU thread copies a load of its own into a slot, undecoded. Into shared memory, it only starts to."""

    slot: Slot
    value: Node


@dataclass(frozen=True)
class Commit:
    """The fetches that were started since the last commit form a batch."""


@dataclass(frozen=True)
class Await:
    """Wait for all batches, or with a loop that committed one in each step, for those up to this step's."""

    dim: Dim | None = None


@dataclass(frozen=True)
class Multiply:
    """A warp adds the product of two tiles to a slot."""

    slot: Slot
    left: Node
    right: Node
    dtype: torch.dtype  # in which the tensor cores get the factors


@dataclass(frozen=True, eq=False)
class Combine:
    """Merge the states of the threads, and then of the blocks, that reduced loops are bound to.

    `owner` is then set on one thread that has the result. With `everywhere`, all threads get it.
    """

    folds: tuple[TypedFold, ...]
    states: tuple[Slot, ...]
    owner: Slot
    everywhere: bool


Statement = Loop | Declare | Update | Reduce | Write | Share | Fetch | Commit | Await | Multiply | Combine
Body = tuple[Statement, ...]


def inside(dims: Sequence[Dim], *body: Statement) -> Body:
    for dim in reversed(dims):
        body = (Loop(dim, body),)
    return body


def contains(body: Body, kinds: tuple[type, ...]) -> bool:
    return any(contains(each.body, kinds) if isinstance(each, Loop) else isinstance(each, kinds) for each in body)


def reads(slots: Sequence[Slot]) -> tuple[Node, ...]:
    return tuple(slot.read() for slot in slots)
