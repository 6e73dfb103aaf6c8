"""Refusing an allocation that cannot fit, before the system kills the process for it."""

import os
from pathlib import Path

import torch

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(size: int, what: str, device: torch.device | str = "cpu") -> None:
    """Raise `MemoryError` if `size` bytes are more than `device` has in all. `what` names them in the message.

    >>> require_memory(1024, "A small batch")
    """
    capacity = _capacity(torch.device(device))
    if capacity is not None and size > capacity:
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB, but {device} has {capacity / 2**30:,.1f} GiB of memory. "
            "Use fewer envs or frames."
        )


def _capacity(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)
