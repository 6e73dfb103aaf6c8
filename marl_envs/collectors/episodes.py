"""Gathers whole episodes from the steps of a batch of envs, and pads them into rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from marl_envs.collectors.schedule import EpisodeSchedule
from marl_envs.envs.buffer import BatchBuffer, nest_in_time
from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.loop import RolloutLoop
from marl_envs.learn.sequences import REAL_FRAMES
from marl_envs.leaves import Form, Key, Leaves, Nodes, to_device, to_host
from marl_envs.memory import require_memory

_PIECE_STEPS, _PIECE_BYTES = 64, 2**25


class Frames(NamedTuple):
    """Frames of whole episodes, in any order and without padding."""

    leaves: Leaves
    """Each `[frames, ...]`."""
    rows: np.ndarray
    """The episode of each frame."""
    times: np.ndarray
    """Each frame's place in its episode."""


def piece_length(specs: FlatSpecs) -> int:
    """Return how many steps of all envs to buffer before the episodes' frames are picked from them."""
    return max(1, min(_PIECE_STEPS, _PIECE_BYTES // specs.transition_nbytes))


class EpisodeRecorder:
    """Records one batch of whole episodes, from envs that have just been reset.

    Args:
        buffer: takes a few steps of all envs at a time. Only the frames of scheduled episodes are kept from it.
        first_id: the trajectory id of the first episode. Of `E` envs, env `id % E` plays it.
    """

    def __init__(self, schedule: EpisodeSchedule, buffer: BatchBuffer, first_id: int) -> None:
        self.schedule, self._buffer, self._first_id = schedule, buffer, first_id
        self._playing = np.zeros((schedule.envs, buffer.length), np.int64)
        self._notes = {"random": np.zeros(buffer.length, bool), "policy_version": np.zeros(buffer.length, np.int64)}
        self._pieces: list[Frames] = []
        """The frames so far. Until `finish`, their `times` count from the start of the batch."""
        self._kept_steps = 0

    def free_times(self) -> range:
        """Make room in the buffer, and return the times at which it can take the next steps."""
        if self.schedule.steps - self._kept_steps == self._buffer.length:
            self._keep_piece()
        if not (time := self.schedule.steps - self._kept_steps):
            self._buffer.begin()
        return range(time, self._buffer.length)

    def record(self, loop: RolloutLoop, random: bool, policy_version: int) -> None:
        """Take a step, with no reset after it."""
        time = self.free_times().start
        results = loop.record(self._buffer, time, random, reset=False).results
        self._note(time, random, policy_version)
        self.schedule.advance(results)

    def count(self, times: range, random: bool, policy_version: int) -> None:
        """Count the steps that compiled code has stored at `times`."""
        ends = to_host(self._buffer.span(("next", "done"), times.start, times.stop))
        for time, done in zip(times, ends.reshape(self.schedule.envs, -1).T, strict=True):
            self._note(time, random, policy_version)
            self.schedule.advance({}, done)

    def _note(self, time: int, random: bool, policy_version: int) -> None:
        self._playing[:, time] = self.schedule.playing
        self._notes["random"][time], self._notes["policy_version"][time] = random, policy_version

    def finish(self) -> list[Frames]:
        """Return the frames of all episodes, in pieces."""
        self._keep_piece()
        pieces = []
        for leaves, rows, steps in self._pieces:
            times = steps - self.schedule.starts[rows]
            if (times < 0).any():  # These frames belong to an attempt whose worker died.
                kept = np.flatnonzero(times >= 0)
                index = to_device(kept, self._buffer.device)
                leaves, rows, times = {key: value[index] for key, value in leaves.items()}, rows[kept], times[kept]
            pieces.append(Frames(leaves, rows, times))
        return pieces

    def _keep_piece(self) -> None:
        schedule, buffer = self.schedule, self._buffer
        if not (steps := schedule.steps - self._kept_steps):
            return
        longest = max(schedule.longest_open, int(schedule.lengths.max()))
        require_room(buffer, schedule.episodes, longest)
        envs, times = np.nonzero(self._playing[:, :steps] < schedule.episodes)
        rows, index = self._playing[envs, times], to_device(envs * buffer.length + times, buffer.device)
        notes = {name: values[times] for name, values in self._notes.items()} | {"traj_ids": self._first_id + rows}
        leaves = {
            key: to_device(notes[key[1]], buffer.device)
            if key[0] == "collector" and key[1] in notes
            else value.flatten(0, len(buffer.batch_size)).index_select(0, index)
            for key, value in buffer.finish().items()
        }
        self._pieces.append(Frames(leaves, rows, self._kept_steps + times))
        self._kept_steps = schedule.steps


def frame_forms(forms: Mapping[Key, Form], batch_ndim: int) -> dict[Key, Form]:
    """Return the forms of one env's frame, given those of a step of the batch."""
    return {key: Form(shape[batch_ndim:], dtype) for key, (shape, dtype) in forms.items()}


def joined_frames(pieces: Sequence[Frames], forms: Mapping[Key, Form]) -> Frames:
    """Put `pieces` end to end on the CPU, with zeros where one lacks a key of a frame's `forms`."""
    none = np.zeros(0, np.int64)
    rows, times = (np.concatenate([none, *(piece[field] for piece in pieces)]) for field in (1, 2))
    leaves = {key: torch.zeros(len(rows), *shape, dtype=dtype, device="cpu") for key, (shape, dtype) in forms.items()}
    start = 0
    for piece in pieces:
        for key, value in piece.leaves.items():
            leaves[key][start : start + len(value)] = value
        start += len(piece.rows)
    return Frames(leaves, rows, times)


def padded(
    pieces: Sequence[Frames], forms: Mapping[Key, Form], nodes: Nodes, pad_to: int | None, device: torch.device
) -> TensorDict:
    """Return a batch `[episodes, longest]`, given the `forms` and `nodes` of one step of a batch of envs.

    Padding is as `learn.split_episodes` makes it. A key that a piece lacks, such as a late info, is zero there.
    """
    pieces, ndim = [piece for piece in pieces if len(piece.rows)], len(nodes[()])
    count = 1 + max(int(piece.rows.max()) for piece in pieces)
    width = pad_to or 1 + max(int(piece.times.max()) for piece in pieces)
    forms = frame_forms(forms, ndim) | {REAL_FRAMES: Form(torch.Size(), torch.bool)}
    _require_room(forms, count, width, device)
    # With no legal action, a masked softmax would give NaN, which survives multiplication by zero.
    flat = {
        key: torch.full((count * width, *shape), "action_mask" in key, dtype=dtype, device=device)
        for key, (shape, dtype) in forms.items()
    }
    for leaves, rows, times in pieces:
        index = to_device(rows * width + times, device)
        flat[REAL_FRAMES].index_fill_(0, index, True)
        for key, value in leaves.items():
            _copy_rows(flat[key], index, value.to(device, flat[key].dtype))
    batch = {key: value.unflatten(0, (count, width)) for key, value in flat.items()}
    return nest_in_time(batch, {key: torch.Size((count, *size[ndim:])) for key, size in nodes.items()}, width, device)


def _copy_rows(target: torch.Tensor, index: torch.Tensor, rows: torch.Tensor) -> None:
    if target.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot index these for writing.
        signed = getattr(torch, f"int{8 * target.dtype.itemsize}")
        target, rows = target.view(signed), rows.view(signed)
    target.index_copy_(0, index, rows)


def require_room(buffer: BatchBuffer, episodes: int, steps: int) -> None:
    """Refuse a batch `[episodes, steps]` of the frames that `buffer` takes, if it cannot fit in memory."""
    _require_room(frame_forms(buffer.forms, len(buffer.batch_size)), episodes, steps, buffer.device)


def _require_room(forms: Mapping[Key, Form], episodes: int, steps: int, device: torch.device) -> None:
    size = episodes * steps * sum(shape.numel() * dtype.itemsize for shape, dtype in forms.values())
    require_memory(size, f"A batch of {episodes:,} episodes of {steps:,} steps", device)
