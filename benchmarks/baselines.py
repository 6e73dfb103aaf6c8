"""Make the short runs of docs/baselines.md, which set our trainers beside BenchMARL's.

    python -m benchmarks.baselines
    python -m benchmarks.baselines --only two_step navigation

Finished runs are skipped and stopped ones resumed, as by `marl-envs sweep`.
"""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from marl_envs.baselines import report, sweeps
from marl_envs.baselines.sweep_folder import Run


class Baseline(NamedTuple):
    """A task, and the scripts that train on it for the same number of frames, each with its number of seeds."""

    task: str
    frames: int
    scripts: dict[str, int]


def mappo(task: str, frames: int, flags: str) -> Baseline:
    """Our MAPPO and BenchMARL's, which take the same flags."""
    scripts = {f"mappo {flags}": 3, f"benchmarl=benchmarks/benchmarl_mappo.py {flags}": 1}
    return Baseline(task, frames, scripts)


BENCHMARL = "benchmarks/benchmarl_baseline.py"
RANDOM_PLAY = "--pad-to 2 --epsilon 1 --lmbda 0"

BASELINES = (
    mappo("pettingzoo:mpe/simple_speaker_listener", 120_000, "--eval-episodes 60"),
    mappo("vmas:balance", 120_000, "--eval-episodes 60"),
    mappo(
        "mamujoco:HalfCheetah-2x3",
        60_000,
        "--separate --num-envs 16 --steps 125 --minibatches 8 --lr 0.001 --gamma 0.95 --lmbda 0.9 --entropy 0 "
        "--evaluations 2 --eval-episodes 2",
    ),
    mappo(
        "pettingzoo:butterfly/knights_archers_zombies",
        30_000,
        "--team-reward --num-envs 12 --steps 125 --epochs 4 --lr 0.001 --gamma 0.98 --lmbda 0.9 "
        "--evaluations 2 --eval-episodes 12",
    ),
    Baseline(
        "pettingzoo:classic/connect_four",
        153_600,
        {"self-play --evaluations 2 --eval-episodes 300": 3},
    ),
    Baseline(
        "tutorials/two_step.py:TwoStep",
        4_000,
        {f"qmix {RANDOM_PLAY}": 3, f"vdn {RANDOM_PLAY}": 3},
    ),
    Baseline(
        "vmas:navigation",
        60_000,
        {"maddpg": 3, f"benchmarl={BENCHMARL} --algorithm maddpg --max-steps 100": 3},
    ),
)


def plan(baselines: Sequence[Baseline]) -> list[Run]:
    """List the runs, every first seed before any second, so that a report made early covers every task."""
    runs = []
    for task, frames, scripts in baselines:
        for text, count in scripts.items():
            trainers = ([], [text]) if ".py" in text else ([text], [])
            runs += sweeps.plan(*trainers, [task], {}, range(count), ["--frames", str(frames)])
    return sorted(runs, key=lambda run: run.seed)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the tasks that contain one of these")
    parser.add_argument("--device", help="default: each run's own")
    parser.add_argument("--jobs", type=int, help="runs at a time (default: one for each core)")
    parser.add_argument("--out", default="runs/baselines", help="for the runs and the report (default: %(default)s)")
    args = parser.parse_args(argv)
    tasks = [baseline.task for baseline in BASELINES]
    for word in args.only:
        if not any(word in task for task in tasks):
            parser.error(f"no task contains {word!r}. The tasks are: {', '.join(tasks)}")
    chosen = [baseline for baseline in BASELINES if any(word in baseline.task for word in args.only)]
    failures = sweeps.complete(plan(chosen), args.out, args.jobs, args.device)
    print(report.markdown(sweeps.conclude(failures, args.out, ["win_rate", "sampled_return", "return"])))


if __name__ == "__main__":
    main()
