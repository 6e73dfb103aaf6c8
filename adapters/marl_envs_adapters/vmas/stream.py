"""A random stream of an env's own, for a simulator that draws from the global generators."""

import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# The global generators belong to the process, so only one stream at a time can stand in for them.
_TURN = threading.RLock()


class _StandIn:
    """A re-entrant context in which some of the global generators hold `state`, and after which they hold their own."""

    def __init__(self, read: Callable[[], list[Any]], write: Callable[[list[Any]], None]) -> None:
        self.read, self.write = read, write
        self.state: list[Any] = []
        self.depth = 0

    def __enter__(self) -> None:
        _TURN.acquire()
        if not self.depth:
            self._theirs = self.read()
            self.write(self.state)
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        try:
            if not self.depth:
                self.state = self.read()
        finally:
            if not self.depth:
                self.write(self._theirs)
            _TURN.release()


def _listed(numpy_state: Any) -> dict[str, Any]:
    # NumPy reads a list of words several times faster than an array, and a list needs no pickling.
    inner = {
        name: getattr(value, "tolist", lambda value=value: value)() for name, value in numpy_state["state"].items()
    }
    return {**numpy_state, "state": inner}


def host_state() -> list[Any]:
    """Return the states of the global NumPy and Python generators, as plain values."""
    return [_listed(np.random.get_state(legacy=False)), random.getstate()]


def _set_host_state(state: list[Any]) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])


class Stream:
    """Inside `with stream:` the global torch, NumPy and Python generators are this stream's. It is re-entrant.

    Seeded with `s`, it holds what VMAS's generators hold after `seed(s)`. Swapping NumPy's and Python's generators is
    slow, so code that is known to run torch operations alone uses `with stream.torch_only:`.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._cuda = [device] if device.type == "cuda" else []
        self.torch_only = _StandIn(self._torch_state, self._set_torch_state)
        self._host = _StandIn(host_state, _set_host_state)
        self.seed(seed)

    def _torch_state(self) -> list[Any]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._cuda)]

    def _set_torch_state(self, state: list[Any]) -> None:
        torch.set_rng_state(state[0])
        for device in self._cuda:
            torch.cuda.set_rng_state(state[1], device)

    def seed(self, seed: int) -> None:
        """Restart the stream. Call this outside `with`."""
        devices = [torch.device("cpu"), *self._cuda]
        self.torch_only.state = [torch.Generator(device).manual_seed(seed).get_state() for device in devices]
        numpy = np.random.RandomState(seed if seed < 2**32 else list(divmod(seed, 2**32)))
        self._host.state = [_listed(numpy.get_state(legacy=False)), random.Random(seed).getstate()]

    def __enter__(self) -> None:
        self.torch_only.__enter__()
        self._host.__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            self._host.__exit__()
        finally:
            self.torch_only.__exit__()

    def state_dict(self) -> dict[str, list[Any]]:
        """Return the stream's position as tensors and plain values. Call this outside `with`."""
        return {"torch": [state.clone() for state in self.torch_only.state], "host": list(self._host.state)}

    def load_state_dict(self, state: dict[str, list[Any]]) -> None:
        self.torch_only.state = [each.cpu().clone() for each in state["torch"]]
        self._host.state = list(state["host"])
