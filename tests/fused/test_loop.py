"""The loop in C++, and the reset that it skips."""

import pytest
import torch

import marl_envs as me
from marl_envs.tracing import repeater
from marl_envs.tracing.repeater import Repeater
from tests.fused.parts import Actor, Twins, Walkers, assert_same, collector

pytestmark = pytest.mark.slow


class Drawing(Walkers):
    """Makes each kind of draw that C++ makes, from two generators. One takes more words than a generator holds."""

    def draw(self, scale):
        shape, own = self.place.shape, {"generator": self.rng}
        many = torch.rand(*shape[:-1], 47, dtype=torch.float64, **own).amax(-1, keepdim=True).float()
        whole = torch.randint(-3, 4, shape, **own) + torch.randint(1000, shape, dtype=torch.int32) / 1000
        return (torch.rand(shape) - many + whole) / 32

    def _step(self, tensordict):
        results = super()._step(tensordict)
        if (self.place > 0.99).all(1).any():  # Now and then a step is left to the eager path.
            results["agents", "reward"] += 1
        return results


def test_the_loop_in_c_gives_what_the_loop_in_python_gives(compiler, monkeypatch):
    native = collector(Drawing(), Actor("categorical"), steps=41)
    got = [next(native) for _ in range(3)]
    assert native._fused._current.graph._native is not None
    monkeypatch.setattr(Repeater, "_native_loop", lambda *_: None)
    in_python = collector(Drawing(), Actor("categorical"), steps=41)
    for batch in got:
        assert_same(batch, next(in_python), tolerance=0)
    assert torch.equal(native.env.rng.get_state(), in_python.env.rng.get_state())


class Costly(Walkers):
    """Its reset has an operator that torch runs, and a read through an index that it computes."""

    def __init__(self, batch_size):
        super().__init__(batch_size)
        self.limit, self.speed, self.table = self.limit * 0 + 5, 0.01, torch.linspace(-0.5, 0.5, 40)

    def _reset(self, tensordict):
        self.home = self.table[(self.place.kthvalue(2, 1, keepdim=True).values.abs() * 390).long() % 40]
        return super()._reset(tensordict)


@pytest.mark.parametrize("envs", [1, 19])
def test_a_reset_is_computed_only_on_steps_where_something_ends(envs, compiler):
    twins = Twins(lambda: Costly((envs,)), steps=20)
    twins.compare(2)
    twins.fused._fused._until_audit = float("inf")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        batch = next(twins.fused)
    assert_same(batch, next(twins.plain))
    twins.assert_fused()
    assert sum(event.name == "aten::kthvalue" and not event.cpu_parent for event in profile.events()) == 4


class Wide(Drawing):
    """Its observation is large enough to be copied into a row in one piece."""

    def __init__(self):
        super().__init__((19,))
        self.observation_spec["agents", "observation"] = me.Unbounded((19, 3, 300))

    def observe(self):
        return {("agents", "observation"): self.place + self.clock[..., None] * torch.arange(300) / 512}


@pytest.mark.parametrize("most_steps", [1, 3])
def test_short_runs_of_wide_rows_follow_on_from_each_other(most_steps, compiler, monkeypatch):
    monkeypatch.setitem(repeater._MOST_ROWS, "cpu", (2**24, most_steps))
    twins = Twins(Wide, lambda: Actor(inputs=300), steps=20)
    twins.compare(3)
    twins.assert_fused(eager_steps=30)
    graph = twins.fused._fused._current.graph
    assert graph.max_steps == most_steps and graph.recurrence.repeated
