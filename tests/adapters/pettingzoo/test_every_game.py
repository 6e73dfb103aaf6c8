import random

import numpy as np
import pytest
import torch

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.adapters.pettingzoo.oracle import raw_game, require_parallel_match, require_turns_match

pytestmark = pytest.mark.filterwarnings("ignore:Info of classic/chess", "ignore:.*(draw the ball|WARN)")

GAMES = [name for name in PettingZooEnv.available() if not name.startswith("atari/")]
RESEEDED = ("magent2/", "classic/hanabi")
SLOW = ("magent2/", "butterfly/pistonball", "butterfly/cooperative_pong", "sisl/pursuit")


def short(name):
    """Return options that end the episode within a short pass, where the game has a limit."""
    return {} if name.startswith("classic/") else {"max_cycles": 3 if name.startswith(SLOW) else 8}


def global_generators():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def test_every_family_is_there():
    families = [name.partition("/")[0] for name in GAMES]
    counts = {family: families.count(family) for family in families}
    assert counts == {"butterfly": 3, "classic": 9, "magent2": 6, "mpe": 12, "sisl": 2}


@pytest.mark.parametrize("name", GAMES)
def test_game_equals_the_raw_simulator_and_meets_its_specs(name):
    before = global_generators()
    with PettingZooEnv(name, seed=11, **short(name)) as env:
        rollout = env.rollout(40)
        later = None if name.startswith(RESEEDED) else env.rollout(8)
        me.check_env_specs(env, **({"steps": 4} if name.startswith(SLOW) else {}))
        assert global_generators() == before
        raw = raw_game(name, render_mode=env.unwrapped.render_mode, **short(name))
        require_match = require_turns_match if hasattr(raw, "agent_iter") else require_parallel_match
        require_match(env, rollout, raw, 11)
        if later is not None:
            require_match(env, later, raw, None)


@pytest.mark.parametrize("name", GAMES)
def test_game_resumes_bit_for_bit(name):
    with PettingZooEnv(name, seed=1, **short(name)) as env, PettingZooEnv(name, **short(name)) as other:
        env.rollout(2)
        td = env.reset()
        for _ in range(4):
            _, td = env.step_and_maybe_reset(env.rand_action(td))
        other.load_state_dict(env.state_dict())
        steps = 3 if name.startswith(SLOW) else 12
        first, second = (
            each.rollout(steps, auto_reset=False, tensordict=td.clone(), break_when_any_done=False)
            for each in (env, other)
        )
        assert (first == second).all()


@pytest.mark.parametrize(
    ("name", "options", "seed"),
    [
        ("butterfly/knights_archers_zombies", {"spawn_delay": 2, "max_zombies": 40}, 0),
        ("sisl/multiwalker", {"terminate_on_fall": False, "max_cycles": 120}, 0),
        ("magent2/combined_arms", {"map_size": 16, "max_cycles": 120}, 0),
    ],
)
def test_real_deaths_equal_the_raw_simulator(name, options, seed):
    env = PettingZooEnv(name, seed=seed, state=False, **options)
    rollout = env.rollout(300)
    assert any(not rollout[group, "mask"].all() for group in env.group_map)
    require_parallel_match(env, rollout, raw_game(name, **options), seed)


HALVES = {"even": ["red_0", "blue_0"], "odd": ["blue_1", "red_1"]}


@pytest.mark.parametrize(
    ("name", "options", "shaping"),
    [
        ("combined_arms", {"map_size": 16}, {}),
        ("gather", {}, {}),
        ("battle", {"map_size": 12}, {"group_map": HALVES}),
        ("battle", {"map_size": 12, "minimap_mode": True}, {}),
        ("battle", {"map_size": 12, "extra_features": True}, {}),
    ],
)
def test_magent_read_by_team_equals_the_raw_simulator(name, options, shaping):
    name, options = f"magent2/{name}", {**options, "max_cycles": 12 if name == "gather" else 150}
    env = PettingZooEnv(name, seed=0, **options, **shaping)
    rollout = env.rollout(150)
    assert "battle" in name or any(not rollout[group, "mask"].all() for group in env.group_map)
    require_parallel_match(env, rollout, raw := raw_game(name, **options), 0)
    raw.reset(seed=0)
    assert np.array_equal(rollout["state"][0], raw.state())


@pytest.mark.parametrize("shaping", [{"pad": True}, {"frame_skip": 2}])
def test_magent_read_by_team_equals_the_game_read_by_agent(shaping):
    def rollout(game):
        return PettingZooEnv(game, seed=0, **shaping).rollout(30, break_when_any_done=False)

    plain, changed = (raw_game("magent2/tiger_deer", map_size=20, max_cycles=20) for _ in range(2))
    calls, step = [], changed.step
    changed.step = lambda actions: calls.append(result := step(actions)) or result
    assert (rollout(plain) == rollout(changed)).all()
    assert calls[-1][0].keys() == calls[-1][1].keys()  # Whoever changes the game sees its own observations.


def test_continuous_actions_equal_the_raw_simulator():
    env = PettingZooEnv("mpe/simple_world_comm", continuous_actions=True, seed=3)
    assert env.action_spec["leadadversary", "action"] == me.Bounded(0, 1, (1, 9))
    require_parallel_match(env, env.rollout(30), raw_game("mpe/simple_world_comm", continuous_actions=True), 3)


def test_whole_game_of_chess_equals_the_raw_simulator_and_names_its_list_of_moves():
    env = PettingZooEnv("classic/chess", seed=0)
    with pytest.warns(UserWarning, match="legal_moves"):
        rollout = env.rollout(2000)
    require_turns_match(env, rollout, raw_game("classic/chess"), 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("terminate_on_fall", [False, True])
def test_multiwalker_has_a_true_state_after_a_fall(terminate_on_fall):
    env = PettingZooEnv("sisl/multiwalker", terminate_on_fall=terminate_on_fall, max_cycles=120, seed=0)
    after = env.rollout(120)["next"]
    walking, walkers = ~after["agents", "terminated"][..., 0], after["state"][:, :72].unflatten(1, (3, 24))
    assert not walking.all()
    assert torch.equal(walkers[walking], after["agents", "observation"][walking][:, :24])
    assert after["state"][-1, 72] == env.unwrapped.env.package.position.x


def test_a_seed_restarts_the_zombie_timer():
    env = PettingZooEnv("butterfly/knights_archers_zombies", seed=0)
    first = env.rollout(30)
    env.set_seed(0)
    assert (first == env.rollout(30)).all()


@pytest.mark.parametrize("name", ["butterfly/cooperative_pong", "butterfly/pistonball"])
def test_a_game_that_observes_its_screen_draws_the_ball_on_it(name):
    env = PettingZooEnv(name, seed=0)
    require_parallel_match(env, env.rollout(2), raw_game(name, render_mode="rgb_array"), 0)
    with pytest.warns(UserWarning, match='draw the ball.*render_mode="rgb_array"'):
        blind = PettingZooEnv(raw_game(name), seed=0)
    assert (blind.reset()["state"] != env.reset(seed=0)["state"]).any()
    assert env.render().shape == env.reset()["state"].shape


def test_hanabi_repeats_beyond_its_first_episode_and_takes_a_large_seed():
    first, second = (PettingZooEnv("classic/hanabi", seed=2**40).rollout(40, break_when_any_done=False) for _ in "ab")
    assert first["next", "done"].sum() > 1
    assert (first == second).all()
