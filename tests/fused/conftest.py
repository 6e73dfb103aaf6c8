import pytest

from marl_envs.collectors.fused import FusedRollout
from marl_envs.tracing import kernels


@pytest.fixture(autouse=True)
def recorded_graph_only(request, monkeypatch):
    """Run the recorded graph one operator at a time, unless a test asks for `compiler`."""
    if "compiler" not in request.fixturenames:
        monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))


@pytest.fixture
def compiler():
    """Leaves the compiler in use."""
