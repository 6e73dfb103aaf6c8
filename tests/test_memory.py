import contextlib
import mmap
import os
import resource
import sys

import pytest

import marl_envs as me
from marl_envs import memory
from marl_envs.memory import require_memory, usable_cores, used_memory
from tests.scripted import Arena, RowArena

MIB = 2**20


@contextlib.contextmanager
def ulimit(spare, kind=resource.RLIMIT_AS, field="VmSize:"):
    status = (memory._PROC / "status").read_text().split()
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (1024 * int(status[status.index(field) + 1]) + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize(
    ("kind", "field", "flag"), [(resource.RLIMIT_AS, "VmSize:", "-v"), (resource.RLIMIT_DATA, "VmData:", "-d")]
)
def test_a_ulimit_counts_against_what_is_left(kind, field, flag):
    with ulimit(200 * MIB, kind, field):
        start = used_memory()
        require_memory(150 * MIB, "A batch")
        with mmap.mmap(-1, 100 * MIB, mmap.MAP_PRIVATE):
            assert used_memory() - start == pytest.approx(100 * MIB, rel=0.05)
            with pytest.raises(MemoryError, match=f"A batch needs 150.0 MiB.*memory.*ulimit {flag}"):
                require_memory(150 * MIB, "A batch")


def test_too_many_copies_are_refused_after_building_a_few():
    def build():
        built.append(None)
        env = RowArena()
        env.level = bytearray(b"x") * MIB
        return env

    built = []
    with ulimit(500 * MIB), pytest.raises(MemoryError, match="100,000.*memory"):
        me.SerialEnv(100_000, build)
    assert len(built) < 200


def test_too_long_a_rollout_is_refused_before_a_step():
    env = Arena((64,))
    with ulimit(500 * MIB), pytest.raises(MemoryError, match="memory"):
        env.rollout(10**7, break_when_any_done=False)
    assert env.steps == 0


@pytest.mark.parametrize("root", ["/", "/slurm"])
@pytest.mark.parametrize("limited", ["job", "job/step"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_nested_cgroup_counts_all_but_its_cached_files(tmp_path, monkeypatch, version, limited, root):
    mount = tmp_path / "mount"
    limit, usage, prefix, unlimited, member, kind = {
        1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63, "4:memory", "cgroup cgroup rw,memory"),
        2: ("memory.max", "memory.current", "", "max", "0:", "cgroup2 cgroup2 rw"),
    }[version]
    for name in ("job", "job/step"):
        (folder := mount / ("slurm" if root == "/" else "") / name).mkdir(parents=True)
        (folder / limit).write_text(f"{100 * MIB if name == limited else unlimited}\n")
        (folder / usage).write_text(f"{90 * MIB}\n")
        (folder / "memory.stat").write_text(f"{prefix}active_file {10 * MIB}\n{prefix}inactive_file {20 * MIB}\n")
    (tmp_path / "statm").write_text("900 50 0 0 0 300 0\n")
    (tmp_path / "cgroup").write_text(f"5:pids:/\n{member}:/slurm/job/step\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {mount} rw shared:9 - {kind}\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    assert used_memory() == 50 * mmap.PAGESIZE
    require_memory(40 * MIB, "A batch")
    with pytest.raises(MemoryError, match="40.0 MiB of memory free under the container's"):
        require_memory(41 * MIB, "A batch")


@pytest.mark.parametrize("limited", ["", "job", "job/step", None])
@pytest.mark.parametrize("version", [1, 2])
def test_usable_cores_follow_the_affinity_and_a_quota_at_any_depth(tmp_path, monkeypatch, version, limited):
    for name in ("", "job", "job/step"):
        (folder := tmp_path / "mount" / name).mkdir()
        if version == 1:
            (folder / "cpu.cfs_quota_us").write_text("250000\n" if name == limited else "-1\n")
            (folder / "cpu.cfs_period_us").write_text("100000\n")
        else:
            (folder / "cpu.max").write_text("250000 100000\n" if name == limited else "max 100000\n")
    member, kind = ("3:cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct") if version == 1 else ("0:", "cgroup2 cgroup2 rw")
    (tmp_path / "cgroup").write_text(f"{member}:/job/step\n5:cpuset:/\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 / {tmp_path / 'mount'} rw shared:9 - {kind}\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    assert usable_cores() == (8 if limited is None else 3)


def test_on_macos_memory_that_was_freed_does_not_count(tmp_path, monkeypatch):
    whole_machine = resource.struct_rusage([0, 0, mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES"), *[0] * 13])
    monkeypatch.setattr(resource, "getrusage", lambda who: whole_machine)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(sys, "platform", "darwin")
    require_memory(MIB, "A batch")
    with mmap.mmap(-1, 100 * MIB, mmap.MAP_PRIVATE) as block:
        block.write(bytes(100 * MIB))
        held = used_memory()
    assert held - used_memory() == pytest.approx(100 * MIB, rel=0.1)


def test_more_than_the_machine_has_is_refused():
    with pytest.raises(MemoryError, match="needs 1,048,576.0 GiB.*memory"):
        require_memory(2**50, "A batch")
