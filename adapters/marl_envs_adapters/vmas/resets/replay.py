"""Computes the initial states (starts) of many whole-batch resets at once, from the recorded operations of one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from marl_envs.tracing import internals, kernels
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.scope import Scope
from marl_envs.tracing.trace import trace_step
from marl_envs_adapters.vmas.compiled import VMAS
from marl_envs_adapters.vmas.private import Sim

# These round the same way in any layout, so a replay gives the very starts that the scenario's own resets would.
_EXACT = {"add", "sub", "rsub", "mul", "div", "neg", "abs", "clamp", "where", "lt", "le", "gt", "ge", "eq", "ne"}
_EXACT |= {"cat", "clone", "convert_element_type", "expand", "permute", "reshape", "select", "slice"}


class Replay:
    """The graph of `reset`, which runs once while this is built. It holds until something that it reads changes."""

    def __init__(self, reset: Callable[[], dict[Any, Tensor]], sim: Sim) -> None:
        cpu = torch.device("cpu")
        trace = trace_step(lambda _: reset(), {}, sim, Scope(VMAS), sim.num_envs, cpu, all_work=True)
        recorder, self._draws, self._keys = trace.recorder, trace.recorder.draws, list(trace.results)
        if recorder.refusal or recorder.unwatched or recorder.branches or not self._draws:
            raise NotCompilable("does not take the same operations on every reset", "")
        part, *more = kernels.partition([recorder.graph.plain(recorder.read(x)) for x in trace.results.values()])
        inexact = any(node.kwargs or internals.traits(node.op).name not in _EXACT for node in part.nodes)
        if more or inexact or any(draw.generator for draw in self._draws):
            raise NotCompilable("might give other starts in a replay", "")
        self._known = {node: copy for node, _, copy in recorder.inputs.values()}
        self._inputs, self._module = part.inputs, kernels.to_module(part, [], cpu)

    def __call__(self, count: int) -> dict[Any, Tensor]:
        """Return what `count` resets would, end to end. The draws come from the global generator, in their order."""
        drawn = [draw.result.new_empty(count, *draw.result.shape) for draw in self._draws]
        for targets in zip(*drawn, strict=True):
            for draw, target in zip(self._draws, targets, strict=True):
                draw.into(target)

        def reset(*numbers: Tensor) -> Any:
            known = self._known | {draw.node: each for draw, each in zip(self._draws, numbers, strict=True)}
            return list(self._module.forward(*(known.get(node, node.data) for node in self._inputs)))

        return {key: rows.flatten(0, 1) for key, rows in zip(self._keys, torch.vmap(reset)(*drawn), strict=True)}
