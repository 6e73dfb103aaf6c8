"""Refuses a choice that is only padding, before any game has stepped."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from marl_envs_adapters._games.layout import Group
from marl_envs_adapters._games.spaces import Key, corner


class PaddingCheck:
    """Call it with the inputs of a step to check them. `rows` holds the game's outputs, once it has any."""

    def __init__(self, groups: list[Group], game: str) -> None:
        self.rows: Mapping[Key, np.ndarray] = {}
        self.padded: list[tuple[Group, Key, np.ndarray]] = []
        """Each action that has padded choices, with the number of real ones for each agent."""
        self._game = game
        for group in groups:
            for path, whole in group.actions.items():
                if whole.is_choice and group.key and group.has_action_mask:
                    counts = np.broadcast_to(whole.counts, (*group.shape, *whole.shape)).copy()
                    for index, spaces in enumerate(group.spaces.values()):
                        own = spaces.fields()[path]
                        counts[index, ...][corner(own.shape)] = own.counts
                    if (counts != whole.counts).any():
                        self.padded.append((group, path, counts))

    def __call__(self, inputs: Mapping[Key, Tensor]) -> None:
        for group, path, counts in self.padded:
            actions = inputs[(*group.key, *path)].numpy(force=True)
            for index in np.nonzero(actions >= counts)[0].tolist():
                if self.rows[(*group.key, "mask")][index]:
                    agent: Any = list(group.spaces)[index]
                    raise ValueError(
                        f"In {self._game}, the action of {agent!r} is {actions[index].tolist()}, which is padding: its "
                        f"own space is {group.spaces[agent].fields()[path]}. Follow `action_mask`."
                    )
