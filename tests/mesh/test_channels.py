"""The message before a collective goes by sockets among ranks on one host, and by gloo otherwise."""

import datetime
import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import python
from support import S, on
from torch._subclasses import FakeTensorMode
from torch.distributed import DeviceMesh

from meshfold._torch.comm import collectives
from meshfold.dtensor.boundary import communicator
from meshfold.mesh.comm.agreement import channels
from meshfold.tools.shards import distribute

WHOLE = torch.randn(3, 41, generator=torch.Generator().manual_seed(0))


@contextmanager
def on_a_new_group():
    """`WHOLE`, sharded among ranks that have not yet exchanged a message."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=60))
    yield distribute(WHOLE, DeviceMesh.from_group(group, "cpu"), [S(1)])
    dist.barrier()
    dist.destroy_process_group(group)


def bytes_written():
    with open("/proc/self/io") as counts:
        return int(counts.read().split("wchar:")[1].split()[0])


HINDRANCES = {
    "none": nullcontext,
    "another host": lambda: mock.patch.object(socket.socket, "connect", side_effect=FileNotFoundError),
    "no folder": lambda: mock.patch.object(tempfile, "tempdir", "/no/such/folder"),
    "no such sockets": lambda: mock.patch.object(socket, "SOCK_SEQPACKET", 9),
}


@pytest.mark.parametrize("hindrance", HINDRANCES)
def test_all_ranks_use_gloo_if_one_cannot_connect(gloo, hindrance):
    def job(mesh):
        with (
            on_a_new_group() as x,
            tempfile.TemporaryDirectory(dir="/tmp") as folder,
            mock.patch.object(tempfile, "tempdir", folder),
        ):
            with HINDRANCES[hindrance if mesh.get_rank() == 2 else "none"]():
                first = x.logsumexp(1).to_local()
            by_gloo = channels.Messages._exchange_by_gloo
            with mock.patch.object(channels.Messages, "_exchange_by_gloo", autospec=True, side_effect=by_gloo) as spy:
                before = bytes_written()
                second = x.argmax(1).to_local()
                return first, second, spy.call_count, bytes_written() - before, os.listdir(folder)

    for first, second, exchanges_by_gloo, written, files_left in on(gloo, (4,), job):
        torch.testing.assert_close((first, second), (WHOLE.logsumexp(1), WHOLE.argmax(1)))
        assert exchanges_by_gloo == (hindrance != "none") and not files_left
        assert written >= 3 * len(WHOLE) * 12  # A value and an index go to each other rank, and Linux counts them.


@pytest.mark.parametrize("hindrance", ["none", "another host"])
@pytest.mark.parametrize("longest", [5, channels.MOST_CARRIED // 8, channels.MOST_CARRIED // 8 + 1])
def test_an_all_to_all_travels_in_the_messages_unless_one_rank_has_too_much(gloo, hindrance, longest):
    lengths = [[0, 2, 0, 1], [3, 1, longest, 0], [0, 0, 0, 0], [1, 4, 2, 2]]  # from each rank to each

    def piece(source, target):
        return torch.arange(lengths[source][target]) * 16 + 4 * source + target

    def job(mesh):
        rank, start = mesh.get_rank(), collectives.start_all_to_all
        data, received = torch.cat([piece(rank, to) for to in range(4)]), [row[rank] for row in lengths]
        with (
            on_a_new_group() as x,
            HINDRANCES[hindrance](),
            mock.patch.object(collectives, "start_all_to_all", side_effect=start) as spy,
        ):
            return communicator(x.device_mesh).all_to_all(data, received, lengths[rank], 0), spy.call_count

    for rank, (found, collectives_made) in enumerate(on(gloo, (4,), job)):
        assert torch.equal(found, torch.cat([piece(source, rank) for source in range(4)]))
        assert collectives_made == (8 * longest > channels.MOST_CARRIED)


def test_a_rank_that_compiles_alone_sends_no_message(gloo):
    def job(mesh):
        if mesh.get_rank() == 0:
            data = FakeTensorMode().from_tensor(torch.zeros(4))
            assert communicator(mesh).all_to_all(data, [2, 3], [2, 2], 0).shape == (5,)
        return distribute(WHOLE, mesh, [S(1)]).argmax(1).to_local()

    assert all(torch.equal(found, WHOLE.argmax(1)) for found in on(gloo, (2,), job))


def times_out(x):
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.1), x.device_mesh.get_group())
    with pytest.raises(RuntimeError, match=r"No message from rank .* timed out") as caught:
        x.amax(1)
    assert "rank 0 waits" in caught.value.__notes__[0]


def is_interrupted(x):
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(KeyboardInterrupt):
        x.amax(1)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("gives_up", [times_out, is_interrupted])
def test_once_a_rank_has_given_up_no_rank_takes_an_old_message_for_a_new_one(gloo, gives_up):
    def job(mesh):
        with on_a_new_group() as x:
            x.amax(1)
            if mesh.get_rank() == 0:
                gives_up(x)
            dist.barrier()
            for _ in range(2):
                with pytest.raises(RuntimeError, match="No message from rank"):
                    x.amax(1)

    on(gloo, (4,), job)


KILLED = """
import os, signal, time, torch, torch.distributed as dist, meshfold
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

child = os.fork()
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=int(not child), world_size=2)
meshfold.enable()
x = distribute_tensor(torch.ones(2, 8), init_device_mesh("cpu", (2,)), [Shard(1)])
x.var(1)
if not child:
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)
x.var(1)
"""


def test_a_killed_rank_fails_the_one_that_waits_for_it(tmp_path):
    done = python("-c", KILLED, cwd=tmp_path, timeout=60)
    assert done.returncode == 1 and "No message from rank 1" in done.stderr, done.stderr


def test_the_sockets_go_with_the_group(gloo):
    def job(mesh):
        counts = []
        for _ in range(4):
            group = dist.new_group()
            channels.Messages(group, 16).exchange(group, bytes(16))
            dist.barrier()
            dist.destroy_process_group(group)
            del group
            gc.collect()
            counts.append(len(os.listdir("/proc/self/fd")))
        return counts

    assert all(counts[-1] <= counts[0] for counts in on(gloo, (4,), job))


EXITS_AT_ONCE = """
import gc, os, sys, torch, torch.distributed as dist, meshfold
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

gc.freeze()
sys.setswitchinterval(10)  # so that gloo's thread gets the GIL only if this one gives it up
for job in range(40):
    for rank in range(2):
        if not os.fork():
            dist.init_process_group("gloo", store=dist.FileStore(f"store {job}", 2), rank=rank, world_size=2)
            meshfold.enable()
            x = distribute_tensor(torch.ones(8, 16384), init_device_mesh("cpu", (2,)), [Shard(1)])
            for _ in range(3):
                x.roll(4000, 1)
            sys.exit()
    assert [os.wait()[1] for _ in range(2)] == [0, 0]
"""


@pytest.mark.exhaustive
def test_a_program_may_exit_right_after_a_collective(tmp_path):
    """PyTorch's race shows in about one job of ten, and only in an interpreter that shuts down in full."""
    command = [sys.executable, "-c", EXITS_AT_ONCE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
