"""torchrun on two hosts: network namespaces joined by a virtual cable, inside a namespace of the test's own."""

import shutil
import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
NETWORK = """
set -e
unshare --net sleep 600 >/dev/null 2>&1 &
far=$!
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
there() { nsenter --target $far --net "$@"; }
ip link add cable type veth peer name cable netns $far
ip address add 192.0.2.1/24 dev cable; ip link set cable up; ip link set lo up
there ip address add 192.0.2.2/24 dev cable; there ip link set cable up; there ip link set lo up
set +e
"""
HOSTS = """
export GLOO_SOCKET_IFNAME=cable OMP_NUM_THREADS=1 TMPDIR="$2"
torchrun="-m torch.distributed.run --nnodes=2 --master-addr=192.0.2.1 --master-port=29500"
own_files() { there unshare --mount sh -c 'mount -t tmpfs tmpfs "$TMPDIR" && exec "$@"' sh "$@"; }
own_files "$0" $torchrun --node-rank=1 --local-addr=192.0.2.2 -m meshfold run --strict "$1" &
"$0" $torchrun --node-rank=0 --local-addr=192.0.2.1 -m meshfold run --strict "$1"
echo "status $?"
"""
JOB = """
import datetime, os, signal, threading, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
whole = torch.linspace(0, 9, 3 * 1001).view(3, -1)
x = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])
torch.testing.assert_close(x.softmax(1).cumsum(1).full_tensor(), whole.softmax(1).cumsum(1))
print(f"rank {dist.get_rank()} agrees", flush=True)
if dist.get_rank() == 1:
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
else:
    threading.Event().wait(2)  # so that the other one waits in the collective when it dies
try:
    while True:
        x.var(1)
except RuntimeError:
    print("the survivor fails", flush=True)
    raise
"""


def test_two_hosts_agree_and_a_killed_rank_fails_the_other(tmp_path):
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not tools or subprocess.run([*ISOLATED, "bash", "-c", NETWORK], capture_output=True, timeout=60).returncode:
        pytest.skip("cannot make network namespaces here")
    (job := tmp_path / "job.py").write_text(JOB)
    (temporary := tmp_path / "t").mkdir()
    command = [*ISOLATED, "bash", "-c", NETWORK + HOSTS, sys.executable, job, temporary]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    for line in ("rank 0 agrees", "rank 1 agrees", "the survivor fails", "status 1"):
        assert line in done.stdout, done.stderr
