"""Plays stretches of a batch with the compiled step, and leaves to the eager one whatever that cannot take."""

import contextlib
import logging
import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs.collectors.fused.step import EPISODES, IDS, FusedStep, Unsettled
from marl_envs.envs.buffer import BatchBuffer
from marl_envs.envs.loop import RolloutLoop
from marl_envs.envs.policy import Policy
from marl_envs.envs.stepper import Carry, Stepper
from marl_envs.leaves import CPU
from marl_envs.saving import State
from marl_envs.tracing import kernels
from marl_envs.tracing.cpu.transpose import copy_steps
from marl_envs.tracing.guard import StateGuard, describe
from marl_envs.tracing.paths import Path
from marl_envs.tracing.recorder import MAX_NODES, TOO_LARGE, other_branch
from marl_envs.tracing.recurrence import Recurrence
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.repeater import Repeater, plain_modes
from marl_envs.transfer import moved
from marl_envs.workers import heartbeat, without_timeout

MAX_STEPS, MAX_FRAMES = 2048, 2**20  # in one stretch, during which Ctrl-C has to wait
MAX_COMPILES = 6
MAX_GRAPHS = 4  # kept at a time, each with its memory
MAX_DEBT = 16  # a step that the graph cannot take adds 2, and one that it takes pays off 1
TRACE_COST, MAX_TRACE_DEBT = 50, 1500  # the same for traces

_PARTS = ("reason", "starts")
_log = logging.getLogger("marl_envs.collectors")


class Played(NamedTuple):
    """A stretch of steps that is in the batch, and the trajectory ids after it."""

    steps: int
    ids: np.ndarray
    episodes: int
    paused: bool = False
    """Whether something ended on its last step, and has yet to be reset."""


class _Current(NamedTuple):
    repeater: Repeater
    guard: StateGuard
    setting: list[Any]


class FusedRollout:
    """The compiled path of one collector. `reason` is None for as long as it is in use.

    Which steps are eager follows from the saved state alone, as they round differently. Traced steps are taken back.
    """

    backend: kernels.Backend = staticmethod(kernels.compiled)

    def __init__(self, stepper: Stepper, policy_device: torch.device | None) -> None:
        self.reason: str | None = None
        self.steps = 0
        """How many steps the graph has taken."""
        self._step, self._device = FusedStep(stepper), stepper.specs.device
        self._policy_device = policy_device
        missing = kernels.missing_tool(self._device) if self.backend is kernels.compiled else None
        # Without Triton the graph runs one operator at a time, which still spares a GPU the waits.
        uncompiled = missing and self._device.type == "cuda"
        backend = kernels.uncompiled if uncompiled else self.backend
        self._library = kernels.Library(backend, stepper.specs.batch_size.numel(), self._device)
        self._copy = copy_steps if backend is kernels.compiled else torch.Tensor.copy_
        self._graphs: dict[tuple[Any, ...], Repeater | None] = {}  # None: the eager step has to take this one
        self._current: _Current | None = None
        self._changed: Path | None = None
        self._suspicion: NotCompilable | None = None
        self._forced: dict[str, bool] = {}
        self._answers: dict[str, bool] = {}
        self._resets = self._eager_next = self._starting = True
        self._debt = self._trace_debt = self._compiles = 0
        self._ends = self._seen = 0
        """How many episodes have ended of late, and in how many steps."""
        self._stride = MAX_STEPS
        frames = MAX_FRAMES if self._device == CPU else 16 * MAX_FRAMES
        self._longest = min(MAX_STEPS, max(1, frames // stepper.specs.batch_size.numel()))
        if obstacle := self._step.obstacle(policy_device) or (None if uncompiled else missing):
            self.fall_back(obstacle)

    def fall_back(self, reason: str) -> None:
        if self.reason is None:
            self.reason, self._graphs, self._current = reason, {}, None
            warnings.warn(f"The collector goes on uncompiled: {reason}.", stacklevel=2)

    def restart(self) -> None:
        """Note that new episodes begin. The first step is eager, as a policy builds its layers and its memory in it."""
        self._eager_next = self._starting = True
        self._ends = self._seen = 0
        self._step.support.load_state_dict(None)

    def state_dict(self) -> State:
        saved = ("_resets", "_eager_next", "_starting", "_debt", "_ends", "_seen", "_answers")
        parts = {"reason": self.reason, "starts": self._step.support.state_dict()}
        return parts | {name[1:]: getattr(self, name) for name in saved}

    def load_state_dict(self, state: State | None) -> None:
        """Go on from `state`, which is None if the saved collector was not compiled."""
        self.restart()
        if state is not None:
            vars(self).update({f"_{name}": value for name, value in state.items() if name not in _PARTS})
            self._step.support.load_state_dict(state["starts"])
            self._forced, self._graphs, self._current = self._answers, {}, None
            if state["reason"] is not None:
                self.fall_back(state["reason"])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on as a resumed run does, with graphs of its own."""
        return type(self), (self._step.stepper, self._policy_device), self.state_dict()

    __setstate__ = load_state_dict

    @contextlib.contextmanager
    def eager_step(self, loop: RolloutLoop) -> Iterator[None]:
        """Return the context for a step that the caller takes because `play` has taken none."""
        if self.reason is not None:
            yield
            return
        with (
            self._step.support.standing_by(),
            self._step.reading_code(loop) if self._starting else contextlib.nullcontext(),
        ):
            suspicion, self._suspicion = self._suspicion, None
            yield
        self._eager_next = self._starting = False
        self._count(1, int(np.count_nonzero(self._step.stepper.state.flags["is_init",])))
        if suspicion is not None:  # The error was the trace's alone.
            self._give_up(suspicion)

    def play(
        self,
        loop: RolloutLoop,
        policy: Policy | None,
        buffer: BatchBuffer,
        times: range,
        ids: np.ndarray,
        episodes: int,
    ) -> Played:
        """Play and store as many of the steps at `times` as can be played at once. That may be none."""
        times = times[: self._longest]
        heartbeat()
        while self.reason is None and not self._eager_next and times:
            self._step.stepper.raise_pending()
            self._step.stepper.follow_specs()
            expected = len(times) * self._ends / max(self._seen, 1)
            ready = self._step.prepare_resets(len(times), expected) if self._resets else 0
            carry = self._step.carry(loop) | {IDS: torch.from_numpy(ids), EPISODES: torch.tensor(episodes, device=CPU)}
            carry = moved(carry, self._device)
            try:
                if (current := self._graph(loop, policy, carry, bool(ready), buffer.length)) is None:
                    break
                if (played := self._run(current, loop, policy, carry, buffer, times[: ready or None])) is None:
                    break
                self._count(played.steps, played.episodes - episodes)
                return played
            except NotCompilable as refusal:
                self._resets &= bool(ready)
                self._give_up(refusal)
        return Played(0, ids, episodes)

    def _give_up(self, refusal: NotCompilable) -> None:
        """Leave the resets out of the graph, or if they are out already, fall back."""
        if not self._resets:
            self.fall_back(f"the step {refusal}")
            return
        _log.info("Resets are left out of the compiled step, which %s.", refusal)
        self._resets, self._debt, self._graphs, self._current = False, 0, {}, None
        self._step.forget_code()

    def _count(self, steps: int, ends: int) -> None:
        self._seen, self._ends = self._seen + steps, self._ends + ends
        if self._seen > 400:  # Episodes get shorter or longer as a policy learns.
            self._seen, self._ends = self._seen // 2, self._ends // 2

    # Running.

    def _run(
        self,
        current: _Current,
        loop: RolloutLoop,
        policy: Policy | None,
        carry: Carry,
        buffer: BatchBuffer,
        times: range,
    ) -> Played | None:
        repeater, guard, setting = current
        sources, steps = [*carry.values(), *guard.tensors], 0
        with plain_modes(self._device):
            repeater.load(sources)
        while True:
            with plain_modes(self._device):
                run = repeater.run(min(len(times) - steps, self._stride))
            if run.steps:
                buffer.write_steps(times[steps], {key: rows for (_, key), rows in run.rows.items()}, self._copy)
            steps += run.steps
            stopped = run.void or run.paused
            if self._device.type != "cpu":  # There, the steps after a stop are launched in vain.
                self._stride = max(run.steps, 1) if stopped else min(2 * self._stride, MAX_STEPS)
            if stopped or steps == len(times):
                break
        self.steps += steps
        self._debt, self._trace_debt = max(0, self._debt - steps) + 2 * run.void, max(0, self._trace_debt - steps)
        self._eager_next = run.void
        if not steps:
            if self._debt > MAX_DEBT:
                raise self._why_void(repeater.recurrence, loop, policy, carry, setting[0])
            return None
        ends = repeater.recurrence.commit(repeater.cells, sources, guard)
        ends |= moved({key: each for key, each in ends.items() if key[0] == "host"}, CPU)
        self._step.resume(loop, ends, steps)
        return Played(steps, ends[IDS].numpy().copy(), int(ends[EPISODES]), run.paused)

    def _why_void(
        self, recurrence: Recurrence, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool
    ) -> NotCompilable:
        with contextlib.suppress(Unsettled):
            if other := other_branch(recurrence.branches, self._step.trace(loop, policy, carry, resets, {}).branches):
                return other
        return NotCompilable("branches on a tensor's value, and not always the same way", "")

    # Finding the graph.

    def _graph(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool, steps: int
    ) -> _Current | None:
        """Return the graph for the next step, or None if the eager step has to take it."""
        step, current = self._step, self._current
        step.refresh_roots(policy)
        setting = step.setting(carry, resets)
        if current is None or setting != current.setting or not (current.guard.holds() and _refreshed(current.guard)):
            guard = step.guard()
            self._changed = (current and guard.difference(current.guard)) or self._changed
            if (*setting, *guard.signature) not in self._graphs:
                repeater = self._learn(loop, policy, carry, resets, steps)
                if self._suspicion is not None:
                    return None
                guard = step.guard()
                if len(self._graphs) >= MAX_GRAPHS:
                    del self._graphs[next(iter(self._graphs))]
                self._graphs[*setting, *guard.signature] = repeater
            if (repeater := self._graphs[*setting, *guard.signature]) is None:
                self._skip(step.blame("keeps changing {}, which is state on the Python side", self._changed))
                return None
            self._current = current = _Current(repeater, guard, setting)
            self._answers = repeater.recurrence.answers
        if shared := step.shared(current.repeater.recurrence, carry, current.guard):
            self._skip(shared)
            return None
        return current

    def _skip(self, cause: NotCompilable) -> None:
        self._debt += 2
        if self._debt > MAX_DEBT:
            raise cause

    def _learn(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool, steps: int
    ) -> Repeater | None:
        self._trace_debt += TRACE_COST
        if self._trace_debt > MAX_TRACE_DEBT:
            self._resets = False
            raise self._step.blame("reads {}, which keeps changing; a tensor could change at no cost", self._changed)
        try:
            recurrence = self._step.trace(loop, policy, carry, resets, self._forced)
        except Unsettled as unsettled:
            if (error := unsettled.error) is not None:
                _log.debug("Tracing failed", exc_info=error)
                self._suspicion = NotCompilable(f"raises an error when it is traced: {_summary(error)}", "")
            return None
        self._forced = {}
        with without_timeout():
            return self._build(recurrence, steps)

    def _build(self, recurrence: Recurrence, steps: int) -> Repeater:
        size = sum(len(part.nodes) for part in self._library.missing(recurrence.parts))
        if size > MAX_NODES:
            raise NotCompilable(TOO_LARGE, "")
        if size and self._compiles >= MAX_COMPILES:
            raise self._step.blame("reads {}, which keeps changing", self._changed)
        try:
            with plain_modes(self._device):
                if size:
                    self._compiles += 1
                    level = logging.WARNING if self.backend is kernels.compiled else logging.DEBUG
                    _log.log(
                        level, "Compiling the collector's step: %d operations. Later runs load it from a cache.", size
                    )
                    self._library.build(recurrence.parts)
                    self._copy(torch.zeros(2, 1), torch.zeros(2, 1))  # It may need compiling too.
                return Repeater(recurrence, self._library, steps)
        except NotCompilable:
            raise
        except Exception as error:
            _log.debug("Compiling failed", exc_info=True)
            raise NotCompilable(f"could not be compiled: {_summary(error)}", "") from error


def _refreshed(guard: StateGuard) -> bool:
    """Take in the tensors that were rebound since the last run, and return whether they are of the same kinds."""
    try:
        guard.tensors = list(map(operator.getitem, guard.holders, guard.keys))
        return list(map(describe, guard.tensors)) == guard.kinds
    except (LookupError, AttributeError):
        return False


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
