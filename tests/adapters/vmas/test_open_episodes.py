"""A partial reset, or another env's extra steps under `frame_skip`, changes nothing of an episode."""

import csv
import functools
import io
import itertools
import multiprocessing
import pickle
import queue
import random
import types

import numpy as np
import pytest
import torch

from marl_envs_adapters import VmasEnv
from tests.adapters.vmas.scenarios import Clock, Drift, advance, by_agent, make, raw_twin, reset_some, rows
from tests.scripted import assert_same

pytestmark = pytest.mark.filterwarnings("error")

WEATHER = {"wind": 0.0}


def seen(td):
    return td["agents", "observation"][:, 0, 2].tolist()


def put(name, value):
    return lambda self: setattr(self, name, value())


# How a reset redraws the wind, and how a step reads it.
WINDS = {
    "number": (put("wind", random.random), lambda self: self.wind),
    "tensor": (put("wind", lambda: torch.rand(4)), lambda self: self.wind.sum()),
    "tensor in place": (lambda self: self.gust.uniform_(), lambda self: self.gust.sum()),
    "array": (put("wind", lambda: np.random.rand(3)), lambda self: self.wind.sum()),
    "tuple": (put("wind", lambda: (random.random(), 1)), lambda self: self.wind[0]),
    "list": (put("wind", lambda: [random.random()] * random.randint(1, 9)), lambda self: sum(self.wind)),
    "growing list": (lambda self: self.past.append(random.random()), lambda self: self.past[-1]),
    "set": (put("wind", lambda: set(random.sample(range(99), 3))), lambda self: sum(self.wind)),
    "dict by agent": (lambda self: self.push.update({0: random.random(), 1: random.random()}), lambda s: s.push[1]),
    "new key": (lambda self: self.push.update({f"k{len(self.push)}": 1.0}), lambda self: len(self.push)),
    "object": (put("wind", lambda: types.SimpleNamespace(speed=random.random())), lambda self: self.wind.speed),
    "choice": (lambda self: setattr(self, "wind", random.choice(self.kinds)), lambda self: self.wind.speed),
    "closure": (put("wind", lambda: lambda speed=random.random(): speed), lambda self: self.wind()),  # noqa: B008
    "global": (lambda self: WEATHER.update(wind=random.random()), lambda self: WEATHER["wind"]),
    "entity": (
        lambda self: setattr(self.world.agents[0], "mass", 1 + random.random()),
        lambda s: s.world.agents[0].mass,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("wind", WINDS)
def test_a_shared_redraw_is_refused_held_or_applied(wind):
    class Windy(Drift):
        restart_wind, read_wind = WINDS[wind]

        def prepare(self, size):
            self.gust, self.past, self.push = torch.zeros(2), [], {}
            self.kinds = [types.SimpleNamespace(speed=float(i)) for i in range(50)]

        def restart(self, env_index):
            self.restart_wind()

        def extra(self):
            return torch.full((self.world.batch_dim,), float(self.read_wind()))

    env = make(Windy)
    before = seen(advance(env))
    with pytest.raises(ValueError, match="which all envs share.*a row for each env.*'hold'.*'apply'"):
        reset_some(env, 1)
    env.shared_redraws = "hold"
    for ended in ([1], [0, 3]):
        assert seen(reset_some(env, *ended)) == seen(advance(env)) == before
    assert [kind.speed for kind in env.kinds] == list(range(50))
    assert (redrawn := seen(env.reset())) != before
    env.shared_redraws = "apply"
    assert env.reset_leaks
    started = seen(reset_some(env, 1))[1]
    assert seen(advance(env)) == [started] * 4 != redrawn


class Gusty(Clock):
    def prepare(self, size):
        super().prepare(size)
        self.levels = list(range(99))

    def restart(self, env_index):
        super().restart(env_index)
        self.gust, self.level = random.random(), self.levels.pop(0)

    def extra(self):
        return self.age + self.gust


def test_a_refused_redraw_names_the_attribute_and_loses_nothing():
    env, twin = make(Gusty), make(Gusty, shared_redraws="hold")
    advance(env), advance(twin)
    with pytest.raises(ValueError, match=r"changes scenario\.gust, which all envs share"):
        reset_some(env, 0)
    assert env.levels == twin.levels and torch.equal(env.world.agents[0].state.pos, twin.world.agents[0].state.pos)
    env.shared_redraws = "hold"
    assert_same(reset_some(env, 0), reset_some(twin, 0))
    with pytest.raises(ValueError, match="shared_redraws must be 'hold', 'apply' or None, got True"):
        make(Gusty, shared_redraws=True)


def test_a_statistic_that_the_observations_keep_is_no_redraw():
    class Logged(Clock):
        def extra(self):
            self.mean_age = float(self.age.mean())
            return self.age

    assert make(Logged).rollout(3, break_when_any_done=False)["next", "done"].sum() == 5


def test_het_mass_plays_its_open_episodes_as_the_raw_simulator_does():
    env, (raw, _) = make("het_mass", 3), raw_twin("het_mass", 3, 0)
    for _ in range(3):
        td = env.rand_action(reset_some(env, 1))
        expected = raw.step([action.clone() for action in by_agent(env, td, "action")])[0]
        for ours, theirs in zip(by_agent(env, env.step(td)["next"], "observation"), expected, strict=True):
            assert torch.equal(ours[[0, 2]], theirs[[0, 2]])


@pytest.mark.slow
def test_road_traffic_restarts_one_env_as_reset_at_does_and_leaves_the_other():
    options = {"n_agents": 3, "is_add_noise": False}
    env, calm = (make("road_traffic", 2, **options) for _ in "ab")
    raw, _ = raw_twin("road_traffic", 2, 0, **options)
    for step in range(5):
        if step == 2:
            reset_some(env, 1), raw.reset_at(1)
            raw.scenario.observations.past_action_steering.buffer[:, 1] = 0  # which VMAS carries over
        td = calm.rand_action().apply(lambda action: action / 10)
        expected = raw.step([action.clone() for action in by_agent(env, td, "action")])[1]
        ours, theirs = env.step(td.clone())["next"], calm.step(td)["next"]
        assert_same(ours[0], theirs[0])
        torch.testing.assert_close(ours["agents", "reward"][1, :, 0], torch.stack(expected)[:, 1])


@pytest.mark.parametrize(
    "container",
    [lambda n: [0] * n, lambda n: dict.fromkeys(range(n), 0), lambda n: list(torch.zeros(n)), np.zeros],
    ids=["list", "dict", "tensors", "array"],
)
def test_python_state_of_each_env(container):
    class Careless(Clock):
        def restart(self, env_index):
            super().restart(env_index)
            self.count = container(self.world.batch_dim)
            self.visits = [[] for _ in range(self.world.batch_dim)]

        def post_step(self):
            super().post_step()
            for i in range(self.world.batch_dim):
                self.count[i] += 1
                self.visits[i].append(i)

        def extra(self):
            return torch.tensor([self.count[i] + 10 * len(self.visits[i]) for i in range(self.world.batch_dim)])

    env = make(Careless, frame_skip=3)
    assert seen(advance(env)) == env.scenario.extra().tolist() == [11, 22, 33, 33]
    reset_some(env, 0, 1, 2)
    assert env.scenario.extra().tolist() == [0, 0, 0, 33]


def test_indices_that_a_reset_leaves_for_the_next_step_stay():
    class Deferred(Drift):
        def prepare(self, size):
            self.pending, self.fuel = [], torch.zeros(size)

        def restart(self, env_index):
            self.pending += [] if env_index is None else [env_index]

        def pre_step(self):
            self.fuel[self.pending] = 9
            self.pending = []

        def extra(self):
            return self.fuel

    env = make(Deferred)
    reset_some(env, 1, 2)
    assert seen(advance(env)) == [0, 9, 9, 0]


def test_rows_of_several_entries_for_each_env():
    class Flat(Drift):
        def restart(self, env_index):
            self.age = torch.zeros(self.world.batch_dim * 3)

        def post_step(self):
            self.age += 1

        def extra(self):
            return self.age

    env = make(Flat)
    advance(env)
    reset_some(env, 1)
    assert seen(advance(env)) == [2, 1, 2, 2]


class WholeOnly(Clock):
    """Written as if `env_index` were always None, as its author never reset one env."""

    def restart(self, env_index):
        self.age = torch.zeros(self.world.batch_dim)
        self.wind = random.random()
        self.world.landmarks[0].set_pos(torch.rand(self.world.batch_dim, 2), batch_index=env_index)

    def info(self, agent):
        return {"wind": torch.full_like(self.age, self.wind), "goal": self.world.landmarks[0].state.pos}


@pytest.mark.parametrize("fast_resets", [True, False])
def test_a_scenario_that_can_only_reset_the_whole_batch(fast_resets):
    options = {"fast_resets": fast_resets, "shared_redraws": "hold"}
    env, (raw, observations) = VmasEnv(WholeOnly, 3, seed=0, **options), raw_twin(WholeOnly(), 3, 0)
    batch = env.rollout(5, break_when_any_done=False)
    assert torch.equal(batch["agents", "observation"][:, 0, 0], observations[0])
    assert batch["agents", "observation"][:, :, 0, 2].tolist() == [[0] * 5, [0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    assert (batch["agents", "info", "wind"] == raw.scenario.wind).all()
    assert [len(goals.unique()) for goals in batch["next", "agents", "info", "goal"][:, :, 0, 0]] == [5, 3, 2]
    assert env.reset_method == "whole_batch"
    other = VmasEnv(WholeOnly, 3, **options)
    other.load_state_dict(env.state_dict())
    assert_same(reset_some(env, 0, 1), reset_some(other, 0, 1))


def test_a_reset_that_raises_either_way_is_not_hidden():
    class Broken(Drift):
        broken = False

        def restart(self, env_index):
            if self.broken:
                raise KeyError("no such level")

    env = make(Broken)
    env.scenario.broken = True
    with pytest.raises(KeyError, match="no such level"):
        reset_some(env, 1)


def levels():
    yield from range(99)


# How to make a dataset, and how to take its next entry.
DATASETS = {
    "cursor": (lambda: types.SimpleNamespace(index=-1), lambda at: setattr(at, "index", at.index + 1) or at.index),
    "tensor": (lambda: torch.tensor(-1), lambda cursor: cursor.add_(1)),
    "list": (lambda: list(range(99)), lambda entries: entries.pop(0)),
    "count": (itertools.count, next),
    "generator": (levels, next),
    "queue": (lambda: filled(queue.SimpleQueue()), lambda entries: entries.get_nowait()),
}


def filled(entries):
    for level in levels():
        entries.put(level)
    return entries


@pytest.mark.slow
@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("made_in", ["constructor", "make_world", "reset"])
def test_building_uses_up_nothing_of_a_dataset(dataset, made_in):
    build, take = DATASETS[dataset]

    class Listed(Drift):
        def prepare(self, size):
            self.entry = torch.zeros(size)
            if made_in == "make_world":
                self.data = build()

        def restart(self, env_index):
            if self.data is None:
                self.data = build()
            for i in torch.arange(self.world.batch_dim)[rows(env_index)].reshape(-1):
                self.entry[i] = take(self.data)

        def extra(self):
            return self.entry

        def info(self, agent):
            return {"entry": self.entry}

    scenario = Listed()
    scenario.data = None if made_in == "reset" else build()
    env = VmasEnv(scenario, 3)
    assert seen(env.reset()) == [0, 1, 2]
    reset_some(env, 1), reset_some(env, 0, 2)
    assert seen(advance(env)) == [4, 3, 5]
    assert seen(env.reset()) == [6, 7, 8]


ITERATORS = {
    "cycle": lambda: itertools.cycle(range(99)),
    "chain": lambda: itertools.chain([0], range(1, 99)),
    "islice": lambda: itertools.islice(range(99), 50),
    "map": lambda: map(int, range(99)),
    "enumerate": lambda: enumerate(range(99)),
    "zip": lambda: zip(range(99), range(99), strict=True),
    "list": lambda: iter(list(range(99))),
    "count": itertools.count,
    "generator": levels,
}


def taking(hook, take):
    """Return a scenario that notes `take(self)` in `hook`, and cannot be observed before its first reset."""

    class Taking(Drift):
        def restart(self, env_index):
            self.ready = torch.zeros(self.world.batch_dim)
            self.taken += [take(self)] if hook == "reset" else []

        def post_step(self):
            self.taken += [take(self)] if hook == "step" else []

        def extra(self):
            return self.ready

    scenario = Taking()
    scenario.taken = []
    return scenario


@pytest.mark.parametrize("kind", ITERATORS)
@pytest.mark.parametrize("hook", ["reset", "step"])
def test_the_first_items_of_any_iterator_reach_the_first_episodes(kind, hook):
    scenario = taking(hook, lambda self: next(self.same if len(self.taken) % 2 else self.items))
    scenario.items = scenario.same = ITERATORS[kind]()
    VmasEnv(scenario, 3, max_steps=1).rollout(4, break_when_any_done=False)
    assert scenario.taken == list(itertools.islice(ITERATORS[kind](), 4))


STREAMS = {
    "file": (lambda: io.StringIO("".join(f"{level}\n" for level in levels())), lambda self: int(next(self.items))),
    "pickles": (lambda: io.BytesIO(b"".join(map(pickle.dumps, levels()))), lambda self: pickle.load(self.items)),
    "csv": (lambda: csv.DictReader(map(str, levels()), ["level"]), lambda self: int(next(self.items)["level"])),
    "between processes": (lambda: filled(multiprocessing.SimpleQueue()), lambda self: self.items.get()),
    "simple queue": (lambda: filled(queue.SimpleQueue()), lambda self: self.items.get()),
    "queue": (lambda: filled(queue.Queue()), lambda self: self.items.get()),
}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("seed", [0, None])
def test_a_reset_that_cannot_be_left_out_loses_no_entry_and_repeats_no_start(kind, seed):
    build, take = STREAMS[kind]
    runs = []
    for _ in range(2):
        scenario = taking("reset", take)
        scenario.items = build()
        (env := VmasEnv(scenario, 3, max_steps=1, seed=seed)).set_seed(0)
        runs.append(env.rollout(4, break_when_any_done=False))
        assert scenario.taken == [0, 1, 2, 3]
    starts = runs[0]["agents", "observation"]
    assert starts.equal(runs[1]["agents", "observation"])
    assert len(starts[0].unique(dim=0)) == 4


def test_a_setting_that_changes_before_the_first_reset_takes_effect():
    scenario = taking("reset", lambda self: self.scale * (1 + self.items.get()))
    scenario.items, scenario.scale = filled(queue.SimpleQueue()), 1
    env = VmasEnv(scenario, 3)
    scenario.scale = 10
    with pytest.warns(UserWarning, match="are skipped"):
        env.reset()
    assert scenario.taken == [1, 20]


@pytest.mark.parametrize("kind", ["file", "queue"])
def test_a_log_is_no_dataset(kind, tmp_path):
    with (tmp_path / "log").open("a+") as file:
        starts = []
        for seed in (1, 2):
            scenario = taking("reset", lambda self: self.log.write("reset") if self.log is file else self.log.put(1))
            scenario.log = file if kind == "file" else queue.SimpleQueue()
            starts.append(VmasEnv(scenario, 3).reset(seed=seed)["agents", "observation"])
    assert not starts[0].equal(starts[1])


def test_an_iterator_that_the_scenario_does_not_use_stays_in_its_place():
    scenario = Drift()
    scenario.trainer = types.SimpleNamespace(batches=(batches := levels()))
    env = VmasEnv(scenario, 3)
    env.reset(), reset_some(env, 1)
    assert env.reset_method == "pool"
    assert scenario.trainer.batches is batches and next(batches) == 0


@pytest.mark.parametrize("hook", ["reset", "step"])
def test_sending_to_a_generator_while_the_env_is_built_is_refused(hook):
    scenario = taking(hook, lambda self: self.items.send(None))
    scenario.items = items = levels()
    with pytest.raises(TypeError, match=r"uses \.send of an iterator"):
        VmasEnv(scenario, 3)
    assert scenario.items is items and next(items) == 0


def test_a_dataset_that_is_shorter_than_the_trials():
    class Short(Drift):
        cursor = -1

        def prepare(self, size):
            self.levels = [types.SimpleNamespace(number=number) for number in (10, 11)]

        def restart(self, env_index):
            self.cursor += 1
            self.level = self.levels[self.cursor]

        def extra(self):
            return torch.full((self.world.batch_dim,), self.level.number)

    env = VmasEnv(Short, 2)
    assert seen(env.reset()) + seen(env.reset()) == [10, 10, 11, 11]


def test_what_only_the_first_reset_sets_up_stays_as_in_vmas():
    class Lazy(Drift):
        terrain = None

        def restart(self, env_index):
            if self.terrain is None:
                self.terrain = torch.rand(())

        def extra(self):
            return self.terrain + torch.rand(self.world.batch_dim)

    observations = raw_twin(Lazy(), 3, 0)[1]
    assert torch.equal(VmasEnv(Lazy, 3, seed=0).reset()["agents", "observation"][:, 0], observations[0])


def test_the_shared_state_is_named():
    env, twin = (VmasEnv("het_mass", num_envs=3, seed=0) for _ in range(2))
    assert "mass" in env.leaking_state and not env.reset_leaks
    assert (env.rollout(3) == twin.rollout(3)).all()
    assert VmasEnv("simple", num_envs=3).leaking_state is None


CAPTURES = {
    "default": lambda: lambda speed=random.random(): speed,  # noqa: B008
    "keyword": lambda: lambda *, speed=random.random(): speed,  # noqa: B008
    "partial": lambda: functools.partial(max, random.random(), 0),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_what_a_function_from_a_reset_has_captured_is_saved(capture):
    class Windy(Drift):
        def restart(self, env_index):
            self.wind = CAPTURES[capture]()

    saved, loaded = make(Windy), make(Windy)
    saved.reset()
    assert loaded.scenario.wind() != saved.scenario.wind()
    loaded.load_state_dict(saved.state_dict())
    assert loaded.scenario.wind() == saved.scenario.wind()
