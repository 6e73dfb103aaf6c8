"""PPO's settings, and its passes over a batch."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl_envs import learn
from marl_envs.baselines.learner import Learner, Rows
from marl_envs.baselines.settings import Settings, setting

SCALED_BY = 512
"""The inputs' statistics take in this many frames of each batch after the first, drawn at random."""


@dataclass(kw_only=True)
class PpoSettings(Settings):
    steps: int = setting(25, "steps of each env in a batch; the run is rounded down to whole batches", least=1)
    ippo: bool = setting(False, "give the critic the agent's own observation alone")
    team_value: bool = setting(False, "give a team that shares its reward one value, from the whole env alone")
    separate: bool = setting(False, "give each agent weights of its own, where a group would share them")
    recurrent: bool = setting(False, "give the agents a memory")
    chunk: int = setting(12, "steps that gradients flow back through the memory", least=1)
    layers: int = setting(2, "hidden layers in each network", least=1)
    critic_hidden: int | None = setting(None, "width of the critic (default: that of --hidden)", least=1)
    epochs: int = setting(8, "passes over each batch", least=1)
    minibatches: int = setting(4, "updates in each pass", least=1)
    anneal_lr: bool = setting(True, "let the learning rate fall to zero over the run")
    lmbda: float = setting(0.8, "GAE's lambda", least=0, most=1)
    clip: float = setting(0.2, "PPO's limit on the change in an action's probability", least=0)
    entropy: float = setting(0.01, "weight of the entropy bonus", least=0)
    anneal_entropy: bool = setting(False, "let that weight fall to zero over the run")
    max_norm: float = setting(1.0, "the norm that gradients are clipped to", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.team_value and self.ippo:
            raise ValueError("team_value needs a critic that sees the whole env, and IPPO's does not.")
        if self.frames < self.batch_frames:
            raise ValueError(
                f"frames is {self.frames}, less than one batch: num_envs times steps, {self.batch_frames}."
            )

    @property
    def batch_frames(self) -> int:
        return self.num_envs * self.steps

    @property
    def central(self) -> bool:
        return not self.ippo

    @property
    def label(self) -> str:
        return "recurrent-" * self.recurrent + self.algorithm


class PPO:
    """Updates each learner of a policy from a batch: its actor and its critic together."""

    def __init__(self, policy: Any, settings: PpoSettings, weights: Iterable[Tensor] | None = None) -> None:
        self.policy, self.settings = policy, settings
        self.optimizer = torch.optim.Adam(weights or policy.parameters(), settings.lr, eps=1e-5, fused=True)
        self.critics = {learner: CompiledCritic(learner, settings.bfloat16) for learner in policy if settings.compile}
        self.updates = [critic.compiled for critic in self.critics.values()]
        self.descents: dict[Any, Descent] = {}
        self.entropy = torch.tensor(settings.entropy, device=settings.device)

    def update(self, batch: TensorDictBase, progress: float, playing: Tensor | None = None) -> dict[str, float]:
        """Learn from `batch`, with `progress` of the run done. For TensorBoard, return the loss's terms after it."""
        settings, report = self.settings, dict[str, float]()
        work = {learner: learner.rows(batch, settings, playing, self.critics.get(learner)) for learner in self.policy}
        moves = work[self.policy[0]].moves
        self.optimizer.param_groups[0]["lr"] = settings.lr * (1 - progress * settings.anneal_lr)
        self.entropy.fill_(settings.entropy * (1 - progress * settings.anneal_entropy))
        orders = [torch.randperm(len(moves), device=moves.device) for _ in range(settings.epochs)]
        self.improve(work, [chosen for order in orders for chosen in order.chunk(settings.minibatches)])
        if progress and batch.numel() > SCALED_BY and not settings.legacy:
            drawn = torch.randperm(batch.numel(), device=moves.device)[:SCALED_BY]
            batch = batch.exclude("next")[drawn // batch.shape[1], drawn % batch.shape[1]]
        for learner, rows in work.items():
            if settings.tensorboard:
                with torch.no_grad():
                    terms = learner.terms(rows, settings.clip)._asdict() | {"value_error": learner.value_error(rows)}
                report |= {"/".join((*learner.group, name)): term.item() for name, term in terms.items()}
            learner.rescale(batch)  # Not sooner: PPO compares with the policy that collected the batch.
        return report

    def improve(self, work: dict[Learner, Rows], minibatches: list[Tensor]) -> None:
        for learner, rows in work.items():
            self.descend(self.loss, learner, rows, minibatches)

    def loss(self, learner: Learner, rows: Rows) -> Tensor:
        return self.critic_loss(learner, rows) + self.actor_loss(learner, rows)

    def actor_loss(self, learner: Learner, rows: Rows) -> Tensor:
        terms = learner.terms(rows, self.settings.clip)
        return -terms.gain - self.entropy * terms.entropy

    def critic_loss(self, learner: Learner, rows: Rows) -> Tensor:
        return 0.5 * learner.value_error(rows)

    def descend(self, loss: Callable[..., Tensor], learner: Learner, rows: Rows, minibatches: list[Tensor]) -> None:
        """Take a step down `loss(learner, rows)` for each minibatch, which holds indices of rows."""
        if learner not in self.descents:
            self.descents[learner] = Descent(functools.partial(loss, learner), learner, rows, self)
            self.updates += [self.descents[learner].compiled] if self.settings.compile else []
        descent, tensors = self.descents[learner], rows.tensors()
        if self.settings.compile:
            descent.compiled(minibatches, *tensors)
        else:
            for chosen in minibatches:
                descent.step(chosen, *tensors)


class Descent:
    """One step of the optimiser. It takes the rows as tensors, because a `CompiledUpdate` takes only those."""

    def __init__(self, loss: Callable[[Rows], Tensor], learner: Learner, rows: Rows, ppo: PPO) -> None:
        self.loss, self.weights, self.layout = loss, list(learner.parameters()), rows.map(lambda _: True)
        self.optimizer, self.max_norm = ppo.optimizer, ppo.settings.max_norm
        self.compiled = learn.CompiledUpdate(self.step, bfloat16=ppo.settings.bfloat16)

    def step(self, chosen: Tensor, *tensors: Tensor) -> None:
        given = list(tensors)
        self.loss(self.layout.map(lambda _: given.pop(0).index_select(0, chosen))).backward()
        nn.utils.clip_grad_norm_(self.weights, self.max_norm, foreach=True)
        self.optimizer.step()  # The other learners have no gradients, and stay as they are.
        self.optimizer.zero_grad()


class CompiledCritic:
    """Gives what `learner.values` does on a batch, `[envs, steps, ...]`, from one compiled graph."""

    def __init__(self, learner: Learner, bfloat16: bool) -> None:
        self.learner, self.compiled = learner, learn.CompiledUpdate(self.values, bfloat16=bfloat16)

    def __call__(self, *sides: tuple[Any, ...]) -> list[Tensor]:
        given = [each for own, state, *optional in sides for each in (*own, *state, *optional) if each is not None]
        row, *others = (each.flatten(0, 1) for each in given)
        return [each.unflatten(0, given[0].shape[:2]) for each in self.compiled([row], *others)[0].values()]

    @torch.no_grad()
    def values(self, *tensors: Tensor) -> dict[int, Tensor]:
        learner, given, sides = self.learner, list(tensors), []
        while given:
            readers = (learner.own, learner.state)
            own, state = ([given.pop(0) for _ in (0, *each.images)] if each else [] for each in readers)
            memory, gone = (None if part is None else given.pop(0) for part in (learner.gru, learner.critic_gone))
            sides.append((own, state, memory, gone))
        return dict(enumerate(learner.values(*sides)))
