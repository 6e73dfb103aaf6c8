"""The torch RWARE against rware, which is put in the same state and given the same actions and draws."""

import gymnasium
import networkx
import numpy as np
import pytest
import torch
from rware.warehouse import Direction, ObservationType, RewardType, Shelf
from scipy import stats

import marl_envs as me
from marl_envs.collectors.fused import FusedRollout
from marl_envs.games.warehouse import EMPTY, FORWARD, REQUESTED, SHELF, Warehouse
from marl_envs.tracing import kernels

STEPS = 6
SHED = "x.xx\n.x.x\n.gg."
CASES = [
    ("tiny-4ag", {}),
    ("rware-small-2ag-easy-v2", {"reward_type": RewardType.GLOBAL, "sensor_range": 2, "max_inactivity_steps": 3}),
    ("medium-5ag-hard", {"normalised_coordinates": True, "state": False}),
    ("large-1ag-hard", {"sensor_range": 0, "observation_type": ObservationType.FLATTENED, "msg_bits": 0}),
    ("tiny-3ag", {"column_height": 2, "shelf_rows": 2, "shelf_columns": 1, "max_steps": None}),
    ("tiny-5ag", {"layout": SHED, "request_queue_size": 3, "reward_type": RewardType.TWO_STAGE}),
]


class Scripted(Warehouse):
    """Takes the draws for new requests from `draws`, where the original's stand-in can read them too."""

    def _request_draws(self):
        return self.draws


class Script:
    """Stands in for the original's generator. It picks by rank among the candidates in reading order."""

    def __init__(self, game, draws):
        self.game, self.draws = game, draws

    def choice(self, candidates):
        wanted = {(shelf.x, shelf.y) for shelf in self.game.request_queue}
        self.turn = next(i for i, goal in enumerate(self.game.goals) if goal in wanted and i > self.turn)
        ordered = sorted(candidates, key=lambda shelf: (shelf.y, shelf.x))
        return ordered[int(self.draws[self.turn] * len(ordered))]


def make(name, num_envs=4, seed=0, **options):
    return me.make(f"rware:{name}", num_envs=num_envs, seed=seed, backend="torch", **options)


def original(name, **options):
    return me.make(f"rware:{name}", seed=0, **options)


def mostly_forward(td):
    action = (8 * torch.rand(td["agents", "mask"].shape)).long()
    return td.set(("agents", "action"), torch.where(action > 4, FORWARD, action))


def twins(name, options, num_envs=4, compile=False, steps=STEPS):
    """Return a collector of ours that has played one batch, and the original."""
    options = {"max_steps": steps - 1} | options
    env = Scripted(name, num_envs, seed=0, **options)
    env.draws = torch.rand(num_envs, len(env._goals), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    collector = me.Collector(env, mostly_forward, frames_per_batch=num_envs * steps, seed=0, compile=compile)
    next(collector)
    return collector, original(name, **options)


def crowd(env, seed):
    """Gather the robots near a goal or a shelf, and load some. As in play, every shelf on a highway is carried."""
    rng, world, floor = np.random.default_rng(seed), env.world, env.scenario.floor()
    places, homes = np.argwhere(floor != ""), np.flatnonzero(floor == "x")
    cells, loads, maps = [], [], []
    for _ in range(len(world.cell)):
        centre = places[rng.choice(env._goals if rng.random() < 0.6 else homes)]
        distance = np.abs(places - centre).sum(1) + rng.choice([1, 3, 5]) * rng.random(len(places))
        cell = rng.permutation(distance.argsort()[: env.scenario.n_agents])
        loaded = (rng.random(len(cell)) < 0.5) & (np.arange(len(cell)) < len(homes))
        standing = rng.permutation(np.setdiff1d(homes, cell[loaded]))
        shelves = np.concatenate([cell[loaded], standing])[: len(homes)]
        row = np.full(floor.size, EMPTY)
        row[shelves] = SHELF
        nearly_first = (np.arange(len(shelves)) + 6 * rng.random(len(shelves))).argsort()
        row[shelves[nearly_first[: env.scenario.request_queue_size]]] = REQUESTED
        cells.append(cell), loads.append(loaded), maps.append(row)
    world.cell, world.shelves = (torch.tensor(np.array(each), dtype=torch.int32) for each in (cells, maps))
    world.loaded = torch.tensor(np.array(loads))
    world.has_delivered = world.loaded & torch.tensor(rng.random(world.loaded.shape) < 0.5)
    world.direction = torch.tensor(rng.integers(4, size=world.cell.shape), dtype=torch.int32)


def put(game, world, index):
    """Put the original in the state of row `index` of `world`, a dict of tensors."""
    row, width = {name: value[index].tolist() for name, value in world.items()}, game.grid_size[1]
    Shelf.counter = 0
    shelves = {cell: Shelf(cell % width, cell // width) for cell, kind in enumerate(row["shelves"]) if kind}
    game.shelfs = list(shelves.values())
    game.request_queue = [shelf for cell, shelf in shelves.items() if row["shelves"][cell] == REQUESTED]
    for i, robot in enumerate(game.agents):
        robot.y, robot.x = divmod(row["cell"][i], width)
        robot.dir, robot.has_delivered = Direction(row["direction"][i]), row["has_delivered"][i]
        robot.carrying_shelf = shelves[row["cell"][i]] if row["loaded"][i] else None
    (game._cur_steps,), (game._cur_inactive_steps,) = row["steps"], row["idle_steps"]
    game._recalc_grid()


def compare(collector, theirs, crowded=True):
    """Compare a batch with the original's play, up to the end of each env's episode. Return the rows compared."""
    env, game = collector.env, theirs.unwrapped
    if crowded:
        crowd(env, seed=collector.frames)
    start = {name: value.clone() for name, value in vars(env.world).items()}
    batch, rows = next(collector), []
    for index in range(len(batch)):
        game.np_random = np.random.default_rng(0)
        theirs.reset()
        put(game, start, index)
        game.np_random = script = Script(game, env.draws[index])
        for step in batch[index].unbind(0):
            script.turn = -1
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
def test_specs_and_steps_are_the_originals(name, options):
    collector, theirs = twins(name, options, num_envs=3)
    for spec in ("observation_spec", "action_spec", "reward_spec", "done_spec"):
        assert getattr(collector.env, spec)[0] == getattr(theirs, spec)
    assert collector.env.group_map == theirs.group_map
    for crowded in (False, True):
        compare(collector, theirs, crowded)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_crowded_warehouse_has_every_event_as_in_the_original(compile):
    collector, theirs = twins("tiny-4ag", {"max_inactivity_steps": 4}, num_envs=33, compile=compile)
    rows = torch.stack(compare(collector, theirs) + compare(collector, theirs))
    assert set(rows["agents", "reward"].sum((1, 2)).tolist()) == {0, 1, 2}
    assert rows["terminated"].any() and rows["truncated"].any()
    assert collector.compiled == compile, collector.compile_reason


def test_a_delivery_may_request_the_shelf_on_the_second_goal():
    collector, theirs = twins("tiny-2ag", {"layout": "xx\ngg", "request_queue_size": 1}, num_envs=8, steps=2)
    world = collector.env.world
    world.cell, world.loaded = torch.tensor([[2, 3]] * 8, dtype=torch.int32), torch.ones_like(world.loaded)
    world.shelves = torch.tensor([[EMPTY, EMPTY, REQUESTED, SHELF]] * 8, dtype=torch.int32)
    assert 2 in [row["agents", "reward"].sum() for row in compare(collector, theirs, crowded=False)]


def moves_that_differ(name, count, **options):
    """Count the crowded states in which a step leaves the robots elsewhere than the original's does."""
    env, theirs = make(name, count, **options), original(name, **options)
    td, game, differ = env.reset(), theirs.unwrapped, 0
    theirs.reset()
    crowd(env, seed=0)
    torch.manual_seed(0)
    start, actions = dict(vars(env.world)), torch.where(torch.rand(env.world.cell.shape) < 0.9, FORWARD, 0)
    env.step(td.set(("agents", "action"), actions))
    game._make_obs = lambda robot: None
    for index in range(count):
        put(game, start, index)
        game.step(actions[index].tolist())
        differ += [robot.y * game.grid_size[1] + robot.x for robot in game.agents] != env.world.cell[index].tolist()
    return differ


@pytest.mark.parametrize("robots", [3, 4, 5])
def test_up_to_five_robots_settle_ties_as_in_the_original(robots):
    assert moves_that_differ(f"tiny-{robots}ag-hard", 400, column_height=2) == 0


@pytest.mark.slow
def test_more_robots_differ_only_in_ties_that_the_order_of_a_set_decides(monkeypatch):
    """The original is made to list each part of its graph in the order of insertion, unless that is a lone pair."""
    subgraph = networkx.DiGraph.subgraph

    def in_order(graph, nodes):
        return (
            subgraph(graph, nodes) if len(nodes) <= 3 else networkx.subgraph_view(graph, filter_node=nodes.__contains__)
        )

    monkeypatch.setattr(networkx.DiGraph, "subgraph", in_order)
    assert moves_that_differ("tiny-12ag-hard", 300) == 0


def test_a_ring_turns_and_keeps_others_out():
    env = make("tiny-6ag", 1)
    td = env.reset()
    env.world.cell = torch.tensor([[2, 3, 0, 1, 11, 10]], dtype=torch.int32)
    env.world.direction = torch.tensor([[2, 2, 3, 1, 2, 0]], dtype=torch.int32)
    env.step(td.set(("agents", "action"), torch.full((1, 6), FORWARD)))
    assert env.world.cell.tolist() == [[2, 3, 1, 11, 10, 0]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), CASES[1::2], ids=str)
def test_the_recorded_graph_plays_the_originals_game(name, options, monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    collector, theirs = twins(name, options, compile=True)
    compare(collector, theirs)
    assert collector._fused.steps == 2 * STEPS - 1, collector.compile_reason


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attributes_are_set_as_on_the_original(compile, monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    collector, theirs = twins("tiny-4ag", {}, num_envs=8, compile=compile)
    for name, value in {"reward_type": RewardType.TWO_STAGE, "max_steps": 4, "request_queue_size": 9}.items():
        collector.set_attr(name, value)
        setattr(theirs.unwrapped, name, value)
    assert any((row["agents", "reward"] == 0.5).any() for row in compare(collector, theirs))
    assert ((collector.env.world.shelves == REQUESTED).sum(1) == 9).all()
    assert collector.compiled == compile, collector.compile_reason


def test_starts_follow_the_originals_law(count=500):
    """Each number of the first state has the same law, and so have the gaps between robots and their shelves."""
    env, theirs = original("tiny-5ag", column_height=2), []
    for _ in range(count):
        theirs.append(env.reset()["state"])
    starts, features = (make("tiny-5ag", 10 * count, column_height=2).reset()["state"], torch.stack(theirs)), []
    for state in starts:
        places, maps = state[:, :35].unflatten(1, (5, 7))[..., :2], state[:, 35:].unflatten(1, (2, -1))
        gaps = torch.cdist(places, places, p=1) + 99 * torch.eye(5)
        assert gaps.min() == 1 and (maps.sum(2) == torch.tensor([8, 5])).all() and (maps[:, 0] >= maps[:, 1]).all()
        on_requests = maps[:, 1].gather(1, (places[..., 0] + 10 * places[..., 1]).long()).sum(1, keepdim=True)
        features.append(torch.cat([state, gaps.amin(2), on_requests], 1).numpy())
    assert stats.ks_2samp(*features, method="asymp").pvalue.min() > 0.001 / features[0].shape[1]


def test_a_new_request_is_any_unrequested_shelf_with_equal_chance():
    env = make("tiny-1ag", 2000, layout="xxxxx\n..g..", request_queue_size=2)
    td = env.reset()
    env.world.cell, env.world.loaded = torch.full_like(env.world.cell, 7), torch.ones_like(env.world.loaded)
    env.world.shelves = torch.tensor([1, 2, 0, 1, 1, 0, 0, 2, 0, 0], dtype=torch.int32).repeat(2000, 1)
    env.step(td.set(("agents", "action"), torch.zeros(2000, 1, dtype=torch.int64)))
    counts = (env.world.shelves == REQUESTED).sum(0)
    assert (
        counts[1] == counts[[0, 3, 4]].sum() == counts.sum() / 2 and stats.chisquare(counts[[0, 3, 4]]).pvalue > 0.001
    )


@pytest.mark.parametrize("size", ["tiny", "small", "medium", "large"])
@pytest.mark.parametrize("level", ["3ag-easy", "19ag", "5ag-hard"])
def test_a_name_gives_the_registered_warehouse(size, level):
    game = gymnasium.make(f"rware-{size}-{level}-v2", disable_env_checker=True).unwrapped
    rules = make(f"{size}-{level}", 1).scenario
    assert ((rules.floor() != "x") == game.highways).all()
    assert [(x, y) for y, x in np.argwhere(rules.floor() == "g")] == game.goals
    for option in ("n_agents", "request_queue_size", "sensor_range", "max_steps", "max_inactivity_steps"):
        assert getattr(rules, option) == getattr(game, option)


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("huge-2ag", {}, ValueError, "Unknown RWARE task 'huge-2ag'"),
        ("tiny-2ag-v1", {}, ValueError, "Unknown RWARE task"),
        ("tiny-16ag-easy", {}, ValueError, "request_queue_size must be below 32"),
        ("tiny-2ag", {"n_agents": 111}, ValueError, "too few for n_agents=111"),
        ("tiny-2ag", {"msg_bits": 2}, ValueError, "msg_bits must be 0"),
        ("tiny-2ag", {"observation_type": ObservationType.IMAGE}, ValueError, "observation_type must be FLATTENED"),
        ("tiny-2ag", {"image_observation_layers": []}, TypeError, "no option 'image_observation_layers'"),
        ("tiny-2ag", {"reward_type": 1}, ValueError, "reward_type must be"),
        ("tiny-2ag", {"shelf_columns": 2}, ValueError, "shelf_columns must be odd"),
        ("tiny-2ag", {"layout": "xx.\ng."}, ValueError, "layout must be a rectangle"),
        ("tiny-2ag", {"layout": "xxx\n..."}, ValueError, "at least one g"),
        ("tiny-2ag", {"max_steps": -1}, ValueError, "max_steps"),
        ("tiny-2ag", {"reset_options": {"level": 2}}, TypeError, "no reset options, got 'level'"),
    ],
)
def test_bad_options_are_refused(name, options, error, words):
    with pytest.raises(error, match=words):
        make(name, **options).reset()
