"""What --compile runs: the critic over a batch, and a minibatch's loss, gradient, clipping and Adam, each as one graph.

A `CompiledUpdate` runs its first two calls as written, which rounds differently. Both classes spend those on a
rehearsal, so that a resumed run goes on exactly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from marl_envs import learn

from .learner import Learner, Rows

MAX_NORM, BETAS, EPS = 1.0, (0.9, 0.999), 1e-5


class CompiledCritic:
    """Gives what `learner.value` does on a batch, `[envs, steps, ...]`."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.update, self.rehearsed = learner, learn.CompiledUpdate(self.write_values), False

    def __call__(self, own: list[Tensor], state: list[Tensor], memory: Tensor | None) -> Tensor:
        values = own[0].new_empty(*own[0].shape[:-1], 1)
        row, *others = (each.flatten(0, 1) for each in (*own, *state, memory, values) if each is not None)
        self.update([row] * (1 if self.rehearsed else 3), *others)
        self.rehearsed = True
        return values

    @torch.no_grad()
    def write_values(self, *tensors: Tensor) -> None:
        learner, given = self.learner, list(tensors)
        own, state = (
            [given.pop(0) for _ in (0, *each.images)] if each else [] for each in (learner.own, learner.state)
        )
        given[-1].copy_(learner.value(own, state, given[0] if learner.gru else None))


class CompiledSteps:
    """Descends `loss(rows, chosen)` for each minibatch. It works on the optimiser's own state, which is saved."""

    def __init__(self, learner: Learner, loss: Callable[[Rows, Tensor], Tensor], optimizer: torch.optim.Adam) -> None:
        self.loss, self.weights = loss, list(learner.parameters())
        self.states = [optimizer.state[weight] for weight in self.weights]
        for weight, state in zip(self.weights, self.states, strict=True):
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            state.update({"step": weight.new_zeros(()), **moments} | state)
        self.update, self.layout = learn.CompiledUpdate(self.step), None

    def __call__(self, rows: Rows, minibatches: Sequence[Tensor], lr: Tensor) -> None:
        if self.layout is None:
            self.layout = rows.map(lambda _: True)
            changing = [*self.weights, *(value for state in self.states for value in state.values())]
            kept = [value.detach().clone() for value in changing]
            self.update([*{len(each): each for each in minibatches}.values()] * 2, lr, *rows.tensors())
            for value, old in zip(changing, kept, strict=True):
                value.detach().copy_(old)
        self.update(minibatches, lr, *rows.tensors())

    def step(self, chosen: Tensor, lr: Tensor, *tensors: Tensor) -> None:
        given = list(tensors)
        loss = self.loss(self.layout.map(lambda _: given.pop(0)), chosen)
        clipped_adam(self.weights, torch.autograd.grad(loss, self.weights), self.states, lr)


@torch.no_grad()
def clipped_adam(
    weights: list[Any], gradients: tuple[Tensor, ...], states: list[dict[str, Tensor]], lr: Tensor
) -> None:
    """Do what `clip_grad_norm_` and `Adam.step` do, on Adam's own state, in operations that fuse."""
    norm = sum(gradient.square().sum() for gradient in gradients).sqrt()
    scale, step = (MAX_NORM / (norm + 1e-6)).clamp(max=1), states[0]["step"] + 1
    for weight, gradient, state in zip(weights, gradients, states, strict=True):
        state["step"].copy_(step)
        mean = state["exp_avg"].lerp_(gradient * scale, 1 - BETAS[0]) / (1 - BETAS[0] ** step)
        square = state["exp_avg_sq"].lerp_((gradient * scale).square(), 1 - BETAS[1]) / (1 - BETAS[1] ** step)
        weight.sub_(lr * mean / (square.sqrt() + EPS))
