"""Really compiled, through the public env. These also fail if the private API of torch that we use moves."""

import copy
import cProfile
import itertools
import logging
import random
import sys
import warnings

import numpy as np
import pytest
import torch
import vmas
from vmas.simulator.core import World

import marl_envs as me
from benchmarks.vmas_precheck import without_precheck
from marl_envs.tracing import kernels
from marl_envs_adapters import VmasEnv
from marl_envs_adapters.vmas.compiled import CompiledStep
from tests.adapters.vmas.compiled.scenarios import Chase, chase
from tests.adapters.vmas.compiled.twins import TracedStep, Twins

pytestmark = pytest.mark.filterwarnings("error:VMAS goes on")


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(CompiledStep, "backend", staticmethod(kernels.uncompiled))


def pair(scenario="transport", **options):
    options = {"num_envs": 19, "max_steps": 30, "seed": 0, "n_agents": 2} | options
    return (me.make(f"vmas:{scenario}", compile=compile, **options) for compile in (True, False))


def assert_steps_agree(fast, plain, steps):
    td = fast.reset()
    fast.unwrapped.steps.copy_(torch.arange(19))
    for _ in range(steps):
        plain.load_state_dict(fast.state_dict())
        with without_precheck(plain.unwrapped):
            expected = plain.step(fast.rand_action(td).clone())
        got, td = fast.step_and_maybe_reset(td)
        torch.testing.assert_close(got["next"].to_dict(), expected["next"].to_dict(), atol=1e-4, rtol=0)


def test_a_compiled_env_agrees_with_the_eager_one_and_disturbs_nothing(caplog, monkeypatch):
    fast, plain = pair()
    engine = dict(vars(World))
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    with caplog.at_level(logging.WARNING, "marl_envs.vmas"):
        assert_steps_agree(fast, plain, 35)
    assert (fast.compiled, plain.compiled) == (True, False)
    assert fast._compiled.compiled_steps >= 33
    ours = [record.getMessage()[:23] for record in caplog.records if record.name == "marl_envs.vmas"]
    assert ours == ["Compiling the VMAS step"]
    assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()) == generators
    assert dict(vars(World)) == engine
    assert "collides" not in vars(fast.unwrapped.world)
    assert sys.getprofile() is None

    (built,) = fast._compiled._library._built.values()
    assert built.kernel.source.calls == ["run_0"]  # No operator is left to torch.

    # With no compiler left, a second env can only load the step from the disk.
    monkeypatch.setattr("subprocess.run", None)
    again, _ = pair()
    assert_steps_agree(again, plain, 5)
    me.check_env_specs(again)
    assert again.compiled


def test_compiled_code_takes_draws_branches_fallbacks_and_changed_numbers():
    class Busy(Chase):
        def bonus(self, agent, distance):
            noise = torch.rand_like(distance) + torch.cdist(agent.state.pos, self.goal.state.pos).sum(1)
            return noise + 5 if (self.clock == 6).any() else noise

    class Lifted(CompiledStep):
        """Runs the first graph as it is, so that only the one with `scale` as an input is compiled."""

        def backend(self, *arguments):
            return (kernels.compiled if self._compiles else kernels.uncompiled)(*arguments)

    twins = Twins(Busy, kind=Lifted, continuous_actions=False)
    for scale in (1.0, 2.0, 3.0):
        twins.change(lambda sim, scale=scale: setattr(sim.scenario, "scale", scale))
        twins.step(4)
    assert (twins.fast.reason, twins.fast._compiles, twins.fast.compiled_steps) == (None, 2, 9)


def test_a_repeated_substep_is_compiled_once(monkeypatch):
    monkeypatch.setattr(kernels, "_SPLIT_FROM", 400)
    twins = Twins("kinematic_bicycle")
    twins.step(3)
    (program,) = twins.fast._graphs.values()
    assert len(program.parts) == 2 * twins.sims[0].world._substeps + 1
    assert len({part.form for part in program.parts}) == 5


def test_a_saved_or_copied_env_goes_on_compiled(traced):
    fast, _ = pair(frame_skip=2)
    td = fast.reset()
    for _ in range(4):
        td = fast.step_and_maybe_reset(fast.rand_action(td))[1]
    saved, twin = fast.state_dict(), copy.deepcopy(fast)
    expected = fast.rollout(20, auto_reset=False, tensordict=td.clone(), break_when_any_done=False)
    fast.load_state_dict(saved)
    for env in (fast, twin):
        got = env.rollout(20, auto_reset=False, tensordict=td.clone(), break_when_any_done=False)
        torch.testing.assert_close(got.to_dict(), expected.to_dict(), atol=1e-4, rtol=0)
        assert env.compiled


def assert_plain_with_one_warning(reason, **options):
    with pytest.warns(UserWarning, match=reason) as caught:
        fast, plain = pair(**options)
        got, expected = fast.rollout(5), plain.rollout(5)
    assert len(caught) == 1
    assert not fast.compiled
    torch.testing.assert_close(got.to_dict(), expected.to_dict(), atol=1e-6, rtol=0)


def test_without_a_cpp_compiler_it_falls_back(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_plain_with_one_warning(r"no C\+\+ compiler was found: install no-such-compiler")


def test_with_an_untested_vmas_it_falls_back(monkeypatch):
    monkeypatch.setattr(vmas, "__version__", "1.9.0")
    assert_plain_with_one_warning("not 1.9.0")


def test_with_gradients_it_falls_back():
    assert_plain_with_one_warning("grad_enabled", grad_enabled=True)


def test_a_failing_compiler_falls_back(monkeypatch):
    def fail(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(CompiledStep, "backend", staticmethod(fail))
    assert_plain_with_one_warning("could not be compiled: OSError: No space left")


def test_a_compiler_that_gets_it_wrong_is_caught(monkeypatch):
    def wrong(module, *arguments):
        return lambda inputs: [each + 1 if each.is_floating_point() else each for each in module(*inputs)]

    monkeypatch.setattr(CompiledStep, "backend", staticmethod(wrong))
    assert_plain_with_one_warning("gave other results")


@pytest.mark.parametrize("error", [1, 3e-3, float("nan")])
@pytest.mark.parametrize("num_envs", [20, 200])
def test_a_fault_in_one_env_is_caught(monkeypatch, num_envs, error):
    def wrong(module, *arguments):
        def run(inputs):
            outputs = list(module(*inputs))
            next(each for each in outputs if each.shape[:2] == (num_envs, 2) and each.ndim == 3)[7, 0, 0] += error
            return outputs

        return run

    monkeypatch.setattr(CompiledStep, "backend", staticmethod(wrong))
    env, eager = (VmasEnv(Chase, num_envs, seed=0, compile=compile) for compile in (True, False))
    with pytest.warns(UserWarning, match="gave other results"):
        assert (env.rollout(3) == eager.rollout(3)).all()


@pytest.mark.parametrize(
    "bonus",
    [
        lambda self, agent, distance: torch.sin(1e6 * distance),
        lambda self, agent, distance: (distance * 3 / 3 > distance).float(),
    ],
    ids=["magnified", "tipped"],
)
def test_rounding_that_grows_large_is_not_taken_for_a_fault(monkeypatch, bonus):
    def in_float64(module, *arguments):
        def run(inputs):
            outputs = module(*(each.double() if each.is_floating_point() else each for each in inputs))
            return [each.float() if each.is_floating_point() else each for each in outputs]

        return run

    monkeypatch.setattr(CompiledStep, "backend", staticmethod(in_float64))
    env, eager = (VmasEnv(chase(bonus), 20, seed=0, compile=compile) for compile in (True, False))
    ours, theirs = (each.rollout(3)["next", "agents", "reward"] for each in (env, eager))
    assert env.compiled and (ours - theirs).abs().max() > 1e-2


def test_a_users_profiler_survives_the_trace():
    twins = Twins(Chase, kind=TracedStep)
    with cProfile.Profile() as profile:
        twins.step(3)
        random.Random().seed(0)
    assert twins.fast.compiled_steps == 1
    assert any(getattr(entry.code, "co_name", "") == "seed" for entry in profile.getstats())


@pytest.mark.cuda
def test_on_a_gpu_the_step_is_a_cuda_graph_with_one_sync():
    if missing := kernels.missing_tool(torch.device("cuda")):
        pytest.skip(missing)
    twins = Twins("navigation", num_envs=256, kind=CompiledStep, device="cuda")
    twins.step(20)
    twins.reset(3)
    twins.step(5)
    assert (twins.fast.reason, twins.fast.compiled_steps) == (None, 23)
    actions = {("agents", "action"): torch.zeros(256, 4, 2, device="cuda")}
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            twins.fast(actions)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1


def test_a_users_scenario_compiles_through_the_env(traced):
    env = VmasEnv(Chase, 4, max_steps=3, seed=0, compile=True)
    got, expected = (
        each.rollout(10, break_when_any_done=False) for each in (env, VmasEnv(Chase, 4, max_steps=3, seed=0))
    )
    torch.testing.assert_close(got.to_dict(), expected.to_dict())
    assert env.compiled
    assert env._compiled.compiled_steps >= 8


TALLY = {"calls": 0}
CALLS = 0


def in_a_global(self, agent, distance):
    global CALLS
    CALLS += 1
    return float(CALLS)


def in_a_global_dict(self, agent, distance):
    TALLY["calls"] += 1
    return float(TALLY["calls"])


def in_the_class(self, agent, distance):
    type(self).calls += 1
    return float(self.calls)


def in_an_attribute(self, agent, distance):
    self.calls += 1
    return float(self.calls)


def in_an_iterator(self, agent, distance):
    return float(next(self.ticks))


@pytest.mark.parametrize("bonus", [in_a_global, in_a_global_dict, in_the_class, in_an_attribute, in_an_iterator])
def test_falling_back_neither_loses_nor_repeats_a_step(bonus, traced, monkeypatch):
    warnings.filterwarnings("ignore", "VMAS goes on")
    rewards = []
    for compile in (True, False):
        scenario = chase(bonus)
        env = VmasEnv(
            type("Counting", (scenario,), {"calls": 0, "ticks": itertools.count(), "__module__": __name__}),
            3,
            seed=0,
            compile=compile,
        )
        td = env.reset()
        monkeypatch.setattr(sys.modules[__name__], "CALLS", 0)
        monkeypatch.setitem(TALLY, "calls", 0)
        env.scenario.ticks = itertools.count()
        rewards.append(env.rollout(6, auto_reset=False, tensordict=td)["next", "agents", "reward"])
        assert not env.compiled
    torch.testing.assert_close(*rewards)
