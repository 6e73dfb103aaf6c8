"""`marl-envs bench`."""

import statistics
import time
from argparse import Namespace
from collections.abc import Mapping

import torch

from marl_envs.cli.output import Report
from marl_envs.cli.targets import Target
from marl_envs.envs import EnvBase
from marl_envs.envs.declared import stepper_of
from marl_envs.envs.loop import RolloutLoop
from marl_envs.workers import usable_cores

_ROUNDS = 5
_WARM_UP_STEPS = 10
_NOISE = 0.05
"""More workers are recommended only if they are faster by more than this fraction."""


def run(args: Namespace) -> Report:
    target, cores = Target(args.id, args.options), usable_cores()
    num_envs = args.num_envs or (256 if target.natively_batched else max(16, 2 * cores))
    wanted = args.num_workers or ([0] if target.natively_batched else worker_counts(cores))
    rates: dict[int, float] = {}
    for workers in sorted({min(count, num_envs) for count in wanted}):
        with target.build(num_envs, workers, args.seed) as env:
            rates[workers] = steps_a_second(env, args.seconds)
    best = recommended(rates)
    lines = [f"{args.id}: {num_envs} envs, random actions, {cores} cores", "workers      steps/s"]
    lines += [f"{workers:>7} {rate:>12,.0f}" for workers, rate in rates.items()]
    if target.natively_batched:
        lines.append("It is batched natively, in one process: for more speed, try a larger num_envs.")
    elif len(rates) > 1:
        lines.append(f"Use num_workers={best}.")
    results = [{"num_workers": workers, "steps_per_second": rate} for workers, rate in rates.items()]
    result = {"id": args.id, "num_envs": num_envs, "cores": cores, "results": results, "num_workers": best}
    return result, "\n".join(lines)


def worker_counts(cores: int) -> list[int]:
    """Return the numbers of workers to time. A single worker is left out, since it only adds the cost of messages.

    >>> worker_counts(1), worker_counts(2), worker_counts(12)
    ([0], [0, 2], [0, 2, 4, 8, 12])
    """
    return sorted({0, *(2**power for power in range(1, cores.bit_length())), cores} - {1})


def recommended(rates: Mapping[int, float]) -> int:
    """Return the fewest workers that are about as fast as any.

    >>> recommended({0: 50.0, 2: 98.0, 4: 100.0})
    2
    """
    return min(workers for workers, rate in rates.items() if rate >= (1 - _NOISE) * max(rates.values()))


@torch.no_grad()
def steps_a_second(env: EnvBase, seconds: float) -> float:
    """Return the frames per second of random play, with resets and checks, as the median of a few rounds."""
    env.reset()
    loop = RolloutLoop(stepper_of(env), None)
    for _ in range(_WARM_UP_STEPS):
        loop.step()
    rates = []
    for _ in range(_ROUNDS):
        start, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds / _ROUNDS or not steps:
            loop.step()
            steps += 1
        rates.append(steps * env.batch_size.numel() / elapsed)
    return statistics.median(rates)
