"""Traces one step of a collector, from the policy to the reset, and takes it back."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from tensordict.nn import interaction_type
from torch import Tensor

from marl_envs.collectors.dry_run import undisturbed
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
from marl_envs.saving import plain_copy
from marl_envs.tracing.engine import module_of
from marl_envs.tracing.guard import StateGuard, describe
from marl_envs.tracing.paths import Path, show
from marl_envs.tracing.program import shared_with
from marl_envs.tracing.recurrence import Recurrence
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.scope import Scope
from marl_envs.tracing.support import EnvSupport
from marl_envs.tracing.trace import StepTrace, profiled, trace_step, unobserved
from marl_envs.tracing.undo import writes_undone
from marl_envs.transforms.context import Context
from marl_envs.transforms.stepper import TransformStepper

IDS, EPISODES = ("host", "collector", "ids"), ("host", "collector", "episodes")
_PAUSE = ("pause",)
_MAX_TRACES = 5  # in a row, of a step that keeps running new code or changing Python's state
_SHARED = "writes in place to {}, which shares its memory with another tensor"


class Unsettled(Exception):
    """This one step changes something on the Python side, or raises `error`. An eager step has to take it."""

    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


class _NewCode(Exception):
    """The step has run code that none before it had, so that its guard may have missed something."""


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
        core = (Stepper, RolloutLoop, FlatSpecs, RunState, Context)
        engine = self.support.engine
        self.scope = Scope(dataclasses.replace(engine, constants=(*engine.constants, *core), rebuilds_tuples=True))
        self._policy_code: dict[CodeType, dict[str, Any]] = {}
        self._stages = [s for layer in self._layers if isinstance(layer, TransformStepper) for s in layer.stages]
        self._roots: dict[str, Any] = {}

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

    # What the graph takes for granted.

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

    def blame(self, what: str, path: Path | None) -> NotCompilable:
        path = path or ("", "the state of the env or the policy")
        spelt = show(path[1:] or path).replace("env[0]", "env").replace("._modules", "").replace("._buffers", "")
        return NotCompilable(what.format(spelt), self.scope.line_of(*path[: int(path[0] == "env") : -1]))

    def shared(self, recurrence: Recurrence, carry: Carry, guard: StateGuard) -> NotCompilable | None:
        """Return the refusal for a tensor that is written in place and shares its memory, if there is one."""
        source = recurrence.overlap([*carry.values(), *guard.tensors])
        paths = [*(("", "the TensorDict that it is given") for _ in carry), *guard.tensor_paths]
        return None if source is None else self.blame(_SHARED, paths[source])

    @contextlib.contextmanager
    def reading_code(self, loop: RolloutLoop) -> Iterator[None]:
        """Note the code that the policy runs in an eager step, so that its state is known before a trial changes it."""
        policy, imports = loop.policy, 0

        def note(frame: FrameType, event: str, _: Any) -> None:
            nonlocal imports
            module = module_of(frame.f_globals)
            if frame.f_code.co_name == "_find_and_load":
                imports += (event == "call") - (event == "return")
            elif not imports and (self.scope.engine.is_user_code(module) or ".nn." in module):
                self._policy_code[frame.f_code] = frame.f_globals

        def call(td: Any) -> Any:
            with _without_dynamo(), profiled(note):
                return policy(td)  # type: ignore[misc]

        loop.policy = None if policy is None else call
        try:
            yield
        finally:
            loop.policy = policy
        for code, namespace in self._policy_code.items():
            self.scope.add(code, namespace)

    def forget_code(self) -> None:
        """Stop watching what only the code of earlier traces reads."""
        self.scope = Scope(self.scope.engine)
        for code, namespace in self._policy_code.items():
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
        """Record the next step, with or without its reset, and leave no trace of it. Raises if it has no graph."""
        for attempt in range(_MAX_TRACES):
            self._refuse_hidden_state(self.guard())
            with contextlib.suppress(_NewCode), self._rehearsal(policy):
                seen = self._trace(loop, policy, carry, resets, answers)
                if seen.new_code and attempt < _MAX_TRACES - 1:
                    raise _NewCode
                if (changed := self._change(seen)) is None:
                    return self._recurrence(seen)
                for _ in range(2):  # A flag that is set once does no harm, unlike a counter.
                    following = {key: each for key, each in seen.results.items() if key[0] in ("host", "device")}
                    seen = self._trace(loop, policy, following, resets, answers)
                    if (changed := self._change(seen)) is None:
                        raise Unsettled
                raise self.blame("changes {}, which is state on the Python side", changed)
        raise AssertionError

    def _refuse_hidden_state(self, guard: StateGuard) -> None:
        for path, why in guard.opaque[:1]:
            raise self.blame(f"uses {{}}, {why}", path)

    def _change(self, seen: StepTrace) -> Path | None:
        self._refuse_hidden_state(seen.after)
        for key, given in seen.actions.items():
            if key not in seen.results or describe(seen.results[key])[:3] != describe(given)[:3]:
                return "", f"the shape or dtype of {key[-1]!r}"
        if any(key[2] == "memory" and key not in seen.actions for key in seen.results if key[0] == "device"):
            return "", "the keys of the policy's memory"
        return seen.after.difference(seen.before)

    def _recurrence(self, seen: StepTrace) -> Recurrence:
        recurrence = Recurrence(seen, [key for key in seen.results if key[0] == "row"], _PAUSE)
        ends = {key: seen.results[key] for key in seen.actions}
        for carry, guard in ((dict(seen.actions), seen.before), (ends, seen.after)):
            if shared := self.shared(recurrence, carry, guard):
                raise shared
        for i in seen.after.pinned.intersection(recurrence.rebound):
            raise self.blame(
                "replaces {}, which is in a tuple or a class, or needs gradients", seen.after.tensor_paths[i]
            )
        return recurrence

    @contextlib.contextmanager
    def _rehearsal(self, policy: Policy | None) -> Iterator[None]:
        """On exit, put back the env, the transforms, the policy and the generators."""
        inner = self._layers[0]
        generators = [each for layer in self._layers for each in (layer.env.rng, layer.run.action_rng)]
        with contextlib.ExitStack() as stack:
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
            stack.enter_context(undisturbed(policy))
            stack.enter_context(self.support.rehearsal(self.scope))
            stack.enter_context(_without_dynamo())
            # Until its code has run, it is not known what the step reads.
            stack.callback(StateGuard(self._roots, self.scope, everything=True).snapshot())
            stack.callback(self.guard().snapshot())
            stack.enter_context(writes_undone())
            if not self.support.is_known:
                stack.enter_context(_reloaded_on_error(inner.env))
            yield

    def _trace(
        self, loop: RolloutLoop, policy: Policy | None, carry: Carry, resets: bool, answers: Mapping[str, bool]
    ) -> StepTrace:
        def step(given: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
            with contextlib.ExitStack() as stack:
                with unobserved() as recorder:
                    recorder.fixed = {id(bound) for layer in self._layers for bound in _bounds(layer.specs)}
                    *parts, own = self._split(given)
                    for layer, part in zip(self._layers, parts, strict=True):
                        stack.enter_context(layer.traced(part))
                    stack.enter_context(loop.traced(own, policy))
                return self._step(loop, given[IDS], given[EPISODES], resets)

        specs = self.stepper.specs
        options: Any = {"batch": specs.batch_size.numel(), "device": specs.device, "answers": answers}
        try:
            seen = trace_step(step, carry, self._roots, self.scope, all_work=True, **options)
        except NotCompilable:
            raise
        except Exception as error:
            raise Unsettled(error) from error
        if seen.recorder.refusal:
            raise seen.recorder.refusal
        return seen

    def _step(self, loop: RolloutLoop, ids: Tensor, episodes: Tensor, resets: bool) -> dict[Any, Tensor]:
        stepper, row = self.stepper, _Row()
        loop.record(row, 0, reset=False)
        ended = touched_envs(stepper.specs.levels, stepper.due() or {}).any()
        if resets:
            with self._only_if(ended):
                loop.restart()
        stepper.raise_pending()
        fresh = stepper.state.flags["is_init",].reshape(-1)
        numbers = fresh.cumsum(0)
        new_ids = torch.where(fresh, numbers + (episodes - 1), ids.reshape(-1)).reshape(ids.shape)
        results: dict[Any, Tensor] = {("row", key): value for key, value in row.leaves.items()}
        results["row", ("collector", "traj_ids")] = ids
        pause = torch.zeros_like(ended) if resets else ended
        return results | self.carry(loop) | {IDS: new_ids, EPISODES: episodes + numbers[-1], _PAUSE: pause}

    @contextlib.contextmanager
    def _only_if(self, ended: Tensor) -> Iterator[None]:
        """Make a reset change the user's tensors only if something has `ended`, as no eager step resets otherwise."""
        users = [stage.transform for stage in self._stages if not stage.flat]
        roots = {"env": [] if self.support.is_known else self.support.roots(), "transforms": users}
        if not any(roots.values()):
            yield
            return
        with unobserved():
            before = StateGuard(roots, self.scope)
        olds = {
            path: (tensor, tensor.clone())
            for i, (path, tensor) in enumerate(zip(before.tensor_paths, before.tensors, strict=True))
            if tensor.device == ended.device and not tensor.requires_grad
        }
        yield
        with unobserved() as recorder:
            after = StateGuard(roots, self.scope)
            written = [i for i, tensor in enumerate(after.tensors) if recorder.was_written(tensor)]
            if (shared := shared_with(after.tensors, written, range(len(after.tensors)))) is not None:
                raise self.blame(_SHARED, after.tensor_paths[shared])
        for i, (path, new) in enumerate(zip(after.tensor_paths, after.tensors, strict=True)):
            tensor, old = olds.get(path, (new, None))
            if old is None or describe(old) != describe(new):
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


def _without_dynamo() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a `torch.compile`d module runs as it was written."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def _reloaded_on_error(env: Any) -> Iterator[None]:
    """Restore `env` by its own hooks after a trial that gave no graph, as no guard may have seen all its state."""
    try:
        saved = plain_copy(env._state_dict(), "_state_dict()")
    except (TypeError, NotImplementedError) as error:
        raise NotCompilable(f"could not be taken back after a trial: {error}", "") from None
    try:
        yield
    except BaseException:
        env._load_state_dict(saved)
        raise
