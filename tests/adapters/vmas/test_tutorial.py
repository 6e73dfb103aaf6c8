import pytest

from marl_envs.tracing import kernels
from marl_envs_adapters.vmas.compiled import CompiledStep
from tutorials import own_vmas_scenario


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_the_short_form_pools_its_starts_follows_the_curriculum_and_traces(monkeypatch):
    monkeypatch.setattr(CompiledStep, "backend", staticmethod(kernels.uncompiled))  # the graph, without a C++ build
    results = own_vmas_scenario.main(["--num-envs", "16", "--steps", "60"])
    assert results["reset method"] == "pool" and results["compiled"]
    assert 0 < results["dropped out"] < 0.5
    assert results["longer"] > 1.5 * results["length"]
    assert results["compiled length"] == pytest.approx(results["length"], rel=0.3)
