"""The parent ends badly. It is itself a worker here, which saves importing torch for each test."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from marl_envs.workers import WorkerPool, lifeline
from tests.workers.subjects import Runner, hold_the_gil, survivors


def start_a_helper_and_stick(path):
    helper = subprocess.Popen(["sleep", "600"])
    path.write_text(str(helper.pid))
    hold_the_gil()


def be_a_parent(method, path, by_kernel):
    if not by_kernel:
        del sys.modules["fcntl"].F_SETSIG  # As on macOS; a forked worker inherits this.
    lifeline.pool = WorkerPool([Runner, Runner], start_method=method)
    lifeline.pool.send(0, "run", start_a_helper_and_stick, path)
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.parametrize(("method", "by_kernel"), [("forkserver", True), ("fork", True), ("fork", False)])
def test_kill_9_of_the_parent_leaves_nothing_though_a_worker_holds_the_gil(method, by_kernel, tmp_path):
    with WorkerPool([Runner]) as outer:
        outer.call("run", be_a_parent, method, tmp_path / "stuck", by_kernel)
        family = [process.pid for process in psutil.Process(outer.pids[0]).children(recursive=True)]
        assert len(family) == 3 + (method == "forkserver") + 2 * (not by_kernel)
        os.kill(outer.pids[0], signal.SIGKILL)
        assert not survivors(family)
