"""Runners: envs that batch copies of another env."""

from marl_envs.runners.serial import SerialEnv

__all__ = ["SerialEnv"]
