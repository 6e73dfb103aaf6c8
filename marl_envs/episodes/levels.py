"""The tree of levels: the root, its teams and groups, and any other node with flags."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from marl_envs.episodes.arrays import Array, Flags
from marl_envs.leaves import Key, NestedKey, as_key, public_key, to_host
from marl_envs.specs import Composite
from marl_envs.specs.flags import FLAGS

Respawn = bool | Iterable[NestedKey]


@dataclass(frozen=True)
class Level:
    """One node that has done flags. `shape` is their shape, `[*level, 1]`, and the last five fields are their keys."""

    key: Key
    shape: tuple[int, ...]
    parent: Key | None
    children: tuple[Key, ...]
    declared: frozenset[str]
    respawns: bool
    ends_with_children: bool
    done: Key
    terminated: Key
    truncated: Key
    is_init: Key
    other_flags: tuple[Key, ...]

    @property
    def flags(self) -> tuple[Key, ...]:
        return (self.done, self.terminated, self.truncated, *self.other_flags)

    def spread(self, above: Array) -> Array:
        """Reshape an array of a level above, `[*above, 1]`, so that it broadcasts over this level."""
        return above.reshape(above.shape + (1,) * (len(self.shape) - above.ndim))

    def any_below(self, below: Array) -> Array:
        """Reduce an array of a level below to this level's shape: True where any entry is."""
        if below.shape == self.shape:
            return below
        return below.reshape(*self.shape[:-1], math.prod(below.shape[len(self.shape) - 1 :])).any(-1, keepdims=True)


Levels = dict[Key, Level]
"""Levels by key, parents first. The root is `()`."""


def respawning(keys: Iterable[Key], respawn: Respawn) -> frozenset[Key]:
    """Read a `respawn` argument as the set of levels below the root that restart by themselves."""
    known = frozenset(keys) - {()}
    if isinstance(respawn, bool):
        return known if respawn else frozenset()
    chosen = frozenset(map(as_key, [respawn] if isinstance(respawn, str) else respawn)) - {()}
    if unknown := chosen - known:
        raise ValueError(
            f"respawn names {sorted(map(public_key, unknown), key=str)}, but the levels are "
            f"{sorted(map(public_key, known), key=str)}. Give a list of levels, True or False."
        )
    return chosen


def find_levels(done_spec: Composite, respawn: Respawn) -> Levels:
    """Read the levels off a done spec."""
    nodes = done_spec.nodes()
    respawners = respawning(nodes, respawn)
    refillable = {key[:depth] for key in respawners for depth in range(len(key))}
    levels: Levels = {}
    for key, size in nodes.items():
        entries = (done_spec[key] if key else done_spec).items()
        own = {str(name): spec for name, spec in entries if not isinstance(spec, Composite)}
        declared = frozenset(name for name, spec in own.items() if not spec.implied)
        children = tuple((*key, str(name)) for name, _ in entries if name not in own)
        levels[key] = Level(
            key=key,
            shape=tuple(next(iter(own.values())).shape) if own else (*size, 1),
            parent=key[:-1] if key else None,
            children=children,
            declared=declared,
            respawns=not key or key in respawners,
            ends_with_children=bool(children) and not (declared and key in refillable),
            done=(*key, "done"),
            terminated=(*key, "terminated"),
            truncated=(*key, "truncated"),
            is_init=(*key, "is_init"),
            other_flags=tuple((*key, name) for name in own if name not in FLAGS),
        )
    return levels


def no_flags(levels: Levels) -> Flags:
    """Return every flag and `is_init` of every level, all False."""
    return {key: np.zeros(level.shape, bool) for level in levels.values() for key in (*level.flags, level.is_init)}


def first_index(marked: Array) -> tuple[int, ...]:
    """Return the index of the first True element of `marked`."""
    return tuple(np.argwhere(marked if isinstance(marked, np.ndarray) else to_host(marked))[0].tolist())


def name_entry(marked: Array, batch_ndim: int) -> str:
    """Name the env that holds the first True element of `marked` (`[*B, ...]`), for an error message."""
    index = first_index(marked)[:batch_ndim]
    return "the env" if not index else f"env {index[0] if len(index) == 1 else index}"
