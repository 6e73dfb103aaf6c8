"""Converts between a caller's `_reset` keys and the reset masks of each level."""

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from marl_envs.episodes.arrays import Flags, Masks
from marl_envs.episodes.levels import Levels, Respawn, find_levels, name_entry
from marl_envs.episodes.rules import effective_masks, own_masks
from marl_envs.leaves import Leaves, flatten, nest, public_key, to_device, to_host
from marl_envs.specs import Composite


def read_masks(levels: Levels, flags: Flags, given: Leaves) -> Masks:
    """Check the caller's `_reset` keys and return each level's effective mask. With no such key, all envs reset."""
    own: Masks = {}
    for key, mask in given.items():
        if key[-1] != "_reset":
            continue
        name, level = public_key(key), levels.get(key[:-1])
        if level is None:
            known = [public_key((*other, "_reset")) for other in levels]
            raise KeyError(f"{name!r} is not the mask of a level. This env's masks are {known}.")
        if mask.dtype != torch.bool:
            raise TypeError(f"{name!r} must be bool, got {mask.dtype}.")
        if mask.shape not in (level.shape, level.shape[:-1]):
            raise ValueError(
                f"{name!r} must have shape {list(level.shape)} or {list(level.shape[:-1])}, got {list(mask.shape)}."
            )
        own[level.key] = to_host(mask).reshape(level.shape).copy()
    masks = effective_masks(levels, own or {(): np.ones(levels[()].shape, bool)}, flags)
    batch_ndim = len(levels[()].shape) - 1
    for key, level in levels.items():
        if level.parent is None or key not in own:
            continue
        alone = own[key] & ~level.spread(masks[level.parent])
        if not level.respawns and alone.any():
            raise ValueError(
                f"{public_key((*key, '_reset'))!r} asks to reset {public_key(key)!r} alone in "
                f"{name_entry(alone, batch_ndim)}, but that level does not respawn. Reset its parent."
            )
        orphaned = alone & level.spread(flags[levels[level.parent].done])
        if level.parent and orphaned.any():
            raise ValueError(
                f"{public_key((*key, '_reset'))!r} asks to respawn into {public_key(level.parent)!r}, which has ended "
                f"in {name_entry(orphaned, batch_ndim)}. Reset that level."
            )
    return masks


def reset_masks(data: TensorDictBase, done_spec: Composite, respawn: Respawn = True) -> TensorDict:
    """Return a `_reset` (`[*level, 1]`) for the root and each level that respawns: the OR of that level's flags.

    `data` is what a step wrote under `"next"`, and the result is ready for `reset`.

    >>> from marl_envs import Binary
    >>> spec = Composite({"terminated": Binary((2, 1)), "truncated": Binary((2, 1))}, shape=(2,))
    >>> data = spec.zero()
    >>> data["truncated"][1] = True
    >>> reset_masks(data, spec)["_reset"].tolist()
    [[False], [True]]
    """
    levels, leaves = find_levels(done_spec, respawn), flatten(data)
    done: Flags = {}
    for key, level in levels.items():
        flags = {flag: to_host(leaves[flag]) for flag in level.flags if flag in leaves}
        if missing := [
            name for name in sorted(level.declared) if (*key, name) not in flags and level.done not in flags
        ]:
            raise KeyError(f"The data has no {public_key((*key, missing[0]))!r}. Pass what a step wrote under 'next'.")
        done[level.done] = np.zeros((*data.batch_size, *level.shape[done_spec.ndim :]), bool)
        for flag, value in flags.items():
            if value.shape != done[level.done].shape:
                raise ValueError(
                    f"{public_key(flag)!r} must have shape {list(done[level.done].shape)}, got {list(value.shape)}."
                )
            done[level.done] |= value
    device = next((leaves[key].device for key in done_spec.leaves() if key in leaves), done_spec.device)
    masks = {(*key, "_reset"): to_device(mask, device) for key, mask in own_masks(levels, done).items()}
    return nest(masks, {key[:-1]: torch.Size(flag.shape[:-1]) for key, flag in done.items()}, data.device)
