"""Trainers that take any env, and the policies that they leave. They use the public API of `marl_envs` alone."""

from marl_envs.baselines.algorithms import ALGORITHMS, configure, train
from marl_envs.baselines.envs import make_env, make_test_env
from marl_envs.baselines.evaluation import evaluate
from marl_envs.baselines.matches import crossplay
from marl_envs.baselines.policies import export, load, load_settings
from marl_envs.baselines.settings import Settings
from marl_envs.baselines.sweeps import sweep

__all__ = [
    "ALGORITHMS",
    "Settings",
    "configure",
    "crossplay",
    "evaluate",
    "export",
    "load",
    "load_settings",
    "make_env",
    "make_test_env",
    "sweep",
    "train",
]
