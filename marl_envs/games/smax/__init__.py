"""SMAX: StarCraft-like battles against a scripted enemy, by the rules of JaxMARL 0.2.0."""

from marl_envs.games.smax.env import Smax

__all__ = ["Smax"]
