import cProfile
import functools

import numpy as np
import pytest
import torch
from mpe2.simple_spread import simple_spread
from pettingzoo.utils import aec_to_parallel, wrappers
from supersuit import (
    delay_observations_v0,
    flatten_v0,
    frame_stack_v1,
    max_observation_v0,
    sticky_actions_v0,
)

from marl_envs_adapters import PettingZooEnv
from marl_envs_adapters.pettingzoo.wrappers import _Direct
from tests.adapters.pettingzoo.oracle import Table, raw_game, require_parallel_match
from tests.games import ScriptedTurns
from tests.scripted import assert_same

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


REMEMBERING = {
    "FrameStackV3": lambda game: wrappers.FrameStackV3(game, 3),
    "DelayObservationV1": lambda game: wrappers.DelayObservationV1(game, 1),
    "MaxObservationV1": lambda game: wrappers.MaxObservationV1(game, 2),
    "frame_stack_v1": lambda game: frame_stack_v1(game, 3),
    "sticky_actions_v0": lambda game: sticky_actions_v0(game, 0.5),
    "delay_observations_v0": lambda game: delay_observations_v0(game, 1),
    "max_observation_v0": lambda game: flatten_v0(max_observation_v0(game, 2)),
}
TURN_BASED = {
    "spread": lambda: simple_spread.env(max_cycles=2),
    "a death": lambda: ScriptedTurns(7, 3, deaths={"player_1": 4}),
    "over before everyone has moved": lambda: ScriptedTurns(1, 3),
}


@pytest.mark.parametrize("wrap", REMEMBERING.values(), ids=REMEMBERING)
@pytest.mark.parametrize("build", TURN_BASED.values(), ids=TURN_BASED)
def test_under_a_wrapper_with_a_memory_each_turn_shows_what_last_gives(wrap, build):
    env, raw = PettingZooEnv(wrap(build()), seed=3, state=False), wrap(build())
    rollout = env.rollout(20)
    table, moves = Table(env, rollout), 0
    raw.reset(seed=3)
    for agent in raw.agent_iter():
        seen, _, terminated, truncated, _ = raw.last()
        ended = terminated or truncated
        assert np.array_equal(table.get(agent, "observation", moves - ended, after=ended), seen)
        raw.step(None if ended else table.action(agent, moves))
        moves += not ended
    assert moves == len(rollout)

    resumed = PettingZooEnv(wrap(build()), state=False)
    resumed.load_state_dict(env.state_dict())
    assert_same(resumed.rollout(20), env.rollout(20))
    env.set_seed(3)  # Nothing that the wrapper remembers of the last episode may show.
    assert_same(env.rollout(20), rollout)


def test_a_wrapper_that_joins_turn_based_episodes_is_refused():
    with pytest.raises(ValueError, match="MultiEpisodeEnv restarts.*Leave that wrapper out"):
        PettingZooEnv(wrappers.MultiEpisodeEnv(ScriptedTurns(), 2))
