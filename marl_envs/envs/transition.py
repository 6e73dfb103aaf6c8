"""The one step path. `env.step`, rollouts, collectors and evaluation all take it."""

from typing import NamedTuple

import torch

from marl_envs.envs.checks import check_action_masks, check_for_nan
from marl_envs.envs.flat_specs import LOST, FlatSpecs
from marl_envs.envs.mdp import forget
from marl_envs.envs.stepper import Stepper
from marl_envs.episodes.rules import starting
from marl_envs.leaves import CPU, Key, Leaves, where

ROOT_MASK: Key = ("mask",)
"""The `mask` of an env whose action is at the root. It is False on a step that was lost with its worker."""


class Transition(NamedTuple):
    """One step. Its leaves are shared with the env and the policy: copy them before the next."""

    now: Leaves
    """The observation that the policy acted on, with its actions."""
    results: Leaves
    """What goes under "next", apart from memory."""
    inputs: Leaves
    """The actions and other inputs, as the env got them."""
    has_lost_steps: bool
    """Whether the step was lost with a worker in some env. The masks in `now` are then False for that env."""


def take_step(stepper: Stepper, now: Leaves, reset: bool) -> Transition:
    """Validate the inputs in `now`, step, restart what ended if `reset` is set, and check the results."""
    inputs, acted_on = stepper.validate(now), stepper.state.current
    results = stepper.step_and_reset(inputs) if reset else stepper.step(inputs)
    stepper.run.steps += 1
    restarted = reset and stepper.state.current["done",] is not results["done",]
    check_results(stepper, results, *[stepper.state.current] * restarted)
    if stepper.traits.can_lose_steps and _any_lost(results):
        return Transition(*_without_lost_steps(stepper.specs, acted_on, now, results), inputs, has_lost_steps=True)
    return Transition(now, results, inputs, has_lost_steps=False)


def check_results(stepper: Stepper, *outputs: Leaves) -> None:
    """Raise for a NaN in `outputs`, or for an acting agent with no legal action. It runs after all transforms.

    On a GPU the error is deferred until the stepper's next `raise_pending`.
    """
    if stepper.env.run_type_checks:
        specs, state = stepper.specs, stepper.state
        for leaves in outputs:
            check_for_nan(specs, leaves, state.on_host, stepper.pending)
        check_action_masks(specs, state, stepper.pending)
        if specs.device == CPU:
            stepper.raise_pending()


def carried_memory(stepper: Stepper, memory: Leaves) -> Leaves:
    """Return a policy's `memory` with zeros for each entry that is at its first observation."""
    specs, state = stepper.specs, stepper.state
    return forget(specs, memory, starting(specs.levels, state.flags)) if state.any_flags and memory else memory


def _any_lost(results: Leaves) -> bool:
    if LOST not in results:
        raise KeyError("A transform has removed 'lost', with which restart=True marks a lost step. Keep that key.")
    return bool(results[LOST].any())


def _without_lost_steps(specs: FlatSpecs, acted_on: Leaves, now: Leaves, results: Leaves) -> tuple[Leaves, Leaves]:
    """Return the two sides of a step as if nothing had happened where it was lost.

    In those envs no agent acts, the rewards are zero, and the observations (counters and sums among them) stay as they
    were.
    """
    lost, now, results = results[LOST], acted_on | now, dict(results)

    def overlay(side: Leaves, key: Key, value: torch.Tensor | bool) -> None:
        old = side[key]
        side[key] = where(lost.to(old.device), torch.as_tensor(value, device=old.device).to(old.dtype), old)

    masks, action_masks = [*specs.masks.values()], [*specs.action_masks.values()]
    if ROOT_MASK in now and now[ROOT_MASK].shape == specs.batch_size and now[ROOT_MASK].dtype == torch.bool:
        masks.append(ROOT_MASK)
    for key in acted_on.keys() & specs.observations.keys() - {LOST, *masks, *action_masks}:
        overlay(results, key, acted_on[key])
    for key in specs.rewards:
        overlay(results, key, False)
    for key in masks:
        overlay(now, key, False)
    for key in action_masks:
        overlay(now, key, True)
    return now, results
