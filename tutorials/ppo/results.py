"""A run's folder: its curves, its evaluations and its checkpoint."""

import csv
import json
import os
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import marl_envs as me

FREE_ON_RESUME = {
    *("frames", "num_envs", "num_workers", "device", "resume", "save_every", "out", "video", "tensorboard"),
    *("evaluations", "eval_episodes", "eval_steps", "option_texts"),
}
Scores = dict[str, list[float]]
"""Each metric of an evaluation, with a value for each episode."""


def open_checkpoint(args: Namespace) -> dict[str, Any] | None:
    """Return the checkpoint to go on from, on the CPU whichever device wrote it, or None for a new run."""
    path = args.out / "checkpoint.pt"
    if not args.resume:
        return None
    if not path.exists():
        print(f"There is no {path} yet, so this run starts from the beginning.")
        return None
    saved = torch.load(path, map_location="cpu")
    saved["settings"] = {"encoder": "mlp", "separate": False, "team_reward": False} | saved["settings"]  # Of 0.1.0.
    if args.encoder == "auto":
        args.encoder = saved["settings"]["encoder"]
    now = settings(args)
    if changed := {name: was for name, was in saved["settings"].items() if was != now.get(name, was)}:
        sys.exit(f"{path} was trained with {changed}. Pass the same settings, or another --out.")
    return saved


def settings(args: Namespace) -> dict[str, Any]:
    """Return the flags that a resumed run must keep."""
    kept = {name: value for name, value in vars(args).items() if name not in FREE_ON_RESUME}
    return kept | {"options": {name: value for name, value in args.options.items() if name != "device"}}


class Run:
    """Counts a run's frames, and logs, evaluates and saves it when each is due.

    Args:
        parts: everything with a `state_dict` that the run needs to go on. A collector's holds the open episodes, the
            policy's memory and torch's generator.
        saved: what `open_checkpoint` gave.
    """

    def __init__(
        self, args: Namespace, parts: dict[str, Any], saved: dict[str, Any] | None, evaluate: Callable[[], Scores]
    ) -> None:
        self.args, self.parts, self.evaluate = args, parts, evaluate
        self.checkpoint = args.out / "checkpoint.pt"
        self.curve: list[dict[str, float]] = saved["curve"] if saved else []
        self.evaluations: list[dict[str, Any]] = saved.get("evaluations", []) if saved else []
        self.frames = self.first_frames = int(self.curve[-1]["frames"]) if self.curve else 0
        self.total = args.frames - (args.frames - self.frames) % (args.num_envs * args.steps)
        self.board = tensorboard(args.out, self.frames + 1 if saved else 0) if args.tensorboard else None
        args.out.mkdir(parents=True, exist_ok=True)
        if saved:
            for name in (name for name in parts if name in saved):
                load(parts[name], saved[name])
        elif self.checkpoint.exists():
            print(f"Without --resume this run starts afresh; the last one is kept as {self.checkpoint}.old.")
            self.checkpoint.replace(f"{self.checkpoint}.old")
        self.earlier_cpu_seconds = saved.get("cpu_seconds", 0) if saved else 0
        self.saved_at = time.monotonic()
        self.started = self.saved_at - (self.curve[-1]["seconds"] if self.curve else 0)
        self.bar = tqdm(total=self.total, initial=self.frames, unit=" frames")

    def __enter__(self) -> "Run":
        if self.args.evaluations and not self.frames:
            self.log_evaluation()
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()
        if self.board:
            self.board.close()

    @property
    def progress(self) -> float:
        return self.frames / self.total

    def log(self, frames: int, point: dict[str, float], losses: dict[str, float]) -> None:
        """Count a batch that has been learnt from, and add its point to the curve."""
        before, self.frames = self.frames, self.frames + frames
        self.curve.append({"frames": self.frames, "seconds": round(time.monotonic() - self.started, 2), **point})
        with (self.args.out / "curve.csv").open("a" if before > self.first_frames else "w", newline="") as file:
            rows = self.curve[-1:] if file.tell() else [{name: name for name in self.curve[0]}, *self.curve]
            csv.writer(file).writerows(row.values() for row in rows)
        self.bar.set_postfix(point, refresh=False)
        self.bar.update(frames)
        self.log_scalars("train", point | losses)
        if self.frames * self.args.evaluations // self.total > before * self.args.evaluations // self.total:
            self.log_evaluation()

    def log_evaluation(self) -> None:
        start, scores = time.monotonic(), self.evaluate()
        self.started += time.monotonic() - start  # The curve's seconds are those of training.
        self.evaluations.append({"frames": self.frames, "seconds": self.cpu_seconds(), **scores})
        (self.args.out / "evaluations.json").write_text(json.dumps(self.evaluations))
        means = {name: sum(values) / len(values) for name, values in scores.items()}
        self.log_scalars("eval", means)
        self.bar.write(f"{self.frames:>9,} frames: " + ", ".join(f"{name} {mean:.3f}" for name, mean in means.items()))

    def log_scalars(self, section: str, values: dict[str, float]) -> None:
        for name, value in values.items() if self.board else ():
            self.board.add_scalar(f"{section}/{name}", value, self.frames)

    def cpu_seconds(self) -> float:
        return round(self.earlier_cpu_seconds + time.process_time(), 2)

    def save(self, last: bool = False) -> None:
        """Write a checkpoint if one is due. It is renamed into place, so a kill at any moment leaves a whole one."""
        if not (last or self.frames >= self.total or time.monotonic() - self.saved_at >= self.args.save_every):
            return
        state = {"settings": settings(self.args), "curve": self.curve, "evaluations": self.evaluations}
        state["cpu_seconds"] = self.cpu_seconds()
        for name, part in self.parts.items():
            try:
                state[name] = part.state_dict()
            except RuntimeError as error:  # Some envs cannot be saved exactly; the weights and counters still can.
                state[name] = part.state_dict(exact=False)
                warnings.warn(f"--resume will start new episodes. {error}", stacklevel=1)
        with open(f"{self.checkpoint}.partial", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self.checkpoint)
        if self.board:
            self.board.flush()
        self.saved_at = time.monotonic()


def load(part: Any, state: dict[str, Any]) -> None:
    """Load one part. A collector goes on with its saved episodes where that is possible, and else with new ones."""
    try:
        part.load_state_dict(state)
    except (ValueError, RuntimeError) as refusal:
        if not isinstance(part, me.Collector):
            raise
        part.load_state_dict(state, exact=False)
        print(f"Going on with new episodes (exact=False), as the saved ones cannot go on here. {refusal}")


def tensorboard(folder: Path, first_frame: int) -> Any:
    """Open a log that hides what an earlier run wrote from `first_frame` on."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        sys.exit("--tensorboard needs tensorboard. In the checkout, run: pip install '.[tutorials]'")
    return SummaryWriter(str(folder), purge_step=first_frame)


def plot(curve: list[dict[str, float]], title: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print(f"No {path}: drawing it needs matplotlib. In the checkout, run: pip install '.[tutorials]'")
        return
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="frames", ylabel="mean return of an agent")
    for name in list(curve[0])[2:]:
        axes.plot([point["frames"] for point in curve], [point[name] for point in curve], label=name)
    axes.legend()
    figure.savefig(path, dpi=120)
