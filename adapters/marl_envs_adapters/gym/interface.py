"""Showing a Gym game through PettingZoo's parallel interface, which the adapters know how to play."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_envs_adapters._games.layout import MASK
from marl_envs_adapters._games.spaces import lowest, parse

_TIME_LIMIT = "TimeLimit.truncated"


class OneAgent:
    """A single-agent game, with five values to a step or the old four."""

    def __init__(self, env: Any, name: str) -> None:
        self.env, self.name = env, name
        self.unwrapped = getattr(env, "unwrapped", env)
        self.possible_agents = self.agents = ["agent"]
        takes = inspect.signature(self.unwrapped.reset).parameters
        self._takes_seed = "seed" in takes or any(each.kind is each.VAR_KEYWORD for each in takes.values())

    def observation_space(self, agent: str) -> Any:
        return self.env.observation_space

    def action_space(self, agent: str) -> Any:
        return self.env.action_space

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observation, info = self._reset(seed, options)
        return {"agent": observation}, {"agent": info}

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._step(actions["agent"])
        return {"agent": observation}, {"agent": reward}, {"agent": terminated}, {"agent": truncated}, {"agent": info}

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        if self._takes_seed:
            result = self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)
        else:
            if seed is not None and hasattr(self.env, "seed"):
                self.env.seed(seed)
            result = self.env.reset(**(options or {}))
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        """Tell `(observation, info)` from an old game's bare observation, which may be a pair too."""
        if not (isinstance(result, tuple) and len(result) == 2 and _is_info(result[1])):
            return False
        if not isinstance(result[1], Mapping):
            return self._takes_seed
        parts = _parts(self.env.observation_space)
        second = getattr(parts[1], "spaces", None) if parts and len(parts) == 2 else None
        return not (isinstance(second, Mapping) and second.keys() == result[1].keys())

    def _step(self, action: Any) -> tuple[Any, ...]:
        result = self.env.step(action)
        if len(result) == 5:
            return result
        if len(result) != 4:
            raise TypeError(f"The step of {self.name} must return five values, or the old four, got {len(result)}.")
        observation, reward, done, info = result
        cut = False
        if isinstance(info, Mapping) and _TIME_LIMIT in info:
            info = dict(info)
            cut = info.pop(_TIME_LIMIT)
        return observation, reward, np.logical_and(done, np.logical_not(cut)), np.logical_and(done, cut), info


class ManyAgents(OneAgent):
    """A game whose spaces, observations and rewards have one entry for each agent. Its flags may be shared."""

    def __init__(self, env: Any, name: str) -> None:
        super().__init__(env, name)
        if not _has_agent_axis(env):
            raise ValueError(
                f"{name} is not multi-agent: its observation and action spaces would be Tuples of the same length, "
                f"got {env.observation_space} and {env.action_space}."
            )
        observations, actions = _parts(env.observation_space), _parts(env.action_space)
        self.possible_agents = self.agents = [f"agent_{index}" for index in range(len(actions))]
        self._spaces = dict(zip(self.agents, zip(observations, actions, strict=True), strict=True))
        self.shares_info = True
        """Whether there is one info for everyone, which goes to the root, rather than a list of them."""

    def observation_space(self, agent: str) -> Any:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> Any:
        return self._spaces[agent][1]

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        observations, info = self._reset(seed, options)
        return self._by_agent(observations, "observations"), self._infos(info)

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        # The game takes an entry for everyone, ended or not.
        joint = tuple(
            actions[agent] if agent in actions else lowest(parse(self.action_space(agent), "")) for agent in self.agents
        )
        observations, rewards, terminated, truncated, info = self._step(joint)
        return (
            self._by_agent(observations, "observations"),
            self._by_agent(rewards, "rewards"),
            self._flags(terminated),
            self._flags(truncated),
            self._infos(info),
        )

    def _by_agent(self, values: Any, what: str) -> dict[str, Any]:
        if _length(values) != len(self.agents):
            raise ValueError(f"{self.name} should give {len(self.agents)} {what}, one an agent, got {values!r:.80}.")
        return dict(zip(self.agents, values, strict=True))

    def _flags(self, flags: Any) -> dict[str, Any]:
        return dict.fromkeys(self.agents, flags) if _length(flags) is None else self._by_agent(flags, "flags")

    def _infos(self, info: Any) -> dict[str, Any]:
        self.shares_info = not isinstance(info, list | tuple)
        if not self.shares_info:
            return self._by_agent(info, "infos")
        if not info or _length(info.get(MASK)) != len(self.agents):
            return info or {}
        masks = {agent: {MASK: mask} for agent, mask in self._by_agent(info[MASK], "masks").items()}
        return {name: value for name, value in info.items() if name != MASK} | masks


def is_multi_agent(env: Any, name: str) -> bool:
    """Say whether `env` follows the Tuple convention. One agent may have Tuple spaces too: only a reward can tell."""
    if not _has_agent_axis(env):
        return False
    single = OneAgent(env, name)
    spaces = _parts(env.action_space)
    if getattr(single.unwrapped, "n_agents", None) == len(spaces):
        return True
    single.reset(0)
    action = lowest(parse(env.action_space, f"The action space of {name}"))
    return _length(single.step({"agent": action})[1]["agent"]) == len(spaces)


def _is_info(value: Any) -> bool:
    each = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(info, Mapping) for info in each)


def _has_agent_axis(env: Any) -> bool:
    return len(_parts(env.action_space)) == len(_parts(env.observation_space)) > 0


def _parts(space: Any) -> list[Any]:
    parts = getattr(space, "spaces", space)
    return list(parts) if isinstance(parts, list | tuple) else []


def _length(values: Any) -> int | None:
    return len(values) if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0 else None
