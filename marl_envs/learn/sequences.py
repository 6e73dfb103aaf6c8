"""Cutting a batch along time, into episodes or into chunks of one length."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.leaves import Key, as_key

REAL_FRAMES = ("collector", "mask")
"""False on padding. TorchRL's padded trajectories use the same key."""


def split_episodes(batch: TensorDictBase, *, drop_partial: bool = False) -> TensorDictBase:
    """Turn a batch `[*B, T]` into `[episodes, longest]`: one episode a row, by env and then by time.

    The root alone defines an episode. One that began before the batch, outlasts it or was lost with its worker gives
    a row with the frames that the batch has, unless `drop_partial` is set. `("collector", "mask")` is False on padding,
    which is zero but for an all-True `action_mask`. The result shares no memory with `batch`.

    >>> from tensordict import TensorDict
    >>> done = torch.tensor([False, True, False, False, True]).unsqueeze(-1)
    >>> batch = TensorDict({"clock": torch.tensor([1, 2, 1, 2, 3]), "next": {"done": done}}, batch_size=[5])
    >>> split_episodes(batch)["clock"]
    tensor([[1, 2, 0],
            [1, 2, 3]])
    """
    check_time_is_last(batch)
    for key in [("next", "done"), *(["is_init"] if drop_partial else [])]:
        if batch.get(key, None) is None:
            raise KeyError(f"split_episodes needs the root's {key!r} to find the episodes, and the batch lacks it.")
    starts = episode_starts(batch).flatten()
    first = starts.nonzero().flatten()
    real = batch.get(REAL_FRAMES, torch.ones_like(starts)).flatten()
    lengths = torch.bincount((starts.cumsum(0) - 1)[real], minlength=len(first))
    keep = lengths > 0
    if drop_partial:
        keep &= root_flag(batch, "is_init").flatten()[first]
        keep &= (root_flag(batch, ("next", "done")) & ~lost_frames(batch)).flatten()[first + lengths - 1]
    first, lengths = first[keep], lengths[keep]
    return _gather(batch, first, lengths, int(lengths.max()) if len(lengths) else 0)


def split_chunks(batch: TensorDictBase, length: int) -> TensorDictBase:
    """Turn a batch `[*B, T]` into `[chunks, length]` for a recurrent network. No chunk holds frames of two envs.

    A chunk may span episodes: start from the memory stored in its first frame, and clear it where `is_init` is set.
    If `length` does not divide `T`, each env's last chunk is padded as in `split_episodes`.

    >>> from tensordict import TensorDict
    >>> batch = TensorDict({"clock": torch.tensor([[1, 2, 3], [4, 5, 6]])}, batch_size=[2, 3])
    >>> split_chunks(batch, 2)["clock"].tolist()
    [[1, 2], [3, 0], [4, 5], [6, 0]]
    """
    check_time_is_last(batch)
    if not isinstance(length, int) or length < 1:
        raise ValueError(f"The length of a chunk must be a positive integer, got {length!r}.")
    envs, steps = math.prod(batch.shape[:-1]), batch.shape[-1]
    offsets = torch.arange(0, steps, length, device=_device(batch))
    first = (torch.arange(envs, device=offsets.device).unsqueeze(-1) * steps + offsets).flatten()
    return _gather(batch, first, (steps - offsets).clamp(max=length).repeat(envs), length)


def check_time_is_last(batch: TensorDictBase) -> None:
    """Refuse a batch whose last dimension cannot be time."""
    if not batch.ndim or not batch.shape[-1] or "time" in batch.names[:-1]:
        raise ValueError(
            f"Expected a batch [*B, T] with time last and at least one step, got batch size {list(batch.shape)} with "
            f"dimension names {batch.names}. Pass what a collector or rollout gives, before reshaping it."
        )


def episode_starts(batch: TensorDictBase) -> Tensor:
    """Mark, in `[*B, T]`, each env's first frame and every frame that starts a new episode."""
    starts = torch.zeros(batch.shape, dtype=torch.bool, device=_device(batch))
    if batch.get(("next", "done"), None) is not None:
        starts |= root_flag(batch, ("next", "done")).roll(1, -1)
    if batch.get("is_init", None) is not None:
        starts |= root_flag(batch, "is_init")
    if (ids := batch.get(("collector", "traj_ids"), None)) is not None:
        starts |= ids != ids.roll(1, -1)
    starts[..., 0].fill_(True)
    return starts


def lost_frames(batch: TensorDictBase) -> Tensor:
    """Mark, in `[*B, T]`, the steps that were lost with a worker. An env's own `lost` flag is a termination."""
    done, lost = batch.get(("next", "done")), batch.get(("next", "lost"), None)
    if not isinstance(lost, Tensor) or (lost.shape, lost.dtype) != (done.shape, done.dtype):
        return torch.zeros_like(done[..., 0])
    return lost[..., 0] & ~root_flag(batch, ("next", "terminated"))


def _device(batch: TensorDictBase) -> torch.device | None:
    """Return the device of the tensors: a TensorDict need not have a device of its own."""
    return next((leaf.device for leaf in batch.values(include_nested=True, leaves_only=True)), None)


def root_flag(batch: TensorDictBase, key: str | Key) -> Tensor:
    """Return one of the root's flags as `[*B, T]`."""
    flag = batch.get(key)
    if flag.shape != (*batch.shape, 1) or flag.dtype != torch.bool:
        raise ValueError(
            f"The root's {key!r} must be bool of shape {[*batch.shape, 1]}, got {flag.dtype} {list(flag.shape)}."
        )
    return flag.squeeze(-1)


def _gather(batch: TensorDictBase, first: Tensor, lengths: Tensor, width: int) -> TensorDictBase:
    """Copy runs of frames, given by flat index and length, into rows of `width` frames."""
    steps = torch.arange(width, device=first.device)
    real = steps < lengths.unsqueeze(-1)
    rows = batch.reshape(-1)[(first.unsqueeze(-1) + steps) * real]
    if not real.all():
        padding = ~real
        for key, leaf in rows.items(include_nested=True, leaves_only=True):
            # With no legal action, a masked softmax would give NaN, which survives multiplication by zero.
            leaf[padding] = "action_mask" in as_key(key)
    if rows.get(REAL_FRAMES, None) is None:
        rows.set(REAL_FRAMES, real)
    rows.names = [None, "time"]
    return rows
