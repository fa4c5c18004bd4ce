import legal_ir
import pytest
from gloo_pool import WORLD
from support import on

from meshfold.kernel.targets.cpu import launch


@pytest.fixture(autouse=True)
def _checked_ir(monkeypatch):
    legal_ir.check_everything_built(monkeypatch)


@pytest.fixture
def gloo(gloo):
    """The real ranks check their IR too."""
    on(gloo, (WORLD,), legal_ir.start_on_rank)
    yield gloo
    on(gloo, (WORLD,), legal_ir.stop_on_rank)


@pytest.fixture
def launches(monkeypatch):
    """The kernels that ran, so that no test passes on the PyTorch fallback."""
    seen, call = [], launch.CpuLaunch.__call__
    monkeypatch.setattr(launch.CpuLaunch, "__call__", lambda self, *args: seen.append(self) or call(self, *args))
    return seen
