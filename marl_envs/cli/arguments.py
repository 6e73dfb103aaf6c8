"""Parses the command line."""

import argparse
import math
from collections.abc import Callable, Sequence
from os.path import isdir
from typing import NoReturn

from marl_envs import __version__
from marl_envs.cli.output import CommandError
from marl_envs.option_texts import is_bare_text

_FLAG_OF_OPTION = {"num_envs": "--num-envs", "num_workers": "--num-workers", "seed": "--seed"}


class UsageError(CommandError):
    """The command line makes no sense."""

    status = 2


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the arguments, with `options` as a dict and `module` naming the module that runs the command."""
    parser = _parser()
    if words[:1] == ["sweep"]:
        args, rest = parser.parse_known_args(words)
        args.words = rest  # What is left over goes to each run.
        return args
    # `num_envs=4` means `--num-envs 4`, and likewise for the other arguments of `make`.
    pairs = (word.partition("=") for word in words)
    words = [_FLAG_OF_OPTION.get(key, key) + sign + value if sign else key for key, sign, value in pairs]
    if words[:1] == ["train"] and words[1:] and not words[1].startswith("-"):
        # An algorithm's own flags are known only to its module, which imports torch.
        common = [word for word in words if word in ("--json", "--traceback")]
        args = parser.parse_args([*words[:2], *common])
        args.words = [word for word in words[1:] if word not in common]
        return args
    # argparse returns the `key=value` options that follow a flag as unknown arguments.
    args, rest = parser.parse_known_args(words)
    if unknown := [word for word in rest if word.startswith("-") or "options" not in args]:
        raise UsageError(f"unknown argument {unknown[0]!r}. See `marl-envs {args.command} --help`.")
    if args.command == "crossplay":  # A run's folder may have a `=` in its name too.
        given = [*args.runs, *rest]
        rest = [word for word in given if word.partition("=")[0].isidentifier() and "=" in word and not isdir(word)]
        args.runs = [word for word in given if word not in rest]
        if len(args.runs) < 2:
            raise UsageError("crossplay needs the folders of at least two runs. See `marl-envs crossplay --help`.")
    args.options = read_options([*getattr(args, "options", ()), *rest])
    return args


def read_options(words: Sequence[str]) -> dict[str, str]:
    """Split `key=value` words. The values stay text until it is known what each option takes.

    >>> read_options(["N=5", "device=cuda:0"])
    {'N': '5', 'device': 'cuda:0'}
    """
    options: dict[str, str] = {}
    for word in words:
        key, sign, text = word.partition("=")
        if not sign or not key.isidentifier():
            raise UsageError(f"expected an option as key=value, got {word!r}.")
        if key in options:
            raise UsageError(f"the option {key!r} is given twice.")
        if text.startswith(tuple("[({'\"")) and is_bare_text(text):
            raise UsageError(
                f"the value in {word!r} is not a Python literal. Quote its strings, and all of it for the shell."
            )
        options[key] = text
    return options


def _parser() -> Parser:
    parser = Parser(
        prog="marl-envs",
        description="Inspect multi-agent envs, and train and score agents in them.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, module: str, summary: str, envs: str | None = None) -> Callable[..., object]:
        sub = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        sub.set_defaults(module=module, num_workers=0)
        flag = sub.add_argument
        if envs is not None:
            flag("id", metavar="ID", help="such as vmas:navigation, or module:factory for your own env")
            flag("options", nargs="*", default=(), metavar="key=value", help="options for the simulator or the factory")
            flag("--num-envs", type=_at_least(1), metavar="N", help=f"the batch size (default: {envs})")
            flag("--seed", type=_at_least(0), default=0, metavar="N", help="(default: 0)")
        flag("--json", action="store_true", help="print one JSON object, also on failure")
        flag("--traceback", action="store_true", help="show where a failure came from")
        return flag

    in_workers = {"type": _at_least(0), "default": 0, "metavar": "N", "help": "processes for the copies (default: 0)"}

    flag = command("list", "listing", "print the ids of the games that are installed")
    flag("text", nargs="?", default="", help="only the ids that contain this")

    command("inspect", "inspection", "print an env's groups and specs as a tree", "unbatched")

    flag = command("check", "checking", "play an env at random and report its faults", "2, where the env takes one")
    flag("--num-workers", **in_workers)
    flag("--steps", type=_at_least(1), default=30, metavar="N", help="how long to play (default: 30)")

    flag = command("bench", "timing", "time an env with each number of workers", "16, or 256 if natively batched")
    flag("--num-workers", type=_counts, default=None, metavar="N,N", help="what to try (default: 0, 2, 4... the cores)")
    flag("--seconds", type=_positive, default=2.0, metavar="S", help="how long to time each (default: 2)")

    flag = command("record", "recording", "record an env to a GIF or an MP4", "one env")
    flag("--num-workers", **in_workers)
    flag("-o", "--output", metavar="FILE", help="a .gif or .mp4 file (default: the game's name, as a GIF)")
    flag("--policy", metavar="MODULE:NAME", help="a callable from TensorDict to TensorDict (default: random play)")
    flag("--index", type=int, metavar="N", help="the env of the batch to show (default: the first 16, tiled)")
    flag("--episodes", type=_at_least(1), default=1, metavar="N", help="(default: 1)")
    flag("--steps", type=_at_least(1), default=200, metavar="N", help="stop after this many anyway (default: 200)")
    flag("--fps", type=_positive, default=15.0, help="(default: 15)")
    flag("--max-size", type=_at_least(1), default=720, metavar="N", help="the longer side in pixels (default: 720)")

    flag = command("train", "training", "train agents on an env")
    flag(
        "algorithm",
        metavar="ALGORITHM",
        help="mappo, ippo, happo, qmix, vdn, maddpg or self-play; `marl-envs train mappo --help` lists its flags",
    )

    flag = command("sweep", "sweeping", "train over envs, settings and seeds, and write tables and figures")
    commands.choices["sweep"].epilog = (
        "Any other flag, such as --preset or --frames, goes to every run, and key=value goes to every env. "
        "The same command again skips the finished runs and resumes the others."
    )
    repeats = {"action": "append", "default": []}
    flag("--algo", **repeats, metavar="'[NAME=]ALGORITHM [FLAGS]'", help="one of `marl-envs train`; repeats")
    flag("--script", **repeats, metavar="'[NAME=]FILE.py [FLAGS]'", help="a trainer of your own; repeats")
    flag("--env", **repeats, metavar="'ID [key=value ...]'", help="repeats")
    flag("--grid", action="extend", nargs="+", default=[], metavar="KEY=A,B", help="values of a setting or an option")
    flag("--seeds", type=_at_least(0), nargs="+", default=[0, 1, 2], metavar="N", help="(default: 0 1 2)")
    flag("--jobs", type=_at_least(1), metavar="N", help="runs at a time (default: one for each core)")
    flag("--device", help="(default: each run's own)")
    flag("--metric", nargs="+", default=["return"], help="a task is reported by the first it has (default: return)")
    flag("--out", default="runs", metavar="FOLDER", help="for the runs and the report (default: runs)")

    def scoring(name: str, summary: str, episodes: str, seed: str) -> Callable[..., object]:
        flag = command(name, "scoring", summary)
        flag("--episodes", type=_at_least(1), metavar="N", help=f"(default: {episodes})")
        flag("--seed", type=_at_least(0), metavar="N", help=f"chooses the episodes (default: {seed})")
        flag("--actions", choices=("greedy", "sampled"), help="(default: as the run was scored)")
        flag("--steps", type=_at_least(1), metavar="N", help="cut an episode here, and say so (default: the run's)")
        flag("--env", metavar="ID", help="the game, if its file has moved, or another with the same specs")
        flag("--num-envs", type=_at_least(1), metavar="N", help="copies of a Python game (default: the run's)")
        flag("--num-workers", type=_at_least(0), default=None, metavar="N", help="for those (default: the run's)")
        flag("--device", default="cpu", help="(default: cpu)")
        return flag

    flag = scoring("eval", "score and film the policy of a run", "the run's", "the run's")
    flag("run", metavar="RUN", help="the folder that `marl-envs train` wrote")
    flag("options", nargs="*", default=(), metavar="key=value", help="the game's options, such as backend=python")
    flag("--video", metavar="FILE", help="also record three episodes to a .gif or .mp4 file")

    flag = scoring("crossplay", "play the policies of several runs with and against one another", "100", "0")
    commands.choices["crossplay"].set_defaults(options=())
    flag("runs", nargs="+", metavar="RUN", help="two or more folders, and then any key=value options for the game")
    flag("--agents", **repeats, metavar="NAME,NAME", help="the teams, groups or agents that a row plays; repeats")
    return parser


def _at_least(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected an integer of at least {least}, got {text!r}")
        return int(text)

    return read


def _counts(text: str) -> list[int]:
    return sorted({_at_least(0)(part.strip()) for part in text.split(",")})


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
