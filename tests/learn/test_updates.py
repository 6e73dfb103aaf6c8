"""A compiled update changes the weights as the function that it was given does, or falls back and says why."""

import copy
import pickle
import re
import typing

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

    def __init__(self, extra=None, device="cpu"):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 4)).to(device)
        self.momenta = {weight: torch.zeros_like(weight) for weight in self.net.parameters()}
        self.seen, self.actions = torch.randn(ROWS, 3, 5).to(device), torch.randint(3, (ROWS, 3)).to(device)
        self.loss, self.lr, self.extra, self.calls = torch.zeros((), device=device), 0.1, extra, 0

    def update(self, chosen, seen, actions):
        out = self.net(seen[chosen])
        law = Categorical(logits=out[..., :3], validate_args=True)
        loss = -(law.log_prob(actions[chosen]) + 0.1 * law.entropy()).mean()
        loss = loss + self.extra(self, out) if self.extra else loss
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
    assert twins.compiled_steps == 9


def test_code_that_builds_a_type_as_it_runs(recorded_graph_only):
    """torch 2.11's `autograd.grad` does so, and that runs code of typing_extensions which looks at the stack."""
    twins = Twins(extra=lambda trainer, out: typing.cast(typing.ClassVar[Trainer], out).mean())
    twins.train()
    assert twins.compiled_steps == 5


def test_changed_numbers_draws_and_other_sizes(recorded_graph_only):
    twins = Twins(extra=lambda trainer, out: (out * torch.randn_like(out)).mean())
    twins.train([19, 19, 19, 7, 7, 7, 19])
    twins.change(lambda each: setattr(each, "lr", 0.01))
    twins.train([19] * 3)
    assert twins.compiled_steps == 10
    with pytest.warns(UserWarning, match="more than 4 sizes"):
        twins.train(range(1, 6))
    assert not twins.update.compiled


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


def test_a_network_that_is_cast_in_place():
    """The parameters stay the same objects, on half as much memory."""

    def update(rows):
        net.weight.data.add_(rows.sum() * net.bias[:, None])

    net = nn.Linear(3, 2).double()
    fast, expected = learn.CompiledUpdate(update), net.weight + 12 * net.bias[:, None]
    fast([torch.ones(2)] * 3)
    net.float()
    fast([torch.ones(2)] * 3)
    torch.testing.assert_close(net.weight, expected.float())
    assert fast.compiled


def accumulate(rows, total, other):
    total.add_(rows.sum())
    total.add_(other)


def accumulate_and_draw(rows, total, other):
    accumulate(rows + (torch.rand(()) > 2), total, other)


@pytest.mark.parametrize("update", [accumulate, accumulate_and_draw])
@pytest.mark.parametrize(
    "arguments",
    [
        lambda x: ([x[0], x[1]], x[2:, 0], x[2:, 1].clone()),
        lambda x: ([x[0], x[1]], x[2], x[2]),
        lambda x: ([x[0], x[2], x[2]], x[2], x[3]),
    ],
    ids=["not contiguous", "twice", "a later minibatch"],
)
def test_arguments_that_it_writes_to(recorded_graph_only, update, arguments):
    fast, (got, expected) = learn.CompiledUpdate(update), torch.arange(8.0).view(4, 2).repeat(2, 1, 1)
    fast([torch.ones(2)] * 3, torch.ones(2), torch.ones(2))
    fast(*arguments(got))
    minibatches, *others = arguments(expected)
    for rows in minibatches:
        update(rows, *others)
    assert torch.equal(got, expected) and fast.compiled


def test_an_argument_that_needs_gradients(recorded_graph_only):
    def update(rows, weight):
        weight.data.sub_(*torch.autograd.grad(net(rows).sum(), weight))

    net = nn.Linear(3, 2)
    expected = net.weight - 4
    with pytest.warns(UserWarning, match="one of its arguments needs gradients"):
        learn.CompiledUpdate(update)([torch.ones(3)] * 4, net.weight)
    torch.testing.assert_close(net.weight, expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda twins: pickle.loads(pickle.dumps(twins))])
def test_a_copy_trains_its_own_weights(recorded_graph_only, duplicate):
    twins = Twins()
    twins.train()
    (other := duplicate(twins)).train()
    twins.compare()
    assert other.compiled_steps == 10


def test_ctrl_c_keeps_the_minibatches_that_are_done(recorded_graph_only, monkeypatch):
    twins, runs, run = Twins(), iter([False, False, False, True]), kernels.Linked.__call__
    twins.train()

    def interrupted(*args):
        if next(runs):
            raise KeyboardInterrupt
        return run(*args)

    monkeypatch.setattr(kernels.Linked, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        twins.update([torch.arange(19)] * 5, twins.fast.seen, twins.fast.actions)
    for _ in range(3):
        twins.plain.update(torch.arange(19), twins.plain.seen, twins.plain.actions)
    twins.compare()


def test_a_hook_that_comes_late(recorded_graph_only):
    twins = Twins()
    twins.train()
    twins.change(lambda each: each.net[0].weight.register_hook(torch.neg))
    with pytest.warns(UserWarning, match="a hook on its gradient"):
        twins.train()


def attention(trainer, out):
    return nn.functional.scaled_dot_product_attention(*[out[:, None]] * 3).square().mean()


def test_attention(recorded_graph_only):
    twins = Twins(extra=attention)
    twins.train()
    assert twins.compiled_steps == 5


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
        (lambda trainer, out: out.sum().backward(inputs=[out], retain_graph=True) or 0, "calls backward"),
        (lambda trainer, out: (out.bfloat16() @ out.bfloat16().mT).tanh().mean(), "runs a network in torch.bfloat16"),
    ],
)
def test_what_a_graph_cannot_repeat_runs_as_written(recorded_graph_only, extra, words):
    twins = Twins(extra=extra)
    with pytest.warns(UserWarning, match=f"The update goes on uncompiled: .*{re.escape(words)}") as caught:
        twins.train([19] * 6 + [7] * 3)
    assert len(caught) == 1 and not twins.update.compiled


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="must return None"):
        learn.CompiledUpdate(lambda rows: [rows.sum()])([torch.ones(3)])
    with pytest.raises(TypeError, match="minibatches that are tensors"):
        learn.CompiledUpdate(lambda rows, lr: None)([torch.ones(3)], 0.1)
