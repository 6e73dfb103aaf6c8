"""The transform that gives a team one reward."""

from functools import reduce
from typing import Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.leaves import Key, NestedKey, as_key, public_key
from marl_envs.specs import EnvSpecs, Unbounded
from marl_envs.transforms.base import Transform


class TeamReward(Transform):
    """Writes the sum or the mean of a team's agents' rewards as that team's `reward`, `[*B, k]`.

    The agents keep their own rewards. All groups of the team count, and so does a reward to an agent that has already
    ended. If the game rewards only the team, that reward is left as it is.

    Args:
        team: the root by default, or the key of a team.
        reduction: "mean" divides by the number of agents that were in the game on that step, or were paid on it.
        existing: what to do if the game pays both the team and its agents: "add" to the team's reward, or "replace" it.

    >>> import marl_envs as me
    >>> steps = me.TransformedEnv(me.make("pettingzoo:mpe/simple_spread"), me.TeamReward()).rollout(3)
    >>> steps["next", "reward"].equal(steps["next", "agents", "reward"].sum(-2))
    True
    """

    _flat = True

    def __init__(
        self,
        team: NestedKey = (),
        reduction: Literal["sum", "mean"] = "sum",
        *,
        existing: Literal["add", "replace"] | None = None,
    ) -> None:
        if reduction not in ("sum", "mean"):
            raise ValueError(f"reduction must be 'sum' or 'mean', got {reduction!r}.")
        if existing not in (None, "add", "replace"):
            raise ValueError(f"existing must be 'add', 'replace' or None, got {existing!r}.")
        self.team, self.reduction, self.existing = public_key(as_key(team)), reduction, existing

    def setup(self, specs: EnvSpecs) -> None:
        team, rewards = as_key(self.team), specs.reward_spec.leaves()
        teams = [key for key in specs.levels if key not in specs.groups]
        if team not in teams:
            raise ValueError(
                f"TeamReward got team={self.team!r}, which is {'a group' if team in specs.groups else 'unknown'}. "
                f"The teams are {[*map(public_key, teams)]}, where () is the root."
            )
        self._ndim = len(specs.level_shape(team))
        self._parts = _parts_of_rewards(specs, team)
        if not self._parts and not any(key[: len(team) + 1] == (*team, "reward") for key in rewards):
            raise ValueError(f"TeamReward finds no 'reward' in team={self.team!r}, among {[*rewards]}.")
        self._added = [key for key in self._parts if key in rewards and self.existing == "add"]
        for target, parts in self._parts.items():
            if target in rewards and self.existing is None:
                raise ValueError(
                    f"The env pays {public_key(target)!r} already, beside its agents' rewards. Give TeamReward "
                    "existing='add' to add theirs to it, or existing='replace'."
                )
            summed = [*parts, *[target] * (target in self._added)]
            sizes = {key: list(rewards[key].shape[len(specs.level_shape(specs.level_of(key))) :]) for key in summed}
            size, dtype = sizes[summed[0]], torch.float32
            if any(other != size for other in sizes.values()):
                raise ValueError(f"TeamReward cannot add up rewards of different sizes: {sizes}.")
            for key in summed:
                dtype = torch.promote_types(dtype, rewards[key].dtype)
            specs.reward_spec[target] = Unbounded((*specs.level_shape(team), *size), dtype, device=specs.device)

    def on_step(self, td: TensorDictBase) -> None:
        for target, parts in self._parts.items():
            dtype = torch.float64 if any(td[key].dtype == torch.float64 for key in parts) else torch.float32
            total = reduce(torch.add, (self._over_agents(td[key].to(dtype), level) for key, level in parts.items()))
            if self.reduction == "mean":
                count = reduce(torch.add, (self._count(td[key], level) for key, level in parts.items())).clamp(min=1)
                total = total / count.reshape(*count.shape[:-1], *[1] * (total.ndim - self._ndim))
            td[target] = total + td[target] if target in self._added else total

    def _over_agents(self, value: Tensor, level: Key) -> Tensor:
        """Sum `[*level, ...]` to `[*team, ...]`."""
        axes = list(range(self._ndim, len(self._presence.levels[level].shape) - 1))
        return value.sum(axes) if axes else value

    def _count(self, reward: Tensor, level: Key) -> Tensor:
        """Count, in `[*team, 1]`, those of a level who were in the game or were paid."""
        present = self.present(level)
        paid = (reward != 0).flatten(present.ndim - 1).any(-1, keepdim=True)
        return self._over_agents((present | paid).long(), level)


def _parts_of_rewards(specs: EnvSpecs, team: Key) -> dict[Key, dict[Key, Key]]:
    """Return, for each reward to write at `team`, the rewards below it that add up to it, with their levels.

    A smaller team's reward counts only if its agents have none, as it may be their sum.
    """
    parts: dict[Key, dict[Key, Key]] = {}
    for key in specs.reward_spec.leaves():
        level = specs.level_of(key)
        if _is_below(level, team) and key[len(level)] == "reward":
            parts.setdefault((*team, *key[len(level) :]), {})[key] = level
    return {
        target: {key: level for key, level in found.items() if not any(_is_below(low, level) for low in found.values())}
        for target, found in parts.items()
    }


def _is_below(level: Key, above: Key) -> bool:
    return len(level) > len(above) and level[: len(above)] == above
