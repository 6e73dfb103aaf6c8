"""VMAS's step, recorded from the unmodified scenario and compiled by torch."""

from marl_envs_adapters.vmas.compiled.step import CompiledStep

__all__ = ["CompiledStep"]
