"""Reproduce the published tables of docs/baselines.md with the bundled presets. Exits with 1 if a goal is missed.

    python -m benchmarks.published
    python -m benchmarks.published --only rware --seeds 20 21 22
    python -m benchmarks.published --report benchmarks/evaluations

Finished runs are skipped and stopped ones resumed, as by `marl-envs sweep`.
"""

import argparse
import csv
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from marl_envs import baselines
from marl_envs.baselines import figures, scores, sweeps, tables
from marl_envs.baselines.sweep_folder import Run, claim


class Task(NamedTuple):
    """A published score, with the frames that it took and the minutes that one of our runs may take."""

    algorithm: str
    env: str
    published: float
    frames: int
    minutes: int
    metric: str = "return"

    @property
    def family(self) -> str:
        return self.env.partition(":")[0]

    @property
    def file(self) -> str:
        return re.sub(r"\W", "-", f"{self.algorithm}-{self.env}") + ".csv"

    def runs(self, seeds: Sequence[int]) -> list[Run]:
        return sweeps.plan([f"{self.algorithm} --preset {self.family}"], [], [self.env], {}, seeds)


_FORAGING = {"8x8-2p-2f-coop": 1.00, "2s-8x8-2p-2f-coop": 0.85, "10x10-3p-3f": 0.99, "2s-10x10-3p-3f": 0.72}
_FORAGING |= {"15x15-3p-5f": 0.77, "15x15-4p-3f": 0.96, "15x15-4p-5f": 0.70}
_RWARE = {"tiny-2ag": 17, "tiny-4ag": 42, "small-4ag": 16}
TASKS = (
    *(Task("mappo", f"lbforaging:{name}", score, 20_000_000, 10) for name, score in _FORAGING.items()),
    *(Task("mappo", f"rware:{name}", score, 20_000_000, 15) for name, score in _RWARE.items()),
    Task("mappo", "smax:2s3z", 0.95, 10_000_000, 30, "win_rate"),
    Task("qmix", "lbforaging:8x8-2p-2f-coop", 0.96, 2_000_000, 15),
    Task("qmix", "lbforaging:2s-10x10-3p-3f", 0.90, 2_000_000, 15),
)
SEEDS = {"mappo": (6, 7, 8), "qmix": (9, 10, 11)}
"""No setting was chosen on these."""
ORIGINAL_EPISODES = {"lbforaging": 500, "rware": 50}
"""How many new episodes each final policy plays in the Python original."""
COLUMNS = ("seed", "game", "frames", "seconds", "episodes", "score")
HEADER = ("Algorithm", "Task", "Published", "Best", "Last", "On the original", "To the published score", "Whole run")


def keep(task: Task, seeds: Sequence[int], out: Path) -> None:
    """Write the mean of each evaluation of a task's finished runs, and their scores on the original, into one file."""
    rows = []
    for run in task.runs(seeds):
        if (result := (folder := claim(run, out)) / scores.RESULT).exists():
            played = [("torch", each, each[task.metric]) for each in scores.read_record(result)["evaluations"]]
            if task.family in ORIGINAL_EPISODES:
                played.append(("python", played[-1][1], on_the_original(task, folder)))
            for game, at, values in played:
                rows.append([run.seed, game, at["frames"], round(at["seconds"]), len(values), f"{np.mean(values):.4f}"])
    if rows:
        (out / "evaluations").mkdir(exist_ok=True)
        (out / "evaluations" / task.file).write_text(tables.csv(COLUMNS, rows))


def on_the_original(task: Task, folder: Path) -> list[float]:
    """Score a run's final policy in the Python game, unless that has been done."""
    if not (file := folder / "original.txt").exists():
        policy, episodes = baselines.load(folder), ORIGINAL_EPISODES[task.family]
        changes = {"eval_episodes": episodes, "num_envs": 50, "seed": policy.settings.seed + 1000}
        settings = policy.settings.replace(options={"backend": "python"}, **changes)
        np.savetxt(file, baselines.evaluate(policy, settings)[task.metric])
    return np.loadtxt(file, ndmin=1).tolist()


class Outcome(NamedTuple):
    """A task's evaluations. `original` has a score for each seed, if the game has a Python original."""

    task: Task
    curve: scores.Curve
    original: list[float]

    @classmethod
    def read(cls, task: Task, folder: Path) -> "Outcome":
        rows = list(csv.DictReader((folder / task.file).read_text().splitlines()))
        seeds = list(dict.fromkeys(int(row["seed"]) for row in rows))
        frames, seconds, score = (
            np.array([float(row[name]) for row in rows if row["game"] == "torch"]).reshape(len(seeds), -1)
            for name in ("frames", "seconds", "score")
        )
        title = f"{task.algorithm.upper()}, {task.env}"
        curve = scores.Curve(title, task.metric, "ours", seeds, frames.mean(0), score, seconds)
        return cls(task, curve, [float(row["score"]) for row in rows if row["game"] == "python"])

    @property
    def reached(self) -> np.ndarray:
        """The evaluations at which the mean over seeds is at least the published score, to its two decimals."""
        return np.flatnonzero(self.curve.scores.mean(0) >= self.task.published - 0.005 - 1e-9)

    @property
    def met(self) -> bool:
        return bool(self.reached.size) and self.curve.seconds.max() <= 60 * self.task.minutes

    def cells(self) -> list[str]:
        curve, number = self.curve, ("{:.1f}" if self.task.published > 1 else "{:.2f}").format
        means, last, seconds = curve.scores.mean(0), curve.scores[:, -1], curve.seconds.mean(0)
        costs = [f"{frames / 1e6:.1f}M frames, {cpu:.0f} s" for frames, cpu in zip(curve.frames, seconds, strict=True)]
        return [
            self.task.algorithm.upper(),
            self.task.env,
            number(self.task.published).removesuffix(".0"),
            number(means.max()),
            f"{number(last.mean())} ({number(last.min())} to {number(last.max())})",
            number(np.mean(self.original)) if self.original else "",
            costs[self.reached[0]] if self.reached.size else "not reached",
            costs[-1],
        ]


def report(outcomes: Sequence[Outcome], out: Path) -> str:
    """Write table.md and the curves, and return the table."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "table.md").write_text(table := tables.markdown(HEADER, [outcome.cells() for outcome in outcomes]))
    published = {outcome.curve.task: outcome.task.published for outcome in outcomes}
    figures.save(figures.curves([outcome.curve for outcome in outcomes], published, pooled=False), out / "curves")
    return table


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flag = parser.add_argument
    flag("--only", nargs="+", default=[""], metavar="WORD", help="the rows whose algorithm:env contains one of these")
    flag("--seeds", nargs="+", type=int, metavar="N", help="default: those of the table")
    flag("--device", help="default: each run's own")
    flag("--jobs", type=int, help="runs at a time (default: one for each core)")
    flag("--out", type=Path, default="runs/published", help="for the runs and the report (default: %(default)s)")
    flag("--report", type=Path, metavar="FOLDER", help="train nothing, and report on the evaluations in this folder")
    args = parser.parse_args(argv)
    names = {f"{task.algorithm}:{task.env}": task for task in TASKS}
    for word in args.only:
        if not any(word in name for name in names):
            parser.error(f"no row contains {word!r}. The rows are: {', '.join(names)}")
    tasks = [task for name, task in names.items() if any(word in name for word in args.only)]

    failures = []
    if not args.report:
        runs = [run for task in tasks for run in task.runs(args.seeds or SEEDS[task.algorithm])]
        failures = sweeps.complete(runs, args.out, args.jobs, args.device)
        for task in tasks:
            keep(task, args.seeds or SEEDS[task.algorithm], args.out)
    folder = args.report or args.out / "evaluations"
    if not (outcomes := [Outcome.read(task, folder) for task in tasks if (folder / task.file).exists()]):
        parser.error(f"{folder} holds no evaluations of these rows")
    print(report(outcomes, args.out))
    return int(bool(failures) or not all(outcome.met for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
