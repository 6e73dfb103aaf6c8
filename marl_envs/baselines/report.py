"""Writes a sweep's tables, its figures and marl-eval's JSON."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from marl_envs.baselines import figures, scores, tables
from marl_envs.baselines.scores import Record, Results, Row

HEADER = ("Task", "Metric", "Algorithm", "Frames", "IQM", "95% interval", "Best", "Each seed", "CPU seconds")
FILES = ("table.md", "table.csv", "table.tex", "curves.pdf", "curves.png", "marl_eval.json")


def write(root: str | os.PathLike[str], metrics: Sequence[str] = ("return",)) -> list[Row]:
    """Write `FILES` from all the finished runs under `root`, and return the table's rows."""
    root, results = Path(root), scores.read_results(root)
    curves = scores.curves(results, metrics)
    rows = [scores.row(curve) for curve in curves]
    texts = {"table.md": markdown(rows), "table.csv": csv(rows), "table.tex": latex(rows)}
    for name, text in (texts | {"marl_eval.json": json.dumps(marl_eval(results))}).items():
        (root / name).write_text(text, encoding="utf-8")
    figures.save(figures.curves(curves), root / "curves")
    return rows


def markdown(rows: Sequence[Row]) -> str:
    return tables.markdown(HEADER, _cells(rows))


def latex(rows: Sequence[Row]) -> str:
    """Leave out what a paper's page has no room for, and name each task and metric once. Unequal frames stay."""
    lines, unequal = [], any(a[:2] == b[:2] and a.frames != b.frames for a in rows for b in rows)
    for index, (task, metric, *cells) in enumerate(_cells(rows)):
        before = rows[index - 1][:2] if index else ("", "")
        lines.append(
            [task * (task != before[0]), metric * ((task, metric) != before), *cells[: 1 + unequal], *cells[2:4]]
        )
    return tables.latex([*HEADER[: 3 + unequal], *HEADER[4:6]], lines)


def csv(rows: Sequence[Row]) -> str:
    """Give each seed a column. A figure that is not known is left empty."""
    seeds = sorted({seed for row in rows for seed in row.scores})
    names = [name for name in Row._fields if name != "scores"]
    lines = [[*(getattr(row, name) for name in names), *map(row.scores.get, seeds)] for row in rows]
    known = [[None if isinstance(cell, float) and math.isnan(cell) else cell for cell in line] for line in lines]
    return tables.csv([*names, *(f"seed_{seed}" for seed in seeds)], known)


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    """Round to two decimals, or to more where all the scores of a task are small."""
    lines = []
    for row in rows:
        peers = [abs(x) for other in rows if other[:2] == row[:2] for x in other.scores.values() if 0 < abs(x) < np.inf]
        number = f"{{:z.{min(8, max(2, 1 - math.floor(math.log10(max(peers, default=1)))))}f}}".format
        interval = f"{number(row.low)} to {number(row.high)}" if len(row.scores) > 1 else "one seed"
        each, seconds = ", ".join(map(number, row.scores.values())), f"{row.seconds:.0f}".replace("nan", "")
        lines.append([*row[:3], f"{row.frames:,}", number(row.iqm), interval, number(row.best), each, seconds])
    return lines


def marl_eval(results: Results) -> dict[str, Any]:
    """Nest the evaluations by environment, task, algorithm, run and step. The last one is the absolute metric.

    marl-eval pools an environment's tasks, so each opposing side is an environment of its own. It needs the same
    metrics throughout an environment, and no comma in an algorithm's name.
    """
    environments: dict[str, Results] = defaultdict(dict)
    for task in results:
        environment, _, name = task.partition(":")
        for side, algorithms in scores.by_side(results[task]).items():
            environments[f"{environment} ({side})" if side else environment][name or environment] = algorithms

    def steps(records: list[Record], names: list[str]) -> dict[str, Any]:
        values = [{name: np.ravel(record[name]).tolist() for name in names} for record in records]
        logged = {f"step_{i}": {"step_count": record["frames"], **values[i]} for i, record in enumerate(records)}
        return logged | {"absolute_metrics": values[-1]}

    nested: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for environment, tasks in environments.items():
        runs = [run for algorithms in tasks.values() for seeds in algorithms.values() for run in seeds]
        shared = set.intersection(*(set(record) for run in runs for record in run["evaluations"]))
        names = sorted(shared - {"frames", "seconds"})
        for task, algorithms in tasks.items():
            for algorithm, seeds in algorithms.items():
                by_seed = {f"seed_{run['seed']}": steps(run["evaluations"], names) for run in seeds}
                nested[environment][task][algorithm.replace(",", ";")] = by_seed
    return nested
