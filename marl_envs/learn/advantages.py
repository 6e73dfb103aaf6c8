"""Generalised advantage estimation for agents that take turns, die, join and respawn."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.learn.sequences import REAL_FRAMES, check_time_is_last, episode_starts
from marl_envs.leaves import Key, as_key


@torch.no_grad()
def gae(
    batch: TensorDictBase,
    group: str | Key | None = None,
    *,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    team: str | Key | None = None,
    late_rewards: bool = False,
) -> TensorDictBase:
    """Write the `advantage` and `value_target` of one group into `batch`, and return it.

    `batch` is `[*B, T]` and holds the group's `state_value`, `[*B, T, n, k]`, both now and under `"next"`. `k` is the
    reward's last axis, usually 1, and both results have that shape. Leave `group` out for a single-agent env. A group
    with no reward takes that of the nearest level above it.

    The estimate bootstraps through a truncation and at the end of the batch, never through a termination, and never
    crosses a reset. A NaN in one episode does not reach another. `gamma` and `lmbda` apply once for each move of an
    agent, so rewards that arrive while it waits go to its last move in full. `advantage` is 0 where `mask` is False.
    `value_target` is the return from that row for a live agent that waits, and 0 for an agent that is already `done`.
    On a step that a runner marked `lost`, it equals `state_value`.

    A reward that an agent gets after it has ended is credited to its last move, discounted once a step, if both are in
    `batch`. The critic's values on the rows between are not used. If the agent ended by a truncation, that reward
    replaces the bootstrap.

    Args:
        team: the level to take the reward and the ends from: `()` for the root, or a team that holds the group. An
            agent that dies is then credited with what the team earns afterwards, discounted once a step. It has a
            `value_target` until the team ends, and the critic must train on those rows too.
        late_rewards: does the same with the agent's own reward, and the ends of the level above the group. The
            critic then also accounts for a payout that comes after the end of the batch.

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
    key = as_key(group or ())
    rows = _GroupRows(batch, key)
    if team is None:
        level, reward = key[:-1] if late_rewards else key, rows.reward()
    else:
        level, reward = as_key(team), rows.team_reward(as_key(team))
    time = batch.ndim - 1

    ends, terminated = rows.ends(level)
    absent = left = rows.flag(level, "done")
    if (lost := batch.get(("next", "lost"), None)) is not None:
        # A runner that restarted a worker marks the step that never ran. An env's own `lost` flag is a termination.
        lost = rows.aligned(lost.bool()) & ends & ~terminated & ~absent
        absent = absent | lost
    if (real := batch.get(REAL_FRAMES, None)) is not None:
        real = rows.aligned(real.unsqueeze(-1))
        absent, left = absent | ~real, left & real
    moves, moves_next = rows.moves()
    # If the game itself revives an agent, the next observation starts a new life, so this one has terminated.
    restarts = rows.flag(level, "is_init", after=True)
    terminated = terminated | (restarts & ~ends)
    # The recursion also stops at the end of the batch, at padding, and at a reset that had no done flag.
    starts = rows.aligned(episode_starts(batch).unsqueeze(-1)) | rows.flag(level, "is_init")
    cut = ends | terminated | absent | (starts | absent).roll(-1, time)

    # `ticks` marks where the discount applies: when the agent moves next, at an episode's end (where `mask` is
    # always False), and on every step after the agent has ended.
    ticks = moves_next | ends | rows.flag(key, "done", after=True)
    one, ticked = rows.value.new_ones(()), ticks.view(torch.uint8).to(rows.value.dtype)
    discount = one.lerp(one * gamma, ticked)
    carried = _keep_(one.lerp(one * lmbda, ticked), ~cut)
    # The next value is read only where it has weight, so that a NaN from the critic elsewhere does no harm.
    bootstraps = ~terminated & (cut | ticks if lmbda < 1 else cut)
    counted = ~absent
    # A reward that is shared with a level above is not paid to those who have left.
    is_own = team is None and level == key and batch.get(("next", *key, "reward"), None) is not None
    if any_late := is_own and _may_be_set(left) and _may_be_set(left & reward.bool()):
        left = left & ~restarts
        paid_late = left & (reward.abs() > 0)  # A NaN on a dead agent's row is not a reward.
        awaits = _leads_to(paid_late, left & ~starts, time)
        carried, bootstraps = torch.where(awaits, one, carried), bootstraps & counted & ~awaits
        counted = counted | paid_late
    bootstrap = _keep_((1 - carried).mul_(discount) * rows.next_value, bootstraps)
    target = _discounted_sums(_keep_(bootstrap.add_(reward), counted), carried.mul_(discount), time)
    if any_late:
        _keep_(target, ~absent)

    batch.set((*key, "advantage"), _keep_(target - rows.value, moves & ~absent))
    batch.set((*key, "value_target"), target if lost is None else torch.where(lost, rows.value, target))
    return batch


def _may_be_set(mask: Tensor) -> bool:
    """Say whether any of `mask` may be True. On a GPU the answer is always True, since reading it needs a sync."""
    return not mask.is_cpu or bool(mask.numpy().any())


def _leads_to(goals: Tensor, linked: Tensor, dim: int) -> Tensor:
    """Mark the rows from which a later one of the `goals` is reached along `dim`, through `linked` rows alone.

    A row is linked if it carries on from the row before it, so the first never is.
    """
    linked = linked.roll(-1, dim)
    arrives = linked & goals.roll(-1, dim)
    steps = torch.arange(goals.shape[dim], device=goals.device).view(-1, *[1] * (goals.ndim - dim - 1))
    stops = torch.where(arrives | ~linked, steps, len(steps))
    return arrives.gather(dim, stops.flip(dim).cummin(dim).values.flip(dim))


def _keep_(values: Tensor, mask: Tensor) -> Tensor:
    """Zero `values` in place where `mask` is False, NaN included.

    Multiplying the bits as integers does that several times faster on a CPU than `masked_fill_`.
    """
    values.view(torch.int64 if values.dtype == torch.float64 else torch.int32).mul_(mask.view(torch.uint8))
    return values


def _discounted_sums(terms: Tensor, weights: Tensor, dim: int) -> Tensor:
    """Solve `x[t] = terms[t] + weights[t] * x[t + 1]` along `dim`. Nothing passes a weight of 0, not even a NaN."""
    sums, weights = (part.movedim(dim, 0).contiguous() for part in (terms, weights))
    _scan(sums, weights)
    return sums.movedim(0, dim).contiguous()


def _scan(sums: Tensor, weights: Tensor) -> None:
    """Merge each even step with the next, solve that problem of half the length, and fill in the odd steps.

    It works in place, with linear work and a logarithmic number of operations.
    """
    if sums.shape[0] < 2:
        return
    even, odd = weights[:-1:2], weights[1:-1:2]
    sums[:-1:2].add_(_keep_(even * sums[1::2], even.bool()))
    even.mul_(weights[1::2])
    _scan(sums[::2], weights[::2])
    sums[1:-1:2].add_(_keep_(odd * sums[2::2], odd.bool()))


class _GroupRows:
    """Reads one group's tensors from a batch, checked and shaped to broadcast against its `state_value`."""

    def __init__(self, batch: TensorDictBase, group: Key) -> None:
        self.batch, self.group = batch, group
        if group and not isinstance(batch.get(group, None), TensorDictBase):
            nested = [key for key, node in batch.items() if isinstance(node, TensorDictBase) and key != "next"]
            raise KeyError(f"The batch has no group {group}. Its nested keys are {nested}; see env.group_map.")
        advice = "Run the critic on the batch and on batch['next'] first."
        value = self._require((*group, "state_value"), advice)
        entries = tuple(batch.get(group).batch_size if group else batch.batch_size)
        if value.ndim <= len(entries):
            raise ValueError(f"{(*group, 'state_value')} must have shape {[*entries, 1]}, got {list(value.shape)}.")
        self.value = value.to(torch.promote_types(value.dtype, torch.float32))
        self._require(("next", *group, "state_value"), advice)
        self.next_value = self._read(group, "state_value", after=True).to(self.value.dtype)
        self._false = value.new_zeros((), dtype=torch.bool)

    def reward(self) -> Tensor:
        """Return the reward of the group, or of the nearest level above it that has one."""
        nearest = self._holding(self.group, "reward", after=True, required=True)[0]
        return self._read(nearest, "reward", after=True).to(self.value.dtype)

    def team_reward(self, team: Key) -> Tensor:
        if self.group[: len(team)] != team:
            above = [self.group[:depth] for depth in range(len(self.group))]
            raise KeyError(f"team={team} does not hold the group {self.group}. The levels above it are {above}.")
        self._require(("next", *team, "reward"), "TeamReward writes the sum of the agents' rewards there.")
        return self._read(team, "reward", after=True).to(self.value.dtype)

    def flag(self, level: Key, name: str, after: bool = False) -> Tensor:
        """Return the flag of `level` or of the nearest level above it that has one, or else False."""
        levels = self._holding(level, name, after)
        return self._read(levels[0], name, after) if levels else self._false

    def ends(self, level: Key) -> tuple[Tensor, Tensor]:
        """Return where a step ends an entry, and where it does so by a termination. The nearest cause counts."""
        flags = []
        for above in self._holding(level, "done", after=True, required=True):
            self._require(("next", *above, "terminated"), "Without it a time limit looks like a real end.")
            cause = self._read(above, "terminated", after=True)
            flags.append((cause | self._read(above, "done", after=True), cause))
        ends, terminated = flags[0]
        for done, cause in flags[1:]:
            ends, terminated = ends | done, terminated | (cause & ~ends)
        return ends, terminated

    def moves(self) -> tuple[Tensor, Tensor]:
        """Return who acts on each observation, and on the one after it."""
        if self.batch.get((*self.group, "mask"), None) is None:
            everyone = torch.ones_like(self.value[..., :1], dtype=torch.bool)
            return everyone & ~self.flag(self.group, "done"), everyone
        self._require(("next", *self.group, "mask"), "It tells whose turn follows the last frame.")
        return self._read(self.group, "mask", after=False), self._read(self.group, "mask", after=True)

    def aligned(self, tensor: Tensor) -> Tensor:
        """Give `[*level, k]` an axis of size 1 for each that the group adds to that level."""
        return tensor.reshape(*tensor.shape[:-1], *[1] * (self.value.ndim - tensor.ndim), tensor.shape[-1])

    def _holding(self, level: Key, name: str, after: bool, required: bool = False) -> list[Key]:
        """List those of `level` and the levels above it that have `name`, nearest first."""
        keys = {level[:depth]: ("next",) * after + (*level[:depth], name) for depth in range(len(level), -1, -1)}
        levels = [above for above, key in keys.items() if self.batch.get(key, None) is not None]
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
        is_flag = name not in ("reward", "state_value")
        expected = list(entries) if name == "mask" else [*entries, 1 if is_flag else self.value.shape[-1]]
        if list(tensor.shape) != expected:
            raise ValueError(
                f"{(*node, name)} must have shape {expected}, got {list(tensor.shape)}, to go with a state_value of "
                f"shape {list(self.value.shape)}. gae takes one value for each agent and each component of the "
                "reward, and broadcasts nothing."
            )
        if is_flag and tensor.dtype != torch.bool:
            raise TypeError(f"{(*node, name)} must be bool, got {tensor.dtype}.")
        return self.aligned(tensor.unsqueeze(-1) if name == "mask" else tensor)
