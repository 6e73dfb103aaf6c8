"""Keeps some envs as they are while the simulator works on the whole batch."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.objects.places import ABSENT, Path, Place, attributes, is_plain, kind_of
from marl_envs.objects.snapshot import differences, equal
from marl_envs_adapters.vmas.scenario_info import INTERLEAVED, ScenarioInfo
from marl_envs_adapters.vmas.state import Places, record, roots, tensors


def along(mask: Tensor, axis: int, tensor: Tensor) -> Tensor:
    """Shape a `[B]` mask to broadcast along one axis of `tensor`."""
    return mask.to(tensor.device).view(-1, *[1] * (tensor.ndim - axis - 1))


class KeptEnvs:
    """Records the state now, so that one call of `put_back` can return the envs in `keep`, `[B]`, to it.

    An env's own state is its rows of tensors and arrays, and its entries in lists and dicts. With `shared`, all else
    that a step can read is put back too. State that only resets read, such as the position in a dataset, never is.
    `after_reset` also puts back a tensor such as `[B * n]`, on the assumption that each env's entries are adjacent.
    """

    def __init__(self, info: ScenarioInfo, keep: Tensor, after_reset: bool, shared: bool) -> None:
        info.prepare()
        self._info, self._keep, self._after_reset, self._shared = info, keep.cpu(), after_reset, shared
        self._moved = set((~self._keep).nonzero().flatten().tolist())
        self._shared_changes: list[Path] = []
        self.before = record(info.find())

    def put_back(self) -> list[Path]:
        """Return the kept envs to the recorded state, and list the shared values that had to be put back."""
        values, contents = self.before.values, self.before.contents
        # A new object that holds rows of envs stays, and the kept rows are written into it, by their paths.
        tops = roots(self._info.sim).items()
        renewed: set[Path] = {(name,) for name, top in tops if values.get((name,), top) is not top}
        self._replaced_roots = {id(values[path]) for path in renewed}
        for (path, place), old in zip(self.before.places.items(), values.values(), strict=True):
            if renewed and path[:-1] in renewed:
                if path not in self._state_now:
                    continue
                place = self._state_now[path]
            if (new := place.get()) is old and path not in contents:
                continue
            kind, held = kind_of(old), contents.get(path, old)
            if kind in ("tensor", "array"):
                are_tensors = kind == kind_of(new) == "tensor" and held.device == new.device
                is_same = held.equal(new) if are_tensors else equal(held, new)  # The slower test for NaN comes last.
                changed = not (is_same or self._merge(path, place, held, new) or equal(held, new))
            elif kind in ("plain", "set") or (kind == "tuple" and is_plain(old)):
                changed = not equal(held, new)
            elif new is not old and self._is_renewed(path, old, new):
                renewed.add(path)
                continue
            else:
                changed = kind != "generator" and (new is not old or (kind == "list" and len(new) != len(held)))
            if changed and self._must_undo(path, held, new):
                self.before.restore_at(path, place)
            elif new is old and kind in ("dict", "object"):
                entries = new if kind == "dict" else attributes(new)
                for key in entries.keys() - held.keys() if kind == "dict" or len(entries) > len(held) else ():
                    if self._must_undo((*path, key), ABSENT, entries[key]):
                        del entries[key]
        return self._shared_changes

    @cached_property
    def _state_now(self) -> Places:
        return self._info.find()

    @cached_property
    def _above_rows(self) -> set[Path]:
        """The paths at or above state that is kept for each env."""
        values = self.before.values.items()
        found = [path for path, old in values if id(old) in self._replaced_roots or self._axis(path) is not None]
        return {path[:depth] for path in found for depth in range(2, len(path) + 1)}

    def _axis(self, path: Path) -> int | None:
        if kind_of(old := self.before.values.get(path)) not in ("tensor", "array", "list", "dict"):
            return None
        return self._info.likely_axis(path, self.before.places[path], self.before.contents.get(path, old))

    def _is_renewed(self, path: Path, old: Any, new: Any) -> bool:
        return (
            type(new) is type(old)
            and (not isinstance(old, list | tuple) or len(new) == len(old))
            and path in self._above_rows
            and not any(new is known for known in self.before.values.values())
        )

    def _merge(self, path: Path, place: Place, old: Any, new: Any) -> bool:
        """Put back the kept rows of a tensor or array. Return False if it has no rows to put back."""
        if kind_of(new) != kind_of(old):
            return self._axis(path) is not None  # For example, the reset has set a cache to None.
        axis, keep = self._axis(path), self._keep
        if axis is not None and isinstance(new, Tensor) and new.ndim == 0:
            place.set(new := new.expand_as(old).clone())  # The reset assigned one env's value to the whole batch.
        if new.shape != old.shape:
            return False
        if axis is None:
            return _spares(old, new, keep)
        if axis == INTERLEAVED:
            if not self._after_reset or _spares(old, new, keep, repeated=True):
                return True
            axis = next(axis for axis, size in enumerate(old.shape) if size % len(keep) == 0)
            keep = keep.repeat_interleave(old.shape[axis] // len(keep))
        _write_rows(place, axis, keep, old, in_place=new is self.before.values[path])
        return True

    def _must_undo(self, path: Path, old: Any, new: Any) -> bool:
        """Return whether a change must be undone, and note it if it is a change to shared state."""
        for depth in range(2, len(path)):
            parent, key = path[:depth], path[depth]
            if (axis := self._axis(parent)) is not None:
                return axis == 0 and key in range(len(self._keep)) and key not in self._moved
            entries = self.before.contents.get(parent)
            # A dict may be keyed by env index, although it lacks an entry for some envs.
            by_index = key in self._moved and isinstance(entries, dict)
            if by_index and not (entries and self._info.has_fixed_shape(parent, entries)):
                return False
        if not self._shared or not self._info.step_reads(path, new) or self._concerns_moved_envs(old, new):
            return False
        if not self._is_equal_copy(path):
            self._shared_changes.append(path)
        return True

    def _concerns_moved_envs(self, old: Any, new: Any) -> bool:
        """Return whether a change only adds or removes the indices of envs that are not kept, or makes new rows."""
        if isinstance(new, Tensor | np.ndarray):
            return (old is None or old is ABSENT) and len(self._keep) in new.shape
        if not (isinstance(old, set | list) and isinstance(new, set | list)):
            return False
        if not all(isinstance(item, int) for item in (*old, *new)) or (isinstance(old, list) and len(old) == len(new)):
            return False
        return set() < set(old) ^ set(new) <= self._moved

    def _is_equal_copy(self, path: Path) -> bool:
        """Return whether the object at `path` was only replaced by an equal one."""
        old = self.before.values.get(path, ABSENT)
        if is_plain(old) or old is ABSENT or self._state_now.get(path, self.before.places[path]).get() is old:
            return False
        before, after = (
            {at: place for at, place in state.items() if len(at) == 1 or at[: len(path)] == path}
            for state in ({**self.before.places, path: Place.of(old)}, self._state_now)
        )
        if any(place.get() is ABSENT for place in (*before.values(), *after.values())):
            return False
        return not differences(
            *(record(each, with_tensors=False).summary() | tensors(each) for each in (before, after))
        )


def _spares(old: Any, new: Any, keep: Tensor, repeated: bool = False) -> bool:
    """Return whether the kept envs are unchanged along some axis of the batch's size (`repeated`: of a multiple)."""
    differs = torch.as_tensor((new != old) & ((new == new) | (old == old))).cpu()
    for axis, size in enumerate(differs.shape):
        times, rest = divmod(size, len(keep))
        if not rest and (times == 1 or repeated):
            orders = keep.repeat_interleave(times), keep.repeat(times)
            if not all((differs & along(rows, axis, differs)).any() for rows in orders):
                return True
    return False


def _write_rows(place: Place, axis: int, keep: Tensor, old: Any, in_place: bool) -> None:
    new = place.get()
    if isinstance(new, np.ndarray):
        rows = (slice(None),) * axis + (keep.numpy(),)
        array = new if in_place else new.copy()
        array[rows] = old[rows]
        place.set(array)
        return
    merged = torch.where(along(keep, axis, new), old.to(new.dtype), new)
    if equal(merged, new):
        return
    if in_place and 0 not in new.stride() and not new.requires_grad:
        new.copy_(merged)
    else:
        place.set(merged)
