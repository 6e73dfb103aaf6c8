"""Finding a simulator's state: every place in its objects that holds a tensor or a Python value."""

import enum
import functools
import logging
import random
import types
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs_adapters.vmas.private import Sim

Path = tuple[str | int, ...]

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.device, torch.dtype)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LEAVES = (*PLAIN, Tensor, np.ndarray, set, frozenset, *GENERATORS, type, types.ModuleType, logging.Logger)
# These describe or draw the simulator, and play no part in an episode.
_NOT_STATE = frozenset({"action_space", "observation_space", "viewer", "headless", "visible_display", "text_lines"})


class Slot(NamedTuple):
    """A place that holds a value: `holder[key]`. An attribute's holder is its object's `__dict__`.

    `owner` is the nearest object above the slot, past any lists, dicts and tuples.
    """

    holder: Any
    key: Any
    owner: Any

    def get(self) -> Any:
        return self.holder[self.key]

    def set(self, value: Any) -> None:
        self.holder[self.key] = value


class Attributes:
    """The holder of attributes that live outside a `__dict__`: those of `__slots__`, classes and closure cells."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getitem__(self, name: str) -> Any:
        return getattr(self.target, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.target, name, value)


class _Items:
    """The holder of a tuple's items. Setting one puts a new tuple in the old one's slot."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot

    def __getitem__(self, index: int) -> Any:
        return self.slot.get()[index]

    def __setitem__(self, index: int, value: Any) -> None:
        old = self.slot.get()
        if old[index] is not value:
            self.slot.set(getattr(type(old), "_make", type(old))((*old[:index], value, *old[index + 1 :])))


def is_plain(value: Any) -> bool:
    """Return whether `value` is immutable and compares by value: a number, a string, or a tuple of such."""
    return isinstance(value, PLAIN) or (isinstance(value, tuple | frozenset) and all(map(is_plain, value)))


def roots(sim: Sim) -> dict[str, Any]:
    """Return the objects that paths start from. Entities go by name, so a path outlives any change of references."""
    found = {"env": sim, "scenario": sim.scenario, "world": sim.world}
    counts: Counter[str] = Counter()
    for entity in sim.world.entities:
        counts[entity.name] += 1
        found[f"<{entity.name}>" + "'" * (counts[entity.name] - 1)] = entity
    return found


def walk(sim: Sim, names: Collection[str] | None = None, extra: Iterable[tuple[Path, Slot]] = ()) -> dict[Path, Slot]:
    """Return every slot that can be reached from the simulator, parents first, by paths that any process agrees on.

    The walk enters objects, lists, deques, dicts, closures and tuples that are not plain, each once; the slots that
    hold those are returned too. With `names`, it follows only attributes of those names. It also enters `extra` slots.
    """
    tops = roots(sim)
    seen = {id(top): name for name, top in tops.items()}
    labels = dict(seen)
    queue = deque(extra)
    for name, top in tops.items():
        queue.extend(_attributes((name,), top, names))
    slots: dict[Path, Slot] = {}
    while queue:
        path, slot = queue.popleft()
        if path[0] == "env" and path[1] in _NOT_STATE:
            continue
        slots[path] = slot
        value = slot.holder[slot.key]
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        if isinstance(value, tuple):
            if not is_plain(value):
                items = _Items(slot)
                queue.extend(((*path, i), Slot(items, i, slot.owner)) for i in range(len(value)))
            continue
        seen[id(value)] = ""
        if isinstance(value, list | deque):
            queue.extend(((*path, i), Slot(value, i, slot.owner)) for i in range(len(value)))
        elif isinstance(value, dict):
            queue.extend(((*path, _label(key, i, labels)), Slot(value, key, slot.owner)) for i, key in enumerate(value))
        elif isinstance(value, types.FunctionType):
            queue.extend(_cells(path, value))
        elif isinstance(value, types.MethodType):
            queue.append(((*path, "__self__"), Slot(Attributes(value), "__self__", value)))
        elif isinstance(value, functools.partial):
            queue.extend(((*path, key), Slot(Attributes(value), key, value)) for key in ("func", "args", "keywords"))
        else:
            queue.extend(_attributes(path, value, names))
    return slots


def _attributes(path: Path, owner: Any, names: Collection[str] | None) -> Iterator[tuple[Path, Slot]]:
    holder = getattr(owner, "__dict__", {})
    for key in holder:
        if names is None or key in names:
            yield (*path, key), Slot(holder, key, owner)
    for key in _declared_slots(type(owner)):
        if (names is None or key in names) and hasattr(owner, key):
            yield (*path, key), Slot(Attributes(owner), key, owner)


@functools.lru_cache(maxsize=256)
def _declared_slots(cls: type) -> list[str]:
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _cells(path: Path, function: types.FunctionType) -> Iterator[tuple[Path, Slot]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # an empty cell raises when read
            yield (*path, name), Slot(Attributes(cell), "cell_contents", function)


def _label(key: Any, position: int, labels: dict[int, str]) -> str | int:
    if type(key) in (str, int):
        return key  # type: ignore[no-any-return]
    if isinstance(key, frozenset):
        return repr(sorted(map(repr, key)))
    return repr(key) if is_plain(key) else labels.get(id(key), f"#{position}")


def tensors(slots: dict[Path, Slot]) -> dict[Path, Tensor]:
    """Return the tensors that the slots hold now."""
    return {path: value for path, slot in slots.items() if isinstance(value := slot.get(), Tensor)}


def show(path: Path) -> str:
    """Spell a path for a message, such as `scenario.goals[0]`."""
    return str(path[0]) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path[1:])
