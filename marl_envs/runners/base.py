"""What all runners share, wherever their copies live."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from marl_envs.envs import EnvBase
from marl_envs.envs.wrapper import Compound
from marl_envs.episodes.masks import Masks
from marl_envs.leaves import Leaves
from marl_envs.runners import copies
from marl_envs.saving import State
from marl_envs.seeds import copy_seed

_MOVING = frozenset({"reset", "step", "step_and_maybe_reset", "rand_step", "rollout", "load_state_dict"})


class Runner(Compound):
    """An env of batch `[n, *inner]`, made of `n` copies of batch `inner` whose specs are equal."""

    def __init__(self, profiles: Sequence[copies.Profile], run_type_checks: bool | None, first_index: int = 0) -> None:
        inner = profiles[0].specs
        for index, other in enumerate(profiles[1:], first_index + 1):
            if found := list(inner.differences(other.specs)):
                raise ValueError(
                    f"The specs of env {index} differ from those of env {first_index}: {'; '.join(found)}. "
                    "All envs of a runner need the same specs."
                )
        if run_type_checks is None:
            run_type_checks = any(profile.run_type_checks for profile in profiles)
        super().__init__((len(profiles), *inner.batch_size), inner.device, run_type_checks=run_type_checks)
        self._declare_specs(inner.expand(self.batch_size))
        self._hides_unlocked = any(profile.unlocked for profile in profiles)
        self._identities = [profile.identity for profile in profiles]
        seeds = [profile.seed for profile in profiles if profile.seed is not None]
        self._shared_seed = len(set(seeds)) < len(seeds)
        self._caveat = profiles[0].caveat if len(profiles) > 1 else None

    @abstractmethod
    def _each(self, function: Callable[[EnvBase, Any], Any], arguments: Mapping[int, Any]) -> list[Any]:
        """Return `function(env, argument)` for the copies whose indices are in `arguments`, in that order."""

    @abstractmethod
    def _reset_copies(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Leaves:
        """Do the work of `_reset_leaves`."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each copy and return the results. `name` may be a dotted path."""
        if name in _MOVING:
            raise ValueError(
                f"The runner would not see what {name}() did to its copies. Call the runner's own {name}()."
            )
        return self._all(copies.call, (name, args, kwargs))

    def get_attr(self, name: str) -> list[Any]:
        """Return an attribute of each copy. `name` may be a dotted path."""
        return self._all(copies.get_attr, name)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of each copy, or of the env or simulator inside it, to its own copy of `value`."""
        self._require_open()
        self._each(copies.set_attr, {index: (name, copy.deepcopy(value)) for index in range(self.batch_size[0])})

    def _ask_inner(self, function: Callable[[EnvBase, Any], Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        return self._all(function, None) if arguments is None else self._each(function, dict(enumerate(arguments)))

    def _all(self, function: Callable[[EnvBase, Any], Any], argument: Any) -> list[Any]:
        self._require_open()
        return self._each(function, dict.fromkeys(range(self.batch_size[0]), argument))

    def _reset_leaves(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Leaves:
        if self._shared_seed:
            self._shared_seed = False
            warnings.warn(
                "The factory gave several copies the same seed, so they will play the same episodes. "
                "Seed the batch instead, with set_seed() or reset(seed=).",
                stacklevel=3,
            )
        if self._caveat is not None:
            caveat, self._caveat = self._caveat, None
            warnings.warn(caveat, stacklevel=3)
        return self._reset_copies(masks, self._ledger.layout.passed_on(inputs), options)

    def _pass_seed(self, seed: int, static_seed: bool) -> None:
        self._shared_seed = False
        indices = range(self.batch_size[0])
        self._each(copies.seed, {i: (seed if static_seed else copy_seed(seed, i), static_seed) for i in indices})

    def _render(self, index: int) -> np.ndarray:
        outer, inner = divmod(index, self.batch_size[1:].numel())
        frame: np.ndarray = self._each(copies.render, {outer: inner})[0]
        return frame

    def _identity(self) -> str:
        alike = len(set(self._identities)) == 1
        return f"{len(self._identities)} x {self._identities[0]}" if alike else ", ".join(self._identities)

    def _state_dict(self) -> State:
        return {"copies": self._all(copies.save, None)}

    def _load_state_dict(self, state: State) -> None:
        self._shared_seed = False
        self._each(copies.restore, dict(enumerate(state["copies"])))
