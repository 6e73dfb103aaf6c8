import collections
import itertools
import random

import networkx
import numpy as np
import pytest
import scipy.stats
import torch

from marl_envs import rng
from tests.rng import helper


class Holder:
    def __init__(self, part):
        self.part, self.map = part, np.random.rand()


@pytest.mark.parametrize("way", helper.WAYS)
def test_a_draw_is_found(way):
    assert rng.draws_globally(Holder(helper.WAYS[way]))


@pytest.mark.parametrize(
    "part",
    [
        helper,
        np.random,
        random.choice,
        scipy.stats.norm(),
        torch.nn.Sequential(torch.nn.Dropout()),
        np.array([helper.Spawner()]),
        itertools.cycle([helper.through_numpy]),
        collections.defaultdict(random.random),
        {helper.Spawner(): 1},
        torch.zeros(1).uniform_,
        np.random.seed,
        (helper.through_numpy() for _ in range(9)),
    ],
)
def test_what_an_object_holds_is_followed(part):
    assert rng.draws_globally(Holder(part))


def test_generators_of_ones_own_and_draws_in_a_constructor_that_has_run_do_not_count():
    class Tidy(Holder):
        def reset(self, seed):
            self.np_random, self.dice = np.random.default_rng(seed), random.Random(seed)
            return np.zeros(2) + self.np_random.random() + self.dice.random() + torch.zeros(()).item()

    assert not rng.draws_globally(Tidy([helper.Coin(), torch.nn.Linear(1, 1), list(range(10**5))]))


def test_a_trusted_module_is_not_read():
    assert not rng.draws_globally(helper.through_numpy, trusted=("tests.rng",))


def test_a_large_library_counts_only_where_it_can_draw():
    assert not rng.draws_globally(
        lambda: networkx.shortest_path(networkx.path_graph(3)), lambda: scipy.stats.entropy(1)
    )
    assert rng.draws_globally(lambda: networkx.gnp_random_graph(5, 0.5))
    assert rng.draws_globally(lambda: scipy.stats.bootstrap([[1, 2]], np.mean))


def test_a_torch_draw_counts_even_if_it_is_given_a_generator_because_that_may_be_none():
    assert rng.draws_globally(lambda own: torch.rand(1, generator=own))


def test_a_search_that_is_cut_short_says_yes():
    assert rng.draws_globally([[index, np.zeros(0)] for index in range(30_000)])


@pytest.mark.parametrize("way", helper.LAZY_WAYS)
def test_a_lazy_import_counts_and_stays_unloaded(way, tmp_path):
    draw = helper.lazily_imported(way, tmp_path)
    assert rng.draws_globally(Holder(draw))
    assert not (tmp_path / "loaded").exists()
    draw()
    assert (tmp_path / "loaded").exists()


def test_torch_can_be_left_out():
    found = {way for way, function in helper.WAYS.items() if not rng.draws_globally(function, counting_torch=False)}
    assert found == {"torch", "a_tensor", "a_distribution"}
