"""The three ways to start a worker process."""

import contextlib
import os
import socket
import sys
from typing import Protocol

from marl_envs.workers import serve
from marl_envs.workers.forkserver import ServedProcess
from marl_envs.workers.interpreter import run_main
from marl_envs.workers.lifeline import kill_group
from marl_envs.workers.signals import job_signals_blocked


class Process(Protocol):
    """A worker process. Whatever it has started is killed with it, or as soon as it is seen to have ended."""

    pid: int

    def poll(self) -> int | None:
        """Return the exit code (minus the signal, if one ended it), or None while it runs."""

    def kill(self) -> None: ...


def start_methods() -> list[str]:
    """List this platform's start methods, the default first."""
    if not hasattr(os, "fork"):
        return ["spawn"]
    # macOS's system libraries start threads when torch is imported, so even a fork server is not safe there.
    return ["spawn", "forkserver", "fork"] if sys.platform == "darwin" else ["forkserver", "spawn", "fork"]


def launch(method: str, connection: socket.socket, lifeline: socket.socket) -> Process:
    """Start a process that runs `serve.main` on the two sockets."""
    with job_signals_blocked():  # Until the worker is ready to ignore them.
        if method == "forkserver":
            return ServedProcess(connection, lifeline)
        return _Spawned(connection, lifeline) if method == "spawn" else _Forked(connection, lifeline)


class _Spawned:
    def __init__(self, connection: socket.socket, lifeline: socket.socket) -> None:
        self._process = run_main(serve.__name__, connection, lifeline)
        self.pid = self._process.pid

    def poll(self) -> int | None:
        if self._process.returncode is None and self._process.poll() is not None and sys.platform != "win32":
            kill_group(self.pid)
        return self._process.returncode

    def kill(self) -> None:
        self._process.kill()


class _Forked:
    def __init__(self, connection: socket.socket, lifeline: socket.socket) -> None:
        serve.flush_output()  # Or the child would print what is buffered a second time.
        self._code: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            serve.main(connection.detach(), lifeline.detach())
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, self.pid)

    def poll(self) -> int | None:
        if self._code is None:
            try:
                ended, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD, so the exit code is gone.
                ended, status = self.pid, 0
            if ended:
                self._code = os.waitstatus_to_exitcode(status)
                kill_group(self.pid)
        return self._code

    def kill(self) -> None:
        if self.poll() is None:
            kill_group(self.pid)
