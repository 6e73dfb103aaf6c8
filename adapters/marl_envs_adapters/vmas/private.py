"""The one place that touches VMAS's private API.

VMAS wraps its public calls in a decorator that swaps in one random state for the whole process, and that does not swap
it out after an exception. We call the functions beneath that decorator, under a `ScenarioRng` of our own.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from marl_envs_adapters.vmas import quirks

Sim = Any  # This is VMAS's `Environment`, which is not imported until it is needed.

TESTED_VERSIONS = ("1.5.2",)
RESET_OPTIONS = "reset_world_options"  # We keep the reset options in this attribute of the simulator.
# These attributes of the world are constant, or are made anew on each step.
NOT_CARRIED_OVER = ("_collidable_pairs", "entity_index_map", "forces_dict", "torques_dict")
RESET_HOOKS = ("env_reset_world_at", "observation", "info")
STEP_HOOKS = ("env_process_action", "pre_step", "step", "post_step", "reward", "done", "agent_done", *RESET_HOOKS[1:])


def in_simulator(module: object) -> bool:
    """Return whether a module is part of VMAS's simulator, rather than a scenario."""
    return f"{module}.".startswith("vmas.simulator.")


def _bare(cls: type, name: str) -> Callable[..., Any]:
    return inspect.unwrap(getattr(cls, name))


@contextlib.contextmanager
def overridden(owner: Any, name: str, method: Callable[..., Any] | None) -> Iterator[None]:
    """Give the env's own simulator or scenario object another method for a while. None leaves the method as it is."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    if method is not None:
        vars(owner)[name] = method
    try:
        yield
    finally:
        if method is not None:
            del vars(owner)[name]
            vars(owner).update(own)


def build(
    scenario: Any,
    num_envs: int,
    options: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    first_reset: Callable[[Sim], None] | None = None,
) -> Sim:
    """Build a simulator, drawing from the global generators. `first_reset` replaces the constructor's reset."""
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
    """Keep `options` on the simulator, so that a change to them is noticed like a change to any other setting."""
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

    zeroing = set_action if eliminated else None
    with overridden(sim, "_get_from_scenario", lambda **_: None), overridden(sim, "_set_action", zeroing):
        _bare(type(sim), "step")(sim, actions)


def reset(sim: Sim, index: int | None = None) -> None:
    """Reset one env, or the whole batch, without computing observations."""
    quirks.clear_last_episode(sim.scenario, index)
    # VMAS passes only the index to `reset_world_at`, so any options are bound beforehand.
    bound = functools.partial(sim.scenario.reset_world_at, **options) if (options := reset_options(sim)) else None
    with overridden(sim.scenario, "reset_world_at", bound):
        if index is None:
            sim._reset(return_observations=False)
        else:
            sim._reset_at(index, return_observations=False)


def reset_first_env(sim: Sim) -> bool:
    """Reset env 0 and return True. If the scenario's reset of one env raises, reset the whole batch instead."""
    try:
        reset(sim, 0)
    except Exception:
        reset(sim)
        return False
    return True


def render(sim: Sim, index: int) -> Any:
    """Draw one env as an RGB array."""
    return _bare(type(sim), "render")(sim, mode="rgb_array", env_index=index)


def holds_rows(owner: Any) -> bool:
    """Return whether `owner` is one of VMAS's records of a body's state or action, which have a row for each env."""
    from vmas.simulator.core import Action, EntityState

    return isinstance(owner, EntityState | Action)
