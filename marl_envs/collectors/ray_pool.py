"""A `WorkerPool` whose workers are Ray actors. Importing this module imports Ray."""

import contextlib
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray

from marl_envs import rng
from marl_envs.collectors.ray_actor import Actor, ActorWorker
from marl_envs.collectors.ray_private import LocalCluster, cluster_to_join
from marl_envs.workers import WorkerPool
from marl_envs.workers.pool import START_TIMEOUT
from marl_envs.workers.worker import Worker


class RayPool(WorkerPool):
    """Supervises actors as `WorkerPool` does processes. Closing it shuts Ray down only if a pool started Ray."""

    def __init__(
        self, builders: Sequence[Callable[[], Any]], timeout: float | None, remote_options: Mapping[str, Any]
    ) -> None:
        # The pool replaces a lost actor itself: one that Ray restarted would play its first batches again.
        self._options = {"scheduling_strategy": "SPREAD", **remote_options, "max_restarts": 0}
        self._actor_class = ray.remote(Actor)
        self._actor_class.options(**self._options)  # Refuses a bad option before any cluster starts.
        try:
            with rng.forked():  # Ray draws its ports from the global generators.
                _connection.open(self)
            self._cpus = 0 if _connection.is_private else 1
            _warn_if_too_small(len(builders) * self._options.get("num_cpus", self._cpus))
            super().__init__(builders, timeout=timeout)
        except BaseException:
            _connection.release(self)
            raise
        # Replacements reserve no CPU. After a node is lost none may be free, and sharing beats waiting for a new node.
        self._cpus = 0

    def close(self) -> None:
        try:
            super().close()
        finally:
            _connection.release(self)

    def _start_worker(self, name: str) -> Worker:
        if not ray.is_initialized():
            raise RuntimeError(f"{name} cannot be started: Ray has been shut down. Close the collector first.")
        return ActorWorker(name, self._actor_class.options(**{"num_cpus": self._cpus, **self._options}))


class _Connection:
    """This process's connection to Ray. If a pool opened the connection, it is closed with the last pool."""

    def __init__(self) -> None:
        self._users: weakref.WeakSet[RayPool] = weakref.WeakSet()
        self._made: tuple[str, str] | None = None
        self._cluster: WorkerPool | None = None

    @property
    def is_private(self) -> bool:
        """Whether we started the cluster. It then runs no other work, so our actors need not reserve CPUs."""
        return self._cluster is not None and self._made == _job()

    def open(self, pool: RayPool) -> None:
        if not ray.is_initialized():
            self._cluster = None if cluster_to_join() else self._cluster or WorkerPool([LocalCluster])
            with _sigterm_handler_kept():
                ray.init(self._cluster.call("loopback_address")[0] if self._cluster else None)
            self._users, self._made = weakref.WeakSet(), _job()
        self._users.add(pool)

    def release(self, pool: RayPool) -> None:
        self._users.discard(pool)
        if not self._users:
            if self._made is not None and self._made == _job():
                with _sigterm_handler_kept():
                    ray.shutdown()
            if self._cluster is not None:
                self._cluster.close()
            self._made = self._cluster = None


_connection = _Connection()


@contextlib.contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """Ray replaces the script's handler when it connects, and removes it when it disconnects."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _job() -> tuple[str, str] | None:
    """Identify the current connection, since the user may shut Ray down and start it again."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _warn_if_too_small(cpus: float) -> None:
    if cpus > (present := ray.cluster_resources().get("CPU", 0)):
        warnings.warn(
            f"The workers need {cpus:g} CPUs, and the Ray cluster has {present:g}. They wait up to "
            f'{START_TIMEOUT:g} s for it to grow. To share CPUs instead, pass remote_options={{"num_cpus": 0}}.',
            RuntimeWarning,
            stacklevel=2,
        )
