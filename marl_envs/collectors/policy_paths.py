"""Finds what a policy refers to, and names each part as saved state does, such as `policy.layer.weight`."""

import functools
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from marl_envs.envs import EnvBase
from marl_envs.envs.policy import is_by_group
from marl_envs.leaves import as_key
from marl_envs.objects.code import Reach, is_library, members, module_of, names
from marl_envs.objects.places import Path, Place, is_attribute, kind_of
from marl_envs.workers.compiled import eager

# An object of a library may lead anywhere, so it is looked into only this near to the policy.
_LIBRARY_DEPTH = 4
_CONTAINER_MODULES = {"argparse", "types", "_thread"}
_RENAMED = {"__self__": "self", "__func__": "func"}
_UNSPELT = {"__defaults__", "__kwdefaults__", "_modules", "_parameters", "_buffers"}


class NotPartOfAPolicy:
    """The base of the collectors. A policy may refer to its collector, as a trainer's method does."""


class PolicyReach(Reach):
    """All that a policy refers to, short of envs and collectors. The same code gives the same names in any process."""

    def __init__(self, policy: Any) -> None:
        if isinstance(policy, Mapping) and is_by_group(policy):  # What groups share is named after the first of them.
            policy = {group: policy[group] for group in sorted(policy, key=str)}
        self.policy, self._names = policy, dict[Path, str]()
        super().__init__({"policy": policy}, ["forward"], enter=self._enters, unwrap=eager)
        self.objects: dict[str, Any] = {}
        """Each object, under the first name by which it was found."""
        seen = set()
        for path, place in self.places.items():
            value, name = eager(place.get()), self.name(path)
            if kind_of(value) != "plain" and id(value) not in seen and name not in self.objects:
                self.objects[name] = value
                seen.add(id(value))

    def name(self, path: Path) -> str:
        """Return the dotted name of the place at `path`."""
        if path not in self._names:
            label = _spelt(path[-1], self.places[path])
            # A callable's own code is named as if it were an attribute.
            above = path[:-2] if path[-2:] in (("__class__", "forward"), ("__class__", "__call__")) else path[:-1]
            self._names[path] = ".".join(filter(None, (self.name(above) if above else "", label)))
        return self._names[path]

    def _enters(self, path: Path, place: Place) -> bool:
        value = place.get()
        if kind_of(value) != "object" or issubclass(type(value), torch.nn.Module):
            return True
        if issubclass(type(value), EnvBase | NotPartOfAPolicy):
            return False
        home = module_of(type(value))
        return not is_library(home) or home in _CONTAINER_MODULES or self.name(path).count(".") < _LIBRARY_DEPTH

    @functools.cached_property
    def assigned(self) -> set[str]:
        """The attributes and variables that the policy's code assigns to."""
        return {name for function in self.functions for name in names(function.__code__).assigned}

    @functools.cached_property
    def used(self) -> dict[str, Place]:
        """The places that the policy's code reads, by name, and the leaves of the TensorDicts among them.

        That leaves out the attributes that the code never mentions, such as a trainer's replay buffer, and the lists
        that it only appends to, which are logs.
        """
        consulted = {name for function in self.functions for name in names(function.__code__).consulted}
        paths, found = set[Path]([()]), dict[str, Place]()
        for path, place in self.places.items():
            label, value = path[-1], place.get()
            is_mentioned = label in self.names or place.key == "cell_contents"
            is_log = is_mentioned and label not in consulted and isinstance(value, list | deque | set | dict)
            is_named = not is_attribute(place) or label in self.names or label in _UNSPELT or callable(value)
            if path[:-1] not in paths or not is_named or is_log:
                continue
            paths.add(path)
            if _spelt(label, place) and not (label == "training" and isinstance(place.owner, torch.nn.Module)):
                found.setdefault(self.name(path), place)
            for key in value.keys(True, True) if isinstance(value, TensorDictBase) else ():
                found.setdefault(".".join((self.name(path), *as_key(key))), Place(value, key, value))
        return found

    def find(self, name: str) -> Place | None:
        """Return the place that a saved name leads to, though this search may have given that place another name."""
        root, _, rest = name.partition(".")
        return self.used.get(name) or (_follow(Place.of(self.policy), rest) if root == "policy" else None)

    def objects_along(self, saved: Iterable[str]) -> dict[str, Any]:
        """Return the objects to which the `saved` names, and the beginnings of those names, lead."""
        starts = {name.rsplit(".", cut)[0] for name in saved for cut in range(name.count(".") + 1)}
        found = {name: self.objects[name] for name in starts & self.objects.keys()}
        found |= {name: eager(place.get()) for name in starts - found.keys() if (place := self.find(name))}
        return dict(sorted(found.items()))


def _spelt(label: Any, place: Place) -> str:
    """Return how a label is written in a name. That is nothing for a container that Python or torch has made."""
    if label in _UNSPELT or (label in ("args", "keywords") and kind_of(place.owner) == "wrapper"):
        return ""
    return _RENAMED.get(label, str(label))


def _follow(place: Place, name: str) -> Place | None:
    if not name:
        return place
    value = place.get()
    inside = members(place if eager(value) is value else Place.of(eager(value)))
    for position, (label, part) in enumerate(inside.items()):
        # A dict's item may also be named by its position, and a class's member without `__class__`.
        spellings = [_spelt(label, part), *[""] * (label == "__class__"), *[str(position)] * (part.key != label)]
        for spelt in spellings:
            matches = not spelt or f"{name}.".startswith(f"{spelt}.")
            if matches and (found := _follow(part, name[len(spelt) + 1 :] if spelt else name)):
                return found
    return None
