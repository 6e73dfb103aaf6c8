"""The part of an env that holds its specs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from marl_envs.envs.layout import Layout
from marl_envs.envs.ledger import Ledger
from marl_envs.envs.reserved import SetOnce
from marl_envs.episodes.levels import Respawn, respawning
from marl_envs.leaves import Key, NestedKey, as_key, public_key, resolve_device
from marl_envs.specs import Composite, EnvSpecs, Spec
from marl_envs.specs.base import Device, Shape, as_size
from marl_envs.specs.flags import DoneSpec, complete_specs


class _SpecSlot:
    """One of an env's specs. Setting it stores a checked copy; a bare tensor's spec goes under `leaf_name`."""

    def __init__(self, leaf_name: str) -> None:
        self.leaf_name = leaf_name

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: "Declared", owner: type | None = None) -> Composite:
        return self if env is None else env._get_spec(self.name)

    def __set__(self, env: "Declared", spec: Spec) -> None:
        if "batch_size" not in vars(env):
            raise RuntimeError(f"Call super().__init__() before setting {self.name}.")
        if not isinstance(spec, Spec):
            raise TypeError(f"{self.name} must be a Composite, got {type(spec).__name__}.")
        if isinstance(spec, Composite) and spec.shape != env.batch_size[: spec.ndim]:
            raise ValueError(
                f"{self.name} must have the env's batch size, {list(env.batch_size)}, got {list(spec.shape)}."
            )
        kind = DoneSpec if self.name == "done_spec" else Composite
        source = spec if isinstance(spec, Composite) else {self.leaf_name: spec}
        stored = kind(source, shape=env.batch_size, device=env.device)
        if isinstance(stored, DoneSpec):
            stored.check_shapes()
        env._set_spec(self.name, stored)


class Declared:
    """Specs as the author sets them, completed when read. The first reset locks them."""

    observation_spec = _SpecSlot("observation")
    action_spec = _SpecSlot("action")
    reward_spec = _SpecSlot("reward")
    done_spec = _SpecSlot("done")
    input_spec = _SpecSlot("action")
    if not TYPE_CHECKING:
        batch_size, device = SetOnce(as_size), SetOnce(resolve_device)

    def __init__(self, batch_size: Shape, device: Device, respawn: Respawn) -> None:
        self.batch_size = as_size(batch_size)
        self.device = resolve_device(device)
        self.__specs: dict[str, Any] = {}
        self.__group_map: dict[NestedKey, list[str]] = {}
        self.__clipped: set[Key] = set()
        self.__mirrored: list[Key] = []
        self.__ledger: Ledger | None = None
        self.respawn = respawn
        for name in ("observation_spec", "action_spec", "reward_spec", "done_spec", "input_spec"):
            setattr(self, name, Composite())

    @property
    def specs(self) -> EnvSpecs:
        """All the specs, with the batch size, device and group map, as a value that belongs to the caller."""
        done, actions = self.done_spec, self.action_spec
        extra = self.input_spec.clone()
        for key in actions.leaves():
            del extra[key]
        respawn = respawning(done.nodes(), self.respawn)
        specs = EnvSpecs(
            self.observation_spec, actions, self.reward_spec, done, extra, self.__group_map, respawn
        ).clone()
        specs.clipped.update(self.__clipped)
        specs.group_map = _completed_group_map(specs)
        return specs

    @property
    def group_map(self) -> dict[NestedKey, list[str]]:
        """The names of the agents in each group, in the order of its agent axis."""
        if not self.__specs["action_spec"] and self.__group_map:  # An author may read it back before setting specs.
            return {key: list(agents) for key, agents in self.__group_map.items()}
        return (self.specs if self.__ledger is None else self.__ledger.layout.specs.clone()).group_map

    @group_map.setter
    def group_map(self, group_map: Mapping[Any, Sequence[str]]) -> None:
        self.__refuse_if_in_use("group_map")
        self.__group_map = {public_key(as_key(key)): list(agents) for key, agents in group_map.items()}

    @property
    def respawn(self) -> Respawn:
        """True if every level restarts as soon as it ends, False if only the root does, or a list of those that do."""
        return self.__respawn

    @respawn.setter
    def respawn(self, respawn: Respawn) -> None:
        self.__refuse_if_in_use("respawn")
        if not isinstance(respawn, bool | Iterable) or isinstance(respawn, torch.Tensor):
            raise TypeError(f"An env's respawn must be True, False or a list of levels, got {respawn!r}.")
        self.__respawn = respawn if isinstance(respawn, bool | str) else list(respawn)

    @property
    def clipped_keys(self) -> list[NestedKey]:
        """The actions that the env brings into range itself, so that of their values only NaN is refused."""
        return [public_key(key) for key in sorted(self.__clipped)]

    @clipped_keys.setter
    def clipped_keys(self, keys: Sequence[NestedKey]) -> None:
        self.__refuse_if_in_use("clipped_keys")
        self.__clipped = set(map(as_key, keys))

    @property
    def action_keys(self) -> list[NestedKey]:
        return self.action_spec.keys(True, True)

    @property
    def reward_keys(self) -> list[NestedKey]:
        return self.reward_spec.keys(True, True)

    @property
    def done_keys(self) -> list[NestedKey]:
        return self.done_spec.keys(True, True)

    @property
    def reset_keys(self) -> list[NestedKey]:
        """The `_reset` key of every level."""
        return [public_key((*level, "_reset")) for level in self.done_spec.nodes()]

    @property
    def _ledger(self) -> Ledger:
        if self.__ledger is None:
            self.__ledger = Ledger(Layout(self.specs))
            for spec in self.__specs.values():
                spec.lock_()
        return self.__ledger

    def _rebatch(self, batch_size: torch.Size) -> None:
        """Start a new ledger for another batch size, as `batch_locked=False` allows."""
        if batch_size != self._ledger.layout.batch_size:
            self.__ledger = Ledger(Layout(self.specs[(0,) * len(self.batch_size)].expand(batch_size)))

    def _declare_specs(self, specs: EnvSpecs) -> None:
        """Take all specs from `specs`, as runners and wrappers do."""
        self.observation_spec, self.action_spec = specs.observation_spec, specs.action_spec
        self.reward_spec, self.done_spec, self.input_spec = specs.reward_spec, specs.done_spec, specs.extra_input_spec
        self.group_map, self.__clipped = specs.group_map, set(specs.clipped)
        everything = bool(specs.respawn) and specs.respawn == specs.levels.keys() - {()}
        self.respawn = everything or [public_key(key) for key in sorted(specs.respawn)] or False

    def __refuse_if_in_use(self, name: str) -> None:
        if self.__ledger is not None:
            raise RuntimeError(f"This env is in use, so its {name} cannot change. Set it in __init__.")

    def _get_spec(self, name: str) -> Composite:
        specs = self.__specs
        if self.__ledger is None and name == "done_spec":
            others = (specs["observation_spec"], specs["action_spec"], specs["reward_spec"])
            sizes = {as_key(key): len(agents) for key, agents in self.__group_map.items()}
            complete_specs(*others, specs["done_spec"], sizes)
        if self.__ledger is None and name == "input_spec":
            for key in self.__mirrored:
                if key in specs[name]:
                    del specs[name][key]
            specs[name].update(specs["action_spec"])
            self.__mirrored = list(specs["action_spec"].leaves())
        return specs[name]

    def _set_spec(self, name: str, spec: Composite) -> None:
        ledger, kept = self.__ledger, self.__specs
        if ledger is None:
            kept[name] = spec
            return
        self.__ledger, self.__specs = None, {other: value.clone() for other, value in kept.items()} | {name: spec}
        try:
            layout = self._ledger.layout
            if layout.outline() != ledger.layout.outline():
                raise ValueError(f"This env is in use, so only the ranges in its {name} can change.")
            ledger.layout = layout
        except Exception:
            self.__specs = kept
            raise
        finally:
            self.__ledger = ledger


def _completed_group_map(specs: EnvSpecs) -> dict[NestedKey, list[str]]:
    levels, groups = specs.levels, specs.groups
    if unknown := [key for key in specs.group_map if as_key(key) not in groups]:
        raise ValueError(f"group_map names {unknown}, but the groups in the specs are {[*map(public_key, groups)]}.")
    group_map = {}
    for group in groups:
        key, size = public_key(group), levels[group][-1]
        stem = "agent" if key == "agents" else "_".join(group)
        group_map[key] = specs.group_map.get(key, [f"{stem}_{index}" for index in range(size)])
        if len(group_map[key]) != size:
            raise ValueError(f"group_map[{key!r}] names {len(group_map[key])} agents, but that group has {size}.")
    if repeated := [
        name for name, n in Counter(a for agents in specs.group_map.values() for a in agents).items() if n > 1
    ]:
        raise ValueError(f"group_map repeats {repeated}. Each agent belongs to exactly one group.")
    return group_map
