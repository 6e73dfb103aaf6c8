"""A game's own random stream: where its generators are, and their states as an episode begins."""

import random
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

Path = tuple[str | int, ...]
"""The way from a game to one of its generators: names of attributes, keys of dicts and positions in lists."""

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_LEAVES = (str, bytes, int, float, np.ndarray, np.generic, torch.Tensor, type, ModuleType, FunctionType)
_MOST_OBJECTS = 20_000


def find_generators(game: Any) -> list[Path]:
    """Return the shortest path to each generator of NumPy, Python or torch that `game` holds.

    >>> find_generators({"dice": [None, random.Random()], "cards": np.random.default_rng()})
    [('cards',), ('dice', 1)]
    """
    queue: deque[tuple[Path, Any]] = deque([((), game)])
    seen, found = {id(game)}, []
    while queue:
        path, holder = queue.popleft()
        for name, part in _parts(holder):
            if id(part) in seen or isinstance(part, _LEAVES) or not isinstance(name, str | int):
                continue
            seen.add(id(part))
            if not isinstance(part, _GENERATORS):
                if len(seen) < _MOST_OBJECTS:
                    queue.append(((*path, name), part))
            elif not isinstance(part, random.SystemRandom):
                found.append((*path, name))
    return found


def read_generators(game: Any, paths: list[Path]) -> dict[Path, Any]:
    """Return the state of the generator at each of `paths`, where there still is one."""
    states: dict[Path, Any] = {}
    for path in paths:
        match _follow(game, path):
            case np.random.Generator() as generator:
                states[path] = generator.bit_generator.state
            case np.random.RandomState() as generator:
                states[path] = generator.get_state(legacy=False)
            case random.Random() as generator:
                states[path] = generator.getstate()
            case torch.Generator() as generator:
                states[path] = generator.get_state().numpy()
    return states


def write_generators(game: Any, states: dict[Path, Any]) -> None:
    """Put back what `read_generators` returned."""
    for path, state in states.items():
        match _follow(game, path):
            case np.random.Generator() as generator:
                generator.bit_generator.state = state
            case np.random.RandomState() as generator:
                generator.set_state(state)
            case random.Random() as generator:
                generator.setstate(state)
            case torch.Generator() as generator:
                generator.set_state(torch.from_numpy(state))


def alike(first: Any, second: Any) -> bool:
    """Say whether two nests of arrays and plain values are equal. Other objects are not compared."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(alike(part, second[name]) for name, part in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(alike, first, second))
    if isinstance(first, int) and isinstance(second, int):
        return first == second  # A generator's state may not fit an array.
    if isinstance(first, np.ndarray | np.generic | int | float):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return True


def _parts(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, list | tuple):
        return enumerate(holder)
    return iter(_entries(holder).items())


def _entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return holder
    try:
        # Not `vars`, which a wrapper without a `__dict__` would pass on to what it wraps.
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}


def _follow(holder: Any, path: Path) -> Any:
    for name in path:
        if isinstance(holder, list | tuple):
            holder = holder[name] if isinstance(name, int) and name < len(holder) else None
        else:
            holder = _entries(holder).get(name)
    return holder
