"""Specs of continuous values and of counts."""

import math
from typing import Any

import torch
from torch import Tensor

from marl_envs.leaves import CPU, widened
from marl_envs.specs.base import Device, Leaf, Shape, as_size, compact


class Unbounded(Leaf):
    """Any number of the dtype, NaN excepted.

    >>> Unbounded((4, 3))[0]
    Unbounded(shape=[3], dtype=torch.float32)
    """

    def __init__(self, shape: Shape = (), dtype: torch.dtype = torch.float32, *, device: Device = None) -> None:
        super().__init__(shape, dtype, device)

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        size = self._draw_size(shape)
        if self.dtype.is_floating_point:
            return torch.randn(size, dtype=self.dtype, device=self.device, generator=generator)
        return (
            torch.randint(2**62, size, device=self.device, generator=generator)
            .remainder(_span(self.dtype))
            .to(self.dtype)
        )

    def valid(self, value: Tensor) -> Tensor:
        return ~value.isnan()

    def interval(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def _nearest(self, value: Tensor) -> Tensor:
        if self.dtype.is_floating_point or self.dtype in (value.dtype, torch.bool):
            return value
        return _saturate(value, self.dtype)


class Bounded(Leaf):
    """Numbers from `low` to `high`, both included. The bounds broadcast to `shape` and may be infinite.

    >>> Bounded(-1, 1, (2,)).project(torch.tensor([0.5, 7.0]))
    tensor([0.5000, 1.0000])
    """

    _tensors = ("low", "high")

    def __init__(
        self,
        low: Any,
        high: Any,
        shape: Shape | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        device: Device = None,
    ) -> None:
        super().__init__((), dtype, device)
        low, high = self._bound(low), self._bound(high)
        try:
            self.shape = torch.broadcast_shapes(low.shape, high.shape) if shape is None else as_size(shape)
            self.low: Tensor = low.expand(self.shape)
            self.high: Tensor = high.expand(self.shape)
        except RuntimeError:
            raise ValueError(f"Bounds of shapes {list(low.shape)} and {list(high.shape)} do not fit {shape}.") from None
        if not bool((_wide(low) <= _wide(high)).all()):
            raise ValueError(f"Bounded needs low <= high everywhere, got {self}.")
        self._finite = bool(_wide(low).isfinite().all() and _wide(high).isfinite().all())
        # This interval is also valid for any slice of the spec, so indexed and expanded copies can keep it.
        self._interval = (_wide(low).max().item(), _wide(high).min().item()) if self.shape.numel() else (0, 0)
        self._uniform = self._finite and bool(
            (_wide(low) == self._interval[0]).all() and (_wide(high) == self._interval[1]).all()
        )

    def _bound(self, bound: Any) -> Tensor:
        if isinstance(bound, Tensor):
            exact = compact(bound.detach()).to(CPU, copy=True)
        else:
            exact = torch.tensor(bound, device=CPU)
            exact = torch.tensor(bound, dtype=torch.float64, device=CPU) if exact.is_floating_point() else exact
        if self.dtype.is_floating_point or self.dtype in (exact.dtype, torch.bool):
            cast = exact.to(self.dtype)
        elif exact.is_floating_point() and bool((exact != exact.round()).any()):
            raise ValueError(f"The bounds of a {self.dtype} spec must be whole numbers, got {bound}.")
        else:
            cast = _saturate(exact, self.dtype)
        if self.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot unpickle these.
            cast = _wide(cast)
        cast = cast.to(self.device)
        return cast.expand(bound.shape) if isinstance(bound, Tensor) else cast

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        size = self._draw_size(shape)
        if self._uniform and self.dtype.is_floating_point and self._interval[1] - self._interval[0] < 1e4:
            return torch.empty(size, dtype=self.dtype, device=self.device).uniform_(
                *self._interval, generator=generator
            )
        low, high = widened(self.low), widened(self.high) + (not self.dtype.is_floating_point)
        share = torch.rand(size, dtype=low.dtype, device=self.device, generator=generator)
        value = low * (1 - share) + high * share
        if not self._finite:
            noise = torch.randn(size, dtype=low.dtype, device=self.device, generator=generator)
            open_ended = torch.where(
                low.isfinite(), low + noise.abs(), torch.where(high.isfinite(), high - noise.abs(), noise)
            )
            value = torch.where(low.isfinite() & high.isfinite(), value, open_ended)
        return self.project(value if self.dtype.is_floating_point else value.floor())

    def valid(self, value: Tensor) -> Tensor:
        return (_wide(value) >= _wide(self.low)) & (_wide(value) <= _wide(self.high))

    def interval(self) -> tuple[float, float]:
        return self._interval

    def _nearest(self, value: Tensor) -> Tensor:
        value = value.to(self.dtype) if self.dtype.is_floating_point else _saturate(value, torch.int64)
        return _wide(value).clamp(_wide(self.low), _wide(self.high))


def _span(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.bool else min(torch.iinfo(dtype).max + 1, 2**62)


def _wide(tensor: Tensor) -> Tensor:
    """Return integers as int64: torch cannot compare its wider unsigned types."""
    if tensor.dtype == torch.uint64:
        signed = tensor.to(torch.int64)
        return torch.where(signed < 0, torch.iinfo(torch.int64).max, signed)
    return tensor if tensor.is_floating_point() else tensor.to(torch.int64)


def _saturate(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast whole numbers to an integer dtype, stopping at its limits where a plain cast would wrap around."""
    low, high = torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, torch.iinfo(torch.int64).max)
    value = _wide(value)
    if value.is_floating_point():
        value = widened(value)
        return torch.where(value >= high, high, value.clamp(min=low).to(torch.int64)).to(dtype)
    return value.clamp(low, high).to(dtype)
