"""Each example checks itself against one process."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {"train_lm": 2, "generate": 2, "llama_block": 4, "resnet": 2, "table_stats": 3}


def run(name, ranks, *options):
    command = [sys.executable, "-m", "meshfold", "run", f"--ranks={ranks}", "--strict", "--gather-limit=0"]
    done = subprocess.run([*command, EXAMPLES / f"{name}.py", *options], capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr
    assert "match one process" in done.stdout


@pytest.mark.parametrize("name", QUICK)
def test_tiny(name):
    run(name, QUICK[name], "--tiny")


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("name", QUICK)
def test_full_size(name, ranks):
    run(name, ranks)
