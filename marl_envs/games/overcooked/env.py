"""The env that plays a kitchen: its options, specs, rewards and time limit."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marl_envs.counts import checked_count
from marl_envs.games.game import Game, Outputs
from marl_envs.games.overcooked.drawing import draw
from marl_envs.games.overcooked.kitchen import INTERACT, Kitchen, World
from marl_envs.games.overcooked.layouts import LAYOUTS, Layout
from marl_envs.specs import Binary, Categorical, Composite, Spec, Unbounded

URGENT_STEPS = 40  # The cooks are told when fewer steps than this are left.
_SHAPING = {"PLACEMENT_IN_POT_REW": 3.0, "DISH_PICKUP_REWARD": 3.0, "SOUP_PICKUP_REWARD": 5.0}
_SHAPING |= dict.fromkeys(("DISH_DISP_DISTANCE_REW", "POT_DISTANCE_REW", "SOUP_DISTANCE_REW"), 0.0)  # never paid


class Overcooked(Game[World]):
    """A batch of one kitchen, in which the only order is a soup of three onions.

    Args:
        name: one of the five classic layouts, such as `"cramped_room"`.
        grid: a floor plan of your own, as text, in place of that layout's.
        horizon: the steps of an episode.
        shaping_weight: how much of the cooks' `("info", "shaped_reward")` is added to the team's reward.
        rew_shaping_params: other amounts for `PLACEMENT_IN_POT_REW`, `DISH_PICKUP_REWARD` or `SOUP_PICKUP_REWARD`.
        delivery_reward: the price of an order, 20 by default.
        cook_time: the steps that a soup cooks, 20 by default.
        state: False leaves out the root's `state`, which is the first cook's observation, flattened.
        use_action_mask: has no effect, as no action is ever illegal.
        render_mode: None or `"rgb_array"`. The game can draw itself either way.
        shared: the keywords of `Game`.

    >>> Overcooked("cramped_room", num_envs=8).reset()["agents", "observation"].shape
    torch.Size([8, 2, 5, 4, 26])
    """

    def __init__(
        self,
        name: str,
        num_envs: int = 1,
        seed: int | None = None,
        *,
        grid: str | None = None,
        horizon: int = 400,
        shaping_weight: float = 0.0,
        rew_shaping_params: Mapping[str, float] | None = None,
        delivery_reward: float | None = None,
        cook_time: int | None = None,
        state: bool = True,
        use_action_mask: bool = True,
        render_mode: str | None = None,
        **shared: Any,
    ) -> None:
        if name not in LAYOUTS:
            raise ValueError(f"Overcooked has no torch layout {name!r}. Name one of {list(LAYOUTS)}, and see grid=.")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array' in a torch game, got {render_mode!r}.")
        if state not in (True, False):
            raise ValueError(f"state must be True or False, got {state!r}.")
        self._layout, self._has_state = Layout(LAYOUTS[name] if grid is None else grid), bool(state)
        self.horizon = checked_count("horizon", horizon, 1)
        self.shaping_weight = _checked_number("shaping_weight", shaping_weight)
        self._shaping = _checked_shaping({} if rew_shaping_params is None else rew_shaping_params)
        self._price = _checked_number("delivery_reward", 20 if delivery_reward is None else delivery_reward)
        cook_time = checked_count("cook_time", 20 if cook_time is None else cook_time, 0)
        options = {
            "grid": self._layout.rows,
            "horizon": self.horizon,
            "shaping_weight": self.shaping_weight,
            "rew_shaping_params": self._shaping,
            "delivery_reward": self._price,
            "cook_time": cook_time,
            "state": self._has_state,
        }
        super().__init__(f"overcooked/{name}", options, num_envs, seed, **shared)
        self._kitchen = Kitchen(self._layout, cook_time, self.device)
        self.world = self._start()
        self._set_specs()

    def _set_specs(self) -> None:
        envs, agents = self.batch_size, (*self.batch_size, 2)
        self.group_map = {"agents": ["agent_0", "agent_1"]}

        def with_group(leaves: dict[Any, Spec]) -> Composite:
            return Composite({"agents": Composite(shape=agents)}, shape=envs).update(leaves)

        kinds, seen = (
            {torch.float32: Unbounded, torch.bool: Binary},
            with_group({("agents", "info"): Composite(shape=agents)}),
        )
        self.observation_spec = seen.update({key: kinds[x.dtype](x.shape) for key, x in self._observe().items()})
        self.action_spec = with_group({("agents", "action"): Categorical(INTERACT + 1, agents)})
        self.reward_spec = Composite({"reward": Unbounded((*envs, 1))}, shape=envs)
        self.done_spec = with_group({flag: Binary((*envs, 1)) for flag in ("terminated", "truncated")})

    def _start(self, **options: Any) -> World:
        if options:
            raise TypeError(f"Overcooked takes no reset options, got {min(options)!r}.")
        return self._kitchen.start(self.batch_size[0])

    def _observe(self) -> Outputs:
        views = self._kitchen.encode(self.world, urgent=self.horizon - self.world.steps < URGENT_STEPS)
        outputs: Outputs = {
            ("agents", "observation"): views.unflatten(2, (self._layout.width, self._layout.height)),
            ("agents", "mask"): torch.ones_like(self.world.cell, dtype=torch.bool),
            ("agents", "info", "shaped_reward"): torch.zeros_like(self.world.cell, dtype=torch.float32),
        }
        if self._has_state:
            outputs["state"] = views[:, 0].flatten(1)
        return outputs

    def _step(self, tensordict: TensorDictBase) -> Outputs:
        deeds = self._kitchen.advance(self.world, tensordict["agents", "action"].int())
        shaped = (
            self._shaping["PLACEMENT_IN_POT_REW"] * deeds.added_onion.float()
            + self._shaping["DISH_PICKUP_REWARD"] * deeds.took_useful_dish.float()
            + self._shaping["SOUP_PICKUP_REWARD"] * deeds.took_soup.float()
        )
        over = self.world.steps >= self.horizon
        return self._observe() | {
            ("agents", "info", "shaped_reward"): shaped,
            "reward": (self._price * deeds.served_order.float() + self.shaping_weight * shaped).sum(1, keepdim=True),
            "terminated": torch.zeros_like(over),
            "truncated": over,
        }

    def _render(self, index: int) -> np.ndarray:
        return draw(self._layout, self.world, index, self._kitchen.cook_time)


def _checked_number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    return float(value)


def _checked_shaping(given: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(given, Mapping) or given.keys() - _SHAPING.keys():
        raise ValueError(f"rew_shaping_params must be a dict with any of the keys {list(_SHAPING)}, got {given!r}.")
    return _SHAPING | {key: _checked_number(key, amount) for key, amount in given.items()}
