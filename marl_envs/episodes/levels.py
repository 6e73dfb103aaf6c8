"""The tree of levels: the root, its teams and groups, and any other node with flags."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from marl_envs.leaves import Key, NestedKey, as_key, public_key
from marl_envs.specs import Composite
from marl_envs.specs.flags import FLAGS

Respawn = bool | Iterable[NestedKey]


@dataclass(frozen=True)
class Level:
    """One level. `shape` is that of its flags, `[*level, 1]`; the last five fields are full keys."""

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

    def spread(self, above: np.ndarray) -> np.ndarray:
        """Reshape an array of a level above, `[*above, 1]`, so that it broadcasts over this level."""
        return above.reshape(above.shape + (1,) * (len(self.shape) - above.ndim))

    def any_below(self, below: np.ndarray) -> np.ndarray:
        """Reduce an array of a level below to this level's shape: True where any entry is."""
        if below.shape == self.shape:
            return below
        # NumPy reduces along a short last axis slowly, and few entries are ever set.
        found = np.zeros(self.shape, bool)
        if below.size:
            found.reshape(-1)[np.flatnonzero(below) // (below.size // found.size)] = True
        return found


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
    nodes, flags = done_spec.nodes(), done_spec.leaves()
    respawners = respawning(nodes, respawn)
    levels: Levels = {}
    for key, size in nodes.items():
        own = {flag[-1]: spec for flag, spec in flags.items() if flag[:-1] == key}
        declared = frozenset(name for name, spec in own.items() if not getattr(spec, "implied", False))
        children = tuple(node for node in nodes if node and node[:-1] == key)
        can_refill = any(node != key and node[: len(key)] == key for node in respawners)
        levels[key] = Level(
            key=key,
            shape=tuple(next(iter(own.values())).shape) if own else (*size, 1),
            parent=key[:-1] if key else None,
            children=children,
            declared=declared,
            respawns=not key or key in respawners,
            ends_with_children=bool(children) and not (declared and can_refill),
            done=(*key, "done"),
            terminated=(*key, "terminated"),
            truncated=(*key, "truncated"),
            is_init=(*key, "is_init"),
            other_flags=tuple((*key, name) for name in own if name not in FLAGS),
        )
    return levels


def name_entry(marked: np.ndarray, batch_ndim: int) -> str:
    """Name the first True element of `marked` (`[*B, ...]`) by its env, for an error."""
    index = [int(i) for i in np.argwhere(marked)[0][:batch_ndim]]
    return "the env" if not index else f"env {index[0] if len(index) == 1 else tuple(index)}"
