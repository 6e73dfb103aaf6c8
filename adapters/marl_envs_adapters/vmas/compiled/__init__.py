"""VMAS's step, recorded from the unmodified scenario and compiled by torch."""

from marl_envs_adapters.vmas.compiled.step import CompiledStep
from marl_envs_adapters.vmas.compiled.study import without_precheck

__all__ = ["CompiledStep", "without_precheck"]
