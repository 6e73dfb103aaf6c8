"""From a recorded graph to compiled code: one kernel, or for a large graph one for each distinct stage."""

import hashlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from marl_envs_adapters.vmas.compiled.graph import Node, aten, swap
from marl_envs_adapters.vmas.compiled.internals import Kernel

Backend = Callable[[fx.GraphModule, list[Tensor], int], Kernel]

# VMAS repeats its contact forces in each substep. Above this size, that work is compiled once and called repeatedly.
_SPLIT_FROM = 1500


class Part(NamedTuple):
    """Nodes that are compiled together. Parts with the same `key` run the same code."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]
    key: str


def uncompiled(module: fx.GraphModule, examples: list[Tensor], batch: int) -> Kernel:
    """A backend that runs the graph one operation at a time, to check it without waiting for a compiler."""
    return lambda inputs: module.forward(*inputs)


def _is_uniform(node: Node) -> bool:
    return node.data is not None and node.data.numel() == 1


def needed(outputs: Sequence[Node]) -> list[Node]:
    """Return the nodes that the outputs depend on, in the order in which they were made."""
    found, stack = set(outputs), list(outputs)
    while stack:
        for operand in stack.pop().operands():
            if operand not in found:
                found.add(operand)
                stack.append(operand)
    return sorted(found, key=operator.attrgetter("number"))


def partition(outputs: Sequence[Node]) -> list[Part]:
    """Cut the graph into parts. The last one returns `outputs`, each as a tensor of its own."""
    nodes = [node for node in needed(outputs) if node.op is not None]
    stage = operator.attrgetter("stage")
    groups = [nodes]
    if len(nodes) > _SPLIT_FROM and len(set(map(stage, nodes))) > 4:
        groups = [list(group) for _, group in itertools.groupby(sorted(nodes, key=stage), key=stage)]
    parts: list[Part] = []
    wanted: set[Node] = set()
    for group in reversed(groups):
        given = [node for node in group if node in wanted] if parts else list(outputs)
        own = set(group)
        used = dict.fromkeys(itertools.chain(*(node.operands() for node in group), given))
        inputs = [node for node in used if node not in own and not _is_uniform(node)]
        wanted.update(inputs)
        parts.append(Part(inputs, group, given, _key(inputs, group, given)))
    return parts[::-1]


def _shape(node: Node) -> tuple[int, ...]:
    return node.shape if node.data is None else tuple(node.data.shape)


def _key(inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> str:
    names = {node: f"%{i}" for i, node in enumerate(inputs + nodes)}

    def name(node: Node) -> str:
        return names.get(node) or f"{node.data.item()!r}{node.shape}{node.dtype}"  # type: ignore[union-attr]

    text: list[Any] = [(node.shape, _shape(node), node.dtype) for node in inputs]
    text += [(node.op, swap((node.args, node.kwargs), Node, name)) for node in nodes]
    return hashlib.sha256(repr((text, swap(outputs, Node, name))).encode()).hexdigest()


def to_module(part: Part, device: torch.device) -> fx.GraphModule:
    graph = fx.Graph()
    made = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(part.inputs)}
    calls: dict[str, fx.Node] = {}

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        key = repr((op, args, kwargs))  # stages that are compiled together can share work after all
        if key not in calls:
            calls[key] = graph.call_function(op, args, kwargs)
        return calls[key]

    def fetch(node: Node) -> fx.Node:
        if _is_uniform(node):
            return call(aten.full.default, list(node.shape), node.data.item(), dtype=node.dtype, device=device)  # type: ignore[union-attr]
        return made[node] if _shape(node) == node.shape else call(aten.expand.default, made[node], list(node.shape))

    for node in part.nodes:
        args, kwargs = swap((node.args, node.kwargs), Node, fetch)
        made[node] = call(node.op, *args, **kwargs)
        if node.op is aten.clone.default:
            made[node].meta["strides"] = list(torch.empty(node.shape, device="meta").stride())
    own = {"memory_format": torch.contiguous_format}
    graph.output([graph.call_function(aten.clone.default, (fetch(node),), own) for node in part.outputs])
    return fx.GraphModule(torch.nn.Module(), graph)


def examples(part: Part, device: torch.device) -> list[Tensor]:
    return [torch.empty(_shape(node), dtype=node.dtype, device=device) for node in part.inputs]


def link(parts: Sequence[Part], kernels: dict[str, Kernel], device: torch.device) -> tuple[list[Node], Kernel]:
    """Return the graph's inputs, and a function from their values to its outputs."""
    outside = list(dict.fromkeys(node for part in parts for node in part.inputs if node.op is None))
    inputs = [node for node in outside if node.data is None]
    constants = {node: node.data.to(device) for node in outside if node.data is not None}
    order = [*inputs, *constants, *(node for part in parts[:-1] for node in part.outputs)]
    places = {node: i for i, node in enumerate(order)}
    calls = [(kernels[part.key], [places[node] for node in part.inputs]) for part in parts]
    fixed = list(constants.values())

    def run(values: list[Tensor]) -> Sequence[Tensor]:
        values = values + fixed
        for kernel, wanted in calls:
            results = kernel(list(map(values.__getitem__, wanted)))
            values += results
        return results

    return inputs, run
