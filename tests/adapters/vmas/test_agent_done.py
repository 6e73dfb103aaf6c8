"""A scenario's `agent_done` terminates one agent until its env resets."""

import pytest
import torch
from vmas.simulator.core import Agent, World

import marl_envs as me
from marl_envs.collectors.fused import FusedRollout
from marl_envs.tracing import kernels
from marl_envs_adapters import VmasEnv
from marl_envs_adapters.vmas.compiled import CompiledStep
from tests.adapters.vmas.scenarios import Clock, advance, make, reset_some
from tests.scripted import assert_same

pytestmark = pytest.mark.filterwarnings("error")


class Duel(Clock):
    """`agent_1` is hit on the second step, and on that step alone. Each agent sees the size of its own action."""

    def make_world(self, batch_dim, device, choices=3, last_choices=None, noise=0.0):
        world = World(batch_dim, device, dim_c=2)
        for i, count in enumerate([choices, last_choices or choices]):
            world.add_agent(Agent(f"agent_{i}", silent=False, discrete_action_nvec=[count] * 2, u_noise=noise))
        self.radius = 1.0
        self.prepare(batch_dim)
        return world

    def observation(self, agent):
        if agent.action.u is None:
            return torch.zeros(self.world.batch_dim, 1)
        return torch.cat([agent.action.u, agent.action.c], 1).abs().sum(1, keepdim=True)

    def agent_done(self, agent):
        return (self.age == 2) & (agent.name == "agent_1")


def assert_eliminated(batch):
    """Check the first six steps of envs 2 and 3, whose episodes take three and four steps."""
    mask = torch.tensor([[1, 1, 0, 1, 1, 0], [1, 1, 0, 0, 1, 1]]).bool()
    batch = batch[2:4, :6]
    after = batch["next", "agents"]
    assert batch["agents", "mask"][..., 0].all() and torch.equal(batch["agents", "mask"][..., 1], mask)
    assert after["terminated"][..., 1, 0].tolist() == [[0, 1, 1, 0, 1, 1], [0, 1, 1, 1, 0, 1]]
    assert torch.equal(after["observation"][..., 1, 0] != 0, mask)
    assert (after["reward"] == 1).all() and not after["truncated"].any()


ACTIONS = {
    "continuous": {},
    "noisy": {"noise": 0.1},
    "discrete": {"continuous_actions": False},
    "no choice is a zero": {"continuous_actions": False, "choices": 2},
    "multi-discrete": {"multidiscrete_actions": True},
    "padded": {"continuous_actions": False, "choices": 9, "last_choices": 2, "pad": True},
    "unchecked": {"run_type_checks": False, "fast_resets": False},
}


@pytest.mark.parametrize("options", ACTIONS)
def test_an_eliminated_agent_is_masked_idle_and_still_paid(options):
    env = make(Duel, **ACTIONS[options])
    assert_eliminated(env.rollout(6, break_when_any_done=False))
    me.check_env_specs(env, steps=4)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["continuous", "padded"])
@pytest.mark.parametrize("compiled", ["env", "collector"])
def test_it_compiles(compiled, options, monkeypatch):
    for driver in (CompiledStep, FusedRollout):
        monkeypatch.setattr(driver, "backend", staticmethod(kernels.uncompiled))
    env = VmasEnv(Duel, 4, seed=0, compile=compiled == "env", **ACTIONS[options])
    collector = me.Collector(env, None, frames_per_batch=4 * 12, compile=compiled == "collector")
    for _ in range(2):
        assert_eliminated(next(collector))
    assert env._compiled.compiled_steps > 12 if compiled == "env" else collector._fused.steps > 12


def test_a_checkpoint_keeps_it():
    env, other = make(Duel), make(Duel)
    env.rollout(3, break_when_any_done=False)
    reset_some(env, 0, 1, 2)
    other.load_state_dict(env.state_dict())
    results = advance(other)
    assert_same(results, advance(env))
    assert results["agents", "observation"][3, 1] == 0


def test_it_takes_effect_between_skipped_frames():
    results = advance(make(Duel, 5, frame_skip=3))[4]
    assert results["agents", "terminated"].flatten().tolist() == [False, True]
    assert results["agents", "observation"][1] == 0 and (results["agents", "reward"] == 3).all()


@pytest.mark.parametrize("frame_skip", [1, 4])
def test_the_env_ends_with_its_last_agent(frame_skip):
    class Both(Duel):
        def agent_done(self, agent):
            return self.age == 1 + int(agent.name[-1])

        def done(self):
            return self.age < 0

    after = make(Both, frame_skip=frame_skip).rollout(9)["next"]
    assert after["terminated"][:, -1].all() and (after["agents", "reward"].sum(1) == 2).all()


@pytest.mark.parametrize("result", [True, torch.zeros(3, dtype=torch.bool)])
def test_anything_but_a_flag_for_each_env_is_refused(result):
    with pytest.raises(ValueError, match=r"agent_done\(\) gave .* must give a tensor of shape \[4\]"):
        make(type("Wrong", (Duel,), {"agent_done": lambda self, agent: result}))
