"""The env that plays a scenario: its options, specs, actions and time limit."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.games.game import Game, Outputs
from marl_envs.games.mpe.drawing import draw
from marl_envs.games.mpe.scenarios import SCENARIOS, Scenario, one_hot
from marl_envs.games.mpe.world import Physics, Team, World, each
from marl_envs.specs import Bounded, Categorical, Spec

MOVES = 5  # stay, left, right, down and up


class Mpe(Game[World, Scenario]):
    """A batch of one of mpe2's nine `simple*` games.

    Args:
        name: such as `"simple_spread"` or `"simple_spread_v4"`.
        options: the fields of the scenario, such as `max_cycles` or `N`, and the keywords of `Game`.

    >>> Mpe("simple_tag", num_envs=8, num_good=2).reset()["agent", "observation"].shape
    torch.Size([8, 2, 18])
    """

    def __init__(self, name: str, num_envs: int = 1, seed: int | None = None, **options: Any) -> None:
        name = _without_version(name)
        scenario = SCENARIOS[name](**SCENARIOS[name].take(options))
        super().__init__(f"mpe/{name}", scenario, num_envs, seed, **options)

        teams, landmarks = scenario.teams(), scenario.landmarks()
        playing = [team for team in teams if team.count]
        self._groups = {team.name if len(playing) > 1 else "agents": team for team in playing}
        self._physics = Physics(teams, landmarks, self.device)
        self._extents = each([*teams, *landmarks], "extent", self.device)[:, None]
        names = {key: [f"{team.name}_{i}" for i in range(team.count)] for key, team in self._groups.items()}
        self._set_up_groups(names, {key: self._action_spec(team) for key, team in self._groups.items()})

    def _action_spec(self, team: Team) -> Spec:
        shape, sizes = (*self.batch_size, team.count), [MOVES] * team.moves + [self.scenario.words] * team.speaks
        if self.scenario.continuous_actions:
            return Bounded(0.0, 1.0, (*shape, sum(sizes)))
        return Categorical(int(np.prod(sizes)), shape)

    def _start(self) -> World:
        """Scatter the bodies uniformly, at rest and silent, and draw the goals."""
        envs, scenario, device = self.batch_size[0], self.scenario, self.device
        agents = sum(team.count for team in self._groups.values())
        speakers = sum(team.count for team in self._groups.values() if team.speaks)
        places = (2 * self._uniform(len(self._extents), 2) - 1) * self._extents
        landmarks = places[:, agents:]
        return World(
            position=places[:, :agents],
            velocity=places.new_zeros(envs, agents, 2),
            landmarks=landmarks,
            message=places.new_zeros(envs, speakers, scenario.words),
            goals=torch.randint(max(landmarks.shape[1], 1), (envs, scenario.goals), generator=self.rng, device=device),
            steps=torch.zeros(envs, 1, dtype=torch.int32, device=device),
        )

    def _observe(self) -> Outputs:
        seen = [observation for observation in self.scenario.observe(self.world) if observation.shape[1]]
        outputs: Outputs = {}
        for key, observation in zip(self._groups, seen, strict=True):
            outputs[key, "observation"] = observation
            outputs[key, "mask"] = torch.ones(observation.shape[:2], dtype=torch.bool, device=self.device)
        if self._has_state:
            outputs["state"] = torch.cat([observation.flatten(1) for observation in seen], 1)
        return outputs

    def _step(self, tensordict: TensorDictBase) -> Outputs:
        world, actions = self.world, [(team, tensordict[key, "action"]) for key, team in self._groups.items()]
        if self.scenario.continuous_actions:  # As in mpe2, a weight is clipped, and no gradient passes through a step.
            actions = [(team, action.detach().clamp(0, 1)) for team, action in actions]
        self._physics.advance(world, torch.cat([self._thrust(team, action) for team, action in actions], 1))
        if self.scenario.words:
            world.message = torch.cat([self._message(team, action) for team, action in actions if team.speaks], 1)
        world.steps = world.steps + 1

        rewards = self.scenario.reward(world)[..., None].split([team.count for team, _ in actions], 1)
        paid: Outputs = {(key, "reward"): reward for key, reward in zip(self._groups, rewards, strict=True)}
        succeeded = self.scenario.succeeded(world)
        ends = {"terminated": succeeded, "truncated": (world.steps >= self.scenario.max_cycles) & ~succeeded}
        return self._observe() | paid | ends

    def _thrust(self, team: Team, action: Tensor) -> Tensor:
        """Return the direction in which each agent of `team` accelerates, `[B, count, 2]`."""
        if not team.moves:
            return self.world.velocity.new_zeros(*action.shape[:2], 2)
        weights = action[..., :MOVES] if self.scenario.continuous_actions else one_hot(action % MOVES, MOVES)
        _, left, right, down, up = weights.unbind(-1)
        return torch.stack([right - left, up - down], -1)

    def _message(self, team: Team, action: Tensor) -> Tensor:
        """Return what each agent of `team` says, `[B, count, words]`."""
        if self.scenario.continuous_actions:
            return action[..., -self.scenario.words :]
        return one_hot(action // MOVES if team.moves else action, self.scenario.words)

    def _render(self, index: int) -> np.ndarray:
        return draw(self.scenario, self.world, index)


def _without_version(name: str) -> str:
    for game, scenario in SCENARIOS.items():
        if name in (game, f"{game}_v{scenario.version}", f"{game}-v{scenario.version}"):
            return game
    known = [f"{game}_v{scenario.version}" for game, scenario in SCENARIOS.items()]
    raise ValueError(f"MPE has no torch game {name!r}. Its torch games are {known}, with or without the version.")
