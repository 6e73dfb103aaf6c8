"""Records a simulator's state, so that single parts of it can be put back later."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.tracing.paths import Path, refill
from marl_envs_adapters.vmas.sandbox import same
from marl_envs_adapters.vmas.state import Slot, kind_of


class Snapshot:
    """The object in each slot (`values`), and what each tensor, array, list, set and dict held (`contents`)."""

    def __init__(self, slots: dict[Path, Slot]) -> None:
        self.slots = slots
        self.values: dict[Path, Any] = {}
        self.contents: dict[Path, Any] = {}
        for path, (holder, key, _) in slots.items():
            value = self.values[path] = holder[key]
            kind = kind_of(type(value))
            if kind == "tensor":
                if not isinstance(value, torch.nn.Parameter):  # which belongs to a model that the scenario only uses
                    self.contents[path] = value.clone()
            elif kind in _COPY:
                self.contents[path] = _COPY[kind](value)

    def restore(self, path: Path, slot: Slot | None = None) -> None:
        """Put the recorded object back, with what it held, into its own slot or into `slot`."""
        value, slot = self.values[path], slot or self.slots[path]
        if path in self.contents:
            value = _refilled(value, self.contents[path])
        if read(slot) is not value:
            slot.set(value)


_COPY: dict[str, Any] = {"array": np.copy, "list": list, "set": set, "dict": dict}
ABSENT = object()


def read(slot: Slot) -> Any:
    """Return what a slot holds, or `ABSENT` if it has been removed."""
    try:
        return slot.holder[slot.key]
    except (LookupError, AttributeError, TypeError, ValueError):
        return ABSENT


def equal(a: Any, b: Any) -> bool:
    """Return whether two tensors, arrays, sets or plain values are equal, counting NaN as equal to NaN."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and same(a, b)
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and a.shape == b.shape and a.tobytes() == b.tobytes()
    return bool(a == b or (a != a and b != b))


def _refilled(value: Any, content: Any) -> Any:
    """Return `value` holding `content` again, or a copy of `content` if `value` cannot be written."""
    if isinstance(value, Tensor | np.ndarray):
        if equal(value, content):
            return value
        if isinstance(value, Tensor) and (value.requires_grad or 0 in value.stride() or value.shape != content.shape):
            return content.clone()
        value[...] = content
    elif not isinstance(value, frozenset):
        refill(value, content)
    return value
