"""All of an env's specs, as one value."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from marl_envs.leaves import Key, NestedKey, Nodes, as_key, owner, public_key
from marl_envs.specs.base import Device
from marl_envs.specs.composite import Composite
from marl_envs.specs.discrete import Binary

_SPECS = ("observation_spec", "action_spec", "reward_spec", "done_spec", "extra_input_spec")


@dataclass
class EnvSpecs:
    """What an env takes and gives. It pickles, and outlives the env.

    `done_spec` has all three flags at every level. `respawn` holds the levels that restart by themselves, and `clipped`
    the actions that the env brings into range itself. Keys in both, and from `levels` and `groups`, are always tuples.
    """

    observation_spec: Composite
    action_spec: Composite
    reward_spec: Composite
    done_spec: Composite
    extra_input_spec: Composite
    group_map: dict[NestedKey, list[str]]
    respawn: frozenset[Key]
    clipped: set[Key] = field(default_factory=set)

    @property
    def batch_size(self) -> torch.Size:
        return self.done_spec.shape

    @property
    def device(self) -> torch.device:
        return self.done_spec.device

    @property
    def input_spec(self) -> Composite:
        """The actions, and any other input that the env declares."""
        return self.action_spec.clone().update(self.extra_input_spec)

    @property
    def reset_spec(self) -> Composite:
        """All that a reset returns: observations, flags, `is_init` and each group's `mask`.

        A step returns these and the rewards.
        """
        spec = self.observation_spec.clone().update(self.done_spec)
        for level, shape in self.levels.items():
            spec[(*level, "is_init")] = Binary((*shape, 1))
        for group in self.groups:
            spec[(*group, "mask")] = Binary(self.level_shape(group))
        return spec

    @property
    def levels(self) -> Nodes:
        """The shape of each level, parents first. The root is `()`."""
        return self.done_spec.nodes()

    @property
    def groups(self) -> list[Key]:
        """The levels that add an agent axis."""
        levels = self.levels
        specs = (self.observation_spec, self.action_spec, self.reward_spec)
        holders = {owner(key, levels) for spec in specs for key in spec.leaves()}
        groups = {key for key in levels if key in holders and len(levels[key]) > len(levels[key[:-1]])}
        order = dict.fromkeys([*map(as_key, self.group_map), *self.observation_spec.nodes(), *levels])
        return [key for key in order if key in groups]

    def level_of(self, key: NestedKey) -> Key:
        """Return the nearest level above `key`."""
        level = as_key(key)[:-1]
        while level and not isinstance(self.done_spec.get(level), Composite):
            level = level[:-1]
        return level

    def level_shape(self, level: Key) -> torch.Size:
        """Return the shape of one level."""
        return self.done_spec[level].shape if level else self.batch_size

    def is_info(self, key: Key) -> bool:
        """Say whether the full `key` is at or under a level's `info`."""
        return key[len(self.level_of(key))] == "info"

    def lock_(self) -> Self:
        """Refuse any later change in place to the specs. Copies are not locked."""
        for name in _SPECS:
            getattr(self, name).lock_()
        return self

    def clone(self) -> Self:
        return self._mapped(Composite.clone)

    def to(self, device: Device) -> Self:
        return self._mapped(lambda spec: spec.to(device))

    def expand(self, batch_size: Sequence[int]) -> Self:
        """Return these specs expanded to `batch_size`, which is the whole new batch size."""
        return self._mapped(lambda spec: spec.expand(tuple(batch_size)))

    def __getitem__(self, index: object) -> Self:
        return self._mapped(lambda spec: spec[index])

    def differences(self, other: "EnvSpecs") -> Iterator[str]:
        """Describe each way in which `other` differs from these specs. Info is left out, as its keys may grow."""
        if self.batch_size != other.batch_size:
            yield f"the batch size is {list(other.batch_size)}, not {list(self.batch_size)}"
        for name in _SPECS:
            mine, theirs = getattr(self, name).leaves(), getattr(other, name).leaves()
            for key in mine | theirs:
                if name == "observation_spec" and self.is_info(key):
                    continue
                if mine.get(key) != theirs.get(key):
                    yield f"{name}[{public_key(key)!r}] is {theirs.get(key, 'missing')}, not {mine.get(key, 'missing')}"
                elif mine[key].implied != theirs[key].implied:
                    yield f"only one of them declares the flag {public_key(key)!r}"
        for name in ("group_map", "respawn", "clipped"):
            if getattr(self, name) != getattr(other, name):
                yield f"{name} is {getattr(other, name)}, not {getattr(self, name)}"

    def _mapped(self, change: Callable[[Composite], Composite]) -> Self:
        group_map = {key: list(agents) for key, agents in self.group_map.items()}
        changed = replace(self, group_map=group_map, clipped=set(self.clipped))
        for name in _SPECS:
            setattr(changed, name, change(getattr(self, name)))
        return changed
