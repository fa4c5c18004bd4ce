"""Print a program as one self-contained CUDA file. A vector becomes a short array, and its ops unrolled loops."""

from collections.abc import Iterator

import torch

from meshfold.kernel.ir.instructions import Allocate, Do, Effect, Let, Opcode, Operand, Value
from meshfold.kernel.ir.kinds import Primitive
from meshfold.kernel.ir.loops import Mode
from meshfold.kernel.targets.cuda.program import GridProgram
from meshfold.kernel.targets.printing import C_LIBRARY, TYPES, Printer, headers, pointer_type, scalar_expression


def _type(value: Value) -> str:
    return f"Vector<{TYPES[value.dtype]}>" if value.vector else TYPES[value.dtype]


def name(operand: Operand) -> str:
    """A bare number widens nothing."""
    return operand.name if isinstance(operand, Value) else str(operand)


def _tree(combiner: Primitive, dtype: torch.dtype, terms: list[str]) -> str:
    if len(terms) == 1:
        return terms[0]
    halves = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    return f"({scalar_expression(combiner, dtype, [_tree(combiner, dtype, half) for half in halves])})"


def _one_lane(let: Let, quick_exp: bool) -> str:
    """The expression for lane `lane` of the result, or for all of a scalar one."""
    op, dtype = let.op, let.target.dtype
    args = [name(arg) + ".at[lane]" * (isinstance(arg, Value) and arg.vector) for arg in let.args]
    if op is Opcode.HARDWARE:
        assert isinstance(let.attr, Mode)
        kind, axis = let.attr.value.split(".")
        return f"{kind}Idx.{axis}"
    if op is Opcode.LANES_BELOW:
        return f"lane < {args[0]}"
    if op in (Opcode.POSITION, Opcode.LOAD_FRESH) and let.target.vector:
        args = [args[0], f"{args[1]} + lane * {args[2]}"]
    if op in (Primitive.MIN, Primitive.MAX):  # of indices that differ in width, too
        args = [f"{TYPES[dtype]}({each})" for each in args]
    if op is Primitive.EXP and quick_exp and dtype == torch.float32:
        return f"quick_exp({args[0]})"
    if op in C_LIBRARY:
        return f"::{op}{'f' * (dtype == torch.float32)}({', '.join(args)})"
    return scalar_expression(Opcode.COPY if op is Opcode.SPLAT else op, dtype, args, let.attr)


class _CudaPrinter(Printer):
    name = staticmethod(name)

    def __init__(self, program: GridProgram) -> None:
        self._lanes, self._quick_exp = program.lanes, program.quick_exp

    def let(self, let: Let) -> Iterator[str]:
        target, args = let.target, [name(arg) for arg in let.args]
        declared = f"{'' if let.mutable else 'const '}{_type(target)} {target.name}"
        if let.op is Opcode.ACROSS_LANES:
            combiner = let.attr
            assert isinstance(combiner, Primitive)
            lanes = [f"{args[0]}.at[{lane}]" for lane in range(self._lanes)]
            yield f"{declared} = {_tree(combiner, target.dtype, lanes)};"
        elif let.op is Opcode.FIRST_LANE:
            yield f"{declared} = {args[0]}.at[0];"
        elif let.op in (Opcode.LOAD, Opcode.COPY):
            yield f"{declared} = {scalar_expression(let.op, target.dtype, args)};"
        elif target.vector:
            value = _one_lane(let, self._quick_exp)
            yield f"{_type(target)} {target.name}; EACH_LANE {target.name}.at[lane] = {value};"
        else:
            yield f"{declared} = {_one_lane(let, self._quick_exp)};"

    def allocate(self, allocation: Allocate) -> Iterator[str]:
        kind, buffer = TYPES[allocation.buffer.dtype], allocation.buffer.name
        if allocation.shared_at is None:
            yield f"alignas(16) {kind} {buffer}[{name(allocation.size)}] = {{}};"
        else:
            yield f"{kind}* const {buffer} = reinterpret_cast<{kind}*>(shared_memory + {name(allocation.shared_at)});"

    def effect(self, effect: Do) -> Iterator[str]:
        if effect.op in (Effect.COPY_NOW, Effect.COPY_ASYNC):
            target, place, source, offset, count = map(name, effect.args)
            yield f"{effect.op}<{count}>({target} + {place}, {source} + {offset});"
            return
        if effect.op is not Effect.MULTIPLY_TILE:
            yield from super().effect(effect)
            return
        assert effect.attr
        sums, offset, *values = map(name, effect.args)
        pairs = [
            f"pair<{TYPES[effect.attr]}>({low}, {high})" for low, high in zip(values[::2], values[1::2], strict=True)
        ]
        function = "multiply_halves" if effect.attr == torch.float16 else "multiply_bfloats"
        yield f"{{ const u32 left[] = {{{', '.join(pairs[:4])}}}, right[] = {{{', '.join(pairs[4:])}}};"
        yield f"  {function}({sums} + {offset}, left, right); }}"


def print_cuda(program: GridProgram) -> str:
    parameters = [
        *(f"{pointer_type(buffer, program)} __restrict__ {buffer.name}" for buffer in program.buffers),
        *(f"{_type(scratch.buffer)}* {scratch.buffer.name}" for scratch in program.scratch),
        *(f"{_type(value)} {value.name}" for value in (*program.integers, *program.reals)),
    ]
    lengths = [each for each in program.block if isinstance(each, int)]
    most_threads = lengths[0] * lengths[1] * lengths[2] if len(lengths) == 3 else 1024
    fewest_blocks = 2 if most_threads <= 256 else 1  # left to itself, the assembler spills to fit in one more
    lines = [
        "// Generated by meshfold.",
        "#define INLINE static __device__ __forceinline__",
        "extern __shared__ __align__(16) unsigned char shared_memory[];",
        "namespace meshfold {",
        f"constexpr int LANES = {program.lanes};",
        f"constexpr bool ALIGNED = {str(program.aligned).lower()};",
        "",
        headers("scalars.h", "cuda/device.h"),
        f'extern "C" __global__ void __launch_bounds__({most_threads}, {fewest_blocks}) kernel(',
        ",\n".join(f"    {each}" for each in parameters) + ") {",
        *_CudaPrinter(program).block(program.body),
        "}",
        "}  // namespace meshfold",
    ]
    return "\n".join(lines) + "\n"
