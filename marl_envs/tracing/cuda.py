"""Replays a step's kernels as one CUDA graph."""

import gc
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from marl_envs.tracing import internals
from marl_envs.tracing.internals import Kernel

_log = logging.getLogger("marl_envs")


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target. On a GPU that takes one launch for each dtype."""
    groups = defaultdict(list)
    for i, tensor in enumerate(targets):
        groups[tensor.is_cpu or tensor.dtype].append(i)
    for group in groups.values():
        internals.copy_each([targets[i] for i in group], [sources[i] for i in group])


def captured(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Rehearse `work`, and return a function that repeats its launches, on the same memory, without waiting.

    Work that waits for the device cannot be captured, so it is returned as it is. Trying is not safe: after a failed
    capture, torch 2.11 can draw no more random numbers on that device.
    """
    with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()  # Triton loads and tunes on a first call, which cannot be captured.
            waits = _waits(work)
        torch.cuda.current_stream().wait_stream(side)
        if waits:
            _log.info("An operator of the compiled step waits for the GPU, so the step runs without a CUDA graph.")
            return work
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Freeing an older CUDA graph would make this capture fail.
        try:
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                work()
        finally:
            if collecting:
                gc.enable()
    return graph.replay


def _waits(work: Callable[[], None]) -> bool:
    """Do `work`, which has run once already, and return whether it was stopped because it waits for the device."""
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        work()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False


class Replay:
    """A kernel, captured on its first call. A CUDA graph works on fixed memory, so inputs are copied in and outputs
    are copied out. Nothing here waits for the device once the graph is captured.
    """

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        self._kernel = kernel
        self._device = device
        self._replay: Callable[[], None] | None = None

    def _work(self) -> None:
        self._outputs = list(self._kernel(list(self._inputs)))

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        with torch.cuda.device(self._device):
            if self._replay is None:
                with torch.inference_mode(False), torch.no_grad():
                    self._inputs = [tensor.clone() for tensor in inputs]
                self._replay = captured(self._work, self._device)
            copy_all(self._inputs, inputs)
            self._replay()
            outputs = list(map(torch.empty_like, self._outputs))
            copy_all(outputs, self._outputs)
        return outputs
