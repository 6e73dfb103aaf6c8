"""What a scheduler does to every process of a job: signals, and suspension. The job's script is a worker here."""

import functools
import multiprocessing
import os
import signal
import subprocess
import threading
import time

import pytest

import marl_envs as me
from marl_envs.workers import WorkerError, WorkerPool
from marl_envs.workers.signals import JOB_SIGNALS
from tests.scripted import Arena, assert_same
from tests.workers.subjects import Runner, family, signal_all, survivors

pytestmark = pytest.mark.slow
COLLECTORS = {
    "parallel": lambda: me.Collector(lambda: me.ParallelEnv(2, Arena, 2), frames_per_batch=8, seed=0),
    "forked": lambda: me.MultiSyncCollector([Arena] * 2, frames_per_batch=8, seed=0, start_method="fork"),
    "async": lambda: me.MultiAsyncCollector([Arena], frames_per_batch=8, seed=0),
}


def play_through_signals():
    for name, build in COLLECTORS.items():
        with build() as collector:
            expected = [next(collector) for _ in JOB_SIGNALS]
        with build() as collector:
            handled = []
            for number, batch in zip(JOB_SIGNALS, expected, strict=True):
                signal.signal(number, lambda number, _, handled=handled: handled.append(number))
                signal_all(family(os.getpid()), number)
                assert_same(next(collector), batch)
            assert collector.state_dict()["state"]["frames"] == 8 * len(handled) == 8 * len(JOB_SIGNALS), name


def end_by_sigterm(path):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    collectors = [build() for build in COLLECTORS.values()]
    path.write_text(" ".join(map(str, pids := family(os.getpid()))))
    signal_all(pids[::-1], signal.SIGTERM)
    return collectors


def test_a_script_that_handles_a_signal_plays_on_and_one_that_does_not_ends_with_its_workers(tmp_path):
    with WorkerPool([Runner]) as job:
        job.call("run", play_through_signals)
        with pytest.raises(WorkerError, match="SIGTERM"):
            job.call("run", end_by_sigterm, tmp_path / "pids")
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        assert len(pids) == 7 and not survivors(pids)


def test_a_worker_that_is_still_starting_survives(monkeypatch):
    start = WorkerPool._start_worker

    def start_and_signal(pool, name):
        worker = start(pool, name)
        os.kill(worker.process.pid, signal.SIGTERM)
        return worker

    monkeypatch.setattr(WorkerPool, "_start_worker", start_and_signal)
    for method in ("forkserver", "spawn", "fork"):
        with WorkerPool([Runner], start_method=method) as pool:
            assert pool.call("run", int) == [0]


def test_an_env_can_terminate_the_processes_that_it_starts():
    def start_and_terminate():
        program, forked = (
            subprocess.Popen(["sleep", "600"]),
            multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)),
        )
        forked.start()
        forked.terminate(), program.terminate()
        forked.join()
        return forked.exitcode, program.wait()

    with WorkerPool([Runner], timeout=30) as pool:
        assert pool.call("run", start_and_terminate) == [(-signal.SIGTERM, -signal.SIGTERM)]


def test_a_handler_may_save_while_the_batch_is_awaited():
    def policy(td):
        if td["is_init"].all():
            os.kill(script, signal.SIGUSR1)
            time.sleep(0.2)
        return td.set(("agents", "action"), td["agents", "mask"].long())

    script, states = os.getpid(), []
    with me.MultiSyncCollector([Arena], policy, frames_per_batch=2) as collector:
        before = signal.signal(signal.SIGUSR1, lambda *_: states.append(collector.state_dict(exact=False)))
        try:
            assert next(collector).shape == (1, 2) and len(states) == 1
        finally:
            signal.signal(signal.SIGUSR1, before)


def wait_for(path):
    path.with_suffix(".begun").touch()
    while not path.exists():
        time.sleep(0.01)
    return "done"


def ask_across_a_suspension(path, when):
    with WorkerPool([Runner], timeout=1, start_method="fork") as pool:
        if when == "in a long message":
            os.kill(pool.pids[0], signal.SIGSTOP)
            threading.Timer(0.05, path.with_suffix(".begun").touch).start()
        pool.send(0, "run", functools.partial(lambda _: wait_for(path), bytes(10_000_000)))
        while when == "while learning" and not path.with_suffix(".woken").exists():
            time.sleep(0.01)
        return pool.result(0)


@pytest.mark.parametrize("when", ["while waiting", "while learning", "in a long message"])
def test_a_suspension_does_not_count_against_the_timeout(when, tmp_path):
    path = tmp_path / "step"
    with WorkerPool([Runner]) as job:
        job.send(0, "run", ask_across_a_suspension, path, when)
        while not path.with_suffix(".begun").exists():
            time.sleep(0.01)
        signal_all(pids := family(job.pids[0]), signal.SIGSTOP)
        time.sleep(1.1)
        signal_all(pids[:1], signal.SIGCONT)  # The script wakes first, and finds its worker silent.
        path.with_suffix(".woken").touch()
        time.sleep(0.15)
        path.touch()
        signal_all(pids[1:], signal.SIGCONT)
        assert job.result(0) == "done"
