"""Pass 7: what the C++ and CUDA printers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources

import torch

from meshfold.kernel.ir.instructions import (
    Allocate,
    Do,
    Effect,
    For,
    If,
    Immediate,
    Instruction,
    Let,
    Opcode,
    Operand,
    Operation,
    Program,
    Value,
)
from meshfold.kernel.ir.kinds import MATH_FUNCTIONS, ROUNDINGS, Primitive

TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
ARITHMETIC: dict[Operation, str] = {
    Primitive.ADD: "+",
    Primitive.SUB: "-",
    Primitive.MUL: "*",
    Primitive.DIV: "/",
    Opcode.MOD: "%",
    Primitive.AND: "&",
    Primitive.OR: "|",
    Primitive.XOR: "^",
}
COMPARISONS: dict[Operation, str] = {Primitive.EQ: "==", Primitive.NE: "!=", Primitive.LT: "<", Primitive.LE: "<="}
C_LIBRARY = {*MATH_FUNCTIONS, *ROUNDINGS, Primitive.POW, Primitive.FMOD}
_INFIXES: dict[Operation, str] = {**ARITHMETIC, **COMPARISONS, Opcode.SHIFT_LEFT: "<<", Opcode.SHIFT_RIGHT: ">>"}
_PREFIXES: dict[Operation, str] = {
    Opcode.COPY: "",
    Primitive.DETACH: "",
    Primitive.NEG: "-",
    Primitive.INVERT: "~",
    Primitive.NOT: "!",
}
_CLAMPS: dict[Operation, Operation] = {Primitive.AT_LEAST: Primitive.MAX, Primitive.AT_MOST: Primitive.MIN}
_ON_MEMORY = {Opcode.LOAD, Opcode.LOAD_FRESH, Opcode.ARRIVE, Effect.STORE, Effect.PREFETCH, Effect.SYNCHRONIZE_GRID}


@cache
def headers(*names: str) -> str:
    return "\n".join((resources.files("meshfold.kernel.targets") / name).read_text() for name in names)


def name(operand: Operand) -> str:
    return operand.name if isinstance(operand, Value) else f"{operand}LL"


def _literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        return f"{int(value)}LL" if value > -(2**63) else "(-9223372036854775807LL - 1)"
    if math.isnan(value):
        return "not_a_number()"
    return repr(float(value)) if math.isfinite(value) else f"{'-' * (value < 0)}infinity()"


def scalar_expression(op: Operation, dtype: torch.dtype, args: Sequence[str], attr: Immediate = None) -> str:
    if op is Opcode.CONST:
        assert isinstance(attr, int | float)
        return _literal(attr, dtype)
    if op in _INFIXES:
        return f" {_INFIXES[op]} ".join(args)
    if op in _PREFIXES:
        return _PREFIXES[op] + args[0]
    if op is Primitive.CAST:
        return f"{TYPES[dtype]}({args[0]})"
    if op is Primitive.ROUND:
        assert isinstance(attr, torch.dtype)
        return f"round_to<{TYPES[attr]}>({args[0]})"
    if op is Opcode.POSITION:
        return f"{TYPES[dtype]}({args[0]} + {args[1]})"
    return call(_CLAMPS.get(op, op), args)  # a clamp differs only in the gradient of a tie


def call(op: Operation | Effect, args: Sequence[str]) -> str:
    """Memory operations take a pointer and an offset first."""
    if op in _ON_MEMORY:
        args = [f"{args[0]} + {args[1]}", *args[2:]]
    return f"{op}({', '.join(args)})"


def pointer_type(buffer: Value, program: Program) -> str:
    return f"{'' if buffer in program.written else 'const '}{TYPES[buffer.dtype]}*"


class Printer(ABC):
    name = staticmethod(name)

    @abstractmethod
    def let(self, let: Let) -> Iterator[str]: ...

    @abstractmethod
    def allocate(self, allocation: Allocate) -> Iterator[str]: ...

    def effect(self, effect: Do) -> Iterator[str]:
        args = [self.name(arg) for arg in effect.args]
        yield f"{args[0]} = {args[1]};" if effect.op is Effect.ASSIGN else f"{call(effect.op, args)};"

    def loop(self, loop: For, start: str | None = None, stop: str | None = None) -> Iterator[str]:
        index, start, stop = loop.index.name, start or self.name(loop.start), stop or self.name(loop.stop)
        yield f"for ({TYPES[loop.index.dtype]} {index} = {start}; {index} < {stop}; ++{index}) {{"
        yield from self.block(loop.body)
        yield "}"

    def block(self, body: Sequence[Instruction]) -> list[str]:
        return [f"  {line}" for instruction in body for line in self._lines(instruction)]

    def _lines(self, instruction: Instruction) -> Iterator[str]:
        match instruction:
            case Let():
                yield from self.let(instruction)
            case Do():
                yield from self.effect(instruction)
            case Allocate():
                yield from self.allocate(instruction)
            case For():
                yield from self.loop(instruction)
            case If(condition, expected, body):
                yield from (f"if ({'' if expected else '!'}{name(condition)}) {{", *self.block(body), "}")
