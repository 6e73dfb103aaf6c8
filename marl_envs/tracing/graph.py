"""A graph of pure tensor operations, laid out so that a compiler can vectorise it across the batch.

Tensors are often `[B, 2]` or so, and a loop over a last axis of 2 wastes a vector unit. So a node keeps the
batch as its last axis and has no axis along which it is only broadcast; a `Value` says how to read it as the tensor
that the scenario saw. Equal operations share a node, and operations on constants are done here and now.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
Shape = tuple[int, ...]
_ABSORBING = dict.fromkeys((aten.bitwise_and.Tensor, aten.logical_and.default), False)
_ABSORBING |= dict.fromkeys((aten.bitwise_or.Tensor, aten.logical_or.default), True)


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """`op(*args, **kwargs)`. With no `op` it is an input, or a constant if it has `data`."""

    number: int
    stage: int
    shape: Shape
    dtype: torch.dtype
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    data: Tensor | None = None

    def __repr__(self) -> str:
        return f"%{self.number}"

    def operands(self) -> Iterator["Node"]:
        return leaves((self.args, self.kwargs), Node)


class Value(NamedTuple):
    """A tensor of `shape`, whose axis `i` is the node's `axes[i]`, or a broadcast where that is None."""

    node: Node
    axes: tuple[int | None, ...]
    shape: Shape


class Stored(NamedTuple):
    """A tensor of `shape` as it lies in memory between steps: the node has its axes `order`, and any of size 1."""

    node: Node
    order: tuple[int, ...]
    shape: Shape
    padding: int = 0
    """How many unused elements follow the batch on the node's last axis."""

    def plain(self, tensor: Tensor) -> Tensor:
        """View `tensor`, which is `[..., *node.shape]`, as `[..., *shape]`."""
        lead = tensor.shape[: tensor.ndim - len(self.node.shape)]
        tensor = tensor[..., : -self.padding] if self.padding else tensor
        axes = [*range(len(lead)), *(len(lead) + self.order.index(dim) for dim in sorted(self.order))]
        return tensor.view((*lead, *(self.shape[dim] for dim in self.order))).permute(axes).view((*lead, *self.shape))


def leaves(tree: Any, kind: type | UnionType) -> Iterator[Any]:
    """Yield each `kind` in nested lists, tuples and dicts."""
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, list | tuple | dict):
            yield from leaves(item, kind)


def swap(tree: Any, kind: type | UnionType, change: Callable[[Any], Any]) -> Any:
    """Copy nested lists, tuples and dicts, with `change` applied to each `kind`."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([swap(item, kind, change) for item in tree])
    if isinstance(tree, dict):
        return {key: swap(item, kind, change) for key, item in tree.items()}
    return tree


@functools.cache
def _promoted(dimensioned: frozenset[torch.dtype], scalars: frozenset[torch.dtype]) -> torch.dtype:
    main, minor = (functools.reduce(torch.promote_types, each, torch.bool) for each in (dimensioned, scalars))
    return torch.result_type(torch.empty(1, dtype=main), torch.empty((), dtype=minor))


def _truth(value: Any) -> bool | None:
    """Return the one value of a constant mask, if it has just one."""
    data = value.node.data if isinstance(value, Value) and value.node.dtype == torch.bool else None
    return bool(data) if data is not None and data.numel() == 1 else None


def _decided(op: Any, args: Sequence[Any], dtype: torch.dtype) -> Value | None:
    """Return the operand that a constant mask makes the result. Most envs leave some of the rules' flags constant."""
    if op is aten.where.self and (truth := _truth(args[0])) is not None:
        return args[2 - truth] if args[2 - truth].node.dtype == dtype else None
    if op in _ABSORBING and all(isinstance(each, Value) and each.node.dtype == torch.bool for each in args):
        for one, other in (args, args[::-1]):
            if (truth := _truth(one)) is not None:
                return one if truth == _ABSORBING[op] else other
    return None


class Graph:
    """Builds nodes. Those of one `stage` share work with each other only, so that a repeated stage comes out equal."""

    def __init__(self, batch: int, on_cpu: bool) -> None:
        self.batch, self.on_cpu = batch, on_cpu
        self.stage = self.stage_start = 0
        self.nodes: list[Node] = []
        self._known: dict[Any, Node] = {}

    def next_stage(self) -> None:
        self.stage, self.stage_start = self.stage + 1, len(self.nodes)

    def _new(self, stage: int, *fields: Any, **named: Any) -> Node:
        self.nodes.append(Node(len(self.nodes), stage, *fields, **named))
        return self.nodes[-1]

    def add(self, op: Any, args: tuple[Any, ...], shape: Iterable[int], dtype: torch.dtype, kwargs: Any = None) -> Node:
        kwargs = kwargs or {}
        key = (self.stage, op, repr((args, kwargs)))  # `repr` tells 1 from 1.0 and True, and 0.0 from -0.0.
        if key not in self._known:
            if all(node.data is not None for node in leaves((args, kwargs), Node)):
                known, named = swap((args, kwargs), Node, lambda node: node.data.expand(node.shape))
                self._known[key] = self._constant(op(*known, **named))
            else:
                self._known[key] = self._new(self.stage, tuple(shape), dtype, op, args, kwargs)
        return self._known[key]

    def _constant(self, tensor: Tensor) -> Node:
        """Return a constant, whose `data` has size 1 along each axis where it does not vary."""
        bits = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
        bits = bits.reshape(*tensor.shape, tensor.element_size())
        for dim, size in enumerate(tensor.shape):
            first = bits[(slice(None),) * dim + (slice(1),)]
            if size > 1 and (bits == first).all():
                bits = first
        key = (tensor.shape, tensor.dtype, bits.shape, bits.tobytes())
        if key not in self._known:
            data = (
                tensor.detach()[tuple(map(slice, bits.shape[:-1]))].cpu().clone(memory_format=torch.contiguous_format)
            )
            self._known[key] = self._new(0, tuple(tensor.shape), tensor.dtype, data=data)
        return self._known[key]

    def constant(self, tensor: Tensor) -> Value:
        data = self._constant(tensor).data
        return self.expand(self.from_plain(self._constant(data)), tuple(tensor.shape))  # type: ignore[arg-type]

    def input(self, tensor: Tensor, turn: bool = True) -> tuple[Node, Value]:
        """Return a node for a contiguous tensor from outside, and its value. Without `turn` it has no batch axis."""
        stage, self.stage = self.stage, 0
        node = self._new(0, tuple(tensor.shape), tensor.dtype)
        value = self.from_plain(node)
        order = self._order(value.shape, [value])
        order = order if turn else sorted(order)
        arranged = self._arrange(value, order)
        if order != sorted(order):
            arranged = self.add(aten.clone.default, (arranged,), arranged.shape, node.dtype)
        self.stage = stage
        return node, self._value(arranged, order, value.shape)

    def from_plain(self, node: Node) -> Value:
        """Return the value of a node that has the scenario's own axes."""
        order = [dim for dim, size in enumerate(node.shape) if size != 1]
        return self._value(self._reshape(node, [node.shape[dim] for dim in order]), order, node.shape)

    def plain(self, value: Value) -> Node:
        """Return a node that has the scenario's own axes."""
        dims = range(len(value.shape))
        return self._arrange(value, dims, fill=dims)

    def _padding(self, node: Node) -> int:
        """Return a cache line's worth of elements, if a wide tensor's rows would otherwise compete for cache sets."""
        wide = node.shape[-1:] == (self.batch,) and math.prod(node.shape[:-1]) >= 16
        return 64 // node.dtype.itemsize if self.on_cpu and wide and self.batch % 256 == 0 else 0

    def stored(self, value: Value, like: Stored | None = None) -> Stored:
        """Return `value` laid out as `like` is, or else with the batch last, which saves a transpose."""
        order = like.order if like else self._order(value.shape, [], also=range(len(value.shape)))
        node = self._arrange(value, order, fill=order)
        if padding := like.padding if like else self._padding(node):
            node = self.add(
                aten.pad.default, (node, [0, padding]), (*node.shape[:-1], self.batch + padding), node.dtype
            )
        return Stored(node, tuple(order), value.shape, padding)

    def take_as_stored(self, node: Node, value: Value, turn: bool) -> Stored:
        """Change the graph so that an `input` is not copied. With `turn`, it is given with the batch last."""
        turned, padding = value.node, 0
        if not turn:
            if turned.op is aten.clone.default:
                turned.op, turned.args = aten.expand.default, (*turned.args, list(turned.shape))
            return Stored(node, tuple(range(len(value.shape))), value.shape)
        if turned.op is aten.clone.default and (padding := self._padding(turned)):
            node = self._new(0, (*turned.shape[:-1], self.batch + padding), turned.dtype)
            turned.op, turned.args = aten.slice.Tensor, (node, -1, 0, self.batch)
        elif turned.op is aten.clone.default:
            node, turned.op, turned.args = turned, None, ()
        order = sorted((axis, dim) for dim, axis in enumerate(value.axes) if axis is not None)
        return Stored(node, tuple(dim for _, dim in order), value.shape, padding)

    def _value(self, node: Node, order: Sequence[int], shape: Shape) -> Value:
        return Value(node, tuple(order.index(dim) if dim in order else None for dim in range(len(shape))), shape)

    def _order(self, shape: Shape, values: Iterable[Value], also: Iterable[int] = ()) -> list[int]:
        """Return the axes along which any of the values vary, the batch's last. A wrong guess at it costs only time."""
        values = list(values)
        varied = {dim for value in values for dim, axis in enumerate(value.axes) if axis is not None}
        order = sorted(varied.union(dim for dim in also if shape[dim] != 1))
        batch = next((dim for dim in order if shape[dim] == self.batch), None)
        for value in values:  # Keep the order of a value that has every axis, if its batch is last.
            own = sorted(order, key=lambda dim: value.axes[dim] or 0)
            if batch is not None and own[-1] == batch and all(value.axes[dim] is not None for dim in order):
                return own
        return sorted(order, key=lambda dim: dim == batch)

    def _reshape(self, node: Node, shape: Sequence[int]) -> Node:
        if node.op is aten.reshape.default and node.stage == self.stage:
            node = node.args[0]
        if node.shape == tuple(shape):
            return node
        return self.add(aten.reshape.default, (node, list(shape)), shape, node.dtype)

    def _arrange(self, value: Value, order: Sequence[int], fill: Sequence[int] = ()) -> Node:
        """Return a node with the value's axes `order`; a broadcast one has size 1, unless it is in `fill`."""
        node = value.node
        turn = [axis for dim in order if (axis := value.axes[dim]) is not None]
        if turn != sorted(turn):
            node = self.add(aten.permute.default, (node, turn), [node.shape[axis] for axis in turn], node.dtype)
        sizes = [1 if value.axes[dim] is None else value.shape[dim] for dim in order]
        node = self._reshape(node, sizes)
        filled = [value.shape[dim] if dim in fill else size for dim, size in zip(order, sizes, strict=True)]
        return node if filled == sizes else self.add(aten.expand.default, (node, filled), filled, node.dtype)

    def expand(self, value: Value, shape: Shape) -> Value:
        return Value(value.node, (None,) * (len(shape) - len(value.shape)) + value.axes, shape)

    def permute(self, value: Value, dims: Sequence[int]) -> Value:
        return Value(value.node, tuple(value.axes[dim] for dim in dims), tuple(value.shape[dim] for dim in dims))

    def reshape(self, value: Value, shape: Shape) -> Value:
        if [size for size in shape if size != 1] != [size for size in value.shape if size != 1]:
            return self.from_plain(self._reshape(self.plain(value), shape))
        axes = (axis for axis, size in zip(value.axes, value.shape, strict=True) if size != 1)
        return Value(value.node, tuple(None if size == 1 else next(axes) for size in shape), shape)

    def slice(self, value: Value, dim: int, span: range) -> Value:
        node, axis = value.node, value.axes[dim]
        shape = (*value.shape[:dim], len(span), *value.shape[dim + 1 :])
        if axis is None or shape == value.shape:
            return Value(node, value.axes, shape)
        if node.op is aten.cat.default and node.args[1] == axis and node.stage == self.stage and span:
            for piece in node.args[0]:
                if span[0] >= 0 and span[-1] < piece.shape[axis]:
                    node = piece
                    break
                span = range(span.start - piece.shape[axis], span.stop - piece.shape[axis], span.step)
            else:
                span = range(span.start + node.shape[axis], span.stop + node.shape[axis], span.step)
        before, after = node.shape[:axis], node.shape[axis + 1 :]
        if len(span) != 1:
            if len(span) != node.shape[axis]:
                bounds = (axis, span.start, span.stop, span.step)
                node = self.add(aten.slice.Tensor, (node, *bounds), (*before, len(span), *after), node.dtype)
            return Value(node, value.axes, shape)
        if node.shape[axis] == 1:
            node = self._reshape(node, before + after)
        else:
            node = self.add(aten.select.int, (node, axis, span.start), before + after, node.dtype)
        return Value(node, tuple(None if a in (None, axis) else a - (a > axis) for a in value.axes), shape)

    def diagonal(self, value: Value, *where: int) -> Value:
        shape = torch.empty(value.shape, device="meta").diagonal(*where).shape
        return self.from_plain(self.add(aten.diagonal.default, (self.plain(value), *where), shape, value.node.dtype))

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        node = value.node
        if node.dtype != dtype:
            node = self.add(torch.ops.prims.convert_element_type.default, (node, dtype), node.shape, dtype)
        return value._replace(node=node)

    def cat(self, values: Sequence[Value], dim: int) -> Value:
        values = [value for value in values if value.shape[dim]]
        if len(values) == 1:
            return values[0]
        first = values[0].shape
        shape = (*first[:dim], sum(value.shape[dim] for value in values), *first[dim + 1 :])
        if all(value.node is values[0].node and value.axes == values[0].axes for value in values):  # noqa: SIM102
            if values[0].axes[dim] is None:
                return values[0]._replace(shape=shape)
        order = self._order(shape, values, also=[dim])
        pieces = [self._arrange(value, order, fill=order) for value in values]
        node = self.add(aten.cat.default, (pieces, order.index(dim)), [shape[d] for d in order], pieces[0].dtype)
        return self._value(node, order, shape)

    def pointwise(self, op: Any, args: Sequence[Any], shape: Shape, dtype: torch.dtype, **kwargs: Any) -> Value:
        """Apply an operation that broadcasts its operands to `shape` and treats each element alone."""
        values = list(leaves(args[op is aten.where.self :], Value))
        if len({value.node.dtype for value in values}) > 1:
            # Type promotion looks at ranks, which dropping the broadcast axes changes.
            common = _promoted(*(frozenset(v.node.dtype for v in values if bool(v.shape) is n) for n in (True, False)))
            kept = op is aten.where.self
            args = (*args[:kept], *swap(tuple(args[kept:]), Value, lambda value: self.cast(value, common)))
        args = swap(tuple(args), Value, lambda value: self.expand(value, shape))
        if (decided := _decided(op, args, dtype)) is not None:
            return decided
        order = self._order(shape, leaves(args, Value))

        def operand(value: Value) -> Node:
            start = next((i for i, dim in enumerate(order) if value.axes[dim] is not None), len(order))
            return self._arrange(value, order[start:])

        node = self.add(op, swap(args, Value, operand), [shape[dim] for dim in order], dtype, kwargs)
        return self._value(node, order, shape)

    def _columns(self, value: Value, rest: Sequence[int]) -> Node:
        """Return a matrix with the value's last axis first, and a column for each entry of its axes `rest`."""
        order = [len(value.shape) - 1, *rest]
        shape = [value.shape[-1], math.prod(value.shape[:-1])]
        return self._reshape(self._arrange(value, order, fill=order), shape)

    def _leading(self, value: Value) -> list[int]:
        last = len(value.shape) - 1
        return [dim for dim in self._order(value.shape, [value], also=range(last)) if dim != last]

    def linear(self, value: Value, weight: Value) -> Value:
        """Multiply the last axis of `value` by `weight`, `[in, out]`, as one product with a column for each row."""
        rest, shape = self._leading(value), (*value.shape[:-1], weight.shape[1])
        matrix, columns = self.plain(self.permute(weight, (1, 0))), self._columns(value, rest)
        node = self.add(aten.mm.default, (matrix, columns), (shape[-1], columns.shape[1]), value.node.dtype)
        order = [dim for dim in (len(shape) - 1, *rest) if shape[dim] != 1]
        return self._value(self._reshape(node, [shape[dim] for dim in order]), order, shape)

    def outer(self, one: Value, other: Value) -> Value:
        """Return the outer product of the two last axes, summed over all the others."""
        rest = self._leading(one)
        left, right = self._columns(one, rest), self._columns(other, rest)
        right = self.add(aten.permute.default, (right, [1, 0]), right.shape[::-1], right.dtype)
        return self.from_plain(self.add(aten.mm.default, (left, right), (left.shape[0], right.shape[1]), left.dtype))

    def reduce(self, op: Any, value: Value, dims: Sequence[int], dtype: torch.dtype, *before: Any) -> Value:
        """Apply `op(value, *before, dims)`, keeping those axes with size 1. At least one of them is longer than 1."""
        order = self._order(value.shape, [value], also=dims)
        rest = [dim for dim in order if dim not in dims]
        axes = [axis for axis, dim in enumerate(order) if dim in dims]
        args = (self._arrange(value, order, fill=order), *before, axes)
        node = self.add(op, args, [value.shape[dim] for dim in rest], dtype)
        return self._value(node, rest, tuple(1 if dim in dims else size for dim, size in enumerate(value.shape)))
