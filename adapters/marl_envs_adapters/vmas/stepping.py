"""Takes one simulator step, from each group's stacked actions to its stacked results."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs.leaves import Form, Key
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.layout import Group, ScenarioLayout, eliminates, info_leaves, observation_leaves
from marl_envs_adapters.vmas.private import Sim
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng


def agent_observations(sim: Sim) -> list[dict[Key, Tensor]]:
    """Ask the scenario for each agent's observation leaves, `[B, ...]`."""
    return [observation_leaves(sim.scenario.observation(agent)) for agent in sim.agents]


def agent_infos(sim: Sim) -> list[dict[Key, Any]]:
    """Ask the scenario for each agent's info leaves, `[B, ...]`."""
    return [info_leaves(sim.scenario.info(agent)) for agent in sim.agents]


class Played(NamedTuple):
    """Each agent's reward, observation and info after a step, each env's termination, and any `agent_done`."""

    rewards: list[Tensor]
    observations: list[dict[Key, Tensor]]
    infos: list[dict[Key, Any]]
    done: Tensor
    agents_done: list[Tensor]


def play(sim: Sim, actions: list[Tensor], eliminated: Mapping[str, Tensor] | None = None) -> Played:
    """Step the simulator, and ask the scenario for the results."""
    private.advance(sim, actions, eliminated)
    # Scenarios rely on this order, and may reuse one tensor for the next agent's result.
    rewards = [sim.scenario.reward(agent).clone() for agent in sim.agents]
    observations, infos, done = agent_observations(sim), agent_infos(sim), sim.scenario.done().clone()
    asked = sim.agents if eliminates(sim) else ()
    agents_done = [_column(sim.scenario.agent_done(agent), "agent_done", sim.num_envs).clone() for agent in asked]
    return Played(rewards, observations, infos, done, agents_done)


def _column(value: Any, hook: str, size: int) -> Tensor:
    """Return what a `hook` of the scenario gave as `[B, 1]`."""
    if not isinstance(value, Tensor) or value.shape not in ((size,), (size, 1)):
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise ValueError(f"The scenario's {hook}() gave {got}. It must give a tensor of shape [{size}].")
    return value.reshape(size, 1)


def idle_actions(sim: Sim) -> list[Tensor]:
    """Return an action of zeros for each agent, which is legal in every kind of action space."""
    dtype = torch.float32 if sim.continuous_actions else torch.int64
    sizes = [sim.get_agent_action_size(agent) for agent in sim.agents]
    return [torch.zeros(sim.num_envs, size, dtype=dtype, device=sim.device) for size in sizes]


def _widest(values: Sequence[Tensor]) -> torch.dtype:
    """Return a dtype that holds all the values; float32 would round large integers."""
    dtype = functools.reduce(torch.promote_types, (value.dtype for value in values))
    large = any(value.dtype in (torch.int32, torch.int64) for value in values)
    return torch.promote_types(dtype, torch.float64) if large and dtype.is_floating_point else dtype


def _padded(value: Any, shape: tuple[int, ...]) -> Tensor:
    gaps = [want - got for want, got in zip(shape, value.shape, strict=True)]
    return torch.nn.functional.pad(value, [n for gap in gaps[::-1] for n in (0, gap)]) if any(gaps) else value


class EagerStep:
    """Runs VMAS's own step and converts its inputs and results, in torch operations alone, so that it can be traced.

    It draws from the global generators, so the caller must install `stream` first.
    """

    def __init__(self, sim: Sim, layout: ScenarioLayout, stream: ScenarioRng) -> None:
        self.stream = stream
        self.sim = sim
        self.layout = layout

    def __call__(self, actions: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """Take each `(*group, "action")`; return observations, info, rewards and the root's two causes, `[B, 1]`.

        If the scenario eliminates agents, each `(*group, "terminated")`, `[B, n, 1]`, is both taken and returned.
        """
        sim, size = self.sim, self.layout.num_envs
        eliminated = {
            sim.agents[member].name: flag
            for group in (self.layout.groups if self.layout.eliminates else ())
            for member, flag in zip(group.members, actions[*group.key, "terminated"].unbind(1), strict=True)
        }
        rewards, observations, infos, terminated, agents_done = play(sim, self._agent_actions(actions), eliminated)
        results = self.stack_observations(observations) | self.stack_infos(infos)
        for group in self.layout.groups:
            paid = [_column(rewards[i], "reward", size) for i in group.members]
            results[*group.key, "reward"] = torch.stack(paid, dim=1).to(torch.float32)
        results["terminated",] = _column(terminated, "done", size).to(torch.bool)
        if eliminated:
            out = [done.bool() | eliminated[agent.name] for agent, done in zip(sim.agents, agents_done, strict=True)]
            results["terminated",] = results["terminated",] | functools.reduce(operator.and_, out)
            for group in self.layout.groups:
                results[*group.key, "terminated"] = torch.stack([out[i] for i in group.members], dim=1)
        if sim.max_steps is None:
            results["truncated",] = torch.zeros(size, 1, dtype=torch.bool, device=sim.device)
        else:
            results["truncated",] = (sim.steps >= sim.max_steps).unsqueeze(-1)
        return results

    def _agent_actions(self, actions: Mapping[Key, Tensor]) -> list[Tensor]:
        split: dict[int, Tensor] = {}
        for group in self.layout.groups:
            stacked = actions[*group.key, "action"]
            if self.layout.kind == "discrete":
                stacked = stacked.unsqueeze(-1)
            for member, space, action in zip(group.members, group.actions, stacked.unbind(1), strict=True):
                split[member] = action if action.shape[1] == space.size else action[:, : space.size]
        return [split[member] for member in range(len(split))]

    def stack_observations(self, observations: Sequence[Mapping[Key, Tensor]]) -> dict[Key, Tensor]:
        """Stack each agent's `[B, ...]` observation leaves into its group's `[B, n, ...]`."""
        return {
            (*group.key, *key): self._stack(group, key, leaf, observations)
            for group in self.layout.groups
            for key, leaf in group.observation.items()
        }

    def stack_infos(self, infos: Sequence[Mapping[Key, Any]]) -> dict[Key, Tensor]:
        """Stack each group's info, with zeros where a key is absent. Keys and dtypes may exceed the layout's."""
        stacked = {}
        for group in self.layout.groups:
            members = [infos[member] for member in group.members]
            for key, leaf in group.info.items():
                stacked[*group.key, *key] = self._stack(group, key, leaf, infos)
            for key in dict.fromkeys(key for info in members for key in info if key not in group.info):
                if self.layout.wants(key) and (value := self._stack_extra(key, members)) is not None:
                    stacked[*group.key, *key] = value
        return stacked

    def _stack_extra(self, key: Key, infos: Sequence[Mapping[Key, Any]]) -> Tensor | None:
        """Stack a key that the layout lacks, padding shorter values, or note why it has to be left out."""
        rows = {i: self._as_rows(info[key]) for i, info in enumerate(infos) if info.get(key) is not None}
        values = [value for value in rows.values() if value is not None]
        if len(values) < len(rows) or len({value.ndim for value in values}) > 1:
            reason = "not numeric" if len(values) < len(rows) else "its number of axes differs between agents"
            self.layout.left_out.setdefault(key, reason)
            return None
        if not values:
            return None
        shape = tuple(map(max, zip(*(value.shape for value in values), strict=True)))
        blank = torch.zeros(shape, dtype=_widest(values), device=self.sim.device)
        return torch.stack([_padded(rows[i], shape).to(blank) if i in rows else blank for i in range(len(infos))], 1)

    def _as_rows(self, value: Any) -> Any:
        """Return a number, an array or a tensor as `[B, ...]`; one with no row for each env is given to all."""
        size = self.layout.num_envs
        if not isinstance(value, Tensor):
            try:
                value = torch.as_tensor(np.array(value), device=self.sim.device)
            except (TypeError, ValueError, RuntimeError):
                return None
        if value.shape[:1] != (size,):
            value = value.expand(size, *value.shape)
        return value.unsqueeze(-1) if value.ndim == 1 else value

    def _stack(self, group: Group, key: Key, leaf: Form, agents: Sequence[Mapping[Key, Any]]) -> Tensor:
        shape = (self.layout.num_envs, *leaf.shape)
        values = []
        for member in group.members:
            value = agents[member].get(key)
            if not (isinstance(value, Tensor) and value.shape == shape and value.dtype == leaf.dtype):
                dtype = leaf.dtype
                if key[0] == "info" and value is not None and (rows := self._as_rows(value)) is not None:
                    value = rows
                    if key not in self.layout.declared:
                        dtype = torch.promote_types(dtype, rows.dtype)
                value = self._fit(value, shape, dtype, key, member)
            values.append(value)
        if any(value.dtype != leaf.dtype for value in values):
            values = [value.to(_widest(values)) for value in values]
        return torch.stack(values, dim=1)

    def _fit(self, value: Any, shape: tuple[int, ...], dtype: torch.dtype, key: Key, member: int) -> Tensor:
        """Fill in an absent value, pad a short one and widen a narrow dtype; refuse whatever would lose data."""
        # Zeros at the end of a mask would leave an agent no legal action, or move its entries into the wrong choice.
        misfits = value is None or (self.layout.kind == "multi" and getattr(value, "shape", shape) != shape)
        if key == ("action_mask",) and self.layout.pad and misfits:
            raise ValueError(
                f"The scenario's action_mask for {self.sim.agents[member].name!r} is missing, or narrower than its "
                f"group's, {list(shape)}, and cannot be padded. Give that agent a group of its own in group_map."
            )
        if value is None and (self.layout.pad or key[0] == "info"):
            return torch.zeros(shape, dtype=dtype, device=self.sim.device)
        if (
            isinstance(value, Tensor)
            and torch.promote_types(value.dtype, dtype) == dtype
            and value.shape[:1] == shape[:1]
        ):
            if value.shape == shape or (value.shape[1:] == (1,) and len(shape) == 1):
                return value.reshape(shape).to(dtype)
            if self.layout.pad and value.ndim == len(shape) and all(map(operator.le, value.shape, shape)):
                return _padded(value.to(dtype), shape)
        got = f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        advice = "Keep it the same on every step" + (", or declare it in info_spec." if key[0] == "info" else ".")
        raise ValueError(
            f"The scenario's {'.'.join(key)} for {self.sim.agents[member].name!r} must be {dtype} {list(shape)}, "
            f"got {got}. {advice}"
        )
