"""The shape that all the games share: a world of tensors, a way to start it, and a way to observe it."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs import EnvBase

World = TypeVar("World")
Outputs = dict[Any, Tensor]
"""Observations, rewards and flags, by full key."""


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
