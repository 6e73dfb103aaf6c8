import pytest

from marl_envs.baselines.results import Results


@pytest.fixture(autouse=True)
def quick_plots(request, monkeypatch):
    if "pictures_are" not in request.node.name:
        monkeypatch.setattr(Results, "plot", lambda _: None)
