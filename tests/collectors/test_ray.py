"""RayCollector on real clusters, which listen on loopback alone."""

import ctypes
import functools
import ipaddress
import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest
import ray
import torch
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster

import marl_envs as me
from marl_envs.collectors.ray_private import cluster_to_join
from tests.collectors.subjects import Lstm, Stamp, Unreliable, arena, global_draws, pendulum
from tests.collectors.test_replay_buffer import assert_fills_a_replay_buffer
from tests.collectors.test_resume import through_a_file
from tests.scripted import Arena, assert_same
from tests.workers.subjects import signal_all


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch):
    """Keep the tests from finding a cluster of the developer's, or leaving their own address for it."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:  # Socket paths must be short.
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        yield
        ray.shutdown()


@pytest.fixture
def loopback_only(monkeypatch):
    """Keep a cluster that a test starts on loopback, and without the API server, which queries metadata services."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr(node.Node, "start_api_server", lambda *args, **kwargs: None)


@pytest.fixture
def sigterms():
    """The script's own handler of SIGTERM adds to this list."""
    handled = []
    before = signal.signal(signal.SIGTERM, lambda number, _: handled.append(number))
    yield handled
    signal.signal(signal.SIGTERM, before)


class Native(Arena):
    """Sets a signal handler, holds the GIL through each of its first four steps, and hangs in its sixth."""

    def _step(self, tensordict):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        ctypes.PyDLL(None).usleep({4: 0, 5: 600_000_000}.get(self.steps, 1_200_000))
        return super()._step(tensordict)


def test_importing_the_package_does_not_import_ray():
    code = "import sys, marl_envs as me; me.RayCollector; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


def test_the_cluster_to_join_is_the_one_that_the_user_names(monkeypatch):
    assert cluster_to_join() is None
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert cluster_to_join() == "127.0.0.1:1"
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert cluster_to_join() is None


def test_bad_arguments_start_no_cluster():
    with pytest.raises(ValueError, match="num_cups"):
        me.RayCollector([arena], frames_per_batch=2, remote_options={"num_cups": 1})
    with pytest.raises(TypeError, match="start_method"):
        me.RayCollector([arena], frames_per_batch=2, start_method="spawn")
    assert not ray.is_initialized()


def test_a_local_cluster_gives_what_processes_give_and_ends_with_the_collector(sigterms):
    policy = Lstm()
    options = {"frames_per_batch": 20, "total_frames": 80, "init_random_frames": 50, "seed": 0, "restart": True}
    with me.MultiSyncCollector([pendulum] * 2, policy, **options) as processes:
        expected = [next(processes)]
        state = through_a_file(processes.state_dict())
        expected += processes
    others, before = set(psutil.Process().children(recursive=True)), global_draws()

    with me.RayCollector([pendulum] * 2, policy, **options) as collector:
        started = set(psutil.Process().children(recursive=True)) - others
        assert _is_loopback(ray.util.get_node_ip_address())
        addresses = {each.laddr.ip for process in started for each in _sockets(process)}
        assert addresses and all(_is_loopback(address) for address in addresses)
        assert not any("dashboard.py" in " ".join(_command(process)) for process in started)

        # A second collector shares the cluster. Its first batch outlasts the timeout, which bounds only a step.
        with me.RayCollector([Native], frames_per_batch=5, timeout=2, restart=False) as second:
            next(second)
            with pytest.raises(me.WorkerTimeoutError, match="Worker 0 timed out"):
                next(second)

        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal_all([process.pid for process in started], number)
        os.kill(os.getpid(), signal.SIGTERM)
        batches = list(collector)
        assert global_draws() == before
        assert_fills_a_replay_buffer(batches, ndim=2)
        collector.load_state_dict(state)
        for pair in zip(expected + expected[1:], batches + list(collector), strict=True):
            assert_same(*pair)
    os.kill(os.getpid(), signal.SIGTERM)
    assert not ray.is_initialized() and len(sigterms) == 2
    assert not [each for each in psutil.wait_procs(started, timeout=20)[1] if _command(each)]


def test_a_node_is_removed_in_mid_run(tmp_path, loopback_only):
    def placed(td):
        if (tmp_path / "broken").exists():
            raise ZeroDivisionError("the policy broke")
        on_second = ray.get_runtime_context().get_node_id() == second_id
        return stamp(td).set("on_second", torch.full(td.shape, on_second))

    stamp, factories = Stamp(), [functools.partial(Unreliable, "hang", -1)] * 2
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        second = cluster.add_node(num_cpus=1)
        ray.init(cluster.address)
        second_id = second.node_id
        with me.RayCollector(factories, placed, frames_per_batch=8, sync=False, seed=0) as collector:
            batches = []
            while len({batch["on_second"].any().item() for batch in batches}) < 2:
                batches.append(next(collector))
            lost = next(_worker(batch) for batch in batches if batch["on_second"].all())
            stamp.fill(1)
            collector.update_policy_weights_()
            cluster.remove_node(second, allow_graceful=False)
            with pytest.warns(RuntimeWarning, match=f"Worker {lost} was lost.*being restarted"):
                while _worker(batches[-1]) != lost or not batches[-1]["next", "lost"].any():
                    batches.append(next(collector))
            assert batches[-1]["is_init"][:, 1].all() and (batches[-1]["weights"][:, 1:] == 1).all()
            assert not batches[-1]["on_second"].any()

            (tmp_path / "broken").touch()
            with pytest.raises(ZeroDivisionError, match="the policy broke"):
                list(collector)
        assert ray.is_initialized()
    finally:
        ray.shutdown()
        cluster.shutdown()

    # The second agent's observation is its episode's noise plus the step, so it tells every frame apart.
    frames = torch.cat(batches)
    ids, ages = frames["collector", "traj_ids"].flatten(), frames["agents", "observation"][..., 1, 0].flatten()
    assert all(batch.shape == (2, 4) for batch in batches)
    for each in ids.unique():
        assert ages[ids == each].floor().tolist() == list(range((ids == each).sum()))
    starts = frames["agents", "observation"][frames["is_init"][..., 0]]
    assert len(starts.unique(dim=0)) == len(starts) == len(ids.unique())


def _worker(batch):
    return (batch["collector", "traj_ids"] % 2).unique().item()


def _is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _sockets(process):
    try:
        return process.net_connections("inet")
    except psutil.NoSuchProcess:
        return []


def _command(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []
