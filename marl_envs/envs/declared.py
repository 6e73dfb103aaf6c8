"""Holds an env's specs while its author sets them, and builds the env's stepper from them on first use."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.hook_stepper import HookStepper
from marl_envs.envs.reserved import STEPPING, SetOnce, refuse_overrides
from marl_envs.envs.run_state import RunState
from marl_envs.envs.stepper import Stepper
from marl_envs.episodes.levels import Respawn, respawning
from marl_envs.leaves import Key, NestedKey, as_key, public_key, resolve_device
from marl_envs.specs import Composite, EnvSpecs, Spec
from marl_envs.specs.base import Device, Shape, as_size
from marl_envs.specs.flags import DoneSpec, complete_specs

_NAMES = ("observation_spec", "action_spec", "reward_spec", "done_spec", "input_spec")


def stepper_of(env: "Declared", bypassed: Iterable[str] = STEPPING) -> Stepper:
    """Return the stepper of `env`, which locks its specs. An env that overrides a `bypassed` call is refused."""
    refuse_overrides(env, bypassed)
    declarations = declarations_of(env)
    if declarations.stepper is None:
        declarations.stepper = declarations.stepper_type(env, declarations.run, declarations.assembled())
        for spec in declarations.specs.values():
            spec.lock_()
    return declarations.stepper


def install_stepper(env: "Declared", stepper_type: Callable[..., Stepper], specs: EnvSpecs, *arguments: Any) -> Any:
    """Give a wrapper or a runner its `specs`, and the stepper `stepper_type(env, run, specs, *arguments)`."""
    everything = bool(specs.respawn) and specs.respawn == specs.levels.keys() - {()}
    env.respawn = everything or [public_key(key) for key in sorted(specs.respawn)] or False
    declarations = declarations_of(env)
    declarations.clipped = set(specs.clipped)
    if not isinstance(specs.done_spec, DoneSpec):
        specs.done_spec = DoneSpec(specs.done_spec, shape=specs.batch_size, device=specs.device)
    declarations.take(specs)
    declarations.stepper = stepper_type(env, declarations.run, declarations.assembled(), *arguments)
    return declarations.stepper


def declarations_of(env: "Declared") -> "Declarations":
    return env.__marl_envs__


class Declarations:
    """The library's own state on an env. It is one attribute, so that an author's names cannot clash with it."""

    def __init__(self, device: torch.device) -> None:
        self.specs: dict[str, Any] = {}
        self.group_map: dict[NestedKey, list[str]] = {}
        self.respawn: Respawn = True
        self.clipped: set[Key] = set()
        self.run = RunState(torch.Generator(device))
        self.stepper_type: Callable[..., Stepper] = HookStepper
        self.stepper: Stepper | None = None
        self._mirrored: list[Key] = []
        """The action keys that have been copied into `input_spec`."""

    def get(self, name: str) -> Composite:
        """Return one spec. Until the env is in use, this is the object that the author may still edit in place."""
        if self.stepper is not None:
            flat = self.stepper.own_specs
            return flat.input_spec.lock_() if name == "input_spec" else getattr(flat.tree, name)
        specs = self.specs
        if name == "done_spec":
            others = specs["observation_spec"], specs["action_spec"], specs["reward_spec"]
            specs[name].completion = functools.partial(complete_specs, *others, self.group_map)
        if name == "input_spec":
            for key in self._mirrored:
                if key in specs[name]:
                    del specs[name][key]
            specs[name].update(specs["action_spec"])
            self._mirrored = list(specs["action_spec"].leaves())
        return specs[name]

    def set(self, name: str, spec: Composite) -> None:
        """Replace one spec. Once the env is in use, only its ranges can change."""
        if (stepper := self.stepper) is None:
            self.specs[name] = spec
            return
        draft = Declarations(spec.device)
        draft.respawn, draft.clipped = self.respawn, self.clipped
        draft.take(stepper.own_specs.tree.clone())
        draft.specs[name] = spec
        if FlatSpecs(specs := draft.assembled()).outline() != stepper.own_specs.outline():
            raise ValueError(f"This env is in use, so only the ranges in its {name} can change.")
        stepper.use_batch()
        stepper.set_specs(specs)

    def take(self, specs: EnvSpecs) -> None:
        """Take over the specs and groups of `specs`."""
        self.specs = {name: getattr(specs, name) for name in _NAMES[:4]} | {"input_spec": specs.extra_input_spec}
        self.group_map = specs.group_map

    def assembled(self) -> EnvSpecs:
        """Return a complete copy of all the specs."""
        if self.stepper is not None:
            return self.stepper.own_specs.tree.clone()
        respawn = respawning(self.get("done_spec").nodes(), self.respawn)
        observations, actions, rewards, done = (self.specs[name] for name in _NAMES[:4])
        extra = self.get("input_spec").clone()
        for key in actions.leaves():
            del extra[key]
        specs = EnvSpecs(observations, actions, rewards, done, extra, self.group_map, respawn, self.clipped).clone()
        specs.group_map = _completed_group_map(specs)
        return specs

    def refuse_if_in_use(self, name: str) -> None:
        if self.stepper is not None:
            raise RuntimeError(f"This env is in use, so its {name} cannot change. Set it in __init__.")


class _SpecSlot:
    """One of an env's specs. Setting it stores a checked copy; a bare tensor's spec goes under `leaf_name`."""

    def __init__(self, leaf_name: str) -> None:
        self.leaf_name = leaf_name

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: "Declared", owner: type | None = None) -> Composite:
        return self if env is None else declarations_of(env).get(self.name)

    def __set__(self, env: "Declared", spec: Spec) -> None:
        if "__marl_envs__" not in vars(env):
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
        declarations_of(env).set(self.name, stored)


class Declared:
    """The part of `EnvBase` that holds specs. They are completed when read, and the first reset locks them."""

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
        self.__marl_envs__ = Declarations(self.device)
        self.respawn = respawn
        for name in _NAMES:
            setattr(self, name, Composite())

    @property
    def specs(self) -> EnvSpecs:
        """A copy of all the specs, with the batch size, device and group map."""
        return self.__marl_envs__.assembled()

    @property
    def group_map(self) -> dict[NestedKey, list[str]]:
        """The names of the agents in each group, in the order of its agent axis."""
        own = self.__marl_envs__
        if own.stepper is not None:
            group_map = own.stepper.own_specs.tree.group_map
        else:  # An author may read it back before setting specs.
            group_map = own.group_map if own.group_map and not own.specs["action_spec"] else self.specs.group_map
        return {key: list(agents) for key, agents in group_map.items()}

    @group_map.setter
    def group_map(self, group_map: Mapping[Any, Sequence[str]]) -> None:
        self.__marl_envs__.refuse_if_in_use("group_map")
        self.__marl_envs__.group_map = {public_key(as_key(key)): list(agents) for key, agents in group_map.items()}

    @property
    def respawn(self) -> Respawn:
        """True if every level restarts as soon as it ends, False if only the root does, or a list of those that do."""
        return self.__marl_envs__.respawn

    @respawn.setter
    def respawn(self, respawn: Respawn) -> None:
        self.__marl_envs__.refuse_if_in_use("respawn")
        if not isinstance(respawn, bool | Iterable) or isinstance(respawn, torch.Tensor):
            raise TypeError(f"An env's respawn must be True, False or a list of levels, got {respawn!r}.")
        self.__marl_envs__.respawn = respawn if isinstance(respawn, bool | str) else list(respawn)

    @property
    def clipped_keys(self) -> list[NestedKey]:
        """The actions that the env brings into range itself, so that of their values only NaN is refused."""
        return [public_key(key) for key in sorted(self.__marl_envs__.clipped)]

    @clipped_keys.setter
    def clipped_keys(self, keys: Sequence[NestedKey]) -> None:
        self.__marl_envs__.refuse_if_in_use("clipped_keys")
        self.__marl_envs__.clipped = set(map(as_key, keys))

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


def _completed_group_map(specs: EnvSpecs) -> dict[NestedKey, list[str]]:
    levels, groups = specs.levels, dict.fromkeys(specs.groups)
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
