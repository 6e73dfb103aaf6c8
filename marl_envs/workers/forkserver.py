"""A process that has imported torch and done nothing with it, from which workers are forked in milliseconds.

It is started on first use, with the job's signals blocked, and ends with its parent. We cannot use multiprocessing's
fork server, which imports the user's script into every worker and has one preload list for the whole program.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import struct
import subprocess
import threading
import weakref
from typing import NoReturn

from marl_envs.workers import serve
from marl_envs.workers.channel import private, readable, socket_pair
from marl_envs.workers.errors import WorkerError
from marl_envs.workers.interpreter import run_main
from marl_envs.workers.lifeline import kill_group

# Each worker has a socket on which the server reports two numbers: its process id, and later its exit code.
_NUMBER = struct.Struct("<q")


class ServedProcess:
    """A worker forked by the server."""

    def __init__(self, connection: socket.socket, lifeline: socket.socket) -> None:
        self._code: int | None = None
        self._reports, theirs = socket_pair()
        try:
            with theirs:
                _client.request([theirs.fileno(), connection.fileno(), lifeline.fileno(), 1, 2])
            pid = self._read()
            if pid is None:
                raise WorkerError(
                    "The fork server ended before it could start a worker; its error, if any, is on stderr. "
                    'start_method="spawn" needs no fork server.'
                )
        except BaseException:
            self._reports.close()
            raise
        self.pid = pid

    def poll(self) -> int | None:
        """Return the exit code, as `subprocess` gives it. It stays None if the server has been killed."""
        if self._reports.fileno() >= 0 and readable([self._reports], 0):
            self._code = self._read()
            self._reports.close()
        return self._code

    def kill(self) -> None:
        if self.poll() is None:
            kill_group(self.pid)

    def _read(self) -> int | None:
        data = self._reports.recv(_NUMBER.size, socket.MSG_WAITALL)
        return _NUMBER.unpack(data)[0] if data else None


class _Client:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def request(self, descriptors: list[int]) -> None:
        with self._lock:
            if self._server is None or readable([self._server[1]], 0):
                self.stop()
                ours, theirs = socket_pair()
                with theirs:
                    self._server = run_main(__name__, theirs), ours
            socket.send_fds(self._server[1], [b"\0"], descriptors)

    def stop(self) -> None:
        if self._server is not None:
            (process, requests), self._server = self._server, None
            requests.close()
            try:
                process.wait(1)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def abandon(self) -> None:
        """Forget the server in a forked child. It belongs to the parent, so `Popen` must not warn that it runs on."""
        if self._server is not None:
            self._server[0].returncode = 0
        self._lock, self._server = threading.Lock(), None


_client = _Client()
# Unlike atexit, finalizers run newest first, so pools that are still open close their envs before the server stops.
weakref.finalize(_client, _client.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_client.abandon)


def main(descriptor: int) -> NoReturn:
    """Fork a worker for each request, report each worker's exit, and kill them all when the parent ends."""
    requests = private(socket.socket(fileno=descriptor))
    woken, waker = map(private, socket.socketpair())
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    importlib.import_module("marl_envs._api")  # The package itself loads lazily.
    gc.freeze()  # Otherwise each worker's garbage collector would touch, and so copy, every page of the imports.
    workers: dict[int, socket.socket] = {}
    while True:
        ready = readable([requests, woken], 3600)
        if woken.fileno() in ready:
            woken.recv(4096)
            _reap(workers)
        if requests.fileno() in ready:
            message, descriptors, *_ = socket.recv_fds(requests, 1, 5)
            if not message:
                break
            _fork(workers, *descriptors)
    for pid in workers:
        kill_group(pid)
    for pid in workers:
        os.waitpid(pid, 0)
    os._exit(0)


def _fork(
    workers: dict[int, socket.socket], report: int, connection: int, lifeline: int, stdout: int, stderr: int
) -> None:
    reports = private(socket.socket(fileno=report))
    pid = os.fork()
    if pid == 0:
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        serve.main(connection, lifeline)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)  # The worker does so too; whichever comes first, the group exists before it is killed.
    for descriptor in (connection, lifeline, stdout, stderr):
        os.close(descriptor)
    workers[pid] = reports
    _report(reports, pid)


def _reap(workers: dict[int, socket.socket]) -> None:
    for pid in list(workers):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            kill_group(pid)
            with workers.pop(pid) as reports:
                _report(reports, os.waitstatus_to_exitcode(status))


def _report(reports: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        reports.sendall(_NUMBER.pack(number))
