"""Scores a policy by a run's protocol."""

import warnings
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from marl_envs.baselines.envs import is_batched, make_test_env
from marl_envs.baselines.networks import Key, full_key
from marl_envs.baselines.settings import Settings

WINS = ("won", "battle_won", "win", "success", "is_success")
"""The infos by which games tell that an episode was won."""
Scores = dict[str, list[float]]
"""Each metric of an evaluation, with a value for each episode."""


def evaluate(policy: nn.Module, settings: Settings) -> Scores:
    """Play the run's test episodes in an env of their own, and return each metric with a value for each episode.

    The episodes are the same in every call, and no random stream of the program moves.
    """
    most = max(settings.num_envs, 256) if is_batched(settings) else settings.num_envs
    envs = min(settings.eval_episodes, most)
    return with_each_kind_of_action(
        policy, settings, lambda: metrics(play(lambda: make_test_env(settings, envs), policy, settings), settings)
    )


def with_each_kind_of_action(policy: nn.Module, settings: Settings, score: Callable[[], dict[str, Tensor]]) -> Scores:
    """Call `score` with the policy greedy, sampling or both. With both, the second's metrics start with `sampled_`."""
    kinds = (
        {"": False, "sampled_": True} if settings.eval_actions == "both" else {"": settings.eval_actions == "sampled"}
    )
    scores, was_sampling = Scores(), policy.training
    try:
        for prefix, sampling in kinds.items():
            policy.train(sampling)
            scores |= {prefix + metric: values.tolist() for metric, values in score().items()}
    finally:
        policy.train(was_sampling)
    return scores


def play(env: me.EnvBase | Callable[[], me.EnvBase], policy: nn.Module, settings: Settings) -> TensorDictBase:
    episodes, steps = settings.eval_episodes, settings.eval_steps + 1
    return me.evaluate(env, policy, episodes, seed=settings.seed + 1000, max_steps=steps)


def metrics(episodes: TensorDictBase, settings: Settings) -> dict[str, Tensor]:
    """Score each of the episodes that `me.evaluate` played.

    An agent's return is its own and that of each level above it. `return` is the mean over the agents, or the team's
    with `team_reward`. Several groups that are not one team also get a `<group>/return` each. Opponents within a
    group get a `<group>/<index>/return` each as well.
    """

    def by_episode(key: Key) -> Tensor:
        return episodes[key].reshape(len(episodes), -1).float()

    keys = [full_key(key) for key in episodes.keys(include_nested=True, leaves_only=True)]
    groups = [key[:-1] for key in keys if key[0] != "final" and key[-1] == "return" and episodes[key].ndim > 2]
    returns = {}
    for group in groups if groups and not settings.team_reward else [()]:
        # A group with no reward of its own has a `return` too, but that leaves out what was paid after each death.
        levels = (group[:depth] for depth in range(len(group) + 1) if ("final", *group[:depth], "reward") in keys)
        returns[group] = sum((by_episode((*level, "return")) for level in levels), 0 * by_episode((*group, "return")))
    found = {"return": torch.cat(list(returns.values()), 1).mean(1), "length": episodes["length"].float()}
    found |= {name(group): values.mean(1) for group, values in returns.items() if len(returns) > 1}
    # A level has won if any of its agents says so: one that died before the end may not.
    wins = {key[1:-2]: by_episode(key).amax(1) for key in keys if key[-2:-1] == ("info",) and key[-1] in WINS}
    found |= {name(level if len(wins) > 1 else (), "win_rate"): won for level, won in wins.items()}
    for group, values in returns.items():
        if values.any() and (values.sum(1).abs() <= 1e-5 * values.abs().sum(1)).all():
            warnings.warn(
                f"The returns of {'/'.join(group)} cancel, so they are opponents, and are also scored one by one. "
                "To score a player against a fixed opponent, train with self-play.",
                stacklevel=2,
            )
            found |= {name((*group, str(i))): own for i, own in enumerate(values.T)}
            if group in wins:  # One of them always wins.
                del found[name(group if len(wins) > 1 else (), "win_rate")]
    return found | cuts(episodes, settings)


def cuts(episodes: TensorDictBase, settings: Settings) -> dict[str, Tensor]:
    """Return the metric `cut`, with a warning, if `eval_steps` ended any of the episodes."""
    cut = (episodes["length"] >= settings.eval_steps) & ~episodes["final", "terminated"].flatten()
    if not cut.any():
        return {}
    warnings.warn(
        f"The evaluation cut {int(cut.sum())} of {len(cut)} episodes at {settings.eval_steps:,} steps, so their scores "
        "are incomplete. --eval-steps sets that limit.",
        stacklevel=2,
    )
    return {"cut": cut.float()}


def name(level: Key, metric: str = "return") -> str:
    return "/".join((*level, metric))
