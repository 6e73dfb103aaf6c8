"""Moving many small tensors between the host and a device in one copy, as each copy costs more than its bytes."""

import itertools
import math
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch

from marl_envs.leaves import CPU, Leaves, supported_dtype

ALIGNMENT = 64
_IS_CPU = attrgetter("is_cpu")


class Packing:
    """Lays out tensors in one run of bytes, so that a single copy moves them all. `forms` have a shape and a dtype."""

    def __init__(self, forms: Iterable[Any], alignment: int = ALIGNMENT) -> None:
        self._forms = [(each.shape, each.dtype, math.prod(each.shape) * each.dtype.itemsize) for each in forms]
        padded = (-(-size // alignment) * alignment for _, _, size in self._forms)
        *self._starts, self.size = itertools.accumulate(padded, initial=0)

    def views(self, packed: torch.Tensor) -> list[torch.Tensor]:
        """Return each tensor in `packed`, which is `[..., size]`."""
        return [
            packed[..., start : start + size].view(dtype).view((*packed.shape[:-1], *shape))
            for start, (shape, dtype, size) in zip(self._starts, self._forms, strict=True)
        ]


def moved(leaves: Leaves, device: torch.device) -> Leaves:
    """Return `leaves` on `device`. Going up does not wait for the device, and coming down waits once."""
    if device == CPU and all(map(_IS_CPU, leaves.values())):
        return leaves
    away = {
        key: value.to(supported_dtype(value.dtype, device)) for key, value in leaves.items() if value.device != device
    }
    if not away:
        return leaves
    packable = {
        key: value
        for key, value in away.items()
        if value.numel() and not value.requires_grad and (value.is_cpu or device == CPU)
    }
    arrived = (_downloaded(packable) if device == CPU else _uploaded(packable, device)) if packable else {}
    return leaves | arrived | {key: value.to(device) for key, value in away.items() if key not in arrived}


def _uploaded(leaves: Leaves, device: torch.device) -> Leaves:
    packing, pinned = Packing(leaves.values()), device.type == "cuda"
    staged = torch.empty(packing.size, dtype=torch.uint8, device=CPU, pin_memory=pinned)
    for part, value in zip(packing.views(staged), leaves.values(), strict=True):
        part.copy_(value)
    return dict(zip(leaves, packing.views(staged.to(device, non_blocking=pinned)), strict=True))


def _downloaded(leaves: Leaves) -> Leaves:
    if len(leaves) == 1 or len({value.device for value in leaves.values()}) > 1:
        return {}
    # The widest elements go first, so that each starts at a multiple of its size.
    keys = sorted(leaves, key=lambda key: -leaves[key].element_size())
    # A lone element counts as contiguous whatever its stride, which `view` does not accept.
    parts = [leaves[key].contiguous().as_strided((leaves[key].numel(),), (1,)).view(torch.uint8) for key in keys]
    packing = Packing((leaves[key] for key in keys), alignment=1)
    return dict(zip(keys, packing.views(torch.cat(parts).cpu()), strict=True))
