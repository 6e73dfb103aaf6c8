"""One group's actor and critic, and the terms of their loss. A single-agent env is a group with the key ()."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from marl_envs import learn

from .networks import Choices, Encoder, Gaussian, Key, Memory, PerAgent, Reader, leaves, linear


class Rows(NamedTuple):
    """What the loss reads, worked out once for each batch: `[frames, ...]`, or `[chunks, length, ...]` with memory."""

    own: list[Tensor]
    state: list[Tensor]
    memory: Tensor | None
    is_init: Tensor | None
    legal: list[Tensor | None]
    samples: list[Tensor]
    log_prob: Tensor
    advantage: Tensor
    target: Tensor
    moves: Tensor
    """Where the actor learns."""
    judged: Tensor
    """Where the critic learns."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rows":
        def mapped(field: Any) -> Any:
            if isinstance(field, list):
                return [mapped(value) for value in field]
            return None if field is None else function(field)

        return Rows(*(mapped(field) for field in self))

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        self.map(found.append)
        return found


class Terms(NamedTuple):
    """The means that make up the loss, and how far the actor has moved from the one that played."""

    gain: Tensor
    entropy: Tensor
    value_error: Tensor
    kl: Tensor


class Learner(nn.Module):
    """One group's actor and critic. Calling it acts on one step, so it is a policy."""

    def __init__(self, env: me.EnvBase, group: Key, groups: list[Key], args: Namespace) -> None:
        super().__init__()
        specs, hidden, self.group = env.observation_spec, args.hidden, group
        if not leaves(specs, (*group, "observation")):
            raise KeyError(f"This script reads {(*group, 'observation')}, which is not in the env's observation_spec.")
        agents = specs[group].shape[1:] if group else ()
        self.own = Reader(specs, [(*group, "observation")], 1 + len(agents), args.encoder)
        central = [("state",)] if leaves(specs, ("state",)) else [(*each, "observation") for each in groups]
        self.state = None if args.ippo else Reader(specs, central, 1, args.encoder)
        self.input_norm = learn.ValueNorm(min_std=0.05, shape=[self.own.width])

        def own(kind: Callable[..., nn.Module], *sizes: Any, **options: Any) -> nn.Module:
            if args.separate and agents:
                return PerAgent(kind(*sizes, **options) for _ in range(agents[-1]))
            return kind(*sizes, **options)

        def layer(*sizes: int, **options: float) -> nn.Module:
            return own(linear, *sizes, **options)

        # A learnt bias for each agent lets those who share a network take different roles.
        self.actor_in, self.actor_role = own(Encoder, self.own, hidden), nn.Parameter(torch.zeros(*agents, hidden))
        self.actor_body = nn.Sequential(nn.ReLU(), layer(hidden, hidden), nn.ReLU())
        self.gru = own(Memory, hidden, hidden) if args.recurrent else None
        actions = leaves(env.action_spec, (*group, "action"))
        self.parts = [key[len(group) + 1 :] for key in actions]
        self.heads = nn.ModuleList(
            (Gaussian if isinstance(spec, me.Bounded | me.Unbounded) else Choices)(spec, 1 + len(agents), hidden, layer)
            for spec in actions.values()
        )

        self.critic_in = own(Encoder, self.own, hidden, extra_inputs=hidden * args.recurrent)
        self.critic_role = nn.Parameter(torch.zeros(*agents, hidden))
        self.critic_state = self.state and Encoder(self.state, hidden, gain=0.5)
        self.critic_body = nn.Sequential(nn.ReLU(), layer(hidden, hidden), nn.ReLU(), layer(hidden, 1, gain=1))
        self.value_norm = learn.ValueNorm(decay=0.95)

    def observe(self, data: TensorDictBase) -> list[Tensor]:
        row, *images = self.own(data)
        return [self.input_norm.normalize(row), *images]

    def rescale(self, batch: TensorDictBase) -> None:
        """Keep the inputs at mean 0 and variance 1, so that a faint sensor counts as much as a strong one."""
        if self.own.width:
            self.input_norm.update(self.own(batch)[0], batch[*self.group, "mask"])

    def encode(self, own: list[Tensor]) -> Tensor:
        return self.actor_body(self.actor_in(*own) + self.actor_role)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        group, features = self.group, self.encode(self.observe(data))
        if self.gru is not None:
            # What a policy writes under "next" is its input on the following step.
            memory = data.setdefault((*group, "memory"), torch.zeros_like(features))
            features = data["next", *group, "memory"] = self.gru(features, memory, data[*group, "is_init"])
        log_prob = 0
        for part, head in zip(self.parts, self.heads, strict=True):
            draw = head(features, data.get((*group, "action_mask", *part), None))
            data[*group, "sample", *part], data[*group, "action", *part] = draw.sample, head.action(draw.sample)
            log_prob += draw.log_prob
        return data.set((*group, "log_prob"), log_prob)

    def critic_inputs(self, data: TensorDictBase) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        memory = None if self.gru is None else data[*self.group, "memory"]
        return self.observe(data), self.state(data) if self.state else [], memory

    def value(self, own: list[Tensor], state: list[Tensor], memory: Tensor | None) -> Tensor:
        """Return each agent's normalised value, `[..., 1]`. The critic reads the actor's memory and has none itself."""
        row, *images = own
        features = self.critic_in(row if memory is None else torch.cat([row, memory], -1), *images) + self.critic_role
        if state:
            shared = self.critic_state(*state)
            features = features + shared.view(*shared.shape[:-1], *[1] * self.own.axes, -1)
        return self.critic_body(features)

    @torch.no_grad()
    def rows(self, batch: TensorDictBase, args: Namespace, playing: Tensor | None = None, value: Any = None) -> Rows:
        """Estimate the advantages of a batch `[envs, steps]`. Only the agents in `playing`, `[envs, 1, n]`, learn.

        `value` stands in for the method of that name.
        """
        group, inputs = self.group, self.critic_inputs(batch)
        for data, seen in ((batch, inputs), (batch["next"], self.critic_inputs(batch["next"]))):
            data[*group, "state_value"] = self.value_norm.denormalize((value or self.value)(*seen))
        learn.gae(batch, group, gamma=args.gamma, lmbda=args.lmbda, team=() if args.team_reward else None)

        # The actor learns from moves. The critic also learns while an agent waits, since a batch may end there, and
        # with a team's reward after its death too, since its last move is judged by what follows.
        agents = batch[group] if group else batch
        alive = ~agents["done"].squeeze(-1)
        moves, judged = agents.setdefault("mask", alive), torch.ones_like(alive) if args.team_reward else alive
        if playing is not None:
            moves, judged = moves & playing, judged & playing
        self.value_norm.update(agents["value_target"], judged)
        rows = Rows(
            *inputs,
            is_init=None if self.gru is None else agents["is_init"],
            legal=[agents.get(("action_mask", *part), None) for part in self.parts],
            samples=[agents["sample", *part] for part in self.parts],
            log_prob=agents["log_prob"],
            advantage=learn.masked_normalize(agents["advantage"], moves),
            target=self.value_norm.normalize(agents["value_target"]),
            moves=moves,
            judged=judged,
        ).map(lambda value: value.flatten(0, 1).contiguous())
        if self.gru is None:
            return rows
        frames = TensorDict(index=torch.arange(batch.numel(), device=alive.device), batch_size=[batch.numel()])
        chunks = learn.split_chunks(frames.reshape(batch.shape), min(args.chunk, batch.shape[-1]))
        rows = rows.map(lambda value: value[chunks["index"]])
        real = chunks["collector", "mask"].view(*chunks.shape, *[1] * self.own.axes)
        return rows._replace(moves=rows.moves & real, judged=rows.judged & real)

    def terms(self, rows: Rows, clip: float) -> Terms:
        features = self.encode(rows.own)
        if self.gru is not None:
            memories = [rows.memory[:, 0]]
            for step, is_init in zip(features.unbind(1), rows.is_init.unbind(1), strict=True):
                memories.append(self.gru(step, memories[-1], is_init))
            features = torch.stack(memories[1:], 1)
        draws = [head(features, *given) for head, *given in zip(self.heads, rows.legal, rows.samples, strict=True)]
        log_ratio = sum((draw.log_prob for draw in draws), -rows.log_prob)
        ratio = log_ratio.exp()
        gain = torch.minimum(ratio * rows.advantage, ratio.clamp(1 - clip, 1 + clip) * rows.advantage)
        error = (self.value(rows.own, rows.state, rows.memory) - rows.target).square()
        return Terms(
            gain=learn.masked_mean(gain, rows.moves),
            entropy=learn.masked_mean(sum(draw.entropy for draw in draws), rows.moves),
            value_error=learn.masked_mean(error, rows.judged),
            kl=learn.masked_mean((ratio - 1 - log_ratio).detach(), rows.moves),
        )


def build_policy(env: me.EnvBase, args: Namespace) -> nn.Sequential:
    """Return a learner for each group that acts, on the env's device."""
    groups = list(dict.fromkeys(key[: key.index("action")] for key in leaves(env.action_spec, ())))
    return nn.Sequential(*(Learner(env, group, groups, args) for group in groups)).to(env.device)
