"""The random streams that a policy draws from: the global generators, and any that it holds."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from marl_envs.saving import State

# Keeps a policy's streams apart from those that `marl_envs.seeds` derives for envs from the same seed.
_POLICY_BRANCH = (0, 2)


def is_generator(value: object) -> bool:
    return isinstance(value, torch.Generator | np.random.RandomState | np.random.Generator) or (
        type(value) is random.Random
    )


def is_global(generator: object) -> bool:
    return any(generator is each for each in _global_generators().values())


def generator_state(generator: Any) -> Any:
    """Return the state of a torch, NumPy or Python generator, as tensors and plain values."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    return _with_lists(generator.get_state(legacy=False) if legacy else generator.bit_generator.state)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def seed_generator(generator: Any, seed: int, name: str) -> None:
    """Start `generator` on a stream that is particular to `seed` and `name`."""
    number = int(np.random.SeedSequence(seed, spawn_key=(*_POLICY_BRANCH, *name.encode())).generate_state(1)[0])
    if isinstance(generator, torch.Generator):
        generator.manual_seed(number)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(number).state
    else:
        generator.seed(number)


def global_state() -> State:
    return {name: generator_state(generator) for name, generator in _global_generators().items()}


def set_global_state(state: State) -> None:
    for name, generator in _global_generators().items():
        if name in state:
            set_generator_state(generator, state[name])


class PrivateStream:
    """A state of the global generators that is in place only within `installed()`."""

    def __init__(self, seed: int, state: State | None = None) -> None:
        self.seed, self.state = seed, state or {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        outer = global_state()
        try:
            set_global_state(self.state)
            for name, generator in _global_generators().items():
                if name not in self.state:
                    seed_generator(generator, self.seed, name)
            yield
        finally:
            self.state = global_state()
            set_global_state(outer)


def _global_generators() -> dict[str, Any]:
    # NumPy's and Python's functions are bound methods of their global generators.
    host = {
        "torch": torch.default_generator,
        "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
        "python": random.random.__self__,  # type: ignore[attr-defined]
    }
    # This is empty until CUDA has been started, and does not start it.
    return host | {f"cuda:{index}": generator for index, generator in enumerate(torch.cuda.default_generators)}


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _with_lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
