"""Records a policy's play to a GIF, an MP4 or an array."""

import contextlib
import io
import itertools
import math
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from marl_envs.collectors.evaluation_env import evaluating
from marl_envs.collectors.policies import placed
from marl_envs.counts import checked_count
from marl_envs.envs import EnvBase
from marl_envs.envs.frames import shown_envs
from marl_envs.envs.loop import RolloutLoop
from marl_envs.envs.policy import Policy
from marl_envs.leaves import resolve_device
from marl_envs.moments import Statistics
from marl_envs.specs.base import Device

_NEEDS = {".gif": ("imageio", "PIL"), ".mp4": ("PIL", "imageio_ffmpeg")}


def record(
    env: EnvBase,
    policy: Policy | None,
    path: str | os.PathLike[str] | None = None,
    *,
    index: int | tuple[int, ...] | None = None,
    episodes: int = 1,
    max_steps: int = 500,
    fps: float = 15,
    max_size: int | None = 720,
    seed: int | None = None,
    policy_device: Device = None,
    statistics: Statistics | Literal[False] | None = None,
) -> int | np.ndarray:
    """Play `policy` (None plays at random) in new episodes, and write a GIF or an MP4. Return the number of pictures.

    Each episode is shown from its first state to its final one. If recording fails, what was at `path` stays.
    As with `evaluate`, running statistics are not updated, and `env` and the generators are restored afterwards.

    Args:
        policy: any callable from TensorDict to TensorDict, or a dict with one for each group.
        path: ends in `.gif` or `.mp4`. Missing folders are made. With None, nothing is written, and the pictures
            themselves are returned, as uint8 `[pictures, H, W, 3]`.
        index: the env of the batch to show; None tiles the first 16.
        episodes: the clip ends once each env that is shown has finished this many, or after `max_steps` steps.
        max_size: larger pictures are scaled down until their longer side has this many pixels; None keeps them.
        seed: fixes the episodes, and the policy's draws from the global generators.
        policy_device: where the policy runs; by default, on the env's device.
        statistics: a collector's `statistics()`, or False, as for `evaluate`.

    >>> import marl_envs as me
    >>> env = me.make("pettingzoo:mpe/simple", max_cycles=2, render_mode="rgb_array")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     me.record(env, None, f"{folder}/random.gif", max_size=64)
    3
    >>> me.record(env, None, max_size=64).shape
    (3, 64, 64, 3)
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"record needs an EnvBase, got {type(env).__name__}. Wrap a simulator in its adapter.")
    counts = {"episodes": episodes, "max_steps": max_steps} | ({} if max_size is None else {"max_size": max_size})
    for name, value in counts.items():
        checked_count(name, value, 1)
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be above 0, got {fps}.")
    if path is not None:
        path = Path(path)
        if path.suffix.lower() not in _NEEDS or path.is_dir():
            raise ValueError(f"Expected the path of a .gif or .mp4 file, got {str(path)!r}.")
    _require(["PIL"] if path is None else _NEEDS[path.suffix.lower()])
    device = None if policy_device is None else resolve_device(policy_device)
    with evaluating(env, policy, seed, statistics) as stepper:
        env.reset()
        loop = RolloutLoop(stepper, placed(policy, device), policy_device=device)
        pictures = _fitted(_pictures(loop, index, episodes, max_steps), max_size)
        if path is None:
            return np.stack([picture.copy() for picture in pictures])  # An env may draw each on the same array.
        write = _write_gif if path.suffix.lower() == ".gif" else _write_mp4
        first = next(pictures)  # An env that cannot draw fails here, before anything is on disk.
        with _replacing(path) as draft:
            return write(draft, itertools.chain([first], pictures), fps)


def _pictures(
    loop: RolloutLoop, index: int | tuple[int, ...] | None, episodes: int, max_steps: int
) -> Iterator[np.ndarray]:
    env = loop.stepper.env
    yield env.render(index)
    shown = shown_envs(env.batch_size, index)
    finished = torch.zeros(len(shown), dtype=torch.int64, device="cpu")
    for step in range(1, max_steps + 1):
        loop.step(reset=False)
        yield env.render(index)
        ended = env.is_done.flatten().cpu()[shown]
        finished += ended
        if step == max_steps or bool((finished >= episodes).all()):
            return
        loop.restart()
        if ended.any():
            yield env.render(index)


def _fitted(pictures: Iterable[np.ndarray], max_size: int | None) -> Iterator[np.ndarray]:
    """Give every picture the size of the first, scaled down to `max_size`: a clip has only one size."""
    from PIL import Image

    size = None
    for picture in pictures:
        height, width = picture.shape[:2]
        if size is None:
            scale = min(1.0, (max_size or math.inf) / max(height, width))
            size = (max(1, round(width * scale)), max(1, round(height * scale)))
        yield (
            picture
            if size == (width, height)
            else np.array(Image.fromarray(picture).resize(size, Image.Resampling.BOX))
        )


def _write_gif(path: Path, pictures: Iterable[np.ndarray], fps: float) -> int:
    # A GIF counts in hundredths of a second, and viewers play anything under two of them at a tenth of a second.
    duration = 10 * max(2, round(100 / fps))
    count, encoded = 0, io.BytesIO()
    with import_module("imageio.v3").imopen(encoded, "w", plugin="pillow", extension=".gif") as file:
        for picture in pictures:
            # All pictures stay in memory until the file closes; `bits` makes that one byte a pixel.
            file.write(picture, is_batch=False, bits=8, duration=duration, loop=0)
            count += 1
    path.write_bytes(encoded.getvalue())
    return count


def _write_mp4(path: Path, pictures: Iterable[np.ndarray], fps: float) -> int:
    """Pipe the pictures through ffmpeg. imageio's writer would not notice if that failed."""
    # H.264 takes even sizes only.
    padded = (np.pad(each, ((0, each.shape[0] % 2), (0, each.shape[1] % 2), (0, 0)), "edge") for each in pictures)
    first = next(padded)
    source = f"-f rawvideo -pix_fmt rgb24 -s {first.shape[1]}x{first.shape[0]} -r {float(fps)} -i -"
    arguments = f"-v error -xerror {source} -vcodec libx264 -pix_fmt yuv420p -crf 25".split()
    command = [import_module("imageio_ffmpeg").get_ffmpeg_exe(), *arguments, f"file:{path}"]
    count = 0
    ffmpeg: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        for picture in itertools.chain([first], padded):
            try:
                ffmpeg.stdin.write(picture.tobytes())
            except BrokenPipeError:  # ffmpeg has failed, and its message is read below.
                break
            count += 1
    finally:
        messages = ffmpeg.communicate()[1].decode(errors="replace").strip()
    # Some versions report a failed write and still exit with 0.
    if ffmpeg.returncode or messages:
        raise OSError(
            f"ffmpeg could not write the clip (exit status {ffmpeg.returncode}). Is the disk full? {messages}"
        )
    return count


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, and move that file to `path` if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".recording-", dir=path.parent) as folder:
        draft = Path(folder) / f"clip{path.suffix.lower()}"
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file)  # A network disk may report only now that it is full.
        draft.replace(path)


def _require(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"{error.name!r} is not installed. It comes with the extra 'video': "
                'in the marl_envs checkout, run `pip install ".[video]"`.',
                name=error.name,
            ) from error
