"""Numbered messages over a socket, and waiting for them."""

import contextlib
import enum
import os
import select
import socket
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_HEADER = struct.Struct("<4sBBQQ")  # Magic, kind, descriptors, serial number, payload size.
_MAGIC = b"marl"
_AT_ONCE = 1024
# A timeout is waited for in this many slices, so that a suspension of the job, however long, uses up only one of them.
SLICES = 10
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Kind(enum.IntEnum):
    BUILD = 0
    COMMAND = 1  # The payload is a method's name, not a pickle.
    CALL = 2
    PING = 3
    CLOSE = 4
    RESULT = 5  # No payload means None.
    EXCEPTION = 6
    WARNING = 7


class Message(NamedTuple):
    kind: int
    serial: int
    payload: bytes | bytearray
    descriptors: Sequence[int]


class Channel:
    """One end of a socket. `send` and `receive` raise `OSError` if the other end is gone or a message is corrupt."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.patience: float | None = None  # A long message may stall half way for `SLICES` times this many seconds.
        self._torn = False

    def send(self, kind: Kind, serial: int, payload: bytes = b"", descriptors: Sequence[int] = ()) -> None:
        self._check_whole()
        header = _HEADER.pack(_MAGIC, kind, len(descriptors), serial, len(payload))
        if len(payload) <= _AT_ONCE and not descriptors:
            self.socket.sendall(header + payload, _NO_SIGPIPE)
            return
        self._torn = True
        self.socket.settimeout(self.patience)
        self._write(header)
        if descriptors:
            _patiently(socket.send_fds, self.socket, [b"\0"], descriptors)
        self._write(payload)
        self.socket.settimeout(None)
        self._torn = False

    def receive(self) -> Message:
        self._check_whole()
        header = self.socket.recv(_HEADER.size)
        if len(header) < _HEADER.size:
            header += self._read(_HEADER.size - len(header))
        magic, kind, count, serial, size = _HEADER.unpack(header)
        if magic == _MAGIC and not size:
            return Message(kind, serial, b"", ())
        self._torn = magic != _MAGIC
        self._check_whole()
        self._torn = True
        self.socket.settimeout(self.patience)
        descriptors = _patiently(socket.recv_fds, self.socket, 1, count)[1] if count else []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        payload = self._read(size)
        self.socket.settimeout(None)
        self._torn = False
        return Message(kind, serial, payload, descriptors)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[_patiently(self.socket.send, rest, _NO_SIGPIPE) :]

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = _patiently(self.socket.recv_into, rest)
            if not count:
                raise ConnectionResetError("the other end has closed")
            rest = rest[count:]
        return data

    def _check_whole(self) -> None:
        if self._torn:
            raise ConnectionAbortedError("an interrupt cut a message in half")


def _patiently(call: Callable[..., Any], *arguments: Any) -> Any:
    for _ in range(SLICES - 1):
        with contextlib.suppress(TimeoutError):
            return call(*arguments)
    return call(*arguments)


def readable(sockets: Sequence[socket.socket], seconds: float) -> list[int]:
    """Sleep until one of the sockets has something to read, or has lost its other end. Return their descriptors."""
    if not hasattr(select, "poll"):
        return [ready.fileno() for ready in select.select(sockets, [], [], seconds)[0]]
    poll = select.poll()  # select() fails on descriptors above 1023.
    for connection in sockets:
        poll.register(connection, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(seconds * 1000)]


_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def private(connection: socket.socket) -> socket.socket:
    """Keep a socket out of child processes, so that it closes when this process ends and the other end notices."""
    connection.set_inheritable(False)
    connection.settimeout(None)  # Whatever socket.setdefaulttimeout says.
    _private.add(connection)
    return connection


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return our end, which is private, and the end to hand to another process."""
    ours, theirs = socket.socketpair()
    theirs.settimeout(None)
    return private(ours), theirs


def _close_private() -> None:
    for connection in list(_private):
        with contextlib.suppress(OSError):
            connection.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_private)
