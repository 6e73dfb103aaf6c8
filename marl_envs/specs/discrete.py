"""Specs of discrete choices."""

import operator
from typing import Any

import torch
from torch import Tensor

from marl_envs.leaves import widened
from marl_envs.specs.base import Device, Leaf, Shape, as_size


class Categorical(Leaf):
    """An index from 0 to `n - 1`. Its action mask is `[*shape, n]`.

    >>> Categorical(3, (2,)).is_in(torch.tensor([0, 3]))
    False
    """

    def __init__(self, n: int, shape: Shape = (), dtype: torch.dtype = torch.int64, *, device: Device = None) -> None:
        super().__init__(shape, dtype, device)
        self.n = _count(n)
        if dtype.is_floating_point or self.n - 1 > (1 if dtype == torch.bool else torch.iinfo(dtype).max):
            raise ValueError(f"{dtype} cannot hold an index among {n} choices. Use torch.int64.")

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        return torch.randint(self.n, self._draw_size(shape), dtype=self.dtype, device=self.device, generator=generator)

    def rand_legal(self, legal: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        return _pick(self._checked_mask(legal, (*self.shape, self.n)), generator).to(self.dtype)

    def valid(self, value: Tensor) -> Tensor:
        return (value.long() >= 0) & (value.long() < self.n)

    def interval(self) -> tuple[float, float]:
        return 0, self.n - 1

    def _nearest(self, value: Tensor) -> Tensor:
        return widened(value).clamp(0, self.n - 1)

    def ranges(self) -> dict[str, Any]:
        return {"n": self.n}


class MultiCategorical(Leaf):
    """Several indices, each below its entry in `nvec`. `shape` ends in the shape of `nvec`.

    Its action mask holds the masks of the choices end to end: `[*batch, sum(nvec)]`.

    >>> MultiCategorical([2, 5], (3, 2)).rand().shape
    torch.Size([3, 2])
    """

    _tensors = ("nvec",)

    def __init__(
        self, nvec: Any, shape: Shape | None = None, dtype: torch.dtype = torch.int64, *, device: Device = None
    ) -> None:
        counts = torch.as_tensor(nvec, device="cpu")
        super().__init__(counts.shape if shape is None else shape, dtype, device)
        if counts.is_floating_point() or not counts.numel() or int(counts.long().min()) < 1:
            raise ValueError(f"nvec must hold positive integers, got {nvec}.")
        if self.shape[self.ndim - counts.ndim :] != counts.shape:
            raise ValueError(f"shape {list(self.shape)} must end in the shape of nvec, {list(counts.shape)}.")
        self.nvec: Tensor = counts.to(self.device, torch.int64, copy=True).expand(self.shape)
        self._fewest = int(counts.long().min())

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        draws = torch.randint(2**62, self._draw_size(shape), device=self.device, generator=generator)
        return (draws % self.nvec).to(self.dtype)

    def rand_legal(self, legal: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        batch = self.shape[: legal.ndim - 1]
        counts = self.nvec[(0,) * len(batch)].flatten().tolist()
        parts = self._checked_mask(legal, (*batch, sum(counts))).split(counts, -1)
        picks = torch.stack([_pick(part, generator) for part in parts], -1).reshape(self.shape)
        return picks.minimum(self.nvec - 1).to(self.dtype)

    def valid(self, value: Tensor) -> Tensor:
        return (value.long() >= 0) & (value.long() < self.nvec)

    def interval(self) -> tuple[float, float]:
        return 0, self._fewest - 1

    def _nearest(self, value: Tensor) -> Tensor:
        return widened(value).clamp(min=0).minimum(self.nvec - 1)


class OneHot(Leaf):
    """One of `n` choices, as a last dimension of size `n` with a single 1. Its action mask has the same shape.

    >>> OneHot(3).project(torch.tensor([0.1, 0.7, 0.2]))
    tensor([0, 1, 0])
    """

    _fixed_dims = 1

    def __init__(
        self, n: int, shape: Shape | None = None, dtype: torch.dtype = torch.int64, *, device: Device = None
    ) -> None:
        self.n = _count(n)
        super().__init__(self.n if shape is None else shape, dtype, device)
        if self.shape[-1:] != (self.n,):
            raise ValueError(f"The shape of OneHot({n}) must end in {n}, got {list(self.shape)}.")

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        return self._encode(torch.randint(self.n, self._draw_size(shape)[:-1], device=self.device, generator=generator))

    def rand_legal(self, legal: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        return self._encode(_pick(self._checked_mask(legal, self.shape), generator))

    def valid(self, value: Tensor) -> Tensor:
        return ((value == 0) | (value == 1)) & (value.sum(-1, keepdim=True) == 1)

    def project(self, value: Tensor) -> Tensor:
        # The base class would round the scores first.
        return super().project(self._nearest(widened(value).nan_to_num()) if value.shape[-1:] == (self.n,) else value)

    def _nearest(self, value: Tensor) -> Tensor:
        return self._encode(widened(value).argmax(-1))

    def _encode(self, index: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(index, self.n).to(self.dtype)

    def ranges(self) -> dict[str, Any]:
        return {"n": self.n}


class Binary(Leaf):
    """True or False in each element; 1 or 0 for another dtype. Flags and masks have this spec.

    As an action, its mask is `[*shape, 2]`: whether each element may be 0, and whether it may be 1. A mask of `shape`
    itself marks the elements that are in use; the rest are 0.

    >>> Binary((2, 1)).zero().dtype
    torch.bool
    """

    def __init__(self, shape: Shape = (), dtype: torch.dtype = torch.bool, *, device: Device = None) -> None:
        super().__init__(as_size(shape), dtype, device)

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Tensor:
        return torch.randint(2, self._draw_size(shape), dtype=self.dtype, device=self.device, generator=generator)

    def rand_legal(self, legal: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        if legal.ndim <= self.ndim:
            return super().rand_legal(legal, generator=generator)
        return _pick(self._checked_mask(legal, (*self.shape, 2)), generator).to(self.dtype)

    def valid(self, value: Tensor) -> Tensor:
        return (value == 0) | (value == 1)

    def interval(self) -> tuple[float, float] | None:
        return None if self.dtype.is_floating_point else (0, 1)

    def _nearest(self, value: Tensor) -> Tensor:
        return value > 0.5


def _count(n: int) -> int:
    if operator.index(n) < 1:
        raise ValueError(f"There must be at least one choice, got n={n}.")
    return operator.index(n)


def _pick(legal: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw uniformly among the True entries of the last dimension; 0 where there are none."""
    return torch.empty(legal.shape, device=legal.device).uniform_(1, 2, generator=generator).mul_(legal).argmax(-1)
