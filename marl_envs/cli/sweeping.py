"""`marl-envs sweep`."""

import json
import re
from argparse import Namespace

from marl_envs.baselines import report, sweeps
from marl_envs.baselines.trainer import Terminated
from marl_envs.cli import training
from marl_envs.cli.arguments import UsageError
from marl_envs.cli.output import Report
from marl_envs.cli.targets import Target


def run(args: Namespace) -> Report:
    try:
        runs = sweeps.plan(args.algo, args.script, args.env, _grid(args.grid), args.seeds, args.words)
    except ValueError as error:
        raise UsageError(str(error)) from None
    # A mistake in the last run should not show only after the others have taken hours.
    for words in dict.fromkeys(tuple(run.arguments[1:]) for run in runs if run.command[0] == "train"):
        settings = training.parse([*words, *(["--device", args.device] if args.device else [])])
        if not settings.evaluations:
            raise UsageError("A sweep reports evaluations, so --evaluations must be at least 1.")
        Target(settings.env, {})
    try:
        rows = sweeps.conclude(sweeps.complete(runs, args.out, args.jobs, args.device), args.out, args.metric)
    except Terminated as stop:
        raise training.Stopped(stop.message) from None
    known = json.loads(json.dumps([row._asdict() for row in rows]), parse_constant=lambda _: None)
    text = f"{report.markdown(rows)}\nThe report is in {args.out}: {', '.join(report.FILES)}."
    return {"out": args.out, "rows": known}, text


def _grid(words: list[str]) -> dict[str, list[str]]:
    """Split each `key=a,b` at the commas that are outside brackets."""
    grid = {}
    for word in words:
        key, _, text = word.partition("=")
        values = re.split(r",(?![^\[({]*[\])}])", text)
        if key in grid or not re.fullmatch(r"\w[\w-]*", key) or not all(values):
            raise ValueError(f"--grid takes key=value,value... with each key once, got {word!r}.")
        grid[key] = values
    return grid
