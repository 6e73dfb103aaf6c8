"""The env that plays a kitchen: its options, specs, rewards and time limit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from marl_envs.counts import checked_count
from marl_envs.games.game import Game, Options, Outputs, checked_number
from marl_envs.games.overcooked.drawing import draw
from marl_envs.games.overcooked.kitchen import INTERACT, Kitchen, World
from marl_envs.games.overcooked.layouts import LAYOUTS, Layout
from marl_envs.specs import Composite, Unbounded

URGENT_STEPS = 40  # The cooks are told when fewer steps than this are left.
_SHAPING = {"PLACEMENT_IN_POT_REW": 3.0, "DISH_PICKUP_REWARD": 3.0, "SOUP_PICKUP_REWARD": 5.0}
_SHAPING |= dict.fromkeys(("DISH_DISP_DISTANCE_REW", "POT_DISTANCE_REW", "SOUP_DISTANCE_REW"), 0.0)  # never paid


@dataclass
class Rules(Options):
    """The options of the adapter that apply to onion soup. As there, None gives a price or a time of 20."""

    grid: str
    horizon: int = 400
    shaping_weight: float = 0.0
    """How much of the cooks' `("info", "shaped_reward")` is added to the team's reward."""
    rew_shaping_params: Any = None
    delivery_reward: Any = None
    cook_time: Any = None

    settable = ("horizon", "shaping_weight")

    def __post_init__(self) -> None:
        price, time = (20 if given is None else given for given in (self.delivery_reward, self.cook_time))
        self._store(
            grid="\n".join(Layout(self.grid).rows),
            horizon=checked_count("horizon", self.horizon, 1),
            shaping_weight=checked_number("shaping_weight", self.shaping_weight),
            rew_shaping_params=_checked_shaping(self.rew_shaping_params or {}),
            delivery_reward=checked_number("delivery_reward", price),
            cook_time=checked_count("cook_time", time, 0),
        )


class Overcooked(Game[World, Rules]):
    """A batch of one kitchen, in which the only order is a soup of three onions.

    Args:
        name: one of the five classic layouts, such as `"cramped_room"`.
        grid: a floor plan of your own, as text, in place of that layout's.
        options: the other fields of `Rules`, and the keywords of `Game`.

    >>> Overcooked("cramped_room", num_envs=8).reset()["agents", "observation"].shape
    torch.Size([8, 2, 5, 4, 26])
    """

    def __init__(
        self, name: str, num_envs: int = 1, seed: int | None = None, *, grid: str | None = None, **options: Any
    ) -> None:
        if name not in LAYOUTS:
            raise ValueError(
                f"Overcooked has no torch layout {name!r}. Name one of {list(LAYOUTS)}, and pass grid= for another "
                "floor plan."
            )
        rules = Rules(LAYOUTS[name] if grid is None else grid, **Rules.take(options))
        super().__init__("overcooked", rules, num_envs, seed, **options)
        self._layout = Layout(rules.grid)
        self._kitchen = Kitchen(self._layout, rules.cook_time, self.device)
        self._set_up(agents=2, actions=INTERACT + 1)
        self.reward_spec = Composite({"reward": Unbounded((*self.batch_size, 1))}, shape=self.batch_size)  # the team's

    def _start(self) -> World:
        return self._kitchen.start(self.batch_size[0])

    def _observe(self) -> Outputs:
        views = self._kitchen.encode(self.world, urgent=self.scenario.horizon - self.world.steps < URGENT_STEPS)
        outputs: Outputs = {
            ("agents", "observation"): views.unflatten(2, (self._layout.width, self._layout.height)),
            ("agents", "mask"): torch.ones_like(self.world.cell, dtype=torch.bool),
            ("agents", "info", "shaped_reward"): torch.zeros_like(self.world.cell, dtype=torch.float32),
        }
        if self._has_state:
            outputs["state"] = views[:, 0].flatten(1)
        return outputs

    def _step(self, tensordict: TensorDictBase) -> Outputs:
        rules, amounts = self.scenario, self.scenario.rew_shaping_params
        deeds = self._kitchen.advance(self.world, tensordict["agents", "action"].int())
        shaped = (
            amounts["PLACEMENT_IN_POT_REW"] * deeds.added_onion.float()
            + amounts["DISH_PICKUP_REWARD"] * deeds.took_useful_dish.float()
            + amounts["SOUP_PICKUP_REWARD"] * deeds.took_soup.float()
        )
        over = self.world.steps >= rules.horizon
        return self._observe() | {
            ("agents", "info", "shaped_reward"): shaped,
            "reward": (rules.delivery_reward * deeds.served_order.float() + rules.shaping_weight * shaped).sum(
                1, keepdim=True
            ),
            "terminated": torch.zeros_like(over),
            "truncated": over,
        }

    def _render(self, index: int) -> np.ndarray:
        return draw(self._layout, self.world, index, self._kitchen.cook_time)


def _checked_shaping(given: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(given, Mapping) or given.keys() - _SHAPING.keys():
        raise ValueError(f"rew_shaping_params must be a dict with any of the keys {list(_SHAPING)}, got {given!r}.")
    return _SHAPING | {key: checked_number(key, amount) for key, amount in given.items()}
