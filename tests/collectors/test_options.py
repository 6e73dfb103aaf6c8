"""A collector's seed, devices and policy versions."""

import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from tests.collectors.subjects import Stamp, arena, dreamer, global_draws
from tests.scripted import assert_same

BUILDS = [me.Collector, lambda env, *args, **options: me.MultiSyncCollector([env], *args, **options)]


def test_a_seed_fixes_the_policys_draws_whatever_happens_between_batches():
    first, second, other = (me.Collector(arena, dreamer(), frames_per_batch=8, seed=seed) for seed in (0, 0, 1))
    draws = []
    for _ in range(2):
        before = global_draws()
        batch = next(first)
        assert global_draws() == before
        torch.rand(1)
        assert_same(batch, next(second))
        draws += [batch["draws"][0, :, :3], next(other)["draws"][0, :, :3]]
    assert torch.stack(draws).unique().numel() == 4 * 4 * 3


def test_each_frame_has_its_policy_version():
    policy = Stamp()
    collector = me.Collector(arena, policy, frames_per_batch=4)
    for version in range(3):
        batch = next(collector)
        assert batch["collector", "policy_version"].tolist() == [[version] * 2] * 2
        assert (batch["weights"] == version).all()
        policy.fill(version + 1)
        collector.update_policy_weights_()


def test_stop_iteration_in_a_policy_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(me.Collector(arena, lambda td: next(iter(())), frames_per_batch=4))


class Witness(torch.nn.Linear):
    """Reports where it runs. The meta device holds no values, so its answers are made on the CPU."""

    def forward(self, td):
        there = self.weight.is_meta and td["agents", "observation"].is_meta
        actions = torch.zeros(td["agents"].shape, dtype=torch.int64)
        return TensorDict({("agents", "action"): actions, "there": torch.full(td.shape, there)}, td.shape)


def test_the_policy_runs_as_a_copy_on_its_own_device():
    policy = Witness(1, 1)
    with me.Collector(arena, policy, frames_per_batch=4, policy_device="meta") as collector:
        assert next(collector)["there"].all()
        collector.update_policy_weights_()
        assert next(collector)["there"].all()
    assert policy.weight.is_cpu


@pytest.mark.parametrize("build", BUILDS)
def test_batches_go_to_the_storing_device(build):
    with build(arena, dreamer(), frames_per_batch=4, storing_device="meta") as collector:
        batch = next(collector)
    assert batch.device.type == "meta" and all(value.is_meta for value in batch.values(True, True))


@pytest.mark.cuda
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("on_gpu", ["policy_device", "env_device", "storing_device"])
def test_each_device_can_be_the_gpu_alone(build, on_gpu):
    devices = dict.fromkeys(["policy_device", "env_device", "storing_device"], "cpu")
    policy, batches = Stamp(), []
    for options in (devices, devices | {on_gpu: "cuda"}):
        policy.fill(0)
        with build(arena, policy, frames_per_batch=12, seed=0, **options) as collector:
            next(collector)
            policy.fill(1)
            collector.update_policy_weights_()
            batches.append(next(collector))
    assert batches[1].device.type == ("cuda" if on_gpu == "storing_device" else "cpu")
    assert_same(batches[0], batches[1].cpu())
