"""The `marl-envs` command. Only the module of the command that runs imports torch, so that `--help` is instant."""

import json
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module

from marl_envs.cli.arguments import UsageError, parse
from marl_envs.cli.output import CommandError, one_line, reserved_stdout, say

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status: 0, 1 for a failure, 2 for bad usage, 130 after Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = parse(words)
    except UsageError as error:
        say("error", str(error))
        if "--json" in words:
            print(json.dumps({"error": str(error)}))
        return 2
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Otherwise SDL prints an error about the display.
    # When this runs as a command, stdout is never restored, because a simulator may also print at exit.
    with reserved_stdout(restore=argv is not None) as write, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say("warning", str(message))
        try:
            result, text = import_module(f"{__name__}.{args.module}").run(args)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if args.traceback:
                traceback.print_exc()
            say("error", line := one_line(error))
            if args.json:
                write(json.dumps({"error": line} | (error.details if isinstance(error, CommandError) else {})))
            return (
                error.status if isinstance(error, CommandError) else 130 if isinstance(error, KeyboardInterrupt) else 1
            )
        write(json.dumps(result, allow_nan=False) if args.json else text)
    return 0
