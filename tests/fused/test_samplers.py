"""Distributions that torch samples by rejection compile, and draw the plain collector's very numbers."""

import pytest
import torch
from torch.distributions import Beta, Gamma

from tests.adapters.vmas.compiled.test_right_or_eager import chase
from tests.adapters.vmas.compiled.twins import Twins as VmasTwins
from tests.fused.parts import ACTION, OBSERVATION, Actor, Twins, Walkers


class BetaActor(Actor):
    def forward(self, td):
        out = self.head(self.body(td[OBSERVATION])).exp()
        noise = torch.randn_like(out[..., :1])
        law = Beta(out[..., :1], out[..., 1:2])
        sample = law.sample()
        td[ACTION], td["agents", "log_prob"] = 2 * sample - 1, law.log_prob(sample.clamp(0.01, 0.99))
        td["agents", "extra"] = Gamma(out[..., 2:], 1.0).sample() + noise
        return td


class Arrivals(Walkers):
    def _step(self, tensordict):
        results = super()._step(tensordict)
        results["agents", "reward"] = torch.poisson(self.clock[..., None].expand(-1, 3, 1), generator=self.rng)
        if self.clock[0] + self.clock[1] == 7:  # The graph leaves such a step to the eager one.
            results["agents", "reward"] += 1
        return results


def compare_draws():
    twins = Twins(lambda: Arrivals(continuous=True), BetaActor)
    twins.compare(3, tolerance=1e-4)
    twins.assert_fused(eager_steps=8)
    assert twins.eager_steps > 1


def test_in_a_collector():
    compare_draws()


@pytest.mark.slow
def test_in_generated_code(compiler):
    compare_draws()


def test_in_a_scenario():
    twins = VmasTwins(chase(lambda self, agent, distance: torch.poisson(distance * 5)))
    twins.step(6)
    assert (twins.fast.reason, twins.fast.compiled_steps) == (None, 4)
