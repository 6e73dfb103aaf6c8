"""The parent's view of one worker process: its request, its answer, and whether it is still there."""

import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from marl_envs.workers.channel import SLICES, Channel, Kind, Message, readable, socket_pair
from marl_envs.workers.errors import PackedWarning, WorkerError, WorkerTimeoutError
from marl_envs.workers.launch import launch
from marl_envs.workers.memory import SharedTensors
from marl_envs.workers.pickling import Codec
from marl_envs.workers.registries import RegisteredGames
from marl_envs.workers.serve import BEATS, ENV, Surroundings, heartbeat

# A death normally shows at once as a closed socket. Polling this often catches one whose socket another process holds.
_LOOK_EVERY = 0.25


class Worker:
    """One process, which serves one request at a time. Errors call it by `name`, such as "Worker 1 (envs 4 to 7)"."""

    _beat_lag = 0.0
    """The seconds for which a heartbeat may go unreported."""

    def __init__(self, name: str, start_method: str) -> None:
        self.name = name
        self.codec = Codec()
        self.asked_at: float | None = None  # None when no request is pending and no answer is waiting to be taken.
        self.answer: Message | None = None
        self.fault: WorkerError | None = None
        self.warnings: list[PackedWarning] = []
        self._serial = 0
        self.timeout = self._step_timeout = self._first_timeout = math.inf
        self._silence = self._checked_at = 0.0
        self._beats = 0
        self._stopped = False
        self._connect(start_method)

    def _connect(self, start_method: str) -> None:
        """Set `channel`, `process` and `_status`. Another transport overrides this and the next two methods."""
        self._shared = SharedTensors({"status": ((2,), torch.int64)})
        self._status: Any = self._shared.tensors["status"].numpy().data
        self._status[ENV] = -1
        connection, their_connection = socket_pair()
        self._lifeline, their_lifeline = socket_pair()
        self.channel = Channel(connection)
        try:
            with their_connection, their_lifeline:
                self.process = launch(start_method, their_connection, their_lifeline)
        except BaseException:
            connection.close()
            self._lifeline.close()
            raise

    def _disconnect(self) -> None:
        self._lifeline.close()
        self._status = list(self._status)  # Frees the shared memory, though this object may be kept.
        del self._shared

    def _surroundings(self) -> Any:
        return Surroundings(self._shared)

    @property
    def busy(self) -> bool:
        return self.asked_at is not None and self.answer is None and self.fault is None

    def build(self, builder: Callable[[], Any], timeout: float) -> None:
        try:
            pickled, descriptors = self.codec.dumps(builder)
        except Exception as error:
            raise TypeError(
                f"{self.name} cannot be sent its factory, which holds something that cannot be pickled: {error}. "
                "Create that inside the factory."
            ) from error
        payload, own = self.codec.dumps((self._surroundings(), RegisteredGames(self.codec), pickled))
        self.ask(Kind.BUILD, timeout, payload, own + descriptors)

    def ask(
        self, kind: Kind, timeout: float, payload: bytes = b"", descriptors: Sequence[int] = (), at_least: float = 0
    ) -> None:
        """Send a request. A late answer to an earlier request is recognised by its serial number, and discarded.

        Until its first heartbeat the worker has `at_least` seconds, if that is more than `timeout`.
        """
        self._serial += 1
        self.asked_at, self.answer = time.monotonic(), None
        self._step_timeout, self._first_timeout, self._beats = timeout, max(timeout, at_least), 0
        self.timeout, self._silence, self._checked_at = self._first_timeout, 0.0, self.asked_at
        if self.fault is None:
            self.channel.patience = None if self.timeout == math.inf else self.timeout / SLICES
            try:
                self.channel.send(kind, self._serial, payload, descriptors)
            except OSError as error:
                self._lose(error)

    def take(self) -> Any:
        """Return the answer that has come, or raise the worker's exception."""
        answer, self.answer, self.asked_at = self.answer, None, None
        if answer is None or not answer.payload:
            return None
        value = self.codec.loads(answer.payload, answer.descriptors)
        if answer.kind == Kind.RESULT:
            return value
        error = value.unpack(self.codec)
        error.add_note(f"{self.name} raised this{self._whereabouts()}.")
        raise error

    def read(self) -> None:
        """Read one message, which must be waiting."""
        try:
            message = self.channel.receive()
        except OSError as error:
            self._lose(error)
            return
        if message.kind == Kind.WARNING:
            self.warnings.append(self.codec.loads(message.payload))
        elif message.serial == self._serial:
            self.answer = message
        else:
            for descriptor in message.descriptors:
                os.close(descriptor)

    def check(self, now: float) -> None:
        """Check a silent worker for death or timeout. A long gap between checks may be a suspension of the job."""
        self._silence += min(now - self._checked_at, self.timeout / SLICES)
        self._checked_at = now
        if self._status[BEATS] != self._beats:
            self._beats, self._silence = self._status[BEATS], -self._beat_lag
            self.timeout = self._step_timeout if self._beats else self._first_timeout
            heartbeat()  # This process may be a worker too.
        overdue = self._silence >= self.timeout
        if (self.process.poll() is not None or overdue) and not readable([self.channel.socket], 0):
            self._lose(TimeoutError() if self.process.poll() is None else ConnectionResetError())

    def stop(self) -> None:
        """Kill the process and whatever it has started."""
        if self._stopped:
            return
        self.fault = self.fault or WorkerError(f"{self.name} has been closed.")
        self.process.kill()
        self.channel.socket.close()
        self._stopped = True
        self._disconnect()
        self._wait_for_exit(0.5)

    def _wait_for_exit(self, seconds: float) -> int | None:
        until, pause = time.monotonic() + seconds, 0.0005
        while (code := self.process.poll()) is None and time.monotonic() < until:
            time.sleep(pause := min(2 * pause, 0.02))
        return code

    def _lose(self, cause: OSError) -> None:
        where = self._whereabouts()
        if isinstance(cause, TimeoutError):
            self.fault = WorkerTimeoutError(
                f"{self.name} timed out{where}: it gave no answer for {self.timeout:g} s, and was killed. "
                + ("It was still starting." if self._serial == 1 else "If it was only slow, raise `timeout`.")
            )
        elif isinstance(cause, ConnectionAbortedError):
            self.fault = WorkerError(f"{self.name} had to be stopped: {cause}.")
        else:
            self.fault = WorkerError(f"{self.name} died{where}: {_describe_exit(self._wait_for_exit(0.5))}.")
        self.stop()

    def _whereabouts(self) -> str:
        env = self._status[ENV]
        return f" in env {env}" if env >= 0 else ""


def listen(workers: Sequence[Worker], until: float = math.inf) -> None:
    """Sleep until one of these busy workers sends a message, or it is time to check on them."""
    now = time.monotonic()
    seconds = min(_LOOK_EVERY, until - now, *[worker.timeout / SLICES for worker in workers])
    ready = readable([worker.channel.socket for worker in workers], max(seconds, 0))
    now = time.monotonic()
    for worker in workers:
        if worker.channel.socket.fileno() in ready:
            worker.read()
        elif not ready or now - (worker.asked_at or now) > _LOOK_EVERY:
            worker.check(now)


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "it closed its connection"
    if code >= 0:
        return f"it ended with exit code {code}"
    names = {number.value: number.name for number in signal.Signals}
    name = names.get(-code, "unnamed")
    hint = ", which is also what the system sends when memory runs out" if name == "SIGKILL" else ""
    return f"it was killed by signal {-code} ({name}){hint}"
