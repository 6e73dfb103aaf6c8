"""Collectors: batches of frames from a policy playing an env."""

from marl_envs.collectors.collector import Collector

__all__ = ["Collector"]
