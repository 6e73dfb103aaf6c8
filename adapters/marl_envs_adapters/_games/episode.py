"""The record from which an open episode is played again: how it began, and its actions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from marl_envs import saving
from marl_envs.envs.run_state import loaded_setting, saved_setting

RECORD_LIMIT = 2**26
"""At most this many bytes of actions are kept, so that an episode without an end cannot fill the memory."""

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


class Setting(NamedTuple):
    """An attribute that `set_attr` changed from `old` to `new`, after `offset` bytes of an episode's actions."""

    offset: int
    name: str
    old: Any
    new: Any


@dataclass(eq=False)
class Episode:
    """How an episode began, and what has been done in it.

    `seed` is the last seed that the game was given. If that was for an earlier episode, `inherited` holds the states
    of the generators at this episode's start, and what a bundled game is known to carry over. `actions` holds
    the bytes of each input array, step after step.
    """

    seed: int
    options: dict[str, Any] | None
    inherited: dict[str, Any] | None = None
    actions: bytearray = field(default_factory=bytearray)
    carryover: dict[Any, Any] = field(default_factory=dict)
    """The game's counters and its place in a dataset, just before the reset."""
    settings: list[Setting] = field(default_factory=list)
    corrected: bool = True
    """False if a release that did not correct MAgent2's first step has played a part of this episode."""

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
            "options": packed(self.options, "its reset options"),
            "inherited": packed(self.inherited, "its generators"),
            "actions": actions,
            "corrected": self.corrected,
            "settings": [(at, name, saved_setting(old), saved_setting(new)) for at, name, old, new in self.settings],
        }

    @classmethod
    def loaded(cls, state: dict[str, Any], present: Callable[[str], Any]) -> Self:
        """Return the record that was `saved`. `present` gives the value of a setting that could not be saved."""
        settings = [
            Setting(
                offset, name, *(loaded_setting(value, present(name), f"set_attr({name!r}, ...)") for value in values)
            )
            for offset, name, *values in state["settings"]
        ]
        actions = bytearray(state["actions"].cpu().numpy().tobytes())
        return cls(
            state["seed"],
            saving.unpacked(state["options"]),
            saving.unpacked(state["inherited"]),
            actions,
            settings=settings,
            corrected=state["corrected"],
        )


def packed(value: Any, what: str) -> tuple[str, Any]:
    """Return `value` in a form that `torch.load` opens by default. `what` names it in the error if there is none."""
    try:
        return saving.packed(value)
    except TypeError as error:
        raise RuntimeError(f"The open episode cannot be saved, because of {what}: {error}.") from None
