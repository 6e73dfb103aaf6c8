"""Level-Based Foraging: players walk on a grid, and load a food together if their levels add up to its level."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.counts import checked_count
from marl_envs.games.canvas import Canvas
from marl_envs.games.draws import distinct, pick
from marl_envs.games.game import Game, Options, Outputs, checked_number
from marl_envs.specs import Bounded

STAY, NORTH, SOUTH, WEST, EAST, LOAD = range(6)
ABSENT = (-1, -1, 0)
"""The row, column and level of a food that is eaten, or of anything out of sight. No cell of the field touches it."""

_NAME = re.compile(
    r"(?:foraging-)?(?:(?P<sight>\d+)s-)?(?P<rows>\d+)x(?P<columns>\d+)-(?P<players>\d+)p-(?P<foods>\d+)f"
    r"(?:-(?P<late_sight>\d+)s)?(?P<coop>-coop|-c)?(?P<penalty>-pen)?(?:-v(?P<version>[0-3]))?",
    re.IGNORECASE,
)


@dataclass
class Rules(Options):
    """The options of lbforaging. A bound on levels is one number, or a list with one for each player or food."""

    field_size: tuple[int, int]
    players: int
    max_num_food: int
    sight: int
    force_coop: bool
    penalty: float
    max_episode_steps: int = 50
    min_player_level: Any = 1
    max_player_level: Any = 2
    min_food_level: Any = 1
    max_food_level: Any = None
    food_levels: str = "2.x"
    normalize_reward: bool = True
    observe_agent_levels: bool = True

    settable = (
        *("sight", "force_coop", "penalty", "max_episode_steps", "normalize_reward", "food_levels"),
        *("min_player_level", "max_player_level", "min_food_level", "max_food_level"),
    )

    def __post_init__(self) -> None:
        if np.shape(self.field_size) != (2,):
            raise ValueError(f"field_size must be the rows and the columns, got {self.field_size!r}.")
        self._store(field_size=tuple(checked_count("Each side of field_size", side, 3) for side in self.field_size))
        for name, least in {"players": 1, "max_num_food": 1, "sight": 0, "max_episode_steps": 1}.items():
            self._store(**{name: checked_count(name, getattr(self, name), least)})
        if self.players >= math.prod(self.field_size):
            raise ValueError(f"A field of {self.field_size} has no room for {self.players} players and a food.")
        self._store(penalty=checked_number("penalty", self.penalty))
        self._store_switches("force_coop", "normalize_reward", "observe_agent_levels")
        for kind, count in (("player", self.players), ("food", self.max_num_food)):
            for name in (f"min_{kind}_level", f"max_{kind}_level"):
                if name != "max_food_level" or self.max_food_level is not None:
                    self._store(**{name: _one_for_each(name, getattr(self, name), count)})
        if self.food_levels not in ("1.x", "2.x"):
            raise ValueError(f"food_levels must be '1.x' or '2.x', got {self.food_levels!r}.")
        self._store(highest=self.highest_levels())

    def check_levels(self) -> None:
        """Check the levels against each other. A reset does this, so that they can be set in any order."""
        self._check_highest(*self.highest_levels())
        for kind in ("player", "food"):
            low, high = getattr(self, f"min_{kind}_level"), getattr(self, f"max_{kind}_level")
            if high and any(least > most for least, most in zip(low, high, strict=True)):
                raise ValueError(f"min_{kind}_level={low} is above max_{kind}_level={high}.")
        if self.food_levels == "1.x" and self.max_food_level is not None:
            raise ValueError("food_levels='1.x' and max_food_level both set a food's highest level. Pass one of them.")
        weakest = sum(sorted(self.min_player_level)[:3])
        if self.max_food_level is None and not self.force_coop and max(self.min_food_level) > weakest:
            raise ValueError(
                f"A food's level is at most the sum of the three lowest player levels, which may be {weakest}. That is "
                f"below min_food_level={max(self.min_food_level)}. Pass max_food_level, or raise min_player_level."
            )

    def highest_levels(self) -> tuple[int, int]:
        """Return the highest level that a food can have, and the highest that a player can."""
        return max(self.max_food_level or [sum(sorted(self.max_player_level)[:3])]), max(self.max_player_level)

    def _check_change(self, changed: Any) -> None:
        self._check_highest(max(changed.max_food_level or [0]), max(changed.max_player_level))

    def _check_highest(self, food_level: int, player_level: int) -> None:
        food, player = vars(self)["highest"]
        if food_level > food or player_level > player:
            raise ValueError(
                f"The observation's spec allows levels up to {food} for a food and {player} for a player. "
                "Build the game with the highest levels that it will have, and lower them with set_attr."
            )


@dataclass
class Field:
    """The state of each env. All of it is whole numbers, held as float32 like the observations."""

    players: Tensor  # [B, players, 3]: row, column and level. Two players may share a cell.
    foods: Tensor  # [B, foods, 3]: the same, in reading order, and then `ABSENT`.
    spawned: Tensor  # [B, 1]: the sum of the foods' levels at the start.
    steps: Tensor  # [B, 1]


class Foraging(Game[Field, Rules]):
    """A batch of Level-Based Foraging, by the rules of lbforaging 2.0.0.

    Args:
        name: such as `"8x8-2p-2f-coop"`, `"2s-10x10-3p-3f"` or `"Foraging-15x15-3p-5f-v3"`.
        options: the fields of `Rules`, which replace what the name says, and the keywords of `Game`.

    >>> Foraging("15x15-3p-5f", num_envs=8, food_levels="1.x").reset()["agents", "observation"].shape
    torch.Size([8, 3, 24])
    """

    def __init__(self, name: str, num_envs: int = 1, seed: int | None = None, **options: Any) -> None:
        if options.pop("grid_observation", False):
            raise ValueError("The torch game has only the flat observation, so grid_observation must be False.")
        rules = Rules(**_read_name(name) | Rules.take(options))
        super().__init__("lbforaging", rules, num_envs, seed, **options)

        rows, columns = rules.field_size
        self._absent = self._constant(ABSENT)
        self._last_cell = self._constant([rows - 1, columns - 1])
        self._moves = self._constant([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (0, 0)])
        self._inner_cells = self._constant(np.argwhere(np.ones((rows - 2, columns - 2))) + 1)
        players = range(rules.players)
        self._self_first = self._constant([[i, *players[:i], *players[i + 1 :]] for i in players], torch.int64)
        self._set_up(rules.players, actions=6)
        self.observation_spec["agents", "observation"] = self._bounded_observation()

    def _bounded_observation(self) -> Bounded:
        rules, (rows, columns) = self.scenario, self.scenario.field_size
        food, player = ([rows - 1, columns - 1, level] for level in rules.highest_levels())
        shown = 3 if rules.observe_agent_levels else 2
        low = self._constant(ABSENT * rules.max_num_food + ABSENT[:shown] * rules.players)
        high = self._constant(food * rules.max_num_food + player[:shown] * rules.players)
        return Bounded(low, high, (*self.batch_size, rules.players, len(low)))

    # Starting.

    def _start(self) -> Field:
        rules, columns = self.scenario, self.scenario.field_size[1]
        rules.check_levels()
        cells = distinct(self._uniform(rules.players), among=math.prod(rules.field_size))
        places = torch.stack([cells // columns, cells % columns], -1).float()
        low, high = self._dealt(rules.min_player_level, rules.max_player_level)
        levels = self._levels_between(low, high, rules.players)
        foods = self._place_foods(places, self._food_levels(levels))
        return Field(
            players=torch.cat([places, levels[..., None]], -1),
            foods=self._listed(foods, foods[..., 2] > 0, order=foods[..., 0] * columns + foods[..., 1]),
            spawned=foods[..., 2].sum(1, keepdim=True),
            steps=torch.zeros_like(levels[:, :1]),
        )

    def _dealt(self, *bounds: tuple[int, ...]) -> list[Any]:
        """Deal out lists of bounds in one random order, each as `[B, count]`, or as a number if none of them varies."""
        if all(len(set(each)) == 1 for each in bounds):
            return [each[0] for each in bounds]
        order = distinct(self._uniform(len(bounds[0])), among=len(bounds[0]))
        return [sum((order == index).float() * bound for index, bound in enumerate(each)) for each in bounds]

    def _levels_between(self, low: Any, high: Any, count: int) -> Tensor:
        """Draw levels from `low` to `high` inclusive, `[B, count]`."""
        return low + (self._uniform(count) * (high - low + 1)).floor()

    def _food_levels(self, player_levels: Tensor) -> Tensor:
        """Draw `[B, foods]`. By default, the three weakest players can load any food together."""
        rules = self.scenario
        if rules.max_food_level is None:
            (low,), high = self._dealt(rules.min_food_level), _sum_of_three_lowest(player_levels)
        else:
            low, high = self._dealt(rules.min_food_level, rules.max_food_level)
        if rules.force_coop:
            return high + player_levels.new_zeros(*self.batch_size, rules.max_num_food)
        if rules.food_levels == "1.x":
            high = (high - 1).clamp(min=low)
        return self._levels_between(low, high, rules.max_num_food)

    def _place_foods(self, players: Tensor, levels: Tensor) -> Tensor:
        """Put the foods, one by one, on inner cells. Return `[B, foods, 3]`, with zeros for any that found no room.

        A food keeps more than two moves away from each other food, so that no cell touches two.
        """
        cells, foods = self._inner_cells, []
        free = (_moves_between(cells, players) > 0).all(-1)
        for level, draw in zip(levels.split(1, 1), self._uniform(levels.shape[1]).split(1, 1), strict=True):
            place = (pick(free, draw)[..., None] * cells).sum(1)
            foods.append(torch.cat([place, level * (place[:, :1] > 0)], 1))
            free = free & (_moves_between(cells, place[:, None])[..., 0] > 2)
        return torch.stack(foods, 1)

    # Playing.

    def _step(self, tensordict: TensorDictBase) -> Outputs:
        world, action = self.world, tensordict["agents", "action"]
        self._move(action)
        reward = self._load(action == LOAD)
        world.steps = world.steps + 1
        food_is_left = world.foods[:, :1, 2] > 0
        ends = {
            "terminated": ~food_is_left,
            "truncated": food_is_left & (world.steps >= self.scenario.max_episode_steps),
        }
        return self._observe() | {("agents", "reward"): reward[..., None]} | ends

    def _move(self, action: Tensor) -> None:
        """Move each player that alone claims its target. One that stays, or whose move is illegal, claims its cell."""
        place, level = self.world.players.split([2, 1], -1)
        target = place + self._moves[action]
        target = torch.where((self._on_field(target) & ~self._has_food(target))[..., None], target, place)
        claims = (_moves_between(target, target) == 0).float().sum(-1, keepdim=True)
        self.world.players = torch.cat([torch.where(claims == 1, target, place), level], -1)

    def _load(self, loading: Tensor) -> Tensor:
        """Remove each food whose loaders are strong enough, and return the rewards, `[B, players]`."""
        world, rules = self.world, self.scenario
        player_level, food_level = world.players[:, :, None, 2], world.foods[:, None, :, 2]
        loads = loading[..., None] & (_moves_between(world.players, world.foods) == 1)  # [B, players, foods]
        strength = (loads * player_level).sum(1, keepdim=True)
        eaten = strength >= food_level
        pay = player_level * food_level
        if rules.normalize_reward:  # All the rewards of an episode then add up to at most 1.
            pay = pay / (strength * world.spawned[..., None]).clamp(min=1)
        world.foods = self._listed(world.foods, ~eaten[:, 0])
        return torch.where(loads, torch.where(eaten, pay, -rules.penalty), 0).sum(-1)

    def _on_field(self, places: Tensor) -> Tensor:
        return ((places >= 0) & (places <= self._last_cell)).all(-1)

    def _has_food(self, places: Tensor) -> Tensor:
        """Say which of the `places`, `[B, count, 2]`, have a food."""
        return (_moves_between(places, self.world.foods) == 0).any(-1)

    # Observing.

    def _observe(self) -> Outputs:
        world, rules = self.world, self.scenario
        foods, players = world.foods[:, None].expand(-1, rules.players, -1, -1), world.players[:, self._self_first]
        if rules.sight < max(rules.field_size) - 1:
            foods, players = self._within_sight(foods, players)
        players = players if rules.observe_agent_levels else players[..., :2]
        outputs: Outputs = {
            ("agents", "observation"): torch.cat([foods.flatten(2), players.flatten(2)], 2),
            ("agents", "mask"): torch.ones(players.shape[:2], dtype=torch.bool, device=self.device),
        }
        if self._has_mask:
            outputs["agents", "action_mask"] = self._legal_actions()
        if self._has_state:
            outputs["state"] = torch.cat([world.foods.flatten(1), world.players.flatten(1)], 1)
        return outputs

    def _within_sight(self, foods: Tensor, players: Tensor) -> tuple[Tensor, Tensor]:
        """Keep what each player sees of two lists `[B, players, count, 3]`, counting from its window's corner.

        The top and left edges cut the window for food short. They only shift the one for players, as in lbforaging.
        """
        sight, own = self.scenario.sight, self.world.players[:, :, None, :2]
        corner = (own - sight).clamp(min=0)

        def seen(things: Tensor, far_corner: Tensor) -> Tensor:
            place, level = things.split([2, 1], -1)
            inside = ((place >= corner) & (place <= far_corner)).all(-1)
            return self._listed(torch.cat([place - corner, level], -1), inside)

        return seen(foods, own + sight), seen(players, corner + 2 * sight)

    def _listed(self, things: Tensor, kept: Tensor, order: Tensor | None = None) -> Tensor:
        """Move the `kept` ones of `things`, `[..., count, 3]`, to the front, by rising `order`. The rest are absent."""
        slots = torch.arange(things.shape[-2], dtype=torch.float32, device=self.device)
        order = slots if order is None else order
        slot = (kept[..., None, :] & (order[..., None, :] < order[..., None])).float().sum(-1)
        goes_to = torch.where(kept, slot, -1)[..., None, :] == slots[:, None]  # [..., slots, things]
        return self._absent + torch.where(goes_to[..., None], (things - self._absent)[..., None, :, :], 0).sum(-2)

    def _legal_actions(self) -> Tensor:
        """Return `[B, players, 6]`. A move may not leave the field or enter a food, and a load needs a food beside."""
        around = self.world.players[:, :, None, :2] + self._moves[NORTH:LOAD]
        food = self._has_food(around.flatten(1, 2)).unflatten(1, (-1, 4))
        load = food.any(-1, keepdim=True)
        return torch.cat([torch.ones_like(load), self._on_field(around) & ~food, load], -1)

    def _render(self, index: int) -> np.ndarray:
        return _draw(self.scenario.field_size, self.world.players[index].tolist(), self.world.foods[index].tolist())


def _moves_between(these: Tensor, those: Tensor) -> Tensor:
    """Return the Manhattan distances `[..., m, n]` between two lists whose entries start with a row and a column."""
    down, across = ((these[..., :, None, axis] - those[..., None, :, axis]).abs() for axis in (0, 1))
    return down + across


def _sum_of_three_lowest(levels: Tensor) -> Tensor:
    return (levels if levels.shape[1] <= 3 else levels.sort(stable=True).values[:, :3]).sum(1, keepdim=True)


def _read_name(name: str) -> dict[str, Any]:
    """Return the options that a task's name gives."""
    if not (parts := _NAME.fullmatch(name)):
        raise ValueError(
            f"Unknown Level-Based Foraging task {name!r}. A name is like '8x8-2p-2f', '2s-10x10-3p-3f-coop' or "
            "'Foraging-15x15-3p-5f-pen-v3'."
        )
    if parts["version"] not in (None, "3"):
        raise ValueError(f"{name!r} is a task of lbforaging 1.x. Leave out its version, and pass food_levels='1.x'.")
    size = int(parts["rows"]), int(parts["columns"])
    return {
        "field_size": size,
        "players": int(parts["players"]),
        "max_num_food": int(parts["foods"]),
        "sight": int(parts["sight"] or parts["late_sight"] or max(size)),
        "force_coop": bool(parts["coop"]),
        "penalty": 0.1 if parts["penalty"] else 0.0,
    }


def _one_for_each(name: str, levels: Any, count: int) -> tuple[int, ...]:
    each = list(levels) if np.ndim(levels) else [levels] * count
    if len(each) != count:
        raise ValueError(f"{name} must be one level, or a list of {count}, got {levels!r}.")
    return tuple(checked_count(name, level, 1) for level in each)


_GRASS = (226, 240, 208), (216, 233, 196)
_APPLE, _LEAF, _PLAYER, _WHITE = (217, 72, 62), (74, 143, 66), (58, 108, 190), (255, 255, 255)


def _draw(size: tuple[int, int], players: list[list[float]], foods: list[list[float]]) -> np.ndarray:
    """Draw apples and players on a lawn. Each has a white dot for each of its levels."""
    canvas = Canvas(size[1], size[0], scale=max(480 // max(size), 16), background=_GRASS[0])
    for row, column in np.ndindex(size):
        if (row + column) % 2:
            canvas.rectangle(column, row, 1, 1, _GRASS[1])
    for things, colour in ((foods, _APPLE), (players, _PLAYER)):
        for row, column, level in (thing for thing in things if thing[2]):
            x, y = column + 0.5, row + 0.52
            if colour == _APPLE:
                canvas.disc(x + 0.12, y - 0.36, 0.12, _LEAF)
            canvas.disc(x, y, 0.38, colour)
            for angle in np.arange(level) * 2 * np.pi / level:
                ring = 0.19 * (level > 1)
                canvas.disc(x + ring * np.sin(angle), y - ring * np.cos(angle), min(0.08, 0.45 / level), _WHITE)
    return canvas.pixels
