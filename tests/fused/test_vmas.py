"""VMAS in the compiled collector: each bundled scenario against the eager step, and the starts that resets take."""

import io
from functools import partial

import pytest
import torch
from vmas.scenarios.mpe.simple import Scenario as Simple

import marl_envs as me
from benchmarks.vmas_precheck import without_precheck
from marl_envs.objects.places import show
from marl_envs_adapters import VmasEnv
from marl_envs_adapters.vmas import resets, state
from marl_envs_adapters.vmas.resets.probe import Probe
from tests.adapters.vmas.compiled.test_scenarios import ASIDE
from tests.fused.parts import OBSERVATION, Actor, Twins, assert_same, collector

# Fewer bodies or grid cells, which run the same code in a fraction of the time.
SMALLER = {"sampling": {"grid_spacing": 0.5}, "waterfall": {"n_agents": 2}, "flocking": {"n_agents": 2}}
FORCES = ("forces_dict", "torques_dict")  # Contact is stiff, and magnifies rounding.
NOISY = ("circle_trajectory", "line_trajectory")  # Their steps draw, so starts that were drawn ahead are other ones.


@pytest.mark.slow
@pytest.mark.parametrize("scenario", sorted(set(VmasEnv.available()) - set(ASIDE)))
def test_a_scenario_gives_the_eager_steps(scenario, compiler):
    options = SMALLER.get(scenario, {}) | {"fast_resets": scenario not in NOISY}
    envs = [VmasEnv(scenario, num_envs=5, max_steps=2, seed=0, **options) for _ in range(2)]
    for env in envs:  # Each substep runs the same code. test_scenarios.py has some with all of theirs.
        env.world._substeps = 1
    fused, plain = (collector(env, None, steps=3, compile=env is envs[0]) for env in envs)
    with without_precheck(envs[1].unwrapped):
        expected = next(plain)
    assert_same(next(fused), expected, tolerance=1e-3)
    assert fused.compiled and fused._fused.steps >= 1, fused.compile_reason
    ours, theirs = (state.walk(env.unwrapped) for env in envs)
    for path, slot in theirs.items():
        want = slot.get()
        if torch.is_tensor(want) and path[1] not in FORCES and not torch.equal(ours[path].get(), want):
            torch.testing.assert_close(ours[path].get(), want, atol=1e-3, rtol=1e-3, msg=f"{show(path)}: {{}}".format)


class Shifted(Simple):
    shift = 0.0

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        (landmark,) = self.world.landmarks
        place = landmark.state.pos if env_index is None else landmark.state.pos[env_index]
        landmark.set_pos(place + self.shift, env_index)

    def observation(self, agent):
        return torch.cat([self.world.landmarks[0].state.pos, agent.state.pos], -1)

    def done(self):
        return self.world.agents[0].state.pos[:, 0] > 0.5


def shifted(seed=0):
    return collector(VmasEnv(Shifted, num_envs=5, max_steps=4), Actor("tanh", 4, 2), seed=seed)


def landmarks(batch):
    """Return the landmark of each episode that began in `batch`."""
    return batch[OBSERVATION][batch["is_init"][..., 0]][:, 0, :2]


def test_each_start_is_used_once_and_is_what_the_simulator_plays():
    fused = shifted()
    batch = torch.cat([next(fused) for _ in range(12)], 1)
    assert len(landmarks(batch).unique(dim=0)) == len(landmarks(batch)) == len(batch["collector", "traj_ids"].unique())
    assert torch.equal(batch["next", *OBSERVATION][..., :2], batch[OBSERVATION][..., :2])
    assert len(batch["next", "done"].sum(1).unique()) > 1
    assert fused._fused.steps >= 12 * 12 - 4 and fused._fused._current.setting[0]


def test_waiting_starts_are_saved_and_are_dropped_when_a_setting_changes():
    run, resumed, file = shifted(), shifted(seed=1), io.BytesIO()
    for _ in range(3):
        next(run)
    torch.save(run.state_dict(), file)
    assert len(run._fused.state_dict()["starts"]["outputs"][OBSERVATION]) > 5
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for _ in range(8):
        assert_same(next(resumed), next(run), tolerance=0)
    run.env.scenario.shift = 10.0
    assert (landmarks(next(run)[:, 1:]) > 8).all() and run.compiled


def test_a_setting_that_changes_before_each_batch_does_not_repeat_the_trials(monkeypatch):
    trials, plan = [], Probe.plan
    monkeypatch.setattr(Probe, "plan", lambda *args, **kwargs: trials.append(1) or plan(*args, **kwargs))
    monkeypatch.setattr(resets, "_TRIAL_SPACING", 30)
    monkeypatch.setattr(Shifted, "done", Simple.done)
    run, resumed = shifted(), shifted(seed=1)
    for shift in range(0, 50, 10):
        run.set_attr("scenario.shift", float(shift))
        assert (landmarks(next(run)[:, 1:]) - shift).abs().max() <= 1
    assert len(trials) == 2 and run.compiled and not run._fused._current.setting[0]
    resumed.load_state_dict(run.state_dict())
    for _ in range(8):
        assert_same(next(resumed), next(run), tolerance=0)
    assert run._fused._current.setting[0]  # With a steady setting, resets are part of the graph again.


class Turned(Shifted):
    def observation(self, agent):
        return super().observation(agent).sin()


class Retrying(Shifted):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        while (far := self.world.landmarks[0].state.pos > self.shift + 0.9).any():
            self.world.landmarks[0].state.pos -= 0.5 * far


class Rebuilding(Shifted):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.kept = {"goal": self.world.landmarks[0].state.pos * 2}

    def reward(self, agent):
        return self.kept["goal"][:, 0]


@pytest.mark.parametrize("scenario", [Shifted, Turned, Retrying, Rebuilding, "simple_spread"])
def test_replayed_resets_give_the_very_starts_of_the_scenario(scenario):
    runs = [collector(VmasEnv(scenario, num_envs=5, max_steps=2), None, steps=8) for _ in range(2)]
    replaying, eager = (run._fused._step.support for run in runs)
    eager._recordings, replays = 0, set()
    for batch in range(4):
        for run in runs if batch == 2 else ():
            run.env.scenario.shift = 0.25
        assert_same(*map(next, runs), tolerance=0)
        replays.add(replaying._replay)
    assert len(replays - {None}) == {Shifted: 2, "simple_spread": 1}.get(scenario, 0)


def test_a_policy_for_each_group():
    class OfOneGroup(Actor):
        def forward(self, td):
            td["action"] = self.head(self.body(td["observation"][..., :2])).argmax(-1)
            return td

    def make():
        return me.make("vmas:simple_adversary", num_envs=5, max_steps=5, continuous_actions=False)

    groups = list(make().group_map)
    twins = Twins(make, partial(dict, {groups[0]: OfOneGroup(), groups[1]: None}))
    twins.compare()
    twins.assert_fused()
    twins.change(lambda each: each.policy.update({groups[0]: None, groups[1]: OfOneGroup()}))
    twins.compare(1)
    twins.assert_fused()
