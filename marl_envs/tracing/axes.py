"""Operators that work along an axis, written with simpler operators for which code is generated.

The recorder records one of these functions in place of the operator that it is named after. Each takes that operator's
arguments, and returns None to have the operator recorded as it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float64)
_MAX_SORTED = 32  # Sorting compares every pair of entries, so torch is faster on a longer axis.
_ALWAYS_STABLE = 16  # Up to this length, torch's sort on a CPU keeps the order of ties even without `stable=True`.


def positions(tensor: Tensor, dim: int) -> Tensor:
    """Return 0, 1, 2, ... along the axis `dim`, in a shape that broadcasts against `tensor`."""
    after = tensor.ndim - 1 - dim % tensor.ndim
    return torch.arange(tensor.shape[dim], dtype=torch.int32, device=tensor.device).view(-1, *[1] * after)


def _softmax(x: Tensor, dim: int, widen: bool) -> Tensor:
    powers = (x - x.amax(dim, True)).exp()
    return powers / powers.sum(dim, True)


def _log_softmax(x: Tensor, dim: int, widen: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top = x.amax(dim, True)
    top = top.masked_fill(top.abs() == torch.inf, 0)
    return (x - top).exp().sum(dim, True).log() + top


def _for_floats(function: Callable[..., Tensor]) -> Callable[..., Tensor | None]:
    """Leave half precision to torch, which computes the intermediate results in float32."""
    return lambda x, *args, **kwargs: function(x, *args, **kwargs) if x.dtype in _FLOATS else None


def _best(reduce: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor] | None:
    """Return the largest or smallest entry and its first position. As in torch, NaN beats any number."""
    if dim is None or (x.is_floating_point() and x.dtype not in _FLOATS):
        return None
    best = reduce(x, dim, True)
    found = (x == best) | (x != x) if x.is_floating_point() else x == best
    return best, torch.where(found, positions(x, dim), x.shape[dim] - 1).amin(dim, True).long()


def _best_position(reduce: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    best = _best(reduce, x.flatten() if dim is None else x, dim or 0)
    return best and best[1]


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, Tensor] | None:
    """Rank each entry by how many others come before it. Ties keep their order, and NaN is the largest."""
    if x.shape[dim] > (_MAX_SORTED if stable else _ALWAYS_STABLE * x.is_cpu) or x.dtype == torch.bool:
        return None
    rows = x.movedim(dim, -1)
    places, one, other = positions(rows, -1), rows[..., :, None], rows[..., None, :]
    low, high = (one, other) if descending else (other, one)
    before = torch.where(places < places[:, None], (low <= high) | (high != high), ~(high <= low) & (low == low))
    ranks = before.int().sum(-1, dtype=torch.int32)
    order = torch.where(ranks[..., None, :] == places[:, None], places, 0).amax(-1).long().movedim(-1, dim)
    return x.gather(dim, order), order


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return x


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    x = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x


def _pad(x: Tensor, widths: Sequence[int], value: Any = 0) -> Tensor | None:
    if min(widths, default=0) < 0:
        return None
    for dim, pair in zip(reversed(range(x.ndim)), zip(widths[::2], widths[1::2], strict=True), strict=False):
        before, after = (x.new_full((*x.shape[:dim], width, *x.shape[dim + 1 :]), value) for width in pair)
        x = torch.cat([before, x, after], dim)
    return x


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    x = x[(None,) * (len(counts) - x.ndim)]
    for dim, count in enumerate(counts):
        x = x.unsqueeze(dim).expand(*x.shape[:dim], count, *x.shape[dim:]).flatten(dim, dim + 1)
    return x


def _triangle(keep: Any, x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(~keep(positions(x, -1) - positions(x, -2), diagonal), 0)


# A result may have any shape with the right elements in the right order, since the recorder reshapes it.
ALONG_AN_AXIS: dict[str, Callable[..., Any]] = {
    "_softmax": _for_floats(_softmax),
    "_log_softmax": _for_floats(_log_softmax),
    "logsumexp": _for_floats(_logsumexp),
    "_softmax_backward_data": _for_floats(lambda grad, y, dim, _: (grad - (grad * y).sum(dim, True)) * y),
    "_log_softmax_backward_data": _for_floats(lambda grad, y, dim, _: grad - y.exp() * grad.sum(dim, True)),
    "max": functools.partial(_best, torch.amax),
    "min": functools.partial(_best, torch.amin),
    "argmax": functools.partial(_best_position, torch.amax),
    "argmin": functools.partial(_best_position, torch.amin),
    "sort": _sort,
    "flip": _flip,
    "roll": _roll,
    "constant_pad_nd": _pad,
    "repeat": _repeat,
    "tril": functools.partial(_triangle, torch.le),
    "triu": functools.partial(_triangle, torch.ge),
}
