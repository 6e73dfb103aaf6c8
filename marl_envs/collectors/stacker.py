"""Copies what workers deliver into batches that belong to the caller."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from tensordict import TensorDict

from marl_envs.collectors.episodes import Frames, padded
from marl_envs.collectors.worker_collector import TRAJ_IDS, WorkerBatch
from marl_envs.envs.buffer import nest_in_time
from marl_envs.envs.info import wider_dtype
from marl_envs.leaves import Form, Key, Leaves, Nodes, public_key
from marl_envs.memory import require_memory
from marl_envs.saving import State


class BatchStacker:
    """Copies workers' batches into new tensors. A key that any worker has delivered is in every later batch."""

    def __init__(self, num_workers: int, device: torch.device) -> None:
        self.num_workers, self.device = num_workers, device
        self._forms: dict[Key, Form] = {}
        """The shape and dtype of each key in one step of one worker."""
        self._nodes: Nodes = {}

    def stacked(self, batches: Sequence[WorkerBatch]) -> TensorDict:
        """Return a batch from each worker as `[workers, *B, T]`."""
        leaves = self._copied(dict(enumerate(batches)))
        nodes = {key: torch.Size((len(batches), *size)) for key, size in self._nodes.items()}
        return nest_in_time(leaves, nodes, leaves[TRAJ_IDS].shape[-1], self.device)

    def alone(self, index: int, batch: WorkerBatch) -> TensorDict:
        """Return worker `index`'s batch as `[*B, T]`."""
        leaves = {key: value[0] for key, value in self._copied({index: batch}).items()}
        return nest_in_time(leaves, self._nodes, leaves[TRAJ_IDS].shape[-1], self.device)

    def episodes(self, batches: Mapping[int, WorkerBatch], pad_to: int | None) -> TensorDict:
        """Return the whole episodes of these workers as `[episodes, longest]`, taking one from each in turn."""
        pieces = []
        for turn, (index, batch) in enumerate(batches.items()):
            self._learn(index, batch)
            rows, times = cast("tuple[np.ndarray, np.ndarray]", batch.places)
            leaves = batch.leaves | {TRAJ_IDS: batch.leaves[TRAJ_IDS] * self.num_workers + index}
            pieces.append(Frames(leaves, rows * len(batches) + turn, times))
        return padded(pieces, self._forms, self._nodes, pad_to, self.device)

    def state_dict(self, left_out: Sequence[Key]) -> State:
        forms = {key: tuple(form) for key, form in self._forms.items() if key[key[0] == "next" :] not in left_out}
        return {"forms": forms, "nodes": self._nodes}

    def load_state_dict(self, state: State) -> None:
        self._forms, self._nodes = {key: Form(*form) for key, form in state["forms"].items()}, state["nodes"]

    def _copied(self, batches: Mapping[int, WorkerBatch]) -> Leaves:
        for index, batch in batches.items():
            self._learn(index, batch)
        ndim, length = len(self._nodes[()]), batch.leaves[TRAJ_IDS].shape[-1]
        size = len(batches) * length * sum(shape.numel() * dtype.itemsize for shape, dtype in self._forms.values())
        require_memory(size, f"A batch from {len(batches)} workers", self.device)
        leaves: Leaves = {}
        for key, (shape, dtype) in self._forms.items():
            rows = torch.empty(len(batches), *shape[:ndim], length, *shape[ndim:], dtype=dtype, device=self.device)
            for row, batch in zip(rows, batches.values(), strict=True):
                row.copy_(batch.leaves[key]) if key in batch.leaves else row.zero_()
            leaves[key] = rows
        for ids, index in zip(leaves[TRAJ_IDS], batches, strict=True):
            ids.mul_(self.num_workers).add_(index)
        return leaves

    def _learn(self, index: int, batch: WorkerBatch) -> None:
        self._nodes = batch.nodes | self._nodes
        envs = self._nodes[()]
        for key, value in batch.leaves.items():
            shape = envs + value.shape[len(envs) + 1 if batch.places is None else 1 :]
            known = self._forms.setdefault(key, Form(shape, value.dtype))
            if known.shape == shape and "info" in key:  # An info's dtype may have widened in only some workers so far.
                self._forms[key] = Form(shape, wider_dtype(known.dtype, value.dtype))
            elif known != (shape, value.dtype):
                raise ValueError(
                    f"{public_key(key)!r} must be {list(known[0])} {known[1]} in every worker for the whole run, "
                    f"got {list(shape)} {value.dtype} from worker {index}."
                )
