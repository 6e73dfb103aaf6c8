"""Completing what an env's hooks return, as functions from one `EpisodeState` to the next.

They apply the episode rules, and add the flags and masks to the leaves. A step on which nothing ends skips the rules.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs.envs.flat_specs import FlatSpecs, zeros
from marl_envs.episodes import rules
from marl_envs.episodes.arrays import Array, Flags, Masks, as_tensor, is_set, may_be_set, pick, surely_full
from marl_envs.episodes.levels import name_entry
from marl_envs.episodes.state import EpisodeState, new_version
from marl_envs.leaves import CPU, Key, Leaves, public_key, to_host, where
from marl_envs.transfer import moved


class Outcome(NamedTuple):
    """All that a step or a reset returns, and the state after it."""

    leaves: Leaves
    state: EpisodeState


def initial_state(specs: FlatSpecs) -> EpisodeState:
    """Return the state of an env that was never reset."""
    unstarted = np.ones(specs.root.shape, bool)
    return EpisodeState({}, specs.no_flags, specs.no_flags, specs.all_acting, False, unstarted, new_version())


def current_or_zeros(specs: FlatSpecs, state: EpisodeState) -> Leaves:
    return state.current or zeros(specs.current)


def read_signals(specs: FlatSpecs, state: EpisodeState, leaves: Leaves) -> Flags:
    """Return the flags and the groups' masks among `leaves`, as arrays of the state's kind. They may share memory."""
    signals = {key: leaves[key] for key in specs.signals if key in leaves}
    if not state.on_host:
        return signals
    return {key: to_host(value) for key, value in (signals if specs.device == CPU else moved(signals, CPU)).items()}


def due_masks(specs: FlatSpecs, state: EpisodeState) -> Masks | None:
    """Return the effective masks that restart what has ended, or None if nothing can restart."""
    if not state.any_flags:
        return None
    own = rules.own_masks(specs.levels, state.flags)
    return rules.effective_masks(specs.levels, own, state.flags) if any(map(may_be_set, own.values())) else None


def comebacks(specs: FlatSpecs, state: EpisodeState, signals: Flags) -> Masks | None:
    """Return the effective masks of the agents that the game revived in this step, or None if there are none."""
    back = {key: signals[level.is_init] for key, level in specs.levels.items() if key and level.is_init in signals}
    return rules.effective_masks(specs.levels, back, state.flags) if any(map(may_be_set, back.values())) else None


def opening_flags(specs: FlatSpecs, state: EpisodeState, back: Masks | None) -> Flags | None:
    """Return the flags that a step starts from, cleared for the revived agents in `back`; None if none is set."""
    levels, flags = specs.levels, None
    if state.any_flags and any(may_be_set(state.flags[level.done]) for level in levels.values()):
        flags = rules.open_step(levels, state.flags)
    return flags if back is None else rules.bring_back(levels, flags or specs.no_flags, back)


def complete_step(specs: FlatSpecs, state: EpisodeState, leaves: Leaves, signals: Flags) -> Outcome:
    """Complete a step that gave `signals`, and the observations and rewards in `leaves`, which are not copied."""
    raised = {key: flag for key, flag in signals.items() if key in specs.no_flags and may_be_set(flag)}
    opening = opening_flags(specs, state, comebacks(specs, state, raised) if raised else None)
    flags = before = opening or specs.no_flags
    if raised:
        flags = rules.settle(specs.levels, before, {key: raised[key] for key in raised if key in specs.declared_flags})
        for key, flag in raised.items():  # A hook may pass on undeclared flags that follow from the declared ones.
            if key not in specs.declared_flags and is_set(flag & ~flags[key]):
                raise KeyError(
                    f"_step set {public_key(key)!r}, which its done_spec does not declare. Declare it there."
                )
    return publish(specs, state, leaves, signals, flags, before, bool(raised or opening))


def add_ends(specs: FlatSpecs, outcome: Outcome, raised: Flags) -> Outcome:
    """Add the `raised` flags to a finished step, as a transform's time limit does."""
    state = outcome.state
    flags = rules.settle(specs.levels, state.flags_before, raised, state.flags)
    return publish(specs, state, outcome.leaves, state.acting, flags, state.flags_before)


def complete_reset(
    specs: FlatSpecs,
    state: EpisodeState,
    masks: Masks,
    outputs: Leaves,
    signals: Flags,
    whole: Collection[Key] = (),
    blame: Callable[[Array, int], str] = name_entry,
) -> Outcome:
    """Complete a reset under `masks`. Envs with no mask set keep what they had, and the `outputs` are copied.

    Args:
        whole: the keys of outputs that are right for the untouched envs too, and need no copy.
        blame: returns the name of the first marked env, for an error message.
    """
    for key, flag in signals.items():
        if key in specs.no_flags and key[-1] != "is_init" and is_set(ended := flag & masks[key[:-1]]):
            raise RuntimeError(
                f"{public_key(key)!r} is True right after a reset of {blame(ended, len(specs.batch_size))}. "
                "An episode needs at least one step: leave flags out of _reset, and set them in _step."
            )
    touched = rules.touched_envs(specs.levels, masks)
    keys = [key for key in specs.observations if key not in specs.all_acting]
    if surely_full(touched):
        leaves = {key: outputs[key] if key in whole else outputs[key].clone() for key in keys}
    else:
        old, overlay = current_or_zeros(specs, state), _overlay(touched, specs.device)
        leaves = {key: outputs[key] if key in whole else overlay(old[key], outputs[key]) for key in keys}
        signals = dict(signals)
        for group, key in specs.masks.items():
            fresh = specs.levels[group].spread(touched)[..., 0]
            signals[key] = pick(fresh, signals[key], state.acting[key]) if key in signals else state.acting[key] | fresh
    flags = rules.restart(specs.levels, state.flags, masks)
    return publish(specs, after_starting(state, masks), leaves, signals, flags, state.flags_before)


def after_starting(state: EpisodeState, masks: Masks) -> EpisodeState:
    """Return `state` with the envs under the root's mask marked as started."""
    return state if state.unstarted is None else state.with_started(state.started | masks[()])


def adopt(specs: FlatSpecs, state: EpisodeState, leaves: Leaves, reset: Masks | None = None) -> Outcome:
    """Build a runner's state from the finished `leaves` of its copies, after a step or a `reset`."""
    signals = read_signals(specs, state, leaves)
    any_flags = any(may_be_set(signals[key]) for key in specs.no_flags)
    flags = {key: signals[key].copy() for key in specs.no_flags} if any_flags else specs.no_flags
    if reset is None:
        before = opening_flags(specs, state, comebacks(specs, state, flags) if any_flags else None) or specs.no_flags
    else:
        before, state = state.flags_before, after_starting(state, reset)
    current, acting = (
        {key: leaves[key] for key in specs.current},
        {key: signals[key].copy() for key in specs.all_acting},
    )
    return Outcome(leaves, EpisodeState(current, flags, before, acting, any_flags, state.unstarted, new_version()))


def publish(
    specs: FlatSpecs,
    state: EpisodeState,
    leaves: Leaves,
    written: Flags,
    flags: Flags,
    before: Flags,
    any_flags: bool = True,
) -> Outcome:
    """Add `flags` and the agents' masks to `leaves`, and build the new state. `written` has the env's own masks."""
    acting: Flags = {}
    for group, key in specs.masks.items():
        if any_flags:
            alive = ~flags[specs.levels[group].done][..., 0]
            acting[key] = written[key] & alive if key in written else alive
        else:
            acting[key] = written[key].copy() if key in written else specs.all_acting[key]
    if not any_flags and specs.device == CPU and state.on_host:
        leaves = leaves | specs.clear_flags.get() | {key: torch.from_numpy(mask.copy()) for key, mask in acting.items()}
    elif type(flags[specs.root.done]) is np.ndarray:
        signals = {key: torch.from_numpy(array.copy()) for key, array in (flags | acting).items()}
        leaves = leaves | (signals if specs.device == CPU else moved(signals, specs.device))
    else:
        leaves = leaves | flags | acting
    for key in specs.action_masks.values():
        if (mask := specs.masks.get(specs.level_of[key])) is not None and not surely_full(acting[mask]):
            level, legal = specs.levels[specs.level_of[key]], leaves[key]
            leaves[key] = where(leaves[mask][..., None], legal, legal.new_ones(()))
            # A value is bootstrapped from a truncated agent's observation, so its legal actions still matter.
            if any_flags and may_be_set(flags[level.truncated]):
                cut = leaves[level.truncated] & ~leaves[level.terminated]
                leaves[key] = where(_with_a_legal_action(cut, legal, specs.choices.get(key)), legal, leaves[key])
    current = {key: leaves[key] for key in specs.current}
    return Outcome(leaves, EpisodeState(current, flags, before, acting, any_flags, state.unstarted, new_version()))


def _with_a_legal_action(agents: Tensor, legal: Tensor, choices: list[slice] | None) -> Tensor:
    """Return those `agents` (`[*B, n, 1]`) whose action mask allows something, in each of any `choices`."""
    for span in choices or [slice(None)]:
        allowed = legal[..., span].bool().reshape(*agents.shape[:-1], -1)
        agents = agents & allowed.any(-1, keepdim=True)
    return agents


def _overlay(touched: Array, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function that lays the `touched` envs' rows of a new leaf over a copy of the old one."""
    mask = as_tensor(touched, device)
    # On the CPU, copying rows with NumPy takes a fraction of the time of `torch.where`.
    rows = np.nonzero(touched[..., 0]) if type(touched) is np.ndarray and device == CPU else None

    def overlay(old: Tensor, new: Tensor) -> Tensor:
        if rows is None or old.requires_grad or new.requires_grad or old.dtype is torch.bfloat16:
            return where(mask, new, old)
        merged = old.numpy().copy()
        merged[rows] = new.numpy()[rows]
        return torch.from_numpy(merged)

    return overlay
