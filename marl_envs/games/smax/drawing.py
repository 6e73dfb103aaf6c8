"""Draws one battle."""

import numpy as np

from marl_envs.games.canvas import Canvas
from marl_envs.games.smax.world import ATTACK, KINDS, World, targets

PIXELS = 480
_GROUND, _TILE, _SLOT, _HEALTH = (240, 237, 226), (233, 229, 216), (120, 124, 132), (92, 190, 104)
_ALLY, _ENEMY = (58, 118, 214), (218, 78, 68)
_MARKS = [(255, 255, 255), (40, 44, 52), (150, 232, 240), (250, 208, 84), (214, 160, 236), (156, 224, 130)]


def draw(world: World, index: int, width: float, height: float) -> np.ndarray:
    """Draw the env at `index`. A unit's centre shows its kind, a dotted line its attack, and a stain its death."""
    allies = world.kind.shape[1] - world.goal.shape[1]
    kinds, health, action = (each[index].tolist() for each in (world.kind, world.health, world.action))
    position = np.array(world.position[index].tolist()) * (1, -1) + (0, height)  # The picture's y runs down.
    stats = [list(KINDS.values())[kind] for kind in kinds]
    colours = [_ALLY] * allies + [_ENEMY] * (len(kinds) - allies)
    canvas = Canvas(width, height, 2 * max(1, PIXELS // max(width, height)), _GROUND)
    for left, top in np.ndindex(int(width // 4) + 1, int(height // 4) + 1):
        if (left + top) % 2:
            canvas.rectangle(4 * left, 4 * top, 4, 4, _TILE)

    for unit, target in enumerate(targets(world.action, allies)[index].tolist()):
        distance = np.linalg.norm(position[target] - position[unit])
        if health[unit] <= 0:
            canvas.disc(position[unit, 0], position[unit, 1], stats[unit].radius, colours[unit], 0.15)
        elif action[unit] >= ATTACK and distance < stats[unit].range:
            for x, y in np.linspace(position[unit], position[target], int(2 * distance) + 2):
                canvas.disc(x, y, 0.09, colours[unit])
    for unit, (x, y) in enumerate(position):
        if health[unit] > 0:
            radius = stats[unit].radius
            canvas.disc(x, y, radius, colours[unit])
            canvas.disc(x, y, 0.4 * radius, _MARKS[kinds[unit]])
            for share, colour in (1.0, _SLOT), (health[unit] / stats[unit].health, _HEALTH):
                canvas.rectangle(x - radius, y - radius - 0.3, 2 * radius * share, 0.2, colour)
    return canvas.halved()
