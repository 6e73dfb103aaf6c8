import pytest
import torch

import marl_envs as me
from tests.scripted import Arena, RowArena
from tests.transforms.subjects import OBSERVATION, SCOUTS, Solo, Teams, game, of_agent, play, turns

RETURN = ("next", "agents", "episode_reward")


def test_the_envs_own_shorter_limit_still_truncates():
    data = me.TransformedEnv(game(2), me.StepCounter(9)).rollout(20)
    assert data["next", "step_count"].flatten().tolist() == [1, 2]
    assert data["next", "truncated"].flatten().tolist() == [False, True]
    assert not data["next", "terminated"].any()


def test_the_limit_truncates_the_living_and_leaves_the_dead_their_cause():
    last = me.TransformedEnv(game(9, deaths={"agent_0": 1}), me.StepCounter(3)).rollout(20)[-1]["next"]
    assert (last["step_count"].item(), last["done"].item(), last["terminated"].item()) == (3, True, False)
    assert last["agents", "truncated"].flatten().tolist() == [False, True]
    assert last["agents", "terminated"].flatten().tolist() == [True, False]
    assert not last["agents", "mask"].any()


def test_the_short_env_does_not_reset_the_long_one():
    env = me.SerialEnv(2, [lambda: game(2), lambda: game(5)])
    data = play(env, 6, me.StepCounter(), me.RewardSum())
    expected = [[1, 2, 1, 2, 1, 2], [1, 2, 3, 4, 5, 1]]
    assert data["next", "step_count"][..., 0].tolist() == expected
    assert data[RETURN][:, :, 0, 0].tolist() == expected
    assert data["next", *OBSERVATION][:, :, 0, 0].tolist() == expected


def test_three_episodes_each_have_return_and_length_three():
    env = me.TransformedEnv(game(3), me.StepCounter(), me.RewardSum())
    data = next(me.Collector(env, frames_per_batch=9))
    ends = data["next"][data["next", "done"][:, 0]]
    assert ends["step_count"].flatten().tolist() == [3, 3, 3]
    assert ends["agents", "episode_reward"].flatten().tolist() == [3] * 6
    assert data["step_count"].flatten().tolist() == [0, 1, 2] * 3


@pytest.mark.parametrize("make", [Arena, RowArena])
def test_a_respawn_restarts_one_sum_and_not_the_count(make):
    data = play(make(), 5, me.RewardSum(), me.StepCounter())
    assert data[RETURN][..., 0].T.tolist() == [[1, 2, 1, 2, 1], [1, 2, 3, 4, 1]]
    assert of_agent(data["agents", "episode_reward"], 0) == [0, 1, 0, 1, 0]
    assert data["step_count"].flatten().tolist() == [0, 1, 2, 3, 0]


def test_a_sum_stays_with_the_dead_and_restarts_on_a_comeback():
    data = play(game(6, deaths={"agent_0": 2}, returns={"agent_0": 4}), 6, me.RewardSum())
    assert of_agent(data[RETURN], 0) == [1, 2, 2, 0, 1, 2]


def test_a_sum_includes_what_is_paid_while_waiting():
    assert of_agent(play(turns(4), 4, me.RewardSum())[RETURN], 1) == [10, 11, 21, 22]


def test_a_team_reset_restarts_the_sums_below_it():
    sums = play(Teams(limit=9), 8, me.RewardSum())["next", *SCOUTS, "episode_reward"]
    assert of_agent(sums, 1) == [1, 3, 6, 10, 15, 1, 1, 3]


def test_a_single_agent_has_its_sum_at_the_root():
    assert play(Solo(torch.zeros(3, 1)), 3, me.RewardSum())["next", "episode_reward"].flatten().tolist() == [1, 2, 1]


def test_two_counters_share_the_count_and_two_sums_are_refused():
    assert len(me.TransformedEnv(Arena(limit=9), me.StepCounter(5), me.StepCounter(3)).rollout(9)) == 3
    with pytest.raises(ValueError, match="would overwrite.*episode_reward"):
        me.TransformedEnv(Arena(), me.RewardSum(), me.RewardSum())


@pytest.mark.parametrize("limit", [0, 2.5])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_steps"):
        me.StepCounter(limit)
