"""The torch MPE games against mpe2, which is put in the same state and given the same actions."""

import numpy as np
import pytest
import torch
from scipy import stats

import marl_envs as me
from marl_envs.collectors.fused import FusedRollout
from marl_envs.games.mpe.scenarios import SCENARIOS
from marl_envs.tracing import kernels

STEPS = 4
SIZED = [
    ("simple_spread", {"N": 1, "terminate_on_success": True}),
    ("simple_spread", {"N": 5, "local_ratio": 0.2}),
    ("simple_adversary", {"N": 4}),
    ("simple_reference", {"local_ratio": 0.9}),
    ("simple_tag", {"num_good": 3, "num_adversaries": 1, "num_obstacles": 0}),
    ("simple_tag", {"num_good": 2, "num_adversaries": 5, "terminate_on_success": True}),
    ("simple_world_comm", {"num_good": 1, "num_adversaries": 1, "num_obstacles": 0, "num_forests": 0, "num_food": 1}),
    ("simple_world_comm", {"num_good": 3, "num_adversaries": 2, "num_obstacles": 2, "num_forests": 3, "state": False}),
]
CASES = [(name, {"continuous_actions": continuous}) for name in SCENARIOS for continuous in (False, True)] + SIZED


def make(name, num_envs=3, seed=0, **options):
    return me.make(f"pettingzoo:mpe/{name}", num_envs=num_envs, seed=seed, backend="torch", **options)


def original(name, **options):
    return me.make(f"pettingzoo:mpe/{name}", seed=0, **options)


class Script:
    """Stands in for the original's generator, so that its reset draws the given goals."""

    def __init__(self, goals):
        self.goals = iter(goals)

    def integers(self, _):
        return next(self.goals)

    def uniform(self, low, high, size):
        return np.zeros(size)


def put(theirs, world, index):
    """Start an episode of the original from row `index` of `world`, a dict of tensors."""
    theirs.reset()
    game, row = theirs.unwrapped, {name: value[index].double().numpy().copy() for name, value in world.items()}
    game.scenario.reset_world(game.world, Script(row["goals"]))
    game.steps = int(row["steps"].item())
    for entity, place in zip(game.world.entities, [*row["position"], *row["landmarks"]], strict=True):
        entity.state.p_pos = place
    for agent, velocity in zip(game.world.agents, row["velocity"], strict=True):
        agent.state.p_vel = velocity
    for agent, message in zip(game.world.agents, row["message"], strict=False):
        agent.state.c = message


def compare(collector, theirs, scale=None, tolerance=2e-4):
    """Compare a batch with the original's play, up to the end of each env's episode. Return the rows compared.

    A `scale` below 1 crowds the bodies, and one above 1 puts some outside the arena. It also gives agents speed.
    """
    world = collector.env.world
    if scale is not None:
        rng = torch.Generator().manual_seed(collector.frames)
        world.position, world.landmarks = scale * world.position, scale * world.landmarks
        moves = torch.tensor([agent.movable for agent in theirs.unwrapped.world.agents])
        world.velocity = torch.randn(world.velocity.shape, generator=rng) * scale * moves[:, None]
    start = {name: value.clone() for name, value in vars(world).items() if torch.is_tensor(value)}
    batch, rows = next(collector), []
    actions = batch.select(*theirs.action_spec.keys(True, True))
    for index in range(len(batch)):
        put(theirs, start, index)
        if scale is None and "state" in batch:
            np.testing.assert_allclose(batch["state"][index, 0], theirs.unwrapped.state(), atol=tolerance)
        for step in range(batch.shape[1]):
            expected, got = theirs.step(actions[index, step])["next"], batch["next"][index, step]
            assert set(got.keys(True, True)) == set(expected.keys(True, True))
            for key, value in expected.items(True, True):
                assert got[key].dtype == value.dtype and got[key].shape == value.shape, key
                assert np.allclose(got[key].numpy(), value.numpy(), tolerance, tolerance), (key, got[key], value)
            rows.append(expected)
            if expected["done"]:
                break
    return rows


def twins(name, options, num_envs=3, compile=False, steps=STEPS):
    """Return a collector of ours that has played one episode at random, and the original."""
    env = make(name, num_envs, max_cycles=steps, **options)
    collector = me.Collector(env, None, frames_per_batch=num_envs * steps, seed=0, compile=compile)
    next(collector)
    return collector, original(name, max_cycles=steps, **options)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_specs_and_steps_are_the_originals(name, options):
    collector, theirs = twins(name, options, num_envs=2)
    for spec in ("observation_spec", "action_spec", "reward_spec", "done_spec"):
        assert getattr(collector.env, spec)[0] == getattr(theirs, spec)
    assert list(collector.env.group_map.items()) == list(theirs.group_map.items())
    for scale in (None, 0.2, 1.5):
        compare(collector, theirs, scale)


@pytest.mark.parametrize(("name", "options"), [case for case in SIZED if "terminate_on_success" in case[1]], ids=str)
def test_success_ends_an_episode_even_on_its_last_step(name, options):
    collector, theirs = twins(name, options, num_envs=12, steps=1)
    assert {bool(row["terminated"]) for row in compare(collector, theirs, 0.15)} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), CASES[1:18:2] + SIZED[::2], ids=str)
def test_the_recorded_graph_plays_the_originals_game(name, options, monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    collector, theirs = twins(name, options, compile=True)
    for scale in (None, 0.2):
        compare(collector, theirs, scale)
    assert collector._fused.steps == 3 * STEPS - 1, collector.compile_reason


@pytest.mark.slow
@pytest.mark.parametrize("name", ["simple_spread", "simple_world_comm"])
def test_the_compiled_code_plays_the_originals_game(name):
    collector, theirs = twins(name, {}, num_envs=17, compile=True)
    for scale in (None, 0.2, 1.5):
        compare(collector, theirs, scale)
    assert collector._fused.steps == 4 * STEPS - 1, collector.compile_reason


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attributes_are_set_as_on_the_original(compile, monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    collector, theirs = twins("simple_spread", {}, compile=compile)
    game = theirs.unwrapped
    for name, holder, value in [
        ("local_ratio", game, 0.1),
        ("world.damping", game.world, 0.6),
        ("max_cycles", game, 2),
    ]:
        collector.set_attr(name, value)
        setattr(holder, name.removeprefix("world."), value)
        rows = compare(collector, theirs, 0.3)
    assert len(rows) == 3 * 2 and collector.compiled == compile


def test_set_attr_refuses_a_new_size_or_a_bad_value():
    collector = me.Collector(make("simple_spread"), None, frames_per_batch=3)
    for name, value in [("N", 4), ("radius", 0.5), ("continuous_actions", True), ("local_ratio", 2), ("max_cycles", 0)]:
        with pytest.raises(ValueError, match=name):
            collector.set_attr(name, value)
    assert vars(collector.env.scenario) == vars(make("simple_spread").scenario)


@pytest.mark.parametrize("name", SCENARIOS)
def test_starts_follow_the_originals_law(name):
    """Each feature of the first state has the same law. So has their sum, which shows how they are related."""
    game, theirs = original(name).unwrapped, []
    game.reset(seed=0)
    for _ in range(300):
        game.reset()
        theirs.append(game.state())
    samples = make(name, 5000).reset()["state"].numpy(), np.array(theirs)
    ours, theirs = (np.column_stack([each, each.sum(1)]).round(4) for each in samples)
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001 / ours.shape[1]


def test_obstacles_start_further_in_than_agents():
    for name in ("simple_tag", "simple_world_comm"):
        env = make(name, 500)
        env.reset()
        assert 0.89 < env.world.landmarks.abs().max() <= 0.9 and 0.99 < env.world.position.abs().max() <= 1


def test_agents_in_one_place_do_not_push_each_other():
    env = make("simple_spread")
    td = env.reset()
    env.world.position = torch.zeros_like(env.world.position)
    env.step(td.set(("agents", "action"), torch.zeros(3, 3, dtype=torch.int64)))
    assert not env.world.velocity.any()


def test_unchecked_actions_are_clipped_as_in_the_original():
    options = {"continuous_actions": True, "run_type_checks": False}
    collector = me.Collector(
        make("simple_reference", **options),
        lambda td: td.set(("agents", "action"), torch.linspace(-1, 2, 90).view(3, 2, 15)),
        frames_per_batch=3,
    )
    next(collector)
    compare(collector, original("simple_reference", **options))


def test_the_world_keeps_no_graph_of_gradients():
    """It would grow from one episode to the next, and a second `backward` would fail."""
    env = make("simple_reference", continuous_actions=True)
    env.step(env.reset().set(("agents", "action"), torch.rand(3, 2, 15, requires_grad=True)))
    assert not any(value.requires_grad for value in vars(env.world).values())


def test_a_silent_guess_costs_nothing():
    env = make("simple_crypto", continuous_actions=True)
    after = env.step(env.reset().update(env.action_spec.zero()))["next"]
    assert not any(after[group, "reward"].any() for group in env.group_map)


@pytest.mark.parametrize("name", ["simple_spread_v4", "simple_spread-v4"])
def test_a_name_may_have_the_originals_version(name):
    assert make(name).group_map == original(name).group_map


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("simple_line", {}, ValueError, "no torch game 'simple_line'.*simple_spread_v4"),
        ("simple_spread_v2", {}, ValueError, "no torch game 'simple_spread_v2'"),
        ("simple", {"N": 2}, TypeError, "no option 'N'"),
        ("simple_spread", {"benchmark_data": True}, TypeError, "no option 'benchmark_data'"),
        ("simple_spread", {"N": 0}, ValueError, "N must be an integer of at least 1"),
        ("simple_spread", {"N": 2.5}, ValueError, "N must be an integer"),
        ("simple_spread", {"local_ratio": 1.5}, ValueError, "local_ratio must be a number from 0 to 1"),
        ("simple_spread", {"continuous_actions": "no"}, ValueError, "continuous_actions must be True or False"),
        ("simple_spread", {"render_mode": "human"}, ValueError, "render_mode"),
        ("simple_tag", {"max_cycles": 0}, ValueError, "max_cycles"),
        ("simple_world_comm", {"num_food": 0}, ValueError, "num_food"),
        ("simple", {"reset_options": {"level": 2}}, TypeError, "no reset options, got 'level'"),
    ],
)
def test_bad_options_are_refused(name, options, error, words):
    with pytest.raises(error, match=words):
        make(name, **options).reset()
