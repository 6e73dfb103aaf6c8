"""Turns a policy's memory, such as a named tuple or a `defaultdict`, into plain saved data and back."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from tensordict import TensorDict

from marl_envs.collectors.policy_paths import PolicyReach
from marl_envs.objects.code import is_library, module_of
from marl_envs.objects.places import Place, is_transparent, kind_of, parts
from marl_envs.saving import packed, unpacked

_COMMON = frozenset({type(None), bool, int, float, str, bytes})
_STANDARD = (set, frozenset, deque, defaultdict, Counter, OrderedDict, SimpleNamespace, TensorDict)


def pack(value: Any) -> tuple[str, Any]:
    """Return `value` as `saving.packed` does, with the name of each other class. Raise a `TypeError` for a network."""
    cls, kind = type(value), kind_of(value)
    if cls in _COMMON or (cls in (list, tuple) and _COMMON.issuperset(map(type, value))):
        return "plain", value.copy() if cls is list else value
    if cls in (list, tuple):
        return cls.__name__, list(map(pack, value))
    if cls is dict:
        return "dict", [(pack(key), pack(part)) for key, part in value.items()]
    if kind == "tensor" and value.requires_grad and value.is_leaf:
        raise TypeError("a parameter is saved with the weights")
    if cls not in _STANDARD and is_library(module_of(cls)):
        return packed(value)
    if isinstance(value, enum.Enum):
        content = value.value
    elif cls is TensorDict:
        content = dict(value.items()), list(value.batch_size)
    elif cls is deque:
        content = list(value), value.maxlen
    elif cls in _STANDARD and kind == "dict":
        content = dict(value)
    elif cls in (set, frozenset) or (kind == "tuple" and hasattr(cls, "_make")):
        content = list(value)
    elif kind == "object" and is_transparent(cls) and not callable(value):  # type: ignore[arg-type]
        content = {name: place.get() for name, place in parts(Place.of(value)).items()}
    else:
        return packed(value)
    return "instance", (cls.__qualname__, pack(content))


class Unpacker:
    """Rebuilds the saved value `name` on `device`. It makes instances only of classes that the policy refers to."""

    def __init__(self, reach: PolicyReach, name: str, device: str) -> None:
        self._reach, self._name, self._device = reach, name, device

    def unpack(self, saved: tuple[str, Any], old: Any = None) -> Any:
        """Return the value that `pack` was given. Each `defaultdict` takes its factory from the one in `old`."""
        tag, content = saved
        if tag in ("list", "tuple"):
            olds = dict(enumerate(old)) if isinstance(old, list | tuple) else {}
            items = [self.unpack(part, olds.get(index)) for index, part in enumerate(content)]
            return items if tag == "list" else tuple(items)
        if tag == "dict":
            pairs = ((self.unpack(key), part) for key, part in content)
            return {key: self.unpack(part, None if part[0] == "plain" else _item(old, key)) for key, part in pairs}
        if tag != "instance":
            return unpacked(saved, self._device)
        cls = self._classes.get(content[0])
        if cls is None or (cls is defaultdict and type(old) is not cls):
            raise ValueError(
                f"The saved {self._name} holds a {content[0]} that this policy has not made. "
                "Call the policy once before loading."
            )
        inner = self.unpack(content[1], old)
        if cls in (TensorDict, deque):
            return cls(*inner)
        if cls is defaultdict:
            return cls(old.default_factory, inner)
        if issubclass(cls, tuple):
            return cls._make(inner)
        if issubclass(cls, enum.Enum | dict | set | frozenset):
            return cls(inner)
        value = SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)
        for name, part in inner.items():
            object.__setattr__(value, name, part)
        return value

    @cached_property
    def _classes(self) -> dict[str, Any]:
        values = [place.get() for place in self._reach.places.values()]
        classes = {each if issubclass(type(each), type) else type(each) for each in values}
        return {cls.__qualname__: cls for cls in (*_STANDARD, *(c for c in classes if not is_library(module_of(c))))}


def _item(old: Any, key: Any) -> Any:
    """Return what `old` has, or would make, under `key`."""
    if kind_of(old) == "object":
        return getattr(old, key, None) if isinstance(key, str) else None
    if not isinstance(old, dict):
        return None
    return old[key] if key in old else (getattr(old, "default_factory", None) or type(None))()
