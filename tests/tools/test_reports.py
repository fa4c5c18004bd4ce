"""traffic and explain."""

import json
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import R, S, exhaustive_except, on

import meshfold
from meshfold.cli.explain import _CALLS, example
from meshfold.folds import library
from meshfold.tools.device_check.paths import never_resharding
from meshfold.tools.explain import explanation, sent, steps
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute


def test_traffic_by_op_and_line(gloo):
    def job(mesh):
        x, first = distribute(torch.randn(4, 1000), mesh, [S(1)]).requires_grad_(), sys._getframe().f_lineno
        with meshfold.traffic() as found:
            y = x.softmax(1)
            x.detach().repeat(2, 2)
            for _ in range(3):
                x.detach().softmax(1)
            dist.all_reduce(torch.ones(100), group=mesh.get_group())
            y.backward(y.detach())
        rows = [(row.op, int(row.line.split(":")[1]) - first, row.implicit, row.collectives) for row in found.by_line]
        return rows, [(row.op, row.sent) for row in found.by_op], found.json(), str(found)

    for rows, by_op, as_json, text in on(gloo, (2,), job):
        assert rows == [
            ("repeat", 3, True, 1),
            ("all_reduce", 6, False, 1),
            ("softmax", 5, False, 3),
            ("softmax", 2, False, 1),
            ("softmax backward", 2, False, 1),
        ]
        assert by_op == [("repeat", 8000), ("all_reduce", 400), ("softmax", 4 * 48), ("softmax backward", 32)]
        assert json.loads(as_json)["sent"] == sum(size for _, size in by_op)
        assert re.search(r"8 kB +8 kB +1  repeat \(implicit\) +\S+:\d+", text)


def test_traffic_of_stock_dtensor(gloo):
    def job(mesh):
        meshfold.disable()
        with meshfold.traffic() as found:
            distribute(torch.randn(4, 1000), mesh, [S(1)]).softmax(1)
        return [(row.op, row.implicit, row.sent) for row in found.by_op]

    assert on(gloo, (2,), job) == [[("_softmax", True, 8000)]] * 2


def program(x, labels):
    return F.cross_entropy(x[:, :-1] * 2, labels), x.detach().full_tensor()


def test_explain_runs_once_and_agrees_with_shapes_alone(gloo):
    def job(mesh):
        with mock.patch.object(library, "HOSTS", frozenset()), never_resharding():  # shapes alone stand for GPUs
            return compared(mesh)

    def compared(mesh):
        args = distribute(torch.randn(4, 1001), mesh, [S(1)]).requires_grad_(), distribute(torch.arange(4), mesh, [R])
        with Meter() as meter:
            program(*args)
        found = steps(program, args)
        real = [(step.op, sent(step.forward), sent(step.backward)) for step in found]
        imagined = real
        if mesh.get_rank() == 0:
            imagined = steps(program, [torch.empty(4, 1001, requires_grad=True), torch.arange(4)], [2], [[S(1)], None])
            imagined = [(step.op, sent(step.forward), sent(step.backward)) for step in imagined]
        shape = args[0].sum(1).full_tensor().shape  # the real group is still there
        assert real == imagined and sum(forward for _, forward, _ in real) == meter.sent
        return explanation(found), shape

    text, _ = on(gloo, (2,), job)[0]
    assert re.search(r"x\[\.\.\.\] +exchange.*\nmul +local.*\ncross_entropy +fold.* 8 kB.*\nfull_tensor", text, re.S)


@pytest.mark.parametrize(
    "op",
    exhaustive_except(
        _CALLS,
        "mean",
        "softmax",
        "sort",
        "cumsum",
        "topk",
        "quantile",
        "chunk",
        "cross_entropy",
        "mse_loss",
        "layer_norm",
        "max_pool2d",
    ),
)
def test_sample_calls_of_the_command(op):
    shape = [8, 4, 4096, 16] if op in ("conv2d", "max_pool2d", "avg_pool2d", "interpolate") else [8, 4, 1 << 16]
    function, args, placements = example(op, shape, [S(0), S(2)], 2)
    with never_resharding():  # these shards are small for a GPU
        (step,) = steps(function, args, {"dp": 2, "tp": 4}, placements)
    assert not isinstance(step.backward, str)
    assert "sort" in op or op in ("chunk", "glu", "flip") or sent(step.forward) < args[0].nbytes / 20


@pytest.mark.parametrize(
    "options", [{"mesh": [2]}, {"mesh": [0], "placements": [[R]]}, {"mesh": [2, 2], "placements": [[R]]}]
)
def test_explain_refuses_a_layout_that_does_not_fit(options):
    with pytest.raises(ValueError, match="explain needs"):
        meshfold.explain(torch.sum, torch.ones(4), **options)


def test_explain_names_the_way_of_an_op_without_a_rule_every_time():
    for _ in range(2):
        found = steps(lambda x: x.exp()[:, 1:], [torch.empty(8, 4096, device="meta")], [4], [[S(1)]])
        assert [list(step.ways) for step in found] == [[], ["a view"]]
        assert "[8,4095] S(1)  (a view)" in explanation(found)


def test_a_view_of_a_weight_takes_no_memory():
    weight = torch.nn.Parameter(torch.ones(64, 64))
    with Meter() as meter:
        weight.t(), weight.detach()
    assert meter.peak_bytes == 0
