"""Traces one step of a collector, from the policy to the reset, and takes it back."""

import contextlib
import dataclasses
import functools
import queue
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from tensordict.nn import interaction_type
from torch import Tensor

from marl_envs.envs.buffer import BatchBuffer
from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.hook_stepper import HookStepper
from marl_envs.envs.loop import RolloutLoop
from marl_envs.envs.policy import Policy
from marl_envs.envs.reserved import is_overridden
from marl_envs.envs.run_state import RunState
from marl_envs.envs.stepper import Carry, Stepper
from marl_envs.episodes.rules import touched_envs
from marl_envs.leaves import Leaves, cloned
from marl_envs.objects.places import Path, show
from marl_envs.saving import plain_copy
from marl_envs.tracing.graphs import GraphCache, plain_modes
from marl_envs.tracing.guard import StateGuard, describe
from marl_envs.tracing.numbers import Numbers
from marl_envs.tracing.recurrence import Recurrence
from marl_envs.tracing.refusal import NotCompilable, module_at, summary
from marl_envs.tracing.repeater import Repeater
from marl_envs.tracing.scope import Scope
from marl_envs.tracing.support import EnvSupport
from marl_envs.tracing.trace import StepTrace, profiled, trace_step, unobserved, without_dynamo
from marl_envs.tracing.undo import taken_back
from marl_envs.tracing.writeback import SHARED, shared_with
from marl_envs.transforms.context import Context
from marl_envs.transforms.stepper import TransformStepper

IDS, EPISODES = ("host", "collector", "ids"), ("host", "collector", "episodes")
LEFT = ("host", "collector", "left")  # In a batch of whole episodes, how many each env has yet to finish.
_PAUSE = ("pause",)
_MAX_TRACES = 5  # How often in a row a step that keeps running new code is traced.


class Unsettled(NotCompilable):
    """This one step has to be eager, because it sets a Python value or raises an error when it is traced."""


class _Row(BatchBuffer):
    """Stands for the batch in a traced step, and keeps what is stored of that step."""

    def __init__(self) -> None:
        self.leaves: Leaves = {}

    def follow(self, specs: FlatSpecs) -> None:
        pass

    def write_now(self, time: int, now: Leaves, any_flags: bool = True) -> None:
        self.leaves |= cloned(now)

    def write_next(self, time: int, after: Leaves, any_flags: bool = True) -> None:
        self.leaves |= {("next", *key): value.clone() for key, value in after.items()}


class FusedStep:
    """The step of the env behind `stepper`, as a function of the core's state, which is called the carry."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self._layers = stepper, stepper.layers()[::-1]
        env = self._layers[0].env
        self.support: EnvSupport = env._trace_support() if hasattr(type(env), "_trace_support") else EnvSupport(env)
        core = (Stepper, RolloutLoop, FlatSpecs, RunState, Context, GraphCache)
        engine = self.support.engine
        engine = dataclasses.replace(engine, constants=(*engine.constants, *core), rebuilds_tuples=True)
        self.scope = Scope(engine, Numbers(stepper.specs.device))
        self._eager_code: dict[CodeType, dict[str, Any]] = {}
        self._stages = [s for layer in self._layers if isinstance(layer, TransformStepper) for s in layer.stages]
        self._roots: dict[str, Any] = {}
        self._changed_midway: Path | None = None
        """What the last traced step had changed on the Python side before its reset ran."""

    def obstacle(self, policy_device: torch.device | None) -> str | None:
        """Return what rules out tracing, whatever the step does."""
        inner, device = self._layers[0], self.stepper.specs.device
        name = type(inner.env).__name__
        if not isinstance(inner, HookStepper):
            return f"{name} steps its games one by one in Python; only VMAS and envs written in torch can be compiled"
        if inner.env.batch_locked and not all(is_overridden(inner.env, h) for h in ("_state_dict", "_load_state_dict")):
            return f"{name} has no _state_dict and _load_state_dict hooks, so a trial step could not be taken back"
        if others := {policy_device or device, *(layer.specs.device for layer in self._layers)} - {device}:
            return f"the policy and all parts of the env must be on one device, not on {device} and {others.pop()}"
        return self.support.obstacle()

    def prepare_resets(self, steps: int, episodes: float) -> int:
        """Return for how many of the next `steps`, in which about `episodes` end, resets can be part of the graph."""
        one_for_each_env = isinstance(self._layers[0].run.reset_options, list)
        return 0 if one_for_each_env else self.support.prepare_resets(steps, episodes)

    # What the graph assumes.

    def refresh_roots(self, policy: Policy | None) -> None:
        """Point the guards' root at what is in use now. A list is kept if it holds the same objects as before."""
        roots = {
            "env": self.support.roots(),
            "transforms": [stage.transform for stage in self._stages],
            "specs": [layer.specs for layer in self._layers],
            "reset_options": [self._layers[0].run.reset_options],
            "checks": [layer.env.run_type_checks for layer in self._layers],
        }
        for name, items in roots.items():
            self._roots.setdefault(name, [])[:] = items
        self._roots["policy"] = policy

    def guard(self) -> StateGuard:
        return StateGuard(self._roots, self.scope)

    def setting(self, carry: Carry, resets: bool) -> list[Any]:
        """Return what decides the graph, beside the guard's signature."""
        device = self.stepper.specs.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        modes = [resets, interaction_type(), torch.get_default_dtype(), autocast]
        return [*modes, *carry, *((each.shape, each.dtype) for each in carry.values())]

    @contextlib.contextmanager
    def reading_code(self) -> Iterator[None]:
        """Note the code that an eager step runs, so that its state is known before a trial changes it."""
        depth = 0  # How many imports and resets are under way.

        def note(frame: FrameType, event: str, _: Any) -> None:
            nonlocal depth
            module = module_at(frame)
            if frame.f_code.co_name in ("_find_and_load", "_reset"):
                depth += (event == "call") - (event == "return")
            elif not depth and (self.scope.engine.is_user_code(module) or "nn" in module.split(".")):
                self._eager_code[frame.f_code] = frame.f_globals

        with without_dynamo(), profiled(note):
            yield
        for code, namespace in self._eager_code.items():
            self.scope.add(code, namespace)

    def forget_code(self) -> None:
        """Stop watching what only the code of earlier traces reads."""
        self.scope = Scope(self.scope.engine, self.scope.numbers)
        for code, namespace in self._eager_code.items():
            self.scope.add(code, namespace)

    # The carry.

    def carry(self, loop: RolloutLoop) -> Carry:
        """Return the core's state. Keys that start with "host" are of what an eager step keeps on the CPU."""
        parts = [*(layer.carry() for layer in self._layers), loop.carry()]
        return {(key[0], depth, *key[1:]): each for depth, part in enumerate(parts) for key, each in part.items()}

    def _split(self, carry: Mapping[Any, Tensor]) -> list[Carry]:
        parts: list[Carry] = [{} for _ in range(len(self._layers) + 1)]
        for (place, depth, *key), tensor in carry.items():
            if depth != "collector":
                parts[depth][place, *key] = tensor
        return parts

    def resume(self, loop: RolloutLoop, carry: Carry, steps: int) -> None:
        """Let eager steps go on from the `carry` that `steps` steps of the graph have left."""
        *parts, own = self._split(carry)
        for layer, part in zip(self._layers, parts, strict=True):
            layer.resume(part, steps if layer is self.stepper else 0)
        loop.resume(own)

    # Tracing.

    def trace(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool, answers: Mapping[str, bool]
    ) -> Recurrence:
        """Record the next step, with or without its reset, and take it back. Raises if it has no graph."""
        try:
            return self._trace_until_steady(loop, policy, carry, resets, answers)
        except NotCompilable:
            if not any(self.scope.numbers.changing.values()):
                raise
        self.scope.numbers.give_up()
        return self._trace_until_steady(loop, policy, carry, resets, answers)

    def _trace_until_steady(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool, answers: Mapping[str, bool]
    ) -> Recurrence:
        for attempt in range(_MAX_TRACES):
            (guard := self.guard()).require_watchable()
            self.scope.numbers.notice(guard.values)
            with self._rehearsal(known=False, resets=resets):
                seen = self._trace(loop, policy, carry, resets, answers)
                if seen.new_code and attempt < _MAX_TRACES - 1:  # Its guard may have missed what that code reads.
                    continue
                if (changed := self._change(seen)) is None:
                    return Recurrence(seen, [key for key in seen.results if key[0] == "row"], _PAUSE)
                once = seen.after.blame("keeps changing {}, which is state on the Python side", changed)
                for _ in range(2):  # A flag that is set once does no harm, unlike a counter.
                    if not seen.results[_PAUSE]:  # An episode that has ended cannot go on.
                        carry = {key: each for key, each in seen.results.items() if key[0] in ("host", "device")}
                    seen = self._trace(loop, policy, carry, resets, answers)
                    if (changed := self._change(seen)) is None:
                        raise Unsettled(once.what, once.line)
                raise seen.after.blame("changes {}, which is state on the Python side", changed)
        raise AssertionError

    def _change(self, seen: StepTrace) -> Path | None:
        for key, given in seen.actions.items():
            if key not in seen.results or describe(seen.results[key])[:3] != describe(given)[:3]:
                return (f"the shape or dtype of {key[-1]!r}",)
        if any(key[2] == "memory" and key not in seen.actions for key in seen.results if key[0] == "device"):
            return ("the keys of the policy's memory",)
        # A reset may undo what the step has done, as it does to a counter of the episode's steps.
        return self._changed_midway or seen.after.difference(seen.before)

    @contextlib.contextmanager
    def _rehearsal(self, known: bool, resets: bool) -> Iterator[None]:
        """On exit, put back the env, the transforms, the policy and the generators."""
        with contextlib.ExitStack() as stack:
            for generator in (each for layer in self._layers for each in (layer.env.rng, layer.run.action_rng)):
                stack.callback(generator.set_state, generator.get_state())
            stack.enter_context(self.support.rehearsal(self.scope))
            reach = stack.enter_context(taken_back(self._roots, self.scope, known))
            if not self.support.is_known:
                stack.enter_context(_reloaded_on_error(self._layers[0].env))
            if reach and resets:  # No reset has been seen running, so the guard does not know what one reads.
                owners = [("transforms",)] if self.support.is_known else [("transforms",), ("env",)]
                for path, place in reach.places.items():
                    used = path[1:2] in owners and not reach.names.isdisjoint(path[-2:])
                    if used and issubclass(type(place.get()), Iterator | queue.SimpleQueue):
                        raise NotCompilable(f"may use {show(path[1:])}, which a trial would advance", "")
            yield

    def audit(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, repeater: Repeater, resets: bool, time: int
    ) -> None:
        """Play `time` compiled steps from `carry`, compare the next one with an eager step, and take all of it back."""
        recurrence, device = repeater.recurrence, repeater.recurrence.device
        with plain_modes(device):
            repeater.load([*carry.values(), *self.guard().tensors])
            for start in range(0, time, repeater.max_steps):
                repeater.run(time - start)
        states = recurrence.generator_states()
        with self._rehearsal(known=True, resets=resets):
            recurrence.generator_states(states)
            guard, given = self.guard(), cloned(carry)
            ends = recurrence.commit(repeater.cells, [*given.values(), *guard.tensors], guard) if time else given
            given = {key: ends[key] for key in carry}
            step = functools.partial(self._trace, loop, policy, given, resets, {}, records=False)
            recurrence.audit([*given.values(), *guard.tensors], step, repeater.check)

    def _trace(
        self,
        loop: RolloutLoop,
        policy: Policy | None,
        carry: Carry,
        resets: bool,
        answers: Mapping[str, bool],
        records: bool = True,
    ) -> StepTrace:
        def step(given: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
            with contextlib.ExitStack() as stack:
                with unobserved() as recorder:
                    recorder.fixed = {id(bound) for layer in self._layers for bound in _bounds(layer.specs)}
                    *parts, own = self._split(given)
                    for layer, part in zip(self._layers, parts, strict=True):
                        stack.enter_context(layer.traced(part))
                    stack.enter_context(loop.traced(own, policy))
                return self._step(loop, given, resets, records)

        envs, device = self.stepper.specs.batch_size.numel(), self.stepper.specs.device
        try:
            seen = trace_step(step, carry, self._roots, self.scope, envs, device, True, answers, records)
        except NotCompilable:
            raise
        except Exception as error:
            raise Unsettled(f"raises an error when it is traced: {summary(error)}", "") from error
        if records and seen.recorder.refusal:
            raise seen.recorder.refusal
        seen.after.require_watchable()
        return seen

    def _step(self, loop: RolloutLoop, given: Mapping[Any, Tensor], resets: bool, records: bool) -> dict[Any, Tensor]:
        stepper, row, ids, episodes = self.stepper, _Row(), given[IDS], given[EPISODES]
        with unobserved():
            start = self.guard() if resets and records else None
        loop.record(row, 0, reset=False)
        ended = touched_envs(stepper.specs.levels, stepper.due() or {}).any()
        pause, counts = torch.zeros_like(ended) if resets else ended, {}
        if LEFT in given:  # The step that completes the batch is the last, and no reset follows it.
            counts[LEFT] = given[LEFT] - row.leaves["next", "done"].reshape(-1).long()
            pause = pause | (counts[LEFT] <= 0).all()
            ended = ended & ~pause
        stepper.raise_pending()
        with unobserved():
            self._changed_midway, self.support.resetting = self.guard().difference(start) if start else None, ended
        if start:
            carry = self._restart(loop, ended, start, LEFT in given)
        else:
            if resets and ended:
                loop.restart()
                stepper.raise_pending()
            carry = self.carry(loop)
        fresh = carry["host", len(self._layers) - 1, "signal", ("is_init",)].reshape(-1)
        numbers = fresh.cumsum(0)
        new_ids = torch.where(fresh, numbers + (episodes - 1), ids.reshape(-1)).reshape(ids.shape)
        results: dict[Any, Tensor] = {("row", key): value for key, value in row.leaves.items()}
        results["row", ("collector", "traj_ids")] = ids
        return results | carry | counts | {IDS: new_ids, EPISODES: episodes + numbers[-1], _PAUSE: pause}

    def _restart(self, loop: RolloutLoop, ended: Tensor, start: StateGuard, may_end_batch: bool) -> Carry:
        """Record the reset, and return the carry. On the CPU, all of it is skipped unless something has `ended`."""
        with unobserved() as recorder:
            branches = len(recorder.branches)
        before = cloned(self.carry(loop))
        with self._only_if(ended, start):
            loop.restart(only_if=ended if may_end_batch else None)
        self.stepper.raise_pending()
        if not (ended.is_cpu or may_end_batch):
            return self.carry(loop)
        with unobserved():
            recorder.guarded(recorder.require_only_if, ended, branches)
        return {key: torch.where(ended, new, before[key]) for key, new in self.carry(loop).items()}

    @contextlib.contextmanager
    def _only_if(self, ended: Tensor, start: StateGuard) -> Iterator[None]:
        """Make a reset change the user's tensors only if something has `ended`, as in an eager step."""
        users = [stage.transform for stage in self._stages if not stage.flat]
        roots = {"env": [] if self.support.is_known else self.support.roots(), "transforms": users}
        if not any(roots.values()):
            yield
            return
        with unobserved():
            before = StateGuard(roots, self.scope)
        olds = {
            path: (tensor, tensor.clone())
            for path, tensor in zip(before.tensor_paths, before.tensors, strict=True)
            if tensor.device == ended.device
        }
        yield
        with unobserved() as recorder:
            after = StateGuard(roots, self.scope)
            written = [i for i, tensor in enumerate(after.tensors) if recorder.was_written(tensor)]
            # Whether two tensors share memory must not depend on `ended`, if the next step writes to one in place.
            paths = {
                path for path, each in zip(start.tensor_paths, start.tensors, strict=True) if recorder.was_written(each)
            }
            for guard in (before, after):
                changing = [
                    i
                    for i, each in enumerate(guard.tensors)
                    if guard.tensor_paths[i] in paths or recorder.was_written(each)
                ]
                if (shared := shared_with(guard.tensors, changing, range(len(guard.tensors)))) is not None:
                    raise guard.blame(SHARED, guard.tensor_paths[shared])
        for i, (path, new) in enumerate(zip(after.tensor_paths, after.tensors, strict=True)):
            tensor, old = olds.get(path, (new, None))
            if old is None or describe(old)[:3] != describe(new)[:3]:
                continue
            if new is not tensor and i not in after.pinned:
                after.holders[i][after.keys[i]] = torch.where(ended, new, old)
            elif i in written:
                new.copy_(torch.where(ended, new, old))


def _bounds(specs: FlatSpecs) -> list[Tensor]:
    tables = (specs.actions, specs.inputs, specs.observations, specs.rewards)
    return [
        each for table in tables for spec in table.values() for each in vars(spec).values() if torch.is_tensor(each)
    ]


@contextlib.contextmanager
def _reloaded_on_error(env: Any) -> Iterator[None]:
    """Restore `env` through its own hooks after a refused trial, because it may have state that no snapshot sees."""
    try:
        saved = plain_copy(env._state_dict(), "_state_dict()")
    except (TypeError, NotImplementedError) as error:
        raise NotCompilable(f"could not be taken back after a trial: {error}", "") from None
    try:
        yield
    except BaseException:
        env._load_state_dict(saved)
        raise
