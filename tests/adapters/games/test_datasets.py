"""A game that takes its levels from an iterator, a queue or shared memory plays the first of them first."""

import array
import itertools
import multiprocessing
import os
import queue
import sqlite3
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from supersuit import sticky_actions_v0
from torch.utils.data import DataLoader

import marl_envs as me
from marl_envs_adapters import GymEnv, PettingZooEnv
from tests.adapters.games import wild
from tests.games import ScriptedGame
from tests.saved.samples import FOLDER, IteratedLevels


def filled(entries):
    for level in range(20):
        entries.put(level)
    return entries.get


def counting(counter):
    def take():
        counter.value += 1
        return counter.value - 1

    return take


def from_a_table():
    table = sqlite3.connect(":memory:")
    table.execute("create table taken (level)")
    return lambda: table.execute("insert into taken values (0) returning rowid - 1").fetchall()[0][0]


def counting_in(buffer):
    def take():
        buffer[0] += 1
        return buffer[0] - 1

    return take


def from_a_new_class_attribute():
    class Count:
        pass

    def take():
        Count.taken = getattr(Count, "taken", -1) + 1
        return Count.taken

    return take


SOURCES = {
    "array.array": lambda: counting_in(array.array("i", [0])),
    "SimpleQueue": lambda: filled(queue.SimpleQueue()),
    "Queue": lambda: filled(queue.Queue()),
    "generator": lambda: partial(next, (level for level in range(20))),
    "bound __next__": lambda: iter(list(range(20))).__next__,
    "bound __next__ of a generator": lambda: (level for level in range(20)).__next__,
    "count": lambda: partial(next, itertools.count()),
    "iterator in a closure": lambda levels=None: (levels := iter(range(20))) and (lambda: next(levels)),
    "DataLoader": lambda: partial(next, iter(DataLoader(range(20), batch_size=None))),
    "shared Value": lambda: counting(multiprocessing.Value("i")),
    "shared RawValue": lambda: counting(multiprocessing.RawValue("i")),
}


OTHER_SOURCES = {"table": from_a_table, "class": from_a_new_class_attribute, "list": lambda: counting_in([0])}


class Declared(gymnasium.Env):
    """Declares all its spaces. It shows a draw, and pays its level on its only step."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, take):
        self.take = take

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = int(self.take())
        return self.np_random.random(1, np.float32), {"level": self.level}

    def step(self, action):
        return self.np_random.random(1, np.float32), self.level, True, False, {}


class Undeclared(ScriptedGame):
    """The same, but only a reset shows its action mask."""

    def __init__(self, take):
        super().__init__(1, 1, noise=True, masks="info")
        self.take = take

    def reset(self, seed=None, options=None):
        self.reward = float(self.take())
        return super().reset(seed, options)


class InTuples(wild.Team):
    """The same, but only a step would show that it has two agents."""

    def __init__(self, take, pay=lambda level: [level] * 2):
        super().__init__(lambda clock: (pay(self.level), True, False, {}))
        self.take = take

    def reset(self, *, seed=None, options=None):
        self.level = int(self.take())
        return super().reset()


GAMES = {Declared: GymEnv, Undeclared: PettingZooEnv, InTuples: GymEnv}


def levels(batch):
    rewards = batch["next"].get("reward", None)
    return (batch["next", "agents", "reward"][..., 0, :] if rewards is None else rewards)[..., 0].tolist()


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("source", SOURCES | OTHER_SOURCES)
def test_the_first_episodes_take_the_first_entries(source, game):
    for built_with, reset_with in ((None, None), (3, None), (None, 4)):
        env = GAMES[game](game((SOURCES | OTHER_SOURCES)[source]()), seed=built_with)
        if reset_with:
            env.set_seed(reset_with)
        assert levels(env.rollout(3, break_when_any_done=False)) == [0, 1, 2]


@pytest.mark.parametrize("game", GAMES)
def test_so_does_a_game_that_keeps_its_place_in_a_file(game, tmp_path):
    def take():
        level = int(file.read_text())
        file.write_text(str(level + 1))
        return level

    (file := tmp_path / "place").write_text("0")
    assert levels(GAMES[game](game(take)).rollout(3, break_when_any_done=False)) == [0, 1, 2]


RUNS = {
    "SerialEnv": lambda make, seed: me.Collector(me.SerialEnv(2, make), frames_per_batch=6, seed=seed),
    "ParallelEnv": lambda make, seed: me.Collector(
        me.ParallelEnv(2, make, num_workers=1), frames_per_batch=6, seed=seed
    ),
    "MultiSyncCollector": lambda make, seed: me.MultiSyncCollector([make] * 2, frames_per_batch=6, seed=seed),
}


@pytest.mark.slow
@pytest.mark.parametrize(("game", "seed"), [(Declared, 0), (Undeclared, 0), (Undeclared, None)])
@pytest.mark.parametrize("run", RUNS)
def test_so_they_do_in_runners_and_collectors(run, game, seed):
    with RUNS[run](lambda: GAMES[game](game(SOURCES["SimpleQueue"]())), seed) as collector:
        assert levels(next(collector)) == [[0, 1, 2]] * 2


def test_copies_that_share_a_generator_play_each_entry_once():
    take = SOURCES["generator"]()
    env = me.SerialEnv(3, lambda: PettingZooEnv(Undeclared(take)))
    assert levels(env.rollout(2, break_when_any_done=False)) == [[0, 3], [1, 4], [2, 5]]


def test_a_game_with_declared_spaces_follows_a_seed_that_comes_after_construction():
    env, raw = GymEnv(Declared(SOURCES["generator"]())), Declared(SOURCES["generator"]())
    env.set_seed(7)
    batch = env.rollout(3, break_when_any_done=False)
    for frame, seed in zip(batch, (7, None, None), strict=True):
        assert frame["observation"] == raw.reset(seed=seed)[0].item()
        assert frame["next", "observation"] == raw.step(0)[0].item()
    assert batch["info", "level"].tolist() == [0, 1, 2]


def noise(env, seed=None):
    if seed is not None:
        env.set_seed(seed)
    return env.rollout(3, break_when_any_done=False)["next", "agents", "observation"][:, 0, 1]


def test_a_game_that_the_constructor_reset_follows_its_seed():
    def make(seed=None):
        return PettingZooEnv(Undeclared(SOURCES["generator"]()), seed=seed)

    assert torch.equal(noise(make(7)), noise(PettingZooEnv(Undeclared(lambda: 0)), 7))
    assert torch.equal(noise(make(), 7), noise(make(), 7))
    assert (noise(make(), 7) != noise(make(), 8)).all()


@pytest.mark.parametrize("held", [threading.Lock(), memoryview(b"")], ids=["lock", "native"])
@pytest.mark.parametrize("careless", [False, True])
def test_a_game_with_no_copy_gives_the_batches_of_one_that_has(held, careless):
    class Careless(ScriptedGame):
        def reset(self, seed=None, options=None):
            self.rng = np.random.default_rng(seed)
            return super().reset()

    game, plain = ((Careless if careless else ScriptedGame)(1, noise=True) for _ in range(2))
    game.held = held
    assert torch.equal(noise(PettingZooEnv(game), 7), noise(PettingZooEnv(plain), 7))


@pytest.mark.parametrize("take", [lambda: int, SOURCES["generator"]], ids=["plain", "generator"])
def test_a_seed_repeats_under_a_wrapper_that_seeds_itself_at_every_reset(take):
    def received():
        game = ScriptedGame(20)
        game.take, game.lock = take(), threading.Lock()
        env = PettingZooEnv(sticky_actions_v0(game, 0.5), seed=0)
        env.rollout(60, break_when_any_done=False)
        return game.received

    assert received() == received()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
def test_an_evaluation_puts_back_a_wrapped_bundled_game_in_its_first_episode(name):
    envs = [GymEnv(gymnasium.wrappers.NormalizeObservation(gymnasium.make(name)), seed=0) for _ in range(2)]
    for env in envs:
        env.rollout(1)
    me.evaluate(envs[0], None, episodes=2)
    assert (envs[0].rollout(3, auto_reset=False) == envs[1].rollout(3, auto_reset=False)).all()


def test_options_that_come_too_late_for_the_first_episode_are_refused():
    env = PettingZooEnv(Undeclared(SOURCES["generator"]()), reset_options={"level": 1})
    with pytest.raises(ValueError, match="reset_options="):
        env.reset(level=2)
    assert levels(env.rollout(1)) == [0]


def test_a_single_agent_that_was_taken_for_two_is_refused():
    env = GymEnv(InTuples(SOURCES["generator"](), pay=float))
    with pytest.raises(ValueError, match="multi_agent=False"):
        env.rollout(1)


@pytest.mark.parametrize("game", [Declared, Undeclared])
@pytest.mark.parametrize("source", SOURCES)
def test_a_position_that_cannot_be_saved_refuses_a_save_and_an_evaluation(source, game):
    env = GAMES[game](game(SOURCES[source]()))
    env.reset()
    for refused in (env.state_dict, partial(me.evaluate, env, None, episodes=2)):
        with pytest.raises(ValueError, match="Keep the entries in a list"):
            refused()
    env.state_dict(exact=False)
    assert levels(env.rollout(3, auto_reset=False, break_when_any_done=False)) == [0, 1, 2]


def test_an_iterator_that_each_reset_makes_anew_is_saved():
    class Scripted(ScriptedGame):
        def reset(self, seed=None, options=None):
            self.pay = itertools.cycle([1.0, 2.0, 3.0])
            return super().reset(seed)

        def step(self, actions):
            self.reward = next(self.pay)
            return super().step(actions)

    env, other = PettingZooEnv(Scripted()), PettingZooEnv(Scripted())
    env.rollout(1)
    me.evaluate(env, None, episodes=2)
    other.load_state_dict(env.state_dict())
    assert levels(other.rollout(2, auto_reset=False)) == [2, 3]


def test_a_queue_of_events_that_the_game_fills_itself_is_saved():
    class Eventful(ScriptedGame):
        def step(self, actions):
            self.events.put(self.steps)
            self.reward = float(self.events.get())
            return super().step(actions)

    games = Eventful(), Eventful()
    for game in games:
        game.events = queue.PriorityQueue()
    env, other = map(PettingZooEnv, games)
    env.rollout(1)
    other.load_state_dict(env.state_dict())
    assert levels(other.rollout(2, auto_reset=False)) == [1, 2]


class Noisy(ScriptedGame):
    """Its seed fixes its first observation, and not its steps."""

    def __init__(self, held):
        super().__init__(9)
        self.held = held

    def step(self, actions):
        self.reward = float(int.from_bytes(os.urandom(2)))
        return super().step(actions)


class Recorded(ScriptedGame):
    """Counts its steps in a table, so it does not replay either."""

    def __init__(self):
        super().__init__(9, render_mode="rgb_array")
        self.table = sqlite3.connect(":memory:")
        self.table.execute("create table steps (step)")

    def step(self, actions):
        self.reward = float(self.table.execute("insert into steps values (0)").lastrowid)
        return super().step(actions)


@pytest.mark.parametrize("runner", [me.SerialEnv, pytest.param(me.ParallelEnv, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [Recorded, lambda: Noisy(array.array("i")), lambda: Noisy(memoryview(b""))])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_evaluation_that_might_lose_open_episodes_is_refused_before_anything_changes(make, runner):
    env = runner(2, [lambda: PettingZooEnv(ScriptedGame(9)), lambda: PettingZooEnv(make())])
    with me.Collector(env, frames_per_batch=4) as collector:
        next(collector)
        with pytest.raises(RuntimeError, match="Evaluate in a second env"):
            me.evaluate(env, None, episodes=2)
        assert next(collector)["next", "agents", "observation"][:, :, 0, 0].tolist() == [[3, 4]] * 2


@pytest.mark.parametrize("make", [Recorded, lambda: Undeclared(SOURCES["generator"]())])
def test_it_goes_ahead_once_the_collector_is_closed(make):
    env = PettingZooEnv(make())
    with me.Collector(env, frames_per_batch=2) as collector:
        next(collector)
    for _ in range(2):
        assert len(me.evaluate(env, None, episodes=2)) == 2


def test_a_recording_is_refused_in_an_episode_that_no_collector_plays(tmp_path):
    env = PettingZooEnv(Recorded())
    env.rollout(2)
    with pytest.raises(ValueError, match="sqlite3.Connection"):
        me.record(env, None, tmp_path / "game.gif")
    assert levels(env.rollout(2, auto_reset=False)) == [3, 4]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_game_that_does_not_replay_keeps_its_episode_if_it_holds_only_a_lock_and_a_log(tmp_path):
    with open(tmp_path / "log", "w") as log:
        env = PettingZooEnv(Noisy([threading.Lock(), log]))
        env.rollout(2)
        me.evaluate(env, None, episodes=2)
        assert env.rand_step()["next", "agents", "observation"][0] == 3


def test_a_saved_iterator_position_is_refused_by_a_game_that_shares_its_iterator():
    state = torch.load(FOLDER / "version_1_with_added_keys" / "game_with_a_generator.pt")["state"]
    entries = (level * 3 for level in range(99))
    first, second = (GymEnv(IteratedLevels(entries)) for _ in range(2))
    first.load_state_dict(state)
    with pytest.raises(RuntimeError, match="shares the iterator"):
        second.load_state_dict(state)
    assert first.reset()["observation"].tolist() == [6, 0]
