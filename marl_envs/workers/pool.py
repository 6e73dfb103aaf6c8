"""A set of worker processes that cannot hang their owner or outlive it."""

import contextlib
import math
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any, Self

from marl_envs.workers.channel import Kind
from marl_envs.workers.errors import WorkerError
from marl_envs.workers.launch import start_methods
from marl_envs.workers.worker import Worker, listen

DEFAULT_TIMEOUT = 120.0
START_TIMEOUT = 600.0
# A worker that is lost more often than this, within `_RESTART_WINDOW` plus as many timeouts, is not restarted again.
MAX_RESTARTS = 5
_RESTART_WINDOW = 600.0
_CLOSE_GRACE = 2.0
# After one worker raises, the others get this long to finish, so that timing does not decide which exception is seen.
_EXCEPTION_GRACE = 0.3


class WorkerPool:
    """Starts a process for each builder. The process calls its builder, and runs the result's methods on request.

    Builders, arguments and answers are cloudpickled, and may hold `SharedTensors`. A request without arguments and an
    answer of None need no pickling. A worker's warnings and exceptions are raised in the parent, each warning once for
    the pool, and the worker keeps serving. A worker is *lost* if it dies or sends no answer or `heartbeat` in `timeout`
    seconds. Requests to it then raise `WorkerError` until it is replaced. Closing calls each built object's `close`.

    `labels` say what each worker holds, for errors: "envs 4 to 7". Use a pool from one thread at a time.

    >>> with WorkerPool([lambda: [3, 1, 2], lambda: [5, 4]]) as pool:
    ...     pool.call("sort")
    ...     pool.send(1, "pop", 0)
    ...     index = pool.ready()
    ...     index, pool.result(index)
    [None, None]
    (1, 4)
    """

    def __init__(
        self,
        builders: Sequence[Callable[[], Any]],
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        start_method: str | None = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, or None for no limit; got {timeout!r}.")
        if start_method is not None and start_method not in start_methods():
            raise ValueError(f"start_method must be one of {start_methods()} on this platform; got {start_method!r}.")
        self.timeout = math.inf if timeout is None else float(timeout)
        self.start_method = start_method or start_methods()[0]
        self._at_least, self._given_up = 0.0, False
        self._losses: list[list[float]] = [[] for _ in builders]
        self._warned: set[tuple[str, str, int]] = set()
        self._workers: list[Worker] = []
        self._finalizer = weakref.finalize(self, _close, self._workers, os.getpid())
        try:
            for index in range(len(builders)):
                name = f"Worker {index} ({labels[index]})" if labels else f"Worker {index}"
                self._workers.append(self._start_worker(name))
            for worker, builder in zip(self._workers, builders, strict=True):
                worker.build(builder, START_TIMEOUT)
            self.gather()
        except BaseException:
            self._finalizer()
            raise

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers]

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Give the requests sent in this block the long time limit of a start-up, until their first `heartbeat`."""
        usual, self._at_least = self._at_least, START_TIMEOUT
        try:
            yield
        finally:
            self._at_least = usual

    def stop_waiting(self) -> None:
        """Make the thread that is waiting for an answer raise `WorkerError`, so that another can close the pool."""
        self._given_up = True

    def send(self, index: int, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Ask a worker to run a method, without waiting for the answer. First `settle` any unanswered request."""
        worker = self._workers[index]
        if worker.asked_at is not None:
            self.settle([index])
        if args or kwargs:
            worker.ask(Kind.CALL, self.timeout, *worker.codec.dumps((method, args, kwargs)), self._at_least)
        else:
            worker.ask(Kind.COMMAND, self.timeout, method.encode(), (), self._at_least)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run a method in every worker at once, and return the answers."""
        for index in range(len(self._workers)):
            self.send(index, method, *args, **kwargs)
        return self.gather()

    def gather(self, indices: Iterable[int] | None = None, *, return_faults: bool = False) -> list[Any]:
        """Wait for the answers of these workers (by default all), and return them in that order.

        The first failure is raised without waiting for slow workers, whose requests stay pending. With `return_faults`,
        a lost worker's `WorkerError` is returned as its answer instead, so that the caller can `replace` the worker.
        """
        workers = self._workers if indices is None else [self._workers[index] for index in indices]
        until = math.inf
        while busy := [worker for worker in workers if worker.busy]:
            if not return_faults and any(worker.fault for worker in workers):
                break
            if any(worker.answer and worker.answer.kind == Kind.EXCEPTION for worker in workers):
                until = min(until, time.monotonic() + _EXCEPTION_GRACE)
                if time.monotonic() >= until:
                    break
            self._listen(busy, until)
        answers = []
        try:
            for worker in workers:
                if worker.fault and not return_faults:
                    raise type(worker.fault)(*worker.fault.args)  # A copy, as a traceback would keep its frames alive.
                if not worker.busy:
                    answers.append(worker.fault or worker.take())
        finally:
            self._relay_warnings()
        return answers

    def ready(self) -> int:
        """Wait until a worker that was sent a request has answered or is lost, and return its index.

        Among several, the one that was asked first wins, so none starves.
        """
        asked = sorted((worker for worker in self._workers if worker.asked_at), key=lambda worker: worker.asked_at or 0)
        if not asked:
            raise RuntimeError("No worker has been sent a request, so none can become ready.")
        while True:
            if busy := [worker for worker in asked if worker.busy]:
                self._listen(busy, math.inf if len(busy) == len(asked) else 0)
            for worker in asked:
                if not worker.busy:
                    return self._workers.index(worker)

    def result(self, index: int, *, return_faults: bool = False) -> Any:
        """Wait for one worker's answer, as `gather` does."""
        return self.gather([index], return_faults=return_faults)[0]

    def settle(self, indices: Iterable[int] | None = None) -> None:
        """Wait for the requests that an exception or Ctrl-C has left pending, and discard their answers.

        Afterwards no worker is using shared memory. The call costs nothing when no request is pending.
        """
        workers = self._workers if indices is None else [self._workers[index] for index in indices]
        workers = [worker for worker in workers if worker.asked_at is not None]
        for worker in workers:
            worker.ask(Kind.PING, self.timeout)  # The old answer may have been read, and then lost to the interrupt.
        while busy := [worker for worker in workers if worker.busy]:
            self._listen(busy)
        for worker in workers:
            worker.take()

    def replace(self, index: int, consequence: str, builder: Callable[[], Any]) -> None:
        """Replace a lost worker with a new one, built by `builder`, and wait until it is built.

        A `RuntimeWarning` describes the fault and ends with the sentence `consequence`. If this worker has been lost
        more than `MAX_RESTARTS` times within ten minutes plus as many timeouts, raise `WorkerError` instead.
        """
        if not self._finalizer.alive or self._given_up:
            raise WorkerError("The workers have been closed.")
        window = _RESTART_WINDOW + (MAX_RESTARTS * self.timeout if self.timeout < math.inf else 0)
        while True:
            old, now = self._workers[index], time.monotonic()
            old.stop()
            losses = self._losses[index] = [then for then in self._losses[index] if now - then < window] + [now]
            if len(losses) > MAX_RESTARTS:
                raise WorkerError(
                    f"{old.fault} It has been lost {len(losses)} times in {now - losses[0]:.0f} s, "
                    "so it is not restarted again."
                ) from old.fault
            warnings.warn(  # The process id also keeps Python from hiding a later one as a repeat.
                f"{old.fault} Its process, {old.process.pid}, is being restarted ({len(losses)} of at most "
                f"{MAX_RESTARTS} times in {window / 60:.0f} minutes). {consequence}",
                RuntimeWarning,
                stacklevel=2,
            )
            new = self._workers[index] = self._start_worker(old.name)
            try:
                new.build(builder, START_TIMEOUT)
                if self.result(index, return_faults=True) is None:
                    return
            except BaseException:
                new.stop()  # It holds no object, so it must count as lost.
                raise

    def close(self) -> None:
        """End every worker within about three seconds, whatever it is doing. May be called again."""
        failures = self._finalizer() or []
        self._relay_warnings()
        for failure in failures:
            warnings.warn(failure, RuntimeWarning, stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_worker(self, name: str) -> Worker:
        return Worker(name, self.start_method)

    def _listen(self, workers: Sequence[Worker], until: float = math.inf) -> None:
        if self._given_up:
            raise WorkerError("The workers have been closed.")
        listen(workers, until)

    def _relay_warnings(self) -> None:
        for worker in self._workers:
            while worker.warnings:
                warning = worker.warnings.pop(0)
                if (key := (warning.message, warning.filename, warning.line)) not in self._warned:
                    self._warned.add(key)
                    warning.emit(worker.codec)


def _close(workers: list[Worker], owner: int) -> list[str]:
    """Ask the workers to close, kill those that do not, and return what went wrong in their `close`."""
    if os.getpid() != owner:  # A forked copy of the pool does not own them.
        return []
    failures = []
    try:
        idle = [worker for worker in workers if not worker.busy and not worker.fault]
        for worker in workers:
            worker.ask(Kind.CLOSE, _CLOSE_GRACE)
        while busy := [worker for worker in workers if worker.busy]:
            listen(busy)
        for worker in workers:
            if worker in idle and isinstance(worker.fault, TimeoutError):
                failures.append(f"{worker.name} did not close within {_CLOSE_GRACE:g} s, and was killed.")
            try:
                worker.take()
            except Exception as error:
                failures.append(f"{worker.name} raised {error!r} while it closed.")
    finally:
        for worker in workers:
            worker.stop()
    return failures
