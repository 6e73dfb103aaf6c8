"""Runs a traced step's graph: picks its inputs from the live objects, and writes its outputs back."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import cuda, internals, kernels
from marl_envs.tracing.graphs import plain_modes
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.trace import StepTrace
from marl_envs.tracing.writeback import WriteBack, any_other_way


class Program(WriteBack):
    """The graph of a single step. Nothing is changed until the graph has run and its branches have been confirmed."""

    def __init__(self, trace: StepTrace) -> None:
        super().__init__(trace, trace.results, repeats=False)
        recorder = trace.recorder
        flag = [any_other_way(self.graph, self.branches)] if self.branches else []
        states = [draw.after for draw in self.draws if draw.after]
        self._advanced = list(enumerate((draw for draw in self.draws if draw.after), len(self.values)))
        self.parts = kernels.partition([*map(self.graph.plain, [*self.values, *states]), *flag])
        self.has_parameters = any(recorder.sources[i].requires_grad for i in recorder.inputs if i >= len(trace.actions))
        self.finish(trace)

    def link(self, library: kernels.Library, trace: StepTrace) -> None:
        """Take the compiled code from `library`, and check it against the traced step."""
        recorder = trace.recorder
        self._linked = linked = library.link(self.parts)
        self._copies: list[list[Tensor]] | None = None
        replays = self.device.type == "cuda" and torch.backends.cuda.is_built()
        self.kernel: internals.Kernel = cuda.Replay(linked, self.device) if replays else linked
        self._exact = self.kernel
        numbers = {node: source for source, (node, _, _) in recorder.inputs.items()}
        numbers |= {draw.node: len(recorder.sources) + i for i, draw in enumerate(self.draws)}
        self._inputs = [numbers[node] for node in linked.inputs]

        sources = self.examples | {len(recorder.sources) + i: draw.result for i, draw in enumerate(self.draws)}
        outputs = self.kernel(self.inputs(sources))
        self.require_agreement(outputs, self.inputs(sources))
        memory = [tensor.untyped_storage().data_ptr() for tensor in (*outputs, *self.inputs(sources)) if tensor.numel()]
        own = all(memory.count(tensor.untyped_storage().data_ptr()) == 1 for tensor in outputs if tensor.numel())
        if not (own and all(tensor.is_contiguous() for tensor in outputs)):
            raise NotCompilable("gave results that share memory once compiled", "")

    def run_as(self, library: kernels.Library) -> None:
        """From now on run the code of another library, whose products are less exact. Audits still check the first."""
        self.kernel = self._linked = library.link(self.parts)

    def check(self) -> None:
        """Run the graph on the `examples` with new draws, and compare it with the eager step, if it can take that."""
        inputs = self.inputs([*self.examples.values(), *(draw.again() for draw in self.draws)])
        with plain_modes(self.device):
            outputs = self._exact(list(inputs))
            if not (self.branches and outputs[-1].item()):
                self.require_agreement(outputs, inputs)

    def inputs(self, sources: Sequence[Tensor] | dict[int, Tensor]) -> list[Tensor]:
        """Pick the graph's inputs from the sources followed by the draws."""
        return [sources[i] for i in self._inputs]

    def attempt(self, sources: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the graph's outputs. If the step has to be eager, return None and leave the generators unmoved."""
        if self.has_parameters and torch.is_grad_enabled():
            return None
        states = self.generator_states() if self.draws else []
        try:
            outputs = self.kernel(self.inputs([*sources, *[draw.again() for draw in self.draws]]))
            if not (self.branches and outputs[-1].item()):
                for i, draw in self._advanced:
                    draw.advance(outputs[i])
                return outputs
        except (RuntimeError, IndexError):
            pass  # An input was resized or an index is out of range. The eager step copes, or raises the usual error.
        self.generator_states(states)
        return None

    def repeat(self, sources: Sequence[Tensor], firsts: Sequence[Tensor]) -> list[dict[Any, Tensor]]:
        """Run the graph with each of `firsts` as the first source, for as long as it can be, and return the results.

        The runs take turns to write two copies of the state, and the last one is copied into the sources. The caller
        has checked the sources' shapes and dtypes, and that there is no `overlap`.
        """
        if self.slots or self.draws or 0 in self.written or self.kernel is not self._linked:
            return []  # A CUDA graph has memory of its own.
        written, done = [sources[i] for i in self.written], list[dict[Any, Tensor]]()
        if self._copies is None:
            with torch.inference_mode(False):
                forms: list[Any] = [sources[0], *self.parts[-1].outputs]
                self._copies = [[sources[0].new_empty(x.shape, dtype=x.dtype) for x in forms] for _ in range(2)]
        turns, given = [], list(sources)
        for (first, *olds), (_, *news) in itertools.permutations(self._copies):
            for i, tensor in zip((0, *self.written), (first, *olds), strict=False):
                given[i] = tensor
            turns.append((first, self._linked.bind([x.contiguous() for x in self.inputs(given)], news), news))
        internals.copy_each(self._copies[0][1 : 1 + len(written)], written)
        try:
            for (first, calls, news), value in zip(itertools.cycle(turns), firsts):
                first.copy_(value)
                for call in calls:
                    call()
                if self.branches and news[-1].item():
                    break
                done.append(dict(zip(self.keys, map(Tensor.clone, self._made(news, sources)), strict=True)))
        except (RuntimeError, IndexError):
            pass  # The eager step raises the usual error.
        finally:  # After Ctrl-C, the runs that have finished still count.
            internals.copy_each(written, self._copies[len(done) % 2][1 : 1 + len(written)])
        return done
