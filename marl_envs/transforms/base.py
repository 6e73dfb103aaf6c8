"""The base class of transforms."""

import difflib
import inspect
import operator
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs.mdp import same_value
from marl_envs.episodes.arrays import as_tensor
from marl_envs.leaves import Key, NestedKey, as_key, owner, placed_on
from marl_envs.objects.places import refill
from marl_envs.saving import State, plain_copy
from marl_envs.specs import EnvSpecs, Spec
from marl_envs.transforms.context import Context
from marl_envs.transforms.keys import observed
from marl_envs.transforms.presence import AgentPresence

_HOOKS = ("setup", "on_action", "restart", "on_reset", "on_step", "on_observation")
_HOOKS_BY_STEM = {hook.removeprefix("on_"): hook for hook in _HOOKS}


class Transform:
    """One change to an env's data. Override only the hooks that you need.

    Each hook that takes a TensorDict edits it, or returns another. Its tensors are copies, so it may write to them.

    >>> import marl_envs as me
    >>> class ClipReward(me.Transform):
    ...     def on_step(self, td):
    ...         for key in self.reward_keys:
    ...             td[key] = td[key].clamp(-0.5, 0.5)
    >>> env = me.TransformedEnv(me.make("pettingzoo:mpe/simple_spread", seed=0), ClipReward())
    >>> env.rollout(5)["next", "agents", "reward"].min()
    tensor(-0.5000)
    """

    _flat = False
    """True if this class's hooks take a flat dict and change no tensor in place. A subclass does not inherit it."""
    _on_host: tuple[str, ...] = ()
    """The attributes whose tensors stay on the CPU in an eager step, and are on the env's device in a traced one."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Refuse a method such as `on_restart` in place of the hook that it resembles: it would never be called."""
        super().__init_subclass__(**kwargs)
        for name, value in vars(cls).items():
            hook = _hook_like(name) if inspect.isfunction(value) else None
            if hook and getattr(cls, hook) is getattr(Transform, hook):
                raise TypeError(
                    f"{cls.__name__}.{name} is not a hook. Did you mean {hook}? If it is a helper, rename it."
                )

    # Hooks.

    def setup(self, specs: EnvSpecs) -> None:
        """Make state, and edit `specs` in place so that they describe the transformed env."""

    def on_action(self, td: TensorDictBase) -> TensorDictBase | None:
        """Change the actions on their way to the env. The stored actions stay the policy's."""

    def restart(self, masks: dict[Key, Tensor]) -> None:
        """Clear this transform's state under `masks` (`[*level, 1]` by level).

        This runs before `on_reset`, and before the `on_step` of a step in which the game revived an agent.
        """

    def on_reset(self, td: TensorDictBase, masks: dict[Key, Tensor]) -> TensorDictBase | None:
        """Change what a reset returned. Changes to envs with no mask set are dropped."""

    def on_step(self, td: TensorDictBase) -> TensorDictBase | None:
        """Change what a step returned. Setting any level's flag to True ends that entry.

        For an entry that ended on this step, swapping `terminated` and `truncated` changes the cause of its end.
        """

    def on_observation(self, td: TensorDictBase) -> TensorDictBase | None:
        """Change the observations. Runs after `on_reset` and after `on_step`."""

    def state_dict(self) -> State:
        """Return the transform's state. By default that is every attribute but specs and functions."""
        try:
            copied: State = plain_copy(self.__attributes(), type(self).__name__)
        except TypeError as error:
            raise NotImplementedError(
                f"{type(self).__name__} cannot be saved exactly: give it state_dict and load_state_dict. {error}"
            ) from None
        return copied

    def load_state_dict(self, state: State) -> None:
        """Restore a `state_dict()`; its tensors come on the CPU.

        Objects that the user may also hold keep their identity: an attribute that already has the saved value is left
        alone, and a list, a dict or a parameter is updated in place.
        """
        old = self.__attributes()
        for name in old.keys() - state.keys():
            delattr(self, name)
        holders = Counter(map(id, old.values()))
        for name, saved in state.items():
            value, kept = _placed(saved, old.get(name), self._given_specs.device), old.get(name)
            if name not in old or (value is not kept and not (holders[id(kept)] == 1 and _refilled(kept, value))):
                setattr(self, name, value)

    def __repr__(self) -> str:
        """Name the transform and its settings: the arguments of `__init__` that it keeps under their own names."""
        names = [name for name in inspect.signature(type(self).__init__).parameters if name in vars(self)]
        return f"{type(self).__name__}({', '.join(f'{name}={_shown(vars(self)[name])}' for name in names)})"

    # What hooks can use.

    @cached_property
    def observation_keys(self) -> list[Key]:
        """The full key of each tensor at or under a level's `observation`, as they reach this transform."""
        return list(observed(self._given_specs))

    @cached_property
    def reward_keys(self) -> list[Key]:
        return list(self._given_specs.reward_spec.leaves())

    @cached_property
    def action_keys(self) -> list[Key]:
        return list(self._given_specs.action_spec.leaves())

    @property
    def rng(self) -> torch.Generator:
        """A random generator that is seeded and saved with the env."""
        return self._context.rng

    @property
    def learning(self) -> bool:
        """Whether to update what outlives an episode, such as statistics. False in a check or an evaluation."""
        return not self._context.held

    def present(self, key: NestedKey) -> Tensor:
        """Mark (`[*level, 1]`) the entries at `key`'s level that have joined and did not end on an earlier step."""
        return as_tensor(self._presence.present[self._level_of(key)], self._presence.device)

    def fresh(self, key: NestedKey) -> Tensor:
        """Mark (`[*level, 1]`) the present entries whose `key` is new. In a reset, those are the restarted ones."""
        return as_tensor(self._presence.fresh[self._level_of(key)], self._presence.device)

    # The env's side.

    @cached_property
    def _given_specs(self) -> EnvSpecs:
        """The specs as they reach this transform. The env sets this and `_context`."""
        raise RuntimeError(f"This {type(self).__name__} serves no env yet. Put it in a TransformedEnv first.")

    @cached_property
    def _context(self) -> Context:
        raise RuntimeError(
            f"This {type(self).__name__} serves no env yet. `rng`, `learning`, `present` and `fresh` work in the "
            "hooks that follow `setup`."
        )

    @property
    def _presence(self) -> AgentPresence:
        return self._context.presence

    def _load_settings(self, states: list[State], envs: int) -> None:
        """Load those attributes of the first state that do not depend on its batch size, which was `envs`."""
        own, sizes = self.state_dict(), (envs, self._given_specs.batch_size.numel())
        fitting = {name: saved for name, saved in states[0].items() if _fits(saved, own.get(name), sizes)}
        self.load_state_dict(own | fitting)

    def _level_of(self, key: NestedKey) -> Key:
        levels = self._presence.levels
        return as_key(key) if as_key(key) in levels else owner(as_key(key), levels)

    def __attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not _is_fixed(value)}


def _hook_like(name: str) -> str | None:
    """Return the hook that a name with `on_` resembles, if any."""
    if not name.startswith("on_"):
        return None
    stems = difflib.get_close_matches(name.removeprefix("on_"), _HOOKS_BY_STEM, n=1, cutoff=0.8)
    return _HOOKS_BY_STEM[stems[0]] if stems else None


def _is_fixed(value: Any) -> bool:
    """Say whether `value` is a spec, a function or another constant that the transform's state leaves out."""
    if isinstance(value, dict | list | tuple):
        return bool(value) and all(map(_is_fixed, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Spec | EnvSpecs | Context | torch.device) or inspect.isroutine(value)


def _fits(saved: Any, own: Any, envs: tuple[int, int]) -> bool:
    """Say whether `saved` can replace `own`. `envs` holds the batch sizes of the saved env and of this one."""
    if isinstance(own, Tensor) and isinstance(saved, Tensor):
        return own.shape == saved.shape
    if isinstance(own, dict) and isinstance(saved, dict):
        return all(_fits(saved[key], own[key], envs) for key in own.keys() & saved.keys())
    if type(own) in (list, tuple) and type(saved) is type(own):
        return _fits(len(saved), len(own), envs) and all(_fits(*pair, envs) for pair in zip(saved, own, strict=False))
    is_the_size = isinstance(own, torch.Size) or (type(own) is int and type(saved) is int and (saved, own) == envs)
    return not is_the_size or saved == own


def _placed(value: Any, old: Any, device: torch.device) -> Any:
    """Return a copy of `value` on the devices of `old`. Any part of `old` that is already equal is reused."""
    if isinstance(value, Tensor):
        if not isinstance(old, Tensor):
            return placed_on(value, device, copy=True)
        return old if old.dtype == value.dtype and same_value(old, value) else placed_on(value, old.device, True)
    if isinstance(value, dict):
        olds = old if isinstance(old, dict) else {}
        parts = {key: _placed(item, olds.get(key), device) for key, item in value.items()}
        same = olds is old and list(parts) == list(old) and all(parts[key] is old[key] for key in old)
        return old if same else parts
    if type(value) in (list, tuple):
        alike = type(old) is type(value) and len(old) == len(value)
        items = [_placed(item, old[index] if alike else None, device) for index, item in enumerate(value)]
        return old if alike and all(map(operator.is_, items, old)) else type(value)(items)
    return old if type(old) is type(value) and old == value else value


def _refilled(old: Any, value: Any) -> bool:
    """Write `value` into `old` if that is a list, a dict or a parameter, and say whether it was written."""
    if any(isinstance(old, kind) and isinstance(value, kind) for kind in (list, dict)):
        refill(old, value)
    elif isinstance(old, torch.nn.Parameter) and isinstance(value, Tensor) and old.shape == value.shape:
        old.detach().copy_(value)
    else:
        return False
    return True


def _shown(value: Any) -> str:
    """Describe a setting in text that is the same in every process: without addresses, and with sets sorted."""
    if value is None or isinstance(value, int | float | str | Spec | torch.dtype):
        return repr(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_shown(key)}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_shown, value))) + "}"
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(_shown, value)))
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        return repr(value.tolist()) if len(value.reshape(-1)) <= 16 else f"<{type(value).__name__} {list(value.shape)}>"
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
