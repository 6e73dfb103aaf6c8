"""Takes back what some code has written into tensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import internals
from marl_envs.tracing.graph import leaves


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
def writes_undone() -> Iterator[None]:
    """Take back the writes on exit."""
    with contextlib.ExitStack() as afterwards, noted_writes() as undo:
        afterwards.callback(undo)
        yield
