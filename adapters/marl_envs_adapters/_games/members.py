"""Reads and writes what an object holds: its attributes and entries, and the globals and closure of its code."""

import dis
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from marl_envs.tracing.paths import cells_of, declared_slots

Path = tuple[Any, ...]
"""The way from a game to one of its parts, as names in `members`."""

ABSENT: Any = object()

_LIBRARIES = sys.stdlib_module_names | {
    *("gym", "gymnasium", "pettingzoo", "supersuit", "marl_envs", "marl_envs_adapters"),
    *("jax", "matplotlib", "mujoco", "numpy", "pandas", "pygame", "pyglet", "scipy", "tensordict", "torch"),
}
_NOT_PLAYED = ("render", "close")
_CALLED_BY_PYTHON = ("__call__", "__getitem__", "__iter__", "__next__")


def is_library(module: str | None) -> bool:
    """Say whether `module` is one whose classes and functions keep nothing of a game's."""
    return (module or "builtins").partition(".")[0] in _LIBRARIES


@lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that `code`, or code inside it, mentions."""
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in names_in(each))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@lru_cache(4096)
def assigned_in(code: CodeType) -> frozenset[str]:
    """Return the attributes, globals and closure variables that `code` assigns to."""
    stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in stores)


def members(holder: Any) -> Mapping[Any, Any]:
    """Return what `holder` holds, by name. The code of libraries holds nothing.

    >>> members(["a"]), list(members(partial(print, 1)))
    ({0: 'a'}, ['func', 'args', 'keywords'])
    """
    match holder:
        case dict():
            return holder
        case list() | tuple() | deque():
            return dict(enumerate(holder))
        case FunctionType():
            return {} if is_library(holder.__globals__.get("__name__")) else _variables(holder)
        case MethodType():
            return {"__self__": holder.__self__, "__func__": holder.__func__}
        case staticmethod() | classmethod():
            return {"__func__": holder.__func__}
        case property():
            return {"fget": holder.fget}
        case partial():
            return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
        case type():
            own = {} if is_library(holder.__module__) else vars(holder)
            played = (name for name in own if name in _CALLED_BY_PYTHON or not name.startswith(("__", *_NOT_PLAYED)))
            return {name: own[name] for name in played} | {"__bases__": holder.__bases__}
    found = {**attributes(holder), "__class__": type(holder)}
    for name in declared_slots(type(holder)):
        with suppress(AttributeError):
            found[name] = object.__getattribute__(holder, name)
    return found


def attributes(holder: Any) -> dict[str, Any]:
    """Return `vars(holder)`, which a wrapper without a `__dict__` would pass on to what it wraps."""
    try:
        found = object.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def follow(holder: Any, path: Path) -> Any:
    """Return the part of `holder` at `path`, or `ABSENT`."""
    for name in path:
        own = attributes(holder)
        holder = own[name] if name in own else members(holder).get(name, ABSENT)
    return holder


def put(holder: Any, name: Any, value: Any) -> None:
    """Set a member of `holder`, or with `ABSENT` remove it. Immutable holders stay as they are."""
    if isinstance(holder, FunctionType):
        if name in holder.__code__.co_freevars:
            cell = holder.__closure__[holder.__code__.co_freevars.index(name)]  # type: ignore[index]
            holder, name = cell, "cell_contents"
        else:
            *modules, name = name.split(".")
            holder = holder.__globals__
            for module in modules:
                holder = vars(holder[module])
    kind: Any = type(holder) if isinstance(holder, dict | list | deque | type) else object
    setter, remover = ("setitem", "delitem") if isinstance(holder, dict | list | deque) else ("setattr", "delattr")
    with suppress(AttributeError, LookupError, TypeError):
        if value is ABSENT:
            getattr(kind, f"__{remover}__")(holder, name)
        else:
            getattr(kind, f"__{setter}__")(holder, name, value)


def layers(game: Any) -> list[Any]:
    """Return `game` and each game that it wraps, from the outside in."""
    found: list[Any] = []
    while hasattr(game, "step") and not any(game is layer for layer in found):
        found.append(game)
        game = attributes(game).get("env", attributes(game).get("aec_env"))
    return found


def _variables(function: FunctionType) -> dict[str, Any]:
    """Return the closure of `function` and the globals that it names, those of other modules as "module.name"."""
    names = names_in(function.__code__)
    found: dict[str, Any] = {"__defaults__": function.__defaults__}
    scopes = [("", function.__globals__)]
    for prefix, scope in scopes:
        for name in filter(scope.__contains__, names):
            value = scope[name]
            if not isinstance(value, ModuleType):
                found[prefix + name] = value
            elif not is_library(value.__name__) and not any(vars(value) is other for _, other in scopes):
                scopes.append((f"{prefix}{name}.", vars(value)))
    return found | {name: cell.cell_contents for name, cell in cells_of(function).items()}
