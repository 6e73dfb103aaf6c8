"""Keeps some envs as they are while the simulator works on the whole batch."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.tracing.paths import Path
from marl_envs_adapters.vmas.sandbox import same, summarise
from marl_envs_adapters.vmas.scenario_info import INTERLEAVED, ScenarioInfo
from marl_envs_adapters.vmas.snapshot import ABSENT, Snapshot, equal, read
from marl_envs_adapters.vmas.state import Slot, is_plain, kind_of, roots


def along(mask: Tensor, axis: int, tensor: Tensor) -> Tensor:
    """Shape a `[B]` mask to broadcast along one axis of `tensor`."""
    return mask.to(tensor.device).view([-1 if each == axis else 1 for each in range(tensor.ndim)])


class KeptEnvs:
    """Records the state now, so that `put_back` can return the envs in `keep`, `[B]`, to it. Use it once.

    An env's own state is its rows of tensors and arrays, and its entries in lists and dicts. With `shared`, whatever
    else a step can read is put back too. State that only resets read, such as the position in a dataset, never is.
    """

    def __init__(self, info: ScenarioInfo, keep: Tensor, after_reset: bool, shared: bool) -> None:
        info.prepare()
        self._after_reset = after_reset
        self._info, self._keep, self._shared = info, keep.cpu(), shared
        self._old = Snapshot(info.find())
        self._roots = roots(info.sim)
        owners: dict[Path, Any] = {(name,): top for name, top in self._roots.items()}
        owners |= {path: value for path, value in self._old.values.items() if kind_of(type(value)) == "object"}
        self._attributes = [(path, vars(each), len(vars(each))) for path, each in owners.items() if _has_dict(each)]
        self._shared_changes: list[Path] = []

    def put_back_all(self) -> None:
        """Return every env to the recorded state, and also the state that only resets read."""
        for path in self._old.slots:
            self._old.restore(path)
        for _, attributes, count in self._attributes:
            for name in list(attributes)[count:]:
                del attributes[name]

    def put_back(self) -> list[Path]:
        """Return the kept envs to the recorded state, and list the shared state whose change that has undone."""
        values, contents = self._old.values, self._old.contents
        # Objects that were made anew and hold rows of envs stay, and what is below them is put back by its path.
        renewed: set[Path] = {(name,) for name in self._renewed_roots}
        for path, slot in self._old.slots.items():
            if renewed and path[:-1] in renewed:
                if path not in self._slots_now:
                    continue
                slot = self._slots_now[path]
            old, new = values[path], read(slot)
            if new is old and path not in contents:
                continue
            kind = kind_of(type(old))
            if kind in ("tensor", "array"):
                if not equal(before := contents.get(path, old), new) and not self._merge(path, slot, before, new):
                    self._undo(path, slot, new)
            elif kind == "set" or is_plain(old):
                if not equal(contents.get(path, old), new):
                    self._undo(path, slot, new)
            elif new is not old:
                if self._is_renewed(path, old, new):
                    renewed.add(path)
                elif kind != "generator":
                    self._undo(path, slot, new)
            elif kind == "dict":
                self._remove(path, new, new.keys() - contents[path].keys())
            elif len(new) != len(contents[path]):
                self._undo(path, slot, new)
        for path, attributes, count in self._attributes:
            if len(attributes) > count:
                self._remove(path, attributes, list(attributes)[count:])
        return self._shared_changes

    @cached_property
    def _slots_now(self) -> dict[Path, Slot]:
        return self._info.find()

    @cached_property
    def _moved(self) -> set[int]:
        return set((~self._keep).nonzero().flatten().tolist())

    @cached_property
    def _renewed_roots(self) -> dict[str, Any]:
        now = roots(self._info.sim)
        return {name: top for name, top in self._roots.items() if now.get(name, top) is not top}

    @cached_property
    def _above_rows(self) -> set[Path]:
        """The paths at or above state that is kept for each env."""
        replaced = set(map(id, self._renewed_roots.values()))
        found = [path for path, old in self._old.values.items() if id(old) in replaced or self._axis(path) is not None]
        return {path[:depth] for path in found for depth in range(2, len(path) + 1)}

    def _axis(self, path: Path) -> int | None:
        old = self._old
        if path not in old.contents:
            return None
        return self._info.likely_axis(path, old.slots[path], old.contents[path])

    def _is_renewed(self, path: Path, old: Any, new: Any) -> bool:
        return (
            type(new) is type(old)
            and (not isinstance(old, list | tuple) or len(new) == len(old))
            and path in self._above_rows
            and not any(new is known for known in self._old.values.values())
        )

    def _merge(self, path: Path, slot: Slot, old: Any, new: Any) -> bool:
        """Put back the kept rows of a tensor or array. Return False if it has no rows to put back."""
        if kind_of(type(new)) != kind_of(type(old)):
            return self._axis(path) is not None  # such as a cache that a reset has cleared
        axis, keep = self._axis(path), self._keep
        if axis is not None and isinstance(new, Tensor) and new.ndim == 0:
            slot.set(new := new.expand_as(old).clone())  # one env's value was assigned to the whole batch
        if new.shape != old.shape:
            return False
        if axis is None:
            return _spares(old, new, keep)
        if axis == INTERLEAVED:
            if not self._after_reset or _spares(old, new, keep, repeated=True):
                return True
            axis = next(axis for axis, size in enumerate(old.shape) if size % len(keep) == 0)
            keep = keep.repeat_interleave(old.shape[axis] // len(keep))
        _write_rows(slot, axis, keep, old, in_place=new is self._old.values[path])
        return True

    def _undo(self, path: Path, slot: Slot, new: Any) -> None:
        old = self._old.contents.get(path, self._old.values[path])
        if self._is_due(path, old, new):
            self._old.restore(path, slot)

    def _remove(self, path: Path, holder: dict[Any, Any], keys: Any) -> None:
        for key in keys:
            if self._is_due((*path, key), ABSENT, holder[key]):
                del holder[key]

    def _is_due(self, path: Path, old: Any, new: Any) -> bool:
        """Return whether a change must be undone, and note if it is one to shared state."""
        for depth in range(2, len(path)):
            parent, key = path[:depth], path[depth]
            if (axis := self._axis(parent)) is not None:
                return axis == 0 and key in range(len(self._keep)) and key not in self._moved
            if key in self._moved and self._may_be_by_index(parent):
                return False
        if not self._shared or not self._info.step_reads(path, new) or self._concerns_moved_envs(old, new):
            return False
        if not self._is_same_below(path):
            self._shared_changes.append(path)
        return True

    def _may_be_by_index(self, path: Path) -> bool:
        """Return whether `path` is a dict that may be keyed by env index, though it lacks an entry for some envs."""
        entries = self._old.contents.get(path)
        return isinstance(entries, dict) and not (entries and self._info.has_fixed_shape(path, entries))

    def _concerns_moved_envs(self, old: Any, new: Any) -> bool:
        """Return whether a change only adds or removes the indices of envs that are not kept, or makes new rows."""
        if isinstance(new, Tensor | np.ndarray):
            return (old is None or old is ABSENT) and len(self._keep) in new.shape
        if not (isinstance(old, set | list) and isinstance(new, set | list)):
            return False
        if not all(isinstance(item, int) for item in (*old, *new)) or (isinstance(old, list) and len(old) == len(new)):
            return False
        return set() < set(old) ^ set(new) <= self._moved

    def _is_same_below(self, path: Path) -> bool:
        """Return whether an object was only replaced by a copy of itself."""
        old = self._old
        if path not in old.values or read(self._slots_now.get(path, old.slots[path])) is old.values[path]:
            return False
        before, after = (
            {at: slot for at, slot in slots.items() if at[: len(path)] == path}
            for slots in (old.slots, self._slots_now)
        )
        before[path] = Slot([old.values[path]], 0, None)
        if any(read(slot) is ABSENT for slot in (*before.values(), *after.values())):
            return False
        return summarise(self._info.sim, before) == summarise(self._info.sim, after) and all(
            same(slot.get(), after[at].get()) for at, slot in before.items() if isinstance(slot.get(), Tensor)
        )


def _has_dict(value: Any) -> bool:
    return type(getattr(value, "__dict__", None)) is dict


def _spares(old: Any, new: Any, keep: Tensor, repeated: bool = False) -> bool:
    """Return whether some axis of the batch's size, or with `repeated` of a multiple, is unchanged in the kept envs."""
    differs = torch.as_tensor((new != old) & ((new == new) | (old == old))).cpu()
    for axis, size in enumerate(differs.shape):
        times, rest = divmod(size, len(keep))
        if not rest and (times == 1 or repeated):
            orders = keep.repeat_interleave(times), keep.repeat(times)
            if not all((differs & along(rows, axis, differs)).any() for rows in orders):
                return True
    return False


def _write_rows(slot: Slot, axis: int, keep: Tensor, old: Any, in_place: bool) -> None:
    new = slot.get()
    if isinstance(new, np.ndarray):
        rows = (slice(None),) * axis + (keep.numpy(),)
        array = new if in_place else new.copy()
        array[rows] = old[rows]
        slot.set(array)
        return
    merged = torch.where(along(keep, axis, new), old.to(new.dtype), new)
    if same(merged, new):
        return
    if in_place and 0 not in new.stride() and not new.requires_grad:
        new.copy_(merged)
    else:
        slot.set(merged)
