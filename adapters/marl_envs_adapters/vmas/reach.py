"""Reads from a scenario's code what it can touch: attribute names, module globals and class attributes.

It errs on the side of too much: a name stands for every attribute and method of that name, on any object.
"""

import argparse
import functools
import importlib.metadata
import os
import re
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from marl_envs.tracing.paths import Attributes, Path
from marl_envs_adapters.vmas.state import Slot, cells, defaults, kind_of

RESET_HOOKS = ("env_reset_world_at", "observation", "info")
STEP_HOOKS = (
    *("env_process_action", "pre_step", "step", "post_step"),
    *("reward", "observation", "info", "done", "agent_done"),
)
_BY_COMPUTED_NAME = frozenset({"getattr", "setattr", "vars", "__dict__", "__getattribute__", "attrgetter", "eval"})
_WRAPPERS = (property, functools.cached_property, staticmethod, classmethod, types.MethodType, functools.partial)
# Instances of these packages' classes keep their settings in tensors, or in attributes that the scenario names.
_UNDERSTOOD = frozenset({"vmas", "torch", "abc", "typing"})
_SIMPLE = (object, slice, type(...), types.SimpleNamespace, argparse.Namespace, np.ufunc, type(np.mean))
_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    *("torch", "numpy", "scipy", "sympy", "tensordict", "torchrl", "matplotlib", "pyglet", "gym", "gymnasium"),
    *("typing_extensions", "marl_envs", "marl_envs_adapters"),
}
MAX_VISITS = 50_000  # values looked at; a bundled scenario takes under 2,000


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the top-level modules that the distributions installed in `folder` have put there."""
    records = (each.read_text("RECORD") or "" for each in importlib.metadata.distributions(path=[folder]))
    return frozenset(name for record in records for name in re.findall(r"^\w+(?=[/.])", record, re.MULTILINE))


def _is_library(package: str) -> bool:
    """Return whether a top-level module is a well-known library, or part of an installed distribution."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in _LIBRARIES or not isinstance(file, str):
        return package in _LIBRARIES
    folder = os.path.dirname(file)
    return package in _installed_in(os.path.dirname(folder) if os.path.basename(folder) == package else folder)


def _in_simulator(module: object) -> bool:
    return f"{module}.".startswith("vmas.simulator.")


@functools.lru_cache(maxsize=4096)
def _words(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names and the string constants in some code, with those of the functions that it defines."""
    names, strings = set(code.co_names), set()
    constants = list(code.co_consts)
    for constant in constants:
        if isinstance(constant, str) and constant.isidentifier():
            strings.add(constant)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, types.CodeType):
            names |= _words(constant)[0]
            strings |= _words(constant)[1]
    return frozenset(names), frozenset(strings)


def _functions(member: Any) -> Iterator[types.FunctionType]:
    """Yield the Python functions behind a method, property or partial."""
    if isinstance(member, types.FunctionType):
        yield member
    elif isinstance(member, _WRAPPERS):
        for name in ("fget", "fset", "__func__", "func"):
            yield from _functions(getattr(member, name, None))


class Reach:
    """Everything that the scenario's `hooks` can get at, given the `values` that hang off it, by path.

    `names` holds the attribute names, and `follow` is `names`, or None if some code looks attributes up by a computed
    name. `outside` holds the slots beyond the simulator's objects: globals, class attributes and methods' closures.
    `user_names` leaves out the names that only VMAS's engine uses. `complete` is False if there was too much to read.
    """

    def __init__(self, scenario: Any, values: Iterable[tuple[Path, Any]], hooks: Iterable[str]) -> None:
        # The packages that the scenario's classes come from are read even if they are installed.
        self._packages = {str(cls.__module__).partition(".")[0] for cls in type(scenario).__mro__} - _LIBRARIES
        self.user_names: set[str] = set(hooks)
        self.names: set[str] = set()
        self.keywords: set[str] = set()
        self.outside: list[tuple[Path, Slot]] = []
        self._computed = False
        self._seen: set[int] = set()
        self._waiting: dict[str, list[tuple[Path | None, Slot | None, Any]]] = defaultdict(list)
        self._todo: list[tuple[Path | None, Slot | None, Any]] = []
        self._add_class(type(scenario))
        for path, value in values:
            if kind_of(type(value)) in ("function", "bound"):
                for part in path:
                    self._offer(str(part), None, None, value)
            elif kind_of(type(value)) == "object" and path != ("env",):
                self._add_class(type(value))
        self._add_names(hooks)
        for _ in range(MAX_VISITS):
            if not self._todo:
                break
            self._visit(*self._todo.pop())
        self.complete = not self._todo
        self.outside = sorted(dict(self.outside).items(), key=lambda entry: str(entry[0]))
        self.follow = self.names if self.complete and not self._computed else None

    def _is_read(self, module: object) -> bool:
        """Return whether a module is the scenario's, VMAS's or the user's, rather than a library's."""
        package = str(module).partition(".")[0]
        return package in self._packages or not _is_library(package)

    def is_foreign(self, cls: type) -> bool:
        """Return whether instances may keep state that only a library's code, which we do not read, gets at."""
        for base in () if issubclass(cls, np.dtype) else cls.__mro__:
            module = str(base.__module__)
            if base in _SIMPLE or module.partition(".")[0] in _UNDERSTOOD:
                continue
            if not self._is_read(module):
                return True
        return False

    def _first_sight(self, value: Any) -> bool:
        new = id(value) not in self._seen
        self._seen.add(id(value))
        return new

    def _offer(self, name: str, path: Path | None, slot: Slot | None, value: Any) -> None:
        (self._todo if name in self.names else self._waiting[name]).append((path, slot, value))

    def _add_names(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self.names):
            self.names.add(name)
            self._todo += self._waiting.pop(name, [])

    def _add_class(self, cls: type) -> None:
        for base in filter(self._first_sight, cls.__mro__):
            made = base.__module__ == "abc" and base.__name__ != "ABC"  # a scenario class that was made by type(...)
            if not (made or self._is_read(base.__module__)):
                continue
            for name, member in vars(base).items():
                if name.startswith("__") and name.endswith("__"):
                    if name != "__init__" and isinstance(member, types.FunctionType):
                        self._todo.append((None, None, member))
                    continue
                settable = isinstance(member, types.FunctionType) or not hasattr(member, "__get__")
                keep = settable and not _in_simulator(base.__module__)
                slot = Slot(Attributes(base), name, base) if keep else None
                self._offer(name, ("class", base.__qualname__, name), slot, member)

    def _visit(self, path: Path | None, slot: Slot | None, value: Any) -> None:
        if path is not None and slot is not None:
            self.outside.append((path, slot))
        kind = kind_of(type(value))
        for function in filter(self._first_sight, _functions(value)):
            self._read(function)
        if isinstance(value, type):
            self._add_class(value)
            if not _in_simulator(value.__module__):  # whose constructors read nothing but arguments
                self._todo += [(None, None, vars(base).get("__init__")) for base in value.__mro__[:-1]]
        elif isinstance(value, types.ModuleType):
            if vars(value).get("__file__") and self._is_read(value.__name__) and not _in_simulator(value.__name__):
                self._add_members(value, vars(value), ("global", value.__name__))
        elif kind == "object":
            self._add_class(type(value))
            self._add_members(value, getattr(value, "__dict__", {}), None)
        elif kind in ("list", "tuple", "dict") and self._first_sight(value):
            items = value.values() if kind == "dict" else value
            self._todo += [(None, None, item) for item in items if callable(item)]

    def _add_members(self, owner: Any, members: Any, prefix: Path | None) -> None:
        if self._first_sight(owner):
            for name, member in members.items():
                self._offer(name, prefix and (*prefix, name), Slot(members, name, owner), member)

    def _read(self, function: types.FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        if not self._is_read(module):
            self._todo += [(None, None, wrapped) for wrapped in _functions(getattr(function, "__wrapped__", None))]
            return
        names, strings = _words(code)
        self._add_names(names | strings)
        in_simulator = _in_simulator(module)
        if not in_simulator:
            self.user_names |= names | strings
            self._computed |= not names.isdisjoint(_BY_COMPUTED_NAME)
            self.keywords |= set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            if "kwargs" in code.co_varnames:
                self.keywords |= strings
        found = list(cells(("closure", function.__qualname__), function))
        for _, slot in defaults((), function):
            given = slot.get() if slot.key == "__defaults__" else [slot.get()]
            self._todo += [(None, None, value) for value in given]
        for name in sorted(names & function.__globals__.keys()):
            found.append((("global", function.__module__ or "", name), Slot(function.__globals__, name, function)))
        self._todo += [(path, None if in_simulator else slot, slot.get()) for path, slot in found]
