"""The shared memory through which a `ParallelEnv` and its workers pass a step."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.row_stepper import Arrays
from marl_envs.leaves import Key, Leaves, to_host
from marl_envs.memory import require_memory
from marl_envs.recycling import LARGE, Recycler
from marl_envs.workers import SharedTensors

# NumPy has no bfloat16, so its bits travel as integers.
_STAND_INS = {torch.bfloat16: torch.int16}


def allocate(specs: FlatSpecs) -> SharedTensors:
    """Reserve the memory for the whole batch that `specs` describes."""
    require_memory(2 * specs.transition_nbytes, f"One step of {specs.batch_size[0]:,} envs", torch.device("cpu"))
    tables = {"inputs": specs.inputs, "latest": specs.results, "final": specs.results}
    forms: dict[tuple[str, Key], tuple[Sequence[int], torch.dtype]] = {
        (part, key): (spec.shape, _STAND_INS.get(spec.dtype, spec.dtype))
        for part, table in tables.items()
        for key, spec in table.items()
    }
    forms |= {("masks", key): (level.shape, torch.bool) for key, level in specs.levels.items()}
    forms |= {("given", key): (specs.batch_size[:1], torch.bool) for key in specs.inputs}
    forms |= {("notes", (name,)): (specs.batch_size[:1], torch.bool) for name in ("gradients", "was_reset")}
    return SharedTensors(forms)


class Exchange:
    """NumPy views of the shared memory, for the copies in `span`. NumPy copies on one thread, and small arrays faster.

    The parent writes `inputs` and `masks`, and each worker its rows of the others, never at the same time.
    """

    def __init__(self, shared: SharedTensors, specs: FlatSpecs, span: slice = slice(None)) -> None:
        def part(name: str) -> Arrays:
            return {key: tensor.numpy()[span] for (within, key), tensor in shared.tensors.items() if within == name}

        self.inputs, self.masks = part("inputs"), part("masks")
        self.given = part("given")
        """For each key of `inputs`, whether the caller passed it to this reset."""
        self.gradients = part("notes")["gradients",]
        """Whether the parent has autograd on."""
        self.latest = part("latest")
        """What the last step or reset returned."""
        self.was_reset = part("notes")["was_reset",]
        """Whether the worker reset something after its step, whose results are then in `final`."""
        self.final = part("final")
        self._large = {key: array for key, array in self.latest.items() if array.nbytes >= LARGE}
        self._recycler = Recycler()
        self._disguised = {
            key: spec.dtype for key, spec in (specs.inputs | specs.results).items() if spec.dtype in _STAND_INS
        }

    def write(self, arrays: Arrays, leaves: Leaves, keys: Iterable[Key]) -> None:
        for key in keys:
            arrays[key][...] = self._host(key, leaves[key])

    def read(self, pieces: Sequence[Mapping[Key, np.ndarray]], keys: Iterable[Key]) -> Leaves:
        """Return new tensors on the CPU, each joined from its `pieces` along the first dimension."""
        leaves = {}
        for key in keys:
            like = self._large.get(key)
            room = None if like is None else self._recycler.empty(key, like.shape, like.dtype)
            leaves[key] = torch.from_numpy(np.concatenate([piece[key] for piece in pieces], out=room))
        for key in self._disguised.keys() & leaves.keys():
            leaves[key] = leaves[key].view(self._disguised[key])
        return leaves

    def _host(self, key: Key, tensor: Tensor) -> np.ndarray:
        return to_host(tensor.detach().view(_STAND_INS[tensor.dtype]) if key in self._disguised else tensor)
