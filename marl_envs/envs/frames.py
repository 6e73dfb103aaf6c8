"""Choosing and tiling the rendered frames of a batch."""

import math
from collections.abc import Callable

import numpy as np
import torch

MOST_TILES = 16


def render_batch(
    render: Callable[[int], np.ndarray], batch_size: torch.Size, index: int | tuple[int, ...] | None
) -> np.ndarray:
    """Return the frame of one env, by flat or full index, or the first envs tiled in a grid."""
    count = batch_size.numel()
    if index is not None:
        shape = tuple(batch_size) if isinstance(index, tuple) else (count,)
        place = index if isinstance(index, tuple) else (index,)
        if len(place) != len(shape) or not all(-size <= at < size for at, size in zip(place, shape, strict=True)):
            raise IndexError(f"There is no env {index} in a batch of size {list(batch_size)}.")
        return _checked(render(int(np.ravel_multi_index(place, shape, mode="wrap")) if shape else 0))
    frames = [_checked(render(flat)) for flat in range(min(count, MOST_TILES))]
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
