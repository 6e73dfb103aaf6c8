"""Compiles a minibatch's update: the loss, its gradient and the optimiser's step, as one graph."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing.compiled import CompiledFunction
from marl_envs.tracing.guard import describe

MAX_SIZES = 4  # of minibatch; each is compiled for
_TOO_MANY = f"its minibatches come in more than {MAX_SIZES} sizes"


class _Update(CompiledFunction):
    owner, name, log = "The update", "the update", logging.getLogger("marl_envs.learn")


@dataclass(eq=False)
class _AsWritten:
    """Not a closure, so that a copy of a trainer updates its own weights."""

    update: Callable[..., object]

    def __call__(self, arguments: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        with torch.enable_grad():
            if self.update(*arguments.values()) is not None:
                raise TypeError("An update must return None. To report its loss, copy that into a tensor.")
        return {}


class CompiledUpdate:
    """Repeats `update`, a function of tensors that changes weights in place, over the minibatches of a batch.

    `update` takes its gradients with `torch.autograd.grad`, and applies them with tensor operations. Its first argument
    is the minibatch: its rows, or their indices. The first two calls with each size of minibatch run as written, and
    are recorded. What cannot be compiled goes on that way, with one warning.
    """

    def __init__(self, update: Callable[..., object]) -> None:
        self._eager = _AsWritten(update)
        self._by_size: dict[int, _Update] = {}

    @property
    def compiled(self) -> bool:
        """Whether the compiled path is in use. It starts as True."""
        return self.compile_reason is None

    @property
    def compile_reason(self) -> str | None:
        """Why the update has fallen back, or None."""
        return next((each.reason for each in self._by_size.values() if each.reason), None)

    def __call__(self, minibatches: Iterable[Tensor], *others: Tensor) -> None:
        """Do `update(minibatch, *others)` for each of `minibatches`, which are all taken first."""
        minibatches = list(minibatches)
        if not (all(map(torch.is_tensor, (*minibatches, *others))) and all(each.ndim for each in minibatches)):
            raise TypeError("Expected minibatches that are tensors with an entry for each row, and then tensors.")
        with torch.no_grad():
            for _, group in itertools.groupby(minibatches, describe):
                alike = list(group)
                arguments = {("arguments", i): each for i, each in enumerate((alike[0], *others))}
                size = len(alike[0])
                if self.compiled and size and size not in self._by_size:
                    obstacle = _TOO_MANY if len(self._by_size) == MAX_SIZES else None
                    self._by_size[size] = _Update(self._eager, self._eager, size, alike[0].device, obstacle)
                if self.compiled and size in self._by_size:
                    self._by_size[size].repeat(alike, arguments)
                else:
                    for minibatch in alike:
                        self._eager(arguments | {("arguments", 0): minibatch})
