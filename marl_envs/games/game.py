"""What all the games share: checked options, a world of tensors, a way to start it, and a way to observe it."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs import EnvBase

World = TypeVar("World")
Outputs = dict[Any, Tensor]
"""Observations, rewards and flags, by full key."""


@dataclass
class Options:
    """A game's options, under the original's names. `__post_init__` checks them, and stores them in a plain form.

    Those in `settable` may change during a run, and a new value is checked in the same way.
    """

    settable: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            if name not in self.settable:
                raise ValueError(f"{name} is fixed once the game is built. These can be set: {list(self.settable)}.")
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


class Game(EnvBase, Generic[World]):
    """A batch of one game. All that changes in play is in `world`, a dataclass of tensors with a row for each env.

    A subclass sets its specs and `world`, and writes `_start`, `_observe`, `_step` and `_render`.

    Args:
        name: the task's name.
        options: every option that changes the game. A saved state loads only where they are the same.
        unknown: the keywords that the subclass does not take, which are refused by name.
    """

    natively_batched = True
    world: World

    def __init__(
        self,
        name: str,
        options: Mapping[str, Any],
        num_envs: int = 1,
        seed: int | None = None,
        *,
        reset_options: Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
        run_type_checks: bool = True,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(f"The torch game {name} has no option {min(unknown)!r}. Its options are {sorted(options)}.")
        super().__init__([num_envs], device, respawn=False, run_type_checks=run_type_checks)
        self._description = f"{name}({', '.join(f'{key}={value!r}' for key, value in sorted(options.items()))})"
        self.set_reset_options(reset_options)
        if seed is not None:
            self.set_seed(seed)

    @abstractmethod
    def _start(self, **options: Any) -> World:
        """Draw the start of a new episode for every env. `options` are those of the reset."""

    @abstractmethod
    def _observe(self) -> Outputs:
        """Return the observations, action masks and `state` of `world`."""

    def _reset(self, tensordict: TensorDictBase, **options: Any) -> Outputs:
        ended, world = tensordict["_reset"], vars(self.world)
        for name, start in vars(self._start(**options)).items():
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
