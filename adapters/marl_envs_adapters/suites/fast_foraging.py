"""lbforaging's game, with quicker code for its observations and legal moves, which take most of a step's time.

The rules, the rewards and the random draws remain the package's own. Importing this module imports the package.
"""

from importlib.metadata import version
from typing import Any

import numpy as np
from lbforaging.foraging.environment import Action, ForagingEnv

_KNOWN_VERSION = "2.0.0"
_MOVES = ((Action.NORTH, -1, 0), (Action.SOUTH, 1, 0), (Action.WEST, 0, -1), (Action.EAST, 0, 1))
_STAY, _LOAD = Action.NONE, Action.LOAD


def game_class(food_levels: str = "2.x") -> Any:
    """Return the quicker game, or the package's own if this is not the version that it was written for."""
    if food_levels not in ("1.x", "2.x"):
        raise ValueError(f"food_levels must be '1.x' or '2.x', got {food_levels!r}.")
    if version("lbforaging") == _KNOWN_VERSION:
        return FastForaging if food_levels == "2.x" else LighterForaging
    if food_levels == "1.x":
        raise ValueError(f"food_levels='1.x' needs lbforaging {_KNOWN_VERSION}, found {version('lbforaging')}.")
    return ForagingEnv


class FastForaging(ForagingEnv):
    """Gives the same values as `ForagingEnv`, from Python numbers rather than from NumPy's scalars."""

    def _gen_valid_moves(self) -> None:
        field, (rows, columns) = self.field.tolist(), self.field.shape
        self._valid_actions = {}
        for player in self.players:
            row, column = map(int, player.position)
            legal, beside_food = [_STAY], False
            for action, down, right in _MOVES:
                if 0 <= row + down < rows and 0 <= column + right < columns:
                    if field[row + down][column + right]:
                        beside_food = True
                    else:
                        legal.append(action)
            self._valid_actions[player] = [*legal, _LOAD] if beside_food else legal

    def _make_gym_obs(self) -> tuple[np.ndarray, ...]:
        """List the foods in sight, then the player itself, then the others, counting from its window's corner."""
        sight, width = self.sight, 3 if self._observe_agent_levels else 2
        rows, columns = self.field.nonzero()
        foods = list(zip(rows.tolist(), columns.tolist(), self.field[rows, columns].tolist(), strict=True))
        players = [(int(each.position[0]), int(each.position[1]), int(each.level)) for each in self.players]
        observations = []
        for index, (row, column, _) in enumerate(players):
            top, left = max(row - sight, 0), max(column - sight, 0)
            seen: list[int] = []
            for y, x, level in foods:
                if top <= y <= row + sight and left <= x <= column + sight:
                    seen += y - top, x - left, level
            seen += [-1, -1, 0] * (self.max_num_food - len(seen) // 3)
            unseen = 0
            for y, x, level in (players[index], *players[:index], *players[index + 1 :]):
                # The package does not cut this window at the top and left edges, as it does the one for food.
                if 0 <= y - top <= 2 * sight and 0 <= x - left <= 2 * sight:
                    seen += (y - top, x - left, level)[:width]
                else:
                    unseen += 1
            observations.append(np.array(seen + [-1, -1, 0][:width] * unseen, np.float32))
        return tuple(observations)


class LighterForaging(FastForaging):
    """Has the food levels of lbforaging 1.x, which stay below the sum of the three lowest player levels."""

    def spawn_food(self, max_num_food: int, min_levels: np.ndarray, max_levels: np.ndarray) -> None:
        highest = max_levels if self.force_coop else np.maximum(max_levels - 1, min_levels)
        super().spawn_food(max_num_food, min_levels, highest)
