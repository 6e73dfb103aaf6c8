"""Turning what workers deliver into batches that belong to the caller."""

from collections.abc import Mapping, Sequence

import torch
from tensordict import TensorDict

from marl_envs.collectors.station import Parcel
from marl_envs.collectors.tape import Form
from marl_envs.envs.rollout import nest_in_time
from marl_envs.leaves import Key, Leaves, Nodes, public_key
from marl_envs.memory import require_memory
from marl_envs.saving import State

_IDS = ("collector", "traj_ids")


class Assembly:
    """Copies parcels into new tensors. A key that any worker has delivered is in every later batch."""

    def __init__(self, num_workers: int, device: torch.device) -> None:
        self.num_workers, self.device = num_workers, device
        self._forms: dict[Key, Form] = {}
        """The shape and dtype of each key in one step of one worker."""
        self._nodes: Nodes = {}

    def stacked(self, parcels: Sequence[Parcel]) -> TensorDict:
        """Return a parcel from each worker as `[workers, *B, T]`."""
        leaves = self._copied(dict(enumerate(parcels)))
        nodes = {key: torch.Size((len(parcels), *size)) for key, size in self._nodes.items()}
        return nest_in_time(leaves, nodes, leaves[_IDS].shape[-1], self.device)

    def alone(self, index: int, parcel: Parcel) -> TensorDict:
        """Return worker `index`'s parcel as `[*B, T]`."""
        leaves = {key: value[0] for key, value in self._copied({index: parcel}).items()}
        return nest_in_time(leaves, self._nodes, leaves[_IDS].shape[-1], self.device)

    def state_dict(self) -> State:
        return {"forms": self._forms, "nodes": self._nodes}

    def load_state_dict(self, state: State) -> None:
        self._forms, self._nodes = state["forms"], state["nodes"]

    def _copied(self, parcels: Mapping[int, Parcel]) -> Leaves:
        for index, parcel in parcels.items():
            self._learn(index, parcel)
        ndim, length = len(self._nodes[()]), parcel.leaves[_IDS].shape[-1]
        size = len(parcels) * length * sum(shape.numel() * dtype.itemsize for shape, dtype in self._forms.values())
        require_memory(size, f"A batch from {len(parcels)} workers", self.device)
        leaves: Leaves = {}
        for key, (shape, dtype) in self._forms.items():
            rows = torch.empty(len(parcels), *shape[:ndim], length, *shape[ndim:], dtype=dtype, device=self.device)
            for row, parcel in zip(rows, parcels.values(), strict=True):
                row.copy_(parcel.leaves[key]) if key in parcel.leaves else row.zero_()
            leaves[key] = rows
        for ids, index in zip(leaves[_IDS], parcels, strict=True):
            ids.mul_(self.num_workers).add_(index)
        return leaves

    def _learn(self, index: int, parcel: Parcel) -> None:
        self._nodes = parcel.nodes | self._nodes
        ndim = len(self._nodes[()])
        for key, value in parcel.leaves.items():
            shape = value.shape[:ndim] + value.shape[ndim + 1 :]
            if (known := self._forms.setdefault(key, (shape, value.dtype))) != (shape, value.dtype):
                raise ValueError(
                    f"{public_key(key)!r} must be {list(known[0])} {known[1]} in every worker for the whole run, "
                    f"got {list(shape)} {value.dtype} from worker {index}."
                )
