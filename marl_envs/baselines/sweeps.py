"""Trains algorithms and scripts over tasks, settings and seeds, each run in a process of its own."""

import contextlib
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from marl_envs.baselines import report
from marl_envs.baselines.algorithms import configure, trainer_of
from marl_envs.baselines.scores import RESULT, Row, flag_groups
from marl_envs.baselines.sweep_folder import LOG, Run, claim, keep_result
from marl_envs.baselines.trainer import Terminated


def sweep(
    algos: str | Sequence[str] = (),
    envs: str | Sequence[str] = (),
    *,
    scripts: str | Sequence[str] = (),
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: Iterable[int] = (0, 1, 2),
    out: str | os.PathLike[str] = "runs",
    jobs: int | None = None,
    metrics: str | Sequence[str] = "return",
    device: str | None = None,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> list[Row]:
    """Do what `marl-envs sweep` does, and return the rows of its table.

    Finished runs are skipped and stopped ones resumed. If any run fails, the others go on, the report is written, and
    a `RuntimeError` says which failed.

    Args:
        algos: each as `"[name=]algorithm [flags]"`.
        envs: each as `"id [key=value ...]"`.
        scripts: your own trainers, each as `"[name=]file.py [flags]"`.
        grid: the values to try of each setting, or of a game's option. Every combination is run.
        jobs: runs at a time; by default, one for each core.
        metrics: each task is reported by the first of these that all of its runs have.
        options: for every env.
        settings: for every run, as `train` takes them.
    """
    algos, envs, scripts, metrics = (_texts(each) for each in (algos, envs, scripts, metrics))
    for text in algos:
        configure(_named(text)[1][0], **settings)
    flags = [word for key, value in settings.items() if value is not None for word in _flag(key, value)]
    flags += [f"{key}={value!r}" for key, value in (options or {}).items()]
    failures = complete(plan(algos, scripts, envs, grid or {}, seeds, flags), out, jobs, device)
    return conclude(failures, out, metrics)


def plan(
    algos: Sequence[str],
    scripts: Sequence[str],
    envs: Sequence[str],
    grid: Mapping[str, Iterable[Any]],
    seeds: Iterable[int],
    words: Sequence[str] = (),
) -> list[Run]:
    """List the runs, with every first seed before any second, so that an early report covers the whole sweep.

    `words` are flags for every run, and `key=value` options for every env.
    """
    commands = [(name or own[0], ["train", *own]) for name, own in map(_named, algos)]
    rules = {key: rule for _, own in commands for key, rule in trainer_of(own[1]).Settings.rules().items()}
    for name, own in map(_named, scripts):
        if not own[0].endswith(".py") or not os.path.isfile(own[0]):
            raise ValueError(f"A script is '[name=]file.py [flags]', but there is no Python file {own[0]}.")
        commands.append((name or Path(own[0]).stem, own))
    if bool(commands) != bool(envs) or (not commands and (words or grid)):
        raise ValueError("Give an algorithm or a script, and an env. Give none of them to report on the finished runs.")
    options = [word for word in words if re.match(r"\w+=", word)]
    common = flag_groups([word for word in words if word not in options])
    if stray := [group[0] for group in common if not group[0].startswith("--")]:
        raise ValueError(f"Expected a flag, or a game's option as key=value, got {stray[0]!r}.")
    axes = [[(key.replace("-", "_"), value) for value in _values(key, values)] for key, values in grid.items()]

    runs = []
    for seed, env, (name, own), point in itertools.product(seeds, envs, commands, itertools.product(*axes)):
        tuned = {key: value for key, value in point if key in rules or not algos}
        first, *given = _words(env)
        given += [*options, *(f"{key}={value}" for key, value in point if key not in tuned)]
        task = shlex.join([first, *given]) if options or len(tuned) < len(point) else env
        flags = [_flag(key, value, key in rules and rules[key].types[0] is bool) for key, value in tuned.items()]
        label = " ".join([name, *(f"{key}={value}" for key, value in tuned.items())])
        runs.append(Run(label, _command(flag_groups(own), flags, common), task, seed))
    if not runs and commands:
        raise ValueError("Give at least one seed.")
    if any(isinstance(run.seed, bool) or not isinstance(run.seed, int) or run.seed < 0 for run in runs):
        raise ValueError(f"A seed is an int of at least 0, got {[*dict.fromkeys(run.seed for run in runs)]}.")
    names = sorted((run.task, run.algorithm, run.seed) for run in runs)
    for (task, name, seed), _ in filter(lambda pair: pair[0] == pair[1], itertools.pairwise(names)):
        raise ValueError(f"Seed {seed} of {name} on {task} is there twice. Give each once, or under its own name=.")
    return runs


def complete(runs: Sequence[Run], out: str | os.PathLike[str], jobs: int | None, device: str | None) -> list[str]:
    """Do the unfinished runs, `jobs` at a time, and return a message for each that failed.

    Ctrl-C or SIGTERM stops those under way. A run that another sweep is doing is waited for.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (jobs := (cores or 1) if jobs is None else jobs) < 1:
        raise ValueError(f"jobs must be at least 1, got {jobs}.")
    waiting = [run for run in runs if not (claim(run, Path(out)) / RESULT).exists()]
    if runs:
        print(f"{len(runs) - len(waiting)} of {len(runs)} runs are finished already.", flush=True)
    running: dict[Path, tuple[subprocess.Popen[bytes], FileLock]] = {}
    failures = []
    with _stopping(running):
        while waiting or running:
            if waiting and len(running) < jobs:
                folder = claim(run := waiting.pop(0), Path(out))  # Its script may have changed by now.
                lock = FileLock(folder / ".running")
                try:
                    lock.acquire(timeout=0.5)
                except Timeout:
                    waiting.append(run)
                else:
                    if (folder / RESULT).exists():
                        lock.release()
                    else:
                        running[folder] = _start(run, folder, device), lock
            time.sleep(0.02)
            for folder in [folder for folder, (process, _) in running.items() if process.poll() is not None]:
                process, lock = running.pop(folder)
                try:
                    keep_result(folder, process.returncode)
                except (ValueError, OSError) as error:
                    failures.append(f"{folder} failed: {error}")
                    print(failures[-1], file=sys.stderr, flush=True)
                lock.release()
    return failures


def conclude(failures: Sequence[str], out: str | os.PathLike[str], metrics: Sequence[str]) -> list[Row]:
    """Report on the runs that have finished, and then raise if any failed."""
    if not failures:
        return report.write(out, metrics)
    with contextlib.suppress(ValueError):
        report.write(out, metrics)
    raise RuntimeError(f"{len(failures)} of the runs failed, and the report leaves them out. {failures[0]}")


def _start(run: Run, folder: Path, device: str | None) -> "subprocess.Popen[bytes]":
    print(f"Running {folder}", flush=True)
    # With -P, a file in the current directory cannot hide a module that the command needs.
    program = [sys.executable, "-P", "-m", "marl_envs.cli"] if run.command[0] == "train" else [sys.executable]
    flags = ["--seed", str(run.seed), "--out", str(folder), "--resume", *(["--device", device] if device else [])]
    variables = {"OMP_NUM_THREADS": "1", "TQDM_MININTERVAL": "30", "PYTHONUNBUFFERED": "1", **os.environ}
    with (folder / LOG).open("a") as log:
        command = [*program, *run.arguments, *flags]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)


@contextlib.contextmanager
def _stopping(running: Mapping[Path, tuple["subprocess.Popen[bytes]", FileLock]]) -> Iterator[None]:
    """End the runs that are under way on exit, also on SIGTERM, with which a cluster's scheduler ends a job."""

    def stop(*_: object) -> None:
        raise Terminated("Stopped by SIGTERM. The same command goes on from here.")

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        try:
            yield
        finally:
            for process, _ in running.values():
                process.terminate()
            for process, lock in running.values():
                process.wait()
                lock.release()


def _command(own: list[list[str]], grid: list[list[str]], common: list[list[str]]) -> tuple[str, ...]:
    """Join the flags of a run. The grid's replace an algorithm's own, and those replace the common ones."""

    def name(group: list[str]) -> str:
        return group[0].partition("=")[0].replace("--no-", "--", 1)

    groups = [group for group in own if name(group) not in map(name, grid)] + grid
    groups += [group for group in common if name(group) not in map(name, [*own, *grid])]
    for flag in {"--seed", "--env", "--out", "--resume"}.intersection(map(name, groups)):
        raise ValueError(f"The sweep sets {flag} for each run. Its own flags are --seeds, --env and --out.")
    return tuple(word for group in groups for word in group)


def _flag(key: str, value: Any, is_switch: bool = False) -> list[str]:
    name = key.replace("_", "-")
    if not (is_switch or isinstance(value, bool)):
        return [f"--{name}", str(value)]
    if (word := str(value).lower()) not in ("true", "false"):
        raise ValueError(f"{key} is true or false, got {value!r}.")
    return [f"--{name}" if word == "true" else f"--no-{name}"]


def _values(key: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise ValueError(f"The grid needs a list of values for {key}, got {values!r}.")
    return listed


def _texts(given: str | Sequence[str]) -> list[str]:
    texts = [given] if isinstance(given, str | os.PathLike) or callable(given) else list(given)
    if not all(isinstance(text, str | os.PathLike) for text in texts):
        raise TypeError(f"Each run has its own process, so name it in text, such as 'game.py:make_env'. Got {given!r}.")
    return [text if isinstance(text, str) else shlex.quote(str(text)) for text in texts]


def _named(text: str) -> tuple[str, list[str]]:
    """Split `[name=]words` into the name, if there is one, and the words."""
    named = re.fullmatch(r"(\w[\w+-]*)=(.*)", text, re.DOTALL)
    return (named[1], _words(named[2])) if named else ("", _words(text))


def _words(text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if words := shlex.split(text):
            return words
    raise ValueError(f"Expected a name and then any flags or options, with every quote closed, got {text!r}.")
