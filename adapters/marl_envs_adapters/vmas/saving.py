"""Saves a simulator's whole state as tensors and plain values, and loads it into one that was built the same way.

Saved state holds no code. Loading writes into the objects that are there, and makes any that are missing from classes
that the process has already imported.
"""

import enum
import functools
import hashlib
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from types import MethodWrapperType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs import rng
from marl_envs.objects import places
from marl_envs.objects.places import ABSENT, Attributes, Path, Place, declared_slots, kind_of, refill, show
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.state import NOT_STATE, is_ours, roots, walk

_AS_THEY_ARE = (type(None), bool, int, float, str, bytes, torch.dtype, torch.Size)
_MAKEABLE = ("list", "set", "dict", "OrderedDict", "Counter")
_KNOWN_BY_NAME = ("function", "wrapper", "fixed", "namespace")
_OF_A_PARTIAL = ("func", "args", "keywords")


def _name(value: Any) -> str:
    """Name a class or function without its module, which is `__main__` in one process and imported in another."""
    return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or type(value).__qualname__)


def _members(value: Any, path: Path) -> dict[str, Place]:
    """Return the places of an object's attributes, or of what a function has captured."""
    found = places.parts(Place.of(value))
    if kind_of(value) == "function" and "<" not in value.__qualname__:  # It is defined once, with its defaults.
        return {name: place for name, place in found.items() if place.key == "cell_contents"}
    left_out = NOT_STATE if path == ("env",) else ("target",) if isinstance(value, weakref.ref) else ()
    return {name: place for name, place in found.items() if name not in left_out}


class _Encoder:
    """Turns a value into nested tuples. Each object gets a number, by which later references to it are saved."""

    def __init__(self, info: ScenarioInfo) -> None:
        self.info = info
        self.numbers: dict[int, Any] = {id(top): name for name, top in roots(info.sim).items()}
        self.memory: list[Tensor] = []
        self._blocks: dict[int, int] = {}
        self._alive: list[Any] = []

    def members(self, value: Any, path: Path) -> dict[str, Any]:
        members = _members(value, path).items()
        return {str.__str__(name): self.encode(place.get(), (*path, name)) for name, place in members}

    def encode(self, value: Any, path: Path) -> Any:
        if type(value) in _AS_THEY_ARE:
            return value
        kind = "object" if type(value) is MethodWrapperType else kind_of(value)
        if isinstance(value, enum.Enum):
            return "enum", type(value).__module__, _name(type(value)), value.name
        if isinstance(value, np.generic):
            return "scalar", value.dtype.str, value.tobytes()
        if isinstance(value, str):
            return "".join(value)
        if isinstance(value, tuple | frozenset | range):
            items = (value.start, value.stop, value.step) if isinstance(value, range) else value
            encoded = [self.encode(item, (*path, i)) for i, item in enumerate(items)]
            return "tuple", type(value).__module__, _name(type(value)), encoded
        if type(value) is functools.partial:
            return "partial", [self.encode(getattr(value, name), (*path, name)) for name in _OF_A_PARTIAL]
        if isinstance(value, complex):
            return "complex", value.real, value.imag
        if kind in ("plain", "fixed", "namespace", "wrapper") or is_ours(value):
            return "fixed", _name(value), value.__module__ if isinstance(value, type) else None
        if id(value) in self.numbers:
            return "same", self.numbers[id(value)]
        self._alive.append(value)
        number = self.numbers[id(value)] = len(self.numbers)
        return kind, number, type(value).__module__, _name(type(value)), self._content(kind, value, path)

    def _content(self, kind: str, value: Any, path: Path) -> Any:
        if kind == "tensor":
            storage = value.untyped_storage()
            if storage.data_ptr() not in self._blocks:
                self._blocks[storage.data_ptr()] = len(self.memory)
                self.memory.append(torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage).clone())
            view = value.storage_offset(), tuple(value.shape), value.stride()
            return self._blocks[storage.data_ptr()], value.is_cpu, value.dtype, view
        if kind == "array":
            if value.dtype.hasobject or value.dtype.names:
                return None, value.shape, self.encode(value.ravel().tolist(), path)
            return value.dtype.str, value.shape, value.tobytes()
        if kind == "generator":
            return self.encode(rng.get_state(value), path)
        if kind in ("list", "set"):
            return getattr(value, "maxlen", None), [self.encode(item, (*path, i)) for i, item in enumerate(value)]
        if kind == "dict":
            return [(self.encode(key, path), self.encode(item, (*path, str(key)))) for key, item in value.items()]
        if kind == "function":
            return _name(value), self.members(value, path)
        opaque = isinstance(value, Iterator) or not (hasattr(value, "__dict__") or declared_slots(value.__class__))
        if opaque and type(value) is not object and not self.info.names.isdisjoint(path[1:]):
            raise NotImplementedError(
                f"This VMAS env cannot be saved exactly: {show(path)} is a {type(value).__name__}, whose state cannot "
                "be read. Keep the scenario's state in tensors, arrays, numbers, lists, dicts and plain objects."
            )
        return None if opaque else self.members(value, path)


class _Decoder:
    """Follows the saved tree and the live objects side by side. `old` is always the live value at the same path."""

    def __init__(self, info: ScenarioInfo, memory: list[Tensor], saved_on_cpu: bool) -> None:
        self.device, self._saved_on_cpu = info.sim.device, saved_on_cpu
        self.made: dict[Any, Any] = dict(roots(info.sim))
        self._memory, self._storages = memory, dict[int, Any]()
        self._claimed = {id(top) for top in self.made.values()}
        live = [place.get() for place in info.find().values()]
        self._known = {_name(type(value)): type(value) for value in live}
        self._known |= {_name(value): value for value in live if isinstance(value, type)}
        self._code = {_name(value): value for value in live if kind_of(value) in _KNOWN_BY_NAME}

    def fill(self, target: Any, saved: dict[str, Any], path: Path) -> None:
        current = _members(target, path)
        for name in current.keys() - saved.keys():
            current[name].set(ABSENT)
        for name, item in saved.items():
            place = Place(Attributes(target) if name in declared_slots(target.__class__) else vars(target), name)
            place.set(self.decode(item, place.get(), (*path, name)))

    def _class(self, module: str, name: str, path: Path) -> Any:
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        found = self._known.get(name, found)
        if not isinstance(found, type):
            raise ValueError(f"Cannot load {show(path)}: its class {module}.{name} is not imported in this process.")
        return found

    def decode(self, saved: Any, old: Any, path: Path) -> Any:
        if type(saved) is not tuple:
            return saved
        kind, *rest = saved
        if kind == "same":
            return self.made[rest[0]]
        if kind == "enum":
            return self._class(rest[0], rest[1], path)[rest[2]]
        if kind == "scalar":
            return np.frombuffer(rest[1], rest[0])[0] if rest[1] else np.dtype(rest[0]).type()
        if kind == "complex":
            return complex(*rest)
        if kind == "fixed":
            return self._class(rest[1], rest[0], path) if rest[1] else self._existing(rest[0], old, path)
        if kind == "partial":
            function, args, keywords = (
                self.decode(part, getattr(old, name, ABSENT), (*path, name))
                for name, part in zip(_OF_A_PARTIAL, rest[0], strict=True)
            )
            return functools.partial(function, *args, **keywords)
        if kind == "tuple":
            cls = self._class(rest[0], rest[1], path)
            items = self._items(rest[2], old if isinstance(old, tuple) else (), path)
            return range(*items) if cls is range else cls(items) if cls is frozenset else tuple.__new__(cls, items)
        number, module, name, content = rest
        fits = _name(type(old)) == name and old is not ABSENT and id(old) not in self._claimed
        value: Any
        if kind in ("tensor", "array"):
            value = self._tensor(content, old) if kind == "tensor" else self._array(content, path)
        elif kind == "function":
            value = self._existing(content[0], old, path)
        elif fits or (kind == "object" and content is None):
            value = None if old is ABSENT else old
        else:
            value = self._new(kind, self._class(module, name, path), content, path)
        self.made[number] = value
        self._claimed.add(id(value))
        self._refill(kind, value, content, path)
        return value

    def _items(self, saved: list[Any], old: Any, path: Path) -> list[Any]:
        olds = dict(enumerate(old))
        return [self.decode(item, olds.get(i, ABSENT), (*path, i)) for i, item in enumerate(saved)]

    def _existing(self, name: str, old: Any, path: Path) -> Any:
        if old is not ABSENT and _name(old) == name:
            return old
        if name == "device":
            return torch.device(self.device)
        if name not in self._code:
            raise ValueError(f"Cannot load {show(path)}: it was {name}, which this env's scenario does not hold.")
        return self._code[name]

    def _new(self, kind: str, cls: type, content: Any, path: Path) -> Any:
        if kind == "generator":
            return np.random.default_rng() if cls is np.random.Generator else cls()
        if cls is deque:
            return deque(maxlen=content[0])
        if kind != "object" and cls.__name__ not in _MAKEABLE:
            raise ValueError(f"Cannot load {show(path)}: this env has no {cls.__name__} there, and we cannot make one.")
        return cls.__new__(cls)  # type: ignore[call-overload]

    def _refill(self, kind: str, value: Any, content: Any, path: Path) -> None:
        if kind == "generator":
            rng.set_state(value, self.decode(content, ABSENT, path))
        elif kind in ("list", "set"):
            refill(value, self._items(content[1], value, path))
        elif kind == "dict":
            olds, pairs = dict(value), {}
            for key, item in content:
                key = self.decode(key, ABSENT, path)
                pairs[key] = self.decode(item, olds.get(key, ABSENT), (*path, str(key)))
            refill(value, pairs)
        elif kind == "function":
            for name, place in _members(value, path).items():
                if name in content[1]:
                    place.set(self.decode(content[1][name], place.get(), (*path, name)))
        elif kind == "object" and content is not None:
            self.fill(value, content, path)

    def _tensor(self, content: Any, old: Any) -> Tensor:
        block, on_cpu, dtype, view = content
        if self._saved_on_cpu:  # Every tensor was on the CPU, so only the live one shows whether it belongs there.
            on_cpu = isinstance(old, Tensor) and old.is_cpu
        if block not in self._storages:
            self._storages[block] = self._memory[block].to("cpu" if on_cpu else self.device, copy=True)
        memory = self._storages[block]
        value = torch.empty(0, dtype=dtype, device=memory.device).set_(memory.untyped_storage(), *view)
        if isinstance(old, Tensor) and old.is_leaf and (old.requires_grad or isinstance(old, torch.nn.Parameter)):
            old.detach().copy_(value)  # An optimiser knows this tensor by identity.
            return old
        return value

    def _array(self, content: Any, path: Path) -> np.ndarray:
        dtype, shape, data = content
        if dtype is None:
            return np.fromiter(self.decode(data, ABSENT, path), object).reshape(shape)
        return np.frombuffer(data, dtype).reshape(shape).copy()


def _outside(info: ScenarioInfo) -> dict[str, str]:
    """Digest the module globals and class attributes that the scenario uses. They are not the env's to restore."""
    inside, digests = walk(info.sim), {}
    for path, place in info.find().items():
        kind = kind_of(value := place.get())
        if path in inside or kind == "set":
            continue
        if kind in ("tensor", "array"):
            value = value.tolist()
        elif kind in ("list", "dict"):
            value = len(value)  # Each item has a digest of its own.
        elif not places.is_plain(value):
            continue
        # The module's name is left out, as a script is __main__ in one process and imported in another.
        digests[show(path[2:])] = hashlib.sha1(repr(value).encode(), usedforsecurity=False).hexdigest()[:12]
    return digests


def save(info: ScenarioInfo) -> dict[str, Any]:
    """Return the simulator's state, or raise `NotImplementedError` with the part that cannot be saved."""
    encoder = _Encoder(info)
    objects = {name: encoder.members(top, (name,)) for name, top in roots(info.sim).items()}
    on_cpu = torch.device(info.sim.device).type == "cpu"
    return {"objects": objects, "memory": encoder.memory, "outside": _outside(info), "on_cpu": on_cpu}


def load(info: ScenarioInfo, state: dict[str, Any]) -> None:
    """Give the simulator a state from `save`."""
    tops = roots(info.sim)
    if tops.keys() != state["objects"].keys():
        raise ValueError(f"This state is of a world with other entities: {sorted(tops.keys() ^ state['objects'])}.")
    # Another release may have found more or fewer globals, so only those that both have found are compared.
    if differing := [name for name, digest in _outside(info).items() if state["outside"].get(name, digest) != digest]:
        raise ValueError(
            f"The scenario uses {differing[0]}, a module global or class attribute, whose value is not what it was "
            "when this state was saved. Set it back before loading, or keep it on the scenario object."
        )
    decoder = _Decoder(info, state["memory"], state["on_cpu"])
    for name, members in state["objects"].items():
        decoder.fill(tops[name], members, (name,))
