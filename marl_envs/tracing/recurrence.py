"""A traced step as a function from its state to its next state, so that it can repeat with no Python in between."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import kernels
from marl_envs.tracing.graph import Stored
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.trace import StepTrace
from marl_envs.tracing.writeback import WriteBack, any_other_way


class Recurrence(WriteBack):
    """The graph of a step whose results include its own next arguments, under the same keys.

    The graph's outputs are `cells`, which hold all that the step changes, and then `row`: two flags, and the results
    that are stored for every step. The first flag says that a branch went another way, so that the step has to be
    discarded. The second is the result `pause`.

    Args:
        kept: the keys of the results that make up the row.
    """

    def __init__(self, trace: StepTrace, kept: Collection[Any], pause: Any) -> None:
        recorder, results = trace.recorder, trace.results
        super().__init__(trace, [key for key in results if key != pause and key not in kept], repeats=True)
        graph, self.answers = self.graph, recorder.answers
        stored = list(map(graph.stored, self.values))
        flag = graph.stored(graph.reshape(recorder.read(results[pause]), ()))
        columns = {key: graph.stored(recorder.read(results[key])) for key in kept}
        self.row = [Stored(any_other_way(graph, self.branches), (), ()), flag, *dict.fromkeys(columns.values())]
        self.columns = {key: self.row.index(node, 2) for key, node in columns.items()}

        used, firsts = set(kernels.needed([each.node for each in (*self.row, *stored)])), recorder.first_values
        self.read = {i: graph.take_as_stored(n, firsts[i]) for i, (n, _, _) in recorder.inputs.items() if n in used}
        """The layout in which the graph takes each source that it reads."""
        ends = [*map(results.__getitem__, trace.actions), *trace.after.tensors]
        changed = sorted(self.read.keys() & {*self.replaced, *self.written})
        self.carried = {source: cell for cell, source in enumerate(changed)}
        """The cell of each source that the step both reads and changes."""
        self.cells = [graph.stored(recorder.read(ends[i]), self.read[i]) for i in changed]
        self.cells += [each for each in dict.fromkeys(stored) if each not in self.cells]
        self._cells_of_values = list(map(self.cells.index, stored))
        self.parts = kernels.partition([each.node for each in (*self.cells, *self.row)])
        self.finish(trace, [*(ends[i] for i in changed), *(results[key] for key in kept)])

    def commit(self, values: Sequence[Tensor], sources: Sequence[Tensor], guard: StateGuard) -> dict[Any, Tensor]:
        """Write back the contents of the `cells`. The next run overwrites them, so the objects get copies."""
        taken, count = [values[cell] for cell in self._cells_of_values], len(self.written)
        taken[count:] = [each.clone(memory_format=torch.contiguous_format) for each in taken[count:]]
        return super().commit(taken, sources, guard)

    def verify(self, outputs: Sequence[Tensor], inputs: list[Tensor]) -> None:
        """Refuse the `outputs` of a run on the `examples`, if they differ from what the traced step computed."""

        def read(outputs: Sequence[Tensor]) -> list[Tensor]:
            plain = list(map(Stored.plain, (*self.cells, *self.row), outputs))
            rows = (len(self.cells) + i for i in self.columns.values())
            return [plain[i].contiguous() for i in (*self._cells_of_values, *self.carried.values(), *rows)]

        self.require_agreement(outputs, inputs, read)
