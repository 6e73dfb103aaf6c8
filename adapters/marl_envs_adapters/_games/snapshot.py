"""A record of all that a game holds in Python, from which its objects can be put back in place."""

import enum
import io
import logging
import operator
import pathlib
import queue
import random
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs import rng
from marl_envs.tracing.paths import refill
from marl_envs_adapters._games.members import ABSENT, Path, is_library, layers, members, names_in, put
from marl_envs_adapters._games.quirks import is_bundled
from marl_envs_adapters._games.rewindable import Rewindable, is_opaque_iterator, rewindable
from marl_envs_adapters._games.streams import alike

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
NUMBERS = (int, float, np.number)

_CONSTANTS = (
    *(type(None), str, bytes, int, float, complex, range, slice, frozenset, np.generic, np.dtype, np.ufunc, enum.Enum),
    *(ModuleType, BuiltinFunctionType, pathlib.PurePath, logging.Logger, random.SystemRandom),
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition),
)
_CODE = (FunctionType, MethodType, staticmethod, classmethod, property, partial, type)
_MOST_OBJECTS, _MOST_ENTRIES, _MOST_BYTES = 2000, 300, 2**20
_PYTHON_CLASS = 1 << 9
_STATELESS = sys.stdlib_module_names | {"numpy", "pandas", "pygame", "scipy", "torch"}


class Slot(NamedTuple):
    """The member `name` of the object at `path`, or with None for `name`, the contents of that object."""

    path: Path
    name: Any


class Node(NamedTuple):
    """One object, a shallow copy of its contents, and whether other games can reach it too, through their code."""

    holder: Any
    contents: Any
    shared: bool


class Snapshot:
    """The objects that `game` and its code can reach, by path. Iterators among them are made rewindable."""

    def __init__(self, game: Any) -> None:
        self.nodes: dict[Path, Node] = {}
        self.complete = True
        """Whether the game's own objects are all in the record: none is native, very large or a bundled game."""
        self.reaches_native = False
        """Whether its code names a native simulator, which may keep a state of its own, as PyBullet does."""
        self.code: list[CodeType] = []
        """The game's functions, rendering and constructors apart."""
        waiting: deque[tuple[Path, Any, bool]] = deque([((), game, False)])
        seen = {id(game)}
        while waiting and len(self.nodes) < _MOST_OBJECTS:
            path, holder, shared = waiting.popleft()
            shared = shared or isinstance(holder, FunctionType | type)
            for name, part in self._record(path, holder, shared):
                if id(part) not in seen:
                    seen.add(id(part))
                    waiting.append(((*path, name), part, shared))
        self.complete &= not waiting
        self.names = {name for code in self.code for name in names_in(code)}
        """The globals and attributes that they mention."""

    def _record(self, path: Path, holder: Any, shared: bool) -> Iterator[tuple[Any, Any]]:
        """Add `holder`, and yield those of its members that can change."""
        contents = read_contents(holder)
        if contents is ABSENT and _is_open(holder):
            contents = dict(members(holder))
        if contents is ABSENT or isinstance(holder, io.IOBase) or _has_native_base(holder):
            self.complete &= shared
            self.reaches_native |= _is_foreign(type(holder))
        if contents is ABSENT:
            return
        self.nodes[path] = Node(holder, contents, shared)
        if isinstance(holder, FunctionType) and contents:
            self.code.append(holder.__code__)
        if isinstance(holder, list | deque | tuple | dict) and len(holder) > _MOST_ENTRIES:
            entry = next(iter(holder.values() if isinstance(holder, dict) else holder))
            self.complete &= shared or _is_constant(entry)
        elif isinstance(holder, list | deque) or (isinstance(contents, dict) and not isinstance(holder, GENERATORS)):
            for name, part in list(members(holder).items()):
                self.reaches_native |= isinstance(part, BuiltinFunctionType) and _is_foreign(part)
                if not _is_constant(part) and isinstance(name, str | int):
                    if is_opaque_iterator(part):
                        put(holder, name, part := rewindable(part))
                        contents[name] = part
                    yield name, part

    def changes(self, later: "Snapshot") -> Iterator[Slot]:
        """Yield the numbers, arrays, positions and queues that differ in `later`, in objects that outlast a reset."""
        for path, (holder, contents, _) in self.nodes.items():
            if (node := later.nodes.get(path)) is None:
                continue
            if node.holder is not holder:
                if type(holder) is type(node.holder) is list and _is_remainder(contents, node.contents):
                    yield Slot(path, None)
                continue
            if isinstance(holder, list | deque | set):
                if len(contents) != len(node.contents) or (
                    not isinstance(holder, set) and _is_reordered(contents, node.contents)
                ):
                    yield Slot(path, None)
                elif isinstance(holder, list) and len(contents) <= _MOST_ENTRIES:
                    yield from (Slot(path, i) for i, old in enumerate(contents) if _differs(old, node.contents[i]))
            elif isinstance(contents, dict) and not isinstance(holder, GENERATORS):
                if isinstance(holder, dict) and len(node.contents) < len(contents):
                    yield Slot(path, None)
                yield from (
                    Slot(path, name) for name, old in contents.items() if _differs(old, node.contents.get(name))
                )
            elif not alike(contents, node.contents):
                yield Slot(path, None)

    def restore_own(self, keep_logs: bool = False) -> None:
        """Put back every object that belongs to the game alone. A log is a list that has only grown."""
        for node in self.nodes.values():
            if not (node.shared or (keep_logs and _has_only_grown(node))):
                self.restore(node)

    def restore_all(self) -> None:
        """Put back the game's objects, and those of its classes and modules."""
        for node in self.nodes.values():
            self.restore(node)

    @staticmethod
    def restore(node: Node) -> None:
        """Put back one object's contents."""
        holder, contents, _ = node
        if isinstance(holder, dict):
            refill(holder, contents)
        elif not write_contents(holder, contents):
            now = members(holder)
            for name in {*now, *contents}:
                if now.get(name, ABSENT) is not (old := contents.get(name, ABSENT)):
                    put(holder, name, old)


def read_contents(holder: Any) -> Any:
    """Return a copy of the entries of a queue or array, the position of an iterator or file, or a generator's state."""
    match holder:
        case list() | deque() | set():
            return list(holder)
        case np.ndarray() if holder.nbytes <= _MOST_BYTES:
            return holder.copy()
        case torch.Tensor() if is_quantity(holder):
            return holder.clone()
        case Rewindable():
            return holder.position
        case io.IOBase():
            with suppress(OSError, ValueError):
                return ABSENT if holder.writable() else holder.tell()
    return rng.get_state(holder) if isinstance(holder, GENERATORS) and not rng.is_global(holder) else ABSENT


def write_contents(holder: Any, contents: Any) -> bool:
    """Put back what `read_contents` returned. Return False if `holder` is of none of its kinds."""
    match holder:
        case list() | deque() | set():
            refill(holder, contents)
        case np.ndarray():
            if holder.flags.writeable:
                holder[...] = contents
        case torch.Tensor():
            if not holder.equal(contents):
                holder.data.copy_(contents)
        case Rewindable() | io.IOBase():
            if read_contents(holder) != contents and not getattr(holder, "closed", False):
                holder.seek(contents)
        case _ if isinstance(holder, GENERATORS):
            rng.set_state(holder, contents)
        case _:
            return False
    return True


def is_quantity(value: Any) -> bool:
    """Say whether `value` is a number other than a bool, or a small array of numbers."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iuf" and value.nbytes <= _MOST_BYTES
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and value.is_cpu and not value.requires_grad
        return is_dense and value.nbytes <= _MOST_BYTES
    return isinstance(value, NUMBERS) and not isinstance(value, bool | enum.Enum)


def is_plain(value: Any) -> bool:
    """Say whether `value` is a quantity, a bool or a string."""
    return type(value) in (bool, str) or is_quantity(value)


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or (type(value) is tuple and all(map(_is_constant, value)))


def _is_open(holder: Any) -> bool:
    """Say whether the members of `holder` are worth reading."""
    if isinstance(holder, (dict, tuple, SimpleNamespace, queue.Queue, *_CODE)):
        return True
    module = type(holder).__module__ or ""
    foreign = is_library(module) and not module.startswith(("gym", "pettingzoo", "supersuit"))
    bundled_game = is_bundled(holder) and len(layers(holder)) == 1
    return not (foreign or bundled_game) and (hasattr(holder, "__slots__") or hasattr(holder, "__dict__"))


def _has_native_base(holder: Any) -> bool:
    known = (dict, tuple, list, deque, set, np.ndarray, torch.Tensor, SimpleNamespace, *GENERATORS, *_CODE)
    return not isinstance(holder, known) and not all(
        kind.__flags__ & _PYTHON_CLASS for kind in type(holder).__mro__[:-1]
    )


def _is_foreign(code: Any) -> bool:
    return (code.__module__ or "builtins").partition(".")[0] not in _STATELESS


def _has_only_grown(node: Node) -> bool:
    holder, old, _ = node
    return isinstance(holder, list) and len(holder) > len(old) and all(map(operator.is_, holder, old))


def _differs(old: Any, new: Any) -> bool:
    return (
        old is not new and is_plain(old) and is_plain(new) and (old != new if type(old) is str else not alike(old, new))
    )


def _is_reordered(old: list[Any], new: list[Any]) -> bool:
    before, after = list(map(id, old)), list(map(id, new))
    return before != after and sorted(before) == sorted(after)


def _is_remainder(old: list[Any], new: list[Any]) -> bool:
    """Say whether `new` is `old` with entries cut off one end, or with its first entry moved to the other."""
    before, after = list(map(id, old)), list(map(id, new))
    cut = len(before) - len(after)
    return (
        bool(after)
        and before != after
        and after in (before[cut:], before[: len(after)], before[1:] + before[:1])
        and cut >= 0
    )
