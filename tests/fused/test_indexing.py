"""Ordinary ways to index compile, and give the plain collector's batches."""

import math

import pytest
import torch

from marl_envs.tracing import kernels
from tests.fused.parts import Actor, Twins, Walkers
from tests.learn import test_updates


def by_a_counter(env, x):
    return x * env.prices[env.t % 7] + env.history[:, env.t % 3 - 2, None, None] + x[..., env.t % 3, :][:, None]


def written_by_a_counter(env, x):
    seen = env.history[:, env.t % 3]
    env.history[:, env.t % 3] += x[:, 0, 0]
    env.history[:, (env.t + 1) % 3][1:] = 2
    return seen[:, None, None] + env.history[..., None]


def without_oneself(env, x):
    gaps, eye = x - x.mT, torch.eye(3, dtype=torch.bool)
    gaps[:, ~eye] *= 2
    return gaps[:, ~eye].view(-1, 3, 2) + gaps[..., ~env.eye].view(-1, 3, 2) + env.eye[~eye].sum()


def on_diagonals(env, x):
    gaps, shared = x - x.mT, x[0] * x[1, :2].mT
    gaps.diagonal(dim1=1, dim2=2).fill_(9)
    gaps.diagonal(-1, 1, 2).add_(x[:, 1:, 0])
    gaps[:, 1:].diagonal(1, -1, -2)[:] = x[:, 0]
    gaps[:, range(3), range(3)] += x[..., 0]
    return gaps + shared.fill_diagonal_(5).sum(1)


class Indexes(Walkers):
    def __init__(self, extra, **options):
        super().__init__(**options)
        self.extra, self.t, self.prices = extra, torch.tensor(0), torch.arange(7.0)
        self.eye, self.history = torch.eye(3, dtype=torch.bool), torch.zeros(*self.batch_size, 3)

    def _step(self, tensordict):
        results = super()._step(tensordict)
        extra = self.extra(self, self.place)
        self.t += 1
        results["agents", "reward"] = (extra * torch.arange(1, extra.shape[-1] + 1)).sum(-1, keepdim=True)
        return results


@pytest.mark.parametrize("envs", [3, 5])
@pytest.mark.parametrize("extra", [by_a_counter, written_by_a_counter, without_oneself, on_diagonals])
def test_indexing_in_a_step(extra, envs):
    twins = Twins(lambda: Indexes(extra, batch_size=(envs,)))
    twins.compare()
    twins.assert_fused()
    torch.testing.assert_close(twins.fused.env.history, twins.plain.env.history)


@pytest.mark.slow
def test_indexing_in_generated_code(compiler):
    def extra(env, x):
        kinds = by_a_counter, written_by_a_counter, without_oneself, on_diagonals
        return torch.cat([kind(env, x) for kind in kinds], -1)

    twins = Twins(lambda: Indexes(extra, batch_size=(19,)))
    twins.compare()
    twins.assert_fused()


@pytest.mark.slow
def test_the_operators_that_torch_runs_are_named(compiler, caplog):
    twins = Twins(lambda: Indexes(lambda env, x: x.cummax(1).values + x.flip(1)))
    with caplog.at_level("INFO", "marl_envs.collectors"):
        twins.compare(1)
    assert (twins.fused.torch_operators, twins.plain.torch_operators) == (["cummax"], [])
    assert "torch runs these operators: cummax." in caplog.text


def test_a_mask_that_is_a_setting_may_change():
    twins = Twins(lambda: Indexes(without_oneself))
    twins.compare(1)
    twins.change(lambda each: each.env.eye.copy_(each.env.eye.flip(0)))
    twins.compare()


@pytest.mark.parametrize("extra", [lambda env, x: x * env.prices[env.t], lambda env, x: x.long() % (5 - env.t) / 2])
def test_a_counter_that_runs_out_raises_the_usual_error(extra):
    twins, errors = Twins(lambda: Indexes(extra)), []
    for each in (twins.fused, twins.plain):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            next(each)
        errors.append((str(caught.value), int(each.env.t)))
    assert errors[0] == errors[1] and twins.fused.compiled


class Masking(Actor):
    def forward(self, td):
        logits, legal = self.head(self.body(td["agents", "observation"])), td["agents", "action_mask"]
        logits[~legal] = -1e10
        logits[~legal & (logits > 0)] = -torch.inf
        td["agents", "action"] = torch.distributions.Categorical(logits=logits).sample()
        return td


def test_illegal_actions_are_masked_in_place():
    twins = Twins(lambda: Walkers(masked=True), Masking)
    twins.compare()
    twins.assert_fused()


@pytest.mark.slow
def test_illegal_actions_are_masked_in_an_update():
    def extra(trainer, out):
        logits, legal = out * 2, (out > 0) | (torch.arange(4) == 0)
        logits[~legal] = -1e10
        return logits.log_softmax(-1)[..., 0].mean()

    twins = test_updates.Twins(extra=extra)
    twins.train()
    assert twins.update.compiled, twins.update.compile_reason
    assert "index_put" not in twins.update.torch_operators


def test_a_gradient_through_a_tensor_counter_falls_back():
    twins = test_updates.Twins(extra=lambda trainer, out: out[..., (out > 0).sum() % 4].mean())
    with pytest.warns(UserWarning, match="reads a tensor's value into Python"):
        twins.train()


class Marking(Walkers):
    """Each agent marks its cell of a large map, and is paid for what it sees there and next door."""

    def __init__(self, write, clear, dtype=torch.float32, envs=9):
        super().__init__(batch_size=(envs,))
        self.write, self.clear, self.rows = write, clear, torch.arange(envs)[:, None]
        self.map, self.walls = torch.zeros(envs, 12, 13, dtype=dtype), (torch.arange(156).view(12, 13) % 5).to(dtype)
        self.rare = False

    def cells(self):
        return (self.place[..., 0] * 4).long() % 12, (self.clock.long() // 3).expand(-1, 3)

    def _reset(self, tensordict):
        seen = super()._reset(tensordict)
        self.clear(self, tensordict["_reset"][:, 0])
        return seen

    def _step(self, tensordict):
        results, (x, y) = super()._step(tensordict), self.cells()
        before = self.map[self.rows, x, y]
        self.write(self, x, y)
        results["agents", "reward"] = (before + 3.0 * self.map[self.rows, x - 1, y])[..., None]
        if self.rare and self.clock[0] + self.clock[1] == 7:  # The graph leaves such a step to the eager one.
            results["agents", "reward"] += 1
        return results

    def _state_dict(self):
        return super()._state_dict() | {"map": self.map}

    def _load_state_dict(self, state):
        super()._load_state_dict(state)
        self.map = state["map"]


def assign(env, x, y):
    env.map[env.rows, x, y] = 1


def count(env, x, y):
    env.map.view(len(x), -1).scatter_add_(1, x * 13 + y, env.place[..., 0])


def replace(env, x, y):
    env.map = env.map.flatten(1).scatter(1, x * 13 + y, (x + y).to(env.map.dtype)).view_as(env.map)


def spread(env, x, y):
    assign(env, x, y)
    env.map *= 0.5


def erase(env, ended):
    env.map[ended] = 0


def erase_and_look(env, ended):
    erase(env, ended)
    env.place += env.map[env.rows, *env.cells()][..., None] / 8


def rebuild(env, ended):
    env.map = torch.where(~ended[:, None, None], env.map, env.walls)
    env.map[env.rows, 0, env.cells()[0]] += ended[:, None]


def refill(env, ended):
    env.map.masked_fill_(ended[:, None, None], 2)
    env.map[env.rows, 1, env.cells()[1]] = 7  # It changes every env, but only on steps on which something has ended.


MAPS = [
    (assign, erase, torch.bool),
    (count, refill, torch.float32),
    (replace, rebuild, torch.uint8),
    (spread, erase, torch.float32),
    (assign, erase_and_look, torch.float32),
]


def compare_maps(write, clear, dtype, envs, rare=False):
    twins = Twins(lambda: Marking(write, clear, dtype, envs), steps=11)
    twins.change(lambda each: setattr(each.env, "rare", rare))
    for _ in range(3):
        twins.compare(1)
        torch.testing.assert_close(twins.fused.env.map, twins.plain.env.map)
    twins.assert_fused(eager_steps=8 if rare else 1)
    assert twins.fused._fused._resets and (twins.eager_steps > 1 or not rare)


@pytest.mark.parametrize("rare", [False, True])
@pytest.mark.parametrize("write, clear, dtype", MAPS)
def test_a_large_map_is_edited_in_place(write, clear, dtype, rare, monkeypatch):
    sizes, partition = [], kernels.partition
    monkeypatch.setattr(kernels, "partition", lambda nodes: sizes.extend(x.shape for x in nodes) or partition(nodes))
    compare_maps(write, clear, dtype, 9, rare)
    assert (max(map(math.prod, sizes)) >= 9 * 156) == (write is spread)


@pytest.mark.slow
@pytest.mark.parametrize("write, clear, dtype", MAPS[1:4])
def test_maps_in_generated_code_with_padded_rows(write, clear, dtype, compiler):
    compare_maps(write, clear, dtype, 256)
