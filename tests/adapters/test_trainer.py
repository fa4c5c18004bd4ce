"""A trainer on groups of ranks gives what it does with one plain process for each group."""

import pickle
from pathlib import Path

import pytest
import torch
from processes import python

JOBS = Path(__file__).with_name("trainer_jobs.py")
IN_16_BITS = ["mixed_precision", "recipe_of_the_guide"]
OTHERS = [
    "resuming", "resuming_with_fsdp", "streams", "loaders", "own_loss_and_loader", "smoothing_and_checkpoints",
    "compiled", "predictions_by_generating",
    "classification", "refusals", "sft", "sft_with_lora", "sft_with_packing", "dpo", "dpo_with_lora", "dpo_with_fsdp",
]  # fmt: skip


def compare(folder, replicas, ranks, *jobs, tolerance=1e-4):
    done = python(JOBS, folder, replicas, ranks, *jobs, timeout=800)
    for job in jobs:
        files = [folder / job / "1/rank 0", *(folder / job / f"{ranks}/rank {n}" for n in range(replicas * ranks))]
        assert all(each.exists() for each in files), done.stderr
        plain, *sharded = (pickle.loads(each.read_bytes()) for each in files)
        torch.testing.assert_close(sharded, [plain] * len(sharded), rtol=tolerance, atol=tolerance)


def test_two_replicas_of_two_ranks(tmp_path):
    compare(tmp_path, 2, 2, "epochs_and_evaluation", "sft_with_lora_and_fsdp")


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", OTHERS + IN_16_BITS)
def test_other_jobs(tmp_path, job):
    compare(tmp_path, 2, 2, job, tolerance=3e-2 if job in IN_16_BITS else 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("job", ["epochs_and_evaluation", "resuming", "streams", "dpo_with_lora"])
def test_one_replica_of_three_ranks(tmp_path, job):
    compare(tmp_path, 1, 3, job)


@pytest.mark.exhaustive
def test_a_pretrained_model(tmp_path):
    compare(tmp_path, 2, 2, "sft_of_smollm", tolerance=1e-3)
