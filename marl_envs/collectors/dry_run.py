"""Calls a policy, and then puts back whatever those calls have changed in it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from marl_envs import rng
from marl_envs.collectors.policies import PolicyParts, is_parameter
from marl_envs.collectors.policy_paths import PolicyReach
from marl_envs.objects.iterators import forked_iterators
from marl_envs.objects.places import ABSENT, Path, Place, is_attribute, kind_of
from marl_envs.objects.snapshot import Snapshot, write


@contextlib.contextmanager
def undisturbed(policy: Any, in_training: Sequence[Any] | None = None) -> Iterator[None]:
    """On exit, restore the global generators and the policy's generators, buffers, memory and counters.

    Its weights are left alone, and so is an attribute that its code reads and never assigns to. Given the
    policies `in_training`, so are the statistics that `policy` records, unless one of those policies has them too.
    """
    parts = PolicyParts(policy)
    places: dict[Path, Place] = {(name,): Place.of(generator) for name, generator in parts.generators.items()}
    for name, layer in parts.layers().items():
        places |= {(f"{name}.{key}",): Place(vars(layer)["_buffers"], key) for key, _ in layer.named_buffers("", False)}
    in_tensors = list(places)
    for name, place in _to_restore(parts.reach, in_training).items():
        places.setdefault((name,), place)
        places |= {(name, index): Place.of(each) for index, each in enumerate(parts.reach.tables.get(name, ()))}
    before = Snapshot(places, lambda _, value: kind_of(value) != "object" and not is_parameter(value))
    try:
        with rng.forked():
            yield
    finally:
        after = PolicyParts(policy)
        old = parts.weights()
        new = {id(weight) for name, weight in after.weights().items() if name not in old}
        if new - set(map(id, old.values())):  # The policy has built a network, which it must keep.
            for path in in_tensors:
                before.restore_at(path)
        else:
            _restore(before, after, in_training)


def items_put_back(policy: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context after which the policy's built-in iterators give again the items that were taken in it."""
    reach = PolicyReach(policy)
    used = {} if "send" in reach.names else reach.used  # A stand-in for a generator cannot be sent a value.
    places: dict[Path, Place] = {(name,): place for name, place in used.items()}
    return forked_iterators(Snapshot(places, lambda *_: False))


def _to_restore(reach: PolicyReach, in_training: Sequence[Any] | None) -> dict[str, Place]:
    if in_training is None or not (records := reach.records()):
        return reach.used
    trained = {(id(place.owner), place.key) for place in PolicyReach(list(in_training)).used.values()}
    kept = tuple(f"{name}." for name, place in records.items() if (id(place.owner), place.key) not in trained)
    return {name: place for name, place in reach.used.items() if not f"{name}.".startswith(kept)}


def _restore(before: Snapshot, after: PolicyParts, in_training: Sequence[Any] | None) -> None:
    assigned = after.reach.assigned
    for name, place in _to_restore(after.reach, in_training).items():
        owner = (name.rpartition(".")[0],)
        is_new = (name,) not in before.places and before.values.get(owner) is place.owner
        if is_new and is_attribute(place) and place.key in assigned:
            place.set(ABSENT)
    for path, place in before.places.items():
        if not is_attribute(place) or place.key in assigned or "setattr" in after.reach.names:
            before.restore_at(path)
        elif path in before.contents:
            write(before.values[path], before.contents[path])
