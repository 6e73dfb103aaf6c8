"""Self-play in a turn-based game for two, against a pool of frozen opponents.

    marl-envs train self-play                                          # connect four
    marl-envs train self-play --env pettingzoo:classic/tictactoe --frames 100000

The learner takes the first seat in half of the envs and the second in the rest. For each batch its opponent is an
earlier copy of itself, so that it cannot forget how to beat what it once beat. Some of that opponent's moves are
random, or the games would keep to the few lines that both know. Wins against a pool that keeps improving show no
progress, so the learner is scored against a fixed opponent: random legal moves. PPO is that of mappo.py.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from marl_envs.baselines import evaluation
from marl_envs.baselines.envs import make_test_env
from marl_envs.baselines.learner import build_policy
from marl_envs.baselines.networks import leaves, paying_levels
from marl_envs.baselines.ppo import PPO, PpoSettings
from marl_envs.baselines.settings import setting
from marl_envs.baselines.trainer import Trainer

Policy = Callable[[TensorDictBase], TensorDictBase]


@dataclass(kw_only=True)
class SelfPlaySettings(PpoSettings):
    env: str = "pettingzoo:classic/connect_four"
    frames: int = 153_600
    num_envs: int = 64
    steps: int = 32
    hidden: int = 128
    epochs: int = 3
    entropy: float = 0.02
    eval_episodes: int = 200
    pool: int = setting(20, "frozen opponents to keep; the oldest goes first", least=1)
    freeze_every: int = setting(4, "batches between two copies that join the pool", least=1)
    latest: float = setting(0.25, "share of batches against the newest copy; the rest draw from all", least=0, most=1)
    blunders: float = setting(0.5, "share of the opponent's moves that are random", least=0, most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recurrent or self.team_reward:
            raise ValueError("Self-play takes neither recurrent nor team_reward.")


class Match(nn.Module):
    """A policy for both seats. `seats`, `[envs, 2]`, is True at the learner's, and the opponent plays the other."""

    def __init__(self, learner: Policy, opponent: Policy, env: me.EnvBase, blunders: float = 0) -> None:
        super().__init__()
        self.learner, self.opponent, (self.group,) = learner, opponent, env.group_map
        self.blunders, self.moves = blunders, leaves(env.action_spec, ()).popitem()[1].n
        rows = torch.arange(env.batch_size[0], device=env.device)
        self.seats = nn.functional.one_hot(rows % 2, 2).bool()

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        theirs = self.opponent(td.copy())[self.group, "action"]
        if self.blunders:
            odds = torch.rand((*theirs.shape, self.moves), device=theirs.device)
            any_legal = (odds + td.get((self.group, "action_mask"), 0)).argmax(-1)
            theirs = any_legal.where(torch.rand(theirs.shape, device=theirs.device) < self.blunders, theirs)
        ours = self.learner(td)[self.group, "action"]
        return td.set((self.group, "action"), ours.where(self.seats, theirs))


class Pool:
    """The weights of earlier learners."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.weights: list[dict[str, Tensor]] = []

    def add(self, policy: nn.Module) -> None:
        self.weights = [*self.weights, copy.deepcopy(policy.state_dict())][-self.size :]

    def draw(self, latest: float) -> dict[str, Tensor]:
        return self.weights[-1 if torch.rand(()) < latest else torch.randint(len(self.weights), ())]

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights = state["weights"]


class SelfPlay(Trainer):
    Settings = SelfPlaySettings

    @staticmethod
    def build_policy(env: me.EnvBase, settings: SelfPlaySettings) -> nn.Sequential:
        """Return a policy that can play either seat."""
        actions = leaves(env.action_spec, ())
        (key, spec), *others = actions.items()
        if others or key[-1] != "action" or not isinstance(spec, me.Categorical) or spec.shape[1:] != (2,):
            raise ValueError(
                f"Self-play needs one group of two players with one choice each, but {settings.env} has {actions}."
            )
        if key[:-1] not in paying_levels(env, key[:-1]):
            raise ValueError(f"Self-play needs a reward for each player, but {settings.env} has {env.reward_keys}.")
        return build_policy(env, settings)

    def __init__(self, env: me.EnvBase, settings: SelfPlaySettings) -> None:
        super().__init__(env, settings)
        self.opponent = copy.deepcopy(self.policy).requires_grad_(False)
        self.match = Match(self.policy, self.opponent, env, settings.blunders)
        self.ppo, self.pool = PPO(self.policy, self.settings), Pool(settings.pool)
        self.collector = me.Collector(env, self.match, frames_per_batch=settings.batch_frames, compile=self.fuse)
        self.parts, self.updates = {"optimizer": self.ppo.optimizer, "pool": self.pool}, self.ppo.updates

    def collect(self, progress: float) -> TensorDictBase:
        if self.batches % self.settings.freeze_every == 0:
            self.pool.add(self.policy)
        self.opponent.load_state_dict(self.pool.draw(self.settings.latest))  # It takes over the games under way.
        return next(self.collector)

    def learn(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        # A loss arrives on the opponent's turn, and gae credits it to the learner's last move.
        return self.ppo.update(batch, progress, playing=self.match.seats.unsqueeze(1))

    def point(self, batch: TensorDictBase) -> dict[str, float]:
        # The learner's rewards go to the root, so that their sum is known whichever seat it had.
        earned = batch["next", self.match.group, "reward"].squeeze(-1) * self.match.seats.unsqueeze(1)
        self.stats.update(batch.copy().set(("next", "reward"), earned.sum(-1, keepdim=True)))
        return {"return against the pool": self.stats.recent["return"].mean().item() if self.stats.count else math.nan}

    @staticmethod
    def evaluate(policy: nn.Module, settings: SelfPlaySettings) -> evaluation.Scores:
        return against_random_play(policy, settings)


def against_random_play(policy: nn.Module, settings: SelfPlaySettings) -> evaluation.Scores:
    """Score `policy` against random legal moves, from each seat in turn."""
    games, envs = torch.arange(settings.eval_episodes), min(20, settings.eval_episodes, settings.num_envs)

    def score() -> dict[str, Tensor]:
        # Env i plays the episodes i, i + envs and so on, so with an even number of envs the seats alternate.
        with torch.random.fork_rng(devices=[]), make_test_env(settings, max(2, envs - envs % 2)) as env:
            match = Match(policy, env.rand_action, env)
            episodes = evaluation.play(env, match, settings)
        returns = episodes[match.group, "return"].squeeze(-1)
        ours, theirs = returns[games, games % 2], returns[games, 1 - games % 2]
        return {"return": ours, "win_rate": (ours > theirs).float()} | evaluation.cuts(episodes, settings)

    return evaluation.with_each_kind_of_action(policy, settings, score)
