"""The maps: which units fight, and where they start."""

import re

import torch
from torch import Tensor

from marl_envs.games.smax.world import KINDS

MAPS = (
    *("3m", "8m", "25m", "5m_vs_6m", "10m_vs_11m", "27m_vs_30m", "2s3z", "3s5z", "3s5z_vs_3s6z", "3s_vs_5z"),
    *("6h_vs_8z", "smacv2_5_units", "smacv2_10_units", "smacv2_20_units"),
)
_LETTERS = {"m": "marine", "s": "stalker", "z": "zealot", "h": "hydralisk"}
_SPREAD = 2  # A unit starts up to this far from its group's centre, along each axis.


class ClassicMap:
    """Fixed armies that start in the west and in the east. The name lists them: `3s_vs_5z`, or `2s3z` for both."""

    def __init__(self, name: str, size: Tensor) -> None:
        first, _, second = name.partition("_vs_")
        allies, enemies = _army(first), _army(second or first)
        self.allies, self.enemies = len(allies), len(enemies)
        self._kinds = torch.tensor(allies + enemies, dtype=torch.int32, device=size.device)
        self._centres = size.new_tensor([(0.25, 0.5)] * self.allies + [(0.75, 0.5)] * self.enemies) * size

    def draw(self, envs: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the units' kinds `[B, U]` and positions `[B, U, 2]`."""
        return self._kinds.repeat(envs, 1), _around(self._centres, _uniform(rng, envs, *self._centres.shape))


class RandomMap:
    """SMACv2's starts: two equal armies of random kinds, which either mirror each other or lay an ambush."""

    def __init__(self, name: str, size: Tensor) -> None:
        self.allies = self.enemies = int(name.split("_")[1])
        self._size, self._corners = size, size.new_tensor([(0, 0), (0, 1), (1, 0), (1, 1)]) * size

    def draw(self, envs: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the units' kinds `[B, U]` and positions `[B, U, 2]`."""
        kinds = torch.randint(len(KINDS), (envs, self.allies), generator=rng, dtype=torch.int32, device=rng.device)
        is_ambush = _uniform(rng, envs, 1, 1) < 0.5
        return kinds.repeat(1, 2), torch.where(is_ambush, self._ambush(envs, rng), self._mirrored(envs, rng))

    def _mirrored(self, envs: int, rng: torch.Generator) -> Tensor:
        """Scatter the allies over the western half, and put each enemy opposite one of them."""
        x, y = (_uniform(rng, envs, self.allies, 2) * self._size).unbind(-1)
        return torch.stack([torch.cat([x / 2, self._size[0] - x / 2], 1), y.repeat(1, 2)], -1)

    def _ambush(self, envs: int, rng: torch.Generator) -> Tensor:
        """Put either army in the middle, and the other in four groups, each somewhere on the way to a corner."""
        middle, shape = self._size / 2, (envs, self.allies, 2)
        groups = self._corners + _uniform(rng, envs, 4, 1) * (middle - self._corners)
        group = torch.randint(4, (envs, self.allies, 1), generator=rng, device=rng.device)
        inside = _around(middle, _uniform(rng, *shape))
        outside = _around(groups.gather(1, group.expand(shape)), _uniform(rng, *shape))
        allies_inside = _uniform(rng, envs, 1, 1) < 0.5
        return torch.where(allies_inside, torch.cat([inside, outside], 1), torch.cat([outside, inside], 1))


def make_map(name: str, size: Tensor) -> ClassicMap | RandomMap:
    if name not in MAPS:
        raise ValueError(f"SMAX has no map {name!r}. Its maps are {list(MAPS)}.")
    return RandomMap(name, size) if name.startswith("smacv2") else ClassicMap(name, size)


def _army(name: str) -> list[int]:
    squads = re.findall(r"(\d+)(\D)", name)
    return [list(KINDS).index(_LETTERS[letter]) for count, letter in squads for _ in range(int(count))]


def _uniform(rng: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=rng, dtype=torch.float32, device=rng.device)


def _around(centre: Tensor, uniform: Tensor) -> Tensor:
    return centre + _SPREAD * (2 * uniform - 1)
