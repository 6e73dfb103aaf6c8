import numpy as np
import pytest
import torch

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame

pytestmark = pytest.mark.filterwarnings("error")


def play(steps=20, env=None, **script):
    return PettingZooEnv(ScriptedGame(**script), **env or {}).rollout(steps)


def column(rollout, *key, agent=1):
    return rollout[key][:, agent].flatten().tolist()


def causes(rollout, *level):
    return [rollout[("next", *level, flag)][-1].flatten().tolist() for flag in ("terminated", "truncated")]


class Edited(ScriptedGame):
    """Lets a test change what a step returns."""

    def __init__(self, edit, **script):
        super().__init__(**script)
        self.edit = edit

    def step(self, actions):
        result = super().step(actions)
        self.edit(self, *result)
        return result


def test_values_are_copied_out_of_the_array_that_the_game_overwrites():
    rollout = play(start=1, length=3, state=True)
    assert column(rollout, "agents", "observation") == [1, 2, 3]
    assert column(rollout, "next", "agents", "observation") == [2, 3, 4]
    assert rollout["next", "state"].tolist() == [[2, 2], [3, 2], [4, 0]]
    assert causes(rollout) == [[False], [True]]


def test_a_single_agent_keeps_its_axis():
    assert play(agents=1, length=1)["next", "agents", "observation"].shape == (1, 1, 1)


def test_a_death_leaves_the_episode_going():
    game = ScriptedGame(deaths={"agent_1": 2})
    rollout = PettingZooEnv(game).rollout(20)
    assert column(rollout, "agents", "mask") == [True, True, False, False]
    assert column(rollout, "next", "agents", "observation") == [1, 2, 0, 0]
    assert column(rollout, "next", "agents", "reward") == [1, 1, 0, 0]
    assert column(rollout, "next", "agents", "terminated") == [False, True, True, True]
    assert not any(column(rollout, "next", "agents", "truncated"))
    assert [len(actions) for actions in game.received] == [2, 2, 1, 1]
    assert causes(rollout) == [[False], [True]]


def test_one_terminating_as_the_other_is_truncated_truncates_the_root():
    rollout = play(deaths={"agent_1": 4})
    assert causes(rollout, "agents") == [[False, True], [True, False]]
    assert causes(rollout) == [[False], [True]]


def test_a_late_joiner_is_masked_and_zero_until_it_appears():
    rollout = play(joins={"agent_1": 2}, start=5)
    assert column(rollout, "agents", "mask") == [False, False, True, True]
    assert column(rollout, "agents", "observation") == [0, 0, 7, 8]
    assert column(rollout, "next", "agents", "done") == [False, False, False, True]


@pytest.mark.parametrize(("end", "expected"), [("terminated", [True, False]), ("truncated", [False, True])])
def test_one_who_never_joins_neither_prolongs_the_episode_nor_changes_its_cause(end, expected):
    rollout = play(agents=["red_0", "blue_0"], joins={"blue_0": 99}, end=end)
    assert len(rollout) == 4
    assert not rollout["blue", "mask"].any()
    assert causes(rollout) == causes(rollout, "blue") == [[flag] for flag in expected]


@pytest.mark.parametrize("back", [2, 3])
def test_one_who_comes_back_has_respawned(back):
    rollout = play(length=5, deaths={"agent_1": 1}, returns={"agent_1": back})
    steps = range(1, 6)
    assert column(rollout, "next", "agents", "terminated") == [step < back for step in steps]
    assert column(rollout, "next", "agents", "is_init") == [step == back for step in steps]
    assert column(rollout, "next", "agents", "mask") == [back <= step < 5 for step in steps]
    assert column(rollout, "next", "agents", "observation") == [0 if 1 < step < back else step for step in steps]
    assert not any(column(rollout, "next", "agents", "is_init", agent=0))


def test_the_episode_ends_when_flagged_agents_stay_in_the_list():
    def keep_everyone(game, *_):
        game.agents = list(game.possible_agents)

    rollout = PettingZooEnv(Edited(keep_everyone)).rollout(20)
    assert len(rollout) == 4
    assert causes(rollout) == [[False], [True]]


def test_one_who_vanishes_without_a_flag_has_terminated():
    def vanish(game, *result):
        for values in result if game.steps == 2 else ():
            del values["agent_1"]

    rollout = PettingZooEnv(Edited(vanish, deaths={"agent_1": 2})).rollout(20)
    assert column(rollout, "next", "agents", "terminated") == [False, True, True, True]
    assert column(rollout, "next", "agents", "observation") == [1, 0, 0, 0]


def test_a_payout_to_the_dead_or_to_a_late_joiner_is_kept_once():
    def pay(game, _, rewards, *__):
        if game.steps == 2:
            rewards.update(agent_1=5, agent_2=7)

    game = Edited(pay, agents=3, length=5, deaths={"agent_1": 1}, joins={"agent_2": 4})
    rollout = PettingZooEnv(game).rollout(20)
    assert column(rollout, "next", "agents", "reward") == [1, 5, 0, 0, 0]
    assert column(rollout, "next", "agents", "reward", agent=2) == [0, 7, 0, 0, 1]


@pytest.mark.parametrize("masks", ["observation", "info"])
def test_random_play_follows_the_action_mask_in_a_batch(masks):
    env = me.SerialEnv(3, lambda: PettingZooEnv(ScriptedGame(masks=masks, deaths={"agent_1": 2})))
    rollout = env.rollout(8, break_when_any_done=False)
    assert rollout["agents", "action"][0, :, 0].tolist() == [0, 1, 2, 0] * 2
    assert rollout["agents", "observation"].shape == (3, 8, 2, 1)
    assert rollout["agents", "action_mask"][:, :4, 1].sum(-1).tolist() == [[1, 1, 3, 3]] * 3
    assert "info" not in rollout["agents"]


def test_copies_of_different_lengths_reset_on_their_own():
    env = me.SerialEnv(2, [lambda n=n: PettingZooEnv(ScriptedGame(n, start=1, deaths={"agent_1": 1})) for n in (2, 5)])
    rollout = env.rollout(6, break_when_any_done=False)
    assert rollout["agents", "observation"][:, :, 0, 0].tolist() == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 4, 5, 1]]
    assert rollout["agents", "mask"][:, :, 1].int().tolist() == [[1, 0, 1, 0, 1, 0], [1, 0, 0, 0, 0, 1]]


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    rollout = play(length=7, reward=0.5, state=True, env={"frame_skip": 3})
    assert column(rollout, "next", "agents", "observation") == [3, 6, 7]
    assert column(rollout, "next", "agents", "reward") == [1.5, 1.5, 0.5]
    assert rollout["next", "state"][:, 0].tolist() == [3, 6, 7]


def test_frame_skip_stops_for_a_death_and_for_a_newcomer():
    rollout = play(length=9, agents=3, deaths={"agent_1": 2}, joins={"agent_2": 6}, env={"frame_skip": 3})
    assert column(rollout, "next", "agents", "observation", agent=0) == [2, 5, 6, 9]
    assert column(rollout, "next", "agents", "observation") == [2, 0, 0, 0]
    assert rollout["next", "agents", "reward"].sum((0, 2)).tolist() == [9, 2, 3]


def test_frame_skip_pays_a_late_joiner_once():
    def pay(game, _, rewards, *__):
        rewards.update({"agent_1": 7} if game.steps == 1 else {})

    rollout = PettingZooEnv(Edited(pay, length=6, joins={"agent_1": 99}), frame_skip=2).rollout(20)
    assert column(rollout, "next", "agents", "reward") == [7, 0, 0]


def test_a_mask_that_the_observation_space_does_not_mention_is_followed():
    game = ScriptedGame(masks="observation")
    game.observation_space = ScriptedGame().observation_space
    rollout = PettingZooEnv(game).rollout(20)
    assert column(rollout, "agents", "action") == [0, 1, 2, 0]
    assert column(rollout, "agents", "observation") == [0, 1, 2, 3]


def test_nested_teams_end_with_their_groups():
    teams = {("red", "scouts"): ["a"], ("red", "guards"): ["c", "b"], "blue": ["d"]}
    env = PettingZooEnv(ScriptedGame(agents="abcd", deaths={"a": 1, "b": 2, "c": 3}), group_map=teams)
    rollout = env.rollout(20)
    assert env.group_map == teams
    assert rollout["next", "red", "guards", "observation"][..., 0].tolist() == [[1, 1], [2, 2], [3, 0], [0, 0]]
    assert rollout["next", "red", "terminated"].flatten().tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("slot", "value", "message"),
    [
        (0, np.float32(1), r"observation of 'agent_1' should have shape \[2\], got \[\]"),
        (0, np.ones(1, np.float32), r"should have shape \[2\], got \[1\]"),
        (0, np.ones((1, 2), np.float32), r"should have shape \[2\], got \[1, 2\]"),
        (0, None, "observation of 'agent_1' should be numbers"),
        (0, ..., "observation of 'agent_1' is missing"),
        (1, None, "reward of 'agent_1' should be numbers"),
        (1, "1", "reward of 'agent_1' should be numbers"),
        (1, np.ones(2), r"reward of 'agent_1' should have shape \[\], got \[2\]"),
        (1, ..., "reward of 'agent_1' is missing"),
    ],
)
def test_a_value_that_misses_its_space_is_refused(slot, value, message):
    def spoil(game, *result):
        result[slot]["agent_1"] = value
        if value is ...:
            del result[slot]["agent_1"]

    with pytest.raises(ValueError, match=message):
        PettingZooEnv(Edited(spoil, noise=True)).rollout(1)


def test_lists_float64_and_a_reward_in_an_array_are_taken():
    def loosen(game, observations, rewards, *_):
        observations.update(agent_0=[3], agent_1=np.array([0.5]))
        rewards.update(agent_0=np.array([2.0]), agent_1=np.int8(3))

    after = PettingZooEnv(Edited(loosen)).rollout(1)["next", "agents"]
    assert after["observation"].flatten().tolist() == [3, 0.5]
    assert after["reward"].flatten().tolist() == [2, 3]


def test_an_unknown_agent_is_named():
    with pytest.raises(ValueError, match="'ghost'.*possible_agents"):
        PettingZooEnv(Edited(lambda game, *_: game.agents.append("ghost"))).rollout(1)


@pytest.mark.parametrize("action", [torch.tensor([0, 3]), torch.tensor([1]), torch.tensor([1.9, 0])])
def test_a_bad_action_steps_nothing(action):
    game = ScriptedGame()
    env = PettingZooEnv(game)
    td = env.reset()
    with pytest.raises((ValueError, TypeError)):
        env.step(td.exclude("agents").set(("agents", "action"), action))
    assert game.received == []
    assert env.rand_step()["next", "agents", "observation"].flatten().tolist() == [1, 1]


def test_a_team_comes_back_with_its_agent():
    game = ScriptedGame(7, deaths={"agent_0": 1, "agent_1": 4}, returns={"agent_0": 3})
    rollout = PettingZooEnv(game, group_map={("red", "all"): ["agent_0"], ("blue", "all"): ["agent_1"]}).rollout(20)
    assert rollout["next", "red", "done"].flatten().tolist() == [True, True, False, False, False, False, True]
