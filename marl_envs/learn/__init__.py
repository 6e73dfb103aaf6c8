"""Tools for learning from collected batches. They depend on tensors and TensorDicts alone."""

from marl_envs.learn.advantages import gae
from marl_envs.learn.episodes import EpisodeStats
from marl_envs.learn.sequences import split_chunks, split_episodes
from marl_envs.learn.statistics import ValueNorm, masked_mean, masked_normalize
from marl_envs.learn.updates import CompiledUpdate

__all__ = [
    "CompiledUpdate",
    "EpisodeStats",
    "ValueNorm",
    "gae",
    "masked_mean",
    "masked_normalize",
    "split_chunks",
    "split_episodes",
]
