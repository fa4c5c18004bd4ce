"""Each example checks itself against one process."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from support import exhaustive_except, on

import meshfold

EXAMPLES = Path(__file__).parents[2] / "examples"
RANKS = {"train_lm": 2, "generate": 2, "llama_block": 4, "resnet": 2, "table_stats": 3, "long_context": 4}
RANKS |= {"post_training": 3, "shard_logits": 4, "long_prompt": 3, "segmentation": 3, "video": 3}


@pytest.mark.parametrize("name", exhaustive_except(RANKS, *RANKS.keys() - {"video"}))
def test_tiny(gloo, name):
    def job(mesh):
        sys.path.append(str(EXAMPLES))
        is_strict = name != "shard_logits"  # which also shows what is gathered without it
        with meshfold.enabled(strict=is_strict, gather_limit=0), meshfold.traffic() as found:
            importlib.import_module(name).main(mesh, argparse.Namespace(tiny=True, steps=2, seed=0))
        return found.sent

    assert all(0 < sent < 5e6 for sent in on(gloo, (RANKS[name],), job))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "ranks"), [(name, ranks) for ranks in (2, 3, 4) for name in RANKS if name != "shard_logits" or ranks == 3]
)
def test_full_size(name, ranks):
    strict = ["--strict"] * (name != "shard_logits")
    command = [sys.executable, "-m", "meshfold", "run", f"--ranks={ranks}", *strict, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr
    assert "match one process" in done.stdout
