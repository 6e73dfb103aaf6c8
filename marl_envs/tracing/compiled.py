"""Traces a step, reuses the compiled graph while it is valid, and otherwise runs the eager step."""

import contextlib
import itertools
import logging
import operator
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import internals, kernels
from marl_envs.tracing.cuda import Replay
from marl_envs.tracing.engine import Engine
from marl_envs.tracing.guard import StateGuard, describe
from marl_envs.tracing.paths import Path, show
from marl_envs.tracing.program import Program
from marl_envs.tracing.recorder import MAX_NODES, TOO_LARGE, Branch, other_branch
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.scope import Scope
from marl_envs.tracing.trace import StepTrace, trace_step

MAX_COMPILES = 4
MAX_PROGRAMS = 32  # kept at a time
MAX_UNSETTLED = 5  # traces in a row that give no program
MAX_DEBT = 16  # a step that a program cannot take adds 2, and one that it takes pays off 1
TRACE_COST, MAX_TRACE_DEBT = 20, 400  # the same for traces, each of which takes as long as some 20 eager steps

Eager = Callable[[Mapping[Any, Tensor]], dict[Any, Tensor]]


class CompiledFunction:
    """Called like `eager`, with the same results and the same effect on the objects that `root` leads to.

    The first few calls are eager, and run under observation. `active` turns False for good when it falls back, and
    `reason` then says why. `obstacle` is a reason that is known beforehand.
    """

    backend: kernels.Backend = staticmethod(kernels.compiled)
    # For messages.
    owner: str
    name: str
    log: logging.Logger

    def __init__(self, eager: Eager, root: Any, batch: int, device: torch.device, obstacle: str | None = None) -> None:
        self.eager = eager
        self.reason: str | None = None
        self.compiled_steps = 0
        self._root, self._batch, self._device = root, batch, device
        self._forget()
        if obstacle := obstacle or (kernels.missing_tool(device) if self.backend is kernels.compiled else None):
            self._fall_back(obstacle)

    def engine(self) -> Engine:
        return Engine(constants=(CompiledFunction,))

    def _stream(self, only_torch: bool = False) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which the global generators may be drawn from."""
        return contextlib.nullcontext()

    def _forget(self) -> None:
        self._scope = Scope(self.engine())
        self._library = kernels.Library(self.backend, self._batch, self._device)
        self._programs: dict[tuple[Any, ...], Program | NotCompilable] = {}  # a refusal: step eagerly
        self._current: tuple[Program, StateGuard, list[Any]] | None = None
        self._changed: Path | None = None
        self._branches: list[Branch] | None = None
        self._promising = False
        self._unsettled = self._debt = self._trace_debt = self._compiles = 0

    def __getstate__(self) -> dict[str, Any]:
        kept = ("eager", "reason", "compiled_steps", "_root", "_device", "_batch")
        return {name: vars(self)[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    @property
    def active(self) -> bool:
        return self.reason is None

    def _fall_back(self, reason: str) -> None:
        self.reason = reason
        self._forget()
        warnings.warn(f"{self.owner} goes on uncompiled: {reason}.", stacklevel=2)

    def __call__(self, actions: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        if self.reason is not None:
            with self._stream():
                return self.eager(actions)
        actions = {key: action.contiguous() for key, action in actions.items()}
        if current := self._in_force(actions):
            return self._run(*current, actions)
        return self._look_again(actions, self._setting(actions))

    def repeat(self, firsts: Sequence[Tensor], actions: Mapping[Any, Tensor]) -> None:
        """Call it with each of `firsts`, which are alike, as the first of `actions`. One check serves many calls."""
        actions, checked = dict(actions), None
        if any(action.requires_grad for action in actions.values()):
            self._fall_back("one of its arguments needs gradients: detach it, or reach it through an attribute")
        elif self._current and any(map(internals.has_hooks, self._current[1].tensors)):
            self._fall_back("a parameter has a hook on its gradient")
        while firsts:
            actions[next(iter(actions))], done = firsts[0], 0
            if self.reason is not None:
                self(actions)
            elif (current := self._in_force(actions)) and (current == checked or _intact(*current, actions, firsts)):
                program, guard = checked = current
                self._count(done := program.repeat([*actions.values(), *guard.tensors], firsts))
                if not done:
                    self._run(program, guard, actions)
            else:
                self._look_again(actions, self._setting(actions))
            firsts = firsts[done or 1 :]

    def _setting(self, actions: Mapping[Any, Tensor]) -> list[Any]:
        modes = torch.get_default_dtype(), torch.is_autocast_enabled(self._device.type)
        return [*modes, *actions, *map(describe, actions.values())]

    def _in_force(self, actions: Mapping[Any, Tensor]) -> tuple[Program, StateGuard] | None:
        """Return the latest program and its guard, if they hold for this call too."""
        if self._current is not None:
            program, guard, expected = self._current
            if self._setting(actions) == expected and guard.holds() and self._refresh(program, guard, actions):
                return program, guard
        return None

    def _count(self, steps: int) -> None:
        self._debt, self._trace_debt = max(0, self._debt - steps), max(0, self._trace_debt - steps)
        self.compiled_steps += steps

    def _refresh(self, program: Program, guard: StateGuard, actions: Mapping[Any, Tensor]) -> bool:
        """Take in the tensors that were rebound since the last step, and return whether they fit the program."""
        try:
            tensors: list[Any] = list(map(operator.getitem, guard.holders, guard.keys))
            changed = list(itertools.compress(itertools.count(), map(operator.is_not, tensors, guard.tensors)))
            if not changed:
                return True
            if any(describe(tensors[i]) != guard.kinds[i] for i in changed):
                return False
        except (LookupError, AttributeError):
            return False
        guard.tensors = tensors
        return program.overlap([*actions.values(), *tensors], [len(actions) + i for i in changed]) is None

    def _look_again(self, actions: Mapping[Any, Tensor], setting: list[Any]) -> dict[Any, Tensor]:
        guard = StateGuard(self._root, self._scope)
        if self._current is not None:
            self._changed = guard.difference(self._current[1]) or self._changed
        self._current = None
        program = self._programs.get((*setting, *guard.signature))
        if program is None:
            return self._trace_and_learn(actions, setting)
        if isinstance(program, NotCompilable):
            return self._miss(actions, program)
        if shared := self._shared(program, guard, actions):
            return self._miss(actions, shared)
        self._current, self._unsettled = (program, guard, setting), 0
        return self._run(program, guard, actions)

    def _run(self, program: Program, guard: StateGuard, actions: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        sources = [*actions.values(), *guard.tensors]
        if program.draws:
            with self._stream(only_torch=True):
                generators = program.generators()
                states = [generator.get_state() for generator in generators]
                outputs = program.attempt([*sources, *(draw.again() for draw in program.draws)])
                for generator, state in zip(generators, states if outputs is None else (), strict=False):
                    generator.set_state(state)
        else:
            outputs = program.attempt(sources)
        if outputs is None:
            return self._miss(actions, program)
        self._count(1)
        return program.commit(outputs, sources, guard)

    def _miss(self, actions: Mapping[Any, Tensor], cause: Program | NotCompilable) -> dict[Any, Tensor]:
        """Take one step with the eager step, and fall back if that has become the rule."""
        with self._stream():
            if self._debt < MAX_DEBT:
                results = self.eager(actions)
                self._debt += 2
                return results
            seen = self._trace(actions, all_work=False)
        if isinstance(cause, Program):
            other = other_branch(cause.branches, seen.recorder.branches)
            needs = "passes gradients to parameters" if cause.has_parameters else "has tensors that were resized"
            cause = other or NotCompilable(needs, "")
        self._fall_back(f"the step {cause}")
        return seen.results

    def _trace(self, actions: Mapping[Any, Tensor], all_work: bool) -> StepTrace:
        eager, scope = self.eager, self._scope
        return trace_step(eager, actions, self._root, scope, batch=self._batch, device=self._device, all_work=all_work)

    def _trace_and_learn(self, actions: Mapping[Any, Tensor], setting: list[Any]) -> dict[Any, Tensor]:
        first = not self._scope.codes
        with self._stream():
            # Until a step looks as if it will compile, the pre-check stays, so falling back leaves no trace.
            seen = self._trace(actions, all_work=self._promising)
        try:
            if seen.recorder.refusal:
                raise seen.recorder.refusal
            if first:
                self._promising = not _counts(seen)
            else:
                self._learn(seen, setting)
            self._branches = None if self._current else seen.recorder.branches
        except NotCompilable as refusal:
            self._fall_back(f"the step {refusal}")
        return seen.results

    def _learn(self, seen: StepTrace, setting: list[Any]) -> None:
        """Make a program of a traced step, or wait for a later one, or raise."""
        if seen.after.opaque:
            path, why = seen.after.opaque[0]
            raise self._blame(f"uses {{}}, {why}", path)
        self._trace_debt += TRACE_COST
        if self._trace_debt > MAX_TRACE_DEBT:
            raise self._blame("reads {}, which keeps changing", self._changed)
        if len(self._programs) >= MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        key = (*setting, *seen.before.signature)
        changed = seen.after.difference(seen.before)
        if changed is None and not seen.skipped_work:
            if self._branches is not None and (other := other_branch(self._branches, seen.recorder.branches)):
                raise other
            self._programs[key] = program = self._build(seen)
            self._current = program, seen.after, setting
            self._unsettled, self._promising = 0, True
            return
        self._unsettled += 1
        self._promising |= changed is None
        if changed is not None and not seen.new_code:
            self._programs[key] = refusal = self._blame("changes {}, which is state on the Python side", changed)
            if self._unsettled >= (MAX_UNSETTLED if self._compiles else 2):
                raise refusal
        elif self._unsettled > MAX_UNSETTLED:
            raise self._blame("runs other code each time, and changes {}", changed)

    def _blame(self, what: str, path: Path | None) -> NotCompilable:
        path = path or ("the shape or dtype of an argument",)
        return NotCompilable(what.format(_spell(path)), self._scope.line_of(*path[::-1]))

    def _shared(self, program: Program, guard: StateGuard, actions: Mapping[Any, Tensor]) -> NotCompilable | None:
        source = program.overlap([*actions.values(), *guard.tensors])
        if source is None:
            return None
        path = [*actions, *guard.tensor_paths][source]
        return self._blame("writes in place to {}, which shares its memory with another tensor", path)

    def _build(self, seen: StepTrace) -> Program:
        program = Program(seen)
        for guard in (seen.before, seen.after):
            if shared := self._shared(program, guard, seen.actions):
                raise shared
        for i in seen.after.pinned.intersection(program.slots):
            what = "replaces {}, which is in a tuple or a class, or needs gradients"
            raise self._blame(what, seen.after.tensor_paths[i])
        size = sum(len(part.nodes) for part in self._library.missing(program.parts))
        if size > MAX_NODES:
            raise NotCompilable(TOO_LARGE, "")
        if size and self._compiles >= MAX_COMPILES:
            raise self._blame("reads {}, which keeps changing", self._changed)
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                if size:
                    self._compile(program.parts, size)
                program.link(self._library)
                if self._device.type == "cuda" and torch.backends.cuda.is_built():
                    program.kernel = Replay(program.kernel, self._device)
                program.verify(seen)
        except NotCompilable:
            raise
        except Exception as error:
            self.log.debug("Compiling failed", exc_info=True)
            summary = str(error).strip().partition("\n")[0][:200]
            raise NotCompilable(f"could not be compiled: {type(error).__name__}: {summary}", "") from error
        return program

    def _compile(self, parts: list[kernels.Part], size: int) -> None:
        self._compiles += 1
        again = f" again, since {_spell(self._changed)} changed" if self._changed and self._compiles > 1 else ""
        level = logging.WARNING if self.backend is kernels.compiled else logging.DEBUG  # shown with no set-up
        self.log.log(level, "Compiling %s%s: %d operations. Later runs load it from a cache.", self.name, again, size)
        start = time.perf_counter()
        self._library.build(parts)
        self.log.info("Compiled %s in %.1f s.", self.name, time.perf_counter() - start)


def _intact(program: Program, guard: StateGuard, actions: Mapping[Any, Tensor], firsts: Sequence[Tensor]) -> bool:
    """Return whether the tensors fit the program. `module.double()` or `a.data = b` changes one and leaves it there."""
    sources = [*actions.values(), *guard.tensors, *firsts[1:]]
    return list(map(describe, guard.tensors)) == guard.kinds and program.overlap(sources) is None


def _spell(path: Path) -> str:
    return show(path).removeprefix("env.")


def _counts(seen: StepTrace) -> bool:
    """Return whether a step changed a Python value that was there before it, rather than only adding new ones."""
    before = dict(zip(seen.before.paths, seen.before.signature, strict=True))
    return any(
        isinstance(entry, tuple) and entry[:1] in ((int,), (float,), (bool,)) and before.get(path, entry) != entry
        for path, entry in zip(seen.after.paths, seen.after.signature, strict=True)
    )
