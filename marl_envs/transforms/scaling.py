"""Transforms that bring observations and rewards to a scale that networks learn from."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs.checks import Check
from marl_envs.episodes.arrays import as_tensor, may_be_set, surely_full
from marl_envs.leaves import Key, NestedKey, as_key, public_key, where, widened
from marl_envs.moments import Moments, Share, measured, merged, pooled
from marl_envs.saving import State
from marl_envs.specs import Bounded, EnvSpecs, Leaf, Unbounded
from marl_envs.transforms.base import Transform
from marl_envs.transforms.keys import Keys, chosen, listed, observed, without_masks

Statistics = Mapping[Any, Mapping[str, Any]]

_EPSILON = 1e-8


class RunningNorm(Transform):
    """Keeps a mean and a variance for each feature of some keys, over the entries that are present."""

    _unshared: dict[Key, Moments] | None = None
    """What this copy has counted since the copies last merged their statistics; None if they never have."""

    def __init__(
        self,
        keys: Keys = None,
        *,
        clip: float | None = 10.0,
        per_env: bool = False,
        frozen: bool = False,
        statistics: Statistics | Sequence[Statistics] | None = None,
    ) -> None:
        if clip is not None and not clip > 0:
            raise ValueError(f"clip must be above 0, or None for no clipping; got {clip}.")
        self.keys, self.clip = listed(keys), None if clip is None else float(clip)
        self.per_env, self.frozen = bool(per_env), bool(frozen)
        self._initial = statistics
        self._moments: dict[Key, Moments] = {}

    def statistics(self) -> dict[NestedKey, Moments]:
        """Return each key's `count`, `mean` and `var`, on the CPU. They fit an env of any batch size."""
        if not self._moments:
            raise RuntimeError(f"This {type(self).__name__} serves no env yet. Put it in a TransformedEnv first.")
        return {public_key(key): self._shaped(key, _in_all(moments)) for key, moments in self._moments.items()}

    def load_statistics(self, statistics: Statistics | Sequence[Statistics]) -> None:
        """Load the `statistics()` of another transform, or pool those of a list. They apply from the next step."""
        parts = [statistics] if isinstance(statistics, Mapping) else list(statistics)
        if not parts or not all(isinstance(part, Mapping) for part in parts):
            raise TypeError(f"Expected what statistics() returns, or a list of that; got {type(statistics).__name__}.")
        read = [self._read(part) for part in parts]
        for key, old in self._moments.items():
            new = pooled([part[key] for part in read])
            self._moments[key] = _like(new, old)
        self._informed = any(moments["count"] > 0 for part in read for moments in part.values())
        self._unshared = {key: _empty(moments) for key, moments in self._moments.items()}

    def shares(self) -> dict[Key, Share]:
        """Return this copy's running statistics, and the part of them that it has not yet shared with other copies."""
        unshared = self._moments if self._unshared is None else self._unshared
        return {key: Share(_in_all(moments), _in_all(unshared[key])) for key, moments in self._moments.items()}

    def take_shared(self, totals: Mapping[Key, Moments]) -> None:
        """Continue from the merged statistics of all copies, unless `totals` is empty."""
        if totals:
            self.load_statistics({key: self._shaped(key, own) for key, own in totals.items()})

    def _load_settings(self, states: list[State], envs: int) -> None:
        """Take the settings of the first state, and the statistics of all, with each sample counted once."""
        super()._load_settings([{name: value for name, value in states[0].items() if name[0] != "_"}], envs)
        first, *rest = states
        unshared = [own["_moments"] if own["per_env"] else own.get("_unshared") or own["_moments"] for own in rest]
        parts = [first["_moments"], *([] if first["frozen"] else unshared)]
        self.take_shared({key: pooled([_in_all(part[key]) for part in parts]) for key in parts[0]})

    def _shaped(self, key: Key, moments: Moments) -> Moments:
        """Return a copy of one pool's moments, in the shape of the features of `key`."""
        mean, var = (part.reshape(self._features.get(key, -1)).clone() for part in (moments["mean"], moments["var"]))
        return Moments(count=moments["count"].reshape(()).clone(), mean=mean, var=var)

    def _start(self, specs: EnvSpecs, tracked: dict[Key, Leaf]) -> None:
        """Start the statistics of the `tracked` keys at mean 0 and variance 1, with no weight."""
        self._levels = {key: specs.level_of(key) for key in tracked}
        self._features = {key: spec.shape[len(specs.level_shape(self._levels[key])) :] for key, spec in tracked.items()}
        self._pools = specs.batch_size.numel() if self.per_env else 1
        self._moments = {}
        for key, shape in self._features.items():
            mean = widened(torch.zeros(self._pools, 1, shape.numel(), device=specs.device))
            self._moments[key] = Moments(count=mean.new_zeros(self._pools, 1, 1), mean=mean, var=mean + 1)
        self._informed = False
        if self._initial is not None:
            self.load_statistics(self._initial)
        self._initial = None

    def _read(self, statistics: Statistics) -> dict[Key, Moments]:
        given = {as_key(key): value for key, value in statistics.items()}
        if given.keys() != self._moments.keys():
            raise ValueError(
                f"These statistics are of {[*map(public_key, given)]}, but this {type(self).__name__} works on "
                f"{[*map(public_key, self._moments)]}."
            )
        read = {}
        for key, shape in self._features.items():
            count, mean, var = (
                torch.as_tensor(given[key][name], dtype=torch.float64, device="cpu")
                for name in ("count", "mean", "var")
            )
            if count.ndim or mean.shape != shape or var.shape != shape:
                raise ValueError(
                    f"The statistics of {public_key(key)!r} need one count, and a mean and var of shape {list(shape)}; "
                    f"got {list(count.shape)}, {list(mean.shape)} and {list(var.shape)}."
                )
            if not bool(count >= 0 and (mean + var + count).isfinite().all() and (var >= 0).all()):
                raise ValueError(
                    f"The statistics of {public_key(key)!r} must be finite, with no negative count or var."
                )
            read[key] = Moments(count=count, mean=mean.flatten(), var=var.flatten())
        return read

    def _rows(self, key: Key, value: Tensor) -> Tensor:
        """Return `value` as `[pools, N, features]`, in a floating-point type that holds it exactly."""
        single = value.dtype == torch.float32 or value.dtype.itemsize <= 2
        rows = value.reshape(self._pools, -1, self._features[key].numel())
        return rows.float() if single else widened(rows)

    def _take_in(self, key: Key, rows: Tensor) -> Moments:
        """Update the statistics of `key` with the new ones among `rows`, unless they are frozen, and return them."""
        if self.frozen and not self._informed:
            raise RuntimeError(
                f"This {type(self).__name__} is frozen but has no statistics. Pass those of the training env as "
                "`statistics=`, or call load_statistics()."
            )
        fresh = self._presence.fresh[self._levels[key]]
        if self.learning and not self.frozen and may_be_set(fresh):
            counted = None if surely_full(fresh) else as_tensor(fresh.reshape(self._pools, -1, 1), rows.device)
            batch = measured(rows.detach(), counted)
            if not rows.is_cpu or isinstance(fresh, Tensor):  # Defer the check, so that it needs no GPU sync.
                invalid = ~batch["var"].sum().isfinite()
                self._context.pending.add(Check(invalid, lambda _: self._not_finite(key)))
                batch = _mapped(batch, lambda part: part.masked_fill(invalid, 0))
            elif not math.isfinite(batch["var"].sum()):
                raise self._not_finite(key)
            self._moments[key], self._informed = merged(self._moments[key], batch), True
            if self._unshared is not None:
                self._unshared[key] = merged(self._unshared[key], batch)
        return self._moments[key]

    def _not_finite(self, key: Key) -> Exception:
        return ValueError(
            f"{public_key(key)!r} is NaN, infinite or too large to square, which would corrupt the statistics of "
            f"{type(self).__name__} permanently. They are unchanged. Fix the value in an earlier transform."
        )

    def _standardised(self, rows: Tensor, moments: Moments) -> Tensor:
        scaled = rows / (moments["var"] + _EPSILON).sqrt().to(rows.dtype)
        return scaled if self.clip is None else scaled.clamp(-self.clip, self.clip)

    def _scaled_spec(self, spec: Leaf) -> Leaf:
        dtype = torch.float64 if spec.dtype == torch.float64 else torch.float32
        if self.clip is None:
            return Unbounded(spec.shape, dtype)
        return Bounded(-self.clip, self.clip, spec.shape, dtype)


class ObservationNorm(RunningNorm):
    """Shifts and scales each feature of the observations and the `state` by its running mean and standard deviation.

    The agents of a group share their statistics. Each observation counts once; an absent agent does not count, and
    shows zeros. Integers come out as float32, and discrete specs are left alone.

    Args:
        keys: the groups or keys to normalise, if not all of them.
        clip: the bound on the result, or None.
        per_env: whether each env of the batch has statistics of its own.
        frozen: whether the statistics stay as they are. It is an attribute, and can be set at any time.
        statistics: what to start from: the `statistics()` of another, or a list of them to pool.

    >>> import marl_envs as me
    >>> norm = me.ObservationNorm()
    >>> _ = me.TransformedEnv(me.make("pettingzoo:mpe/simple_spread", num_envs=2), norm).rollout(4)
    >>> norm.statistics()["agents", "observation"]["count"].item()  # 2 envs, 3 agents, 5 observations
    30.0
    >>> for_evaluation = me.ObservationNorm(statistics=norm.statistics(), frozen=True)
    """

    _flat = True

    def setup(self, specs: EnvSpecs) -> None:
        allowed: dict[Key, Leaf] = {
            key: spec for key, spec in without_masks(specs).items() if isinstance(spec, Bounded | Unbounded)
        }
        usual = {key: spec for key, spec in observed(specs, ("observation", "state")).items() if key in allowed}
        tracked = chosen(specs, self.keys, usual, allowed, self)
        self._start(specs, tracked)
        for key, spec in tracked.items():
            specs.observation_spec[key] = self._scaled_spec(spec)

    def on_observation(self, td: TensorDictBase) -> None:
        for key, level in self._levels.items():
            value = td[key]
            rows = self._rows(key, value)
            moments = self._take_in(key, rows)
            scaled = self._standardised(rows - moments["mean"].to(rows.dtype), moments).reshape(value.shape)
            td[key] = self._presence.blanked(level, scaled if value.dtype == torch.float64 else scaled.float())


class RewardNorm(RunningNorm):
    """Divides rewards by the running standard deviation of the discounted return, as PPO's reward scaling does.

    The mean is not subtracted, as that would change what the best policy is. A return is discounted by `gamma` once for
    each move of its agent. The other arguments are those of `ObservationNorm`.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("gym:CartPole-v1"), me.RewardNorm(gamma=1.0))
    >>> env.rollout(2)["next", "reward"][-1]  # The returns so far are 1 and 2.
    tensor([2.])
    """

    _flat = True

    def __init__(
        self,
        gamma: float = 0.99,
        keys: Keys = None,
        *,
        clip: float | None = 10.0,
        per_env: bool = False,
        frozen: bool = False,
        statistics: Statistics | Sequence[Statistics] | None = None,
    ) -> None:
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be from 0 to 1, got {gamma}.")
        super().__init__(keys, clip=clip, per_env=per_env, frozen=frozen, statistics=statistics)
        self.gamma = float(gamma)

    def setup(self, specs: EnvSpecs) -> None:
        tracked = _rewards(specs, self.keys, self)
        self._start(specs, tracked)
        self._returns = {key: spec.zero() for key, spec in tracked.items()}
        for key, spec in tracked.items():
            specs.reward_spec[key] = self._scaled_spec(spec)

    def restart(self, masks: dict[Key, Tensor]) -> None:
        for key, total in self._returns.items():
            self._returns[key] = where(masks[self._levels[key]], total.new_zeros(()), total)

    def on_step(self, td: TensorDictBase) -> None:
        for key, level in self._levels.items():
            reward, total = td[key], self._returns[key]
            total = self._presence.choose(self._presence.acted[level], self.gamma * total, total) + reward.detach()
            self._returns[key] = total
            moments = self._take_in(key, self._rows(key, total))
            td[key] = self._standardised(self._rows(key, reward), moments).reshape(reward.shape)


class RewardScale(Transform):
    """Multiplies rewards by `scale`: all of them, or those of the groups or keys in `keys`.

    >>> import marl_envs as me
    >>> me.TransformedEnv(me.make("gym:CartPole-v1"), me.RewardScale(0.25)).rollout(1)["next", "reward"]
    tensor([[0.2500]])
    """

    _flat = True

    def __init__(self, scale: float, keys: Keys = None) -> None:
        if not math.isfinite(scale):
            raise ValueError(f"scale must be finite, got {scale}.")
        self.scale, self.keys = float(scale), listed(keys)

    def setup(self, specs: EnvSpecs) -> None:
        rewards = _rewards(specs, self.keys, self)
        self._scaled = list(rewards)
        for key, spec in rewards.items():
            specs.reward_spec[key] = Unbounded(spec.shape, spec.dtype)  # `scale` may change during a run.

    def on_step(self, td: TensorDictBase) -> None:
        for key in self._scaled:
            td[key] = td[key] * self.scale


def _mapped(moments: Moments, change: Callable[[Tensor], Tensor]) -> Moments:
    return Moments(count=change(moments["count"]), mean=change(moments["mean"]), var=change(moments["var"]))


def _like(moments: Moments, like: Moments) -> Moments:
    """Return a copy of `moments` with the shape, dtype and device of `like`."""
    placed = _empty(like)
    for name in ("count", "mean", "var"):
        placed[name].copy_(moments[name].to(like[name].dtype), non_blocking=True)
    return placed


def _empty(like: Moments) -> Moments:
    return _mapped(like, torch.zeros_like)


def _in_all(moments: Moments) -> Moments:
    """Return the moments of all pools together, on the CPU."""
    moments = _mapped(moments, lambda part: part.cpu().double())
    return pooled([_mapped(moments, operator.itemgetter(index)) for index in range(len(moments["count"]))])


def _rewards(specs: EnvSpecs, keys: list[NestedKey] | None, user: Transform) -> dict[Key, Leaf]:
    every = specs.reward_spec.leaves()
    rewards = chosen(specs, keys, every, every, user)
    for key, spec in rewards.items():
        if spec.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{type(user).__name__} needs float32 rewards, but {public_key(key)!r} is {spec.dtype}.")
    return rewards
