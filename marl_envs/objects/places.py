"""The places in Python objects that hold values, and a walk over them."""

import contextlib
import enum
import functools
import itertools
import logging
import pathlib
import random
import re
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs.objects.generators import GENERATORS

Path = tuple[Any, ...]
"""The name of a root, and then the label of each part on the way to a place."""

ABSENT: Any = object()
"""The value of a place that has been removed, or not yet made."""

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.device, torch.dtype)

# The attributes through which each kind of wrapper holds a function and its arguments.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_KINDS: dict[str, Any] = {
    "plain": PLAIN,
    "tensor": torch.Tensor,
    "array": np.ndarray,
    "fixed": (
        *(logging.Logger, pathlib.PurePath, re.Pattern, random.SystemRandom, slice, types.EllipsisType),
        *(np.dtype, np.ufunc, types.CodeType),
        threading.Condition,  # Restoring one would lose the threads that wait on it.
    ),
    "generator": GENERATORS,
    "namespace": (type, types.ModuleType),
    "tuple": tuple,
    "set": (set, frozenset),
    "list": (list, deque),
    "dict": (dict, types.MappingProxyType),
    "function": types.FunctionType,
    "wrapper": tuple(_WRAPPERS),
}
_IN_TABLES = frozenset({"plain", "tensor", "array", "tuple", "set", "list", "dict"})
_WITHOUT_PARTS = frozenset({"plain", "tensor", "fixed", "generator", "namespace"})


class Attributes:
    """The holder of attributes that live outside a `__dict__`: those of `__slots__`, classes and closure cells."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getitem__(self, name: str) -> Any:
        # A class would bind its descriptors, and so give a new object each time.
        return vars(self.target)[name] if isinstance(self.target, type) else getattr(self.target, name)

    def __setitem__(self, name: str, value: Any) -> None:
        (setattr if isinstance(self.target, type) else object.__setattr__)(self.target, name, value)

    def __delitem__(self, name: str) -> None:
        (delattr if isinstance(self.target, type) else object.__delattr__)(self.target, name)


class Items:
    """The holder of the items of the tuple in `holder[key]`. Setting one puts a new tuple there."""

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    def __getitem__(self, index: int) -> Any:
        return self.holder[self.key][index]

    def __setitem__(self, index: int, value: Any) -> None:
        old = self.holder[self.key]
        if old[index] is not value:
            self.holder[self.key] = getattr(type(old), "_make", type(old))((*old[:index], value, *old[index + 1 :]))


class Place(NamedTuple):
    """Where a value is kept: `holder[key]`. An attribute's holder is its object's `__dict__`.

    `owner` is the nearest object, function, class or module above the place, past any lists, dicts and tuples.
    """

    holder: Any
    key: Any
    owner: Any = None

    @classmethod
    def of(cls, value: Any) -> "Place":
        """Return a new place that holds `value`, from which a walk can start."""
        return cls([value], 0)

    def get(self) -> Any:
        """Return the value, or `ABSENT` if it has been removed."""
        if type(holder := self.holder) is dict:
            return holder.get(self.key, ABSENT)
        try:
            if isinstance(self.holder, dict) and self.key not in self.holder:  # A defaultdict would add the key.
                return ABSENT
            return self.holder[self.key]
        except (LookupError, AttributeError, TypeError, ValueError):
            return ABSENT

    def set(self, value: Any) -> None:
        """Put `value` there, or remove the place if it is `ABSENT`."""
        if value is not ABSENT:
            self.holder[self.key] = value
        elif self.get() is not ABSENT:
            del self.holder[self.key]


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: type) -> str:
    return next((kind for kind, bases in _KINDS.items() if issubclass(cls, bases)), "object")


def kind_of(value: Any) -> str:
    """Return how `value` holds its state: a key of `_KINDS`, or "object". A proxy is not asked for its class."""
    return _kind_of(type(value))  # type: ignore[arg-type]


def is_plain(value: Any) -> bool:
    """Say whether `value` is immutable and compares by value: a number, a string, or a tuple of such."""
    kind = type(value)
    return issubclass(kind, PLAIN) or (issubclass(kind, tuple | frozenset) and all(map(is_plain, value)))


@functools.lru_cache(maxsize=1024)
def is_transparent(cls: type) -> bool:
    """Say whether instances keep all their state in attributes, as they do if every base is written in Python.

    >>> import itertools, queue
    >>> is_transparent(queue.Queue), is_transparent(queue.SimpleQueue), is_transparent(itertools.count)
    (True, False, False)
    """
    return all(
        base is types.SimpleNamespace
        or base.__module__ == "typing"
        or (
            not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
            and ("__dict__" in vars(base) or "__slots__" in vars(base) or _adds_nothing_native(base))
        )
        for base in cls.__mro__[:-1]
    )


def _adds_nothing_native(cls: type) -> bool:
    """Say whether `cls` is a Python subclass of a class that has a `__dict__` already."""
    native = (types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType)
    return "__module__" in vars(cls) and not any(
        isinstance(member, native) and member.__objclass__ is cls and name != "__weakref__"
        for name, member in vars(cls).items()
    )


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's own `__dict__`, where `vars` may give that of an object that it wraps."""
    try:
        found = vars(value) if issubclass(type(value), threading.local) else object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


@functools.lru_cache(maxsize=1024)
def declared_slots(cls: type) -> tuple[str, ...]:
    """Return the attributes that a class keeps in `__slots__`."""
    members = (member for base in cls.__mro__ if vars(base).get("__slots__") for member in vars(base).items())
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """Return the cells of a function's closure by name, but for those that are not bound yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != types.CellType()}


def parts(
    place: Place, names: Collection[str] | None = None, labels: Mapping[int, str] | None = None
) -> dict[Any, Place]:
    """Return the places inside the value at `place`, by label. Classes and modules have none; see `code.members`.

    An item's label is its index or its key. A key that is no string or integer is spelt as text, or by the entry
    for its `id` in `labels`. With `names`, only the attributes of those names are returned.

    >>> list(parts(Place.of({"a": 1, (0, 1): 2}))), list(parts(Place.of(functools.partial(print, 1))))
    (['a', '(0, 1)'], ['func', 'args', 'keywords'])
    """
    value, owner = place.get(), place.owner
    kind = kind_of(value)
    found: dict[Any, Place] = {}
    if kind in _WITHOUT_PARTS:
        return found
    if kind == "array":
        return {i: Place(value.flat, i, owner) for i in range(value.size)} if value.dtype == object else found
    if kind == "wrapper":
        held = next(held for cls, held in _WRAPPERS.items() if isinstance(value, cls))
        return {name: Place(Attributes(value), name, value) for name in held}
    if kind == "dict":
        found = {_label(key, i, labels or {}): Place(value, key, owner) for i, key in enumerate(list(value))}
    elif kind in ("list", "tuple", "set"):
        holder = value if kind == "list" else Items(place.holder, place.key) if kind == "tuple" else tuple(value)
        found = {i: Place(holder, i, owner) for i in range(len(value))}
    elif kind == "function":
        found = {name: Place(Attributes(cell), "cell_contents", value) for name, cell in cells_of(value).items()}
        defaults = (name for name in ("__defaults__", "__kwdefaults__") if getattr(value, name))
        found |= {name: Place(Attributes(value), name, value) for name in defaults}
    elif issubclass(type(value), weakref.ref):
        found = {"target": Place((value(),), 0, value)}
    own = attributes(value)
    # A walk makes many places, and `tuple.__new__` takes half the time of `Place(...)`.
    named = {name: tuple.__new__(Place, (own, name, value)) for name in list(own) if names is None or name in names}
    found = found | named | found if found else named
    for name in declared_slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # The slot is empty.
            object.__getattribute__(value, name)
            if names is None or name in names:
                found.setdefault(name, Place(Attributes(value), name, value))
    return found


def _label(key: Any, position: int, labels: Mapping[int, str]) -> str | int:
    if isinstance(key, str):
        return key
    if isinstance(key, int | np.integer):
        return int(key)
    if isinstance(key, frozenset) and is_plain(key):
        return repr(sorted(map(repr, key)))
    return repr(key) if is_plain(key) else labels.get(id(key), f"#{position}")


def is_attribute(place: Place) -> bool:
    """Say whether `place` is an attribute of an object, rather than an item, a variable or an argument."""
    owner = place.owner
    in_slot = type(place.holder) is Attributes and place.holder.target is owner and kind_of(owner) == "object"
    return in_slot or (owner is not None and place.holder is attributes(owner))


Enter = Callable[[Path, Place], bool]


def walk(
    roots: Iterable[tuple[Path, Place]],
    enter: Enter | None = None,
    names: Collection[str] | None = None,
    labels: Mapping[int, str] | None = None,
) -> dict[Path, Place]:
    """Return `roots` and every place below them, by path, nearest first.

    The walk looks inside each object once, at the first place for which `enter` is true. See `parts` for the rest.
    A place may be gone by the time it is read, as when the garbage collector empties an entry of a weak dict.

    >>> list(walk([(("game",), Place.of({"levels": [1, 2]}))]))
    [('game',), ('game', 'levels'), ('game', 'levels', 0), ('game', 'levels', 1)]
    """
    found, seen = list(roots), dict[int, Any]()
    for path, place in found:  # The list grows as it is read.
        try:
            kind = _kind_of(type(value := place.holder[place.key]))  # type: ignore[arg-type]
        except (LookupError, AttributeError):
            continue
        if kind in _WITHOUT_PARTS or id(value) in seen or (kind == "tuple" and is_plain(value)):
            continue
        if enter is None or enter(path, place):
            if kind != "tuple":  # A tuple's items are replaced through the place that holds it.
                seen[id(value)] = value
            found += [((*path, label), part) for label, part in parts(place, names, labels).items()]
    return dict(found)


def search(roots: Iterable[tuple[Path, Place]], inside: Callable[[Path, Place], dict[Any, Place]]) -> dict[Path, Place]:
    """Walk as `walk` does, but let the caller say which places lie `inside` each one."""
    found = list(roots)
    for path, place in found:
        found += [((*path, label), part) for label, part in inside(path, place).items()]
    return dict(found)


def inside_table(value: Any) -> list[Any] | None:
    """Return all the lists, dicts, sets and arrays in a nest of those and of plain values, or None if it holds more.

    This makes no places, so it is much quicker than a walk over a large table.

    >>> inside_table({"a": ([1], 2)}), inside_table([print])
    ([{'a': ([1], 2)}, [1]], None)
    """
    found, level = dict[int, Any](), [value]
    while level:
        kinds = {cls: _kind_of(cls) for cls in set(map(type, level))}
        if torch.nn.Parameter in kinds or not _IN_TABLES.issuperset(kinds.values()):
            return None
        level = [each for each in level if kinds[type(each)] != "plain" and id(each) not in found]
        found |= {id(each): each for each in level if kinds[type(each)] != "tuple"}
        nests = (each for each in level if kinds[type(each)] not in ("tensor", "array"))
        level = list(itertools.chain.from_iterable(each.values() if isinstance(each, dict) else each for each in nests))
    return list(found.values())


def refill(container: Any, content: Any) -> None:
    """Make a list, deque, set or dict hold the very objects in `content`. It is emptied only if its keys differ."""
    if len(container) != len(content) or not all(map(is_, container, content)):
        container.clear()
        container.update(content) if isinstance(container, dict | set) else container.extend(content)
    elif isinstance(container, dict):
        for key, value in content.items():
            if container[key] is not value:
                container[key] = value


def show(path: Path) -> str:
    """Spell a path for a message, such as `scenario.goals[0]`."""
    return str(path[0]) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path[1:])
