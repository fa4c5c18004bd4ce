"""The registry, and the engine without DTensor."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from support import S, on

import meshfold
from meshfold.dtensor import calls
from meshfold.engine.op import Operand
from meshfold.engine.registry import REGISTRY, op
from meshfold.engine.run import PlannedOp
from meshfold.folds import LogSumExp
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.layout import Layout
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute


def test_a_second_declaration_of_a_name_is_refused():
    before = REGISTRY["softmax"]
    with pytest.raises(ValueError, match="softmax is declared twice"):
        op("softmax")(lambda input: None)
    assert REGISTRY["softmax"] is before


def test_a_documented_op_needs_a_sample():
    with pytest.raises(TypeError, match="both sends and sample"):
        op("frexp", sends="nothing")


def test_a_declined_call_is_decided_once(ranks, monkeypatch):
    answers, answer = [], calls._answer
    monkeypatch.setattr(calls, "_answer", lambda *args: answers.append(args[0].name) or answer(*args))

    def job(mesh):
        x = distribute(torch.arange(4.0), mesh, [S(0)])
        return [torch.max(x, -x).full_tensor().tolist() for _ in range(3)]

    assert on(ranks, (1,), job) == [[[0, 1, 2, 3]] * 3]
    assert answers == ["max"]


def test_the_engine_runs_on_local_tensors_and_a_process_group(ranks):
    x = torch.randn(2, 7, dtype=torch.float64)

    def job(mesh):
        group = mesh.get_group()
        comm = Communicator((group.size(),), (group.rank(),), (group.group_name,), mesh.device_type)
        softmax = REGISTRY["softmax"].decide(Operand(0, (2, 7), x.dtype, False), 1)
        planned = PlannedOp("softmax", softmax, [Layout((3,), (S(1),), (2, 7), x.dtype)], [x.dtype], comm)
        with Meter() as meter:
            return planned.run([x.chunk(3, 1)[group.rank()].to(mesh.device_type)])[0].cpu(), meter.sent

    pieces, sent = zip(*on(ranks, (3,), job), strict=True)
    torch.testing.assert_close(torch.cat(pieces, 1), x.softmax(1))
    assert sent == (2 * 2 * 16,) * 3


def test_nothing_below_the_dtensor_package_names_a_dtensor():
    root = Path(meshfold.__file__).parent
    files = [path for package in ("engine", "mesh", "local", "kernel") for path in (root / package).rglob("*.py")]
    assert len(files) > 50
    assert [
        path for path in files if re.search(r"^from .* import .*\b(DTensor|DeviceMesh)\b", path.read_text(), re.M)
    ] == []


def test_the_public_fold_is_that_of_the_built_in_ops():
    assert isinstance(LogSumExp(torch.float32), meshfold.Fold)
    fold = meshfold.Fold(merge=torch.maximum)
    assert (fold.merge, fold.lift, fold.finish) == (torch.maximum, None, None)


def test_a_users_fold_is_a_dataclass_of_its_steps():
    fold = meshfold.Fold(merge=torch.maximum)
    assert [each.name for each in dataclasses.fields(fold)] == ["merge", "lift", "finish"]
    assert dataclasses.replace(fold, finish=torch.neg) == meshfold.Fold(merge=torch.maximum, finish=torch.neg) != fold
