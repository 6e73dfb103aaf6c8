"""The rules of ends and resets, as pure functions from flags to flags.

They run on NumPy arrays and on tensors alike, and never branch on a value.
"""

from collections.abc import Iterable
from functools import reduce
from operator import or_

from marl_envs.episodes.arrays import Array, Flags, Masks, cleared, pick
from marl_envs.episodes.levels import Level, Levels


def settle(levels: Levels, before: Flags, raised: Flags, so_far: Flags | None = None) -> Flags:
    """Return the flags after a step. A level's end also ends its children, and a level ends when its children have.

    `before` holds every flag as it was when the step began. `raised` holds the flags that the step set, and a missing
    one counts as False. When a transform adds ends, `so_far` holds the flags that the env's own ends have produced.
    """
    after = dict(before if so_far is None else so_far)
    running = {key: ~before[level.done] for key, level in levels.items()}
    causes: Flags = {}
    for key, level in levels.items():
        for flag, own in _own_causes(level, raised).items():
            above = None if level.parent is None else causes.get((*level.parent, flag[-1]))
            if (cause := _any_of([own, None if above is None else level.spread(above)])) is not None:
                causes[flag] = cause & running[key]
                after[flag] = after[flag] | causes[flag]
        for flag in level.other_flags:
            if flag in raised:
                after[flag] = after[flag] | (raised[flag] & running[key])
    for key, level in reversed(levels.items()):
        if level.ends_with_children:
            emptied = running[key] & ~_any_of(level.any_below(~after[levels[child].done]) for child in level.children)
            cut = _children_were_cut(levels, level, running, after)
            after[level.truncated] = after[level.truncated] | (emptied & cut)
            after[level.terminated] = after[level.terminated] | (emptied & ~cut)
        after[level.done] = after[level.terminated] | after[level.truncated]
    return after


def relabel(levels: Levels, before: Flags, flags: Flags, written: Flags) -> Flags:
    """Apply a transform's swap of `terminated` and `truncated`, given in `written`, to the entries that just ended.

    No `done` flag is cleared. The levels above and below take the new cause, unless the transform relabelled them too.
    """
    after = dict(flags)
    ended = {key: flags[level.done] & ~before[level.done] for key, level in levels.items()}
    changed: Masks = {}

    def assign(level: Level, mask: Array, terminated: Array, truncated: Array) -> None:
        after[level.terminated] = pick(mask, terminated, after[level.terminated])
        after[level.truncated] = pick(mask, truncated, after[level.truncated])
        changed[level.key] = _any_of([mask, changed.get(level.key)])

    for key, level in levels.items():
        old = flags[level.terminated], flags[level.truncated]
        new: tuple[Array, Array] = written.get(level.terminated, old[0]), written.get(level.truncated, old[1])
        assign(level, ended[key] & ((old[0] & ~new[0]) | (old[1] & ~new[1])) & (new[0] | new[1]), *new)
        if level.parent is not None:
            parent, spread = levels[level.parent], level.spread
            differs = (old[0] ^ spread(flags[parent.terminated])) | (old[1] ^ spread(flags[parent.truncated]))
            follows = ended[key] & ~differs & spread(changed[parent.key] & ~parent.any_below(changed[key]))
            assign(level, follows, spread(after[parent.terminated]), spread(after[parent.truncated]))
    for key, level in reversed(levels.items()):
        if level.children:
            follows = ended[key] & ~changed[key] & _any_of(level.any_below(changed[child]) for child in level.children)
            if level.declared:  # A level with its own flags keeps its cause while any child still has that cause.
                follows &= ~_any_of(level.any_below(ended[child] & ~changed[child]) for child in level.children)
            cut = _children_were_cut(levels, level, ended, after)
            assign(level, follows, ~cut, cut)
    return after


def keep_earlier_ends(levels: Levels, earlier: Flags, flags: Flags) -> Flags:
    """Return `flags`, except that each entry that is done in `earlier` keeps its flags from there."""
    kept = {
        flag: pick(earlier[level.done], earlier[flag], flags[flag]) if flag in flags else earlier[flag]
        for level in levels.values()
        for flag in level.flags
    }
    return flags | kept


def open_step(levels: Levels, flags: Flags) -> Flags:
    """Return the flags that a step starts from: the done flags are kept, and every `is_init` is cleared."""
    return flags | {level.is_init: cleared(flags[level.is_init]) for level in levels.values()}


def restart(levels: Levels, flags: Flags, masks: Masks) -> Flags:
    """Clear the flags, and set `is_init`, under the effective mask of each level."""
    after = dict(flags)
    for key, level in levels.items():
        kept = ~masks[key]
        for flag in level.flags:
            after[flag] = flags[flag] & kept
        after[level.is_init] = flags[level.is_init] | masks[key]
    return after


def bring_back(levels: Levels, flags: Flags, masks: Masks) -> Flags:
    """Restart the agents that the game itself has revived. Their team is no longer done, but gets no `is_init`."""
    after = restart(levels, flags, masks)
    for level in reversed(levels.values()):
        if level.children:
            still_ended = ~_any_of(level.any_below(~after[levels[child].done]) for child in level.children)
            after |= {flag: after[flag] & still_ended for flag in level.flags}
    return after


def own_masks(levels: Levels, flags: Flags) -> Masks:
    """Return the `_reset` mask of the root and of each level that respawns, except under a team that stays done."""
    masks: Masks = {}
    stuck: Masks = {}
    for key, level in levels.items():
        done = flags[level.done]
        above = _spread(stuck[level.parent], done) if level.parent in stuck else None
        if level.respawns:
            masks[key] = done if above is None else done & ~above
        elif level.children:
            restarting = _any_of(_spread(masks[key[:depth]], done) for depth in range(len(key)) if key[:depth] in masks)
            above = _any_of([above, done & ~restarting])
        if above is not None:
            stuck[key] = above
    return masks


def effective_masks(levels: Levels, own: Masks, like: Flags) -> Masks:
    """Return each level's own mask ORed with its parent's. `like` decides between NumPy arrays and tensors."""
    masks: Masks = {}
    for key, level in levels.items():
        mask = own[key] if key in own else cleared(like[level.done])
        masks[key] = mask if level.parent is None else mask | level.spread(masks[level.parent])
    return masks


def starting(levels: Levels, flags: Flags) -> Masks:
    """Return each level's `is_init`, which marks the entries that were just reset, or revived by the game."""
    return {key: flags[level.is_init] for key, level in levels.items()}


def touched_envs(levels: Levels, masks: Masks) -> Array:
    """Return `[*B, 1]`: the envs in which any of the effective `masks` is set."""
    return _any_of(levels[()].any_below(masks[key]) for key, level in levels.items() if level.respawns)


def _own_causes(level: Level, raised: Flags) -> dict[tuple[str, ...], Array | None]:
    """Return a level's `terminated` and `truncated` as its own flags set them. None stands for all False."""
    terminated = _any_of(map(raised.get, (level.terminated, *level.other_flags)))
    truncated = raised.get(level.truncated)
    if (done := raised.get(level.done)) is not None:
        explained = _any_of([terminated, truncated])
        unexplained = done if explained is None else done & ~explained
        if "terminated" in level.declared and "truncated" not in level.declared:
            truncated = _any_of([truncated, unexplained])
        else:
            terminated = _any_of([terminated, unexplained])
    return {level.terminated: terminated, level.truncated: truncated}


def _children_were_cut(levels: Levels, level: Level, among: Masks, flags: Flags) -> Array:
    """Mark where a child of `level`, of those in `among`, is truncated and not terminated."""
    children = (levels[key] for key in level.children)
    return _any_of(
        level.any_below(among[each.key] & flags[each.truncated] & ~flags[each.terminated]) for each in children
    )


def _any_of(arrays: Iterable[Array | None]) -> Array:
    """Return the OR of the arrays that are given, or None if none is."""
    given = [array for array in arrays if array is not None]
    return reduce(or_, given) if given else None


def _spread(above: Array, like: Array) -> Array:
    return above.reshape(above.shape + (1,) * (like.ndim - above.ndim))
