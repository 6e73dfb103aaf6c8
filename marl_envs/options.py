"""Finds out which options a factory or a simulator takes."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from marl_envs.envs import EnvBase

_LINKS = ("unwrapped", "env", "scenario")
"""The attributes through which simulators reach the object that their options go to."""


def parameters(factory: Callable[..., Any]) -> dict[str, Parameter]:
    """Return the named parameters of a function, or of a class and the bases to which it passes `**kwargs`."""
    found: dict[str, Parameter] = {}
    for each in factory.__mro__ if isinstance(factory, type) else [factory]:
        own = _signature(each)
        found = {p.name: p for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)} | found
        if all(p.kind != p.VAR_KEYWORD for p in own):
            break
    return found


def simulator_options(env: EnvBase) -> dict[str, Parameter]:
    """Return the options of the simulator in an adapter.

    An object that takes its options as `**kwargs` declares none, so its plain attributes count as its options.
    """
    found: dict[str, Parameter] = {}
    holders = [(getattr(env, "unwrapped", env), False)]
    for holder, is_scenario in holders:
        found = parameters(type(holder)) | found
        if is_scenario or any(p.kind == p.VAR_KEYWORD for p in _signature(type(holder))):
            for name, value in getattr(holder, "__dict__", {}).items():
                if isinstance(value, str | int | float | None):
                    found.setdefault(name, Parameter("option", Parameter.KEYWORD_ONLY, default=value))
        for link in _LINKS:
            inner = getattr(holder, link, None)
            if inner is not None and all(inner is not known for known, _ in holders):
                holders.append((inner, link == "scenario"))
    return found


def _signature(factory: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(factory).parameters.values())
    except ValueError:  # Written in C.
        return []
