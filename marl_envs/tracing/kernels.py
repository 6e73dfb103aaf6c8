"""Compiles a recorded graph into one kernel, or for a large graph one for each distinct stage."""

import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from marl_envs.tracing import cuda, internals
from marl_envs.tracing.cpu import CpuKernel, compiler
from marl_envs.tracing.graph import Node, Shape, aten, swap
from marl_envs.tracing.internals import Kernel

Backend = Callable[[fx.GraphModule, list[Tensor], int], Kernel]

# Above this size, a stage that repeats, such as a physics substep, is compiled once and called repeatedly.
_SPLIT_FROM = 1200
# Operators that take numbers, and their forms that take tensors in those places.
_WITH_TENSORS = {
    getattr(getattr(aten, name), overload): getattr(aten, name).Tensor
    for names, overloads in (
        (("add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge"), ("Scalar", "Tensor")),
        (("clamp", "clamp_min", "clamp_max"), ("default",)),
    )
    for name in names
    for overload in overloads
}


class Part(NamedTuple):
    """Nodes that are compiled together. Parts of one `form` differ only in their `numbers`."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]
    form: str
    numbers: tuple[float, ...]


def compiled(module: fx.GraphModule, examples: list[Tensor], batch: int) -> Kernel:
    """The backend that compiles a graph for the device of `examples`."""
    on_cpu = all(example.is_cpu for example in examples)
    return CpuKernel(module, examples, batch) if on_cpu else internals.inductor(module, examples)


def missing_tool(device: torch.device) -> str | None:
    """Return what `compiled` lacks on `device`, if anything."""
    if device.type == "cuda":
        return None if internals.has_triton() else "Triton is not installed, or does not support this GPU"
    return compiler.missing() if device.type == "cpu" else f"only CPU and CUDA are supported, not {device.type}"


def uncompiled(module: fx.GraphModule, examples: list[Tensor], batch: int) -> Kernel:
    """A backend that runs the graph one operation at a time, to check it without waiting for a compiler."""
    return lambda inputs: module.forward(*inputs)


def _is_uniform(node: Node) -> bool:
    return node.data is not None and node.data.numel() == 1


def _is_float(operand: Any) -> bool:
    return isinstance(operand, Node) and operand.dtype == torch.float32


def needed(outputs: Sequence[Node]) -> list[Node]:
    """Return the nodes that the outputs depend on, in the order in which they were made."""
    found, stack = set(outputs), list(outputs)
    while stack:
        for operand in stack.pop().operands():
            if operand not in found:
                found.add(operand)
                stack.append(operand)
    return sorted(found, key=operator.attrgetter("number"))


def _pieces(nodes: list[Node]) -> list[list[Node]]:
    """Cut a long run of nodes, as the time to compile it in one piece grows faster than its length."""
    length = len(nodes) / (1 + len(nodes) // _SPLIT_FROM)
    pieces: list[list[Node]] = [[]]
    for node in nodes:
        if len(pieces[-1]) >= length and node.op is not operator.getitem:  # A tuple cannot pass between parts.
            pieces.append([])
        pieces[-1].append(node)
    return pieces


def partition(outputs: Sequence[Node]) -> list[Part]:
    """Cut the graph into parts. The last one returns `outputs`, each as a tensor of its own."""
    nodes = [node for node in needed(outputs) if node.op is not None]
    stage = operator.attrgetter("stage")
    groups = [nodes]
    if len(nodes) > _SPLIT_FROM and len(set(map(stage, nodes))) > 4:
        groups = [list(group) for _, group in itertools.groupby(sorted(nodes, key=stage), key=stage)]
    groups = [piece for group in groups for piece in _pieces(group)]
    parts: list[Part] = []
    wanted: set[Node] = set()
    for group in reversed(groups):
        given = [node for node in group if node in wanted] if parts else list(outputs)
        own = set(group)
        used = dict.fromkeys(itertools.chain(*(node.operands() for node in group), given))
        inputs = [node for node in used if node not in own and not _is_uniform(node)]
        wanted.update(inputs)
        parts.append(_part(inputs, group, given))
    return parts[::-1]


def _shape(node: Node) -> tuple[int, ...]:
    return node.shape if node.data is None else tuple(node.data.shape)


def _operands(node: Node, number: Callable[..., Any], other: Callable[[Node], Any]) -> tuple[Any, Any]:
    """Return a node's arguments, with `number` applied to those that a float32 tensor could stand in for."""

    def tensor(operand: Node) -> Any:
        liftable = _is_uniform(operand) and _is_float(operand)
        return number(operand.data.item(), operand.shape) if liftable else other(operand)  # type: ignore[union-attr]

    args, kwargs = swap((node.args, node.kwargs), Node, tensor)
    if node.op in _WITH_TENSORS and len(args) <= 2 + (node.op is aten.clamp.default) and _is_float(node.args[0]):
        args = tuple(number(arg, None) if type(arg) in (int, float) else arg for arg in args)
    return args, kwargs


def _part(inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> Part:
    names = {node: f"%{i}" for i, node in enumerate(inputs + nodes)}
    numbers: list[float] = []

    def name(node: Node) -> str:
        return names.get(node) or f"{node.data.item()!r}{node.shape}{node.dtype}"  # type: ignore[union-attr]

    def blank(number: float, shape: Shape | None) -> str:
        numbers.append(number)
        return f"?{shape}"

    text: list[Any] = [(node.shape, _shape(node), node.dtype) for node in inputs]
    text += [(node.op, _operands(node, blank, name)) for node in nodes]
    form = hashlib.sha256(repr((text, swap(outputs, Node, name))).encode()).hexdigest()
    return Part(inputs, nodes, outputs, form, tuple(numbers))


def to_module(part: Part, lifted: Sequence[int], device: torch.device) -> fx.GraphModule:
    """Return a part as a module, which takes the `lifted` ones of its numbers as one more input.

    The shape and dtype of each input, and of each result that is not a view, are in its node's `meta["form"]`.
    """
    graph = fx.Graph()
    made = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(part.inputs)}
    for node, placeholder in made.items():
        placeholder.meta["form"] = _shape(node), node.dtype
    given, places = graph.placeholder("numbers") if lifted else None, itertools.count()
    calls: dict[str, fx.Node] = {}

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        key = repr((op, args, kwargs))  # Stages that are compiled together can share work.
        if key not in calls:
            calls[key] = graph.call_function(op, args, kwargs)
        return calls[key]

    def fetch(node: Node) -> fx.Node:
        if _is_uniform(node):
            return full(node.data.item(), node.shape, node.dtype)  # type: ignore[union-attr]
        return made[node] if _shape(node) == node.shape else call(aten.expand.default, made[node], list(node.shape))

    def full(value: Any, shape: Shape, dtype: torch.dtype = torch.float32) -> fx.Node:
        filled = call(aten.full.default, list(shape), value, dtype=dtype, device=device)
        filled.meta["form"] = shape, dtype
        return filled

    def number(value: float, shape: Shape | None) -> Any:
        if (place := next(places)) in lifted:
            return call(aten.expand.default, call(aten.select.int, given, 0, lifted.index(place)), list(shape or ()))
        return value if shape is None else full(value, shape)

    for node in part.nodes:
        op, (args, kwargs) = node.op, _operands(node, number, fetch)
        if any(type(old) in (int, float) and old is not new for old, new in zip(node.args, args, strict=True)):
            op, args = _WITH_TENSORS[op], [full(arg, ()) if type(arg) in (int, float) else arg for arg in args]
        made[node] = call(op, *args, **kwargs)
        made[node].meta["form"] = node.shape, node.dtype
    own: dict[str, Any] = {"memory_format": torch.contiguous_format}
    copies = [graph.call_function(aten.clone.default, (fetch(node),), own) for node in part.outputs]
    for copy, node in zip(copies, part.outputs, strict=True):
        copy.meta["form"] = node.shape, node.dtype
    graph.output(copies)
    return fx.GraphModule(torch.nn.Module(), graph)


def _blanks(nodes: Sequence[Node], device: torch.device) -> list[Tensor]:
    return [torch.empty(_shape(node), dtype=node.dtype, device=device) for node in nodes]


class _Built(NamedTuple):
    kernel: Kernel
    numbers: tuple[float, ...]
    lifted: list[int]  # These numbers are its last input, rather than being built in.

    def differences(self, part: Part) -> list[int]:
        pairs = enumerate(zip(self.numbers, part.numbers, strict=True))
        return [i for i, (old, new) in pairs if i in self.lifted or repr(float(old)) != repr(float(new))]


class Library:
    """The code compiled so far. A number that has once changed, as a curriculum's do, becomes an input."""

    def __init__(self, backend: Backend, batch: int, device: torch.device) -> None:
        self._backend, self._batch, self._device = backend, batch, device
        self._built: dict[str, _Built] = {}
        self.torch_operators: set[str] = set()
        """The names of the operators that torch runs between pieces of the generated C++."""

    def missing(self, parts: Sequence[Part]) -> list[Part]:
        """Return one part of each form that has yet to be compiled."""
        wanted = {}
        for part in parts:
            built = self._built.get(part.form)
            if built is None or built.differences(part) != built.lifted:
                wanted[part.form] = part
        return list(wanted.values())

    def build(self, parts: Sequence[Part]) -> None:
        for part in self.missing(parts):
            built = self._built.get(part.form) or _Built(list, part.numbers, [])
            lifted = sorted({i for each in parts if each.form == part.form for i in built.differences(each)})
            examples = _blanks(part.inputs, self._device)
            examples += [torch.empty(len(lifted), dtype=torch.float32, device=self._device)] * bool(lifted)
            kernel = self._backend(to_module(part, lifted, self._device), examples, self._batch)
            self._built[part.form] = _Built(kernel, part.numbers, lifted)
            self.torch_operators |= kernel.torch_operators if isinstance(kernel, CpuKernel) else set()

    def link(self, parts: Sequence[Part]) -> "Linked":
        built = [self._built[part.form] for part in parts]
        numbers = [[part.numbers[i] for i in each.lifted] for part, each in zip(parts, built, strict=True)]
        return Linked(parts, [each.kernel for each in built], numbers, self._device)


class Linked:
    """A graph's parts, joined into one function from the values of the nodes `inputs` to the outputs."""

    def __init__(
        self, parts: Sequence[Part], kernels: list[Kernel], numbers: list[list[float]], device: torch.device
    ) -> None:
        outside = list(dict.fromkeys(node for part in parts for node in part.inputs if node.op is None))
        self.inputs = [node for node in outside if node.data is None]
        fixed: dict[Any, Tensor] = {node: node.data.to(device) for node in outside if node.data is not None}
        fixed |= {i: torch.tensor(own, dtype=torch.float32, device=device) for i, own in enumerate(numbers) if own}
        order = [*self.inputs, *fixed, *(node for part in parts[:-1] for node in part.outputs)]
        places = {node: i for i, node in enumerate(order)}
        self._calls = [
            (kernel, [places[each] for each in (*part.inputs, i) if each in places])
            for i, (part, kernel) in enumerate(zip(parts, kernels, strict=True))
        ]
        self._constants, blanks = list(fixed.values()), _blanks(self.inputs, device)
        self._fits, self._kinds = internals.matcher(blanks), [(each.shape, each.dtype, each.device) for each in blanks]
        self._between = functools.cache(lambda: [_blanks(part.outputs, device) for part in parts[:-1]])

    def __call__(self, values: list[Tensor]) -> Sequence[Tensor]:
        if not self._fits(*values):
            # The kernels trust their inputs' sizes, and a tensor can be resized without being replaced.
            if [(value.shape, value.dtype, value.device) for value in values] != self._kinds:
                raise RuntimeError("An input of the compiled step has changed its shape, dtype or device.")
            values = [value.detach().contiguous() for value in values]
        values = values + self._constants
        for kernel, wanted in self._calls:
            results = kernel([values[i] for i in wanted])
            values += results
        return results

    def bind(self, values: list[Tensor], outputs: Sequence[Tensor]) -> list[Callable[[], None]]:
        """Return calls that compute `outputs` from `values` in place. All are as `CpuKernel.bind` needs them."""
        if not all(isinstance(kernel, CpuKernel) for kernel, _ in self._calls):
            return [lambda: cuda.copy_all(outputs, self(values))]
        known = [*values, *self._constants, *itertools.chain(*self._between())]
        return [
            cast(CpuKernel, kernel).bind([known[i] for i in wanted], results)
            for (kernel, wanted), results in zip(self._calls, [*self._between(), outputs], strict=True)
        ]
