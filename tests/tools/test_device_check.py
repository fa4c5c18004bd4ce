"""`make gpu`, with the CPU as its device."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from processes import FORKING, output_of
from support import exhaustive_except, on

from meshfold.tools import samples
from meshfold.tools.device_check import attention, checks, hot_ops, machine, plan, ranks, report, scripts, workers
from meshfold.tools.device_check.__main__ import main
from meshfold.tools.device_check.paths import KERNELS, PYTORCH_OPS
from meshfold.tools.device_check.programs import decoder

ROOT = Path(__file__).parents[2]


@pytest.fixture
def forked_workers(monkeypatch):
    """Without CUDA, they need not be new interpreters."""
    monkeypatch.setattr(workers, "multiprocessing", SimpleNamespace(get_context=lambda method: FORKING))


def sample(op, seat):
    return checks.sample("cpu", op, PYTORCH_OPS, torch.float32, False, seat)


def wrong_on_a_mesh(seat):
    samples.CALLS["wrong"] = "x + (type(x) is not torch.Tensor)"
    return sample("wrong", seat)


def die(seat):
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hang(seat):
    threading.Event().wait()


def process_id(seat):
    return {"pid": os.getpid()}


def make_gpu(*arguments):
    # One compile would take longer than all the rest.
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(
        ["make", "gpu", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=480
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_forked_workers(*variables):
    """The command that `make gpu` would run."""
    _, arguments = (
        make_gpu("--dry-run", "--no-print-directory", *variables)
        .replace("\\\n", "")
        .split(" -m meshfold.tools.device_check ")
    )
    code = "from meshfold.tools.device_check import __main__, workers; import multiprocessing as m, sys, types\n"
    code += "workers.multiprocessing = types.SimpleNamespace(get_context=lambda _: m.get_context('fork'))\n"
    output_of("-c", code + "sys.exit(__main__.main())", *shlex.split(arguments), env={"TORCHDYNAMO_DISABLE": "1"})


@pytest.mark.parametrize("run", exhaustive_except([with_forked_workers, make_gpu], with_forked_workers))
def test_make_gpu_on_the_cpu(tmp_path, run):
    path = tmp_path / "new folder" / "report.json"
    run(f"PYTHON={sys.executable}", "DEVICE=cpu", f"REPORT={path}", "ARGS=var flip --shrink 256 --workers 1")
    found = json.loads(path.read_text())
    assert found["verdict"] == "passed"
    assert found["machine"]["versions"]["torch"] == torch.__version__
    assert list(found["stages"]) == ["simulated-ranks", "real-ranks", "one-rank", "timings", "sweep"]
    for stage in ("simulated-ranks", "real-ranks", "sweep"):
        assert {record["op"] for record in found["stages"][stage]} == {"var", "flip"}
        for record in found["stages"][stage]:
            assert record["verdict"] == "passed"
            if record["op"] == "var":
                assert bool(record["launches"]) == (record["path"] == KERNELS)
    assert any(0 < record["error"] < 1e-4 for record in found["stages"]["simulated-ranks"])
    prices, variance = found["stages"]["one-rank"]
    assert prices["memory_bytes_a_second"] > 0 and list(variance["contenders"]) == ["eager", PYTORCH_OPS, KERNELS]
    for record in found["stages"]["timings"]:
        assert {"eager", "compile", "pytorch ops, 2 ranks", "kernels, 2 ranks"} < record["contenders"].keys()
        ours = record["contenders"]["kernels, alone"]
        assert ours["launches"]
        assert ours["bytes_per_second"] == pytest.approx(record["least_bytes"] / ours["seconds"])


def test_no_failure_hides_another(tmp_path, forked_workers):
    tasks = {"dies": die, "wrong": wrong_on_a_mesh, "right": partial(sample, "sum")}
    entries = [plan.Entry({"op": op}, task) for op, task in tasks.items()]
    stage = plan.Stage("sweep", [*entries, plan.Entry({"op": "left out"}, die, "no compiler")])
    assert report.run([stage], machine.probe("cpu"), 400, tmp_path / "report.json") == 1
    found = json.loads((tmp_path / "report.json").read_text())
    dead, wrong, _, left_out = records = found["stages"]["sweep"]
    assert [record["verdict"] for record in records] == ["crashed", "failed", "passed", "skipped"]
    assert "status -9" in dead["message"] and "last words" in dead["output"]
    assert "Mismatch: result 0 is" in wrong["message"] and "Shard(dim=0)" in wrong["message"]
    assert (found["verdict"], left_out["message"]) == ("failed", "no compiler")


SCRIPT = """
import torch, torch.distributed as dist

def check_sum(mesh):
    dist.all_reduce(total := torch.ones(()))
    return {"total": total.item()}

def check_all_raise(mesh):
    raise ValueError("on every rank")

def check_last_fails(mesh):
    return {"verdict": "failed" if mesh.get_rank() else "passed"}

def check_last_raises(mesh):
    assert mesh.get_rank() == 0, "on one rank"
"""


def test_a_script_fails_on_any_rank_and_its_team_lasts_while_in_step(tmp_path, forked_workers):
    (script := tmp_path / "mine.py").write_text(SCRIPT)
    entries = plan.stages(found := machine.probe("cpu"), [], scripts.find([script]))[0].entries
    assert report.run([plan.Stage("programs", entries, team_size=2)], found, 400, tmp_path / "report.json") == 1
    added, alike, _, alone = records = json.loads((tmp_path / "report.json").read_text())["stages"]["programs"]
    assert [record["verdict"] for record in records] == ["passed", "failed", "failed", "failed"]
    assert (added["op"], added["total"]) == ("mine.sum", 2)
    assert "on every rank" in alike["message"] and "output" not in alike
    assert "on one rank" in alone["message"] and "output" in alone


def test_a_checkpointed_model_is_compared_with_one_process(gloo):
    def job(mesh):
        torch.manual_seed(0)  # as the runner of scripts does
        return decoder.check_float32_reentrant(mesh)

    record = on(gloo, (2,), job)[0]
    assert "verdict" not in record and 0 < record["error"] < 1e-5
    assert record["peak_bytes"]["a rank"] < record["peak_bytes"]["one process"]


@pytest.mark.parametrize(
    ("way", "form"), [("ring", "dropout"), ("heads", "finfo.min"), ("keys", "bias"), ("ring", "documents")]
)
def test_attention_is_compared_on_the_plan_that_a_case_names(gloo, way, form):
    case = next(each for each in attention.cases("cpu", 8) if (each.plan, each.form) == (way, form))
    record = on(gloo, (3,), partial(attention.compare, case))[0]
    assert "verdict" not in record and 0 < record["error"] < 1e-2


def test_processes_that_share_a_gpu_are_hosts_of_their_own(monkeypatch, tmp_path):
    def taken(rank, gpus):
        monkeypatch.setattr(os, "environ", environment := {})
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: environment.update(gpu=index))
        ranks._take_gpu(workers.Seat(rank, 3, tmp_path))
        return environment["gpu"], environment.get("NCCL_HOSTID")

    gpus, hosts = zip(*(taken(rank, 2) for rank in range(3)), strict=True)
    assert gpus == (0, 1, 0) and len(set(hosts)) == 3
    assert taken(2, 4) == (2, None)


def test_a_hung_worker_shows_its_stack_and_is_ended():
    team = workers._Team(1)
    try:
        team.begin(process_id)
        while not (first := team.outcome(patience=200)):
            time.sleep(0.1)
        team.begin(hang)
        while not (second := team.outcome(patience=1)):
            time.sleep(0.1)
    finally:
        team.close()
    assert second["verdict"] == "hung" and "in hang" in second["output"]
    with pytest.raises(ProcessLookupError):
        os.kill(first["pid"], 0)


def test_what_the_budget_leaves_out_is_reported(tmp_path):
    stage = plan.Stage("sweep", [plan.Entry({"op": "hangs"}, hang), plan.Entry({"op": "later"}, process_id)])
    assert report.run([stage], machine.probe("cpu"), 0.5, tmp_path / "report.json") == 1
    found = json.loads((tmp_path / "report.json").read_text())
    assert (found["verdict"], found["summary"]["sweep"]["not reached"]) == ("nothing ran", 2)


def test_the_plan_for_one_gpu_without_nvrtc():
    one_gpu = machine.Machine("cuda", "Linux", 16, [machine.Gpu("small", (8, 6), 12 << 30)], {}, "no NVRTC")
    programs, attending, simulated, real, _, timings, _ = plan.stages(
        one_gpu, list(samples.CALLS), scripts.find(scripts.BUILT_IN)
    )
    assert {entry.label["op"] for entry in simulated.entries if not entry.why_skipped} == samples.CALLS.keys()
    assert all((entry.why_skipped == "no NVRTC") == (entry.label["path"] == KERNELS) for entry in simulated.entries)
    assert {entry.label["op"] for entry in real.entries if not entry.why_skipped} == samples.CALLS.keys()
    assert (programs.team_size, attending.team_size, real.team_size) == (4, 3, 2)
    assert {"decoder.bfloat16_reentrant", "hugging_face.llama"} <= {entry.label["op"] for entry in programs.entries}
    paths = {f"{way} on {on}" for way in ("heads", "ring", "keys") for on in ("any", "flash", "efficient", "cudnn")}
    assert {entry.label["path"] for entry in attending.entries} == paths | {"teams on any", "teams on flash"}
    assert {entry.label["op"] for entry in timings.entries} == hot_ops.TIMED.keys()
    assert (simulated.teams, timings.teams, timings.entries[0].label["size"]) == (4, 1, [2048, 32768])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["sofmax"], "no op is called 'sofmax'"), (["--workers=0"], "positive"), (["--device=cuda"], "finds no GPU")],
)
def test_bad_arguments(arguments, complaint, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert complaint in capsys.readouterr().err
