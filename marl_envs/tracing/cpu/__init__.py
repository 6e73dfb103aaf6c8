"""Compiles a graph for the CPU, as C++ in which each lane of a vector is one env.

A general compiler runs each operator over the whole batch, so a step's hundreds of small operators wait on
memory. Here a few envs at a time go through the whole step, policy included, within the first-level cache.
`lowering` makes loops of the operators, `schedule` orders them, `source` writes them out and `compiler` builds that.
"""

import ctypes
import functools
import math
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from marl_envs.tracing import internals
from marl_envs.tracing.cpu import compiler
from marl_envs.tracing.cpu.loops import Array, Eager, Load
from marl_envs.tracing.cpu.lowering import Lowering
from marl_envs.tracing.cpu.schedule import schedule
from marl_envs.tracing.cpu.source import Source
from marl_envs.tracing.graph import swap

_LINE = 64  # The bytes in a cache line, and in the widest vector.
_Call = Callable[[int, list[Tensor]], None]  # It takes a pointer to the table of arrays, and the inputs and outputs.


@functools.cache
def _first_threaded_process() -> int:
    if hasattr(os, "register_at_fork"):  # torch's own operators use the same threads, and would wait for them too.
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
    return os.getpid()


def team(threads: int) -> int:
    """Return how many threads may run. OpenMP's threads do not survive a fork, and a child would wait for them."""
    threads = min(threads, torch.get_num_threads())
    return threads if threads > 1 and _first_threaded_process() == os.getpid() else 1


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate through NumPy, which asks Linux for huge pages. A tile of envs would touch many small ones."""
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.empty(size + _LINE, np.uint8))
    return memory.narrow(0, -memory.data_ptr() % _LINE, size).zero_().view(dtype).view(shape)


class CpuKernel:
    """A compiled module. Its inputs must be contiguous and shaped like the `examples`, which it does not check."""

    def __init__(self, module: fx.GraphModule, examples: list[Tensor], batch: int, bfloat16: bool = False) -> None:
        lowered = Lowering(module, examples, batch, bfloat16)
        outside = {load.array: i for i, load in enumerate((*lowered.inputs, *lowered.outputs))}
        planned = schedule(lowered.steps, lowered.only_if, outside, batch)
        self.source = source = Source(planned, [*outside, *planned.whole, *planned.by_tile], batch, lowered.threads)
        self.torch_operators = {internals.traits(call.op).name for call in source.calls if isinstance(call, Eager)}
        self._library = compiler.load(source.text)
        self._memory = {each: torch.zeros(each.size, dtype=each.dtype, device="cpu") for each in planned.whole}
        self._memory |= {
            each: zeros((batch + compiler.LANES, size), torch.int32) for each, size in planned.by_tile.items()
        }
        self._scratch = zeros((lowered.threads, source.scratch_size, compiler.LANES), torch.int32)
        self._addresses = array("Q", map(Tensor.data_ptr, self._memory.values()))
        self._new_outputs = internals.allocator([(load.layout.shape, load.dtype) for load in lowered.outputs])
        self._calls = [
            self._native(x) if isinstance(x, str) else self._eager(x, planned.only_if.get(x), outside)
            for x in source.calls
        ]
        self._entry: tuple[int, ...] = ()
        if source.calls == ["run_0"]:
            function = ctypes.cast(self._library.run_0, ctypes.c_void_p).value or 0
            self._entry = function, self._scratch.data_ptr(), lowered.threads

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = self._new_outputs()
        self.bind(inputs, outputs)()
        return outputs

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> "Bound":
        """Return a function that computes `outputs` from `inputs`, in place.

        The two must not share memory, except that an output which only repeats an input may be that very input.
        """
        tensors = [*inputs, *outputs]
        return Bound(self._calls, self._entry, tensors, array("Q", map(Tensor.data_ptr, tensors)) + self._addresses)

    def _native(self, name: str) -> _Call:
        function, scratch = getattr(self._library, name), self._scratch.data_ptr()
        function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int), None
        threads = len(self._scratch)
        return lambda addresses, _: function(addresses, scratch, threads == 1 or team(threads))

    def _eager(self, step: Eager, only_if: Load | None, numbers: dict[Array, int]) -> _Call:
        def own(load: Load) -> Tensor | Load:
            return _view(self._memory[load.array], load) if load.array in self._memory else load

        targets, *operands = swap((step.targets, only_if, step.args, step.kwargs), Load, own)

        def call(_: int, tensors: list[Tensor]) -> None:
            flag, args, kwargs = swap(operands, Load, lambda load: _view(tensors[numbers[load.array]], load))
            if flag is not None and not flag:
                return
            with torch.autocast("cpu", enabled=False):  # The graph has its casts already.
                results: Any = step.op(*args, **kwargs)
            for target, result in zip(targets, [results] if torch.is_tensor(results) else results, strict=False):
                if target is not None:
                    target.copy_(result)

        return call


@dataclass(slots=True)
class Bound:
    """A kernel with the memory that it works on."""

    calls: list[_Call]
    entry: tuple[int, ...]
    tensors: list[Tensor]
    addresses: "array[int]"

    def __call__(self) -> None:
        for call in self.calls:
            call(self.addresses.buffer_info()[0], self.tensors)

    def in_c(self) -> tuple[int, ...]:
        """Return a `Call` of repeat.h that does the same, or nothing if torch has a part in the work."""
        return self.entry and (*self.entry, self.addresses.buffer_info()[0])


def _view(whole: Tensor, load: Load) -> Tensor:
    layout = load.layout
    return whole.as_strided(layout.shape, layout.stride(), whole.storage_offset() + layout.storage_offset())
