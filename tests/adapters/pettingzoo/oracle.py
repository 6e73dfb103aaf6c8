"""Replaying one of our rollouts in the raw game, and comparing every number."""

from importlib import import_module

import numpy as np
import pettingzoo

from marl_envs_adapters.pettingzoo.names import resolve


def raw_game(name, **options):
    game_id = resolve(name)
    if name.startswith("magent2/"):
        return import_module(f"magent2.environments.{game_id[8:].replace('-', '_')}").parallel_env(**options)
    return pettingzoo.make("parallel" if game_id in pettingzoo.parallel_registry else "aec", game_id, **options)


class Table:
    """A rollout as NumPy arrays, looked up by agent name."""

    def __init__(self, env, rollout):
        self.arrays = {key: value.numpy() for key, value in rollout.items(True, True)}
        self.places = {agent: (key, i) for key, agents in env.group_map.items() for i, agent in enumerate(agents)}
        self.length = len(rollout)

    def get(self, agent, name, t, after=False):
        group, index = self.places[agent]
        return self.arrays[("next", group, name) if after else (group, name)][t, index]

    def action(self, agent, t):
        action = self.get(agent, "action", t)
        return action.copy() if action.ndim else action.item()

    def require_observation(self, agent, t, seen, after=True):
        ours = self.get(agent, "observation", t, after)
        if isinstance(seen, dict):
            if self.get(agent, "mask", t, after):
                assert np.array_equal(self.get(agent, "action_mask", t, after), seen["action_mask"])
            seen = seen["observation"]
        assert ours.dtype == seen.dtype
        assert np.array_equal(ours, seen), (agent, t)


def reset_by_the_rules(raw, seed):
    """Reset a parallel game. MAgent2 then has to be told the sizes of its teams and where its walls are."""
    observations, _ = raw.reset(seed=seed)
    if type(raw).__module__.startswith("magent2."):
        raw.team_sizes = [len(raw.env.get_agent_id(team)) for team in raw.handles]
        raw.base_state[:] = 0
        for x, y in raw.env._get_walls_info():
            raw.base_state[x, y, 0] = 1
    return observations


def require_parallel_match(env, rollout, raw, seed):
    table = Table(env, rollout)
    observations = reset_by_the_rules(raw, seed)
    for agent, seen in observations.items():
        table.require_observation(agent, 0, seen, after=False)
    for t in range(table.length):
        assert [agent for agent in raw.possible_agents if table.get(agent, "mask", t)] == raw.agents
        observations, rewards, terminations, truncations, _ = raw.step({a: table.action(a, t) for a in raw.agents})
        for agent in raw.possible_agents:
            if agent in observations:
                table.require_observation(agent, t, observations[agent])
                assert table.get(agent, "reward", t, True) == np.float32(rewards[agent])
                assert table.get(agent, "terminated", t, True) == terminations[agent]
                assert table.get(agent, "truncated", t, True) == truncations[agent]
            else:
                assert not table.get(agent, "observation", t, True).any()
                assert table.get(agent, "reward", t, True) == 0
                assert table.get(agent, "done", t, True)
        assert table.arrays["next", "done"][t] == (not raw.agents)
        if ("next", "state") in table.arrays and raw.agents:
            assert np.array_equal(table.arrays["next", "state"][t], raw.state())


def require_turns_match(env, rollout, raw, seed):
    """Rewards are checked against `last()`, which the adapter does not use."""
    table = Table(env, rollout)
    raw.reset(seed=seed)
    owed = dict.fromkeys(raw.possible_agents, 0.0)
    t = 0
    for agent in raw.agent_iter():
        seen, reward, terminated, truncated, _ = raw.last()
        assert owed[agent] == np.float32(reward), (agent, t)
        owed[agent] = 0.0
        if terminated or truncated:
            table.require_observation(agent, t - 1, seen)
            assert table.get(agent, "terminated", t - 1, True) == terminated
            assert table.get(agent, "truncated", t - 1, True) == truncated
            raw.step(None)
            continue
        if t == table.length:
            break
        assert [each for each in raw.possible_agents if table.get(each, "mask", t)] == [agent]
        for each in raw.agents:
            table.require_observation(each, t, raw.observe(each), after=False)
        raw.step(table.action(agent, t))
        for each in owed:
            owed[each] += table.get(each, "reward", t, True).item()
        t += 1
    assert t == table.length
    assert table.arrays["next", "done"][-1] == (not raw.agents)
