"""What the transforms of one env know in common: who is there, who has just moved, and what is new."""

import numpy as np
import torch
from torch import Tensor

from marl_envs.envs.layout import Layout
from marl_envs.episodes.ends import Flags
from marl_envs.episodes.masks import Masks
from marl_envs.leaves import Key, Leaves, to_device, to_host, where
from marl_envs.saving import State
from marl_envs.transforms.keys import observed


class Scene:
    """Masks `[*level, 1]` by level, for the step or reset under way. No array is ever changed in place.

    Flags alone do not tell an agent that waits for its first turn from one that has yet to join: neither acts, and
    neither is done. The one that has yet to join shows zeros, so an agent is present from when it first acts or first
    shows anything else.
    """

    def __init__(self, layout: Layout, rng: torch.Generator) -> None:
        self.levels, self.device, self.rng = layout.levels, layout.device, rng
        self.held = False
        """Whether a check, an evaluation or a recording is playing the env."""
        nobody = {key: np.zeros(level.shape, bool) for key, level in self.levels.items()}
        self.present: Masks = dict(nobody)
        """Has a real observation: it is in the game, or left it on this step."""
        self.fresh: Masks = dict(nobody)
        """Is present, and this is not a second look at its last observation."""
        self.acted: Masks = dict(nobody)
        """Acted in the last step."""
        self.begun: Masks = dict(nobody)
        """Has acted since its last restart."""
        self._masks = layout.masks
        seen = observed(layout.specs)
        self._evidence = {
            group: [key for key in seen if layout.level_of[key] == group]
            for group, mask in layout.masks.items()
            if mask in layout.observations
        }

    def step(self, acted_on: Leaves, results: Leaves, before: Flags, comebacks: Masks | None) -> None:
        """Follow a step from `acted_on` to `results`. `before` holds the flags as it began."""
        if comebacks is not None:
            self._restart(comebacks)
        for key, level in self.levels.items():
            running = ~before[level.done]
            acted = to_host(acted_on[self._masks[key]])[..., None] & running if key in self._masks else running
            self.acted[key] = acted = acted if comebacks is None else acted & ~comebacks[key]
            self.begun[key] = self.begun[key] | acted
            self.present[key] = self.fresh[key] = self._joined(key, self.present[key] & running, running, results)

    def reset(self, masks: Masks, current: Leaves, flags: Flags) -> None:
        """Follow a reset that gave `current` and left `flags`."""
        self._restart(masks)
        for key, level in self.levels.items():
            self.present[key] = self._joined(key, self.present[key], ~flags[level.done], current)
            self.fresh[key] = self.present[key] & masks[key]

    def discount(self, envs: np.ndarray) -> None:
        """Note that nothing is new in `envs` (`[*B, 1]`)."""
        self.fresh = {key: fresh & ~self.levels[key].spread(envs) for key, fresh in self.fresh.items()}

    def choose(self, mask: np.ndarray, under: Tensor, elsewhere: Tensor) -> Tensor:
        """Return `under` where a level's `mask` is set and `elsewhere` where not: one of the two itself, if it can."""
        count = np.count_nonzero(mask)
        if count == mask.size:
            return under
        return elsewhere if not count and elsewhere.ndim else where(to_device(mask, self.device), under, elsewhere)

    def blanked(self, level: Key, value: Tensor) -> Tensor:
        """Return `value` (`[*level, ...]`) with zeros for the agents that are absent."""
        return self.choose(self.present[level], value, value.new_zeros(())) if level in self._masks else value

    def state_dict(self) -> State:
        parts = {"present": self.present, "begun": self.begun}
        return {name: {key: torch.from_numpy(mask) for key, mask in masks.items()} for name, masks in parts.items()}

    def load_state_dict(self, state: State) -> None:
        self.present, self.begun = (
            {key: mask.numpy().copy() for key, mask in state[name].items()} for name in ("present", "begun")
        )

    def _restart(self, masks: Masks) -> None:
        for key in self.levels:
            kept = ~masks[key]
            self.present[key], self.begun[key] = self.present[key] & kept, self.begun[key] & kept

    def _joined(self, level: Key, present: np.ndarray, running: np.ndarray, leaves: Leaves) -> np.ndarray:
        """Add to `present` those of `running` that have joined the game."""
        if level not in self._evidence:
            return present | running
        present = present | (running & to_host(leaves[self._masks[level]])[..., None])
        for key in self._evidence[level]:
            if np.count_nonzero(running & ~present):
                shows = leaves[key].bool().reshape(*present.shape[:-1], -1).any(-1, keepdim=True)
                present = present | (running & to_host(shows))
        return present
