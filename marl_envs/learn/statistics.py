"""Means and scales over the entries that count: agents that act, frames that are not padding."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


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
    # In single precision the mean of equal values can miss them by more than `eps`, which would scale up to +-1.
    exact = values.double()
    centred = (exact - masked_mean(exact, mask)).masked_fill(~mask, 0)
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
            self.register_buffer(name, start.double())

    @torch.no_grad()
    def update(self, values: Tensor, mask: Tensor | None = None) -> None:
        """Take in `values`, or those of them where `mask` is True (shapes as in `masked_mean`)."""
        seen = self._checked(values).reshape(-1, *self.mean.shape).double()
        if mask is not None:
            entries = values.shape[: values.ndim - self.mean.ndim]
            seen = seen[_align(mask, values.new_empty(()).expand(entries)).flatten()]
        if not len(seen):
            return
        if not seen.isfinite().all():
            raise ValueError("ValueNorm got NaN or infinite values and is unchanged. Check the rewards and the critic.")
        self.count.mul_(self.decay).add_(len(seen))
        share, shift = len(seen) / self.count, seen.mean(0) - self.mean
        self.var.copy_((1 - share) * (self.var + share * shift.square()) + share * seen.var(0, correction=0))
        self.mean.add_(share * shift)

    def normalize(self, values: Tensor) -> Tensor:
        """From the scale of returns to the critic's."""
        mean, std = self._moments(values)
        return (values - mean) / std

    def denormalize(self, values: Tensor) -> Tensor:
        """From the critic's scale to that of returns."""
        mean, std = self._moments(values)
        return values * std + mean

    def _moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        dtype = torch.promote_types(self._checked(values).dtype, torch.float32)
        return self.mean.to(dtype), self.var.sqrt().clamp(min=self.min_std).to(dtype)

    def _checked(self, values: Tensor) -> Tensor:
        if values.shape[values.ndim - self.mean.ndim :] != self.mean.shape:
            raise ValueError(f"Expected values whose shape ends in {list(self.mean.shape)}, got {list(values.shape)}.")
        return values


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
