"""Reusable all-False flags. Allocating or copying them on every step would cost a tenth of a small step."""

import itertools
from typing import Any

import numpy as np
import torch

from marl_envs.episodes.arrays import Flags
from marl_envs.leaves import Leaves
from marl_envs.private_api import write_count


class ClearFlags:
    """All-False tensors on the CPU, which are used again for as long as nobody has written to them."""

    def __init__(self, like: Flags) -> None:
        self._like = like
        self._tensors: Leaves = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ClearFlags, (self._like,)  # Copies of the tensors would not share the memory that is checked.

    def get(self) -> Leaves:
        if not self._tensors or write_count(self._whole) or np.count_nonzero(self._memory):
            sizes = [flag.size for flag in self._like.values()]
            self._memory: np.ndarray = np.zeros(sum(sizes), bool)
            with torch.inference_mode(False):  # Inference tensors do not count writes. A view counts them on its base.
                self._whole: torch.Tensor = torch.from_numpy(self._memory)
                parts = zip(self._like.items(), itertools.accumulate(sizes), strict=True)
                self._tensors = {key: self._whole[end - like.size : end].view(like.shape) for (key, like), end in parts}
        return self._tensors
