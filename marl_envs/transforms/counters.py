"""Transforms that add up over an episode."""

import operator

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.leaves import Key, public_key, where
from marl_envs.saving import State
from marl_envs.specs import EnvSpecs, Unbounded
from marl_envs.transforms.base import Transform


class RewardSum(Transform):
    """Writes `episode_reward` beside each reward: the entry's return since its last reset.

    An entry's whole return is on its last row, `next.done & ~done`.
    """

    def setup(self, specs: EnvSpecs) -> None:
        self._sums: dict[Key, Tensor] = {}
        self._places: dict[Key, tuple[Key, Key]] = {}
        for key, spec in specs.reward_spec.leaves().items():
            target = (*key[:-1], f"episode_{key[-1]}")
            _claim(specs, target, self)
            specs.observation_spec[target] = Unbounded(spec.shape, spec.dtype)
            self._sums[key], self._places[key] = spec.zero(), (target, specs.level_of(key))
        if not self._sums:
            raise ValueError("RewardSum needs an env with a reward, but reward_spec is empty.")

    def restart(self, masks: dict[Key, Tensor]) -> None:
        for key, total in self._sums.items():
            self._sums[key] = where(masks[self._places[key][1]], total.new_zeros(()), total)

    def on_step(self, td: TensorDictBase) -> None:
        for key, total in self._sums.items():
            self._sums[key] = total + td.get(key)
        self.on_observation(td)

    def on_observation(self, td: TensorDictBase) -> None:
        for key, total in self._sums.items():
            td.set(self._places[key][0], total.clone())

    def state_dict(self) -> State:
        return {"sums": {key: total.detach().clone() for key, total in self._sums.items()}}

    def load_state_dict(self, state: State) -> None:
        self._sums = {key: state["sums"][key].to(total.device, copy=True) for key, total in self._sums.items()}


class StepCounter(Transform):
    """Writes `step_count` (int64 `[*B, 1]`) at the root, and truncates the episode when it reaches `max_steps`."""

    def __init__(self, max_steps: int | None = None) -> None:
        if max_steps is not None and operator.index(max_steps) < 1:
            raise ValueError(f"max_steps must be at least 1, or None for no limit; got {max_steps}.")
        self.max_steps = max_steps

    def setup(self, specs: EnvSpecs) -> None:
        spec = Unbounded((*specs.batch_size, 1), torch.int64, device=specs.device)
        # Under another StepCounter the count is the same, so the two can share the key.
        if specs.observation_spec.get("step_count") != spec:
            _claim(specs, ("step_count",), self)
        specs.observation_spec["step_count"] = spec
        self._count = spec.zero()

    def restart(self, masks: dict[Key, Tensor]) -> None:
        self._count = self._count.masked_fill(masks[()], 0)

    def on_step(self, td: TensorDictBase) -> None:
        self._count = self._count + 1
        if self.max_steps is not None:
            td.set("truncated", td.get("truncated") | (self._count >= self.max_steps))
        self.on_observation(td)

    def on_observation(self, td: TensorDictBase) -> None:
        td.set("step_count", self._count.clone())

    def state_dict(self) -> State:
        return {"count": self._count.clone()}

    def load_state_dict(self, state: State) -> None:
        self._count = state["count"].to(self._count.device, copy=True)

    def __repr__(self) -> str:
        return f"StepCounter({self.max_steps})"


def _claim(specs: EnvSpecs, key: Key, transform: Transform) -> None:
    if key in specs.observation_spec:
        raise ValueError(f"{transform} would overwrite {public_key(key)!r}, which the env already gives.")
