"""PettingZoo games, parallel and turn-based."""

from marl_envs_adapters.pettingzoo.env import PettingZooEnv

__all__ = ["PettingZooEnv"]
