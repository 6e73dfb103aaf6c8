"""The rules by which `evaluate` and `EpisodeStats` both score an episode."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from marl_envs.leaves import Key, owner


def shared_rewards(groups: Iterable[Key], rewards: Collection[Key]) -> dict[Key, Key]:
    """Return the nearest reward above each of the `groups` that has none, under the key of that group's return."""
    paid = {key[:depth] for key in rewards for depth in range(len(key))}
    plain = {key[:-1]: key for key in rewards if key[-1] == "reward"}
    unpaid = (group for group in groups if group not in paid)
    return {(*group, "return"): plain[above] for group in unpaid if (above := owner(group, plain)) in plain}


def share_of(reward: Tensor, done: Tensor) -> Tensor:
    """Give a shared `reward` `[*level, k]` to each agent that was not `done` `[*level, n, 1]` before the step."""
    return torch.where(done, 0, reward.reshape(*reward.shape[:-1], *[1] * (done.ndim - reward.ndim), -1))


def final_info(last: Tensor, left_with: Tensor) -> Tensor:
    """Return the info of an episode's `last` step. Where it is zero, use the info of the agent's own last step."""
    return torch.where(last == 0, left_with, last)
