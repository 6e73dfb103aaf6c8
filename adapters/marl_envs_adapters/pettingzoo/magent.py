"""Reads MAgent2's observations a team at a time, as building an array for each of many agents is slower than a step."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from marl_envs_adapters._games.agent_rows import AgentRow
from marl_envs_adapters._games.conventions import Start
from marl_envs_adapters._games.parallel import ParallelDriver
from marl_envs_adapters._games.spaces import corner

_KNOWN_VERSION = "0.3.4"
_REPLACED = ("step", "state", "_compute_observations")


def is_plain_magent(game: Any) -> bool:
    """Say whether `game` is one of MAgent2's, unwrapped and unchanged, whose agents see only the engine's views."""
    # Read each method's globals, because `functools.wraps` copies `__module__` onto a user's replacement.
    methods = (getattr(getattr(game, name, None), "__func__", None) for name in _REPLACED)
    return (
        type(game).__module__.startswith("magent2.")
        and sys.modules["magent2"].__version__ == _KNOWN_VERSION
        and all(getattr(each, "__globals__", {}).get("__name__", "").startswith("magent2.") for each in methods)
        and not (game.minimap_mode or game.extra_features)
    )


class MAgentDriver(ParallelDriver):
    """Lets the game take its step, and copies the engine's views straight into the rows."""

    def __init__(self, game: Any, *arguments: Any) -> None:
        super().__init__(game, *arguments)
        rows = [self.rows[agent] for agent in game.possible_agents]
        self._shown = {
            row.agent: row.group_observations[row.index][corner(game.observation_space(row.agent).shape)]
            for row in rows
        }
        groups = {id(row.group_observations): row.group_observations for row in rows}.values()
        self._groups = [
            (array, np.array([row.index if row.group_observations is array else -1 for row in rows]))
            for array in groups
        ]
        """Each group's observations, and for each id of the engine its index there, or -1."""
        self._health = np.zeros(len(rows), np.float32)
        """Each unit's health by id, from the latest observations, so that `state` need not compute them again."""

    def begin(self, start: Start) -> None:
        super().begin(start)
        self._observe()

    def state_method(self) -> Callable[[], Any]:
        return self._state

    def _step_game(self, actions: dict[Any, Any]) -> Any:
        self.game._compute_observations = self._observe
        try:
            return self.game.step(actions)
        finally:
            del self.game._compute_observations

    def _observe(self) -> dict[Any, np.ndarray]:
        world = self.game.env
        for team in self.game.handles:
            ids, views = world.get_agent_id(team), world.get_observation(team)[0]
            self._health[ids] = _own_health(views)
            for array, indices in self._groups:
                if (inside := (places := indices[ids]) >= 0).any():
                    array[(places[inside], *corner(views.shape[1:]))] = views if inside.all() else views[inside]
        return self._shown

    def _wrote(self, rows: list[AgentRow], observations: Any, rewards: Any) -> bool:
        for row in rows:
            row.reward[0] = rewards[row.agent]
        return True

    def _state(self) -> Any:
        """Return the game's `state()`: the walls, and on each unit's square its presence and its health."""
        game, world = self.game, self.game.env
        if not all(map(world.get_num, game._all_handles)):
            return game.state()
        state = game.base_state.copy()
        playing = [team.value for team in game.handles]
        for team in game._all_handles:
            if team.value in playing:
                health = self._health[world.get_agent_id(team)]
            else:
                health = _own_health(world.get_observation(team)[0])
            x, y = world.get_pos(team).T
            state[x, y, 1 + 2 * team.value], state[x, y, 2 + 2 * team.value] = 1, health
        return state


def _own_health(views: np.ndarray) -> np.ndarray:
    """Each unit is at the centre of its view, whose third channel is its team's health."""
    return views[:, views.shape[1] // 2, views.shape[2] // 2, 2]
