"""Calls a policy, and then puts back whatever those calls have changed in it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from marl_envs import rng
from marl_envs.collectors.policies import PolicyParts, is_parameter
from marl_envs.objects.places import ABSENT, Path, Place, is_attribute, kind_of
from marl_envs.objects.snapshot import Snapshot, write


@contextlib.contextmanager
def undisturbed(policy: Any) -> Iterator[None]:
    """On exit, restore the global generators and the policy's generators, buffers, memory and counters.

    Its weights are left alone, and so is an attribute that its code reads and never assigns to.
    """
    parts = PolicyParts(policy)
    places: dict[Path, Place] = {(name,): Place.of(generator) for name, generator in parts.generators.items()}
    for name, layer in parts.layers().items():
        places |= {(f"{name}.{key}",): Place(vars(layer)["_buffers"], key) for key, _ in layer.named_buffers("", False)}
    in_tensors = list(places)
    places |= {(name,): place for name, place in parts.reach.used.items() if (name,) not in places}
    before = Snapshot(places, lambda _, value: kind_of(value) != "object" and not is_parameter(value))
    try:
        with rng.forked():
            yield
    finally:
        after = PolicyParts(policy)
        if after.weights().keys() - parts.weights().keys():  # The policy has built a network, which it must keep.
            for path in in_tensors:
                before.restore_at(path)
        else:
            _restore(before, after)


def _restore(before: Snapshot, after: PolicyParts) -> None:
    assigned = after.reach.assigned
    for name, place in after.reach.used.items():
        owner = (name.rpartition(".")[0],)
        is_new = (name,) not in before.places and before.values.get(owner) is place.owner
        if is_new and is_attribute(place) and place.key in assigned:
            place.set(ABSENT)
    for path, place in before.places.items():
        if not is_attribute(place) or place.key in assigned or "setattr" in after.reach.names:
            before.restore_at(path)
        elif path in before.contents:
            write(before.values[path], before.contents[path])
