"""A step that was lost with its worker: how it is declared, and how it is kept out of every loss."""

import torch

from marl_envs.envs.layout import LOST, Layout
from marl_envs.leaves import Key, Leaves, where
from marl_envs.specs import Binary, Leaf

_ROOT_MASK: Key = ("mask",)


def added_observations(layout: Layout, nested: bool) -> dict[Key, Leaf]:
    """Return what a runner that can lose a step adds to its copies' observations.

    `lost` is `[*B, 1]`. Actions outside any group have no `mask` to switch them off, so the root gains one, `[*B]`.
    If the copies are such runners themselves (`nested`), both are there already.
    """
    if nested:
        return {}
    added: dict[Key, Leaf] = {LOST: Binary((*layout.batch_size, 1), device=layout.device)}
    if any(layout.level_of[key] not in layout.masks for key in layout.actions):
        added[_ROOT_MASK] = Binary(layout.batch_size, device=layout.device)
    for key in added:
        if key in layout.results or key in layout.inputs or key in layout.nodes:
            raise ValueError(
                f"restart=True marks a lost step with the root key {key[0]!r}, which this env uses. Rename it."
            )
    return added


def usual_value(key: Key, spec: Leaf) -> torch.Tensor:
    """Return an added observation as it is when nothing has been lost."""
    return torch.full(spec.shape, key == _ROOT_MASK, device=spec.device)


def void_lost_steps(now: Leaves, results: Leaves, layout: Layout) -> None:
    """Rebind the leaves of a transition, after all transforms, so that nothing happened in a step that was lost.

    Nobody acted, nothing was paid, and the observations (counters and sums among them) stay as they were.
    """
    if LOST not in results:
        raise KeyError("A transform has removed 'lost', with which restart=True marks a lost step. Keep that key.")
    lost = results[LOST]
    if not lost.any():
        return

    def overlay(side: Leaves, key: Key, value: torch.Tensor | bool) -> None:
        old = side[key]
        side[key] = where(lost.to(old.device), torch.as_tensor(value).to(old), old)

    masks, action_masks = [*layout.masks.values()], [*layout.action_masks.values()]
    if _ROOT_MASK in now and now[_ROOT_MASK].shape == layout.batch_size and now[_ROOT_MASK].dtype == torch.bool:
        masks.append(_ROOT_MASK)
    for key in layout.observations.keys() - {LOST, *masks, *action_masks}:
        if now[key].shape == results[key].shape:  # A policy may have put something else under that key.
            overlay(results, key, now[key])
    for key in layout.rewards:
        overlay(results, key, False)
    for key in masks:
        overlay(now, key, False)
    for key in action_masks:
        overlay(now, key, True)
