"""Tensors that several processes see, in memory that has no name and so cannot outlive them."""

import mmap
import os
import sys
import tempfile
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from marl_envs.leaves import Form
from marl_envs.transfer import ALIGNMENT, Packing

Layout = Mapping[Any, tuple[Sequence[int], torch.dtype]]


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
        packing = Packing(Form(torch.Size(shape), dtype) for shape, dtype in self.layout.values())
        self.nbytes = max(packing.size, ALIGNMENT)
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
            views = packing.views(torch.frombuffer(block, dtype=torch.uint8))
        self.tensors: dict[Any, torch.Tensor] = dict(zip(self.layout, views, strict=True))

    def __reduce__(self) -> NoReturn:
        raise TypeError("SharedTensors can only travel between a WorkerPool and its workers")


def _reserve(size: int) -> int:
    """Return the descriptor of `size` zeroed bytes that are certain to be there when they are first written."""
    in_ram = hasattr(os, "memfd_create")  # macOS lacks this, and so does conda-forge's Python on Linux.
    try:
        with open(os.memfd_create("marl_envs"), "wb") if in_ram else tempfile.TemporaryFile() as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.writelines(bytes(min(2**20, size - start)) for start in range(0, size, 2**20))
                file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise MemoryError(
            f"Could not reserve {size / 2**20:.1f} MiB of shared memory for the workers "
            f"({error}). Use fewer envs or smaller observations{'' if in_ram else ', or point TMPDIR at more room'}."
        ) from error
