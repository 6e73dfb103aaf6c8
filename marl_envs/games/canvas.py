"""Draws discs and rectangles into an array, so that the games need no display and no graphics library."""

import numpy as np

Colour = tuple[int, int, int]


class Canvas:
    """A picture of `width` by `height` units, at `scale` pixels for each. x runs to the right, and y runs down.

    >>> canvas = Canvas(2, 1, scale=2)
    >>> canvas.rectangle(1, 0, 1, 1, (0, 0, 0))
    >>> canvas.pixels[..., 0].tolist()
    [[255, 255, 0, 0], [255, 255, 0, 0]]
    """

    def __init__(self, width: float, height: float, scale: float, background: Colour = (255, 255, 255)) -> None:
        self.pixels = np.full((round(height * scale), round(width * scale), 3), background, np.uint8)
        self._y, self._x = ((axis + 0.5) / scale for axis in np.indices(self.pixels.shape[:2], sparse=True))

    def rectangle(self, left: float, top: float, width: float, height: float, colour: Colour) -> None:
        across, down = self._x - left, self._y - top
        self.pixels[(across >= 0) & (across < width) & (down >= 0) & (down < height)] = colour

    def disc(self, x: float, y: float, radius: float, colour: Colour, opacity: float = 1.0) -> None:
        inside = (self._x - x) ** 2 + (self._y - y) ** 2 <= radius**2
        self.pixels[inside] = opacity * np.array(colour) + (1 - opacity) * self.pixels[inside]

    def halved(self) -> np.ndarray:
        """Return the picture at half its size, which smooths the edges. Both sides must have an even length."""
        quarters = [self.pixels[row::2, column::2] for row in (0, 1) for column in (0, 1)]
        return np.asarray(np.sum(quarters, 0, np.uint16) // 4, np.uint8)
