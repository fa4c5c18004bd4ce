import re
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from processes import output_of
from support import R, S
from torch.distributed.tensor import DTensor, Partial

import meshfold
from meshfold.cli import main
from meshfold.tools import samples
from meshfold.tools.simulation import HangError, simulated_ranks


def locally(function, placements):
    """A hand-written rule: run `function` on each shard, and label the result."""

    def planted(x):
        if not isinstance(x, DTensor):
            return function(x)
        placed = [placements(each) for each in x.placements]
        if None in placed:
            return function(x)
        result = function(x.to_local())
        return DTensor.from_local(result, x.device_mesh, placed)

    return planted


mean_of_means = locally(torch.mean, lambda p: Partial("avg") if p == S(0) else None)
partial_through_relu = locally(torch.relu, lambda p: p if p == Partial() else None)
local_index = locally(
    lambda x: x.argmax() if x.numel() else x.long().sum(), lambda p: Partial("max") if p == S(0) else None
)


def wrong_gradient(x):
    return x + x.detach() if isinstance(x, DTensor) else x * 2


def wrong_dtype(x):
    return x.double() if isinstance(x, DTensor) else x


def lost_write(x):
    (x.clone() if isinstance(x, DTensor) else x).zero_()


def hangs(x):
    if isinstance(x, DTensor) and x.placements == (S(0),) and x.device_mesh.get_rank() == 1:
        raise KeyError("only here")
    return x.amax()


@pytest.mark.parametrize(
    ("planted", "complaint", "placement", "length"),
    [
        (mean_of_means, "result 0 is", "Shard(0)", 1),
        (partial_through_relu, "result 0 is", "Partial('sum')", 1),
        (local_index, "result 0 is 0, not 1", "Shard(0)", 2),
        (wrong_gradient, "gradient 0 is", "Replicate()", 1),
        (wrong_dtype, "torch.float64", "Replicate()", 1),
        (lost_write, "tensor argument 0 is", "Replicate()", 1),
    ],
)
def test_planted_faults_are_caught_and_boiled_down(planted, complaint, placement, length):
    with pytest.raises(meshfold.VerificationError, match=re.escape(complaint)) as caught:
        meshfold.verify(planted, torch.arange(1.0, 25))
    code = caught.value.code
    assert f"mesh=(2,), placements=[[{placement}]]" in code
    assert f"torch.tensor({[float(n + 1) for n in range(length)]}," in code
    with pytest.raises(meshfold.VerificationError, match=re.escape(complaint)):
        exec(code, {planted.__name__: planted})


def test_an_error_on_one_rank_is_reported_and_hangs_nothing():
    with pytest.raises(meshfold.VerificationError, match="rank 1 raises KeyError"):
        meshfold.verify(hangs, torch.ones(4), mesh=(2,), placements=[[S(0)]])


def test_a_slow_rank_is_not_taken_for_a_hang():
    def refuses(mesh):
        time.sleep(0.5 * mesh.get_rank())
        raise KeyError

    with simulated_ranks([(2,)]) as ranks:
        assert [type(each) for each in ranks.run((2,), refuses)] == [KeyError] * 2


def test_ranks_that_wait_for_each_other_are_a_hang():
    def crosswise(mesh):
        torch.distributed.all_reduce(torch.ones(1), group=mesh.get_group(sum(mesh.get_coordinate()) % 2))

    with simulated_ranks([(2, 2)]) as ranks:
        assert [type(each) for each in ranks.run((2, 2), crosswise)] == [HangError] * 4
        assert ranks.run((2, 2), lambda mesh: mesh.get_rank()) == [0, 1, 2, 3]


def test_a_sound_function_passes_and_leaves_no_trace():
    before = dict(vars(DTensor))
    assert meshfold.verify(F.cross_entropy, torch.randn(2, 7), torch.tensor([6, 0]), mesh=(3,)) == 3 * 5 * 3
    assert dict(vars(DTensor)) == before
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("error", "arguments", "options"),
    [
        (TypeError, [3], {}),
        (IndexError, [torch.ones(2), 4], {}),
        (ValueError, [torch.ones(2)], {"mesh": (0,)}),
        (ValueError, [torch.ones(2)], {"placements": [[R]]}),
    ],
)
def test_bad_arguments(error, arguments, options):
    with pytest.raises(error):
        meshfold.verify(torch.sum, *arguments, **options)


def test_command(capsys):
    assert main(["verify", "amax", "torch.linalg.det"]) == 0
    assert capsys.readouterr().out.endswith("2 of 2 ops agree with one process\n")
    with pytest.raises(SystemExit):
        main(["verify", "sofmax"])
    assert "try one of: softmax" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")
def test_every_op_has_a_sample_that_runs():
    assert samples.CALLS.keys() >= {f"ops.{name}" for name in meshfold.ops.__all__}
    assert [name for name in samples.CALLS if isinstance(samples.sample(name)[0].expected, Exception)] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", samples.CALLS)
def test_every_op(name):
    assert main(["verify", name]) == 0


def test_the_table_of_ops_is_current():
    root = Path(__file__).parents[2]
    output_of(root / "docs/update/ops.py", "--check")


def test_threads_never_race_to_make_an_overload():
    library = torch.library.Library("unused", "DEF")
    library.define("fresh(Tensor x) -> Tensor")
    assert "fresh" not in vars(torch.ops.unused)
    with simulated_ranks([(2,)]):
        assert "default" in vars(vars(torch.ops.unused)["fresh"])
