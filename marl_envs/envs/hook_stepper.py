"""The stepper that calls an author's `_step` and `_reset`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from marl_envs.envs import completion
from marl_envs.envs.checks import checked_outputs, returned_leaves
from marl_envs.envs.completion import Outcome
from marl_envs.envs.flat_specs import FlatSpecs, Table
from marl_envs.envs.info import info_forms, with_all_info
from marl_envs.envs.run_state import Options, masks_by_options
from marl_envs.envs.stepper import Stepper
from marl_envs.episodes.arrays import Masks, as_tensor, may_be_set
from marl_envs.episodes.rules import touched_envs
from marl_envs.leaves import CPU, Leaves, nest, placed_on, public_key
from marl_envs.saving import State


class HookStepper(Stepper):
    """Builds each hook's TensorDict, checks and copies what the hook returns, and applies the episode rules."""

    def _step(self, inputs: Leaves) -> Outcome:
        outputs = self._call("_step", self.state.current | inputs, {})
        specs = self.specs
        leaves = {key: outputs[key].clone() for key in (*specs.observations, *specs.rewards)}
        return completion.complete_step(specs, self.state, leaves, completion.read_signals(specs, self.state, outputs))

    def _reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome:
        standing = self.run.reset_options
        if not isinstance(standing, list):
            return self._reset_once(masks, inputs, {**standing, **options})
        for own_options, own_masks in masks_by_options(self.specs.levels, masks, standing):
            self._commit(self._reset_once(own_masks, inputs, {**own_options, **options}))
        return Outcome(self.state.current, self.state)

    def use_batch(self, batch_size: torch.Size | None = None) -> None:
        own = self.own_specs
        batch_size = own.batch_size if batch_size is None else batch_size
        if batch_size != self.specs.batch_size:
            specs = (
                own
                if batch_size == own.batch_size
                else FlatSpecs(own.tree[(0,) * len(own.batch_size)].expand(batch_size))
            )
            self.specs = self.compute_specs = specs
            self.state = completion.initial_state(specs)

    def take_state(self, given: Leaves, stepping: bool) -> None:
        specs = self.specs
        if not (missing := [public_key(key) for key in specs.observations if key not in given]):
            signals = completion.read_signals(specs, self.state, given)
            flags = specs.no_flags | {key: signals[key].copy() for key in specs.no_flags if key in signals}
            leaves, running = {key: given[key] for key in specs.observations}, self.state._replace(unstarted=None)
            self._commit(completion.publish(specs, running, leaves, signals, flags, specs.no_flags))
        elif stepping:
            raise KeyError(
                f"This env keeps its state in the TensorDict, which lacks {missing}. Pass what reset() returned."
            )

    def _load_own(self, saved: State) -> None:
        if self.specs.device != CPU:
            with contextlib.suppress(RuntimeError, AttributeError):  # An env that was never reset may have no state.
                saved = _placed_like(saved, self.env._state_dict())
        super()._load_own(saved)

    def _reset_once(self, masks: Masks, inputs: Leaves, options: Options) -> Outcome:
        specs = self.specs
        # A respawn changes part of a running env, so a hook that keeps its state in the data needs the rest.
        running = self.state.current if may_be_set(touched_envs(specs.levels, masks) & ~masks[()]) else {}
        tensors = {(*key, "_reset"): as_tensor(mask, specs.device) for key, mask in masks.items()}
        outputs = self._call("_reset", running | inputs | tensors, options)
        signals = completion.read_signals(self.specs, self.state, outputs)
        return completion.complete_reset(self.specs, self.state, masks, outputs, signals)

    def _call(self, hook: str, given: Leaves, options: Options) -> Leaves:
        env = self.env
        call, source = getattr(env, hook), f"{type(env).__name__}.{hook}"
        if vars(type(env)).get("_flat"):  # This class's hooks take and return flat dicts.
            outputs = call(given, **options)
        else:
            td = nest(given, self.specs.nodes, self.specs.device)
            outputs = returned_leaves(call(td, **options), td, source)
        if getattr(type(env), "_info_may_grow", False):
            outputs = self._with_late_info(outputs)
        required: Table = self.specs.step_outputs if hook == "_step" else self.specs.observations
        return checked_outputs(self.specs, outputs, required, source, env.run_type_checks)

    def _with_late_info(self, outputs: Leaves) -> Leaves:
        known = self.specs.results
        odd = {key: value for key, value in outputs.items() if key not in known or value.dtype != known[key].dtype}
        if odd:
            self.add_info(info_forms(self.specs.tree, odd))
        return with_all_info(self.specs, outputs)


def _placed_like(saved: Any, own: Any) -> Any:
    """Return `saved` with each tensor on the device of its counterpart in `own`."""
    if isinstance(saved, torch.Tensor) and isinstance(own, torch.Tensor):
        return placed_on(saved, own.device)
    if isinstance(saved, dict) and isinstance(own, dict):
        return {name: _placed_like(part, own.get(name)) for name, part in saved.items()}
    if type(saved) in (list, tuple) and type(own) is type(saved) and len(own) == len(saved):
        return type(saved)(map(_placed_like, saved, own))
    return saved
