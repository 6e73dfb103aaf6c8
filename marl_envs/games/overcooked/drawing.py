"""Draws one kitchen."""

import numpy as np

from marl_envs.games.canvas import Canvas
from marl_envs.games.overcooked.kitchen import DISH, IDLE, NOTHING, ONION, World
from marl_envs.games.overcooked.layouts import DISHES, FLOOR, HATCH, ONIONS, POT, Layout

PIXELS = 384
_FLOORS, _WOOD, _JOINT, _IRON = ((244, 238, 224), (236, 229, 212)), (200, 160, 112), (180, 140, 96), (62, 66, 76)
_ONION, _PEEL, _SOUP, _WHITE, _RIM = (246, 208, 96), (176, 120, 44), (226, 132, 52), (255, 255, 255), (196, 202, 212)
_COOKS, _GREEN = ((58, 118, 214), (64, 168, 108)), (120, 214, 124)
_AHEAD = ((0, -1), (0, 1), (1, 0), (-1, 0))
_THREE = ((0.0, -1.0), (-0.87, 0.5), (0.87, 0.5))


def draw(layout: Layout, world: World, index: int, cook_time: int) -> np.ndarray:
    """Draw the env at `index`. A bar under a pot shows how far its soup has cooked."""
    row = {name: value[index].tolist() for name, value in vars(world).items()}
    canvas = Canvas(layout.width, layout.height, 2 * max(8, PIXELS // max(layout.width, layout.height)), _JOINT)
    for cell, (tile, item, timer) in enumerate(zip(layout.tiles, row["item"], row["timer"], strict=True)):
        left, top = divmod(cell, layout.height)
        _tile(canvas, left, top, tile)
        if tile == POT:
            _pot(canvas, left + 0.5, top + 0.5, item, None if timer == IDLE else 1 - timer / max(cook_time, 1))
        else:
            _item(canvas, left + 0.5, top + 0.5, item)
    for colour, cell, facing, held in zip(_COOKS, row["cell"], row["facing"], row["held"], strict=True):
        (x, y), (dx, dy) = np.add(divmod(cell, layout.height), 0.5), _AHEAD[facing]
        for side in -0.2, 0.2:
            canvas.disc(x + 0.28 * dx + side * dy, y + 0.28 * dy + side * dx, 0.09, colour)
        canvas.disc(x, y, 0.31, colour)
        for across, down in _THREE:  # the hat
            canvas.disc(x - 0.05 * dx + 0.07 * across, y - 0.05 * dy + 0.07 * down, 0.11, _WHITE)
        _item(canvas, x + 0.36 * dx, y + 0.36 * dy, held)
    return canvas.halved()


def _tile(canvas: Canvas, left: int, top: int, tile: int) -> None:
    if tile == FLOOR:
        canvas.rectangle(left, top, 1, 1, _FLOORS[(left + top) % 2])
        return
    canvas.rectangle(left + 0.02, top + 0.02, 0.96, 0.96, _WOOD)
    if tile == HATCH:
        canvas.rectangle(left + 0.12, top + 0.12, 0.76, 0.76, _IRON)
        for slat in 0.24, 0.45, 0.66:
            canvas.rectangle(left + 0.2, top + slat, 0.6, 0.1, _RIM)
    elif tile in (ONIONS, DISHES):
        for across, down in _THREE:
            _item(canvas, left + 0.5 + 0.19 * across, top + 0.53 + 0.19 * down, ONION if tile == ONIONS else DISH)


def _pot(canvas: Canvas, x: float, y: float, onions: int, progress: float | None) -> None:
    canvas.rectangle(x - 0.45, y - 0.07, 0.9, 0.14, _IRON)
    canvas.disc(x, y, 0.36, _IRON)
    canvas.disc(x, y, 0.29, _RIM if progress is None else _SOUP)
    for across, down in _THREE[:onions]:
        canvas.disc(x + 0.14 * across, y + 0.14 * down, 0.1, _ONION)
    if progress is not None:
        canvas.rectangle(x - 0.36, y + 0.38, 0.72, 0.08, _IRON)
        canvas.rectangle(x - 0.36, y + 0.38, 0.72 * progress, 0.08, _GREEN)


def _item(canvas: Canvas, x: float, y: float, item: int) -> None:
    if item == ONION:
        canvas.disc(x, y, 0.17, _PEEL)
        canvas.disc(x, y, 0.14, _ONION)
    elif item != NOTHING:
        canvas.disc(x, y, 0.22, _RIM)
        canvas.disc(x, y, 0.19, _WHITE)
        if item != DISH:
            canvas.disc(x, y, 0.14, _SOUP)
