"""Reading, writing and seeding a generator of torch, NumPy or Python."""

import contextlib
import ctypes
import operator
import random
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

# NumPy's and Python's functions are bound methods of their global generators.
_HOST_GENERATORS = {
    "torch": torch.default_generator,
    "numpy": np.random.random.__self__,  # type: ignore[attr-defined]
    "python": random.random.__self__,  # type: ignore[attr-defined]
}
HOST = tuple(_HOST_GENERATORS)
"""The names of the global generators that every process has. The others are `"cuda:0"` and so on."""

# Keeps a policy's streams apart from those that `marl_envs.seeds` derives for envs from the same seed.
_POLICY_BRANCH = (0, 2)
_RLock = type(threading.RLock())


def global_generators() -> dict[str, Any]:
    """Return the global generators by name. CUDA's are among them once it has been started, which this does not do."""
    return _HOST_GENERATORS | {f"cuda:{index}": each for index, each in enumerate(torch.cuda.default_generators)}


def is_generator(value: object) -> bool:
    """Say whether `value` is a generator whose state can be read and written."""
    kinds = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def is_global(generator: object) -> bool:
    return id(generator) in map(id, (*_HOST_GENERATORS.values(), *torch.cuda.default_generators))


def new_generator(name: str) -> Any:
    """Return a generator of the same kind as the global one called `name`."""
    if name == "numpy":
        return np.random.RandomState()
    return random.Random() if name == "python" else torch.Generator("cpu" if name == "torch" else name)


def get_state(generator: Any) -> Any:
    """Return the state of `generator`, as tensors and plain values."""
    return _with_lists(_reader(generator)())


def set_state(generator: Any, state: Any) -> None:
    """Put back what `get_state` returned. NumPy arrays may stand for its tensors and lists."""
    _writer(generator, state)()


def exchange_state(generator: Any, state: Any) -> Any:
    """Set the state of a global generator and return the one it had, with no gap in which another thread could draw.

    NumPy's may go in and come out as the bytes of its memory, which `plain_state` turns into what `get_state` returns.
    """
    if generator is _HOST_GENERATORS["python"]:
        return _exchange_python(generator, state)
    if generator is _HOST_GENERATORS["numpy"]:
        return _exchange_numpy(generator, state)
    return _back_to_back(generator.get_state, _writer(generator, state))[0]


def plain_state(state: Any) -> Any:
    """Return a result of `exchange_state` as `get_state` would have given it."""
    if type(state) is not bytes:
        return state
    *key, position = memoryview(state).cast("I")
    return {"bit_generator": "MT19937", "state": {"key": key, "pos": position}, "has_gauss": 0, "gauss": 0.0}


def same_state(first: Any, second: Any) -> bool:
    """Say whether two results of `get_state` are equal."""
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def set_seed(generator: Any, seed: Any) -> None:
    """Start `generator` again from `seed`."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def derived_seed(seed: int, name: str) -> int:
    """Return the seed of a policy's generator called `name`, in a run whose seed is `seed`.

    >>> derived_seed(0, "torch") == derived_seed(0, "numpy")
    False
    """
    return int(np.random.SeedSequence(seed, spawn_key=(*_POLICY_BRANCH, *name.encode())).generate_state(1)[0])


def _exchange_python(generator: random.Random, state: Any) -> Any:
    # Its own `getstate` and `setstate` are written in Python, around these.
    version, words, gauss = state
    native: Any = super(random.Random, generator)
    words, other_gauss, *_ = _back_to_back(
        native.getstate,
        partial(getattr, generator, "gauss_next"),
        partial(native.setstate, words),
        partial(setattr, generator, "gauss_next", gauss),
    )
    return version, words, other_gauss


def _exchange_numpy(generator: np.random.RandomState, state: Any) -> Any:
    """Copy the Mersenne Twister's memory, as `get_state` and `set_state` would be a tenth of a VMAS step."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    # NumPy draws without the GIL, but under this lock. In older releases a thread could not take it twice.
    with bits.lock if isinstance(bits.lock, _RLock) else contextlib.nullcontext():
        if type(bits) is not np.random.MT19937:
            return _with_lists(_back_to_back(_reader(generator), _writer(generator, plain_state(state)))[0])
        memory = _memory_of(bits)
        if type(state) is bytes:  # Setting the same bit generator drops the spare normal draw.
            write = [partial(memory.__setitem__, slice(None), state), partial(np.random.set_bit_generator, bits)]  # type: ignore[attr-defined]
        else:
            write = [partial(generator.set_state, state)]
        before, normal, after, *_ = _back_to_back(memory.tobytes, generator.standard_normal, memory.tobytes, *write)
    # A normal draw that has moved nothing was the spare one, which lies outside that memory.
    return plain_state(before) | {"has_gauss": 1, "gauss": normal} if after == before else before


@lru_cache(1)
def _memory_of(bits: np.random.MT19937) -> memoryview:
    """Return the bytes of a Mersenne Twister: its 624 words, and then its position among them."""
    return memoryview((ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address)).cast("B")


def _back_to_back(*calls: Callable[[], Any]) -> list[Any]:
    """Make native calls with no bytecode between them, and so without handing over the GIL."""
    return list(map(operator.call, calls))


def _reader(generator: Any) -> Callable[[], Any]:
    if isinstance(generator, torch.Generator):
        return generator.get_state
    if isinstance(generator, np.random.RandomState):
        return partial(generator.get_state, legacy=False)
    if isinstance(generator, np.random.Generator):
        return partial(getattr, generator.bit_generator, "state")
    return generator.getstate


def _writer(generator: Any, state: Any) -> Callable[[], Any]:
    if isinstance(generator, torch.Generator):
        return partial(generator.set_state, torch.from_numpy(state) if isinstance(state, np.ndarray) else state.cpu())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, state)
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", state)
    return partial(generator.setstate, state)


def _with_lists(state: Any) -> Any:
    # NumPy reads a list of words many times faster than an array, and `torch.load` opens it.
    if isinstance(state, dict):
        return {name: _with_lists(value) for name, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
