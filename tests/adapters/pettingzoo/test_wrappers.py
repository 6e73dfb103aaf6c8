import cProfile
import functools

import pytest
import torch
from mpe2.simple_spread import simple_spread
from pettingzoo.utils import aec_to_parallel, wrappers

from marl_envs_adapters import PettingZooEnv
from marl_envs_adapters.pettingzoo.wrappers import _Direct
from tests.adapters.pettingzoo.oracle import raw_game, require_parallel_match

SPREAD = "mpe/simple_spread"


def observations_in(work):
    with cProfile.Profile() as profile:
        work()
    return sum(call.callcount for call in profile.getstats() if getattr(call.code, "co_name", "") == "observation")


def test_a_bundled_game_is_observed_once_a_step_for_each_agent():
    env, raw = PettingZooEnv(SPREAD, state=False), raw_game(SPREAD)
    td, _ = env.reset(), raw.reset()
    assert observations_in(lambda: env.rand_step(td)) == 3
    assert observations_in(lambda: raw.step(dict.fromkeys(raw.agents, 0))) == 6


@pytest.mark.parametrize(
    "name", [n for n in PettingZooEnv.available() if n.startswith(("mpe/", "butterfly/", "sisl/"))]
)
def test_each_game_of_those_families_takes_the_short_way(name):
    game = raw_game(name)
    game.reset()
    assert _Direct.of(game) is not None


def noisy(observe, game):
    return functools.wraps(observe)(lambda *given: observe(*given) + game.unwrapped.np_random.random(1, "float32"))


def noisy_scenario():
    game = raw_game(SPREAD)
    game.unwrapped.scenario.observation = noisy(game.unwrapped.scenario.observation, game)
    return game


def noisy_layer(depth):
    layer = game = raw_game(SPREAD)
    for name in ("aec_env", "env", "env")[:depth]:
        layer = getattr(layer, name)
    layer.observe = noisy(layer.observe, game)
    return game


class NoisyWrapper(wrappers.BaseWrapper):
    def observe(self, agent):
        return noisy(self.env.observe, self)(agent)


class NoisyGame(simple_spread.raw_env):
    def observe(self, agent):
        return noisy(super().observe, self)(agent)


@pytest.mark.parametrize(
    "build",
    [
        noisy_scenario,
        *(functools.partial(noisy_layer, depth) for depth in (1, 2, 3)),
        lambda: aec_to_parallel(NoisyWrapper(simple_spread.env())),
        lambda: aec_to_parallel(NoisyGame()),
    ],
)
def test_a_game_whose_observations_draw_random_numbers_equals_the_raw_one(build):
    env = PettingZooEnv(build(), seed=3, state=False)
    require_parallel_match(env, env.rollout(10), build(), 3)


def test_the_game_keeps_its_checks_and_its_wrappers_after_a_failed_step():
    game = raw_game(SPREAD)
    inner, env = game.aec_env, PettingZooEnv(game, run_type_checks=False)
    td = env.rand_action(env.reset())
    td["agents", "action"][1] = 9
    with pytest.raises(AssertionError, match="not in action space"):
        env.step(td)
    assert game.aec_env is inner


@pytest.mark.parametrize("move", [-1, 7])
def test_a_turn_based_game_still_refuses_a_move_out_of_range_when_our_checks_are_off(move):
    env = PettingZooEnv("classic/connect_four", run_type_checks=False)
    td = env.reset().set(("agents", "action"), torch.tensor([move, 0]))
    with pytest.raises(AssertionError, match="not in action space"):
        env.step(td)
