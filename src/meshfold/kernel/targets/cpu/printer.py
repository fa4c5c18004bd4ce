"""Print a program as one self-contained C++ file."""

from collections.abc import Iterator, Sequence

import torch

from meshfold.kernel.ir.instructions import Allocate, Do, Effect, For, If, Instruction, Let, Opcode, Program, Value
from meshfold.kernel.ir.kinds import MATH_FUNCTIONS, Primitive
from meshfold.kernel.targets.printing import (
    ARITHMETIC,
    C_LIBRARY,
    COMPARISONS,
    TYPES,
    Printer,
    headers,
    name,
    pointer_type,
    scalar_expression,
)

_IN_MATH_H = {Primitive.EXP, Primitive.EXPM1, Primitive.LOG, Primitive.LOG1P, Primitive.TANH}
_BUILT_IN = C_LIBRARY - _IN_MATH_H
# The others are single instructions, or exact. SLEEF's names end in the greatest error, in tenths of the last place.
_IN_SLEEF = dict.fromkeys(MATH_FUNCTIONS - _IN_MATH_H - {Primitive.SQRT, Primitive.COPYSIGN} | {Primitive.POW}, "u10")
_IN_SLEEF |= {Primitive.ERFC: "u15", Primitive.HYPOT: "u05"}
_MOST_TO_UNROLL = 24  # instructions


def _type(value: Value) -> str:
    if not value.vector:
        return TYPES[value.dtype]
    return "Mask" if value.dtype == torch.bool else f"Vector<{TYPES[value.dtype]}>"


def _expression(let: Let) -> str:
    op, target, args = let.op, let.target, [name(arg) for arg in let.args]
    element = TYPES[target.dtype]
    if op is Opcode.ACROSS_LANES:
        assert isinstance(let.attr, Primitive)
        combined = f"a {ARITHMETIC[let.attr]} b" if let.attr in ARITHMETIC else f"{let.attr}(a, b)"
        return f"across_lanes({args[0]}, [](auto a, auto b) {{ return {combined}; }})"
    if op is Opcode.FIRST_LANE:
        return f"{args[0]}[0]"
    function = f"__builtin_{op}{'f' * (target.dtype == torch.float32)}" if op in _BUILT_IN else op
    scalar = (
        f"{function}({', '.join(args)})" if op in _BUILT_IN else scalar_expression(op, target.dtype, args, let.attr)
    )
    of_numbers = f"[](auto... x) {{ return {function}(x...); }}"
    if op in _IN_SLEEF:
        return f"by_sleef(sleef_{op}_{element}, {of_numbers}, {', '.join(f'{_type(target)}({x})' for x in args)})"
    if not target.vector:
        return scalar
    if op in _BUILT_IN or op in (Primitive.QUOTIENT, Primitive.INTEGER_POW, Primitive.PHILOX):
        return f"lane_by_lane({of_numbers}, {', '.join(args)})"
    if op is Primitive.CAST:
        sign = "-" * (isinstance(let.args[0], Value) and let.args[0].dtype == torch.bool)
        return f"as_mask({args[0]} != 0)" if target.dtype == torch.bool else f"convert<{element}>({sign}{args[0]})"
    if op is Opcode.POSITION:
        return f"{scalar} + lane_numbers<{element}>() * {element}({args[2]})"
    return f"as_mask({scalar})" if op in COMPARISONS else f"~{args[0]}" if op is Primitive.NOT else scalar


def _has_parallel_loop(body: Sequence[Instruction]) -> bool:
    nested = (each for each in body if isinstance(each, For | If))
    return any((isinstance(each, For) and each.parallel) or _has_parallel_loop(each.body) for each in nested)


def _is_tight_reduction(loop: For) -> bool:
    """Whether it does so little to one vector that counting its steps shows."""
    ops = [each.op for each in loop.body if isinstance(each, Let | Do)]
    return len(ops) == len(loop.body) <= _MOST_TO_UNROLL and Effect.ASSIGN in ops and ops.count(Opcode.LOAD) == 1


class _CppPrinter(Printer):
    def __init__(self, outputs: frozenset[Value]) -> None:
        self._outputs = outputs
        self.from_sleef: dict[str, None] = {}  # the lines that find the functions

    def effect(self, effect: Do) -> Iterator[str]:
        if effect.op is Effect.STORE and effect.args[0] in self._outputs and len(effect.args) > 3:
            buffer, offset, *others = map(name, effect.args)
            yield f"put({buffer} + {offset}, {', '.join(others)}, streams);"
        else:
            yield from super().effect(effect)

    def let(self, let: Let) -> Iterator[str]:
        if isinstance(op := let.op, Primitive) and op in _IN_SLEEF:
            element = TYPES[let.target.dtype]
            symbol = f'SLEEF_NAME("{op}", "{_IN_SLEEF[op]}", OF_{element})'
            self.from_sleef[f"static void* const sleef_{op}_{element} = in_pytorch({symbol});"] = None
        yield f"{'' if let.mutable else 'const '}{_type(let.target)} {let.target.name} = {_expression(let)};"

    def allocate(self, allocation: Allocate) -> Iterator[str]:
        buffer = allocation.buffer
        yield f"Scratch<{_type(buffer)}> {buffer.name}_owner({name(allocation.size)});"
        yield f"{_type(buffer)}* const {buffer.name} = {buffer.name}_owner.data;"

    def loop(self, loop: For, start: str | None = None, stop: str | None = None) -> Iterator[str]:
        if not loop.parallel:
            if not loop.start and _is_tight_reduction(loop):  # a loop with a start only mops up
                yield "#pragma GCC unroll 4"
            yield from super().loop(loop)
            return
        nested = "true" if _has_parallel_loop(loop.body) else "false"
        yield f"parallel_for(team, {name(loop.stop)}, {nested}, [=](i64 begin, i64 end, Team team) {{"
        yield from (f"  {line}" for line in super().loop(loop, "begin", "end"))
        yield "});"


def print_cpp(program: Program) -> str:
    pointers = [(buffer.name, pointer_type(buffer, program)) for buffer in program.buffers]
    body = (printer := _CppPrinter(program.written)).block(program.body)
    lines = [
        "// Generated by meshfold.",
        "namespace meshfold {",
        f"constexpr int LANES = {max(program.lanes, 2)};",
        f"using MaskLane = {'long long' if program.mask_dtype == torch.int64 else 'int'};",
        "#define INLINE static inline __attribute__((always_inline))",
        "",
        headers("scalars.h", "cpu/vectors.h", "cpu/math.h", "cpu/threads.h"),
        *([headers("cpu/sleef.h"), *printer.from_sleef] if printer.from_sleef else []),
        'extern "C" void kernel(void* const* tensors, const i64* integers, const f64* reals,',
        "                       int threads, Launcher launcher, bool streams) {",
        "  const Team team{threads, launcher};",
        *(f"  {kind} const {each} = static_cast<{kind}>(tensors[{n}]);" for n, (each, kind) in enumerate(pointers)),
        *(f"  const i64 {value.name} = integers[{n}];" for n, value in enumerate(program.integers)),
        *(f"  const f64 {value.name} = reals[{n}];" for n, value in enumerate(program.reals)),
        *body,
        "  finish_streaming();",
        "}",
        "}  // namespace meshfold",
    ]
    return "\n".join(lines) + "\n"
