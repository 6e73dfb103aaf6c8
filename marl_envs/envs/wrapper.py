"""Envs that are made of other envs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marl_envs.envs.base import EnvBase, HookResult
from marl_envs.episodes.masks import Masks, touched_envs
from marl_envs.leaves import Leaves
from marl_envs.saving import State
from marl_envs.seeds import action_seed, copy_seed
from marl_envs.specs import EnvSpecs


class Compound(EnvBase):
    """An env that overrides the flat calls, and so has no use for the two hooks."""

    def _reset(self, tensordict: TensorDictBase) -> HookResult:
        raise TypeError(f"{type(self).__name__} has no _reset hook. Call reset().")

    def _step(self, tensordict: TensorDictBase) -> HookResult:
        raise TypeError(f"{type(self).__name__} has no _step hook. Call step().")


class Wrapper(Compound):
    """Presents `base_env` with other specs: as they stand, on another device. Attributes are read through it."""

    _may_look_ahead = True
    """Whether `_inward` may run twice for one step."""

    def __init__(self, env: EnvBase, specs: EnvSpecs) -> None:
        super().__init__(specs.batch_size, specs.device, run_type_checks=env.run_type_checks)
        self.base_env = env
        self._declare_specs(specs)
        self._mend_transition = env._mend_transition
        self._hides_unlocked = env._hides_unlocked or not env.batch_locked
        env._own_batch()
        self._base_current: Leaves | None = None
        self._depth: int = env._depth + 1 if isinstance(env, Wrapper) else 0
        self._last_seed = env._last_seed
        if env._last_seed is not None:
            self._action_rng.manual_seed(action_seed(env._last_seed))
            self._seed_own_stream(env._last_seed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "base_env" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.base_env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name.startswith("_") or name in vars(self) or hasattr(type(self), name) or "base_env" not in vars(self)
        # A user's subclass may mean to have an attribute of that name.
        if not ours and type(self).__module__.startswith("marl_envs.") and hasattr(self.base_env, name):
            raise AttributeError(
                f"{name!r} belongs to the env inside, and setting it on this {type(self).__name__} would change "
                "nothing there. Set it on env.base_env."
            )
        super().__setattr__(name, value)

    def _is_choosy(self) -> bool:
        return super()._is_choosy() or (self._may_look_ahead and self.base_env._is_choosy())

    def _vet_inputs(self, inputs: Leaves) -> None:
        super()._vet_inputs(inputs)
        if self._may_look_ahead and self.base_env._is_choosy():
            self.base_env._vet_inputs(_moved(self._inward(inputs), self.base_env.device))

    def _ask_inner(self, function: Callable[[EnvBase, Any], Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        return [function(self.base_env, arguments and arguments[0])]

    def _step_leaves(self, inputs: Leaves) -> Leaves:
        base, ledger = self.base_env, self._ledger
        if base._ledger.current is not self._base_current:
            raise RuntimeError("The wrapped env was stepped or reset behind this one's back. Call reset() on this one.")
        accepted = base._accept_inputs(self._inward({key: inputs[key] for key in ledger.layout.inputs}))
        try:
            results = base._step_leaves(accepted)
            self._base_current = base._ledger.current
            return self._after_step(_moved(results, self.device))
        except BaseException:
            ledger.fail()
            raise

    def _reset_leaves(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Leaves:
        base, layout = self.base_env, self._ledger.layout
        try:
            current = base._reset_leaves(masks, _moved(layout.passed_on(inputs), base.device), options)
            self._base_current = base._ledger.current
            return self._after_reset(masks, _moved(current, self.device))
        except BaseException:
            self._ledger.fail(touched_envs(layout.levels, masks))
            raise

    def _inward(self, inputs: Leaves) -> Leaves:
        return inputs

    def _after_step(self, results: Leaves) -> Leaves:
        return self._ledger.adopt(results)

    def _after_reset(self, masks: Masks, current: Leaves) -> Leaves:
        self._ledger.adopt(current, masks)
        return self._ledger.current

    def _pass_seed(self, seed: int, static_seed: bool) -> None:
        self.base_env.set_seed(seed, static_seed)
        self._seed_own_stream(seed)

    def _seed_own_stream(self, seed: int) -> None:
        self.rng.manual_seed(copy_seed(action_seed(seed), self._depth))

    def _runner_caveat(self) -> str | None:
        return self.base_env._runner_caveat()

    def _render(self, index: int) -> np.ndarray:
        return self.base_env._render(index)

    def _close(self) -> None:
        self.base_env.close()

    def _identity(self) -> str:
        return self.base_env._identity()

    def _state_dict(self) -> State:
        return {"base": self.base_env._save_whole()}

    def _load_state_dict(self, state: State) -> None:
        self.base_env._restore_whole(state["base"])
        self._base_current = self.base_env._ledger.current


def layers(env: EnvBase) -> list[EnvBase]:
    """Return `env` and the envs that it wraps, the innermost last."""
    return [env, *layers(env.base_env)] if isinstance(env, Wrapper) else [env]


def _moved(leaves: Leaves, device: torch.device) -> Leaves:
    return {key: value if value.device == device else value.to(device) for key, value in leaves.items()}
