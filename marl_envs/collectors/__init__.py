"""Collectors, which give batches of frames from a policy playing an env, and evaluation."""

from marl_envs.collectors.collector import Collector
from marl_envs.collectors.evaluation import evaluate

__all__ = ["Collector", "evaluate"]
