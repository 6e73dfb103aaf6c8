"""Small scenarios of the kinds that users write, and the means to play a `VmasEnv` beside the raw simulator."""

import torch
import vmas
from vmas.simulator.core import Agent, Landmark, World
from vmas.simulator.scenario import BaseScenario

from marl_envs_adapters import VmasEnv


class Drift(BaseScenario):
    """Agents start at random and see their position and `extra()`. Subclasses fill in the three small hooks."""

    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        for i in range(kwargs.get("n_agents", 2)):
            world.add_agent(Agent(f"agent_{i}", collide=False))
        world.add_landmark(Landmark("goal", collide=False))
        self.radius = 1.0
        self.prepare(batch_dim)
        return world

    def reset_world_at(self, env_index=None):
        rows = self.world.batch_dim if env_index is None else 1
        for agent in self.world.agents:
            start = torch.empty(rows, 2, device=self.world.device).uniform_(-1, 1)
            agent.set_pos(start * self.radius, batch_index=env_index)
        self.restart(env_index)

    def observation(self, agent):
        return torch.cat([agent.state.pos, self.extra().float().reshape(self.world.batch_dim, -1)], dim=1)

    def reward(self, agent):
        return -agent.state.pos.norm(dim=1)

    def prepare(self, batch_dim):
        pass

    def restart(self, env_index):
        pass

    def extra(self):
        return torch.zeros(self.world.batch_dim, device=self.world.device)


class Clock(Drift):
    """Env `i` ends after `i + 1` steps, pays 1 a step, and shows its age."""

    def prepare(self, batch_dim):
        self.age = torch.zeros(batch_dim)

    def restart(self, env_index):
        self.age[rows(env_index)] = 0

    def post_step(self):
        self.age += 1

    def extra(self):
        return self.age

    def reward(self, agent):
        return torch.ones(self.world.batch_dim)

    def done(self):
        return self.age > torch.arange(self.world.batch_dim)


def rows(env_index):
    return slice(None) if env_index is None else env_index


def reset_some(env, *indices):
    mask = torch.zeros(*env.batch_size, 1, dtype=torch.bool)
    mask[list(indices)] = True
    return env.reset(env.fake_tensordict().empty().set("_reset", mask))


def advance(env, steps=1):
    for _ in range(steps):
        td = env.rand_step()
    return td["next"]


def by_agent(env, td, *key):
    """Return each agent's `[B, ...]` value, in the simulator's order."""
    found = {}
    for group, names in env.group_map.items():
        found |= dict(zip(names, td[group].get(key).unbind(1), strict=True))
    return [found[agent.name] for agent in env.unwrapped.agents]


def raw_twin(name, num_envs, seed, **options):
    raw = vmas.make_env(name, num_envs, seed=seed, terminated_truncated=True, **options)
    return raw, raw.reset(seed=seed)


def assert_plays_like_raw(env, raw, observations, steps):
    """With the same actions, observations, rewards, info and flags are the raw simulator's, bit for bit."""

    def equal(ours, theirs):
        for mine, other in zip(ours, theirs, strict=True):
            torch.testing.assert_close(mine, other.reshape(mine.shape), rtol=0, atol=0, equal_nan=True)

    td = env.reset()
    equal(by_agent(env, td, "observation"), observations)
    for _ in range(steps):
        td = env.rand_action(td)
        observations, rewards, terminated, truncated, infos = raw.step([a.clone() for a in by_agent(env, td, "action")])
        td = env.step(td)["next"]
        equal(by_agent(env, td, "observation"), observations)
        equal(by_agent(env, td, "reward"), rewards)
        equal([td["terminated"], td["truncated"]], [terminated, truncated])
        for key in infos[0]:
            equal(by_agent(env, td, "info", key), [info[key] for info in infos])
        if td["done"].any():
            break


def make(scenario, num_envs=4, **options):
    env = VmasEnv(scenario, num_envs, seed=0, **options)
    env.reset()
    return env
