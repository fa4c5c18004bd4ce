"""What each pass of the compiler may produce, and a checker for it."""

from typing import NamedTuple

import pytest
import torch

from meshfold.folds import TypedFold
from meshfold.kernel import fused, pipeline, user_code
from meshfold.kernel.frontend import fold_code
from meshfold.kernel.ir import instructions, statements
from meshfold.kernel.ir.instructions import Effect, Opcode, Value
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.loops import Mode
from meshfold.kernel.ir.nodes import Address, FoldOver, Node, Place, Slot, Sources, walk

P = Primitive
SOME = range(1, 1 << 20)


class Legal(NamedTuple):
    arities: tuple | range
    attribute: type = type(None)


POINTWISE = {
    **dict.fromkeys(P, Legal((1,))),
    **dict.fromkeys((P.ADD, P.SUB, P.MUL, P.CHAIN, P.DIV, P.QUOTIENT, P.FMOD, P.POW, P.INTEGER_POW), Legal((2,))),
    **dict.fromkeys((P.MAX, P.MIN, P.AT_LEAST, P.AT_MOST, P.COPYSIGN, P.HYPOT, P.ATAN2), Legal((2,))),
    **dict.fromkeys((P.EQ, P.NE, P.LT, P.LE, P.AND, P.OR, P.XOR), Legal((2,))),
    **dict.fromkeys((P.SELECT, P.PHILOX), Legal((3,))),
    P.ROUND: Legal((1,), torch.dtype),
}
_EXPRESSION = {**POINTWISE, Kind.CONST: Legal((0,), int | float), Kind.SCALAR: Legal((0,), int)}
_FOLDS = {Kind.DOMAIN_FOLD: Legal(SOME, TypedFold), Kind.PART: Legal((1,), int)}
_ACCESSES = dict.fromkeys((Kind.LOAD, Kind.POSITION), Legal((0,), int))

GRADIENT = {
    **_EXPRESSION,
    Kind.INPUT: Legal((0,), int),
    Kind.ARANGE: Legal((0,)),
    Kind.WINDOW: Legal((1,), Place),
    Kind.SCATTER: Legal((1,), Place),
    Kind.REARRANGE: Legal((1,), Sources),
    Kind.CAT: Legal(SOME, int),
    Kind.FOLD: Legal(SOME, FoldOver),
    Kind.PART: Legal((1,), int),
}
TRACE = {op: legal for op, legal in GRADIENT.items() if op not in (Kind.SCATTER, P.CHAIN)}
SEGMENT = {**_EXPRESSION, **_FOLDS, **dict.fromkeys((Kind.LOAD_AT, Kind.POSITION_AT), Legal((0,), Address))}
STAGE = {**_EXPRESSION, **_FOLDS, **_ACCESSES}
NEST = {**_EXPRESSION, **_ACCESSES, Kind.READ: Legal((0,), Slot)}
TILE = {Kind.REDUCE: Legal((1,), Primitive), Kind.FIRST: Legal((1,)), Kind.COUNT: Legal((0,))}  # roots of a `Reduce`
FOLD_CODE = {**POINTWISE, **TILE, Kind.CONST: _EXPRESSION[Kind.CONST], Kind.ARGUMENT: Legal((0,), int)}

# An access to a vector has two more operands: the stride between lanes, and how many are in range.
INDEXING = {
    **POINTWISE,
    **dict.fromkeys((Opcode.COPY, Opcode.SPLAT, Opcode.LANES_BELOW, Opcode.FIRST_LANE), Legal((1,))),
    **dict.fromkeys((Opcode.MOD, Opcode.CEIL_DIV, Effect.ASSIGN, Effect.PREFETCH), Legal((2,))),
    **dict.fromkeys((Opcode.LOAD, Opcode.POSITION), Legal((2, 4))),
    Opcode.CONST: Legal((0,), int | float),
    Opcode.ACROSS_LANES: Legal((1,), Primitive),
    Effect.STORE: Legal((3, 5)),
}
GPU_INDEXING = {
    **{op: legal for op, legal in INDEXING.items() if op is not Effect.PREFETCH},
    **dict.fromkeys((Effect.BARRIER, Effect.COMMIT_COPIES), Legal((0,))),
    **dict.fromkeys((Opcode.CEIL_LOG2, Opcode.SHUFFLE_FIRST, Effect.WAIT_FOR_COPIES), Legal((1,))),
    **dict.fromkeys((Opcode.SHIFT_LEFT, Opcode.SHIFT_RIGHT, Opcode.SHUFFLE_DOWN), Legal((2,))),
    **dict.fromkeys((Effect.COPY_NOW, Effect.COPY_ASYNC), Legal((5,))),
    Effect.SYNCHRONIZE_GRID: Legal((4,)),
    Opcode.HARDWARE: Legal((0,), Mode),
    Opcode.LOAD_FRESH: Legal((2, 4)),
    Opcode.ARRIVE: Legal((3,)),
    Effect.MULTIPLY_TILE: Legal((14,), torch.dtype),
}

# These stand for memory or for several values, so only one kind of node can use each.
ONLY_UNDER = {Kind.INPUT: Kind.WINDOW, Kind.ARANGE: Kind.WINDOW, Kind.FOLD: Kind.PART, Kind.DOMAIN_FOLD: Kind.PART}


class IllFormedError(BaseException):
    """Not an Exception, so that no fallback to PyTorch hides it."""


def require(holds, complaint):
    if not holds:
        raise IllFormedError(complaint)


def check_one(each, table):
    """A node or an instruction, by itself."""
    require(each.op in table, f"{each.op} is not legal after this pass")
    arities, attribute = table[each.op]
    require(len(each.args) in arities, f"{each.op} cannot take {len(each.args)} arguments")
    require(isinstance(each.attr, attribute), f"{each.op} cannot have the attribute {each.attr!r}")


def check_nodes(roots, table):
    roots = list(roots)
    for root in roots:
        require(root.op not in ONLY_UNDER, f"{root.op} is not a value")
    for each in walk(roots):
        check_one(each, table)
        require(Kind.WINDOW in table or not each.shape, f"{each.op} still has a shape")
        for arg in each.args:
            require(ONLY_UNDER.get(arg.op, each.op) is each.op, f"{each.op} cannot use {arg.op}")
        require(each.op is not Kind.PART or ONLY_UNDER.get(each.args[0].op) is Kind.PART, "part needs a fold")


def check_nest(body):
    for each in body:
        if isinstance(each, statements.Loop):
            check_nest(each.body)
        elif isinstance(each, statements.Reduce):
            for reduction in each.values:
                check_one(reduction, TILE)
                check_nodes(reduction.args, NEST)
        else:
            fields = (x for field in vars(each).values() for x in (field if isinstance(field, tuple) else [field]))
            check_nodes((x for x in fields if isinstance(x, Node)), NEST)


def check_instructions(body, table, defined):
    defined = set(defined)
    for each in body:
        if isinstance(each, instructions.For):
            check_instructions(each.body, table, {*defined, each.index})
        elif isinstance(each, instructions.If):
            check_instructions(each.body, table, defined)
        elif isinstance(each, instructions.Allocate):
            defined.add(each.buffer)
        else:
            check_one(each, table)
            require(isinstance(each.op, Effect) == isinstance(each, instructions.Do), f"{each.op} is misplaced")
            require({x for x in each.args if isinstance(x, Value)} <= defined, f"{each.op} uses an undefined value")
            defined.add(getattr(each, "target", None))


def check_graph(graph, table):
    check_nodes((value for value, _ in graph.outputs), table)


def check_pipeline(built):
    check_graph(built.graph, GRADIENT)
    for _, results in built.segments:
        check_nodes((each.value for each in results), SEGMENT)
    for stage, _ in built.stages:
        check_nodes((value for _, value in stage.writes), STAGE)
    for loops, nest, program, _ in built.kernels:
        check_nest(nest)
        scratch = (each.buffer for each in getattr(program, "scratch", ()))
        parameters = {*program.buffers, *program.integers, *program.reals, *scratch}
        check_instructions(program.body, GPU_INDEXING if loops.on_gpu else INDEXING, parameters)


def checked(function, check):
    """`function`, followed by `check(result, first argument)`."""

    def run(first, *args, **kwargs):
        result = function(first, *args, **kwargs)
        check(result, first)
        return result

    return run


def check_everything_built(monkeypatch):
    for owner, name, check in (
        (fused, "trace", lambda graph, _: check_graph(graph, TRACE)),
        (user_code, "trace", lambda graph, _: check_graph(graph, TRACE)),
        (fold_code, "_trace", lambda code, _: check_nodes(code, FOLD_CODE)),
        (pipeline.Pipeline, "__init__", lambda _, built: check_pipeline(built)),
    ):
        monkeypatch.setattr(owner, name, checked(getattr(owner, name), check))


_patches_of_rank = pytest.MonkeyPatch()


def start_on_rank(mesh):
    check_everything_built(_patches_of_rank)


def stop_on_rank(mesh):
    _patches_of_rank.undo()
