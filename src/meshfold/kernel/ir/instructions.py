"""The lowest IR: typed scalar and vector instructions in nested blocks, ready for a printer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class Scope:
    depth: int
    instructions: list["Instruction"] = field(default_factory=list)
    computed: dict[tuple[object, ...], "Value"] = field(default_factory=dict)
    written: set["Operand"] = field(default_factory=set)  # variables and buffers; no read of one may leave the scope


@dataclass(eq=False, slots=True)
class Value:
    name: str
    dtype: torch.dtype
    vector: bool
    scope: Scope = field(repr=False)


Operand = Value | int  # a bare int is a constant index


@dataclass(slots=True)
class Let:
    target: Value
    op: str
    args: tuple[Operand, ...]
    attr: Any = None
    mutable: bool = False


@dataclass(frozen=True)
class Do:
    """An instruction with no result, such as assign, store or a barrier."""

    op: str
    args: tuple[Operand, ...]
    attr: Any = None


@dataclass(frozen=True)
class Allocate:
    buffer: Value
    size: Operand
    shared_at: Operand | None = None  # its offset in a GPU block's shared memory, in bytes


@dataclass(frozen=True)
class For:
    index: Value
    start: Operand
    stop: Operand
    parallel: bool
    body: list["Instruction"]


@dataclass(frozen=True)
class If:
    condition: Operand
    expected: bool
    body: list["Instruction"]


Instruction = Let | Do | Allocate | For | If


@dataclass(frozen=True)
class Program:
    """A kernel. It takes a pointer for each of `buffers`, then `integers` and `reals` by value."""

    buffers: tuple[Value, ...]
    written: frozenset[Value]
    integers: tuple[Value, ...]
    reals: tuple[Value, ...]
    lanes: int
    mask_dtype: torch.dtype  # the integer type of one lane of a vector of bools
    body: list[Instruction]


_FOLDED: dict[str, Callable[[int, int], int]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "ceil_div": lambda a, b: -(-a // b),
    "min": min,
    "max": max,
    "or": lambda a, b: a | b,
    "shift_left": lambda a, b: a << b,
    "shift_right": lambda a, b: a >> b,
}


def known_integers(program: Program, extents: Sequence[int]) -> dict[Value, int]:
    """The values at the top of `program` that its sizes alone decide."""
    known = dict(zip(program.integers, extents, strict=False))
    for let in program.body:
        if isinstance(let, Let) and let.op in _FOLDED and all(isinstance(x, int) or x in known for x in let.args):
            known[let.target] = _FOLDED[let.op](*(x if isinstance(x, int) else known[x] for x in let.args))
    return known


class Builder:
    """Emits each pure instruction once, in the outermost open scope that has its operands."""

    def __init__(self) -> None:
        self.scopes = [Scope(0)]
        self._names = 0

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def value(self, prefix: str, dtype: torch.dtype, vector: bool = False, scope: Scope | None = None) -> Value:
        self._names += 1
        return Value(f"{prefix}{self._names}", dtype, vector, scope or self.scope)

    def pure(self, op: str, dtype: torch.dtype, *args: Operand, attr: Any = None, vector: bool | None = None) -> Value:
        depth, takes_vector = 0, False
        for arg in args:
            if isinstance(arg, Value):
                depth, takes_vector = max(depth, arg.scope.depth), takes_vector or arg.vector
                while depth + 1 < len(self.scopes) and arg in self.scopes[depth + 1].written:
                    depth += 1
        scope, vector = self.scopes[depth], takes_vector if vector is None else vector
        key = (op, dtype, args, repr(attr), vector)
        if (target := scope.computed.get(key)) is None:
            scope.computed[key] = target = self.value("v", dtype, vector, scope)
            scope.instructions.append(Let(target, op, args, attr))
        return target

    def pinned(self, op: str, dtype: torch.dtype, *args: Operand, vector: bool, mutable: bool = False) -> Value:
        """An instruction that stays where it is, because it reads memory that changes or relies on a guard."""
        target = self.value("s" if mutable else "v", dtype, vector)
        self.scope.instructions.append(Let(target, op, args, mutable=mutable))
        return target

    def index(self, op: str, a: Operand, b: Operand) -> Operand:
        """Arithmetic on indices, which are 64 bits wide."""
        if isinstance(a, int) and isinstance(b, int):
            return _FOLDED[op](a, b)
        if (op == "mul" and 0 in (a, b)) or (op == "mod" and b == 1):
            return 0
        if (op, b) in {("add", 0), ("sub", 0), ("or", 0), ("mul", 1), ("div", 1), ("ceil_div", 1)}:
            return a
        if (op, a) in {("add", 0), ("or", 0), ("mul", 1)}:
            return b
        return self.pure(op, torch.int64, a, b)

    def top_variable(self, initial: int) -> Value:
        """An index that keeps its value through all loops."""
        target = self.value("s", torch.int64, scope=self.scopes[0])
        self.scopes[0].instructions.append(Let(target, "copy", (initial,), mutable=True))
        return target

    def do(self, op: str, *args: Operand, attr: Any = None) -> None:
        self.scope.instructions.append(Do(op, args, attr))
        for scope in self.scopes if op in ("assign", "store") else ():
            scope.written.add(args[0])

    @contextmanager
    def _nested(self) -> Iterator[Scope]:
        self.scopes.append(Scope(len(self.scopes)))
        yield self.scope
        self.scopes.pop()

    # A loop or branch joins its parent only once it is complete, so what was hoisted out of it comes first.
    @contextmanager
    def loop(self, name: str, start: Operand, stop: Operand, parallel: bool = False) -> Iterator[Value]:
        with self._nested() as scope:
            index = self.value(f"{name}_", torch.int64)
            yield index
        self.scope.instructions.append(For(index, start, stop, parallel, scope.instructions))

    @contextmanager
    def when(self, condition: Operand, expected: bool = True) -> Iterator[None]:
        with self._nested() as scope:
            yield
        self.scope.instructions.append(If(condition, expected, scope.instructions))
