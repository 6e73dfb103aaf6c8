"""One group's actor and critic, and the terms of their loss. A single-agent env is a group with the key ()."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from marl_envs import learn
from marl_envs.baselines.networks import (
    Choices,
    Encoder,
    Gaussian,
    Key,
    Layer,
    LegacyChoices,
    Memory,
    PerAgent,
    Reader,
    Scaling,
    acting_groups,
    central_keys,
    for_agents,
    leaves,
    linear,
    paying_levels,
    roles,
)


class Rows(NamedTuple):
    """What the loss reads, worked out once for each batch: `[frames, ...]`, or `[chunks, length, ...]` with memory."""

    own: list[Tensor]
    """This and `state` are not scaled yet: the loss does that, which spares a pass over the batch."""
    state: list[Tensor]
    memory: Tensor | None
    gone: Tensor | None
    """Whether the agent has left the game, where its return goes on after that."""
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

    def map(self, function: Callable[[Tensor], Any]) -> "Rows":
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
    """The means that make up the actor's loss, and how far it has moved from the actor that played."""

    gain: Tensor
    entropy: Tensor
    kl: Tensor


class Learner(nn.Module):
    """One group's actor and critic. Calling it acts on one step, so it is a policy."""

    def __init__(self, env: me.EnvBase, group: Key, settings: Any) -> None:
        super().__init__()
        specs, hidden, self.group = env.observation_spec, settings.hidden, group
        critic_hidden = settings.critic_hidden or hidden
        agents = specs[group].shape[1:] if group else ()
        if len(agents) > 1:
            raise ValueError(f"The trainers take a group with one axis of agents, but {group} has {list(agents)}.")
        self.own = Reader(specs, [(*group, "observation")], 1 + len(agents), settings)
        self.state = Reader(specs, central_keys(env), 1, settings) if settings.central else None
        self.input_norm = Scaling(self.own)

        # An agent's return is all that it and the levels above it are paid, also after it has left. Only the return of
        # an agent that respawns, and is paid alone, ends with each life.
        self.paid = paying_levels(env, group)
        self.outlives = bool(agents) and (self.paid != [group] or group not in env.specs.respawn)
        if settings.team_reward or settings.legacy:
            self.paid, self.outlives = [()] if settings.team_reward else self.paid[-1:], settings.team_reward

        def own(kind: Callable[..., nn.Module], *sizes: Any, **options: Any) -> nn.Module:
            if settings.separate and agents:
                return PerAgent(kind(*sizes, **options) for _ in range(agents[0]))
            return kind(*sizes, **options)

        def layer(*sizes: int, **options: float) -> nn.Module:
            return own(linear, *sizes, **options)

        def body(width: int, layer: Layer = layer) -> list[nn.Module]:
            return [nn.ReLU(), *(part for _ in range(settings.layers - 1) for part in (layer(width, width), nn.ReLU()))]

        def role(width: int) -> nn.Parameter | None:
            return roles(*agents, width) if settings.agent_id else None

        self.per_agent = ("actor_role",) if agents else ()
        self.actor_in, self.actor_role = own(Encoder, self.own, hidden), role(hidden)
        self.actor_body = nn.Sequential(*body(hidden))
        self.gru = own(Memory, hidden, hidden) if settings.recurrent else None
        actions = leaves(env.action_spec, (*group, "action"))
        self.parts = [key[len(group) + 1 :] for key in actions]
        self.masked = [bool(leaves(specs, (*group, "action_mask", *part))) for part in self.parts]
        choices = LegacyChoices if settings.legacy else Choices
        self.heads = nn.ModuleList(
            (Gaussian if isinstance(spec, me.Bounded | me.Unbounded) else choices)(spec, 1 + len(agents), hidden, layer)
            for spec in actions.values()
        )

        each, is_new = not settings.team_value, not settings.legacy  # Whether each agent has a value of its own.
        if not each and agents and group in self.paid:
            raise ValueError(f"team_value needs one return for all of {group}, who are paid apart. Add team_reward.")
        remembered, critic_layer = hidden * settings.recurrent, layer if each else linear
        self.critic_in = own(Encoder, self.own, critic_hidden, extra_inputs=remembered) if each else None
        self.critic_role = role(critic_hidden) if each else None
        self.critic_gone = nn.Parameter(torch.randn(critic_hidden)) if self.outlives and is_new and each else None
        self.critic_norm = Scaling(self.state) if self.state and is_new else None
        self.critic_state = Encoder(self.state, critic_hidden, gain=0.5 if each else 2**0.5) if self.state else None
        self.critic_body = nn.Sequential(*body(critic_hidden, critic_layer), critic_layer(critic_hidden, 1, gain=1))
        self.value_norm = learn.ValueNorm(decay=0.95)

    def rescale(self, frames: TensorDictBase) -> None:
        """Keep the inputs at mean 0 and variance 1, so that a faint sensor counts as much as a strong one."""
        self.input_norm.update(self.own(frames), frames[*self.group, "mask"])
        if self.state and self.critic_norm:
            self.critic_norm.update(self.state(frames))

    def encode(self, own: list[Tensor]) -> Tensor:
        features, role = self.actor_in(*self.input_norm(own)), self.actor_role
        if role is not None:
            features = features + (for_agents(role, features.shape[-2]) if self.per_agent else role)
        return self.actor_body(features)

    def legal(self, data: TensorDictBase) -> list[Tensor | None]:
        keys = ((*self.group, "action_mask", *part) for part in self.parts)
        return [data.get(key, None) if masked else None for key, masked in zip(keys, self.masked, strict=True)]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        group, features = self.group, self.encode(self.own(data))
        if self.gru is not None:
            # What a policy writes under "next" is its input on the following step.
            memory = data.setdefault((*group, "memory"), torch.zeros_like(features))
            features = data["next", *group, "memory"] = self.gru(features, memory, data[*group, "is_init"])
        log_prob = 0
        heads: Any = self.heads
        for part, head, legal in zip(self.parts, heads, self.legal(data), strict=True):
            draw = head(features, legal)
            data[*group, "sample", *part], data[*group, "action", *part] = draw.sample, head.action(draw.sample)
            log_prob += draw.log_prob
        return data.set((*group, "log_prob"), log_prob)

    def critic_inputs(self, data: TensorDictBase, gone: Tensor) -> tuple[Any, ...]:
        """Return the arguments of `value`, which are the first fields of `Rows`."""
        return (
            self.own(data),
            self.state(data) if self.state else [],
            None if self.gru is None else data[*self.group, "memory"],
            None if self.critic_gone is None else gone.float(),
        )

    def value(self, own: list[Tensor], state: list[Tensor], memory: Tensor | None, gone: Tensor | None) -> Tensor:
        """Return each agent's normalised value, `[..., 1]`. The critic reads the actor's memory and has none itself."""
        shared = None
        if self.critic_state is not None:
            shared = self.critic_state(*(self.critic_norm(state) if self.critic_norm else state))
            shared = shared.view(*shared.shape[:-1], *[1] * self.own.axes, -1)
        if self.critic_in is None:
            return self.critic_body(shared).expand(*own[0].shape[:-1], 1)
        row, *images = self.input_norm(own)
        features = self.critic_in(row if memory is None else torch.cat([row, memory], -1), *images)
        if self.critic_role is not None:
            features = features + self.critic_role
        if gone is not None and self.critic_gone is not None:
            features = features + gone * self.critic_gone
        return self.critic_body(features if shared is None else features + shared)

    def values(self, *inputs: tuple[Any, ...]) -> list[Tensor]:
        """Return the values for each of these `critic_inputs`, on the scale of the returns."""
        return [self.value_norm.denormalize(self.value(*each)) for each in inputs]

    def advantages(self, batch: TensorDictBase, settings: Any) -> None:
        """Write the group's `advantage` and `value_target` into a batch that has its values."""
        group, how = self.group, {"gamma": settings.gamma, "lmbda": settings.lmbda}
        if len(self.paid) > 1:
            rewards = (batch["next", *level, "reward"] for level in self.paid)
            total = sum(each.reshape(*batch.shape, -1, 1) for each in rewards)
            own = batch.copy().set(("next", *group, "reward"), total + 0 * batch[*group, "state_value"])
            learn.gae(own, group, **how, late_rewards=True)
            batch[group].update(own[group].select("advantage", "value_target"))
        elif self.outlives and self.paid != [group]:
            learn.gae(batch, group, **how, team=self.paid[0])
        else:
            learn.gae(batch, group, **how, late_rewards=self.outlives)

    @torch.no_grad()
    def rows(self, batch: TensorDictBase, settings: Any, playing: Tensor | None = None, values: Any = None) -> Rows:
        """Estimate the advantages of a batch `[envs, steps]`. Only the agents in `playing`, `[envs, 1, n]`, learn.

        `values` stands in for the method of that name.
        """
        group = self.group
        agents, after = (batch[group], batch["next", *group]) if group else (batch, batch["next"])
        # Those whom the episode's time limit cut short would have played on.
        cut_short = ~after["terminated"] & batch["next", "done"].view(*batch.shape, *[1] * self.own.axes, 1)
        inputs = self.critic_inputs(batch, agents["done"])
        next_inputs = self.critic_inputs(batch["next"], after["done"] & (agents["done"] | ~cut_short))
        agents["state_value"], after["state_value"] = (values or self.values)(inputs, next_inputs)
        self.advantages(batch, settings)

        # The actor learns from moves. The critic also learns while an agent waits, since a batch may end there, and
        # after it has left, since its last move is judged by what follows.
        alive = ~agents["done"].squeeze(-1)
        moves, judged = agents.setdefault("mask", alive), torch.ones_like(alive) if self.outlives else alive
        if playing is not None:
            moves, judged = moves & playing, judged & playing
        self.value_norm.update(agents["value_target"], judged)
        rows = Rows(
            **dict(zip(Rows._fields, inputs, strict=False)),
            is_init=None if self.gru is None else agents["is_init"],
            legal=self.legal(batch),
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
        chunks = learn.split_chunks(frames.reshape(batch.shape), min(settings.chunk, batch.shape[-1]))
        rows = rows.map(lambda value: value[chunks["index"]])
        real = chunks["collector", "mask"].view(*chunks.shape, *[1] * self.own.axes)
        return rows._replace(moves=rows.moves & real, judged=rows.judged & real)

    def replay(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the log of each action's probability now over that when it was played, and the entropy."""
        features = self.encode(rows.own)
        if self.gru is not None and rows.memory is not None and rows.is_init is not None:
            memories = [rows.memory[:, 0]]
            for step, is_init in zip(features.unbind(1), rows.is_init.unbind(1), strict=True):
                memories.append(self.gru(step, memories[-1], is_init))
            features = torch.stack(memories[1:], 1)
        draws = [head(features, *given) for head, *given in zip(self.heads, rows.legal, rows.samples, strict=True)]
        entropy = sum((draw.entropy for draw in draws[1:]), draws[0].entropy)
        return sum((draw.log_prob for draw in draws), -rows.log_prob), entropy

    def terms(self, rows: Rows, clip: float) -> Terms:
        log_ratio, entropy = self.replay(rows)
        ratio = log_ratio.exp()
        gain = torch.minimum(ratio * rows.advantage, ratio.clamp(1 - clip, 1 + clip) * rows.advantage)
        kl = (ratio - 1 - log_ratio).detach()
        return Terms(*(learn.masked_mean(term, rows.moves) for term in (gain, entropy, kl)))

    def value_error(self, rows: Rows) -> Tensor:
        error = self.value(rows.own, rows.state, rows.memory, rows.gone) - rows.target
        return learn.masked_mean(error.square(), rows.judged)


def build_policy(env: me.EnvBase, settings: Any) -> nn.Sequential:
    """Return a learner for each group that acts, on the env's device."""
    return nn.Sequential(*(Learner(env, group, settings) for group in acting_groups(env))).to(env.device)
