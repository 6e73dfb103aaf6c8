"""Saves and loads a policy's Python state, such as a count of its calls or a memory that it keeps in an attribute."""

import contextlib
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn.parameter import is_lazy

from marl_envs.collectors.policy_packing import Unpacker, pack
from marl_envs.collectors.policy_paths import PolicyReach
from marl_envs.objects.code import is_shared
from marl_envs.objects.iterators import hides_position
from marl_envs.objects.places import Place, attributes, inside_table, is_plain, kind_of, parts, refill, walk
from marl_envs.objects.snapshot import equal
from marl_envs.saving import State


def outlines(reach: PolicyReach) -> dict[str, Any]:
    """Sum up each value that the policy reads, so that `saved_values` can tell later which have changed."""
    found = {name: _outline(place.get()) for name, place in reach.used.items() if name not in reach.tables}
    for name, inside in reach.tables.items():  # A table with arrays has no outline, so it is always saved.
        if not any(kind_of(each) in ("array", "tensor") for each in inside):
            found[name] = zlib.crc32(repr(reach.used[name].get()).encode())
    return found


def saved_values(reach: PolicyReach, first: dict[str, Any]) -> State:
    """Return the values that the policy's code assigns to, and those that have changed since the outlines `first`.

    Any other value is a setting, such as the name of a device, and the program that loads the state chooses it.
    """
    saved: State = {name: (member, "alias", None) for name, member in reach.aliases().items()}
    now, whole = outlines(reach), set[str]()
    for name, place in reach.used.items():
        # With no outlines to go by, only data counts as changed, so that other objects are not replaced by copies.
        differs = not equal(now.get(name, []), first.get(name, ...)) if first else inside_table(place.get()) is not None
        changes = differs or name.rpartition(".")[2] in reach.assigned
        is_inside = any(name.rsplit(".", cut)[0] in whole for cut in range(1, name.count(".")))
        if changes and not is_inside and name not in saved:
            # What cannot be packed holds a network or refers to itself. Its attributes and items come next.
            with contextlib.suppress(TypeError, RecursionError):
                saved[name] = pack(value := place.get()), type(value).__name__, _device_of(value)
                whole.update([name] if kind_of(value) != "object" else [])
    return saved


def aliases_to_set(reach: PolicyReach, saved: State) -> list[tuple[Place, Any]]:
    """Return each variable that held another member of its list or dict when it was saved, with that member."""
    pairs = [(_place_for(reach, name), reach.find(to)) for name, (to, kind, _) in saved.items() if kind == "alias"]
    return [(place, member.get()) for place, member in pairs if place and member and place.get() is not member.get()]


def load_values(reach: PolicyReach, saved: State, exact: bool) -> None:
    """Write back what `saved_values` returned. Unless `exact`, leave out what may be a memory of the episodes."""
    for name, (content, kind, device) in saved.items():
        if kind == "alias" or (place := _place_for(reach, name)) is None:
            continue
        old = place.get()
        is_here = device and torch.get_device_module(device).is_available()
        value = Unpacker(reach, name, _device_of(old) or (device if is_here else "cpu")).unpack(content, old)
        if not (exact or name in reach.tables or _suits_any_batch(value)):
            continue
        if type(old).__name__ == kind and kind_of(old) in ("list", "set", "dict"):
            refill(old, value)
        elif type(old) is type(value) and kind_of(old) == "object" and type(old) is not TensorDict:
            for part in parts(Place.of(value)).values():  # The script may hold this object too.
                object.__setattr__(old, part.key, part.get())
        elif not getattr(old, "requires_grad", False) and not (type(old) is type(value) and equal(old, value)):
            place.set(value)


def _place_for(reach: PolicyReach, name: str) -> Place | None:
    """Return the place of a saved value. The policy's first call may make it, also over a default in its class."""
    owner, _, label = name.rpartition(".")
    place = reach.find(name)
    if (place is None or is_shared(place)) and (above := reach.find(owner)) and kind_of(above.get()) == "object":
        is_global = place is not None and not isinstance(place.owner, type)
        return place if is_global else Place(attributes(above.get()), label)
    return place


def _suits_any_batch(value: Any) -> bool:
    """Say whether `value` is a number, or a dict of numbers or of rows of them, as a Q-table is."""
    if isinstance(value, dict) and (inside := inside_table(value)) is not None:
        return all(getattr(each, "ndim", 0) <= 1 for each in inside)
    return isinstance(value, int | float | np.number)


def used_iterators(reach: PolicyReach) -> dict[str, Any]:
    """Return, by name, the iterators that the policy uses and whose position cannot be read, such as generators."""
    return {name: value for name, place in reach.used.items() if hides_position(value := place.get())}


def require_no_iterator(names: Iterable[str], action: str) -> None:
    """Refuse the policy if `names` has any of its `used_iterators`."""
    for name in names:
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
    if (found := inside_table(value)) is None:
        found = [place.get() for place in walk([((), Place.of(value))]).values()]
    return next((str(each.device) for each in found if kind_of(each) == "tensor"), None)
