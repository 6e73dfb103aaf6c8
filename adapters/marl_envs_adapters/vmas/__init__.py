"""VMAS, the vectorised multi-agent simulator, as a natively batched env."""

from marl_envs_adapters.vmas.env import VmasEnv

__all__ = ["VmasEnv"]
