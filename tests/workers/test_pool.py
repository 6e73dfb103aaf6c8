import gc
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import pytest
import torch

from marl_envs.workers import WorkerError, WorkerPool, WorkerTimeoutError, heartbeat, pickling, progress
from marl_envs.workers import pool as pool_module
from tests.workers.subjects import Runner, alive, hold_the_gil, open_files, survivors


@pytest.fixture
def pool():
    with WorkerPool([Runner, Runner], labels=["envs 0 to 1", "envs 2 to 3"]) as pool:
        yield pool


@pytest.fixture
def quick_close(monkeypatch):
    monkeypatch.setattr(pool_module, "_CLOSE_GRACE", 0.2)


def run(pool, index, function, *args):
    pool.send(index, "run", function, *args)
    return pool.result(index)


def in_env(index, function, *args):
    progress()[0] = index
    return function(*args)


def throw(error):
    raise error


def interrupt_after(seconds):
    threading.Timer(seconds, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()


def test_a_command_and_its_answer_are_not_pickled(pool, monkeypatch):
    def break_pickling():
        pickling.Codec.dumps = pickling.Codec.loads = None

    pool.call("run", break_pickling)
    monkeypatch.setattr(pickling.Codec, "dumps", None)
    monkeypatch.setattr(pickling.Codec, "loads", None)
    assert pool.call("nothing") == [None, None]


def test_large_messages_travel_both_ways(pool):
    values = np.arange(1_000_000)
    for answer in pool.call("run", lambda values: values + 1, values):
        assert np.array_equal(answer, values + 1)


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_workers_have_one_thread_and_their_own_random_numbers(method):
    before = multiprocessing.get_start_method(allow_none=True), dict(os.environ)
    torch.set_num_threads(2)
    try:
        with WorkerPool([Runner, Runner], start_method=method) as pool:
            assert pool.call("run", torch.get_num_threads) == [1, 1]
            draws = pool.call("run", lambda: (random.random(), np.random.rand(), torch.rand(()).item()))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert all(first != second for first, second in zip(*draws, strict=True))
    assert (multiprocessing.get_start_method(allow_none=True), dict(os.environ)) == before


def test_a_worker_starts_in_the_parents_present_surroundings(pool, tmp_path, monkeypatch, capfd):
    (tmp_path / "written_late.py").write_text("class Thing:\n    def size(self):\n        return 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")
    from written_late import Thing

    torch.set_default_dtype(torch.float64)
    try:
        later = WorkerPool([Thing, Runner])
    finally:
        torch.set_default_dtype(torch.float32)
    with later:
        later.send(0, "size")
        assert later.result(0) == 7
        seen = run(later, 1, lambda: (os.getcwd(), os.environ["SET_LATE"], torch.zeros(1).dtype, print("hello")))
    assert seen == (str(tmp_path), "yes", torch.float64, None)
    assert capfd.readouterr().out == "hello\n"


def test_a_pool_outlives_the_thread_that_built_it():
    pools = []
    thread = threading.Thread(target=lambda: pools.append(WorkerPool([Runner], start_method="fork")))
    thread.start()
    thread.join()
    with pools[0] as pool:
        assert pool.call("run", lambda: time.sleep(0.1) or 1) == [1]


def test_what_a_worker_starts_works_and_ends_with_it(pool):
    def start():
        with multiprocessing.get_context("fork").Pool(1) as helpers:
            total = helpers.apply(sum, ([1, 2],))
        sys.kept = subprocess.Popen(["sleep", "600"])
        return total, sys.kept.pid

    total, helper = run(pool, 0, start)
    assert total == 3 and alive(helper)
    pool.close()
    assert not survivors([helper, *pool.pids])


def test_ready_gives_whichever_answers_first_and_starves_nobody(pool):
    pool.send(0, "run", time.sleep, 0.5)
    pool.send(1, "run", lambda: "quick")
    assert pool.ready() == 1
    assert pool.result(1) == "quick"
    pool.send(1, "nothing")
    time.sleep(1)
    assert pool.ready() == 0
    pool.gather()
    with pytest.raises(RuntimeError, match="No worker has been sent"):
        pool.ready()


def test_an_exception_is_raised_as_itself_with_its_traceback_and_env(pool):
    pool.send(0, "run", time.sleep, 1.5)
    pool.send(1, "run", in_env, 3, throw, KeyError("fuel"))
    with pytest.raises(KeyError, match=r"Worker 1 \(envs 2 to 3\) raised this in env 3") as caught:
        pool.gather()
    assert caught.value.args == ("fuel",)
    assert "in throw" in "".join(traceback.format_exception(caught.value))
    assert pool._workers[0].busy, "the slow worker was not waited for"
    assert pool.call("run", lambda: "next") == ["next", "next"]


class Formats(Exception):
    def __init__(self, fuel):
        super().__init__(f"fuel is {fuel}")


class NeedsTwo(Exception):
    def __init__(self, what, value):
        super().__init__(f"{what} is {value}")
        self.value = value


class HoldsALock(ValueError):
    def __init__(self):
        super().__init__("fuel is 3")
        self.lock, self.value = threading.Lock(), 3


@pytest.mark.parametrize(("cls", "args"), [(Formats, (3,)), (NeedsTwo, ("fuel", 3)), (HoldsALock, ())])
def test_exceptions_that_pickle_gets_wrong_keep_their_class_and_message(pool, cls, args):
    with pytest.raises(cls) as caught:
        run(pool, 0, lambda: throw(cls(*args)))
    assert str(caught.value) == "fuel is 3"
    assert cls is Formats or caught.value.value == 3


def test_an_exception_whose_class_the_parent_cannot_import_comes_as_its_base(pool, tmp_path):
    (tmp_path / "only_there.py").write_text("class Odd(LookupError): pass")

    def fail():
        sys.path.append(str(tmp_path))
        raise __import__("only_there").Odd("no fuel")

    with pytest.raises(LookupError, match="Odd: no fuel"):
        run(pool, 0, fail)


def test_a_local_class_comes_back_as_itself_and_unchanged(pool):
    class Local(Exception):
        def method(self):
            return 1

    method = Local.method
    with pytest.raises(Local):
        run(pool, 0, lambda: throw(Local()))
    assert type(run(pool, 0, Local)) is Local
    assert Local.method is method


def test_what_cannot_be_pickled_is_named(pool):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="answer cannot be pickled.*lock"):
        run(pool, 0, lambda: threading.Lock())
    with pytest.raises(TypeError, match="factory.*lock.*inside the factory"):
        WorkerPool([lambda: lock])
    with pytest.raises((TypeError, pickle.PicklingError), match="lock"):
        pool.call("run", id, lock)
    assert pool.call("nothing") == [None, None]


def test_a_failing_builder_raises_and_leaves_no_process(tmp_path):
    def build():
        (tmp_path / str(os.getpid())).touch()
        return Runner()

    with pytest.raises(ZeroDivisionError, match="Worker 1"):
        WorkerPool([build, lambda: build() and 1 / 0])
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2 and not survivors(pids, 0)


def test_a_warning_is_relayed_once_and_obeys_the_parents_filters(pool):
    with pytest.warns(FutureWarning, match="low on fuel") as caught:
        for _ in range(2):
            pool.call("run", lambda: warnings.warn("low on fuel", FutureWarning, stacklevel=1))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=__name__)
        with pytest.raises(UserWarning, match="strict"):
            pool.call("run", lambda: warnings.warn("strict", stacklevel=1))
    assert pool.call("run", lambda: 1) == [1, 1]


@pytest.mark.parametrize("method", ["forkserver", "fork"])
@pytest.mark.parametrize(
    ("end", "report"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"signal 9 \(SIGKILL\)"),
        (lambda: os.kill(os.getpid(), signal.SIGALRM), "SIGALRM"),
        (lambda: sys.exit(3), "exit code 3"),
    ],
)
def test_a_death_is_reported_while_others_still_work(method, end, report, quick_close):
    with WorkerPool([Runner, Runner], start_method=method, timeout=30) as pool:
        pool.send(0, "run", time.sleep, 600)
        pool.send(1, "run", in_env, 5, end)
        with pytest.raises(WorkerError, match=f"Worker 1 died in env 5.*{report}"):
            pool.gather()
        assert alive(pool.pids[0])
        with pytest.raises(WorkerError, match=report):
            run(pool, 1, int)


def test_a_death_is_seen_though_another_process_holds_the_socket(pool):
    def leave_a_copy():
        import ctypes

        if ctypes.PyDLL(None).fork() == 0:  # Python's fork hooks do not run.
            time.sleep(600)
        os._exit(4)

    with pytest.raises(WorkerError, match="exit code 4"):
        run(pool, 0, leave_a_copy)


def test_a_death_between_requests_is_reported_by_the_next(pool):
    os.kill(pool.pids[1], signal.SIGKILL)
    assert not survivors(pool.pids[1:])
    with pytest.raises(WorkerError, match="Worker 1.*SIGKILL"):
        pool.call("nothing")


def test_a_hang_ends_at_the_timeout_names_the_env_and_costs_no_cpu():
    with WorkerPool([Runner], timeout=1) as pool:
        cpu, start = time.thread_time(), time.monotonic()
        with pytest.raises(WorkerTimeoutError, match="timed out in env 2.*1 s.*raise `timeout`"):
            run(pool, 0, in_env, 2, hold_the_gil)
        assert time.monotonic() - start >= 1
        assert time.thread_time() - cpu < 0.1
        assert not alive(pool.pids[0])


def test_a_large_request_to_a_stopped_worker_times_out():
    with WorkerPool([Runner], timeout=0.3) as pool:
        os.kill(pool.pids[0], signal.SIGSTOP)
        with pytest.raises(WorkerTimeoutError):
            pool.call("run", len, bytes(10_000_000))


def test_the_timeout_spares_start_up_heartbeats_and_an_answer_read_late():
    def beat():
        for _ in range(15):
            time.sleep(0.1)
            heartbeat()
        return "done"

    with WorkerPool([lambda: time.sleep(1.2) or Runner()], timeout=1) as pool:
        assert pool.call("run", beat) == ["done"]
        pool.send(0, "run", lambda: "early")
        time.sleep(1.1)
        assert pool.result(0) == "early"


def test_after_ctrl_c_the_old_answer_is_never_taken_for_the_new(pool):
    interrupt_after(0.1)
    with pytest.raises(KeyboardInterrupt):
        pool.call("run", lambda: time.sleep(0.6) or "old")
    for pid in pool.pids:
        os.kill(pid, signal.SIGINT)
    assert pool.call("run", lambda: "new") == ["new", "new"]


def test_close_ends_a_stuck_worker_and_closes_the_others(tmp_path):
    class Closes(Runner):
        def close(self):
            (tmp_path / "closed").touch()

    pool = WorkerPool([Runner, Closes], timeout=None)
    pool.send(0, "run", hold_the_gil)
    pool.close()
    pool.close()
    assert not survivors(pool.pids, 0) and (tmp_path / "closed").exists()
    with pytest.raises(WorkerError):
        pool.call("nothing")


@pytest.mark.parametrize(("close", "report"), [(lambda: 1 / 0, "ZeroDivisionError"), (hold_the_gil, "did not close")])
def test_a_failing_close_is_a_warning(close, report, monkeypatch):
    monkeypatch.setattr(pool_module, "_CLOSE_GRACE", 1)
    pool = WorkerPool([lambda: type("Fails", (), {"close": staticmethod(close)})()])
    with pytest.warns(RuntimeWarning, match=report):
        pool.close()
    assert not survivors(pool.pids, 0)


def test_a_dropped_pool_leaves_no_process_and_no_open_file(pool):
    gc.collect()
    before = open_files()
    dropped = WorkerPool([Runner, Runner])
    pids = dropped.pids
    del dropped
    assert not survivors(pids, 0)
    assert open_files() == before


def test_a_forked_copy_of_the_parent_leaves_the_workers_alone(pool):
    # Not multiprocessing: on Python 3.13, its forked children crash in a process that has run Ray.
    if not (child := os.fork()):
        try:
            pool.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert pool.call("nothing") == [None, None]


def test_workers_outlive_the_fork_server_and_a_new_one_is_started(pool):
    server = run(pool, 0, os.getppid)
    os.kill(server, signal.SIGKILL)
    assert not survivors([server])
    assert pool.call("nothing") == [None, None]
    with WorkerPool([Runner]) as other:
        assert other.call("run", os.getppid) != [server]
    pool.close()
    assert not survivors(pool.pids)


def test_a_lost_worker_is_replaced_until_it_has_failed_too_often(pool):
    def lose():
        pool.send(0, "run", lambda: "fine")
        pool.send(1, "run", os._exit, 1)
        fine, fault = pool.gather(return_faults=True)
        assert fine == "fine" and isinstance(fault, WorkerError)

    for _ in range(pool_module.MAX_RESTARTS):
        lose()
        with pytest.warns(RuntimeWarning, match="exit code 1.*restarted.*Work was lost"):
            pool.replace(1, "Work was lost.", Runner)
        assert pool.call("nothing") == [None, None]
    lose()
    with pytest.raises(WorkerError, match="exit code 1.*lost 6 times"):
        pool.replace(1, "Work was lost.", Runner)


def test_rare_failures_do_not_add_up(monkeypatch):
    monkeypatch.setattr(pool_module, "_RESTART_WINDOW", 0)
    monkeypatch.setattr(pool_module, "MAX_RESTARTS", 1)
    with WorkerPool([Runner], timeout=None) as pool, pytest.warns(RuntimeWarning) as caught:
        for _ in range(3):
            pool.replace(0, "", Runner)
    assert len({str(warning.message) for warning in caught}) == 3, "the default filter would hide a repeat"


def test_a_replacement_that_dies_at_its_start_counts_as_a_failure(pool):
    with pytest.warns(RuntimeWarning), pytest.raises(WorkerError, match="exit code 2.*not restarted again"):
        pool.replace(0, "", lambda: os._exit(2))


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": float("nan")}, {"timeout": "1"}, {"start_method": "x"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        WorkerPool([Runner], **options)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_wide_unsigned_tensors_travel(dtype):
    with WorkerPool([dict]) as pool:
        [back] = pool.call("setdefault", "key", torch.tensor([7, 60_000], dtype=dtype))
    assert (back.dtype, back.tolist()) == (dtype, [7, 60_000])
