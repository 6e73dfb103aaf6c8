"""A compiled update takes `backward()`, clipping and `torch.optim`, and ends where the plain one does."""

import copy
import random
import re

import pytest
import torch
from torch import nn, optim

from marl_envs import learn
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction


@pytest.fixture(autouse=True)
def recorded_graph_only(request, monkeypatch):
    device = torch.device(request.getfixturevalue("device") if "device" in request.fixturenames else "meta")
    if kernels.missing_tool(device):  # Only the tests that name a device wait for a compiler.
        monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))


def random_optimizer(kind, weights, pick):
    options = {"weight_decay": pick([0, 0.1]), "maximize": pick([False, False, True])}
    options |= pick([{}, {"foreach": True}, {"foreach": False}, {} if kind is optim.RMSprop else {"fused": True}])
    if kind is optim.SGD:
        options |= pick([{}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.5, "nesterov": True}])
    elif kind is optim.RMSprop:
        options |= {"momentum": pick([0, 0.5]), "centered": pick([False, True]), "alpha": 0.9, "eps": 1e-3}
    else:
        options |= {"amsgrad": pick([False, True]), "betas": pick([(0.9, 0.999), (0.0, 0.5)]), "eps": 1e-4}
    groups = pick([weights, [{"params": weights[:1], "lr": 0.003, "weight_decay": 0.3}, {"params": weights[1:]}]])
    return kind(groups, lr=0.01, **options)


class Trainer:
    """One of the ways in which people write an update, chosen by `seed`. The layer `idle` gets no gradient."""

    def __init__(self, seed=0, kind=optim.Adam, device="cpu", extra=None):
        torch.manual_seed(seed)
        pick = random.Random(f"{seed}{kind.__name__}").choice
        self.net = nn.ModuleDict({"body": nn.Linear(5, 8), "idle": nn.Linear(2, 2), "head": nn.Linear(8, 1)}).to(device)
        self.data, weights = torch.randn(30, 6).to(device), list(self.net.parameters())
        parts = pick([[weights], [weights[:2], weights[2:]]])
        self.optimizers = [random_optimizer(kind, part, pick) for part in parts]
        self.schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.7) for each in self.optimizers]
        self.zero_first, self.to_none, self.noise = (pick([False, True]) for _ in range(3))
        self.clip, self.foreach = pick(["norm", "max", "value", None]), pick([None, False, True])
        self.report, self.extra = pick(["loss", "dict", None]), extra
        self.compiled = learn.CompiledUpdate(self.update)

    def update(self, chosen, data):
        rows = data[chosen] + torch.randn_like(data[chosen]) if self.noise else data[chosen]
        error = self.net["head"](self.net["body"](rows[:, 1:]).tanh()) - rows[:, :1]
        for optimizer in self.optimizers if self.zero_first else ():
            optimizer.zero_grad(set_to_none=self.to_none)
        (loss := error.square().mean()).backward(retain_graph=True)
        error.mean().backward()
        norm = 0
        if self.clip == "value":
            nn.utils.clip_grad_value_(self.net.parameters(), 0.1, foreach=self.foreach)
        elif self.clip:
            order = 2 if self.clip == "norm" else torch.inf
            norm = nn.utils.clip_grad_norm_(self.net.parameters(), 0.5, order, foreach=self.foreach)
        if self.extra:
            self.extra(self, loss)
        for optimizer in self.optimizers:
            optimizer.step()
        if not self.zero_first:
            self.net.zero_grad(set_to_none=self.to_none)
        return {"loss": loss, "dict": {"loss": loss, "norm": norm, "rows": len(chosen)}, None: None}[self.report]

    def train(self, seed, compile=True):
        """Return what the updates returned, and a draw from after them."""
        torch.manual_seed(seed)
        chosen = torch.randperm(30)[:21].to(self.data.device).chunk(3)
        returned = self.compiled(chosen, self.data) if compile else [self.update(each, self.data) for each in chosen]
        for scheduler in self.schedulers:
            scheduler.step()
        as_dicts = [each if isinstance(each, dict) else {} if each is None else {"": each} for each in returned]
        numbers = [{name: torch.as_tensor(value).item() for name, value in each.items()} for each in as_dicts]
        return numbers, torch.rand(2, device=self.data.device)

    def parts(self):
        return [self.net, *self.optimizers, *self.schedulers]

    def load(self, other):
        for own, theirs in zip(self.parts(), other.parts(), strict=True):
            own.load_state_dict(copy.deepcopy(theirs.state_dict()))

    def state(self):
        gradients = {name: each.grad for name, each in self.net.named_parameters() if each.grad is not None}
        return self.net.state_dict(), [each.state_dict()["state"] for each in self.optimizers], gradients

    @property
    def graph(self):
        (graph,) = self.compiled._by_size.values()
        return graph


def assert_alike(fast, plain, seed, compiles=True):
    torch.testing.assert_close(fast.train(seed), plain.train(seed, compile=False), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(fast.state(), plain.state(), atol=2e-5, rtol=1e-4)
    assert fast.compiled.compiled or not compiles, fast.compiled.compile_reason
    for ours, theirs in zip(fast.optimizers, plain.optimizers, strict=True):
        assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.RMSprop, optim.SGD])
@pytest.mark.parametrize("seed", range(5))
def test_an_ordinary_update_is_the_plain_one(kind, seed):
    fast, plain = Trainer(seed, kind), Trainer(seed, kind)
    assert_alike(fast, plain, 0)
    graphs = len(fast.graph._graphs)
    for batch in (1, 2):
        assert_alike(fast, plain, batch)
    assert fast.graph.compiled_steps >= 8 and len(fast.graph._graphs) == graphs


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("kind", "seed"), [(optim.AdamW, 1), (optim.RMSprop, 2)])
def test_a_checkpoint_loads_both_ways_and_resumes_exactly(kind, seed, device):
    alone, plain, resumed = (Trainer(seed, kind, device) for _ in range(3))
    assert_alike(alone, plain, 0)
    resumed.load(alone)
    torch.testing.assert_close(resumed.train(1), alone.train(1), atol=0, rtol=0)
    torch.testing.assert_close(resumed.state(), alone.state(), atol=0, rtol=0)
    assert resumed.graph.compiled_steps == 3
    plain.train(1, compile=False)
    alone.load(plain)
    assert_alike(alone, plain, 2)
    plain.load(alone)
    assert_alike(alone, plain, 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda each: setattr(each, "optimizers", [optim.Adam(each.net["body"].parameters(), torch.tensor(0.01))]),
        lambda each: each.optimizers[0].param_groups[0].update(betas=(0.5, 0.9), weight_decay=0.2),
        lambda each: each.optimizers[0].param_groups[0].update(maximize=True),
        lambda each: each.optimizers[0].state.clear(),
        lambda each: each.net["body"].bias.requires_grad_(False),
        lambda each: each.net.zero_grad(),
        lambda each: each.net["idle"].bias.sum().backward(),
    ],
)
def test_a_change_between_calls_is_followed(change):
    fast, plain = Trainer(), Trainer()
    assert_alike(fast, plain, 0)
    for each in (fast, plain):
        change(each)
    assert_alike(fast, plain, 1)
    assert_alike(fast, plain, 2)


def test_a_trace_repeats_no_draw_and_no_change():
    def update(rows):
        state["total"] = state["total"] + torch.rand((), generator=generator) + torch.rand(()) * rows.sum()
        return state["total"]

    ends = []
    for run in (fast := learn.CompiledUpdate(update), lambda minibatches: list(map(update, minibatches))):
        state, generator = {"total": torch.zeros(())}, torch.Generator().manual_seed(0)
        torch.manual_seed(0)
        ends.append((run([torch.ones(2)] * 3), generator.get_state(), torch.get_rng_state()))
    torch.testing.assert_close(*ends)
    assert fast._by_size[2].compiled_steps == 3


def item(rows):
    return rows.sum().item()


def items(rows):
    return {"sum": rows.sum().item(), "first": rows[:1].item(), "positive": (rows > 0).sum().item()}


@pytest.mark.parametrize(
    ("update", "compiles"),
    [
        (item, True),
        (items, True),
        (lambda rows: items(rows * 2), True),
        (lambda rows: {"twice": item(rows * 2)}, True),
        (lambda rows: items(rows)["sum"] + 1, False),
        (lambda rows: round(rows.sum().item(), 1), False),
        (lambda rows: {"a": max(rows.sum().item(), 0.0), "b": 1}, False),
        (lambda rows: round(item(rows)), False),
    ],
)
@pytest.mark.filterwarnings(r"ignore:.*as \.item")
def test_a_number_may_be_read_in_order_to_return_it(update, compiles):
    fast, minibatches = learn.CompiledUpdate(update), torch.arange(4.0, -4, -1).chunk(4)
    assert fast(minibatches) == list(map(update, minibatches)) and fast.compiled == compiles


class Lion(optim.SGD):
    pass


def replace(kind, **options):
    return lambda each: vars(each).update(optimizers=[kind(each.net.parameters(), 0.01, **options)], schedulers=[])


def with_extra(extra):
    return lambda each: setattr(each, "extra", extra)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (replace(optim.Adagrad), "uses Adagrad"),
        (replace(Lion), "uses Lion"),
        (lambda each: each.optimizers[0].register_step_post_hook(lambda *_: None), "optimiser that has a hook"),
        (
            lambda each: each.net["head"].bias.register_post_accumulate_grad_hook(lambda x: x.grad.neg_() is x or None),
            "hook",
        ),
        (with_extra(lambda each, loss: each.optimizers[0].step(lambda: loss)), "a closure"),
        (with_extra(lambda each, loss: each.schedulers[0].step()), "changes a learning rate"),
        (with_extra(lambda each, loss: each.optimizers[0].param_groups[0]["lr"]), "param_groups"),
        (with_extra(lambda each, loss: loss.item()), ".item()"),
    ],
)
@pytest.mark.parametrize("batches_before", [0, 1])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
def test_what_is_not_supported_runs_as_written_and_is_named(change, words, batches_before):
    fast, plain = Trainer(), Trainer()
    for batch in range(batches_before):
        assert_alike(fast, plain, batch)
    for each in (fast, plain):
        change(each)
    with pytest.warns(UserWarning, match=f"goes on uncompiled: .*{re.escape(words)}"):
        for batch in range(3):
            assert_alike(fast, plain, batch, compiles=False)
