"""A run's folder: its settings, its curve, its evaluations and its checkpoint."""

import contextlib
import csv
import itertools
import json
import os
import re
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

import marl_envs as me
from marl_envs.baselines.evaluation import Scores
from marl_envs.baselines.settings import Settings

CHECKPOINT = "checkpoint.pt"
_RESULTS = (CHECKPOINT, "curve.csv", "evaluations.json")


def read_checkpoint(folder: Path) -> dict[str, Any]:
    """Return a run's checkpoint, on the CPU whichever device wrote it. One of version 0.1.0 gains what it lacks."""
    if not (folder / CHECKPOINT).is_file():
        raise ValueError(f"There is no {folder / CHECKPOINT}. Pass the folder that `marl-envs train` wrote.")
    saved = torch.load(folder / CHECKPOINT, map_location="cpu")
    if "algorithm" not in (old := saved["settings"]):
        tells = {"pool": "self-play", "noise": "maddpg", "mixer": old.get("mixer")}
        algorithm = next((tells[name] for name in tells if name in old), "ippo" if old.get("ippo") else "mappo")
        saved["settings"] = {"algorithm": algorithm, "legacy": True, "encoder": "mlp", "compile": False} | old
        saved["needs_upgrade"] = True
    return saved


def default_folders(settings: Settings) -> Iterator[Path]:
    """Yield the names for a run with no `out`: `runs/<env>-<options>-<algorithm>-<seed>`, and then with -2, -3..."""
    usual = settings.default_options(settings.env).items()
    options = "-".join(f"{key}={value}" for key, value in sorted(settings.options.items()) if (key, value) not in usual)
    options = options if len(options) <= 60 else f"{options[:50]}-{zlib.crc32(options.encode()):08x}"
    name = re.sub(r"[^\w.=]+", "-", f"{settings.env[-100:]}-{options}-{settings.label}-{settings.seed}").lstrip("-.")
    for number in itertools.count(1):
        yield Path("runs", name if number == 1 else f"{name}-{number}")


def holds_results(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RESULTS)


def set_aside(folder: Path) -> None:
    """Move the results of a run that cannot go on into a folder `earlier-1`, `earlier-2` and so on."""
    aside = next(each for n in itertools.count(1) if not (each := folder / f"earlier-{n}").exists())
    aside.mkdir()
    for name in (*_RESULTS, "settings.json", "curve.png"):
        if (folder / name).exists():
            (folder / name).rename(aside / name)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Keep other runs out of `folder`, and yield whether that worked. A folder that stays empty is removed."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".training")
    with contextlib.suppress(Timeout):
        lock.acquire(timeout=0)
    try:
        yield lock.is_locked
    finally:
        if lock.is_locked:
            lock.release()
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()


class Results:
    """Writes a run's files as it goes.

    Args:
        parts: everything with a `state_dict` that the run needs to go on. A collector's holds the open episodes, the
            policy's memory and torch's generator.
        saved: the checkpoint to load them from, or {}.
    """

    def __init__(self, settings: Settings, folder: Path, parts: dict[str, Any], saved: dict[str, Any], began: float):
        self.settings, self.folder, self.parts = settings, folder, parts
        self.curve: list[dict[str, float]] = saved.get("curve", [])
        self.evaluations: list[dict[str, Any]] = saved.get("evaluations", [])
        for name in (name for name in parts if name in saved):
            _load(parts[name], saved[name])
        self.board = _tensorboard(folder, self.frames + 1 if saved else 0) if settings.tensorboard else None
        _write(folder / "settings.json", json.dumps(settings.as_dict(), indent=2, skipkeys=True))
        self._cpu_offset = saved.get("cpu_seconds", self.evaluations[-1]["seconds"] if self.evaluations else 0) - began
        self.saved_at, self._curve_is_written = time.monotonic(), False
        self._started = self.saved_at - (self.curve[-1]["seconds"] if self.curve else 0)

    @property
    def frames(self) -> int:
        return self.parts["collector"].frames

    def cpu_seconds(self) -> float:
        return round(self._cpu_offset + time.process_time(), 2)

    def log(self, point: dict[str, float], losses: dict[str, float]) -> None:
        """Add the point of a batch that has been learnt from to the curve."""
        self.curve.append({"frames": self.frames, "seconds": round(time.monotonic() - self._started, 2), **point})
        with (self.folder / "curve.csv").open("a" if self._curve_is_written else "w", newline="") as file:
            rows: list[Any] = self.curve[-1:] if file.tell() else [{name: name for name in self.curve[0]}, *self.curve]
            csv.writer(file).writerows(row.values() for row in rows)
        self._curve_is_written = True
        self._log_scalars("train", point | losses)

    def log_evaluation(self, scores: Scores, seconds: float) -> None:
        self._started += seconds  # The curve's seconds are those of training.
        self.evaluations.append({"frames": self.frames, "seconds": self.cpu_seconds(), **scores})
        _write(self.folder / "evaluations.json", json.dumps(self.evaluations))
        self._log_scalars("eval", means(scores))
        tqdm.write(f"{self.frames:>9,} frames: " + ", ".join(f"{k} {v:.3f}" for k, v in means(scores).items()))

    def _log_scalars(self, section: str, values: dict[str, float]) -> None:
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(f"{section}/{name}", value, self.frames)

    def save(self) -> None:
        """Write the checkpoint. It is renamed into place, so a kill at any moment leaves a whole one."""
        state: dict[str, Any] = {"settings": self.settings.as_dict(), "cpu_seconds": self.cpu_seconds()}
        state |= {"curve": self.curve, "evaluations": self.evaluations}
        state["directory"] = os.path.relpath(Path.cwd(), self.folder.resolve())
        for name, part in self.parts.items():
            try:
                state[name] = part.state_dict()
            except RuntimeError as error:  # Some envs cannot be saved exactly; the weights and counters still can.
                state[name] = part.state_dict(exact=False)
                warnings.warn(f"--resume will start new episodes. {error}", stacklevel=1)
        with open(self.folder / f"{CHECKPOINT}.partial", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.folder / CHECKPOINT)
        if self.board:
            self.board.flush()
        self.saved_at = time.monotonic()

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="frames", ylabel="mean return")
        axes.set_title(self.settings.env, parse_math=False)
        names, frames = list(self.curve[0])[2:], [point["frames"] for point in self.curve]
        lines = [axes.plot(frames, [point[name] for point in self.curve])[0] for name in names]
        axes.legend(lines, [name.replace("$", r"\$") for name in names])
        figure.savefig(self.folder / "curve.png", dpi=200)

    def close(self) -> None:
        if self.board:
            self.board.close()


def means(scores: Scores) -> dict[str, float]:
    """Return the mean of each metric. A return over several groups is left out, as they may be opponents."""
    apart = any(name.endswith("/return") for name in scores)
    shown = (name for name in scores if not (apart and name in ("return", "sampled_return")))
    return {name: sum(scores[name]) / len(scores[name]) for name in shown}


def _write(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _load(part: Any, state: dict[str, Any]) -> None:
    """Load one part. A collector goes on with its saved episodes where that is possible, and else with new ones."""
    try:
        part.load_state_dict(state)
    except (ValueError, RuntimeError) as refusal:
        if not isinstance(part, me.Collector):
            raise
        part.load_state_dict(state, exact=False)
        print(f"Going on with new episodes (exact=False), as the saved ones cannot go on here. {refusal}")


def _tensorboard(folder: Path, first_frame: int) -> Any:
    """Open a log that hides what an earlier run wrote from `first_frame` on."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ImportError("--tensorboard needs tensorboard. Run: pip install tensorboard") from None
    return SummaryWriter(str(folder), purge_step=first_frame)
