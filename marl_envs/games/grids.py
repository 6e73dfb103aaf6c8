"""What the games on a grid share: options that are checked as they change, one group of agents, and random draws."""

from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from marl_envs.games.game import Game, World
from marl_envs.specs import Binary, Categorical, Composite, Spec, Unbounded


@dataclass
class Options:
    """A game's options, under the original's names. `__post_init__` checks them, and stores them in a plain form.

    Those in `settable` may change during a run, and a new value is checked in the same way.
    """

    settable: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            if name not in self.settable:
                raise ValueError(f"{name} is fixed once the game is built. These can be set: {list(self.settable)}.")
            changed = replace(self, **{name: value})
            self._check_change(changed)
            value = getattr(changed, name)
        super().__setattr__(name, value)

    def _check_change(self, changed: Any) -> None:
        """Raise if a game that was built with these options cannot go on with the `changed` ones."""

    def _store(self, **values: Any) -> None:
        vars(self).update(values)

    def _store_switches(self, *names: str) -> None:
        self._store(**{name: checked_switch(name, getattr(self, name)) for name in names})

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> dict[str, Any]:
        """Remove the keywords that are fields of this class from `keywords`, and return them."""
        return {field.name: keywords.pop(field.name) for field in fields(cls) if field.name in keywords}


Scenario = TypeVar("Scenario", bound=Options)


class GridGame(Game[World], Generic[World, Scenario]):
    """A game whose agents are all in the group "agents", choose among a few actions, and play to the end.

    Args:
        scenario: the options. `set_attr` looks for a name there.
        state: False leaves out the root's `state`.
        use_action_mask: False leaves out the mask of legal actions, where the game has one.
        render_mode: None or `"rgb_array"`. The game can draw itself either way.
    """

    def __init__(
        self,
        name: str,
        scenario: Scenario,
        num_envs: int,
        seed: int | None,
        *,
        state: bool = True,
        use_action_mask: bool = True,
        render_mode: str | None = None,
        **shared: Any,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array' in a torch game, got {render_mode!r}.")
        self.scenario = scenario
        self._has_state = checked_switch("state", state)
        self._has_mask = checked_switch("use_action_mask", use_action_mask)
        options = {field.name: getattr(scenario, field.name) for field in fields(scenario)}
        options |= {"state": self._has_state, "use_action_mask": self._has_mask}
        super().__init__(name, options, num_envs, seed, **shared)

    def _set_up(self, agents: int, actions: int) -> None:
        """Make a first world, without using up the seed, and set the specs from what it shows."""
        seeded = self.rng.get_state()
        self.world = self._start()
        self.rng.set_state(seeded)
        envs, shape = self.batch_size, (*self.batch_size, agents)

        def with_group(leaves: dict[Any, Spec]) -> Composite:
            return Composite({"agents": Composite(shape=shape)}, shape=envs).update(leaves)

        kinds = {torch.float32: Unbounded, torch.bool: Binary}
        self.group_map = {"agents": [f"agent_{index}" for index in range(agents)]}
        self.observation_spec = with_group({key: kinds[x.dtype](x.shape) for key, x in self._observe().items()})
        self.action_spec = with_group({("agents", "action"): Categorical(actions, shape)})
        self.reward_spec = with_group({("agents", "reward"): Unbounded((*shape, 1))})
        self.done_spec = with_group({flag: Binary((*envs, 1)) for flag in ("terminated", "truncated")})

    def _constant(self, values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    def _uniform(self, count: int) -> Tensor:
        """Draw `count` numbers from [0, 1) for each env, `[B, count]`."""
        return torch.rand(*self.batch_size, count, generator=self.rng, dtype=torch.float32, device=self.device)

    def _distinct(self, count: int, among: int) -> Tensor:
        """Draw `count` different whole numbers below `among` for each env, in random order, as int32 `[B, count]`.

        Each draw is a rank among the numbers that are left, and is then stepped past those drawn before it.
        """
        turn = torch.arange(count, dtype=torch.int32, device=self.device)
        drawn = (self._uniform(count) * (among - turn)).int()
        for earlier in reversed(range(count - 1)):
            drawn = drawn + ((turn > earlier) & (drawn >= drawn[:, earlier, None]))
        return drawn


def pick(allowed: Tensor, draw: Tensor) -> Tensor:
    """Keep one True in each row of `allowed`, if it has any. A uniform `draw`, `[B, 1]`, makes all equally likely.

    >>> pick(torch.tensor([[True, False, True, True]]), torch.tensor([[0.5]])).tolist()
    [[False, False, True, False]]
    """
    counted = allowed.cumsum(1, dtype=torch.int32)
    return allowed & (counted == (draw * counted[:, -1:]).int() + 1)


def checked_switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)
