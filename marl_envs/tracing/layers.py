"""A linear layer and its gradients, recorded with the batch as the last axis.

torch flattens a layer's input to `[rows, features]`, which hides the batch. Each function here takes the graph and an
operator's arguments, looks at them as they were before that, and returns None to have the operator recorded as it is.
"""

from collections.abc import Callable
from typing import Any

from marl_envs.tracing import views
from marl_envs.tracing.graph import Graph, Value, aten
from marl_envs.tracing.views import View


def _unflattened(graph: Graph, rows: View) -> Value | None:
    """Return `[..., features]`, with the batch among its axes, of which `rows` is the flat form."""
    flat = rows.moves and rows.moves[-1][0] == "reshape"
    value = views.read(graph, rows._replace(moves=rows.moves[:-1]) if flat else rows)
    if rows.shape[-1:] == (1,) and value.shape[-1:] != (1,):
        value = graph.reshape(value, (*value.shape, 1))
    fits = len(rows.shape) == 2 and 0 not in rows.shape and value.shape[-1:] == rows.shape[-1:]
    return value if fits and graph.batch in value.shape[:-1] else None


def _mm(graph: Graph, left: View, right: View) -> Value | None:
    if left.moves[-1:] == (("permute", (1, 0)),):  # a weight's gradient, which sums over the rows
        one, other = (
            _unflattened(graph, View(left.buffer, left.moves[:-1], left.shape[::-1])),
            _unflattened(graph, right),
        )
        if one and other and one.shape[:-1] == other.shape[:-1]:
            return graph.outer(one, other)
    value = _unflattened(graph, left)
    return graph.linear(value, views.read(graph, right)) if value and 0 not in right.shape else None


def _addmm(graph: Graph, bias: View, left: View, right: View) -> Value | None:
    if len(bias.shape) != 1 or (product := _mm(graph, left, right)) is None:
        return None
    return graph.pointwise(aten.add.Tensor, (product, views.read(graph, bias)), product.shape, product.node.dtype)


def _sum(graph: Graph, rows: View, dims: Any = None, keepdim: bool = False) -> Value | None:
    """Return a bias's gradient."""
    value = _unflattened(graph, rows) if dims == [0] and rows.shape[:1] > (1,) else None
    if value is None or not value.node.dtype.is_floating_point:
        return None
    return graph.reduce(aten.sum.dim_IntList, value, range(len(value.shape) - 1), value.node.dtype)


LAYERS: dict[str, Callable[..., Value | None]] = {"mm": _mm, "addmm": _addmm, "sum": _sum}
