"""Checking what goes into a step and what comes out of it."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs.flat_specs import FlatSpecs, Table
from marl_envs.episodes.arrays import Array, as_tensor
from marl_envs.episodes.levels import first_index, name_entry
from marl_envs.episodes.state import EpisodeState
from marl_envs.leaves import Key, Leaves, flatten, public_key, to_host, where
from marl_envs.specs import Bounded, Leaf
from marl_envs.transfer import moved


class Check(NamedTuple):
    """A mask of faults that must be all False, and a function that builds the error if it is not."""

    faults: Tensor
    error: Callable[[Tensor], Exception]
    needs_reset: bool = True


class PendingChecks:
    """Checks on the tensors of a GPU or of a traced step. They are read together, as each read needs a sync."""

    def __init__(self) -> None:
        self.checks: list[Check] = []

    def add(self, check: Check) -> None:
        self.checks.append(check)

    def first_failed(self) -> Check | None:
        """Evaluate and clear all checks, and return the first that has failed."""
        checks, self.checks = self.checks, []
        # `env.to(device)` puts checks of two devices in one list.
        for device in {check.faults.device for check in checks}:
            if torch.stack([check.faults.any() for check in checks if check.faults.device == device]).any():
                return next(check for check in checks if check.faults.any())
        return None


def can_stand_in(got: torch.dtype, wanted: torch.dtype) -> bool:
    """Say whether a value of dtype `got` is accepted, and cast, where `wanted` is declared."""
    if got.is_floating_point:
        return got == wanted or wanted in (torch.float32, torch.float64)
    return got == wanted or (wanted == torch.int64 and not got.is_complex and got != torch.bool)


def check_form(key: Key, value: Any, spec: Leaf, source: str) -> None:
    """Refuse a `value` that is not a tensor of the spec's shape, in a dtype that can stand in for the spec's."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{source} {public_key(key)!r} must be a tensor, got {type(value).__name__}.")
    if value.shape != spec.shape:
        raise ValueError(f"{source} {public_key(key)!r} must have shape {list(spec.shape)}, got {list(value.shape)}.")
    if value.dtype != spec.dtype and not can_stand_in(value.dtype, spec.dtype):
        raise TypeError(f"{source} {public_key(key)!r} must have dtype {spec.dtype}, got {value.dtype}.")


def declared_inputs(specs: FlatSpecs, given: Leaves, current: Leaves, check: bool) -> Leaves:
    """Return the declared inputs among `given`, or else in `current`, on the specs' device and in their dtypes."""
    inputs: Leaves = {}
    for key, spec in specs.inputs.items():
        value = given.get(key, current.get(key))
        if value is None:
            source = "The policy must write it on every step" if key in specs.actions else "input_spec declares it"
            raise KeyError(f"The input {public_key(key)!r} is missing. {source}: {spec}.")
        if check:
            check_form(key, value, spec, "The input")
        inputs[key] = value if value.dtype == spec.dtype else value.to(spec.dtype)
    return moved(inputs, specs.device)


def checked_actions(specs: FlatSpecs, state: EpisodeState, inputs: Leaves, pending: PendingChecks) -> Leaves:
    """Check the actions of the agents that act. An invalid action of any other agent is replaced by a valid one."""
    inputs = dict(inputs)
    for key, spec in specs.actions.items():
        value, clipped = inputs[key], key in specs.tree.clipped
        if value.is_cpu and state.on_host and _plainly_valid(value, spec, clipped):
            continue
        bad = value.isnan() if clipped else ~spec.valid(value)
        level = specs.levels[specs.level_of[key]]
        acting = (
            state.acting[specs.masks[level.key]][..., None] if level.key in specs.masks else ~state.flags[level.done]
        )
        refused = where(as_tensor(acting, value.device), bad, bad.new_zeros(()))
        pending.add(Check(refused, partial(_action_error, specs, key, value), needs_reset=False))
        inputs[key] = torch.where(bad, spec.blank(), value)
    return inputs


def checked_outputs(specs: FlatSpecs, outputs: Leaves, required: Table, source: str, check: bool) -> Leaves:
    """Check a hook's outputs, and cast them to their specs. The results may still share the hook's memory."""
    if not required.keys() <= outputs.keys():
        missing = [public_key(key) for key in required if key not in outputs]
        raise KeyError(f"{source} did not return {missing}, which its specs declare. It returned {_names(outputs)}.")
    checked: Leaves = {}
    for key, value in outputs.items():
        if (spec := specs.results.get(key)) is not None:
            if check:
                check_form(key, value, spec, f"{source}'s")
            fits = value.dtype == spec.dtype and value.device == spec.device
            checked[key] = value if fits else value.to(spec.device, spec.dtype)
        elif check:
            raise KeyError(
                f"{source} returned {public_key(key)!r}, which no spec declares as an output. Add it to "
                f"observation_spec, or leave it out. Expected {_names(required)}."
            )
    return checked


def returned_leaves(result: Any, given: TensorDictBase, source: str) -> Leaves:
    """Flatten what a hook returned for the input `given`."""
    if result is given:
        raise RuntimeError(f"{source} returned its input. It must return a new TensorDict and leave its input alone.")
    if not isinstance(result, TensorDictBase | Mapping):
        raise TypeError(f"{source} must return a TensorDict, got {type(result).__name__}.")
    return flatten(result)


def check_for_nan(specs: FlatSpecs, leaves: Leaves, on_host: bool, pending: PendingChecks) -> None:
    """Check the observations and rewards among `leaves`, in one pass over each."""
    for key in specs.never_nan:
        if (value := leaves.get(key)) is None:
            continue
        if on_host and value.is_cpu and value.dtype is not torch.bfloat16:
            array = to_host(value)
            # `argmin` picks a NaN if there is one, and has less overhead than `min`.
            if not math.isnan(array.item(array.argmin())):
                continue
        pending.add(Check(value.isnan(), partial(_nan_error, specs, key)))


def check_action_masks(specs: FlatSpecs, state: EpisodeState, pending: PendingChecks) -> None:
    """Check that each agent that is to act on the current observation has a legal choice."""
    for key, choices in specs.choices.items():
        legal = state.current[key]
        if state.on_host and legal.is_cpu and all(to_host(legal)[..., span].any(-1).all() for span in choices):
            continue
        empty = torch.stack([~legal[..., span].bool().any(-1) for span in choices], -1)
        faults = where(state.current[specs.levels[specs.level_of[key]].done], empty.new_zeros(()), empty)
        pending.add(Check(faults, partial(_empty_mask_error, specs, key)))


def fits_exactly(value: object, spec: Leaf) -> bool:
    """Say whether `value` is a tensor with the spec's shape and dtype."""
    return isinstance(value, Tensor) and value.dtype == spec.dtype and value.shape == spec.shape


def _plainly_valid(value: Tensor, spec: Leaf, clipped: bool) -> bool:
    """Check the minimum and maximum of `value`, which settles the usual case quickly. A NaN gives False."""
    interval = (-math.inf, math.inf) if clipped else spec.interval()
    if interval is None or not value.numel() or value.dtype == torch.bfloat16:
        return False
    array = to_host(value)
    return bool(interval[0] <= array.item(array.argmin()) and array.item(array.argmax()) <= interval[1])


def _place(specs: FlatSpecs, key: Key, marked: Array, named: bool = True) -> str:
    """Name the env of the first marked element of the leaf `key`, and its agent if the leaf is a group's."""
    place, level = name_entry(marked, len(specs.batch_size)), specs.level_of[key]
    if level not in specs.masks:
        return place
    index = first_index(marked)[len(specs.levels[level].shape) - 2]
    name = f" ({specs.tree.group_map[public_key(level)][index]!r})" if named else ""
    return f"{place}, agent {index}{name}"


def _action_error(specs: FlatSpecs, key: Key, value: Tensor, refused: Tensor) -> Exception:
    spec, got, place = specs.actions[key], value[first_index(refused)].item(), _place(specs, key, refused, named=False)
    if math.isnan(got):
        return ValueError(f"The action {public_key(key)!r} is NaN in {place}. Nothing was stepped.")
    advice = "ClipAction() clips actions to their bounds"
    advice = advice if isinstance(spec, Bounded) else "(ClipAction clips only continuous actions)"
    return ValueError(
        f"The action {public_key(key)!r} is out of range in {place}: got {got}, expected {spec}. "
        f"Nothing was stepped. {advice}."
    )


def _nan_error(specs: FlatSpecs, key: Key, faults: Tensor) -> Exception:
    return ValueError(
        f"{public_key(key)!r} is NaN in {_place(specs, key, faults)}. Fix the env, or replace it in a Transform. "
        "run_type_checks=False lets it through."
    )


def _empty_mask_error(specs: FlatSpecs, key: Key, faults: Tensor) -> Exception:
    return ValueError(
        f"{public_key(key)!r} allows no action in {_place(specs, key, faults)}, which is to act. "
        "Allow one, such as a no-op, or set that agent's `mask` to False."
    )


def _names(keys: Mapping[Key, object]) -> list[object]:
    return [public_key(key) for key in keys]
