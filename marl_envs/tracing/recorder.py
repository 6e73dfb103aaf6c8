"""Records the tensor operations of a real step as a graph.

The recorder only watches. Whatever it makes of an operation, that operation runs as it always does, so a step that
cannot be compiled is still a right step.
"""

import contextlib
import functools
import itertools
import operator
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.tracing import internals, views
from marl_envs.tracing.axes import ALONG_AN_AXIS
from marl_envs.tracing.edits import Edits
from marl_envs.tracing.graph import Graph, Node, Value, aten, leaves, swap
from marl_envs.tracing.indexing import Indexing
from marl_envs.tracing.internals import Traits
from marl_envs.tracing.layers import LAYERS, row_by_row
from marl_envs.tracing.refusal import NotCompilable, current_line
from marl_envs.tracing.rewrites import REJECTION_SAMPLERS
from marl_envs.tracing.views import Buffer, View

MAX_NODES = 6000  # distinct operations; compiling takes time in proportion to them
MAX_OPERATIONS = 100_000
TOO_LARGE = "has too many operations to compile in good time"

_SHAPED_LIKE = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
_INDEXING = {"embedding", "gather", "scatter", "scatter_add", "scatter_reduce"}
_INDEXING |= {"index_select", "index_add", "index_copy", "index_fill"}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}  # For integers on a CPU, a zero divisor raises an error.
_REDUCTIONS = {
    "sum": aten.sum.dim_IntList,
    "mean": aten.mean.dim,
    "any": aten.any.dims,
    "all": aten.all.dims,
    "_is_any_true": aten.any.dims,
    "_is_all_true": aten.all.dims,
    "amin": aten.amin.default,
    "amax": aten.amax.default,
    "min": aten.amin.default,
    "max": aten.amax.default,
    "linalg_vector_norm": aten.linalg_vector_norm.default,
}


Stream = Callable[[], contextlib.AbstractContextManager[Any]]  # It replaces the global generators while entered.


class Branch(NamedTuple):
    """Python asked for the truth of a tensor at `line`. The graph is good for a step that gets the same `answer`."""

    condition: Node
    answer: bool
    line: str | None


def other_branch(first: list[Branch], second: list[Branch]) -> NotCompilable | None:
    """Return the refusal for the first branch that went different ways in two traces."""
    for one, other in zip(first, second, strict=False):
        if one.line == other.line and one.answer != other.answer:
            return NotCompilable("branches on a tensor's value, and not always the same way", one.line)
    return None


class Draw(NamedTuple):
    """A random operation. It is made again, by torch and in the same order, before each run of the graph."""

    node: Node
    again: Callable[[], Tensor]
    result: Tensor
    generator: torch.Generator | None
    into: Callable[[Tensor], object]  # the same as `again`, into a contiguous tensor
    device: torch.device  # whose generator it uses
    stream: Stream
    uniform: tuple[int, int] | None
    """For uniform integers, the lowest and how many there are. It is (0, 0) for floats in [0, 1)."""
    after: Value | None = None
    """For a rejection sampler, `node` is the generator's state, from which the graph draws. This is its new state."""

    def advance(self, state: Tensor) -> None:
        """Give the generator the state that the graph has computed for `after`."""
        with self.stream():
            (self.generator or torch.default_generator).set_state(state.clone())


class Recorder:
    """Builds the graph of one step. `sources` are the tensors from outside that the step may read or write."""

    def __init__(
        self, sources: Sequence[Tensor], batch: int, device: torch.device, answers: Mapping[str, bool] | None = None
    ) -> None:
        self.graph = Graph(batch, device.type == "cpu")
        self.device = device
        self.sources = sources
        # For each source that is used: its node, its buffer, and a copy from before the step.
        self.inputs: dict[int, tuple[Node, Buffer, Tensor]] = {}
        self.first_values: dict[int, Value] = {}
        self.branches: list[Branch] = []
        self.answers: dict[str, bool] = {}  # How the user's branches went, by names that are the same in every process.
        self.draws: list[Draw] = []
        self.stream: Stream = contextlib.nullcontext
        self.refusal: NotCompilable | None = None
        self.unwatched: NotCompilable | None = None  # For a tensor that is neither a source nor made by the step.
        self.paused = False
        self.fixed: set[int] = set()  # The ids of tensors that never change, and are built in if they are not sources.
        self.operations = 0
        self._forced, self._visits = answers or {}, Counter[str]()
        self._numbers = {id(tensor): number for number, tensor in enumerate(sources)}
        self._views: dict[int, tuple[weakref.ref[Tensor], View]] = {}
        self.edits = Edits(self.graph, self.read, self.unrecorded)
        self._decompositions = ALONG_AN_AXIS | Indexing(self.edits, self.read, self.require).operators

    def refuse(self, refusal: NotCompilable) -> None:
        self.refusal = self.refusal or refusal

    def view(self, tensor: Tensor) -> View:
        known = self._views.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if tensor.device.type != self.device.type or tensor.layout != torch.strided:
            raise NotCompilable(f"uses a tensor that is not a dense one on {self.device}")
        if id(tensor) in self.fixed and id(tensor) not in self._numbers:
            return self.bind(tensor, View(Buffer(self.graph.constant(tensor), borrowed=True), (), tuple(tensor.shape)))
        # An axis of a weight or of a replay buffer may have the batch's size by chance.
        turn = not isinstance(tensor, torch.nn.Parameter) and tensor.shape[:1] <= (self.graph.batch,)
        node, value = self.graph.input(tensor, turn)
        buffer = Buffer(value, self._numbers.get(id(tensor)))
        if buffer.source is None:
            self.unwatched = self.unwatched or NotCompilable("uses a tensor that is kept where it cannot be watched")
        else:
            self.first_values[buffer.source] = value
            self.inputs[buffer.source] = node, buffer, tensor.detach().clone(memory_format=torch.contiguous_format)
        return self.bind(tensor, View(buffer, (), value.shape))

    def bind(self, tensor: Tensor, view: View) -> View:
        self._views[id(tensor)] = weakref.ref(tensor), view
        return view

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def read(self, tensor: Tensor) -> Value:
        with self.unrecorded():
            return views.read(self.graph, self.view(tensor))

    def write(self, tensor: Tensor, value: Value) -> None:
        views.write(self.graph, self.view(tensor), value)

    def was_written(self, tensor: Tensor) -> bool:
        known = self._views.get(id(tensor))
        return known is not None and known[0]() is tensor and known[1].buffer.written

    def is_constant(self, tensor: Tensor) -> bool:
        return self.read(tensor).node.data is not None

    def require(self, mask: Tensor) -> None:
        """Leave to the eager step any step on which `mask` is not all True."""
        self._require(self.read(mask).node)

    def _require(self, node: Node) -> None:
        if node.data is None:
            everywhere = self.graph.add(aten.all.dims, (node, list(range(len(node.shape)))), (), torch.bool)
            self.branches.append(Branch(everywhere if node.shape else node, True, ""))

    def require_only_if(self, flag: Tensor, first: int) -> None:
        """Let the branches from the one numbered `first` on go either way on a step on which `flag` is False."""
        graph, given = self.graph, self.read(flag)
        for i, (node, answer, line) in enumerate(self.branches[first:], first):
            choices = (
                given,
                graph.reshape(graph.from_plain(node), ()),
                graph.constant(torch.tensor(answer, device="cpu")),
            )
            self.branches[i] = Branch(graph.pointwise(aten.where.self, choices, (), torch.bool).node, answer, line)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation for real, and record it."""
        if self.paused or self.refusal:
            return op(*args, **kwargs)
        traits = internals.traits(op)
        self.guarded(self._prepare, traits, args, kwargs)
        parts = self.guarded(self._decompose, traits, args, kwargs)
        try:
            result = op(*args, **kwargs)
        except Exception:
            self.refuse(NotCompilable(f"catches an error of {traits.name}(), which may depend on the data"))
            raise
        branches = len(self.branches)
        self.guarded(self._record, op, traits, args, kwargs, result, parts)
        return self.branches[-1].answer if len(self.branches) > branches and isinstance(result, bool) else result

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do some recording, unless the step has been refused. An error becomes a refusal, so the step can finish."""
        try:
            return None if self.refusal else work(*args)
        except NotCompilable as refusal:
            self.refuse(refusal)
        except Exception as error:
            self.refuse(NotCompilable(f"could not be recorded: {error!r}"))

    def _prepare(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operations += 1
        # Some of a stage's nodes will turn out not to be needed, but hardly a third of them.
        if self.operations > MAX_OPERATIONS or len(self.graph.nodes) - self.graph.stage_start > 1.5 * MAX_NODES:
            raise NotCompilable(TOO_LARGE, "")
        if traits.mutates and isinstance(args[0], Tensor):
            self.view(args[0])  # A source has to be copied before it is overwritten.
        if traits.name in REJECTION_SAMPLERS:
            self._state_before = next(leaves((args, kwargs), torch.Generator), torch.default_generator).get_state()

    def _decompose(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Record simpler operators in place of this one, if there are any, and return their results."""
        function = self._decompositions.get(traits.name.removesuffix("_"))
        tensors = list(leaves(args, Tensor)) if function and not any(True for _ in leaves(kwargs, Tensor)) else []
        if not (function and tensors and (args[0].ndim or traits.pointwise) and all(map(Tensor.numel, tensors))):
            return []
        with torch.no_grad(), internals.Intercept(self.run, nested=True):
            return [] if all(map(self.is_constant, tensors)) else list(leaves([function(*args, **kwargs)], Tensor))

    def _record(self, op: Any, traits: Traits, args: Any, kwargs: Any, result: Any, parts: list[Tensor]) -> None:
        name, graph = traits.name, self.graph
        results = list(leaves([result], Tensor))
        if traits.foreign or (traits.mutates and (not results or result is not args[0])) or "batch_norm" in name:
            raise NotCompilable(f"calls {op}, whose effects are unknown")
        if name in ("mm", "addmm", "bmm", "convolution") and result.is_cpu and result.itemsize < 4:
            raise NotCompilable(f"runs a network in {result.dtype}, which gains nothing by compiling on the CPU")
        if not results and not any(True for _ in leaves(args, Tensor)):
            return  # a question about dtypes, such as promote_types()
        if parts:
            for tensor, part in zip(results, parts, strict=True):
                self._keep(traits, tensor, graph.reshape(self.read(part), tuple(tensor.shape)))
        elif name == "native_dropout":
            self._dropout(op, traits, args, result)
        elif traits.random:
            self._keep(traits, result, self._draw(op, traits, args, kwargs, result))
        elif name == "lift_fresh" or name in _SHAPED_LIKE or not any(True for _ in leaves(args, Tensor)):
            if "empty" in name:
                result.zero_()
            if name == "lift_fresh" and not result.untyped_storage().resizable():
                # torch.from_numpy() shares the array's memory, so a write to this tensor is a write to Python's state.
                self.bind(result, View(Buffer(graph.constant(result), borrowed=True), (), tuple(result.shape)))
            else:
                self._keep(traits, result, graph.constant(result))
        elif traits.view:
            if traits.mutates and self.view(args[0]).buffer.source is not None:
                raise NotCompilable(f"changes the shape of a kept tensor with {name}()")
            for tensor, view in zip(results, views.views_of(self.view(args[0]), name, args[1:], results), strict=True):
                self.bind(tensor, view)
        elif not results:
            self._leave(name, args, result)
        elif name in LAYERS and not kwargs and (value := LAYERS[name](graph, *swap(args, Tensor, self.view))):
            self.bind(result, View(Buffer(value), (), value.shape).reshape(tuple(result.shape)))
        elif _is_rowwise(traits, args, kwargs, result) and (rows := row_by_row(graph, swap(args, Tensor, self.view))):
            operands = (rows.operands[0], -1) if name == "cat" else rows.operands
            (value,) = self._compute(op, operands, kwargs, result.reshape(*rows.axes, -1))
            self.bind(result, View(Buffer(value), (), value.shape).reshape(tuple(result.shape)))
        else:
            args, kwargs = swap((args, kwargs), Tensor, self.read)
            if result is results[0] and result.device.type != self.device.type:  # noqa: SIM102
                if any(value.node.data is None for value in leaves(args, Value)):
                    raise NotCompilable(f"moves a tensor to {result.device}")
            for tensor, value in zip(results, self._compute(op, args, kwargs, result), strict=True):
                self._keep(traits, tensor, value)

    def _keep(self, traits: Traits, tensor: Tensor, value: Value) -> None:
        if traits.mutates:
            self.write(tensor, value)
        else:
            self.bind(tensor, View(Buffer(value), (), value.shape))

    def _leave(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        """Record an operation that hands Python something other than a tensor."""
        if all(map(self.is_constant, leaves(args, Tensor))):
            return
        if name != "_local_scalar_dense" or args[0].dtype != torch.bool:
            raise NotCompilable("reads a tensor's value into Python, as .item() does")
        answer = bool(result)
        if line := current_line():
            self._visits[line] += 1
            name = f"{os.path.basename(line)}:{self._visits[line]}"
            answer = self.answers[name] = self._forced.get(name, answer)
        self.branches.append(Branch(self.read(args[0]).node, answer, line))

    def _draw(self, op: Any, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Value:
        shaped = traits.mutates or traits.name.endswith(("_like", "_dropout"))
        generator = next(leaves((args, kwargs), torch.Generator), None)
        earlier = [
            x for x in self.draws if x.after and x.generator is generator and (generator or x.stream == self.stream)
        ]
        if not isinstance(result, Tensor) or not all(map(self.is_constant, leaves(args[shaped:], Tensor))) or earlier:
            if traits.name in REJECTION_SAMPLERS and result.is_cpu:
                return self._draw_in_graph(traits.name, args, result, generator, earlier)
            if earlier:
                raise NotCompilable(f"draws with {traits.name}() after a Beta, gamma, Poisson or binomial draw")
            raise NotCompilable(f"draws with {traits.name}() from a distribution that depends on the state")
        rest = swap(args[shaped:], Tensor, Tensor.clone)
        like = args[0] if shaped else result
        blank = functools.partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=like.device)
        device = self.device

        def again() -> Tensor:
            return op(*([blank()] if shaped else []), *rest, **kwargs).to(device).contiguous()

        def into(target: Tensor) -> object:
            return op(target, *rest, **kwargs) if direct else target.copy_(again())

        direct = traits.mutates and like.is_contiguous() and like.device.type == device.type
        node, value = self.graph.input(result)
        kept = result.to(device, copy=True).contiguous()
        uniform = _uniform(traits.name, rest, result.dtype)
        self.draws.append(Draw(node, again, kept, generator, into, result.device, self.stream, uniform))
        return value

    def _draw_in_graph(self, name: str, args: Any, result: Tensor, generator: Any, earlier: list[Draw]) -> Value:
        """Record a rejection sampler. It goes on from the state that an `earlier` one left, if there is one."""
        get_state = (generator or torch.default_generator).get_state
        if earlier:
            self.draws = [each for each in self.draws if each is not earlier[0]]
            draw, state = earlier[0], earlier[0].after
        else:
            node, state = self.graph.input(before := self._state_before)
            draw = Draw(
                node, get_state, before, generator, lambda x: x.copy_(get_state()), result.device, self.stream, None
            )
        operands = name, state, list(map(self.read, leaves(args, Tensor)))
        value, after = self._as_it_is(torch.ops.marl_envs.draw_from.default, operands, {}, (result, get_state()))
        self.draws.append(draw._replace(after=after))
        return value

    def _dropout(self, op: Any, traits: Traits, args: tuple[Any, ...], results: tuple[Tensor, Tensor]) -> None:
        """Record the one operator that dropout is on a GPU. Its mask is a draw, and the rest is arithmetic."""
        (given, share, training), (result, mask) = args, results
        kept = self._draw(lambda *args: op(*args)[1], traits, args, {}, mask)
        scale = 1.0 if training is False or share == 1 else 1 / (1 - share)
        value = self.read(given)
        for factor in (self.graph.cast(kept, result.dtype), scale):
            value = self.graph.pointwise(aten.mul.Tensor, (value, factor), value.shape, result.dtype)
        self._keep(traits, mask, kept)
        self._keep(traits, result, value)

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Value]:
        results = list(leaves([result], Tensor))
        in_place = internals.traits(op).mutates and internals.traits(op).name not in ("copy_", "fill_", "zero_")
        op = internals.out_of_place(op) if in_place else op
        graph, traits = self.graph, internals.traits(op)
        name, shape, dtype = traits.name, tuple(results[0].shape), results[0].dtype
        indices = name.startswith(("index", "_index_put")) and isinstance(args[1], list | tuple)
        if (indices and any(_is_mask(index) for index in leaves(args[1], Value))) or (traits.sized and not indices):  # noqa: SIM102
            if any(value.node.data is None for value in (leaves(args[1], Value) if indices else leaves(args, Value))):
                raise NotCompilable(f"uses {name}() in a way whose size depends on the data")
        if 0 in shape:
            return [graph.constant(result) for result in results]
        if indices or name in _INDEXING:
            args = self._in_range(name, args)
        if name in _DIVISIONS and not dtype.is_floating_point and result.is_cpu and isinstance(args[1], Value):
            self._require(graph.pointwise(aten.ne.Scalar, (args[1], 0), args[1].shape, torch.bool).node)
        if name in ("clone", "_to_copy"):
            return [graph.cast(args[0], dtype)]
        if name in ("copy_", "fill_", "zero_"):
            given = name != "zero_" and isinstance(args[1], Value)
            return [args[1] if given else graph.constant(results[0])]
        if name in ("cat", "stack"):
            dim = (*args, 0)[1] % len(shape)
            values = [graph.cast(value, dtype) for value in args[0] if 0 not in value.shape]
            if name == "stack":
                values = [graph.reshape(value, (*shape[:dim], 1, *shape[dim + 1 :])) for value in values]
            return [graph.cat(values, dim)]
        if traits.pointwise and len(results) == 1 and not any(True for _ in leaves(kwargs, Value)):
            if in_place:  # the real result has been cast to its target's dtype already
                tiny = swap(args, Value, lambda value: torch.ones([1] * len(value.shape), dtype=value.node.dtype))
                dtype = op(*tiny, **kwargs).dtype
            return [graph.pointwise(op, args, shape, dtype, **kwargs)]
        if name in _REDUCTIONS and len(results) == 1:
            return self._reduce(op, args, kwargs, results)
        return self._as_it_is(op, args, kwargs, result)

    def _in_range(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Make an index that is out of range a branch, and clamp it. In a GPU's kernel it would end the process."""
        graph, sizes = self.graph, args[0].shape

        def safe(index: Value | None, low: int, high: int) -> Value | None:
            if index is None or index.node.data is not None or _is_mask(index) or 0 in index.shape:
                return index
            clamped = graph.pointwise(aten.clamp.default, (index, low, high - 1), index.shape, index.node.dtype)
            self._require(graph.pointwise(aten.eq.Tensor, (clamped, index), index.shape, torch.bool).node)
            return clamped

        if name == "embedding":
            return args[0], safe(args[1], 0, sizes[0]), *args[2:]
        if not isinstance(args[1], list | tuple):
            return *args[:2], safe(args[2], 0, (sizes or (1,))[args[1]]), *args[3:]
        dims = itertools.accumulate((len(i.shape) if i and _is_mask(i) else 1 for i in args[1]), initial=0)
        return args[0], [safe(i, -sizes[dim], sizes[dim]) for i, dim in zip(args[1], dims, strict=False)], *args[2:]

    def _reduce(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor]) -> list[Value]:
        value, given = args[0], dict(zip(internals.traits(op).parameters, args, strict=False)) | kwargs
        name, rank = internals.traits(op).name, len(value.shape)
        dims = given.get("dim")
        dims = [dim % max(rank, 1) for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]
        if not rank or given.get("dtype") or given.get("dim") == [] or max(value.shape[dim] for dim in dims) <= 1:
            return self._as_it_is(op, args, kwargs, results)[:1]
        order = [given.get("ord", 2)] if name == "linalg_vector_norm" else []
        reduced = self.graph.reduce(_REDUCTIONS[name], value, dims, results[0].dtype, *order)
        return [self.graph.reshape(reduced, tuple(results[0].shape))]

    def _as_it_is(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Value]:
        graph, results = self.graph, list(leaves([result], Tensor))
        if all(value.node.data is not None for value in leaves((args, kwargs), Value)):
            return [graph.constant(result) for result in results]
        args, kwargs = swap((args, kwargs), Value, graph.plain)
        nodes = [node := graph.add(op, args, results[0].shape, results[0].dtype, kwargs)]
        if internals.traits(op).several:
            made = [(i, each) for i, each in enumerate(result) if each is not None]
            nodes = [graph.add(operator.getitem, (node, i), each.shape, each.dtype) for i, each in made]
        return [graph.from_plain(node) for node in nodes]


def _is_rowwise(traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """Return whether an operator makes each row of a new matrix from the same row of its operands."""
    along_rows = traits.pointwise or (traits.name == "cat" and args[1:] in ((1,), (-1,)))
    plain = isinstance(result, Tensor) and not traits.mutates and not any(True for _ in leaves(kwargs, Tensor))
    return along_rows and plain and result.ndim == 2 and result.numel() > 0


def _uniform(name: str, args: tuple[Any, ...], dtype: torch.dtype) -> tuple[int, int] | None:
    bounds = [each for each in args if isinstance(each, int | float)]
    if name in ("rand", "rand_like", "uniform_") and dtype in (torch.float32, torch.float64):
        return (0, 0) if bounds in ([], [0], [0, 1]) else None
    if name in ("randint", "randint_like") and dtype in (torch.int32, torch.int64) and bounds:
        low, high = map(int, [0, *bounds][-2:])
        return (low, high - low) if high - low < 2**28 else None
    return None


def _is_mask(value: Value) -> bool:
    return value.node.dtype in (torch.bool, torch.uint8)
