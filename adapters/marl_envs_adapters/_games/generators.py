"""Keeping a game that draws from the global generators away from the caller's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def _current() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy()


def _install(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(torch.from_numpy(states[2]))


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back as they were."""
    outer = _current()
    try:
        yield
    finally:
        _install(outer)


class PrivateGenerators:
    """A game's own version of the global generators, and whether it has ever touched them.

    >>> private = PrivateGenerators()
    >>> with private.installed(seed=1):
    ...     draw = random.random()
    >>> private.used, draw == random.Random(1).random()
    (True, True)
    """

    def __init__(self) -> None:
        self.used = False
        self._states: tuple[Any, ...] | None = None

    @contextmanager
    def installed(self, seed: int | None = None) -> Iterator[None]:
        """Stand in for the global generators, started from `seed` or from where they were left."""
        with global_generators_kept():
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed % 2**64)
            elif self._states:
                _install(self._states)
            before = None if self.used else _current()
            try:
                yield
            finally:
                self._states = after = _current()
                if before:
                    self.used = before[0] != after[0] or pickle.dumps(before[1:]) != pickle.dumps(after[1:])
