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
def _sizes(shape: torch.Size, target_strides: tuple[int, ...], source_strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the last arguments of `transpose`, or nothing if the layouts do not suit it."""
    target, source = (torch.empty_strided(shape, each, device="meta") for each in (target_strides, source_strides))
    if len(shape) > 1 and shape.numel() and target[0].is_contiguous():
        with contextlib.suppress(RuntimeError):  # The features may be in another order in memory.
            rows = source.view(*shape[:2], -1)
            return (*rows.shape, *rows.stride()[1:], target.stride(0)) if rows.stride(0) == 1 else ()
    return ()


def copy_steps(target: Tensor, source: Tensor) -> None:
    """Copy between tensors shaped `[envs, steps, ...]`. It is faster than torch if `source` has the envs last."""
    shape, dtype = target.shape, target.dtype
    alike = shape == source.shape and dtype is source.dtype and target.is_cpu and source.is_cpu
    if alike and dtype.itemsize in (1, 4, 8) and (sizes := _sizes(shape, target.stride(), source.stride())):
        _transpose()(source.data_ptr(), target.data_ptr(), dtype.itemsize, *sizes)
    else:
        target.copy_(source)
