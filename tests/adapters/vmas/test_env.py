import copy
import random
import warnings

import numpy as np
import pytest
import torch
import vmas
from vmas.simulator.core import Agent

import marl_envs as me
from marl_envs.tracing import kernels
from marl_envs_adapters import VmasEnv
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.compiled import CompiledStep
from tests.adapters.vmas.scenarios import Clock, Drift, advance, assert_plays_like_raw, make, raw_twin, reset_some
from tests.scripted import assert_same


def play(env, steps=8):
    return env.rollout(steps, break_when_any_done=False)


@pytest.mark.parametrize("name", ["simple_spread", "simple_world_comm"])
@pytest.mark.parametrize("multi", [False, True])
def test_discrete_actions_are_the_raw_simulators(name, multi):
    options = {"continuous_actions": False, "multidiscrete_actions": multi}
    env = VmasEnv(name, 3, seed=0, **options)
    assert isinstance(env.action_spec[env.action_keys[0]], me.MultiCategorical if multi else me.Categorical)
    assert_plays_like_raw(env, *raw_twin(name, 3, 0, **options), steps=3)


def test_a_time_limit_truncates_at_every_level():
    last = me.make("vmas:navigation", num_envs=2, max_steps=3, seed=0).rollout(10)["next"]
    assert last.batch_size == (2, 3)
    for level in (last, last["agents"]):
        assert level["truncated"][:, 2].all() and not level["truncated"][:, :2].any()
        assert not level["terminated"].any()


def test_envs_end_and_restart_by_themselves():
    batch = play(VmasEnv(Clock(), 3, seed=0), 6)
    assert batch["agents", "observation"][:, :, 0, 2].tolist() == [[0] * 6, [0, 1] * 3, [0, 1, 2] * 2]
    assert batch["next", "agents", "observation"][:, :, 0, 2].tolist() == [[1] * 6, [1, 2] * 3, [1, 2, 3] * 2]
    assert batch["next", "terminated"].sum((1, 2)).tolist() == [6, 3, 2]


def test_a_start_that_meets_the_goal_ends_on_its_first_step():
    class Over(Drift):
        def done(self):
            return torch.ones(self.world.batch_dim, dtype=torch.bool)

    batch = play(VmasEnv(Over, 2), 3)
    assert batch["next", "terminated"].all() and not batch["done"].any()


def test_a_name_a_class_an_instance_and_a_built_env_agree():
    from vmas.scenarios.balance import Scenario

    built = vmas.make_env("balance", 3, max_steps=3, dict_spaces=True)
    envs = [VmasEnv(source, 3, seed=1, max_steps=3) for source in ("balance", Scenario, Scenario())]
    first, *others = (play(env) for env in [*envs, VmasEnv(built, seed=1)])
    for other in others:
        assert_same(first, other)
    assert set(built.step(built.get_random_actions())[0]) == {"agent_0", "agent_1", "agent_2"}


def test_no_axis_is_lost_with_one_env_and_one_agent():
    env = me.make("vmas:simple", continuous_actions=False, max_steps=2)
    batch = play(env, 3)
    assert batch["agents", "action"].shape == (1, 3, 1)
    assert batch["next", "agents", "reward"].shape == (1, 3, 1, 1)


def test_attributes_are_read_through():
    env = VmasEnv("navigation", 2, n_agents=3, lidar_range=0.5)
    assert (env.n_agents, env.lidar_range, env.world) == (3, 0.5, env.unwrapped.world)
    with pytest.raises(AttributeError, match="no_such"):
        _ = env.no_such


def test_nested_groups():
    teams = {("red", "a"): ["adversary_2", "adversary_0"], ("red", "b"): ["adversary_1"], "blue": ["agent_0"]}
    env = VmasEnv("simple_tag", 2, seed=0, group_map=teams, max_steps=2)
    assert env.group_map == teams
    assert_plays_like_raw(env, *raw_twin("simple_tag", 2, 0, max_steps=2), steps=2)
    assert env.rollout(5)["next", "red", "truncated"][:, -1].all()


@pytest.mark.parametrize(
    ("options", "real"),
    [
        ({}, [[1] * 5, [1, 1, 0, 0, 0]]),
        ({"continuous_actions": False}, [[1] * 27, [1] * 9 + [0] * 18]),
        ({"continuous_actions": False, "multidiscrete_actions": True}, [[1] * 9, [1] * 7 + [0, 0]]),
    ],
)
def test_padding(options, real):
    env = VmasEnv("simple_speaker_listener", 2, seed=0, pad=True, **options)
    raw, _ = raw_twin("simple_speaker_listener", 2, 0, **options)
    td = env.rand_action(env.reset())
    assert td["agents", "action_mask"].int().tolist() == [real, real]
    actions = td["agents", "action"].reshape(2, 2, -1).unbind(1)
    speaker, listener = raw.step([actions[0].clone(), actions[1][:, :2].clone()])[0]
    seen = env.step(td)["next", "agents", "observation"]
    assert torch.equal(seen[:, 0], torch.cat([speaker, torch.zeros(2, 8)], dim=1))
    assert torch.equal(seen[:, 1], listener)
    me.check_env_specs(env, steps=3)


def test_a_choice_that_is_padding_is_refused_before_anything_steps():
    env = VmasEnv("simple_speaker_listener", 2, pad=True, continuous_actions=False)
    td = env.reset()
    with pytest.raises(ValueError, match="padding in env 1, agent 1"):
        env.step(td.clone().set(("agents", "action"), torch.tensor([[26, 8], [0, 9]])))
    assert env.steps.tolist() == [0, 0]
    env.rand_step(td)


def test_dict_observations_nest():
    options = {"dict_obs": True, "n_blue_agents": 2, "n_red_agents": 1}
    _, observations = raw_twin("football", 2, 0, **options)
    seen = VmasEnv("football", 2, seed=0, **options).reset()["agents", "observation"]
    assert set(seen.keys()) == set(observations[0])
    for key, value in seen.items():
        assert torch.equal(value[:, 1], observations[1][key])


def test_an_action_mask_is_lifted_out_of_the_observation():
    class Masked(Drift):
        def observation(self, agent):
            return {"observation": agent.state.pos, "action_mask": torch.eye(9)[[4]].expand(self.world.batch_dim, 9)}

    batch = play(VmasEnv(Masked, 2, continuous_actions=False, max_steps=2), 4)
    assert batch["agents", "observation"].shape == (2, 4, 2, 2)
    assert (batch["agents", "action"] == 4).all()


class Telling(Clock):
    def reward(self, agent):
        self.last_reward = torch.full((self.world.batch_dim,), 7.0)
        return self.last_reward

    def prepare(self, batch_dim):
        super().prepare(batch_dim)
        self.last_reward = torch.zeros(batch_dim)

    def info(self, agent):
        big = torch.full((self.world.batch_dim,), 16777217)
        info = {"big": big, "deep": {"old": self.age > 1}, "term": self.last_reward, "word": "hello"}
        return info | ({"late": self.age.int()} if self.age.max() > 2 else {})


def test_info_keeps_its_dtype_and_what_is_left_out_is_named_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batch = play(VmasEnv(Telling, 3))
    assert len(caught) == 1 and "'word' (not numeric)" in str(caught[0].message)
    info = batch["next", "agents", "info"]
    assert set(info.keys(True, True)) == {"big", ("deep", "old"), "term", "late"}
    assert info["late"][2, :3, 0, 0].tolist() == [0, 0, 3]
    assert (info["big"] == 16777217).all() and info["deep", "old"].dtype == torch.bool


def test_late_info_can_be_declared_and_a_first_frame_shows_nothing_of_the_last_episode():
    with warnings.catch_warnings(action="error"):
        batch = play(VmasEnv(Telling, 3, info_spec={"late": me.Unbounded((), torch.int64), "word": None}), 6)
    assert batch["next", "agents", "info", "late"][2, :, 0].tolist() == [0, 0, 3, 0, 0, 3]
    assert batch["agents", "info", "term"][2, :, 0, 0].tolist() == [0, 7, 7, 0, 7, 7]
    assert (batch["agents", "info", "big"] == 16777217).all()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"frame_skip": 2}, {"compile": True}])
def test_no_numeric_info_is_replaced_or_dropped(options, monkeypatch):
    class Varied(Clock):
        def info(self, agent):
            old, first = bool(self.age.max() > 3), agent is self.world.agents[0]
            return {
                "share": self.age / 8 if old else torch.ones(self.world.batch_dim, dtype=torch.int64),
                "mixed": torch.full_like(self.age, 0.5) if first else torch.full(self.age.shape, 16777217),
                "number": 2.5,
                "scalar": torch.tensor(3),
            } | ({"won": self.age > 3} if old else {})

    monkeypatch.setattr(CompiledStep, "backend", staticmethod(kernels.uncompiled))
    skip = options.get("frame_skip", 1)
    info = play(VmasEnv(Varied, 4, **options), 5)["next", "agents", "info"][3, :, :].apply(lambda each: each[..., 0])
    assert info["share"][:, 0].tolist() == ([1, 1, 1, 0.5, 1] if skip == 1 else [1, 0.5, 1, 0.5, 1])
    assert torch.equal(info["won"], info["share"] == 0.5)
    assert [info[key][0].tolist() for key in ("mixed", "number", "scalar")] == [[0.5, 16777217], [2.5] * 2, [3] * 2]


@pytest.mark.parametrize("bound", [0.1, 2.0])
def test_an_action_range_that_changes_is_refused_by_name(bound):
    env, clamping = make(Drift), make(Drift, clamp_actions=True)
    for each in (env, clamping):
        each.agents[1].action.u_range_tensor.fill_(bound)
    with pytest.raises(ValueError, match=r"u_range of 'agent_1' was \[1.0, 1.0\].*Nothing was stepped"):
        env.rand_step()
    env.agents[1].action.u_range_tensor.fill_(1)
    advance(env), advance(clamping)
    assert env.steps.tolist() == [1] * 4 and clamping.agents[1].action.u.abs().max() <= bound + 1e-6


def test_reset_options_reach_every_reset():
    class Levelled(Clock):
        def reset_world_at(self, env_index, level):
            super().reset_world_at(env_index)
            self.level[slice(None) if env_index is None else env_index] = level

        def prepare(self, size):
            super().prepare(size)
            self.level = torch.zeros(size)

        def extra(self):
            return self.level

    def levels(td):
        return td["agents", "observation"][..., 0, 2].unique().tolist()

    env = VmasEnv(Levelled, 8, reset_options={"level": 7})
    assert levels(play(env, 4)) == [7] and env.reset_method == "pool"
    assert levels(env.reset(level=2)) == [2]
    assert levels(reset_some(env, 0)) == [2, 7]
    env.set_reset_options({"level": 9})
    assert levels(reset_some(env, 1)) == [2, 7, 9]
    for refused in (lambda: env.set_reset_options({"levle": 1}), lambda: VmasEnv(Drift, reset_options={"levle": 1})):
        with pytest.raises(TypeError, match=r"cannot take the reset options \['levle'\]"):
            refused()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"fast_resets": False, "frame_skip": 2}, {"compile": True}])
def test_a_cpu_env_under_another_default_device(options, monkeypatch):
    monkeypatch.setattr(CompiledStep, "backend", staticmethod(kernels.uncompiled))
    expected = play(VmasEnv(Clock, 3, seed=0, **options))
    torch.set_default_device("meta")
    try:
        env = VmasEnv(Clock, 3, seed=0, device="cpu", **options)
        batch = play(env)
        env.load_state_dict(env.state_dict())
    finally:
        torch.set_default_device(None)
    assert (batch == expected).all() and env.compiled == ("compile" in options)


def test_frame_skip_sums_rewards_and_stops_at_each_envs_end():
    env = make(Clock(), 4, frame_skip=3)
    result = advance(env)
    assert result["agents", "reward"][:, 0, 0].tolist() == [1, 2, 3, 3]
    assert result["agents", "observation"][:, 0, 2].tolist() == [1, 2, 3, 3]
    assert result["terminated"][:, 0].tolist() == [True, True, True, False]
    assert env.steps.tolist() == env.age.tolist() == [1, 2, 3, 3]
    assert torch.equal(env.world.agents[0].state.pos, result["agents", "observation"][:, 0, :2])


def test_gradients_reach_the_policy_across_steps_resets_and_rollouts():
    env = VmasEnv("navigation", 3, n_agents=2, grad_enabled=True, seed=0)
    push = torch.full((3, 2, 2), 0.5, requires_grad=True)
    for _ in range(2):
        td = env.step(env.reset().set(("agents", "action"), push * 1))
        td = reset_some(env, 0)
        td = env.step(td.set(("agents", "action"), torch.zeros(3, 2, 2)))
        (gradient,) = torch.autograd.grad(td["next", "agents", "reward"].sum(), push)
        assert gradient.abs().sum((1, 2)).bool().tolist() == [False, True, True]


def test_clamp_actions_lets_large_actions_through():
    big = torch.full((2, 1, 2), 5.0)
    with pytest.raises(ValueError, match="out of range"):
        (env := VmasEnv("simple", 2)).step(env.reset().set(("agents", "action"), big))
    env = VmasEnv("simple", 2, clamp_actions=True)
    env.step(env.reset().set(("agents", "action"), big))
    assert (env.agents[0].action.u == 1).all()


class Noisy(Drift):
    fail = False

    def extra(self):
        noise = torch.rand(self.world.batch_dim) + np.random.normal() + random.random()
        if self.fail:
            raise ZeroDivisionError
        return noise


def generators():
    return (
        torch.get_rng_state().tolist(),
        repr(np.random.get_state()[1:]),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    )


def test_global_generators_never_change_even_after_an_exception():
    np.random.normal()
    before, shared = generators(), list(vmas.simulator.environment.Environment.vmas_random_state)
    env = make(Noisy(), max_steps=2)
    play(env)
    env.reset()
    reset_some(env, 1)
    env.scenario.fail = True
    with pytest.raises(ZeroDivisionError):
        env.rand_step()
    assert generators() == before
    assert all(a is b for a, b in zip(shared, env.unwrapped.vmas_random_state, strict=True))


def test_envs_have_streams_of_their_own():
    alone = play(VmasEnv(Noisy, 2, seed=3, max_steps=2))
    env = VmasEnv(Noisy, 2, seed=3, max_steps=2)
    other = VmasEnv(Noisy, 2, seed=4)
    disturbed = env.rollout(8, break_when_any_done=False, callback=lambda *_: (other.reset(), torch.manual_seed(0)))
    assert_same(alone, disturbed)
    assert not torch.equal(*(VmasEnv("simple", 2).reset()["agents", "observation"] for _ in range(2)))


def test_play_can_move_in_and_out_of_inference_mode():
    expected, env = play(VmasEnv(Clock, 3, seed=0)), VmasEnv(Clock, 3, seed=0)
    with torch.inference_mode():
        assert_same(play(env), expected)
    env.set_seed(0)
    assert_same(play(env), expected)


def test_a_deep_copy_goes_on_like_its_original():
    env = make("simple_spread")
    advance(env)
    reset_some(env, 1)
    twin = copy.deepcopy(env)
    assert_same(reset_some(env, 0, 2), reset_some(twin, 0, 2))
    assert_same(advance(env), advance(twin))


def test_compile_is_wired(monkeypatch):
    monkeypatch.setattr(CompiledStep, "backend", staticmethod(kernels.uncompiled))
    plain, env = VmasEnv(Clock, 4, seed=0), VmasEnv(Clock, 4, seed=0, compile=True)
    assert_same(play(plain, 12), play(env, 12))
    assert (plain.compiled, env.compiled, env.compile_reason) == (False, True, None)
    assert env._compiled.compiled_steps > 5


class Twins(Drift):
    def make_world(self, batch_dim, device, **kwargs):
        world = super().make_world(batch_dim, device)
        world.add_agent(Agent("agent_0"))
        return world


@pytest.mark.parametrize(
    ("scenario", "options", "error", "message"),
    [
        ("navigaton", {}, ValueError, "Did you mean 'navigation'"),
        (3, {}, TypeError, "scenario's name"),
        ("navigation", {"n_agent": 3}, TypeError, "no keyword 'n_agent'. Did you mean 'n_agents'"),
        ("simple", {"max_step": 3}, TypeError, "Did you mean 'max_steps'"),
        (Drift, {"n_agent": 3}, TypeError, "no keyword 'n_agent'. Did you mean 'n_agents'"),
        (Drift, {"radius": 3}, TypeError, "no keyword 'radius'"),
        ("simple", {"continuous_actions": "False"}, TypeError, "True or False"),
        ("simple", {"num_envs": 0}, ValueError, "num_envs must be an integer of at least 1"),
        ("simple", {"frame_skip": 1.5}, ValueError, "frame_skip must be an integer of at least 1"),
        ("simple", {"max_steps": 0}, ValueError, "max_steps must be an integer of at least 1"),
        ("simple", {"continuous_actions": True, "multidiscrete_actions": True}, ValueError, "both continuous"),
        ("simple", {"num_envs": 10**12}, MemoryError, "num_envs=1,000,000,000,000"),
        ("simple_tag", {"group_map": {"all": ["agent_0"]}}, ValueError, "drops"),
        ("simple_push", {"group_map": {"all": ["agent_0", "adversary_0"]}}, ValueError, "pad=True"),
        (Twins, {}, ValueError, "a name of its own"),
    ],
)
def test_bad_arguments_are_refused(scenario, options, error, message):
    with pytest.raises(error, match=message):
        VmasEnv(scenario, **options)


def test_a_keyword_with_a_computed_name_is_accepted():
    class Weighted(Drift):
        def make_world(self, batch_dim, device, **kwargs):
            self.weights = [kwargs.get(f"weight_{i}", 1) for i in range(2)]
            return super().make_world(batch_dim, device)

    assert VmasEnv(Weighted, weight_1=5).weights == [1, 5]
    with pytest.raises(TypeError, match="weight_2"):
        VmasEnv(Weighted, weight_2=5)


def test_a_keyword_that_is_stored_for_later_is_accepted():
    class Configured(Drift):
        def make_world(self, batch_dim, device, **kwargs):
            self.config = kwargs
            return super().make_world(batch_dim, device)

        def extra(self):
            return super().extra() + self.config["bonus"]

    assert VmasEnv(Configured, bonus=7).reset()["agents", "observation"][0, 0, 2] == 7


def test_a_write_that_would_hide_the_simulators_attribute_is_refused():
    for env, name in ((VmasEnv(Drift), "radius"), (me.make("pettingzoo:mpe/simple"), "max_cycles")):
        with pytest.raises(AttributeError, match="change nothing"):
            setattr(env, name, 2)
        env.label = "mine"
        assert (env.label, getattr(env, name) != 2) == ("mine", True)


def test_state_from_other_settings_is_refused():
    with pytest.raises(ValueError, match="grad_enabled"):
        VmasEnv(Drift).load_state_dict(VmasEnv(Drift, grad_enabled=True).state_dict())


def test_a_built_env_takes_no_more_options():
    with pytest.raises(ValueError, match=r"already built, so \['max_steps', 'num_envs'\]"):
        VmasEnv(vmas.make_env("simple", 2), 3, max_steps=5)


def test_a_scenario_object_serves_one_env_at_a_time():
    scenario = Drift()
    with VmasEnv(scenario, 2), pytest.raises(ValueError, match="already runs in another"):
        VmasEnv(scenario, 3)
    assert VmasEnv(scenario, 3).batch_size == (3,)


def test_the_private_api_is_where_we_expect():
    sim = private.build(Drift(), 2)
    assert all(hasattr(getattr(type(sim), name), "__wrapped__") for name in ("__init__", "step", "render"))
    sim.scenario.reward = None  # advancing must not ask for results
    private.advance(sim, [torch.ones(2, 2)] * 2)
    assert all(name in vars(sim.world) for name in private.NOT_CARRIED_OVER)
    private.reset(sim, 0)
    assert sim.steps.tolist() == [0, 1]


@pytest.mark.cuda
def test_cuda():
    before = torch.cuda.get_rng_state()
    env = VmasEnv("navigation", 8, device="cuda", max_steps=3, seed=0)
    me.check_env_specs(env)
    assert env.reset_method == "pool" and play(env)["agents", "observation"].is_cuda
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("fault", ["narrower", "missing"])
def test_a_scenarios_own_action_mask_is_never_padded_into_the_wrong_places(fault):
    class Masked(Drift):
        def make_world(self, batch_dim, device, **kwargs):
            world = super().make_world(batch_dim, device)
            world.agents[0].discrete_action_nvec = [2, 3] if fault == "narrower" else [3, 3]
            return world

        def observation(self, agent):
            mask = torch.ones(self.world.batch_dim, sum(agent.discrete_action_nvec), dtype=torch.bool)
            silent = fault == "missing" and agent is self.world.agents[0]
            return {"observation": agent.state.pos} | ({} if silent else {"action_mask": mask})

    with pytest.raises(ValueError, match="action_mask for 'agent_0'.*cannot be padded"):
        VmasEnv(Masked, 2, pad=True, continuous_actions=False, multidiscrete_actions=True).reset()


def test_the_hooks_of_a_subclass_get_tensordicts():
    class Halved(VmasEnv):
        def _step(self, tensordict):
            return super()._step(tensordict.set(("agents", "action"), tensordict["agents"]["action"] / 2))

        def _reset(self, tensordict):
            assert tensordict["_reset"].shape == (3, 1)
            return super()._reset(tensordict)

    def observations(kind, push):
        env = kind("simple_spread", 3, seed=0)
        steps = env.rollout(3, lambda td: td.set(("agents", "action"), torch.full((3, 3, 2), push)))
        return steps["next", "agents", "observation"]

    assert torch.equal(observations(Halved, 1.0), observations(VmasEnv, 0.5))
