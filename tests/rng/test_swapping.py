"""Streams beside other threads."""

import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import marl_envs as me
from marl_envs import rng
from marl_envs.rng import swapping
from marl_envs_adapters import GymEnv
from tests.rng.draws import DRAWS, draw_all, other_thread, position, seed_all, sequence
from tests.rng.test_envs import Late, observed
from tests.rng.test_isolation import stream


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(swapping, "_PATIENCE", 0.02)
    monkeypatch.setattr(swapping, "_blocking_stacks", set())


@pytest.mark.slow
@pytest.mark.parametrize("draw", [random.random, np.random.rand, np.random.randn, lambda: np.random.rand(500)[0]])
def test_swaps_under_a_thread_that_draws_hand_out_no_number_twice(draw):
    drawn, stop, own, interval = [], threading.Event(), stream(), sys.getswitchinterval()

    def keep_drawing():
        while not stop.is_set():
            drawn.append(draw())

    seed_all(5)
    thread = threading.Thread(target=keep_drawing)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(30):
            with own.installed():
                drawn.append(draw())
            with rng.forked():
                drawn.append(draw())
            drawn.append(draw())
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(set(drawn)) == len(drawn) > 90


def test_two_threads_that_each_run_a_collector_get_what_they_would_alone():
    def policy(td):
        time.sleep(1e-4)  # This lets the other thread run.
        return td.set("action", torch.randint(2, ()))

    def play(seed):
        env = GymEnv(Late(DRAWS["numpy"], quiet=0, length=4), seed=seed)
        with me.Collector(env, policy, frames_per_batch=8, seed=seed) as collector:
            return torch.cat([next(collector) for _ in range(4)])

    before = position()
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(play, [1, 2], timeout=60))
    assert all((batch == play(seed)).all() for seed, batch in enumerate(together, 1))
    assert position() == before


def wait_for_a_result(future):
    return future.result(30)


def wait_natively(future):
    results = queue.SimpleQueue()
    future.add_done_callback(results.put)
    return results.get(timeout=30).result()


def wait_by_polling(future):
    deadline = time.monotonic() + 30
    while not future.done() and time.monotonic() < deadline:
        pass
    return future.result(0)


@pytest.mark.parametrize("wait", [wait_for_a_result, wait_natively, wait_by_polling])
def test_a_policy_may_wait_for_a_thread_that_steps_another_env(wait, impatient):
    def play(call):
        model = GymEnv(Late(DRAWS["numpy"], quiet=0), seed=4)

        def policy(td):
            planned = call(lambda: observed(model, 1).item())
            return td.set("action", torch.tensor(int(planned < np.random.rand())))

        with me.Collector(GymEnv(Late(float), seed=0), policy, frames_per_batch=6, seed=1) as collector:
            return next(collector)

    with ThreadPoolExecutor(1) as pool:
        assert (play(lambda work: wait(pool.submit(work))) == play(lambda work: work())).all()


def test_streams_that_end_out_of_order_keep_their_states(impatient):
    first, second, before = stream(1), stream(2), position()
    block = second.installed()
    with other_thread() as run:
        with first.installed():
            ours = [draw_all()]
            theirs = [run(lambda: (block.__enter__(), draw_all())[1])]
        theirs.append(run(draw_all))
        run(lambda: block.__exit__(None, None, None))
    assert position() == before
    for own, drawn, seed in ((first, ours, 1), (second, theirs, 2)):
        with own.installed():
            assert [*drawn, draw_all()] == sequence(seed, len(drawn) + 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_a_thread_that_it_lacks():
    with other_thread() as run:
        run(swapping._lock.acquire)
        if not (child := os.fork()):
            threading.Timer(20, os._exit, [2]).start()
            with stream().installed():
                os._exit(random.random() != sequence(1, 1)[0][0])
        run(swapping._lock.release)
    assert os.waitpid(child, 0)[1] == 0
