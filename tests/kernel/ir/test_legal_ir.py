"""The checker that runs on every kernel that these tests build."""

import legal_ir
import pytest
import torch
from legal_ir import FOLD_CODE, GPU_INDEXING, GRADIENT, INDEXING, NEST, SEGMENT, STAGE, TRACE, IllFormedError

import meshfold
from meshfold.folds import Sum
from meshfold.kernel.frontend.aten import primitives
from meshfold.kernel.ir.instructions import Builder, Effect, Opcode
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Address, FoldOver, Slot, node
from meshfold.kernel.ir.statements import Reduce, Update


def make(op, *args, **fields):
    return node(op, torch.float32, *args, **fields)


ONE, TOTAL, SLOT = make(Kind.CONST, attr=1), Sum(torch.float32), Slot(torch.float32)


def test_every_kind_is_in_a_table():
    tables = GRADIENT, SEGMENT, STAGE, NEST, FOLD_CODE, INDEXING, GPU_INDEXING
    assert {op for table in tables for op in table} == {*Kind, *Primitive, *Opcode, *Effect}


@pytest.mark.parametrize(
    ("root", "table", "complaint"),
    [
        (make("neg", ONE), TRACE, "neg is not legal"),
        (make(Primitive.CHAIN, ONE, ONE), TRACE, "chain is not legal"),
        (make(Primitive.NEG, make(Primitive.ADD, ONE)), TRACE, "add cannot take 1"),
        (make(Primitive.ROUND, ONE), TRACE, "round cannot have the attribute None"),
        (make(Kind.WINDOW, ONE, attr=((7,), 9)), TRACE, "window cannot have"),
        (make(Kind.INPUT, attr=0), TRACE, "input is not a value"),
        (make(Primitive.NEG, make(Kind.INPUT, attr=0)), TRACE, "neg cannot use input"),
        (make(Kind.PART, ONE, attr=0), GRADIENT, "part needs a fold"),
        (make(Kind.PART, make(Kind.FOLD, ONE, attr=TOTAL), attr=0), GRADIENT, "fold cannot have"),
        (make(Kind.PART, make(Kind.FOLD, ONE, attr=FoldOver(TOTAL, ())), attr=0), SEGMENT, "fold is not legal"),
        (make(Primitive.NEG, ONE, shape=(3,)), SEGMENT, "still has a shape"),
        (make(Kind.LOAD_AT, attr=Address(0, (1,), 0)), STAGE, "load_at is not legal"),
        (make(Kind.PART, make(Kind.DOMAIN_FOLD, ONE, attr=TOTAL), attr=0), NEST, "domain_fold is not legal"),
    ],
)
def test_an_ill_formed_graph_is_refused(root, table, complaint):
    with pytest.raises(IllFormedError, match=complaint):
        legal_ir.check_nodes([root], table)


@pytest.mark.parametrize("statement", [Update((SLOT,), (make(Kind.COUNT),)), Reduce((SLOT,), (ONE,), (), 0)])
def test_tile_reductions_are_the_roots_of_a_reduce_and_nothing_else(statement):
    with pytest.raises(IllFormedError, match="not legal"):
        legal_ir.check_nest([statement])


@pytest.mark.parametrize(
    ("emit", "complaint"),
    [
        (lambda build: build.do(Effect.BARRIER), "__syncthreads is not legal"),
        (lambda build: build.pure(Opcode.LOAD, torch.int64, 0), "load cannot take 1"),
        (lambda build: build.do(Opcode.COPY, 0), "copy is misplaced"),
        (lambda build: build.add(build.value("v", torch.int64), 1), "undefined value"),
    ],
)
def test_ill_formed_instructions_are_refused(emit, complaint):
    emit(build := Builder())
    with pytest.raises(IllFormedError, match=complaint):
        legal_ir.check_instructions(build.scope.instructions, INDEXING, ())


def test_an_attribute_is_read_only_as_its_own_type():
    with pytest.raises(AssertionError, match="a const node has the attribute 1"):
        _ = ONE.place


def test_a_faulty_pass_fails_the_test_that_runs_it(monkeypatch):
    monkeypatch.setitem(primitives.PRIMITIVES, "neg", lambda _, dtype, x: make(Primitive.SUB, x.node, shape=(3,)))
    with pytest.raises(IllFormedError, match="sub cannot take 1"):
        meshfold.fuse(torch.neg)(torch.ones(3))
