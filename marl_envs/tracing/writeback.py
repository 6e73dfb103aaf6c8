"""Plans how the outputs of a graph go back into the objects that the traced step changed."""

import functools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs import rng
from marl_envs.objects.snapshot import equal
from marl_envs.tracing import internals, kernels, rounding, views
from marl_envs.tracing.graph import Graph, Node, aten
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.recorder import Branch, Stream
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.trace import StepTrace
from marl_envs.tracing.views import Buffer, Move

SHARED = "writes in place to {}, which shares its memory with another tensor"
_MAX_COPIED = 2**22  # An audit copies no more bytes of a tensor than this only to see that it stays the same.


class WriteBack:
    """Rebinds what the traced step rebound, and writes in place what it wrote in place.

    The *sources* of a step are its arguments followed by the guard's tensors. A subclass makes its graph compute
    `values`: first the new contents of the `written` sources, and then each new piece of memory. Tensors that share
    memory after the eager step share it after the compiled one.

    Args:
        keys: the results that `commit` returns.
        repeats: whether the graph takes many steps before one `commit`, each on the results of the last.
    """

    parts: list[kernels.Part]

    def __init__(self, trace: StepTrace, keys: Collection[Any], repeats: bool) -> None:
        recorder, before, after = trace.recorder, trace.before, trace.after
        self.graph, self.device, self.keys, offset = recorder.graph, recorder.device, list(keys), len(trace.actions)
        self.draws, self.branches = recorder.draws, recorder.branches
        self.slots = [i for i, tensor in enumerate(after.tensors) if tensor is not before.tensors[i]]
        """The guard's tensors that the step replaces."""
        self._rebuilt = after.rebuilt(before, self.slots)
        wanted = list(
            map(recorder.view, [*(trace.results[key] for key in keys), *(after.tensors[i] for i in self.slots)])
        )
        self.replaced = {offset + i for i in self.slots}
        if repeats:
            self.replaced |= {i for i, (key, old) in enumerate(trace.actions.items()) if trace.results[key] is not old}
        self._overwritten = [source for source, (_, buffer, _) in recorder.inputs.items() if buffer.written]
        gone = self.replaced if repeats else ()
        self.written = [source for source in self._overwritten if source not in gone]
        self.values = [recorder.inputs[source][1].value for source in self.written]

        looks: dict[Buffer, set[tuple[Move, ...]]] = defaultdict(set)
        for view in wanted:
            looks[view.buffer].add(view.moves)
        numbers: dict[Buffer, int] = {}
        self._views: list[tuple[int, int | None, tuple[Move, ...]]] = []
        for i, view in enumerate(wanted):
            buffer, alone = view.buffer, len(looks[view.buffer]) == 1
            source = None if buffer.source in gone else buffer.source
            if source is None and buffer not in numbers:
                numbers[buffer] = len(self.values)
                self.values.append(views.read(self.graph, view) if alone else buffer.value)
            if source is not None or (view.moves and not alone):
                self._views.append((i, source, view.moves))
        self._numbers = [numbers.get(view.buffer, 0) for view in wanted]

        # A source that is replaced without being read may share memory with anything. So may one that holds the same
        # parameter as another, as an optimiser does, because the guard checks that it stays the same.
        read = {id(recorder.sources[i]) for i in recorder.inputs}
        twins = {offset + i for i in before.pinned if id(before.tensors[i]) in read}
        self._unread = (self.replaced | twins) - recorder.inputs.keys()
        self._generators: dict[Stream, set[torch.Generator | str]] = defaultdict(set)
        for draw in self.draws:
            default = "torch" if draw.device.type == "cpu" else str(draw.device)
            self._generators[draw.stream].add(draw.generator or default)

    def _left_by(self, trace: StepTrace) -> list[tuple[Any, Tensor]]:
        """Return what an eager step has computed, with the key or the path of each, in the order of `ends` below."""
        names, after = [*trace.actions, *trace.after.tensor_paths], trace.after
        left = [(key, trace.results[key]) for key in self.keys]
        left += [(after.tensor_paths[i], after.tensors[i]) for i in self.slots]
        return left + [(names[i], trace.recorder.sources[i]) for i in self.written]

    def _expect(self, trace: StepTrace, examples: dict[int, Tensor]) -> None:
        self._expected = [(name, tensor.detach().clone()) for name, tensor in self._left_by(trace)]
        self._guard, self.examples = trace.after, examples
        """The sources as they were before the eager step."""

    def audit(self, sources: Sequence[Tensor], step: Callable[[], StepTrace], check: Callable[[], None]) -> None:
        """Take a step from `sources` both ways, with the same draws, and refuse the graph if they differ.

        `step` takes the eager step, which the caller takes back. `check` runs the graph and calls `require_agreement`.
        """
        small = {i for i, (start, stop) in enumerate(map(_span, sources)) if start and stop - start <= _MAX_COPIED}
        olds = list(sources)
        for i in small.union(self._overwritten, self.replaced):
            olds[i] = olds[i].detach().clone(memory_format=torch.contiguous_format)
        states, trace = self.generator_states(), step()
        after, offset = trace.after, len(trace.actions)
        written = {id(sources[i]) for i in self.written}  # One parameter may be in several places.
        changes = self.replaced | {i for i, each in enumerate(sources) if id(each) in written}
        pairs = enumerate(zip(after.tensor_paths, after.tensors, olds[offset:], strict=False), offset)
        others = (path for i, (path, new, old) in pairs if i not in changes and not equal(new, old))
        if (path := after.difference(trace.before) or next(others, None)) is None:
            self._expect(trace, dict(enumerate(olds)))
            self.generator_states(states)
            check()
        elif sum(each.name != "marl_envs heartbeat" for each in threading.enumerate()) == 1:
            # With another thread, a learner may just have changed the weights.
            raise after.blame("changes {} only when it is not compiled", path)

    def finish(self, trace: StepTrace) -> None:
        """Keep copies of what the step began and ended with, and refuse a graph that could not be written back."""
        recorder, after = trace.recorder, trace.after
        if recorder.unwatched:
            raise recorder.unwatched
        for guard in (trace.before, after):
            if shared := self.shared(trace.actions, guard):
                raise shared
        for i in after.pinned.intersection(self.slots):
            raise after.blame(
                "replaces {}, which is in a tuple or a class, or has attributes or gradients", after.tensor_paths[i]
            )
        self._expect(trace, {source: copy for source, (_, _, copy) in recorder.inputs.items()})

    def shared(self, arguments: Mapping[Any, Tensor], guard: StateGuard) -> NotCompilable | None:
        """Return the refusal for an `overlap`, if there is one."""
        source = self.overlap([*arguments.values(), *guard.tensors])
        if source is None:
            return None
        return guard.blame(SHARED, [*[("a tensor that it is given",)] * len(arguments), *guard.tensor_paths][source])

    def overlap(self, sources: Sequence[Tensor], changed: Sequence[int] | None = None) -> int | None:
        """Return a source that is written in place and shares memory with another, which the graph would not see.

        With `changed`, the other sources are known not to share memory among themselves.
        """
        if changed is None or not set(changed).isdisjoint(self._overwritten):
            changed = range(len(sources))
        return shared_with(sources, self._overwritten, [i for i in changed if i not in self._unread])

    def _made(self, values: Sequence[Tensor], sources: Any) -> list[Tensor]:
        """Return the step's results, followed by the new tensors of the `slots`."""
        made = [values[i] for i in self._numbers]
        for i, source, moves in self._views:
            made[i] = views.replay(made[i] if source is None else sources[source], moves)
        return made

    def commit(self, values: Sequence[Tensor], sources: Sequence[Tensor], guard: StateGuard) -> dict[Any, Tensor]:
        """Leave the guard's objects as the eager step would, and return its results. The objects keep `values`."""
        if self.written:
            internals.copy_each([sources[i] for i in self.written], values[: len(self.written)])
        made = self._made(values, sources)
        if self._rebuilt:
            guard.renew(self._rebuilt)
        holders, keys, tensors = guard.holders, guard.keys, guard.tensors
        for i, tensor in zip(self.slots, made[len(self.keys) :], strict=False):
            tensors[i] = holders[i][keys[i]] = tensor
        return dict(zip(self.keys, made, strict=False))

    def require_agreement(
        self, outputs: Sequence[Tensor], inputs: list[Tensor], read: Callable[..., Any] = list
    ) -> None:
        """Refuse a graph whose `outputs`, for the `inputs` of an eager step, are not what that step computed.

        `read` turns the outputs into `values`, followed by what a subclass adds to `_left_by`.
        """

        def ends(outputs: Sequence[Tensor]) -> list[Tensor]:
            values = read(outputs)
            sources = self.examples | dict(zip(self.written, values, strict=False))
            made = [*self._made(values, sources), *values[: len(self.written)], *values[len(self.values) :]]
            return made[: len(self._expected)]

        jittered = functools.cache(lambda: rounding.jittered_kernel(self.parts, self.graph.batch, self.device))
        got, expected = ends(outputs), self._expected
        wrong = rounding.disagreement(got, [each for _, each in expected], lambda: ends(jittered()(list(inputs))))
        guard, self._expected, self.examples = self._guard, [], {}
        if wrong is not None:
            name = expected[wrong][0]
            if name not in guard.places:  # It is the key of a result, and the key in the data comes last.
                name = (repr(name[-1] if isinstance(name[-1], tuple) else name),)
            raise guard.blame("gave other results once compiled, in {}", name)

    def generator_states(self, states: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Return the states of the generators that the step draws from. With `states`, first put those back."""
        found: list[Tensor] = []
        for stream, sources in self._generators.items():
            with stream():
                for source in sources:
                    generator: Any = rng.global_generators()[source] if isinstance(source, str) else source
                    if states is not None:
                        generator.set_state(states[len(found)])
                    found.append(generator.get_state())
        return found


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
