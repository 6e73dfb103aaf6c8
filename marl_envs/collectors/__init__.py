"""Collectors, which give batches of frames from a policy playing an env, and evaluation."""

from marl_envs.collectors.cluster import RayCollector
from marl_envs.collectors.collector import Collector
from marl_envs.collectors.evaluation import evaluate
from marl_envs.collectors.processes import MultiAsyncCollector, MultiSyncCollector

__all__ = ["Collector", "MultiAsyncCollector", "MultiSyncCollector", "RayCollector", "evaluate"]
