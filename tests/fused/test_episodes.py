"""`episodes_per_batch` in the compiled collector."""

from functools import partial

import pytest
import torch

import marl_envs as me
from marl_envs_adapters import VmasEnv
from tests.fused.parts import Actor, Walkers, assert_same


class Counting(Walkers):
    """Its starts depend on how many steps and resets it has had, so one too many would show in the next batch."""

    def __init__(self, batch_size=(5,)):
        super().__init__(batch_size)
        self.calls = torch.zeros(())

    def _step(self, tensordict):
        self.calls += 1
        return super()._step(tensordict)

    def _reset(self, tensordict):
        self.calls += 1
        self.home = self.home * 0 + self.calls % 7 / 16
        return super()._reset(tensordict)


class ResetsInPython(Walkers):
    def _reset(self, tensordict):
        tensordict["_reset"].tolist()
        return super()._reset(tensordict)


def transformed():
    return me.TransformedEnv(Walkers(), me.RewardSum(), me.StepCounter(6), me.ObservationNorm())


def whole(env, policy, compile=True, seed=0, **options):
    return me.Collector(env, policy, **{"episodes_per_batch": 7} | options, seed=seed, compile=compile)


CASES = {
    "fewer_than_envs": (Counting, Actor, {"episodes_per_batch": 3}),
    "longer_than_the_buffer": (Counting, Actor, {"episodes_per_batch": 52, "pad_to": 8}),
    "memory_after_random_play": (Walkers, partial(Actor, cell="GRUCell"), {"init_random_frames": 1}),
    "two_batch_axes": (partial(Counting, (2, 3)), Actor, {}),
    "transforms": (transformed, Actor, {}),
    "eager_resets": (ResetsInPython, Actor, {}),
}


def check_against_plain(make_env, make_policy, options):
    fused, plain = (whole(make_env(), make_policy(), compile, **options) for compile in (True, False))
    for _ in range(3):
        before, batch = fused._fused.steps, next(fused)
        assert_same(batch, next(plain))
    assert fused.compiled, fused.compile_reason
    assert fused._fused.steps - before >= batch["collector", "mask"].sum(1).max()


@pytest.mark.parametrize("case", CASES)
def test_whole_episodes_are_the_plain_ones(case):
    check_against_plain(*CASES[case])


@pytest.mark.slow
def test_whole_episodes_in_generated_code(compiler):
    check_against_plain(*CASES["longer_than_the_buffer"])


@pytest.mark.slow
def test_whole_episodes_in_a_worker(compiler):
    with me.MultiSyncCollector([Counting], Actor(), episodes_per_batch=7, seed=0, compile=True) as workers:
        plain = whole(Counting(), Actor(), compile=False)
        for _ in range(2):
            assert_same(next(workers).exclude("collector"), next(plain).exclude("collector"))


@pytest.mark.parametrize("limit", ["pad_to", "max_steps"])
def test_an_overlong_episode_gets_the_plain_error(limit):
    with pytest.raises(RuntimeError, match=f"has not ended after {limit}=6 steps") as plain:
        next(whole(Walkers(), Actor(), compile=False, **{limit: 6}))
    with pytest.raises(RuntimeError) as fused:
        next(whole(Walkers(), Actor(), **{limit: 6}))
    assert str(fused.value) == str(plain.value)


@pytest.mark.parametrize("vmas", [False, True])
def test_whole_episodes_repeat_under_a_seed_and_resume_exactly(vmas):
    def make(seed):
        if vmas:
            return whole(VmasEnv("simple", num_envs=3, max_steps=4), Actor("tanh_normal", 4, 2), seed=seed)
        return whole(Walkers(noise=0.1, scatter=0.1), Actor("categorical"), seed=seed)

    first, resumed = make(0), make(1)
    assert_same(next(first), next(make(0)), tolerance=0)
    resumed.load_state_dict(first.state_dict())
    for _ in range(2):
        assert_same(next(resumed), next(first), tolerance=0)
    assert first.compiled and resumed._fused.steps >= 8
