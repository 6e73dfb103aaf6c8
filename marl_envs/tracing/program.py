"""Runs a traced step's graph: picks its inputs from the live objects, and writes its outputs back."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import internals, kernels, rounding, views
from marl_envs.tracing.graph import Graph, Node, aten
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.recorder import Branch
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.trace import StepTrace
from marl_envs.tracing.views import Buffer, Move, View


class Program:
    """Does to the simulator's objects what the traced step did: it rebinds what that rebound, and writes in place
    what that wrote in place. Nothing is touched until the graph has run and its branches have been confirmed.

    Sources are the actions followed by the guard's tensors.
    """

    def __init__(self, trace: StepTrace) -> None:
        recorder, before, after = trace.recorder, trace.before, trace.after
        graph = recorder.graph
        self.action_keys = list(trace.actions)
        self.result_keys = list(trace.results)
        self.branches = recorder.branches
        self.draws = recorder.draws
        self.slots = [i for i, tensor in enumerate(after.tensors) if tensor is not before.tensors[i]]
        self.left = [*trace.results.values(), *(after.tensors[i] for i in self.slots)]
        wanted = [recorder.view(tensor) for tensor in self.left]
        if recorder.stranger:
            raise recorder.stranger
        self.written = [source for source, (_, buffer, _) in recorder.inputs.items() if buffer.written]
        outputs = [graph.plain(recorder.inputs[source][1].value) for source in self.written]
        self._places, self._views = _plan(graph, wanted, outputs)
        if self.branches:
            outputs.append(any_other_way(graph, self.branches))
        self.parts = kernels.partition(outputs)
        self._sources = {node: source for source, (node, _, _) in recorder.inputs.items()}
        self._count = len(recorder.sources)
        self.has_parameters = any(recorder.sources[i].requires_grad for i in recorder.inputs if i >= len(trace.actions))
        # A slot that is rebound without being read may share memory with anything.
        offset = len(self.action_keys)
        self._unread = {offset + i for i in self.slots} - recorder.inputs.keys()
        # So may one that holds the very parameter of another, as an optimiser does. The guard sees that it stays so.
        read = {id(recorder.sources[i]) for i in recorder.inputs}
        self._unread |= {offset + i for i in before.pinned if id(before.tensors[i]) in read} - recorder.inputs.keys()

    def link(self, library: kernels.Library) -> None:
        self._linked = linked = library.link(self.parts)
        self._copies: list[list[Tensor]] | None = None
        self.kernel: internals.Kernel = linked
        drawn = {draw.node: self._count + i for i, draw in enumerate(self.draws)}
        self._inputs = [(self._sources | drawn)[node] for node in linked.inputs]

    def inputs(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """Pick the graph's inputs from the sources followed by the draws."""
        return [sources[i] for i in self._inputs]

    def generators(self) -> list[torch.Generator]:
        """Return every generator that a draw may use."""
        found = [torch.default_generator, *(draw.generator for draw in self.draws if draw.generator is not None)]
        device = self.draws[0].result.device
        return found + ([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])

    def attempt(self, sources: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the graph's outputs, or None if this step is one for the eager step."""
        if self.has_parameters and torch.is_grad_enabled():
            return None
        try:
            outputs = self.kernel(self.inputs(sources))
        except (RuntimeError, IndexError):
            return None  # an input was resized or an index is out of range: the eager step copes, or says so properly
        return None if self.branches and outputs[-1].item() else outputs

    def repeat(self, sources: Sequence[Tensor], firsts: Sequence[Tensor]) -> int:
        """Run the graph with each of `firsts` as the first source, and return for how many in a row it could be run.

        What it writes goes back and forth between two copies, and into the sources at the end. The caller has checked
        the sources' shapes and dtypes, and that there is no `overlap`.
        """
        if self.slots or self.draws or self.result_keys or not self.written or 0 in self.written:
            return 0
        if self.kernel is not self._linked:  # A CUDA graph has memory of its own.
            return 0
        written, done = [sources[i] for i in self.written], 0
        if self._copies is None:
            flag = [sources[0].new_empty((), dtype=torch.bool)] if self.branches else []
            with torch.inference_mode(False):
                self._copies = [[x.new_empty(x.shape) for x in (sources[0], *written, *flag)] for _ in range(2)]
        turns, given = [], list(sources)
        for (first, *olds), (_, *news) in itertools.permutations(self._copies):
            for i, tensor in zip((0, *self.written), (first, *olds), strict=False):
                given[i] = tensor
            turns.append((first, self._linked.bind([x.contiguous() for x in self.inputs(given)], news), news[-1]))
        internals.copy_each(self._copies[0][1 : 1 + len(written)], written)
        try:
            for (first, calls, other_way), value in zip(itertools.cycle(turns), firsts):
                first.copy_(value)
                for call in calls:
                    call()
                if self.branches and other_way.item():
                    break
                done += 1
        except (RuntimeError, IndexError):
            pass  # The eager step says so properly.
        finally:  # Ctrl-C loses none of the runs that are over.
            internals.copy_each(written, self._copies[done % 2][1 : 1 + len(written)])
        return done

    def overlap(self, sources: Sequence[Tensor], changed: Sequence[int] | None = None) -> int | None:
        """Return a source that is written in place and shares memory with another, which the graph would not see.

        With `changed`, the other sources are known not to share memory among themselves.
        """
        if changed is None or not set(changed).isdisjoint(self.written):
            changed = range(len(sources))
        return shared_with(sources, self.written, [i for i in changed if i not in self._unread])

    def results(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
        """Return the step's results followed by the new tensors of the slots that it rebinds."""
        made = [outputs[i] for i in self._places]
        for i, source, moves in self._views:
            made[i] = views.replay(made[i] if source is None else sources[source], moves)
        return made

    def commit(self, outputs: Sequence[Tensor], sources: Sequence[Tensor], guard: StateGuard) -> dict[Any, Tensor]:
        if self.written:
            internals.copy_each([sources[i] for i in self.written], outputs[: len(self.written)])
        made = self.results(outputs, sources)
        holders, keys, tensors = guard.holders, guard.keys, guard.tensors
        for i, tensor in zip(self.slots, made[len(self.result_keys) :], strict=False):
            tensors[i] = holders[i][keys[i]] = tensor
        return dict(zip(self.result_keys, made, strict=False))

    def verify(self, trace: StepTrace) -> None:
        """Run the graph on what the traced step started from, and refuse it if it ends anywhere else."""
        recorder = trace.recorder
        sources = [*recorder.sources, *(draw.result for draw in self.draws)]
        for source, (_, _, copy) in recorder.inputs.items():
            sources[source] = copy

        def ends(outputs: Sequence[Tensor]) -> list[Tensor]:
            return [*self.results(outputs, recorder.sources), *outputs[: len(self.written)]]

        jittered = functools.cache(lambda: rounding.jittered_kernel(self.parts, recorder.graph.batch, recorder.device))
        outputs = self.kernel(self.inputs(sources))
        expected = [*self.left, *map(recorder.sources.__getitem__, self.written)]
        agree = rounding.agree(ends(outputs), expected, lambda: ends(jittered()(self.inputs(sources))))
        memory = [tensor.untyped_storage().data_ptr() for tensor in (*outputs, *self.inputs(sources)) if tensor.numel()]
        own = all(memory.count(tensor.untyped_storage().data_ptr()) == 1 for tensor in outputs if tensor.numel())
        if not (own and all(tensor.is_contiguous() for tensor in outputs) and agree):
            raise NotCompilable("gave other results once compiled", "")
        self.left = []


def shared_with(sources: Sequence[Tensor], written: Sequence[int], among: Sequence[int]) -> int | None:
    """Return one of the `written` sources that shares memory with another of those in `among`."""
    changing, reach, furthest = set(written), 0, -1
    for start, stop, i in sorted((*_span(sources[i]), i) for i in changing.union(among)) if written and among else ():
        if start < min(stop, reach) and changing.intersection((i, furthest)):
            return i if i in changing else furthest
        if stop > max(start, reach):
            reach, furthest = stop, i
    return None


def _span(tensor: Tensor) -> tuple[int, int]:
    try:
        start = tensor.data_ptr()
    except RuntimeError:  # It only wraps another tensor, as one does that `vmap` has left in a module.
        return 0, 0
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
    return start, start + (last + 1) * tensor.element_size()


def _plan(
    graph: Graph, wanted: Sequence[View], outputs: list[Node]
) -> tuple[list[int], list[tuple[int, int | None, tuple[Move, ...]]]]:
    """Add outputs for the wanted tensors. Return each one's output, and the views to take of outputs or sources.

    Tensors that share memory after the eager step share it after the compiled one.
    """
    looks: Mapping[Buffer, set[tuple[Move, ...]]] = defaultdict(set)
    for view in wanted:
        looks[view.buffer].add(view.moves)
    numbers: dict[Buffer, int] = {}
    taken = []
    for i, view in enumerate(wanted):
        buffer = view.buffer
        alone = len(looks[buffer]) == 1
        if buffer.source is None and buffer not in numbers:
            numbers[buffer] = len(outputs)
            outputs.append(graph.plain(views.read(graph, view) if alone else buffer.value))
        if buffer.source is not None or (view.moves and not alone):
            taken.append((i, buffer.source, view.moves))
    return [numbers.get(view.buffer, 0) for view in wanted], taken


def any_other_way(graph: Graph, branches: Sequence[Branch]) -> Node:
    """Return one flag: whether any branch goes another way than it did. Tests of the same shape share one reduction."""
    if not branches:
        return graph.constant(torch.tensor(False, device="cpu")).node
    merged: dict[tuple[int, ...], Node] = {}
    for node, answer in dict.fromkeys(branch[:2] for branch in branches):
        whole = node.op is (aten.all.dims if answer else aten.any.dims) and node.args[0].dtype == torch.bool
        node = node.args[0] if whole and not node.shape else node
        if answer:
            node = graph.add(aten.logical_not.default, (node,), node.shape, torch.bool)
        if node.shape in merged:
            node = graph.add(aten.logical_or.default, (merged[node.shape], node), node.shape, torch.bool)
        merged[node.shape] = node
    flag, *others = (graph.add(aten.any.default, (node,), (), torch.bool) for node in merged.values())
    for other in others:
        flag = graph.add(aten.logical_or.default, (flag, other), (), torch.bool)
    return flag
