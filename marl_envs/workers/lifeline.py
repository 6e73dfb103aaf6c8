"""Ending a worker, and whatever it has started, when its parent is gone."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

from marl_envs.workers.channel import readable
from marl_envs.workers.signals import JOB_SIGNALS


def hold(lifeline: socket.socket) -> None:
    """Lead a new process group, which is killed when the other end of `lifeline` closes.

    `lifeline` is a socket on which nothing is sent. The kill comes from outside the interpreter, because a stuck
    simulator may hold the GIL. Linux's parent-death signal is no use, as it fires when the parent's thread ends.
    """
    if sys.platform == "win32":
        threading.Thread(target=_exit_when_closed, args=(lifeline,), daemon=True).start()
        return
    os.setpgid(0, 0)
    # This group is not the terminal's foreground group, so a print could otherwise suspend the worker.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    try:
        _kill_by_kernel(lifeline)
    except (AttributeError, OSError):
        script = f"trap '' {' '.join(str(int(number)) for number in JOB_SIGNALS)}; read line; kill -s KILL 0"
        subprocess.Popen(["/bin/sh", "-c", script], stdin=lifeline.fileno())
    if readable([lifeline], 0):
        kill_group(os.getpid())


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
        os.killpg(leader, signal.SIGKILL)


def _kill_by_kernel(lifeline: socket.socket) -> None:
    """Have Linux send SIGKILL to our group in place of the SIGIO that announces input."""
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def _exit_when_closed(lifeline: socket.socket) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    os._exit(1)
