"""Checks that the Python values built into a graph still hold, and lists the tensors that are its inputs."""

import functools
import sys
import types
import weakref
from collections import deque, namedtuple
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, getitem, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.tracing.paths import PLAIN, Attributes, Items, Path, cells_of, declared_slots, refill
from marl_envs.tracing.scope import Scope, inherited_attributes, is_trusted, with_nested

_BY_VALUE = (*PLAIN, slice, types.EllipsisType, torch.finfo, torch.iinfo, np.dtype)
_BY_IDENTITY = (
    *(torch.Generator, np.ufunc, type(namedtuple("Pair", "a").a), types.MemberDescriptorType),  # type: ignore[attr-defined]
    *(types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
    *(types.CodeType, types.GenericAlias, types.UnionType),
)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinFunctionType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_MAX_VALUES = 20_000
_HIDDEN = "a {} whose state cannot be watched"
_READ_ONLY = (tuple, types.MappingProxyType)
_NOT_READ = {"_abc_impl", "__builtins__", "__loader__"}


describe = attrgetter("shape", "dtype", "device", "requires_grad", "__class__")
"""Returns all that a graph takes for granted about a tensor."""


class StateGuard:
    """Records every value that the code in `scope` can reach from `root` and from its globals.

    With equal `signature`s, a step sees the same Python values and the same kinds of tensors, and `holders[i][keys[i]]`
    is the same tensor to it. With `everything`, for a step whose code is not known yet, every attribute is followed.
    """

    def __init__(self, root: Any, scope: Scope, everything: bool = False) -> None:
        self.signature: list[Any] = []
        self.paths: list[Path] = []  # where each entry of the signature was found
        self.holders: list[Any] = []
        self.keys: list[Any] = []
        self.tensors: list[Tensor] = []
        self.tensor_paths: list[Path] = []
        self.pinned: set[int] = set()  # tensors that we may not replace: parameters, and those in tuples or classes
        self.opaque: list[tuple[Path, str]] = []  # what cannot be watched, and why
        self._scope = None if everything else scope
        self._rebuilds_tuples = scope.engine.rebuilds_tuples
        self._unread = _NOT_READ | scope.engine.unread
        self._by_identity = _BY_IDENTITY + scope.engine.constants
        self._seen: dict[int, tuple[int, Any]] = {}
        self._slots: list[tuple[Any, Any, Any]] = []
        self._sized: list[Any] = []
        self._objects: list[Any] = []
        self._sets: list[Any] = []
        self._mappings: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._namespaces: dict[int, Any] = {}  # the module or class of each holder that is one's attributes
        self._globals_seen: set[tuple[int, str]] = set()
        self._codes_seen: set[types.CodeType] = set()
        self._queue: deque[tuple[Path, Any, Any]] = deque([(("env",), (root,), 0)])
        self._drain()
        for namespace, names in () if everything else scope.globals.values():
            self._globals(namespace, names)
        self._drain()
        for code, (namespaces, used) in () if everything else scope.detached.items():
            for namespace in () if code in self._codes_seen else namespaces:
                self._globals(namespace, used)
            self._drain()
        self.kinds = list(map(describe, self.tensors))
        self._orders = list(map(tuple, self._mappings))
        self._set_contents = list(map(set, self._sets))
        self._array_contents = list(map(_contents, self._arrays))
        self._slot_holders, self._slot_keys, self._slot_values = ([slot[i] for slot in self._slots] for i in range(3))
        self._sizes = list(map(len, self._sized))
        self._classes, self._dicts = list(map(type, self._objects)), list(map(vars, self._objects))

    def holds(self) -> bool:
        """Return whether every Python value is still the one that was seen."""
        try:
            return (
                all(map(is_, map(getitem, self._slot_holders, self._slot_keys), self._slot_values))
                and list(map(len, self._sized)) == self._sizes
                and list(map(type, self._objects)) == self._classes
                and all(map(is_, map(vars, self._objects), self._dicts))
                and list(map(tuple, self._mappings)) == self._orders
                and self._sets == self._set_contents
                and list(map(_contents, self._arrays)) == self._array_contents
            )
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
            return False

    def difference(self, other: "StateGuard") -> Path | None:
        """Return the first place at which the two differ."""
        for path, ours, theirs in zip(self.paths, self.signature, other.signature, strict=False):
            if ours != theirs:
                return path
        return None if len(self.signature) == len(other.signature) else self.paths[-1]

    def separate(self) -> None:
        """Give each slot a tensor object of its own, on the same memory, so that a read shows which slot it was of."""
        taken = {id(self.tensors[i]) for i in self.pinned}
        for i, tensor in enumerate(self.tensors):
            if id(tensor) in taken and i not in self.pinned:
                self.tensors[i] = self.holders[i][self.keys[i]] = tensor.view_as(tensor)
            taken.add(id(tensor))

    def snapshot(self) -> Callable[[], None]:
        """Return a function that puts back every object, and what each container, array and generator held."""
        slots = [*self._slots, *zip(self.holders, self.keys, self.tensors, strict=True)]
        containers = [(each, each.copy()) for each in (*self._sized, *self._sets) if id(each) not in self._namespaces]
        arrays = [(each, each.copy()) for each in self._arrays if each.flags.writeable]
        generators = [(each, each.get_state()) for _, each in self._seen.values() if isinstance(each, torch.Generator)]

        def restore() -> None:
            for container, content in containers:
                refill(container, content)
            for holder, key, value in slots:
                if holder[key] is not value:
                    owner = self._namespaces.get(id(holder))
                    (holder if owner is None else Attributes(owner))[key] = value
            for array, content in arrays:
                array[...] = content
            for generator, state in generators:
                generator.set_state(state)

        return restore

    def _globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        new = sorted(name for name in names if name in namespace and (id(namespace), name) not in self._globals_seen)
        self._globals_seen.update((id(namespace), name) for name in new)
        self._enter((namespace.get("__name__", "sys.modules"),), namespace, new)

    def _note(self, path: Path, entry: Any) -> None:
        self.signature.append(entry)
        self.paths.append(path)

    def _enter(self, path: Path, holder: Any, keys: Iterable[Any], labels: Sequence[Any] | None = None) -> None:
        keys = list(keys)
        self._note(path, tuple(labels := keys if labels is None else labels))
        self._queue.extend(((*path, label), holder, key) for key, label in zip(keys, labels, strict=True))

    def _named(self, names: Iterable[str]) -> list[str]:
        scope = self._scope
        if scope is None or scope.every_attribute:
            return sorted(name for name in names if name not in self._unread and not name.startswith("__"))
        return sorted(scope.attributes.intersection(names))

    def _read_from(self, instance: Any) -> list[str]:
        """Return an object's attributes that may be read. A library reads of a user's object only those it gave it."""
        own, scope = vars(instance), self._scope
        names, inherited = self._named(own), inherited_attributes(type(instance))  # type: ignore[arg-type]
        if scope is None or scope.every_attribute or inherited is None:
            return names
        return [n for n in names if n in scope.users_attributes or n in inherited or isinstance(own[n], Tensor)]

    def _drain(self) -> None:
        while self._queue:
            path, holder, key = self._queue.popleft()
            if len(self.signature) + len(self._queue) > _MAX_VALUES:
                self._note(path, "opaque")
                self.opaque.append((path[:3], "which leads to more values than can be checked on each step"))
                self._queue.clear()
                return
            value = holder[key]
            if isinstance(value, Tensor):
                self.holders.append(holder)
                self.keys.append(key)
                self.tensors.append(value)
                self.tensor_paths.append(path)
                self._note(path, describe(value))
                if not (value.requires_grad or type(value) is not Tensor or isinstance(holder, _READ_ONLY)):
                    continue
                self.pinned.add(len(self.tensors) - 1)
            if not isinstance(holder, tuple):
                self._slots.append((holder, key, value))
            if isinstance(value, _BY_VALUE):
                self._note(path, (type(value), repr(value)))
            elif self._rebuilds_tuples and _holds_tensors(value) and not isinstance(holder, _READ_ONLY):
                self._note(path, type(value))
                self._enter(path, Items(holder, key), range(len(value)))
                self._queue.append(((type(value).__name__,), (type(value),), 0))
            elif id(value) in self._seen and not isinstance(value, tuple):
                self._note(path, self._seen[id(value)][0])
            else:
                self._seen.setdefault(id(value), (len(self.signature), value))
                if not isinstance(value, Tensor):
                    try:
                        self._open(path, value)
                    except Exception:  # an object may do anything when it is looked at
                        self._note(path, "opaque")
                        self.opaque.append((path, _HIDDEN.format(type(value).__name__)))

    def _open(self, path: Path, value: Any) -> None:
        kind: Any = type(value)
        if isinstance(value, (types.ModuleType, type, *self._by_identity)):
            self._note(path, value)
            if self._scope and not isinstance(value, self._by_identity) and not _is_library(value):
                self._namespaces[id(members := vars(value))] = value
                self._enter(path, members, self._named(members))
                self._sized.append(members)
                if isinstance(value, type):
                    self._enter(path, value.__bases__, range(len(value.__bases__)))
        elif kind in _WRAPPERS:
            parts = tuple(getattr(value, name) for name in _WRAPPERS[kind])
            self._enter(path, parts, range(len(parts)), _WRAPPERS[kind])
        elif isinstance(value, weakref.ref):
            self._enter(path, (value(),), [0], ["target"])
        elif isinstance(value, types.FunctionType):
            self._note(path, value.__code__)
            if self._scope and value.__code__ in self._scope.codes:
                self._function(path, value)
        elif isinstance(value, np.ndarray) and value.dtype != object:
            self._arrays.append(value)
            self._note(path, _contents(value))
        else:
            self._note(path, kind)
            if not self._container(path, value) and not _is_transparent(kind):
                self.opaque.append((path, _HIDDEN.format(kind.__name__)))
            elif kind not in (list, tuple, dict, set, frozenset, deque):
                self._instance(path, value)

    def _function(self, path: Path, function: types.FunctionType) -> None:
        for name, cell in cells_of(function).items():
            if name != "__class__":
                self._enter(path, Attributes(cell), ["cell_contents"], [name])
        if self._scope and self._scope.engine.is_user_code(self._scope.codes[function.__code__]):
            self._enter(path, Attributes(function), ["__code__"])  # a notebook's autoreload replaces it
        for code in with_nested(function.__code__) if self._scope and self._scope.detached else ():
            if self._scope and code in self._scope.detached:
                self._codes_seen.add(code)
                self._globals(function.__globals__, self._scope.detached[code][1])
        if function.__defaults__ or function.__kwdefaults__:
            self._enter(path, Attributes(function), ["__defaults__", "__kwdefaults__"])
        if vars(function):
            self._enter(path, vars(function), self._named(vars(function)))

    def _container(self, path: Path, value: Any) -> bool:
        if isinstance(value, list | tuple | deque):
            self._enter(path, value, range(len(value)))
        elif isinstance(value, dict):
            self._mappings.append(value)
            self._enter(path, value, value, [key if type(key) in (str, int) else i for i, key in enumerate(value)])
            if any(type(key) not in (str, int) for key in value):
                self._enter((*path, "keys()"), tuple(value), range(len(value)))
        elif isinstance(value, set | frozenset):
            self._enter(path, tuple(value), range(len(value)))
            self._sets += [value] * isinstance(value, set)
        else:
            return False
        if isinstance(value, list | deque | dict):
            self._sized.append(value)
        return True

    def _instance(self, path: Path, value: Any) -> None:
        kind = type(value)
        if hasattr(value, "__dict__"):
            self._objects.append(value)
            self._sized.append(vars(value))
            self._enter(path, vars(value), self._read_from(value))
        if slots := [name for name in declared_slots(kind) if hasattr(value, name)]:
            self._enter(path, Attributes(value), self._named(slots))
        self._queue.append(((kind.__name__,), (kind,), 0))


def _holds_tensors(value: Any) -> bool:
    """Return whether `value` is a plain or a named tuple with a tensor in it."""
    is_tuple = type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make"))
    return is_tuple and any(isinstance(item, Tensor) or _holds_tensors(item) for item in value)


def _is_library(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return is_trusted(value.__name__)
    # A class made by calling type() may name `abc` or `types` as its module.
    made = (
        value.__module__ in ("abc", "types") and getattr(sys.modules[value.__module__], value.__name__, 0) is not value
    )
    return is_trusted(value.__module__) and not made


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


@functools.lru_cache(maxsize=1024)
def _is_transparent(kind: type) -> bool:
    """Return whether all the state of a `kind` is in its attributes, as it is for a class written in Python."""
    if kind is types.SimpleNamespace or kind.__module__ == "typing" or kind.__module__.partition(".")[0] == "torch":
        return True
    return all(
        not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        and ("__dict__" in vars(base) or "__module__" in vars(base))
        for base in kind.__mro__[:-1]
    )
