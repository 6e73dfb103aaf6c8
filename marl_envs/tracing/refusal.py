"""The error for a step that cannot be compiled, which names the line of the user's code that is the cause."""

import sys
from contextvars import ContextVar
from types import FrameType

from marl_envs.tracing.engine import Engine

# While a step is traced: its engine, and the frame that called it.
TRACED: ContextVar[tuple[Engine, FrameType] | None] = ContextVar("traced", default=None)


class NotCompilable(Exception):
    """The step does something that a graph cannot repeat. Its text completes the sentence "the step ..."."""

    def __init__(self, what: str, line: str | None = None) -> None:
        super().__init__(what)
        self.what = what
        self.line = current_line() if line is None else line

    def __str__(self) -> str:
        return f"{self.what} ({self.line})" if self.line else self.what


def module_at(frame: FrameType) -> str:
    """Return the name of the module whose code `frame` is running."""
    return str(frame.f_globals.get("__name__"))


def summary(error: BaseException) -> str:
    """Return the class of an error and its first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def current_line() -> str | None:
    """Return `file:line` of the innermost user code that the traced step is running, or else of its engine's."""
    if (traced := TRACED.get()) is None:
        return None
    engine, outermost = traced
    line = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        module = module_at(frame)
        if engine.is_user_code(module):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if line is None and module.startswith(engine.packages):
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return line
