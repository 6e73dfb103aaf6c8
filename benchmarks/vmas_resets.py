"""Uncompiled VMAS through `Collector` while 1 env in 100 ends on each step, against TorchRL and VMAS's bare step."""

import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

import marl_envs as me
from benchmarks.timing import Result, race
from benchmarks.vmas_compiled import ACTION, EPISODE, Bare, torchrl

NUM_ENVS = 1024
STEPS = 20


def ours(scenario: str) -> Callable[[], int]:
    env = me.make(f"vmas:{scenario}", num_envs=NUM_ENVS, max_steps=EPISODE, seed=0)
    actions = itertools.cycle(torch.rand(EPISODE + 1, NUM_ENVS, env.n_agents, 2) * 2 - 1)
    collector = me.Collector(env, lambda td: td.set(ACTION, next(actions)), frames_per_batch=NUM_ENVS * STEPS)
    next(collector)
    env.unwrapped.steps.copy_(torch.arange(NUM_ENVS) % EPISODE)

    def work() -> int:
        # A whole episode, so that each turn pays for one refill of the pool of starts.
        return sum(next(collector).numel() for _ in range(EPISODE // STEPS))

    return work


def speed(scenario: str, clock: Callable[[], float] = time.perf_counter) -> Iterator[Result]:
    bare = Bare(scenario, NUM_ENVS, "cpu", clock)
    contenders = {"ours": ours(scenario), "TorchRL": torchrl(scenario, NUM_ENVS), "VMAS": bare}
    step = {name: 1e3 * NUM_ENVS / rate for name, rate in race(contenders, clock=bare.clock).items()}
    for peer, label, goal in (("TorchRL", "TorchRL", 2.5), ("VMAS", "VMAS's step with no resets", None)):
        yield Result(
            f"{scenario}, {NUM_ENVS:,} envs, 1 in 100 ending, uncompiled, against {label}",
            step[peer] / step["ours"],
            at_least=goal,
            detail=f"{step['ours']:.2f} against {step[peer]:.2f} ms a step",
        )


def reset_cost(scenario: str, clock: Callable[[], float] = time.perf_counter) -> Result:
    """The adapter's time for each partial reset, refills of the pool included."""
    env = me.make(f"vmas:{scenario}", num_envs=NUM_ENVS, seed=0)
    env.reset()
    times = []
    for step in range(3 * EPISODE + 1):
        env.rand_step() if not env.is_done.any() else env.reset()
        targets = np.arange(step % EPISODE, NUM_ENVS, EPISODE)
        start = clock()
        env._resets.some(targets, env.shared_redraws)
        times.append(clock() - start)
    mean, median = 1e6 * np.mean(times[1:]), 1e6 * np.median(times[1:])
    detail = f"method {env.reset_method}; median {median:.0f} us; the first, with its trials, {times[0]:.2f} s"
    return Result(f"{scenario}, {NUM_ENVS:,} envs, one reset of 1 in 100", float(mean), "us", detail=detail)


def run() -> Iterator[Result]:
    for scenario in ("simple_spread", "balance"):
        yield from speed(scenario)
    for scenario in ("simple_spread", "balance", "navigation"):
        yield reset_cost(scenario)
