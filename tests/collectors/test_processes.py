import functools
import os
import signal
import threading
import warnings

import psutil
import pytest
import torch
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule, TensorDictSequential, set_interaction_type
from torch import nn

import marl_envs as me
from marl_envs.seeds import copy_seed
from tests.collectors import subjects
from tests.collectors.subjects import (
    Hookless,
    Stamp,
    Unreliable,
    arena,
    dreamer,
    global_draws,
    pendulum,
    slow_policy,
    spread,
)
from tests.collectors.test_resume import through_a_file
from tests.scripted import Arena, RowArena, assert_same

both = pytest.mark.parametrize("kind", [me.MultiSyncCollector, me.MultiAsyncCollector])


def worker_of(batch, workers=2):
    return (batch["collector", "traj_ids"] % workers).unique().item()


def assert_plays_as(part, expected, index):
    expected["collector", "traj_ids"] = expected["collector", "traj_ids"] * 2 + index
    assert_same(part, expected)


@pytest.mark.parametrize("reset_at_each_iter", [False, True])
def test_each_worker_plays_what_one_collector_would(reset_at_each_iter):
    options, before = {"reset_at_each_iter": reset_at_each_iter}, global_draws()
    with me.MultiSyncCollector(
        [arena] * 2, dreamer(), frames_per_batch=16, total_frames=40, init_random_frames=18, seed=1, **options
    ) as collector:
        batches = list(collector)  # All kept: a later batch must not change an earlier one.
    assert global_draws() == before
    assert len(batches) == len(collector) == 3
    assert batches[0].shape == (2, 2, 4) and batches[0].names[-1] == "time"
    for index in range(2):
        alone = me.Collector(
            arena, dreamer(), frames_per_batch=8, init_random_frames=9, seed=copy_seed(1, index), **options
        )
        for batch in batches:
            expected = next(alone)
            expected["draws"][..., 3:] = batch["draws"][index, ..., 3:]  # A worker reseeds the policy's own generators.
            assert_plays_as(batch[index], expected, index)


def test_async_batches_are_each_workers_play_in_order():
    with me.MultiAsyncCollector([arena] * 2, frames_per_batch=8, total_frames=80, seed=1) as collector:
        batches = list(collector)
    assert len(batches) == 10
    alone = [me.Collector(arena, frames_per_batch=8, seed=copy_seed(1, index)) for index in range(2)]
    for batch in batches:
        assert_plays_as(batch, next(alone[worker_of(batch)]), worker_of(batch))


def test_a_slow_worker_does_not_hold_up_async_batches():
    factories = [functools.partial(Unreliable, "hang", 1), arena]
    with me.MultiAsyncCollector(factories, frames_per_batch=4, total_frames=20) as collector:
        assert [worker_of(batch) for batch in collector] == [1] * 5


@pytest.mark.parametrize("seed", [None, 0])
def test_no_stream_of_the_policy_repeats_across_workers_or_updates(seed):
    with me.MultiSyncCollector([arena] * 2, dreamer(), frames_per_batch=8, seed=seed) as collector:
        draws = [(next(collector)["draws"][:, 0], collector.update_policy_weights_())[0] for _ in range(3)]
    assert torch.stack(draws).unique().numel() == 3 * 2 * 2 * 5


@both
def test_each_frame_has_the_whole_weights_of_its_version(kind):
    policy, versions = Stamp(), set()
    with kind([arena] * 2, policy, frames_per_batch=8, total_frames=80) as collector:
        for number, batch in enumerate(collector):
            version = batch["collector", "policy_version"]
            assert (batch["weights"] == version[..., None]).all()
            assert version.unique().item() == number or kind is me.MultiAsyncCollector
            versions.add(version.unique().item())
            policy.fill(number + 1)
            collector.update_policy_weights_()
            policy.fill(-1)  # Never published.
    assert len(versions) >= 4


def test_an_update_reaches_closures_plain_attributes_and_importable_functions():
    inner, settings = Stamp(), {"rate": 1.0}

    def policy(td):
        td = subjects.imported_policy(td).rename_key_("weights", "imported")
        return inner(td).set("rate", torch.full(td.shape, settings["rate"]))

    subjects.IMPORTED.fill(3)
    with me.MultiSyncCollector([arena], policy, frames_per_batch=2) as collector:
        first = next(collector)
        inner.fill(2), subjects.IMPORTED.fill(4), settings.update(rate=0.5)
        collector.update_policy_weights_()
        second = next(collector)
    seen = [[batch[key].unique().item() for key in ("weights", "imported", "rate")] for batch in (first, second)]
    assert seen == [[0, 3, 1], [2, 4, 0.5]]


@pytest.mark.parametrize("build", [me.Collector, lambda env, *args, **kw: me.MultiSyncCollector([env], *args, **kw)])
def test_a_probabilistic_module_explores_unless_told_otherwise(build):
    policy = TensorDictSequential(
        TensorDictModule(lambda seen: (seen[:1] * 0, seen[:1] * 0 + 0.1), ["observation"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=torch.distributions.Normal),
    )
    with build(pendulum, policy, frames_per_batch=4, seed=0) as collector:
        assert next(collector)["action"].unique().numel() == 4
        with set_interaction_type("mean"):
            assert not next(collector)["action"].any()


def test_a_key_that_one_worker_adds_late_is_kept_with_one_warning():
    def policy(td):
        if td["agents", "observation"].max() >= 3:
            td["late"] = torch.ones(td.shape)
        return td.set(("agents", "action"), torch.zeros(td["agents"].shape, dtype=torch.int64))

    with me.MultiSyncCollector([arena, lambda: arena(limit=2)], policy, frames_per_batch=16) as collector:
        with pytest.warns(UserWarning, match="late") as caught:
            assert next(collector)["late"][:, 0].tolist() == [[0, 0, 0, 1], [0] * 4]
            assert next(collector)["late"][:, 0].tolist() == [[1, 0, 0, 0], [0] * 4]
        assert len(caught) == 1


def test_resume_goes_on_bit_for_bit_with_the_published_weights():
    def run(collector):
        first = next(collector)
        collector.update_policy_weights_()
        return [first, *collector]

    options = {"frames_per_batch": 16, "total_frames": 64, "init_random_frames": 6}
    with me.MultiSyncCollector([spread] * 2, policy := dreamer(0, inputs=18, actions=5), **options) as collector:
        next(collector)
        policy.layer.weight.data *= 2
        collector.update_policy_weights_()
        policy.layer.weight.data *= 2
        state = through_a_file(collector.state_dict())
        expected = run(collector)
    with me.MultiSyncCollector([spread] * 2, dreamer(1, inputs=18, actions=5), **options) as collector:
        next(collector)
        collector.load_state_dict(state)
        for pair in zip(expected, run(collector), strict=True):
            assert_same(*pair)


def test_a_refused_state_changes_no_worker():
    with me.MultiSyncCollector([arena] * 2, dreamer(), frames_per_batch=8, seed=0) as collector:
        early = collector.state_dict()
        next(collector)
        state = collector.state_dict()
        expected = next(collector)
        collector.load_state_dict(state)
        with pytest.raises(ValueError, match="number of workers is 3, here it is 2"):
            collector.load_state_dict(state | {"source": state["source"] | {"number of workers": "3"}})
        with pytest.raises(ValueError, match="its collector is Collector"):
            collector.load_state_dict(me.Collector(arena, frames_per_batch=8).state_dict())
        last = early["state"]["workers"][1]["state"]
        del last["env"]["state"]["own"]["clock"]
        with pytest.raises(KeyError, match="clock"):
            collector.load_state_dict(early)
        last["env"] = Arena((3,)).state_dict()
        with pytest.raises(ValueError, match="saved from something different"):
            collector.load_state_dict(early)
        assert_same(next(collector), expected)


def test_what_cannot_be_exact_is_refused():
    with me.MultiSyncCollector([Hookless], frames_per_batch=4) as collector:
        with pytest.raises(NotImplementedError, match=r"no _state_dict.*exact=False"):
            collector.state_dict()
        assert next(collector).numel() == 4


@both
def test_an_envs_exception_comes_as_itself_and_reset_recovers(kind, tmp_path):
    factory = lambda: me.SerialEnv(2, [Arena, lambda: Unreliable("raise", 2, tmp_path / "flag", ())])  # noqa: E731
    with kind([factory], frames_per_batch=8) as collector:
        with pytest.raises(ZeroDivisionError, match="the env broke") as caught:
            next(collector)
        assert "Worker 0 raised this in env 1." in caught.value.__notes__ and "_step" in str(caught.value.__cause__)
        collector.reset()
        assert next(collector)["is_init"][..., 0, 0].all()


def test_after_an_error_in_one_workers_policy_nothing_is_lost(tmp_path):
    class Hiccup(Exception):
        pass

    def policy(td):
        if td["agents", "observation"].max() >= 3 and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            raise Hiccup
        return td.set(("agents", "action"), torch.randint(3, td["agents"].shape))

    factories = [lambda: arena(limit=2), arena]
    with me.MultiSyncCollector(factories, policy, frames_per_batch=16, total_frames=32, seed=0) as collector:
        start = collector.state_dict()
        expected = list(collector)
        collector.load_state_dict(start)
        (tmp_path / "armed").touch()
        with pytest.raises(Hiccup):
            next(collector)
        with pytest.raises(RuntimeError, match="part-way through a batch"):
            collector.state_dict()
        for pair in zip(expected, collector, strict=True):
            assert_same(*pair)


@both
def test_ctrl_c_loses_no_batch_and_the_timeout_bounds_a_step(kind):
    with kind([lambda: RowArena(lives=(99,), limit=99)], slow_policy, frames_per_batch=15, timeout=1.2) as collector:
        threading.Timer(0.2, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            next(collector)
        assert next(collector)["agents", "observation"].flatten().tolist() == list(range(15))


@both
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("die", me.WorkerError, "Worker 1 died.*SIGKILL"), ("hang", me.WorkerTimeoutError, "Worker 1 timed out")],
)
def test_a_lost_worker_is_an_error_and_closing_ends_the_rest(kind, fault, error, message):
    factories = [arena, functools.partial(Unreliable, fault, 3)]
    with pytest.raises(error, match=message), kind(factories, slow_policy, frames_per_batch=4, timeout=1) as collector:
        pids = collector.worker_pids
        list(collector)
    assert not psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=5)[1]
    with pytest.raises(RuntimeError, match="closed"):
        next(collector)


@both
def test_a_replaced_worker_repeats_nothing_and_has_the_latest_weights(kind, tmp_path):
    policy, factory = Stamp(), functools.partial(Unreliable, "die", 7, tmp_path / "flag")
    with kind([factory], policy, frames_per_batch=8, restart=True) as collector:
        policy.fill(1)
        collector.update_policy_weights_()
        policy.fill(-1)
        first = next(collector).view(2, 4)
        with pytest.warns(RuntimeWarning, match="Worker 0 died.*being restarted"):
            second = next(collector).view(2, 4)
    assert first["collector", "traj_ids"].tolist() == [[0] * 4, [1] * 4]
    assert second["collector", "traj_ids"].tolist() == [[0, 2, 2, 2], [1, 3, 3, 3]]
    assert second["is_init"][:, 1].all() and (second["weights"][:, 1:] == 1).all()
    assert second["next", "agents", "observation"][:, 1:, 1, 0].floor().tolist() == [[1, 2, 3]] * 2
    assert (first["agents", "observation"][:, :3] != second["agents", "observation"][:, 1:]).all()


def test_the_keys_of_a_lost_step_do_not_overwrite_the_policys():
    def policy(td):
        return td.update({"action": torch.zeros(1), "mask": torch.tensor([True, False])})

    collector = me.MultiSyncCollector([lambda: me.make("gym:Pendulum-v1")], policy, frames_per_batch=2, restart=True)
    with collector, pytest.raises(ValueError, match="'mask', which the policy writes"):
        next(collector)


def lose_worker_0(collector):
    os.kill(collector.worker_pids[0], signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="Worker 0 died"):
        return next(collector)


def arena_of_its_own_workers():
    return me.ParallelEnv(2, Arena, 1, restart=True, start_method="fork")


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("factory", [arena, pendulum, spread, arena_of_its_own_workers])
def test_a_lost_frame_ends_the_episodes_of_a_replaced_worker(factory, steps):
    with factory() as env:
        frames = 2 * steps * env.batch_size.numel()
    with me.MultiSyncCollector([factory] * 2, frames_per_batch=frames, restart=True, seed=0) as collector:
        batches = [
            next(collector),
            lose_worker_0(collector),
            next(collector),
            lose_worker_0(collector),
            next(collector),
        ]
    joined = torch.cat(batches, -1).reshape(2, -1, 5 * steps)
    lost, ids = joined["next", "lost"][..., 0], joined["collector", "traj_ids"]
    assert lost[0].nonzero()[:, 1].unique().tolist() == [steps, 3 * steps] and lost[0, :, steps].all()
    assert not lost[1].any() and not joined["lost"].any()
    ended = joined["next", "done"][..., :-1, 0]
    assert ended.equal(joined["is_init"][..., 1:, 0]) and ended.equal(ids[..., 1:] != ids[..., :-1])
    group = () if factory is pendulum else ("agents",)
    now, before = joined[0, :, steps], joined[0, :, steps - 1]
    assert now["next", "truncated"].all() and not now["next", "terminated"].any()
    assert (
        now["next", *group, "done"].all() and not now[*group, "mask"].any() and not now["next", *group, "reward"].any()
    )
    assert now[*group, "observation"].equal(now["next", *group, "observation"])
    going_on = ~before["next", *group, "done"][..., 0]
    assert now[*group, "observation"][going_on].equal(before["next", *group, "observation"][going_on])
    assert len(me.learn.EpisodeStats().update(joined.flatten(0, 1))) == (joined["next", "done"][..., 0] & ~lost).sum()


def test_a_lost_frame_follows_a_load_but_not_a_reset_and_restart_is_not_saved():
    with me.MultiSyncCollector([pendulum], frames_per_batch=3, restart=True, seed=0) as collector:
        first, state = next(collector), through_a_file(collector.state_dict())
        expected = next(collector)
        collector.load_state_dict(state)
        assert lose_worker_0(collector)["observation"][0, 0].equal(first["next", "observation"][0, -1])
        collector.reset()
        assert not lose_worker_0(collector)["next", "lost"].any()
    with me.MultiSyncCollector([pendulum], frames_per_batch=3) as collector:
        collector.load_state_dict(state)
        assert_same(next(collector), expected.exclude("lost", "mask", ("next", "lost"), ("next", "mask")))


def test_a_compiled_worker_begins_with_the_lost_frame_too():
    factory = functools.partial(me.make, "vmas:navigation", num_envs=2)
    with me.MultiSyncCollector([factory], frames_per_batch=8, restart=True, compile=True) as collector:
        next(collector)
        batch = lose_worker_0(collector)[0]
    assert batch["next", "lost"][..., 0].tolist() == [[True, False, False, False]] * 2
    assert batch["collector", "traj_ids"].tolist() == [[0, 2, 2, 2], [1, 3, 3, 3]]


def test_a_worker_that_dies_between_batches_is_replaced_before_a_save():
    with me.MultiSyncCollector([arena] * 2, frames_per_batch=8, restart=True) as collector:
        next(collector)
        os.kill(collector.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 0 died"):
            state = through_a_file(collector.state_dict())
        expected = next(collector)
        assert expected["next", "lost"][0, :, 0].all()
        collector.load_state_dict(state)
        assert_same(next(collector), expected)


@pytest.mark.parametrize("wrap", [lambda build: build, lambda build: lambda: me.SerialEnv(1, build)])
def test_workers_whose_factories_fix_one_seed_get_streams_of_their_own(wrap):
    def seeded(seed):
        env = arena()
        env.set_seed(seed)
        return env

    factories = [wrap(functools.partial(seeded, seed)) for seed in (0, 0, 5)]
    with warnings.catch_warnings(action="error"), me.MultiSyncCollector(factories, frames_per_batch=12) as collector:
        batch = next(collector)
    for index, factory in enumerate(factories):
        env = factory()
        if index < 2:
            env.set_seed(copy_seed(0, index))
        assert batch[index]["agents", "observation"].equal(env.rollout(2)["agents", "observation"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"factories": arena}, TypeError, r"\[make_env\] \* 4"),
        ({"factories": []}, TypeError, "a function for each worker"),
        ({"factories": [arena()]}, TypeError, "a function for each worker"),
        ({"factories": [dict]}, TypeError, "not an EnvBase"),
        ({"factories": [arena, lambda: Arena((2,), lives=(1,))]}, ValueError, "specs of worker 1 differ"),
        ({"frames_per_batch": 6}, ValueError, "=6 must be a multiple of the number of envs in all workers, 4.*4 or 8"),
        ({"policy": nn.LazyLinear(2)}, ValueError, "policy.weight is still lazy"),
        ({"policy": threading.Lock().acquire}, TypeError, "policy cannot be sent"),
        ({"policy_device": ["cpu"]}, ValueError, "1 devices for 2 workers"),
        ({"timeout": 0}, ValueError, "timeout must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        me.MultiSyncCollector(**{"factories": [arena] * 2, "frames_per_batch": 8, **options})


def test_a_trainers_method_is_a_policy_though_the_trainer_holds_the_collector():
    class Trainer:
        def __init__(self):
            self.choice, self.peeks = torch.nn.Parameter(torch.zeros(2)), False
            self.collector = me.MultiSyncCollector([Arena], self.act, frames_per_batch=2)

        def act(self, td):
            return td.set(("agents", "action"), self.choice.long() + (self.collector.frames if self.peeks else 0))

    trainer = Trainer()
    with trainer.collector as collector:
        trainer.choice.data += 2
        collector.update_policy_weights_()
        collector.load_state_dict(collector.state_dict())
        assert (next(collector)["agents", "action"] == 2).all()
        trainer.peeks = True
        collector.update_policy_weights_()
        with pytest.raises(AttributeError, match="'frames' of a collector, which stays in the main process"):
            next(collector)


def test_eval_reaches_the_networks_behind_an_importable_function():
    subjects.DROPOUT.eval()
    with me.MultiSyncCollector([Arena], subjects.imported_dropout, frames_per_batch=2) as collector:
        assert (next(collector)["agents", "action"] == 1).all()
        subjects.DROPOUT.train()
        collector.update_policy_weights_()
        assert (next(collector)["agents", "action"] == 0).all()
