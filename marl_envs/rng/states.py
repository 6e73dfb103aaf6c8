"""Seeds a generator of torch, NumPy or Python, and exchanges the state of a global one."""

import operator
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs.objects.generators import HOST_GENERATORS, get_state, set_state

HOST = tuple(HOST_GENERATORS)
"""The names of the global generators that every process has. The others are `"cuda:0"` and so on."""

# This keeps a policy's streams apart from those that `marl_envs.seeds` derives for envs from the same seed.
_POLICY_BRANCH = (0, 2)


def global_generators() -> dict[str, Any]:
    """Return the global generators by name. CUDA's are included only if CUDA has already been started."""
    return HOST_GENERATORS | {f"cuda:{index}": each for index, each in enumerate(torch.cuda.default_generators)}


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


def seeded_state(name: str, seed: Any) -> Any:
    """Return the state that the global generator `name` would have after it was seeded with `seed`."""
    if name in ("numpy", "python"):
        return get_state(np.random.RandomState(seed) if name == "numpy" else random.Random(seed))
    return torch.Generator("cpu" if name == "torch" else name).manual_seed(seed).get_state()


class MT19937(np.random.MT19937):
    """A Mersenne Twister whose lock can be assigned. It has NumPy's name because a saved state records the name."""

    lock: Any = None


class _NumpyState(NamedTuple):
    """A bit generator, and the second value of the last pair of normal draws if NumPy has not handed it out yet."""

    bits: np.random.BitGenerator
    normal: float | None


def plain_state(state: Any) -> Any:
    """Convert a result of `exchange_state` to the form that `get_state` returns."""
    if type(state) is not _NumpyState:
        return state
    normal = {"has_gauss": int(state.normal is not None), "gauss": state.normal or 0.0}
    return get_state(np.random.Generator(state.bits)) | normal


def exchange_state(name: str, state: Any) -> Any:
    """Give the global generator `name` a new state, and return its old one.

    No other thread runs between the read and the write. One that drew there would later get the same number again.
    """
    if name == "numpy":
        return _exchange_numpy(state)
    generator = HOST_GENERATORS.get(name) or global_generators()[name]
    if name != "python":
        state = torch.from_numpy(state) if isinstance(state, np.ndarray) else state.cpu()
        return _without_switching(generator.get_state, partial(generator.set_state, state))[0]
    # `getstate` and `setstate` are written in Python, so this calls the native methods that they wrap.
    native: Any = super(random.Random, generator)
    words, normal, *_ = _without_switching(
        native.getstate,
        partial(getattr, generator, "gauss_next"),
        partial(native.setstate, state[1]),
        partial(setattr, generator, "gauss_next", state[2]),
    )
    return state[0], words, normal


def _exchange_numpy(state: Any) -> _NumpyState:
    """Exchange whole bit generators, which is much faster than copying their 624 words."""
    old, generator = np.random.get_bit_generator(), HOST_GENERATORS["numpy"]  # type: ignore[attr-defined]
    if type(state) is not _NumpyState:
        kind = state["bit_generator"]
        bits = (MT19937 if kind == "MT19937" else getattr(np.random, kind, type(old)))(0)
        bits.state = state
        state = _NumpyState(bits, state["gauss"] if state["has_gauss"] else None)
    if type(state.bits) is MT19937:
        # NumPy draws under the bit generator's lock. A thread that is waiting for the old lock will draw from the new
        # bit generator, so the two must share one.
        state.bits.lock = old.lock
    with old.lock:
        before = generator.get_state(legacy=False)
        np.random.set_bit_generator(state.bits)  # type: ignore[attr-defined]
        if state.normal is not None:  # Setting a bit generator drops the cached normal draw.
            set_state(generator, plain_state(state))
    return _NumpyState(old, before["gauss"] if before["has_gauss"] else None)


def _without_switching(*calls: Callable[[], Any]) -> list[Any]:
    """Make native calls with no bytecode between them, so that Python cannot switch to another thread."""
    return list(map(operator.call, calls))
