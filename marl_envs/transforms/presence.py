"""Masks that an env's transforms share: which agents are in the game, have acted, or have a new observation."""

import copy

import numpy as np
import torch
from torch import Tensor

from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.episodes.arrays import Array, Flags, Masks, as_tensor, may_be_set, surely_full
from marl_envs.episodes.state import EpisodeState
from marl_envs.leaves import Key, Leaves, to_host, where
from marl_envs.saving import State


class AgentPresence:
    """Masks `[*level, 1]` by level, for the step or reset under way. No array is ever changed in place.

    The flags cannot tell an agent that waits for its first turn from one that has not joined yet, because neither acts
    and neither is done. An agent that has not joined observes zeros, so an agent counts as present from its first
    action or its first nonzero observation.
    """

    def __init__(self, specs: FlatSpecs) -> None:
        self.levels, self.device = specs.levels, specs.device
        nobody = {key: np.zeros(level.shape, bool) for key, level in self.levels.items()}
        self.present: Masks = dict(nobody)
        """The agents that are in the game, or that left it on this step."""
        self.fresh: Masks = dict(nobody)
        """The present agents whose observation is new. In a partial reset, only the restarted ones are."""
        self.acted: Masks = dict(nobody)
        """The agents that acted in the last step."""
        self.begun: Masks = dict(nobody)
        """The agents that have acted since they last restarted."""
        self.restarting: Masks = dict(nobody)
        """The masks of the last restart."""
        self._masks = specs.masks
        self._evidence: dict[Key, list[Key]] = {
            group: [] for group, mask in specs.masks.items() if mask in specs.observations
        }
        for key in specs.observations:
            if specs.name_of(key) == "observation" and specs.level_of[key] in self._evidence:
                self._evidence[specs.level_of[key]].append(key)

    def step(self, acted: Flags, results: Leaves, state: EpisodeState, comebacks: Masks | None) -> None:
        """Follow a step that was taken under the groups' masks in `acted`, and gave `results` and `state`."""
        if comebacks is not None:
            self._restart(comebacks)
        for key, level in self.levels.items():
            running = ~state.flags_before[level.done]
            moved = acted[self._masks[key]][..., None] & running if key in self._masks else running
            self.acted[key] = moved = moved if comebacks is None else moved & ~comebacks[key]
            self.begun[key] = self.begun[key] | moved
            self.present[key] = self.fresh[key] = self._joined(
                key, self.present[key] & running, running, results, state
            )

    def reset(self, masks: Masks, current: Leaves, state: EpisodeState) -> None:
        """Follow a reset that gave `current` and `state`."""
        self._restart(masks)
        for key, level in self.levels.items():
            self.present[key] = self._joined(key, self.present[key], ~state.flags[level.done], current, state)
            self.fresh[key] = self.present[key] & masks[key]

    def discount(self, envs: Array) -> None:
        """Mark the observations of `envs` (`[*B, 1]`) as not new, so that statistics do not count them."""
        self.fresh = {key: fresh & ~self.levels[key].spread(envs) for key, fresh in self.fresh.items()}

    def choose(self, mask: Array, under: Tensor, elsewhere: Tensor) -> Tensor:
        """Return `under` where a level's `mask` is set and `elsewhere` where it is not, without a copy if possible."""
        if surely_full(mask):
            return under
        if elsewhere.ndim and not may_be_set(mask):
            return elsewhere
        return where(as_tensor(mask, self.device), under, elsewhere)

    def blanked(self, level: Key, value: Tensor) -> Tensor:
        """Return `value` (`[*level, ...]`) with zeros for the agents that are absent."""
        if level not in self._masks or surely_full(self.present[level]):
            return value
        return self.choose(self.present[level], value, value.new_zeros(()))

    def copy(self) -> "AgentPresence":
        """Return a copy that can be stepped without changing this object."""
        twin = copy.copy(self)
        vars(twin).update({name: dict(table) for name, table in vars(self).items() if isinstance(table, dict)})
        return twin

    def state_dict(self) -> State:
        parts = {"present": self.present, "begun": self.begun}
        return {name: {key: torch.from_numpy(mask) for key, mask in masks.items()} for name, masks in parts.items()}

    def load_state_dict(self, state: State) -> None:
        self.present, self.begun = (
            {key: mask.numpy().copy() for key, mask in state[name].items()} for name in ("present", "begun")
        )

    def _restart(self, masks: Masks) -> None:
        self.restarting = masks
        for key in self.levels:
            kept = ~masks[key]
            self.present[key], self.begun[key] = self.present[key] & kept, self.begun[key] & kept

    def _joined(self, level: Key, present: Array, running: Array, leaves: Leaves, state: EpisodeState) -> Array:
        """Add to `present` those of `running` that have joined the game."""
        if level not in self._evidence:
            return present | running
        present = present | (running & state.acting[self._masks[level]][..., None])
        for key in self._evidence[level]:
            if may_be_set(running & ~present):
                shows = leaves[key].bool().reshape(*present.shape[:-1], -1).any(-1, keepdim=True)
                present = present | (running & (to_host(shows) if state.on_host else shows))
        return present
