"""Why a step cannot be compiled, and the line of the scenario that is the cause."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

# Code of these packages is never the line to show: it does what the scenario asked for.
_MACHINERY = ("torch.", "numpy.", "tensordict.", "marl_envs.", "marl_envs_adapters.")


class Refusal(Exception):
    """The step does something that a graph cannot stand for. Its text reads on from "the step ..."."""

    def __init__(self, what: str, line: str | None = None) -> None:
        super().__init__(what)
        self.what = what
        self.line = current_line() if line is None else line

    def __str__(self) -> str:
        return f"{self.what} ({self.line})" if self.line else self.what


def module_of(namespace: Mapping[str, Any]) -> str:
    """Return the dotted name of the module with these globals, with a dot at its end."""
    return f"{namespace.get('__name__')}."


def is_scenario(module: str) -> bool:
    """Return whether a module is a scenario's or its author's, rather than VMAS's engine or a library."""
    library = module.partition(".")[0] in sys.stdlib_module_names and module != "__main__."
    return not (library or module.startswith((*_MACHINERY, "vmas.simulator.")))


def current_line() -> str | None:
    """Return `file:line` of the innermost scenario code that the step is running, or else of VMAS's own."""
    scenario = engine = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = module_of(frame.f_globals)
        if module == "marl_envs_adapters.vmas.stepping.":
            return scenario or engine
        if scenario is None and is_scenario(module):
            scenario = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        elif engine is None and module.startswith("vmas."):
            engine = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
