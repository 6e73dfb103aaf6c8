"""Reads a sweep's finished runs, and sums their scores up over the seeds."""

import itertools
import json
import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CLAIM = "run.json"
"""A run's task, algorithm, seed and arguments, the hashes of its `sources`, and which `version` of those it runs."""
RESULT = "result.json"
"""The same with the `evaluations` and the `game` that they were played in, once the run has finished."""

Record = dict[str, Any]
Algorithms = dict[str, list[Record]]
"""The runs of each algorithm on one task, in the order of the seeds."""
Results = dict[str, Algorithms]


class Curve(NamedTuple):
    """One metric of one algorithm on one task. `scores` and `seconds` are `[seeds, evaluations]`."""

    task: str
    metric: str
    algorithm: str
    seeds: list[int]
    frames: np.ndarray
    scores: np.ndarray
    seconds: np.ndarray
    side: str = ""
    """The group or team that was scored, where they are paid differently."""


class Row(NamedTuple):
    """A curve's last evaluation. `best` alone is the mean over seeds at the best evaluation."""

    task: str
    metric: str
    algorithm: str
    frames: int
    iqm: float
    low: float
    high: float
    mean: float
    best: float
    scores: dict[int, float]
    seconds: float


class Estimate(NamedTuple):
    """An interquartile mean and its 95% interval, at each evaluation."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_evaluations(path: Path) -> list[Record]:
    """Read what a script has written, and refuse it unless each record has its frames and finite returns."""
    records = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(records, list) or not records:
        raise ValueError(f"{path} must hold a list of at least one evaluation.")
    for index, record in enumerate(records):
        returns = [key for key in record if key.split("/")[-1] == "return"] if isinstance(record, dict) else []
        if not returns or "frames" not in record:
            raise ValueError(f"Evaluation {index} in {path} must have the keys 'frames' and 'return'.")
        for key, value in record.items():
            numbers = np.array(value)
            if numbers.dtype.kind not in "biuf" or not numbers.size:
                raise ValueError(f"In evaluation {index} of {path}, {key!r} must hold numbers, got {value!r}.")
            if key in returns and not np.isfinite(numbers).all():
                raise ValueError(f"Evaluation {index} in {path} has no finite {key}: {value}")
    return records


def read_results(root: str | os.PathLike[str]) -> Results:
    """Gather the finished runs under `root`. Seeds come together only if they were run alike.

    Of a script that has changed, only the version that was last asked for counts. Runs that share a name and differ in
    their flags are labelled with those. A task whose runs differ in their game or their kind of return becomes several.
    """
    claims = {path.parent: read_record(path) for path in Path(root).glob(f"*/*/*/{CLAIM}")}
    latest = {variant(claim): claim["version"] for claim in sorted(claims.values(), key=lambda each: each["version"])}
    found: dict[tuple[str, str], dict[tuple[str, ...], dict[int, Record]]] = defaultdict(lambda: defaultdict(dict))
    finished = {path: read_record(path) for path in Path(root).glob(f"*/*/*/{RESULT}")}
    current = {
        path: result
        for path, result in finished.items()
        if claims.get(path.parent, result).get("version", 1) >= latest.get(variant(result), 1)
    }
    for path, result in current.items():
        task, name, flags = variant(result)
        task += _differences(result, [other for other in current.values() if other["task"] == task])
        if result["seed"] in found[task, name][flags]:
            raise ValueError(f"{root} holds seed {result['seed']} of {name} on {task} twice. One is {path}.")
        found[task, name][flags][result["seed"]] = result
    if not found:
        raise ValueError(f"There is no finished run in {root}.")
    results: Results = defaultdict(dict)
    for (task, name), variants in sorted(found.items()):
        shared = set.intersection(*map(set, variants))
        for flags, seeds in sorted(variants.items()):
            label = " ".join([name, *(flag for flag in flags if flag not in shared)])
            while label.lower() in map(str.lower, results[task]):  # marl-eval ignores case.
                label += "'"
            results[task][label] = [seeds[seed] for seed in sorted(seeds)]
    return dict(results)


def _differences(result: Record, peers: list[Record]) -> str:
    """Describe a run's game where it differs from that of its peers, as in " (return=team)"."""
    words = []
    for part, own in result.get("game", {}).items():
        others = [peer["game"][part] for peer in peers if part in peer.get("game", {})]
        words += [f"{key}={own[key]}" for key in sorted(own) if any(each.get(key) != own[key] for each in others)]
    return f" ({' '.join(words)})" if words else ""


def read_record(path: Path) -> Record:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict) or not {"task", "algorithm", "seed", "arguments"} <= record.keys():
        raise ValueError(f"{path} was not written by a sweep. Move it, or choose another folder.")
    return record


def variant(record: Record) -> tuple[str, str, tuple[str, ...]]:
    """Return what the seeds of one row have in common: the task, the name and the flags, in whatever order."""
    flags = sorted(flag_groups(record["arguments"]), key=lambda group: group[0])
    return record["task"], record["algorithm"], tuple(map(shlex.join, flags))


def flag_groups(words: Sequence[str]) -> list[list[str]]:
    """Split `words` before each flag."""
    starts = [index for index, word in enumerate(words) if not index or word.startswith("--")]
    return [list(words[start:end]) for start, end in itertools.pairwise([*starts, len(words)])]


def by_side(algorithms: Algorithms) -> dict[str, Algorithms]:
    """Split a task's runs by the groups or teams that are paid differently, so that these are never averaged.

    Each side's metrics get their plain names: `sampled_red/return` becomes red's `sampled_return`. Runs of one team
    come under the side "".
    """

    def returns(record: Record) -> dict[str, Any]:
        return {_split(key)[0]: value for key, value in record.items() if _split(key)[1] == "return" and "/" in key}

    records = [record for seeds in algorithms.values() for seed in seeds for record in seed["evaluations"]]
    opposed = any(a != b for record in records for a, b in itertools.pairwise(returns(record).values()))

    def plain(record: Record, side: str, sides: list[str]) -> Record:
        own = {name: record[key] for name, key in _own_keys(record, side).items()}
        if not opposed:  # Groups that are paid alike each stand for the whole team.
            return own | record
        return {key: value for key, value in record.items() if _split(key)[0] not in sides} | own

    split: dict[str, Algorithms] = defaultdict(dict)
    for name, seeds in algorithms.items():
        sides = sorted({side for seed in seeds for record in seed["evaluations"] for side in returns(record)}) or [""]
        # A group of opponents is not a side. Where it was not scored one by one, each of them got 0, as the group did.
        own_sides = [side for side in sides if not any(other.startswith(f"{side}/") for other in sides)]
        for side in own_sides if opposed else sides[:1]:
            split[side if opposed else ""][name] = [
                seed | {"evaluations": [plain(record, side, sides) for record in seed["evaluations"]]} for seed in seeds
            ]
    return dict(sorted(split.items()))


def _own_keys(record: Record, side: str) -> dict[str, str]:
    """Return the key of each metric of a side, or of a team that it is in, by its plain name."""
    keys = sorted((key for key in record if f"{side}/".startswith(f"{_split(key)[0]}/")), key=len)
    return {_split(key)[1]: key for key in keys}


def _split(key: str) -> tuple[str, str]:
    """Split `sampled_red/return` into `red` and `sampled_return`."""
    side, _, metric = key.removeprefix("sampled_").rpartition("/")
    return side, "sampled_" * key.startswith("sampled_") + metric


def curves(results: Results, metrics: Sequence[str]) -> list[Curve]:
    """Give each task the first of `metrics` that all of its runs have."""
    found: dict[tuple[str, str, str], Curve] = {}  # Sides may share a metric, such as the episodes' length.
    for task in results:
        known: set[str] = set()
        for side, algorithms in by_side(results[task]).items():
            lasts = [seed["evaluations"][-1] for seeds in algorithms.values() for seed in seeds]
            known |= (shared := set.intersection(*map(set, lasts)) - {"frames"})
            wanted = (_split(key)[1] if _split(key)[0] == side else key for key in metrics)
            if metric := next((key for key in wanted if key in shared), None):
                for name, seeds in algorithms.items():
                    scored = {key: None for seed in results[task][name] for each in seed["evaluations"] for key in each}
                    label = _own_keys(scored, side).get(metric, metric)
                    numbers = [seed["seed"] for seed in seeds]
                    found[task, label, name] = Curve(task, label, name, numbers, *_columns(seeds, metric), side)
        if not any(key[0] == task for key in found):
            raise ValueError(
                f"The runs on {task} share no metric {' or '.join(metrics)}, only {', '.join(sorted(known))}. "
                "Name one of those too."
            )
    return list(found.values())


def _columns(seeds: list[Record], metric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a curve's frames, scores and seconds. Seeds with more evaluations than others are thinned evenly."""
    scored = [[record for record in seed["evaluations"] if metric in record] for seed in seeds]
    count = min(map(len, scored))
    kept = [[own[i] for i in np.linspace(len(own) - 1, 0, count).round().astype(int)[::-1]] for own in scored]
    frames, scores, seconds = (
        np.array([[np.mean(record.get(key, np.nan)) for record in own] for own in kept])
        for key in ("frames", metric, "seconds")
    )
    return frames.mean(0), scores, seconds


def row(curve: Curve) -> Row:
    last = curve.scores[:, -1]
    iqm, low, high = map(float, interquartile_mean([last]))
    mean, best, seconds = map(float, (last.mean(), curve.scores.mean(0).max(), curve.seconds[:, -1].mean()))
    each = dict(zip(curve.seeds, last.tolist(), strict=True))
    frames = round(curve.frames[-1])
    return Row(curve.task, curve.metric, curve.algorithm, frames, iqm, low, high, mean, best, each, seconds)


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """Pool scores `[seeds, evaluations]` of one or more tasks. The bootstrap redraws seeds within each task."""

    def statistic(scores: np.ndarray) -> np.ndarray:
        quarter = len(scores) // 4
        middle = np.sort(scores, 0)[quarter : len(scores) - quarter].mean(0)
        return np.where(np.isnan(scores).any(0), np.nan, middle)

    mean = statistic(np.concatenate(tasks))
    if min(map(len, tasks)) < 2:
        return Estimate(mean, np.full_like(mean, np.nan), np.full_like(mean, np.nan))
    rng = np.random.default_rng(0)
    redrawn = np.concatenate([scores[rng.integers(len(scores), size=(len(scores), 2000))] for scores in tasks])
    return Estimate(mean, *np.percentile(statistic(redrawn), [2.5, 97.5], axis=0))


def normalized(curves: Sequence[Curve]) -> dict[str, list[np.ndarray]]:
    """Scale each task's scores to its range over all runs, and list them by algorithm.

    Tasks with opposing sides are left out. The result is empty unless several tasks were all run alike.
    """
    tasks: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for curve in curves:
        if not curve.side:
            tasks[curve.task][curve.algorithm] = curve.scores
    layouts = {tuple((name, score.shape[1]) for name, score in task.items()) for task in tasks.values()}
    if len(tasks) < 2 or len(layouts) > 1:
        return {}
    scaled = defaultdict(list)
    for task in tasks.values():
        everything = np.concatenate([score.ravel() for score in task.values()])
        for name, score in task.items():
            scaled[name].append((score - everything.min()) / (np.ptp(everything) or 1))
    return scaled
