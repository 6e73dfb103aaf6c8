"""Each benchmark suite by name, with its own package's raw loop as the oracle."""

import gc
import sys
from importlib import import_module

import gymnasium
import numpy as np
import pytest
import torch

import marl_envs as me
from marl_envs.registry import load_adapter
from tests.adapters.games.test_replay import through_a_file

SHORT = {
    "lbforaging:8x8-2p-2f": {"max_episode_steps": 5},
    "rware:tiny-2ag": {"max_steps": 5},
    "mamujoco:Hopper-3x1": {"max_episode_steps": 5},
    "overcooked:cramped_room": {"horizon": 5},
}


def play(env, steps, **keywords):
    return env.rollout(steps, break_when_any_done=False, **keywords)


def require_equal(first, second):
    for key, value in first.items(True, True):
        assert torch.equal(value, second[key]), key


def test_foraging_equals_its_raw_loop():
    rollout = play(me.make("lbforaging:Foraging-5x5-2p-1f", seed=1, max_episode_steps=12), 150)
    raw = gymnasium.make("lbforaging:Foraging-5x5-2p-1f-v3", disable_env_checker=True).unwrapped
    raw._max_episode_steps = 12
    seen = raw.reset(seed=1)[0]
    for td in rollout.unbind(0):
        assert np.array_equal(td["agents", "observation"], seen)
        legal = [{joint[player].value for joint in raw.get_valid_actions()} for player in range(2)]
        assert [set(row.nonzero().flatten().tolist()) for row in td["agents", "action_mask"]] == legal
        seen, rewards, done, _, _ = raw.step(td["agents", "action"].tolist())
        assert np.array_equal(td["next", "agents", "observation"], seen)
        assert np.array_equal(td["next", "state"], seen[0])  # With full sight, the first player sees just that.
        assert np.array_equal(td["next", "agents", "reward"][:, 0], np.float32(rewards))
        assert (td["next", "terminated"], td["next", "truncated"]) == (not raw.field.any(), done and raw.field.any())
        seen = raw.reset()[0] if done else seen
    assert rollout["next", "terminated"].any() and rollout["next", "truncated"].any()


@pytest.mark.parametrize(
    ("name", "registered"),
    [
        ("Foraging-8x8-2p-2f-coop-v3", "Foraging-8x8-2p-2f-coop-v3"),
        ("8x8-2p-2f-2s-c", "Foraging-2s-8x8-2p-2f-coop-v3"),
        ("foraging-2s-10x10-3p-3f", "Foraging-2s-10x10-3p-3f-v3"),
        ("15x15-4p-3f", "Foraging-15x15-4p-3f-v3"),
    ],
)
def test_a_foraging_name_builds_the_registered_task(name, registered):
    ours, raw = me.make(f"lbforaging:{name}").unwrapped, gymnasium.make(f"lbforaging:{registered}").unwrapped
    for attribute in ("sight", "force_coop", "penalty", "max_num_food", "field_size", "_max_episode_steps"):
        assert getattr(ours, attribute) == getattr(raw, attribute)
    assert ours.observation_space == raw.observation_space


@pytest.mark.parametrize("seed", range(12))
def test_the_quicker_foraging_game_equals_the_packages_own(seed):
    rng = np.random.default_rng(seed)
    size, players, foods, sight = rng.integers([4, 1, 1, 0], [10, 6, 6, 6]).tolist()
    options = {"field_size": (size, size), "players": players, "max_num_food": foods, "sight": sight}
    options |= {"observe_agent_levels": bool(seed % 2), "penalty": 0.1 * (seed % 3), "max_food_level": 2}
    env = me.make("lbforaging:8x8-2p-2f", seed=seed, **options)
    raw = gymnasium.make("lbforaging:Foraging-8x8-2p-2f-v3", disable_env_checker=True, **options).unwrapped
    assert type(env.unwrapped) is not type(raw)
    seen = raw.reset(seed=seed)[0]
    for td in play(env, 70).unbind(0):
        assert np.array_equal(td["agents", "observation"], seen)
        legal = [[action.value for action in raw._valid_actions[player]] for player in raw.players]
        assert [row.nonzero().flatten().tolist() for row in td["agents", "action_mask"]] == legal
        seen, rewards, done, _, _ = raw.step(td["agents", "action"].tolist())
        assert np.array_equal(td["next", "agents", "observation"], seen)
        assert np.array_equal(td["next", "agents", "reward"][:, 0], np.float32(rewards))
        assert td["next", "done"] == done
        seen = raw.reset()[0] if done else seen


def test_foraging_without_its_mask_and_state():
    td = me.make("lbforaging:15x15-3p-5f", use_action_mask=False, state=False).reset()
    assert td["agents", "observation"].shape == (3, 24)
    assert not {"state", "action_mask", "info"} & {*td.keys(), *td["agents"].keys()}


def test_the_warehouse_equals_its_raw_loop():
    rollout = play(me.make("rware:tiny-4ag", seed=1, max_steps=40), 90)
    raw = gymnasium.make("rware:rware-tiny-4ag-v2", max_steps=40, disable_env_checker=True).unwrapped
    layer = import_module("rware.warehouse").ImageLayer
    seen = raw.reset(seed=1)[0]
    for td in rollout.unbind(0):
        assert np.array_equal(td["agents", "observation"], seen)
        seen, rewards, done, _, _ = raw.step(td["agents", "action"].tolist())
        assert np.array_equal(td["next", "agents", "observation"], seen)
        assert np.array_equal(td["next", "agents", "reward"][:, 0], rewards)
        assert (td["next", "terminated"], td["next", "truncated"]) == (False, done)
        robots, maps = td["next", "state"][:28].view(4, 7), td["next", "state"][28:]
        assert np.array_equal(robots[:, [0, 1, 6, 2, 3, 4, 5]], np.array(seen)[:, :7])
        assert np.array_equal(maps, raw.get_global_image([layer.SHELVES, layer.REQUESTS], recompute=True).ravel())
        seen = raw.reset()[0] if done else seen
    assert rollout["next", "truncated"].sum() == 2 and rollout["state"][:, 6:28:7].any()


@pytest.mark.parametrize(("robot", "split"), [("Hopper", "3x1"), ("HalfCheetah", "2x3"), ("Humanoid", "9|8")])
def test_mamujoco_equals_its_raw_loop(robot, split):
    rollout = play(me.make(f"mamujoco:{robot}-{split}", seed=1, max_episode_steps=25), 60)
    raw = import_module("gymnasium_robotics").mamujoco_v1.parallel_env(robot, split, max_episode_steps=25)
    raw.reset(seed=1)
    for td in rollout.unbind(0):
        assert np.array_equal(td["state"], raw.state())
        actions = zip(raw.possible_agents, td["agents", "action"].numpy(), strict=True)
        seen, rewards, terminations, truncations, _ = raw.step(
            {agent: action[: raw.action_space(agent).shape[0]] for agent, action in actions}
        )
        for agent, ours in zip(raw.possible_agents, td["next", "agents"].unbind(0), strict=True):
            assert np.array_equal(ours["observation"][: len(seen[agent])], seen[agent])
            assert ours["reward"] == np.float32(rewards[agent])
            assert (ours["terminated"], ours["truncated"]) == (terminations[agent], truncations[agent])
        assert np.array_equal(td["next", "state"], raw.state())
        if not raw.agents:
            raw.reset()
    assert rollout["next", "terminated" if robot == "Hopper" else "truncated"].any()


NORTH, SOUTH, EAST, WEST, STAY, USE = range(6)
ONION = [WEST, USE, EAST, NORTH, USE]
SOUP = [NORTH, *ONION * 3, USE, WEST, SOUTH, USE, NORTH, EAST, NORTH, *[STAY] * 14, USE, SOUTH, EAST, SOUTH, USE]


def cook(env, between=lambda: None):
    """The first cook makes and serves one soup in the cramped room, while the second stands still."""
    moves = iter(SOUP)

    def policy(td):
        between()
        return td.set(("agents", "action"), torch.tensor([next(moves), STAY]))

    return env.rollout(len(SOUP), policy)


def test_overcooked_equals_its_raw_loop(monkeypatch):
    horizon = len(SOUP)
    env = me.make("overcooked:cramped_room", horizon=horizon)
    monkeypatch.setattr(np, "Inf", np.inf, raising=False)  # The package's own env was written for NumPy 1.
    package = import_module("overcooked_ai_py.mdp.overcooked_env")
    raw = package.OvercookedEnv.from_mdp(
        package.OvercookedGridworld.from_layout_name("cramped_room"), horizon=horizon, info_level=0
    )
    raw._mp = "unused"  # It would work out a motion planner, and save it in the package.
    for rollout in (cook(env), env.rollout(horizon)):
        raw.reset(regen_mdp=False)
        for td in rollout.unbind(0):
            assert np.array_equal(td["agents", "observation"], raw.lossless_state_encoding_mdp(raw.state))
            state, reward, done, info = raw.step([package.Action.INDEX_TO_ACTION[a] for a in td["agents", "action"]])
            assert np.array_equal(td["next", "state"], raw.lossless_state_encoding_mdp(state)[0].ravel())
            assert td["next", "agents", "info", "shaped_reward"].tolist() == info["shaped_r_by_agent"]
            assert (td["next", "reward"], td["next", "truncated"], td["next", "terminated"]) == (reward, done, False)


def test_each_kitchen_keeps_its_own_prices():
    plain, shaped = me.make("overcooked:cramped_room"), me.make("overcooked:cramped_room", shaping_weight=0.5)
    dear = me.make("overcooked:cramped_room", delivery_reward=50)
    assert cook(plain, between=dear.reset)["next", "reward"].sum() == 20
    assert cook(dear, between=plain.reset)["next", "reward"].sum() == 50
    assert cook(shaped)["next", "reward"].sum() == 20 + 0.5 * (3 * 3 + 3 + 5)


ONIONS = {"ingredients": ["onion"] * 3}


@pytest.mark.parametrize(
    ("options", "paid"),
    [
        ({"delivery_reward": 0}, 0),
        ({"delivery_reward": -5}, -5),
        ({"recipe_values": [0]}, 0),
        ({"onion_value": 2, "tomato_value": 0}, 6),
        ({"onion_value": 0, "tomato_value": 2}, 0),
        ({"start_bonus_orders": [ONIONS], "order_bonus": 3}, 60),
        ({"start_all_orders": [{"ingredients": ["onion"]}], "delivery_reward": 7}, 0),
        ({"rew_shaping_params": {"DISH_PICKUP_REWARD": 100}, "shaping_weight": 1}, 20 + 3 * 3 + 100 + 5),
    ],
)
def test_a_soup_pays_what_the_options_say(options, paid):
    assert cook(me.make("overcooked:cramped_room", **options))["next", "reward"].sum() == paid


@pytest.mark.parametrize(
    ("layout", "options", "steps"),
    [
        ("cramped_room", {"cook_time": 0}, 0),
        ("cramped_room", {"onion_time": 2, "tomato_time": 0}, 6),
        ("cramped_room_o_3orders", {"cook_time": 4}, 4),  # The layout has a time for each order.
    ],
)
def test_a_soup_cooks_as_long_as_the_options_say(layout, options, steps):
    remaining = cook(me.make(f"overcooked:{layout}", **options))["next", "agents", "observation"][..., 20]
    assert remaining.max() == max(steps - 1, 0)  # A pot cooks on the step that starts it.


@pytest.mark.parametrize("most", [1, 4])
def test_a_kitchen_does_not_inherit_the_size_of_anothers_pots(most):
    other = me.make("overcooked:cramped_room", max_num_ingredients=most, start_all_orders=[])
    assert len(other.unwrapped.current.all_orders) == {1: 2, 4: 14}[most]
    assert len(me.make("overcooked:tutorial_1").unwrapped.current.all_orders) == 2  # It starts from a given state.
    other.reset()
    env = me.make("overcooked:cramped_room", start_all_orders=[])
    assert len(env.unwrapped.current.all_orders) == 9
    assert cook(env, between=other.reset)["next", "reward"].sum() == 20


@pytest.mark.parametrize("id", SHORT)
def test_a_batch_resumes(id):
    env, other = (me.make(id, num_envs=2, seed=seed, **SHORT[id]) for seed in (0, 1))
    play(env, 7)
    other.load_state_dict(through_a_file(env.state_dict()))
    require_equal(play(env, 6, auto_reset=False), play(other, 6, auto_reset=False))


@pytest.mark.slow
def test_workers_can_build_a_segmented_robot_at_once():
    id = "mamujoco:ManySegmentSwimmer-2x2"
    with me.make(id, num_envs=2, seed=0) as serial, me.make(id, num_envs=2, num_workers=2, seed=0) as parallel:
        require_equal(play(serial, 5), play(parallel, 5))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_each_env_draws_its_own_picture_among_the_others():
    envs = [me.make(id, seed=0) for id in (*SHORT, "mamujoco:Reacher-2x1")]
    frames = [(env.reset(), env.render())[1] for env in envs]
    while envs:
        for env, frame in zip(envs, frames, strict=False):
            assert frame.dtype == np.uint8 and frame.std() > 10
            assert np.array_equal(env.render(), frame)
        envs[-1].rollout(9, auto_reset=False)
        assert not np.array_equal(envs[-1].render(), frames[len(envs) - 1])
        if len(envs) == len(SHORT) + 1:
            del env, envs[-1]  # One is dropped without being closed.
            gc.collect()
        else:
            envs.pop().close()


@pytest.mark.slow
@pytest.mark.parametrize("suite", ["lbforaging", "rware", "mamujoco", "overcooked"])
def test_every_listed_task_plays(suite):
    names = load_adapter(suite).available()
    assert len(names) >= 5
    for name in names:
        with me.make(f"{suite}:{name}") as env:
            me.check_env_specs(env, steps=3)
            assert list(env.group_map) == ["agents"] and "state" in env.observation_spec


@pytest.mark.parametrize(
    "ids",
    [
        ("rware:tiny-2ag", "rware:rware-tiny-2ag-v2", "rware:tiny-2ag-v2"),
        ("mamujoco:Ant-2x4d", "mamujoco:ant_2x4d", "mamujoco:Ant/2x4d", "mamujoco:Ant-2x4d-v1"),
        ("mamujoco:Humanoid-9|8", "mamujoco:Humanoid-9_8"),
    ],
)
def test_spellings_name_one_task(ids):
    first, *others = (me.make(id, seed=0) for id in ids)
    start = first.reset()
    for other in others:
        require_equal(start, other.reset())
        other.load_state_dict(first.state_dict())


@pytest.mark.parametrize(("package", "name"), [("lbforaging", "Foraging-8x8-2p-2f-v3"), ("rware", "rware-tiny-2ag")])
def test_a_gym_id_finds_its_package(package, name, monkeypatch):
    monkeypatch.setitem(sys.modules, package, import_module(package))
    del sys.modules[package]
    for id in [id for id in gymnasium.registry if id.startswith(name.partition("-")[0])]:
        monkeypatch.delitem(gymnasium.registry, id)
    assert me.make(f"gym:{name}").group_map == {"agents": ["agent_0", "agent_1"]}


@pytest.mark.parametrize(
    ("id", "options", "error", "message"),
    [
        ("lbforaging:8x8-2p", {}, ValueError, "Foraging-8x8-2p-2f"),
        ("lbforaging:Foraging-8x8-2p-2f-v2", {}, ValueError, "Foraging-8x8-2p-2f-v3"),
        ("lbforaging:2x2-2p-2f", {}, ValueError, "3x3 or more"),
        ("lbforaging:8x8-2p-2f", {"sihgt": 2}, TypeError, "Did you mean 'sight'"),
        ("rware:tiny-2", {}, ValueError, "Did you mean 'tiny-2ag'"),
        ("mamujoco:HalfCheetah", {}, ValueError, "HalfCheetah-2x3"),
        ("mamujoco:Hopper-2x3", {}, ValueError, "Hopper-3x1"),
        ("mamujoco:Hopper-3x1", {"agent_obs": 2}, TypeError, "Did you mean 'agent_obsk'"),
        ("overcooked:cramped", {}, ValueError, "cramped_room"),
        ("overcooked:cramped_room", {"horizn": 5}, TypeError, "Did you mean 'horizon'"),
        ("overcooked:cramped_room", {"horizon": 0}, ValueError, "horizon must be"),
        ("overcooked:cramped_room", {"cook_time": -1}, ValueError, "cook_time must be a finite number, 0 or more"),
        ("overcooked:cramped_room", {"delivery_reward": "5"}, ValueError, "delivery_reward must be"),
        ("overcooked:cramped_room", {"max_num_ingredients": 2}, ValueError, "max_num_ingredients=2"),
        ("overcooked:cramped_room", {"start_all_orders": [["onion"]]}, ValueError, "An order looks like"),
        ("overcooked:cramped_room", {"rew_shaping_params": {"DISH_REWARD": 1}}, ValueError, "DISH_PICKUP_REWARD"),
        ("overcooked:counter_circuit", {"start_all_orders": [ONIONS]}, ValueError, "Pass start_bonus_orders"),
        ("overcooked:tutorial_3", {}, ValueError, "order_bonus"),
        ("overcooked:multiplayer_schelling", {}, ValueError, "has 4"),
    ],
)
def test_bad_input_is_named(id, options, error, message):
    with pytest.raises(error, match=message):
        me.make(id, **options)
