import pickle
import random

import numpy as np
import pytest
import torch

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame


class Global(ScriptedGame):
    """Draws from a global generator, as many home-made games do."""

    def __init__(self, draw, in_reset=True):
        super().__init__(5, noise=True)
        self.draw, self.in_reset = draw, in_reset

    def _look(self, agents):
        result = super()._look(agents)
        self.buffer[1] = self.draw() if self.steps or self.in_reset else 0
        return result


def noise(env, steps=12):
    return env.rollout(steps, break_when_any_done=False)["next", "agents", "observation"][..., 0, 1]


def test_the_constructor_does_not_use_up_the_seed():
    raw = ScriptedGame(noise=True).reset(seed=7)[0]["agent_0"].tolist()
    env = PettingZooEnv(ScriptedGame(noise=True), seed=7)
    assert env.reset()["agents", "observation"][0].tolist() == raw
    assert env.reset()["agents", "observation"][0].tolist() != raw
    assert env.reset(seed=7)["agents", "observation"][0].tolist() == raw


def test_episodes_differ_and_near_seeds_share_none():
    draws = torch.cat([noise(PettingZooEnv(ScriptedGame(1, noise=True), seed=seed), 30) for seed in range(4)])
    assert len(draws.unique()) == 120


def test_copies_from_a_factory_with_a_fixed_seed_get_their_own_streams():
    env = me.SerialEnv(3, lambda: PettingZooEnv(ScriptedGame(noise=True), seed=0))
    env.set_seed(1)
    first = noise(env)
    env.set_seed(1)
    assert torch.equal(first, noise(env))
    assert len(first.unique()) == first.numel()


def test_an_unused_env_can_be_pickled():
    env = PettingZooEnv("butterfly/knights_archers_zombies", seed=3)
    assert (pickle.loads(pickle.dumps(env)).rollout(3) == env.rollout(3)).all()


def test_unseeded_copies_differ():
    first, second = (noise(PettingZooEnv(ScriptedGame(noise=True))) for _ in range(2))
    assert (first != second).all()


@pytest.mark.parametrize("in_reset", [True, False])
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_a_game_that_draws_from_a_global_generator_gets_a_private_one(draw, in_reset):
    def start_globals():
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)

    start_globals()
    expected = draw()
    start_globals()
    first = noise(PettingZooEnv(Global(draw, in_reset), seed=3))
    assert draw() == expected
    assert len(first.unique()) == 12

    env, other = PettingZooEnv(Global(draw, in_reset), seed=3), PettingZooEnv(Global(draw, in_reset))
    assert torch.equal(noise(env, 8), first[:8])
    other.load_state_dict(env.state_dict())
    assert other.rand_step()["next", "agents", "observation"][0, 1] == first[8]
