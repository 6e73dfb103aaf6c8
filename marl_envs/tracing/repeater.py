"""Runs a recurrence for many steps in fixed memory. Between steps nothing is allocated, or read from a GPU."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.tracing import cuda, internals, kernels
from marl_envs.tracing.cpu import Bound, zeros
from marl_envs.tracing.cpu.repeat import NativeLoop
from marl_envs.tracing.graph import Node, Stored
from marl_envs.tracing.graphs import plain_modes
from marl_envs.tracing.recurrence import Recurrence
from marl_envs.transfer import ALIGNMENT, Packing

# Rows are gathered, time first, before they go to the caller. On the CPU they should stay in the cache until then, and
# on a GPU each such run costs a wait.
_MOST_ROWS = {"cpu": (2**24, 128), "cuda": (2**30, 2048)}  # in bytes, and in steps


class Run(NamedTuple):
    """The outcome of `Repeater.run`."""

    steps: int
    rows: dict[Any, Tensor]
    """`[steps, ...]` for each key, until the next `run` or `load`."""
    missed: bool
    """Whether it stopped before a step that the graph cannot take. That step's random numbers are still to be drawn."""
    paused: bool
    """Whether it stopped after a step that asked for it."""


class Repeater:
    """Holds a recurrence's state, and steps it. Each step draws what the traced one did, in the same order.

    Building one checks the compiled code against the traced step. Build, `load` and `run` it under `plain_modes`.
    """

    def __init__(self, recurrence: Recurrence, library: kernels.Library, max_steps: int) -> None:
        self.recurrence, self._device = recurrence, recurrence.device
        state, row = (Packing(each.node for each in stored) for stored in (recurrence.cells, recurrence.row))
        most_bytes, most_steps = _MOST_ROWS[self._device.type]
        self.max_steps = max(1, min(max_steps, most_steps, most_bytes // row.size))
        on_cpu = self._device.type == "cpu"
        self._state, self._next, self._row, self._rows = (
            zeros(shape, torch.uint8) if on_cpu else torch.zeros(shape, dtype=torch.uint8, device=self._device)
            for shape in ([state.size], [state.size], [row.size], [self.max_steps, row.size])
        )
        self._cells = state.views(self._state)
        self._row_views = [row.views(self._rows), row.views(self._rows)]  # for each copy of the state to start from
        if on_cpu and self.max_steps == 1:  # The step's input outlasts such a run, so the row needs no copy of it.
            for views, cells in zip(self._row_views, (self._cells, state.views(self._next)), strict=True):
                for i, cell in recurrence.repeated.items():
                    views[i] = cells[cell].view(views[i].shape)
        self._columns = [list(map(Stored.plain, recurrence.row, views)) for views in self._row_views]
        self._outputs = [*state.views(self._next), *row.views(self._row)]
        self._missed, self._pause = row.views(self._row)[:2]

        drawn = {draw.node: draw.result.clone() for draw in recurrence.draws}
        by_stream = itertools.groupby(recurrence.draws, operator.attrgetter("stream"))
        self._draws = [(stream, [(draw, drawn[draw.node]) for draw in draws]) for stream, draws in by_stream]
        self._kernel = kernel = library.link(recurrence.parts)
        given = drawn | {stored.node: self._room(source, stored.node) for source, stored in recurrence.read.items()}
        self._inputs = [given[node] for node in kernel.inputs]
        self._edited = {source: given[recurrence.read[source].node] for source in recurrence.edits}
        self._cells_after = [list(map(Stored.plain, recurrence.cells, x)) for x in (self._outputs, self._cells)]
        self._loaded = [stored.plain(given[stored.node]) for stored in recurrence.read.values()]
        self._calls = kernel.bind(self._inputs, self._outputs)
        self._bound: tuple[list[Any], list[Any]] = [], []

        self.load(recurrence.examples)
        self._step: Callable[[], None] = self._compute
        if on_cpu:
            for source, cell in recurrence.carried.items():
                node = recurrence.read[source].node
                given[node] = self._outputs[cell].view(node.shape)
            self._turns = [
                (self._inputs, self._outputs[: len(self._cells)]),
                ([given[node] for node in kernel.inputs], self._cells),
            ]
        else:
            self._status = torch.zeros(3, dtype=torch.int64, device=self._device)
            self._step = self._compute_and_advance
            if torch.backends.cuda.is_built():
                self._step = cuda.captured(self._step, self._device)
            self._next.zero_()  # Then only a replay that works can pass the check.
        self.check(draws=False)
        self._native = self._native_loop([drawn[draw.node] for draw in recurrence.draws])

    @property
    def cells(self) -> list[Tensor]:
        """The cells after the last step that was taken, and then the edited sources."""
        return [*self._cells_after[1 - self._turn], *self._edited.values()]

    def _native_loop(self, targets: list[Tensor]) -> NativeLoop | None:
        """Return a loop in C++, if the step needs nothing from torch, and that loop draws just what torch draws."""
        recurrence, draws = self.recurrence, self.recurrence.draws
        generated = all(isinstance(call, Bound) and call.in_c() for call in self._calls)
        if not (generated and all(draw.uniform and draw.device.type == "cpu" for draw in draws)):
            return None
        loop = NativeLoop(list(zip(recurrence.generator_numbers(), targets, (x.uniform for x in draws), strict=True)))
        start, loop.states = recurrence.generator_states(), recurrence.generator_states()
        try:
            self._draw()
            expected = [*map(Tensor.clone, targets), *recurrence.generator_states()]
        finally:
            recurrence.generator_states(start)
        return loop if loop.draw() and all(map(torch.equal, [*targets, *loop.states], expected)) else None

    def check(self, draws: bool = True) -> None:
        """Take a step from the recurrence's `examples`, and refuse the graph if the eager step gave other results."""
        with plain_modes(self._device):
            self.load(self.recurrence.examples)
            if draws:
                self._draw()
            self._step()
            self.load(self.recurrence.examples)
            self.recurrence.verify(self._outputs, self._inputs)

    def _room(self, source: int, node: Node) -> Tensor:
        if (cell := self.recurrence.carried.get(source)) is not None:
            return self._cells[cell].view(node.shape)
        return torch.empty(node.shape, dtype=node.dtype, device=self._device)

    def load(self, sources: Any) -> None:
        """Start from `sources`, which are indexed by their numbers."""
        copy = internals.copy_each if self._device.type == "cpu" else cuda.copy_all
        copy(self._loaded, [sources[i] for i in self.recurrence.read])
        self._turn = 0  # Which copy of the state the next step reads. On a GPU it is always the first.

    def run(self, steps: int) -> Run:
        """Take up to `steps` steps, and no more than `max_steps`."""
        steps, whole = min(steps, self.max_steps), self._columns[self._turn]
        start = self.recurrence.generator_states()
        try:
            on_cpu = self._device.type == "cpu"
            done, drawn, missed, paused = self._run_here(steps, start) if on_cpu else self._run_on_device(steps)
        except BaseException:
            self.recurrence.generator_states(start)
            raise
        if drawn != done:
            self.recurrence.generator_states(start)
            for _ in range(done):
                self._draw()
            for draw, cell in self.recurrence.advanced if done else ():
                draw.advance(self.cells[cell])
        columns = whole if done == self.max_steps else [column[:done] for column in whole]
        return Run(done, {key: columns[i] for key, i in self.recurrence.columns.items()}, missed, paused)

    def _run_here(self, steps: int, states: list[Tensor]) -> tuple[int, int, bool, bool]:
        """Run on the CPU. Steps take turns to write the two copies of the state, and each writes its own row."""
        native, turn, bound = self._native, self._turn, self._bound[self._turn]
        for time in range(len(bound), steps):
            inputs, cells = self._turns[(turn + time) % 2]
            bound.append(self._kernel.bind(inputs, [*cells, *(rows[time] for rows in self._row_views[turn])]))
            if native:
                native.calls[turn].extend(number for call in bound[time] for number in call.in_c())
        if native:
            native.states = list(map(Tensor.clone, states))
        rows, made, missed, paused = self._rows.numpy(), 0, False, False
        while made < steps and not (missed or paused):
            if native:
                made = native.run(self._rows, turn, made, made + 1 if self._edited else steps, len(self._calls))
            else:
                made, missed = made + 1, not self._step_in_python(bound[made])
            missed = missed or bool(rows[made - 1, 0])
            paused = not missed and bool(rows[made - 1, ALIGNMENT])
            after = self._cells_after[(turn + made - 1) % 2]
            for source, tensor in () if missed else self._edited.items():
                self.recurrence.edited(source, tensor, after)
            for draw, cell in () if missed else self.recurrence.advanced:
                draw.advance(after[cell])
        if native:
            if not all(map(torch.equal, states, self.recurrence.generator_states())):
                self._native = None  # Another thread draws from a generator, and only torch can share it.
            self.recurrence.generator_states(native.states)
        self._turn = (turn + made - missed) % 2
        return made - missed, made, missed, paused

    def _step_in_python(self, calls: list[Any]) -> bool:
        self._draw()
        try:
            for call in calls:
                call()
        except (RuntimeError, IndexError):  # The eager step raises the usual error, as for a division by zero.
            return False
        return True

    def _run_on_device(self, steps: int) -> tuple[int, int, bool, bool]:
        self._status.zero_()
        for row in self._rows[:steps].unbind():
            self._draw()
            self._step()
            row.copy_(self._row)
        done, missed, paused = self._status.tolist()
        return done, steps, bool(missed), bool(paused)

    def _compute(self) -> None:
        for call in self._calls:
            call()

    def _compute_and_advance(self) -> None:
        """Take a step, unless an earlier one has stopped the run: the host learns of that only at the run's end."""
        self._compute()
        running = ~self._status[1:].any()
        taken = running & ~self._missed
        state = self._state.view(torch.int64)
        torch.where(taken, self._next.view(torch.int64), state, out=state)
        self._status += torch.stack([taken, running & self._missed, taken & self._pause])

    def _draw(self) -> None:
        for stream, draws in self._draws:
            with stream():
                for draw, target in draws:
                    draw.into(target)
