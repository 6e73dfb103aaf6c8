"""`Collector(compile=True)` on one core, beside JaxMARL's compiled rollout and beside the plain collector."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical

import marl_envs as me
from benchmarks.jaxmarl_peer import VERSION, Peer
from benchmarks.timing import Result, race

STEPS = 100
SWEEP = {16: 2, 64: 5, 256: None, 1024: 5, 4096: None, 16384: None}  # envs: the goal against JaxMARL


class Policy(nn.Module):
    """A 64-64 MLP that the agents share, which samples from a `Categorical`."""

    def __init__(self, observations: int, actions: int) -> None:
        super().__init__()
        layers = nn.Linear(observations, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, actions)
        self.net = nn.Sequential(*layers)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        law = Categorical(logits=self.net(td["agents", "observation"]))
        td["agents", "action"] = action = law.sample()
        td["agents", "log_prob"] = law.log_prob(action)
        return td


class Foragers(me.EnvBase):
    """A small torch env: three agents walk to a goal, and respawn when they reach it. It writes in place."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(batch_size=[num_envs])
        group = (num_envs, 3)

        def agents(**leaves: Any) -> me.Composite:
            return me.Composite({"agents": me.Composite(leaves, shape=group)}, shape=[num_envs])

        self.observation_spec = agents(observation=me.Unbounded((*group, 4)))
        self.action_spec = agents(action=me.Categorical(5, group))
        self.reward_spec = agents(reward=me.Unbounded((*group, 1)))
        self.done_spec = agents(terminated=me.Binary((*group, 1)))
        self.done_spec["truncated"] = me.Binary((num_envs, 1))
        self.moves = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]]) / 10
        self.place, self.goal, self.clock = (
            torch.zeros(*group, 2),
            torch.zeros(num_envs, 1, 2),
            torch.zeros(num_envs, 1),
        )

    def _observe(self) -> dict[Any, Tensor]:
        return {("agents", "observation"): torch.cat([self.place, self.goal - self.place], -1)}

    def _reset(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        envs, agents = tensordict["_reset"], tensordict["agents", "_reset"]
        self.place.copy_(torch.where(agents, torch.rand(self.place.shape, generator=self.rng), self.place))
        self.goal.copy_(torch.where(envs[..., None], torch.rand(self.goal.shape, generator=self.rng), self.goal))
        self.clock[envs] = 0
        return self._observe()

    def _step(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        self.place += self.moves[tensordict["agents", "action"]]
        self.clock += 1
        distance = (self.goal - self.place).norm(dim=-1, keepdim=True)
        ends = {("agents", "terminated"): distance < 0.1, "truncated": self.clock >= 25}
        return self._observe() | ends | {("agents", "reward"): -distance}

    def _state_dict(self) -> dict[str, Any]:
        return {"place": self.place, "goal": self.goal, "clock": self.clock}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self.place, self.goal, self.clock = state["place"], state["goal"], state["clock"]


def collector(env: me.EnvBase, compile: bool) -> me.Collector:
    policy = Policy(env.observation_spec["agents", "observation"].shape[-1], 5)
    frames = STEPS * env.batch_size.numel()
    return me.Collector(
        me.TransformedEnv(env, me.RewardSum()), policy, frames_per_batch=frames, seed=0, compile=compile
    )


def simple_spread(envs: int, compile: bool = False) -> me.EnvBase:
    return me.make("vmas:simple_spread", num_envs=envs, max_steps=25, continuous_actions=False, compile=compile)


def batches(collector: me.Collector) -> Callable[[], int]:
    compiled = collector.compiled

    def work() -> int:
        frames: int = next(collector).numel()
        if collector.compiled != compiled:
            raise RuntimeError(f"The collector has fallen back: {collector.compile_reason}.")
        return frames

    return work


def _per_step(speeds: dict[str, float], envs: int) -> str:
    return ", ".join(f"{name} {1e6 * envs / speed:,.0f}" for name, speed in speeds.items()) + " µs a step"


def against_jaxmarl(peer: Peer, envs: int) -> Result:
    """The clock is CPU time: this process's, and the peer's own count of its batches."""
    theirs = 0.0

    def jaxmarl() -> int:
        nonlocal theirs
        answer = peer.ask([envs, STEPS])
        theirs += answer["seconds"]
        return int(answer["frames"])

    contenders = {"fused": batches(collector(simple_spread(envs), compile=True)), "JaxMARL": jaxmarl}
    rounds = 10 if envs <= 1024 else 2
    speeds = race(
        contenders, rounds=rounds, warm_ups=2 if envs <= 1024 else 1, clock=lambda: time.process_time() + theirs
    )
    name = f"simple_spread, {envs:,} envs, against JaxMARL {VERSION}"
    return Result(name, speeds["fused"] / speeds["JaxMARL"], at_least=SWEEP[envs], detail=_per_step(speeds, envs))


def against_plain(name: str, make: Callable[[bool], me.EnvBase], goal: float | None = None) -> Result:
    contenders = {kind: batches(collector(make(kind == "plain"), kind == "fused")) for kind in ("fused", "plain")}
    speeds = race(contenders, rounds=10, warm_ups=2, clock=time.process_time)
    ratio = speeds["fused"] / speeds["plain"]
    return Result(f"{name}, 64 envs, against the plain collector", ratio, at_least=goal, detail=_per_step(speeds, 64))


def second_start() -> Result:
    """Time a new process, with its imports, up to its first batch."""
    script = "from benchmarks.fused import *; batches(collector(simple_spread(64), compile=True))()"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script], check=True, stderr=subprocess.DEVNULL)
    return Result("A second run, from its start to its first batch", time.perf_counter() - start, "s", at_most=10)


def run() -> Iterator[Result]:
    if hasattr(os, "sched_setaffinity"):  # XLA takes every core that it is given.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    with Peer("jaxmarl_rollout.py") as peer:
        yield from (against_jaxmarl(peer, envs) for envs in SWEEP)
    yield against_plain("simple_spread with a compiled step", lambda plain: simple_spread(64, compile=plain))
    yield against_plain("A small torch env", lambda _: Foragers(64), goal=4)
    yield second_start()
