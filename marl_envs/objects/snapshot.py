"""Records what some places hold, in order to compare them later or to put them back."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from operator import getitem, is_
from typing import Any

import torch

from marl_envs.objects.generators import get_state, is_global, set_state
from marl_envs.objects.places import ABSENT, Path, Place, attributes, is_plain, kind_of, refill

_COMMON = frozenset({type(None), bool, int, float, str})  # These are passed over without a call, for speed.


def equal(first: Any, second: Any) -> bool:
    """Say whether two values are equal, counting NaN as equal to NaN.

    Tensors, arrays, plain values and containers of them compare by value, and any other object by identity.

    >>> import numpy as np
    >>> equal({"a": [np.array([np.nan])]}, {"a": [np.array([np.nan])]}), equal(object(), object())
    (True, False)
    """
    kind = kind_of(first)
    if first is second or kind != kind_of(second):
        return first is second
    if kind == "tensor":
        if first.shape != second.shape or first.device != second.device:
            return False
        if (same := first.equal(second)) or not (nan := first.isnan()).any():
            return bool(same)
        return bool(((first == second) | (nan & second.isnan())).all())
    if kind == "array":
        return (first.shape, first.dtype) == (second.shape, second.dtype) and first.tobytes() == second.tobytes()
    if kind == "dict":
        return first.keys() == second.keys() and all(equal(part, second[key]) for key, part in first.items())
    if kind in ("list", "tuple"):
        return len(first) == len(second) and all(map(equal, first, second))
    return kind in ("plain", "set", "fixed") and bool(first == second or (first != first and second != second))


def differences(before: Mapping[Path, Any], after: Mapping[Path, Any]) -> list[Path]:
    """Return the paths at which two results of `Snapshot.summary` differ, including those that only one has."""
    return [path for path in {**before, **after} if not equal(before.get(path, ABSENT), after.get(path, ABSENT))]


def contents(value: Any) -> Any:
    """Return a shallow copy of what `value` holds, or `ABSENT` if it holds nothing that we could write back.

    That is a container's items, an object's attributes, an array's numbers or a generator's state. The global
    generators are left out, because other threads draw from them too.
    """
    kind = kind_of(value)
    if kind == "tensor":
        is_dense = value.layout is torch.strided and not (value.is_meta or value.is_nested)
        if torch.nn.parameter.is_lazy(value) or not is_dense or value.grad_fn is not None or 0 in value.stride():
            return ABSENT
        return value.detach().clone()
    if kind == "array":
        return value.copy() if value.flags.writeable else ABSENT
    if kind == "generator":
        return ABSENT if is_global(value) else get_state(value)
    if kind == "object":
        return dict(own) if (own := attributes(value)) is attributes(value) else ABSENT
    if isinstance(value, list | deque):
        return list(value)
    return set(value) if isinstance(value, set) else dict(value) if isinstance(value, dict) else ABSENT


def holds(value: Any, content: Any) -> bool:
    """Say whether `value` still holds the `content` that `contents` returned for it."""
    kind = kind_of(value)
    if kind in ("tensor", "array", "set", "generator"):
        return equal(get_state(value) if kind == "generator" else value, content)
    now = attributes(value) if kind == "object" else value
    # An item that has been replaced shows at its own place, so a dict only has to have the same keys.
    return len(now) == len(content) and all(map(is_ if kind == "list" else _same_key, now, content))


def _same_key(first: Any, second: Any) -> bool:
    return first is second or (is_plain(first) and first == second)


def write(value: Any, content: Any) -> None:
    """Make `value` hold the `content` that `contents` returned for it."""
    kind = kind_of(value)
    if kind == "generator":
        set_state(value, content)
    elif kind not in ("tensor", "array"):
        refill(attributes(value) if kind == "object" else value, content)
    elif equal(value, content):
        return
    elif kind == "array":
        value[...] = content
    elif (value.shape, value.dtype, value.device) != (content.shape, content.dtype, content.device):
        value.data = content.clone()
    else:
        with torch.inference_mode(value.is_inference()):
            value.data.copy_(content)


class Snapshot:
    """The object in each of `places` (`values`), and what each of those objects held (`contents`), by path.

    Args:
        places: the result of a walk.
        copies: says whether to record what the value at a path holds. Otherwise only its place is recorded.

    >>> from marl_envs.objects.places import walk
    >>> game = {"level": 1, "seen": []}
    >>> before = Snapshot(walk([(("game",), Place.of(game))]))
    >>> game["level"], game["seen"][:] = 2, [1]
    >>> before.changes()
    [('game', 'level'), ('game', 'seen')]
    >>> before.restore()
    >>> game
    {'level': 1, 'seen': []}
    """

    def __init__(self, places: Mapping[Path, Place], copies: Callable[[Path, Any], bool] | None = None) -> None:
        self.places = places
        self.values = {path: place.get() for path, place in places.items()}
        self.contents: dict[Path, Any] = {}
        copied: dict[int, Any] = {}
        for path, value in self.values.items():
            if type(value) not in _COMMON and (copies is None or copies(path, value)):
                if id(value) not in copied:
                    copied[id(value)] = contents(value)
                if copied[id(value)] is not ABSENT:
                    self.contents[path] = copied[id(value)]

    def has_changed(self, path: Path) -> bool:
        """Say whether the place at `path` holds another value now, or its object holds something else."""
        old, new = self.values[path], self.places[path].get()
        if old is not new:
            return not (is_plain(old) and equal(old, new))
        return path in self.contents and not holds(old, self.contents[path])

    def changes(self) -> list[Path]:
        """Return the paths at which something has changed, nearest first."""
        return list(filter(self.has_changed, self.places))

    def summary(self) -> dict[Path, Any]:
        """Describe the recorded values for `differences`, so that an object and an equal copy of it look the same."""
        first_paths: dict[int, Path] = {}
        summary: dict[Path, Any] = {}
        for path, value in self.values.items():
            kind = kind_of(value)
            if kind in ("plain", "fixed", "namespace") or (kind == "tuple" and is_plain(value)):
                summary[path] = value
            elif kind in ("tensor", "array", "set", "generator", "tuple"):
                summary[path] = self.contents.get(path, value if kind in ("array", "set") else kind)
            elif kind in ("function", "wrapper"):
                summary[path] = getattr(value, "__code__", None) or getattr(value, "__name__", kind)
            else:  # The first path to an object tells it from others of its class, such as one landmark from another.
                summary[path] = hash((type(value), first_paths.setdefault(id(value), path)))
        return summary

    def untouched(self) -> bool:
        """Say, in microseconds, whether each place holds the very same object, with the same size and numbers.

        A tensor whose numbers were not recorded may have been replaced by another tensor.
        """
        (holders, keys, values), tensor_places, sized, sizes, others = self._flat
        try:
            return (
                list(map(len, sized)) == sizes
                and all(map(is_, map(getitem, holders, keys), values))
                and all(issubclass(type(holder[key]), torch.Tensor) for holder, key, _ in tensor_places)
                and all(holds(*each) for each in others)
            )
        except (LookupError, AttributeError, TypeError, ValueError):
            return False

    @cached_property
    def _flat(self) -> tuple[Any, ...]:
        """The recorded state as lists, which `untouched` can check without a Python call for each place."""
        holders, keys, values, tensor_places, sized, sizes, others = (list[Any]() for _ in range(7))
        for (path, place), value in zip(self.places.items(), self.values.values(), strict=True):
            if issubclass(type(value), torch.Tensor) and path not in self.contents:
                tensor_places.append(place)
            else:
                holders.append(place.holder)
                keys.append(place.key)
                values.append(value)
        for path, content in self.contents.items():
            if (kind := kind_of(value := self.values[path])) in ("list", "object"):
                sized.append(attributes(value) if kind == "object" else value)
                sizes.append(len(content))
            else:
                others.append((value, content))
        return (holders, keys, values), tensor_places, sized, sizes, others

    def restore_at(self, path: Path, place: Place | None = None) -> None:
        """Put back the object at `path`, with what it held. If its holder has been replaced, pass the new `place`."""
        value, place = self.values[path], place or self.places[path]
        if path in self.contents:
            write(value, self.contents[path])
        if place.get() is not value:
            place.set(value)

    def restore(self) -> None:
        """Put back every object, with what it held. Attributes and items that have been added since are removed."""
        for path in self.places:
            self.restore_at(path)
