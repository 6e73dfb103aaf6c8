"""A traced step as a function from its state to its next state, so that it can repeat with no Python in between."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import internals, kernels
from marl_envs.tracing.edits import Edit
from marl_envs.tracing.graph import Node, Stored, Value, aten, leaves, swap
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.recorder import Recorder
from marl_envs.tracing.trace import StepTrace
from marl_envs.tracing.writeback import WriteBack, any_other_way

_VIEWS = (aten.clone.default, aten.permute.default, aten.reshape.default)  # A clone only turns an input round.


class Recurrence(WriteBack):
    """The graph of a step whose results include its own next arguments, under the same keys.

    The graph's outputs are `cells`, which hold all that the step changes, and then `row`: two flags, and the results
    that are stored for every step. The first flag says that a branch went another way, so that the step has to be
    discarded. The second is the result `pause`.

    A large source that changes in few places has no cell. The cells hold its edits, which are applied after each step.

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

        ends = [*map(results.__getitem__, trace.actions), *trace.after.tensors]
        last = {i: recorder.read(ends[i]) for i in sorted(recorder.inputs.keys() & {*self.replaced, *self.written})}
        edits = self._edits_in_place(recorder, last)
        in_place = [graph.stored(last[i]) for i in edits]
        states = [(draw, graph.stored(draw.after)) for draw in self.draws if draw.after]
        new = [
            each
            for each in dict.fromkeys([*stored, *leaves(edits, Stored), *(x for _, x in states)])
            if each not in in_place
        ]

        used, firsts = set(kernels.needed([each.node for each in (*self.row, *new)])), recorder.first_values
        nodes = {i: node for i, (node, _, _) in recorder.inputs.items() if node in used or i in edits}
        self.read = {i: graph.take_as_stored(node, firsts[i], turn=i not in edits) for i, node in nodes.items()}
        """The layout in which the graph takes each source that it reads."""
        changed = [i for i in last if i in self.read and i not in edits]
        self.carried = {source: cell for cell, source in enumerate(changed)}
        """The cell of each source that the step both reads and changes."""
        starts = {(firsts[i], self.read[i][1:]): cell for i, cell in self.carried.items()}
        shown = {self.columns[key]: recorder.read(results[key]) for key in kept}
        self.repeated = {i: starts[form] for i, x in shown.items() if (form := (x, self.row[i][1:])) in starts}
        """The cell of each part of the row that only repeats what that cell held before the step."""
        self.cells = [graph.stored(last[i], self.read[i]) for i in changed]
        self.cells += [each for each in new if each not in self.cells]
        self.edits: dict[int, list[list[int]]] = swap(edits, Stored, self.cells.index)
        """For each source that is edited in place, the cells that hold each `Edit`."""
        self.advanced = [(draw, self.cells.index(state)) for draw, state in states]
        """The draws that the graph makes itself, and the cell of each one's generator."""
        self._cells_of_values = list(map([*self.cells, *in_place].index, stored))
        self._new_tensors = internals.allocator([(x.shape, x.node.dtype) for x in self.values[len(self.written) :]])
        self.parts = kernels.partition([each.node for each in (*self.cells, *self.row)])
        self.finish(trace)

    def _left_by(self, trace: StepTrace) -> list[tuple[Any, Tensor]]:
        ends = [
            *((key, trace.results[key]) for key in trace.actions),
            *zip(trace.after.tensor_paths, trace.after.tensors, strict=True),
        ]
        rows = [(key, trace.results[key]) for key in self.columns]
        return [*super()._left_by(trace), *(ends[i] for i in self.carried), *rows]

    def _edits_in_place(self, recorder: Recorder, last: dict[int, Value]) -> dict[int, list[list[Stored]]]:
        """Return the edits of each source that the step changes only through edits, and reads only through indices."""
        graph, key, edits = self.graph, recorder.edits.key, dict[int, list[list[Stored]]]()
        for i, value in last.items():
            history, first = recorder.edits.find(value), recorder.first_values[i]
            if history and key(recorder.read(history.start)) is key(first) and value.shape == first.shape:
                edits[i] = [[graph.stored(recorder.read(x)) for x in edit if x is not None] for edit in history.edits]
        others = [graph.stored(value) for value in self.values if value not in map(last.get, edits)]
        nodes = kernels.needed([each.node for each in (*self.row, *others, *leaves(edits, Stored))])
        return {i: each for i, each in edits.items() if _only_gathered(recorder.inputs[i][0], nodes)}

    def generator_numbers(self) -> list[int]:
        """Return where each draw's generator is among the `generator_states`. This is for a step on the CPU."""
        known = [(stream, source) for stream, sources in self._generators.items() for source in sources]
        return [known.index((draw.stream, draw.generator or "torch")) for draw in self.draws]

    def edited(self, source: int, tensor: Tensor, cells: Sequence[Tensor]) -> Tensor:
        """Apply a source's edits to the contiguous `tensor`, given the `cells` after a step, and return it."""
        for numbers in self.edits[source]:
            Edit(*(cells[i] for i in numbers)).apply(tensor.view(len(tensor), -1))
        return tensor

    def commit(self, values: Sequence[Tensor], sources: Sequence[Tensor], guard: StateGuard) -> dict[Any, Tensor]:
        """Write back the `cells` and then the edited sources. The next run overwrites them, so objects get copies."""
        taken, count = [values[cell] for cell in self._cells_of_values], len(self.written)
        if self.device.type != "cpu":
            copies = [each.clone(memory_format=torch.contiguous_format) for each in taken[count:]]
        else:
            internals.copy_each(copies := self._new_tensors(), taken[count:])
        return super().commit([*taken[:count], *copies], sources, guard)

    def verify(self, outputs: Sequence[Tensor], inputs: list[Tensor]) -> None:
        """Refuse the `outputs` of a run on the `examples`, if they differ from what the traced step computed."""

        def read(outputs: Sequence[Tensor]) -> list[Tensor]:
            plain = list(map(Stored.plain, (*self.cells, *self.row), outputs))
            cells, row = plain[: len(self.cells)], plain[len(self.cells) :]
            cells += [self.edited(i, self.examples[i].clone(), cells) for i in self.edits]
            taken = [cells[i] for i in (*self._cells_of_values, *self.carried.values())]
            return [each.contiguous() for each in (*taken, *map(row.__getitem__, self.columns.values()))]

        self.require_agreement(outputs, inputs, read)


def _only_gathered(source: Node, nodes: Sequence[Node]) -> bool:
    views = {source}
    for node in nodes:
        if not views.isdisjoint(node.operands()) and node.op is not aten.gather.default:
            views.add(node)
    return all(node is source or node.op in _VIEWS for node in views)
