"""The keys and values of a step that never ran because its worker died or hung."""

import torch

from marl_envs.envs.flat_specs import LOST, FlatSpecs, zeros
from marl_envs.envs.transition import ROOT_MASK
from marl_envs.episodes import rules
from marl_envs.leaves import Key, Leaves
from marl_envs.specs import Binary, Leaf


def added_observations(specs: FlatSpecs) -> dict[Key, Leaf]:
    """Return what a runner that can lose a step adds to its copies' observations.

    `lost` is `[*B, 1]`. An action outside any group has no `mask` to mark it as unused, so the root then gains one,
    `[*B]`.
    """
    added: dict[Key, Leaf] = {LOST: Binary((*specs.batch_size, 1), device=specs.device)}
    if any(specs.level_of[key] not in specs.masks for key in specs.actions):
        added[ROOT_MASK] = Binary(specs.batch_size, device=specs.device)
    for key in added:
        if key in specs.results or key in specs.inputs or key in specs.nodes:
            raise ValueError(
                f"restart=True marks a lost step with the root key {key[0]!r}, which this env uses. "
                "Rename it, or pass restart=False."
            )
    return added


def usual_value(key: Key, spec: Leaf) -> torch.Tensor:
    """Return an added observation as it is when nothing has been lost."""
    return torch.full(spec.shape, key == ROOT_MASK, device="cpu")


def lost_step(specs: FlatSpecs, current: Leaves) -> tuple[Leaves, Leaves]:
    """Return both sides of a step from `current` that is lost in every env: nobody acts, and all are truncated."""
    flags = rules.open_step(specs.levels, {key: current[key] for key in specs.no_flags})
    flags = rules.settle(specs.levels, flags, {specs.root.truncated: torch.ones_like(flags[specs.root.done])})
    absent = {key: torch.zeros_like(current[key]) for key in specs.masks.values()}
    anything = {key: torch.ones_like(current[key]) for key in specs.action_masks.values()}
    return current | absent | anything, current | absent | flags | zeros(specs.rewards)
