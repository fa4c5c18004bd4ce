import collections
import gc
import os

import pytest
import support
import torch
from gloo_pool import GlooPool
from hypothesis import settings

import meshfold
from meshfold.folds import library
from meshfold.kernel import fused
from meshfold.mesh import layout
from meshfold.mesh.plan import reports
from meshfold.tools.device_check.paths import never_resharding
from meshfold.tools.simulation import simulated_ranks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    of_run = own if worker_id == "master" else own.parent  # so that workers do not compile the same kernels
    os.environ.setdefault("MESHFOLD_CACHE_DIR", str(of_run / "kernels"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    monkeypatch.setattr(fused, "_warned_of_compiler", False)  # so that each kernel that does not compile fails its test
    reports._warned.clear()  # and each gather too, whichever test had it first
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device(request):
    """Of the threaded ranks."""
    return request.config.getoption("--device")


@pytest.fixture(scope="module")
def _threads(device):
    with simulated_ranks(support.MESHES, device) as ranks:
        yield ranks


@pytest.fixture
def ranks(_threads):
    """Threaded ranks, with meshfold enabled."""
    with meshfold.enabled():
        yield _threads


@pytest.fixture(scope="session")
def gloo(_private_environment):
    """Four real processes, with meshfold enabled."""
    pool = GlooPool()
    yield pool
    pool.stop()


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def kernels_for_tiny_tensors(monkeypatch):
    monkeypatch.setattr(fused, "SMALLEST_FOR_KERNEL", 1)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """CPU tensors take an accelerator's path. The planner still folds, though it would reshard such small tensors."""
    monkeypatch.setattr(library, "HOSTS", frozenset())
    var = torch.var  # on the CPU alone, it cannot reduce 16-bit floats to a single wider one
    monkeypatch.setattr(torch, "var", lambda x, *args, **named: var(x.to(named.get("out", x).dtype), *args, **named))
    with never_resharding():
        yield


@pytest.fixture
def as_if_large(monkeypatch):
    """On threaded ranks, tiny results stay `Partial` as large ones do."""
    monkeypatch.setattr(layout, "SMALL_BYTES", -1)


@pytest.fixture(autouse=True)
def _path_of_choice(request):
    if request.config.getoption("--accelerator-path"):
        request.getfixturevalue("as_on_an_accelerator")


def pytest_addoption(parser):
    parser.addoption("--accelerator-path", action="store_true", help="threaded ranks take it, on any device")
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where threaded ranks keep their shards")


def pytest_configure(config):
    support.is_thorough = config.getoption("markexpr") != "not exhaustive"


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all modules and all tests


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


def pytest_terminal_summary(terminalreporter):
    """Say how much of PyTorch's operator database was tried, and what was skipped and why."""
    counts = collections.Counter()
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        counts.update(dict(report.user_properties).get("op_db", {}))
    for what, count in sorted(counts.items()):
        terminalreporter.write_line(f"op_db {what}: {count}")
