"""Reads and writes whole groups' parts of the rows, which for many agents is quicker than one agent at a time."""

from array import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from marl_envs_adapters._games.layout import Group
from marl_envs_adapters._games.spaces import Field, Key

FEWEST_AGENTS = 16


class GroupRows:
    """Reads and writes the steps on which every agent acts. `suit` says whether the groups allow that."""

    def __init__(self, groups: list[Group], rows: Mapping[Key, np.ndarray]) -> None:
        self._groups: list[Any] = [
            (list(group.spaces), *(rows[(*group.key, name)] for name in ("action", "observation", "reward")))
            for group in groups
        ]

    def actions(self, order: list[Any]) -> dict[Any, Any]:
        actions = dict.fromkeys(order)
        for agents, chosen, _, _ in self._groups:
            actions.update(zip(agents, chosen.tolist(), strict=True))
        return actions

    def wrote(self, observations: Any, rewards: Any) -> bool:
        """Write every agent's values, unless any needs converting or is wrong."""
        try:
            for agents, _, seen, paid in self._groups:
                each = list(map(observations.__getitem__, agents))
                if set(map(len, each)) != {seen.shape[1]}:
                    return False
                np.concatenate(each, out=seen.reshape(-1, *seen.shape[2:]), casting="no")
                paid[:, 0] = array("d", list(map(rewards.__getitem__, agents)))  # NumPy would take None and strings.
        except (AttributeError, LookupError, TypeError, ValueError):
            return False
        return True


def suit(groups: list[Group], rows: Mapping[Key, np.ndarray]) -> bool:
    """Say whether there are many agents, who each observe one array, make one choice and are paid one number."""
    return sum(len(group.spaces) for group in groups) >= FEWEST_AGENTS and all(
        (seen := rows.get((*group.key, "observation"))) is not None
        and seen.ndim > 1
        and seen.flags.c_contiguous
        and not (group.has_action_mask or group.shares_reward or group.reward_size > 1)
        and all(
            isinstance(own.observation, Field)
            and isinstance(own.action, Field)
            and (own.observation.kind, own.observation.shape, own.action.kind) == ("Box", seen.shape[1:], "Discrete")
            and not own.action.low
            for own in group.spaces.values()
        )
        for group in groups
    )
