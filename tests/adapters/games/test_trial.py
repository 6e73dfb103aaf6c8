"""The constructor tries a copy of a game for a fixed number of steps, and leaves nothing behind."""

import csv
import io
import logging
import os
import shutil
import sys
from collections import Counter
from functools import cache
from time import sleep as nap

import gymnasium
import numpy as np
import pytest
import torch

from marl_envs_adapters import GymEnv
from marl_envs_adapters._games import trial
from tests.adapters.games.wild import Solo


def build(on_each_step):
    def ending(clock):
        on_each_step()
        return 0, clock == 3, False, {"won": True} if clock == 3 else {}

    return GymEnv(Solo(ending))


def test_it_writes_no_file(tmp_path):
    path, stream, logger = str(tmp_path / "made"), io.StringIO(), logging.Logger("game")
    logger.addHandler(logging.StreamHandler(stream))
    rows = csv.writer(stream)
    build(lambda: np.savetxt(path, [1]))
    build(lambda: shutil.copy(__file__, path))
    build(lambda: logger.info("a step"))
    build(lambda: rows.writerow([1]))
    assert not os.listdir(tmp_path)
    assert not stream.getvalue()


def test_a_game_that_prints_or_sleeps_gets_no_trial_and_its_late_info_joins(capsys):
    assert "info" not in build(lambda: nap(10**6)).observation_spec
    env = build(lambda: print("a step"))
    assert not capsys.readouterr().out
    assert env.rollout(9)["next", "info", "won"].tolist() == [False, False, True]


def test_a_reset_that_prints_runs_once_for_each_episode(capsys):
    class Loud(Solo):
        def reset(self, *, seed=None, options=None):
            print(seed)
            return super().reset()

    env = GymEnv(Loud(lambda clock: (0, True, False, {})))
    env.reset(seed=7), env.reset()
    assert capsys.readouterr().out.split() == ["7", "None"]


def test_counters_outside_the_game_are_put_back():
    ends, total = Counter(a=2), torch.zeros(())
    env = build(lambda: (ends.update("ab"), total.add_(1)))
    assert ("info", "won") in env.observation_spec.keys(True)
    assert (ends, total) == ({"a": 2}, 0)


def test_a_list_behind_a_cache_is_not_used_up():
    levels = cache(lambda: [2, 1, 0])
    build(lambda: levels().pop())
    assert levels() == [2, 1, 0]


def test_the_game_itself_is_neither_reset_nor_given_other_objects():
    game = Solo(lambda clock: (0, clock == 3, False, {"won": True}))
    game.levels = levels = iter([0, 1])
    assert "info" in GymEnv(game).observation_spec
    assert vars(game).keys() == {"ending", "reward_space", "levels"} and game.levels is levels


@pytest.mark.parametrize(("step", "is_seen"), [(trial.MOST_STEPS, True), (trial.MOST_STEPS + 1, False)])
def test_it_takes_a_fixed_number_of_steps_under_no_profiler(step, is_seen):
    def ending(clock):
        return 0, False, False, {"late": 1} if clock == step and sys.getprofile() is None else {}

    assert ("info" in GymEnv(Solo(ending)).observation_spec) == is_seen


def test_a_game_that_a_copy_would_rebuild_is_described_as_it_is_now():
    class Rebuilt(Solo, gymnasium.utils.EzPickle):
        def __init__(self):
            gymnasium.utils.EzPickle.__init__(self)
            Solo.__init__(self, None)

    game = Rebuilt()
    game.action_space = gymnasium.spaces.Discrete(5)
    assert GymEnv(game).action_spec["action"].n == 5
