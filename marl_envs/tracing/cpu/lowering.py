"""Turns a graph into loops. An operator that has no loop here is left to torch."""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from marl_envs.tracing import internals
from marl_envs.tracing.cpu import operators
from marl_envs.tracing.cpu.compiler import LANES
from marl_envs.tracing.cpu.loops import (
    SELECT,
    Accumulate,
    Call,
    Eager,
    Expression,
    Load,
    Loop,
    Outer,
    Product,
    Reduction,
    Routine,
    Step,
    Unsupported,
    allocate,
    constant,
    terms,
)
from marl_envs.tracing.cpu.operators import apply, cast, where
from marl_envs.tracing.graph import aten, leaves, swap
from marl_envs.tracing.refusal import NotCompilable

_VIEWS = {aten.permute.default, aten.select.int, aten.slice.Tensor, aten.diagonal.default}
_VIEWS |= {aten.expand.default, aten.reshape.default}
_COMBINED_BY = {"sum": "add", "any": "bitwise_or", "all": "bitwise_and", "amax": "maximum", "amin": "minimum"}
_PAIR = "pair({0}, {1})"
_MAX_TERMS = 48  # A longer expression is stored.
_MAX_CHOICES = 16  # Along an axis up to this long, comparing the index with each position is faster than a gather.
_WORK_FOR_A_THREAD = 2**17  # Fewer vector operations than this do not pay for waking a thread.
_LARGE_COPY = 2**14  # in elements
_MAX_SUMMED = 256  # A longer run of additions is done in float64, as rounding errors add up in float32.
_MAX_PRODUCTS_SUMMED = 8192  # For the same reason, a matrix product with a longer run is left to torch.


class Lowering:
    """The `steps` that compute a module's `outputs` from its `inputs`, all of which are contiguous.

    A step that is in `only_if` is skipped unless its flag is set. That is how a reset costs nothing until an env ends.
    With `bfloat16`, matrix products round their factors to that type.
    """

    def __init__(self, module: fx.GraphModule, examples: Sequence[Tensor], batch: int, bfloat16: bool) -> None:
        self.steps: list[Step] = []
        self.only_if: dict[Step, Load] = {}
        self.inputs = [allocate(example.shape, example.dtype) for example in examples]
        self._batch, self._bfloat16 = batch, bfloat16
        nodes, uses = list(module.graph.nodes), dict[fx.Node, int]()
        for dtype in {node.meta["form"][1] for node in nodes if "form" in node.meta} - operators.TYPES.keys():
            raise NotCompilable(f"uses a tensor of {dtype}", "")
        work = sum(map(_work, nodes)) // LANES
        self.threads = max(1, min(torch.get_num_threads(), batch // LANES, work // _WORK_FOR_A_THREAD))
        needed_if: dict[fx.Node, Any] = {}
        for node in reversed(nodes):
            uses[node] = sum(uses[user] if user.target in _VIEWS else 1 for user in node.users)
            flags = {needed_if[user] or _selecting(user, node) for user in node.users}
            needed_if[node] = flags.pop() if len(flags) == 1 else None
        flags = set(needed_if.values())
        made: dict[fx.Node, Any] = dict(zip(nodes, self.inputs, strict=False))
        for node in nodes[len(made) : -1]:
            first = len(self.steps)
            value = self._lower(node, *fx.node.map_arg((node.args, node.kwargs), made.__getitem__))
            computed = isinstance(value, Call) or (isinstance(value, Load) and value.offsets)
            costly = computed and (uses[node] > 1 or len(list(terms(value))) > _MAX_TERMS)
            made[node] = self._in_memory(value) if costly or node in flags else value
            if flag := made.get(needed_if[node]):
                self.only_if |= dict.fromkeys(self.steps[first:], flag.viewed(lambda layout: layout.expand(1)))
        self.outputs = [allocate(*node.meta["form"]) for node in nodes[-1].args[0]]
        for output, node in zip(self.outputs, nodes[-1].args[0], strict=True):
            unpadded = operator.itemgetter(tuple(map(slice, made[node].layout.shape)))
            if source := self._large_copy(output.viewed(unpadded), made[node]):
                code = f"if ({{0}} != {{1}}) memcpy({{0}}, {{1}}, {output.array.size * output.dtype.itemsize})"
                self.steps.append(Routine(output, (source,), code))
            else:
                self._write(output.viewed(unpadded), made[node])

    def _large_copy(self, output: Load, value: Expression) -> Load | None:
        """Return the input that `output` repeats, if copying it in one piece is faster than tile by tile."""
        value = value.operands[0] if isinstance(value, Call) and value.code == "{0}" else value
        if not isinstance(value, Load) or value.offsets or not any(value.array is x.array for x in self.inputs):
            return None
        given, made = ((x.array.size, x.dtype, x.layout.stride(), x.layout.storage_offset()) for x in (value, output))
        return value if given == made and output.array.size >= _LARGE_COPY and self.threads == 1 else None

    def _lower(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        args, kwargs = _plain(args), {name: _plain(value) for name, value in kwargs.items()}
        if op is operator.getitem:
            return args[0][args[1]]
        if op is aten.pad.default:  # Only an output is padded, by `Graph.stored`, and its padding is never read.
            return args[0]
        if op in _VIEWS:
            return self._view(op, *args)
        shape, dtype = node.meta["form"]
        with contextlib.suppress(Unsupported):
            if all(each.layout.numel() for each in leaves((args, kwargs), Expression)) and math.prod(shape):
                return self._compute(op, shape, dtype, args, kwargs)
        several = internals.traits(op).several
        forms: dict[Any, Any] = (
            {user.args[1]: user.meta["form"] for user in node.users} if several else {0: (shape, dtype)}
        )
        targets = [allocate(*forms[i]) if i in forms else None for i in range(max(forms) + 1)]
        self.steps.append(Eager(targets, op, *swap((args, kwargs), Expression, self._operand)))
        return targets if several else targets[0]

    def _compute(self, op: Any, shape: Any, dtype: torch.dtype, args: Any, kwargs: dict[str, Any]) -> Expression:
        traits = internals.traits(op)
        name, named = traits.name, dict(zip(traits.parameters, args, strict=False)) | kwargs
        if name == "full" and dtype in operators.COMPUTED:
            return constant(args[1], dtype, shape)
        if name == "clone":
            return self._transposed(args[0]) if isinstance(args[0], Load) else args[0]
        if name == "convert_element_type":
            return cast(args[0], dtype)
        if name == "where" and not args[0].layout.ndim:
            operands = cast(args[0], torch.bool), cast(args[1], dtype), cast(args[2], dtype)
            return Call(SELECT, tuple(each.viewed(lambda layout: layout.expand(shape)) for each in operands), dtype)
        if name == "cat":
            return self._cat(shape, dtype, *args)
        if name == "mm" and dtype == torch.float32:
            return self._product(*args)
        if name == "bmm" and dtype == torch.float32 and args[0].layout.shape[2] * math.prod(shape[1:]) <= _MAX_SUMMED:
            return self._small_products(*args)
        if name == "cumsum" and dtype in operators.COMPUTED and shape:
            return self._cumsum(cast(args[0], dtype), args[1])
        if name in ("index", "index_select", "embedding", "gather"):
            return self._index(name, shape, named)
        if name in (*_COMBINED_BY, "mean", "linalg_vector_norm"):
            value = args[0] if args[0].layout.ndim else self._reshape(args[0], [1])
            return self._reshape(self._reduction(name, dtype, value, named), shape)
        if traits.pointwise and not traits.several and not any(leaves(kwargs, Expression)):
            return operators.pointwise(name, dtype, swap(args, Expression, lambda x: self._expand(x, shape)), kwargs)
        raise Unsupported

    # Storing.

    def _lane(self, shape: Sequence[int]) -> int | None:
        """Return the axis to vectorise: the batch's, or else the last."""
        axes = [dim for dim, size in enumerate(shape) if size > 1]
        return max(axes, key=lambda dim: (shape[dim] == self._batch, dim), default=None)

    def _write(
        self,
        target: Load,
        value: Expression,
        reduced: Sequence[int] = (),
        how: Reduction | None = None,
        kind: type[Loop] = Loop,
    ) -> Load:
        """Store `value` in `target`, which has size 1 along the axes `reduced`."""
        shape, lane = value.layout.shape, self._lane(value.layout.shape)
        order = sorted(range(len(shape)), key=lambda dim: (dim == lane, dim in reduced))

        def arranged(layout: Tensor) -> Tensor:
            return layout.expand(shape).permute(order).view([shape[dim] for dim in order if shape[dim] > 1] or [1])

        if shape.numel():
            self.steps.append(kind(target.viewed(arranged), value.viewed(arranged), len(reduced), how))
        return target

    def _stored(self, value: Expression) -> Load:
        return self._write(allocate(value.layout.shape, value.dtype, self._lane(value.layout.shape)), value)

    def _contiguous(self, value: Expression) -> Load:
        return self._write(allocate(value.layout.shape, value.dtype), value)

    def _operand(self, value: Expression) -> Load:
        """Return an operand for torch. An input may be a whole replay buffer, so it is not copied."""
        given = isinstance(value, Load) and not value.offsets and any(value.array is x.array for x in self.inputs)
        return self._in_memory(value) if given else self._contiguous(value)

    def _filled(self, shape: Sequence[int], number: Any, dtype: torch.dtype) -> Load:
        filled = self._contiguous(constant(number, dtype, [math.prod(shape)]))
        return filled.viewed(lambda layout: layout.view(shape))

    def _in_memory(self, value: Expression) -> Load:
        return value if isinstance(value, Load) and not value.offsets else self._stored(value)

    # Views.

    def _view(self, op: Any, value: Expression, *args: Any) -> Expression:
        if op is aten.expand.default:
            return self._expand(value, *args)
        if op is aten.reshape.default:
            return self._reshape(value, *args)
        return value.viewed(lambda layout: op(layout, *args))

    def _expand(self, value: Expression, shape: Any) -> Expression:
        if value.layout.shape == tuple(shape):
            return value
        repeated = isinstance(value, Call) and math.prod(shape) > value.layout.numel()
        return (self._stored(value) if repeated else value).viewed(lambda layout: layout.expand(shape))

    def _reshape(self, value: Expression, shape: Any) -> Expression:
        def view(layout: Tensor) -> Tensor:
            return layout.view(shape)

        with contextlib.suppress(RuntimeError):  # The strides may not allow it.
            return value.viewed(view)
        steps = len(self.steps)
        with contextlib.suppress(RuntimeError):
            return self._stored(value).viewed(view)
        del self.steps[steps:]
        return self._contiguous(value).viewed(view)

    # Operators that are more than pointwise.

    def _transposed(self, given: Load) -> Expression:
        """Return the copy of an input that moves its batch axis to the end."""
        shape = given.layout.shape
        if given.offsets or not _has_long_rows(given, self._batch):
            return Call("{0}", (given,), given.dtype)  # As a `Call` it is stored once if it is used several times.
        return self._reshape(self._stored(self._reshape(given, (-1, self._batch))), shape)

    def _cat(self, shape: Any, dtype: torch.dtype, pieces: list[Expression], dim: int = 0) -> Load:
        result, start = allocate(shape, dtype, self._lane(shape)), 0
        for piece in [cast(piece, dtype) for piece in pieces]:
            size = piece.layout.shape[dim]
            self._write(Load(result.array, result.layout.narrow(dim, start, size)), piece)
            start += size
        return result

    def _product(self, left: Expression, right: Expression) -> Expression:
        (rows, depth), columns, batch = left.layout.shape, right.layout.shape[1], self._batch
        over_batch = batch > 1 and depth % batch == 0 and (columns % batch or right.layout.stride(0) == 1)
        if depth > _MAX_PRODUCTS_SUMMED * (LANES if over_batch else 1):
            raise Unsupported
        if over_batch:
            return self._outer(left, right.viewed(Tensor.t))
        if columns % batch:
            raise Unsupported
        target = allocate((rows, columns // batch, batch), torch.float32)
        value, weights = self._reshape(right, (depth, -1, batch)), self._in_memory(left)
        if bfloat16 := self._bfloat16 and depth > 1:
            value, weights = self._in_pairs(value, weights)
        self.steps.append(Product(target, value, weights, bfloat16))
        return self._reshape(target, (rows, columns))

    def _in_pairs(self, value: Expression, weights: Load) -> tuple[Expression, Load]:
        """Halve the depth of a product, by pairing each factor in its first half with one in its second."""
        rows, depth = weights.layout.shape
        half = (depth + 1) // 2

        def halves(whole: Expression, dim: int) -> tuple[Expression, ...]:
            starts = (0, depth - half)
            return tuple(whole.viewed(operator.methodcaller("narrow", dim, start, half)) for start in starts)

        first, second = halves(weights, 1)
        if depth % 2:  # The middle factor is in both halves, and must count once.
            rest = weights.viewed(lambda layout: layout[:, half:])
            second = self._cat((rows, half), torch.float32, [constant(0, torch.float32, (rows, 1)), rest], 1)
        order = Tensor.t if weights.layout.stride(0) == 1 else Tensor.detach  # Read the weights as they lie in memory.
        paired = self._stored(Call(_PAIR, (first, second), torch.float32).viewed(order)).viewed(order)
        return Call(_PAIR, halves(value, 0), torch.float32), paired

    def _small_products(self, left: Expression, right: Expression) -> Expression:
        count, rows, depth, columns = shape = (*left.layout.shape, right.layout.shape[2])
        factors = left.viewed(lambda layout: layout.unsqueeze(3)), right.viewed(lambda layout: layout.unsqueeze(1))
        products = apply("mul", *(self._expand(factor, shape) for factor in factors))
        return self._reshape(self._reduce("sum", products, [2] * (depth > 1)), (count, rows, columns))

    def _outer(self, left: Expression, right: Expression) -> Expression:
        """Return `left @ right.T`, which sums over the batch, as a weight's gradient does."""
        rows, features = left.layout.shape[0], right.layout.shape[0]
        if rows > features:
            return self._outer(right, left).viewed(Tensor.t)
        span = LANES * min(-(-features // LANES), 4 if LANES == 16 else 2)
        sums = self._filled((self.threads, rows, -(-features // span) * span), 0, torch.float32)
        left, right = (self._reshape(each, (each.layout.shape[0], -1, self._batch)) for each in (left, right))
        self.steps.append(Outer(sums, right, left, span, self._bfloat16))
        sums = sums.viewed(lambda layout: layout[..., :features])
        return self._reshape(self._reduce("sum", sums, [0] * (self.threads > 1)), (rows, features))

    def _cumsum(self, value: Expression, dim: int) -> Expression:
        shape, dtype, lane = value.layout.shape, value.dtype, self._lane(value.layout.shape)
        if dtype == torch.float32:  # torch keeps the running total in float64 too.
            return cast(self._cumsum(cast(value, torch.float64), dim), dtype)
        dim, target = dim % len(shape), allocate(shape, dtype, lane)
        if dim != lane:
            return self._write(target, value, [dim] * (shape[dim] > 1), _reduction_of("sum", dtype))
        code = f"cumsum_rows<{target.array.size // shape[dim]}, {shape[dim]}>({{0}}, {{1}})"
        self.steps.append(Routine(target, (self._stored(value),), code))
        return target

    def _reduction(self, name: str, dtype: torch.dtype, value: Expression, named: dict[str, Any]) -> Expression:
        shape, dims = value.layout.shape, named.get("dim")
        if dims == [] or dtype not in operators.COMPUTED:
            raise Unsupported
        dims = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
        reduce = functools.partial(self._reduce, dims=[dim % len(shape) for dim in dims if shape[dim] > 1])
        value = cast(cast(value, torch.bool) if name in ("any", "all") else value, dtype)
        if name == "mean":
            return apply("div", reduce("sum", value), math.prod(shape[dim] for dim in dims))
        if name == "linalg_vector_norm":
            if named.get("ord", 2) != 2:
                raise Unsupported
            return apply("sqrt", reduce("sum", apply("mul", value, value)))
        return reduce(name, value)

    def _reduce(self, name: str, value: Expression, dims: list[int]) -> Expression:
        """Combine the elements along `dims`, which keep a size of 1."""
        shape, dtype, lane = list(value.layout.shape), value.dtype, self._lane(value.layout.shape)
        within = [dim for dim in dims if dim != lane]
        if name == "sum" and dtype == torch.float32:
            count, tiles = math.prod(shape[dim] for dim in within), shape[lane] // LANES if lane in dims else 1
            if count > _MAX_SUMMED or (tiles > _MAX_SUMMED and not within):
                return cast(self._reduce(name, cast(value, torch.float64), dims), dtype)
            if tiles > _MAX_SUMMED:
                return self._reduce(name, self._reduce(name, value, within), [lane or 0])
        how = _reduction_of(name, dtype)
        if not dims:
            return value
        length, shape = shape[lane or 0], [1 if dim in dims else size for dim, size in enumerate(shape)]
        if lane not in dims:
            return self._write(allocate(shape, dtype, lane), value, within, how)
        target = allocate(shape, dtype)
        if length == self._batch:
            rows = self._filled((*shape, length := self.threads * LANES), _identity(name, dtype), dtype)
            self._write(rows.viewed(lambda layout: layout[..., 0]), value, within, how, Accumulate)
        else:
            shape[lane] = length
            rows = self._write(allocate(shape, dtype, lane), value, within, how)
        function = f"[](auto a, auto b) {{{{ return {how.combine.format('a', 'b')}; }}}}"
        code = f"reduce_rows<{target.array.size}, {length}>({{0}}, {{1}}, {how.identity}, {function})"
        self.steps.append(Routine(target, (rows,), code))
        return target

    def _index(self, name: str, shape: Any, named: dict[str, Any]) -> Expression:
        """Read through indices along adjacent axes. The recorder has made sure that they are within range."""
        source = named["weight" if name == "embedding" else "self"]
        indices = named["indices"] if name == "index" else [named["indices" if name == "embedding" else "index"]]
        skipped = next(i for i, index in enumerate(indices) if index)
        indices, integers = indices[skipped:], (torch.int32, torch.int64)
        if not source.layout.ndim or not all(index and index.dtype in integers for index in indices):
            raise Unsupported
        source, dim = self._in_memory(source), named.get("dim", skipped) % source.layout.ndim
        if source.array.size >= 2**31 or (name in ("gather", "index_select") and not indices[0].layout.ndim):
            raise Unsupported
        strides, indexed = list(source.layout.stride()), slice(dim, dim + len(indices))
        common, step = torch.broadcast_shapes(*(index.layout.shape for index in indices)), math.gcd(*strides[indexed])
        parts, last = [], 0
        for index, size, stride in zip(indices, source.layout.shape[indexed], strides[indexed], strict=True):
            index, factor = cast(index, torch.int32), stride // (step or 1)
            index = where(apply("lt", index, 0), apply("add", index, size), index) if name == "index" else index
            parts.append(self._expand(operators.times(index, factor), common))
            last += (size - 1) * factor
        rank = 1 if name == "gather" else len(common)
        strides[indexed] = [0] * rank
        after = 0 if name == "gather" else len(shape) - dim - rank
        offsets = self._stored(functools.reduce(functools.partial(apply, "add"), parts))
        offsets = offsets.viewed(lambda layout: layout[(..., *[None] * after)].expand(shape))

        def entry(number: int) -> Tensor:
            return source.layout.as_strided(shape, strides, source.layout.storage_offset() + number * step)

        if last >= _MAX_CHOICES or self._batch not in common:
            picked = Load(source.array, entry(0), offsets, step)
            if tuple(shape[:rank]) != (self._batch,) or dim or name == "gather":
                return picked
            return self._reshape(self._stored(self._reshape(picked, (self._batch, -1))), shape)
        chosen: Expression = Load(source.array, entry(0))
        for number in range(1, last + 1):
            chosen = where(apply("eq", offsets, number), Load(source.array, entry(number)), chosen)
        return chosen


def _selecting(user: fx.Node, node: fx.Node) -> Any:
    """Return the flag, if `user` is `where(flag, node, other)` with one flag for all elements."""
    flag: Any = user.args[0]
    picks = user.target is aten.where.self and node not in user.args[::2]
    return flag if picks and flag.meta.get("form") == ((), torch.bool) else None


def _has_long_rows(load: Load, batch: int) -> bool:
    """Return whether the floats of each env lie together in memory, and are enough to be read a vector at a time."""
    if load.dtype != torch.float32 or load.layout.shape[-1:] != (batch,) or batch == 1:
        return False
    return load.layout.numel() >= LANES * batch and load.layout.movedim(-1, 0).is_contiguous()


def _work(node: fx.Node) -> int:
    """Return roughly how many scalar operations a node takes."""
    if node.target in _VIEWS or "form" not in node.meta:
        return 0
    weights = node.all_input_nodes[0].meta.get("form", [[1]])[0] if node.target is aten.mm.default else [1]
    return math.prod(node.meta["form"][0]) * weights[-1]


def _plain(value: Any) -> Any:
    """Return fx's immutable lists as lists, at any depth."""
    kind = list if isinstance(value, list) else tuple if isinstance(value, tuple) else None
    return kind(map(_plain, value)) if kind else value


def _reduction_of(name: str, dtype: torch.dtype) -> Reduction:
    return Reduction(operators.code_of(_COMBINED_BY[name], dtype), operators.literal(_identity(name, dtype), dtype))


def _identity(name: str, dtype: torch.dtype) -> Any:
    if name in ("sum", "any", "all"):
        return name == "all"
    if dtype == torch.bool:
        return name == "amin"
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return high if name == "amin" else low
