"""Means and scales over the entries that count: agents that act, frames that are not padding."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from marl_envs.leaves import supported_dtype, widened


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is True, or 0 if it is nowhere True.

    The shape of `mask` is the leading part of that of `values`, with or without a trailing 1: a group's `mask`
    `[*B, T, n]` and `~done` `[*B, T, n, 1]` both go with values `[*B, T, n, ...]`. What is masked out, NaN included,
    does not reach the result and gets a gradient of zero.

    >>> masked_mean(torch.tensor([[1.0], [3.0], [torch.nan]]), torch.tensor([True, True, False]))
    tensor(2.)
    """
    mask = _align(mask, values)
    total = values.masked_fill(~mask, 0).sum(dtype=torch.promote_types(values.dtype, torch.float32))
    return total / mask.sum().clamp(min=1)


def masked_normalize(values: Tensor, mask: Tensor, eps: float = 1e-8) -> Tensor:
    """Shift and scale `values` to mean 0 and standard deviation 1 where `mask` is True; the rest become 0.

    >>> masked_normalize(torch.tensor([1.0, 3.0, 100.0]), torch.tensor([True, True, False]))
    tensor([-1.,  1.,  0.])
    """
    mask = _align(mask, values)
    exact = widened(values)
    centred = (exact - masked_mean(exact, mask)).masked_fill(~mask, 0)
    if exact.dtype != torch.float64:
        # In single precision the mean of equal values can miss them by more than `eps`, which would scale up to +-1.
        centred = (centred - masked_mean(centred, mask)).masked_fill(~mask, 0)
    scale = (masked_mean(centred.square(), mask) + eps**2).sqrt()
    return (centred / scale).to(torch.promote_types(values.dtype, torch.float32))


class ValueNorm(nn.Module):
    """A running mean and variance of value targets, so that a critic can predict numbers of order 1.

    Each `update` first multiplies the weight of all that came before by `decay`: 1 gives the exact statistics of
    everything seen, and less follows returns that grow as the policy improves. Until the first update, values pass
    unchanged. The standard deviation used is at least `min_std`. The statistics are in `state_dict()`. With a
    `shape`, values are `[..., *shape]` and each element has statistics of its own, as a network's inputs need.

    >>> norm = ValueNorm()
    >>> norm.update(torch.tensor([10.0, 30.0]))
    >>> norm.normalize(torch.tensor([30.0])), norm.denormalize(torch.tensor([0.0]))
    (tensor([1.]), tensor([20.]))
    """

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, decay: float = 1.0, *, min_std: float = 1e-2, shape: Sequence[int] = ()) -> None:
        super().__init__()
        if not 0 <= decay <= 1 or not min_std > 0:
            raise ValueError(f"Expected 0 <= decay <= 1 and min_std > 0, got decay={decay} and min_std={min_std}.")
        self.decay, self.min_std = decay, min_std
        for name, start in (("count", torch.zeros(())), ("mean", torch.zeros(shape)), ("var", torch.ones(shape))):
            self.register_buffer(name, widened(start))

    @torch.no_grad()
    def update(self, values: Tensor, mask: Tensor | None = None) -> None:
        """Take in `values`, or those of them where `mask` is True (shapes as in `masked_mean`).

        A NaN or an infinity among them leaves the statistics unchanged. On the CPU it also raises `ValueError`; on
        a GPU that would mean waiting for the device.
        """
        seen = widened(self._checked(values).reshape(-1, *self.mean.shape))
        entries = values.new_empty(()).expand(values.shape[: values.ndim - self.mean.ndim])
        counted = None if mask is None else _align(mask, entries).flatten()
        if seen.device.type == "cpu":
            seen = seen if counted is None or counted.all() else seen[counted]
            if not len(seen):
                return
            size, mean = seen.new_full((), len(seen)), seen.mean(0)
            if not mean.isfinite().all():
                raise ValueError("ValueNorm got NaN or infinite values and is unchanged. Check the rewards and critic.")
            var = (seen - mean).square_().mean(0)
        else:
            size, mean, var = _masked_moments(seen, counted)
        count = self.count * self.decay + size
        share, shift = count.reciprocal() * size, mean - self.mean
        merged = (count, self.mean + share * shift, (1 - share) * (self.var + share * shift.square()) + share * var)
        usable = var.isfinite().all()
        for old, new in zip((self.count, self.mean, self.var), merged, strict=True):
            old.copy_(new.where(usable, old))

    def normalize(self, values: Tensor) -> Tensor:
        """Convert `values` from the scale of returns to the critic's."""
        mean, std = self._moments(values)
        return (values - mean) / std

    def denormalize(self, values: Tensor) -> Tensor:
        """Convert `values` from the critic's scale to that of returns."""
        mean, std = self._moments(values)
        return values * std + mean

    def extra_repr(self) -> str:
        settings = f"decay={self.decay}, min_std={self.min_std}"
        if self.count.is_meta:
            return settings
        if self.mean.ndim:
            return f"{settings}, shape={list(self.mean.shape)}, count={self.count:.6g}"
        return f"{settings}, count={self.count:.6g}, mean={self.mean:.4g}, std={self.var.sqrt():.4g}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Cast the statistics to float32 when the module or its parent moves to `mps`, which has no float64."""
        source, target = self.count.device, fn(self.count.new_zeros((), dtype=torch.float32)).device
        if (widest := supported_dtype(torch.float64, target)) == supported_dtype(torch.float64, source):
            return super()._apply(fn, recurse)
        return super()._apply(lambda old: fn(old.float()).to(widest), recurse)

    def _moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(self._checked(values).dtype, torch.float32)
        return self.mean.to(dtype), self.var.sqrt().clamp(min=self.min_std).to(dtype)

    def _checked(self, values: Tensor) -> Tensor:
        if values.shape[values.ndim - self.mean.ndim :] != self.mean.shape:
            raise ValueError(f"Expected values whose shape ends in {list(self.mean.shape)}, got {list(values.shape)}.")
        return values


def _masked_moments(rows: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and variance of the `counted` rows without a GPU sync. With no rows they are NaN."""
    counted = rows.new_ones(len(rows), dtype=torch.bool) if counted is None else counted
    size, ignored = counted.sum().to(rows.dtype), ~_align(counted, rows)
    mean = rows.masked_fill(ignored, 0).sum(0) / size
    return size, mean, (rows - mean).masked_fill(ignored, 0).square().sum(0) / size


def _align(mask: Tensor, values: Tensor) -> Tensor:
    """Expand `mask` over the trailing dimensions of `values`. Broadcasting would line it up from the other end."""
    if mask.dtype != torch.bool:
        raise TypeError(f"The mask must be bool, got {mask.dtype}.")
    for shape in (mask.shape, *([mask.shape[:-1]] if mask.shape[-1:] == (1,) else [])):
        if shape == values.shape[: len(shape)]:
            return mask.reshape((*shape, *[1] * (values.ndim - len(shape)))).expand_as(values)
    raise ValueError(
        f"A mask of shape {list(mask.shape)} does not go with values of shape {list(values.shape)}: it must have "
        "their leading dimensions, with or without a trailing 1."
    )
