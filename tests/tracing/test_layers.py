"""A linear layer's gradient is recorded along the batch, which changes no result but is faster."""

import pytest
import torch

from marl_envs import learn
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction
from marl_envs.tracing.graph import Graph


@pytest.mark.parametrize("outputs", [1, 4])
def test_a_weights_gradient_is_summed_along_the_batch(monkeypatch, outputs):
    shapes, outer, layer = set(), Graph.outer, torch.nn.Linear(5, outputs)
    monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))
    monkeypatch.setattr(Graph, "outer", lambda graph, *pair: shapes.add(pair[0].shape) or outer(graph, *pair))
    learn.CompiledUpdate(lambda rows: layer(rows).square().mean().backward())([torch.ones(7, 3, 5)])
    assert shapes == {(7, 3, outputs)}
