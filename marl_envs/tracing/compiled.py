"""Traces a step, reuses the compiled graph while it is valid, and otherwise runs the eager step."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import kernels
from marl_envs.tracing.engine import Engine
from marl_envs.tracing.graphs import MAX_MISSES, Current, GraphCache, Limits, depends_on_machine
from marl_envs.tracing.guard import StateGuard, describe
from marl_envs.tracing.numbers import Numbers
from marl_envs.tracing.program import Program
from marl_envs.tracing.recorder import Branch, other_branch
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.scope import Scope
from marl_envs.tracing.trace import StepTrace, trace_step
from marl_envs.tracing.undo import taken_back

MAX_UNSETTLED = 5  # How many traces in a row may give no graph.
_NO_CONTEXT = contextlib.nullcontext()

Eager = Callable[[Mapping[Any, Tensor]], dict[Any, Tensor]]


class CompiledFunction(GraphCache):
    """Called like `eager`, with the same results and the same effect on the objects that `root` leads to.

    The first few calls are eager, and are traced. `active` turns False for good when it falls back, and `reason` then
    says why. `obstacle` is a reason that is known beforehand.
    """

    limits = Limits(graphs=32, compiles=4, trace_cost=20, traces=20)

    def __init__(self, eager: Eager, root: Any, batch: int, device: torch.device, obstacle: str | None = None) -> None:
        self.__setstate__({"eager": eager, "_root": root, "_batch": batch, "_device": device})
        if obstacle := obstacle or (kernels.missing_tool(device) if self.backend is kernels.compiled else None):
            self.fall_back(obstacle)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("eager", "reason", "compiled_steps", "_root", "_device", "_batch")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(self.backend, state["_batch"], state["_device"])
        self.eager: Eager = state["eager"]
        self._root, self._batch = state["_root"], state["_batch"]
        self._scope, self.compiled_steps = Scope(self.engine(), Numbers(self._device)), state.get("compiled_steps", 0)
        self.reason = None if depends_on_machine(state.get("reason") or "") else state.get("reason")
        self._branches: list[Branch] | None = None
        self._promising, self._unsettled = False, 0
        self._rebound = False
        """Whether some tensors have been replaced since the last step, as they are by a reset."""

    def engine(self) -> Engine:
        return Engine(constants=(CompiledFunction,))

    def _stream(self, only_torch: bool = False) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the global generators may be drawn from."""
        return _NO_CONTEXT

    @property
    def active(self) -> bool:
        return self.reason is None

    def __call__(self, actions: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        if self.reason is not None:
            with self._stream():
                return self.eager(actions)
        actions = {key: action.contiguous() for key, action in actions.items()}
        start = time.perf_counter()
        if not (current := self._in_force(actions)):
            return self._look_again(actions)
        if self._audit_is_due(self._rebound):
            passed = self._passes_audit(current, actions, self._rebound)
            return self._run(current, actions) if passed else self(actions)
        results = self._run(current, actions)
        self._until_audit -= time.perf_counter() - start
        return results

    def _setting(self, actions: Mapping[Any, Tensor]) -> list[Any]:
        modes = torch.get_default_dtype(), torch.is_autocast_enabled(self._device.type)
        return [*modes, *actions, *map(describe, actions.values())]

    def _in_force(self, actions: Mapping[Any, Tensor]) -> Current | None:
        """Return the latest program, if it holds for this call too."""
        if self._current is None:
            return None
        program, guard, setting = self._current
        if self._setting(actions) != setting or not guard.holds() or (changed := guard.refresh()) is None:
            return None
        if (
            changed
            and program.overlap([*actions.values(), *guard.tensors], [len(actions) + i for i in changed]) is not None
        ):
            return None
        self._rebound = bool(changed)
        return self._current

    def _look_again(self, actions: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        guard, setting = StateGuard(self._root, self._scope), self._setting(actions)
        if (program := self._look_up(guard, setting)) is None and self._learn_with_numbers(guard, actions, setting):
            program = self._look_up(guard := StateGuard(self._root, self._scope), setting)
        if program is None:
            return self._trace_and_learn(actions, setting)
        if refusal := program if isinstance(program, NotCompilable) else program.shared(actions, guard):
            return self._miss(actions, refusal)
        self._current, self._unsettled = Current(program, guard, setting), 0
        return self._run(self._current, actions)

    def _run(self, current: Current, actions: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        program: Program = current.graph
        sources = [*actions.values(), *current.guard.tensors]
        with self._stream(only_torch=True) if program.draws else _NO_CONTEXT:
            outputs = program.attempt(sources)
        if outputs is None:
            return self._miss(actions, program)
        self._count_compiled(1)
        self.compiled_steps += 1
        return program.commit(outputs, sources, current.guard)

    def _miss(self, actions: Mapping[Any, Tensor], cause: Program | NotCompilable) -> dict[Any, Tensor]:
        """Take one eager step, and fall back if that has become frequent."""
        if self._misses < MAX_MISSES:
            with self._stream():
                results = self.eager(actions)
            self._misses += 2
            return results
        self._scope.numbers.give_up()
        seen = self._trace(actions, all_work=False)
        if isinstance(cause, Program):
            other = other_branch(cause.branches, seen.recorder.branches)
            needs = "passes gradients to parameters" if cause.has_parameters else "has tensors that were resized"
            cause = other or NotCompilable(needs, "")
        self.fall_back(f"the step {cause}")
        return seen.results

    def _trace(self, actions: Mapping[Any, Tensor], all_work: bool) -> StepTrace:
        with self._stream():
            return trace_step(self.eager, actions, self._root, self._scope, self._batch, self._device, all_work)

    @contextlib.contextmanager
    def _rehearsal(self, actions: Mapping[Any, Tensor], records: bool) -> Iterator[Callable[[], StepTrace]]:
        """Yield a function that traces a step or only runs it. On exit the step is taken back."""
        given = (self.eager, actions, self._root, self._scope, self._batch, self._device)
        with self._stream(), taken_back(self._root, self._scope, known=not records):
            yield lambda: trace_step(*given, all_work=True, records=records)

    def _passes_audit(self, current: Current, actions: Mapping[Any, Tensor], at_reset: bool) -> bool:
        """Take the next step both ways and take it back. Fall back if they differ."""
        program, guard, _ = current
        with self._auditing(at_reset):
            try:
                with self._rehearsal(actions, records=False) as step:
                    program.audit([*actions.values(), *guard.tensors], step, program.check)
            except NotCompilable as refusal:
                self.fall_back(f"the step {refusal}")
            except torch.OutOfMemoryError:
                self.fall_back("the step could not be compiled: there is no memory left to audit it")
            except Exception:  # The real step raises this too, as for a bad action.
                self.log.debug("An audit failed", exc_info=True)
        return self.reason is None

    def _learn_with_numbers(self, guard: StateGuard, actions: Mapping[Any, Tensor], setting: list[Any]) -> bool:
        """Try to make a program that takes the numbers that have changed as inputs, and return whether that worked."""
        numbers = self._scope.numbers
        if not (numbers.notice(guard.values) or guard.numbers):
            return False
        with contextlib.suppress(Exception):  # An ordinary trace follows, and names the cause.
            for _ in range(MAX_UNSETTLED if self._compiles else 0):
                with self._rehearsal(actions, records=True) as step:
                    if (seen := step()).recorder.refusal or not seen.new_code:
                        if seen.recorder.refusal or seen.after.difference(seen.before):
                            break
                        self._learn(seen, setting)
                        self._current = None
                        return True
        numbers.give_up()
        return False

    def _trace_and_learn(self, actions: Mapping[Any, Tensor], setting: list[Any]) -> dict[Any, Tensor]:
        first = not self._scope.codes
        # The engine's pre-check stays on until the step looks compilable, so an early fallback changes nothing.
        seen = self._trace(actions, all_work=self._promising)
        try:
            if seen.recorder.refusal:
                raise seen.recorder.refusal
            if first:
                self._promising = not _changes_a_number(seen)
            else:
                self._learn(seen, setting)
            self._branches = None if self._current else seen.recorder.branches
        except NotCompilable as refusal:
            self.fall_back(f"the step {refusal}")
        return seen.results

    def _learn(self, seen: StepTrace, setting: list[Any]) -> None:
        """Make a program of a traced step, or wait for a later step, or raise a refusal."""
        guard = seen.after
        guard.require_watchable()
        self._count_trace(guard)
        changed = guard.difference(seen.before)
        self._promising |= changed is None
        if changed is None and not seen.skipped_work:
            if self._branches is not None and (other := other_branch(self._branches, seen.recorder.branches)):
                raise other
            program = Program(seen)
            self._build(program.parts, guard, lambda: self._link(program, seen))
            self._current, self._unsettled = Current(self._keep(program, guard, setting), guard, setting), 0
            return
        self._unsettled += 1
        if changed is not None and not seen.new_code:
            refusal = guard.blame("changes {}, which is state on the Python side", changed)
            self._keep(refusal, seen.before, setting)
            if self._unsettled >= (MAX_UNSETTLED if self._compiles else 2):
                raise refusal
        elif self._unsettled > MAX_UNSETTLED:
            raise guard.blame("runs other code each time, and changes {}", changed)

    def _link(self, program: Program, seen: StepTrace) -> None:
        program.link(self._library, seen)


def _changes_a_number(seen: StepTrace) -> bool:
    """Return whether a step changed a Python number that was there before it, rather than only adding new values."""
    before, after = seen.before.signature, seen.after.signature
    numbers = (path for path, value in seen.after.values.items() if type(value) in (int, float, bool))
    return any(before.get(path, after[path]) != after[path] for path in numbers)
