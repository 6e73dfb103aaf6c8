"""Games, collectors and other threads, with the global generators."""

import random
import threading

import gymnasium
import numpy as np
import pytest
import torch

import marl_envs as me
from marl_envs_adapters import GymEnv, VmasEnv
from tests.adapters.games.test_replay import through_a_file
from tests.rng import helper
from tests.rng.draws import DRAWS, draw_all, other_thread, position, seed_all, sequence
from tests.saved.samples import Windy


class Late(gymnasium.Env):
    """Observes 0 until its `quiet`th step since it was seeded, and then what `draw` gives."""

    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (1,), np.float64), gymnasium.spaces.Discrete(2)

    def __init__(self, draw, quiet=50, length=60):
        self.draw, self.quiet, self.length = draw, quiet, length

    def reset(self, seed=None, options=None):
        self.steps, self.total = 0, self.total if seed is None else 0
        return np.zeros(1), {}

    def step(self, action):
        self.steps, self.total = self.steps + 1, self.total + 1
        return np.array([self.draw() if self.total >= self.quiet else 0.0]), 0.0, False, self.steps == self.length, {}


def observed(env, steps, **options):
    return env.rollout(steps, break_when_any_done=False, **options)["next", "observation"].squeeze(-1)


@pytest.mark.slow
@pytest.mark.parametrize("way", helper.WAYS)
def test_a_late_draw_in_a_helper_module_follows_the_seed_and_resumes(way):
    seed_all(3)
    expected = [0] * 49 + [helper.WAYS[way]() for _ in range(6)]
    before = position()
    env, other = GymEnv(Late(helper.WAYS[way]), seed=3), GymEnv(Late(helper.WAYS[way]))
    assert observed(env, 52).tolist() == expected[:52]
    other.load_state_dict(through_a_file(env.state_dict()))
    assert observed(other, 3, auto_reset=False).tolist() == expected[52:]
    assert position() == before


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_first_draw_in_the_thirtieth_episode_follows_the_seed_in_a_runner(workers):
    def make():
        return GymEnv(Late(helper.through_an_object, quiet=59, length=2))

    def play(env):
        env.set_seed(1)
        return observed(env, 64)

    with me.ParallelEnv(2, make, num_workers=workers) if workers else me.SerialEnv(2, make) as env:
        first = play(env)
        assert torch.equal(first, play(env))
    assert torch.equal(first, play(me.SerialEnv(2, make)))
    assert len(first[:, 58:].unique()) == 12


def test_a_helper_that_is_given_to_a_game_after_it_was_built_follows_the_seed():
    def play():
        env = GymEnv(Late(float), seed=3)
        env.unwrapped.draw = helper.through_numpy
        return observed(env, 52)[49:].tolist()

    assert play() == [row[1] for row in sequence(3, 3)]


@pytest.mark.parametrize("way", helper.LAZY_WAYS)
def test_a_late_draw_through_a_lazy_import_follows_the_seed(way, tmp_path):
    env = GymEnv(Late(helper.lazily_imported(way, tmp_path), quiet=500, length=600), seed=3)
    assert observed(env, 502)[499:].tolist() == [row[0] for row in sequence(3, 3)]


def test_the_bundled_games_do_not_pay_for_isolation():
    for name in ("pettingzoo:mpe/simple_spread", "pettingzoo:classic/leduc_holdem", "gym:rware:rware-tiny-2ag-v2"):
        assert "'uses_global_generators': False" in repr(me.make(name).state_dict())


class Neighbour:
    """A thread that calls each of `draws` whenever the game or policy pauses for it."""

    def __init__(self, draws):
        self._draws = draws

    def __enter__(self):
        self.drawn, self._asked, self._done = [], threading.Semaphore(0), threading.Semaphore(0)
        self._thread, self._over = threading.Thread(target=self._serve), False
        seed_all(5)
        self._thread.start()
        asked, done = self._asked, self._done
        self.pause = lambda: (asked.release(), done.acquire(timeout=30), 0.0)[-1]
        return self

    def _serve(self):
        while self._asked.acquire() and not self._over:
            self.drawn += [draw() for draw in self._draws]
            self._done.release()

    def __exit__(self, kind, *_):
        self._over = True
        self._asked.release()
        self._thread.join()
        assert kind or self.drawn


def use_in_every_way(env, policy=None):
    """Return what seeded play gives, after all that rewinds a stream or starts one again."""
    with me.Collector(env, policy, frames_per_batch=6, seed=2) as collector:
        batches = [next(collector)]
        me.evaluate(env, policy, episodes=1, seed=0)
        collector.load_state_dict(collector.state_dict())
        batches.append(next(collector))
    me.check_env_specs(env, steps=3)
    return torch.cat(batches, -1)


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_repeats_beside_a_thread_that_draws_from_other_generators(name):
    draw = DRAWS[name]

    def play(pause):
        def policy(td):
            return td.set("action", torch.tensor(int(draw() + pause() < 0.5)))

        return use_in_every_way(GymEnv(Late(lambda: draw() + pause(), quiet=0, length=4)), policy)

    with Neighbour([each for each in DRAWS.values() if each is not draw]) as neighbour:
        beside = play(neighbour.pause)
    assert (beside == play(float)).all()


def test_a_vmas_seed_repeats_beside_a_thread_that_draws_from_other_generators():
    def play(pause):
        class Noisy(Windy):
            def observation(self, agent):
                pause()
                return agent.state.pos + torch.rand_like(agent.state.pos)

        env = VmasEnv(Noisy(), 3, max_steps=3, seed=0)
        return env.rollout(7, break_when_any_done=False)["next", "agents", "observation"]

    with Neighbour([DRAWS["python"], DRAWS["numpy"]]) as neighbour:
        beside = play(neighbour.pause)
    assert torch.equal(beside, play(float))


@pytest.mark.parametrize("way", ["scipy", "an_imported_name", "an_imported_python_name", "a_partial"])
def test_a_seed_repeats_beside_a_thread_however_the_generator_is_reached(way):
    def play():
        def policy(td):
            return td.set("action", torch.tensor(int(draw() * 1e6) % 2))

        with me.Collector(GymEnv(Late(draw, quiet=4)), policy, frames_per_batch=20, seed=1) as collector:
            return next(collector)

    draw = helper.WAYS[way]
    with other_thread():
        beside = play()
    assert (beside == play()).all()


@pytest.mark.parametrize("simulator", ["gym", "vmas"])
def test_another_thread_gets_no_number_twice_during_rollouts(simulator):
    class Noisy(Windy):
        def observation(self, agent):
            pause()
            return agent.state.pos + torch.rand_like(agent.state.pos)

    def policy(td):
        pause()
        return env.rand_action(td)

    pause = float
    if simulator == "vmas":
        env = VmasEnv(Noisy(), 3, max_steps=3, seed=0)
    else:
        env = GymEnv(Late(lambda: sum(draw_all()) + pause(), quiet=0, length=4), seed=0)
    with Neighbour(DRAWS.values()) as neighbour:
        pause = neighbour.pause
        env.rollout(7, policy, break_when_any_done=False)
        with me.Collector(env, policy, frames_per_batch=6, seed=2, init_random_frames=6) as collector:
            for _ in range(3):
                next(collector)
    assert len(set(neighbour.drawn)) == len(neighbour.drawn)


def test_a_thread_that_draws_from_numpy_and_python_does_not_change_the_partial_resets_of_vmas():
    def play():
        env = me.make("vmas:navigation", num_envs=8, seed=0)
        some = env.reset().select().set("_reset", torch.arange(8)[:, None] == 2)
        return env.reset(some)["agents", "observation"].tolist(), env.reset_reason

    def keep_drawing():
        while not stop.wait(1e-4):
            drawn.extend([random.random(), np.random.rand()])

    drawn, stop = [], threading.Event()
    thread = threading.Thread(target=keep_drawing)
    thread.start()
    try:
        beside = play()
    finally:
        stop.set()
        thread.join()
    assert drawn
    assert beside == play()


def test_a_vmas_reset_that_draws_from_numpy_is_still_noticed_beside_a_thread():
    class Scattered(Windy):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            self.world.agents[0].state.pos[slice(None) if env_index is None else env_index] += np.random.rand()

    with other_thread():
        assert "NumPy's or Python's generator" in VmasEnv(Scattered(), 5, seed=0).reset_reason
