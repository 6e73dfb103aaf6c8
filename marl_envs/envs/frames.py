"""Choosing and tiling the rendered frames of a batch."""

import math
import operator
from collections.abc import Callable

import numpy as np
import torch

_MOST_TILES = 16


def shown_envs(batch_size: torch.Size, index: int | tuple[int, ...] | None) -> list[int]:
    """Return the flat index of the env at a flat or full `index`, or those of the first envs if it is None."""
    flat = np.arange(batch_size.numel())
    if index is None:
        return flat[:_MOST_TILES].tolist()
    try:
        return [operator.index((flat.reshape(batch_size) if isinstance(index, tuple) else flat)[index])]
    except (IndexError, TypeError):
        raise IndexError(f"There is no env {index} in a batch of size {list(batch_size)}.") from None


def render_batch(
    render: Callable[[int], np.ndarray], batch_size: torch.Size, index: int | tuple[int, ...] | None
) -> np.ndarray:
    """Return the frame of one env, by flat or full index, or the first envs tiled in a grid."""
    frames = [_checked(render(flat)) for flat in shown_envs(batch_size, index)]
    columns = math.ceil(math.sqrt(len(frames)))
    height, width = (max(frame.shape[axis] for frame in frames) for axis in (0, 1))
    grid = np.zeros((math.ceil(len(frames) / columns) * height, columns * width, 3), np.uint8)
    for flat, frame in enumerate(frames):
        top, left = flat // columns * height, flat % columns * width
        grid[top : top + frame.shape[0], left : left + frame.shape[1]] = frame
    return grid


def _checked(frame: np.ndarray) -> np.ndarray:
    frame = np.array(frame)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[-1] != 3:
        raise ValueError(f"_render must return uint8 [H, W, 3], got {frame.dtype} {list(frame.shape)}.")
    return frame
