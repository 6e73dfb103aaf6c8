"""Compiles a minibatch's update: the loss, its gradient and the optimiser's step, as one graph."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from marl_envs import rng
from marl_envs.learn import optimizers
from marl_envs.objects.code import Reach
from marl_envs.objects.snapshot import Snapshot
from marl_envs.tracing import internals
from marl_envs.tracing.compiled import CompiledFunction
from marl_envs.tracing.cpu import CpuKernel
from marl_envs.tracing.cpu.compiler import HAS_BFLOAT16
from marl_envs.tracing.engine import Engine
from marl_envs.tracing.guard import StateGuard, describe
from marl_envs.tracing.kernels import Library
from marl_envs.tracing.program import Program
from marl_envs.tracing.refusal import TRACED, NotCompilable
from marl_envs.tracing.trace import StepTrace, unobserved
from marl_envs.tracing.undo import noted_writes

MAX_SIZES = 4  # Each size of minibatch is compiled for.
_TOO_MANY = f"its minibatches come in more than {MAX_SIZES} sizes"


class _AsWritten:
    """Calls the update. It also lists what a guard would not find: the weights' gradients and the optimisers' state."""

    def __init__(self, update: Callable[..., Any]) -> None:
        self.update = update
        self.weights, self.gradients, self.optimizers, self.states = (list[Any]() for _ in range(4))

    def __call__(self, arguments: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            if traced := TRACED.get():
                with unobserved():
                    numbers = {key[1]: each for key, each in arguments.items() if key[0] == "group"}
                    for optimizer, state in zip(self.optimizers, self.states, strict=True):
                        hook = functools.partial(optimizers.record_step, numbers, state)
                        stack.enter_context(optimizer.register_step_pre_hook(hook))
                stack.enter_context(optimizers.Gradients(self.weights))
            returned = self.update(*(each for key, each in arguments.items() if key[0] == "arguments"))
        named = returned if isinstance(returned, dict) else {} if returned is None else {None: returned}
        if not all(isinstance(each, Tensor | float | int) for each in named.values()):
            raise TypeError("An update must return None, a tensor, a number, or a dict of tensors and numbers.")
        number = functools.partial(torch.tensor, device=arguments["arguments", 0].device)
        results = {("returned", k): x.detach().clone() if torch.is_tensor(x) else number(x) for k, x in named.items()}
        for i, (weight, old) in enumerate(zip(self.weights, self.gradients, strict=True) if traced else ()):
            if (old is None) != (weight.grad is None):
                results["cleared" if weight.grad is None else "gradient", i] = weight.grad if old is None else old
            elif old is not weight.grad:
                old.copy_(weight.grad)  # With its gradients in place, the graph can go straight to the next minibatch.
        return results


class _Update(CompiledFunction):
    owner, name, log = "The update", "the update", logging.getLogger("marl_envs.learn")
    limits = CompiledFunction.limits._replace(compiles=12)  # One function may train several networks in turn.
    bfloat16 = False
    """Whether to run matrix products in bfloat16, from a second library of compiled code."""

    @functools.cached_property
    def _rounded(self) -> Library:
        return Library(functools.partial(CpuKernel, bfloat16=True), self._batch, self._device)

    def _link(self, program: Program, seen: StepTrace) -> None:
        super()._link(program, seen)
        if self.bfloat16 and self._device.type == "cpu":
            self._rounded.build(program.parts)
            program.run_as(self._rounded)

    def engine(self) -> Engine:
        return Engine(constants=(CompiledFunction, Optimizer))

    def take(self, minibatches: list[Tensor], arguments: dict[Any, Tensor]) -> list[dict[Any, Tensor]]:
        """Update with the first few of `minibatches`, and return the results. After a trace, there may be none."""
        root, known = self._root, [each for each in self._root.optimizers if type(each) in optimizers.KINDS]
        root.gradients[:] = [each.grad for each in root.weights]
        root.states[:] = [each.state if each in known else None for each in root.optimizers]
        for optimizer, group in ((each, group) for each in known for group in each.param_groups if group["params"]):
            key, numbers = optimizers.settings(optimizer, group)
            arguments["group", id(group), key] = numbers
        if any(each.requires_grad for each in arguments.values()):
            self.fall_back("one of its arguments needs gradients: detach it, or reach it through an attribute")
        elif self._current and any(map(internals.has_hooks, root.weights)):
            self.fall_back("a parameter has a hook on its gradient")
        if self.reason is not None:
            return []
        # Most optimisers count their steps on the CPU, where a graph on a GPU cannot.
        apart = [own for each in known for w, own in each.state.items() if own.get("step", w).device != w.device]
        try:
            for own in apart:
                own["step"] = own["step"].to(self._device)
            done = self._run_many(minibatches, arguments)
        finally:
            for own in apart:
                own["step"] = own["step"].cpu()
        for (kind, i), gradient in done[-1].items() if done else ():
            if kind != "returned":
                root.weights[i].grad = gradient if kind == "gradient" else None
        return done

    def _run_many(self, minibatches: list[Tensor], arguments: dict[Any, Tensor]) -> list[dict[Any, Tensor]]:
        current = self._in_force(arguments)
        sources = [*arguments.values(), *current.guard.tensors] if current else []
        if not (current and current.guard.is_intact() and current.graph.overlap(sources + minibatches[1:]) is None):
            return [] if (results := self._look_again(arguments)) is None else [results]
        if self._audit_is_due(at_reset=False) and not self._passes_audit(current, arguments, at_reset=False):
            return []
        start = time.perf_counter()
        steady = all(kind == "returned" for kind, _ in current.graph.keys)
        done = current.graph.repeat(sources, minibatches if steady else minibatches[:1])
        self._count_compiled(len(done))
        self.compiled_steps += len(done)
        for arguments["arguments", 0] in () if done else minibatches:  # The graph draws, or runs on a GPU.
            steps = self.compiled_steps
            done.append(self._run(current, arguments))
            if not (steady and self.compiled_steps > steps and self._in_force(arguments)):
                break
        self._until_audit -= time.perf_counter() - start
        return done

    @contextlib.contextmanager
    def _rehearsal(self, actions: Mapping[Any, Tensor], records: bool) -> Iterator[Callable[[], StepTrace]]:
        try:
            with super()._rehearsal(actions, records) as step:
                yield step
        finally:
            for weight, gradient in zip(self._root.weights, self._root.gradients, strict=True):
                weight.grad = gradient

    def _trace_and_learn(self, arguments: Mapping[Any, Tensor], setting: list[Any]) -> Any:
        """Trace one update and take it back, so that the graph takes it, as it does in a run that was never stopped.

        An update that is refused or that changes Python's state stays done, and its results are returned.
        """
        root, first = self._root, not self._scope.codes
        reach = Reach({"update": root.update}, enter=lambda _, place: type(place.get()) is not CompiledUpdate)
        before = Snapshot(reach.places, lambda _, value: not issubclass(type(value), Tensor | Optimizer))
        known = set(map(id, root.weights + root.optimizers))
        new = {id(each): each for each in before.values.values() if id(each) not in known}.values()
        root.weights += [each for each in new if issubclass(type(each), Tensor) and each.requires_grad and each.is_leaf]
        root.optimizers += [each for each in new if issubclass(type(each), Optimizer)]
        if len(root.weights + root.optimizers) > len(known):
            for _ in root.optimizers[:1]:  # On its first call, zero_grad sets up parts of torch.
                torch.optim.SGD([torch.zeros(())]).zero_grad()
            return None
        streams = {name: state for name, state in rng.global_state().items() if torch.is_tensor(state)}
        with noted_writes() as undo:
            seen = self._trace(arguments, all_work=False)
        try:
            if refusal := seen.recorder.refusal:
                if refusal.what != optimizers.FIRST_STEP:
                    raise refusal
                self._count_trace(seen.after)
                return seen.results
            (guard := StateGuard(root, self._scope)).require_watchable()
            used = {each for each in guard.values.values() if issubclass(type(each), Optimizer)}
            if not used.issubset(root.optimizers) or (used and "param_groups" in self._scope.users_attributes):
                raise NotCompilable("reads an optimiser's param_groups", self._scope.line_of("param_groups"))
            if not first:
                self._learn(seen, setting)
        except NotCompilable as refusal:
            self.fall_back(f"the step {refusal}")
            return seen.results
        changed = [(before.values[path], before.places[path].get()) for path in before.changes()]
        if not (reach.complete and (seen.new_code or self._current)) or not all(
            isinstance(each, Tensor | torch.Generator) for pair in changed for each in pair
        ):
            return seen.results
        undo()
        before.restore()
        rng.set_global_state(streams)
        for weight, gradient in zip(root.weights, root.gradients, strict=True):
            weight.grad = gradient
        return None


class CompiledUpdate:
    """Repeats `update`, a function of tensors that trains some weights, over the minibatches of a batch.

    `update` may call `backward()`, clip gradients and step Adam, AdamW, RMSprop or SGD. Its first argument is the
    minibatch: its rows, or their indices. What cannot be compiled runs as written, with one warning.

    Args:
        bfloat16: let the compiled matrix products round their factors to bfloat16, on a CPU where that is faster:
            AMD's, from Zen 4 on. Sums, weights and all else stay float32. Other devices ignore it.
    """

    _wants_bfloat16 = False

    def __init__(self, update: Callable[..., Any], *, bfloat16: bool = False) -> None:
        self._eager, self._wants_bfloat16 = _AsWritten(update), bfloat16
        self._by_size: dict[int, _Update] = {}

    @property
    def bfloat16(self) -> bool:
        """Whether bfloat16 was asked for and is faster on this CPU."""
        return self._wants_bfloat16 and HAS_BFLOAT16

    @property
    def compiled(self) -> bool:
        """Whether the compiled path is in use. It starts as True."""
        return self.compile_reason is None

    @property
    def compile_reason(self) -> str | None:
        """Why the update has fallen back, or None."""
        return next((each.reason for each in self._by_size.values() if each.reason), None)

    @property
    def torch_operators(self) -> list[str]:
        """The operators in the compiled update that torch still runs, because they have no generated code."""
        return sorted({name for each in self._by_size.values() for name in each.torch_operators})

    def __call__(self, minibatches: Iterable[Tensor], *others: Tensor) -> list[Any]:
        """Return `[update(minibatch, *others) for minibatch in minibatches]`, with each number as a detached tensor."""
        minibatches, done = list(minibatches), list[dict[Any, Tensor]]()
        if not (all(map(torch.is_tensor, (*minibatches, *others))) and all(each.ndim for each in minibatches)):
            raise TypeError("Expected minibatches that are tensors with an entry for each row, and then tensors.")
        with torch.no_grad():
            while len(done) < len(minibatches):
                alike = list(next(itertools.groupby(minibatches[len(done) :], describe))[1])
                arguments = {("arguments", i): each for i, each in enumerate((alike[0], *others))}
                size = len(alike[0])
                if self.compiled and size and size not in self._by_size:
                    obstacle = _TOO_MANY if len(self._by_size) == MAX_SIZES else None
                    self._by_size[size] = _Update(self._eager, self._eager, size, alike[0].device, obstacle)
                if self.compiled and size in self._by_size:
                    self._by_size[size].bfloat16 = self.bfloat16  # A copy may have moved to another CPU.
                    done += self._by_size[size].take(alike, arguments)
                else:
                    done.append(self._eager(arguments))
        named = ({name: value for (kind, name), value in each.items() if kind == "returned"} for each in done)
        return [each.get(None, each or None) for each in named]
