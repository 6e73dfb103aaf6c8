"""Refuses a game whose action space shrinks during a run, as actions drawn from the spec would fall outside it."""

import dis
import inspect
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from marl_envs_adapters._games.conventions import declared_space
from marl_envs_adapters._games.members import assigned_in, attributes, is_library, layers, names_in
from marl_envs_adapters._games.quirks import is_bundled
from marl_envs_adapters._games.spaces import Field, Tree, fields, parse

_SPACES = {"action_space", "action_spaces"}
_RANGES = {"low", "high", "nvec"}
_CONSTRUCTORS = {"gymnasium", "gym", "spaces", "Box", "Discrete", "MultiDiscrete", "MultiBinary", "np", "float32"}


class ActionSpaceCheck:
    """Call it with the agents who are to act. `spaces` holds the action spaces that the specs were made from."""

    def __init__(self, game: Any, spaces: Mapping[Any, Tree], name: str) -> None:
        self._game, self._spaces, self._name = game, spaces, name
        self._accepted: dict[Any, Any] = {}

    def __call__(self, agents: Iterable[Any]) -> None:
        if _is_constant(getattr(getattr(self._game, "action_space", None), "__func__", None)):
            return  # To build a space takes longer than an agent's share of a step.
        for agent in agents:
            space = declared_space(self._game, "action", agent)
            if (ranges := _ranges(space)) != self._accepted.get(agent):
                self._require_room(agent, space)
                self._accepted[agent] = ranges

    def _require_room(self, agent: Any, space: Any) -> None:
        what = f"In {self._name}, the action space of {agent!r}"
        old, new = fields(self._spaces[agent]), fields(parse(space, what))
        if not (old.keys() == new.keys() and all(_holds(new[key], field) for key, field in old.items())):
            raise ValueError(
                f"{what} has changed to {space}, which lacks actions that its spec allows. Specs are fixed for a run: "
                "keep the widest action_space, and scale or clip inside the game, or give an action_mask."
            )


def may_change_in_a_step(simulator: Any, reached: Collection[CodeType]) -> bool:
    """Say whether the game, its wrappers or the code `reached` from them mention what its action space is made from."""
    assigned = {name for each in reached for name in assigned_in(each)}
    for layer in layers(simulator):
        if is_bundled(layer):
            continue
        code = {
            name: function
            for kind in reversed(type(layer).__mro__)
            if not is_library(kind.__module__)
            for name, member in vars(kind).items()
            if isinstance(function := inspect.unwrap(getattr(member, "fget", member)), FunctionType)
        }
        sources = set(_SPACES)
        for function in (code[name] for name in _SPACES & code.keys()):
            for name in set(_mentions(function.__code__)) - _SPACES:
                value = attributes(layer).get(name, function.__globals__.get(name, ModuleType))
                if name in code or (name in attributes(layer) and _holds_state(value)):
                    return True
                if name in assigned or hasattr(type(layer), name) or not isinstance(value, type | ModuleType):
                    sources.add(name)
        others = {*reached, *(function.__code__ for function in code.values())}
        others -= {code[name].__code__ for name in code.keys() & {*_SPACES, "__init__", "observation_space"}}
        if any(not (sources | _RANGES).isdisjoint(_mentions(each)) for each in others if each.co_name not in _SPACES):
            return True
    return False


@lru_cache(256)
def _is_constant(method: object) -> bool:
    """Say whether an `action_space` method builds its space from literals and the agent's name alone."""
    if not isinstance(method, FunctionType) or method.__closure__ or (code := method.__code__).co_argcount != 2:
        return False
    used = (method.__globals__[name] for name in code.co_names if name in method.__globals__)
    locals_used = {
        name for each in dis.get_instructions(code) if each.opcode in dis.haslocal for name in np.ravel(each.argval)
    }
    return (
        _CONSTRUCTORS.issuperset(code.co_names)
        and all(
            isinstance(each, ModuleType | type) and is_library(getattr(each, "__module__", each.__name__))
            for each in used
        )
        and locals_used <= {code.co_varnames[1]}
        and not code.co_cellvars
        and not any(isinstance(each, CodeType) for each in code.co_consts)
    )


def _mentions(code: CodeType) -> tuple[str, ...]:
    """Return the names in `code`, also those that it gives to `getattr` or `setattr`."""
    return *names_in(code), *(each for each in code.co_consts if isinstance(each, str))


def _holds_state(value: Any) -> bool:
    """Say whether `value` is an object of the game's own, which may change behind any name."""
    return not is_library(type(value).__module__) or isinstance(value, FunctionType)


def _ranges(space: Any) -> Any:
    """Return a cheap stand-in for `space` that differs whenever its ranges do."""
    own = getattr(space, "__dict__", {})
    if "start" in own and "n" in own:
        return int(own["n"]), int(own["start"])
    if isinstance(parts := own.get("spaces", space), dict | list | tuple):
        return [_ranges(part) for part in (parts.values() if isinstance(parts, dict) else parts)]
    return [np.asarray(own[name]).tobytes() for name in ("low", "high", "n", "nvec", "start") if name in own]


def _holds(new: Field, old: Field) -> bool:
    alike = (new.kind, new.shape) == (old.kind, old.shape)
    return alike and bool((new.low <= old.low).all() and (new.high >= old.high).all())
