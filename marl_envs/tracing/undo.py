"""Takes back what some code has done to tensors and to Python objects."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from marl_envs import rng
from marl_envs.objects.code import Reach
from marl_envs.objects.places import Path, Place, attributes, kind_of, walk
from marl_envs.objects.snapshot import Snapshot
from marl_envs.tracing import internals
from marl_envs.tracing.graph import leaves
from marl_envs.tracing.graphs import GraphCache
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.scope import Scope


@contextlib.contextmanager
def noted_writes() -> Iterator[Callable[[], None]]:
    """Yield a function that gives each tensor that this thread has written in place its old values."""
    journal: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = internals.traits(op)
        # Handing a tensor to NumPy, which may write to it, shows only as a detach.
        handed_over = traits.name == "detach" and not args[0].requires_grad
        anywhere = traits.foreign or "batch_norm" in traits.name  # These may write to any of their arguments.
        if (traits.mutates and not traits.view) or handed_over or anywhere:
            for tensor in leaves([args if anywhere else args[:1], kwargs.get("out")], Tensor):
                if id(tensor) not in journal and 0 not in tensor.stride() and not tensor.is_meta:
                    journal[id(tensor)] = tensor, tensor.data, tensor.data.clone()
        return op(*args, **kwargs)

    def undo() -> None:
        for _, memory, old in reversed(journal.values()):
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(old)

    with internals.Intercept(run):
        yield undo


@contextlib.contextmanager
def taken_back(root: Any, scope: Scope, known: bool) -> Iterator[Reach | None]:
    """On exit, put back the global generators and all that a step can reach from `root`.

    Unless the step's code is `known`, that includes whatever a search of code that has not run leads to.
    """

    def is_state(_: Path, value: Any) -> bool:  # Of the tensors, only those that the step writes are copied.
        skipped = ("tensor", "object") if known else ("tensor",)  # Another thread may set an object's other attributes.
        return kind_of(value) not in skipped and not issubclass(type(value), (GraphCache, *scope.engine.constants))

    reach = None if known else Reach({"": root}, scope.attributes, enter=lambda path, at: is_state(path, at.get()))
    places = StateGuard(root, scope).places | (reach.places if reach else {})
    marked = {path: attributes(at.get()) for path, at in places.items() if reach and kind_of(at.get()) == "tensor"}
    before = Snapshot(places | walk(((*path, "."), Place.of(own)) for path, own in marked.items() if own), is_state)
    with contextlib.ExitStack() as afterwards, rng.forked(), noted_writes() as undo:
        afterwards.callback(before.restore)
        afterwards.callback(undo)
        yield reach
