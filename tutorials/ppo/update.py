"""PPO's passes over a batch. With --compile, a minibatch's loss, gradient, clipping and Adam are one compiled call."""

from argparse import Namespace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl_envs import learn

from .learner import Learner, Rows

MAX_NORM, BETAS, EPS = 1.0, (0.9, 0.999), 1e-5


class CompiledCritic:
    """Gives what `learner.value` does on a batch, `[envs, steps, ...]`, by compiled code."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.write = learner, learn.CompiledUpdate(self.write_values)

    def __call__(self, own: list[Tensor], state: list[Tensor], memory: Tensor | None) -> Tensor:
        values = own[0].new_empty(*own[0].shape[:-1], 1)
        inputs = (values, *own, *state, *([] if memory is None else [memory]))
        self.write([own[0].flatten(0, 1)], *(each.flatten(0, 1) for each in inputs))
        return values

    def write_values(self, _: Tensor, values: Tensor, *inputs: Tensor) -> None:
        own, state = (1 + len(reader.images) if reader else 0 for reader in (self.learner.own, self.learner.state))
        with torch.no_grad():
            values.copy_(self.learner.value(inputs[:own], inputs[own : own + state], *inputs[own + state :] or [None]))


class PPO:
    """Updates each learner of a policy from a batch."""

    def __init__(self, policy: nn.Sequential, args: Namespace) -> None:
        self.policy, self.args = policy, args
        self.optimizer = torch.optim.Adam(policy.parameters(), args.lr, BETAS, EPS, fused=True)
        self.critics = {learner: CompiledCritic(learner) for learner in policy if args.compile}
        self.compiled_steps: dict[Learner, learn.CompiledUpdate] = {}

    def update(self, batch: TensorDictBase, progress: float, playing: Tensor | None = None) -> dict[str, float]:
        """Learn from `batch`, with `progress` of the run done. With --tensorboard, return the loss's terms after it."""
        args, report = self.args, {}
        work = {learner: learner.rows(batch, args, playing, self.critics.get(learner)) for learner in self.policy}
        moves = work[self.policy[0]].moves
        self.optimizer.param_groups[0]["lr"] = args.lr * (1 - progress)
        lr = torch.full((), args.lr * (1 - progress), device=moves.device)
        orders = [torch.randperm(len(moves), device=moves.device) for _ in range(args.epochs)]
        for learner, rows in work.items():
            minibatches = [chosen for order in orders for chosen in order.chunk(args.minibatches)]
            while minibatches and not (args.compile and learner.actor_role in self.optimizer.state):
                self.step(learner, rows, minibatches.pop(0))
            if minibatches:
                if learner not in self.compiled_steps:
                    self.compiled_steps[learner] = self.compiled_step(learner, rows)
                self.compiled_steps[learner](minibatches, lr, *rows.tensors())
            if args.tensorboard:
                with torch.no_grad():
                    terms = learner.terms(rows, args.clip)._asdict()
                report |= {"/".join((*learner.group, name)): term.item() for name, term in terms.items()}
            learner.rescale(batch)  # Not sooner: PPO compares with the policy that collected the batch.
        return report

    def loss(self, learner: Learner, rows: Rows, chosen: Tensor) -> Tensor:
        """Return PPO's loss on the `chosen` rows."""
        terms = learner.terms(rows.map(lambda value: value.index_select(0, chosen)), self.args.clip)
        return 0.5 * terms.value_error - terms.gain - self.args.entropy * terms.entropy

    def step(self, learner: Learner, rows: Rows, chosen: Tensor) -> None:
        self.loss(learner, rows, chosen).backward()
        nn.utils.clip_grad_norm_(learner.parameters(), MAX_NORM, foreach=True)
        self.optimizer.step()  # The other learners have no gradients, and stay as they are.
        self.optimizer.zero_grad()

    def compiled_step(self, learner: Learner, rows: Rows) -> learn.CompiledUpdate:
        """Return `step` as a function of tensors that compiles. It needs Adam's state, which the first step makes."""
        weights, layout = list(learner.parameters()), rows.map(lambda _: True)

        def step(chosen: Tensor, lr: Tensor, *tensors: Tensor) -> None:
            given = list(tensors)
            gradients = torch.autograd.grad(self.loss(learner, layout.map(lambda _: given.pop(0)), chosen), weights)
            clipped_adam(weights, gradients, [self.optimizer.state[weight] for weight in weights], lr)

        return learn.CompiledUpdate(step)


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
