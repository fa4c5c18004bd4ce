"""Pass 7: print a program as one self-contained C++ file."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import resources

import torch

from meshfold.kernel.code import Allocate, Do, For, If, Instruction, Let, Operand, Program, Value
from meshfold.kernel.primitives import MATH_LIBRARY

_TYPES = {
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
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_PREFIXES = {"copy": "", "neg": "-", "invert": "~"}
_LANE_BY_LANE = {"sqrt", "floor", "ceil", "trunc", "nearbyint", "pow", "fmod", *MATH_LIBRARY}


@cache
def _prelude() -> str:
    headers = resources.files(__package__)
    return "\n".join((headers / name).read_text() for name in ("vectors.h", "math.h", "threads.h"))


def _literal(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        return f"{int(value)}LL" if value > -(2**63) else "(-9223372036854775807LL - 1)"
    if math.isnan(value):
        return '__builtin_nan("")'
    return repr(float(value)) if math.isfinite(value) else f"{'-' * (value < 0)}__builtin_inf()"


def _name(operand: Operand) -> str:
    return operand.name if isinstance(operand, Value) else f"{operand}LL"


def _type(value: Value) -> str:
    if not value.vector:
        return _TYPES[value.dtype]
    return "Mask" if value.dtype == torch.bool else f"Vector<{_TYPES[value.dtype]}>"


def _cast(target: Value, source: Value) -> str:
    if not target.vector:
        return f"{_type(target)}({source.name})"
    if target.dtype == torch.bool:
        return f"as_mask({source.name} != 0)"
    return f"convert<{_TYPES[target.dtype]}>({'-' * (source.dtype == torch.bool)}{source.name})"


def _expression(let: Let) -> str:
    op, target = let.op, let.target
    args = [_name(arg) for arg in let.args]
    element = _TYPES[target.dtype]
    if op == "const":
        return _literal(let.attr, target.dtype)
    if op in _ARITHMETIC:
        return f" {_ARITHMETIC[op]} ".join(args)
    if op in _COMPARISONS:
        comparison = f" {_COMPARISONS[op]} ".join(args)
        return f"as_mask({comparison})" if target.vector else comparison
    if op in _PREFIXES:
        return _PREFIXES[op] + args[0]
    if op == "not":
        return ("~" if target.vector else "!") + args[0]
    if op == "cast":
        assert isinstance(let.args[0], Value)
        return _cast(target, let.args[0])
    if op == "round":
        return f"round_to<{_TYPES[let.attr]}>({args[0]})"
    if op == "load":
        return f"load({', '.join([f'{args[0]} + {args[1]}', *args[2:]])})"
    if op == "position":
        first = f"{element}({args[0]} + {args[1]})"
        return f"{first} + lane_numbers<{element}>() * {element}({args[2]})" if target.vector else first
    if op == "across_lanes":
        combined = f"a {_ARITHMETIC[let.attr]} b" if let.attr in _ARITHMETIC else f"{let.attr}(a, b)"
        return f"across_lanes({args[0]}, [](auto a, auto b) {{ return {combined}; }})"
    if op in _LANE_BY_LANE or op in ("quotient", "integer_pow"):
        function = f"__builtin_{op}{'f' * (target.dtype == torch.float32)}" if op in _LANE_BY_LANE else op
        if target.vector:
            return f"lane_by_lane([](auto... x) {{ return {function}(x...); }}, {', '.join(args)})"
        return f"{function}({', '.join(args)})"
    return f"{op}({', '.join(args)})"


def _effect(effect: Do) -> str:
    first, second, *rest = map(_name, effect.args)
    if effect.op == "assign":
        return f"{first} = {second};"
    return f"{effect.op}({', '.join([f'{first} + {second}', *rest])});"


def _has_parallel_loop(body: Sequence[Instruction]) -> bool:
    nested = (each for each in body if isinstance(each, For | If))
    return any((isinstance(each, For) and each.parallel) or _has_parallel_loop(each.body) for each in nested)


def _loop(loop: For) -> Iterator[str]:
    index = loop.index.name
    start, stop = ("begin", "end") if loop.parallel else (_name(loop.start), _name(loop.stop))
    lines = [f"for (i64 {index} = {start}; {index} < {stop}; ++{index}) {{", *_block(loop.body), "}"]
    if not loop.parallel:
        yield from lines
        return
    nested = "true" if _has_parallel_loop(loop.body) else "false"
    yield f"parallel_for(team, {_name(loop.stop)}, {nested}, [=](i64 begin, i64 end, Team team) {{"
    yield from (f"  {line}" for line in lines)
    yield "});"


def _lines(instruction: Instruction) -> Iterator[str]:
    match instruction:
        case Let(target, mutable=mutable):
            yield f"{'' if mutable else 'const '}{_type(target)} {target.name} = {_expression(instruction)};"
        case Do():
            yield _effect(instruction)
        case Allocate(buffer, size):
            yield f"Scratch<{_type(buffer)}> {buffer.name}_owner({_name(size)});"
            yield f"{_type(buffer)}* const {buffer.name} = {buffer.name}_owner.data;"
        case For():
            yield from _loop(instruction)
        case If(condition, expected, body):
            yield from (f"if ({'' if expected else '!'}{_name(condition)}) {{", *_block(body), "}")


def _block(body: Sequence[Instruction]) -> Iterator[str]:
    return (f"  {line}" for instruction in body for line in _lines(instruction))


def print_cpp(program: Program) -> str:
    def pointer(buffer: Value) -> str:
        return f"{'' if buffer in program.written else 'const '}{_type(buffer)}*"

    lines = [
        "// Generated by meshfold.",
        "namespace meshfold {",
        f"constexpr int LANES = {max(program.lanes, 2)};",
        f"using MaskLane = {'long long' if program.mask_dtype == torch.int64 else 'int'};",
        "",
        _prelude(),
        'extern "C" void kernel(void* const* tensors, const i64* integers, const f64* reals,',
        "                       int threads, Launcher launcher) {",
        "  const Team team{threads, launcher};",
        *(
            f"  {pointer(b)} const {b.name} = static_cast<{pointer(b)}>(tensors[{n}]);"
            for n, b in enumerate(program.buffers)
        ),
        *(f"  const i64 {value.name} = integers[{n}];" for n, value in enumerate(program.integers)),
        *(f"  const f64 {value.name} = reals[{n}];" for n, value in enumerate(program.reals)),
        *_block(program.body),
        "}",
        "}  // namespace meshfold",
    ]
    return "\n".join(lines) + "\n"
