"""The torch Overcooked against overcooked-ai, which is put in the same state and given the same actions."""

import pytest
import torch
from overcooked_ai_py.mdp.actions import Direction
from overcooked_ai_py.mdp.overcooked_mdp import ObjectState, SoupState

import marl_envs as me
from marl_envs.games.overcooked.kitchen import DISH, FULL_SOUP, IDLE, INTERACT, NOTHING, ONION
from marl_envs.games.overcooked.layouts import COUNTER, FLOOR, LAYOUTS, POT
from marl_envs_adapters.suites.overcooked_rules import recipes_of

STEPS = 4
TINY = """
    XXPXX
    S1X2S
    P   P
    XODOX"""  # Both cooks reach one counter, and they often collide.
PRICES = {"shaping_weight": 0.5, "delivery_reward": 7, "rew_shaping_params": {"DISH_PICKUP_REWARD": 2}}
CASES = [(name, {}) for name in LAYOUTS] + [
    ("cramped_room", {"grid": TINY, "cook_time": 2, **PRICES}),
    ("coordination_ring", {"cook_time": 0, "horizon": 41, "state": False}),
]


def make(name, num_envs=2, **options):
    return me.make(f"overcooked:{name}", num_envs=num_envs, seed=0, backend="torch", **options)


def policy(td):
    """Interact half of the time."""
    return td.set(("agents", "action"), torch.randint(2 * INTERACT, td["agents"].shape).clamp(max=INTERACT))


def twins(name, options, num_envs, compile=False, steps=STEPS):
    torch.manual_seed(0)
    collector = me.Collector(
        make(name, num_envs, **options), policy, frames_per_batch=num_envs * steps, compile=compile
    )
    next(collector)
    return collector, me.make(f"overcooked:{name}", **options)


def scatter(env):
    """Put the cooks anywhere, with anything in hand, on the counters and in the pots, at any time near the end."""
    world, tiles = env.world, torch.tensor(env._layout.tiles)

    def below(high, like):
        return torch.randint(high, like.shape, dtype=torch.int32)

    envs = len(world.cell)
    world.cell = torch.multinomial((tiles == FLOOR).float().expand(envs, -1), 2).int()
    world.facing = below(4, world.facing)
    world.held = torch.tensor([NOTHING, NOTHING, 1, 2, 3, ONION, ONION, DISH, DISH]).int()[below(9, world.held)]
    clutter = (torch.rand(world.item.shape) < torch.rand(envs, 1) ** 3) & (tiles == COUNTER)
    onions = below(FULL_SOUP + 1, world.item) * (tiles == POT)
    world.item = below(DISH + 1, world.item) * clutter + onions
    timer = (below(5, world.timer) - 2).clamp(IDLE, env._kitchen.cook_time)
    world.timer = torch.where(onions > 0, timer, IDLE) * (tiles == POT)
    world.steps = (env.scenario.horizon - 1 - below(45, world.steps)).relu()


def put(theirs, row, height, cook_time):
    """Start an episode of the original from `row`, one env of our world as lists."""
    theirs.reset()
    state = theirs.unwrapped.current

    def thing(item, cell, timer=0):
        place = divmod(cell, height)
        if item > FULL_SOUP:
            return ObjectState("onion" if item == ONION else "dish", place)
        return SoupState(
            place, [ObjectState("onion", place) for _ in range(item)], -1 if timer == IDLE else cook_time - timer
        )

    with recipes_of(theirs.unwrapped.mdp):
        state.timestep = row["steps"][0]
        for cook, cell, facing, held in zip(state.players, row["cell"], row["facing"], row["held"], strict=True):
            cook.update_pos_and_or(divmod(cell, height), Direction.INDEX_TO_DIRECTION[facing])
            if held:
                cook.set_object(thing(held, cell))
        for cell, (item, timer) in enumerate(zip(row["item"], row["timer"], strict=True)):
            if item:
                state.add_object(thing(item, cell, timer))


def assert_equal(ours, theirs):
    assert set(ours.keys(True, True)) == set(theirs.keys(True, True))
    for key, value in theirs.items(True, True):
        assert ours[key].dtype == value.dtype and torch.equal(ours[key], value), key


def compare(collector, theirs):
    """Compare a batch from scattered states with the original's play, up to the end of each episode. Return it."""
    env = collector.env
    scatter(env)
    start = {name: value.tolist() for name, value in vars(env.world).items()}
    batch = next(collector)
    for index, episode in enumerate(batch):
        put(theirs, {name: rows[index] for name, rows in start.items()}, env._layout.height, env._kitchen.cook_time)
        for step, row in enumerate(episode):
            assert_equal(row["next"], theirs.step(row.select(("agents", "action")))["next"])
            if row["next", "done"]:
                if step + 1 < len(episode):
                    assert torch.equal(
                        episode["agents", "observation"][step + 1], theirs.reset()["agents", "observation"]
                    )
                break
    return batch["next"]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_specs_starts_and_steps_are_the_originals(name, options):
    collector, theirs = twins(name, options, num_envs=12)
    for spec in ("observation_spec", "action_spec", "reward_spec", "done_spec"):
        assert getattr(collector.env, spec)[0] == getattr(theirs, spec)
    assert collector.env.group_map == theirs.group_map
    assert_equal(make(name, **options).reset()[0], theirs.reset())
    compare(collector, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("compile", [False, True])
def test_every_reward_is_the_originals_in_a_crowded_kitchen(compile):
    collector, theirs = twins(*CASES[5], num_envs=200, compile=compile)
    after = compare(collector, theirs)
    assert collector.compiled == compile, collector.compile_reason
    assert set(after["agents", "info", "shaped_reward"].unique().tolist()) == {0, 2, 3, 5}
    assert (after["reward"] >= 7).any() and after["truncated"].any()


def test_attributes_are_set_as_on_the_original():
    collector, theirs = twins(*CASES[5], num_envs=32)
    for name, value in {"shaping_weight": 2.0, "horizon": 50}.items():
        collector.set_attr(name, value)
        setattr(theirs.unwrapped, name, value)
    after = compare(collector, theirs)
    assert after["truncated"].any() and after["agents", "info", "shaped_reward"].any()


@pytest.mark.parametrize(
    "option",
    [
        *({"horizon": 0}, {"cook_time": 1.5}, {"shaping_weight": float("nan")}, {"delivery_reward": "20"}),
        *({"rew_shaping_params": {"SOUP": 1}}, {"grid": ""}, {"grid": TINY + "X"}),
        *({"grid": TINY.replace(old, new)} for old, new in [("OX", "TX"), ("2", "1"), ("D", "X"), ("XXP", "X P")]),
    ],
    ids=repr,
)
def test_a_bad_value_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make("cramped_room", **option)


def test_a_layout_with_other_recipes_is_refused():
    with pytest.raises(ValueError, match="no torch layout 'counter_circuit'"):
        make("counter_circuit")


def test_the_original_names_a_bad_grid_too():
    with pytest.raises(ValueError, match="grid.*Ragged"):
        me.make("overcooked:cramped_room", grid=TINY + "X")
