import numpy as np
import pytest
from gymnasium import spaces

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from marl_envs_adapters._games import group_rows
from tests.games import ScriptedGame
from tests.scripted import assert_same

NAMES = [f"{team}_{index}" for index in range(10) for team in ("red", "blue")]


class Many(ScriptedGame):
    """Each agent sees its own number, and is paid its action. `spoil` changes what the game says of one agent."""

    def __init__(self, spoil=None, **script):
        super().__init__(9, NAMES, **script)
        self.spoil = spoil

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (2, 3), np.float32)

    def _look(self, agents):
        seen = {agent: np.full((3, 2), 100 * self.steps + i + 1, np.float32).T for i, agent in enumerate(NAMES)}
        return seen, {}

    def step(self, actions):
        assert list(actions) == self.agents
        observations, rewards, *rest = super().step(actions)
        rewards |= actions
        if self.spoil:
            self.spoil(observations, rewards)
        return observations, rewards, *rest


@pytest.mark.parametrize("frame_skip", [1, 2])
@pytest.mark.parametrize("spoil", [None, lambda seen, _: seen.update(red_4=seen["red_4"].tolist())])
def test_whole_groups_give_what_the_agent_rows_give(monkeypatch, spoil, frame_skip):
    script = {"deaths": {"red_0": 3, "blue_3": 8}, "returns": {"red_0": 4}, "joins": {"blue_0": 1}}

    def play(by_group):
        games = [PettingZooEnv(Many(spoil, **script), frame_skip=frame_skip) for _ in range(2)]
        env = me.SerialEnv(2, iter(games).__next__)
        env.set_seed(0)
        assert (games[0]._driver.group_rows is not None) == by_group
        return env.rollout(20, break_when_any_done=False)

    quick = play(by_group=True)
    monkeypatch.setattr(group_rows, "FEWEST_AGENTS", 99)
    assert_same(quick, play(by_group=False))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda seen, _: seen.update(red_4=np.ones((1, 3), np.float32), red_5=np.ones((3, 3), np.float32)),
        lambda seen, _: seen.update(red_4=np.ones((2, 1), np.float32)),
        lambda seen, _: seen.pop("red_4"),
        lambda _, paid: paid.update(red_4=None),
        lambda _, paid: paid.update(red_4="1"),
    ],
)
def test_a_fault_in_a_large_group_names_the_agent(spoil):
    with pytest.raises(ValueError, match="red_4"):
        PettingZooEnv(Many(spoil)).rollout(1)
