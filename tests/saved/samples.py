"""The things whose saved state is committed here, in a folder for each format version.

`python -m tests.saved.samples` writes the samples that the current version lacks. Never rewrite one, nor change what
these builders build: the files stand for users' checkpoints.
"""

import functools
import itertools
import random
import types
from pathlib import Path

import gymnasium
import numpy as np
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

import marl_envs as me
from marl_envs.saving import FORMAT_VERSION
from marl_envs_adapters import GymEnv, VmasEnv

FOLDER = Path(__file__).parent


class Walk(me.EnvBase):
    """Two agents take noisy steps along a line, and respawn when they leave it. An episode has five steps."""

    def __init__(self):
        super().__init__(batch_size=[2])

        def grouped(**leaves):
            return me.Composite({"agents": me.Composite(leaves, shape=(2, 2))}, shape=(2,))

        self.observation_spec = grouped(observation=me.Unbounded((2, 2, 1)))
        self.action_spec = grouped(action=me.Categorical(3, (2, 2)))
        self.reward_spec = grouped(reward=me.Unbounded((2, 2, 1)))
        self.done_spec = grouped(terminated=me.Binary((2, 2, 1)))
        self.done_spec["truncated"] = me.Binary((2, 1))
        self.place, self.clock = torch.zeros(2, 2, 1), torch.zeros(2, 1)

    def _reset(self, tensordict):
        self.place = self.place.masked_fill(tensordict["agents", "_reset"], 0)
        self.clock = self.clock.masked_fill(tensordict["_reset"], 0)
        return {("agents", "observation"): self.place}

    def _step(self, tensordict):
        noise = torch.randint(4, (2, 2, 1), generator=self.rng) / 4
        self.place, self.clock = self.place + tensordict["agents", "action"][..., None] - 1 + noise, self.clock + 1
        agents = {"observation": self.place, "reward": self.place, "terminated": self.place.abs() > 2}
        return {"agents": agents, "truncated": self.clock >= 5}

    def _state_dict(self):
        return {"place": self.place, "clock": self.clock}

    def _load_state_dict(self, state):
        self.place, self.clock = state["place"], state["clock"]


class Wanderer(torch.nn.Module):
    """A random policy with a weight and memory."""

    def __init__(self, seed):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(seed + 0.5))

    def forward(self, td):
        seen = td["agents", "observation"]
        td["next", "agents", "memory"] = self.gain * seen + td.get(("agents", "memory"), 0)
        return td.set(("agents", "action"), torch.randint(3, td["agents"].shape))


def closure_policy(seed):
    """A plain function whose network and generator are in its closure."""
    layer, dice = torch.nn.Linear(1, 3, bias=False), torch.Generator().manual_seed(seed)
    torch.nn.init.constant_(layer.weight, seed + 0.25)

    def policy(td):
        td["agents", "logits"] = layer(td["agents", "observation"])
        return td.set(("agents", "action"), torch.randint(3, td["agents"].shape, generator=dice))

    return policy


def constant_layer(value):
    layer = torch.nn.Linear(1, 3, bias=False)
    torch.nn.init.constant_(layer.weight, value)
    return layer


class Deep:
    """Its network is six attributes away."""

    def __init__(self, seed):
        self.a = constant_layer(seed + 0.25)
        for _ in range(5):
            self.a = types.SimpleNamespace(a=self.a)

    def __call__(self, td):
        td["agents", "logits"] = self.a.a.a.a.a.a(td["agents", "observation"])
        return td.set(("agents", "action"), torch.randint(3, td["agents"].shape))


class League:
    """Plays a member of its pool, whose size depends on the seed."""

    def __init__(self, seed):
        self.pool = [constant_layer(seed + index) for index in range(3 - seed)]

    def __call__(self, td):
        td["agents", "logits"] = self.pool[torch.randint(len(self.pool), ())](td["agents", "observation"])
        return td.set(("agents", "action"), torch.randint(3, td["agents"].shape))


def with_a_cached_network(seed):
    """Only a cache holds the policy's network. The second release found it undeclared, by watching a call."""
    network = functools.cache(lambda: constant_layer(seed + 0.25))

    def policy(td):
        td["agents", "logits"] = network()(td["agents", "observation"])
        return td.set(("agents", "action"), torch.randint(3, td["agents"].shape))

    return me.Collector(Walk(), policy, frames_per_batch=6, seed=seed, policy_state={"actor": network()})


def table_policy(seed):
    """Its Q-table is a NumPy array."""
    table = np.eye(3)[seed]

    def policy(td):
        return td.set(("agents", "action"), torch.full(td["agents"].shape, int(table.argmax())))

    return policy


class DecayingScale(me.RewardScale):
    """A user's subclass of a bundled transform, with state of its own."""

    def __init__(self):
        super().__init__(2.0)
        self.calls = 0

    def on_step(self, td):
        self.calls += 1
        self.scale = 1 + 1 / self.calls
        return super().on_step(td)


class Dice(gymnasium.Env):
    """Draws from the global generators, for four steps."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (2,), np.int64), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.throw(), {}

    def step(self, action):
        self.steps += 1
        return self.throw(), float(action), False, self.steps == 4, {}

    def throw(self):
        return np.array([np.random.randint(100), random.randrange(100)])


class Levels(gymnasium.Env):
    """Shows its level and its clock, for two steps. Each reset goes on to the next level, by a counter."""

    observation_space, action_space = gymnasium.spaces.Box(0, 999, (2,), np.int64), gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.episodes = 0

    def next_level(self):
        self.episodes += 1
        return self.episodes

    def reset(self, seed=None, options=None):
        self.level, self.steps = self.next_level(), 0
        return np.array([self.level, 0]), {}

    def step(self, action):
        self.steps += 1
        return np.array([self.level, self.steps]), float(action), False, self.steps == 2, {}


class IteratedLevels(Levels):
    """Takes its levels from an iterator."""

    def __init__(self, levels):
        self.levels = levels

    def next_level(self):
        return next(self.levels)


WIND = {"strength": 0.125}


class Windy(BaseScenario):
    """Reads a global of its module. An env ends when its agent is on the right."""

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        world.add_agent(Agent("agent_0", collide=False))
        return world

    def reset_world_at(self, env_index=None):
        start = torch.rand(self.world.batch_dim if env_index is None else 1, 2)
        self.world.agents[0].set_pos(start, batch_index=env_index)

    def observation(self, agent):
        return agent.state.pos + WIND["strength"]

    def reward(self, agent):
        return agent.state.pos[:, 0]

    def done(self):
        return self.world.agents[0].state.pos[:, 0] > 0.7


def after_a_partial_reset(seed):
    """The first env is a step behind the others, and has taken its start from the pool."""
    env = me.make("vmas:navigation", num_envs=4, n_agents=2, max_steps=6, seed=seed)
    td = env.rand_step(env.reset())["next"].exclude(("agents", "reward"))
    env.reset(td.set("_reset", torch.tensor([[True], [False], [False], [False]])))
    return env


def in_its_second_episode(seed):
    env = GymEnv(Dice(), seed=seed)
    env.rollout(5, break_when_any_done=False)
    return env


def seeded(env, seed):
    env.set_seed(seed)
    return env


def transformed(seed):
    transforms = me.StepCounter(4), me.RewardSum(), me.ObservationNorm(), me.RewardNorm(), me.FrameStack(2)
    return seeded(me.TransformedEnv(me.SerialEnv(2, Walk), *transforms), seed)


BUILDERS = {
    "env": lambda seed: seeded(Walk(), seed),
    "runner_with_transforms": transformed,
    # A game of whole numbers replays on any processor.
    "pettingzoo": lambda seed: me.make("pettingzoo:classic/tictactoe", seed=seed),
    "vmas": lambda seed: me.make("vmas:navigation", num_envs=2, n_agents=2, max_steps=5, seed=seed),
    "collector": lambda seed: me.Collector(seeded(Walk(), seed), Wanderer(seed), frames_per_batch=6),
    "multi_sync_collector": lambda seed: me.MultiSyncCollector(
        [Walk] * 2, Wanderer(seed), frames_per_batch=12, seed=seed
    ),
    "closure_policy": lambda seed: me.Collector(Walk(), closure_policy(seed), frames_per_batch=6, seed=seed),
    "more_transforms": lambda seed: seeded(
        me.TransformedEnv(Walk(), me.AgentId(), me.GlobalState(), me.RewardScale(0.5)), seed
    ),
    "subclassed_transform": lambda seed: seeded(me.TransformedEnv(Walk(), DecayingScale()), seed),
    "statistics_in_copies": lambda seed: seeded(
        me.SerialEnv(2, lambda: me.TransformedEnv(Walk(), me.ObservationNorm(per_env=True))), seed
    ),
    "gym": lambda seed: me.make("gym:Taxi", num_envs=2, max_episode_steps=5, seed=seed),
    "gym_with_late_info": lambda seed: me.make("gym:FrozenLake-v1", max_episode_steps=5, seed=seed),
    "lbforaging": lambda seed: me.make("gym:lbforaging:Foraging-8x8-2p-2f-v3", seed=seed),
    "restart": lambda seed: seeded(me.ParallelEnv(2, Walk, num_workers=1, restart=True), seed),
    "vmas_after_a_partial_reset": after_a_partial_reset,
    "vmas_with_globals": lambda seed: VmasEnv(Windy(), 2, max_steps=5, seed=seed),
    "global_generators": in_its_second_episode,
    "compiled_collector": lambda seed: me.Collector(
        me.make("vmas:navigation", num_envs=4, n_agents=2, max_steps=5), frames_per_batch=28, seed=seed, compile=True
    ),
    "compiled_policy": lambda seed: me.Collector(Walk(), Wanderer(seed), frames_per_batch=14, seed=seed, compile=True),
    "deep_policy": lambda seed: me.Collector(Walk(), Deep(seed), frames_per_batch=6, seed=seed),
    "pool_of_opponents": lambda seed: me.Collector(Walk(), League(seed), frames_per_batch=6, seed=seed),
    "cached_policy": with_a_cached_network,
    "table_policy": lambda seed: me.Collector(Walk(), table_policy(seed), frames_per_batch=6, seed=seed),
    "game_with_a_counter": lambda seed: GymEnv(Levels(), seed=seed),
    "game_with_an_iterator": lambda seed: GymEnv(IteratedLevels(itertools.cycle([5, 3, 8, 1, 9])), seed=seed),
    "game_with_a_generator": lambda seed: GymEnv(IteratedLevels(level * 3 for level in range(99)), seed=seed),
}
NO_LONGER_SAVED = {"game_with_an_iterator", "game_with_a_generator"}
"""An iterator's position is no longer saved, but the positions that version 1 holds still load."""
_UNDER_WAY = ("vmas_after_a_partial_reset", "global_generators")


def play_on(subject):
    """Play from where `subject` is to beyond the end of its episodes, and return the frames' tensors by key."""
    if isinstance(subject, me.EnvBase):
        frames = subject.rollout(8, auto_reset=False, break_when_any_done=False)
    else:
        frames = torch.cat([next(subject), next(subject)], -1)
    return {key: value.clone() for key, value in frames.items(True, True)}


def write_missing():
    folder = FOLDER / f"version_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, build in BUILDERS.items():
        if name not in NO_LONGER_SAVED and not (folder / f"{name}.pt").exists():
            with build(0) as subject:
                if name not in _UNDER_WAY:
                    subject.rollout(3, break_when_any_done=False) if isinstance(subject, me.EnvBase) else next(subject)
                torch.save({"state": subject.state_dict(), "then": play_on(subject)}, folder / f"{name}.pt")


if __name__ == "__main__":
    from tests.saved import samples  # Under this name, as the test has them.

    samples.write_missing()
