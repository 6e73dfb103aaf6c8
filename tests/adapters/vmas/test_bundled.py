"""A short pass over every scenario that comes with VMAS."""

import pytest
import torch

import marl_envs as me
from marl_envs_adapters import VmasEnv
from marl_envs_adapters.vmas.resets.probe import Probe
from tests.adapters.vmas.scenarios import advance, assert_plays_like_raw, by_agent, raw_twin, reset_some
from tests.scripted import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Force limits not specified")

# The slowest are made smaller.
OPTIONS = {
    "football": {"n_blue_agents": 2, "n_red_agents": 2},
    "pollock": {"n_agents": 2, "n_lines": 1, "n_boxes": 1},
    "road_traffic": {"n_agents": 3},
    "sampling": {"xdim": 0.25, "ydim": 0.25, "grid_spacing": 0.125},
    "waterfall": {"n_agents": 2},
}


def test_there_are_41():
    assert len(VmasEnv.available()) == 41


@pytest.mark.parametrize("name", VmasEnv.available())
def test_scenario(name):
    options = {"max_steps": 8, **OPTIONS.get(name, {})}
    env = VmasEnv(name, 3, seed=5, **options)
    assert_plays_like_raw(env, *raw_twin(name, 3, 5, **options), steps=2)

    def others_after(*reset):
        env.reset(seed=1)
        advance(env)
        if reset:
            reset_some(env, *reset)
        env.set_seed(2)
        return advance(env, 2)[[0, 2]]

    calm, disturbed = others_after(), others_after(1)
    me.check_env_specs(env, steps=2)
    for key, value in calm.items(True, True):
        torch.testing.assert_close(disturbed[key], value, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["ball_trajectory", "simple_crypto"])
def test_an_env_that_is_reset_alone_goes_on_as_after_the_raw_reset_at(name):
    env, (raw, _) = VmasEnv(name, 3, seed=0), raw_twin(name, 3, 0)
    td = env.reset()
    for _ in range(2):
        actions = by_agent(env, env.rand_action(td), "action")
        observations, rewards, *_ = raw.step([action.clone() for action in actions])
        result = env.step(td)["next"]
        ours = by_agent(env, result, "observation") + by_agent(env, result, "reward")
        assert all(
            torch.equal(a[1].flatten(), b[1].flatten()) for a, b in zip(ours, observations + rewards, strict=True)
        )
        td = reset_some(env, 1)
        assert torch.equal(by_agent(env, td, "observation")[0][1], raw.reset_at(1)[0][1])
    assert env.reset_method == "reset_at"


CARRIED = {
    **{name: {"dt_delay": 3} for name in ("give_way", "goal", "circle_trajectory")},
    "wind_flocking": {},
    "road_traffic": {"n_agents": 3},
}


@pytest.mark.parametrize("name", CARRIED)
@pytest.mark.parametrize("indices", [(0, 1), (1,)], ids=["whole batch", "one env"])
def test_an_episode_does_not_depend_on_the_actions_of_the_last(name, indices):
    env = VmasEnv(name, 2, **CARRIED[name])

    def next_episode(push):
        env.reset(seed=0)
        for _ in range(2):
            env.step(env.rand_action().apply(lambda action: torch.full_like(action, push)))
        env.set_seed(1)
        reset_some(env, *indices)
        return advance(env, 2)[1].select(("agents", "observation"), ("agents", "reward"))

    assert_same(next_episode(0.4), next_episode(-0.2))


def test_a_partial_reset_leaves_the_queued_actions_of_the_other_envs():
    env = VmasEnv("goal", 3, seed=0, dt_delay=2)
    env.reset()
    advance(env, 2)
    before = torch.stack(env.input_queue)
    reset_some(env, 1)
    assert before.all() and torch.equal(torch.stack(env.input_queue), before * torch.tensor([[1], [0], [1]]))
    assert env.reset_method == "pool"


def test_a_seed_forgets_the_crashes_that_road_traffic_starts_from():
    env = VmasEnv("road_traffic", 2, n_agents=3, map_type="2", probability_use_recording=1.0)
    first = env.reset(seed=0)
    env.initial_state_buffer.add(env.state_buffer.get_latest()[0])
    assert_same(env.reset(seed=0), first)


@pytest.mark.parametrize("name", ["navigation", "balance", "transport", "simple_spread"])
def test_the_common_scenarios_use_the_pool_without_trying_every_env(name, monkeypatch):
    monkeypatch.delattr(Probe, "_compare_every_env")
    assert VmasEnv(name, 4).reset_method == "pool"
