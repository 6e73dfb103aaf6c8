"""Checks that the Python values built into a graph still hold, and lists the tensors that are its inputs."""

import copy
import types
from collections import defaultdict, namedtuple
from itertools import compress, count
from operator import attrgetter, getitem, is_, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.objects.code import is_shared, members, module_of, with_nested
from marl_envs.objects.iterators import hides_position
from marl_envs.objects.places import (
    Attributes,
    Items,
    Path,
    Place,
    attributes,
    is_plain,
    is_transparent,
    kind_of,
    search,
    show,
)
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.scope import Scope, is_watched

_CONSTANTS = (
    *(torch.Generator, type(namedtuple("Pair", "a").a), types.MemberDescriptorType),  # type: ignore[attr-defined]
    *(types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
    *(types.GenericAlias, types.UnionType),
)
_SCRIPTED = (torch.jit.ScriptModule, torch.ScriptMethod, torch.ScriptObject)  # These keep their attributes in C++.
_MAX_VALUES = 20_000

describe = attrgetter("shape", "dtype", "device", "requires_grad", "__class__")
"""Returns all that a graph assumes about a tensor."""


class StateGuard:
    """Records every value that the code in `scope` can reach from `root` and from its globals.

    If two guards have equal `signature`s, a step sees the same Python values and the same kinds of tensors under both,
    and `holders[i][keys[i]]` plays the same part in it. Use `everything` for a step whose code is not known yet: the
    guard then follows every attribute.
    """

    def __init__(self, root: Any, scope: Scope, everything: bool = False) -> None:
        self.signature: dict[Path, Any] = {}
        self.places: dict[Path, Place] = {}
        self.values: dict[Path, Any] = {}
        self.opaque: dict[Path, str] = {}
        """The places that cannot be watched, and why."""
        self.numbers: dict[Path, Place] = {}
        """The Python numbers that are inputs of the graph."""
        self._scope, self._everything = scope, everything
        self._opened: dict[int, Path] = {}
        self._shared: set[tuple[int, Any]] = set()
        self._unmet = dict(scope.namespaces)
        search([(("env",), Place.of(root))], self._visit)
        search(self._unvisited(scope.globals_of(self._unmet)).items(), self._visit)
        if self.numbers:
            search([(("numbers",), Place((tuple(scope.numbers.tensors.values()),), 0))], self._visit)

        self.tensor_paths = [path for path, value in self.values.items() if isinstance(value, Tensor)]
        self.tensors: list[Tensor] = [self.values[path] for path in self.tensor_paths]
        self.kinds = list(map(describe, self.tensors))
        self.holders, self.keys = ([self.places[path][i] for path in self.tensor_paths] for i in range(2))
        self.pinned = {i for i, path in enumerate(self.tensor_paths) if not self._is_replaceable(path)}
        """The tensors that a compiled step may not replace: parameters, and those in tuples or with attributes."""

        # `holds` runs on every step, so all that it compares is laid out in flat lists.
        free = {path for i, path in enumerate(self.tensor_paths) if i not in self.pinned} | self.numbers.keys()
        fixed = [path for path, place in self.places.items() if path not in free and not _is_immutable(place)]
        in_code = {path: self.places[path] for path in fixed if _is_of_a_function(self.places[path].holder)}
        self._functions = [place.holder.target for place in in_code.values()]
        self._names, self._code = [place.key for place in in_code.values()], [self.values[path] for path in in_code]
        fixed = [path for path in fixed if path not in in_code]
        self._holders = [_readable(self.places[path].holder) for path in fixed]
        self._keys, self._values = [self.places[path].key for path in fixed], [self.values[path] for path in fixed]
        opened = [self.values[path] for path in self._opened.values()]
        self._objects = [each for each in opened if _has_dict(each)]
        self._dicts = list(map(vars, self._objects))
        self._mappings, self._sets, self._arrays, lists, namespaces = (
            [each for each in opened if kind_of(each) == kind] for kind in ("dict", "set", "array", "list", "namespace")
        )
        bases = {base: None for each in namespaces for base in (each.__mro__ if isinstance(each, type) else [each])}
        self._sized = [*lists, *self._dicts, *(vars(base) for base in bases if is_watched(module_of(base)))]
        self._summary = self._summarise()
        self._set_contents = list(map(set, self._sets))
        self._number_holders = [place.holder for place in self.numbers.values()]
        self.outcomes = self._update_numbers()
        """What a graph assumes about the `numbers`."""
        self._uses: list[Any] = []

    def _update_numbers(self) -> list[Any]:
        places = zip(self.numbers.items(), self._number_holders, strict=True)
        return self._scope.numbers.update({path: holder[place.key] for (path, place), holder in places})

    def _summarise(self) -> tuple[Any, ...]:
        sizes, classes = list(map(len, self._sized)), list(map(type, self._objects))
        return sizes, classes, list(map(tuple, self._mappings)), list(map(_numbers, self._arrays))

    def holds(self) -> bool:
        """Return whether every Python value is still the one that was recorded, and pass on the latest `numbers`."""
        try:
            return (
                all(map(is_, map(getitem, self._holders, self._keys), self._values))
                and all(map(is_, map(getattr, self._functions, self._names), self._code))
                and all(map(is_, map(vars, self._objects), self._dicts))
                and self._summarise() == self._summary
                and self._sets == self._set_contents
                and (not self.numbers or self._update_numbers() == self.outcomes)
            )
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            return False

    def refresh(self) -> list[int] | None:
        """Read the tensors again. Return which have been replaced, or None if one of those is of another kind."""
        try:
            tensors: list[Any] = list(map(getitem, self.holders, self.keys))
            changed = list(compress(count(), map(is_not, tensors, self.tensors)))
            if changed and any(describe(tensors[i]) != self.kinds[i] for i in changed):
                return None
        except (LookupError, AttributeError):
            return None
        self.tensors = tensors
        return changed

    def is_intact(self) -> bool:
        """Return whether no tensor has changed its kind in place, as it does under `module.double()`."""
        return list(map(describe, self.tensors)) == self.kinds

    def difference(self, other: "StateGuard") -> Path | None:
        """Return the first place at which the two guards differ."""
        ours, theirs = self.signature, other.signature
        return next((path for path in ours | theirs if ours.get(path) != theirs.get(path)), None)

    def separate(self) -> None:
        """Give each place its own tensor object, on the same memory, so that a trace shows which place was read."""
        taken = {id(self.tensors[i]) for i in self.pinned}
        for i, tensor in enumerate(self.tensors):
            if id(tensor) in taken and i not in self.pinned:
                self.tensors[i] = self.holders[i][self.keys[i]] = tensor.view_as(tensor)
            taken.add(id(tensor))

    def renew(self, paths: list[Path]) -> None:
        """Replace the containers at `paths` by shallow copies, as a step does that builds them anew each time."""
        if not self._uses:  # Find where this guard refers to each container, or to its attributes.
            self._parents = {path: self.places[path].holder for path in paths}
            lists = (self.holders, self._holders, self._number_holders, self._values, self._objects, self._dicts)
            wrappers = [vars(holder) for holder, _, _ in self.places.values() if type(holder) in (Items, Attributes)]
            uses = defaultdict(list)
            for table in (*lists, self._mappings, self._sized, self.values, self._parents, *wrappers):
                for key, item in table.items() if isinstance(table, dict) else enumerate(table):
                    uses[id(item)].append((table, key))
            for path in {id(self.values[path]): path for path in paths}.values():
                old = self.values[path]
                self._uses.append((path, uses[id(old)], uses[id(vars(old))] if _has_dict(old) else []))
        for path, uses_of_it, uses_of_attributes in self._uses:
            old = self.values[path]
            new = old.copy() if type(old) is dict else copy.copy(old)
            for table, key in uses_of_it:
                table[key] = new
            for table, key in uses_of_attributes:
                table[key] = vars(new)
        for path, holder in self._parents.items():
            holder[self.places[path].key] = self.values[path]

    def rebuilt(self, before: "StateGuard", slots: list[int]) -> list[Path]:
        """Return the places of the containers that are new since `before`, and hold the tensors `slots`."""
        above = (self.tensor_paths[i][:end] for i in slots for end in range(1, len(self.tensor_paths[i])))
        holding = {id(self.values.get(path)) for path in above}
        return [
            path
            for path, value in self.values.items()
            if id(value) in holding and value is not before.values.get(path, value)
            if kind_of(value) in ("list", "dict", "object") and self._is_settable(self.places[path], in_tuple=True)
        ]

    def blame(self, what: str, path: Path | None) -> NotCompilable:
        """Return a refusal that has the name of `path` in place of the `{}` in `what`, and a line that mentions it."""
        path = path or ("the state of the env or the policy",)
        line = self._scope.line_of(*path[:0:-1])
        for end in range(len(path), 1, -1):  # A global or a class attribute is named after its module or its class.
            if (place := self.places.get(path[:end])) is not None and is_shared(place):
                home = place.owner.__name__ if isinstance(place.owner, type) else module_of(place.owner)
                path = (home, place.key, *path[end:])
                break
        name = show(path).removeprefix("env.").replace("env[0]", "env").replace("._modules", "")
        return NotCompilable(what.format(name.replace("._buffers", "")), line)

    def require_watchable(self) -> None:
        """Refuse a step that can reach an object whose state cannot be seen."""
        for path, why in self.opaque.items():
            raise self.blame(f"uses {{}}, {why}", path)

    def _is_settable(self, place: Place, in_tuple: bool = False) -> bool:
        while in_tuple and type(place.holder) is Items:
            place = Place(place.holder.holder, place.holder.key, place.owner)
        return not _is_immutable(place) and type(place.holder) is not types.MappingProxyType

    def _is_replaceable(self, path: Path) -> bool:
        tensor, place = self.values[path], self.places[path]
        settable = (
            self._is_settable(place, self._scope.engine.rebuilds_tuples) and _readable(place.holder) is place.holder
        )
        return settable and type(tensor) is Tensor and not (tensor.requires_grad or self._attributes_of(tensor))

    def _attributes_of(self, tensor: Tensor) -> dict[Any, Place]:
        """Return the attributes that code has put on a tensor and may read, such as `weight.lr_scale`."""
        own = attributes(tensor)
        return own and self._scope.named(tensor, {name: Place(own, name, tensor) for name in own}, everything=False)

    def _visit(self, path: Path, place: Place) -> dict[Any, Place]:
        """Add the value at `place` to the signature, and return the places inside it that the step may read."""
        self.places[path] = place
        value = self.values[path] = place.get()
        kind, cls = kind_of(value), type(value)
        if self._scope.numbers.is_input(path, value) and self._is_settable(place):
            self.signature[path], self.numbers[path] = "number", place
        elif kind == "fixed" or is_plain(value) or cls in (torch.finfo, torch.iinfo):
            self.signature[path] = cls, repr(value)
        elif kind == "tensor":
            same = None if self._is_replaceable(path) else self._opened.setdefault(id(value), path)
            self.signature[path] = describe(value), same
            return self._attributes_of(value) if same == path else {}
        elif issubclass(cls, _CONSTANTS + self._scope.engine.constants):
            self.signature[path] = value
        elif kind != "tuple" and self._opened.setdefault(id(value), path) != path:
            self.signature[path] = self._opened[id(value)]
        elif len(self.values) + (size := len(value) if kind in ("list", "tuple", "set", "dict") else 0) > _MAX_VALUES:
            self.signature[path] = cls
            self.opaque[path[:3]] = "which leads to more values than can be checked on each step"
        else:
            self.signature[path] = _identity(value), size
            if kind == "generator" or (kind == "object" and (_hides_state(cls) or hides_position(value))):
                self.opaque[path] = f"a {cls.__name__} whose state cannot be watched"
            elif kind != "function" or value.__code__ in self._scope.codes:
                return self._inside(place, value)
        return {}

    def _inside(self, place: Place, value: Any) -> dict[Any, Place]:
        kind = kind_of(value)
        if self._everything and kind in ("function", "namespace"):
            return {}
        if type(value) is types.BuiltinFunctionType and value.__module__ and not is_watched(value.__module__):
            return {}
        found = self._scope.named(value, members(place, is_watched), self._everything)
        if kind == "dict" and not all(map(is_plain, list(value))):
            found["keys()"] = Place((tuple(value),), 0)
        if kind == "function":
            found.pop("__class__", None)
            if self._scope.engine.is_user_code(module_of(value)):  # A notebook's autoreload replaces the code.
                found["__code__"] = Place(Attributes(value), "__code__")
            for code in with_nested(value.__code__):
                self._unmet.pop(code, None)
        return self._unvisited(found) if kind in ("function", "namespace") else found

    def _unvisited(self, places: dict[Any, Place]) -> dict[Any, Place]:
        """Leave out the globals and class attributes that another function or subclass has led to already."""
        ids = {label: (id(getattr(holder, "target", holder)), key) for label, (holder, key, _) in places.items()}
        new = {label: places[label] for label, each in ids.items() if each not in self._shared}
        self._shared.update(ids.values())
        return new


def _identity(value: Any) -> Any:
    """Return what tells `value` from another one with the same parts."""
    if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        return value.__name__
    kind = kind_of(value)
    if kind == "array":
        return _numbers(value)
    return value if kind == "namespace" else value.__code__ if kind == "function" else type(value)


def _numbers(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, np.ndarray.tobytes(array)  # A masked array's own method may raise.


def _hides_state(cls: type) -> bool:
    is_native = not is_transparent(cls) and module_of(cls).partition(".")[0] not in ("torch", "typing", "weakref")
    return is_native or issubclass(cls, _SCRIPTED)


def _has_dict(value: Any) -> bool:
    return kind_of(value) in ("object", "list", "dict", "tensor") and attributes(value) is attributes(value)


def _is_immutable(place: Place) -> bool:
    holder = type(place.holder)
    return holder is tuple or holder is Items or (holder is Attributes and kind_of(place.owner) == "wrapper")


def _is_of_a_function(holder: Any) -> bool:
    return type(holder) is Attributes and kind_of(holder.target) == "function"


def _readable(holder: Any) -> Any:
    """Return a holder with the same items that is quicker to read."""
    return vars(holder.target) if type(holder) is Attributes and isinstance(holder.target, type) else holder
