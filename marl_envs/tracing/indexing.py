"""Reads and writes through index tensors, recorded so that each env touches only its own part of a tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import internals
from marl_envs.tracing.axes import positions
from marl_envs.tracing.edits import Edits
from marl_envs.tracing.graph import Value

# A write compares each of its indices with every position, so torch is faster when there are many of both.
_FEW_WRITES, _MAX_WRITES, _MAX_COMPARISONS = 8, 64, 2**15
_MIN_ROWS = 8  # A shorter index may equal 0, 1, 2, ... by chance.

Indices = Sequence[Tensor | None]


def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, value.to(x) if isinstance(value, Tensor) else x.new_full((), value), x)


class Indexing:
    """The `operators` take the place of torch's, as those of `axes` do.

    Args:
        read: returns a tensor's value in the graph.
        require: makes the graph valid only for steps on which a mask is all True.
    """

    def __init__(self, edits: Edits, read: Callable[[Tensor], Value], require: Callable[[Tensor], None]) -> None:
        self._edits, self._read, self._require = edits, read, require
        self.operators: dict[str, Callable[..., Tensor | None]] = {
            "where": edits.where,
            "masked_fill": _masked_fill,
            "gather": edits.gather,
            "index": self._index,
            "index_put": self._index_put,
            "scatter": functools.partial(self._scatter, False),
            "scatter_add": functools.partial(self._scatter, True),
        }

    def _names_each_row(self, x: Tensor, index: Tensor) -> bool:
        """Return whether `index` is `arange(len(x))` along its first axis."""
        if index.shape[:1] != x.shape[:1] or (len(x) < _MIN_ROWS and self._read(index).node.data is None):
            return False
        same = index == positions(index, 0)
        if found := internals.all_true(same):
            self._require(same)
        return found

    def _places(self, x: Tensor, indices: Indices) -> tuple[list[int], Tensor] | None:
        """Return the indexed axes after the first, and the flat places along them, as `[len(x) or 1, count]`.

        Returns None if a row of `x` is indexed on behalf of another.
        """
        given = {dim: index for dim, index in enumerate(indices) if index is not None}
        if not max(given) or any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
            return None
        given = dict(zip(given, torch.broadcast_tensors(*given.values()), strict=True))
        if (rows := given.pop(0, None)) is not None and not self._names_each_row(x, rows):
            return None
        places: Any = 0
        for dim, index in given.items():
            self._require((index >= -x.shape[dim]) & (index < x.shape[dim]))
            places = torch.where(index.int() < 0, index.int() + x.shape[dim], index.int()) + places * x.shape[dim]
        return list(given), places.reshape(1 if rows is None else len(x), -1)

    def _index(self, x: Tensor, indices: Indices) -> Tensor | None:
        if indices[0] is None or (found := self._places(x, indices)) is None:
            return None
        dims, places = found
        rows = x.movedim(dims, list(range(1, len(dims) + 1))).flatten(1, len(dims))
        return rows.gather(1, places[(..., *[None] * (rows.ndim - 2))].expand(-1, -1, *rows.shape[2:]).long())

    def _index_put(self, x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor | None:
        *skipped, mask = indices
        if mask is not None and mask.dtype == torch.bool and all(each is None for each in skipped) and not values.ndim:
            # The gradient of `logits[~legal] = -1e10` is such a write.
            mask, values = mask[(..., *[None] * (x.ndim - len(skipped) - mask.ndim))], values.to(x.device)
            return torch.where(mask, x + values if accumulate else values, x)
        if (found := self._places(x, indices)) is None:
            return None
        dims, places = found
        front = list(range(1, len(dims) + 1))
        moved = x.movedim(dims, front)
        rest = [len(x), *moved.shape[len(dims) + 1 :]]
        shape = torch.broadcast_shapes(*(index.shape for index in indices if index is not None))
        # torch puts the indices' axes where the indexed ones were if those are adjacent, and otherwise first.
        if indices[0] is not None:
            values = values.expand(*shape, *rest[1:])
        else:
            at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
            values = values.expand(*rest[:at], *shape, *rest[at:]).reshape(*rest[:at], -1, *rest[at:]).movedim(at, 1)
        values = values.to(x.device).reshape(len(x), -1, *rest[1:])
        rows = self._put(moved.flatten(1, len(dims)), places[(..., *[None] * len(rest[1:]))], values, accumulate)
        return None if rows is None else rows.reshape(moved.shape).movedim(front, dims)

    def _scatter(self, add: bool, x: Tensor, dim: int, index: Tensor, src: Any, reduce: Any = None) -> Tensor | None:
        dim %= x.ndim
        if reduce or not dim or index.select(dim, 0).shape != x.select(dim, 0).shape:
            return None
        self._require((index >= 0) & (index < x.shape[dim]))
        values = src[tuple(map(slice, index.shape))] if isinstance(src, Tensor) else x.new_full(index.shape, src)
        rows = self._put(x.movedim(dim, 1), index.int().movedim(dim, 1), values.movedim(dim, 1), add)
        return None if rows is None else rows.movedim(1, dim)

    def _put(self, rows: Tensor, places: Tensor, values: Tensor, add: bool) -> Tensor | None:
        """Write or add `values` at `places` along axis 1. Of two writes to one place, the later wins."""
        count = places.shape[1]
        if count > _MAX_WRITES or (count > _FEW_WRITES and count * math.prod(rows.shape[1:]) > _MAX_COMPARISONS):
            return None
        new = rows
        for place, value in zip(places.split(1, 1), values.split(1, 1), strict=True):
            new = torch.where(place == positions(rows, 1), new + value if add else value, new)
        self._edits.note_write(new, rows, places, values, add)
        return new
