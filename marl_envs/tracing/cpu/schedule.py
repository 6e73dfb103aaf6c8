"""Orders steps into passes over the batch, and finds the arrays that never have to leave the first-level cache.

A pass takes one tile of envs, as many as a vector has lanes, through all of its steps before it starts on the next tile.
A step that reads across envs has to wait for the pass's end. An array that one pass alone uses, and each env only its own
part of it, is scratch: it has room for one tile.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from marl_envs.tracing.cpu.loops import Array, Eager, Load, Loop, Product, Routine, Step, terms
from marl_envs.tracing.graph import leaves


class Pass(NamedTuple):
    before: list[Step]
    """The steps that are not tiled, and are taken first."""
    tiled: list[Loop | Product]


class Schedule(NamedTuple):
    passes: list[Pass]
    scratch: dict[Array, int]
    """Where each array is in the scratch memory. Places and sizes count vectors of 4-byte lanes."""
    scratch_size: int
    """`Product`s use the memory after this."""
    whole: list[Array]
    """The other arrays, but for inputs and outputs."""


class _Access(NamedTuple):
    array: Array
    writes: bool
    own: bool  # each env touches only what is its own


def _is_tiled(step: Step, batch: int) -> bool:
    return isinstance(step, Loop | Product) and step.target.layout.shape[-1] == batch


def _accesses(step: Step, batch: int) -> Iterator[_Access]:
    if isinstance(step, Eager):
        yield from (_Access(load.array, False, False) for load in leaves((step.args, step.kwargs), Load))
        yield from (_Access(load.array, True, False) for load in step.targets if load)
    elif isinstance(step, Routine):
        yield from (_Access(load.array, load is step.target, False) for load in (*step.operands, step.target))
    else:
        if isinstance(step, Product):
            yield _Access(step.weights.array, False, False)
        for load in (each for each in (*terms(step.value), step.target) if isinstance(each, Load)):
            *others, across = load.layout.stride()
            starts = (load.layout.storage_offset(), *(s for s, n in zip(others, load.layout.shape, strict=False) if n > 1))
            own = _is_tiled(step, batch) and across == 1 and not load.offsets and not any(s % batch for s in starts)
            yield _Access(load.array, load is step.target, own)


def schedule(steps: Sequence[Step], outside: Collection[Array], batch: int) -> Schedule:
    """Put each step into the first pass that it can be in. The arrays `outside` are the caller's."""
    passes: defaultdict[int, Pass] = defaultdict(lambda: Pass([], []))
    accesses = {step: list(_accesses(step, batch)) for step in steps}
    ready: defaultdict[Array, list[int]] = defaultdict(lambda: [0, 0])  # the first pass for any read, and for an own one
    users: defaultdict[Array, set[int | None]] = defaultdict(set)
    for step, each in accesses.items():
        tiled = _is_tiled(step, batch)
        number = max((ready[array][own] for array, writes, own in each if not writes), default=0)
        passes[number][tiled].append(step)  # type: ignore[arg-type]
        for array, writes, own in each:
            users[array].add(number if own else None)
            if writes:
                ready[array] = [max(ready[array][0], number + tiled), max(ready[array][1], number + (tiled and not own))]
    local = {array for array, used in users.items() if len(used) == 1 and None not in used and array not in outside}
    ordered = [passes[number] for number in sorted(passes)]
    lives = [[access.array for access in accesses[step] if access.array in local] for each in ordered for step in each.tiled]
    whole = [array for array in users if array not in local and array not in outside]
    return Schedule(ordered, *_place(lives, batch), whole)


def _place(lives: list[list[Array]], batch: int) -> tuple[dict[Array, int], int]:
    """Give each array a place, which one of the same size takes over after the last step that names it."""

    def size(array: Array) -> int:
        return array.size // batch * (2 if array.dtype.itemsize == 8 else 1)

    last = {array: time for time, arrays in enumerate(lives) for array in arrays}
    places, free, end = dict[Array, int](), defaultdict[int, list[int]](list), 0
    for time, arrays in enumerate(lives):
        for array in (array for array in arrays if array not in places):
            if not free[size(array)]:
                free[size(array)].append(end)
                end += size(array)
            places[array] = free[size(array)].pop()
        for array in dict.fromkeys(arrays):
            if last[array] == time:
                free[size(array)].append(places[array])
    return places, end
