"""How long MAPPO takes to train: `marl-envs train` beside the same algorithm on JaxMARL and on TorchRL.

Each run is a new process, which prints a line of JSON after each batch. On the CPU it has one core and is timed by its
CPU seconds; on a GPU, by the wall clock. "With start-up" counts from the launch: imports, building the env, and
compiling from warm caches. "Without" counts at the median time the first batch, and any that takes five times as long,
as it does when the first resets are compiled. Run as a module, this file is our side's process.
"""

import argparse
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks import jaxmarl_peer
from benchmarks.timing import Result

SEEDS, GOAL, MOST_FRAMES = (0, 1, 2), 2.7, 90_000
SPREAD = "--env pettingzoo:mpe/simple_spread backend=torch --critic-input observations --compile --device cpu"
SPREAD_BATCHES = {60: 60, 1024: 6}
"""For each number of envs, the batches of 25 steps to time."""
SPREAD_GOALS = {60: 2, 1024: 3}
TURNS = 3
"""The runs of each side on simple_spread, taken in turn. Their median counts."""
WARM_UP = -math.inf
"""As a goal, it ends a run with its first score, by when the caches hold all its compiled code."""


class Training(NamedTuple):
    """One run, up to its last batch."""

    frames: int
    score: float
    seconds: float
    seconds_with_start_up: float


def timed(script: str, arguments: str, goal: float = math.inf, device: str = "cpu") -> Training:
    """Run one of this folder's training scripts, until its frames are spent or its score reaches `goal`."""
    python, variables, one_core = Path(sys.executable), {"OMP_NUM_THREADS": "1", **os.environ}, None
    if script == "training_jaxmarl":
        python = jaxmarl_peer.interpreter()
        variables |= {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(python.parents[1] / "compiled")}
        variables |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "PYTHONPATH": ""}
    if device == "cpu" and hasattr(os, "sched_setaffinity"):  # XLA has no other limit on its threads.
        one_core = functools.partial(os.sched_setaffinity, 0, {max(os.sched_getaffinity(0))})
    command = [str(python), "-m", f"benchmarks.{script}", f"--goal={goal}", *arguments.split()]
    clock, launched = ("cpu", 0.0) if device == "cpu" else ("wall", time.time())
    root = Path(__file__).parents[1]
    run = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True, preexec_fn=one_core)
    if run.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{run.stderr[-2000:]}")
    points = [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]
    batches = [later[clock] - earlier[clock] for earlier, later in pairwise(points)] or [math.nan]
    last, median = points[-1], statistics.median(batches)
    seconds = median + sum(each if each < 5 * median else median for each in batches)
    return Training(last["frames"], last["score"], seconds, last[clock] - launched)


def against_jaxmarl(num_envs: int) -> Iterator[Result]:
    """Compare frames a second on simple_spread, with the same networks, batch and epochs.

    Both sides run with their matrix products in float32 and in bfloat16. The peer is the faster of JaxMARL's two.
    """
    line = f"--num-envs {num_envs} --seed 0 --frames {SPREAD_BATCHES[num_envs] * num_envs * 25}"
    scripts = {"training": f"{SPREAD} {line}", "training_jaxmarl": line}
    sides = [(script, f"{flags} {kind}") for script, flags in scripts.items() for kind in ("", "--bfloat16")]
    _, *turns = ([timed(*side, goal) for side in sides] for goal in (WARM_UP, *[math.inf] * TURNS))
    medians = [Training(*map(statistics.median, zip(*side, strict=True))) for side in zip(*turns, strict=True)]
    theirs = min(medians[2:], key=lambda run: run.seconds)
    rates = " and ".join(f"{run.frames / run.seconds:,.0f}" for run in medians[2:])
    for kind, ours in zip(("float32", "bfloat16"), medians, strict=False):
        detail = (
            f"{ours.frames / ours.seconds:,.0f} frames/s against {rates} in float32 and bfloat16; {ours.frames:,} "
            f"frames take {ours.seconds_with_start_up:.1f} against {theirs.seconds_with_start_up:.1f} s with start-up"
        )
        name = f"MAPPO in {kind}, simple_spread, {num_envs:,} envs: frames a second, against JaxMARL"
        goal = SPREAD_GOALS[num_envs] if kind == "bfloat16" else None
        yield Result(name, theirs.seconds / ours.seconds, at_least=goal, detail=detail)


def time_to_a_score(device: str = "cpu", seeds: Sequence[int] = SEEDS) -> Iterator[Result]:
    """Compare the time until an agent's mean return over the latest 100 training episodes is `GOAL`, on navigation."""
    common = f"--device {device} --frames {MOST_FRAMES}"
    timed("training", f"{common} --compile", WARM_UP, device)
    sides = {
        "--compile": ("training", "--compile"),
        "plain": ("training", "--no-compile"),
        "TorchRL": ("training_torchrl", ""),
    }
    runs: dict[str, list[Training]] = {name: [] for name in sides}
    for seed in seeds:
        for name, (script, flag) in sides.items():
            runs[name].append(timed(script, f"{common} --seed {seed} {flag}", GOAL, device))

    def seconds(name: str, measure: str) -> list[float]:
        """A run that never reached the goal has no time."""
        return [getattr(run, measure) if run.score >= GOAL else math.nan for run in runs[name]]

    def listed(name: str, measure: str) -> str:
        frames = ", ".join(f"{run.frames / 1000:g}" for run in runs[name])
        return f"{', '.join(f'{each:.1f}' for each in seconds(name, measure))} s ({frames} thousand frames)"

    for name in ("--compile", "plain"):
        for measure, words in (("seconds", "without"), ("seconds_with_start_up", "with")):
            yield Result(
                f"MAPPO ({name}) on {device}, navigation: time to a return of {GOAL} {words} start-up, against TorchRL",
                sum(seconds("TorchRL", measure)) / sum(seconds(name, measure)),
                at_least=10 if (name, words, device) == ("--compile", "without", "cpu") else None,
                detail=f"{listed(name, measure)} against {listed('TorchRL', measure)}",
            )


def run() -> Iterator[Result]:
    for num_envs in SPREAD_BATCHES:
        yield from against_jaxmarl(num_envs)
    yield from time_to_a_score()


def main() -> None:
    from marl_envs import baselines
    from marl_envs.cli.training import parse

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--goal", type=float, required=True)
    args, flags = parser.parse_known_args()

    def report(_: object, point: dict[str, float]) -> bool:
        score, clocks = point["agents/return"], {"wall": time.time(), "cpu": time.process_time()}
        print(json.dumps({"frames": point["frames"], "score": score, **clocks}), flush=True)
        return score >= args.goal

    warnings.filterwarnings("error", ".* goes on uncompiled")  # It would be timed under the wrong name.
    with tempfile.TemporaryDirectory() as folder:
        baselines.train(parse(["mappo", *flags]), stop=report, evaluations=0, out=folder)


if __name__ == "__main__":
    main()
