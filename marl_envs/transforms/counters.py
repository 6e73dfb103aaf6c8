"""Transforms that add up over an episode."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.counts import checked_count
from marl_envs.episodes.arrays import as_tensor, may_be_set
from marl_envs.leaves import Key, where
from marl_envs.specs import EnvSpecs, Unbounded
from marl_envs.transforms.base import Transform
from marl_envs.transforms.keys import declare

_COUNT, _TRUNCATED = ("step_count",), ("truncated",)


class RewardSum(Transform):
    """Writes `episode_reward` beside each reward: the entry's return since its last reset.

    An entry's whole return is on its last row, `next.done & ~done`, unless the game rewards it after it has ended. In
    that case the return is on the episode's last row.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("gym:CartPole-v1"), me.RewardSum())
    >>> env.rollout(3)["next", "episode_reward"].flatten()
    tensor([1., 2., 3.])
    """

    _flat = True

    def setup(self, specs: EnvSpecs) -> None:
        self._sums: dict[Key, Tensor] = {}
        self._places: dict[Key, tuple[Key, Key]] = {}
        for key, spec in specs.reward_spec.leaves().items():
            target = (*key[:-1], f"episode_{key[-1]}")
            declare(specs, target, Unbounded(spec.shape, spec.dtype), self)
            self._sums[key], self._places[key] = spec.zero(), (target, specs.level_of(key))
        if not self._sums:
            raise ValueError("RewardSum needs an env with a reward, but reward_spec is empty.")

    def restart(self, masks: dict[Key, Tensor]) -> None:
        for key, total in self._sums.items():
            self._sums[key] = where(masks[self._places[key][1]], total.new_zeros(()), total)

    def on_step(self, td: TensorDictBase) -> None:
        for key, total in self._sums.items():
            self._sums[key] = total + td[key]

    def on_observation(self, td: TensorDictBase) -> None:
        for key, total in self._sums.items():
            td[self._places[key][0]] = total.clone()


class StepCounter(Transform):
    """Writes `step_count` (int64 `[*B, 1]`) at the root, and truncates the episode when it reaches `max_steps`.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("gym:CartPole-v1"), me.StepCounter(3))
    >>> env.rollout(100)["next", "truncated"].flatten()
    tensor([False, False,  True])
    """

    _flat = True
    _on_host = ("_count",)

    def __init__(self, max_steps: int | None = None) -> None:
        self.max_steps = None if max_steps is None else checked_count("max_steps", max_steps, 1)

    def setup(self, specs: EnvSpecs) -> None:
        spec = Unbounded((*specs.batch_size, 1), torch.int64, device=specs.device)
        # Under another StepCounter the count is the same, so the two can share the key.
        if specs.observation_spec.get(_COUNT) != spec:
            declare(specs, _COUNT, spec, self)
        self._count = spec.to("cpu").zero()  # On the CPU, comparing it with the limit needs no GPU sync.

    def restart(self, masks: dict[Key, Tensor]) -> None:
        self._count = self._count.masked_fill(
            torch.as_tensor(self._presence.restarting[()], device=self._count.device), 0
        )

    def on_step(self, td: TensorDictBase) -> None:
        self._count = self._count + 1
        if self.max_steps is not None:
            traced = isinstance(self._presence.acted[()], Tensor)
            reached = (self._count if traced else self._count.numpy()) >= self.max_steps
            if may_be_set(reached):
                self._context.raised[_TRUNCATED] = reached
                td[_TRUNCATED] = td[_TRUNCATED] | as_tensor(reached, self._presence.device)

    def on_observation(self, td: TensorDictBase) -> None:
        td[_COUNT] = self._count.to(self._presence.device, non_blocking=True, copy=True)
