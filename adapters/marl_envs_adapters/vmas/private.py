"""The one place that touches VMAS's private API.

VMAS wraps its public calls in a decorator that swaps one process-wide random state in, and does not swap it out after
an exception. We call the functions beneath that decorator, under a `ScenarioRng` of our own.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from marl_envs_adapters.vmas import quirks

Sim = Any  # vmas.simulator.environment.Environment, which is not imported until it is asked for

TESTED_VERSIONS = ("1.5.2",)
RESET_OPTIONS = "reset_world_options"  # the attribute of the simulator in which we keep them
REMADE_EACH_STEP = ("entity_index_map", "forces_dict", "torques_dict")  # attributes of the world


def _bare(cls: type, name: str) -> Callable[..., Any]:
    return inspect.unwrap(getattr(cls, name))


def _nothing(**_: object) -> None:
    return None


def build(
    scenario: Any,
    num_envs: int,
    options: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    first_reset: Callable[[Sim], None] | None = None,
) -> Sim:
    """Build a simulator, drawing from the global generators as they stand. `first_reset` stands in for `reset`."""
    from vmas.simulator.environment import Environment

    sim, options = Environment.__new__(Environment), options or {}

    def in_constructor(seed: None) -> Any:
        del sim._reset
        # The constructor sets these only later, and a step needs them.
        sim.multidiscrete_actions = options.get("multidiscrete_actions", False)
        sim.steps = torch.zeros(num_envs, device=sim.device)
        set_reset_options(sim, reset_options or {})
        (first_reset or reset)(sim)
        results = sim._get_from_scenario(get_observations=True, get_infos=False, get_rewards=False, get_dones=False)
        return results[0]

    sim._reset = in_constructor
    _bare(Environment, "__init__")(sim, scenario, num_envs=num_envs, seed=None, **options)
    return sim


def reset_options(sim: Sim) -> dict[str, Any]:
    """Return the keywords that each reset hands to the scenario's `reset_world_at`."""
    return dict(vars(sim).get(RESET_OPTIONS, {}))


def set_reset_options(sim: Sim, options: Mapping[str, Any]) -> None:
    """Keep `options` on the simulator, where a change shows like that of any other setting."""
    held = vars(sim).get(RESET_OPTIONS, {})
    if held.keys() != options.keys() or any(held[name] is not value for name, value in options.items()):
        sim.__dict__.pop(RESET_OPTIONS, None)
        if options:
            setattr(sim, RESET_OPTIONS, dict(options))


def advance(sim: Sim, actions: list[Tensor], eliminated: Mapping[str, Tensor] | None = None) -> None:
    """Apply each agent's `[B, size]` action and step the physics, without asking the scenario for any results.

    `eliminated` holds a `[B, 1]` mask by agent name. Under it, that agent's action is replaced by zero.
    """

    def set_action(action: Tensor, agent: Any) -> None:
        out = (eliminated or {})[agent.name]
        type(sim)._set_action(sim, action.masked_fill(out, 0), agent)
        # A zero may still become a force or a message: through noise, or as the first of some discrete choices.
        agent.action.u = agent.action.u.masked_fill(out, 0)
        if sim.world.dim_c > 0 and not agent.silent:
            agent.action.c = agent.action.c.masked_fill(out, 0)

    sim._get_from_scenario = _nothing
    if eliminated:
        sim._set_action = set_action
    try:
        _bare(type(sim), "step")(sim, actions)
    finally:
        del sim._get_from_scenario
        if eliminated:
            del sim._set_action


def reset(sim: Sim, index: int | None = None) -> None:
    """Reset one env, or the whole batch, without computing observations."""
    quirks.clear_last_episode(sim.scenario, index)
    with _passing(sim.scenario, reset_options(sim)):
        if index is None:
            sim._reset(return_observations=False)
        else:
            sim._reset_at(index, return_observations=False)


@contextlib.contextmanager
def _passing(scenario: Any, options: dict[str, Any]) -> Iterator[None]:
    """Make VMAS's call of `reset_world_at`, which passes the index alone, pass `options` too."""
    if not options:
        yield
        return
    own = vars(scenario).get("reset_world_at")
    scenario.reset_world_at = functools.partial(scenario.reset_world_at, **options)
    try:
        yield
    finally:
        del scenario.reset_world_at
        if own is not None:
            scenario.reset_world_at = own


def render(sim: Sim, index: int) -> Any:
    """Draw one env as an RGB array."""
    return _bare(type(sim), "render")(sim, mode="rgb_array", env_index=index)


def holds_rows(owner: Any) -> bool:
    """Return whether `owner` is one of VMAS's records of a body's state or action, which have a row for each env."""
    from vmas.simulator.core import Action, EntityState

    return isinstance(owner, EntityState | Action)
