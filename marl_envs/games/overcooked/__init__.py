"""Overcooked: two cooks make onion soup in a small kitchen, by the rules of overcooked-ai 1.1.0."""

from marl_envs.games.overcooked.env import Overcooked

__all__ = ["Overcooked"]
