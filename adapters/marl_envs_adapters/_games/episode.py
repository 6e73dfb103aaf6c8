"""The record from which an open episode is played again: how it began, and its actions."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

RECORD_LIMIT = 2**26
"""The bytes of actions that are kept, so that an episode without an end cannot fill the memory."""

_BITS = 2**64 - 1


def episode_seed(seed: int, number: int) -> int:
    """Return the seed of episode `number`: `seed` itself, then 31 bits of SplitMix64, which every game takes.

    >>> episode_seed(7, 0), episode_seed(7, 1) == episode_seed(8, 0)
    (7, False)
    """
    if not number:
        return seed
    mixed = (seed + number * 0x9E3779B97F4A7C15) & _BITS
    mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & _BITS
    mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _BITS
    return mixed >> 33


@dataclass(eq=False)
class Episode:
    """`seed` is the last one that the game was given. If that was for an earlier episode, `inherited` holds what this
    one began from: the states of the generators, and what else the game is known to carry over.

    `actions` holds the bytes of each input array, step after step.
    """

    seed: int
    options: dict[str, Any] | None
    inherited: dict[str, Any] | None = None
    actions: bytearray = field(default_factory=bytearray)

    def steps(self, inputs: Sequence[np.ndarray], start: int = 0) -> Iterator[None]:
        """Write each recorded step's actions into `inputs` in turn, from byte `start` on."""
        recorded = bytes(self.actions[start:])
        offset = 0
        while offset < len(recorded):
            for array in inputs:
                array[...] = np.frombuffer(recorded, array.dtype, array.size, offset).reshape(array.shape)
                offset += array.nbytes
            yield

    def saved(self) -> dict[str, Any]:
        """Return this record as tensors and plain values."""
        actions = torch.from_numpy(np.array(self.actions, np.uint8))
        return {
            "seed": self.seed,
            "options": _packed(self.options),
            "inherited": _packed(self.inherited),
            "actions": actions,
        }

    @classmethod
    def loaded(cls, state: dict[str, Any]) -> Self:
        actions = bytearray(state["actions"].cpu().numpy().tobytes())
        return cls(state["seed"], _unpacked(state["options"]), _unpacked(state["inherited"]), actions)


def _packed(value: Any) -> tuple[str, Any]:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(np.array(value))
    if type(value) is dict:
        return "dict", [(_packed(name), _packed(part)) for name, part in value.items()]
    if type(value) is tuple and all(type(part) is int for part in value):
        return "plain", value
    if type(value) in (list, tuple):
        return type(value).__name__, [_packed(part) for part in value]
    if value is None or type(value) in (bool, int, float, str, torch.Tensor):
        return "plain", copy.deepcopy(value)
    raise RuntimeError(
        f"The open episode cannot be saved: its reset options hold a {type(value).__name__}. "
        "Use numbers, strings, arrays, lists and dicts."
    )


def _unpacked(packed: tuple[str, Any]) -> Any:
    kind, value = packed
    if kind in ("array", "scalar"):
        array = value.cpu().numpy().copy()
        return array if kind == "array" else array[()]
    if kind == "dict":
        return {_unpacked(name): _unpacked(part) for name, part in value}
    return value if kind == "plain" else (list if kind == "list" else tuple)(map(_unpacked, value))
