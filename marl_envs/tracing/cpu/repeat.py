"""Runs the generated code for many steps in one call, and makes torch's uniform draws for it in C++."""

import ctypes
import functools
import struct
import sys
from array import array
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from marl_envs.tracing.cpu import compiler, team
from marl_envs.transfer import ALIGNMENT

_STATE_BYTES, _CALL_BYTES = 5056, 32


@functools.cache
def _library() -> Any:
    library = compiler.load(compiler.header("repeat.h"))
    library.draw_all.argtypes, library.draw_all.restype = [ctypes.c_int64] * 3, None
    library.repeat.argtypes, library.repeat.restype = [ctypes.c_int64] * 10, ctypes.c_int64
    return library


class NativeLoop:
    """Steps that need nothing from torch. They advance the generator `states`, which the caller sets and reads.

    Args:
        draws: for each draw of a step, the number of its generator, the tensor to fill, and its `Draw.uniform`.
    """

    def __init__(self, draws: Sequence[tuple[int, Tensor, Any]]) -> None:
        self.calls = array("q"), array("q")
        """For each copy of the state that a run may start from, the `Bound.in_c` of each kernel of each step."""
        self.states: list[Tensor] = []
        self._count, self._draws = len(draws), array("q")
        for generator, target, uniform in draws:
            self._draws.extend((generator, target.data_ptr(), target.numel(), target.itemsize, *uniform))

    def _drawing(self) -> tuple[int, int, int]:
        self._addresses = array("q", map(Tensor.data_ptr, self.states))
        return self._draws.buffer_info()[0], self._count, self._addresses.buffer_info()[0]

    def draw(self) -> bool:
        """Make the draws of one step. Return False if the `states` are not laid out as repeat.h expects."""
        for state in self.states:
            left, seeded, position = struct.unpack_from("iiQ", state.numpy().data, 8)
            if len(state) != _STATE_BYTES or seeded != 1 or not (left == 1 or left + position == 625):
                return False
        _library().draw_all(*self._drawing())
        return True

    def run(self, rows: Tensor, turn: int, start: int, stop: int, kernels: int) -> int:
        """Make the steps that write these `rows`, up to the first that sets a flag. Return the number of the next."""
        calls, size = self.calls[turn].buffer_info()[0] + _CALL_BYTES * kernels * start, rows.stride(0)
        steps = calls, kernels, team(sys.maxsize), stop - start, rows.data_ptr() + start * size, size, ALIGNMENT
        return start + int(_library().repeat(*self._drawing(), *steps))
