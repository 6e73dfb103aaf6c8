"""Turns views and in-place writes into pure operations.

Each tensor is a `View` of a `Buffer`. A write gives the buffer a new value, which all of its views then show.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.tracing.graph import Graph, Shape, Value, aten
from marl_envs.tracing.refusal import NotCompilable

# ("reshape", shape), ("expand", shape), ("permute", dims), ("slice", dim, range) or ("diagonal", offset, dim, dim)
Move = tuple[Any, ...]

_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "squeeze_", "unsqueeze_"}
_RESHAPES |= {"alias", "detach", "detach_"}


@dataclass(eq=False)
class Buffer:
    """The memory behind a tensor and its views. `source` is its number among the step's sources, if it is one."""

    value: Value
    source: int | None = None
    written: bool = False
    borrowed: bool = False  # The memory belongs to a NumPy array.


class View(NamedTuple):
    """A tensor of `shape`, which is what applying `moves` to the buffer gives."""

    buffer: Buffer
    moves: tuple[Move, ...]
    shape: Shape

    def then(self, move: Move, shape: Shape) -> "View":
        if shape == self.shape and move[0] != "permute":
            return self
        moves = self.moves
        if move[0] == "reshape" and moves and moves[-1][0] == "reshape":
            moves = moves[:-1]
            if not moves and shape == self.buffer.value.shape:
                return View(self.buffer, (), shape)
        return View(self.buffer, (*moves, move), shape)

    def slice(self, dim: int, span: range) -> "View":
        return self.then(("slice", dim, span), (*self.shape[:dim], len(span), *self.shape[dim + 1 :]))

    def reshape(self, shape: Shape) -> "View":
        return self.then(("reshape", shape), shape)


class Entry(Buffer):
    """The view `whole.select(dim, index)`, whose position is in a tensor and so may differ on every step."""

    def __init__(self, graph: Graph, whole: View, dim: int, index: Value) -> None:
        self._graph, self._whole, self._dim, self._index = graph, whole, dim, index
        self._shape = (*whole.shape[:dim], 1, *whole.shape[dim + 1 :])

    @property
    def value(self) -> Value:
        graph, whole = self._graph, read(self._graph, self._whole)
        args = graph.plain(whole), self._dim, graph.plain(self._index)
        return graph.from_plain(graph.add(aten.index_select.default, args, self._shape, whole.node.dtype))

    @value.setter
    def value(self, new: Value) -> None:
        graph, old = self._graph, read(self._graph, self._whole)
        places = torch.arange(old.shape[self._dim], device="cpu").view(-1, *[1] * len(old.shape[self._dim + 1 :]))
        here = graph.pointwise(aten.eq.Tensor, (graph.constant(places), self._index), tuple(places.shape), torch.bool)
        write(graph, self._whole, graph.pointwise(aten.where.self, (here, new, old), old.shape, old.node.dtype))


def views_of(view: View, name: str, args: Sequence[Any], results: Sequence[Tensor]) -> list[View]:
    """Return the views that the operation `name` made of `view`, given its other arguments and its real results."""
    shapes = [tuple(result.shape) for result in results]
    rank = len(view.shape)
    if name in _RESHAPES and results[0].dtype == view.buffer.value.node.dtype:
        return [view.reshape(shapes[0])]
    if name == "expand":
        return [view.then(("expand", shapes[0]), shapes[0])]
    if name in ("permute", "transpose", "t"):
        dims = list(range(rank))
        if name == "permute":
            dims = [dim % rank for dim in args[0]]
        elif rank > 1:
            a, b = args or (0, 1)
            dims[a], dims[b] = dims[b], dims[a]
        return [view.then(("permute", tuple(dims)), shapes[0])]
    if name == "diagonal":
        return [view.then(("diagonal", *args, *(0, 0, 1)[len(args) :]), shapes[0])]
    if name == "select":
        dim = args[0] % rank
        index = args[1] % view.shape[dim]
        return [view.slice(dim, range(index, index + 1)).reshape(shapes[0])]
    if name == "slice":
        defaults: list[Any] = [0, None, None, 1]
        dim, start, stop, step = [*args, *defaults[len(args) :]]
        return [view.slice(dim % rank, range(view.shape[dim])[start:stop:step])]
    if name in ("unbind", "split", "split_with_sizes"):
        dim = (*args, 0)[name != "unbind"] % rank
        views, start = [], 0
        for shape in shapes:
            stop = start + (1 if name == "unbind" else shape[dim])
            views.append(view.slice(dim, range(start, stop)).reshape(shape))
            start = stop
        return views
    raise NotCompilable(f"takes a view with {name}(), which is not supported")


def read(graph: Graph, view: View) -> Value:
    value = view.buffer.value
    for name, *args in view.moves:
        value = getattr(graph, name)(value, *args)
    return value


def write(graph: Graph, view: View, new: Value) -> None:
    """Make `new`, broadcast and cast, the value of `view`, and so of every other view of that memory."""
    if 0 in view.shape:
        return
    if view.buffer.borrowed:
        raise NotCompilable("writes to a NumPy array through a tensor")
    olds = [view.buffer.value]
    for name, *args in view.moves[:-1]:
        olds.append(getattr(graph, name)(olds[-1], *args))
    new = graph.expand(graph.cast(new, olds[0].node.dtype), view.shape)
    for (name, *args), old in reversed(list(zip(view.moves, olds, strict=False))):
        if name == "permute":
            new = graph.permute(new, sorted(range(len(new.shape)), key=args[0].__getitem__))
        elif name == "slice":
            new = _splice(graph, old, new, *args)
        elif name == "diagonal":
            new = _on_diagonal(graph, old, new, *args)
        elif name == "reshape" or (name == "expand" and math.prod(new.shape) == math.prod(old.shape)):
            new = graph.reshape(new, old.shape)
        else:
            raise NotCompilable(f"writes in place to the result of {name}()")
    view.buffer.value, view.buffer.written = new, True


def _on_diagonal(graph: Graph, old: Value, new: Value, offset: int, first: int, second: int) -> Value:
    """Return `old` with `new` on one of its diagonals."""
    rank = len(old.shape)
    first, second = (first % rank, second % rank) if offset >= 0 else (second % rank, first % rank)
    order = [*(dim for dim in range(rank) if dim not in (first, second)), first, second]
    old = graph.permute(old, order)
    # Entry i of the diagonal is now in row i. Spread it along that row, and keep it only where the diagonal crosses.
    rows = graph.expand(graph.reshape(new, (*new.shape, 1)), (*new.shape, old.shape[-1]))
    rows = graph.cat([rows, graph.slice(old, rank - 2, range(new.shape[-1], old.shape[-2]))], rank - 2)
    crossing = torch.zeros(old.shape[-2:], dtype=torch.bool, device="cpu")
    crossing.diagonal(abs(offset)).fill_(True)
    new = graph.pointwise(aten.where.self, (graph.constant(crossing), rows, old), old.shape, old.node.dtype)
    return graph.permute(new, sorted(range(rank), key=order.__getitem__))


def _splice(graph: Graph, old: Value, new: Value, dim: int, span: range) -> Value:
    """Return `old` with `new` at the positions `span` along `dim`."""
    pieces, start = [], 0
    runs = [span] if span.step == 1 else [range(index, index + 1) for index in span]
    for i, run in enumerate(runs):
        pieces += [graph.slice(old, dim, range(start, run.start)), graph.slice(new, dim, range(i, i + len(run)))]
        start = run.stop
    return graph.cat([*pieces, graph.slice(old, dim, range(start, old.shape[dim]))], dim)


def replay(tensor: Tensor, moves: Sequence[Move]) -> Tensor:
    """Take the view of a real tensor that `moves` describe."""
    for name, *args in moves:
        if name == "slice":
            dim, span = args
            tensor = tensor[(slice(None),) * dim + (slice(span.start, span.stop, span.step),)]
        else:
            tensor = getattr(tensor, name)(*args)
    return tensor
