"""One long-lived set of real gloo ranks, since starting them takes seconds."""

import datetime
import gc
import math
import os
import tempfile
import traceback
import warnings

import cloudpickle
import torch
import torch.distributed as dist
from processes import FORKING

import meshfold
from meshfold.tools.simulation import HangError, first_ranks

WORLD = 4
SECONDS = 240


def _serve(rank, store, pipe):
    gc.freeze()  # or each full collection would walk through all that PyTorch has imported
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD))  # as a launcher would
    warnings.filterwarnings("error", "meshfold runs PyTorch ops")
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=WORLD, timeout=timeout)
    meshes = {shape: first_ranks(shape) for shape in [(2,), (3,), (4,), (2, 2)]}
    while True:
        shape, job = cloudpickle.loads(pipe.recv_bytes())
        torch.manual_seed(0)  # An earlier job may have seeded the ranks apart.
        # Dynamo turns this off for good, and only some of the ranks may have compiled.
        torch.distributions.Distribution.set_default_validate_args(True)
        try:
            with meshfold.enabled():
                outcome = job(meshes[shape])
        except BaseException as error:
            error.add_note(traceback.format_exc())
            outcome = error
        try:
            message = cloudpickle.dumps(outcome)
        except TypeError:  # some of PyTorch's exceptions hold weak references
            message = cloudpickle.dumps(RuntimeError("\n".join(getattr(outcome, "__notes__", [repr(outcome)]))))
        pipe.send_bytes(message)


class GlooPool:
    def __init__(self):
        self._processes = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, far_ends = zip(*(FORKING.Pipe() for _ in range(WORLD)), strict=True)
        for rank, pipe in enumerate(far_ends):
            self._processes.append(
                FORKING.Process(target=_serve, args=(rank, f"{self._folder.name}/store", pipe), daemon=True)
            )
            self._processes[-1].start()

    def run(self, mesh_shape, job):
        if not self._processes:
            self._start()
        pipes, message = self._pipes[: math.prod(mesh_shape)], cloudpickle.dumps((mesh_shape, job))
        for pipe in pipes:
            pipe.send_bytes(message)
        if not all(pipe.poll(SECONDS) for pipe in pipes):
            self.stop()
            raise HangError("a gloo rank did not answer")
        return [cloudpickle.loads(pipe.recv_bytes()) for pipe in pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes = []
