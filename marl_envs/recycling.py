"""Large arrays whose memory is used again once their last user has dropped them."""

import math
import weakref

import numpy as np

# Below this the allocator keeps freed memory by itself.
LARGE = 2**20
_SPARES = 2


class Recycler:
    """Allocates arrays for `torch.from_numpy`. Getting new pages takes several times longer than filling them.

    The memory counts as free once the returned array object is gone. A tensor, and every view of it, keeps that
    object alive; a NumPy view of the array does not, so callers must not pass one on.
    """

    def __init__(self) -> None:
        self._spares: dict[object, list[np.ndarray]] = {}

    def empty(self, name: object, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an array of arbitrary contents. Memory is reused among requests with the same arguments."""
        if math.prod(shape) * dtype.itemsize < LARGE:
            return np.empty(shape, dtype)
        spares = self._spares.setdefault((name, shape, dtype), [])
        memory = spares.pop() if spares else np.empty(shape, dtype)
        array = memory.view()
        weakref.finalize(array, _give_back, weakref.ref(self), (name, shape, dtype), memory).atexit = False
        return array


def _give_back(recycler: "weakref.ref[Recycler]", key: object, memory: np.ndarray) -> None:
    if (owner := recycler()) is not None and len(owner._spares[key]) < _SPARES:
        owner._spares[key].append(memory)
