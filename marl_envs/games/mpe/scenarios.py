"""The nine games: who plays, what each agent sees, and what it is paid. A scenario's fields are its options."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import torch
from torch import Tensor

from marl_envs.counts import checked_count
from marl_envs.games.game import Options, checked_number
from marl_envs.games.mpe.world import Bodies, Team, World, length, offsets, others

RED, DARK_RED, GREEN, BLUE, GREY = (226, 92, 84), (150, 44, 48), (62, 168, 110), (72, 120, 214), (92, 98, 112)
GOLD, PALE_GREEN = (236, 176, 52), (176, 220, 170)


@dataclass
class Scenario(Options, ABC):
    """The rules of one game."""

    max_cycles: int = 25
    continuous_actions: bool = False
    """Whether an action is a weight in [0, 1] for each move and then each word, or the one number `move + 5 * word`."""

    settable = ("max_cycles", "local_ratio", "terminate_on_success")
    version: ClassVar[int] = 3  # that of the original, which an id may name
    words: ClassVar[int] = 0  # the size of a message
    goals: ClassVar[int] = 0  # how many landmarks are drawn at the start of an episode, with replacement

    def __post_init__(self) -> None:
        """A bool is a switch, an int is a count, and a float is a proportion."""
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is bool:
                self._store_switches(name)
            elif field.type is int:
                self._store(**{name: checked_count(name, value, 0 if name in ("num_obstacles", "num_forests") else 1)})
            elif 0 <= checked_number(name, value) <= 1:
                self._store(**{name: float(value)})
            else:
                raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}.")

    @abstractmethod
    def teams(self) -> list[Team]:
        """List the agents."""

    @abstractmethod
    def landmarks(self) -> list[Bodies]:
        """List the landmarks, with the solid ones first."""

    @abstractmethod
    def observe(self, world: World) -> list[Tensor]:
        """Return each team's observations, `[B, count, features]`."""

    @abstractmethod
    def reward(self, world: World) -> Tensor:
        """Return each agent's reward, `[B, agents]`."""

    def succeeded(self, world: World) -> Tensor:
        """Return which envs end before their time limit, `[B, 1]`."""
        return torch.zeros_like(world.steps, dtype=torch.bool)


def joined(*parts: Tensor) -> Tensor:
    """Join the `parts` of an observation, each `[B, n, ...]`, into `[B, n, features]`."""
    return torch.cat([part.flatten(2) for part in parts], -1)


def one_hot(indices: Tensor, size: int) -> Tensor:
    """Encode `indices` `[...]` as float32 `[..., size]`."""
    return (indices[..., None] == torch.arange(size, device=indices.device)).float()


def boundary_penalty(position: Tensor) -> Tensor:
    """Return what agents at `position` `[B, n, 2]` pay for leaving the arena, `[B, n]`: up to 10 on each axis."""
    out = position.abs()
    return torch.where(out < 1, 10 * (out - 0.9).clamp_min(0), (2 * out - 2).exp().clamp_max(10)).sum(-1)


@dataclass
class Simple(Scenario):
    """One agent walks to one landmark."""

    def teams(self) -> list[Team]:
        return [Team(name="agent", count=1, colour=BLUE)]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=1, colour=RED)]

    def observe(self, world: World) -> list[Tensor]:
        return [joined(world.velocity, world.landmarks_seen())]

    def reward(self, world: World) -> Tensor:
        return -(world.landmarks - world.position).square().sum(-1)


@dataclass
class Spread(Scenario):
    """`N` agents cover `N` landmarks. `local_ratio` weighs an agent's own collisions against the team's distances."""

    N: int = 3
    local_ratio: float = 0.5
    terminate_on_success: bool = False

    version = 4
    radius: ClassVar[float] = 0.15

    def teams(self) -> list[Team]:
        return [Team(name="agent", count=self.N, colour=BLUE, radius=self.radius, solid=True)]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=self.N, colour=GREY)]

    def observe(self, world: World) -> list[Tensor]:
        to_others = world.to_others()
        silence = torch.zeros_like(to_others)  # Each other agent has room for a message, but none speaks.
        return [joined(world.velocity, world.position, world.landmarks_seen(), to_others, silence)]

    def reward(self, world: World) -> Tensor:
        collisions = (length(world.to_others()) < 2 * self.radius).float().sum(-1)
        uncovered = self._gaps(world).sum(-1, keepdim=True)
        return -(self.local_ratio * collisions + (1 - self.local_ratio) * uncovered)

    def succeeded(self, world: World) -> Tensor:
        if not self.terminate_on_success:
            return super().succeeded(world)
        return (self._gaps(world) < 0.1).all(-1, keepdim=True)

    def _gaps(self, world: World) -> Tensor:
        """Return the distance from each landmark to the nearest agent, `[B, N]`."""
        return length(offsets(world.position, world.landmarks)).amin(1)


@dataclass
class Adversary(Scenario):
    """`N` agents know which of `N` landmarks is the goal. They must reach it without showing it to an adversary."""

    N: int = 2

    goals = 1

    def teams(self) -> list[Team]:
        return [
            Team(name="adversary", count=1, colour=RED, radius=0.15),
            Team(name="agent", count=self.N, colour=BLUE, radius=0.15),
        ]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=self.N, colour=GREY, radius=0.08)]

    def observe(self, world: World) -> list[Tensor]:
        seen = joined(world.landmarks_seen(), world.to_others())
        return [seen[:, :1], joined(world.goal_places() - world.position[:, 1:], seen[:, 1:])]

    def reward(self, world: World) -> Tensor:
        adversary, agents = length(world.goal_places() - world.position).split([1, self.N], 1)
        lead = adversary - agents.amin(1, keepdim=True)
        return torch.cat([-adversary, lead.expand_as(agents)], 1)


@dataclass
class Push(Scenario):
    """An agent walks to its goal. An adversary, who is not told which landmark that is, shoves it away."""

    goals = 1

    def teams(self) -> list[Team]:
        return [
            Team(name="adversary", count=1, colour=RED, solid=True),
            Team(name="agent", count=1, colour=BLUE, solid=True),
        ]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=2, colour=GREY)]

    def observe(self, world: World) -> list[Tensor]:
        velocity, landmarks, other = world.velocity, world.landmarks_seen(), world.to_others()
        # The agent sees colours: the landmarks are green and blue, and it is tinted like its goal.
        green_and_blue = 0.1 + 0.8 * one_hot(torch.arange(1, 3, device=velocity.device), 3).expand(
            len(velocity), 1, 2, 3
        )
        tint = 0.25 + 0.5 * one_hot(world.goals + 1, 3)
        to_goal = world.goal_places() - world.position[:, 1:]
        return [
            joined(velocity, landmarks, other)[:, :1],
            joined(velocity[:, 1:], to_goal, tint, landmarks[:, 1:], green_and_blue, other[:, 1:]),
        ]

    def reward(self, world: World) -> Tensor:
        adversary, agent = length(world.goal_places() - world.position).unbind(1)
        return torch.stack([agent - adversary, -agent], 1)


@dataclass
class Reference(Scenario):
    """Each of two agents knows the other's goal, and is paid for talking it there. `local_ratio` is its own share."""

    local_ratio: float = 0.5

    words, goals = 10, 2

    def teams(self) -> list[Team]:
        return [Team(name="agent", count=2, colour=GREY, speaks=True)]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=1, colour=colour) for colour in (RED, GREEN, BLUE)]

    def observe(self, world: World) -> list[Tensor]:
        goal_colour = 0.25 + 0.5 * one_hot(world.goals, 3)
        return [joined(world.velocity, world.landmarks_seen(), goal_colour, others(world.message))]

    def reward(self, world: World) -> Tensor:
        own = -length(world.goal_places() - others(world.position)[:, :, 0])
        return self.local_ratio * own + (1 - self.local_ratio) * own.mean(1, keepdim=True)


@dataclass
class SpeakerListener(Scenario):
    """A speaker, who cannot move, sees the goal's colour. A listener, who cannot speak, must go there."""

    version, words, goals = 4, 3, 1

    def teams(self) -> list[Team]:
        return [
            Team(name="speaker", count=1, colour=GREY, radius=0.075, moves=False, speaks=True),
            Team(name="listener", count=1, colour=GOLD, radius=0.075),
        ]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=1, colour=colour, radius=0.04) for colour in (RED, GREEN, BLUE)]

    def observe(self, world: World) -> list[Tensor]:
        goal_colour = 0.15 + 0.5 * one_hot(world.goals, 3)
        return [goal_colour, joined(world.velocity[:, 1:], world.landmarks_seen()[:, 1:], world.message)]

    def reward(self, world: World) -> Tensor:
        return -(world.goal_places() - world.position[:, 1:]).square().sum(-1).expand(-1, 2)


@dataclass
class Crypto(Scenario):
    """Alice tells Bob a secret bit, under a key that they share, while Eve listens. `goals` is the secret and key."""

    words, goals = 4, 2

    def teams(self) -> list[Team]:
        colours = {"eve": RED, "bob": GREEN, "alice": BLUE}
        return [Team(name=name, count=1, colour=colour, moves=False, speaks=True) for name, colour in colours.items()]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=2, colour=GREY)]

    def observe(self, world: World) -> list[Tensor]:
        secret, key = one_hot(world.goals, self.words).split(1, 1)
        cipher = world.message[:, 2:]
        return [cipher, joined(key, cipher), joined(secret, key)]

    def reward(self, world: World) -> Tensor:
        guesses, secret = world.message[:, :2], one_hot(world.goals[:, :1], self.words)
        error = (guesses - secret).square().sum(-1)
        eve, bob = torch.where((guesses != 0).any(-1), error, 0).unbind(1)  # A guess of all zeros costs nothing.
        return torch.stack([-eve, eve - bob, eve - bob], 1)


@dataclass
class Chase(Scenario):
    """What tag and world_comm share: slow adversaries, who come first, chase quick prey around obstacles."""

    num_good: int = 1
    num_adversaries: int = 3
    num_obstacles: int = 2

    chaser: ClassVar = Team(
        name="adversary", count=1, colour=RED, radius=0.075, solid=True, acceleration=3.0, max_speed=1.0
    )
    prey: ClassVar = Team(name="agent", count=1, colour=GREEN, solid=True, acceleration=4.0, max_speed=1.3)

    def teams(self) -> list[Team]:
        return [replace(self.chaser, count=self.num_adversaries), replace(self.prey, count=self.num_good)]

    def landmarks(self) -> list[Bodies]:
        return [Bodies(count=self.num_obstacles, colour=GREY, radius=0.2, solid=True, extent=0.9)]

    def _sides(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Split `values` `[B, agents, ...]` into those of the adversaries and those of the prey."""
        return values[:, : self.num_adversaries], values[:, self.num_adversaries :]

    def _distances(self, world: World) -> Tensor:
        """Return the distance from each adversary to each prey, `[B, adversaries, prey]`."""
        return length(offsets(*self._sides(world.position)))

    def _catches(self, world: World) -> Tensor:
        """Count the adversaries that touch each prey, `[B, prey]`."""
        return (self._distances(world) < self.chaser.radius + self.prey.radius).float().sum(1)

    def _prey_velocities(self, of_others: Tensor) -> tuple[Tensor, Tensor]:
        """Pick the prey out of the velocities that each agent sees, `[B, agents, agents - 1, 2]`, for both sides."""
        by_adversaries, by_prey = self._sides(of_others)
        return by_adversaries[:, :, self.num_adversaries - 1 :], by_prey[:, :, self.num_adversaries :]


@dataclass
class Tag(Chase):
    """Each touch costs the prey 10, and pays every adversary 10. The prey also pay for leaving the arena."""

    terminate_on_success: bool = False

    version = 4

    def observe(self, world: World) -> list[Tensor]:
        seen = self._sides(joined(world.velocity, world.position, world.landmarks_seen(), world.to_others()))
        return list(map(joined, seen, self._prey_velocities(others(world.velocity))))

    def reward(self, world: World) -> Tensor:
        catches = self._catches(world)
        adversaries = 10 * catches.sum(1, keepdim=True).expand(-1, self.num_adversaries)
        return torch.cat([adversaries, -10 * catches - boundary_penalty(self._sides(world.position)[1])], 1)

    def succeeded(self, world: World) -> Tensor:
        if not self.terminate_on_success:
            return super().succeeded(world)
        return (self._catches(world) > 0).all(-1, keepdim=True)


@dataclass
class WorldComm(Chase):
    """Tag with food for the prey and forests to hide in. The first adversary sees everyone, and talks to the rest."""

    num_good: int = 2
    num_adversaries: int = 4
    num_obstacles: int = 1
    num_food: int = 2
    num_forests: int = 2

    words = 4
    prey: ClassVar = replace(Chase.prey, radius=0.045)
    food: ClassVar = Bodies(count=1, colour=GOLD, radius=0.03, extent=0.9)
    forest: ClassVar = Bodies(count=1, colour=PALE_GREEN, radius=0.3, extent=0.9)

    def teams(self) -> list[Team]:
        leader = replace(self.chaser, name="leadadversary", colour=DARK_RED, speaks=True)
        return [leader, replace(self.chaser, count=self.num_adversaries - 1), replace(self.prey, count=self.num_good)]

    def landmarks(self) -> list[Bodies]:
        food, forests = replace(self.food, count=self.num_food), replace(self.forest, count=self.num_forests)
        return [*super().landmarks(), food, forests]

    def observe(self, world: World) -> list[Tensor]:
        inside = self._in_forests(world)
        visible = self._visible(inside)[..., None]
        to_others = torch.where(visible, world.to_others(), 0)
        seen, seen_by_prey = self._sides(joined(world.velocity, world.position, world.landmarks_seen(), to_others))
        velocities, velocities_by_prey = self._prey_velocities(torch.where(visible, others(world.velocity), 0))
        forests, forests_of_prey = self._sides(2 * inside.float() - 1)
        adversaries = joined(seen, velocities, forests, world.message.expand(-1, self.num_adversaries, -1))
        return [adversaries[:, :1], adversaries[:, 1:], joined(seen_by_prey, forests_of_prey, velocities_by_prey)]

    def reward(self, world: World) -> Tensor:
        catches, prey = self._catches(world), self._sides(world.position)[1]
        to_food = length(offsets(prey, world.landmarks.narrow(1, self.num_obstacles, self.num_food)))
        meals = (to_food < self.prey.radius + self.food.radius).float().sum(-1)
        for_adversaries = 5 * catches.sum(1, keepdim=True) - 0.1 * self._distances(world).amin(-1)
        for_prey = 2 * meals - 0.05 * to_food.amin(-1) - 5 * catches - 2 * boundary_penalty(prey)
        return torch.cat([for_adversaries, for_prey], 1)

    def _in_forests(self, world: World) -> Tensor:
        """Return whether each agent touches each forest, `[B, agents, forests]`."""
        forests = world.landmarks[:, self.num_obstacles + self.num_food :]
        adversaries, prey = self._sides(length(offsets(world.position, forests)) - self.forest.radius)
        return torch.cat([adversaries < self.chaser.radius, prey < self.prey.radius], 1)

    def _visible(self, inside: Tensor) -> Tensor:
        """Return whom each agent sees, `[B, agents, agents - 1]`: those in its forest, or like it in the open."""
        in_the_open = ~inside.any(-1)
        together = (inside[:, :, None] & others(inside)).any(-1) | (in_the_open[..., None] & others(in_the_open))
        is_leader = torch.arange(inside.shape[1], device=inside.device) == 0
        return together | is_leader[:, None]


SCENARIOS: dict[str, type[Scenario]] = {
    "simple": Simple,
    "simple_adversary": Adversary,
    "simple_crypto": Crypto,
    "simple_push": Push,
    "simple_reference": Reference,
    "simple_speaker_listener": SpeakerListener,
    "simple_spread": Spread,
    "simple_tag": Tag,
    "simple_world_comm": WorldComm,
}
