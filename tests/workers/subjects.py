"""What the tests put in workers, and how they watch processes."""

import contextlib
import ctypes
import os
import time

import psutil


class Runner:
    """Runs whatever function it is sent."""

    def run(self, function, *args):
        return function(*args)

    def nothing(self):
        return None


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def survivors(pids, seconds=5):
    until = time.monotonic() + seconds
    while (left := [pid for pid in pids if alive(pid)]) and time.monotonic() < until:
        time.sleep(0.01)
    return left


def family(pid):
    """The ids of a process and of all that it has started."""
    return [pid, *(process.pid for process in psutil.Process(pid).children(recursive=True))]


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def open_files():
    return psutil.Process(os.getpid()).num_fds()
