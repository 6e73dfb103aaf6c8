"""The env that plays a battle: its options, specs, observations, rewards and ends."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.counts import checked_count
from marl_envs.games.game import Game, Options, Outputs, checked_number
from marl_envs.games.smax.drawing import draw
from marl_envs.games.smax.enemy import enemy_actions
from marl_envs.games.smax.maps import MAPS, make_map
from marl_envs.games.smax.world import ATTACK, KINDS, STOP, TICK, Stats, World, fight, heading, offsets, pushed_apart
from marl_envs.specs import Binary, Composite, Unbounded


@dataclass
class Rules(Options):
    """The options of JaxMARL's `HeuristicEnemySMAX`."""

    max_steps: int = 100
    """As in JaxMARL, an undecided battle is truncated one step later than this."""
    won_battle_bonus: float = 1.0
    walls_cause_death: bool = True
    see_enemy_actions: bool = True
    enemy_shoots: bool = True
    attack_mode: str = "closest"
    """How an enemy picks a new target: `"closest"` or `"random"`."""
    map_width: int = 32
    map_height: int = 32

    settable = (
        "max_steps",
        "won_battle_bonus",
        "walls_cause_death",
        "see_enemy_actions",
        "enemy_shoots",
        "attack_mode",
    )

    def __post_init__(self) -> None:
        for name in ("max_steps", "map_width", "map_height"):
            self._store(**{name: checked_count(name, getattr(self, name), 1)})
        if self.attack_mode not in ("closest", "random"):
            raise ValueError(f"attack_mode must be 'closest' or 'random', got {self.attack_mode!r}.")
        self._store(won_battle_bonus=checked_number("won_battle_bonus", self.won_battle_bonus))
        self._store_switches("walls_cause_death", "see_enemy_actions", "enemy_shoots")


class Smax(Game[World, Rules]):
    """A batch of battles on one of JaxMARL's maps. The agents are the allies, and a script plays the enemies.

    Args:
        name: such as `"2s3z"` or `"smacv2_5_units"`. `available()` lists the maps.
        backend: can only be `"torch"`, as SMAX has no Python original.
        options: the fields of `Rules`, and the keywords of `Game`.

    >>> Smax("2s3z", num_envs=8).reset()["agents", "observation"].shape
    torch.Size([8, 5, 127])
    """

    def __init__(
        self, name: str, num_envs: int = 1, seed: int | None = None, *, backend: str = "torch", **options: Any
    ) -> None:
        if backend != "torch":
            raise ValueError(f"backend must be 'torch', as SMAX has no Python original, got {backend!r}.")
        rules = Rules(**Rules.take(options))
        super().__init__(f"smax/{name}", rules, num_envs, seed, **options)

        self._size = self._constant([rules.map_width, rules.map_height])
        self._map = make_map(name, self._size)
        self._table = self._constant(list(KINDS.values()))
        allies, units = self._map.allies, range(self._map.allies + self._map.enemies)
        self._is_enemy = self._constant([unit >= allies for unit in units], torch.bool)
        self._others = self._constant([[*units[:ally], *units[ally + 1 :]] for ally in range(allies)], torch.int64)
        self._set_up(allies, actions=ATTACK + self._map.enemies)

        # As in SMAC, the team has one reward, and each unit ends by itself.
        envs, agents = self.batch_size, (*self.batch_size, allies)
        flags = Composite({flag: Binary((*agents, 1)) for flag in ("terminated", "truncated")}, shape=agents)
        self.observation_spec["info", "battle_won"] = Unbounded(envs, dtype=torch.bool)
        self.reward_spec = Composite({"reward": Unbounded((*envs, 1))}, shape=envs)
        self.done_spec = Composite({"agents": flags}, shape=envs)

    @staticmethod
    def available() -> list[str]:
        """Return the names of the maps."""
        return list(MAPS)

    def _stats(self, kind: Tensor) -> Stats[Tensor]:
        return Stats(*(column[kind] for column in self._table.unbind(1)))

    # Playing.

    def _start(self) -> World:
        kind, position = self._map.draw(self.batch_size[0], self.rng)
        stats = self._stats(kind)
        position = pushed_apart(position, stats.radius, stats.health > 0)
        return World(
            kind=kind,
            position=position,
            health=stats.health,
            cooldown=torch.zeros_like(stats.health),
            action=torch.full_like(kind, STOP),
            goal=self._size - position[:, self._map.allies :],
            steps=torch.zeros_like(kind[:, :1]),
        )

    def _draws(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return a step's uniform draws: for each unit's reload, and for whom each enemy chases and aims at."""
        delay, chase = self._uniform(len(self._is_enemy)), self._uniform(self._map.enemies)
        return delay, chase, self._uniform(self._map.enemies) if self.scenario.attack_mode == "random" else None

    def _step(self, tensordict: TensorDictBase) -> Outputs:
        world, allies, stats = self.world, self._map.allies, self._stats(self.world.kind)
        (delay, chase, aim), health_before = self._draws(), world.health
        scripted = enemy_actions(world, stats, chase, aim, self.scenario.enemy_shoots)
        world.action = torch.cat([tensordict["agents", "action"], scripted], 1).int()
        fight(world, stats, stats.cooldown + (3 * delay - 1) * TICK, self._size, self.scenario.walls_cause_death)
        world.steps = world.steps + 1

        damage = ((health_before - world.health) / stats.health)[:, allies:].mean(1)
        # The battle is over once every agent has ended. A win ends the survivors too.
        fights_on = (world.health[:, :allies] > 0) & (world.health[:, allies:] > 0).any(1, keepdim=True)
        return self._observe() | {
            "reward": (damage + self.scenario.won_battle_bonus * self._has_won())[:, None],
            ("agents", "terminated"): ~fights_on[..., None],
            ("agents", "truncated"): (fights_on & (world.steps > self.scenario.max_steps))[..., None],
        }

    def _has_won(self) -> Tensor:
        """Say whether only allies are left, `[B]`. If nobody is left, it is a draw."""
        alive = self.world.health > 0
        return alive[:, : self._map.allies].any(1) & ~alive[:, self._map.allies :].any(1)

    # Observing.

    def _observe(self) -> Outputs:
        world, allies, stats = self.world, self._map.allies, self._stats(self.world.kind)
        alive = world.health > 0
        outputs: Outputs = {
            ("agents", "observation"): self._observation(stats),
            ("agents", "mask"): alive[:, :allies],
            ("info", "battle_won"): self._has_won(),
        }
        if self._has_mask:
            may_move, (_, _, distance) = alive[:, :allies, None], offsets(*world.position.tensor_split([allies], 1))
            may_attack = may_move & alive[:, None, allies:] & (distance < stats.range[:, :allies, None])
            legal = [may_move.expand(-1, -1, STOP), torch.ones_like(may_move), may_attack]
            outputs["agents", "action_mask"] = torch.cat(legal, 2)
        if self._has_state:
            units = self._own_features(stats, world.position, world.cooldown).flatten(1)
            outputs["state"] = torch.cat([units, self._is_enemy.expand_as(world.kind).float(), world.kind.float()], 1)
        return outputs

    def _observation(self, stats: Stats[Tensor]) -> Tensor:
        """Return 13 features of each other unit, or zeros if it is out of sight, and then 10 of the agent itself."""
        world, allies, others = self.world, self._map.allies, self._others
        alive, sight = world.health > 0, stats.sight[:, :allies, None]
        cooldown = (world.cooldown / stats.cooldown).clamp(0, 1)
        x, y = (place[:, others] - place[:, :allies, None] for place in world.position.unbind(-1))  # [B, A, U - 1]
        visible = ((x * x + y * y).sqrt() < sight) & alive[:, :allies, None] & alive[:, others]

        health, offset = (world.health / stats.health)[:, others, None], torch.stack([x / sight, y / sight], -1)
        rest = torch.cat([self._last_actions(), cooldown[..., None], self._kinds()], -1)[:, others]
        seen = torch.cat([torch.where(visible[..., None], part, 0) for part in (health, offset, rest)], -1)
        return torch.cat(
            [seen.flatten(2), self._own_features(stats, world.position / self._size, cooldown)[:, :allies]], 2
        )

    def _last_actions(self) -> Tensor:
        """Return each unit's last move, and its last attack as a share of its highest action, `[B, U, 3]`."""
        action = self.world.action
        if not self.scenario.see_enemy_actions:
            action = torch.where(self._is_enemy, STOP, action)
        highest = STOP + torch.where(self._is_enemy, self._map.allies, self._map.enemies).float()
        return torch.cat([heading(action), (action * (action >= ATTACK) / highest)[..., None]], -1)

    def _own_features(self, stats: Stats[Tensor], position: Tensor, cooldown: Tensor) -> Tensor:
        """Return each unit's share of health, `position`, `cooldown` and kind, or zeros if it is dead, `[B, U, 10]`."""
        health = (self.world.health / stats.health)[..., None]
        return torch.where(health > 0, torch.cat([health, position, cooldown[..., None], self._kinds()], -1), 0)

    def _kinds(self) -> Tensor:
        return (self.world.kind[..., None] == torch.arange(len(KINDS), device=self.device)).float()

    def _render(self, index: int) -> np.ndarray:
        return draw(self.world, index, *self._size.tolist())
