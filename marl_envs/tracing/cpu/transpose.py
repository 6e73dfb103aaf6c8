"""Copies steps that have the envs last in memory into a batch, which has them first."""

import ctypes
import functools
from typing import Any

from torch import Tensor

from marl_envs.tracing.cpu import compiler


@functools.cache
def _transpose() -> Any:
    function = compiler.load(compiler.header("transpose.h")).transpose
    function.argtypes, function.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 6, None
    return function


def copy_steps(target: Tensor, source: Tensor) -> None:
    """Copy between tensors `[envs, steps, ...]`, quickly if only `source` has the envs last in memory."""
    alike = (target.shape, target.dtype) == (source.shape, source.dtype) and target.is_cpu and source.is_cpu
    fits = alike and target.ndim > 1 and target.numel() and target.itemsize in (1, 4, 8)
    if fits and target[0].is_contiguous() and source[:, 0].movedim(0, -1).is_contiguous():
        sizes = *target.shape[:2], target.shape[2:].numel()
        _transpose()(source.data_ptr(), target.data_ptr(), target.itemsize, *sizes, source.stride(1), target.stride(0))
    else:
        target.copy_(source)
