"""The VMAS step as a compiled function."""

import contextlib
import logging
from typing import Any

import torch

from marl_envs.tracing.compiled import CompiledFunction
from marl_envs.tracing.engine import Engine
from marl_envs_adapters.vmas.engine import VMAS, untraceable
from marl_envs_adapters.vmas.stepping import EagerStep


class CompiledStep(CompiledFunction):
    """Called like `eager`, with the same results and the same effect on the simulator's objects."""

    owner, name, log = "VMAS", "the VMAS step", logging.getLogger("marl_envs.vmas")
    eager: EagerStep

    def __init__(self, eager: EagerStep) -> None:
        super().__init__(
            eager, eager.sim, eager.layout.num_envs, torch.device(eager.sim.device), untraceable(eager.sim)
        )

    def engine(self) -> Engine:
        return VMAS

    def _stream(self, only_torch: bool = False) -> contextlib.AbstractContextManager[Any]:
        stream = self.eager.stream
        return stream.installed(stream.torch_names) if only_torch else stream.installed()
