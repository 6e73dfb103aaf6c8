"""Keeps track of small changes to a large tensor, such as agents marking their cells in a map.

The graph is pure, so it computes a whole new tensor for each write. Beside that, the writes are listed here as edits.
A read through an index then looks at the old tensor and at the edits. If nothing else reads the new tensor, it is never
computed, and a compiled collector applies the edits in place after each step.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.tracing.graph import Graph, Node, Value

_LARGE = 128  # With fewer elements for each env, copying the tensor costs less than applying the edits does.


class Edit(NamedTuple):
    """In the `envs` that are True, write `values` at `places`. With no places, the values fill the env's whole row."""

    envs: Tensor  # [batch]
    values: Tensor  # [batch, count], or for a fill any matrix that broadcasts to the tensor
    places: Tensor | None = None  # [batch, count]

    def apply(self, rows: Tensor) -> None:
        """Change `rows`, which is `[batch, size]`, in place."""
        if not len(envs := self.envs.nonzero()[:, 0]):
            return
        if self.places is None:
            rows.index_copy_(0, envs, self.values.expand_as(rows).index_select(0, envs))
        elif len(envs) == len(rows):
            rows.scatter_(1, self.places, self.values)
        else:
            rows.scatter_(1, self.places, self.values.where(self.envs[:, None], rows.gather(1, self.places)))


class History(NamedTuple):
    """A tensor, as the `edits` that lead to it from `start`, which is `[batch, size]`."""

    start: Tensor
    edits: Sequence[Edit]


class Edits:
    """The histories of a step's large tensors. The methods that take tensors run while the recorder is watching."""

    def __init__(self, graph: Graph, read: Callable[[Tensor], Value], unrecorded: Callable[[], Any]) -> None:
        self._graph, self._read, self._unrecorded = graph, read, unrecorded
        self._histories: dict[Node, History] = {}
        self._selecting = False

    def key(self, value: Value) -> Node:
        """Return a node that is the same for a value and for every reshape of it."""
        with self._unrecorded():  # The graph reshapes a constant at once, with torch.
            return self._graph.plain(self._graph.reshape(value, (value.shape[0], math.prod(value.shape[1:]))))

    def is_large(self, shape: Sequence[int]) -> bool:
        return self._graph.on_cpu and tuple(shape[:1]) == (self._graph.batch,) and math.prod(shape[1:]) >= _LARGE

    def find(self, value: Value) -> History | None:
        return self._histories.get(self.key(value)) if self.is_large(value.shape) else None

    def _history(self, x: Tensor) -> History:
        return self.find(self._read(x)) or History(x.reshape(len(x), -1).clone(), ())

    def _note(self, new: Tensor, old: History, *edits: Edit) -> None:
        self._histories[self.key(self._read(new))] = History(old.start, (*old.edits, *edits))

    def note_write(self, new: Tensor, old: Tensor, places: Tensor, values: Tensor, add: bool) -> None:
        """Note that `new` is `old` after writing or adding `values` at `places` along axis 1."""
        if new.ndim == 2 and self.is_large(new.shape):
            places = places.long().expand_as(values).clone()
            if add:
                same = places[:, :, None] == places[:, None]
                values = old.gather(1, places) + values[:, None].masked_fill(~same, 0).sum(2).to(old.dtype)
            self._note(new, self._history(old), Edit(new.new_ones(len(new), dtype=torch.bool), values.clone(), places))

    def where(self, mask: Tensor, one: Tensor, other: Tensor) -> Tensor | None:
        """Record `torch.where`. If the mask picks whole envs, as in a reset, that is an edit too."""
        shape = torch.broadcast_shapes(mask.shape, one.shape, other.shape)
        if self._selecting or not self.is_large(shape):
            return None
        self._selecting = True
        try:
            new = torch.where(mask, one, other)
        finally:
            self._selecting = False
        mask, one, other = mask.expand(shape), one.to(new.dtype).expand(shape), other.to(new.dtype).expand(shape)
        if (envs := self._compact(mask)) is None or envs.shape[1] > 1:
            return new
        envs = envs[:, 0].expand(len(new)).clone()
        if (values := self._compact(one)) is not None:
            self._note(new, self._history(other), Edit(envs, values))
        elif (values := self._compact(other)) is not None:
            self._note(new, self._history(one), Edit(~envs, values))
        elif later := self.find(self._read(one)):
            earlier = self._history(other)
            same_start = self.key(self._read(later.start)) is self.key(self._read(earlier.start))
            if same_start and list(map(id, later.edits[: len(earlier.edits)])) == list(map(id, earlier.edits)):
                self._note(new, earlier, *(x._replace(envs=x.envs & envs) for x in later.edits[len(earlier.edits) :]))
        return new

    def _compact(self, x: Tensor) -> Tensor | None:
        """Return `x` as one column or one row, if it has one value for each env or is the same for all envs."""
        first, *others = self._read(x).axes
        if all(axis is None for axis in others):
            return x[(slice(None), *[0] * len(others), None)].clone()
        return x[:1].reshape(1, -1).clone() if first is None else None

    def gather(self, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor | None:
        """Record `torch.gather` as a read of the tensor before its edits, corrected by each of them."""
        few = x.ndim == 2 and dim % 2 and len(index) == len(x) and index.shape[1] < x.shape[1]
        if not few or not (history := self.find(self._read(x))):
            return None
        found = history.start.gather(1, index)
        for envs, values, places in history.edits:
            if places is None:
                found = values.expand_as(x).gather(1, index).where(envs[:, None], found)
            else:
                for place, value in zip(places.split(1, 1), values.split(1, 1), strict=True):
                    found = value.where(envs[:, None] & (index == place), found)
        return found
