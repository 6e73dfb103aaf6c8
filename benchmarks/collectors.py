"""The multi-process and Ray collectors against one `Collector` and TorchRL's, on simple_spread with a small MLP.

Every contender plays the same number of envs with the same sampling policy, gives batches of the same size, and is
sent the weights after each batch, as in on-policy training. A frame is one step of one env.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

import marl_envs as me
from benchmarks.parallel import SPREAD, torchrl_game
from benchmarks.timing import Result, race

ENVS, STEPS, WORKERS = 32, 100, 2
FRAMES = ENVS * STEPS


class Mlp(TensorDictModuleBase):
    def __init__(self, group: str) -> None:
        super().__init__()
        self.group = group
        self.in_keys, self.out_keys = [(group, "observation")], [(group, "action")]
        self.layers = nn.Sequential(nn.Linear(18, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 5))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        logits = self.layers(tensordict[self.group, "observation"])
        return tensordict.set(
            (self.group, "action"), (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)
        )


def our_env(envs: int = ENVS // WORKERS) -> me.EnvBase:
    return me.make(f"pettingzoo:{SPREAD}", num_envs=envs, state=False)  # TorchRL leaves the state out too.


def torchrl_env() -> Any:
    from torchrl.envs import SerialEnv

    return SerialEnv(ENVS // WORKERS, lambda: torchrl_game(SPREAD))


@contextlib.contextmanager
def torchrl_collector() -> Iterator[Any]:
    from torchrl.collectors import MultiSyncCollector

    with warnings.catch_warnings(action="ignore"):
        collector = MultiSyncCollector(
            [torchrl_env] * WORKERS, Mlp("agent"), frames_per_batch=FRAMES, total_frames=-1, num_threads=1
        )
        try:
            yield collector
        finally:
            collector.shutdown()


def one_batch(collector: Any) -> Callable[[], int]:
    batches = iter(collector)

    def work() -> int:
        frames = next(batches).numel()
        collector.update_policy_weights_()
        return frames

    return work


def run() -> Iterator[Result]:
    def ratio(name: str, rates: dict[str, float], other: str, goal: float | None, mine: str = "sync") -> Result:
        detail = f"{rates[mine]:,.0f} against {rates[other]:,.0f} frames/s; {ENVS} envs, batches of {FRAMES:,}"
        return Result(name, rates[mine] / rates[other], at_least=goal, detail=detail)

    factories, policy = [our_env] * WORKERS, Mlp("agents")
    with me.MultiSyncCollector(factories, policy, frames_per_batch=FRAMES, seed=0) as workers:
        sync = one_batch(workers)
        with me.Collector(lambda: our_env(ENVS), policy, frames_per_batch=FRAMES, seed=0) as single:
            rates = race({"sync": sync, "one": one_batch(single)}, rounds=10)
        yield ratio("MultiSyncCollector, 2 workers, over one Collector", rates, "one", 1.6)

        with torchrl_collector() as theirs:
            rates = race({"sync": sync, "torchrl": one_batch(theirs)}, rounds=7)
        yield ratio("MultiSyncCollector over TorchRL's, 2 workers each", rates, "torchrl", 2.5)

        with (
            mock.patch.dict(os.environ, RAY_ADDRESS="local"),  # Never a cluster that happens to be running.
            me.RayCollector(factories, policy, frames_per_batch=FRAMES, seed=0) as actors,
        ):
            rates = race({"sync": sync, "ray": one_batch(actors)})
        yield ratio("RayCollector on one machine over MultiSyncCollector", rates, "sync", 0.8, mine="ray")
