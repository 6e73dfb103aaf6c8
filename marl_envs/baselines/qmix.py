"""Recurrent QMIX and VDN, trained on episodes from a replay buffer.

    marl-envs train qmix --env lbforaging:2s-10x10-3p-3f --preset lbforaging
    marl-envs train vdn --env pettingzoo:mpe/simple_spread --pad-to 25

It takes one group of agents with discrete actions, who share their weights and the team's reward.
"""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from marl_envs import learn
from marl_envs.baselines import replay
from marl_envs.baselines.networks import (
    Choices,
    Encoder,
    Key,
    Memory,
    Reader,
    Scaling,
    central_keys,
    for_agents,
    leaves,
    linear,
    roles,
)
from marl_envs.baselines.settings import setting

LONGEST_COMPILED = 32
"""The most steps that a compiled update unrolls. Its graph grows with each one."""


@dataclass(kw_only=True)
class QmixSettings(replay.ReplaySettings):
    env: str = "lbforaging:2s-10x10-3p-3f"
    frames: int = 160_000
    num_envs: int = setting(32, "envs, each of which plays one episode in a batch", least=1, free=True)
    team_reward: bool = setting(True, "train on the sum of all agents' rewards, as a mixer must")
    eval_episodes: int = 64
    updates: int = 12
    batch_size: int = 16
    buffer_size: int = 1000
    tau: float = 0.05
    mixer: str = setting("qmix", "what makes the team's value of the agents'", choices=("qmix", "vdn"))
    pad_to: int = setting(50, "steps in a row of the buffer; a longer episode is cut into several rows", least=1)
    layers: int = setting(1, "hidden layers before the agents' memory", least=1)
    lmbda: float = setting(0.6, "lambda of the targets; 0 is one-step Q-learning", least=0, most=1)
    epsilon: float = setting(0.05, "the chance of a random action, which falls to this from 1", least=0, most=1)
    anneal: float = setting(0.3, "share of the run over which it falls", least=0)
    reward_scale: float = setting(1.0, "a factor on the rewards in the targets; rare, small ones need more", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.algorithm = self.mixer
        if not self.team_reward:
            raise ValueError(f"{self.mixer} learns one value for the whole team, so team_reward must be on.")

    @property
    def central(self) -> bool:
        return self.mixer == "qmix"

    def wrap(self, env: me.EnvBase) -> me.EnvBase:
        return me.TransformedEnv(env, me.TeamReward(), me.GlobalState()) if self.legacy else super().wrap(env)


@dataclass(kw_only=True)
class VdnSettings(QmixSettings):
    mixer: str = "vdn"


class Mixer(nn.Module):
    """QMIX's network from the agents' values to the team's. The state sets its weights, which are never negative."""

    def __init__(self, agents: int, state: Reader, width: int = 32) -> None:
        super().__init__()
        self.sizes = [agents * width, width, width, 1]
        self.hyper = nn.Sequential(Encoder(state, 64, gain=0.5), nn.ReLU(), nn.Linear(64, sum(self.sizes)))

    def forward(self, values: Tensor, state: list[Tensor]) -> Tensor:
        encoder, relu, last = self.hyper
        first, first_bias, second, second_bias = last(relu(encoder(*state))).split(self.sizes, -1)
        first = first.abs().unflatten(-1, (values.shape[-1], -1))
        hidden = nn.functional.elu((values.unsqueeze(-1) * first).sum(-2) + first_bias)
        return (hidden * second.abs()).sum(-1, keepdim=True) + second_bias


class Team(nn.Module):
    """The agents' recurrent Q-network, and the mixer. Without one, the team's value is the sum, as in VDN.

    An action may be several choices. Each then has Q-values of its own, and the agent's value is their sum.
    """

    per_agent = ("role",)

    def __init__(self, env: me.EnvBase, settings: QmixSettings) -> None:
        super().__init__()
        discrete = me.Categorical | me.MultiCategorical | me.OneHot | me.Binary
        self.group, spec = replay.the_group(env, settings.mixer, discrete, "discrete")
        specs, agents, hidden = env.observation_spec, spec.shape[1], settings.hidden
        self.epsilon, self.masked = settings.epsilon, bool(leaves(specs, (*self.group, "action_mask")))

        reader = replay.Flat if settings.legacy else Reader
        self.own = reader(specs, [(*self.group, "observation")], 2, settings)
        self.state = reader(specs, central_keys(env), 1, settings)
        self.input_norm = Scaling(self.own)
        self.state_norm = Scaling(self.state) if settings.central or settings.legacy else None
        if settings.legacy and self.state_norm:
            self.input_norm.min_std = self.state_norm.min_std = 0.1

        self.encoder = Encoder(self.own, hidden, gain=0.5)
        self.role = roles(agents, hidden) if settings.agent_id else None
        more = (part for _ in range(settings.layers - 1) for part in (linear(hidden, hidden, gain=1), nn.ReLU()))
        self.body = nn.Sequential(nn.ReLU(), *more)
        self.gru, self.head = Memory(hidden, hidden), Choices(spec, 2, hidden, linear)
        self.mixer = Mixer(agents, self.state) if settings.central else None
        self.mixer_gone = None if settings.legacy else linear(hidden, 1, gain=0.01)

    def encode(self, data: TensorDictBase) -> Tensor:
        features = self.encoder(*self.input_norm(self.own(data)))
        return self.body(features if self.role is None else features + for_agents(self.role, features.shape[-2]))

    def best(self, q: Tensor, data: TensorDictBase) -> Tensor:
        """Return the legal choices with the highest values, `[..., n, choices]`."""
        if self.head.possible is not None:
            q = q.masked_fill(~for_agents(self.head.possible, q.shape[-2]), -torch.inf)
        if self.masked and (legal := data.get((*self.group, "action_mask"), None)) is not None:
            q = q.masked_fill(~legal.reshape(q.shape), -torch.inf)
        return torch.stack([part.argmax(-1) for part in q.split(self.head.sizes, -1)], -1)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Act on one step: at random with probability `epsilon`, unless in `eval()` mode, and always legally."""
        group, features = self.group, self.encode(data)
        # What a policy writes under "next" is its input on the following step.
        memory = data.setdefault((*group, "memory"), torch.zeros_like(features))
        memory = data["next", *group, "memory"] = self.gru(features, memory, data[*group, "is_init"])
        q = self.head.logits(memory)
        if self.training:
            q = torch.rand_like(q).where(torch.rand_like(q[..., :1]) < self.epsilon, q)
        return data.set((*group, "action"), self.head.action(self.best(q, data)))

    def unroll(self, steps: TensorDictBase, memory: Tensor) -> Tensor:
        """Return the agents' memory after each of the steps `[B, T]`, from the one before them."""
        memories = [memory]
        for features, born in zip(self.encode(steps).unbind(1), steps[*self.group, "is_init"].unbind(1), strict=True):
            memories.append(self.gru(features, memories[-1], born))
        return torch.stack(memories[1:], 1)

    def value(self, steps: TensorDictBase, memory: Tensor, q: Tensor, choices: Tensor) -> Tensor:
        """Return the team's value of these choices, `[B, T, 1]`."""
        parts = enumerate(q.split(self.head.sizes, -1))
        values: Any = sum(part.gather(-1, choices[..., i : i + 1]) for i, part in parts)
        # An agent that has left has no choice, but its team may yet be paid for what it did.
        values = values.where(steps["alive"], self.mixer_gone(memory) if self.mixer_gone else 0).squeeze(-1)
        if self.mixer is None or self.state_norm is None:
            return values.sum(-1, keepdim=True)
        return self.mixer(values, self.state_norm(self.state(steps)))


def cut(episodes: TensorDictBase, group: Key, observed: list[Key], length: int) -> replay.Rows:
    """Cut padded episodes `[B, T]` into rows of `length` steps and one more to bootstrap from.

    A row also has the "memory" that the agents had before its first step.
    """
    real, now, after = episodes["collector", "mask"], episodes[group], episodes["next", group]
    which, first = real[:, ::length].nonzero().unbind(1)
    which, times = which[:, None], first[:, None] * length + torch.arange(length + 1, device=real.device)
    last = real.sum(1)[which] - 1
    is_real, times = times <= last, times.minimum(last)

    def history(frames: Tensor, results: Tensor) -> Tensor:
        """Return what each row's steps begin with. After the episode's last frame comes its result."""
        rows = frames[which, times]
        return rows.where(is_real.view(*times.shape, *[1] * (rows.ndim - 2)), results[which, last])

    seen = replay.read(episodes, *observed, (*group, "is_init"), (*group, "action_mask"))
    rows = {key: history(frames, episodes["next", key]) for key, frames in seen.items()}
    done = replay.read(episodes, (*group, "action"), (*group, "mask"), ("next", "reward"), ("next", "terminated"))
    return (
        rows
        | {key: frames[which, times] for key, frames in done.items()}
        | {
            # Those whom a time limit cut short would have played on, so they count as alive in the last value.
            ("alive",): history(~now["done"], ~now["done"] & ~after["terminated"]),
            ("real",): is_real[..., None],
            ("memory",): now["memory"][which[:, 0], times[:, 0]],
        }
    )


def lambda_returns(steps: TensorDictBase, values: Tensor, gamma: float, lmbda: float) -> Tensor:
    """Return the targets of Q(lambda), `[B, T - 1, 1]`, from the `values` of greedy play on `steps`, `[B, T]`."""
    reward, discount = steps["next", "reward"].to(values.dtype), gamma * ~steps["next", "terminated"]
    carried, returns = lmbda * steps["real"].to(values.dtype), [values[:, -1]]
    for t in reversed(range(steps.shape[1] - 1)):
        returns.append(reward[:, t] + discount[:, t] * values[:, t + 1].lerp(returns[-1], carried[:, t + 1]))
    return torch.stack(returns[:0:-1], 1)


def loss(team: Team, target: Team, steps: TensorDictBase, memory: Tensor, gamma: float, lmbda: float) -> Tensor:
    """Return the squared error of the team's value on `steps`, `[B, T]`, which follow `memory`."""
    memories = team.unroll(steps, memory)
    q = team.head.logits(memories)
    with torch.no_grad():
        greedy = team.best(q, steps)  # Double Q-learning: this network chooses, and the target network judges.
        judged = target.unroll(steps, memory)
        values = target.value(steps, judged, target.head.logits(judged), greedy)
        returns = lambda_returns(steps, values, gamma, lmbda)
    action = steps[*team.group, "action"].long()
    taken = (action.argmax(-1) if team.head.one_hot else action).reshape(greedy.shape)
    taken = taken.where(steps[*team.group, "mask"].unsqueeze(-1), greedy)  # An agent that waits plays no action.
    error = team.value(steps, memories, q, taken)[:, :-1] - returns
    return learn.masked_mean(error.square(), steps["real"][:, :-1])


class Qmix(replay.OffPolicy):
    Settings = QmixSettings

    @staticmethod
    def build_policy(env: me.EnvBase, settings: QmixSettings) -> Team:
        return Team(env, settings).to(env.device)

    def __init__(self, env: me.EnvBase, settings: QmixSettings) -> None:
        super().__init__(env, settings, compiles=settings.pad_to <= LONGEST_COMPILED)
        self.collector = me.Collector(env, self.policy, episodes_per_batch=settings.num_envs, compile=self.fuse)

    def collect(self, progress: float) -> TensorDictBase:
        settings = self.settings
        self.policy.epsilon = max(settings.epsilon, 1 - progress / settings.anneal if settings.anneal else 0)
        batch = next(self.collector)
        self.policy.epsilon = settings.epsilon  # That of sampled actions, in every evaluation.
        return batch

    def store(self, batch: TensorDictBase) -> int:
        team, real = self.policy, batch["collector", "mask"]
        observed = [*team.own.shapes, *(team.state.shapes if team.mixer else ())]
        self.buffer.extend(cut(batch, team.group, observed, self.settings.pad_to))
        team.input_norm.update(team.own(batch), batch[*team.group, "mask"])
        if team.mixer:
            team.state_norm.update(team.state(batch), real)
        return int(real.sum())

    def backward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        steps = rows.exclude("memory")
        steps = TensorDict(steps.to_dict(), steps["real"].shape[:2])
        steps["next", "reward"] = steps["next", "reward"] * self.settings.reward_scale
        if not self.updates:  # A compiled update has one shape. Any other can leave out the padding.
            steps = steps[:, : int(steps["real"].sum(1).max()) + 1]
        error = loss(self.policy, self.target, steps, rows["memory"], self.settings.gamma, self.settings.lmbda)
        error.backward()
        nn.utils.clip_grad_norm_(self.policy.parameters(), 10)
        return {"value_error": error}

    @staticmethod
    def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
        saved, rows = replay.upgraded(saved)
        for weights in (saved["policy"], saved["target"], saved["collector"]["state"]["policy"]["weights"]):
            for name in list(weights):
                flat = name.endswith(("norm.mean", "norm.var"))
                value = weights.pop(name)
                weights[name.replace("head.", "head.logits.")] = value.flatten() if flat else value
        if rows:
            settings, episodes = saved["settings"], TensorDict(rows, rows["collector", "mask"].shape)
            group = next(key[:-1] for key in rows if key[-1] == "action")
            episodes[*group, "memory"] = torch.zeros(()).expand(*episodes.shape, *saved["policy"]["role"].shape)
            observed = [(*group, "observation"), *[("state",)] * (settings["mixer"] == "qmix")]
            saved["buffer"]["rows"] = rows = cut(episodes, group, observed, settings["pad_to"])
            if (*group, "action_mask") in rows:  # It was all True after a time limit, so that step has no sound target.
                real = rows["real",]
                rows["real",] = real & (real.roll(-1, 1) | rows["next", "terminated"])
        return saved


class Vdn(Qmix):
    Settings = VdnSettings
