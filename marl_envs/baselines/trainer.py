"""What an algorithm provides, and the loop that runs any of them."""

import contextlib
import itertools
import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import nn
from tqdm import tqdm

import marl_envs as me
from marl_envs import learn
from marl_envs.baselines import envs, evaluation, results
from marl_envs.baselines import settings as base
from marl_envs.baselines.networks import full_key

Stop = Callable[[nn.Module, dict[str, float]], bool]


class Trainer:
    """An algorithm. A subclass builds the policy and the `collector`, and learns from each batch.

    A policy samples or explores in `train()` mode, and is greedy in `eval()` mode.
    """

    Settings: ClassVar[type[base.Settings]] = base.Settings
    collector: me.Collector

    def __init__(self, env: me.EnvBase, settings: Any) -> None:
        self.env, self.policy = env, self.build_policy(env, settings)
        if settings.compile is None:  # torch runs convolutions either way, and they take nearly all the time.
            settings = settings.replace(compile=not any(isinstance(each, nn.Conv2d) for each in self.policy.modules()))
        self.settings = settings
        self.fuse = settings.compile and envs.is_batched(settings)
        """What to pass as the collector's `compile`: a game that steps in Python cannot be compiled."""
        self.parts: dict[str, Any] = {}
        """What a checkpoint holds beside the collector, the policy and `stats`."""
        self.updates: list[learn.CompiledUpdate] = []
        self.stats = learn.EpisodeStats()
        self.batches = 0
        """How many batches the run has learnt from."""

    @staticmethod
    def build_policy(env: me.EnvBase, settings: Any) -> Any:
        """Return an untrained policy on the env's device, or raise a `ValueError` if the env does not fit."""
        raise NotImplementedError

    def collect(self, progress: float) -> TensorDictBase:
        """Return the next batch. `progress` is the share of the run that is done."""
        return next(self.collector)

    def learn(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        """Learn from `batch`, and return any numbers for TensorBoard."""
        raise NotImplementedError

    def point(self, batch: TensorDictBase) -> dict[str, float]:
        """Count the episodes of `batch`, and return the recent mean return of each level that has a reward."""
        self.stats.update(batch)
        recent, paid = (
            self.stats.recent,
            (key[:-1] for key in map(full_key, self.env.reward_keys) if key[-1] == "reward"),
        )
        return {
            evaluation.name(at): recent[*at, "return"].mean().item() if self.stats.count else math.nan for at in paid
        }

    @staticmethod
    def evaluate(policy: nn.Module, settings: Any) -> evaluation.Scores:
        """Score a policy, in the run and in `marl-envs eval`."""
        return evaluation.evaluate(policy, settings)

    @staticmethod
    def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
        """Return a checkpoint of the algorithm's script in version 0.1.0 with today's names for its parts."""
        return saved

    @classmethod
    def open(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return cls.upgrade(saved) if saved.pop("needs_upgrade", False) else saved


class Terminated(SystemExit):
    """SIGTERM stopped the run, which has been saved."""

    def __init__(self, message: str = "") -> None:
        super().__init__(128 + signal.SIGTERM)
        self.message = message


def run(kind: type[Trainer], settings: base.Settings, stop: Stop | None = None) -> nn.Module:
    """Train, and return the policy in `eval()` mode, with the run's `settings` on it."""
    began = time.process_time()
    with contextlib.ExitStack() as stack:
        sigterm = stack.enter_context(_Sigterm())
        folder, settings, saved = stack.enter_context(_opened(kind, settings))
        settings = envs.choose(settings)
        torch.manual_seed(settings.seed)
        with envs.make_env(settings, settings.num_envs, settings.seed, settings.num_workers) as env:
            trainer = kind(env, settings)
            settings, policy = trainer.settings, trainer.policy
            parts = {"collector": trainer.collector, "policy": policy, **trainer.parts, "stats": trainer.stats}
            with trainer.collector, contextlib.closing(results.Results(settings, folder, parts, saved, began)) as log:
                print(_summary(trainer))
                _loop(trainer, log, sigterm, stop)
    if log.curve:
        log.plot()
    policy.eval().settings = settings
    if settings.video:
        try:
            with envs.make_test_env(settings, 1) as env:
                me.record(env, policy, folder / "agents.gif", episodes=3)
        except (ImportError, RuntimeError) as error:
            print(f"No video: {error}")
    return policy


def _loop(trainer: Trainer, log: results.Results, sigterm: "_Sigterm", stop: Stop | None) -> None:
    settings, stopped, is_saved = trainer.settings, False, log.frames > 0
    total = settings.frames - (settings.frames - log.frames) % (trainer.collector.frames_per_batch or 1)
    if total < 1:
        raise ValueError(f"frames is {settings.frames}, which is less than one batch: num_envs times steps.")

    def evaluations_by(frames: int) -> int:
        return min(frames, total) * settings.evaluations // total

    with tqdm(total=total, initial=log.frames, unit=" frames") as bar:
        while True:
            last = log.evaluations[-1]["frames"] if log.evaluations else -1
            if evaluations_by(log.frames) > evaluations_by(last):
                with contextlib.suppress(Terminated), sigterm.at_once():  # A resumed run makes up for it.
                    start, scores = time.monotonic(), trainer.evaluate(trainer.policy, settings)
                    sigterm.waits = True
                    log.log_evaluation(scores, time.monotonic() - start)
                    is_saved = False
            ends = stopped or log.frames >= total or sigterm.came
            if not is_saved and (ends or (log.frames and time.monotonic() - log.saved_at >= settings.save_every)):
                log.save()
            if sigterm.came:
                raise Terminated(f"Stopped by SIGTERM, and saved in {log.folder}. Add --resume to go on.")
            if ends:
                return
            trainer.batches, progress, is_saved = len(log.curve), log.frames / total, False
            batch = trainer.collect(progress)
            point = trainer.point(batch)
            log.log(point, trainer.learn(batch, progress))
            bar.set_postfix(point, refresh=False)
            bar.update(log.frames - bar.n)
            stopped = stop is not None and stop(trainer.policy, log.curve[-1])


def _summary(trainer: Trainer) -> str:
    """Say what the run has chosen. Whatever then fails to compile gives a warning of its own."""
    settings = trainer.settings
    game = "batched in torch" if envs.is_batched(settings) else "stepped in Python"
    game += f" (backend={settings.options['backend']})" if "backend" in settings.options else ""
    compiled = ["the steps"] * (trainer.fuse and trainer.collector.compiled) + ["the update"] * bool(trainer.updates)
    rounds = settings.device == "cpu" and any(update.bfloat16 for update in trainer.updates)
    products = "in bfloat16" if rounds else "in float32, as bfloat16 needs a compiled update on a recent AMD CPU"
    read = {"state": "the game's state", "observations": "all observations"}.get(settings.critic_input)
    return " ".join(
        [
            f"Training {settings.label} on {settings.env}, {game}, into {settings.out}.",
            f"Compiling {' and '.join(compiled)}." if compiled else "Nothing is compiled.",
            *([f"The update multiplies {products}."] if settings.bfloat16 else []),
            *([f"The critic reads {read}."] if read and settings.central else []),
        ]
    )


@contextlib.contextmanager
def _opened(kind: type[Trainer], settings: base.Settings) -> Iterator[tuple[Path, base.Settings, dict[str, Any]]]:
    """Take the run's folder. Yield it, the settings to train with, and the checkpoint to go on from or {}."""
    folders: Any = [settings.out] if settings.out else results.default_folders(settings)
    if settings.resume and not settings.out:
        # Version 0.1.0 did not put the options in the name.
        names = [results.default_folders(each) for each in (settings, settings.of(vars(settings) | {"options": {}}))]
        runs = [folder for each in names for folder in reversed([*itertools.takewhile(Path.exists, each)])]
        same = (each for each in runs if results.holds_results(each) and not _resumed(kind, settings, each)[2])
        folders = [next(same, None) or next(folders)]
    for folder in folders:
        with results.locked(folder) as is_ours:
            taken = not is_ours or (results.holds_results(folder) and not settings.resume)
            if taken and not (settings.out or settings.resume):
                continue
            if taken:
                advice = (
                    "holds the results of a run. Pass --resume to go on with it, or" if is_ours else "is in use. Pass"
                )
                raise ValueError(f"{folder} {advice} another --out.")
            saved: dict[str, Any] = {}
            if results.holds_results(folder):
                settings, saved, changed = _resumed(kind, settings, folder)
                if changed:
                    raise ValueError(f"{folder} was trained with {changed}. Pass the same settings, or another --out.")
                if not saved:
                    results.set_aside(folder)
            if settings.resume and not saved:
                print(f"There is no {folder / results.CHECKPOINT} yet, so this run starts from the beginning.")
            yield folder, settings.replace(out=folder), saved
            return


def _resumed(kind: type[Trainer], settings: base.Settings, folder: Path) -> tuple[base.Settings, dict, dict]:
    """Return `settings` with the choices that the run in `folder` made, its checkpoint, and where it still differs."""
    saved: dict[str, Any] = {}
    if (folder / results.CHECKPOINT).exists():
        was = (saved := results.read_checkpoint(folder))["settings"]
    elif (folder / "settings.json").exists():  # It was stopped before its first checkpoint.
        was = json.loads((folder / "settings.json").read_text(encoding="utf-8"))
    else:
        raise ValueError(f"{folder} holds results, but no checkpoint to go on from. Pass another --out.")
    if was["algorithm"] != settings.algorithm:
        return settings, saved, {"algorithm": was["algorithm"]}
    was = kind.open(saved)["settings"] if saved else was
    earlier = settings.of(was | {"device": settings.device})
    left_open = {"compile": None, "encoder": "auto", "critic_input": "auto", "legacy": False}
    settings = settings.replace(**{k: getattr(earlier, k) for k, v in left_open.items() if getattr(settings, k) == v})
    if me.has_torch_backend(settings.env):
        earlier.options = {"backend": "python"} | earlier.options
        settings.options = {"backend": earlier.options["backend"]} | settings.options
    now = settings.fixed()
    return settings, saved, {name: value for name, value in earlier.fixed().items() if value != now[name]}


class _Sigterm:
    """Notes SIGTERM while entered, so that the run can save between two batches."""

    came, waits = False, True

    def __enter__(self) -> "_Sigterm":
        is_main = threading.current_thread() is threading.main_thread()  # No other thread may set a handler.
        self._before = signal.signal(signal.SIGTERM, self._note) if is_main else None
        return self

    def __exit__(self, *error: object) -> None:
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)

    def _note(self, *_: object) -> None:
        self.came = True
        if not self.waits:
            self.waits = True
            raise Terminated

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Raise `Terminated` as soon as the signal comes, in work that can be dropped."""
        self.waits = False
        try:
            if self.came:
                self._note()
            yield
        finally:
            self.waits = True
