"""The main loop of a worker process, which builds one object and then runs its methods on request."""

import contextlib
import os
import random
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from marl_envs.workers import lifeline
from marl_envs.workers.channel import Channel, Kind, Message, private
from marl_envs.workers.errors import PackedException, PackedWarning
from marl_envs.workers.memory import SharedTensors
from marl_envs.workers.pickling import Codec
from marl_envs.workers.signals import ignore_job_signals

ENV, BEATS = 0, 1
_status: Any = [-1, 0]


def report_to(status: Any) -> None:
    """Make `progress` and `heartbeat` write to `status`, a pair of numbers that the parent can read."""
    global _status
    _status = status


def progress() -> MutableSequence[int]:
    """Return this worker's status. Set `progress()[0] = i` before working on env `i`, so that errors can name it.

    Each request resets the value to -1, which names no env. You may keep the returned sequence, and writing to it is as
    cheap as writing to a list. Outside a worker nobody reads it.
    """
    return _status


def heartbeat() -> None:
    """Restart this worker's `timeout`, so that it limits each step of a long request rather than the whole request."""
    _status[BEATS] += 1


@contextlib.contextmanager
def without_timeout() -> Iterator[None]:
    """Keep this worker's `timeout` from expiring during long work other than a step, such as compiling."""
    finished = threading.Event()
    thread = threading.Thread(target=_beat_until, args=(finished,), name="marl_envs heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _beat_until(finished: threading.Event) -> None:
    while not finished.wait(0.1):
        heartbeat()


def thread_limits() -> dict[str, str]:
    """Return our environment, with one thread for each numerical library that the user has not set otherwise."""
    return {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ}


@dataclass
class Surroundings:
    """The settings that a worker inherits. They are read when the worker starts, as the fork server's may be stale."""

    status: SharedTensors
    directory: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=thread_limits)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def enter(self) -> None:
        report_to(self.status.tensors["status"].numpy().data)
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update(self.environment)
        sys.path[:], sys.argv[:] = self.path, self.argv
        torch.set_default_dtype(self.dtype)
        torch.set_num_threads(1)
        # Forked workers would all draw the same numbers from the global generators.
        random.seed()
        np.random.seed()
        torch.default_generator.seed()


def main(connection: int, lifeline_end: int) -> NoReturn:
    """Serve on the two inherited sockets, and end the process."""
    code = 1
    try:
        held = private(socket.socket(fileno=lifeline_end))
        _detach()
        lifeline.hold(held)
        Server(Channel(private(socket.socket(fileno=connection)))).run()
        code = 0
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(request.code is not None)
        if isinstance(request.code, str):
            print(request.code, file=sys.stderr)
    except ConnectionError:
        pass  # The parent has gone.
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)  # After a fork, the exit handlers and the stack above us are the parent's.


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _detach() -> None:
    """Drop the parent's signal handlers and stdin, and let the parent alone handle signals sent to the whole job."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    ignore_job_signals()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # A worker that is woken must not take the parent's core before the parent has woken the others.
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class Server:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.codec = Codec()
        self.target: Any = None
        # The parent's filters decide what is shown. These only keep a repeated warning from being sent on every step.
        self.warnings = warnings.catch_warnings(record=True).__enter__()
        warnings.resetwarnings()
        warnings.simplefilter("default")

    def run(self) -> None:
        while True:
            request = self.channel.receive()
            self.answer(request)
            if request.kind == Kind.CLOSE:
                return

    def answer(self, request: Message) -> None:
        _status[ENV], _status[BEATS] = -1, 0
        payload, descriptors = b"", list[int]()
        try:
            kind, result = Kind.RESULT, self._handle(request)
            _status[ENV] = -1
            if result is not None:
                payload, descriptors = self._pickle(result)
        except SystemExit:
            raise
        except BaseException as error:
            kind, payload = Kind.EXCEPTION, self.codec.dumps(PackedException.pack(error, self.codec))[0]
        while self.warnings:
            warning = PackedWarning.pack(self.warnings.pop(0), self.codec)
            self.channel.send(Kind.WARNING, request.serial, self.codec.dumps(warning)[0])
        if request.kind == Kind.CLOSE:
            flush_output()
        self.channel.send(kind, request.serial, payload, descriptors)

    def _handle(self, request: Message) -> Any:
        if request.kind == Kind.COMMAND:
            return getattr(self.target, request.payload.decode())()
        if request.kind == Kind.CALL:
            method, args, kwargs = self.codec.loads(request.payload, request.descriptors)
            return getattr(self.target, method)(*args, **kwargs)
        if request.kind == Kind.BUILD:
            # The builder is a pickle of its own, because loading it needs the parent's sys.path.
            surroundings, games, builder = self.codec.loads(request.payload, request.descriptors)
            surroundings.enter()
            games.register(self.codec)
            self.target = self.codec.loads(builder, request.descriptors[1:])()
        elif request.kind == Kind.CLOSE and hasattr(self.target, "close"):
            self.target.close()
        return None

    def _pickle(self, result: Any) -> tuple[bytes, list[int]]:
        try:
            return self.codec.dumps(result)
        except Exception as error:
            raise TypeError(
                f"The answer cannot be pickled, so it cannot leave its worker process: {error}. Return plain data."
            ) from error
