"""PPO's passes over a batch."""

import functools
from argparse import Namespace

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from .compiled import BETAS, EPS, MAX_NORM, CompiledCritic, CompiledSteps
from .learner import Learner, Rows


class PPO:
    """Updates each learner of a policy from a batch."""

    def __init__(self, policy: nn.Sequential, args: Namespace) -> None:
        self.policy, self.args = policy, args
        self.optimizer = torch.optim.Adam(policy.parameters(), args.lr, BETAS, EPS, fused=True)
        self.critics = {learner: CompiledCritic(learner) for learner in policy if args.compile}
        self.compiled_steps: dict[Learner, CompiledSteps] = {}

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
            if args.compile:
                if learner not in self.compiled_steps:
                    loss = functools.partial(self.loss, learner)
                    self.compiled_steps[learner] = CompiledSteps(learner, loss, self.optimizer)
                self.compiled_steps[learner](rows, minibatches, lr)
            else:
                for chosen in minibatches:
                    self.step(learner, rows, chosen)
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
