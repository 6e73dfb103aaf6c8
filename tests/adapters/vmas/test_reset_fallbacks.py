"""Resets that one lucky trial would pass, and for which a fast method would give wrong starts."""

import collections
import configparser
import dataclasses
import importlib
import itertools
import multiprocessing
import os
import queue
import threading
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from marl_envs_adapters import VmasEnv
from tests.adapters.vmas.scenarios import Drift, advance, make, reset_some, rows

pytestmark = pytest.mark.filterwarnings("error")


class Marked(Drift):
    """Each env shows the `mark(i, n)` that it was given when the `n` envs `i` were reset."""

    def prepare(self, size):
        self.shown, self.score = torch.zeros(size), torch.zeros(size)

    def restart(self, env_index):
        self.shown[rows(env_index)] = self.mark(rows(env_index), self.world.batch_dim if env_index is None else 1)

    def mark(self, i, n):
        return 0.0

    def extra(self):
        return self.shown


def marks(env, *indices):
    return reset_some(env, *indices)["agents", "observation"][list(indices), 0, 2].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("stored", [True, False])
def test_each_env_keeps_its_own_odds(stored):
    class Graded(Marked):
        def prepare(self, size):
            super().prepare(size)
            self.odds = torch.linspace(0, 0.4, size)

        def mark(self, i, n):
            odds = self.odds if stored else torch.linspace(0, 0.4, self.world.batch_dim)
            return (torch.rand(n) < odds[i]).float().squeeze()

    env = make(Graded, 8)
    assert not any(marks(env, 0)[0] for _ in range(30))
    assert env.reset_method == "masked"


def test_a_table_that_comes_to_differ_right_after_a_new_seed():
    env = make(Marked)
    env.scenario.mark = lambda i, n: env.scenario.score[i]
    assert (marks(env, 0), env.reset_method) == ([0], "pool")
    env.reset(seed=1)
    env.scenario.score[2] = 5
    assert marks(env, 2) == [5]


@pytest.mark.parametrize(
    "combine",
    [
        lambda won: 1.0 if won.any() else 0.0,
        lambda won: won.all().float(),
        lambda won: (won.mean() > 0.5).float(),
        lambda won: won.reshape(-1).amax(dim=0),
        lambda won: won.reshape(-1) @ torch.ones(won.numel()),
    ],
    ids=["branch", "all", "mean", "amax", "matmul"],
)
def test_one_envs_past_stays_out_of_anothers_start(combine):
    class Promoting(Marked):
        def mark(self, i, n):
            return combine(self.score[i])

    env = make(Promoting)
    marks(env, 3)
    env.scenario.score[0] = 1
    assert marks(env, 0, 1) == [1, 0]


@pytest.mark.parametrize("alone", [False, True])
def test_a_rare_branch_is_taken_as_often_as_it_should_be(alone):
    class Rare(Marked):
        def mark(self, i, n):
            hit = torch.rand(n) < 0.1
            return 1.0 if (n == 1 or not alone) and hit.any() else 0.0

    env = make(Rare, 128)
    assert 2 < sum(marks(env, *range(127))) < 30


def test_arithmetic_within_each_row_stays_on_the_pool():
    class Rowwise(Marked):
        def mark(self, i, n):
            point = torch.distributions.Uniform(0.0, 1.0).sample((n, 2))
            return torch.max(point.norm(dim=-1), (point > 0.5).sum(1)).squeeze()

    assert make(Rowwise).reset_method == "pool"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["navigation", "balance", "transport", "simple_spread"])
def test_a_batch_of_two_is_not_taken_for_a_position(name):
    assert VmasEnv(name, 2).reset_method == "pool"


def parser():
    return configparser.ConfigParser({"level": "0"})


HOLDERS = {
    "Value": (lambda: multiprocessing.Value("d"), lambda c: c.value, lambda c: setattr(c, "value", 1)),
    "RawValue": (lambda: multiprocessing.RawValue("d"), lambda c: c.value, lambda c: setattr(c, "value", 1)),
    "UserDict": (lambda: collections.UserDict(level=0), lambda c: c["level"], lambda c: c.update(level=1)),
    "ChainMap": (lambda: collections.ChainMap({"level": 0}), lambda c: c["level"], lambda c: c.update(level=1)),
    "ConfigParser": (parser, lambda c: c.getint("DEFAULT", "level"), lambda c: c.set("DEFAULT", "level", "1")),
    "Event": (threading.Event, lambda c: c.is_set(), lambda c: c.set()),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_curriculum_in_a_librarys_object(holder):
    build, read, change = HOLDERS[holder]
    env = make(Marked)
    config = build()
    env.scenario.mark = lambda i, n: float(read(config))
    assert marks(env, 0) == [0]
    change(config)
    assert marks(env, 1) == [1]
    assert "config" in env.reset_reason


def test_a_curriculum_in_a_tensordict():
    env, config = make(Marked), TensorDict(level=torch.zeros(()))
    env.scenario.mark = lambda i, n: config["level"]
    assert marks(env, 0) == [0]
    config["level"] = torch.ones(())
    assert marks(env, 1) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["default", "keyword", "builtin method"])
def test_a_curriculum_behind_a_function(way):
    trainer = types.SimpleNamespace(level=0)
    env = make(Marked)
    env.scenario.mark = {
        "default": lambda i, n, held=trainer: held.level,
        "keyword": lambda i, n, *, held=trainer: held.level,
        "builtin method": lambda i, n, get=trainer.__dict__.get: get("level"),
    }[way]
    assert marks(env, 0) == [0]
    trainer.level = 1
    assert marks(env, 1) == [1]
    assert env.reset_method == "pool"


@pytest.mark.parametrize("source", ["count", "queue"])
def test_trials_use_up_no_levels(source):
    levels = queue.SimpleQueue()
    for level in range(1, 30):
        levels.put(level)
    take = levels.get_nowait if source == "queue" else itertools.count(1).__next__
    env = make(Marked)
    env.scenario.mark = lambda i, n: take()
    assert marks(env, 1) + marks(env, 0, 2) == [1, 2, 3]


def test_trial_steps_leave_nothing_behind_a_builtin_method():
    class Logging(Drift):
        def post_step(self):
            self.log(self.tick())

    scenario, lines = Logging(), []
    scenario.log, scenario.tick = lines.append, itertools.count().__next__
    env = make(scenario)
    advance(env, 3)
    reset_some(env, 0)
    assert lines == [0, 1, 2]


HELD_OUT = [2, 5]
SINGLED_OUT = {
    "np.isin": lambda i: np.isin(i, HELD_OUT),
    "torch.isin": lambda i: torch.isin(torch.tensor(i), torch.tensor(HELD_OUT)),
    "tensor ==": lambda i: (torch.tensor(HELD_OUT) == i).sum(),
    "int": lambda i: int(i) in HELD_OUT,
    "arithmetic": lambda i: (i + 1) % 3 == 0,
    "str": lambda i: f"{i}" in "25",
    "tuple": lambda i: (0, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0)[i],
    "tensor": lambda i: torch.tensor([0, 0, 1, 0, 0, 1, 0, 0])[i],
}


@pytest.mark.slow
@pytest.mark.parametrize("way", SINGLED_OUT)
def test_envs_that_a_reset_singles_out_get_their_own_starts(way):
    is_held_out = SINGLED_OUT[way]

    class HeldOut(Marked):
        def restart(self, env_index):
            self.shown[rows(env_index)] = 0 if env_index is None else is_held_out(env_index) * 1.0

    assert marks(make(HeldOut, 8), 1, 2, 5, 6) == [0, 1, 1, 0]


def test_an_index_that_is_read_but_makes_no_difference_keeps_the_fast_reset():
    class Indexed(Marked):
        def restart(self, env_index):
            ids = torch.arange(self.world.batch_dim) if env_index is None else torch.tensor([env_index])
            self.shown[ids] = torch.rand(len(ids))

    assert make(Indexed, 8).reset_method == "masked"


@pytest.mark.parametrize("source", ["variable", "file"])
def test_a_curriculum_outside_the_process(source, tmp_path, monkeypatch):
    env, name = make(Marked), str(tmp_path / "level")

    def from_file(i, n):
        with open(name) as file:
            return float(file.read())

    env.scenario.mark = from_file if source == "file" else lambda i, n: float(os.getenv("TEST_LEVEL"))
    for level in (0, 1):
        monkeypatch.setenv("TEST_LEVEL", str(level))
        (tmp_path / "level").write_text(str(level))
        assert marks(env, level) == [level]


def test_the_users_modules_are_read_and_installed_ones_are_not(tmp_path, monkeypatch):
    for name, folder in (("installed", tmp_path / "site-packages"), ("homemade", tmp_path)):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text("LEVEL = 0.0\ndef level(): return LEVEL\n")
        monkeypatch.syspath_prepend(folder)
    installed, homemade = map(importlib.import_module, ("installed", "homemade"))
    env = make(Marked)
    env.scenario.mark = lambda i, n: installed.level() + homemade.level() + torch.zeros(())
    assert (marks(env, 0), env.reset_method) == ([0], "pool")
    homemade.LEVEL = 1.0
    assert marks(env, 1) == [1]
    modules = {path[1] for path in env._scenario_info.outside if path[0] == "global"}
    assert "homemade" in modules and not {"installed", "torch"} & modules


def test_plain_records_and_a_random_colour_are_no_obstacle():
    @dataclasses.dataclass(slots=True)
    class Rules:
        level: float = 0.0

    env, rules = make(Marked), Rules()
    env.scenario.mark = lambda i, n: rules.level
    assert (marks(env, 0), env.reset_method) == ([0], "pool")
    rules.level = 1.0
    assert marks(env, 1) == [1]
    env.scenario.mark = lambda i, n: setattr(env.scenario.world.agents[0], "color", tuple(np.random.rand(3))) or 2.0
    assert (marks(env, 2), env.leaking_state) == ([2], None)


def test_fast_resets_can_be_turned_off():
    class HeldOut(Marked):
        def restart(self, env_index):
            self.shown[rows(env_index)] = float(env_index is not None and np.isin(env_index, [2, 5]))

    env = make(HeldOut, 8, fast_resets=False)
    assert (marks(env, 1, 2), env.reset_method) == ([0, 1], "reset_at")


@pytest.mark.slow
def test_turning_fast_resets_off_outranks_a_loaded_state():
    saved, loaded = (VmasEnv("navigation", 8, seed=0, fast_resets=fast) for fast in (True, False))
    first = TensorDict({"_reset": torch.arange(8) == 0}, [8])
    saved.reset()
    seen = saved.reset(first)["agents", "observation"]
    loaded.load_state_dict(saved.state_dict())
    assert (saved.reset_method, loaded.reset_method) == ("pool", "reset_at")
    assert loaded.reset(first)["agents", "observation"][1:].equal(seen[1:])
