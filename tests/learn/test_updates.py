"""A compiled update changes the weights as the function that it was given does, or falls back and says why."""

import re

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from marl_envs import learn
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction

ROWS = 40


class Trainer:
    """Descends with momentum. The weights are held twice, as an optimiser holds a module's."""

    def __init__(self, extra=lambda trainer, out: 0, device="cpu"):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 4)).to(device)
        self.momenta = {weight: torch.zeros_like(weight) for weight in self.net.parameters()}
        self.seen, self.actions = torch.randn(ROWS, 3, 5).to(device), torch.randint(3, (ROWS, 3)).to(device)
        self.loss, self.lr, self.extra, self.calls = torch.zeros((), device=device), 0.1, extra, 0

    def update(self, chosen, seen, actions):
        out = self.net(seen[chosen])
        law = Categorical(logits=out[..., :3], validate_args=True)
        loss = -(law.log_prob(actions[chosen]) + 0.1 * law.entropy()).mean() + self.extra(self, out)
        loss = loss - Normal(out[..., 3], 1.0).log_prob(seen[chosen, :, 0]).mean()
        gradients = torch.autograd.grad(loss, list(self.momenta))
        with torch.no_grad():
            self.loss.copy_(loss)
            for (weight, momentum), gradient in zip(self.momenta.items(), gradients, strict=True):
                weight.sub_(self.lr * momentum.lerp_(gradient, 0.5))

    def state(self):
        return [self.loss, *self.momenta, *self.momenta.values()]


class Twins:
    def __init__(self, **options):
        self.fast, self.plain = Trainer(**options), Trainer(**options)
        self.update = learn.CompiledUpdate(self.fast.update)

    def train(self, sizes=(19,) * 5):
        minibatches = [torch.randperm(ROWS)[:size].to(self.fast.loss.device) for size in sizes]
        start = torch.get_rng_state()
        self.update(minibatches, self.fast.seen, self.fast.actions)
        torch.set_rng_state(start)
        for chosen in minibatches:
            self.plain.update(chosen, self.plain.seen, self.plain.actions)
        self.compare()

    def compare(self):
        torch.testing.assert_close(self.fast.state(), self.plain.state(), atol=1e-5, rtol=1e-5)

    def change(self, edit):
        with torch.no_grad():
            for each in (self.fast, self.plain):
                edit(each)

    @property
    def compiled_steps(self):
        assert self.update.compile_reason is None
        return sum(each.compiled_steps for each in self.update._by_size.values())


@pytest.fixture
def recorded_graph_only(monkeypatch):
    monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_follows_new_weights_and_new_data(device, monkeypatch):
    if kernels.missing_tool(torch.device(device)):
        monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))
    twins = Twins(device=device)
    twins.train()
    twins.change(lambda each: each.net[0].weight.neg_())
    twins.change(lambda each: setattr(each.net[2].bias, "data", each.net[2].bias + 1))
    twins.change(lambda each: setattr(each, "seen", each.seen.flip(0)))
    twins.train([19] * 4)
    assert twins.compiled_steps == 7


def test_changed_numbers_draws_and_other_sizes(recorded_graph_only):
    twins = Twins(extra=lambda trainer, out: (out * torch.randn_like(out)).mean())
    twins.train([19, 19, 19, 7, 7, 7, 19])
    twins.change(lambda each: setattr(each, "lr", 0.01))
    twins.train([19] * 3)
    twins.train(range(1, 6))  # more sizes than are compiled for
    assert twins.compiled_steps == 5


@pytest.mark.parametrize(
    ("spoil", "error"), [(lambda each: each.seen[3].fill_(torch.nan), ValueError), (lambda each: None, IndexError)]
)
def test_an_error_comes_at_its_own_minibatch(recorded_graph_only, spoil, error):
    twins = Twins()
    twins.train()
    twins.change(spoil)
    good = torch.arange(10, 29)
    with pytest.raises(error):
        twins.update([good, good + (-10 if error is ValueError else 20), good], twins.fast.seen, twins.fast.actions)
    twins.plain.update(good, twins.plain.seen, twins.plain.actions)
    twins.compare()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(2 * gradient.numpy())


def counts(trainer, out):
    trainer.calls += 1
    return out.mean() / trainer.calls


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (counts, "calls, which is state on the Python side"),
        (lambda trainer, out: out.mean() * out.mean().item(), ".item()"),
        (lambda trainer, out: Doubled.apply(out).square().mean(), "custom autograd function"),
        (lambda trainer, out: out.mean().backward(retain_graph=True) or 0, "calls backward"),
    ],
)
def test_what_a_graph_cannot_repeat_runs_as_written(recorded_graph_only, extra, words):
    twins = Twins(extra=extra)
    with pytest.warns(UserWarning, match=f"The update goes on uncompiled: .*{re.escape(words)}") as caught:
        twins.train([19] * 6 + [7] * 3)
    assert len(caught) == 1 and not twins.update.compiled


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="must return None"):
        learn.CompiledUpdate(lambda rows: rows.sum())([torch.ones(3)])
    with pytest.raises(TypeError, match="minibatches that are tensors"):
        learn.CompiledUpdate(lambda rows, lr: None)([torch.ones(3)], 0.1)
