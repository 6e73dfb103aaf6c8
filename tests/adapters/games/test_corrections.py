"""MAgent2, Level-Based Foraging and RWARE against their rules, where their own loops break them."""

import numpy as np
import pytest
import torch
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec
from rware.warehouse import ImageLayer, ObservationType

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.adapters.pettingzoo.oracle import raw_game

MAGENT = {
    "battle": {"map_size": 20},
    "battlefield": {"map_size": 50},
    "combined_arms": {"map_size": 16},
    "tiger_deer": {"map_size": 20},
    "adversarial_pursuit": {"map_size": 20},
}
FORMS = {
    "plain": lambda name: raw_game(f"magent2/{name}", **MAGENT[name]),
    "minimap": lambda name: raw_game(f"magent2/{name}", minimap_mode=True, extra_features=True, **MAGENT[name]),
    "wrapped": lambda name: BaseParallelWrapper(FORMS["plain"](name)),
    "turn-based": lambda name: parallel_to_aec(FORMS["plain"](name)),
}


def moved_units(env, actions):
    """Play a first round in which each team takes one of `actions`, and count each team's units that have moved."""
    game, td = env.unwrapped, env.reset()
    before = [game.env.get_pos(team).copy() for team in game.handles]
    while not game.frames:
        for group, action in zip(env.group_map, actions, strict=True):
            td[group, "action"] = torch.full(env.action_spec[group, "action"].shape, action)
        td = env.step_and_maybe_reset(td)[1]
    return [(game.env.get_pos(team) != old).any(1).sum() for team, old in zip(game.handles, before, strict=True)]


@pytest.mark.parametrize(
    ("name", "form", "stays"),
    [
        *(("battle", form, [6, 6]) for form in FORMS),
        ("battlefield", "plain", [6, 6]),
        ("combined_arms", "plain", [2, 6, 2, 6]),
        ("tiger_deer", "plain", [2, 2]),
        ("adversarial_pursuit", "plain", [2, 4]),
    ],
)
def test_each_magent_team_takes_its_own_first_actions(name, form, stays):
    env = PettingZooEnv(FORMS[form](name), seed=0)
    for mover in range(len(stays)):
        moved = moved_units(env, [0 if team == mover else stay for team, stay in enumerate(stays)])
        assert np.flatnonzero(moved).tolist() == [mover]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["tiger_deer", "adversarial_pursuit"])
def test_the_magent_state_has_the_walls_that_the_units_see(name, form):
    env = PettingZooEnv(FORMS[form](name), seed=0)
    starts = []
    for _ in range(2):
        td, world = env.reset(), env.unwrapped.env
        starts.append(td["state"][..., 0])
        team = env.unwrapped.handles[1]  # Its units take one square, at the centre of their views.
        for (x, y), view in zip(world.get_pos(team), world.get_observation(team)[0], strict=True):
            near = slice(len(view) // 2 - 1, len(view) // 2 + 2)
            assert np.array_equal(starts[-1][x - 1 : x + 2, y - 1 : y + 2], view[near, near, 0].T)
    assert not torch.equal(*starts)


@pytest.mark.slow
def test_extra_features_leave_the_gatherers_in_the_state():
    plain, extra = (me.make("pettingzoo:magent2/gather", extra_features=on).rollout(1) for on in (False, True))
    assert torch.equal(extra["state"][..., :5], plain["state"]) and plain["state"][..., 3].sum() == 495


@pytest.mark.parametrize("shape", [(10, 5), (4, 9)])
@pytest.mark.parametrize("levels", [True, False])
@pytest.mark.parametrize("id", ["lbforaging:8x8-2p-2f", "gym:Foraging-8x8-2p-2f-v3"])
def test_a_foraging_field_need_not_be_square(id, shape, levels):
    env = me.make(id, field_size=shape, sight=10, observe_agent_levels=levels, max_episode_steps=2, seed=0)
    seen = env.rollout(60, break_when_any_done=False)["agents", "observation"]
    assert seen[..., 6:8].amax((0, 1)).tolist() == [shape[0] - 1, shape[1] - 1]
    assert all(map(env.observation_spec["agents", "observation"].is_in, seen))


IMAGE, DICT = {"observation_type": ObservationType.IMAGE}, {"observation_type": ObservationType.DICT}


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("lbforaging:8x8-2p-2f", {"min_food_level": 3}, "Pass max_food_level"),
        ("gym:Foraging-8x8-2p-2f-v3", {"min_player_level": 0}, "raise min_player_level"),
        ("lbforaging:8x8-2p-2f", {"min_food_level": -1}, "min_food_level must be"),
        ("lbforaging:8x8-2p-2f", {"max_episode_steps": None}, "max_episode_steps must be"),
        ("lbforaging:8x8-2p-2f", {"penalty": None}, "penalty must be"),
        ("lbforaging:8x8-2p-2f", {"field_size": (2, 9)}, "3x3 or more"),
        ("lbforaging:8x8-2p-2f", {"grid_observation": True}, "grid_observation"),
        ("rware:tiny-2ag", {"request_queue_size": 32}, "below 32"),
        ("gym:rware-tiny-2ag-v2", {"reward_type": "global"}, "RewardType"),
        ("rware:tiny-2ag", {"max_steps": "5"}, "max_steps must be"),
        ("rware:tiny-2ag", {"observation_type": 2}, "ObservationType"),
        ("rware:tiny-2ag", IMAGE | {"image_observation_layers": [ImageLayer.AGENT_LOAD]}, "swaps x and y"),
        ("rware:tiny-2ag", DICT, "msg_bits"),
        ("rware:tiny-2ag", DICT | {"msg_bits": 1, "normalised_coordinates": True}, "whole numbers"),
    ],
)
def test_options_that_would_go_wrong_later_are_refused_when_built(id, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        me.make(id, **options)
