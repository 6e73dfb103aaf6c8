"""Shows whether a reset does the same for every `env_index`, by passing it an index that notes how it is used."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.resets.mixing import rows_differ


def _revealing(name: str) -> Callable[..., Any]:
    def method(self: "_OpaqueIndex", *others: Any) -> Any:
        self.revealed |= not private.in_simulator(sys._getframe(1).f_globals.get("__name__"))
        return getattr(int, name)(self.value, *others)

    return method


class _OpaqueIndex:
    """An env index that is not an `int`, so that C code cannot read it unseen. Any use not listed here raises."""

    def __init__(self, value: int) -> None:
        self.value, self.revealed = value, False

    __index__, __bool__, __hash__ = _revealing("__index__"), _revealing("__bool__"), _revealing("__hash__")
    __eq__, __lt__, __ge__ = _revealing("__eq__"), _revealing("__lt__"), _revealing("__ge__")
    __repr__ = _revealing("__repr__")

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # This keeps `isinstance(env_index, int)` true.
        return int


class _Subscripts(TorchFunctionMode):
    """Lets an opaque index pick a row of a tensor. Reading a row reveals the index if the rows differ."""

    def __init__(self, index: _OpaqueIndex, num_envs: int) -> None:
        super().__init__()
        self._index, self._envs = index, num_envs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            tensor, key, index = args[0], args[1] if type(args[1]) is tuple else (args[1],), self._index
            for at in (at for at, part in enumerate(key) if part is index):
                axis = at - len(key) if any(part is Ellipsis for part in key[:at]) else at
                index.revealed |= tensor.shape[axis] != self._envs
                if func is Tensor.__getitem__ and not index.revealed:
                    index.revealed = rows_differ(tensor.narrow(axis, 0, self._envs - 1), axis)
            args = (tensor, tuple(index.value if part is index else part for part in key), *args[2:])
        return func(*args, **kwargs or {})


def only_picks_rows(sim: private.Sim) -> bool:
    """Reset the last env, and return whether its index was used for nothing but to pick its own rows of tensors.

    All envs must be in the same state beforehand. If the answer is True, the reset does the same for every index.
    """
    index = _OpaqueIndex(sim.num_envs - 1)
    try:
        with torch.no_grad(), _Subscripts(index, sim.num_envs):
            private.reset(sim, index)  # type: ignore[arg-type]
    except Exception:
        return False
    return not index.revealed
