"""Transforms: changes to what an env takes and gives."""

from marl_envs.transforms.actions import ClipAction
from marl_envs.transforms.base import Transform
from marl_envs.transforms.counters import RewardSum, StepCounter
from marl_envs.transforms.env import TransformedEnv

__all__ = ["ClipAction", "RewardSum", "StepCounter", "Transform", "TransformedEnv"]
