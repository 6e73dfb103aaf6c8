"""Shares a number of whole episodes among the envs of a batch, so that short ones are not favoured."""

import numpy as np

from marl_envs.envs.flat_specs import LOST
from marl_envs.envs.stepper import Stepper
from marl_envs.episodes.levels import name_entry
from marl_envs.leaves import Leaves, to_host

MAX_STEPS = 10_000
"""The default limit on an episode's length. It turns an env that never ends into an error."""


class EpisodeSchedule:
    """Assigns `episodes` to the envs in turn, beginning with env `first`. All arrays are over the flattened batch.

    An env that has played its share must still step with the others. Those steps belong to no episode.
    """

    def __init__(self, stepper: Stepper, episodes: int, first: int = 0) -> None:
        self._stepper, self._batch_size = stepper, stepper.specs.batch_size
        self.envs, self.episodes = self._batch_size.numel(), episodes
        self.playing = (np.arange(self.envs) - first) % self.envs
        """The number of each env's episode."""
        self.open = self.playing < episodes
        """The envs that have not finished their share."""
        self.complete = not episodes
        self.steps = 0
        self.starts, self.lengths = np.zeros(episodes, np.int64), np.zeros(episodes, np.int64)
        """The step on which each finished episode began, and its length."""
        self._began, self._oldest = np.zeros(self.envs, np.int64), 0

    @property
    def longest_open(self) -> int:
        """The number of steps that the oldest open episode has had."""
        return self.steps - self._oldest

    @property
    def left(self) -> np.ndarray:
        """How many episodes each env has yet to finish."""
        return -((self.playing - self.episodes) // self.envs)

    def advance(self, results: Leaves, done: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Count a step that gave `results` and did not reset. Return the envs that finished an episode, and its number.

        An episode that was lost with its worker is played again. `done` is needed if it was not the env's last step.
        """
        self.steps += 1
        done = self._stepper.state.flags["done",].reshape(-1) if done is None else done
        if not done.any():
            return _NONE, _NONE
        counted = done & self.open
        if self._stepper.traits.can_lose_steps:
            counted &= ~to_host(results[LOST]).reshape(-1)
        envs = np.flatnonzero(counted)
        numbers = self.playing[envs]
        self.starts[numbers], self.lengths[numbers] = self._began[envs], self.steps - self._began[envs]
        self.playing, self._began[done] = self.playing + counted * self.envs, self.steps
        self.open = self.playing < self.episodes
        self.complete = not self.open.any()
        self._oldest = int(self._began[self.open].min(initial=self.steps))
        return envs, numbers

    def refuse_overlong(self, name: str, limit: int) -> None:
        """Raise if an open episode has had `limit` steps, which the caller's argument `name` allows."""
        if self.longest_open >= limit:
            overdue = (self.open & (self._began == self._oldest)).reshape(*self._batch_size, 1)
            raise RuntimeError(
                f"An episode of {name_entry(overdue, len(self._batch_size))} has not ended after {name}={limit} steps. "
                f"Raise {name}, or limit episodes with StepCounter. If only its agents ever end, they respawn for "
                "ever: build the env with respawn=False."
            )


_NONE = np.zeros(0, np.int64)
