"""What the command prints: its result alone on stdout, and everything else on stderr, a line at a time."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Report = tuple[dict[str, Any], str]
"""A command's result, for scripts and for people."""

_OURS = ("marl_envs", "marl_envs_adapters")


class CommandError(Exception):
    """A failure whose message is complete. `details` go into the JSON output beside it."""

    status = 1
    """What the command exits with."""

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details


def say(kind: str, message: str) -> None:
    print(f"marl-envs: {kind}: {' '.join(message.split())}", file=sys.stderr, flush=True)


def one_line(error: BaseException) -> str:
    """Describe `error` with its notes and, if it came from the user's own code, the place."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    quoted = isinstance(error, KeyError) and len(error.args) == 1 and " " in str(error.args[0])
    message = str(error.args[0] if quoted else error)
    frames = list(traceback.walk_tb(error.__traceback__))
    from_us = frames and str(frames[-1][0].f_globals.get("__name__")).partition(".")[0] in _OURS
    parts = [message if message and from_us else f"{type(error).__name__}: {message}".removesuffix(": ")]
    parts += [note for note in getattr(error, "__notes__", ()) if "\n" not in note]  # Not a worker's traceback.
    if place := _users_place(error.__cause__ or error):
        parts.append(f"({place})")
    return " ".join(" ".join(parts).split())


def _users_place(error: BaseException) -> str | None:
    """Return the last line of the traceback that is in a file of the user's, below the current directory."""
    place = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        installed = "site-packages" in path.parts or str(frame.f_globals.get("__name__")).partition(".")[0] in _OURS
        if path.is_relative_to(Path.cwd()) and not installed and not path.is_relative_to(sys.base_prefix):
            place = f"{path.relative_to(Path.cwd())}:{line}"
    return place


@contextlib.contextmanager
def reserved_stdout(restore: bool) -> Iterator[Callable[[str], None]]:
    """Redirect stdout to stderr, also for C code and child processes. Yield a function that writes to real stdout."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)

    def write(text: str) -> None:
        # A reader such as `head` may have closed the pipe.
        with contextlib.suppress(BrokenPipeError), open(real, "w", encoding="utf-8", closefd=False) as stream:
            stream.write(f"{text}\n" if text else "")

    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield write
    finally:
        if restore:
            os.dup2(real, 1)
        os.close(real)
