"""The core's only use of tensordict's private API."""

from typing import Any

import torch
from tensordict import TensorDict


def unchecked_tensordict(source: dict[str, Any], batch_size: torch.Size, device: torch.device | None) -> TensorDict:
    """Build one node from values already known to fit it, several times faster than the constructor."""
    return TensorDict._new_unsafe(source, batch_size, device, nested=False)
