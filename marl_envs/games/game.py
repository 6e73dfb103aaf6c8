"""What all the games share: checked options, a world of tensors, a way to start it, and a way to observe it."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, ClassVar, Generic, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs import EnvBase
from marl_envs.specs import Binary, Categorical, Composite, Spec, Unbounded

World = TypeVar("World")
Scenario = TypeVar("Scenario", bound="Options")
Outputs = dict[Any, Tensor]
"""Observations, rewards and flags, by full key."""


@dataclass
class Options:
    """A game's options, under the original's names. `__post_init__` checks them, and stores them in a plain form.

    Those in `settable` may change during a run, and a new value is checked in the same way.
    """

    settable: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        options = [field.name for field in fields(self)]
        if name in vars(self) or name not in options:  # Otherwise this is `__init__`.
            if name not in (settable := [each for each in options if each in self.settable]):
                raise ValueError(f"{name} is fixed once the game is built. These can be set: {settable}.")
            changed = replace(self, **{name: value})
            self._check_change(changed)
            value = getattr(changed, name)
        super().__setattr__(name, value)

    def _check_change(self, changed: Any) -> None:
        """Raise if a game that was built with these options cannot go on with the `changed` ones."""

    def _store(self, **values: Any) -> None:
        vars(self).update(values)

    def _store_switches(self, *names: str) -> None:
        self._store(**{name: checked_switch(name, getattr(self, name)) for name in names})

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """Remove the keywords that are fields of this class from `keywords`, and return them."""
        return {field.name: keywords.pop(field.name) for field in fields(cls) if field.name in keywords}


class Game(EnvBase, Generic[World, Scenario]):
    """A batch of one game. All that changes in play is in `world`, a dataclass of tensors with a row for each env.

    A subclass writes `_start`, `_observe`, `_step` and `_render`, and ends its constructor with `_set_up`.

    Args:
        scenario: the options. `set_attr` looks for a name there, and a saved state loads only where they are the same.
        state: False leaves out the root's `state`.
        use_action_mask: False leaves out the mask of legal actions, where the game has one.
        render_mode: None or `"rgb_array"`. The game can draw itself either way.
        unknown: the keywords that the subclass does not take, which are refused by name.
    """

    natively_batched = True
    world: World

    def __init__(
        self,
        name: str,
        scenario: Scenario,
        num_envs: int = 1,
        seed: int | None = None,
        *,
        state: bool | None = None,
        use_action_mask: bool = True,
        render_mode: str | None = None,
        reset_options: Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
        run_type_checks: bool = True,
        **unknown: Any,
    ) -> None:
        self.scenario, self._name = scenario, name
        self._has_state = state is None or checked_switch("state", state)
        self._has_mask = checked_switch("use_action_mask", use_action_mask)
        options = {field.name: getattr(scenario, field.name) for field in fields(scenario)}
        options |= {"state": self._has_state, "use_action_mask": self._has_mask}
        if unknown:
            raise TypeError(f"The torch game {name} has no option {min(unknown)!r}. Its options are {sorted(options)}.")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array' in a torch game, got {render_mode!r}.")
        super().__init__([num_envs], device, respawn=False, run_type_checks=run_type_checks)
        self._description = f"{name}({', '.join(f'{key}={value!r}' for key, value in sorted(options.items()))})"
        self.set_reset_options(reset_options)
        if seed is not None:
            self.set_seed(seed)

    def _set_up(self, agents: int, actions: int) -> None:
        """Set up a game whose agents are all in the group "agents", and each choose one of a few actions."""
        names = [f"agent_{index}" for index in range(agents)]
        self._set_up_groups({"agents": names}, {"agents": Categorical(actions, (*self.batch_size, agents))})

    def _set_up_groups(self, group_map: dict[str, list[str]], actions: Mapping[str, Spec]) -> None:
        """Make a first world, without using up the seed, and set the specs from what it shows.

        Each agent has a reward of its own, and all play to the end. A game that differs then replaces those specs.
        """
        seeded = self.rng.get_state()
        self.world = self._start()
        self.rng.set_state(seeded)
        envs, kinds = self.batch_size, {torch.float32: Unbounded, torch.bool: Binary}
        shapes = {group: (*envs, len(names)) for group, names in group_map.items()}

        def with_groups(leaves: dict[Any, Spec]) -> Composite:
            groups = {group: Composite(shape=shape) for group, shape in shapes.items()}
            return Composite(groups, shape=envs).update(leaves)

        self.group_map = group_map
        self.observation_spec = with_groups({key: kinds[x.dtype](x.shape) for key, x in self._observe().items()})
        self.action_spec = with_groups({(group, "action"): spec for group, spec in actions.items()})
        self.reward_spec = with_groups({(group, "reward"): Unbounded((*shape, 1)) for group, shape in shapes.items()})
        self.done_spec = with_groups({flag: Binary((*envs, 1)) for flag in ("terminated", "truncated")})

    def _constant(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def _uniform(self, *shape: int) -> Tensor:
        """Draw numbers from [0, 1) for each env, `[B, *shape]`."""
        return torch.rand(*self.batch_size, *shape, generator=self.rng, dtype=torch.float32, device=self.device)

    @abstractmethod
    def _start(self) -> World:
        """Draw the start of a new episode for every env."""

    @abstractmethod
    def _observe(self) -> Outputs:
        """Return the observations, action masks and `state` of `world`."""

    def _reset(self, tensordict: TensorDictBase, **options: Any) -> Outputs:
        if options:
            raise TypeError(f"The torch game {self._name} takes no reset options, got {min(options)!r}.")
        ended, world = tensordict["_reset"], vars(self.world)
        for name, start in vars(self._start()).items():
            if start.numel():  # A field is empty where a game has none of something, such as messages.
                world[name] = torch.where(ended.reshape(-1, *[1] * (start.ndim - 1)), start, world[name])
        return self._observe()

    def _state_dict(self) -> dict[str, Any]:
        return dict(vars(self.world))

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.world).update(state)

    def _identity(self) -> str:
        return self._description


def checked_switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def checked_number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    return float(value)
