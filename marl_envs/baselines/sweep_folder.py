"""Gives each run of a sweep a folder that no other run ever writes to."""

import hashlib
import itertools
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from marl_envs.baselines import scores, sources
from marl_envs.baselines.scores import CLAIM, RESULT, Record
from marl_envs.baselines.settings import read_preset

LOG = "log.txt"


class Run(NamedTuple):
    """One algorithm on one task with one seed."""

    algorithm: str
    """Its name in the report."""
    command: tuple[str, ...]
    """`train` and an algorithm, or a script; and then the flags."""
    task: str
    seed: int

    @property
    def arguments(self) -> list[str]:
        """What decides the result, beside the seed and the files that these name."""
        return [*self.command, "--env", *shlex.split(self.task)]


def claim(run: Run, root: Path) -> Path:
    """Return the run's folder, `<task>/<name>/<seed>`. If the name is taken by other runs, it gets -2, -3 and so on."""
    record = {"task": run.task, "algorithm": run.algorithm, "seed": run.seed, "arguments": run.arguments}
    digests, parent = _sources(run), root / _file_name(run.task)
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".sweep"):
        held = {folder: found for folder in parent.glob("*/*") if (found := _record(folder))}
        alike = {folder: found for folder, found in held.items() if scores.variant(found) == scores.variant(record)}
        # Version 0.1.0 kept no hashes, so its runs count as those of the files that are first seen with them.
        ours = {
            folder: found
            for folder, found in alike.items()
            if sorted(found.get("sources", digests).values()) == sorted(digests.values())
        }
        version = max((found.get("version", 1) + (folder not in ours) for folder, found in alike.items()), default=1)
        if run.seed not in (found["seed"] for found in ours.values()):
            for number in itertools.count(1):
                folder = parent / (_file_name(run.algorithm) + f"-{number}" * (number > 1)) / str(run.seed)
                if _is_free(folder, run) and all(each in ours for each in folder.parent.glob("*") if _record(each)):
                    break
            folder.mkdir(parents=True, exist_ok=True)
            ours[folder] = record
        for folder, found in ours.items():
            if found.get("version") != version:
                _write(folder / CLAIM, {key: found[key] for key in record} | {"sources": digests, "version": version})
        return next(folder for folder, found in ours.items() if found["seed"] == run.seed)


def keep_result(folder: Path, status: int) -> None:
    """Mark a run whose process has ended as finished, or raise a `ValueError` that says why it has no result."""
    if status:
        last_lines = "\n".join((folder / LOG).read_text(errors="replace").splitlines()[-3:])
        raise ValueError(f"it ended with status {status}, and its {LOG} ends:\n{last_lines}")
    evaluations = scores.read_evaluations(folder / "evaluations.json")
    record = scores.read_record(folder / CLAIM)
    _write(folder / RESULT, record | {"game": _game(record, folder), "evaluations": evaluations})


def _game(record: Record, folder: Path) -> Record:
    """Return what is known of the game that a run was scored on, beyond its task's name."""
    game: Record = {}
    if files := sources.digests(shlex.split(record["task"])):
        hashes = sorted(record["sources"].get(name, "") for name in files)
        game["files"] = {"version": hashlib.sha256("".join(hashes).encode()).hexdigest()[:6]}
    if record["arguments"][0] == "train":
        settings = json.loads((folder / "settings.json").read_text(encoding="utf-8"))
        options = {
            key: each for key, each in settings["options"].items() if key not in ("backend", "compile", "device")
        }
        game["settings"] = options | {"return": "team" if settings["team_reward"] else "agent"}
    return game


def _sources(run: Run) -> dict[str, str]:
    """Hash the run's files. Of a preset, only what its algorithm reads counts."""
    words = [part for word in run.arguments for part in word.split("=", word.startswith("--preset="))]
    if run.command[0] != "train" or "--preset" not in words:
        return sources.digests(run.arguments)
    preset = words.pop(words.index("--preset") + 1)
    common, tables = read_preset(preset)
    values = json.dumps([common, tables.get(run.command[1])], sort_keys=True, default=str)
    return sources.digests(words) | {preset: hashlib.sha256(values.encode()).hexdigest()}


def _record(folder: Path) -> Record | None:
    return next((scores.read_record(folder / name) for name in (CLAIM, RESULT) if (folder / name).is_file()), None)


def _is_free(folder: Path, run: Run) -> bool:
    """Say whether `folder` is empty, or holds a script's run that version 0.1.0 began and kept no record of."""
    return not any(folder.glob("*")) or (run.command[0] != "train" and (folder / LOG).exists() and not _record(folder))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", text).strip(".-").encode()[:240].decode(errors="ignore") or "_"


def _write(path: Path, record: Record) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(record))
    partial.replace(path)
