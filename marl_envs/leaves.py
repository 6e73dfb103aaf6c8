"""The flat form of data inside the core, a dict from tuple key to tensor, and its conversion to a TensorDict.

A TensorDict operation costs tens of microseconds, so one is built only where user code will see it.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.private_api import unchecked_tensordict

Key = tuple[str, ...]
NestedKey = str | tuple[Any, ...]
Leaves = dict[Key, Tensor]
Nodes = dict[Key, torch.Size]
"""The batch size of each node, with the root's under `()`. A node that is not listed has its parent's."""
CPU = torch.device("cpu")


class Form(NamedTuple):
    """The shape and dtype of a leaf."""

    shape: torch.Size
    dtype: torch.dtype


def forms_of(leaves: Mapping[Key, Any]) -> dict[Key, Form]:
    """Return the shape and dtype of each tensor, or of each spec."""
    return {key: Form(leaf.shape, leaf.dtype) for key, leaf in leaves.items()}


def as_key(key: NestedKey) -> Key:
    """Turn a string, or tuples of strings nested in any way, into one flat tuple."""
    if isinstance(key, str):
        return (key,)
    if not isinstance(key, tuple):
        raise TypeError(f"A key is a string or a tuple of strings, got {key!r}.")
    return tuple(name for part in key for name in as_key(part))


def public_key(key: Key) -> NestedKey:
    """Spell a key as tensordict does: a bare string at the root."""
    return key[0] if len(key) == 1 else key


def return_key(reward: Key) -> Key:
    """Name a reward's sum: "reward" gives "return", and any other name gains "_return"."""
    if "reward" in reward:
        return tuple("return" if name == "reward" else name for name in reward)
    return (*reward[:-1], f"{reward[-1]}_return")


def flatten(data: TensorDictBase | Mapping[Any, Any], nodes: Nodes | None = None) -> Leaves:
    """Return the leaves of a TensorDict or a dict. The batch sizes of nodes new to `nodes` are added to it."""
    leaves: Leaves = {}
    _flatten_into(leaves, data, (), nodes)
    return leaves


def _flatten_into(leaves: dict[Key, Any], data: Any, prefix: Key, nodes: Nodes | None) -> None:
    for name, value in data.items():
        key = prefix + name if type(name) is tuple else (*prefix, name)
        kind = type(value)
        if kind is Tensor:
            leaves[key] = value
        elif kind is TensorDict or isinstance(value, TensorDictBase):
            if nodes is not None and key not in nodes:
                nodes[key] = value.batch_size
            _flatten_into(leaves, value, key, nodes)
        elif isinstance(value, dict):
            _flatten_into(leaves, value, key, nodes)
        else:
            leaves[key] = value


def nest(leaves: Mapping[Key, Tensor], nodes: Nodes, device: torch.device | None) -> TensorDict:
    """Build the TensorDict that holds `leaves`, whose shapes must already fit `nodes`."""
    sources: dict[Key, dict[str, Any]] = {(): {}}
    for key, value in leaves.items():
        parent = key[:-1]
        if parent not in sources:
            for depth in range(1, len(key)):
                sources.setdefault(key[:depth], {})
        sources[parent][key[-1]] = value
    for node in reversed(sources):
        size = nodes.get(node)
        built = unchecked_tensordict(sources[node], nodes[owner(node, nodes)] if size is None else size, device)
        if node:
            sources[node[:-1]][node[-1]] = built
    return built


def owner(key: Key, among: Mapping[Key, object]) -> Key:
    """Return the nearest node above `key` that is in `among`; the root if none is."""
    node = key[:-1]
    while node and node not in among:
        node = node[:-1]
    return node


def split_next(leaves: Leaves) -> tuple[Leaves, Leaves]:
    """Split a transition's leaves into those before the step and those under "next", without that prefix."""
    now: Leaves = {}
    after: Leaves = {}
    for key, value in leaves.items():
        if key[0] == "next":
            after[key[1:]] = value
        else:
            now[key] = value
    return now, after


def with_next(nodes: Nodes) -> Nodes:
    """Return the nodes of a transition: each of `nodes`, and each again under "next"."""
    return nodes | {("next", *node): size for node, size in nodes.items() if node[:1] != ("next",)}


def cloned(leaves: Leaves) -> Leaves:
    return {key: value.clone() for key, value in leaves.items()}


def to_host(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as an array, which shares its memory if it is on the CPU."""
    try:
        return tensor.numpy()  # This takes a third of the time of `force=True`.
    except (RuntimeError, TypeError):
        return tensor.numpy(force=True)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device=CPU).numpy().dtype


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor, which shares its memory if `device` is the CPU."""
    tensor = torch.from_numpy(array)
    return tensor if device == CPU else tensor.to(device, non_blocking=True)


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """Return the device as tensors report it: `"cuda"` gains its index, and None is the CPU."""
    return CPU if device is None else torch.empty(0, device=device).device


def supported_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return `dtype`, or float32 for float64 on `mps`, which has none."""
    return torch.float32 if dtype == torch.float64 and device.type == "mps" else dtype


def placed_on(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """Return `tensor` on `device`, in its own dtype if the device has that."""
    return tensor.to(supported_dtype(tensor.dtype, device)).to(device, copy=copy)


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` in the widest floating-point type that its device has."""
    return tensor.to(supported_dtype(torch.float64, tensor.device))


def where(mask: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Take `new` under a level's `mask` (`[*level, 1]`) and `old` elsewhere; each is `[*level, ...]` or 0-d."""
    extra = max(new.ndim, old.ndim) - mask.ndim
    return torch.where(mask if extra == 0 else mask.reshape(mask.shape[:-1] + (1,) * (extra + 1)), new, old)
