"""Operators along one axis, such as those of a categorical policy, built so that the batch stays the last axis.

Each takes the graph and its operator's arguments, and returns None to have the operator recorded as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from marl_envs.tracing.graph import Graph, Value, aten

_MAX_UNROLLED = 16  # a longer axis is worth a loop of its own


def _short_axis(value: Value, dim: Any) -> int | None:
    """Return the axis that `dim` names, if it is a single short one that the value varies along."""
    dims = dim if isinstance(dim, Sequence) else [dim]
    if len(dims) != 1 or dims[0] is None or not value.shape or value.node.dtype != torch.float32:
        return None
    axis: int = dims[0] % len(value.shape)
    return axis if value.axes[axis] is not None and 1 < value.shape[axis] <= _MAX_UNROLLED else None


def _each(graph: Graph, op: Any, *args: Any, dtype: torch.dtype | None = None) -> Value:
    values = [arg for arg in args if isinstance(arg, Value)]
    shape = tuple(map(max, zip(*(value.shape for value in values), strict=True)))
    return graph.pointwise(op, args, shape, dtype or values[-1].node.dtype)


def _columns(graph: Graph, value: Value, axis: int) -> list[Value]:
    return [graph.slice(value, axis, range(i, i + 1)) for i in range(value.shape[axis])]


def _summed(graph: Graph, value: Value, axis: int) -> Value:
    return graph.reduce(aten.sum.dim_IntList, value, [axis], torch.float32)


def _shifted(graph: Graph, value: Value, axis: int) -> Value:
    return _each(graph, aten.sub.Tensor, value, graph.reduce(aten.amax.default, value, [axis], torch.float32))


def _softmax(graph: Graph, value: Value, dim: int, widen: bool) -> Value | None:
    if (axis := _short_axis(value, dim)) is None:
        return None
    powers = _each(graph, aten.exp.default, _shifted(graph, value, axis))
    return _each(graph, aten.div.Tensor, powers, _summed(graph, powers, axis))


def _log_softmax(graph: Graph, value: Value, dim: int, widen: bool) -> Value | None:
    if (axis := _short_axis(value, dim)) is None:
        return None
    shifted = _shifted(graph, value, axis)
    total = _summed(graph, _each(graph, aten.exp.default, shifted), axis)
    return _each(graph, aten.sub.Tensor, shifted, _each(graph, aten.log.default, total))


def _logsumexp(graph: Graph, value: Value, dim: Sequence[int], keepdim: bool = False) -> Value | None:
    if (axis := _short_axis(value, dim)) is None:
        return None
    return graph.reduce(aten.logsumexp.default, value, [axis], torch.float32)


def _softmax_backward(graph: Graph, gradient: Value, result: Value, dim: int, dtype: torch.dtype) -> Value | None:
    if (axis := _short_axis(result, dim)) is None:
        return None
    total = _summed(graph, _each(graph, aten.mul.Tensor, gradient, result), axis)
    return _each(graph, aten.mul.Tensor, _each(graph, aten.sub.Tensor, gradient, total), result)


def _log_softmax_backward(graph: Graph, gradient: Value, result: Value, dim: int, dtype: torch.dtype) -> Value | None:
    if (axis := _short_axis(result, dim)) is None:
        return None
    shares = _each(graph, aten.mul.Tensor, _each(graph, aten.exp.default, result), _summed(graph, gradient, axis))
    return _each(graph, aten.sub.Tensor, gradient, shares)


def _scatter_add(graph: Graph, value: Value, dim: int, index: Value, source: Value) -> Value | None:
    """Add to one entry of each row, as the gradient of an action's log-probability does."""
    axis = dim % max(len(value.shape), 1)
    one = tuple(1 if i == axis else size for i, size in enumerate(value.shape))
    if not value.shape or value.shape[axis] > _MAX_UNROLLED or not index.shape == source.shape == one:
        return None
    places = torch.arange(value.shape[axis], device="cpu").view([-1 if i == axis else 1 for i in range(len(one))])
    chosen = _each(graph, aten.eq.Tensor, index, graph.constant(places), dtype=torch.bool)
    return _each(graph, aten.where.self, chosen, _each(graph, aten.add.Tensor, value, source), value)


def _first(holds: Any, graph: Graph, value: Value, dim: int | None = None, keepdim: bool = False) -> Value | None:
    """Return the index of the first entry that no other beats. `holds(other, it)` says that one does not."""
    if (axis := _short_axis(value, dim)) is None:
        return None
    best, *others = _columns(graph, value, axis)
    index = graph.constant(torch.zeros(best.shape, dtype=torch.float32, device="cpu"))
    for i, column in enumerate(others, 1):  # NaN beats any number
        beaten = _each(graph, aten.logical_not.default, _each(graph, holds, column, best, dtype=torch.bool))
        wins = _each(
            graph, aten.logical_and.default, beaten, _each(graph, aten.eq.Tensor, best, best, dtype=torch.bool)
        )
        number = graph.constant(torch.full(best.shape, i, dtype=torch.float32, device="cpu"))
        index = _each(graph, aten.where.self, wins, number, index)
        best = _each(graph, aten.where.self, wins, column, best)
    return graph.cast(index, torch.int64)


ALONG_AN_AXIS: dict[str, Callable[..., Value | None]] = {
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "scatter_add": _scatter_add,
    "argmax": functools.partial(_first, aten.le.Tensor),
    "argmin": functools.partial(_first, aten.ge.Tensor),
}
