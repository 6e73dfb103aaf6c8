"""Runs a scenario's code on copies of its state, reports what it reads and writes, and takes all of it back."""

import io
import itertools
import types
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs import rng
from marl_envs.tracing.paths import Attributes, Path, refill
from marl_envs_adapters.vmas.private import Sim
from marl_envs_adapters.vmas.state import Slot, is_plain, kind_of, roots

Find = Callable[[], dict[Path, Slot]]

_SHAPE_ONLY = frozenset(
    {"dim", "ndimension", "size", "numel", "__len__", "is_floating_point", "new_zeros", "new_ones", "new_empty"}
    | {"new_full", "new_tensor", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"}
)
_SHAPE_PROPERTIES = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda"})
_OVERWRITING = frozenset({"zero_", "fill_", "copy_", "uniform_", "normal_", "random_"})


class _Untouched(Tensor):
    """The class of a tensor until its values are first read or wholly overwritten, when it notes which."""

    @classmethod
    def __torch_function__(cls, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        blind = name in _SHAPE_ONLY or (
            name == "__get__" and getattr(func.__self__, "__name__", "") in _SHAPE_PROPERTIES
        )
        whole = name in _OVERWRITING or (name == "__setitem__" and _selects_all(args[1]))
        spared = args[0] if args and (blind or whole) else None
        # How a reset of one env writes its row: x[i] = ..., or torch.where(mask, new, x).
        target = args[0] if name == "__setitem__" else args[2] if name == "where" and len(args) == 3 else None
        if type(target) is _Untouched:
            target.__dict__["patched"] = True
        _touch([*args[spared is not None :], *kwargs.values()])
        if type(spared) is not _Untouched:
            return func(*args, **kwargs)
        spared.__class__ = Tensor  # type: ignore[assignment]
        if whole:
            spared.__dict__["overwritten"] = True
        try:
            return func(*args, **kwargs)
        finally:
            if blind:
                spared.__class__ = _Untouched


def _selects_all(index: Any) -> bool:
    if isinstance(index, tuple):
        return all(map(_selects_all, index))
    return index is None or index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def _touch(values: Any) -> None:
    for value in values:
        if type(value) is _Untouched:
            value.__class__ = Tensor  # type: ignore[assignment]
        elif isinstance(value, list | tuple):
            _touch(value)
        elif isinstance(value, slice):
            _touch((value.start, value.stop, value.step))


def unwrapped(value: Any) -> Any:
    """Return the object behind a method such as `count().__next__`, and any other value as it is."""
    return value.__self__ if isinstance(value, types.MethodWrapperType) else value


def fork(slot: Slot) -> Any:
    """Put a copy of a built-in iterator in its slot, and return one that stays where it is; None if it has no copy."""
    held = slot.get()
    kept = unwrapped(held)
    # A method cannot be bound to another object.
    if (
        not isinstance(kept, Iterator)
        or isinstance(kept, io.IOBase)
        or hasattr(kept, "__dict__")
        or slot.key == "__self__"
    ):
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            trial = shallow_copy(kept)
    except TypeError:  # a generator, or from Python 3.14 one of itertools' objects
        kept, trial = itertools.tee(kept)
    if isinstance(held, types.MethodWrapperType):
        kept, trial = getattr(kept, held.__name__), getattr(trial, held.__name__)
    slot.set(trial)
    return kept


def same(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors hold the same values, counting NaN as equal to NaN."""
    if a.shape != b.shape or a.device != b.device:
        return False
    return torch.equal(a, b) or (a.is_floating_point() and bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _comparable(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        array = np.asarray(value)
        return array.shape, array.tobytes()
    return value


def summarise(sim: Sim, slots: dict[Path, Slot]) -> dict[Path, Any]:
    """Return the Python-side state in a form that compares. A tensor only counts as being one."""
    first: dict[int, Any] = {id(top): name for name, top in roots(sim).items()}
    summary: dict[Path, Any] = {}
    for path, (holder, key, _) in slots.items():
        value = holder[key]
        kind = kind_of(type(value))
        if kind == "plain":
            summary[path] = value if value == value else "nan"
        elif kind == "tensor":
            summary[path] = Tensor
        elif kind == "fixed" or (kind == "tuple" and is_plain(value)):
            summary[path] = value
        elif kind == "set":
            summary[path] = frozenset(value)
        elif kind in ("array", "generator"):
            summary[path] = kind, _comparable(value if kind == "array" else rng.get_state(value))
        elif kind in ("function", "bound"):
            code = getattr(value, "__code__", None) or getattr(value, "__name__", kind)
            summary[path] = code, *filter(is_plain, getattr(value, "__defaults__", None) or ())
        else:
            summary[path] = type(value), path if kind == "tuple" else first.setdefault(id(value), path)
    return summary


def differences(before: dict[Path, Any], after: dict[Path, Any]) -> list[Path]:
    """Return the paths at which two summaries differ, those that only one of them has included."""
    return [path for path in before | after if path not in before or path not in after or before[path] != after[path]]


def copy_tensors(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Return a copy of each tensor by its `id`. Copies with no graph share memory where the originals do."""
    unique = {id(tensor): tensor for tensor in tensors}
    homes = {key: tensor.untyped_storage().data_ptr() for key, tensor in unique.items()}
    users = Counter(homes.values())
    storages: dict[int, Any] = {}
    copies = {}
    for key, tensor in unique.items():
        if tensor.requires_grad or not tensor.numel() or (users[homes[key]] == 1 and tensor.is_contiguous()):
            copies[key] = tensor.clone()
        else:
            if homes[key] not in storages:
                storages[homes[key]] = tensor.untyped_storage().clone()
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            copies[key] = tensor.new_empty(0).set_(storages[homes[key]], *place)
            copies[key].__dict__["aliased"] = True
    return copies


class Effects(NamedTuple):
    """What some code did. `written` and `in_place` cover tensors, and `python` the rest of the state."""

    tensors: dict[Path, Tensor]
    read: set[Path]
    written: set[Path]
    in_place: set[Path]
    python: list[Path]


class Sandbox:
    """Inside `with Sandbox(sim, find)`, the simulator runs on copies; afterwards its very same objects are back.

    `slots` and `originals` (the tensors) describe the state on entry.
    """

    def __init__(self, sim: Sim, find: Find) -> None:
        self._sim, self._find = sim, find

    def __enter__(self) -> "Sandbox":
        self.slots = self._find()
        self.summary = summarise(self._sim, self.slots)
        self.originals: dict[Path, Tensor] = {}
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._others: list[tuple[Slot, Any]] = []
        iterators: list[Slot] = []
        for top in roots(self._sim).values():
            self._keep(top, "object")
        for path, slot in self.slots.items():
            value = slot.holder[slot.key]
            kind = kind_of(type(value))
            if kind == "tensor":
                self.originals[path] = value
            elif kind == "object" and isinstance(unwrapped(value), Iterator):
                iterators.append(slot)
            elif kind != "plain":
                self._keep(value, kind)
            if type(slot.holder) is Attributes or path[0] == "global":
                self._others.append((slot, value))
        for slot in iterators:
            if (kept := fork(slot)) is None:
                self._keep(unwrapped(slot.get()), "object")
            else:
                self._others.append((slot, kept))
        # Parameters belong to a model that the scenario only uses, and an optimiser knows them by identity.
        ordinary = {path: tensor for path, tensor in self.originals.items() if type(tensor) in (Tensor, _Untouched)}
        copies = copy_tensors(list(ordinary.values()))
        self._copies = {path: copies[id(tensor)] for path, tensor in ordinary.items()}
        for path, copy in self._copies.items():
            copy.__class__ = _Untouched
            try:
                self.slots[path].set(copy)
            except AttributeError:  # the arguments of a partial cannot be replaced
                copy.__class__ = Tensor
        return self

    def _keep(self, value: Any, kind: str) -> None:
        if kind == "object":
            value, kind = getattr(value, "__dict__", None), "dict"
        if kind == "generator":
            self._contents[id(value)] = value, rng.get_state(value)
        elif isinstance(value, dict | list | deque | set) or (kind == "array" and value.flags.writeable):
            self._contents[id(value)] = value, dict(value) if kind == "dict" else value.copy()

    def touched(self) -> set[Path]:
        """Return the tensors whose values on entry have been read so far."""
        return {path for path, copy in self._copies.items() if type(copy) is Tensor and "overwritten" not in vars(copy)}

    def consulted(self) -> set[Path]:
        """Return the touched tensors whose first use was not merely to have some of their rows replaced."""
        return {path for path in self.touched() if "patched" not in vars(self._copies[path])}

    def effects(self) -> Effects:
        """Return what has been done since entry. This ends the watch."""
        slots = self._find()
        now = {path: value for path, slot in slots.items() if kind_of(type(value := slot.get())) == "tensor"}
        written = {path for path, tensor in now.items() if tensor is not self._copies.get(path, tensor)}
        written |= now.keys() - self.originals.keys()
        _touch([now[path] for path in written])  # moving a tensor to another slot reads it
        read = self.touched() | (self.originals.keys() - self._copies.keys())
        self.stop_watching()
        in_place = {
            path
            for path, copy in self._copies.items()
            if now.get(path) is copy
            and (
                "overwritten" in vars(copy)
                or ((path in read or "aliased" in vars(copy)) and not same(copy, self.originals[path]))
            )
        }
        return Effects(now, read, written | in_place, in_place, differences(self.summary, summarise(self._sim, slots)))

    def stop_watching(self) -> None:
        """Make the copies ordinary tensors."""
        for copy in self._copies.values():
            copy.__class__ = Tensor

    def __exit__(self, *_: object) -> None:
        self.stop_watching()
        for value, content in self._contents.values():
            if isinstance(value, dict | set | list | deque):
                refill(value, content)
            elif isinstance(value, np.ndarray):
                value[...] = content
            else:
                rng.set_state(value, content)
        for slot, value in self._others:
            if slot.get() is not value:
                slot.set(value)
