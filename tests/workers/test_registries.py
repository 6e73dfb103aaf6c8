"""Workers know the games that their parent has registered."""

import sys

import gymnasium
import numpy as np
import pytest

import marl_envs as me
from marl_envs.workers import WorkerPool
from marl_envs_adapters import PettingZooEnv
from tests.scripted import assert_same


def spread_by_id():
    import pettingzoo

    return PettingZooEnv(pettingzoo.make("parallel", "mpe/simple_spread-v4"))


def assert_plays_as_in_series(factory):
    with me.SerialEnv(1, factory) as serial, me.ParallelEnv(1, factory) as parallel:
        serial.set_seed(0), parallel.set_seed(0)
        assert_same(serial.rollout(4), parallel.rollout(4))


@pytest.mark.slow
def test_games_that_an_imported_package_registers():
    import lbforaging  # noqa: F401
    import mpe2  # noqa: F401

    assert_plays_as_in_series(lambda: me.make("gym:Foraging-8x8-2p-2f-v3"))
    assert_plays_as_in_series(spread_by_id)


@pytest.mark.slow
def test_a_worker_has_no_import_hook_of_ours():
    with WorkerPool([lambda: sys.meta_path]) as pool:
        assert "marl_envs.workers" not in pool.call("__repr__")[0]


@pytest.mark.slow
def test_a_game_that_the_script_registers_reaches_a_workers_workers(monkeypatch):
    class Constant(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

        def __init__(self, value):
            self.value = np.full(1, value, np.float32)

        def reset(self, seed=None, options=None):
            return self.value, {}

        def step(self, action):
            return self.value, 0.0, False, False, {}

    spec = gymnasium.envs.registration.EnvSpec("Constant-v0", Constant, max_episode_steps=2, kwargs={"value": 7})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    factory = lambda: me.make("gym:Constant-v0", num_envs=1, num_workers=1)  # noqa: E731
    with me.MultiSyncCollector([factory], frames_per_batch=2) as collector:
        batch = next(collector)
    assert (batch["observation"] == 7).all() and batch["next", "truncated"].flatten().tolist() == [False, True]
