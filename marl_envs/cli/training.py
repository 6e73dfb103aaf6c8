"""`marl-envs train`. An algorithm's flags are the fields of its settings."""

import argparse
import dataclasses
import inspect
import json
import os
import signal
from collections.abc import Sequence
from typing import Any

import torch

from marl_envs import baselines
from marl_envs.baselines.algorithms import trainer_of
from marl_envs.baselines.results import means
from marl_envs.baselines.trainer import Terminated
from marl_envs.cli.arguments import Parser, UsageError, read_options
from marl_envs.cli.output import CommandError, Report
from marl_envs.registry import parse_options


class Stopped(CommandError):
    status = 128 + signal.SIGTERM


def parse(words: Sequence[str]) -> baselines.Settings:
    """Return the settings that the words after `marl-envs train` stand for, or raise a `UsageError`."""
    algorithm, *rest = words
    try:
        flags = vars(_parser(algorithm).parse_intermixed_args(rest))
        texts = read_options(flags.pop("options", ()))
        settings = baselines.configure(algorithm, **flags)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return settings.replace(options=parse_options(settings.env, texts)) if texts else settings


def _parser(algorithm: str) -> Parser:
    kind = trainer_of(algorithm)
    parser = Parser(
        prog=f"marl-envs train {algorithm}",
        usage="%(prog)s [key=value ...] [flags]",
        description=inspect.getmodule(kind).__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("options", nargs="*", metavar="key=value", help="options for the game, such as backend=python")
    defaults = {field.name: field.default for field in dataclasses.fields(kind.Settings)}
    for name, rule in kind.Settings.rules().items():
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if (value := rule.types[0]) is not bool:
            shown = {int: "N", float: "X"}.get(value)
            how = {"type": number if shown else value, "choices": rule.choices or None, "metavar": shown}
        default = "" if defaults[name] in (None, dataclasses.MISSING) else f" (default: {defaults[name]})"
        if rule.help:
            parser.add_argument(f"--{name.replace('_', '-')}", help=(rule.help + default).replace("%", "%%"), **how)
    return parser


def number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def run(args: argparse.Namespace) -> Report:
    if {"-h", "--help"} & set(args.words):
        return {}, _parser(args.algorithm).format_help()
    settings = parse(args.words)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # So that a seed gives the same run on any number of cores.
    try:
        policy: Any = baselines.train(settings)
    except Terminated as stop:
        raise Stopped(stop.message) from None
    out = policy.settings.out
    last = json.loads(file.read_text())[-1] if (file := out / "evaluations.json").exists() else {}
    scores = means({name: values for name, values in last.items() if isinstance(values, list)})
    return {"out": str(out), "frames": last.get("frames"), "scores": scores}, f"The results are in {out}."
