"""Refuses a game whose action space shrinks during a run, as actions drawn from the spec would fall outside it."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np

from marl_envs.objects.code import is_library, module_of, names
from marl_envs.objects.places import kind_of
from marl_envs_adapters._games.conventions import declared_space
from marl_envs_adapters._games.holdings import Holdings
from marl_envs_adapters._games.spaces import Field, Tree, fields, parse

_SPACES = {"action_space", "action_spaces"}
_RANGES = {"low", "high", "nvec"}


class ActionSpaceCheck:
    """Call it with the agents that are to act, to check their action spaces against the `spaces` of the specs."""

    def __init__(self, game: Any, spaces: Mapping[Any, Tree], name: str) -> None:
        self._game, self._spaces, self._name = game, spaces, name
        self._accepted: dict[Any, Any] = {}

    def __call__(self, agents: Iterable[Any]) -> None:
        if _is_constant(getattr(getattr(self._game, "action_space", None), "__func__", None)):
            return  # Building a space takes longer than an agent's share of a step.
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


def may_change_in_a_step(holdings: Holdings) -> bool:
    """Say whether the game's code mentions its action space, or anything from which that space is made."""
    code = [(function.__name__, names(function.__code__).mentioned) for function in holdings.functions]
    read = set[str]().union(*(mentioned for name, mentioned in code if name in _SPACES)) - _SPACES
    inputs = [(path[-1], place.get()) for path, place in holdings.places.items() if path and path[-1] in read]
    inputs = [(name, value) for name, value in inputs if kind_of(value) != "namespace"]
    # A helper or an object of the game's own may change the space behind any name.
    if any(kind_of(value) in ("function", "wrapper") or not is_library(type(value).__module__) for _, value in inputs):
        return True
    sources = _SPACES | _RANGES | (read & holdings.assigned) | {name for name, _ in inputs}
    return any(
        sources & mentioned for name, mentioned in code if name not in (*_SPACES, "__init__", "observation_space")
    )


@lru_cache(256)
def _is_constant(method: object) -> bool:
    """Say whether an `action_space` method builds its space from literals and libraries alone."""
    if not isinstance(method, FunctionType) or method.__closure__ or method.__defaults__:
        return False
    used = names(method.__code__)
    roots = [method.__globals__.get(reference.root) for reference in used.references]
    is_of_libraries = all(kind_of(root) == "namespace" and is_library(module_of(root)) for root in roots)
    return is_of_libraries and used.attributes <= {name for each in used.references for name in each.attributes}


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
