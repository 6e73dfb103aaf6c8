"""Turns off VMAS's collision pre-check in one simulator, so that its eager step can be compared with a compiled one."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from marl_envs_adapters.vmas.compiled import VMAS


class _NoPrecheck(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return True if VMAS.is_precheck(func, sys._getframe(1)) else func(*args, **kwargs or {})


@contextlib.contextmanager
def without_precheck(sim: Any) -> Iterator[None]:
    """Make this one simulator treat every pair that can collide as near, as the compiled step does.

    VMAS skips a pair of entities unless their bounding circles overlap in some env of the batch.
    """
    original = sim.world.collides

    @functools.wraps(original)
    def collides(a: Any, b: Any) -> Any:
        with _NoPrecheck():
            return original(a, b)

    sim.world.collides = collides
    try:
        yield
    finally:
        del sim.world.collides
