"""The one place that touches VMAS's private API.

VMAS wraps its public calls in a decorator that swaps one process-wide random state in, and does not swap it out after
an exception. We call the functions beneath that decorator, under a `Stream` of our own.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

Sim = Any  # vmas.simulator.environment.Environment, which is not imported until it is asked for

TESTED_VERSIONS = ("1.5.2",)
REMADE_EACH_STEP = ("entity_index_map", "forces_dict", "torques_dict")  # attributes of the world


def _bare(cls: type, name: str) -> Callable[..., Any]:
    return inspect.unwrap(getattr(cls, name))


def _nothing(**_: object) -> None:
    return None


def build(scenario: Any, num_envs: int, **options: Any) -> Sim:
    """Build a simulator, drawing from the global generators as they stand."""
    from vmas.simulator.environment import Environment

    sim = Environment.__new__(Environment)
    _bare(Environment, "__init__")(sim, scenario, num_envs=num_envs, seed=None, **options)
    return sim


def advance(sim: Sim, actions: list[Tensor]) -> None:
    """Apply each agent's `[B, size]` action and step the physics, without asking the scenario for any results."""
    sim._get_from_scenario = _nothing
    try:
        _bare(type(sim), "step")(sim, actions)
    finally:
        del sim._get_from_scenario


def reset(sim: Sim, index: int | None = None) -> None:
    """Reset one env, or the whole batch, without computing observations."""
    if index is None:
        sim._reset(return_observations=False)
    else:
        sim._reset_at(index, return_observations=False)


def render(sim: Sim, index: int) -> Any:
    """Draw one env as an RGB array."""
    return _bare(type(sim), "render")(sim, mode="rgb_array", env_index=index)


def holds_rows(owner: Any) -> bool:
    """Return whether `owner` is one of VMAS's records of a body's state or action, which have a row for each env."""
    from vmas.simulator.core import Action, EntityState

    return isinstance(owner, EntityState | Action)
