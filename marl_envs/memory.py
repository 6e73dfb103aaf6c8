"""The memory and the cores that this process may use. An allocation that cannot fit is refused before it is made."""

import functools
import math
import mmap
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

if sys.platform != "win32":
    import resource

_PROC = Path("/proc/self")
# For each version of cgroups: the limit's file, the usage's file, and the prefix of the totals in memory.stat.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}

_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


class _Limit(NamedTuple):
    free: int
    used: int
    """This process's use, in the measure that the limit counts."""
    name: str


def require_memory(size: int, what: str, device: torch.device | str = "cpu") -> None:
    """Raise `MemoryError` if `size` more bytes cannot fit on `device`. `what` names them in the message.

    On the CPU they must fit in what is left of the machine's memory, of a container's limit, and of `ulimit -v`
    and `ulimit -d`.

    >>> require_memory(1024, "A small batch")
    """
    device = torch.device(device)
    if device.type == "cuda":
        limit = _Limit(torch.cuda.get_device_properties(device).total_memory, 0, f"on {device}")
    elif device.type == "cpu" and sys.platform != "win32":
        limit = min(_limits(peak_will_do=True))
        if size > limit.free:
            limit = min(_limits())
    else:
        return
    if size > limit.free:
        raise MemoryError(
            f"{what} needs {_in_units(size)}, but there is at most {_in_units(max(limit.free, 0))} of memory free "
            f"{limit.name}. Use fewer envs or frames."
        )


def used_memory() -> int:
    """Return the bytes that this process uses, as the tightest limit counts them; 0 on Windows.

    That is its address space under `ulimit -v`, its data under `ulimit -d`, and otherwise its resident memory.
    """
    return 0 if sys.platform == "win32" else min(_limits()).used


def usable_cores() -> int:
    """Count the cores that the CPU affinity (taskset, Slurm) and the cgroups' CPU quotas leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder, version in _cgroups(_PROC, "cpu"):
        try:
            quota, period = (int(n) for name in _QUOTA_FILES[version] for n in (folder / name).read_text().split())
        except (OSError, ValueError):  # The cgroup has no CPU controller, or a quota of "max".
            continue
        if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def _limits(peak_will_do: bool = False) -> Iterator[_Limit]:
    if sys.platform == "linux":
        mapped, resident, _, _, _, data, _ = (int(n) * mmap.PAGESIZE for n in (_PROC / "statm").read_text().split())
    elif peak_will_do:  # macOS reports the peak use cheaply. Only the `ps` command reports the current use.
        mapped = resident = data = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    else:
        mapped = resident = data = 1024 * int(
            subprocess.check_output(["/bin/ps", "-o", "rss=", "-p", str(os.getpid())])
        )
    physical = mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES")
    yield _Limit(physical - resident, resident, "on this machine")
    for kind, used, flag in ((resource.RLIMIT_AS, mapped, "-v"), (resource.RLIMIT_DATA, data, "-d")):
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield _Limit(allowed - used, used, f"under `ulimit {flag}`")
    for folder, version in _cgroups(_PROC, "memory"):
        limit_file, usage_file, prefix = _CGROUP_FILES[version]
        try:
            text = (folder / limit_file).read_text().strip()
            if not text.isdigit() or int(text) >= physical:
                continue
            usage = int((folder / usage_file).read_text())
            stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except OSError:  # The root of a hierarchy has no limit, nor has a cgroup without the memory controller.
            continue
        # The usage includes cached files, which the kernel drops when memory runs short.
        cached = sum(int(stat.get(f"{prefix}{name}_file", 0)) for name in ("active", "inactive"))
        yield _Limit(int(text) - usage + cached, resident, "under the container's (cgroup's) limit")


@functools.cache
def _cgroups(proc: Path, controller: str) -> list[tuple[Path, str]]:
    """Return the folder and version of this process's cgroup and of each one above it, as all their limits hold."""
    if not (proc / "cgroup").exists():
        return []
    paths = {}
    for line in (proc / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    found = []
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, mount, *_, version, _, options = line.split(" ")
        if version in paths and (version == "cgroup2" or controller in options.split(",")):
            # A container may see only its own part of the hierarchy.
            own = paths[version].relative_to(root) if paths[version].is_relative_to(root) else Path()
            found += [(mount / part, version) for part in (own, *own.parents)]
    return found


def _in_units(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
