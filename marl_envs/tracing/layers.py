"""A linear layer and its gradients, recorded with the batch as the last axis.

torch flattens a layer's input to `[rows, features]`, which hides the batch. Each function in `LAYERS` takes the graph
and an operator's arguments, and recovers the shapes that they had before. It returns None to have the operator
recorded as it is.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from marl_envs.tracing import views
from marl_envs.tracing.graph import Graph, Shape, Value, aten, leaves, swap
from marl_envs.tracing.views import View


def _unflattened(graph: Graph, rows: View) -> Value | None:
    """Return the matrix `rows` as `[..., features]`, if the batch can be found among the leading axes."""
    if len(rows.shape) != 2 or 0 in rows.shape:
        return None
    moves, spans = rows.moves, list[range]()
    while moves and moves[-1][:2] == ("slice", 1):  # A recurrent cell slices its gates like this.
        moves, spans = moves[:-1], [moves[-1][2], *spans]
    value = views.read(graph, rows._replace(moves=moves))
    if moves and moves[-1][0] == "reshape":
        (count, features), value = value.shape, views.read(graph, rows._replace(moves=moves[:-1]))
        # Keep the leading axes that make up the rows. The others were merged into the features or split off from them.
        lead = value.shape[:-1] if value.shape[-1:] == (features,) else value.shape
        while count % math.prod(lead):
            lead = lead[:-1]
        rest = count // math.prod(lead)
        value = graph.reshape(value, (*lead, *[rest] * (rest > 1), features))
    for span in spans:
        value = graph.slice(value, len(value.shape) - 1, span)
    return value if graph.batch in value.shape[:-1] else None


class Rows(NamedTuple):
    axes: Shape
    """The axes that were flattened into rows."""
    operands: Any


def row_by_row(graph: Graph, operands: Any) -> Rows | None:
    """Return the operands of an operator that treats each row alone, as values with the batch among their axes.

    Returns None if none of them has been flattened.
    """
    found = {view: _unflattened(graph, view) for view in leaves([operands], View)}
    lead = next((value.shape[:-1] for value in found.values() if value and len(value.shape) > 2), None)
    if lead is None or any(view.shape[:-1] not in ((), (1,), (math.prod(lead),)) or 0 in view.shape for view in found):
        return None

    def value_of(view: View) -> Value:
        value = found[view] or views.read(graph, view)
        has_rows = view.shape[:-1] == (math.prod(lead),)
        return graph.reshape(value, (*lead, view.shape[-1])) if has_rows else views.read(graph, view)

    return Rows(lead, swap(operands, View, value_of))


def _mm(graph: Graph, left: View, right: View) -> Value | None:
    if left.moves[-1:] == (("permute", (1, 0)),):  # This is a weight's gradient, which sums over the rows.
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
