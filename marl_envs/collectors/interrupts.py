"""Delays Ctrl-C during work that would leave inconsistent state if it were interrupted."""

import _thread
import contextvars
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_LONGEST_DELAY = 1.0
_WAKE_EVERY = 0.1


class BackgroundJob:
    """Runs a function once, in a thread of its own, which Ctrl-C never reaches.

    `wait` may be interrupted anywhere and called again, unlike the calls of `threading` and `concurrent.futures`.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self.error: BaseException | None = None
        self._function, self._finished = function, False
        self._claimed, self._running = threading.Lock(), threading.Lock()
        self._running.acquire()

    def wait(self) -> None:
        """Start the function if it has not started, and return when it has ended."""
        if not self._claimed.locked():
            _thread.start_new_thread(contextvars.copy_context().run, (self._run,))
        while not self._finished:
            self._running.acquire(timeout=_WAKE_EVERY)  # A signal that another thread took does not wake this one.

    def cancel(self, seconds: float) -> None:
        """Keep the function from starting, or else wait up to `seconds` for it to end."""
        if self._claimed.acquire(blocking=False):
            self._finished = True
        elif not self._finished:
            self._running.acquire(timeout=seconds)

    def _run(self) -> None:
        if not self._claimed.acquire(blocking=False):
            return
        try:
            self._function()
        except BaseException as error:
            self.error = error
        del self._function
        self._finished = True
        self._running.release()


class DeferredInterrupt:
    """Within `with`, holds Ctrl-C back until `deliver()` or the block's end.

    A second Ctrl-C is delivered at once. The first is delivered after a second at most, since the env may have hung.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self._timer: threading.Timer | None = None

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
            if (handler := signal.getsignal(signal.SIGINT)) != self._hold:
                self._handler = handler
            signal.signal(signal.SIGINT, self._hold)

    def __exit__(self, *exception: object) -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) == self._hold:
            signal.signal(signal.SIGINT, self._handler)
        self.deliver()

    def deliver(self, frame: FrameType | None = None) -> None:
        """Pass on a Ctrl-C that is being held, which by default raises `KeyboardInterrupt`."""
        if self._timer is not None:
            timer, self._timer = self._timer, None
            timer.cancel()
            self._handler(signal.SIGINT, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._timer is not None:
            self.deliver(frame)
            return
        self._timer = timer = threading.Timer(_LONGEST_DELAY, _interrupt_main_thread)
        timer.daemon = True
        timer.start()


def _interrupt_main_thread() -> None:
    if hasattr(signal, "pthread_kill"):  # This also wakes it from a system call.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()
