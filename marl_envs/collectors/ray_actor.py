"""A Ray actor that takes the place of a worker process. It exchanges the same messages, through Ray's calls."""

import contextlib
import json
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
import torch

from marl_envs.collectors.ray_private import store_delete, store_get, store_put
from marl_envs.workers import WorkerError
from marl_envs.workers.channel import Kind, Message, socket_pair
from marl_envs.workers.serve import BEATS, Server, report_to
from marl_envs.workers.signals import ignore_job_signals
from marl_envs.workers.worker import Worker

_PUBLISH_EVERY = 1.0


class _Status(list[int]):
    """An actor's progress and heartbeats, which it publishes in the cluster's store for the parent to read.

    A step may hold the GIL, so a heartbeat is published by the thread that steps. Another thread publishes what has
    changed since, so that an error can name the env that hangs.
    """

    def __init__(self, key: str) -> None:
        super().__init__([-1, 0])
        self.serial, self._key, self._due, self._published = 0, key, 0.0, ""
        threading.Thread(target=self._keep_publishing, daemon=True).start()

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        if index == BEATS and value and (value == 1 or time.monotonic() >= self._due):
            self._due = time.monotonic() + _PUBLISH_EVERY
            self._publish()

    def _publish(self) -> None:
        if (text := json.dumps([self.serial, self])) != self._published:
            self._published = text
            store_put(self._key, text)

    def _keep_publishing(self) -> None:
        while True:
            time.sleep(_PUBLISH_EVERY)
            self._publish()


class Actor:
    """The actor itself. It answers in its main thread, and returns the messages that a worker process would send."""

    def __init__(self, key: str) -> None:
        ignore_job_signals()
        self._server, self._status = Server(self), _Status(key)  # type: ignore[arg-type]
        self._sent: list[Message] = []
        report_to(self._status)

    def answer(self, request: Message) -> list[Message]:
        self._sent, self._status.serial = [], request.serial
        self._server.answer(request)
        return self._sent

    def send(self, kind: Kind, serial: int, payload: bytes = b"", descriptors: Sequence[int] = ()) -> None:
        self._sent.append(Message(kind, serial, payload, ()))


class ActorWorker(Worker):
    """The parent's view of one actor."""

    _beat_lag = _PUBLISH_EVERY

    def __init__(self, name: str, actor_class: Any) -> None:
        self._link = _Link(actor_class)
        super().__init__(name, "ray")

    def ask(self, kind: Kind, *args: Any, **kwargs: Any) -> None:
        super().ask(kind, *args, **kwargs)
        if kind != Kind.PING:  # A ping waits for the request before it, whose heartbeats still count.
            self._status, self._working_on = [-1, 0], self._serial

    def check(self, now: float) -> None:
        """Fetch the heartbeat from the cluster's store, because an actor shares no memory with its parent."""
        if self._silence >= self._step_timeout / 4:
            self._status = self._link.status(self._working_on) or self._status
        super().check(now)

    def _connect(self, start_method: str) -> None:
        self._status = [-1, 0]
        self.channel = self.process = self._link  # type: ignore[assignment]

    def _disconnect(self) -> None:
        self._link.close()

    def _surroundings(self) -> Any:
        return _Surroundings()

    def _lose(self, cause: OSError) -> None:
        if isinstance(cause, TimeoutError):
            super()._lose(cause)
        else:
            self.fault = WorkerError(f"{self.name} was lost: {str(cause).rstrip('. ')}.")
            self.stop()


@dataclass
class _Surroundings:
    """What an actor takes from its parent. Its directory and environment are its own machine's."""

    path: list[str] = field(default_factory=lambda: list(sys.path))
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def enter(self) -> None:
        sys.path += [entry for entry in self.path if entry not in sys.path]
        torch.set_default_dtype(self.dtype)
        torch.set_num_threads(1)


class _Link:
    """Acts as a worker's channel and process. `socket` gets a byte for each message, so `listen` can wait on it."""

    patience: float | None = None

    def __init__(self, actor_class: Any) -> None:
        self._key = f"marl_envs-{uuid.uuid4().hex}"
        self._actor = actor_class.remote(self._key)
        self.pid = repr(self._actor)  # A restart's warning shows this, and it contains the id that Ray's logs use.
        self.socket, self._bell = socket_pair()
        self._inbox: deque[Message | BaseException] = deque()
        self._awaited: set[Future[list[Message]]] = set()

    def send(self, kind: Kind, serial: int, payload: bytes = b"", descriptors: Sequence[int] = ()) -> None:
        try:
            future = self._live_actor().answer.remote(Message(kind, serial, payload, ())).future()
        except Exception as error:
            raise ConnectionResetError(str(error)) from error
        self._awaited.add(future)
        future.add_done_callback(self._arrive)

    def receive(self) -> Message:
        self.socket.recv(1)
        if isinstance(message := self._inbox.popleft(), BaseException):
            raise ConnectionResetError(" ".join(str(message).split()))
        return message

    def status(self, serial: int) -> Any:
        """Return what the actor has published while it worked on request `serial`, if anything."""
        with contextlib.suppress(Exception):  # If the actor is lost or hung, its pending request or timeout says so.
            published_for, status = json.loads(store_get(self._key))
            return status if published_for == serial else None
        return None

    def poll(self) -> int | None:
        return 0 if self._actor is None else None

    def kill(self) -> None:
        with contextlib.suppress(Exception):  # The cluster may already have been shut down.
            ray.kill(self._live_actor())
            store_delete(self._key)
        self._actor = None

    def close(self) -> None:
        self._bell.close()

    def _live_actor(self) -> Any:
        if not ray.is_initialized():  # Any other call would start a new cluster.
            raise ConnectionResetError("Ray has been shut down")
        return self._actor

    def _arrive(self, future: Future[list[Message]]) -> None:
        """Ray calls this in a thread of its own."""
        self._awaited.discard(future)
        for message in [error] if (error := future.exception()) else future.result():
            self._inbox.append(message)
            with contextlib.suppress(OSError):
                self._bell.send(b"\0")
