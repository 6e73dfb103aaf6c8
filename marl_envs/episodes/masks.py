"""Reset masks: which entries of each level restart."""

from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from marl_envs.episodes.ends import Flags
from marl_envs.episodes.levels import Levels, Respawn, find_levels, name_entry
from marl_envs.leaves import Key, Leaves, flatten, nest, public_key, to_device, to_host
from marl_envs.specs import Composite

Masks = dict[Key, np.ndarray]
"""A bool array `[*level, 1]` for each level's key."""


def own_masks(levels: Levels, done: Mapping[Key, np.ndarray]) -> Masks:
    """Return the `_reset` of the root and of each level that respawns, given each level's OR of its flags."""
    masks: Masks = {}
    stuck: Masks = {}
    for key, level in levels.items():
        # Agents do not respawn into a team that stays dead.
        above = stuck.get(level.parent) if level.parent is not None else None
        if above is not None:
            stuck[key] = _spread(above, done[key])
        if level.respawns:
            masks[key] = done[key] if above is None else done[key] & ~stuck[key]
        elif level.children:
            dead = done[key]
            for depth in range(len(key)):
                if key[:depth] in masks:
                    dead = dead & ~_spread(masks[key[:depth]], dead)
            stuck[key] = dead if above is None else dead | stuck[key]
    return masks


def effective_masks(levels: Levels, own: Masks) -> Masks:
    """Return a mask for every level: its own, if it has one, or its parent's."""
    masks: Masks = {}
    for key, level in levels.items():
        mask = own[key] if key in own else np.zeros(level.shape, bool)
        masks[key] = mask if level.parent is None else mask | level.spread(masks[level.parent])
    return masks


def due_masks(levels: Levels, flags: Flags) -> Masks | None:
    """Return the effective masks that restart what has ended, or None if nothing can restart."""
    own = own_masks(levels, {key: flags[level.done] for key, level in levels.items()})
    return effective_masks(levels, own) if any(map(np.count_nonzero, own.values())) else None


def touched_envs(levels: Levels, masks: Masks) -> np.ndarray:
    """Return `[*B, 1]`: the envs in which any mask is set."""
    root, touched = levels[()], masks[()]
    for key, level in levels.items():
        if key and level.respawns:
            touched = touched | root.any_below(masks[key])
    return touched


def read_masks(levels: Levels, flags: Flags, given: Leaves) -> Masks:
    """Check the `_reset` entries among a caller's leaves, and return the effective masks. None at all resets all."""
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
    masks = effective_masks(levels, own or {(): np.ones(levels[()].shape, bool)})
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
    done: Masks = {}
    for key, level in levels.items():
        flags = {flag: to_host(leaves[flag]) for flag in level.flags if flag in leaves}
        if missing := [
            name for name in sorted(level.declared) if (*key, name) not in flags and level.done not in flags
        ]:
            raise KeyError(f"The data has no {public_key((*key, missing[0]))!r}. Pass what a step wrote under 'next'.")
        done[key] = np.zeros((*data.batch_size, *level.shape[done_spec.ndim :]), bool)
        for flag, value in flags.items():
            if value.shape != done[key].shape:
                raise ValueError(
                    f"{public_key(flag)!r} must have shape {list(done[key].shape)}, got {list(value.shape)}."
                )
            done[key] |= value
    device = next((leaves[key].device for key in done_spec.leaves() if key in leaves), done_spec.device)
    masks = {(*key, "_reset"): to_device(mask, device) for key, mask in own_masks(levels, done).items()}
    return nest(masks, {key: torch.Size(mask.shape[:-1]) for key, mask in done.items()}, data.device)


def _spread(above: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.broadcast_to(above.reshape(above.shape + (1,) * (like.ndim - above.ndim)), like.shape)
