"""Generalised advantage estimation for agents that take turns, die, join and respawn."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.learn.sequences import REAL_FRAMES, check_time_is_last, episode_starts

Key = tuple[str, ...]


@torch.no_grad()
def gae(
    batch: TensorDictBase, group: str | Key | None = None, *, gamma: float = 0.99, lmbda: float = 0.95
) -> TensorDictBase:
    """Write the `advantage` and `value_target` of one group, both `[*B, T, n, 1]`, into `batch` and return it.

    `batch` is `[*B, T]` and holds the group's `state_value`, `[*B, T, n, 1]`, both now and under `"next"`. Leave
    `group` out for a single-agent env. A group with no reward takes that of the nearest level above it.

    The estimate bootstraps through a truncation and at the end of the batch, never through a termination, and never
    crosses a reset. `gamma` and `lmbda` apply once for each move of an agent, so rewards that arrive while it waits
    go to its last move in full. `advantage` is 0 where `mask` is False. Where a live agent waits, `value_target` is
    its return from there; where it is already `done`, 0; on a step that a runner `lost`, its own `state_value`.

    >>> from tensordict import TensorDict
    >>> end, value = torch.tensor([[False], [False], [True]]), torch.zeros(3, 1)
    >>> after = {"state_value": value, "reward": torch.ones(3, 1), "done": end, "terminated": end}
    >>> batch = TensorDict({"state_value": value, "next": after}, batch_size=[3])
    >>> gae(batch, gamma=0.5, lmbda=1.0)["advantage"].flatten()
    tensor([1.7500, 1.5000, 1.0000])
    """
    for name, factor in (("gamma", gamma), ("lmbda", lmbda)):
        if not 0 <= factor <= 1:
            raise ValueError(f"{name} must lie between 0 and 1, got {factor}.")
    check_time_is_last(batch)
    key = (group,) if isinstance(group, str) else tuple(group or ())
    rows = _GroupRows(batch, key)
    time = batch.ndim - 1

    ends, terminated = rows.ends()
    # A runner that restarted a worker marks the step that never ran. An env's own flag of that name is a termination.
    lost = rows.spread(batch.get(("next", "lost"), None)).bool() & ends & ~terminated & ~rows.flag("done")
    absent = rows.flag("done") | lost | ~rows.spread(batch.get(REAL_FRAMES, None), default=True)
    moves, moves_next = rows.moves()
    # Where the game itself restarts an entry, the next observation belongs to another life.
    terminated = terminated | (rows.flag("is_init", after=True) & ~ends)
    # A row is cut off from the next one also by the batch's edge, by padding and by a reset that no flag announced.
    starts = rows.spread(episode_starts(batch)) | rows.flag("is_init") | absent
    cut = ends | terminated | absent | starts.roll(-1, time)

    # An agent's clock ticks when its next move comes up. After an end `mask` is False whoever was to move.
    ticks = moves_next | ends
    discount = torch.ones_like(rows.value).masked_fill(ticks, gamma)
    carried = torch.ones_like(rows.value).masked_fill(ticks, lmbda).masked_fill(cut, 0)
    # Filled rather than multiplied, so that a critic's NaN on an observation that does not count stays out.
    bootstrap = (discount * (1 - carried) * rows.next_value).masked_fill(terminated | (carried == 1), 0)
    target = (rows.reward() + bootstrap).masked_fill(absent, 0)

    targets, weights = target.unbind(time), (discount * carried).unbind(time)
    for t in reversed(range(len(targets) - 1)):
        targets[t].addcmul_(weights[t], targets[t + 1])

    batch.set((*key, "advantage"), (target - rows.value).masked_fill(absent | ~moves, 0))
    batch.set((*key, "value_target"), torch.where(lost, rows.value, target))
    return batch


class _GroupRows:
    """Reads what concerns one group from a batch, checked and in the shape of its `state_value`."""

    def __init__(self, batch: TensorDictBase, group: Key) -> None:
        self.batch, self.group = batch, group
        self.levels = [group[:depth] for depth in range(len(group), -1, -1)]
        if group and not isinstance(batch.get(group, None), TensorDictBase):
            nested = [key for key, node in batch.items() if isinstance(node, TensorDictBase) and key != "next"]
            raise KeyError(f"The batch has no group {group}. Its nested keys are {nested}; see env.group_map.")
        advice = "Run the critic on the batch and on batch['next'] first."
        value = self._require((*group, "state_value"), advice)
        entries = tuple(batch.get(group).batch_size if group else batch.batch_size)
        if value.ndim <= len(entries) or value.shape[-1] != 1:
            raise ValueError(f"{(*group, 'state_value')} must have shape {[*entries, 1]}, got {list(value.shape)}.")
        self.value = value.to(torch.promote_types(value.dtype, torch.float32))
        self._require(("next", *group, "state_value"), advice)
        self.next_value = self._read(group, "state_value", after=True).to(self.value.dtype)

    def reward(self) -> Tensor:
        nearest = self._holding("reward", after=True, required=True)[0]
        return self._read(nearest, "reward", after=True).to(self.value.dtype)

    def flag(self, name: str, after: bool = False) -> Tensor:
        """The flag of the nearest level that has it, or False."""
        levels = self._holding(name, after)
        return self._read(levels[0], name, after) if levels else self.spread(None)

    def ends(self) -> tuple[Tensor, Tensor]:
        """Where a step ends an entry, and where it does so by a termination. The nearest level's cause counts."""
        ends = terminated = self.spread(None)
        for level in self._holding("done", after=True, required=True):
            self._require(("next", *level, "terminated"), "Without it a time limit looks like a real end.")
            terminated = torch.where(ends, terminated, self._read(level, "terminated", after=True))
            ends = ends | terminated | self._read(level, "done", after=True)
        return ends, terminated

    def moves(self) -> tuple[Tensor, Tensor]:
        """Who acts on each observation, and on the one after it."""
        if self.batch.get((*self.group, "mask"), None) is None:
            everyone = self.spread(None, default=True)
            return everyone, everyone
        self._require(("next", *self.group, "mask"), "It tells whose turn follows the last frame.")
        return self._read(self.group, "mask", after=False), self._read(self.group, "mask", after=True)

    def spread(self, tensor: Tensor | None, default: bool = False) -> Tensor:
        """Repeat the values of a level above for every entry of the group."""
        if tensor is None:
            return torch.full_like(self.value, default, dtype=torch.bool)
        return tensor.reshape(*tensor.shape, *[1] * (self.value.ndim - tensor.ndim)).expand_as(self.value)

    def _holding(self, name: str, after: bool, required: bool = False) -> list[Key]:
        keys = {level: ("next",) * after + (*level, name) for level in self.levels}
        levels = [level for level, key in keys.items() if self.batch.get(key, None) is not None]
        if required and not levels:
            raise KeyError(f"gae needs one of {list(keys.values())}, and the batch has none of them.")
        return levels

    def _require(self, key: Key, advice: str) -> Tensor:
        if (tensor := self.batch.get(key, None)) is None:
            raise KeyError(f"gae needs {key}, which the batch lacks. {advice}")
        return tensor

    def _read(self, level: Key, name: str, after: bool) -> Tensor:
        node = ("next",) * after + level
        tensor = self.batch.get((*node, name))
        above = self.batch.get(node) if node else self.batch
        entries = self.value.shape[:-1] if level == self.group else above.batch_size
        expected = list(entries) if name == "mask" else [*entries, 1]
        if list(tensor.shape) != expected:
            raise ValueError(
                f"{(*node, name)} must have shape {expected}, got {list(tensor.shape)}, to go with a state_value of "
                f"shape {list(self.value.shape)}. gae takes one value for each agent and broadcasts nothing."
            )
        if name not in ("reward", "state_value") and tensor.dtype != torch.bool:
            raise TypeError(f"{(*node, name)} must be bool, got {tensor.dtype}.")
        return self.spread(tensor)
