"""The base class of transforms."""

import inspect
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.leaves import Key
from marl_envs.saving import State, plain_copy
from marl_envs.specs import EnvSpecs, Spec


class Transform:
    """One change to an env's data. Override only the hooks that you need.

    Hooks assign new tensors to keys of the TensorDict that they get, and do not write into the old ones.

    >>> import marl_envs as me
    >>> class Halve(me.Transform):
    ...     def setup(self, specs):
    ...         self.keys = [(*group, "reward") for group in specs.groups]
    ...     def on_step(self, td):
    ...         for key in self.keys:
    ...             td[key] = td[key] / 2
    """

    rng: torch.Generator
    """A stream that is seeded and saved with the env."""

    def setup(self, specs: EnvSpecs) -> None:
        """Find keys and make state, and edit `specs` in place so that they describe the transformed env."""

    def on_action(self, td: TensorDictBase) -> None:
        """Change the actions on their way to the env. The stored actions stay the policy's."""

    def restart(self, masks: dict[Key, Tensor]) -> None:
        """Forget what is under `masks` (`[*level, 1]` by level). Precedes `on_reset`, and `on_step` after a comeback."""

    def on_reset(self, td: TensorDictBase, masks: dict[Key, Tensor]) -> None:
        """Change what a reset returned. Changes to envs with no mask set are dropped."""
        self.on_observation(td)

    def on_step(self, td: TensorDictBase) -> None:
        """Change what a step returned. Setting any level's flag to True ends that entry."""
        self.on_observation(td)

    def on_observation(self, td: TensorDictBase) -> None:
        """Change the observations, after a reset and a step alike, unless `on_reset` or `on_step` is overridden."""

    def state_dict(self) -> State:
        """Return the transform's state. By default that is every attribute, if all are tensors or plain values."""
        fixed = (Spec, EnvSpecs, torch.device)
        state = {
            name: value
            for name, value in vars(self).items()
            if name != "rng" and not isinstance(value, fixed) and not inspect.isroutine(value)
        }
        try:
            copied: State = plain_copy(state, type(self).__name__)
        except TypeError as error:
            raise NotImplementedError(
                f"{type(self).__name__} cannot be saved exactly: give it state_dict and load_state_dict. {error}"
            ) from None
        return copied

    def load_state_dict(self, state: State) -> None:
        """Restore a `state_dict()`; its tensors come on the CPU."""
        for name, value in state.items():
            setattr(self, name, _placed(value, getattr(self, name, None), self.rng.device))

    def __repr__(self) -> str:
        """Name the transform and its settings. State that was saved under another description is refused."""
        return f"{type(self).__name__}()"


def _placed(value: Any, old: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(old.device if isinstance(old, Tensor) else device, copy=True)
    if isinstance(value, dict):
        return {
            key: _placed(item, old.get(key) if isinstance(old, dict) else None, device) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_placed(item, None, device) for item in value]
    return value
