"""PPO's passes over a batch."""

import functools
from argparse import Namespace

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl_envs import learn

from .learner import Learner, Rows

MAX_NORM = 1.0


class PPO:
    """Updates each learner of a policy from a batch."""

    def __init__(self, policy: nn.Sequential, args: Namespace) -> None:
        self.policy, self.args = policy, args
        self.optimizer = torch.optim.Adam(policy.parameters(), args.lr, eps=1e-5, fused=True)
        self.critics = {learner: CompiledCritic(learner) for learner in policy if args.compile}
        self.compiled_steps: dict[Learner, learn.CompiledUpdate] = {}

    def update(self, batch: TensorDictBase, progress: float, playing: Tensor | None = None) -> dict[str, float]:
        """Learn from `batch`, with `progress` of the run done. With --tensorboard, return the loss's terms after it."""
        args, report = self.args, {}
        work = {learner: learner.rows(batch, args, playing, self.critics.get(learner)) for learner in self.policy}
        moves = work[self.policy[0]].moves
        self.optimizer.param_groups[0]["lr"] = args.lr * (1 - progress)
        orders = [torch.randperm(len(moves), device=moves.device) for _ in range(args.epochs)]
        for learner, rows in work.items():
            minibatches = [chosen for order in orders for chosen in order.chunk(args.minibatches)]
            if args.compile:
                if learner not in self.compiled_steps:
                    step = functools.partial(self.step_on_tensors, learner, rows.map(lambda _: True))
                    self.compiled_steps[learner] = learn.CompiledUpdate(step)
                self.compiled_steps[learner](minibatches, *rows.tensors())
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

    def step_on_tensors(self, learner: Learner, layout: Rows, chosen: Tensor, *tensors: Tensor) -> None:
        """Call `step` on rows that are given as tensors, because a `CompiledUpdate` takes only those."""
        given = list(tensors)
        self.step(learner, layout.map(lambda _: given.pop(0)), chosen)


class CompiledCritic:
    """Gives what `learner.value` does on a batch, `[envs, steps, ...]`, from one compiled graph."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.compiled = learner, learn.CompiledUpdate(self.values)

    def __call__(self, own: list[Tensor], state: list[Tensor], memory: Tensor | None) -> Tensor:
        row, *others = (each.flatten(0, 1) for each in (*own, *state, memory) if each is not None)
        return self.compiled([row], *others)[0].unflatten(0, own[0].shape[:2])

    @torch.no_grad()
    def values(self, *tensors: Tensor) -> Tensor:
        learner, given = self.learner, list(tensors)
        own, state = (
            [given.pop(0) for _ in (0, *each.images)] if each else [] for each in (learner.own, learner.state)
        )
        return learner.value(own, state, given[0] if learner.gru else None)
