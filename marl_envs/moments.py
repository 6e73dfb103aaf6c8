"""Means and variances that take in data a batch at a time."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from marl_envs.leaves import supported_dtype


class Moments(TypedDict):
    """A count, means and variances, in float64 where the device has it.

    In running statistics, `count` is `[pools, 1, 1]` and the others are `[pools, 1, features]`.
    """

    count: Tensor
    mean: Tensor
    var: Tensor


def measured(samples: Tensor, counted: Tensor | None) -> Moments:
    """Return the moments of `samples` `[pools, N, features]`, or of those where `counted` `[pools, N, 1]` is True."""
    wide = supported_dtype(torch.float64, samples.device)
    if counted is None:
        count = samples.new_full((len(samples), 1, 1), samples.shape[1], dtype=wide)
    else:
        count, samples = counted.sum(1, keepdim=True, dtype=wide), torch.where(counted, samples, 0)
    size = count.clamp(min=1)
    # A second pass corrects the rounding error of the first, so that the samples can stay in single precision.
    rough = (samples.sum(1, keepdim=True) / size).to(samples.dtype)
    errors = samples - rough if counted is None else torch.where(counted, samples - rough, 0)
    shift = errors.sum(1, keepdim=True) / size
    var = errors.square_().sum(1, keepdim=True) / size - shift.square()
    return {"count": count, "mean": rough + shift, "var": var.clamp_(min=0)}


def merged(first: Moments, second: Moments) -> Moments:
    """Return the moments of both sets of samples together. If `second` has none, that is `first`, bit for bit."""
    count = first["count"] + second["count"]
    share, shift = second["count"] / count.clamp(min=1), second["mean"] - first["mean"]
    step = share * shift
    var = (1 - share) * (first["var"] + step * shift) + share * second["var"]
    return {"count": count, "mean": first["mean"] + step, "var": var}


def pooled(parts: Sequence[Moments]) -> Moments:
    """Return the moments of all `parts` together. All parts must have the same shape."""
    return functools.reduce(merged, parts)


class Share(NamedTuple):
    """One copy's statistics of one key: those that it scales by, and the part of them that no other copy has seen."""

    running: Moments
    unshared: Moments


Statistics = dict[tuple[str, int, tuple[str, ...]], Moments]
"""A run's statistics, by a transform's class, its place among those of that class, and the key."""
Shares = dict[tuple[str, int, tuple[str, ...]], list[Share]]


def joined(parts: Iterable[Shares]) -> Shares:
    """Return the shares of all `parts`, in order."""
    shares: Shares = {}
    for part in parts:
        for name, own in part.items():
            shares.setdefault(name, []).extend(own)
    return shares


def totals(shares: Shares) -> Statistics:
    """Return the statistics of all copies together, with each sample counted once."""
    return {
        name: pooled([first.running, *(other.unshared for other in rest)]) for name, (first, *rest) in shares.items()
    }
