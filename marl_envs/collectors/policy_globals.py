"""Sends the globals and class attributes that a policy reads, which a worker's own import would set afresh."""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import numbers
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from marl_envs import rng
from marl_envs.collectors.policies import is_network
from marl_envs.collectors.policy_paths import PolicyReach
from marl_envs.envs import EnvBase
from marl_envs.envs.policy import by_group
from marl_envs.objects.code import follow, is_installed, is_library, is_shared, module_of
from marl_envs.objects.places import Attributes, Path, Place, attributes, is_attribute, is_plain, kind_of, parts

_DEPTH = 4


class Assignment(NamedTuple):
    """A value for the place that `path` leads to from an imported module."""

    module: str
    path: Path
    value: Any

    def owner(self) -> Place | None:
        """Import the module, and return the place of the object that is to hold the value."""
        with contextlib.suppress(ImportError):  # The pickle has brought such a module's code with its globals.
            return follow(importlib.import_module(self.module), self.path[:-1])
        return None

    def apply(self) -> None:
        if (owner := self.owner()) is None:
            return
        holder, label = owner.get(), self.path[-1]
        new = Place(holder if isinstance(holder, dict) else Attributes(holder), label)
        place = parts(owner).get(label, new)
        if not isinstance(place.get(), EnvBase):  # The worker's factory has put its own env there.
            place.set(self.value)

    def picklable_parts(self, can_pickle: Callable[[Any], bool], depth: int = _DEPTH) -> Iterator["Assignment"]:
        """Yield this or, if the value holds a lock or a file, its other parts. Those two stay each process's own."""
        home = module_of(type(self.value))
        if can_pickle(self.value):
            yield self
        elif depth and (not is_library(home) or home in ("builtins", "argparse", "types")):
            for label, part in parts(Place.of(self.value)).items():
                if _is_data(part.get()):
                    yield from Assignment(self.module, (*self.path, label), part.get()).picklable_parts(
                        can_pickle, depth - 1
                    )


def assignments_for(reach: PolicyReach) -> list[Assignment]:
    """Return what gives a worker's imported modules and classes the values that the policy reads here."""
    own = {_package(getattr(getattr(each, "func", each), "__module__", "")) for each in by_group(reach.policy).values()}
    found = {}
    for place in reach.places.values():
        value, (module, path) = place.get(), _address(place)
        if not (module and _is_data(value)) or isinstance(place.owner, enum.EnumType):
            continue
        is_definition = getattr(value, "__name__", None) == place.key and callable(value)
        is_descriptor = isinstance(place.owner, type) and hasattr(type(value), "__get__")
        # A third party's caches, handles and flags belong to the process that made them.
        is_setting = is_network(value) or (not place.key.startswith("_") and _is_setting(value))
        if not (is_definition or is_descriptor) and (_package(module) in own or not is_installed(module) or is_setting):
            found[module, path] = Assignment(module, path, value)
    return list(found.values())


def _address(place: Place) -> tuple[str | None, Path]:
    """Return the module and the path at which a worker imports `place`. There is no module if it travels by value."""
    owner = place.owner
    is_function = kind_of(owner) == "function"
    if is_function and place.key == "__defaults__":
        is_sent = all(is_plain(each) or is_network(each) for each in place.get())
    else:
        is_sent = is_shared(place) or (is_function and is_attribute(place) and not place.key.startswith("_"))
    if not is_sent or is_library(module := module_of(owner)) or module == "__main__":
        return None, ()
    if place.holder is attributes(sys.modules.get(module)):
        return module, (place.key,)
    path = tuple(getattr(owner, "__qualname__", "").split("."))
    imported = None if is_function and is_shared(place) else follow(sys.modules.get(module), path)
    return (module, (*path, place.key)) if imported and imported.get() is owner else (None, ())


def _is_data(value: Any) -> bool:
    """Say whether a copy can stand for `value`. None can for a sentinel, an env, a stream or a global generator."""
    own = isinstance(value, EnvBase | types.ModuleType) or type(value) is object or hasattr(type(value), "fileno")
    return not (own or rng.is_global(getattr(value, "__self__", None) if kind_of(value) == "wrapper" else value))


def _is_setting(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace | argparse.Namespace)
    return is_record or isinstance(value, numbers.Number | str)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
