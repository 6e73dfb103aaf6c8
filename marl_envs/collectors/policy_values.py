"""Saves and loads a policy's Python state, such as a count of its calls or a memory that it keeps in an attribute."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from marl_envs.collectors.policy_paths import PolicyReach
from marl_envs.objects.places import Place, attributes, is_plain, kind_of, refill, walk
from marl_envs.objects.snapshot import equal
from marl_envs.saving import State, packed, unpacked

_PACKED_AS_LISTS = {"deque": deque, "set": set}


def outlines(reach: PolicyReach) -> dict[str, Any]:
    """Sum up each value that the policy reads, so that `saved_values` can tell later which have changed."""
    return {name: _outline(place.get()) for name, place in reach.used.items()}


def saved_values(reach: PolicyReach, first: dict[str, Any]) -> State:
    """Return the values that the policy's code assigns to, and those that have changed since the outlines `first`.

    Any other value is a setting, such as the name of a device, and the program that loads the state chooses it.
    """
    saved: State = {}
    for name, place in reach.used.items():
        value = place.get()
        changes = name.rpartition(".")[2] in reach.assigned or not equal(_outline(value), first.get(name, ...))
        if not changes or any(name.rsplit(".", cut)[0] in saved for cut in range(1, name.count("."))):
            continue
        content = dict(value) if isinstance(value, dict) else list(value) if isinstance(value, deque | set) else value
        # What cannot be packed is a network, or an object whose attributes come next.
        with contextlib.suppress(TypeError):
            saved[name] = packed(content), type(value).__name__, _device_of(value)
    return saved


def load_values(reach: PolicyReach, saved: State, exact: bool) -> None:
    """Write back what `saved_values` returned. Unless `exact`, only numbers are, as the rest may be of the episodes."""
    for name, (content, kind, device) in saved.items():
        owner, _, label = name.rpartition(".")
        place = reach.find(name)
        if place is None and (above := reach.find(owner)) and kind_of(above.get()) == "object":
            place = Place(attributes(above.get()), label)  # The policy's first call makes this attribute.
        if place is None or not (exact or isinstance(unpacked(content), int | float)):
            continue
        old = place.get()
        is_here = device and torch.get_device_module(device).is_available()
        value = unpacked(content, _device_of(old) or (device if is_here else "cpu"))
        if kind_of(old) in ("list", "set", "dict") and type(old).__name__ == kind:
            refill(old, value)
        elif not getattr(old, "requires_grad", False) and not equal(old, value):
            place.set(_PACKED_AS_LISTS[kind](value) if kind in _PACKED_AS_LISTS else value)


def require_no_iterator(reach: PolicyReach, action: str) -> None:
    """Refuse a policy that takes values from an iterator whose position cannot be read, such as a generator."""
    for name, place in reach.used.items() if "next" in reach.names else ():
        if issubclass(type(value := place.get()), Iterator) and not attributes(value):
            raise RuntimeError(
                f"The policy takes values from the iterator {name}, whose position cannot be {action}. "
                "Keep a count in an integer instead, and index a list with it."
            )


def _outline(value: Any) -> Any:
    kind = kind_of(value)
    if is_plain(value):
        return value
    if kind in ("dict", "set"):
        return set(filter(is_plain, value))
    is_array = kind in ("tensor", "array") and not is_lazy(value)
    return [type(value).__name__, len(value) if kind == "list" else value.shape if is_array else None]


def _device_of(value: Any) -> str | None:
    found = (place.get() for place in walk([((), Place.of(value))]).values())
    return next((str(each.device) for each in found if kind_of(each) == "tensor"), None)
