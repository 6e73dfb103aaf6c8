"""MADDPG: deterministic actors and a central critic, trained on transitions from a replay buffer.

    marl-envs train maddpg                                             # VMAS navigation
    marl-envs train maddpg --env pettingzoo:mpe/simple_spread continuous_actions=True --frames 200000

It takes one group of agents with bounded continuous actions, who share their weights. Each has its own return.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from marl_envs import learn
from marl_envs.baselines import replay
from marl_envs.baselines.networks import (
    Encoder,
    Key,
    Reader,
    Scaling,
    central_keys,
    for_agents,
    linear,
    paying_levels,
    roles,
)
from marl_envs.baselines.settings import setting


@dataclass(kw_only=True)
class MaddpgSettings(replay.ReplaySettings):
    frames: int = 60_000
    gamma: float = 0.9
    eval_episodes: int = 60
    steps: int = setting(5, "steps of each env in a batch; the run is rounded down to whole batches", least=1)
    noise: float = setting(0.4, "standard deviation of the exploration, where the bounds are -1 and 1", least=0)

    def wrap(self, env: me.EnvBase) -> me.EnvBase:
        return me.TransformedEnv(env, me.GlobalState()) if self.legacy else super().wrap(env)


class Network(nn.Sequential):
    """Two hidden layers over what `reader` gives, and `extra_inputs` more at the end of its row."""

    def __init__(self, reader: Reader, extra_inputs: int, hidden: int, outputs: int) -> None:
        first, last = Encoder(reader, hidden, 0.5, extra_inputs), linear(hidden, outputs, gain=0.1)
        super().__init__(first, nn.ReLU(), linear(hidden, hidden, gain=1), nn.ReLU(), last)

    def forward(self, inputs: list[Tensor], bias: Tensor | float) -> Tensor:  # type: ignore[override]
        first, *others = self
        features = first(*inputs) + bias
        for layer in others:
            features = layer(features)
        return features


class Seen(NamedTuple):
    """The networks' inputs on one side of some transitions `[B]`."""

    own: list[Tensor]
    state: list[Tensor]
    gone: Tensor
    """The agents that have left, `[B, n, 1]`."""


class Team(nn.Module):
    """The actor and the critic. They work with controls, which are actions scaled to lie between -1 and 1."""

    per_agent = ("low", "high", "role")
    low: Tensor
    high: Tensor
    others: Tensor

    def __init__(self, env: me.EnvBase, settings: MaddpgSettings) -> None:
        super().__init__()
        self.group, spec = replay.the_group(env, "maddpg", me.Bounded, "continuous and bounded")
        low, high = (bound.expand(spec.shape)[0].reshape(spec.shape[1], -1) for bound in (spec.low, spec.high))
        if not (spec.dtype.is_floating_point and (high - low).isfinite().all()):
            raise ValueError(f"maddpg needs {(*self.group, 'action')} to be continuous and bounded, got {spec[0]}.")
        (agents, controls), hidden = low.shape, settings.hidden
        self.noise, self.shape, self.dtype = settings.noise, spec.shape[2:], spec.dtype
        dtype = torch.float32 if settings.legacy else torch.promote_types(spec.dtype, torch.float32)
        self.register_buffer("low", low.to(dtype, copy=True))
        self.register_buffer("high", high.to(dtype, copy=True))
        self.register_buffer("others", 1 - torch.eye(agents).unsqueeze(-1))

        # An agent's return is all that it and the levels above it are paid, also after it has left. Only the return of
        # an agent that respawns ends with each life.
        self.paid = [()] if settings.team_reward else paying_levels(env, self.group)
        self.outlives = not settings.legacy and self.group not in env.specs.respawn
        if settings.legacy:
            self.paid = [self.group]
        elif not self.outlives and self.paid != [self.group]:
            raise ValueError(f"maddpg cannot credit a team's reward to {self.group}, whose agents respawn. mappo can.")

        specs, reader = env.observation_spec, replay.Flat if settings.legacy else Reader
        self.own = reader(specs, [(*self.group, "observation")], 2, settings)
        self.state = reader(specs, central_keys(env), 1, settings)
        # It learns less well if rare readings, such as a lidar's, are magnified as much as they are for PPO.
        scalings = (None if settings.legacy else Scaling(each, min_std=0.3) for each in (self.own, self.state))
        self.input_norm, self.critic_norm = scalings

        self.actor = Network(self.own, 0, hidden, controls)
        has_roles = settings.agent_id and not settings.legacy
        self.role, self.critic_role = (roles(agents, hidden) if has_roles else None for _ in "ac")
        self.critic_images = Encoder(self.state, hidden, gain=1) if self.state.images else None
        state = hidden if self.state.images else self.state.width
        self.critic = Network(self.own, controls + state + agents * controls, hidden, 1)
        self.critic_gone = nn.Parameter(torch.randn(hidden)) if self.outlives else None

    def observe(self, data: TensorDictBase) -> list[Tensor]:
        return self.input_norm(self.own(data)) if self.input_norm else self.own(data)

    def see(self, data: TensorDictBase, gone: Tensor) -> Seen:
        return Seen(
            self.observe(data), self.critic_norm(self.state(data)) if self.critic_norm else self.state(data), gone
        )

    def push(self, own: list[Tensor]) -> Tensor:
        """Return the actor's controls before tanh bounds them."""
        return self.actor(own, 0 if self.role is None else for_agents(self.role, own[0].shape[-2]))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Act on one step, with noise unless in `eval()` mode."""
        control = self.push(self.observe(data)).tanh()
        if self.training:
            control = control + self.noise * torch.randn_like(control)
        low, high = (for_agents(bound, control.shape[-2]) for bound in (self.low, self.high))
        action = (low + (high - low) * (control + 1) / 2).clamp(low, high)
        return data.set((*self.group, "action"), action.reshape(*action.shape[:-1], *self.shape).to(self.dtype))

    def value(self, seen: Seen, own: Tensor, joint: Tensor) -> Tensor:
        """Each agent's value `[B, n, 1]`, if it takes its control from `own` and its teammates theirs from `joint`."""
        row, *images = seen.own
        state = self.critic_images(*seen.state).relu() if self.critic_images else seen.state[0]
        teammates = (joint.unsqueeze(1) * self.others).flatten(2)
        row = torch.cat([row, own, state.unsqueeze(1).expand(*own.shape[:2], -1), teammates], -1)
        bias = 0 if self.critic_role is None else self.critic_role
        return self.critic([row, *images], bias if self.critic_gone is None else bias + seen.gone * self.critic_gone)

    def real_controls(self, rows: TensorDictBase, acting: Tensor) -> Tensor:
        """Where a control reaches the game: its agent acts, it has a range, and it does not pad a shorter action."""
        real, used = acting & (self.high > self.low), rows.get((*self.group, "action_mask"), None)
        return real if used is None else real & used.reshape(real.shape)


def transitions(frames: TensorDictBase, group: Key, observed: list[Key], paid: list[Key]) -> replay.Rows:
    """Return what the losses read of frames `[B]`."""
    now = [(*group, name) for name in ("action", "action_mask", "mask", "done")]
    after = [(*group, name) for name in ("mask", "done", "terminated")] + [("done",), ("terminated",)]
    after += [(*level, "reward") for level in paid]
    return replay.read(frames, *observed, *now, *(("next", *key) for key in (*observed, *after)))


@torch.no_grad()
def value_targets(target: Team, rows: TensorDictBase, gamma: float) -> Tensor:
    """Each agent's reward and discounted next value, `[B, n, 1]`, for transitions `[B]`."""
    now, after, root = rows[target.group], rows["next", target.group], rows["next"]
    # A time limit leaves `mask` False, yet those whom it cut short would have played on.
    cut_short = after["done"] & ~after["terminated"] & ~now["done"]
    ended = after["terminated"]
    if target.outlives:
        cut_short, ended = cut_short & root["done"].unsqueeze(1), root["terminated"].unsqueeze(1)
    seen = target.see(root, after["done"] & ~cut_short)
    control = target.push(seen.own).tanh() * target.real_controls(rows, after["mask"].unsqueeze(-1) | cut_short)
    future = target.value(seen, control, control).masked_fill(ended, 0)
    return sum((root[*level, "reward"].reshape(len(rows), -1, 1).float() for level in target.paid), gamma * future)


def losses(team: Team, target: Team, rows: TensorDictBase, gamma: float) -> tuple[Tensor, Tensor]:
    """The critic's loss over the agents whose return goes on, and the actor's over those that acted."""
    agents = rows[team.group]
    seen, real = team.see(rows, agents["done"]), team.real_controls(rows, agents["mask"].unsqueeze(-1))
    taken = (2 * (agents["action"].reshape(real.shape) - team.low) / (team.high - team.low) - 1).where(real, 0).float()
    error = team.value(seen, taken, taken) - value_targets(target, rows, gamma)
    unbounded = team.push(seen.own)
    gain = team.value(seen, unbounded.tanh() * real, taken)
    gain = gain - 1e-3 * unbounded.square().mean(-1, keepdim=True)  # Keeps tanh from where it has no gradient.
    critic_loss = error.square().mean() if team.outlives else learn.masked_mean(error.square(), ~agents["done"])
    return critic_loss, -learn.masked_mean(gain, agents["mask"])


class Maddpg(replay.OffPolicy):
    Settings = MaddpgSettings

    @staticmethod
    def build_policy(env: me.EnvBase, settings: MaddpgSettings) -> Team:
        return Team(env, settings).to(env.device)

    def __init__(self, env: me.EnvBase, settings: MaddpgSettings) -> None:
        super().__init__(env, settings)
        frames = settings.num_envs * settings.steps
        self.collector = me.Collector(env, self.policy, frames_per_batch=frames, compile=self.fuse)
        self.actor_weights = [each for name, each in self.policy.named_parameters() if not name.startswith("critic")]

    def store(self, batch: TensorDictBase) -> int:
        team, frames = self.policy, batch.flatten()
        self.buffer.extend(transitions(frames, team.group, [*team.own.shapes, *team.state.shapes], team.paid))
        if team.input_norm:
            team.input_norm.update(team.own(frames), frames[*team.group, "mask"])
            team.critic_norm.update(team.state(frames))
        return len(frames)

    def backward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        critic_loss, actor_loss = losses(self.policy, self.target, rows, self.settings.gamma)
        critic_loss.backward()
        # The actor's loss passes through the critic, which must not learn from it.
        for weight, gradient in zip(
            self.actor_weights, torch.autograd.grad(actor_loss, self.actor_weights), strict=True
        ):
            weight.grad = gradient
        return {"value_error": critic_loss, "gain": -actor_loss}

    @staticmethod
    def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
        saved, rows = replay.upgraded(saved)
        if rows:
            group = next(key[:-1] for key in rows if key[-1] == "action")
            frames = TensorDict(rows, [len(rows["state",])])
            saved["buffer"]["rows"] = transitions(frames, group, [(*group, "observation"), ("state",)], [group])
        return saved
