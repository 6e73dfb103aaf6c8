"""Collects the names that a step's Python code can reach, and refuses calls that no graph can repeat."""

import contextvars
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from marl_envs.objects.code import instructions, names
from marl_envs.objects.places import Path, Place, is_attribute, kind_of
from marl_envs.tracing.engine import Engine
from marl_envs.tracing.numbers import Numbers
from marl_envs.tracing.refusal import NotCompilable, module_at

# What these packages compute depends on their arguments alone, so neither their globals nor their classes are watched.
_PURE_PACKAGES = frozenset(
    {"torch", "numpy", "builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "typing"}
    | {"abc", "enum", "inspect", "contextlib", "warnings", "weakref", "importlib", "frozen_importlib", "types"}
    | {"typing_extensions", "marl_envs", "tensordict", "torchrl"}
)
_IMPURE_BUILTINS = {"print", "open", "input", "exec", "eval", "breakpoint", "globals", "fromfile"}
_PURE_OWNERS: tuple[type, ...] = (
    *(str, bytes, int, float, complex, range, slice, property, contextvars.ContextVar, types.GeneratorType),
    *(tuple, list, dict, set, frozenset, deque, type({}.keys()), types.MappingProxyType),
    *(torch.Tensor, np.ndarray, np.generic, np.ufunc),
)
_BY_ANY_NAME = frozenset(
    {"getattr", "setattr", "hasattr", "vars", "__dict__", "__getattribute__", "attrgetter", "copy", "deepcopy"}
)


def _is_pure(module: object) -> bool:
    return str(module).partition(".")[0].lstrip("_") in _PURE_PACKAGES


@functools.cache
def is_watched(module: str) -> bool:
    """Return whether the globals and the classes of a module may change, so that a guard has to check them."""
    return not (_is_pure(module) or module.startswith("marl_envs_adapters."))


@functools.lru_cache(maxsize=1024)
def _inherited_names(cls: type) -> frozenset[str]:
    """Return the attributes named by the methods that a user's class inherits from pure packages."""
    members = (member for base in cls.__mro__ if _is_pure(base.__module__) for member in vars(base).values())
    functions = (getattr(member, "fget", member) for member in members)
    return frozenset().union(*(names(each.__code__).attributes for each in functions if kind_of(each) == "function"))


class Scope:
    """All the code that the steps seen so far have run. An attribute that none of it names cannot affect the step."""

    def __init__(self, engine: Engine, numbers: Numbers | None = None) -> None:
        self.engine, self.numbers = engine, numbers or Numbers(torch.device("cpu"))
        self.codes: dict[types.CodeType, str] = {}
        self.namespaces: dict[types.CodeType, dict[str, Any]] = {}
        """The globals of each piece of code in a watched module."""
        self.attributes: set[str] = set()
        self.users_attributes: set[str] = set()
        """The attributes that code outside the pure packages names."""
        self._by_any_name = False
        self._seen: dict[int, types.CodeType] = {}  # This is asked on every call, and code is slow to hash.

    def add(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Add some code, whose globals are `namespace`."""
        if id(code) in self._seen:
            return
        self._seen[id(code)], module = code, str(namespace.get("__name__"))
        if module.startswith((f"{__package__}.", "marl_envs.objects.")):
            return
        self.codes[code], used = module, names(code)
        named = used.attributes | used.strings | {code.co_name}
        self.attributes |= named
        if not _is_pure(module):
            self.users_attributes |= named
        if is_watched(module):
            self.namespaces[code] = namespace
            by_any_name = not _BY_ANY_NAME.isdisjoint(used.globals | (named - {"copy"}))
            self._by_any_name |= by_any_name and not module.startswith(self.engine.packages)

    def foresee(self) -> None:
        """Add the engine's code that the code so far may call, such as that of a collision that has not happened."""
        functions: list[tuple[str, Any]] = []
        for module in self.engine.foreseen:
            for name, item in vars(sys.modules[module]).items():
                own = isinstance(item, type) and item.__module__ == module
                functions += vars(item).items() if own else [(name, item)]
        functions = [(name, getattr(item, "fget", getattr(item, "__func__", item))) for name, item in functions]
        known = 0
        while known < len(self.codes):
            known, named = len(self.codes), self.attributes.union(*(names(code).globals for code in self.namespaces))
            for name, function in functions:
                if name in named and isinstance(function, types.FunctionType) and not name.startswith("__"):
                    self.add(function.__code__, function.__globals__)

    def named(self, value: Any, inside: dict[Any, Place], everything: bool) -> dict[Any, Place]:
        """Return the places `inside` a value, without the attributes that the code cannot read."""
        cls: Any = type(value)
        is_namespace = kind_of(value) == "namespace"
        # A library reads only those attributes of a user's object that it has put there, and its tensors.
        inherited = self.attributes if is_namespace or _is_pure(cls.__module__) else _inherited_names(cls)

        def is_read(name: str, place: Place) -> bool:
            if everything or self._by_any_name:
                return name not in self.engine.unread and name != "_abc_impl" and not name.startswith("__")
            return name in self.attributes and (
                name in self.users_attributes or name in inherited or kind_of(place.get()) == "tensor"
            )

        return {
            label: place
            for label, place in inside.items()
            if not (is_namespace or (place.owner is value and is_attribute(place))) or is_read(place.key, place)
        }

    def globals_of(self, codes: Mapping[types.CodeType, dict[str, Any]]) -> dict[Path, Place]:
        """Return the globals that some of the code names, and the modules that it imports."""
        found: dict[Path, Place] = {}
        for code, namespace in codes.items():
            for name, _, level in names(code).references:
                holder, home = namespace if level is None else sys.modules, self.codes[code]
                while name in holder and found.setdefault((home, name), Place(holder, name)).holder is not holder:
                    home += "'"  # In a worker, each copy of a policy has its own globals, under the same name.
        return found

    def line_of(self, *wanted: object) -> str:
        """Return `file:line` for the first of `wanted` that any code names, preferring a user's code and a write."""
        for name in wanted:
            found = [
                (not self.engine.is_user_code(module), not each.opname.startswith("STORE"), code.co_filename, line)
                for code, module in self.codes.items()
                if not _is_pure(module) and name in names(code).mentioned.union(code.co_freevars)
                for each in instructions(code)
                if each.argval == name and each.positions and (line := each.positions.lineno)
            ]
            if found:
                return "{}:{}".format(*min(found, key=lambda each: each[:2])[2:])
        return ""


def vet(function: Any, frame: types.FrameType) -> None:
    """Refuse a call from `frame` to a function written in C, unless it is known to depend on its arguments alone."""
    owner, name = getattr(function, "__self__", None), function.__name__
    if isinstance(owner, _PURE_OWNERS):
        return
    if isinstance(owner, random.Random):
        raise NotCompilable("draws from Python's random generator")
    if isinstance(owner, torch.Generator):
        raise NotCompilable(f"calls {name}() on a torch generator")
    if not is_watched(module_at(frame)) and name != "open":
        return
    if owner is None or isinstance(owner, types.ModuleType):
        home = function.__module__ or getattr(owner, "__name__", "torch")
    else:
        home = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
    if not _is_pure(home) or name in _IMPURE_BUILTINS:
        raise NotCompilable(f"calls {home}.{name}(), which a graph cannot repeat".replace("builtins.", ""))
