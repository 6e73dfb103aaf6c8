"""Finds what a policy refers to, and names each part as saved state does, such as `policy.layer.weight`."""

import functools
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from marl_envs.envs import EnvBase
from marl_envs.envs.policy import is_by_group
from marl_envs.leaves import as_key
from marl_envs.objects.code import Reach, is_library, is_shared, members, module_of, names
from marl_envs.objects.generators import GENERATORS
from marl_envs.objects.places import Path, Place, inside_table, is_attribute, kind_of, walk
from marl_envs.workers.compiled import eager

# An object of a library may lead anywhere, so it is looked into only this near to the policy.
_LIBRARY_DEPTH = 4
_LARGE = 256
_CONTAINER_MODULES = {"argparse", "types", "_thread"}
_RENAMED = {"__self__": "self", "__func__": "func"}
_UNSPELT = {"__defaults__", "__kwdefaults__", "_modules", "_parameters", "_buffers"}


class NotPartOfAPolicy:
    """The base of the collectors. A policy may refer to its collector, as a trainer's method does."""


class PolicyReach(Reach):
    """All that a policy refers to, short of envs and collectors. The same code gives the same names in any process.

    A large container is searched only if it holds networks, or other objects that the policy's code reads. So a replay
    buffer costs nothing, and a large table of numbers or arrays counts as one value.
    """

    def __init__(self, policy: Any) -> None:
        if isinstance(policy, Mapping) and is_by_group(policy):  # What groups share is named after the first of them.
            policy = {group: policy[group] for group in sorted(policy, key=str)}
        self.policy, self._names = policy, dict[Path, str]()
        self._opened, self._spellings = set[int](), dict[int, Any]()
        self._search()
        self.objects: dict[str, Any] = {}
        """Each object, under the first name by which it was found."""
        seen = set()
        for path, place in self.places.items():
            value, name = eager(place.get()), self.name(path)
            if kind_of(value) != "plain" and id(value) not in seen and name not in self.objects:
                self.objects[name] = value
                seen.add(id(value))

    def _search(self) -> None:
        self._closed = set[int]()
        super().__init__({"policy": self.policy}, ["forward"], enter=self._enters, unwrap=eager, limit=sys.maxsize)
        self.tables: dict[str, list[Any]] = {}
        """For each large table that the code reads, the containers and arrays of which it consists."""
        opened = len(self._opened)
        for name, place in self.used.items() if self._closed else ():
            if id(value := place.get()) in self._closed:
                if (inside := inside_table(value)) is None:
                    self._opened.add(id(value))
                else:
                    self.tables[name] = inside
        if len(self._opened) > opened:
            del self.used
            self._search()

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
        if _is_bulk(value) and id(value) not in self._opened:
            self._closed.add(id(value))
            return False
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

    def records(self) -> dict[str, Place]:
        """Return the variables that the code only writes or adds to, such as a histogram of actions, by name."""
        code = [names(function.__code__) for function in self.functions]
        written = self.assigned.union(*(each.consulted for each in code)).difference(*(each.read for each in code))
        return {
            name: place
            for name, place in self.used.items()
            if name.rpartition(".")[2] in written and _is_users_variable(place) and not callable(place.get())
        }

    def aliases(self) -> dict[str, str]:
        """Map each variable that holds a member of a list or a dict, such as the current opponent, to that member."""
        items, variables = dict[int, str](), dict[str, int]()
        for path, place in self.places.items():
            if len(path) > 1 and kind_of(value := place.get()) in ("object", "function"):
                in_module = path[-2] == "_modules" and not is_library(module_of(type(place.owner)))
                if in_module or _is_users_variable(place):
                    variables[self.name(path)] = id(value)
                elif not is_attribute(place) and kind_of(place.owner) != "wrapper":
                    items.setdefault(id(value), self.name(path))
        return {name: items[key] for name, key in variables.items() if key in items}

    def find(self, name: str) -> Place | None:
        """Return the place that a saved name leads to, though this search may have given that place another name."""
        root, _, rest = name.partition(".")
        return self.used.get(name) or (self._follow(Place.of(self.policy), rest) if root == "policy" else None)

    def objects_along(self, saved: Iterable[str]) -> dict[str, Any]:
        """Return the objects to which the `saved` names, and the beginnings of those names, lead."""
        starts = {name.rsplit(".", cut)[0] for name in saved for cut in range(name.count(".") + 1)}
        found = {name: self.objects[name] for name in starts & self.objects.keys()}
        found |= {name: eager(place.get()) for name in starts - found.keys() if (place := self.find(name))}
        return dict(sorted(found.items()))

    def _follow(self, place: Place, name: str) -> Place | None:
        if not name:
            return place
        if id(value := place.get()) not in self._spellings:
            index: dict[str, list[Place]] = {}
            inside = members(place if eager(value) is value else Place.of(eager(value)))
            for position, (label, part) in enumerate(inside.items()):
                # A dict's item may also be named by its position, and a class's member without `__class__`.
                index.setdefault(_spelt(label, part), []).insert(0, part)
                for other in (*[""] * (label == "__class__"), *[str(position)] * (part.key != label)):
                    index.setdefault(other, []).append(part)
            self._spellings[id(value)] = value, index
        labels = name.split(".")  # A label may itself have dots in it, or be left out.
        for count in (*range(1, len(labels) + 1), 0):
            for part in self._spellings[id(value)][1].get(".".join(labels[:count]), ()):
                if found := self._follow(part, ".".join(labels[count:])):
                    return found
        return None


def _is_large(value: Any) -> bool:
    return kind_of(value) in ("list", "tuple", "set", "dict") and len(value) > _LARGE


def _is_bulk(value: Any) -> bool:
    """Say whether `value` is a large container whose first entry holds no weights and no generator."""
    if not _is_large(value):
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    inside = [place.get() for place in walk([((), Place.of(first))], _is_near).values()]
    has_weights = any(kind_of(each) == "tensor" and each.requires_grad and each.is_leaf for each in inside)
    parts = (torch.nn.Module, torch.nn.Parameter, *GENERATORS)
    return not (has_weights or any(issubclass(type(each), parts) for each in inside))


def _is_near(path: Path, place: Place) -> bool:
    return len(path) < 3 and not _is_large(place.get())


def _is_users_variable(place: Place) -> bool:
    """Say whether `place` is a global, a closure's variable, or an attribute of an object of the user's own class."""
    if is_attribute(place):
        return not is_library(home := module_of(type(place.owner))) or home in _CONTAINER_MODULES
    return is_shared(place) or (kind_of(place.owner) == "function" and place.key == "cell_contents")


def _spelt(label: Any, place: Place) -> str:
    """Return how a label is written in a name. That is nothing for a container that Python or torch has made."""
    if label in _UNSPELT or (label in ("args", "keywords") and kind_of(place.owner) == "wrapper"):
        return ""
    return _RENAMED.get(label, str(label))
