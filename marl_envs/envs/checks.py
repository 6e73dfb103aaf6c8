"""Checking what goes into a step and what comes out of a hook."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs.layout import Layout, Table
from marl_envs.episodes.levels import name_entry
from marl_envs.leaves import Key, Leaves, flatten, public_key, to_host, where
from marl_envs.specs import Bounded, Leaf


def checked_inputs(layout: Layout, given: Leaves, current: Leaves, check: bool) -> Leaves:
    """Return the declared inputs among `given`, in their specs' dtypes. `current` says which agents act."""
    inputs: Leaves = {}
    for key, spec in layout.inputs.items():
        value = given.get(key, current.get(key))
        if value is None:
            source = "The policy must write it on every step" if key in layout.actions else "input_spec declares it"
            raise KeyError(f"The input {public_key(key)!r} is missing. {source}: {spec}.")
        if check:
            check_form(key, value, spec, "The input")
        if value.device != spec.device:
            value = value.to(spec.device)
        if check and key in layout.actions:
            value = value.to(spec.dtype) if value.dtype != spec.dtype and value.is_floating_point() else value
            if not _plainly_valid(value, spec, key in layout.specs.clipped):
                value = _checked_action(layout, key, value, current)
        inputs[key] = value if value.dtype == spec.dtype else value.to(spec.dtype)
    return inputs


def checked_outputs(layout: Layout, result: Any, required: Table, source: str, check: bool) -> Leaves:
    """Return the leaves of what a hook returned, in their specs' dtypes. They may still share the hook's memory."""
    if not isinstance(result, TensorDictBase | Mapping):
        raise TypeError(f"{source} must return a TensorDict, got {type(result).__name__}.")
    outputs = flatten(result)
    if not required.keys() <= outputs.keys():
        missing = [public_key(key) for key in required if key not in outputs]
        raise KeyError(f"{source} did not return {missing}, which its specs declare. It returned {_names(outputs)}.")
    for key, value in list(outputs.items()):
        spec = layout.results.get(key)
        if spec is None:
            if check:
                raise KeyError(
                    f"{source} returned {public_key(key)!r}, which no spec declares as an output. Add it to "
                    f"observation_spec, or leave it out. Expected {_names(required)}."
                )
            del outputs[key]
            continue
        if check:
            check_form(key, value, spec, f"{source}'s")
        if value.dtype != spec.dtype or value.device != spec.device:
            outputs[key] = value.to(spec.device, spec.dtype)
    return outputs


def check_form(key: Key, value: Any, spec: Leaf, source: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{source} {public_key(key)!r} must be a tensor, got {type(value).__name__}.")
    if value.shape != spec.shape:
        raise ValueError(f"{source} {public_key(key)!r} must have shape {list(spec.shape)}, got {list(value.shape)}.")
    if value.dtype != spec.dtype:
        floats = {value.dtype, spec.dtype} == {torch.float32, torch.float64}
        integers = spec.dtype == torch.int64 and not (
            value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
        )
        if not floats and not integers:
            raise TypeError(f"{source} {public_key(key)!r} must have dtype {spec.dtype}, got {value.dtype}.")


def _plainly_valid(value: Tensor, spec: Leaf, clipped: bool) -> bool:
    """Pass the usual case with two reductions. A NaN fails, as it compares False."""
    interval = (-math.inf, math.inf) if clipped else spec.interval()
    if interval is None or not value.numel() or value.dtype == torch.bfloat16:
        return False
    if value.is_cpu:
        array = to_host(value)
        low, high = np.minimum.reduce(array, None), np.maximum.reduce(array, None)
    else:
        low, high = torch.stack(value.aminmax()).tolist()
    return bool(interval[0] <= low and high <= interval[1])


def _checked_action(layout: Layout, key: Key, value: Tensor, current: Leaves) -> Tensor:
    """Refuse a bad action of an agent that acts. Those of the others are replaced, so that no hook trips on them."""
    spec = layout.actions[key]
    bad = value.isnan() if key in layout.specs.clipped else ~spec.valid(value)
    if not bad.any():
        return value
    level = layout.levels[layout.level_of[key]]
    acting = current[layout.masks[level.key]][..., None] if level.key in layout.masks else ~current[level.done]
    refused = where(acting, bad, torch.zeros_like(bad))
    if not refused.any():
        return where(acting, value.to(spec.dtype), spec.blank())
    index = tuple(refused.nonzero()[0].tolist())
    got = value[index].item()
    agent = f", agent {index[len(level.shape) - 2]}" if level.key in layout.masks else ""
    place = name_entry(to_host(refused), len(layout.batch_size)) + agent
    if math.isnan(got):
        raise ValueError(f"The action {public_key(key)!r} is NaN in {place}. Nothing was stepped.")
    advice = "ClipAction() clips actions to their bounds"
    advice = advice if isinstance(spec, Bounded) else "(ClipAction clips only continuous actions)"
    raise ValueError(
        f"The action {public_key(key)!r} is out of range in {place}: got {got}, expected {spec}. "
        f"Nothing was stepped. {advice}."
    )


def _names(keys: Mapping[Key, object]) -> list[object]:
    return [public_key(key) for key in keys]
