"""What the games on a grid share: one group of agents, and random draws."""

from dataclasses import fields
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from marl_envs.games.game import Game, Options, World, checked_switch
from marl_envs.specs import Binary, Categorical, Composite, Spec, Unbounded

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
