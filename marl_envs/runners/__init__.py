"""Runners: envs that batch copies of another env."""

from marl_envs.runners.parallel import ParallelEnv
from marl_envs.runners.serial import SerialEnv
from marl_envs.workers import WorkerError, WorkerTimeoutError

__all__ = ["ParallelEnv", "SerialEnv", "WorkerError", "WorkerTimeoutError"]
