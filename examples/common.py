"""What the examples share: their options, their ranks, and the comparison with one process."""

import argparse
import contextlib

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor


def parser(description):
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--tiny", action="store_true", help="use a small random model, with no download")
    return made


@contextlib.contextmanager
def all_ranks():
    """A 1-D mesh of the ranks that the launcher started."""
    dist.init_process_group("gloo")
    yield init_device_mesh("cpu", (dist.get_world_size(),))
    dist.destroy_process_group()


def say(text):
    if dist.get_rank() == 0:
        print(text)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def check(sharded, alone, tolerance=1e-4):
    """Compare two dictionaries of tensors. Each error is measured against the size of its tensor."""
    assert sharded.keys() == alone.keys()
    for name, expected in alone.items():
        got, expected = whole(sharded[name]).double(), expected.detach().double()
        error = (got - expected).norm() / expected.norm().clamp(min=torch.finfo(torch.float32).eps)
        assert got.shape == expected.shape and error <= tolerance, f"{name} is off by {error:.1e} of its size"
