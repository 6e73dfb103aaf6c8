"""Replacements for torch functions that cannot be recorded as they are, most because they look at values in C++.

Each gives the results, and draws the numbers, that torch's own does on the CPU. It returns None to leave the call to
torch. Recurrent layers are here because a GPU runs them as single operators that the compiler does not know.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from marl_envs.tracing import internals


def _one_hot(tensor: Tensor, num_classes: Any = -1) -> Tensor | None:
    if type(num_classes) is not int or num_classes < 1 or tensor.dtype != torch.int64:
        return None
    if not ((tensor >= 0) & (tensor < num_classes)).all():
        return None
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def _normal(mean: Any = 0.0, std: Any = 1.0, *more: Any, generator: Any = None, **others: Any) -> Tensor | None:
    if more or others or not isinstance(mean, Tensor) or (torch.is_grad_enabled() and mean.requires_grad):
        return None
    if not isinstance(std, Tensor):
        return mean.new_empty(mean.shape).normal_(0, std, generator=generator).add_(mean)
    if std.dtype != mean.dtype or (torch.is_grad_enabled() and std.requires_grad) or not (std >= 0).all():
        return None
    mean, std = torch.broadcast_tensors(mean, std)
    return mean.new_empty(mean.shape).normal_(0, 1, generator=generator).mul_(std).add_(mean)


def _multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None, **others: Any
) -> Tensor | None:
    if others or num_samples != 1 or input.ndim not in (1, 2) or not input.is_floating_point() or not input.numel():
        return None
    # Distributions flatten their probabilities, which hides the batch axis from the graph.
    base = internals.base_of(input)
    whole = base is not None and (base.numel(), base.shape[-1:]) == (input.numel(), input.shape[-1:])
    weights = base if base is not None and whole and base.is_contiguous() and input.is_contiguous() else input
    if not ((weights >= 0) & (weights < torch.inf) & (weights.sum(-1, keepdim=True) > 0)).all():
        return None
    if weights.is_cpu:  # exponential_() computes the same, but one element at a time.
        noise = -(-torch.empty_like(weights, dtype=torch.float64).uniform_(generator=generator)).log1p()
    else:
        noise = torch.empty_like(weights).exponential_(1, generator=generator)
    scores = weights / noise.to(weights.dtype)
    return scores.argmax(-1).reshape(*input.shape[:-1], 1)


def _bernoulli(input: Tensor, *more: Any, generator: Any = None, **others: Any) -> Tensor | None:
    if more or others or input.dtype != torch.float32 or not ((input >= 0) & (input <= 1)).all():
        return None
    return (input.new_empty(input.shape).uniform_(generator=generator) < input).float()


def _gru_cell(
    given: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    reset, keep, new = F.linear(given, w_ih, b_ih).chunk(3, -1)
    reset_h, keep_h, new_h = F.linear(hidden, w_hh, b_hh).chunk(3, -1)
    new = (new + (reset + reset_h).sigmoid() * new_h).tanh()
    return (hidden - new) * (keep + keep_h).sigmoid() + new


def _lstm_cell(
    given: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    let_in, keep, new, let_out = (F.linear(given, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + let_in.sigmoid() * new.tanh()
    return let_out.sigmoid() * cell.tanh(), cell


def _recurrent(given: Tensor, state: Any, weights: Any, *options: Any) -> tuple[Tensor, ...] | None:
    """Replace `torch.gru`, whose `state` is a tensor, and `torch.lstm`, whose `state` is a pair."""
    if not isinstance(weights, list | tuple):  # The input is a packed sequence.
        return None
    biased, layers, dropout, training, both_ways, batch_first = options
    each = 4 if biased else 2
    if both_ways or (dropout and training) or len(weights) != each * layers:
        return None
    steps, finals = list(given.unbind(int(batch_first))), []
    for layer in range(layers):
        own = weights[layer * each : (layer + 1) * each]
        last: tuple[Tensor, ...] = tuple(part[layer] for part in ([state] if isinstance(state, Tensor) else state))
        for time, step in enumerate(steps):
            last = (_gru_cell(step, last[0], *own),) if len(last) == 1 else _lstm_cell(step, last, *own)
            steps[time] = last[0]
        finals.append(last)
    return torch.stack(steps, int(batch_first)), *map(torch.stack, zip(*finals, strict=True))


def _batch_norm(
    given: Tensor, mean: Any, var: Any, weight: Any = None, bias: Any = None, training: bool = False, **options: Any
) -> Tensor | None:
    if training or mean is None:
        return None
    shape = (-1, *[1] * (given.ndim - 2))
    scaled = (given - mean.view(shape)) * (var.view(shape) + options.get("eps", 1e-5)).rsqrt()
    scaled = scaled if weight is None else scaled * weight.view(shape)
    return scaled if bias is None else scaled + bias.view(shape)


def _fill_diagonal(matrix: Tensor, fill_value: Any, wrap: bool = False) -> Tensor | None:
    if wrap or matrix.ndim != 2:
        return None
    matrix.diagonal().fill_(fill_value)
    return matrix


def _draw_from(name: str, state: Tensor, parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return a draw from a generator that has `state`, and the generator's state afterwards."""
    generator = torch.Generator().set_state(state.clone())
    return getattr(torch, name)(*parameters, generator=generator), generator.get_state()


# How many numbers these use up depends on their parameters, so they cannot be drawn before the graph runs.
REJECTION_SAMPLERS = {"_sample_dirichlet", "_standard_gamma", "poisson", "binomial"}
torch.library.define("marl_envs::draw_from", "(str name, Tensor state, Tensor[] parameters) -> (Tensor, Tensor)")
torch.library.impl("marl_envs::draw_from", "cpu", _draw_from)

REWRITES: dict[Any, Callable[..., Any]] = {
    F.one_hot: _one_hot,
    F.batch_norm: _batch_norm,
    Tensor.fill_diagonal_: _fill_diagonal,
    torch.normal: _normal,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    torch.gru_cell: _gru_cell,
    torch.lstm_cell: _lstm_cell,
    torch.gru: _recurrent,
    torch.lstm: _recurrent,
}
