"""The torch Level-Based Foraging against lbforaging, which is put in the same state and given the same actions."""

import numpy as np
import pytest
import torch
from lbforaging.foraging.environment import ForagingEnv
from scipy import stats

import marl_envs as me
from marl_envs.collectors.fused import FusedRollout
from marl_envs.tracing import kernels
from marl_envs_adapters.suites import fast_foraging

STEPS = 8
CASES = [
    ("8x8-2p-2f-coop", {}),
    ("Foraging-2s-7x7-5p-3f-pen-v3", {"use_action_mask": False}),
    ("5x5-9p-2f", {"max_food_level": 2, "normalize_reward": False, "penalty": 0.5}),
    ("4x9-6p-3f-1s", {"observe_agent_levels": False, "state": False, "max_player_level": [1, 2, 3, 4, 5, 6]}),
    ("3x3-4p-1f", {"food_levels": "1.x"}),
    ("6x5-1p-4f", {"sight": 0, "field_size": np.array([5, 6])}),
    ("6x6-7p-4f", {"sight": 4}),
]


def make(name, num_envs=4, seed=0, **options):
    return me.make(f"lbforaging:{name}", num_envs=num_envs, seed=seed, backend="torch", **options)


def original(name, **options):
    return me.make(f"lbforaging:{name}", seed=0, **options)


def twins(name, options, num_envs=4, compile=False, steps=STEPS):
    """Return a collector of ours that has played one batch at random, and the original."""
    options = {"max_episode_steps": steps - 2} | options
    env = make(name, num_envs, **options)
    collector = me.Collector(env, None, frames_per_batch=num_envs * steps, seed=0, compile=compile)
    next(collector)
    return collector, original(name, **options)


def put(theirs, world, index):
    """Start an episode of the original from row `index` of `world`, a dict of tensors."""
    theirs.reset()
    game, row = theirs.unwrapped, {name: value[index].int().tolist() for name, value in world.items()}
    game.field[:] = 0
    for y, x, level in row["foods"]:
        game.field[y, x] += level
    for player, (y, x, level) in zip(game.players, row["players"], strict=True):
        player.position, player.level = (y, x), level
    (game._food_spawned,), (game.current_step,) = row["spawned"], row["steps"]
    game._gen_valid_moves()


def compare(collector, theirs):
    """Compare a batch with the original's play, up to the end of each env's episode. Return the rows compared."""
    start = {name: value.clone() for name, value in vars(collector.env.world).items()}
    batch, rows = next(collector), []
    for index in range(len(batch)):
        put(theirs, start, index)
        for step in batch[index].unbind(0):
            expected = theirs.step(step.select(("agents", "action")))["next"]
            assert set(step["next"].keys(True, True)) == set(expected.keys(True, True))
            for key, value in expected.items(True, True):
                got = step["next"][key]
                assert got.dtype == value.dtype and got.shape == value.shape, key
                assert np.allclose(got.numpy(), value.numpy(), 1e-6, 0), (key, got, value)
            rows.append(expected)
            if expected["done"]:
                break
    return rows


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_specs_and_steps_are_the_originals(name, options, monkeypatch):
    monkeypatch.setattr(fast_foraging.FastForaging, "_make_gym_obs", ForagingEnv._make_gym_obs)
    collector, theirs = twins(name, options)
    for spec in ("observation_spec", "action_spec", "reward_spec", "done_spec"):
        assert getattr(collector.env, spec)[0] == getattr(theirs, spec)
    assert collector.env.group_map == theirs.group_map
    for _ in range(2):
        compare(collector, theirs)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_crowded_field_has_every_event_as_in_the_original(compile):
    collector, theirs = twins("2s-5x5-7p-2f-pen", {}, num_envs=33, compile=compile)
    rows = torch.stack(compare(collector, theirs) + compare(collector, theirs))
    places = rows["state"].unflatten(1, (-1, 3))[:, 2:, :2]
    assert ((places[:, None] == places[:, :, None]).all(-1).sum(-1) > 1).any(), "two players share a cell"
    assert ((rows["agents", "reward"] > 0).sum(1) > 1).any(), "two players load a food together"
    assert (rows["agents", "reward"] < 0).any() and rows["terminated"].any() and rows["truncated"].any()
    assert collector.compiled == compile, collector.compile_reason


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), CASES[:4], ids=str)
def test_the_recorded_graph_plays_the_originals_game(name, options, monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    collector, theirs = twins(name, options, compile=True)
    compare(collector, theirs)
    assert collector._fused.steps == 2 * STEPS - 1, collector.compile_reason


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attributes_are_set_as_on_the_original(compile, monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    collector, theirs = twins("6x6-5p-2f", {}, compile=compile)
    for name, value in {"sight": 1, "penalty": 0.3, "force_coop": True, "max_food_level": np.array([3, 3])}.items():
        collector.set_attr(name, value)
        setattr(theirs.unwrapped, name, value)
    assert any((row["agents", "reward"] == -0.3).any() for row in compare(collector, theirs))
    assert set(collector.env.world.foods[..., 2].unique().tolist()) - {0} == {3}
    assert collector.compiled == compile, collector.compile_reason


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("sight", -1, "sight must be"), ("players", 3, "players is fixed"), ("max_food_level", 5, "levels up to 4")],
)
def test_a_bad_attribute_is_refused_and_changes_nothing(name, value, words):
    collector = me.Collector(make("8x8-2p-2f"), None, frames_per_batch=4)
    with pytest.raises(ValueError, match=words):
        collector.set_attr(name, value)
    assert collector.env.scenario == make("8x8-2p-2f").scenario


def test_a_curriculum_of_levels_resumes():
    """A load sets each attribute once, so it passes through levels that do not fit together."""
    first, second = (
        me.Collector(make("8x8-2p-2f", max_episode_steps=2), None, frames_per_batch=12, seed=0) for _ in range(2)
    )
    for name, level in [("max_food_level", 3), ("min_food_level", 3), ("max_food_level", 4)]:
        first.set_attr(name, level)
    second.load_state_dict(first.state_dict())
    assert (next(second) == next(first)).all() and second.env.world.foods[..., 2].max() == 4


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("min_food_level", 3, "is above"), ("food_levels", "1.x", "one of them"), ("max_food_level", None, "up to 2")],
)
def test_levels_that_do_not_fit_together_are_refused_at_the_next_reset(name, value, words, compile, monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    env = make("8x8-2p-2f", max_food_level=2, max_episode_steps=2)
    collector, old = me.Collector(env, None, frames_per_batch=12, compile=compile), getattr(env.scenario, name)
    next(collector)
    collector.set_attr(name, value)
    with pytest.raises(ValueError, match=words):
        next(collector)
    collector.set_attr(name, old)
    collector.reset()
    assert next(collector)["next", "done"].any()


def features(starts, foods):
    """Return each number of the first states, and some that show how places and levels are related."""
    things = starts.reshape(len(starts), -1, 3)
    gaps = np.abs(things[:, :, None, :2] - things[:, None, :, :2]).sum(-1) + 99 * np.eye(things.shape[1])
    food, player = things[:, :foods, 2], things[:, foods:, 2]
    related = [(food > 0).sum(1), player.sum(1), food.max(1) - np.sort(player)[:, :3].sum(1)]
    return np.column_stack([starts, gaps.min(-1), *related])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("8x8-2p-2f-coop", {}),
        ("9x7-5p-3f", {}),
        ("9x7-4p-3f", {"food_levels": "1.x"}),
        ("8x8-3p-2f", {"min_player_level": [1, 1, 3], "max_player_level": [1, 2, 5], "min_food_level": [1, 4]}),
        ("8x8-2p-2f", {"min_food_level": [1, 5], "max_food_level": [2, 7]}),
        pytest.param("5x5-6p-2f", {}, marks=pytest.mark.slow),  # It often has no room for the second food.
    ],
    ids=str,
)
def test_starts_follow_the_originals_law(name, options, count=500):
    game, theirs = original(name, **options).unwrapped, []
    game.reset(seed=0)
    for _ in range(count):
        for player in game.players:
            player.position = None  # As the adapter does, so that a start does not depend on the last episode.
        game.reset()
        foods = [(y, x, game.field[y, x]) for y, x in np.argwhere(game.field)]
        absent = [(-1, -1, 0)] * (game.max_num_food - len(foods))
        theirs.append(np.ravel(foods + absent + [(*player.position, player.level) for player in game.players]))
    starts = make(name, 10 * count, **options).reset()["state"].numpy(), np.array(theirs)
    ours, theirs = (features(each, game.max_num_food) for each in starts)
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001 / ours.shape[1]
    things = starts[0].reshape(10 * count, -1, 3)
    gaps = ours[:, starts[0].shape[1] :][:, : things.shape[1]]
    assert (gaps[things[..., 2] > 0] > 0).all(), "nothing starts on top of anything else"


@pytest.mark.parametrize("backend", ["python", "torch"])
@pytest.mark.parametrize(
    ("name", "food_levels", "levels"),
    [
        ("2p-4f", "2.x", {1, 2}),
        ("2p-4f", "1.x", {1}),
        ("4p-4f", "1.x", {1, 2}),
        ("2p-4f-coop", "1.x", {2}),
        ("1p-4f", "1.x", {1}),
    ],
)
def test_the_foods_of_version_1_are_a_level_lighter(backend, name, food_levels, levels):
    env = me.make(f"lbforaging:12x12-{name}", 4, seed=0, backend=backend, food_levels=food_levels, max_player_level=1)
    assert set(env.reset()["state"][:, 2:12:3].unique().tolist()) == levels


@pytest.mark.parametrize("backend", ["python", "torch"])
def test_an_id_from_the_papers_leads_to_their_foods(backend):
    with pytest.raises(ValueError, match="pass food_levels='1.x'"):
        me.make("lbforaging:Foraging-15x15-3p-5f-v2", backend=backend)


@pytest.mark.parametrize("backend", ["python", "torch"])
@pytest.mark.parametrize("options", [{"food_levels": 1}, {"food_levels": "1.x", "max_food_level": 2}], ids=str)
def test_bad_food_levels_are_refused(backend, options):
    with pytest.raises(ValueError, match="food_levels"):
        me.make("lbforaging:8x8-2p-2f", backend=backend, **options)


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("8x8-2p", {}, ValueError, "Unknown Level-Based Foraging task '8x8-2p'"),
        ("8x8-2p-2f-v4", {}, ValueError, "Unknown Level-Based Foraging task"),
        ("2x8-2p-2f", {}, ValueError, "field_size must be an integer of at least 3"),
        ("3x3-9p-1f", {}, ValueError, "no room for 9 players"),
        ("8x8-2p-0f", {}, ValueError, "max_num_food"),
        ("8x8-2p-2f", {"grid_observation": True}, ValueError, "grid_observation"),
        ("8x8-2p-2f", {"frame_skip": 2}, TypeError, "no option 'frame_skip'"),
        ("8x8-2p-2f", {"penalty": float("nan")}, ValueError, "penalty"),
        ("8x8-2p-2f", {"force_coop": "no"}, ValueError, "force_coop must be True or False"),
        ("8x8-2p-2f", {"min_food_level": 3}, ValueError, "below min_food_level=3"),
        ("8x8-2p-2f", {"min_player_level": 3}, ValueError, "is above max_player_level"),
        ("8x8-2p-2f", {"max_player_level": [1, 2, 3]}, ValueError, "a list of 2"),
        ("8x8-2p-2f", {"render_mode": "human"}, ValueError, "render_mode"),
        ("8x8-2p-2f", {"reset_options": {"level": 2}}, TypeError, "no reset options, got 'level'"),
    ],
)
def test_bad_options_are_refused(name, options, error, words):
    with pytest.raises(error, match=words):
        make(name, **options).reset()
