"""Completing an env's flags, and carrying each end down and up the levels."""

import numpy as np

from marl_envs.episodes.levels import Level, Levels
from marl_envs.leaves import Key

Flags = dict[Key, np.ndarray]
"""Bool arrays `[*level, 1]` by full key. Nothing here changes one in place, so they may be shared."""


def no_flags(levels: Levels) -> Flags:
    """Return every flag and `is_init` of every level, all False."""
    return {key: np.zeros(level.shape, bool) for level in levels.values() for key in (*level.flags, level.is_init)}


def settle(levels: Levels, before: Flags, raised: Flags, so_far: Flags | None = None) -> Flags:
    """Return the flags after a step.

    `before` holds all flags as the step began, and `raised` those that levels set for themselves in it. A wrapper
    that adds ends of its own gives the wrapped env's result as `so_far`: those ends have travelled already.
    """
    after = dict(before if so_far is None else so_far)
    running = {key: ~before[level.done] for key, level in levels.items()}
    causes: dict[Key, list[np.ndarray | None]] = {}
    for key, level in levels.items():
        causes[key] = own = _own_causes(level, raised)
        for which, flag in enumerate((level.terminated, level.truncated)):
            above = None if level.parent is None else causes[level.parent][which]
            cause = _either(own[which], None if above is None else level.spread(above))
            if cause is not None:
                own[which] = cause = cause & running[key]
                after[flag] = after[flag] | cause
        for flag in level.other_flags:
            if flag in raised:
                after[flag] = after[flag] | (raised[flag] & running[key])
    for level in reversed(levels.values()):
        if level.ends_with_children:
            _end_with_children(level, levels, running, after)
        after[level.done] = after[level.terminated] | after[level.truncated]
    return after


def restarted(levels: Levels, flags: Flags, masks: dict[Key, np.ndarray]) -> Flags:
    """Clear the flags, and set `is_init`, under the effective mask of each level."""
    after = dict(flags)
    for key, level in levels.items():
        kept = ~masks[key]
        for flag in level.flags:
            after[flag] = flags[flag] & kept
        after[level.is_init] = flags[level.is_init] | masks[key]
    return after


def brought_back(levels: Levels, flags: Flags, masks: dict[Key, np.ndarray]) -> Flags:
    """Restart the entries that their game brought back. A team that had ended goes on, without a restart."""
    after = restarted(levels, flags, masks)
    for level in reversed(levels.values()):
        for child in level.children:
            still_ended = ~level.any_below(~after[levels[child].done])
            after |= {flag: after[flag] & still_ended for flag in level.flags}
    return after


def _own_causes(level: Level, raised: Flags) -> list[np.ndarray | None]:
    """Return where a level terminated, and was truncated, by its own flags; None for nowhere."""
    terminated, truncated, done = raised.get(level.terminated), raised.get(level.truncated), raised.get(level.done)
    for flag in level.other_flags:
        terminated = _either(terminated, raised.get(flag))
    if done is not None:
        explained = _either(terminated, truncated)
        unexplained = done if explained is None else done & ~explained
        if "terminated" in level.declared and "truncated" not in level.declared:
            truncated = _either(truncated, unexplained)
        else:
            terminated = _either(terminated, unexplained)
    return [cause if cause is not None and np.count_nonzero(cause) else None for cause in (terminated, truncated)]


def _end_with_children(level: Level, levels: Levels, running: dict[Key, np.ndarray], after: Flags) -> None:
    children = [levels[key] for key in level.children]
    emptied = running[level.key]
    for child in children:
        emptied = emptied & ~level.any_below(~after[child.done])
    if not np.count_nonzero(emptied):
        return
    cut = np.zeros(level.shape, bool)
    for child in children:
        cut |= level.any_below(running[child.key] & after[child.truncated] & ~after[child.terminated])
    after[level.truncated] = after[level.truncated] | (emptied & cut)
    after[level.terminated] = after[level.terminated] | (emptied & ~cut)


def _either(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return second if first is None else first
    return first | second
