"""Tensors that several processes see, in memory that has no name and so cannot outlive them."""

import math
import mmap
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

Layout = Mapping[Any, tuple[Sequence[int], torch.dtype]]

# Each tensor starts on a cache line of its own, which also aligns every dtype.
_ALIGNMENT = 64


class SharedTensors:
    """Zeroed CPU tensors in one block of shared memory.

    Pass this object in a builder, an argument or an answer of a `WorkerPool`, and the other process gets `tensors` over
    the same memory. A plain tensor would be copied. The memory is freed when the last process drops its last view, or
    dies. It does not come from `/dev/shm`. It is reserved at once, so a shortage raises `MemoryError` now rather than
    causing a bus error later.

    >>> shared = SharedTensors({"observation": ((4, 3), torch.float32), "done": ((4, 1), torch.bool)})
    >>> shared.tensors["observation"].shape
    torch.Size([4, 3])
    """

    def __init__(self, layout: Layout, handle: int | str | None = None) -> None:
        """To open an existing block, pass `handle`: a descriptor that this object then owns, or on Windows a name."""
        self.layout = {key: (tuple(shape), dtype) for key, (shape, dtype) in layout.items()}
        spans, end = {}, 0
        for key, (shape, dtype) in self.layout.items():
            size = math.prod(shape) * dtype.itemsize
            spans[key] = slice(end, end + size)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
        self.nbytes = max(end, _ALIGNMENT)
        self.handle: int | str
        if sys.platform == "win32":
            self.handle = handle or f"marl_envs-{uuid.uuid4().hex}"
            block = mmap.mmap(-1, self.nbytes, tagname=str(self.handle))
        else:
            self.handle = _reserve(self.nbytes) if handle is None else int(handle)
            weakref.finalize(self, os.close, self.handle).atexit = False
            block = mmap.mmap(self.handle, self.nbytes)
        # Inference tensors would refuse writes once the caller has left that mode.
        with torch.inference_mode(False):
            raw = torch.frombuffer(block, dtype=torch.uint8)
            self.tensors: dict[Any, torch.Tensor] = {
                key: raw[spans[key]].view(dtype).view(shape) for key, (shape, dtype) in self.layout.items()
            }

    def __reduce__(self) -> NoReturn:
        raise TypeError("SharedTensors can only travel between a WorkerPool and its workers")


def _reserve(size: int) -> int:
    """Return the descriptor of `size` zeroed bytes that are certain to be there when they are first written."""
    failures = []
    for create in (_anonymous_file, _temporary_file):
        try:
            descriptor = create()
        except OSError as error:
            failures.append(str(error))
            continue
        try:
            _fill(descriptor, size)
        except OSError as error:
            failures.append(str(error))
            os.close(descriptor)
        else:
            return descriptor
    raise MemoryError(
        f"Could not reserve {size / 2**20:.1f} MiB of shared memory for the workers, in RAM ({failures[0]}) or in the "
        f"temporary directory ({failures[1]}). Use fewer envs or smaller observations, or point TMPDIR at more room."
    )


def _anonymous_file() -> int:
    if not hasattr(os, "memfd_create"):
        raise OSError("this platform has no memfd_create")
    return os.memfd_create("marl_envs")


def _temporary_file() -> int:
    descriptor, path = tempfile.mkstemp(prefix="marl_envs-")
    os.unlink(path)
    return descriptor


def _fill(descriptor: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    zeros = bytes(min(size, 2**20))
    while size > 0:
        size -= os.write(descriptor, zeros[:size])
