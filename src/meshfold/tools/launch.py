"""Start local ranks through torchrun's launcher, and be one of them."""

import gc
import logging
import os
import runpy
import signal
import socket
import sys
import traceback
import uuid
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.multiprocessing.errors.handlers import get_error_handler
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from meshfold._torch import compat

_SECONDS_TO_STOP = 3  # a rank inside a collective cannot react to a signal, and is killed after this


def is_rank() -> bool:
    """Whether a launcher started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_loopback() -> None:
    """For ranks that are all on this machine."""
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def launch(ranks: int, arguments: Sequence[str]) -> int:
    """Run `python ARGUMENTS` on local ranks, and give the exit status. When one fails, all end."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // ranks)))
    use_loopback()
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # it would bury the rank's traceback
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        rdzv_configs={"is_host": True},
        local_addr="127.0.0.1",
        max_restarts=0,
        **compat.stopping_after(_SECONDS_TO_STOP),
    )
    try:
        elastic_launch(config, sys.executable)("-u", *arguments)
    except ChildFailedError as failed:
        rank, failure = failed.get_first_failure()
        status = failure.exitcode
        detail = failure.message["message"] if isinstance(failure.message, dict) else f"exit status {status}"
        print(f"meshfold: rank {rank} failed first: {failure.signal_name() if status < 0 else detail}", file=sys.stderr)
        return status if status > 0 else 128 - status
    except SignalException as stopped:
        print(f"meshfold: all ranks stopped by {signal.Signals(stopped.sigval).name}", file=sys.stderr)
        return 128 + int(stopped.sigval)
    return 0


def run_script(script: str, arguments: Sequence[str]) -> int:
    """Run a script as `python script` would, and leave its exception where the launcher looks for one."""
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        if os.environ.get("TORCHELASTIC_ERROR_FILE"):
            get_error_handler().record_exception(error)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        lines = "".join(traceback.format_exception(type(error), error, frames)).splitlines()
        sys.stderr.write("".join(f"[rank {os.environ['RANK']}] {line}\n" for line in lines))
        return 1
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()  # a gloo thread that still frees tensors while Python exits would abort the process
    return 0
