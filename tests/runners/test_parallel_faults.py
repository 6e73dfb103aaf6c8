"""ParallelEnv when envs, workers and parents fail, with real processes."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from marl_envs.workers import start_methods
from tests.scripted import Arena, RowArena, assert_same
from tests.workers.subjects import hold_the_gil, open_files, survivors


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def out_of_fuel():
    raise LookupError("out of fuel")


def tripping(arena, fault, on_step=None, on_reset=None, fuse=None, **options):
    """A factory of arenas that call `fault` on their nth step or reset; only once in all if `fuse` is a path."""

    class Tripping(arena):
        resets = 0

        def trip(self, count, at):
            if count == at and not (fuse and fuse.exists()):
                if fuse:
                    fuse.touch()
                fault()

        def _step(self, td):
            result = super()._step(td)
            self.trip(self.steps, on_step)
            return result

        def _step_row(self):
            super()._step_row()
            self.trip(self.steps, on_step)

        def _reset(self, td):
            self.resets += 1
            self.trip(self.resets, on_reset)
            return super()._reset(td)

        def _reset_row(self, masks):
            self.resets += 1
            self.trip(self.resets, on_reset)
            super()._reset_row(masks)

    return lambda: Tripping(**options)


def last_of_four(arena, *args, lives=(99, 99), limit=5, **kwargs):
    """Four copies for two workers, of which env 3 trips."""
    options = {"lives": lives, "limit": limit}
    return 4, [tripping(arena, None, **options)] * 3 + [tripping(arena, *args, **kwargs, **options)], 2


def kill(env, worker):
    pid = env.worker_pids[worker]
    os.kill(pid, signal.SIGKILL)
    assert not survivors([pid])


def shared_blocks():
    return Path("/proc/self/maps").read_text().count(" rw-s ")


BOTH_PATHS = pytest.mark.parametrize("arena", [Arena, RowArena])


@BOTH_PATHS
@pytest.mark.parametrize("when", [{"on_step": 2}, {"on_reset": 2}])
@pytest.mark.parametrize("restart", [False, True])
def test_an_envs_exception_comes_as_itself_and_a_reset_recovers(arena, when, restart):
    with me.ParallelEnv(*last_of_four(arena, out_of_fuel, **when), restart=restart) as env:
        with pytest.raises(LookupError, match="out of fuel(?s:.*)env 3") as caught:
            env.rollout(7, break_when_any_done=False)
        assert "in out_of_fuel" in "".join(traceback.format_exception(caught.value))
        with pytest.raises(RuntimeError, match="reset"):
            env.rand_step()
        assert env.rollout(3)["agents", "observation"][..., 0, 0].tolist() == [[0, 1, 2]] * 4


def test_a_factorys_exception_comes_as_itself():
    with pytest.raises(LookupError, match="out of fuel(?s:.*)env 3"):
        me.ParallelEnv(4, [RowArena] * 3 + [out_of_fuel], 2)


class Choosy(RowArena):
    def _check_inputs(self, inputs):
        if (inputs["agents", "action"] == 2).any():
            raise ValueError("not that one")


@pytest.mark.parametrize(("arena", "action"), [(RowArena, 7), (Choosy, 2)])
def test_a_refused_action_steps_nothing(arena, action):
    with me.ParallelEnv(4, arena, 2) as env:
        td = env.reset().update(env.action_spec.zero())
        td["agents", "action"][3, 1] = action
        with pytest.raises(ValueError, match="env 3"):
            env.step(td)
        assert env.get_attr("steps") == [0] * 4
        assert env.step(td.update(env.action_spec.zero()))["next", "agents", "observation"].eq(1).all()


@BOTH_PATHS
def test_a_death_names_the_env_the_signal_and_the_remedy(arena):
    with me.ParallelEnv(*last_of_four(arena, die, on_step=2)) as env:
        with pytest.raises(me.WorkerError, match=r"Worker 1 \(envs 2 to 3\) died in env 3.*SIGKILL(?s:.*)restart=True"):
            env.rollout(4)
        with pytest.raises(me.WorkerError, match="SIGKILL"):
            env.reset()


def test_a_hang_ends_at_the_timeout_and_names_the_env():
    with (
        me.ParallelEnv(*last_of_four(RowArena, hold_the_gil, on_step=2), timeout=1) as env,
        pytest.raises(TimeoutError, match="timed out in env 3"),
    ):
        env.rollout(4)
    assert not survivors(env.worker_pids, 0)


def test_after_ctrl_c_a_reset_recovers():
    parent = os.getpid()

    def interrupt_and_linger():
        os.kill(parent, signal.SIGINT)
        time.sleep(0.3)

    assert threading.current_thread() is threading.main_thread()
    with me.ParallelEnv(*last_of_four(RowArena, interrupt_and_linger, on_step=2)) as env:
        with pytest.raises(KeyboardInterrupt):
            env.rollout(4)
        with pytest.raises(RuntimeError, match="reset"):
            env.rand_step()
        assert env.rollout(3)["agents", "observation"][..., 0, 0].tolist() == [[0, 1, 2]] * 4


def test_close_frees_processes_memory_and_files_and_may_be_repeated():
    me.ParallelEnv(1, RowArena).close()  # The fork server stays.
    gc.collect()
    before = shared_blocks(), open_files()
    env = me.ParallelEnv(4, RowArena, 2, restart=True)
    kill(env, 0)
    with pytest.warns(RuntimeWarning):
        kept = env.rollout(3)
    assert shared_blocks() > before[0]
    env.close()
    env.close()
    gc.collect()
    assert (shared_blocks(), open_files()) == before
    assert not survivors(env.worker_pids, 0)
    assert kept["next", "agents", "reward"].eq(1).all()
    for use in (env.reset, lambda: env.set_seed(0), lambda: env.get_attr("steps")):
        with pytest.raises(RuntimeError, match="closed"):
            use()


SCRIPT = """
import multiprocessing, os, sys, time, torch
import marl_envs as me
from marl_envs.workers import start_methods
print("top level", flush=True)
torch.set_num_threads(2)
torch.rand(300, 300).matmul(torch.rand(300, 300)).sum()

class Stuck(Exception):
    pass

class Clock(me.RowEnv):
    def __init__(self, start):
        super().__init__()
        self.observation_spec, self.start = me.Unbounded((1,)), start
    def _reset_row(self, masks):
        self.outputs["observation",][0] = self.start + torch.ones(300, 300).matmul(torch.zeros(300, 300)).sum()
    def _step_row(self):
        self.outputs["observation",][0] += 1
    def fail(self):
        raise Stuck("here")
    def stick(self):
        print("stuck", flush=True)
        import ctypes
        ctypes.PyDLL(None).sleep(600)

start = 5
envs = [me.ParallelEnv(2, lambda: Clock(start), 1, start_method=method) for method in start_methods()]
for env in envs:
    try:
        env.call("fail")
    except Stuck:
        print(env.rollout(2)["observation"].flatten().tolist(), flush=True)
try:
    envs[0].call("stick")
except KeyboardInterrupt:
    envs[0].close()
    print("closed", torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True), flush=True)
envs[1].call("stick")
"""


def test_a_script_without_a_guard_with_each_start_method_then_ctrl_c_then_kill_9(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
    with subprocess.Popen(command, **options) as script:
        try:
            expected = ["top level", *["[5.0, 6.0, 5.0, 6.0]"] * len(start_methods()), "stuck"]
            for line in expected:
                assert script.stdout.readline().strip() == line, script.communicate(timeout=20)[0]
            family = [process.pid for process in psutil.Process(script.pid).children(recursive=True)]
            os.killpg(script.pid, signal.SIGINT)
            assert [script.stdout.readline().strip() for _ in range(2)] == ["closed 2 None", "stuck"]
        finally:
            script.kill()
        assert len(family) >= 3 and not survivors(family)
        assert script.stdout.read() == ""


def test_python_c_works_and_an_env_left_open_is_closed_at_exit():
    code = """
import marl_envs as me
from tests.scripted import RowArena
class Mine(RowArena):
    def _close(self):
        print("closed")
limit = 2
env = me.ParallelEnv(2, lambda: Mine(limit=limit), 1)
print(list(env.rollout(9).batch_size), flush=True)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.stdout, result.stderr, result.returncode) == ("[2, 2]\nclosed\nclosed\n", "", 0)


def with_values(batch, group, value):
    for side in (batch, batch["next"]):
        side[(*group, "state_value")] = value(side[(*group, "observation")])
    return batch


@BOTH_PATHS
@pytest.mark.parametrize("transformed", [False, True])
def test_a_restart_truncates_the_lost_episodes_and_the_run_goes_on(arena, transformed, tmp_path):
    env = me.ParallelEnv(*last_of_four(arena, die, on_step=3, fuse=tmp_path / "fuse"), restart=True)
    env = me.TransformedEnv(env, me.StepCounter(9), me.RewardSum()) if transformed else env
    with env, pytest.warns(RuntimeWarning, match="died in env 3.*SIGKILL.*truncated") as caught:
        batch = next(iter(me.Collector(env, frames_per_batch=4 * 9)))
    assert len(caught) == 1
    now, after = batch["agents"][..., 0], batch["next", "agents"][..., 0]
    assert now["observation"][..., 0].tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 3]] * 2 + [[0, 1, 2, 0, 1, 2, 3, 4, 0]] * 2
    lost = torch.zeros(4, 9, dtype=torch.bool)
    lost[2:, 2] = True
    assert torch.equal(batch["next", "lost"][..., 0], lost) and not batch["lost"].any()
    assert torch.equal(now["mask"], ~lost)
    assert torch.equal(after["reward"][..., 0], (~lost).float())
    assert torch.equal(after["observation"] - now["observation"], after["reward"])
    for level in (batch["next"], after):
        assert level["truncated"][lost].all() and level["done"][lost].all() and not level["terminated"].any()
    assert batch["collector", "traj_ids"][3].unique_consecutive(return_counts=True)[1].tolist() == [3, 5, 1]
    if transformed:
        assert batch["next", "step_count"][lost].tolist() == after["episode_reward"][lost].tolist() == [[2], [2]]

    me.learn.gae(with_values(batch, ("agents",), lambda age: 10 * age), "agents", gamma=0.5, lmbda=1.0)
    # The two real steps bootstrap from the value, 20, of the last real observation.
    assert batch["agents", "value_target"][3, :3, 0, 0].tolist() == [1 + 0.5 * 11, 1 + 0.5 * 20, 20]
    assert not batch["agents", "advantage"][lost].any()


def test_a_restart_leaves_the_other_workers_and_the_dead_agents_alone(tmp_path):
    def factories(fault):
        return [
            tripping(RowArena, fault if i == 2 else lambda: None, on_step=3, fuse=None, **options) for i in range(3)
        ]

    options = {"lives": (2, 99), "limit": 6, "noise": 0.5, "respawn": False}
    serial = me.SerialEnv(3, factories(lambda: None))
    with me.ParallelEnv(3, factories(die), 2, restart=True) as env, pytest.warns(RuntimeWarning):
        env.set_seed(0)
        data = env.rollout(4, break_when_any_done=False)
    serial.set_seed(0)
    assert_same(data[:2].exclude("lost", ("next", "lost")), serial.rollout(4, break_when_any_done=False)[:2])
    assert data["next", "agents", "terminated"][2, 2, :, 0].tolist() == [True, False]
    assert data["next", "agents", "truncated"][2, 2, :, 0].tolist() == [False, True]
    assert not torch.equal(data["agents", "observation"][2, 3], data["agents", "observation"][2, 0])


def test_a_single_agent_env_gains_a_mask_for_the_lost_step():
    class Walk(me.RowEnv):
        def __init__(self):
            super().__init__()
            self.observation_spec, self.reward_spec = me.Unbounded((1,)), me.Unbounded((1,))
            self.action_spec = me.Categorical(2)

        def _reset_row(self, masks):
            pass

        def _step_row(self):
            self.outputs["observation",] += 1
            self.outputs["reward",][0] = 1

    with me.ParallelEnv(2, Walk, 2, restart=True) as env:
        first, td = env.step_and_maybe_reset(env.rand_action(env.reset()))
        kill(env, 1)
        with pytest.warns(RuntimeWarning):
            second, td = env.step_and_maybe_reset(env.rand_action(td))
        assert td["observation"].tolist() == [[2], [0]] and td["mask"].all()
        me.check_env_specs(env)
    batch = torch.stack([first, second], 1)
    assert batch["mask"].tolist() == [[True, True], [True, False]]
    me.learn.gae(with_values(batch, (), lambda position: 10 * position), gamma=0.5, lmbda=1.0)
    assert batch["advantage"][1, :, 0].tolist() == [1 + 0.5 * 10, 0]


def test_a_hung_worker_is_replaced(tmp_path):
    env = me.ParallelEnv(*last_of_four(RowArena, hold_the_gil, on_step=2, fuse=tmp_path / "fuse"), 1, restart=True)
    with env, pytest.warns(RuntimeWarning, match="timed out in env 3"):
        data = env.rollout(3, break_when_any_done=False)
    assert data["agents", "observation"][:, -1, 0, 0].tolist() == [2, 2, 0, 0]


@BOTH_PATHS
def test_a_worker_lost_in_a_partial_reset_ends_its_episodes_on_the_next_step(arena):
    with me.ParallelEnv(6, lambda: arena(lives=(99, 99), limit=9), 2, restart=True) as env:
        env.rollout(2)
        kill(env, 1)
        masks = {"_reset": torch.arange(6) % 3 == 0, ("agents", "_reset"): torch.arange(12).reshape(6, 2) == 8}
        with pytest.warns(RuntimeWarning):
            td = env.reset(TensorDict(masks, [6]))
        assert td["agents", "observation"][:, 0, 0].tolist() == [0, 2, 2, 0, 2, 2]
        with pytest.raises(RuntimeError, match="Cannot save.*env 4"):
            env.state_dict()
        td = env.step(env.rand_action(td))
        assert td["next", "truncated"][:, 0].tolist() == [False] * 3 + [True] * 3
        assert td["agents", "mask"].any(1).tolist() == [True] * 3 + [False] * 3
        td = env.reset(me.reset_masks(td["next"], env.done_spec))
        assert env.rand_step(td)["next", "agents", "observation"][:, 0, 0].tolist() == [2, 4, 4, 1, 1, 1]
        assert env.state_dict()


def test_a_worker_lost_before_a_seeded_reset_costs_nothing():
    with me.ParallelEnv(4, lambda: RowArena(noise=1), 2, restart=True) as env:
        expected = env.reset(seed=0)
        kill(env, 0)
        with pytest.warns(RuntimeWarning):
            assert_same(env.reset(seed=0), expected)
        assert not env.rand_step()["next", "lost"].any()


def test_a_new_worker_gets_the_curriculum_and_cannot_be_saved_as_the_old():
    with me.ParallelEnv(2, RowArena, 2, restart=True) as env:
        env.set_attr("limit", 7)
        env.rollout(1)
        state = env.state_dict()
        kill(env, 1)
        with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="Cannot save.*env 1"):
            env.state_dict()
        assert env.get_attr("limit") == [7, 7]
        env.load_state_dict(state)
        assert env.rand_step()["next", "agents", "observation"].eq(2).all()


@pytest.mark.parametrize("when", [{"on_step": 2}, {"on_reset": 1}])
def test_repeated_failures_end_in_an_error(when):
    with (
        me.ParallelEnv(*last_of_four(RowArena, die, **when), restart=True) as env,
        warnings.catch_warnings(action="ignore"),
        pytest.raises(me.WorkerError, match="env 3.*not restarted again"),
    ):
        env.rollout(100, break_when_any_done=False)


def test_a_lost_step_inside_another_runner_is_masked_too(tmp_path):
    inner = last_of_four(RowArena, die, on_step=2, fuse=tmp_path / "fuse")
    with (
        me.ParallelEnv(1, lambda: me.ParallelEnv(*inner, restart=True, start_method="fork")) as env,
        pytest.warns(RuntimeWarning, match="restarted"),
    ):
        data = env.rollout(3, break_when_any_done=False)
    assert data["agents", "mask"][0, :, :, 0].tolist() == [[True] * 3] * 2 + [[True, False, True]] * 2


def test_a_flag_set_by_a_reset_names_the_env_by_its_place_in_the_whole_batch():
    class Stillborn(RowArena):
        def _reset_row(self, masks):
            self.outputs["truncated",][...] = self.limit == 4

    with (
        me.ParallelEnv(6, [lambda limit=limit: Stillborn(limit=limit) for limit in range(6)], 2) as env,
        pytest.raises(RuntimeError, match=r"right after a reset of env 4\.") as caught,
    ):
        env.reset()
    assert caught.value.__notes__ == ["Raised in env 4 of the batch.", "Worker 1 (envs 3 to 5) raised this in env 4."]
