"""Walks a simulator's objects, to find every place that holds a tensor or a Python value."""

import functools
import logging
import pathlib
import random
import re
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs.tracing.paths import PLAIN, Attributes, Items, Path, cells_of, declared_slots
from marl_envs_adapters.vmas.private import Sim

_KINDS: dict[str, Any] = {
    "plain": PLAIN,
    "tensor": Tensor,
    "array": np.ndarray,
    "set": set | frozenset,
    "generator": (torch.Generator, np.random.Generator, np.random.RandomState, random.Random),
    "fixed": (type, types.ModuleType, logging.Logger, pathlib.PurePath, re.Pattern),
    "tuple": tuple,
    "list": list | deque,
    "dict": dict,
    "function": types.FunctionType,
    "bound": types.MethodType | types.BuiltinFunctionType | functools.partial,
}
_LEAVES = frozenset({"plain", "tensor", "array", "set", "generator", "fixed"})
# These describe or draw the simulator, and play no part in an episode.
NOT_STATE = frozenset({"action_space", "observation_space", "viewer", "headless", "visible_display", "text_lines"})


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


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> str:
    """Return how values of a class are treated: a key of `_KINDS`, or "object"."""
    if str(cls.__module__).partition(".")[0] in ("marl_envs", "marl_envs_adapters") and not issubclass(cls, Tensor):
        return "fixed"  # a scenario may refer to the env that wraps it
    return next((kind for kind, bases in _KINDS.items() if issubclass(cls, bases)), "object")


kind_of: Callable[[type], str] = _kind_of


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


def walk(
    sim: Sim,
    names: Collection[str] | None = None,
    extra: Iterable[tuple[Path, Slot]] = (),
    extra_names: Collection[str] | None = None,
    skip: Collection[Path] = (),
) -> dict[Path, Slot]:
    """Return every slot that can be reached from the simulator, parents first, by paths that any process agrees on.

    The walk enters objects, lists, deques, dicts, closures, default arguments and tuples that are not plain, each once;
    the slots that hold those are returned too. With `names`, it follows only attributes of those names. Last it enters
    the `extra` slots, where it follows `extra_names` if those are given. It leaves out the roots' attributes in `skip`.
    """
    tops = roots(sim)
    labels = {id(top): name for name, top in tops.items()}
    seen = set(labels)
    slots: dict[Path, Slot] = {}
    queue = [entry for name, top in tops.items() for entry in _attributes((name,), top, names)]
    queue = [
        (path, slot) for path, slot in queue if path not in skip and (path[0] != "env" or path[1] not in NOT_STATE)
    ]
    for entries, follow in ((queue, names), (list(extra), names if extra_names is None else extra_names)):
        for path, slot in entries:  # grows as it goes
            value = slot.holder[slot.key]
            kind = kind_of(type(value))
            if kind not in _LEAVES and id(value) not in seen:
                if kind != "tuple":
                    seen.add(id(value))
                entries += _children(path, slot, value, kind, follow, labels)
        slots.update(entries)
    return slots


def _children(
    path: Path, slot: Slot, value: Any, kind: str, names: Collection[str] | None, labels: dict[int, str]
) -> Iterable[tuple[Path, Slot]]:
    if kind == "list":
        return [((*path, i), Slot(value, i, slot.owner)) for i in range(len(value))]
    if kind == "dict":
        return [((*path, _label(key, i, labels)), Slot(value, key, slot.owner)) for i, key in enumerate(value)]
    if kind == "tuple":
        items = Items(slot.holder, slot.key)
        return [] if is_plain(value) else [((*path, i), Slot(items, i, slot.owner)) for i in range(len(value))]
    if kind == "function":
        return [*cells(path, value), *defaults(path, value)]
    if kind == "bound":
        if isinstance(value, types.BuiltinFunctionType) and kind_of(type(value.__self__)) in ("plain", "fixed"):
            return []
        keys = ("func", "args", "keywords") if isinstance(value, functools.partial) else ("__self__",)
        return [((*path, key), Slot(Attributes(value), key, value)) for key in keys]
    return _attributes(path, value, names)


def _attributes(path: Path, owner: Any, names: Collection[str] | None) -> list[tuple[Path, Slot]]:
    holder = getattr(owner, "__dict__", {})
    found = [((*path, key), Slot(holder, key, owner)) for key in holder if names is None or key in names]
    for key in declared_slots(type(owner)):
        if (names is None or key in names) and hasattr(owner, key):
            found.append(((*path, key), Slot(Attributes(owner), key, owner)))
    return found


def cells(path: Path, function: types.FunctionType) -> Iterator[tuple[Path, Slot]]:
    """Yield the slots of a function's closure."""
    for name, cell in cells_of(function).items():
        yield (*path, name), Slot(Attributes(cell), "cell_contents", function)


def defaults(path: Path, function: types.FunctionType) -> Iterator[tuple[Path, Slot]]:
    """Yield the slots of a function's default arguments, if any of them can change."""
    if not is_plain(function.__defaults__):
        yield (*path, "__defaults__"), Slot(Attributes(function), "__defaults__", function)
    for name, value in (function.__kwdefaults__ or {}).items():
        if not is_plain(value):
            yield (*path, name), Slot(function.__kwdefaults__, name, function)


def _label(key: Any, position: int, labels: dict[int, str]) -> str | int:
    if isinstance(key, str):
        return key
    if isinstance(key, int | np.integer):
        return int(key)
    if isinstance(key, frozenset):
        return repr(sorted(map(repr, key)))
    return repr(key) if is_plain(key) else labels.get(id(key), f"#{position}")


def tensors(slots: dict[Path, Slot]) -> dict[Path, Tensor]:
    """Return the tensors that the slots hold now."""
    return {path: value for path, slot in slots.items() if isinstance(value := slot.get(), Tensor)}
