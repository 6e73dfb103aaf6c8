"""Makes workers ignore the signals that are sent to a whole job, so that the main process decides what happens.

A terminal or a scheduler signals the whole job. The script may handle that by finishing its batch and saving, for which
it needs its workers. If it has no handler it dies, and the workers end with it (see `lifeline`).
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
JOB_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_forking = threading.local()


@contextlib.contextmanager
def job_signals_blocked() -> Iterator[None]:
    """Block the job's signals in this thread. A process that is started meanwhile begins with them blocked too."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def ignore_job_signals() -> None:
    """Ignore the job's signals in this process, but not in the processes that an env starts and may terminate."""
    for number in JOB_SIGNALS:
        signal.signal(number, _ignore)  # SIG_IGN would be inherited by other programs.
        if hasattr(signal, "siginterrupt"):  # A simulator's C code may not retry an interrupted system call.
            signal.siginterrupt(number, False)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def _ignore(number: int, frame: object) -> None:
    pass


def _before_fork() -> None:
    """Block the signals until the child has restored their defaults, as Python drops one right after a fork."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ignored())


def _after_fork(in_child: bool = False) -> None:
    for number in _ignored() if in_child else ():
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _ignored() -> list[int]:
    return [number for number in JOB_SIGNALS if signal.getsignal(number) is _ignore]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=lambda: _after_fork(True))
