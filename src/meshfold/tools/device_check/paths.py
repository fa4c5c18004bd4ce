"""Choose between generated kernels and PyTorch ops for the local stages, and count the kernels that ran."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from unittest import mock

from meshfold.kernel import fused
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.comm.prices import Prices
from meshfold.mesh.plan import detour

PYTORCH_OPS, KERNELS = "pytorch ops", "kernels"

_USUAL_SMALLEST = fused.SMALLEST_FOR_KERNEL


@contextmanager
def taking(path: str, shrink: int = sys.maxsize) -> Iterator[None]:
    """Kernels take tensors that are `shrink` times smaller than usual: by default, all."""
    smallest = max(_USUAL_SMALLEST // shrink, 1) if path == KERNELS else sys.maxsize
    with (
        mock.patch.dict(os.environ, MESHFOLD_CUDA_KERNELS=str(int(path == KERNELS))),
        mock.patch.object(fused, "SMALLEST_FOR_KERNEL", smallest),
    ):
        yield


def never_resharding() -> AbstractContextManager[Any]:
    """Plans that are made inside use the folds, even for a tensor so small that an accelerator would not."""
    return mock.patch.object(detour, "cheaper_detour", lambda plan, *_: plan)


def counting_only_bytes() -> AbstractContextManager[Any]:
    """Plans that are made inside are those of large tensors, for which the latency of a collective does not count."""
    return mock.patch.object(Communicator, "prices", Prices(collective=0, launch=1))


@cache
def launches_on(device: str) -> list[None]:
    """From now on, this grows by one at each launch of a generated kernel: threads can append without a lock."""
    launches: list[None] = []
    load = fused.TARGETS[device].load

    def load_counted(*description: Any) -> Callable[..., None]:
        launch = load(*description)

        def counted(*arguments: Any) -> None:
            launch(*arguments)
            launches.append(None)

        return counted

    mock.patch.object(fused.TARGETS[device], "load", load_counted).start()
    return launches
