"""Copies compiled steps, which have the envs last in memory, into a batch, which has them first."""

import contextlib
import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing.cpu import compiler


@functools.cache
def _transpose() -> Any:
    function = compiler.load(compiler.header("transpose.h")).transpose
    function.argtypes, function.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 7, None
    return function


@functools.lru_cache(1024)
def _sizes(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the sizes and strides that `transpose` takes for a source, or nothing if its layout does not suit."""
    with contextlib.suppress(RuntimeError):  # The features may be in another order in memory.
        rows = torch.empty_strided(shape, strides, device="meta").view(*shape[:2], -1)
        (steps, envs, features), (step, env, pitch) = rows.shape, rows.stride()
        return (envs, steps, features, step, pitch) if env == 1 and shape.numel() else ()
    return ()


def copy_with_torch(batch: Tensor, steps: Tensor, axis: int, time: int) -> None:
    """Copy `steps`, whose first axis is time, into `batch` from `time` on. `axis` is the time axis of `batch`."""
    batch.narrow(axis, time, len(steps)).copy_(steps.movedim(0, axis))


def copy_steps(batch: Tensor, steps: Tensor, axis: int, time: int) -> None:
    """Do as `copy_with_torch` does, but faster if `steps` has the envs last in memory."""
    given, room, dtype = steps.shape, batch.shape, batch.dtype
    fits = axis == 1 and (given[1], given[2:]) == (room[0], room[2:]) and 0 <= time <= room[1] - given[0]
    plain = dtype is steps.dtype and dtype.itemsize in (1, 4, 8) and batch.is_cpu and steps.is_cpu
    if fits and plain and batch.is_contiguous() and (sizes := _sizes(given, steps.stride())):
        start = batch.data_ptr() + time * sizes[2] * dtype.itemsize
        _transpose()(steps.data_ptr(), start, dtype.itemsize, *sizes, room[1] * sizes[2])
    else:
        copy_with_torch(batch, steps, axis, time)
