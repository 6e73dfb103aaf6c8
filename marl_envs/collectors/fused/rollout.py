"""Plays stretches of a batch with the compiled step, and leaves to the eager one whatever that cannot take."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs.collectors.fused.step import EPISODES, IDS, LEFT, FusedStep, Unsettled
from marl_envs.envs.buffer import BatchBuffer
from marl_envs.envs.loop import RolloutLoop
from marl_envs.envs.policy import Policy
from marl_envs.envs.stepper import Carry, Stepper
from marl_envs.leaves import CPU
from marl_envs.saving import State
from marl_envs.tracing import kernels
from marl_envs.tracing.cpu.transpose import copy_steps, copy_with_torch
from marl_envs.tracing.graphs import MAX_MISSES, Current, GraphCache, Limits, depends_on_machine, plain_modes
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.recorder import other_branch
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.repeater import Repeater, Run
from marl_envs.transfer import moved
from marl_envs.workers import heartbeat, without_timeout

MAX_STEPS, MAX_FRAMES = 2048, 2**20  # The most in one stretch, during which Ctrl-C has to wait.

# The attribute behind each key of the saved state.
_SAVED = {name: f"_{name}" for name in ("resets", "eager_next", "starting", "ends", "seen", "answers")}
_SAVED["debt"] = "_misses"


class Played(NamedTuple):
    """A stretch of steps that is in the batch, and the trajectory ids after it."""

    steps: int
    ids: np.ndarray
    episodes: int
    paused: bool = False
    """Whether something ended on its last step, and has yet to be reset."""


class FusedRollout(GraphCache):
    """The compiled path of one collector.

    Eager steps round differently, so for an exact resume the saved state alone decides which steps are eager. That is
    why a traced step is taken back, rather than stored.
    """

    limits = Limits(graphs=4, compiles=6, trace_cost=50, traces=30)
    owner, name, log = "The collector", "the collector's step", logging.getLogger("marl_envs.collectors")

    def __init__(self, stepper: Stepper, policy_device: torch.device | None) -> None:
        device, envs = stepper.specs.device, stepper.specs.batch_size.numel()
        missing = kernels.missing_tool(device) if self.backend is kernels.compiled else None
        # Without Triton the graph runs one operator at a time, which still spares a GPU the waits.
        uncompiled = missing and device.type == "cuda"
        backend = kernels.uncompiled if uncompiled else self.backend
        super().__init__(backend, envs, device)
        self.steps = 0
        """How many steps the graph has taken."""
        self._step, self._policy_device = FusedStep(stepper), policy_device
        self._copy = copy_steps if backend is kernels.compiled else copy_with_torch
        self._trace_error: NotCompilable | None = None
        self._forced: dict[str, bool] = {}
        self._answers: dict[str, bool] = {}
        self._resets = self._eager_next = self._starting = True
        self._ends = self._seen = 0
        """How many episodes have ended lately, and in how many steps."""
        self._stride = MAX_STEPS
        self._longest = min(MAX_STEPS, max(1, MAX_FRAMES * (1 if device == CPU else 16) // envs))
        if obstacle := self._step.obstacle(policy_device) or (None if uncompiled else missing):
            self.fall_back(obstacle)

    def restart(self) -> None:
        """Note that new episodes begin. The first step is eager, as a policy builds its layers and its memory in it."""
        self._eager_next = self._starting = True
        self._ends = self._seen = 0
        self._step.support.load_state_dict(None)

    def state_dict(self) -> State:
        parts: State = {"reason": self.reason, "starts": self._step.support.state_dict()}
        numbers = self._step.scope.numbers
        parts["numbers"] = [[path, value, numbers.changing.get(path)] for path, value in numbers.last.items()]
        return parts | {key: getattr(self, name) for key, name in _SAVED.items()}

    def load_state_dict(self, state: State | None) -> None:
        """Go on from `state`, which is None if the saved collector was not compiled."""
        self.restart()
        reason = (state and state["reason"]) or "the step"
        # What ruled out compiling before the first step, or failed on the other machine, is found out anew.
        if state is not None and reason.startswith("the step") and not depends_on_machine(reason):
            numbers, saved = self._step.scope.numbers, state.get("numbers", ())
            numbers.last = {path: value for path, value, _ in saved}
            numbers.changing = {path: is_input for path, _, is_input in saved if is_input is not None}
            vars(self).update({name: state[key] for key, name in _SAVED.items()})
            self._step.support.load_state_dict(state["starts"])
            self._forced, self._graphs, self._current = self._answers, {}, None
            if state["reason"] is not None:
                self.fall_back(state["reason"])

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on as a resumed run does, with graphs of its own."""
        return type(self), (self._step.stepper, self._policy_device), self.state_dict()

    __setstate__ = load_state_dict

    @contextlib.contextmanager
    def eager_step(self) -> Iterator[None]:
        """Return the context for a step that the caller takes because `play` has taken none."""
        if self.reason is not None:
            yield
            return
        with (
            self._step.support.standing_by(),
            self._step.reading_code() if self._starting else contextlib.nullcontext(),
        ):
            trace_error, self._trace_error = self._trace_error, None
            yield
        self._eager_next = self._starting = False
        self._count(1, int(np.count_nonzero(self._step.stepper.state.flags["is_init",])))
        if trace_error is not None:  # The eager step worked, so tracing caused the error.
            self._give_up(trace_error)

    def play(
        self,
        loop: RolloutLoop,
        policy: Policy | None,
        buffer: BatchBuffer,
        times: range,
        ids: np.ndarray,
        episodes: int,
        left: np.ndarray | None = None,
    ) -> Played:
        """Play and store as many of the steps at `times` as can be played at once. That may be none.

        With `left`, pause once each env has finished that many episodes.
        """
        times = times[: self._longest]
        heartbeat()
        while self.reason is None and not self._eager_next and times:
            self._step.stepper.raise_pending()
            self._step.stepper.follow_specs()
            expected = len(times) * self._ends / max(self._seen, 1)
            ready = self._step.prepare_resets(len(times), expected) if self._resets else 0
            carry = self._step.carry(loop) | {IDS: torch.from_numpy(ids), EPISODES: torch.tensor(episodes, device=CPU)}
            carry = moved(carry if left is None else carry | {LEFT: torch.from_numpy(left)}, self._device)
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
        self.log.info("Resets are left out of the compiled step, which %s.", refusal)
        self._resets, self._misses, self._graphs, self._current = False, 0, {}, None
        self._step.forget_code()

    def _count(self, steps: int, ends: int) -> None:
        self._seen, self._ends = self._seen + steps, self._ends + ends
        if self._seen > 400:  # Episodes get shorter or longer as a policy learns.
            self._seen, self._ends = self._seen // 2, self._ends // 2

    # Running.

    def _run(
        self,
        current: Current,
        loop: RolloutLoop,
        policy: Policy | None,
        carry: Carry,
        buffer: BatchBuffer,
        times: range,
    ) -> Played | None:
        repeater, guard, setting = current
        recurrence, sources = repeater.recurrence, [*carry.values(), *guard.tensors]
        states = recurrence.generator_states()
        try:
            steps, run, first_end = self._repeat(repeater, sources, buffer, times)
            cells, at_reset = repeater.cells, first_end is not None and setting[0]
            if steps and self._audit_is_due(at_reset):
                cells, later = [cell.clone() for cell in cells], recurrence.generator_states()
                recurrence.generator_states(states)
                with self._auditing(at_reset), without_timeout():
                    self._step.audit(loop, policy, carry, repeater, setting[0], first_end if at_reset else steps - 1)
                recurrence.generator_states(later)
        except BaseException:  # These steps are not kept, so they will be played again.
            recurrence.generator_states(states)
            raise
        self.steps += steps
        self._count_compiled(steps)
        self._misses, self._eager_next = self._misses + 2 * run.missed, run.missed
        if not steps:
            if self._misses > MAX_MISSES:  # Trace the step, to see which of its branches has turned.
                with contextlib.suppress(Unsettled):
                    now = self._step.trace(loop, policy, carry, setting[0], {})
                    if other := other_branch(recurrence.branches, now.branches):
                        raise other
                raise NotCompilable("branches on a tensor's value, and not always the same way", "")
            return None
        ends = recurrence.commit(cells, sources, guard)
        ends |= moved({key: each for key, each in ends.items() if key[0] == "host"}, CPU)
        self._step.resume(loop, ends, steps)
        return Played(steps, ends[IDS].numpy().copy(), int(ends[EPISODES]), run.paused)

    def _repeat(
        self, repeater: Repeater, sources: list[Any], buffer: BatchBuffer, times: range
    ) -> tuple[int, Run, Any]:
        """Play and store steps. Return how many, the last run, and for an audit the first step on which one ends."""
        steps, first_end, start = 0, None, time.perf_counter()
        with plain_modes(self._device):
            repeater.load(sources)
        while True:
            with plain_modes(self._device):
                run = repeater.run(min(len(times) - steps, self._stride))
            if run.steps:
                buffer.write_steps(times[steps], {key: rows for (_, key), rows in run.rows.items()}, self._copy)
                if first_end is None and self._audit_is_due(at_reset=True):
                    ends = run.rows["row", ("next", "done")].reshape(run.steps, -1).any(1).nonzero()
                    first_end = steps + int(ends[0]) if len(ends) else None
            steps += run.steps
            stopped = run.missed or run.paused
            if self._device.type != "cpu":  # On a GPU, the steps after a stop are launched for nothing.
                self._stride = max(run.steps, 1) if stopped else min(2 * self._stride, MAX_STEPS)
            if stopped or steps == len(times):
                self._until_audit -= time.perf_counter() - start
                return steps, run, first_end

    # Finding the graph.

    def _graph(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool, steps: int
    ) -> Current | None:
        """Return the graph for the next step, or None if that step has to be eager."""
        step, current = self._step, self._current
        step.refresh_roots(policy)
        setting = step.setting(carry, resets)
        if current is None or setting != current.setting or not _holds(current.guard):
            if (graph := self._look_up(guard := step.guard(), setting)) is None:
                if (graph := self._learn(loop, policy, carry, resets, steps, guard)) is None:
                    return None
                self._keep(graph, guard := step.guard(), setting)
            if isinstance(graph, NotCompilable):
                self._miss(graph)
                return None
            self._current = current = Current(graph, guard, setting)
            self._answers = graph.recurrence.answers
        if shared := current.graph.recurrence.shared(carry, current.guard):
            self._miss(shared)
            return None
        return current

    def _miss(self, cause: NotCompilable) -> None:
        self._misses += 2
        if self._misses > MAX_MISSES:
            raise cause

    def _learn(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool, steps: int, guard: StateGuard
    ) -> Repeater | NotCompilable | None:
        """Trace the next step and compile it. Return a refusal if only this step is eager, or None after an error."""
        try:
            self._count_trace(guard)
        except NotCompilable:
            self._resets = False  # Leaving the resets out would not help.
            raise
        try:
            recurrence = self._step.trace(loop, policy, carry, resets, self._forced)
        except Unsettled as unsettled:
            if unsettled.__cause__ is None:
                return unsettled.with_traceback(None)
            self.log.debug("Tracing failed", exc_info=True)
            self._trace_error = unsettled
            return None

        def link() -> Repeater:
            self._copy(torch.zeros(2, 1), torch.zeros(1, 2), 1, 0)  # The copy into the batch may need compiling too.
            return Repeater(recurrence, self._library, steps)

        with without_timeout():
            repeater = self._build(recurrence.parts, guard, link)
        self._forced = {}
        return repeater


def _holds(guard: StateGuard) -> bool:
    return guard.holds() and guard.refresh() is not None and guard.is_intact()
