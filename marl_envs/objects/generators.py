"""Reads and writes the state of a random generator of torch, NumPy or Python."""

import random
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)

# NumPy's and Python's functions are bound methods of their global generators.
HOST_GENERATORS = {
    "torch": torch.default_generator,
    "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
    "python": random.random.__self__,  # type: ignore[attr-defined]
}


def is_generator(value: object) -> bool:
    """Say whether `value` is a generator whose state can be read and written."""
    return issubclass(type(value), GENERATORS) and not isinstance(value, random.SystemRandom)


def is_global(generator: object) -> bool:
    """Say whether `generator` is one that the whole process shares, such as the one behind `np.random.rand`."""
    return id(generator) in map(id, (*HOST_GENERATORS.values(), *torch.cuda.default_generators))


def get_state(generator: Any) -> Any:
    """Return the state of `generator`, as tensors and plain values."""
    if isinstance(generator, np.random.RandomState):
        return _with_lists(generator.get_state(legacy=False))
    if isinstance(generator, np.random.Generator):
        return _with_lists(generator.bit_generator.state)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    """Put back what `get_state` returned. NumPy arrays may stand for its tensors and lists."""
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state) if isinstance(state, np.ndarray) else state.cpu())
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.setstate(state)


def _with_lists(state: Any) -> Any:
    # NumPy reads a list of words many times faster than an array, and `torch.load` opens it.
    if isinstance(state, dict):
        return {name: _with_lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
