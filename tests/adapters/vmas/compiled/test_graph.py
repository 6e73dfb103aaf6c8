"""The recorded graph gives what torch gives, for the operations and aliasing that a user's scenario may have."""

import pytest
import torch
import torch.nn.functional as F

from tests.adapters.vmas.compiled.scenarios import Chase
from tests.adapters.vmas.compiled.twins import Twins


def writes_through_views(x):
    y = x.clone()
    column, flat = y[:, 1], y.view(-1)
    column += 1
    y.T[::2] *= y[:, 0].clone()
    flat[1:4] = 0
    y.unsqueeze(0).permute(2, 0, 1)[3].copy_(x[:, 0])
    for part in y.split([1, 3], dim=1):
        part.clamp_(-0.5, 0.5)
    y.unbind(1)[2].fill_(x[0, 0])
    y[:, 1:1] = 5
    return y + column[:, None]


def writes_by_index(x):
    y, rows, best = torch.zeros_like(x), torch.arange(len(x)), x.argmax(1)
    y[rows, best] = x[rows, (best + 1) % 4]
    y.scatter_add_(1, x.argmin(1, keepdim=True), x[:, :1])
    return y.masked_fill_(x > 0.5, 2).pow_(2)


def promotes(x):
    whole = (x * 10).long()
    mixed = whole * torch.tensor([0.1], dtype=torch.float64) + x * torch.tensor(0.1, dtype=torch.float64)
    y = x.clone()
    y += mixed
    return torch.where(whole > 1, whole // 2, y) + (whole % 3) / 2 + ((x > 0) + (x < -0.5)) * 2 + (whole > 0.5)


def flattened(x):
    """Work on rows that hide the batch, as a recurrent cell does."""
    rows = torch.stack([x, x * x, -x], 1).flatten(0, 1)
    one, other = (rows @ torch.eye(4).flip(0)).chunk(2, 1)
    mixed = torch.cat([one.tanh() * other + rows[:1, :2], rows[:, 1::2] - rows[:, :1] + rows[0, 2:]], 1)
    return (mixed + rows.T.reshape(-1, 4) + rows.sum(0) + (rows.T @ mixed)[0]).view(-1, 3, 4).sum(1)


OPERATIONS = {
    "flattened": flattened,
    "views": writes_through_views,
    "indices": writes_by_index,
    "promotion": promotes,
    "cat": lambda x: torch.cat([x[:, :0], x, torch.ones(len(x), 2), x[:, :1].expand(-1, 2)], -1)[:, 3:7] + x,
    "pieces": lambda x: torch.cat([x, x * 2], 1)[:, 5::2].sum(1, True) + torch.stack([x, -x, x])[-2] + x[:1] + x[-1],
    "broadcast": lambda x: x[:, None, :].expand(-1, 3, -1).sum(1) + (x.T[:, :, None] * x[:, 0]).sum(2).T,
    "reductions": lambda x: (
        x.mean(0) + x.max() + x.min(1, True).indices + x.max(1).values[:, None] + x.norm(1, 1, True)
    ),
    "flags": lambda x: (
        x * (x > 0).any(1, True)
        + (x > -2).all()
        + (x > 0).sum()
        + x[:, :1].sum(1, True)
        + x.std(1, correction=0, keepdim=True)
    ),
    "sorting": lambda x: (
        x.sort(1).values + x.topk(4, 1).values + x.cumsum(1) + x.gather(1, x.argsort(1)) + x.roll(1, 1)
    ),
    "algebra": lambda x: (x @ x.T).diagonal()[:, None] + torch.cdist(x, x).sum(1, True) + F.normalize(x) + x.softmax(1),
    "reshapes": lambda x: (
        F.pad(x.reshape(-1, 2, 2).transpose(1, 2).reshape(-1, 4), (1, 0))[:, :4] + x.repeat(1, 2)[:, 2:6]
    ),
    "one_hot": lambda x: F.one_hot(x.argmax(1), 4) + F.one_hot((x > 0).long(), num_classes=3).sum(-1),
    "constants": lambda x: (
        x + torch.linspace(0, 1, 4) * torch.arange(len(x))[:, None] + torch.eye(4)[1] + x.new_ones(1)
    ),
}


@pytest.mark.parametrize("num_envs", [1, 2, 4, 5])  # as many envs as coordinates, or as features
def test_operations_match_torch(num_envs):
    class Operations(Chase):
        def info(self, agent):
            x = torch.cat([agent.state.pos, agent.state.vel * 5], dim=-1)
            return {name: operation(x) for name, operation in OPERATIONS.items()}

    twins = Twins(Operations, num_envs)
    twins.step(5)
    assert (twins.fast.reason, twins.fast.compiled_steps) == (None, 3)


def test_inference_mode_is_recorded_too():
    with torch.inference_mode():
        twins = Twins("transport")
        twins.step(4)
    assert (twins.fast.reason, twins.fast.compiled_steps) == (None, 2)
