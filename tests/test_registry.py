import subprocess
import sys

import gymnasium
import pytest

import marl_envs as me
from tests.scripted import assert_same


@pytest.mark.parametrize("id", ["vmas:simple_spread", "pettingzoo:mpe/simple_spread"])
def test_the_batch_is_num_envs_and_the_seed_repeats(id):
    runs = [me.make(id, num_envs=3, seed=1).rollout(4) for _ in range(2)]
    assert runs[0]["next", "agents", "reward"].shape == (3, 4, 3, 1)
    assert_same(*runs)


@pytest.mark.slow
def test_workers_do_not_change_the_data():
    runs = []
    for workers in (0, 2):
        with me.make("pettingzoo:mpe/simple_spread", num_envs=3, num_workers=workers, seed=1, max_cycles=3) as env:
            runs.append(env.rollout(7, break_when_any_done=False))
    assert_same(*runs)


@pytest.mark.parametrize(
    ("id", "near"),
    [
        ("vmsa:navigation", "'vmas:navigation'"),
        ("navigation", "'vmas:navigation'"),
        ("vmas:navigaton", "'navigation'"),
        ("pettingzoo:mpe/simple_spred", "mpe/simple_spread"),
    ],
)
def test_an_unknown_id_lists_near_matches(id, near):
    with pytest.raises(ValueError, match=f"Did you mean.*{near}"):
        me.make(id)


def test_another_package_can_add_a_simulator(tmp_path, monkeypatch):
    (tmp_path / "toy_adapter.py").write_text(
        "from tests.scripted import RowArena\ndef build(name, seed=None):\n    return RowArena(limit=int(name))\n"
    )
    (info := tmp_path / "toy_adapter-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toy-adapter\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[marl_envs.adapters]\ntoy = toy_adapter:build\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert me.make("toy:3", num_envs=2).rollout(9).batch_size == (2, 3)


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    (file := tmp_path / "own_games.py").write_text(
        "import marl_envs as me\n"
        "def single(name='simple_spread', **options):\n    return me.make(f'pettingzoo:mpe/{name}', **options)\n"
        "def batched(num_envs=5):\n    return me.make('pettingzoo:mpe/simple', num_envs, backend='torch')\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield file
    sys.modules.pop("own_games", None)


@pytest.mark.parametrize(("num_envs", "workers"), [(None, 0), (3, 0), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_a_factory_in_a_file_is_batched_and_seeded_as_a_registered_game_is(own_file, num_envs, workers):
    with me.make(f"{own_file}:single", num_envs, workers, seed=1, name="simple_tag", num_good=2) as env:
        assert_same(env.rollout(4), me.make("pettingzoo:mpe/simple_tag", num_envs, seed=1, num_good=2).rollout(4))


def test_a_factory_with_num_envs_batches_natively(own_file):
    assert [me.is_natively_batched(f"{own_file}:{name}") for name in ("single", "batched")] == [False, True]
    assert [me.make(f"{own_file}:batched", size).batch_size for size in (None, 2)] == [(5,), (2,)]


@pytest.mark.slow
def test_the_core_imports_no_simulator_or_adapter():
    code = "import sys, marl_envs.collectors; from marl_envs import *; print(*{m.split('.')[0] for m in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tensordict" in loaded
    assert not {"marl_envs_adapters", "vmas", "pettingzoo", "gymnasium", "torchrl", "ray", "imageio"} & set(loaded)


class Timed(gymnasium.Env):
    """Observes its own `timeout` option."""

    observation_space, action_space = gymnasium.spaces.Discrete(99), gymnasium.spaces.Discrete(2)

    def __init__(self, timeout=1):
        self.limit = timeout

    def reset(self, *, seed=None, options=None):
        return self.limit, {}

    def step(self, action):
        return self.limit, 0.0, False, False, {}


gymnasium.register("MarlEnvsTimed-v0", Timed)


def test_worker_options_reach_the_runner(monkeypatch):
    monkeypatch.setattr("marl_envs.registry.ParallelEnv", lambda n, factory, workers, **options: (factory(), options))
    options = {"timeout": None, "restart": True, "start_method": "spawn"}
    copy, got = me.make("pettingzoo:mpe/simple_spread", num_envs=2, num_workers=2, N=2, **options)
    assert (got, len(copy.group_map["agents"])) == (options, 2)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_games_own_timeout_stays_the_games(workers):
    extra = {"restart": True, "start_method": "fork"} if workers else {}
    with me.make("gym:MarlEnvsTimed-v0", num_envs=2, num_workers=workers, timeout=7, **extra) as env:
        first = env.reset()
    assert first["observation"].tolist() == [7, 7]
    assert ("lost" in first) == bool(workers)


@pytest.mark.parametrize("option", [{"timeout": 5}, {"restart": True}, {"start_method": "spawn"}])
@pytest.mark.parametrize(
    ("id", "num_envs"), [("pettingzoo:mpe/simple", None), ("gym:CartPole-v1", 2), ("vmas:navigation", 2)]
)
def test_worker_options_need_workers(id, num_envs, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}=.*no worker processes"):
        me.make(id, num_envs, **option)
