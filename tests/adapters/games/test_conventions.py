"""Each way in which games are written gives the right data: alone, in a batch, in workers and through a collector."""

from collections import deque
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import turn_based_aec_to_parallel
from pettingzoo.utils.wrappers import BaseParallelWrapper

import marl_envs as me
from marl_envs_adapters import GymEnv, PettingZooEnv
from tests.adapters.games import wild
from tests.games import ScriptedGame, ScriptedTurns

STEPS = 6
NO, LAST = [0] * STEPS, [0, 0, 1] * 2
TERMINATED = {"next.terminated": LAST, "next.truncated": NO}
TRUNCATED = {"next.terminated": NO, "next.truncated": LAST}
STAGGERED = {"next.agents.terminated": [[0, 0], [1, 0], [1, 1]] * 2, **TERMINATED}
TEAM_PAID = {"next.reward": [5] * STEPS, "agents.observation": [[0, 0], [1, 1], [2, 2]] * 2}
EMPTY = {0: {}, 1: {}}


def gym(game, *arguments, keyed=None, n_agents=None, **options):
    own = {name: value for name, value in (("keyed", keyed), ("n_agents", n_agents)) if value}
    return lambda: GymEnv(game(*arguments, **own), **options)


def zoo(game, *arguments, **options):
    return lambda: PettingZooEnv(game(*arguments), **options)


def both(flag, **more):
    return {0: flag, 1: flag, **more}


def won(agent, steps):
    return {"battle_won": True} if steps == 3 else {}


def fraction(agent, steps):
    return {"prob": 0.5 if steps == 2 and agent == "agent_1" else 1}


def returns(*expected):
    return lambda td: td["next", "agents", "reward"].sum((0, 2)).tolist() == list(expected)


def one_mover(td):
    return (td["agents", "mask"].sum(-1) == 1).all() and td["agents", "mask"][:5, 0].tolist() == [1, 0, 1, 0, 1]


def entries(*expected):
    return lambda td: td["next", "agents", "reward"][2::3, 0, 0].tolist() == list(expected)


# Each case gives its env, and the values under each dotted key over six steps, or a test of those steps.
CASES = {
    "flags in a tuple": (
        gym(wild.Team, lambda t: (5, (t >= 2, t >= 3), False, {})),
        STAGGERED | TEAM_PAID,
    ),
    "flags in an array": (gym(wild.Team, lambda t: ([1, 2], np.array([t >= 2, t >= 3]), [False] * 2, {})), STAGGERED),
    "flags in a dict": (
        gym(wild.Team, lambda t: (5, {"a": t >= 2, "b": t >= 3}, {}, {}), keyed=True, group_map={"agents": ["a", "b"]}),
        STAGGERED,
    ),
    "flags of parts, one agent": (gym(wild.Solo, lambda t: (1, [t >= 2, t >= 3], (False, False), {})), TERMINATED),
    "flags of parts, not multi-agent": (
        gym(wild.Team, lambda t: (1, (t >= 2, False), (False, t >= 3), {}), multi_agent=False),
        TRUNCATED,
    ),
    "__all__, one agent": (gym(wild.Solo, lambda t: (1, {"__all__": False}, {"__all__": t == 3}, {})), TRUNCATED),
    "__all__ terminates": (zoo(wild.Bare, lambda t: (both(False, __all__=t == 3), both(False), EMPTY)), TERMINATED),
    "__all__ truncates": (zoo(wild.Bare, lambda t: ({"__all__": False}, {"__all__": t == 3}, EMPTY)), TRUNCATED),
    "__all__ keeps own causes": (zoo(wild.Bare, lambda t: ({"__all__": t == 3}, both(t == 3), EMPTY)), TRUNCATED),
    "flags in lists of one": (zoo(wild.Bare, lambda t: (both([t == 3]), both([False]), EMPTY)), TERMINATED),
    "one flag for all": (zoo(wild.Bare, lambda t: (False, t == 3, {})), TRUNCATED),
    "episode_limit": (gym(wild.Solo, lambda t: (1, t == 3, {"episode_limit": t == 3})), TRUNCATED),
    "episode_limit as a number": (gym(wild.Solo, lambda t: (1, t == 3, {"episode_limit": 9})), TERMINATED),
    "episode_limit, shared": (gym(wild.Team, lambda t: ([1, 2], [t == 3] * 2, {"episode_limit": t == 3})), TRUNCATED),
    "time limit in each info": (
        gym(wild.Team, lambda t: ([1, 2], t == 3, [{"TimeLimit.truncated": t == 3}] * 2)),
        TRUNCATED,
    ),
    "time limit in infos under n": (
        gym(wild.Team, lambda t: ([1, 2], [t == 3] * 2, {"n": [{"TimeLimit.truncated": t == 3}] * 2})),
        TRUNCATED,
    ),
    "four values": (
        zoo(wild.Old, lambda t: (both(t == 3), EMPTY)),
        TERMINATED | {"next.agents.reward": [[1, 2]] * STEPS},
    ),
    "four values at the limit": (
        zoo(wild.Bare, lambda t: ({"__all__": t == 3}, both({"TimeLimit.truncated": t == 3}))),
        TRUNCATED,
    ),
    "rware's limit": (partial(GymEnv, "rware:rware-tiny-2ag-v2", max_steps=3), TRUNCATED),
    "rware stalls": (partial(GymEnv, "rware:rware-tiny-2ag-v2", max_inactivity_steps=3), TERMINATED),
    "starts that are over": (zoo(wild.Stillborn, 0.6), lambda td: (td["agents", "observation"][..., 1] >= 0.6).all()),
    "deals that are over": (zoo(wild.Dealt, 1), {"next.truncated": [1] * STEPS}),
    "turns in RLlib's way": (
        gym(wild.InTurns),
        {"a.mask": [1, 0, 1] * 2, "b.mask": [0, 1, 0] * 2, "next.b.reward": [0, 1, 0] * 2},
    ),
    "turns as a parallel game": (zoo(lambda: turn_based_aec_to_parallel(tictactoe.env())), one_mover),
    "turns as a wrapped parallel game": (
        zoo(lambda: BaseParallelWrapper(turn_based_aec_to_parallel(tictactoe.env()))),
        one_mover,
    ),
    **{f"paid through {way}": (zoo(wild.Owing, way), returns(3, 6)) for way in ("last", "both", "rewards", "growing")},
    "team reward, n_agents": (gym(wild.Team, lambda t: (5, t == 3, False, {}), n_agents=2), TEAM_PAID),
    "team reward, multi_agent": (
        gym(wild.Team, lambda t: (np.float32([5]), t == 3, False, {}), multi_agent=True),
        TEAM_PAID,
    ),
    "team reward, frame_skip": (
        gym(wild.Team, lambda t: (5, t == 3, False, {}), n_agents=2, frame_skip=2),
        {"next.reward": [10, 5] * 3},
    ),
    "Dict spaces by agent": (
        gym(wild.Team, lambda t: ({"a": 1, "b": 2}, {"__all__": t == 3}, {}, {"a": {"hits": t}}), keyed=True),
        TERMINATED | {"next.b.reward": [2] * STEPS, "next.a.info.hits": [1, 2, 3] * 2},
    ),
    "vector reward": (zoo(wild.Objectives, 3), {"next.agents.reward": [[[1, 2, t]] * 2 for t in (1, 2, 3)] * 2}),
    "vector reward, one agent": (
        gym(wild.Solo, lambda t: (np.array([t, 4]), t == 3, False, {}), spaces.Box(0, 9, (2,))),
        {"next.reward": [[1, 4], [2, 4], [3, 4]] * 2},
    ),
    "vector reward made scalar": (
        gym(wild.Solo, lambda t: (0.5, t == 3, False, {}), spaces.Box(0, 9, (2,))),
        {"next.reward": [0.5] * STEPS},
    ),
    "dict state": (
        zoo(wild.Stately, 3),
        {"next.state.clock": [0.5, 1, 1.5] * 2, "state.map.cells": [[0, 7], [1, 7], [2, 7]] * 2},
    ),
    "info fraction": (
        zoo(lambda: ScriptedGame(3, info=fraction)),
        {"next.agents.info.prob": [[1, 1], [1, 0.5], [1, 1]] * 2},
    ),
    "info fraction, no trial": (
        zoo(lambda: wild.Slow(3, info=fraction)),
        {"next.agents.info.prob": [[1, 1], [1, 0.5], [1, 1]] * 2},
    ),
    "FrozenLake's prob": (
        partial(GymEnv, "FrozenLake-v1"),
        lambda td: torch.allclose(td["next", "info", "prob"], torch.tensor(1 / 3).double()),
    ),
    "last step's info": (
        zoo(lambda: ScriptedGame(3, info=won)),
        {"next.agents.info.battle_won": [[0, 0], [0, 0], [1, 1]] * 2},
    ),
    "last step's info, no trial": (
        zoo(lambda: wild.Slow(3, info=won)),
        {"next.agents.info.battle_won": [[0, 0], [0, 0], [1, 1]] * 2},
    ),
    "last step's shared info": (
        gym(wild.Team, lambda t: ([1, 2], t == 3, False, won(None, t))),
        {"next.info.battle_won": LAST},
    ),
    "MultiBinary mask": (
        zoo(wild.Switches, False),
        lambda td: (
            (td["agents", "action"][..., :2] == torch.tensor([0, 1])).all()
            and td["agents", "action"][..., 2].unique().tolist() == [0, 1]
        ),
    ),
    "MultiBinary mask in a Dict": (
        zoo(wild.Switches, True),
        {"agents.action_mask.bits": [[[[1, 0], [0, 1], [1, 1]]] * 2] * STEPS},
    ),
    "a bound that rises": (zoo(wild.Tiring, 2.0), lambda td: td["agents", "action"].max() <= 1),
    "reset options": (
        zoo(wild.Levelled, 3, reset_options={"level": 7}),
        {"agents.observation": [[7, 7], [8, 8], [9, 9]] * 2},
    ),
    "dataset by a counter": (zoo(wild.Counted), entries(0, 1)),
    "dataset in a generator": (zoo(lambda: wild.Iterated(entry for entry in range(99))), entries(0, 1)),
    "dataset in a queue": (zoo(lambda: wild.Queued(deque({"entry": entry} for entry in range(9)))), entries(0, 1)),
    "dataset in a game that cannot be copied": (zoo(wild.Native), entries(0, 1)),
    "dataset in a Gym game with Tuple spaces": (gym(wild.CountingTeam), entries(0, 1)),
}
FAULTS = {
    "a bound that falls": (zoo(wild.Tiring, 0.1), ValueError, "action space of 'agent_0' has changed"),
    "a bound that a helper lowers": (gym(wild.Annealed), ValueError, "action space of 'agent' has changed"),
    "NaN through last()": (zoo(wild.Owing, "nan"), ValueError, "NaN"),
    "no start at all": (zoo(wild.Stillborn, 2), ValueError, "1000 times in a row"),
    "a mask that fits nothing": (
        zoo(lambda: ScriptedGame(info=lambda *_: {"action_mask": [1, 0]})),
        ValueError,
        "use_action_mask=False",
    ),
    "state() after a death": (zoo(lambda: wild.Fragile(deaths={"agent_1": 1})), RuntimeError, "state=False"),
    "three values": (zoo(wild.Bare, lambda t: (both(False),)), TypeError, "five values, or the old four, got 3"),
    "a flag of two": (
        zoo(wild.Bare, lambda t: (both([False, False]), both(False), EMPTY)),
        ValueError,
        "True or False",
    ),
}


def alone(make):
    with make() as env:
        env.set_seed(0)
        return [env.rollout(STEPS, break_when_any_done=False)]


def serially(make):
    with me.SerialEnv(2, make) as env:
        env.set_seed(0)
        return env.rollout(STEPS, break_when_any_done=False).unbind(0)


def collected(make):
    with me.Collector(me.SerialEnv(2, make), frames_per_batch=2 * STEPS, seed=0) as collector:
        return next(collector).unbind(0)


def in_a_worker(make):
    with me.ParallelEnv(2, make, num_workers=1) as env:
        env.set_seed(0)
        return env.rollout(STEPS, break_when_any_done=False).unbind(0)


RUNS = pytest.mark.parametrize("run", [alone, serially, collected, pytest.param(in_a_worker, marks=pytest.mark.slow)])


@pytest.mark.slow
@RUNS
@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_convention_gives_the_right_data(case, run):
    make, expected = CASES[case]
    for steps in run(make):
        if callable(expected):
            assert expected(steps)
        for key, values in {} if callable(expected) else expected.items():
            assert steps[tuple(key.split("."))].squeeze().tolist() == values, key


@pytest.mark.slow
@RUNS
@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_refused_by_name(case, run):
    make, error, message = FAULTS[case]
    with pytest.raises(error, match=message):
        run(make)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case != "dataset in a generator"])
def test_a_convention_resumes(case):
    env, other = CASES[case][0](), CASES[case][0]()
    env.rollout(4, break_when_any_done=False)
    other.load_state_dict(env.state_dict())
    first, second = (each.rollout(5, auto_reset=False, break_when_any_done=False) for each in (env, other))
    assert (first == second).all()


def test_keys_of_a_trial_episode_are_in_the_specs_of_every_copy():
    for _ in range(2):
        assert PettingZooEnv(ScriptedGame(3, info=won)).observation_spec["agents", "info", "battle_won"].shape == (2,)
    assert "info" not in PettingZooEnv(ScriptedGame(3)).reset()["agents"]


def test_gae_finds_a_team_reward():
    batch = CASES["team reward, n_agents"][0]().rollout(3)
    for side in (batch, batch["next"]):
        side["agents", "state_value"] = torch.zeros(3, 2, 1)
    me.learn.gae(batch, "agents", gamma=1, lmbda=1)
    assert batch["agents", "advantage"][..., 0].tolist() == [[15, 15], [10, 10], [5, 5]]


def test_a_turn_based_game_ends_through_all():
    class Abrupt(ScriptedTurns):
        def step(self, action):
            super().step(action)
            self.terminations["__all__"] = self.moves == 3

    assert PettingZooEnv(Abrupt()).rollout(9)["next", "terminated"].flatten().tolist() == [False, False, True]


def test_a_player_who_is_out_from_the_start_never_joins():
    class Folded(ScriptedTurns):
        def reset(self, seed=None, options=None):
            super().reset()
            self.terminations["player_2"] = True

    rollout = PettingZooEnv(Folded(4, 3)).rollout(9)
    assert len(rollout) == 4 and not rollout["agents", "mask"][:, 2].any()


def test_a_bound_that_a_gym_game_lowers_in_place_is_refused():
    class Shrinking(wild.Solo):
        def step(self, action):
            self.action_space.high[:] = 0.1
            return super().step(action)

    game = Shrinking(lambda t: (0, False, False, {}))
    game.action_space = spaces.Box(0, 1, (1,))
    env = GymEnv(game)
    assert env.action_spec["action"] == me.Bounded(0, 1, (1,))
    with pytest.raises(ValueError, match="has changed to Box"):
        env.rollout(2)


class Sizes:
    """Stands in for the `spaces` module, and gives one action less each time."""

    def __init__(self):
        self.left = 99

    def Discrete(self, _):
        self.left -= 1
        return gymnasium.spaces.Discrete(self.left)


@pytest.mark.parametrize("source", ["spaces.Discrete(3)", "self.spaces.Discrete(3)", "Discrete(3)"])
def test_a_space_that_only_looks_constant_is_checked(source):
    sizes = Sizes()
    method = eval(f"lambda self, agent: {source}", {"spaces": sizes, "Discrete": sizes.Discrete})
    game = type("Shrinking", (ScriptedGame,), {"action_space": method, "spaces": sizes})
    with pytest.raises(ValueError, match="has changed to Discrete"):
        PettingZooEnv(game()).rollout(2)


def test_a_list_of_ints_with_no_space_may_become_fractions():
    game = wild.Bare(lambda clock: (False, clock == 2, {}))
    game.look = lambda: {agent: [game.clock / 4 or 0] for agent in game.agents}
    assert PettingZooEnv(game).rollout(2)["next", "agents", "observation"][:, 0, 0].tolist() == [0.25, 0.5]


def test_a_gym_game_that_resets_itself_shows_its_final_observation():
    def ending(clock):
        return 0, clock == 2, False, {"final_observation": np.float32([9]), "final_info": {}} if clock == 2 else {}

    assert GymEnv(wild.Solo(ending)).rollout(9)["next", "observation"].flatten().tolist() == [1, 9]


def test_reset_options_come_through_make_and_a_callers_go_on_top():
    env = me.make("gym:CartPole-v1", num_envs=2, reset_options={"low": 0.125, "high": 0.125}, max_episode_steps=1)
    assert (env.rollout(3, break_when_any_done=False)["observation"] == 0.125).all()
    assert (env.reset(options={"low": 0.0, "high": 0.0})["observation"] == 0).all()
    with pytest.raises(TypeError, match="reset_options must be a dict"):
        GymEnv("CartPole-v1", reset_options=7)
