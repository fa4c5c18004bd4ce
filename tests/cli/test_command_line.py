import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from processes import output_of, python

from meshfold.cli import main

MESHFOLD = [sys.executable, "-m", "meshfold"]
PRELUDE = """
import os, sys, time, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
x = distribute_tensor(torch.arange(2.0), mesh, [Shard(0)])
"""


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=180)


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "neighbour.py").write_text("")
        (path := tmp_path / "job.py").write_text(PRELUDE + body)
        return path

    return write


REPORT = "import neighbour\nsys.stdout.write(f'{__name__} {sys.argv[1:]} {x.argmax().item()} {x.sum().item()}\\n')"


def test_run_passes_arguments_and_enables(script):
    printed = output_of("-m", "meshfold", "run", "--ranks", 3, script(REPORT), "--ranks", "a b")
    assert printed.splitlines() == ["__main__ ['--ranks', 'a b'] 1 1.0"] * 3


def test_new_interpreters_as_ranks_end_cleanly(script):
    done = run(*MESHFOLD, "run", script(REPORT))
    assert (done.returncode, done.stdout.splitlines()) == (0, ["__main__ [] 1 1.0"] * 2), done.stderr


@pytest.mark.exhaustive
def test_run_under_torchrun(script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = run(*torchrun, "--nproc-per-node=2", "-m", "meshfold", "run", script(REPORT))
    assert (done.returncode, done.stdout.splitlines()) == (0, ["__main__ [] 1 1.0"] * 2), done.stderr


@pytest.mark.parametrize(
    "start",
    [python, pytest.param(partial(run, sys.executable), marks=pytest.mark.exhaustive)],
    ids=["forked", "new interpreters"],
)
def test_a_failing_rank_ends_all_with_its_traceback(script, start):
    body = "if dist.get_rank() == 0: time.sleep(600)\nx.repeat(2)"
    done = start("-m", "meshfold", "run", "--strict", "--gather-limit=4B", script(body))
    assert done.returncode == 1
    assert "x.repeat(2)" in done.stderr
    assert "rank 1 failed first: GatherError" in done.stderr.splitlines()[-1]


@pytest.mark.exhaustive
def test_ctrl_c_ends_all_ranks(script, tmp_path):
    body = (
        "open(f'{sys.argv[1]}/{os.getpid()}.pid', 'w').close()\ntime.sleep(600) if dist.get_rank() else dist.barrier()"
    )
    command = [*MESHFOLD, "run", str(script(body)), str(tmp_path)]
    restore_sigint = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (background jobs ignore it)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=restore_sigint) as launcher:
        try:
            deadline = time.monotonic() + 120
            while len(pids := [int(path.stem) for path in tmp_path.glob("*.pid")]) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            launcher.send_signal(signal.SIGINT)
            assert launcher.wait(60) == 130
        finally:
            launcher.terminate()
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["run", "missing.py"], "no such script"),
        (["run", "--ranks", "0", "x.py"], "at least 1"),
        ([], "required"),
        (["run", "--gather-limit", "lots", "x.py"], "such as 4096"),
        (["explain", "sofmax", "--shape", "4x4", "--mesh", "2", "--shard", "0"], "softmax"),
        (["explain", "softmax", "--shape", "4x4", "--mesh", "2,2", "--shard", "0"], "needs 2 entries"),
        (["explain", "softmax", "--shape", "4x4", "--mesh", "2", "--shard", "2"], "cannot shard dim 2"),
        (["explain", "x.mode()", "--shape", "4x4", "--mesh", "2", "--shard", "1"], "depends on values"),
    ],
)
def test_usage_errors(capsys, arguments, complaint):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert complaint in capsys.readouterr().err


def test_demo():
    done = python("-m", "meshfold", "demo", "--steps", 2)
    assert done.returncode == 0, done.stderr
    stock, ours = (line[14:].split() for line in done.stdout.splitlines()[-4:-2])
    assert float(ours[0]) == pytest.approx(float(stock[0]), abs=2e-4)
    assert (stock[2], ours[2]) == ("MB", "kB")
    alone, *each = re.findall(r"^(?:one process|rank \d) +([\d.]+) .* ([\d.]+) MB +\d+ ms", done.stdout, re.M)
    assert len(each) == 2 and all(float(loss) == pytest.approx(float(alone[0]), abs=2e-4) for loss, _ in each)
    assert all(float(memory) < 0.6 * float(alone[1]) for _, memory in each)


def test_report(script, tmp_path):
    body = "x.argmax()\nx.repeat(2)\ndist.destroy_process_group()"
    done = python("-m", "meshfold", "run", "--report", "--report-json", tmp_path / "{rank}.json", script(body))
    assert done.returncode == 0, done.stderr
    assert re.search(r"12 bytes +12 bytes +1  argmax +\S*job.py:6\n.*repeat \(implicit\) +\S*job.py:7", done.stderr)
    assert [json.loads((tmp_path / f"{rank}.json").read_text())["sent"] for rank in (0, 1)] == [20, 16]


def test_explain_from_shapes_alone(capsys):
    assert main(["explain", "cross_entropy", "--shape", "8192x262144", "--mesh", "dp=128,tp=8", "--shard", "0,1"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"cross_entropy +fold \(LogSumExp.* 10.4 kB +2 all_gather +[\d.]+ [MG]B", text)
    assert "[8192,262144] S(0),S(1); [8192] S(0),R -> [] R,R" in text


@pytest.mark.parametrize(
    "suites", [["memory", "model"], pytest.param([], marks=pytest.mark.exhaustive)], ids=["some", "all"]
)
def test_bench(suites):
    done = python("-m", "meshfold", "bench", *suites, "--shrink=64", "--rounds=1", "--json", timeout=850)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)["suites"]
    stock, _, ours = (row["of shard and gradient ratio"] for row in found["memory"])
    assert ours < 1.1 < stock
    assert all(row["softmax: meshfold bytes"] < row["softmax: stock bytes"] / 10 for row in found["model"])
