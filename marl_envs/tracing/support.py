"""What the fused collector needs from the innermost env, beyond its hooks."""

import contextlib
from typing import Any

from torch import Tensor

from marl_envs.saving import State
from marl_envs.tracing.engine import Engine
from marl_envs.tracing.scope import Scope


class EnvSupport:
    """The defaults suit an env written in torch. An adapter returns its own from the env's `_trace_support()`."""

    engine = Engine()
    is_known = False
    """Whether a reset with no mask set is known to change nothing, and `rehearsal` is known to undo a step."""
    resetting: Tensor
    """In a traced step, the flag that says whether anything is reset."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def obstacle(self) -> str | None:
        """Return what rules out tracing this env, if anything."""
        return None

    def roots(self) -> list[Any]:
        """Return the objects from which all of the env's state and settings can be reached."""
        return [self.env]

    def prepare_resets(self, steps: int, episodes: float) -> int:
        """Get ready for `steps` steps in which about `episodes` end. Return for how many steps that has been done.

        0 means that resets cannot be part of the graph for now.
        """
        return steps

    def state_dict(self) -> State | None:
        """Return what `prepare_resets` has made ready and is not used yet, if anything."""
        return None

    def load_state_dict(self, state: State | None) -> None:
        """Go on from a `state_dict()`. None drops what was made ready."""

    def standing_by(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for one of the few eager steps that a fused run takes."""
        return contextlib.nullcontext()

    def rehearsal(self, scope: Scope) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the hooks are traced."""
        return contextlib.nullcontext()
