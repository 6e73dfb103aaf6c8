"""What the tracer is told about the simulator library that runs the user's code."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from marl_envs.objects.code import library_kind


def _never(*_: Any) -> bool:
    return False


@dataclass(frozen=True)
class Engine:
    """Describes a simulator library. The defaults suit a step that uses none."""

    packages: tuple[str, ...] = ()  # The prefixes of its modules' names.
    foreseen: tuple[str, ...] = ()  # Modules whose functions a later step may call, though no traced step has.
    unread: frozenset[str] = frozenset()  # Attributes that play no part in a step.
    constants: tuple[type, ...] = ()  # Classes whose instances are compared by identity, and not looked into.
    rebuilds_tuples: bool = False  # Whether a step may replace a tensor in a tuple, which costs a new guard.
    is_precheck: Callable[[Any, FrameType], bool] = _never  # Whether a torch call only decides to skip idle work.
    starts_stage: Callable[[FrameType], bool] = _never  # Whether a call is repeated work, to be compiled once.

    def is_user_code(self, module: str) -> bool:
        """Return whether a module is the user's, rather than the engine's, Python's or torch's."""
        nameless = not module  # VMAS loads a scenario's file as a module with no name.
        return nameless or (library_kind(module) != "core" and not module.startswith(self.packages))
