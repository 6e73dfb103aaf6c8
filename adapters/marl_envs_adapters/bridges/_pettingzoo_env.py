"""The PettingZoo env that `to_pettingzoo` returns."""

import re
import secrets
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase

import marl_envs as me
from marl_envs.leaves import flatten, public_key
from marl_envs_adapters.bridges._agent_index import AgentIndex
from marl_envs_adapters.bridges._limits import RespawnGuard
from marl_envs_adapters.bridges._spaces import Arrays, reader, space_of

ByAgent = dict[str, Any]


class PettingZooBridge(pettingzoo.ParallelEnv):
    """Presents `marl_env` through PettingZoo's parallel API."""

    render_mode = "rgb_array"

    def __init__(self, env: me.EnvBase) -> None:
        specs = env.specs
        _refuse_inexpressible(specs)
        self._guard = RespawnGuard(specs, "PettingZoo's API forbids bringing back an agent that has ended")
        self.marl_env = env
        self.metadata = {"name": type(env).__name__, "render_modes": ["rgb_array"], "is_parallelizable": True}
        self._only = (0,) * len(env.batch_size)
        self._indices = _agent_indices(specs, self._only)
        self.possible_agents = list(self._indices)
        self.agents: list[str] = []
        self.observation_spaces = {name: agent.observation_space for name, agent in self._indices.items()}
        self.action_spaces = {name: agent.action_space for name, agent in self._indices.items()}
        self._read_state = None
        if (state := specs.observation_spec.get("state")) is not None:
            self.state_space = space_of(state, self._only)
            self._read_state = reader(state, ("state",), self._only)
        self._idle = {
            key: spec.project(spec.zero()).numpy(force=True) for key, spec in specs.action_spec.leaves().items()
        }
        self._arrays: Arrays = {}
        self._running: set[str] = set()
        self._acting: list[str] = []
        self._carried: TensorDictBase | None = None
        self._known_keys = set(specs.reset_spec.update(specs.reward_spec).leaves())
        self._unused_pickle: bytes | None = None
        if any(agent.reward_space.shape not in ((), (1,)) for agent in self._indices.values()):
            # By MOMAland's convention, only a multi-objective game has these two attributes.
            self.reward_spaces = {name: agent.reward_space for name, agent in self._indices.items()}
            self.reward_space = self.reward_spaces.__getitem__

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Mapping[str, Any] | None = None) -> tuple[ByAgent, ByAgent]:
        if not self._arrays and self._unused_pickle is None:
            with suppress(Exception):  # An env that does not pickle may still play; `__reduce__` reports it.
                self._unused_pickle = cloudpickle.dumps(self.marl_env)
        try:
            start = self.marl_env.reset(seed=seed, **(options or {}))
        except TypeError as error:
            # PettingZoo's games ignore options that they do not know, and its API test passes one.
            unknown = [name for name in options or () if repr(name) in str(error)]
            if not (options and unknown and re.search("unexpected keyword argument|takes no option", str(error))):
                raise
            warnings.warn(f"The env's reset takes no option {unknown[0]!r}, so it is ignored.", stacklevel=2)
            return self.reset(seed, {name: value for name, value in options.items() if name not in unknown})
        self._running = set()
        arrays, agents = self._update_agents(start)
        return {agent.name: agent.observe(arrays) for agent in agents}, {
            agent.name: agent.info(arrays) for agent in agents
        }

    def step(self, actions: Mapping[str, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        if not self._running:
            if actions or not self._arrays:
                raise RuntimeError("Cannot step: the episode has ended or not begun. Call reset() first.")
            return {}, {}, {}, {}, {}
        results = self.marl_env.step(self._inputs(actions)).get("next")
        self._guard.check(results)
        arrays, agents = self._update_agents(results)
        paid = [agent for agent in self._indices.values() if agent.name not in self._running and agent.is_paid(arrays)]
        return (
            {agent.name: agent.observe(arrays) for agent in agents},
            {agent.name: agent.reward(arrays) for agent in (*agents, *paid)},
            {agent.name: agent.flag(arrays, "terminated") for agent in agents},
            {agent.name: agent.flag(arrays, "truncated") for agent in agents},
            {agent.name: agent.info(arrays) for agent in agents},
        )

    def state(self) -> Any:
        if self._read_state is None:
            raise NotImplementedError("The env has no 'state' at its root.")
        if not self._arrays:
            raise RuntimeError("There is no state before the first reset().")
        return self._read_state({key: array.copy() for key, array in self._arrays.items() if key[0] == "state"})

    def render(self) -> np.ndarray:
        return self.marl_env.render(0 if self._only else None)

    def close(self) -> None:
        self.marl_env.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as PettingZoo's own games do: the copy needs a reset, and plays other episodes unless seeded."""
        try:
            return _new_copy, (cloudpickle.dumps(self.marl_env),)
        except TypeError:
            if self._unused_pickle is None:
                raise
            return _new_copy, (self._unused_pickle,)  # A `RowEnv` can be pickled only before its first reset.

    def _inputs(self, actions: Mapping[str, Any]) -> TensorDictBase:
        if not isinstance(actions, Mapping):
            raise TypeError(f"step takes a dict from agent name to action, got {type(actions).__name__}.")
        if unknown := [name for name in actions if name not in self._indices]:
            raise KeyError(f"There are actions for {unknown}, but the agents are {self.possible_agents}.")
        if missing := [name for name in self._acting if name not in actions]:
            raise KeyError(f"There is no action for {missing}. Nothing was stepped.")
        arrays = {key: idle.copy() for key, idle in self._idle.items()}
        for name in self._acting:
            self._indices[name].write_action(actions[name], arrays)
        inputs = TensorDict({key: torch.from_numpy(array) for key, array in arrays.items()}, self.marl_env.batch_size)
        return inputs if self._carried is None else self._carried.copy().update(inputs)

    def _update_agents(self, data: TensorDictBase) -> tuple[Arrays, list[AgentIndex]]:
        """Bring `agents` up to date. Return the data, and the agents that it must be reported to."""
        if not self.marl_env.batch_locked:  # Such an env keeps its state in the TensorDict.
            self._carried = data.exclude(*self.marl_env.reward_keys).clone()
        self._arrays = arrays = {key: value.numpy(force=True) for key, value in flatten(data).items()}
        if not self._known_keys.issuperset(arrays):  # The env has gained info keys.
            self._known_keys.update(arrays)
            self._indices = _agent_indices(self.marl_env.specs, self._only)
        agents = self._indices
        self._acting = [name for name, agent in agents.items() if agent.acts(arrays)]
        before, self.agents = self._running, [name for name, agent in agents.items() if not agent.flag(arrays, "done")]
        self._running = set(self.agents)
        return arrays, [agent for name, agent in agents.items() if name in before or name in self._running]


def _new_copy(pickled: bytes) -> PettingZooBridge:
    env = cloudpickle.loads(pickled)
    env.set_seed(secrets.randbits(31))
    return PettingZooBridge(env)


def _agent_indices(specs: me.EnvSpecs, only: tuple[int, ...]) -> dict[str, AgentIndex]:
    outputs = specs.reset_spec.update(specs.reward_spec)
    if not specs.groups:
        return {"agent_0": AgentIndex("agent_0", (), only, specs, outputs)}
    return {
        name: AgentIndex(name, group, (*only, row), specs, outputs)
        for group in specs.groups
        for row, name in enumerate(specs.group_map[public_key(group)])
    }


def _refuse_inexpressible(specs: me.EnvSpecs) -> None:
    if specs.batch_size.numel() != 1:
        raise ValueError(
            f"A PettingZoo env is one game, but this env has batch size {list(specs.batch_size)}. Build it with "
            "num_envs=1, or unbatched."
        )
    groups, levels = specs.groups, specs.levels
    for group in groups:
        if len(levels[group]) != len(specs.batch_size) + 1:
            raise ValueError(
                f"The group {group!r} has shape {list(levels[group])}, with more than one agent axis, so its agents "
                "have no names of their own. Give each squad a group with one axis."
            )
    actions = [(*group, "action") for group in groups or [()]]
    if absent := [key for key in actions if key not in specs.action_spec]:
        raise ValueError(f"Every PettingZoo agent acts, but action_spec has no {absent[0]!r}.")
    for key in specs.input_spec.leaves():
        if key not in specs.observation_spec and not any(key[: len(action)] == action for action in actions):
            raise ValueError(
                f"The input {key!r} belongs to no agent's action, and PettingZoo's step takes nothing else. "
                f"Move it under one of {actions}."
            )
