import contextlib
import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
from torch.distributions import Beta, Categorical, Normal

from marl_envs import rng
from marl_envs.rng import states
from tests.rng.draws import draw_all, other_thread, position, seed_all, sequence


def plain_seed(seed, name):
    return seed


def stream(seed=1, **options):
    return rng.IsolatedRng(seed, seeding=plain_seed, **options)


@pytest.fixture(params=["alone", "beside a thread"])
def company(request):
    with contextlib.nullcontext() if request.param == "alone" else other_thread():
        yield


@pytest.mark.parametrize(
    ("build", "draw"),
    [
        (random.Random, lambda dice: dice.gauss()),
        (np.random.RandomState, lambda dice: dice.randn()),
        (np.random.default_rng, lambda dice: dice.random()),
        (lambda: np.random.Generator(np.random.Philox()), lambda dice: dice.random()),
        (torch.Generator, lambda dice: torch.randn((), generator=dice).item()),
    ],
)
def test_a_state_goes_through_a_file_and_a_seed_repeats(build, draw):
    first, second, file = build(), build(), io.BytesIO()
    rng.set_seed(first, 3)
    start = draw(first)
    torch.save(rng.get_state(first), file)
    file.seek(0)
    rng.set_state(second, torch.load(file))
    assert [draw(first), draw(first)] == [draw(second), draw(second)]
    rng.set_seed(second, 3)
    assert draw(second) == start


def test_a_stream_goes_on_where_it_stopped_and_leaves_the_globals_alone(company):
    own, before, drawn = stream(), position(), []
    for _ in range(3):
        with contextlib.suppress(KeyError), own.installed():
            drawn.append(draw_all())
            raise KeyError
    assert drawn == sequence(1, 3)
    assert position() == before


def test_streams_nest_and_are_reentrant(company):
    outer, inner = stream(1), stream(2)
    with outer.installed(["torch"]), outer.installed():
        drawn = [draw_all()]
        with inner.installed():
            assert [draw_all()] == sequence(2, 1)
        with outer.installed():
            drawn.append(draw_all())
        with rng.forked():
            trial = draw_all()
        drawn.append(draw_all())
    assert drawn == sequence(1, 3)
    assert not set(trial) & set(drawn[-1])


def test_code_that_seeds_and_saves_the_globals_acts_on_its_stream(company):
    before = position()
    with stream().installed():
        seed_all(7)
        saved = random.getstate(), np.random.get_state(), torch.get_rng_state()
        assert [draw_all()] == sequence(7, 1)
        random.setstate(saved[0]), np.random.set_state(saved[1]), torch.set_rng_state(saved[2])
        assert [draw_all()] == sequence(7, 1)
    assert position() == before


def many_draws():
    ones, dropout = torch.ones(5), torch.nn.functional.dropout
    tensors = [
        *(torch.randn(20), torch.randperm(9), torch.randint(9, (3,)), torch.rand_like(ones), dropout(ones)),
        *(Categorical(ones).sample((4,)), Normal(ones, ones).rsample(), Beta(ones, ones).sample()),
        *(torch.nn.Linear(2, 2).weight, torch.nn.functional.gumbel_softmax(ones), torch.poisson(ones)),
        torch.nn.LSTM(5, 5, 2, dropout=0.5)(ones[None])[0],
        torch.rand(2, generator=torch.Generator().manual_seed(0)),
    ]
    others = [np.random.randn(), np.random.ranf(), np.random.choice(99), random.gauss(), random.sample(range(99), 3)]
    return [each.tolist() for each in tensors] + others


def test_every_kind_of_draw_gives_what_the_globals_would(company):
    seed_all(1)
    expected, own, before = [many_draws(), many_draws()], stream(), position()
    for each in expected:
        with own.installed():
            assert many_draws() == each
    assert position() == before


@pytest.mark.slow
def test_compiled_code_draws_from_the_stream():
    @torch.compile(backend="aot_eager")
    def noisy(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + torch.rand_like(x)

    expected, before = torch.rand(3, generator=torch.Generator().manual_seed(1)) + 1, position()
    with other_thread(), stream().installed():
        assert torch.equal(noisy(torch.zeros(3)), expected)
    assert position() == before


def test_a_state_with_a_cuda_generator_loads_without_starting_cuda(company):
    started, saved = torch.cuda.is_initialized(), rng.global_state() | {"cuda:63": torch.zeros(16, dtype=torch.uint8)}
    expected = draw_all()
    with rng.IsolatedRng(0, saved).installed():
        assert draw_all() == expected
    rng.set_global_state(saved)
    assert draw_all() == expected
    assert torch.cuda.is_initialized() == started


@pytest.mark.parametrize(("name", "draw"), [("python", random.gauss), ("numpy", np.random.randn)])
@pytest.mark.parametrize("draws", [0, 1, 2, 311, 1000])
def test_an_exchange_reads_what_the_generator_would_with_or_without_a_spare_normal_draw(name, draw, draws):
    generator, other = rng.global_generators()[name], stream().state_of(name)
    rng.set_seed(generator, 0)
    for _ in range(draws):
        draw()
    before = rng.get_state(generator)
    taken = states.exchange_state(name, other)
    assert states.plain_state(taken) == before
    assert rng.get_state(generator) == other
    assert states.plain_state(states.exchange_state(name, taken)) == other
    assert rng.get_state(generator) == before


def test_a_fork_follows_the_global_seed_unless_it_need_not_repeat(company):
    def trial(seed, **options):
        seed_all(seed)
        with rng.forked(**options):
            drawn = draw_all()
        assert [draw_all()] == sequence(seed, 1)
        return set(drawn)

    assert trial(1) == trial(1)
    assert not trial(1) & trial(2)
    assert not trial(1, repeatable=False) & trial(1, repeatable=False)


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_a_bit_generator_that_the_user_installed_comes_back_with_its_cached_normal(kind):
    usual, theirs, randn = np.random.get_bit_generator(), kind(0), np.random.randn
    np.random.set_bit_generator(theirs)
    try:
        own, outside, inside = stream(), [], []
        for _ in range(4):
            outside.append(randn())
            with rng.forked():
                randn()
            with own.installed():
                inside.append(randn())
        assert np.random.get_bit_generator() is theirs
    finally:
        np.random.set_bit_generator(usual)
    assert outside == np.random.RandomState(kind(0)).randn(4).tolist()
    assert inside == np.random.RandomState(1).randn(4).tolist()


def test_a_bit_generator_that_a_game_installs_stays_in_its_stream_and_is_saved():
    own, before = stream(), position()
    with own.installed():
        np.random.set_bit_generator(np.random.PCG64(0))
        drawn = [np.random.randn()]
    with rng.IsolatedRng(0, own.states).installed():
        drawn += [np.random.randn(), np.random.randn()]
    assert drawn == np.random.RandomState(np.random.PCG64(0)).randn(3).tolist()
    assert position() == before


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda own: pickle.loads(pickle.dumps(own))])
def test_a_copy_of_a_stream_is_independent(duplicate):
    own = stream()
    with own.installed():
        draw_all()
    for each in (duplicate(own), own):
        with each.installed():
            assert draw_all() == sequence(1, 2)[1]
