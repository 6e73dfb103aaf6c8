"""Swaps states into the global generators, for one thread at a time.

The generators belong to the whole process, so a thread waits until other threads have swapped their states out again.
That would deadlock if, say, a policy waited for a thread that steps an env. So a thread stops waiting once the other is
blocked, and swaps its states in on top.
"""

import os
import sys
import threading
import time
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

from marl_envs.objects.code import is_library
from marl_envs.rng.states import exchange_state

# A thread counts as blocked after this many seconds in one call. Libraries get longer, because they may be compiling.
_PATIENCE, _PATIENCE_WITH_LIBRARIES = 2.0, 60.0

_lock = threading.RLock()
_changed = threading.Condition(_lock)
_swaps: list["Swap"] = []
_waiting: list[int] = []
_blocking_stacks: set[tuple[Any, ...]] = set()


class Swap:
    """Puts `states` into the global generators of those names. On exit, `states` is updated to where they stopped."""

    def __init__(self, states: dict[str, Any]) -> None:
        self._states, self.displaced, self.thread = states, dict[str, Any](), threading.get_ident()

    def __enter__(self) -> None:
        try:
            with _lock:
                if _waiting or (_swaps and _swaps[-1].thread != self.thread):
                    _wait_for_turn(self.thread)
                _swaps.append(self)
                for name, state in self._states.items():
                    self.displaced[name] = exchange_state(name, state)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        with _lock:
            if self not in _swaps:
                return
            position = _swaps.index(self)
            del _swaps[position]
            for name, state in self.displaced.items():
                for later in _swaps[position:]:
                    if name in later.displaced:  # Another thread swapped on top, so it will restore `state` for us.
                        self._states[name], later.displaced[name] = later.displaced[name], state
                        break
                else:
                    self._states[name] = exchange_state(name, state)
            if _waiting:
                _changed.notify_all()


def _wait_for_turn(thread: int) -> None:
    """Return when `thread` may swap. Threads are served in the order in which they came."""
    first_seen: dict[FrameType, float] = {}
    try:
        _waiting.append(thread)
        while (holder := _swaps[-1].thread if _swaps else None) != thread:
            if _waiting[0] == thread and holder not in _waiting and (not holder or _is_blocked(holder, first_seen)):
                return
            _changed.wait(0.005)
    finally:
        _waiting.remove(thread)
        _changed.notify_all()


def _is_blocked(thread: int, first_seen: dict[FrameType, float]) -> bool:
    """Say whether `thread` is stuck in a call out of this library, or is at a place where it was stuck before."""
    top = sys._current_frames().get(thread)  # noqa: SLF001 - Python documents this function.
    if top is None:
        return True
    frames = (frame for frame, _ in walk_stack(top))
    call = list(takewhile(lambda frame: not str(frame.f_globals.get("__name__")).startswith("marl_envs"), frames))
    call, now = call or [top], time.monotonic()
    if call[-1] not in first_seen:
        first_seen.clear()
    in_library = all(is_library(frame.f_globals.get("__name__")) for frame in call)
    stack = tuple((frame.f_code, frame.f_lineno) for frame in call)
    if now - first_seen.setdefault(call[-1], now) >= (_PATIENCE_WITH_LIBRARIES if in_library else _PATIENCE):
        _blocking_stacks.add(stack)
    return stack in _blocking_stacks


def _forget_other_threads() -> None:
    global _lock, _changed
    _lock = threading.RLock()
    _changed, _waiting[:] = threading.Condition(_lock), []
    _swaps[:] = [swap for swap in _swaps if swap.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
