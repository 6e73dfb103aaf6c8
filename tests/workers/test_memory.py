import os
import pickle
import resource
import shutil

import pytest
import torch

from marl_envs.workers import SharedTensors, WorkerPool
from tests.workers.subjects import Runner, open_files

LAYOUT = {
    "flag": ((3,), torch.bool),
    ("a", "b"): ((2, 2), torch.float64),
    "half": ((), torch.bfloat16),
    "empty": ((0, 2), torch.int64),
}


def fill(shared):
    for tensor in shared.tensors.values():
        tensor.fill_(1)


def assert_shared(shared):
    assert not any(tensor.any() for tensor in shared.tensors.values())
    with WorkerPool([lambda: fill(shared)]):
        for key, (shape, dtype) in LAYOUT.items():
            assert torch.equal(shared.tensors[key], torch.ones(shape, dtype=dtype))


def test_a_builder_shares_memory_of_every_shape_and_dtype():
    assert_shared(SharedTensors(LAYOUT))


def test_memory_is_shared_without_memfd_or_fallocate_as_on_macos(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    assert_shared(SharedTensors(LAYOUT))


def test_memory_made_in_a_worker_is_shared_and_outlives_it():
    with WorkerPool([Runner]) as pool:
        [shared] = pool.call("run", SharedTensors, LAYOUT)
        pool.call("run", fill, shared)
    assert shared.tensors["flag"].all()


def test_it_takes_nothing_from_dev_shm_and_no_file_stays_open():
    files, used = open_files(), shutil.disk_usage("/dev/shm").used
    shared = SharedTensors({"images": ((100, 2**20), torch.uint8)})
    fill(shared)
    assert shutil.disk_usage("/dev/shm").used - used < 2**26
    del shared
    assert open_files() <= files


def test_no_room_is_an_error_and_not_a_bus_error():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, limits[1]))
    try:
        with pytest.raises(MemoryError, match="100.0 MiB of shared memory.*fewer envs"):
            SharedTensors({"images": ((100, 2**20), torch.uint8)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_plain_pickle_is_refused_rather_than_unshared():
    with pytest.raises(TypeError, match="only travel"):
        pickle.dumps(SharedTensors(LAYOUT))
