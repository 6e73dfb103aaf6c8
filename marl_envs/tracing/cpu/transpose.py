"""Copies compiled steps, which have the envs last in memory, into a batch, which has them first."""

import contextlib
import ctypes
import functools
from typing import Any

from torch import Tensor

from marl_envs.tracing.cpu import compiler


@functools.cache
def _transpose() -> Any:
    function = compiler.load(compiler.header("transpose.h")).transpose
    function.argtypes, function.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 7, None
    return function


def copy_steps(target: Tensor, source: Tensor) -> None:
    """Copy between tensors shaped `[envs, steps, ...]`. It is faster than torch if `source` has the envs last."""
    alike = (target.shape, target.dtype) == (source.shape, source.dtype) and target.is_cpu and source.is_cpu
    if alike and target.ndim > 1 and target.numel() and target.itemsize in (1, 4, 8) and target[0].is_contiguous():
        with contextlib.suppress(RuntimeError):  # The features may be in another order in memory.
            rows = source.view(*source.shape[:2], -1)
            if rows.stride(0) == 1:
                sizes = target.itemsize, *rows.shape, *rows.stride()[1:], target.stride(0)
                _transpose()(source.data_ptr(), target.data_ptr(), *sizes)
                return
    target.copy_(source)
