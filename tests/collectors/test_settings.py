"""Reset options and set attributes, through collectors, evaluation and checkpoints."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

import marl_envs as me
from marl_envs_adapters import GymEnv, PettingZooEnv, VmasEnv
from tests.collectors.subjects import Hookless, Unreliable
from tests.collectors.test_episodes import reloaded
from tests.scripted import Arena, RowArena, assert_same

BOX, CHOICE = gymnasium.spaces.Box(-np.inf, np.inf, (1,)), gymnasium.spaces.Discrete(2)


class Track(gymnasium.Env):
    """Shows its `start` for two steps."""

    observation_space, action_space = BOX, CHOICE

    def reset(self, seed=None, options=None):
        self.seen, self.time = np.float32([(options or {}).get("start", 0)]), 0
        return self.seen, {}

    def step(self, action):
        self.time += 1
        return self.seen, 1.0, False, self.time == 2, {"won": self.seen[0] > 15} if self.time == 2 else {}


class Race(pettingzoo.ParallelEnv):
    metadata, possible_agents = {}, ["runner_0"]

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return CHOICE

    def reset(self, seed=None, options=None):
        self.track, self.agents = Track(), ["runner_0"]
        return tuple({"runner_0": each} for each in self.track.reset(seed, options))

    def step(self, actions):
        results = self.track.step(0)
        self.agents = [] if results[3] else self.agents
        return tuple({"runner_0": each} for each in results)


class Placed(BaseScenario):
    def make_world(self, batch_dim, device):
        world = World(batch_dim, device)
        world.add_agent(Agent("runner_0"))
        self.start = torch.zeros(batch_dim, 1)
        return world

    def reset_world_at(self, env_index=None, start=0.0):
        self.start[slice(None) if env_index is None else env_index] = start

    def observation(self, agent):
        return self.start.clone()

    def reward(self, agent):
        return torch.ones(self.world.batch_dim)


ENVS = {
    "torch": lambda n: Arena((n,), lives=(99,), limit=2),
    "rows": lambda n: me.SerialEnv(n, lambda: RowArena(lives=(99,), limit=2)),
    "gym": lambda n: me.SerialEnv(n, lambda: GymEnv(Track())),
    "pettingzoo": lambda n: me.TransformedEnv(me.SerialEnv(n, lambda: PettingZooEnv(Race())), me.RewardSum()),
    "vmas": lambda n: VmasEnv(Placed(), num_envs=n, max_steps=2),
}


def seen(td):
    return next(value for key, value in td.items(True, True) if key[-1] == "observation" or key == "observation")


def starts(batch):
    return seen(batch.exclude("next"))[batch["is_init"][..., 0]].flatten().tolist()


def options(*values):
    return [{"start": float(value)} for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("build", ENVS.values(), ids=ENVS)
def test_options_reach_a_collectors_later_episodes_and_its_checkpoints(build):
    collector = me.Collector(build(2), frames_per_batch=6)
    assert starts(next(collector)) == [0, 0, 0, 0]
    collector.set_reset_options(options(10, 20))
    state, batch = reloaded(collector.state_dict()), next(collector)
    assert starts(batch) == [10, 20] and (seen(batch.exclude("next"))[:, 0] < 2).all()
    exact, inexact = me.Collector(build(2), frames_per_batch=6), me.Collector(build(2), episodes_per_batch=2)
    exact.load_state_dict(state)
    assert_same(next(exact), batch)
    inexact.load_state_dict(state, exact=False)
    assert starts(next(inexact)) == [10, 20]
    inexact.set_reset_options({"start": 5.0})
    assert starts(next(inexact)) == [5, 5]
    with pytest.raises(ValueError, match="list of 3 reset options for 2 envs"):
        collector.set_reset_options(options(1, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "pettingzoo"])
def test_each_env_keeps_its_options_however_the_envs_are_split(name):
    build = ENVS[name]
    collector = me.Collector(build(4), frames_per_batch=4)
    collector.set_reset_options(options(10, 20, 30, 40))
    with me.MultiSyncCollector([lambda: build(2)] * 2, frames_per_batch=4) as pooled:
        pooled.load_state_dict(reloaded(collector.state_dict()), exact=False)
        assert starts(next(pooled)) == [10, 20, 30, 40]
        state = reloaded(pooled.state_dict(exact=False))
    for envs, own, expected in ((4, None, [10, 20, 30, 40]), (5, None, [10, 20, 30, 40, 10]), (2, (7, 8), [7, 8])):
        collector = me.Collector(build(envs), frames_per_batch=envs)
        collector.set_reset_options(own and options(*own))
        collector.load_state_dict(state, exact=False)
        assert starts(next(collector)) == expected


def test_envs_that_share_options_resume_exactly():
    collector, other = (me.Collector(Arena((4,), noise=0.5), frames_per_batch=24) for _ in range(2))
    collector.set_reset_options(options(0, 1) * 2)
    next(collector)
    other.load_state_dict(reloaded(collector.state_dict()))
    assert_same(next(collector), next(other))


@pytest.mark.slow
@pytest.mark.parametrize("envs", [1, 2, 4])
@pytest.mark.parametrize("name", ENVS)
def test_a_test_set_is_played_in_order_and_the_envs_options_stay(name, envs):
    env = ENVS[name](envs)
    env.set_reset_options(options(*range(1, envs + 1)))
    final = me.evaluate(env, None, reset_options=options(10, 30, 20))["final"]
    assert (seen(final).flatten() // 10).tolist() == [1, 3, 2] and final["truncated"].all()
    if name in ("gym", "pettingzoo"):
        won = next(value for key, value in final.items(True, True) if key[-1] == "won")
        assert won.flatten().tolist() == [False, True, True]
    assert seen(env.reset()).flatten().tolist() == list(range(1, envs + 1))


@pytest.mark.parametrize("kind", [Arena, Hookless])
def test_a_test_set_replaces_the_envs_options_and_holds_for_respawns(kind):
    env = kind((2,), lives=(12, 99), limit=3)
    env.set_reset_options({"start": np.float32(5) if kind is Arena else torch.nn.Parameter(torch.tensor(5.0), False)})
    scores = me.evaluate(env, None, 3, reset_options=[{"start": 10.0}, {}, {"start": 11.0}])
    assert scores["final", "agents", "observation"][..., 0].tolist() == [[11, 13], [3, 3], [12, 14]]
    assert (env.reset()["agents", "observation"] == 5).all()
    assert (me.evaluate(env, None, 2, reset_options={"start": 1.0})["final", "agents", "observation"] == 4).all()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"episodes": 3, "reset_options": [{}, {}]}, ValueError, "reset_options has 2 entries for 3 episodes"),
        ({"reset_options": []}, ValueError, "reset_options has 0 entries"),
        ({"reset_options": [1, 2]}, TypeError, "reset_options must be a dict"),
    ],
)
def test_a_bad_test_set_is_refused_before_an_env_is_built(given, error, message):
    with pytest.raises(error, match=message):
        me.evaluate(pytest.fail, **given)


@pytest.mark.slow
def test_a_test_set_in_a_runners_workers():
    with me.ParallelEnv(2, lambda: GymEnv(Track())) as env:
        env.set_reset_options(options(1, 2))
        final = me.evaluate(env, reset_options=options(10, 30, 20))["final"]
        assert final["observation"].flatten().tolist() == [10, 30, 20]
        assert final["info", "won"].flatten().tolist() == [False, True, True]
        assert env.reset()["observation"].flatten().tolist() == [1, 2]


@pytest.mark.slow
def test_a_curriculum_reaches_the_workers_their_replacements_and_checkpoints(tmp_path):
    def build(folder):
        folder.mkdir()
        factories = [lambda: Unreliable("die", 0), lambda: Unreliable("die", 7, folder / "flag")]
        return me.MultiSyncCollector(factories, episodes_per_batch=4, restart=True)

    def play_through_a_death(collector):
        with pytest.warns(RuntimeWarning, match="being restarted"):
            for _ in range(2):
                assert (next(collector)["agents", "observation"][:, 0, 1, 0] // 1).tolist() == [10, 30, 20, 40]

    with build(tmp_path / "first") as collector:
        with pytest.raises(ValueError, match="list of 2 reset options for 4 envs"):
            collector.set_reset_options(options(1, 2))
        with pytest.raises(AttributeError, match="'wind'"):
            collector.set_attr("wind", 1.0)
        collector.set_reset_options(options(10, 20, 30, 40))
        collector.set_attr("limit", torch.tensor(4))
        play_through_a_death(collector)
        assert next(collector).shape == (4, 4)
        state = reloaded(collector.state_dict())
    for exact in (True, False):
        with build(tmp_path / str(exact)) as collector:
            collector.load_state_dict(state, exact=exact)
            play_through_a_death(collector)
            assert next(collector).shape == (4, 4)


@pytest.mark.slow
def test_the_episodes_that_a_replaced_worker_leaves_open_mislead_no_helper(tmp_path):
    def factory():
        env = Unreliable("die", 4, tmp_path / "flag", batch_size=(1,))
        env.lives.fill_(99)
        return env

    collector = me.MultiSyncCollector([factory], frames_per_batch=3, total_frames=9, restart=True)
    with collector, pytest.warns(RuntimeWarning, match="being restarted"):
        batches = list(collector)
    stats = me.learn.EpisodeStats()
    assert [stats.update(batch)["length"].tolist() for batch in batches] == [[], [], [5]]
    joined = torch.cat(batches, 2)
    assert me.learn.split_episodes(joined)["collector", "mask"].sum(-1).tolist() == [4, 5]
    assert me.learn.split_episodes(joined, drop_partial=True).shape == (1, 5)
    joined["agents", "state_value"] = joined["next", "agents", "state_value"] = torch.full((1, 1, 9, 2, 1), 10.0)
    targets = me.learn.gae(joined, "agents", gamma=1, lmbda=1)["agents", "value_target"][0, 0, :, 0, 0]
    assert targets.tolist() == [13, 12, 11, 10, 15, 14, 13, 12, 11]


def test_set_attr_finds_an_attribute_of_a_vmas_scenario():
    env = me.make("vmas:navigation", num_envs=2)
    me.Collector(env, frames_per_batch=2).set_attr("pos_shaping_factor", 2.0)
    assert env.scenario.pos_shaping_factor == 2.0
