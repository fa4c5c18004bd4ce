"""The lowest IR: typed scalar and vector instructions in nested blocks, ready for a printer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from meshfold.kernel.ir.kinds import Primitive, Symbol
from meshfold.kernel.ir.loops import Mode


class Opcode(Symbol):
    """The instructions with a result, besides the primitives."""

    CONST, COPY, LOAD, POSITION = "const", "copy", "load", "position"
    MOD, CEIL_DIV, CEIL_LOG2, SHIFT_LEFT, SHIFT_RIGHT = "mod", "ceil_div", "ceil_log2", "shift_left", "shift_right"
    SPLAT, LANES_BELOW, FIRST_LANE, ACROSS_LANES = "splat", "lanes_below", "first_lane", "across_lanes"
    # Only on a GPU
    HARDWARE, LOAD_FRESH, ARRIVE = "hardware", "load_fresh", "arrive"
    SHUFFLE_DOWN, SHUFFLE_FIRST = "shuffle_down", "shuffle_first"


class Effect(Symbol):
    """The instructions without one."""

    ASSIGN, STORE, PREFETCH = "assign", "store", "prefetch"
    # Only on a GPU
    BARRIER, SYNCHRONIZE_GRID, MULTIPLY_TILE = "__syncthreads", "synchronize_grid", "multiply_tile"
    COPY_NOW = "copy_now"
    COPY_ASYNC, COMMIT_COPIES, WAIT_FOR_COPIES = "copy_async", "commit_copies", "wait_for_copies"


Operation = Primitive | Opcode
Immediate = float | torch.dtype | Mode | Primitive | None  # of CONST, ROUND, HARDWARE and ACROSS_LANES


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
    op: Operation
    args: tuple[Operand, ...]
    attr: Immediate = None
    mutable: bool = False


@dataclass(frozen=True)
class Do:
    op: Effect
    args: tuple[Operand, ...]
    attr: torch.dtype | None = None  # of the factors of MULTIPLY_TILE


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


_FOLDED: dict[Operation, Callable[[int, int], int]] = {
    Primitive.ADD: lambda a, b: a + b,
    Primitive.SUB: lambda a, b: a - b,
    Primitive.MUL: lambda a, b: a * b,
    Primitive.DIV: lambda a, b: a // b,
    Opcode.MOD: lambda a, b: a % b,
    Opcode.CEIL_DIV: lambda a, b: -(-a // b),
    Primitive.MIN: min,
    Primitive.MAX: max,
    Primitive.OR: lambda a, b: a | b,
    Opcode.SHIFT_LEFT: lambda a, b: a << b,
    Opcode.SHIFT_RIGHT: lambda a, b: a >> b,
}
_NEUTRAL: dict[Operation, int] = {Primitive.ADD: 0, Primitive.OR: 0, Primitive.MUL: 1}
_NEUTRAL_ON_RIGHT: dict[Operation, int] = {**_NEUTRAL, Primitive.SUB: 0, Primitive.DIV: 1, Opcode.CEIL_DIV: 1}


def known_integers(program: Program, extents: Sequence[int]) -> dict[Value, int]:
    """The values at the top of `program` that its sizes alone decide."""
    known = dict(zip(program.integers, extents, strict=False))
    for let in program.body:
        if isinstance(let, Let) and let.op in _FOLDED and all(isinstance(x, int) or x in known for x in let.args):
            known[let.target] = _FOLDED[let.op](*(x if isinstance(x, int) else known[x] for x in let.args))
    return known


def _on_indices(op: Operation) -> Callable[["Builder", Operand, Operand], Operand]:
    folded, left, right = _FOLDED[op], _NEUTRAL.get(op), _NEUTRAL_ON_RIGHT.get(op)
    is_mul, is_mod = op is Primitive.MUL, op is Opcode.MOD

    def emit(builder: "Builder", a: Operand, b: Operand) -> Operand:
        if isinstance(a, int) and isinstance(b, int):
            return folded(a, b)
        if (is_mul and 0 in (a, b)) or (is_mod and b == 1):
            return 0
        if b == right or a == left:
            return a if b == right else b
        is_wide = any(isinstance(x, Value) and x.dtype == torch.int64 for x in (a, b))
        return builder.pure(op, torch.int64 if is_wide else builder.index_dtype, a, b)

    return emit


class Builder:
    """Emits each pure instruction once, in the outermost open scope that has its operands."""

    def __init__(self, index_dtype: torch.dtype = torch.int64) -> None:
        self.scopes, self.index_dtype = [Scope(0)], index_dtype
        self._names = 0

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def value(self, prefix: str, dtype: torch.dtype, vector: bool = False, scope: Scope | None = None) -> Value:
        self._names += 1
        return Value(f"{prefix}{self._names}", dtype, vector, scope or self.scope)

    def pure(
        self, op: Operation, dtype: torch.dtype, *args: Operand, attr: Immediate = None, vector: bool | None = None
    ) -> Value:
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

    def pinned(self, op: Operation, dtype: torch.dtype, *args: Operand, vector: bool, mutable: bool = False) -> Value:
        """An instruction that stays where it is, because it reads memory that changes or relies on a guard."""
        target = self.value("s" if mutable else "v", dtype, vector)
        self.scope.instructions.append(Let(target, op, args, mutable=mutable))
        return target

    # Arithmetic on indices. It is as wide as `index_dtype`, or as a stride that takes part.
    add, sub, mul = _on_indices(Primitive.ADD), _on_indices(Primitive.SUB), _on_indices(Primitive.MUL)
    div, mod, ceil_div = _on_indices(Primitive.DIV), _on_indices(Opcode.MOD), _on_indices(Opcode.CEIL_DIV)
    min, max, bit_or = _on_indices(Primitive.MIN), _on_indices(Primitive.MAX), _on_indices(Primitive.OR)
    shift_left, shift_right = _on_indices(Opcode.SHIFT_LEFT), _on_indices(Opcode.SHIFT_RIGHT)

    def top_variable(self, initial: int) -> Value:
        """An index that keeps its value through all loops."""
        target = self.value("s", torch.int64, scope=self.scopes[0])
        self.scopes[0].instructions.append(Let(target, Opcode.COPY, (initial,), mutable=True))
        return target

    def do(self, op: Effect, *args: Operand, attr: torch.dtype | None = None) -> None:
        self.scope.instructions.append(Do(op, args, attr))
        for scope in self.scopes if op in (Effect.ASSIGN, Effect.STORE, Effect.COPY_NOW, Effect.COPY_ASYNC) else ():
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
            index = self.value(f"{name}_", self.index_dtype)
            yield index
        self.scope.instructions.append(For(index, start, stop, parallel, scope.instructions))

    @contextmanager
    def when(self, condition: Operand, expected: bool = True) -> Iterator[None]:
        with self._nested() as scope:
            yield
        self.scope.instructions.append(If(condition, expected, scope.instructions))
