"""The units of a battle, and how they move, shoot and die.

In shapes, `B` counts the envs and `U` the units: first the `A` allies, and then the `E` enemies.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Number = TypeVar("Number", float, Tensor)

STOP, ATTACK = 4, 5  # The actions are north, east, south, west, stop, and then an attack on each opponent.
TICKS, TICK = 8, 1 / 16  # A step has eight ticks, of this many seconds each.


class Stats(NamedTuple, Generic[Number]):
    """What is fixed about a kind of unit, or as tensors `[B, U]` about every unit."""

    health: Number
    damage: Number
    cooldown: Number
    range: Number
    sight: Number
    speed: Number
    radius: Number


KINDS = {
    "marine": Stats(45.0, 9.0, 0.61, 5.0, 9.0, 3.15, 0.375),
    "marauder": Stats(125.0, 10.0, 1.07, 6.0, 10.0, 2.25, 0.5625),
    "stalker": Stats(160.0, 13.0, 1.87, 6.0, 10.0, 4.13, 0.625),
    "zealot": Stats(150.0, 8.0, 0.86, 2.0, 9.0, 3.15, 0.5),
    "zergling": Stats(35.0, 5.0, 0.5, 2.0, 8.0, 4.13, 0.375),
    "hydralisk": Stats(80.0, 12.0, 0.59, 5.0, 9.0, 3.15, 0.625),
}


@dataclass
class World:
    kind: Tensor
    """`[B, U]`, an index into `KINDS`."""
    position: Tensor
    """`[B, U, 2]`"""
    health: Tensor
    """`[B, U]`. A unit is dead at 0."""
    cooldown: Tensor
    """`[B, U]`, the seconds until a unit can shoot again. It keeps falling below 0."""
    action: Tensor
    """`[B, U]`, the last action. An enemy's attacks number the allies in reverse."""
    goal: Tensor
    """`[B, E, 2]`, where each enemy heads while it sees no ally."""
    steps: Tensor
    """`[B, 1]`"""


def offsets(origins: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return x, y and the length of the way from each of `origins` to each of `points`, all `[B, origins, points]`."""
    x, y = (points[:, None, :, axis] - origins[:, :, None, axis] for axis in (0, 1))
    return x, y, (x * x + y * y).sqrt()


def heading(action: Tensor) -> Tensor:
    """Return the direction in which each action moves its unit, `[B, U, 2]`."""
    north, east, south, west = ((action == move).float() for move in range(STOP))
    return torch.stack([east - west, north - south], -1)


def targets(action: Tensor, allies: int) -> Tensor:
    """Return the index of the unit that each action attacks, `[B, U]`. It means nothing for other actions."""
    number = (action - ATTACK).clamp(min=0)
    return torch.cat([allies + number[:, :allies], allies - 1 - number[:, allies:]], 1)


def pushed_apart(position: Tensor, radius: Tensor, alive: Tensor) -> Tensor:
    """Return the positions after each of two living units that overlap has backed off by half of the overlap."""
    x, y, distance = offsets(position, position)
    radius = torch.where(alive, radius, -torch.inf)  # Then the dead touch nobody.
    overlap = ((radius[:, :, None] + radius[:, None]) / (distance + 1e-6) - 1).relu()
    return position - torch.stack([(x * overlap).sum(2), (y * overlap).sum(2)], -1) / 2


def fight(world: World, stats: Stats[Tensor], reload: Tensor, size: Tensor, deadly_edge: bool) -> None:
    """Carry out `world.action` for one step, on a map of `size` `[2]`.

    A unit that shoots must then wait for `reload` `[B, U]`. No weapon is quick enough to shoot twice in a step.
    """
    units = world.kind.shape[1]
    target, attacks = targets(world.action, units - world.goal.shape[1]), world.action >= ATTACK
    is_target = target[:, None] == torch.arange(units, device=target.device)[:, None]  # [B, victim, attacker]
    stride = heading(world.action) * stats.speed[..., None] * TICK
    for _ in range(TICKS):
        # All shots are judged before anyone moves, and land together. So two units can kill each other.
        alive = world.health > 0
        x, y = (place.gather(1, target) - place for place in world.position.unbind(-1))
        can_hit = ((x * x + y * y).sqrt() < stats.range) & (world.health.gather(1, target) > 0)
        shoots = alive & attacks & can_hit & (world.cooldown <= 0)
        world.cooldown = torch.where(shoots, reload, world.cooldown - TICK)
        world.health = (world.health - (is_target * (stats.damage * shoots)[:, None]).sum(2)).relu()

        moved = torch.where(alive[..., None], (world.position + stride).relu().minimum(size), world.position)
        if deadly_edge:
            world.health = torch.where(((moved <= 0) | (moved >= size)).any(-1), 0, world.health)
        world.position = pushed_apart(moved, stats.radius, world.health > 0)
