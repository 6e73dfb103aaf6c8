"""Errors come as in a plain collector, and what cannot be compiled runs plainly, with one warning."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import marl_envs as me
from tests.fused.parts import ACTION, OBSERVATION, Actor, Twins, Walkers, assert_same, collector

CALLS = {"count": 0}


def error_of(each):
    with pytest.raises(Exception) as caught:
        for _ in range(20):
            next(each)
    return caught.type, str(caught.value), each.frames, each._time


class Spoilt(Walkers):
    def _step(self, tensordict):
        results = super()._step(tensordict)
        rare = torch.rand(self.place.shape, generator=self.rng, device=self.device) < 0.004
        results["agents", "reward"] = results["agents", "reward"].masked_fill(rare, torch.nan)
        return results


def test_a_nan_that_depends_on_a_draw_is_reported_at_its_step():
    twins = Twins(Spoilt)
    kind, message, frames, time = error_of(twins.fused)
    assert (kind, message, frames, time) == error_of(twins.plain)
    assert "is NaN in env" in message and frames + time > 2 and twins.fused.compiled


@pytest.mark.parametrize("clock", [1, 6])
def test_a_bad_action_is_refused_at_its_step_and_play_can_go_on(clock):
    def make():
        def policy(td):
            td[ACTION] = torch.where(td[OBSERVATION][..., 1] == clock / 8, policy.bad, 1)

        policy.bad = torch.tensor(7)
        return policy

    twins = Twins(make_policy=make)
    error = error_of(twins.fused)
    assert error == error_of(twins.plain) and "out of range" in error[1] and error[3] == clock
    twins.change(lambda each: each.policy.bad.fill_(0))
    twins.compare()
    twins.assert_fused(eager_steps=2)


def test_weights_that_have_become_nan():
    twins = Twins(make_policy=partial(Actor, "categorical"))
    twins.compare(1)
    twins.change(lambda each: each.policy.head.bias.data.fill_(torch.nan))
    assert error_of(twins.fused) == error_of(twins.plain)


class Odd(Actor):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.log = kind, 0, []
        self.norm = nn.BatchNorm1d(3)
        CALLS[id(self)] = 0

    def forward(self, td):
        td["agents", "extra"] = torch.zeros(5, 3) + getattr(Odd, "_" + self.kind)(self, td[OBSERVATION])
        return super().forward(td)

    def _counter(self, seen):
        self.calls += 1
        return self.calls

    def _global(self, seen):
        CALLS[id(self)] += 1
        return CALLS[id(self)]

    def _log(self, seen):
        self.log.append(seen)
        return len(self.log)

    def _item(self, seen):
        return seen.sum().item()

    def _numpy(self, seen):
        return np.random.rand()

    def _python(self, seen):
        return random.random()

    def _branch(self, seen):
        return 1.0 if seen[0, 0, 1] * 8 % 2 == 0 and seen[1, 0, 1] > 0.2 else 2.0

    def _batch_norm(self, seen):
        return self.norm(seen)[..., 0] + self.norm.running_mean


@pytest.mark.parametrize(
    "kind, words",
    [
        ("counter", "changes policy.calls"),
        ("global", "changes"),
        ("log", "changes policy.log"),
        ("item", ".item()"),
        ("numpy", "NumPy's random generator"),
        ("python", "random"),
        ("branch", "branches on a tensor's value"),
        ("batch_norm", "batch_norm"),
    ],
)
def test_a_policy_that_cannot_be_compiled(kind, words):
    twins = Twins(make_policy=partial(Odd, kind), steps=120 if kind == "branch" else 4)
    twins.compare()
    twins.assert_fell_back(words, "test_fallbacks.py:")


@pytest.mark.parametrize("kind", ["count", "data loader"])
def test_an_iterator_is_not_used_up_by_a_trial(kind):
    def make():
        loader = torch.utils.data.DataLoader(range(99), None, generator=torch.Generator())
        numbers = itertools.count() if kind == "count" else iter(loader)
        return lambda td: td.set(ACTION, torch.full((5, 3), next(numbers) % 3))

    twins = Twins(make_policy=make)
    twins.compare()
    twins.assert_fell_back("numbers", "cannot be watched")


class InNumpy(Walkers):
    def _step(self, tensordict):
        self.clock.numpy()[0] += 1
        return super()._step(tensordict)


class SharesMemory(Walkers):
    def __init__(self):
        super().__init__()
        self.first = self.place[:, 0]

    def _step(self, tensordict):
        return super()._step(tensordict) | {"truncated": self.first > 0}


@pytest.mark.parametrize(
    "make, words",
    [
        (InNumpy, "hands a tensor to NumPy"),
        (SharesMemory, "shares its memory"),
        (lambda: me.SerialEnv(2, Walkers), "SerialEnv"),
    ],
)
def test_an_env_that_cannot_be_compiled(make, words):
    twins = Twins(make)
    twins.compare()
    twins.assert_fell_back(words)


def test_an_env_without_saving_hooks():
    class Unsaved(Walkers):
        def _state_dict(self):
            raise NotImplementedError("no state")

    twins = Twins(Unsaved)
    twins.compare()
    twins.assert_fell_back("no state")


def test_a_collector_that_was_not_asked_to_compile_says_so():
    plain = collector(Walkers(), Actor(), compile=False)
    assert (plain.compiled, plain.compile_reason) == (False, "compile=True was not passed")


def test_no_compiler(compiler, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    twins = Twins()
    twins.compare(1)
    twins.assert_fell_back("no C++ compiler")


def test_wrong_compiled_code_is_refused(monkeypatch):
    def faulty(module, examples, batch):
        return lambda inputs: [each + 0.01 if each.is_floating_point() else each for each in module.forward(*inputs)]

    monkeypatch.setattr("marl_envs.collectors.fused.FusedRollout.backend", staticmethod(faulty))
    twins = Twins()
    twins.compare()
    twins.assert_fell_back("gave other results")


def test_an_interrupted_stretch_leaves_no_mark(monkeypatch):
    twins = Twins()
    twins.compare(1)
    write = type(twins.fused._buffer).write_steps

    def interrupted(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(twins.fused._buffer), "write_steps", interrupted)
        next(twins.fused)
    assert_same(next(twins.fused), next(twins.plain))
