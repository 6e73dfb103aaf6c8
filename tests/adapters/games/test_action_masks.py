"""An agent of a parallel game whose mask allows nothing sits that step out."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import turn_based_aec_to_parallel

import marl_envs as me
from marl_envs import learn
from marl_envs_adapters import GymEnv, PettingZooEnv
from marl_envs_adapters.bridges.pettingzoo import to_pettingzoo
from marl_envs_adapters.bridges.torchrl import to_torchrl
from tests.games import ScriptedTurns
from tests.scripted import assert_same

SPACES = {
    "Discrete": spaces.Discrete(3),
    "start": spaces.Discrete(3, start=-5),
    "MultiDiscrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 7]]),
    "Tuple": spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiDiscrete([2, 3])]),
    "Dict": spaces.Dict(move=spaces.Discrete(4), fire=spaces.MultiBinary(2)),
}
ACTS = [[False, True], [True, True], [False, False], [True, True]]
"""Which of the two agents have a legal action on each step."""


def filled(space, value):
    """Return Gymnasium's mask for `space` with `value` everywhere."""
    if isinstance(space, spaces.Dict):
        return {name: filled(part, value) for name, part in space.items()}
    if isinstance(space, spaces.Tuple | spaces.MultiDiscrete):
        return tuple(filled(space[index], value) for index in range(len(getattr(space, "nvec", space))))
    return np.full(space.n, value, np.int8)


class Stuns(ParallelEnv):
    """Masks follow `ACTS`. Each step pays 1, and the state adds up the actions, so a replay must send the same."""

    metadata = {"name": "stuns"}
    possible_agents = ["agent_0", "agent_1"]

    def __init__(self, space=SPACES["Discrete"], place="info", other_space=None):
        self.spaces = {"agent_0": space, "agent_1": space if other_space is None else other_space}
        self.place, self.mask = place, filled

    def action_space(self, agent):
        return self.spaces[agent]

    def reset(self, seed=None, options=None):
        self.agents, self.received = self.possible_agents[:], []
        return self.look()

    def step(self, actions):
        self.received.append(actions)
        over, (seen, infos) = len(self.received) == len(ACTS), self.look()
        self.agents = [] if over else self.agents
        return seen, dict.fromkeys(seen, 1.0), dict.fromkeys(seen, False), dict.fromkeys(seen, over), infos

    def look(self):
        clock, acts = np.float32([len(self.received) + 1]), ACTS[len(self.received) % len(ACTS)]
        masks = {agent: self.mask(self.spaces[agent], on) for agent, on in zip(self.agents, acts, strict=True)}
        if self.place == "info":
            return dict.fromkeys(masks, clock), {agent: {"action_mask": mask} for agent, mask in masks.items()}
        return {agent: {"observation": clock, "action_mask": mask} for agent, mask in masks.items()}, {}

    def observation_space(self, agent):
        clock = spaces.Box(0, 9, (1,))
        if self.place == "info":
            return clock
        return spaces.Dict(observation=clock, action_mask=space_of(filled(self.spaces[agent], 0)))

    def state(self):
        sent = [spaces.flatten(self.spaces[agent], step[agent]) for step in self.received for agent in step]
        return np.float32([sum(int(each.argmax()) for each in sent)])


def space_of(mask):
    if isinstance(mask, dict):
        return spaces.Dict({name: space_of(part) for name, part in mask.items()})
    return spaces.Tuple(map(space_of, mask)) if isinstance(mask, tuple) else spaces.Box(0, 2, mask.shape, np.int8)


@pytest.mark.parametrize("place", ["info", "observation"])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_the_game_gets_what_gymnasium_samples_from_an_empty_mask(space, place):
    game = Stuns(space, place)
    env = PettingZooEnv(game, seed=0)
    for _ in range(3):
        rollout = env.rollout(9)
        assert rollout["agents", "mask"].tolist() == ACTS
        assert rollout["next", "agents", "done"][..., 0].tolist() == [[False] * 2] * 3 + [[True] * 2]
        for step, index in np.argwhere(~np.array(ACTS)):
            np.testing.assert_equal(game.received[step][f"agent_{index}"], space.sample(filled(space, 0)))


def test_padding_is_not_a_legal_action():
    game = Stuns(spaces.MultiDiscrete([2]), other_space=spaces.MultiDiscrete([3, 3]))
    assert PettingZooEnv(game, pad=True).rollout(9)["agents", "mask"].tolist() == ACTS
    assert game.received[0]["agent_0"].tolist() == [0]


def test_an_agent_with_something_left_to_choose_acts_and_its_empty_choice_takes_the_first_value():
    game = Stuns(spaces.MultiDiscrete([3, 3], start=[4, 0]))
    game.mask = lambda *_: (np.int8([0, 0, 0]), np.int8([0, 0, 1]))
    rollout = PettingZooEnv(game).rollout(9)
    assert rollout["agents", "mask"].all()
    assert rollout["next", "agents", "action_mask"].int().tolist() == [[[1, 0, 0, 0, 0, 1]] * 2] * 4
    assert [step["agent_0"].tolist() for step in game.received] == [[4, 2]] * 4


def test_frame_skip_stops_where_an_agent_loses_or_regains_its_move():
    assert PettingZooEnv(Stuns(), frame_skip=3).rollout(9)["agents", "mask"].tolist() == ACTS


class GymStuns(gymnasium.Env):
    observation_space = spaces.Dict(dict.fromkeys(Stuns.possible_agents, spaces.Box(0, 9, (1,))))
    action_space = spaces.Dict(dict.fromkeys(Stuns.possible_agents, SPACES["start"]))

    def __init__(self):
        self.game = Stuns(SPACES["start"])

    def reset(self, seed=None, options=None):
        return self.game.reset()

    def step(self, actions):
        return self.game.step(actions)


def test_an_agent_of_a_gym_game_sits_out_too():
    env = GymEnv(GymStuns())
    rollout = env.rollout(9, lambda td: td.set(("agents", "action"), torch.tensor([2, 2])))
    assert rollout["agents", "mask"].tolist() == ACTS
    assert [list(step.values()) for step in env.game.received] == np.where(ACTS, -3, -5).tolist()


class Stalemate(ScriptedTurns):
    render_mode = None

    def _select(self):
        super()._select()
        if self.moves == 2:
            self.infos[self.agent_selection]["action_mask"][:] = 0


@pytest.mark.parametrize("wrap", [lambda game: game, turn_based_aec_to_parallel])
def test_a_turn_based_mover_with_no_move_is_an_error(wrap):
    with pytest.raises(ValueError, match="allows no action.*'player_0'"):
        PettingZooEnv(wrap(Stalemate(masks=True))).rollout(9)


@pytest.mark.slow
@pytest.mark.parametrize("runner", [me.SerialEnv, partial(me.ParallelEnv, num_workers=1)], ids=["serial", "parallel"])
def test_a_step_that_is_sat_out_pays_counts_and_resumes(runner):
    env, other = (me.TransformedEnv(runner(2, lambda: PettingZooEnv(Stuns())), me.RewardSum()) for _ in range(2))
    collector, resumed = (me.Collector(each, frames_per_batch=12, seed=0) for each in (env, other))
    batch = next(collector)
    assert batch["agents", "mask"].tolist() == [ACTS + ACTS[:2]] * 2
    assert batch["next", "agents", "episode_reward"][:, 3].flatten().tolist() == [4] * 4
    episodes = learn.EpisodeStats().update(batch)
    assert episodes["length"].tolist() == [4, 4] and episodes["agents", "return"].flatten().tolist() == [4] * 4

    batch["agents", "state_value"] = batch["next", "agents", "state_value"] = torch.zeros(2, 6, 2, 1)
    learn.gae(batch, "agents", gamma=1, lmbda=1)
    assert batch["agents", "advantage"][0, :4, :, 0].T.tolist() == [[0, 3, 0, 1], [4, 3, 0, 1]]

    resumed.load_state_dict(collector.state_dict())
    assert_same(next(resumed), next(collector))


def test_the_bridges_keep_an_agent_that_sits_out():
    game = to_pettingzoo(PettingZooEnv(inner := Stuns()))
    _, infos = game.reset()
    assert game.agents == Stuns.possible_agents and infos == {"agent_0": {"waiting": True}, "agent_1": {}}
    game.step({"agent_0": 2, "agent_1": 2})
    assert inner.received == [{"agent_0": 0, "agent_1": 2}]
    assert to_torchrl(PettingZooEnv(Stuns())).rollout(9)["agents", "mask"].tolist() == ACTS
