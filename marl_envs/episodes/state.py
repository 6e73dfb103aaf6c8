"""The state of an env's current episodes: its observations and its flags."""

import itertools
from typing import NamedTuple

import numpy as np

from marl_envs.episodes.arrays import Flags
from marl_envs.leaves import Leaves

_versions = itertools.count()


def new_version() -> int:
    """Return a version number that no `EpisodeState` has had yet."""
    return next(_versions)


class EpisodeState(NamedTuple):
    """What an env's next step starts from. A step or a reset makes a new one, and changes no part of the old."""

    current: Leaves
    """The observations, flags and masks that the next action is chosen from. Empty before the first reset."""
    flags: Flags
    """Every flag and `is_init` of every level."""
    flags_before: Flags
    """The flags as the last step began."""
    acting: Flags
    """Each group's `mask`, `[*B, n]`, by full key."""
    any_flags: bool
    """False only if no flag is set, which lets a step skip the rules."""
    unstarted: np.ndarray | None
    """The envs `[*B, 1]` that were never reset or have failed since; None if there are none."""
    version: int
    """A number that changes with every step and reset, so that a collector can tell if other code used its env."""

    @property
    def on_host(self) -> bool:
        """Whether the flags are NumPy arrays. In a traced step they are tensors."""
        return type(self.flags["done",]) is np.ndarray

    @property
    def started(self) -> np.ndarray:
        """The envs `[*B, 1]` that have been reset and have not failed since."""
        return np.ones(self.flags["done",].shape, bool) if self.unstarted is None else ~self.unstarted

    def with_started(self, started: np.ndarray) -> "EpisodeState":
        return self._replace(unstarted=None if started.all() else ~started)
