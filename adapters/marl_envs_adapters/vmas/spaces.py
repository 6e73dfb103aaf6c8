"""Builds the specs of a layout, and checks actions against the limits that specs cannot express."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import marl_envs as me
from marl_envs.leaves import Form, Key
from marl_envs_adapters.vmas.layout import Group, ScenarioLayout, action_range


def _per_agent(rows: list[tuple[Any, ...]], filler: Any, dtype: torch.dtype) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([(*row, *[filler] * (width - len(row))) for row in rows], dtype=dtype)


def _choices(group: Group) -> Tensor:
    """Return each agent's number of choices in each entry of the action, `[n, size]`; 1 where the entry is padding."""
    return _per_agent([space.choices for space in group.actions], 1, torch.int64)


def _action_spec(layout: ScenarioLayout, group: Group, device: torch.device) -> Any:
    shape = (layout.num_envs, len(group.members))
    if layout.kind == "discrete":
        return me.Categorical(int(_choices(group).max()), shape, device=device)
    if layout.kind == "multi":
        nvec = _choices(group).amax(0)
        return me.MultiCategorical(nvec, (*shape, len(nvec)), device=device)
    low = _per_agent([space.low for space in group.actions], torch.inf, torch.float32)
    high = _per_agent([space.high for space in group.actions], -torch.inf, torch.float32)
    # Padding takes the widest bounds of the agents that have that dimension.
    low, high = torch.where(low > high, low.amin(0), low), torch.where(low > high, high.amax(0), high)
    return me.Bounded(low, high, (*shape, low.shape[1]), device=device)


def _real_actions(layout: ScenarioLayout, group: Group) -> Tensor:
    """Return the action mask of one env, `[n, k]`: False where a dimension or a choice is padding."""
    if layout.kind == "continuous":
        return _per_agent([(True,) * space.size for space in group.actions], False, torch.bool)
    choices = _choices(group)
    return torch.cat([torch.arange(int(column.max())) < column[:, None] for column in choices.unbind(1)], dim=1)


class Spaces:
    """A layout's four specs, and `masks`, the constant action masks of padded groups."""

    def __init__(self, layout: ScenarioLayout, device: torch.device) -> None:
        self.observation, self.action, self.reward = (
            me.Composite(shape=[layout.num_envs], device=device) for _ in "oar"
        )
        flag = me.Binary((layout.num_envs, 1), device=device)
        self.done = me.Composite(terminated=flag, truncated=flag.clone(), shape=[layout.num_envs])
        self.masks: dict[Key, Tensor] = {}
        self._layout = layout
        self._limits: list[tuple[Group, Tensor]] = []
        for group in layout.groups:
            shape = (layout.num_envs, len(group.members))
            leaves = group.observation | group.info
            real = _real_actions(layout, group).to(device)
            if (own := leaves.get(("action_mask",))) is not None and own.shape != real.shape[1:]:
                raise ValueError(
                    f"The scenario's action_mask in group {group.key} has shape {list(own.shape)} for each env, but "
                    f"its actions need {list(real.shape[1:])}. Change its shape, or give that observation another name."
                )
            if not real.all():
                if own is None:
                    leaves["action_mask",] = Form(real.shape[1:], torch.bool)
                    self.masks[*group.key, "action_mask"] = real.expand(*shape, -1).contiguous()
                if layout.kind != "continuous":
                    limits = _per_agent([space.choices for space in group.actions], 2**62, torch.int64)
                    self._limits.append((group, limits.to(device)))
            specs = {key: _leaf_spec(leaf, shape, device) for key, leaf in leaves.items()}
            self.observation[group.key] = me.Composite(specs, shape=shape, device=device)
            self.action[group.key] = me.Composite(action=_action_spec(layout, group, device), shape=shape)
            self.reward[group.key] = me.Composite(reward=me.Unbounded((*shape, 1), device=device), shape=shape)
            if layout.eliminates:
                self.done[group.key] = me.Composite(terminated=me.Binary((*shape, 1), device=device), shape=shape)

    def refuse_changed_ranges(self, sim: Any, traced: bool = False) -> None:
        """Raise if an agent's action space is no longer its spec's. With clamping, VMAS follows a new range."""
        continuous = self._layout.kind == "continuous"
        if continuous and sim.clamp_action:
            return
        for agent, built in zip(sim.agents, self._layout.ranges, strict=True):
            if traced and continuous:
                ranges = agent.action.u_range_tensor
                if (ranges == torch.tensor(built, dtype=ranges.dtype, device=ranges.device)).all():
                    continue
            if (now := action_range(agent, continuous)) != built:
                name = "u_range" if continuous else "discrete_action_nvec"
                advice = "pass clamp_actions=True, or scale" if continuous else "mask"
                raise ValueError(
                    f"The {name} of {agent.name!r} was {built} when the env was built and is {now} now, but an action "
                    f"spec cannot change. Nothing was stepped. Set it back, and {advice} the actions in the scenario."
                )

    def refuse_padding(self, actions: Mapping[Key, Tensor], current: Mapping[Key, Tensor]) -> None:
        """Raise if an agent that acts on `current` has picked a choice that only pads its action space."""
        for group, limits in self._limits:
            action = actions[*group.key, "action"]
            beyond = action.reshape(-1, *limits.shape) >= limits
            if self._layout.eliminates:
                beyond = beyond & ~current[*group.key, "terminated"]
            if beyond.any():
                env, agent, _ = beyond.nonzero()[0].tolist()
                raise ValueError(
                    f"The action {(*group.key, 'action')} is padding in env {env}, agent {agent}: got "
                    f"{action[env, agent].tolist()}, and that agent has {group.actions[agent]}. Nothing was stepped. "
                    "Follow `action_mask`."
                )


def _leaf_spec(leaf: Form, shape: tuple[int, int], device: torch.device) -> Any:
    kind = me.Binary if leaf.dtype == torch.bool else me.Unbounded
    return kind((*shape, *leaf.shape), leaf.dtype, device=device)
