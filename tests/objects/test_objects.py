"""Walking, reading and restoring a user's objects."""

import array
import collections
import dataclasses
import functools
import gc
import itertools
import math
import queue
import random
import sqlite3
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from marl_envs import rng
from marl_envs.objects.code import Reach, follow, is_shared, names
from marl_envs.objects.places import ABSENT, Place, is_transparent, walk
from marl_envs.objects.snapshot import Snapshot, differences, equal
from marl_envs.tracing.engine import Engine
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.scope import Scope

USED, UNUSED, BY_NAME = [1], [2], [3]


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    inner: list


class Base:
    def play(self):
        return USED


class Game(Base):
    table, unread = [4], [5]

    def __init__(self):
        self.own, self.spare = [6], [UNUSED]

    def play(self):
        return super().play(), self.table, self.own

    def render(self):
        return UNUSED


def everything(root):
    return walk([(("root",), Place.of(root))])


def reached(reach):
    return [place.get() for place in reach.places.values() if type(place.get()) is list]


def in_a_closure(value):
    return lambda: value


def in_a_thread_local(value):
    local = threading.local()
    local.value = value
    return local


def in_an_object_array(value):
    found = np.empty(1, object)
    found[0] = value
    return found


HOLDERS = [
    lambda value: [value],
    lambda value: (0, value),
    lambda value: collections.deque([value]),
    lambda value: {(1, 2): value},
    lambda value: collections.defaultdict(list, key=value),
    lambda value: types.SimpleNamespace(part=value),
    lambda value: functools.partial(print, value),
    lambda value: lambda default=value: None,
    lambda value: lambda *, default=value: None,
    lambda value: [value].append,
    Slotted,
    in_a_closure,
    in_a_thread_local,
    in_an_object_array,
]


@given(st.lists(st.sampled_from(HOLDERS), max_size=5))
def test_a_value_is_found_followed_and_restored_in_any_nest(holders):
    state = types.SimpleNamespace(count=1, items=[1], array=np.zeros(2), tensor=torch.zeros(2), dice=random.Random(0))
    root = functools.reduce(lambda inner, hold: hold(inner), holders, state)
    places = everything(root)
    (path,) = [path for path, place in places.items() if place.get() is state]
    assert follow(root, path[1:]).get() is state
    before = Snapshot(places)
    assert not before.changes()
    state.count, state.added = 2, True
    state.items.append(2), state.array.fill(1), state.tensor.add_(1), state.dice.random()
    assert before.changes() == [path, *((*path, name) for name in ("count", "items", "array", "tensor", "dice"))]
    before.restore()
    assert not before.changes() and not hasattr(state, "added")
    assert (state.count, state.items, state.array.sum(), state.tensor.sum()) == (1, [1], 0, 0)
    assert state.dice.random() == random.Random(0).random()


def test_looking_adds_no_key_and_asks_no_proxy():
    class Proxy:
        __slots__ = ()

        def __getattribute__(self, name):
            pytest.fail(f"The walk asked for {name}.")

    table = collections.defaultdict(list, key=Proxy())
    place = everything(table)["root", "key"]
    Snapshot(everything(table)).restore()
    del table["key"]
    assert place.get() is ABSENT and not table


@pytest.mark.parametrize(
    "look",
    [
        lambda game: ("game", "level") in Snapshot(walk([(("game",), Place.of(game))])).values,
        lambda game: ("game", "level") in Reach({"game": game}).places,
        lambda game: ("env", "level") in StateGuard(game, Scope(Engine()), everything=True).values,
        lambda game: not rng.draws_globally(game),
    ],
    ids=["walk", "reach", "guard", "draws"],
)
def test_a_weak_dict_may_lose_entries_while_it_is_searched(look):
    """pyglet keeps its images in one, so a foraging game that has been drawn leaves entries for the collector."""
    thresholds = gc.get_threshold()
    try:
        for allocations in range(1, 400, 3):  # The garbage is collected after this many, at each point of the search.
            gc.disable()
            gc.collect(0)
            game = types.SimpleNamespace(images=weakref.WeakValueDictionary(), level=1)
            for name in "abcdefgh":
                image = game.images[name] = Base()
                image.cycle = image
            del image
            gc.set_threshold(gc.get_count()[0] + allocations)
            gc.enable()
            assert look(game)
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()


def test_a_snapshot_leaves_the_global_generators_alone():
    before = Snapshot(everything([random.random, np.random.rand]))
    draws = random.random(), np.random.rand()
    before.restore()
    assert random.random() != draws[0] and np.random.rand() != draws[1]


def test_code_reaches_only_the_globals_and_class_attributes_that_it_names():
    game = Game()
    assert sorted(reached(Reach({"game": game}, ["play"], named_only=True))) == [[1], [4], [6]]
    reach = Reach({"game": game}, ["play"])
    assert game.spare in reached(reach) and Game.unread not in reached(reach)
    shared = [place.get() for place in reach.places.values() if is_shared(place) and type(place.get()) is list]
    assert sorted(shared) == [[1], [4]]
    assert all(follow(game, path[1:]).get() is place.get() for path, place in reach.places.items())


def test_a_computed_name_reaches_all_the_data_of_a_module():
    def read(name):
        return getattr(sys.modules["tests.objects.test_objects"], name)

    assert BY_NAME in reached(Reach({"read": read}))


def test_a_search_past_its_limit_says_so():
    assert Reach({"small": [[]] * 5}, limit=9).complete and not Reach({"large": [[]] * 9}, limit=9).complete


def test_names_cover_nested_code_imports_and_assignments():
    def function(self):
        global USED
        from os import path

        USED, self.count = [getattr(each, "name") for each in self.items], math.pi  # noqa: B009
        return path

    found = names(function.__code__)
    assert found.assigned == {"USED", "count"} and found.globals == {"USED", "getattr", "math"}
    assert {"name", "items", "pi"} <= found.mentioned
    assert {("os", ("path",), 0), ("math", ("pi",), None)} <= set(found.references)


@pytest.mark.parametrize(
    "native", [array.array, itertools.count, queue.SimpleQueue, sqlite3.Connection, type(iter([]))]
)
def test_state_in_a_native_base_is_known_to_be_hidden(native):
    assert not is_transparent(native)
    if native.__flags__ & (1 << 10):  # It can be subclassed.
        assert not is_transparent(type("Sub", (native,), {}))
    assert all(map(is_transparent, (Game, Slotted, types.SimpleNamespace, torch.nn.Linear, queue.Queue)))


def test_equality_counts_nan_as_equal():
    def nest(value):
        return {"a": [torch.tensor([value]), np.array([value]), (value,)]}

    assert equal(nest(float("nan")), nest(float("nan"))) and not equal(nest(1.0), nest(2.0))
    assert not equal(torch.zeros(1), torch.zeros(2)) and not equal([1], (1, 2))


CHANGES = {
    "number": lambda state: state.update(level=2),
    "item": lambda state: state["seen"].append(1),
    "array": lambda state: state["table"].fill(1),
    "attribute": lambda state: setattr(state["rules"], "new", 1),
    "tensor to None": lambda state: state.update(score=None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_told_from_an_equal_copy(change):
    def snapshot():
        return Snapshot(walk([(("game",), Place.of(state))]), lambda _, value: not torch.is_tensor(value))

    state = {"level": 1, "seen": [], "table": np.zeros(2), "rules": types.SimpleNamespace(), "score": torch.zeros(1)}
    before = snapshot()
    state["score"] = torch.ones(1)
    assert before.untouched()
    state["seen"] = []
    assert not before.untouched() and not differences(before.summary(), snapshot().summary())
    before = snapshot()
    CHANGES[change](state)
    assert not before.untouched() and len(differences(before.summary(), snapshot().summary())) == 1


def test_a_walk_follows_only_the_given_names_and_labels_objects_that_are_keys():
    agent = object()
    game = types.SimpleNamespace(scores={agent: 1}, log=[1])
    found = walk([(("game",), Place.of(game))], names={"scores"}, labels={id(agent): "<agent>"})
    assert list(found) == [("game",), ("game", "scores"), ("game", "scores", "<agent>")]


def test_a_restore_keeps_the_threads_that_wait_on_a_condition():
    held = types.SimpleNamespace(ready=threading.Condition(), count=0)
    before = Snapshot(walk([(("held",), Place.of(held))]))
    held.ready._waiters.append(waiter := threading.Lock())
    held.count = 1
    before.restore()
    assert held.count == 0 and list(held.ready._waiters) == [waiter]
