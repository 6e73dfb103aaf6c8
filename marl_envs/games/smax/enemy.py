"""The scripted enemy. A unit attacks if it can, and otherwise chases an ally that it sees, or heads for its goal."""

import torch
from torch import Tensor

from marl_envs.games.draws import pick
from marl_envs.games.smax.world import ATTACK, Stats, World, offsets


def enemy_actions(world: World, stats: Stats[Tensor], chase: Tensor, aim: Tensor | None, shoots: bool) -> Tensor:
    """Return the action of each enemy, `[B, E]`.

    Args:
        chase: uniform draws `[B, E]`, which pick the visible ally that each enemy moves towards.
        aim: such draws to pick a new target among the allies in range, or None for the closest.
        shoots: whether the enemies attack at all.
    """
    allies = world.kind.shape[1] - world.goal.shape[1]
    position = world.position[:, allies:]
    x, y, distance = offsets(position, world.position[:, :allies].flip(1))  # [B, E, A], in the order of the attacks
    visible = (distance < stats.sight[:, allies:, None]) & (world.health[:, None, :allies].flip(2) > 0)

    chased, sees_any, to_goal = pick(visible, chase[..., None]), visible.any(2), world.goal - position
    east = torch.where(sees_any, (x * chased).sum(2), to_goal[..., 0])
    north = torch.where(sees_any, (y * chased).sum(2), to_goal[..., 1])
    move = torch.stack([north, east, -north, -east], -1).argmax(-1)
    if not shoots:
        return move

    in_range = visible & (distance < stats.range[:, allies:, None])
    preference = distance if aim is None else (~pick(in_range, aim[..., None])).float()
    # An enemy keeps to its last target for as long as that stays in range.
    is_last = world.action[:, allies:, None] == ATTACK + torch.arange(allies, device=distance.device)
    target = torch.where(in_range, torch.where(is_last, -1, preference), torch.inf).argmin(2)
    return torch.where(in_range.any(2), ATTACK + target, move)
