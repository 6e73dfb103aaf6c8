"""Deriving independent streams from one seed."""

import operator

import numpy as np


def checked_seed(seed: int) -> int:
    try:
        seed = operator.index(seed)
    except TypeError:
        raise TypeError(f"A seed must be an integer, got {seed!r}.") from None
    if not 0 <= seed < 2**64:
        raise ValueError(f"A seed must be from 0 to 2**64 - 1, got {seed}.")
    return seed


def copy_seed(seed: int, index: int) -> int:
    """Return the seed of copy `index` of a batch. With `seed + index`, runs with nearby seeds would share streams."""
    return _derived(seed, index)


def action_seed(seed: int) -> int:
    """Return the seed of an env's random actions, which must not disturb the env's own draws."""
    return _derived(seed, 0, 0)


def next_seed(seed: int) -> int:
    return _derived(seed, 0, 1)


def _derived(seed: int, *path: int) -> int:
    # 32 bits: the most that NumPy's legacy generator, which many simulators seed, accepts.
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])
