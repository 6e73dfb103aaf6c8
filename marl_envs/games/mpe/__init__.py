"""The multi-agent particle environments (MPE): discs that move on a plane, bump into each other and talk."""

from marl_envs.games.mpe.env import Mpe

__all__ = ["Mpe"]
