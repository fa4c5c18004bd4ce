"""The fusion IR: one kind of node, from the traced graph down to a kernel's scalar expressions.

Nodes are interned, so equal expressions are one object and a whole kernel hashes cheaply.

| op | args | attr | meaning |
| --- | --- | --- | --- |
| const | | value | a literal |
| scalar | | index | a number passed at run time |
| input, arange | | index, None | a tensor's memory; the numbers 0, 1, 2... |
| window | base | strides, offset | `base` read at these strides |
| rearrange | x | dim of x for each dim, or None | permute and broadcast |
| cat | parts | dim | the parts joined |
| scatter | x | strides, offset | zeros, with `x` written at these strides: the gradient of a window |
| fold | inputs | fold, dims | the state of a fold, which `part` nodes pick from |
| cast, round | x | None, dtype | convert; drop the bits that `dtype` lacks |
| load, position | | access | an element of memory; the index that it would have |
| reduce | x | kind | a primitive reduction over one tile |
| read | | slot | a value that the loop nest keeps |

Any other op is pointwise, and broadcasts as in PyTorch.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

Shape = tuple[int, ...]

STORABLE = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


class _Seed(int):
    """Among a graph's numbers, this stands for the seed of each call."""


SEED = _Seed()


class UnsupportedOpError(NotImplementedError):
    """The function does something that the kernel compiler cannot express."""


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    dtype: torch.dtype
    args: tuple["Node", ...]
    attr: Any
    shape: Shape


_interned: "weakref.WeakValueDictionary[tuple[object, ...], Node]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


def node(op: str, dtype: torch.dtype, *args: Node, attr: Any = None, shape: Shape = ()) -> Node:
    key = (op, dtype, args, repr(attr) if op == "const" else attr, shape)  # repr tells -0.0 from 0.0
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


def in_rounds(roots: Iterable[Node], op: str) -> list[list[Node]]:
    """The nodes of kind `op`, grouped so that each needs only those of earlier groups."""
    depth: dict[Node, int] = {}
    rounds: list[list[Node]] = []
    for current in walk(roots):
        depth[current] = max((depth[arg] for arg in current.args), default=0)
        if current.op == op:
            if depth[current] == len(rounds):
                rounds.append([])
            rounds[depth[current]].append(current)
            depth[current] += 1
    return rounds
