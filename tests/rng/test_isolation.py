import contextlib
import io
import pickle
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch.distributions import Beta, Categorical, Normal
from torch.utils._python_dispatch import TorchDispatchMode

from marl_envs import rng
from marl_envs.rng import isolation, states
from tests.rng.draws import DRAWS, draw_all, other_thread, position, seed_all, sequence


def plain_seed(seed, name):
    return seed


def stream(seed=1, **options):
    return rng.IsolatedRng(seed, seeding=plain_seed, **options)


@pytest.fixture(params=["alone", "beside a thread"])
def company(request, monkeypatch):
    if request.param == "alone":
        monkeypatch.setattr(isolation, "_is_alone", lambda: True)  # Other tests may have left threads behind.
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
            copied = draw_all()
        drawn.append(draw_all())
    assert drawn == sequence(1, 3)
    assert copied == drawn[-1]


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


def test_another_thread_keeps_its_own_sequence():
    own, ours, theirs = stream(), [], []
    with other_thread() as run:
        run(lambda: seed_all(5))
        for _ in range(3):
            own.restart(1)
            with own.installed():
                theirs.append(run(draw_all))
                ours.append(draw_all())
            with rng.forked():
                draw_all()
                theirs.append(run(draw_all))
    assert ours == sequence(1, 1) * 3
    assert theirs == sequence(5, 6)


def test_two_threads_play_their_streams_at_once():
    def play():
        with stream(2).installed():
            return draw_all()

    with other_thread() as run, stream(1).installed():
        drawn = [draw_all(), run(play), draw_all()]
    assert drawn == [sequence(1, 1)[0], sequence(2, 1)[0], sequence(1, 2)[1]]


def test_only_a_generator_that_cannot_be_routed_is_swapped_beside_a_thread():
    held = np.random.rand
    with other_thread() as run:
        seed_all(5)
        with stream(users=[(held,)]).installed():
            assert [held(), np.random.rand()] == [row[1] for row in sequence(1, 2)]
            assert [run(DRAWS["python"]), run(DRAWS["torch"])] == sequence(5, 1)[0][::2]
        assert np.random.rand() == sequence(5, 1)[0][1]


def test_references_that_were_taken_earlier_are_routed():
    scope = {"rand": np.random.rand, "__name__": "game"}
    exec("def imported(): return rand()", scope)
    held, game = np.random.rand, types.SimpleNamespace(draw=random.random, laws=[random.random])

    def play():
        return [scope["imported"](), held(), game.draw(), game.laws[0]()]

    with other_thread() as run:
        seed_all(5)
        with stream(users=[play]).installed():
            ours, theirs = play(), run(play)
    for drawn, seed in ((ours, 1), (theirs, 5)):
        python, numpy, _ = zip(*sequence(seed, 2), strict=True)
        assert drawn == [*numpy, *python]


@pytest.mark.slow
@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_swap_under_a_thread_that_draws_hands_out_no_number_twice(draw):
    drawn, stop, own, interval = [], threading.Event(), stream(users=[(draw,)]), sys.getswitchinterval()

    def keep_drawing():
        while not stop.is_set():
            drawn.append(draw())

    thread = threading.Thread(target=keep_drawing)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(300):
            with own.installed():
                drawn.append(draw())
            with rng.forked():
                pass
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn) > 300


def test_the_modules_get_their_functions_back_and_a_stand_in_that_was_kept_goes_on_working():
    before = np.random.rand, random.random, torch.random.default_generator
    with other_thread(), stream().installed():
        kept = np.random.rand
    assert all(a is b for a, b in zip(before, (np.random.rand, random.random, torch.default_generator), strict=True))
    assert torch.random.default_generator is before[2]
    np.random.seed(4)
    assert [kept(), pickle.loads(pickle.dumps(kept))()] == [row[1] for row in sequence(4, 2)]


def test_a_tracer_does_not_see_the_route():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert (kwargs or {}).get("generator") is None
            return func(*args, **(kwargs or {}))

    with other_thread(), stream().installed(), Recorder():
        drawn = [torch.empty((), dtype=torch.float64).uniform_().item(), DRAWS["torch"]()]
    assert drawn == [row[2] for row in sequence(1, 2)]


@pytest.mark.slow
def test_compiled_code_is_routed():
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
    generator, other = rng.current_generator(name), stream().state_of(name)
    rng.set_seed(generator, 0)
    for _ in range(draws):
        draw()
    before = rng.get_state(generator)
    taken = states.exchange_state(generator, other)
    assert states.plain_state(taken) == before
    assert rng.get_state(generator) == other
    assert states.plain_state(states.exchange_state(generator, taken)) == other
    assert rng.get_state(generator) == before


def test_a_fork_works_under_another_of_numpys_bit_generators(monkeypatch):
    monkeypatch.setattr(isolation, "_is_alone", lambda: True)
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        with rng.forked():
            drawn = np.random.rand()
        assert drawn == np.random.rand() == np.random.RandomState(np.random.PCG64(0)).rand()
    finally:
        np.random.set_bit_generator(usual)
