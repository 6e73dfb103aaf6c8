"""Draws one env of a particle world."""

import numpy as np

from marl_envs.games.canvas import Canvas
from marl_envs.games.mpe.scenarios import GOLD, Scenario
from marl_envs.games.mpe.world import World

PIXELS = 320
_OUTSIDE, _ARENA, _INK, _SLOT = (232, 234, 238), (250, 250, 247), (40, 44, 52), (208, 212, 220)


def draw(scenario: Scenario, world: World, index: int) -> np.ndarray:
    """Draw the env at `index`. Goals have a halo, agents a trail, and a speaker's message is a row of lamps."""
    # The picture's y runs down, and the world's runs up.
    position, velocity, landmarks = (
        np.array(points[index].tolist()).reshape(-1, 2) * (1, -1)
        for points in (world.position, world.velocity, world.landmarks)
    )
    half = max(1.25, np.abs(position).max() + 0.25)  # The view widens to keep every agent in it.
    position, landmarks = position + half, landmarks + half
    canvas = Canvas(2 * half, 2 * half, PIXELS / half, _OUTSIDE)
    canvas.rectangle(half - 1, half - 1, 2, 2, _ARENA)

    kinds = [kind for kind in scenario.landmarks() for _ in range(kind.count)]
    for goal in world.goals[index].tolist():
        canvas.disc(landmarks[goal, 0], landmarks[goal, 1], kinds[goal].radius + 0.06, GOLD, 0.35)
    teams = [team for team in scenario.teams() for _ in range(team.count)]
    for team, (x, y), (dx, dy) in zip(teams, position, velocity * world.dt, strict=True):
        for age in (1.2, 0.6):
            canvas.disc(x - age * dx, y - age * dy, team.radius * (1 - age / 5), team.colour, 0.15)
    bodies = zip([*kinds, *teams], [*landmarks, *position], strict=True)
    for body, (x, y) in sorted(bodies, key=lambda pair: -pair[0].radius):  # No disc hides a smaller one.
        canvas.disc(x, y, body.radius, body.colour, 0.9)

    speakers = [(x, y - team.radius) for team, (x, y) in zip(teams, position, strict=True) if team.speaks]
    for (x, top), message in zip(speakers, world.message[index].tolist(), strict=True):
        for word, loudness in enumerate(message):
            lamp = x + 0.05 * (word - (len(message) - 1) / 2), top - 0.05, 0.02
            canvas.disc(*lamp, _SLOT)
            canvas.disc(*lamp, _INK, loudness)
    return canvas.halved()
