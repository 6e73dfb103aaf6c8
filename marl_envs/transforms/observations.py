"""Transforms that show a policy or a critic more: the past, who it is, and what everyone sees."""

import itertools
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.counts import checked_count
from marl_envs.leaves import Key, public_key
from marl_envs.specs import Binary, Bounded, Categorical, EnvSpecs, Leaf, MultiCategorical, OneHot, Unbounded
from marl_envs.specs.base import compact
from marl_envs.transforms.base import Transform
from marl_envs.transforms.keys import Keys, chosen, declare, listed, observed, without_masks


class FrameStack(Transform):
    """Shows each agent its current observation, after the last `size - 1` that it acted on: `[*B, n, size, ...]`.

    A stack therefore advances once for each move of its agent, and not while it waits or when a teammate respawns. A
    new stack is filled with its first observation, and an absent agent shows zeros.

    Args:
        keys: the groups or keys to stack, if not every `observation`.
        concat: whether to join the frames along the last axis instead, as for a vector or an `[H, W, C]` image.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("pettingzoo:mpe/simple_spread"), me.FrameStack(4))
    >>> env.reset()["agents", "observation"].shape
    torch.Size([3, 4, 18])
    """

    _flat = True

    def __init__(self, size: int, keys: Keys = None, *, concat: bool = False) -> None:
        self.size, self.keys, self.concat = checked_count("size", size, 1), listed(keys), bool(concat)

    def setup(self, specs: EnvSpecs) -> None:
        self._frames: dict[Key, list[Tensor]] = {}
        self._places: dict[Key, tuple[Key, int]] = {}
        for key, spec in chosen(specs, self.keys, observed(specs), without_masks(specs), self).items():
            level = specs.level_of(key)
            self._frames[key], self._places[key] = [spec.zero()] * self.size, (level, len(specs.level_shape(level)))
            specs.observation_spec[key] = self._stacked_spec(spec, len(specs.level_shape(level)))

    def on_step(self, td: TensorDictBase) -> None:
        for key, frames in self._frames.items():
            acted = self._presence.acted[self._places[key][0]]
            older = [self._presence.choose(acted, newer, frame) for frame, newer in itertools.pairwise(frames)]
            self._frames[key] = [*older, frames[-1]]

    def on_observation(self, td: TensorDictBase) -> None:
        for key, (level, axis) in self._places.items():
            newest, begun = td[key], self._presence.begun[level]
            frames = [*(self._presence.choose(begun, frame, newest) for frame in self._frames[key][:-1]), newest]
            self._frames[key] = frames
            td[key] = self._presence.blanked(level, self._joined(frames, axis))

    def _joined(self, frames: list[Tensor], axis: int) -> Tensor:
        return torch.cat(frames, -1) if self.concat and frames[0].ndim > axis else torch.stack(frames, axis)

    def _stacked_spec(self, spec: Leaf, axis: int) -> Leaf:
        shape = self._joined([torch.empty(spec.shape, device="meta")] * self.size, axis).shape
        if isinstance(spec, OneHot) and self.concat:
            return Binary(shape, spec.dtype)
        return _resized(spec, shape, lambda bound, _: self._joined([_lean(bound, axis)] * self.size, axis))


class AgentId(Transform):
    """Adds a one-hot id to each agent's observation, so that agents that share a network can differ.

    The id is appended to the last axis, in the observation's dtype: a vector gains entries, and an `[H, W, C]` image
    gains planes (of 255, if it is uint8 up to 255). A dict observation gains an entry `agent_id`. An absent agent shows
    zeros.

    Args:
        key: write the id under this name in each group (float32 `[*B, n, ids]`), and leave the observation alone.
        across_groups: number all agents in the order of `group_map`, where each group would otherwise start at 0.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("pettingzoo:mpe/simple_spread"), me.AgentId())
    >>> env.reset()["agents", "observation"][1, 18:]
    tensor([0., 1., 0.])
    """

    _flat = True

    def __init__(self, key: str | None = None, *, across_groups: bool = False) -> None:
        if key is not None and not isinstance(key, str):
            raise TypeError(f"key is one name, which is used in every group, such as 'agent_id'; got {key!r}.")
        self.key, self.across_groups = key, bool(across_groups)

    def setup(self, specs: EnvSpecs) -> None:
        sizes = {group: specs.level_shape(group)[-1] for group in specs.groups} or {(): 1}
        self._ids: dict[Key, tuple[Key, Tensor, bool]] = {}
        first, total = 0, sum(sizes.values())
        for group, size in sizes.items():
            width = total if self.across_groups else size
            ids = torch.eye(width, dtype=torch.int64, device=specs.device)[slice(first, first + size) if group else 0]
            first += size if self.across_groups else 0
            key = (*group, self.key or "observation")
            spec = specs.observation_spec.get(key)
            if self.key is None and (spec is None or isinstance(spec, Leaf)):
                self._append(specs, group, ids)
            else:
                key = key if self.key else (*key, "agent_id")
                declare(specs, key, Binary((*specs.level_shape(group), width), torch.float32), self)
                self._ids[key] = (group, ids.float(), False)

    def on_observation(self, td: TensorDictBase) -> None:
        for key, (group, ids, appended) in self._ids.items():
            if appended:
                value = torch.cat([td[key], ids.expand(*td[key].shape[:-1], -1)], -1)
            else:
                value = ids.expand(*self._presence.present[group].shape[:-1], -1).clone()
            td[key] = self._presence.blanked(group, value)

    def _append(self, specs: EnvSpecs, group: Key, ids: Tensor) -> None:
        key, axis = (*group, "observation"), len(specs.level_shape(group))
        spec, width = specs.observation_spec.get(key), ids.shape[-1]
        if not isinstance(spec, Bounded | Unbounded | Binary) or spec.ndim == axis:
            raise ValueError(
                f"AgentId cannot append to {public_key(key)!r}, which is {spec or 'missing'}. "
                "AgentId(key='agent_id') writes the id beside it."
            )
        is_image = isinstance(spec, Bounded) and spec.dtype == torch.uint8 and spec.interval() == (0, 255)
        hot = 255 if is_image and spec.ndim > axis + 1 else 1
        planes = ids.reshape(*ids.shape[:-1], *[1] * (spec.ndim - axis - 1), width)
        self._ids[key] = (group, (hot * planes).to(spec.dtype), True)

        def widened(bound: Tensor, name: str) -> Tensor:
            bound = _lean(bound, axis)
            return torch.cat([bound, bound.new_full((*bound.shape[:-1], width), hot if name == "high" else 0)], -1)

        specs.observation_spec[key] = _resized(spec, torch.Size((*spec.shape[:-1], spec.shape[-1] + width)), widened)


class GlobalState(Transform):
    """Writes a root `state` (`[*B, features]`) for a central critic: every observation, flattened and joined.

    The order is that of `group_map`, and within a group key by key, each agent by agent. Absent agents show zeros.
    The dtype is that of the observations if they share one, and otherwise floating-point.

    Args:
        keys: the groups or keys to join, if not every `observation`.
        replace: whether to do so in a game that has its own `state`. By default the game's is kept.

    >>> import marl_envs as me
    >>> me.TransformedEnv(me.make("pettingzoo:classic/tictactoe"), me.GlobalState()).reset()["state"].shape
    torch.Size([36])
    """

    _flat = True

    def __init__(self, keys: Keys = None, *, replace: bool = False) -> None:
        self.keys, self.replace = listed(keys), bool(replace)

    def setup(self, specs: EnvSpecs) -> None:
        self._parts: dict[Key, Key] = {}
        self._replaced = [key for key in specs.observation_spec.leaves() if key[0] == "state"]
        if self._replaced and not self.replace:
            return
        parts = chosen(specs, self.keys, observed(specs), without_masks(specs), self)
        order = {group: place for place, group in enumerate(specs.groups)}
        levels = {key: specs.level_of(key) for key in parts}
        self._parts = dict(sorted(levels.items(), key=lambda part: order.get(part[1], len(order))))
        dtypes = {spec.dtype for spec in parts.values()}
        wide = torch.float64 if torch.float64 in dtypes else torch.float32
        self._dtype = dtypes.pop() if len(dtypes) == 1 else wide
        size = sum(spec.shape[len(specs.batch_size) :].numel() for spec in parts.values())
        specs.observation_spec["state"] = Unbounded((*specs.batch_size, size), self._dtype)
        self._batch_size = specs.batch_size

    def on_observation(self, td: TensorDictBase) -> None:
        if self._parts:
            shown = (self._presence.blanked(level, td[key]) for key, level in self._parts.items())
            state = torch.cat([part.reshape(*self._batch_size, -1).to(self._dtype) for part in shown], -1)
            for key in self._replaced:
                del td[key]
            td["state",] = state


def _lean(bound: Tensor, axis: int) -> Tensor:
    """Return a bound with its full shape from `axis` on, and with size 1 in any earlier axis that was broadcast."""
    lean = compact(bound)
    return lean.expand(*lean.shape[:axis], *bound.shape[axis:])


def _resized(spec: Leaf, shape: torch.Size, change: Callable[[Tensor, str], Tensor]) -> Leaf:
    """Return a spec of the same kind with another `shape`. `change` reshapes each bound, given with its name."""
    if isinstance(spec, Bounded):
        return Bounded(change(spec.low, "low"), change(spec.high, "high"), shape, spec.dtype, device=spec.device)
    if isinstance(spec, MultiCategorical):
        return MultiCategorical(change(spec.nvec, "nvec").expand(shape), shape, spec.dtype, device=spec.device)
    if isinstance(spec, Categorical | OneHot):
        return type(spec)(spec.n, shape, spec.dtype, device=spec.device)
    return (Binary if isinstance(spec, Binary) else Unbounded)(shape, spec.dtype, device=spec.device)
