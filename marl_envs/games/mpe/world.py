"""The bodies of a particle world, and the laws by which they move."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus

from marl_envs.games.canvas import Colour


@dataclass(frozen=True, kw_only=True)
class Bodies:
    """Discs of one kind. Solid ones push each other apart. Each coordinate starts within `extent` of the centre."""

    count: int
    colour: Colour
    radius: float = 0.05
    solid: bool = False
    extent: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Team(Bodies):
    """Agents of one kind. They form a group, and are named `<name>_0`, `<name>_1` and so on."""

    name: str
    moves: bool = True
    speaks: bool = False
    acceleration: float = 5.0
    max_speed: float = float("inf")


@dataclass
class World:
    """The state of `B` envs. Agents are in the order of their teams, and landmarks in the order of their kinds."""

    position: Tensor  # [B, agents, 2]
    velocity: Tensor  # [B, agents, 2]
    landmarks: Tensor  # [B, landmarks, 2]
    message: Tensor  # [B, speakers, words]: what each agent that speaks said last
    goals: Tensor  # [B, goals]: indices of landmarks, whose meaning is the scenario's
    steps: Tensor  # [B, 1]

    dt: ClassVar[float] = 0.1
    damping: ClassVar[float] = 0.25
    contact_force: ClassVar[float] = 100.0
    contact_margin: ClassVar[float] = 0.001

    def goal_places(self) -> Tensor:
        """Return where the goals are, `[B, goals, 2]`."""
        return self.landmarks.gather(1, self.goals[..., None].expand(-1, -1, 2))

    def landmarks_seen(self) -> Tensor:
        """Return the offset from each agent to every landmark, `[B, agents, 2 * landmarks]`."""
        return offsets(self.position, self.landmarks).flatten(2)

    def to_others(self) -> Tensor:
        """Return the offset from each agent to every other, `[B, agents, agents - 1, 2]`."""
        return others(self.position) - self.position[:, :, None]


def offsets(origins: Tensor, targets: Tensor) -> Tensor:
    """Return the vector from each of `origins` `[B, n, 2]` to each of `targets` `[B, m, 2]`, as `[B, n, m, 2]`."""
    return targets[:, None] - origins[:, :, None]


def length(vectors: Tensor) -> Tensor:
    """Return the lengths `[...]` of `vectors` `[..., 2]`."""
    x, y = vectors.unbind(-1)
    return (x * x + y * y).sqrt()


def others(values: Tensor) -> Tensor:
    """List for each agent the rows of the other agents, in order: `[B, n, ...]` gives `[B, n, n - 1, ...]`.

    >>> others(torch.tensor([[7, 8, 9]])).tolist()
    [[[8, 9], [7, 9], [7, 8]]]
    """
    agents = torch.arange(values.shape[1], device=values.device)
    slots = agents[:-1]
    return values[:, slots + (slots >= agents[:, None])]


def each(kinds: Sequence[Bodies], field: str, device: torch.device) -> Tensor:
    """Return the value of `field` for each body of `kinds`, `[bodies]`."""
    values = [getattr(kind, field) for kind in kinds for _ in range(kind.count)]
    return torch.tensor(values, dtype=torch.float32, device=device)


class Physics:
    """Moves the agents of `teams`, who are all solid or all not. Solid landmarks come first, and never move."""

    def __init__(self, teams: Sequence[Team], landmarks: Sequence[Bodies], device: torch.device) -> None:
        self.solid = all(team.solid for team in teams)
        self.has_speed_limit = any(team.max_speed < float("inf") for team in teams)
        self.acceleration = each(teams, "acceleration", device)[:, None]
        self.max_speed = each(teams, "max_speed", device)[:, None]
        radius = each(teams, "radius", device)
        # The distances between centres at which an agent touches each other agent, and each obstacle.
        self.agents_touch = radius[:, None] + others(radius[None])[0]
        self.obstacles_touch = radius[:, None] + each([kind for kind in landmarks if kind.solid], "radius", device)

    def advance(self, world: World, thrust: Tensor) -> None:
        """Move every agent by one time step, under its `thrust` `[B, agents, 2]`, which is at most 1 on each axis."""
        force = thrust * self.acceleration
        if self.solid:
            force = force + self._contact(world, world.to_others(), self.agents_touch)
        if obstacles := self.obstacles_touch.shape[1]:
            to_obstacles = offsets(world.position, world.landmarks[:, :obstacles])
            force = force + self._contact(world, to_obstacles, self.obstacles_touch)
        # An agent moves by its old velocity, so an action shows in the position only one step later.
        world.position = world.position + world.velocity * world.dt
        world.velocity = world.velocity * (1 - world.damping) + force * world.dt
        if self.has_speed_limit:
            world.velocity = world.velocity / (length(world.velocity)[..., None] / self.max_speed).clamp_min(1)

    @staticmethod
    def _contact(world: World, to_bodies: Tensor, touch: Tensor) -> Tensor:
        """Return the force `[B, agents, 2]` with which the bodies at `to_bodies` `[B, agents, m, 2]` push back."""
        distance = length(to_bodies)
        depth = (touch - distance) / world.contact_margin
        # Further out the force is below 1e-9, and would soon be a subnormal number, on which a CPU is very slow.
        overlap = torch.where(depth > -20, softplus(depth.clamp_min(-20)) * world.contact_margin, 0)
        push = world.contact_force * overlap / distance.clamp_min(1e-12)
        return -(to_bodies * push[..., None]).sum(2)
