"""Orders steps into passes over the batch, and decides where each array is kept.

A pass takes one tile of envs, as many as a vector has lanes, through all of its steps before it starts on the next.
A step that reads across envs has to wait for the end of the pass. If each env touches only its own part of an array,
the array is kept tile by tile. If one pass alone uses it, it is scratch, which has room for just one tile and so stays
in the first-level cache.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from marl_envs.tracing.cpu.loops import Accumulate, Array, Eager, Load, Outer, Product, Routine, Step, Tiled, terms
from marl_envs.tracing.graph import leaves


class Pass(NamedTuple):
    before: list[Step]
    """The steps that are not tiled, and are taken first."""
    tiled: list[Tiled]


class Schedule(NamedTuple):
    passes: list[Pass]
    only_if: Mapping[Step, Load]
    scratch: dict[Array, int]
    """Where each array is in the scratch memory. Places and sizes count vectors of 4-byte lanes."""
    scratch_size: int
    """Matrix products use the memory after this."""
    by_tile: dict[Array, int]
    """The arrays that later passes read tile by tile, and the size of one tile of each."""
    whole: list[Array]
    """The other arrays, except for inputs and outputs."""


class _Access(NamedTuple):
    array: Array
    writes: bool
    own: bool  # Each env touches only its own part of the array.


def _is_tiled(step: Step, batch: int) -> bool:
    return isinstance(step, Tiled) and step.value.layout.shape[-1] == batch


def _accesses(step: Step, batch: int, flags: list[Load]) -> list[_Access]:
    def access(load: Load, writes: bool = False) -> _Access:
        *others, across = (
            stride * (size > 1) for stride, size in zip(load.layout.stride(), load.layout.shape, strict=True)
        )
        strides = load.layout.storage_offset(), *others, load.step if load.offsets else 0
        apart = not any(each % batch for each in strides) and (across == 1 or batch == 1)
        return _Access(load.array, writes, apart and _is_tiled(step, batch))

    def shared(reads: Iterable[Load], *writes: Load | None) -> list[_Access]:
        return [_Access(load.array, load in writes, False) for load in (*reads, *writes) if load]

    if isinstance(step, Eager):
        return shared(leaves((step.args, step.kwargs, flags), Load), *step.targets)
    if isinstance(step, Routine):
        return shared([*step.operands, *flags], step.target)
    values = [step.value, step.left] if isinstance(step, Outer) else [step.value]
    reads = [access(term) for value in (*values, *flags) for term in terms(value) if isinstance(term, Load)]
    if isinstance(step, Accumulate | Outer):
        return [*reads, _Access(step.target.array, False, False), *shared((), step.target)]
    return [*reads, *shared([step.weights] if isinstance(step, Product) else ()), access(step.target, writes=True)]


def _numbers(accesses: dict[Step, list[_Access]], batch: int) -> dict[Step, int]:
    """Return the number of each step's pass.

    A step that a later pass waits for is taken as late as possible, so that its result can be scratch. Any other step
    is taken as soon as possible, so that its operands can be.
    """
    # For each step, the steps that it waits for, and whether it has to wait until their pass has ended.
    waits: dict[Step, dict[Step, bool]] = {step: {} for step in accesses}
    writers: defaultdict[Array, list[tuple[Step, bool]]] = defaultdict(list)
    for step, each in accesses.items():
        for array, writes, own in each:
            for writer, its_own in () if writes else writers[array]:
                waits[step][writer] = waits[step].get(writer) or (_is_tiled(writer, batch) and not (own and its_own))
            writers[array] += [(step, own)] * writes

    def soonest(bounds: dict[Step, int]) -> dict[Step, int]:
        numbers: dict[Step, int] = {}
        for step, earlier in waits.items():
            numbers[step] = max([bounds.get(step, 0), *(numbers[writer] + gap for writer, gap in earlier.items())])
        return numbers

    first, latest = soonest({}), dict[Step, int]()
    for step in reversed(waits):
        if not _is_tiled(step, batch):
            latest[step] = first[step]
        for writer, gap in waits[step].items() if step in latest else ():
            latest[writer] = min(latest.get(writer, latest[step]), latest[step] - gap)
    return soonest(latest)


def schedule(steps: Sequence[Step], only_if: Mapping[Step, Load], outside: Collection[Array], batch: int) -> Schedule:
    """Put each step into a pass. The arrays in `outside` are the inputs and outputs."""
    passes: defaultdict[int, Pass] = defaultdict(lambda: Pass([], []))
    accesses = {step: _accesses(step, batch, [only_if[step]] if step in only_if else []) for step in steps}
    users: defaultdict[Array, set[int | None]] = defaultdict(set)
    for step, number in _numbers(accesses, batch).items():
        passes[number][_is_tiled(step, batch)].append(step)  # type: ignore[arg-type]
        for array, _, own in accesses[step]:
            users[array].add(number if own else None)
    local = {array for array, used in users.items() if len(used) == 1 and None not in used and array not in outside}
    ordered = [passes[number] for number in sorted(passes)]
    lives = [[array for array, *_ in accesses[step] if array in local] for each in ordered for step in each.tiled]
    others = [array for array in users if array not in local and array not in outside]
    by_tile = {array: _vectors(array, batch) for array in others if None not in users[array]}
    whole = [array for array in others if array not in by_tile]
    return Schedule(ordered, only_if, *_place(lives, batch), by_tile, whole)


def _vectors(array: Array, batch: int) -> int:
    return array.size // batch * (2 if array.dtype.itemsize == 8 else 1)


def _place(lives: list[list[Array]], batch: int) -> tuple[dict[Array, int], int]:
    """Give each array a place in the scratch memory. After its last use, an array of the same size reuses the place."""
    size = functools.partial(_vectors, batch=batch)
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
