"""Keeping the global random generators as they were."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    """On exit, put torch's, NumPy's and Python's global generators back as they were on entry."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    # Asking for a CUDA generator would start CUDA.
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=list(devices)):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
