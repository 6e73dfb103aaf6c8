"""Tells rounding from a fault when compiled code and the eager step give different numbers.

No fixed tolerance works, because stiff dynamics magnify the last bit, and a close comparison can go either way. Instead
the graph is run eagerly with each result rounded at random, which shows how far rounding can move each element.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from marl_envs.tracing import kernels
from marl_envs.tracing.internals import Kernel

TOLERANCE = 1e-4  # This is both absolute and relative. A smaller difference is always accepted.
_MAX_RUNS = 24
_MARGIN = 4  # A difference is accepted up to this many times the spread of those runs.
_EXACT = frozenset(
    {"alias", "clone", "cat", "diagonal", "expand", "full", "permute", "reshape", "select", "slice", "view", "where"}
    | {"abs", "amax", "amin", "clamp", "clamp_max", "clamp_min", "index", "maximum", "minimum", "neg", "getitem"}
)


class _Jitter(fx.Interpreter):
    """Runs a graph, moving each inexact result by up to two units in its last place."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self._generator = torch.Generator().manual_seed(0)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = target(*args, **kwargs)
        if target.__name__.partition(".")[0] in _EXACT or not (torch.is_tensor(result) and result.is_floating_point()):
            return result
        units = torch.randint(-2, 3, result.shape, generator=self._generator, device="cpu").to(result.device)
        moved = result + result * torch.finfo(result.dtype).eps * units
        return torch.where(result == result.round(), result, moved)  # Counts and infinities are exact.


def jittered(module: fx.GraphModule, examples: list[Tensor], batch: int) -> Kernel:
    """A backend that runs the graph eagerly, and rounds differently on every call."""
    interpreter = _Jitter(module)
    return lambda inputs: interpreter.run(*inputs)


def jittered_kernel(parts: Sequence[kernels.Part], batch: int, device: torch.device) -> Kernel:
    """Return a graph's kernel under the `jittered` backend."""
    library = kernels.Library(jittered, batch, device)
    library.build(parts)
    return library.link(parts)


def disagreement(
    got: Sequence[Tensor], expected: Sequence[Tensor], rerun: Callable[[], Sequence[Tensor]]
) -> int | None:
    """Return the first tensor of `got` that differs from `expected` by more than rounding explains, if any.

    `rerun` computes the same tensors with the `jittered` backend. It is called only if some element needs it.
    """
    excess: dict[int, Tensor] = {}
    for i, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return i
        allowed = TOLERANCE * (1 + theirs.detach().abs().nan_to_num(0, 0)) if theirs.is_floating_point() else None
        if ((gap := _distance(ours, theirs) - (0 if allowed is None else allowed.to(ours.device))) > 0).any():
            excess[i] = gap
    first: Sequence[Tensor] = ()
    for _ in range(_MAX_RUNS):
        if not any((gap > 0).any() for gap in excess.values()):
            return None
        first, again = first or rerun(), rerun()
        excess = {
            i: gap.masked_fill(gap <= _MARGIN * _distance(again[i], first[i]).to(gap.device), 0)
            for i, gap in excess.items()
            if (gap > 0).any()
        }
    return next((i for i, gap in excess.items() if (gap > 0).any()), None)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """Return `|a - b|`: 0 where both are NaN or the same infinity, and infinite where only one is."""
    a, b = (each.detach().to(a.device, torch.complex128 if each.is_complex() else torch.float64) for each in (a, b))
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
