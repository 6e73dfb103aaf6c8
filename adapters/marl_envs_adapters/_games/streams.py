"""A game's own random stream: where its generators are, and their states as an episode begins."""

from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from marl_envs import rng
from marl_envs_adapters._games.members import Path, attributes

_LEAVES = (str, bytes, int, float, np.ndarray, np.generic, torch.Tensor, type, ModuleType, FunctionType)
_MOST_OBJECTS = 20_000


def find_generators(game: Any) -> list[Path]:
    """Return the shortest path to each generator of NumPy, Python or torch that `game` holds.

    >>> import random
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
            if _is_own_generator(part):
                found.append((*path, name))
            elif len(seen) < _MOST_OBJECTS:
                queue.append(((*path, name), part))
    return found


def read_generators(game: Any, paths: list[Path]) -> dict[Path, Any]:
    """Return the state of the generator at each of `paths`, where there still is one."""
    return {path: rng.get_state(part) for path in paths if _is_own_generator(part := _follow(game, path))}


def write_generators(game: Any, states: dict[Path, Any]) -> None:
    """Put back what `read_generators` returned."""
    for path, state in states.items():
        if _is_own_generator(part := _follow(game, path)):
            rng.set_state(part, state)


def alike(first: Any, second: Any) -> bool:
    """Say whether two nests of arrays and plain values are equal. Other objects are not compared."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(alike(part, second[name]) for name, part in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(alike, first, second))
    if isinstance(first, int) and isinstance(second, int):
        return first == second  # A generator's state may not fit an array.
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, np.ndarray | np.generic | int | float):
        return np.asarray(first).tobytes() == np.asarray(second).tobytes()
    return True


def _is_own_generator(value: object) -> bool:
    # A game may hold a global one, as SciPy's distributions do. To rewind that would be to rewind the caller's.
    return rng.is_generator(value) and not rng.is_global(value)


def _parts(holder: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(holder) if isinstance(holder, list | tuple) else _entries(holder).items()


def _entries(holder: Any) -> dict[Any, Any]:
    return holder if isinstance(holder, dict) else attributes(holder)


def _follow(holder: Any, path: Path) -> Any:
    for name in path:
        if isinstance(holder, list | tuple):
            holder = holder[name] if isinstance(name, int) and name < len(holder) else None
        else:
            holder = _entries(holder).get(name)
    return holder
