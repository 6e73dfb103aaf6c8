"""Collects the names that a step's Python code can reach, and refuses calls that no graph can repeat."""

import contextvars
import dis
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs.tracing.engine import Engine, module_of
from marl_envs.tracing.refusal import NotCompilable

# What these packages compute depends on their arguments alone, so neither their globals nor their classes are watched.
TRUSTED = frozenset(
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


def is_trusted(module: object) -> bool:
    return str(module).partition(".")[0].lstrip("_") in TRUSTED


class _Reach(NamedTuple):
    attributes: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _reach(code: types.CodeType) -> _Reach:
    listing = list(dis.get_instructions(code))
    names = {each.argval for each in listing if "ATTR" in each.opname or each.opname in ("LOAD_METHOD", "IMPORT_FROM")}
    strings = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    return _Reach(
        frozenset({*names, *strings, code.co_name}),
        frozenset(each.argval for each in listing if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))),
        frozenset(each.argval for each in listing if each.opname == "IMPORT_NAME"),
    )


@functools.lru_cache(maxsize=1024)
def inherited_attributes(kind: type) -> frozenset[str] | None:
    """Return the names in the methods that a user's class inherits from trusted packages; None for their own class."""
    if is_trusted(kind.__module__):
        return None
    members = (member for base in kind.__mro__ if is_trusted(base.__module__) for member in vars(base).values())
    functions = (getattr(member, "fget", member) for member in members)
    return frozenset(name for each in functions if type(each) is types.FunctionType for name in each.__code__.co_names)


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested(constant)


class Scope:
    """All the code that the steps seen so far have run. An attribute that none of it names cannot affect the step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.codes: dict[types.CodeType, str] = {}
        self.attributes: set[str] = set()
        self.users_attributes: set[str] = set()  # those that code outside the trusted packages names
        self.every_attribute = False
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        # Code whose globals are no imported module's, as in a worker, where each copy of a policy has its own.
        self.detached: dict[types.CodeType, tuple[list[dict[str, Any]], frozenset[str]]] = {}
        self._seen: dict[tuple[int, int], types.CodeType] = {}

    def enter(self, frame: types.FrameType) -> None:
        """Take in the code of a call that the step makes."""
        self.add(frame.f_code, frame.f_globals)

    def foresee(self) -> None:
        """Take in the code of the engine that the code so far may call, such as a collision not yet come about."""
        functions: list[tuple[str, Any]] = []
        for module in self.engine.foreseen:
            for name, item in vars(sys.modules[module]).items():
                own = isinstance(item, type) and item.__module__ == module
                functions += vars(item).items() if own else [(name, item)]
        functions = [(name, getattr(item, "fget", getattr(item, "__func__", item))) for name, item in functions]
        known = 0
        while known < len(self.codes):
            known, named = len(self.codes), self.attributes.union(*(names for _, names in self.globals.values()))
            for name, function in functions:
                if name in named and isinstance(function, types.FunctionType) and not name.startswith("__"):
                    self.add(function.__code__, function.__globals__)

    def add(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Take in some code, whose globals are `namespace`."""
        if (id(code), id(namespace)) in self._seen:
            return
        self._seen[id(code), id(namespace)] = code
        module = module_of(namespace)
        if module.startswith(f"{__package__}."):
            return
        reach = _reach(code)
        self.codes[code] = module
        self.attributes |= reach.attributes
        if is_trusted(module):
            return
        self.users_attributes |= reach.attributes
        if not module.startswith("marl_envs_adapters."):
            by_any_name = not _BY_ANY_NAME.isdisjoint(reach.globals | (reach.attributes - {"copy"}))
            self.every_attribute |= by_any_name and not module.startswith(self.engine.packages)
            if getattr(sys.modules.get(module[:-1]), "__dict__", None) is namespace:
                self.globals.setdefault(id(namespace), (namespace, set()))[1].update(reach.globals)
            else:
                self.detached.setdefault(code, ([], reach.globals))[0].append(namespace)
            for name in reach.imports:
                self.globals.setdefault(id(sys.modules), (sys.modules, set()))[1].update({name, name.partition(".")[0]})

    def line_of(self, *names: object) -> str:
        """Return `file:line` of code that names the first of `names` that any does: the user's, a store if any."""
        for name in names:
            found = [
                (
                    not self.engine.is_user_code(module),
                    not each.opname.startswith("STORE"),
                    f"{code.co_filename}:{line}",
                )
                for code, module in self.codes.items()
                if name in code.co_names + code.co_freevars and not is_trusted(module)
                for each in dis.get_instructions(code)
                if each.argval == name and each.positions and (line := each.positions.lineno)
            ]
            if found:
                return min(found, key=lambda each: each[:2])[2]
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
    caller = module_of(frame.f_globals)
    if (is_trusted(caller) or caller.startswith((f"{__package__}.", "marl_envs_adapters."))) and name != "open":
        return
    if owner is None or isinstance(owner, types.ModuleType):
        home = function.__module__ or getattr(owner, "__name__", "torch")
    else:
        home = function.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
    if not is_trusted(home) or name in _IMPURE_BUILTINS:
        raise NotCompilable(f"calls {home}.{name}(), which a graph cannot repeat".replace("builtins.", ""))


def numpy_position() -> Iterator[Any]:
    """Yield the state of NumPy's global generator, whose calls no profiler sees."""
    for part in np.random.get_state():
        yield part.tobytes() if isinstance(part, np.ndarray) else part
