"""The TorchRL env that `to_torchrl` returns."""

import warnings
from typing import Any

import numpy as np
import torch
import torchrl.data
import torchrl.envs
from tensordict import TensorDictBase, is_leaf_nontensor
from tensordict.utils import expand_as_right
from torch import Tensor

import marl_envs as me
from marl_envs_adapters.bridges import _torchrl_specs
from marl_envs_adapters.bridges._limits import RespawnGuard
from marl_envs_adapters.bridges._torchrl_info import DeclaredInfo

_FLAGS = ("done", "terminated", "truncated")


class TorchRLBridge(torchrl.envs.EnvBase):
    """Presents `marl_env` as a TorchRL env."""

    _action_spec_class: Any = torchrl.data.Composite

    def __init__(self, env: me.EnvBase) -> None:
        specs = env.specs
        guard = RespawnGuard(specs, "TorchRL cannot reset part of an env while the rest goes on")
        super().__init__(device=env.device, batch_size=env.batch_size)
        self.marl_env = env
        self._declare_outputs(specs)
        self.full_action_spec = _torchrl_specs.composite(specs.action_spec, self._action_spec_class)
        self.full_reward_spec = _torchrl_specs.composite(specs.reward_spec)
        self.full_state_spec = _torchrl_specs.composite(specs.extra_input_spec)
        self.group_map = specs.group_map
        self.agent_names = [name for names in specs.group_map.values() for name in names]
        self.n_agents = len(self.agent_names) or 1
        self.num_envs = env.batch_size.numel()
        self.is_closed = False

        self._guard = guard
        self._nested_levels = [level for level in specs.levels if level]
        self._watched_levels = list(self._nested_levels)
        self._extra_keys = list(specs.extra_input_spec.leaves())
        # TorchRL's transforms may have changed the observations, so the env gets them only if they are its state.
        state = [] if env.batch_locked else list(specs.reset_spec.leaves())
        self._input_keys = [*specs.input_spec.leaves(), *state]
        self._takes_actions_alone = not state and not self._extra_keys
        self._mask_keys = [key for key in specs.reset_spec.leaves() if key[-1] == "mask" and key[:-1] in specs.levels]
        self._own_results: TensorDictBase | None = None

    def _declare_outputs(self, specs: me.EnvSpecs) -> None:
        self.full_observation_spec, self.full_done_spec = _torchrl_specs.outputs(specs)
        self._info = DeclaredInfo(specs)
        self._has_is_init = "is_init" in self.full_observation_spec
        self._result_keys = [*specs.reset_spec.leaves(), *specs.reward_spec.leaves()]
        self._uncarried_keys = ["next", *self._result_keys, *self.marl_env.reset_keys]

    def _drop_undeclared(self, data: TensorDictBase) -> None:
        self._info.hold_back_new_keys(data)
        if not self._has_is_init:
            data.pop("is_init", None)

    def _reset(self, tensordict: TensorDictBase | None, **options: Any) -> TensorDictBase:
        given = None
        if tensordict is not None:
            self._refuse_nested_masks(tensordict)
            given = tensordict.select("_reset", *self._extra_keys, strict=False)
        start = self.marl_env.reset(given, **options)
        if self._info.changed and (given is None or "_reset" not in given):
            self._declare_outputs(self.marl_env.specs)
        self._drop_undeclared(start)
        return start

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if (stepping := tensordict.get("_step", None)) is not None and not stepping.all():
            raise NotImplementedError(
                "The '_step' mask asks to step part of the batch, as break_when_all_done=True does, but a marl_envs "
                "batch steps as one. Pass break_when_any_done=False, or evaluate with marl_envs.evaluate."
            )
        results = self.marl_env.step(tensordict.select(*self._input_keys, strict=False)).get("next")
        self._check_results(results)
        self._mask_lost_steps(tensordict, results)
        self._own_results = results.copy() if self._nested_levels else None
        return results

    def _post_step_mdp_hooks(
        self, tensordict: TensorDictBase, following: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Complete a transition after all of TorchRL's transforms. Its rollouts and collectors call this."""
        results = tensordict.get("next")
        if "lost" in results:  # The next step may clear these masks in place, and this step's must stay.
            following.update(following.select(*self._mask_keys, strict=False).clone())
        if self._own_results is not None:
            self._pass_down_added_ends(tensordict, results, self._own_results)
        return tensordict, following

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Step and reset in one call to the env, with the same results as TorchRL's own method.

        Under a TorchRL transform this is never called: there a step and a reset go through the two hooks.
        """
        if not self._takes_actions_alone or "_step" in tensordict or tensordict.device != self.device:
            return super().step_and_maybe_reset(tensordict)
        step, following = self.marl_env.step_and_maybe_reset(tensordict.select(*self._input_keys, strict=False))
        results = step.get("next")
        self._check_results(results)
        self._drop_undeclared(following)
        self._mask_lost_steps(tensordict, results)
        if (preset := tensordict.get("next", None)) is not None:
            results.update(preset.exclude(*self._result_keys))
        tensordict.set("next", results)
        # TorchRL carries all other keys on, actions included, and zeroes them in the envs of a partial reset.
        carried, done = tensordict.exclude(*self._uncarried_keys), results.get("done")
        if 0 < int(done.count_nonzero()) < self.num_envs:
            running = ~done.squeeze(-1)
            carried = carried.where(running, carried.empty(recurse=True), pad=0)
        for key, value in carried.items(True, True, is_leaf=is_leaf_nontensor):
            following.set(key, value)
        return tensordict, following

    @classmethod
    def _complete_done(cls, done_spec: Any, data: TensorDictBase) -> TensorDictBase:
        return data  # The flags are already complete, and TorchRL's check would cost a tenth of a small step.

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        return None if seed is None else self.marl_env.set_seed(seed, static_seed)

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def render(self, index: int | tuple[int, ...] | None = None, *, mode: str = "rgb_array") -> np.ndarray:
        """Return an RGB frame, uint8 `[H, W, 3]`: of the env at `index`, or of the first envs tiled."""
        if mode != "rgb_array":
            raise ValueError(f"render returns frames and opens no window: mode must be 'rgb_array', got {mode!r}.")
        return self.marl_env.render(index)

    def to(self, device: torch.device | str | int) -> "TorchRLBridge":
        self.marl_env = self.marl_env.to(device)
        return super().to(device)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.marl_env.close()
        self.is_closed = True

    def __del__(self) -> None:
        """Leave the env open. TorchRL's own destructor would close it, though the caller may still use it."""

    def _refuse_nested_masks(self, tensordict: TensorDictBase) -> None:
        root = tensordict.get("_reset", None)
        for level in self._nested_levels:
            mask = tensordict.get((*level, "_reset"), None)
            if mask is not None and (root is None or self._outside(mask, root)):
                raise ValueError(
                    f"{(*level, '_reset')!r} is given where the root's '_reset' is not set, but TorchRL resets only "
                    "whole envs. Set '_reset' at the root, or call reset on marl_env."
                )

    def _mask_lost_steps(self, tensordict: TensorDictBase, results: TensorDictBase) -> None:
        """Clear each `mask` where a worker lost the step. It works in place, as TorchRL passes shallow copies."""
        if (lost := results.get("lost", None)) is not None and lost.dtype == torch.bool and lost.any():
            for key in self._mask_keys:
                if (mask := tensordict.get(key, None)) is not None:
                    mask &= ~expand_as_right(lost.squeeze(-1), mask)

    def _pass_down_added_ends(self, tensordict: TensorDictBase, results: TensorDictBase, own: TensorDictBase) -> None:
        """Copy the flags that a TorchRL transform set at the root to the agents that had not ended yet."""
        root = {flag: results.get(flag, None) for flag in _FLAGS}
        if any(value is None or value.shape != own.get("done").shape for value in root.values()):
            return  # A transform has renamed the flags or changed the batch.
        if not (root["done"] | root["terminated"] | root["truncated"]).any():
            return
        added = {flag: (root[flag] & ~own.get(flag)).squeeze(-1) for flag in _FLAGS}
        added["done"] = added["done"] | added["terminated"] | added["truncated"]
        for level in self._nested_levels:
            before, after = tensordict.get((*level, "done"), None), results.get(level, None)
            if before is None or after is None or any(flag not in after for flag in _FLAGS):
                continue
            ended_earlier, cut = before & own.get((*level, "done")), expand_as_right(added["done"], before)
            for flag in _FLAGS:
                gained = after.get(flag) | expand_as_right(added[flag], before)
                after.set(flag, torch.where(ended_earlier & cut, own.get((*level, flag)), gained))
            if (*level, "mask") in self._mask_keys and "mask" in after:
                after.set("mask", after.get("mask") & ~cut.squeeze(-1))

    def _check_results(self, results: TensorDictBase) -> None:
        """Refuse a respawn, hold back undeclared info, and warn once of an agent that is truncated alone."""
        self._guard.check(results)
        self._drop_undeclared(results)
        for level in self._watched_levels:
            truncated = results.get((*level, "truncated"))
            if truncated.any() and self._outside(truncated, results.get("done")):
                self._watched_levels = []
                warnings.warn(
                    f"{(*level, 'truncated')!r} is set while the episode goes on. The transitions are right, but "
                    "TorchRL's collector gives each such step a new ('collector', 'traj_ids'). Find episodes by "
                    "the root's 'done', or collect with marl_envs.Collector.",
                    stacklevel=2,
                )
                return

    def _outside(self, nested: Tensor, root: Tensor) -> bool:
        """Say whether `nested` is set in an env where `root` is not."""
        return bool((nested.reshape(self.num_envs, -1) & ~root.reshape(self.num_envs, 1)).any())


class MaskedTorchRLBridge(TorchRLBridge):
    """A bridge whose random actions come from the env, which has action masks or inputs beside the actions.

    Other envs keep TorchRL's `rand_action`, because TorchRL's action transforms refuse an env that overrides it.
    """

    _action_spec_class = _torchrl_specs.MaskableActions

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return self.marl_env.rand_action(tensordict)
