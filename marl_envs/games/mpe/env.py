"""The env that plays a scenario: its options, specs, actions and time limit."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.games.game import Game, Outputs
from marl_envs.games.mpe.drawing import draw
from marl_envs.games.mpe.scenarios import SCENARIOS, checked_option, one_hot
from marl_envs.games.mpe.world import Physics, Team, World, each
from marl_envs.specs import Binary, Bounded, Categorical, Composite, Spec, Unbounded

MOVES = 5  # stay, left, right, down and up


class Mpe(Game[World]):
    """A batch of one of mpe2's nine `simple*` games.

    Args:
        name: such as `"simple_spread"` or `"simple_spread_v4"`.
        max_cycles: the steps of an episode.
        continuous_actions: whether an action is a weight in [0, 1] for each move and then each word. Otherwise it is
            the one number `move + 5 * word`.
        state: False leaves out the root's `state`, which is all the observations joined.
        use_action_mask: has no effect, as no action is ever illegal.
        render_mode: None or `"rgb_array"`. The game can draw itself either way.
        options: the fields of the scenario, such as `N`, and the keywords of `Game`.

    >>> Mpe("simple_tag", num_envs=8, num_good=2).reset()["agent", "observation"].shape
    torch.Size([8, 2, 18])
    """

    def __init__(
        self,
        name: str,
        num_envs: int = 1,
        seed: int | None = None,
        *,
        max_cycles: int = 25,
        continuous_actions: bool = False,
        state: bool | None = True,
        use_action_mask: bool = True,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be None or 'rgb_array' in a torch game, got {render_mode!r}.")
        name = _without_version(name)
        kind = SCENARIOS[name]
        self.scenario = kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})
        self.max_cycles = checked_option("max_cycles", max_cycles, int)
        self.continuous_actions = checked_option("continuous_actions", continuous_actions, bool)
        self._has_state = state is None or checked_option("state", state, bool)
        own = {"max_cycles": self.max_cycles, "continuous_actions": self.continuous_actions, "state": self._has_state}
        super().__init__(f"mpe/{name}", vars(self.scenario) | own, num_envs, seed, **options)

        teams, landmarks = self.scenario.teams(), self.scenario.landmarks()
        playing = [team for team in teams if team.count]
        self._groups = {team.name if len(playing) > 1 else "agents": team for team in playing}
        self._physics = Physics(teams, landmarks, self.device)
        self._extents = each([*teams, *landmarks], "extent", self.device)[:, None]
        self.world = self._drawn_world(torch.Generator(self.device))  # for the shapes; it leaves the seed unused
        self._set_specs()

    def _set_specs(self) -> None:
        envs = self.batch_size
        self.group_map = {key: [f"{team.name}_{i}" for i in range(team.count)] for key, team in self._groups.items()}
        shapes = {key: (*envs, team.count) for key, team in self._groups.items()}

        def with_groups(leaves: dict[Any, Spec]) -> Composite:
            spec = Composite({key: Composite(shape=shape) for key, shape in shapes.items()}, shape=envs)
            return spec.update(leaves)

        kinds = {torch.float32: Unbounded, torch.bool: Binary}
        self.observation_spec = with_groups({key: kinds[x.dtype](x.shape) for key, x in self._observe().items()})
        self.action_spec = with_groups({(key, "action"): self._action_spec(team) for key, team in self._groups.items()})
        self.reward_spec = with_groups({(key, "reward"): Unbounded((*shape, 1)) for key, shape in shapes.items()})
        self.done_spec = with_groups({flag: Binary((*envs, 1)) for flag in ("terminated", "truncated")})

    def _action_spec(self, team: Team) -> Spec:
        shape, sizes = (*self.batch_size, team.count), [MOVES] * team.moves + [self.scenario.words] * team.speaks
        if self.continuous_actions:
            return Bounded(0.0, 1.0, (*shape, sum(sizes)))
        return Categorical(int(np.prod(sizes)), shape)

    def _start(self, **options: Any) -> World:
        if options:
            raise TypeError(f"The MPE games take no reset options, got {min(options)!r}.")
        return self._drawn_world(self.rng)

    def _drawn_world(self, rng: torch.Generator) -> World:
        """Scatter the bodies uniformly, at rest and silent, and draw the goals."""
        envs, scenario, device = self.batch_size[0], self.scenario, self.device
        agents = sum(team.count for team in self._groups.values())
        speakers = sum(team.count for team in self._groups.values() if team.speaks)
        places = (2 * torch.rand(envs, len(self._extents), 2, generator=rng, device=device) - 1) * self._extents
        landmarks = places[:, agents:]
        return World(
            position=places[:, :agents],
            velocity=torch.zeros(envs, agents, 2, device=device),
            landmarks=landmarks,
            message=torch.zeros(envs, speakers, scenario.words, device=device),
            goals=torch.randint(max(landmarks.shape[1], 1), (envs, scenario.goals), generator=rng, device=device),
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
        self._physics.advance(world, torch.cat([self._thrust(team, action) for team, action in actions], 1))
        if self.scenario.words:
            world.message = torch.cat([self._message(team, action) for team, action in actions if team.speaks], 1)
        world.steps = world.steps + 1

        rewards = self.scenario.reward(world)[..., None].split([team.count for team, _ in actions], 1)
        paid: Outputs = {(key, "reward"): reward for key, reward in zip(self._groups, rewards, strict=True)}
        succeeded = self.scenario.succeeded(world)
        ends = {"terminated": succeeded, "truncated": (world.steps >= self.max_cycles) & ~succeeded}
        return self._observe() | paid | ends

    def _thrust(self, team: Team, action: Tensor) -> Tensor:
        """Return the direction in which each agent of `team` accelerates, `[B, count, 2]`."""
        if not team.moves:
            return torch.zeros(*action.shape[:2], 2, device=self.device)
        weights = action[..., :MOVES] if self.continuous_actions else one_hot(action % MOVES, MOVES)
        _, left, right, down, up = weights.unbind(-1)
        return torch.stack([right - left, up - down], -1)

    def _message(self, team: Team, action: Tensor) -> Tensor:
        """Return what each agent of `team` says, `[B, count, words]`."""
        if self.continuous_actions:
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
