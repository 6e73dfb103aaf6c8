"""RWARE, the multi-robot warehouse: robots carry requested shelves to a goal, and must then put them back."""

import itertools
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
from marl_envs.games.game import Game, Options, Outputs

STAY, FORWARD, TURN_LEFT, TURN_RIGHT, TOGGLE_LOAD = range(5)
UP, DOWN, LEFT, RIGHT = range(4)
EMPTY, SHELF, REQUESTED = range(3)

_STEPS = ((0, -1), (0, 1), (-1, 0), (1, 0))  # The change in x and y, for each direction.
_LEFT_OF, _RIGHT_OF = (LEFT, RIGHT, DOWN, UP), (RIGHT, LEFT, UP, DOWN)
_SIZES = {"tiny": (1, 3), "small": (2, 3), "medium": (2, 5), "large": (3, 5)}  # Rows and columns of shelf blocks.
_REQUESTS_FOR_A_ROBOT = {"easy": 2, None: 1, "hard": 0.5}
_NAME = re.compile(rf"(?:rware-)?({'|'.join(_SIZES)})-([1-9]|1\d)ag(?:-(easy|hard))?(?:-v2)?")


@dataclass
class Rules(Options):
    """The options of rware. `reward_type` is a `rware.RewardType` or its name. A limit of None or 0 is no limit."""

    shelf_rows: int
    shelf_columns: int
    n_agents: int
    request_queue_size: int
    column_height: int = 8
    layout: str | None = None
    sensor_range: int = 1
    max_steps: int | None = 500
    max_inactivity_steps: int | None = None
    reward_type: Any = "INDIVIDUAL"
    normalised_coordinates: bool = False

    settable = ("request_queue_size", "max_steps", "max_inactivity_steps", "reward_type", "normalised_coordinates")

    def __post_init__(self) -> None:
        for name in ("shelf_rows", "shelf_columns", "n_agents", "column_height"):
            self._store(**{name: checked_count(name, getattr(self, name), 1)})
        for name in ("request_queue_size", "sensor_range"):
            self._store(**{name: checked_count(name, getattr(self, name), 0)})
        for name in ("max_steps", "max_inactivity_steps"):
            self._store(**{name: checked_count(name, getattr(self, name) or 0, 0) or None})
        self._store_switches("normalised_coordinates")
        kinds = ("GLOBAL", "INDIVIDUAL", "TWO_STAGE")
        if (kind := getattr(self.reward_type, "name", self.reward_type)) not in kinds:
            raise ValueError(f"reward_type must be a rware.RewardType or one of {kinds}, got {self.reward_type!r}.")
        self._store(reward_type=kind)

        floor = self.floor()
        if self.n_agents > floor.size:
            raise ValueError(f"The warehouse has {floor.size} cells, which is too few for n_agents={self.n_agents}.")
        if self.request_queue_size >= (shelves := np.count_nonzero(floor == "x")):
            raise ValueError(
                f"The warehouse has {shelves} shelves, and each delivery requests one that is not requested yet. "
                f"So request_queue_size must be below {shelves}, got {self.request_queue_size}."
            )
        if self.normalised_coordinates and min(floor.shape) == 1:
            raise ValueError("normalised_coordinates needs a layout of at least two rows and two columns.")

    def floor(self) -> np.ndarray:
        """Return the plan `[height, width]`, with "x" for a shelf's place, "." for a highway and "g" for a goal."""
        if self.layout:
            lines = str(self.layout).replace(" ", "").lower().split()
            if len(set(map(len, lines))) != 1 or not {"g"} <= set("".join(lines)) <= set("x.g"):
                raise ValueError(f"layout must be a rectangle of x, . and at least one g, got {self.layout!r}.")
            return np.array([list(line) for line in lines])
        if self.shelf_columns % 2 == 0:
            raise ValueError(f"shelf_columns must be odd, got {self.shelf_columns}.")
        block = np.full((self.column_height + 1, 3), ".")
        block[1:, 1:] = "x"
        floor = np.pad(np.tile(block, (self.shelf_rows, self.shelf_columns)), ((0, 2), (0, 1)), constant_values=".")
        middle = slice(floor.shape[1] // 2 - 1, floor.shape[1] // 2 + 1)
        floor[-self.column_height - 2 :, middle] = "."  # The block in front of the goals makes way for a queue.
        floor[-1, middle] = "g"
        return floor


@dataclass
class Floor:
    """The state of each env, in int32 and bool. Cells are numbered in reading order."""

    cell: Tensor  # [B, robots]
    direction: Tensor  # [B, robots]
    loaded: Tensor  # [B, robots]: whether it carries the shelf in its cell.
    has_delivered: Tensor  # [B, robots]: whether it is owed the second half of a TWO_STAGE reward.
    shelves: Tensor  # [B, cells]: EMPTY, SHELF or REQUESTED, for standing and carried shelves alike.
    steps: Tensor  # [B, 1]
    idle_steps: Tensor  # [B, 1]: the steps since the last delivery.


class Warehouse(Game[Floor, Rules]):
    """A batch of RWARE, by the rules of rware 2.0.0.

    Args:
        name: such as `"tiny-4ag"`, `"small-4ag-hard"` or `"rware-medium-6ag-easy-v2"`.
        options: the fields of `Rules`, which replace what the name says, and the keywords of `Game`.

    >>> Warehouse("tiny-4ag", num_envs=8).reset()["agents", "observation"].shape
    torch.Size([8, 4, 71])
    """

    def __init__(self, name: str, num_envs: int = 1, seed: int | None = None, **options: Any) -> None:
        if getattr(kind := options.pop("observation_type", "FLATTENED"), "name", kind) != "FLATTENED":
            raise ValueError(f"observation_type must be FLATTENED in the torch game, got {kind!r}.")
        if bits := options.pop("msg_bits", 0):
            raise ValueError(f"The torch game has no messages, so msg_bits must be 0, got {bits!r}.")
        rules = Rules(**_read_name(name) | Rules.take(options))
        super().__init__("rware", rules, num_envs, seed, **options)

        floor = rules.floor()
        self._height, self._width = floor.shape
        self._goals = np.flatnonzero(floor == "g").tolist()
        self._homes = self._constant(np.flatnonzero(floor == "x"), torch.int64)
        self._highway = self._constant(floor.ravel() != "x", torch.bool)
        self._turned = self._constant([range(4), range(4), _LEFT_OF, _RIGHT_OF, range(4)], torch.int32)
        self._steps = self._constant(_STEPS, torch.int32)
        sight = range(-rules.sensor_range, rules.sensor_range + 1)
        self._window = self._constant([(x, y) for y in sight for x in sight], torch.int32)
        self._first_of_pair_wins = self._constant(_order_in_sets(*floor.shape), torch.bool)
        self._set_up(rules.n_agents, actions=5)

    def _start(self) -> Floor:
        rules = self.scenario
        cell = distinct(self._uniform(rules.n_agents), among=len(self._highway))
        shelves = (~self._highway).int().expand(*self.batch_size, -1)
        if rules.request_queue_size:
            requests = self._homes[distinct(self._uniform(rules.request_queue_size), among=len(self._homes))]
            shelves = shelves.scatter(1, requests, REQUESTED)
        return Floor(
            cell=cell,
            direction=(4 * self._uniform(rules.n_agents)).int(),
            loaded=torch.zeros_like(cell, dtype=torch.bool),
            has_delivered=torch.zeros_like(cell, dtype=torch.bool),
            shelves=shelves.contiguous(),
            steps=torch.zeros_like(cell[:, :1]),
            idle_steps=torch.zeros_like(cell[:, :1]),
        )

    # Playing.

    def _step(self, tensordict: TensorDictBase) -> Outputs:
        world, rules, action = self.world, self.scenario, tensordict["agents", "action"]
        self._drive(action == FORWARD)
        world.direction = self._turned[action, world.direction]
        returned = self._toggle_loads(action == TOGGLE_LOAD)
        delivered = self._deliver(self._request_draws())

        world.steps = world.steps + 1
        world.idle_steps = torch.where(delivered.any(1, keepdim=True), 0, world.idle_steps + 1)
        stalled = _has_reached(world.idle_steps, rules.max_inactivity_steps)
        ends = {"terminated": stalled, "truncated": _has_reached(world.steps, rules.max_steps) & ~stalled}
        return self._observe() | {("agents", "reward"): self._pay(delivered, returned)[..., None]} | ends

    def _drive(self, forward: Tensor) -> None:
        """Move the robots that drive `forward` and get through, with the shelves that they carry."""
        world = self.world
        ahead = self._cells_at(self._steps[world.direction][:, :, None])[..., 0]
        target = torch.where(forward & (ahead >= 0), ahead, world.cell)
        carried_there = (_pairs(target, world.cell) & world.loaded[:, None]).any(-1)
        blocked = world.loaded & (self._shelves_at(target) != EMPTY) & ~carried_there
        target = torch.where(blocked, world.cell, target)
        target = torch.where(self._gets_through(target), target, world.cell)

        load = torch.where(world.loaded, self._shelves_at(world.cell), EMPTY)
        world.shelves = world.shelves.scatter_add(1, world.cell.long(), -load).scatter_add(1, target.long(), load)
        world.cell = target

    def _gets_through(self, target: Tensor) -> Tensor:
        """Say which robots reach their `target`, `[B, robots]`.

        A robot is stuck if it stays, would swap with another, or loses its target to a rival. So is every robot in
        the queue behind it. A ring of robots turns, as its queue has no end and so beats any rival.
        """
        rounds = range(self.scenario.n_agents - 1)
        follows = _pairs(target, self.world.cell)  # [B, i, j]: robot i wants the cell of robot j.
        queue = torch.zeros_like(target)
        for _ in rounds:
            queue = torch.where(follows, queue[..., None] + 1, 0).amax(1)
        stuck = (follows & follows.mT).any(-1) | self._loses_target(target, follows, queue)
        for _ in rounds:
            stuck = stuck | (follows & stuck[:, None]).any(-1)
        return ~stuck

    def _loses_target(self, target: Tensor, follows: Tensor, queue: Tensor) -> Tensor:
        """Say which robots have a rival that comes first. The one with the longest `queue` behind it does.

        rware settles a tie by the order in which its graph lists the robots' cells. It adds each robot's cell and then
        its target, but a small part of a large graph is listed in the order of a Python set.
        """
        robots, direction = self.scenario.n_agents, self.world.direction
        index = torch.arange(robots, dtype=torch.int32, device=self.device)
        listed_at = torch.minimum(2 * index, torch.where(follows, 2 * index[:, None] + 1, 2 * robots).amin(1))
        priority = 2 * robots * queue - listed_at
        rivals = _pairs(target, target) & (index[:, None] != index)
        loses = (rivals & (priority[:, None] > priority[..., None])).any(-1)
        if robots < 4:
            return loses

        # With up to five robots, the only such part with a tie is a pair that wants an empty cell and has no queue.
        wants_empty = ~follows.any(-1)
        is_large = robots + _count(wants_empty & ~loses)[:, None] > 6
        alone = wants_empty & (queue == 0) & (_count(rivals) == 1)
        in_pair = is_large & alone & (rivals & alone[:, None]).any(-1)
        rival = torch.where(rivals, direction[:, None], 0).amax(-1)
        first, second = torch.where(loses, rival, direction), torch.where(loses, direction, rival)
        return loses ^ (in_pair & ~self._first_of_pair_wins[target, first, second])

    def _toggle_loads(self, toggles: Tensor) -> Tensor:
        """Lift a shelf, or put one down off the highways. Return which robots put one down, `[B, robots]`."""
        world = self.world
        lifts = toggles & ~world.loaded & (self._shelves_at(world.cell) != EMPTY)
        puts_down = toggles & world.loaded & ~self._highway[world.cell]
        world.loaded = world.loaded ^ (lifts | puts_down)
        return puts_down

    def _request_draws(self) -> Tensor:
        """Draw a step's only random numbers, `[B, goals]`, which choose the shelves that deliveries request."""
        return self._uniform(len(self._goals))

    def _deliver(self, draws: Tensor) -> Tensor:
        """Deliver each requested shelf that is on a goal, and request another. Return who delivered, `[B, robots]`.

        The goals are checked in order. If the newly requested shelf is on a later goal, it is delivered in this step.
        """
        world, cells = self.world, torch.arange(len(self._highway), dtype=torch.int32, device=self.device)
        delivered = torch.zeros_like(world.loaded)
        for goal, draw in zip(self._goals, draws.split(1, 1), strict=True):
            arrived = world.shelves[:, goal, None] == REQUESTED
            chosen = pick(world.shelves == SHELF, draw)
            world.shelves = world.shelves + (arrived & chosen).int() - (arrived & (cells == goal)).int()
            delivered = delivered | (arrived & (world.cell == goal))
        return delivered

    def _pay(self, delivered: Tensor, put_down: Tensor) -> Tensor:
        """Return the rewards, `[B, robots]`. TWO_STAGE pays half at the goal, and half once the shelf is put down."""
        world, kind = self.world, self.scenario.reward_type
        returned = put_down & world.has_delivered
        world.has_delivered = world.has_delivered & ~put_down
        if kind == "TWO_STAGE":
            world.has_delivered = world.has_delivered | delivered
            return 0.5 * (delivered | returned).float()
        reward = delivered.float()
        return reward.sum(1, keepdim=True).expand_as(reward) if kind == "GLOBAL" else reward

    def _places(self) -> tuple[Tensor, Tensor]:
        """Return each robot's x and y, `[B, robots]`."""
        y = self.world.cell // self._width
        return self.world.cell - y * self._width, y

    def _cells_at(self, offsets: Tensor) -> Tensor:
        """Return the cells `[B, robots, count]` at `offsets` `[..., count, 2]` from each robot, or -1 for outside."""
        x, y = (place[..., None] + offset for place, offset in zip(self._places(), offsets.unbind(-1), strict=True))
        return torch.where((x >= 0) & (x < self._width) & (y >= 0) & (y < self._height), y * self._width + x, -1)

    def _shelves_at(self, cells: Tensor) -> Tensor:
        return self.world.shelves.gather(1, cells.flatten(1).long()).view_as(cells)

    # Observing.

    def _observe(self) -> Outputs:
        world = self.world
        place = torch.stack(self._places(), -1).float()
        loaded, facing = world.loaded[..., None].float(), self._one_hot(world.direction)
        shown = place
        if self.scenario.normalised_coordinates:
            shown = torch.stack([place[..., 0] / (self._width - 1), place[..., 1] / (self._height - 1)], -1)
        on_highway = self._highway[world.cell][..., None].float()
        outputs: Outputs = {
            ("agents", "observation"): torch.cat([shown, loaded, facing, on_highway, self._sensors().flatten(2)], 2),
            ("agents", "mask"): torch.ones_like(world.loaded),
        }
        if self._has_state:
            robots = torch.cat([place, facing, loaded], 2).flatten(1)
            outputs["state"] = torch.cat(
                [robots, (world.shelves != EMPTY).float(), (world.shelves == REQUESTED).float()], 1
            )
        return outputs

    def _sensors(self) -> Tensor:
        """Return `[B, robots, window, 7]`: for each cell nearby, its robot and direction, its shelf and request.

        The window does not turn with the robot. A cell with no robot shows the direction UP.
        """
        world, cells = self.world, self._cells_at(self._window)
        there = cells[..., None] == world.cell[:, None, None]
        direction = torch.where(there, world.direction[:, None, None], -1).amax(-1)
        shelves = torch.where(cells >= 0, self._shelves_at(cells.clamp(min=0)), EMPTY)
        facing = direction <= UP, direction == DOWN, direction == LEFT, direction == RIGHT
        return torch.stack(
            [each.float() for each in (direction >= 0, *facing, shelves != EMPTY, shelves == REQUESTED)], -1
        )

    def _one_hot(self, direction: Tensor) -> Tensor:
        return (direction[..., None] == torch.arange(4, dtype=torch.int32, device=self.device)).float()

    def _render(self, index: int) -> np.ndarray:
        return _draw(self.scenario.floor(), Floor(**{name: row[index].cpu() for name, row in vars(self.world).items()}))


def _pairs(these: Tensor, those: Tensor) -> Tensor:
    """Compare each of `[B, m]` with each of `[B, n]`, and return `[B, m, n]`."""
    return these[..., None] == those[:, None]


def _count(flags: Tensor) -> Tensor:
    return flags.sum(-1, dtype=torch.int32)


def _has_reached(steps: Tensor, limit: int | None) -> Tensor:
    return steps >= limit if limit else torch.zeros_like(steps, dtype=torch.bool)


def _order_in_sets(height: int, width: int) -> np.ndarray:
    """Say whether the first of two robots that face a cell comes first in a set, `[cells, direction, direction]`."""
    table = np.zeros((height, width, 4, 4), bool)
    for y, x, *directions in itertools.product(*map(range, table.shape)):
        first, second = ((x - _STEPS[each][0], y - _STEPS[each][1]) for each in directions)
        order = list(set(iter({first, (x, y), second})))  # networkx copies the set, which can change its order.
        table[y, x, *directions] = order.index(first) < order.index(second)
    return table.reshape(-1, 4, 4)


def _read_name(name: str) -> dict[str, Any]:
    """Return the options that a task's name gives."""
    if not (parts := _NAME.fullmatch(name)):
        raise ValueError(
            f"Unknown RWARE task {name!r}. A name is like 'tiny-4ag' or 'small-2ag-hard': one of {list(_SIZES)}, "
            "1 to 19 robots, and perhaps 'easy' or 'hard'."
        )
    (rows, columns), robots = _SIZES[parts[1]], int(parts[2])
    requests = int(robots * _REQUESTS_FOR_A_ROBOT[parts[3]])
    return {"shelf_rows": rows, "shelf_columns": columns, "n_agents": robots, "request_queue_size": requests}


_TILES = {".": (246, 245, 240), "x": (229, 227, 219), "g": (72, 78, 90)}
_SHELVES = {SHELF: (150, 163, 196), REQUESTED: (32, 168, 150)}
_ROBOT, _LOADED_ROBOT, _WHITE = (245, 158, 46), (217, 72, 62), (255, 255, 255)


def _draw(floor: np.ndarray, world: Floor) -> np.ndarray:
    """Draw one env. Requested shelves are green, loaded robots are red, and a white dot marks a robot's front."""
    height, width = floor.shape
    canvas = Canvas(width, height, scale=max(480 // max(floor.shape), 16), background=(214, 212, 204))
    for (y, x), shelf in zip(np.ndindex(floor.shape), world.shelves.tolist(), strict=True):
        canvas.rectangle(x + 0.02, y + 0.02, 0.96, 0.96, _TILES[floor.item(y, x)])
        if shelf:
            canvas.rectangle(x + 0.08, y + 0.08, 0.84, 0.84, _SHELVES[shelf])
    for cell, direction, loaded in zip(world.cell.tolist(), world.direction.tolist(), world.loaded, strict=True):
        x, y, (across, down) = cell % width + 0.5, cell // width + 0.5, _STEPS[direction]
        canvas.disc(x, y, 0.34, _LOADED_ROBOT if loaded else _ROBOT)
        canvas.disc(x + 0.19 * across, y + 0.19 * down, 0.09, _WHITE)
    return canvas.pixels
