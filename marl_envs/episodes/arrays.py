"""Bool arrays that are either NumPy's or torch's.

Flags are small, so an eager step keeps them on the host, where a NumPy operation costs a fraction of torch's. A traced
step keeps them as tensors. These helpers never read a tensor's values, so code that uses them has no data-dependent
branch when it is traced.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.leaves import Key, to_device

Array = Any
"""An `np.ndarray` or a `Tensor`."""
Flags = dict[Key, Array]
"""Bool arrays `[*level, 1]` by full key. Nothing changes one in place, so they may be shared."""
Masks = dict[Key, Array]
"""A bool array `[*level, 1]` for each level's key."""


def may_be_set(flag: Array) -> bool:
    """Say whether any element may be True. For a tensor the answer is always True, and its values are not read."""
    return type(flag) is not np.ndarray or bool(np.count_nonzero(flag))


def surely_full(flag: Array) -> bool:
    """Say whether every element is known to be True. For a tensor the answer is always False."""
    return type(flag) is np.ndarray and np.count_nonzero(flag) == flag.size


def is_set(flag: Array) -> bool:
    """Say whether any element is True. This reads a tensor's values, so use it only in checks that raise."""
    return bool(np.count_nonzero(flag) if type(flag) is np.ndarray else flag.any())


def cleared(flag: Array) -> Array:
    """Return an all-False array like `flag`."""
    return flag & False


def pick(mask: Array, under: Array, elsewhere: Array) -> Array:
    """Return the bools `under` where `mask` is set, and `elsewhere` where it is not."""
    return (mask & under) | (~mask & elsewhere)


def as_tensor(flag: Array, device: torch.device) -> Tensor:
    """Return a copy of `flag` as a tensor on `device`."""
    return to_device(flag.copy(), device) if type(flag) is np.ndarray else flag.clone()
