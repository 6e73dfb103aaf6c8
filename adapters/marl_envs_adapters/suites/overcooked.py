"""Overcooked, from the package `overcooked-ai`.

Its `OvercookedEnv` and planners do not import under NumPy 2, so the kitchen is played through `OvercookedGridworld`.
"""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from marl_envs.counts import checked_count
from marl_envs_adapters._games.building import is_installed
from marl_envs_adapters._games.conventions import Start, Step
from marl_envs_adapters._games.spaces import Field, choices, unbounded
from marl_envs_adapters._install import require
from marl_envs_adapters._naming import unknown_name
from marl_envs_adapters.suites import overcooked_rules
from marl_envs_adapters.suites.env import SuiteEnv

_TASKS = (
    *("cramped_room", "asymmetric_advantages", "coordination_ring", "forced_coordination"),
    "counter_circuit_o_1order",
)
_OPTIONS = (
    *("horizon", "shaping_weight", "render_mode", "rew_shaping_params", "start_all_orders", "start_bonus_orders"),
    *("order_bonus", "max_num_ingredients", "cook_time", "delivery_reward", "recipe_values", "recipe_times"),
    *("onion_value", "onion_time", "tomato_value", "tomato_time", "grid"),
)
"""The package takes any keyword without complaint, so a misspelt one would do nothing."""


class OvercookedEnv(SuiteEnv):
    """An Overcooked layout for two cooks, such as "cramped_room".

    A cook's `observation` is the lossless encoding `[width, height, 26]` from its own side, and `state` is the first
    cook's, flattened. The root's `reward` is what deliveries earn, plus `shaping_weight` (0) times the sum of the
    cooks' `("info", "shaped_reward")`. Episodes are truncated after `horizon` (400) steps. Other `options`, such as
    `cook_time`, override the layout's. See `SuiteEnv` for the other arguments.

    >>> OvercookedEnv("cramped_room", horizon=5).rollout(100)["agents", "observation"].shape
    torch.Size([5, 2, 5, 4, 26])
    """

    _shares_reward = True

    @staticmethod
    def available() -> list[str]:
        """Return the five classic layouts, if the package is installed. Its other two-cook layouts can be named too."""
        return list(_TASKS) if is_installed("overcooked_ai_py") else []

    def _make(self, task: str, options: Mapping[str, Any]) -> tuple[str, Any]:
        folder = Path(require("overcooked_ai_py.static", "overcooked").LAYOUTS_DIR)
        layouts = [path.stem for path in folder.glob("*.layout")]
        if task not in layouts:
            raise unknown_name("Overcooked layout", task, layouts)
        for option in options.keys() - _OPTIONS:
            raise TypeError(str(unknown_name(f"option of {task}:", option, _OPTIONS)))
        return task, Kitchen(task, **options)


class Kitchen:
    """One layout as a parallel game. `mdp` is the package's `OvercookedGridworld`, and `current` its state."""

    def __init__(
        self, layout: str, horizon: int = 400, shaping_weight: float = 0.0, render_mode: Any = None, **options: Any
    ) -> None:
        self.horizon = checked_count("horizon", horizon, 1)
        self.shaping_weight = overcooked_rules.require_number("shaping_weight", shaping_weight)
        self.mdp = overcooked_rules.build_gridworld(layout, options)
        if self.mdp.num_players != 2:
            raise ValueError(f"overcooked-ai encodes kitchens with 2 cooks, and {layout!r} has {self.mdp.num_players}.")
        self.possible_agents = self.agents = ["agent_0", "agent_1"]
        self._moves = import_module("overcooked_ai_py.mdp.actions").Action.INDEX_TO_ACTION
        self.reset()

    def observation_space(self, agent: str) -> Field:
        return unbounded(self._seen.shape[1:])

    def action_space(self, agent: str) -> Field:
        return choices(len(self._moves))

    def reset(self, seed: int | None = None) -> Start:
        with overcooked_rules.recipes_of(self.mdp):
            self.current = self.mdp.get_standard_start_state()
            return Start(self._observe(), self._infos([0, 0]))

    def step(self, actions: Mapping[str, int]) -> Step:
        with overcooked_rules.recipes_of(self.mdp):
            moves = [self._moves[actions[agent]] for agent in self.agents]
            self.current, earned = self.mdp.get_state_transition(self.current, moves)
            observations = self._observe()
        shaped = earned["shaped_reward_by_agent"]
        reward = float(sum(earned["sparse_reward_by_agent"]) + self.shaping_weight * sum(shaped))
        each = partial(dict.fromkeys, self.agents)
        over = bool(self.current.timestep >= self.horizon)
        return Step(observations, each(reward), each(False), each(over), self._infos(shaped))

    def state(self) -> np.ndarray:
        return self._seen[0].ravel()

    def render(self) -> np.ndarray:
        if any(len(getattr(each, "ingredients", ())) > 3 for each in self.current.all_objects_list):
            raise RuntimeError("overcooked-ai has no picture of a soup with more than 3 ingredients.")
        # The visualizer is not kept, because any call of `pygame.quit()` invalidates its fonts.
        painter = require("overcooked_ai_py.visualization.state_visualizer", "overcooked").StateVisualizer()
        with overcooked_rules.recipes_of(self.mdp):
            surface = painter.render_state(self.current, self.mdp.terrain_mtx)
        return import_module("pygame").surfarray.array3d(surface).swapaxes(0, 1)

    def _observe(self) -> dict[str, np.ndarray]:
        self._seen = np.array(self.mdp.lossless_state_encoding(self.current, self.horizon), np.float32)
        return dict(zip(self.agents, self._seen, strict=True))

    def _infos(self, shaped: Any) -> dict[str, Any]:
        return {agent: {"shaped_reward": np.float32(own)} for agent, own in zip(self.agents, shaped, strict=True)}
