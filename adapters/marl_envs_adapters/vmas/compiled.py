"""The VMAS step as a compiled function, and what the tracer must know of VMAS's modules, pre-check and substeps."""

import contextlib
import logging
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from marl_envs.objects.code import names
from marl_envs.tracing.compiled import CompiledFunction
from marl_envs.tracing.engine import Engine
from marl_envs_adapters.vmas.private import TESTED_VERSIONS, Sim
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng
from marl_envs_adapters.vmas.stepping import EagerStep


def _is_precheck(func: Any, caller: FrameType) -> bool:
    """Return whether a call is VMAS's test of whether two entities are near each other in any env of the batch."""
    return func is Tensor.any and caller.f_code is sys.modules["vmas.simulator.core"].World.collides.__code__


def _is_contact_stage(frame: FrameType) -> bool:
    """Return whether a call computes the contact forces of one substep."""
    world_step = sys.modules["vmas.simulator.core"].World.step.__code__
    in_step = frame.f_back is not None and frame.f_back.f_code is world_step
    return in_step and "collides" in names(frame.f_code).attributes


VMAS = Engine(
    packages=("vmas.simulator.",),
    foreseen=("vmas.simulator.core", "vmas.simulator.physics", "vmas.simulator.utils"),
    # The last is a mark that the sandbox puts on its copies of tensors.
    unread=frozenset({"action_space", "observation_space", "viewer", "text_lines", "aliased"}),
    constants=(ScenarioRng,),
    is_precheck=_is_precheck,
    starts_stage=_is_contact_stage,
)


def untraceable(sim: Sim) -> str | None:
    """Return why this simulator cannot be traced, whatever its scenario does, or None if it can."""
    if (version := sys.modules["vmas"].__version__) not in TESTED_VERSIONS:
        return f"compiling has been tested with VMAS {', '.join(TESTED_VERSIONS)}, not {version}"
    return "gradients do not pass through the compiled step, and grad_enabled is set" if sim.grad_enabled else None


class CompiledStep(CompiledFunction):
    """Called like `eager`, with the same results and the same effect on the simulator's objects."""

    owner, name, log = "VMAS", "the VMAS step", logging.getLogger("marl_envs.vmas")
    eager: EagerStep

    def __init__(self, eager: EagerStep) -> None:
        sim = eager.sim
        super().__init__(eager, sim, sim.num_envs, torch.device(sim.device), untraceable(sim))

    def engine(self) -> Engine:
        return VMAS

    def _stream(self, only_torch: bool = False) -> contextlib.AbstractContextManager[Any]:
        stream = self.eager.stream
        return stream.installed(stream.torch_names) if only_torch else stream.installed()
