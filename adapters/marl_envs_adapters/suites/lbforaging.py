"""Level-Based Foraging, from the package `lbforaging`."""

import re
from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np

from marl_envs_adapters._games.building import build, is_installed
from marl_envs_adapters._games.conventions import MASK, Start, Step
from marl_envs_adapters._install import require
from marl_envs_adapters._naming import unknown_name
from marl_envs_adapters.gym.interface import ManyAgents
from marl_envs_adapters.suites.env import SuiteEnv

_TASKS = (
    *("Foraging-8x8-2p-2f", "Foraging-8x8-2p-2f-coop", "Foraging-2s-8x8-2p-2f-coop"),
    *("Foraging-10x10-3p-3f", "Foraging-2s-10x10-3p-3f"),
    *("Foraging-15x15-3p-5f", "Foraging-15x15-4p-3f", "Foraging-15x15-4p-5f"),
)
_NAME = re.compile(
    r"(?:foraging-)?(?:(?P<sight>\d+)s-)?(?P<rows>\d+)x(?P<columns>\d+)-(?P<players>\d+)p-(?P<foods>\d+)f"
    r"(?:-(?P<late_sight>\d+)s)?(?P<coop>-coop|-c)?(?P<penalty>-pen)?(?:-v(?P<version>\d+))?",
    re.IGNORECASE,
)
_NUMBER = attrgetter("_value_")
"""An action's number, without the cost of its `value` property."""
_TEMPLATE = "Foraging-8x8-2p-2f"
"""The package registers only some sizes, so every task is built from the keywords of this one."""


class LbforagingEnv(SuiteEnv):
    """A Level-Based Foraging task, such as "Foraging-8x8-2p-2f-coop", "15x15-3p-5f" or "2s-10x10-3p-3f".

    `state` holds row, column and level for each food (-1, -1, 0 once it is eaten), and then for each player.
    `action_mask` leaves out the moves that the game would turn into standing still. `food_levels="1.x"` gives
    the lighter foods of lbforaging 1.x. See `SuiteEnv` for the other arguments.

    >>> LbforagingEnv("8x8-2p-2f-coop", seed=0).reset()["state"].shape
    torch.Size([12])
    """

    @staticmethod
    def available() -> list[str]:
        """Return the tasks that papers use most, if the package is installed. Any other size can be named too."""
        return list(_TASKS) if is_installed("lbforaging") else []

    def _make(self, task: str, options: Mapping[str, Any]) -> tuple[str, Any]:
        require("lbforaging", "lbforaging")
        gymnasium = import_module("gymnasium")
        if not (parts := _NAME.fullmatch(task)):
            raise unknown_name("Level-Based Foraging task", task, _TASKS)
        if options.get("grid_observation"):
            raise ValueError(
                "lbforaging cannot be built with grid_observation=True, as it gives its space a wrong shape."
            )
        template = next(spec for spec in gymnasium.registry.values() if spec.name == _TEMPLATE)
        rows, columns, players, foods = (int(parts[each]) for each in ("rows", "columns", "players", "foods"))
        sight = parts["sight"] or parts["late_sight"]
        name = f"Foraging{f'-{sight}s' if sight else ''}-{rows}x{columns}-{players}p-{foods}f"
        name += "-coop" * bool(parts["coop"]) + "-pen" * bool(parts["penalty"]) + f"-v{template.version}"
        if parts["version"] and int(parts["version"]) != template.version:
            if int(parts["version"]) < 3:
                raise ValueError(f"{task!r} is a task of lbforaging 1.x. Name {name!r}, and pass food_levels='1.x'.")
            raise unknown_name("version of a Level-Based Foraging task,", task, [name])
        keywords = template.kwargs | {
            "field_size": (rows, columns),
            "players": players,
            "max_num_food": foods,
            "sight": int(sight or max(rows, columns)),
            "force_coop": bool(parts["coop"]),
            "penalty": 0.1 if parts["penalty"] else 0.0,
        }
        options = dict(options)
        food_levels = options.pop("food_levels", "2.x")
        if food_levels == "1.x" and options.get("max_food_level") is not None:
            raise ValueError("food_levels='1.x' and max_food_level both set a food's highest level. Pass one of them.")
        kind = import_module("marl_envs_adapters.suites.fast_foraging").game_class(food_levels)
        return name, build(partial(kind, **keywords), options, name, lambda: kind)

    def _as_parallel(self, simulator: Any, name: str) -> Any:
        return _Foragers(simulator, name)


class _Foragers(ManyAgents):
    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> Start:
        return super().reset(seed, options)._replace(infos=self._masks())

    def step(self, actions: dict[Any, Any]) -> Step:
        """The form of this game's step is known, so it is read without the checks that `ManyAgents` makes."""
        agents = self.possible_agents
        observations, rewards, done, _, _ = self.env.step([actions[agent] for agent in agents])
        seen, paid = dict(zip(agents, observations, strict=True)), dict(zip(agents, rewards, strict=True))
        step = Step(seen, paid, dict.fromkeys(agents, bool(done)), {}, self._masks())
        return self._with_true_cause(step) if done else step

    def state(self) -> np.ndarray:
        game = self.unwrapped
        rows, columns = game.field.nonzero()
        values: list[int] = []
        for place in zip(rows.tolist(), columns.tolist(), strict=True):
            values += *place, game.field.item(place)
        values += [-1, -1, 0] * (game.max_num_food - len(rows))
        for player in game.players:
            values += *map(int, player.position), int(player.level)
        return np.array(values, np.float32)

    def _masks(self) -> dict[Any, Any]:
        game = self.unwrapped
        return {
            agent: {MASK: _mask(*map(_NUMBER, game._valid_actions[player]))}
            for agent, player in zip(self.possible_agents, game.players, strict=True)
        }


@cache
def _mask(*legal: int) -> np.ndarray:
    return np.isin(np.arange(6), legal)
