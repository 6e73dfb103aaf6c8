"""The rules of the kitchen. In shapes, `B` counts the envs, `C` the cells, and 2 the cooks."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from marl_envs.games.overcooked.layouts import COUNTER, DISHES, FLOOR, HATCH, ONIONS, POT, TILES, Layout

NORTH, SOUTH, EAST, WEST, STAY, INTERACT = range(6)
NOTHING, FULL_SOUP, ONION, DISH = 0, 3, 4, 5  # The items. 1 to 3 are soups of that many onions.
IDLE = -1


@dataclass
class World:
    cell: Tensor
    """`[B, 2]`, where each cook stands."""
    facing: Tensor
    """`[B, 2]`, from `NORTH` to `WEST`."""
    held: Tensor
    """`[B, 2]`, the item in each cook's hands."""
    item: Tensor
    """`[B, C]`, what is on each counter and in each pot."""
    timer: Tensor
    """`[B, C]`, the steps until a pot's soup is ready, or `IDLE` until it is started. It is 0 on other cells."""
    steps: Tensor
    """`[B, 1]`"""


class Deeds(NamedTuple):
    """What a cook did that earns a reward, as bools."""

    added_onion: Tensor
    took_useful_dish: Tensor
    took_soup: Tensor
    served_order: Tensor


class Kitchen:
    def __init__(self, layout: Layout, cook_time: int, device: torch.device | None) -> None:
        def numbers(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.cook_time = cook_time
        self._tiles, self._starts = numbers(layout.tiles), numbers(layout.starts)
        self._cells = numbers(list(range(len(layout.tiles))))
        self._strides = numbers([-1, 1, layout.height, -layout.height, 0, 0])  # how each action changes the cell
        self._directions = numbers([NORTH, SOUTH, EAST, WEST])
        self._tile_layers = (self._tiles[:, None] == numbers(list(range(POT, len(TILES))))).float()

    def start(self, envs: int) -> World:
        """Every episode starts the same way: all is empty, and the cooks face north."""
        cell, timer = self._starts.repeat(envs, 1), (IDLE * (self._tiles == POT).int()).repeat(envs, 1)
        facing, held, item = torch.full_like(cell, NORTH), torch.full_like(cell, NOTHING), torch.zeros_like(timer)
        return World(cell, facing, held, item, timer, steps=torch.zeros_like(cell[:, :1]))

    def advance(self, world: World, action: Tensor) -> Deeds:
        """The cooks interact in turn, then both move, and then the pots cook. The deeds are `[B, 2]`."""
        # The original does not count a full pot that has yet to be started.
        in_use = (world.item != NOTHING) & ((world.timer != IDLE) | (world.item != FULL_SOUP))
        pots_in_use = (in_use & (self._tiles == POT)).sum(1, keepdim=True, dtype=torch.int32)
        deeds = [self._interact(world, cook, action[:, cook, None] == INTERACT, pots_in_use) for cook in (0, 1)]
        self._move(world, action)
        world.timer = torch.where(world.timer > 0, world.timer - 1, world.timer)
        world.steps = world.steps + 1
        return Deeds(*(torch.cat(both, 1) for both in zip(*deeds, strict=True)))

    def _interact(self, world: World, cook: int, interacts: Tensor, pots_in_use: Tensor) -> Deeds:
        """Let one cook use the tile ahead. The arguments and the deeds are `[B, 1]`."""
        ahead, held = world.cell[:, cook, None] + self._strides[world.facing[:, cook, None]], world.held[:, cook, None]
        tile = torch.where(interacts, self._tiles[ahead], FLOOR)
        item, timer = world.item.gather(1, ahead.long()), world.timer.gather(1, ahead.long())
        empty_handed, at_idle_pot = held == NOTHING, (tile == POT) & (timer == IDLE)

        swaps = (tile == COUNTER) & (empty_handed | (item == NOTHING))
        takes_onion, takes_dish = (tile == ONIONS) & empty_handed, (tile == DISHES) & empty_handed
        adds_onion = at_idle_pot & (held == ONION) & (item != FULL_SOUP)
        starts_pot = at_idle_pot & empty_handed & (item != NOTHING)
        takes_soup = (tile == POT) & (held == DISH) & (timer == 0)
        serves = (tile == HATCH) & ~empty_handed & (held <= FULL_SOUP)
        dishes_held = (world.held == DISH).sum(1, keepdim=True, dtype=torch.int32)
        needs_dish = (dishes_held < pots_in_use) & ~(world.item == DISH).any(1, keepdim=True)

        hands = _changed(
            held, (swaps | takes_soup, item), (takes_onion, ONION), (takes_dish, DISH), (adds_onion | serves, NOTHING)
        )
        item = _changed(item, (swaps, held), (adds_onion, item + 1), (takes_soup, NOTHING))
        timer = _changed(timer, (starts_pot, self.cook_time), (takes_soup, IDLE))
        world.held = torch.cat([world.held[:, :cook], hands, world.held[:, cook + 1 :]], 1)
        world.item = torch.where(self._cells == ahead, item, world.item)
        world.timer = torch.where(self._cells == ahead, timer, world.timer)
        return Deeds(adds_onion, takes_dish & needs_dish, takes_soup, serves & (held == FULL_SOUP))

    def _move(self, world: World, action: Tensor) -> None:
        """If the cooks would meet or swap places, both stay. They turn either way."""
        ahead = world.cell + self._strides[action]
        goal = torch.where(self._tiles[ahead] == FLOOR, ahead, world.cell)
        clash = (goal[:, :1] == goal[:, 1:]) | (goal == world.cell.flip(1)).all(1, keepdim=True)
        world.cell = torch.where(clash, world.cell, goal)
        world.facing = torch.where(action < STAY, action, world.facing)

    def encode(self, world: World, urgent: Tensor) -> Tensor:
        """Return each cook's view, `[B, 2, C, 26]`. `urgent` `[B, 1]` says that the episode is about to end."""
        is_at = world.cell[..., None] == self._cells  # [B, 2, C]
        faces = is_at[..., None] & (world.facing[..., None] == self._directions)[:, :, None]
        cooks = [is_at[..., None], is_at.flip(1)[..., None], faces, faces.flip(1)]  # A cook sees itself first.

        item = world.item + (is_at * world.held[..., None]).sum(1, dtype=torch.int32)
        onions, tomatoes = torch.where(item <= FULL_SOUP, item, 0), torch.zeros_like(item)
        waiting, cooked = onions * (world.timer == IDLE), onions * (world.timer != IDLE)
        soups = [waiting, tomatoes, cooked, tomatoes, world.timer.relu(), (onions > 0) & (world.timer == 0)]
        things = [layer[:, None, :, None] for layer in (*soups, item == DISH, item == ONION, tomatoes, urgent)]
        return torch.cat(
            [layers.float().expand(*is_at.shape, -1) for layers in (*cooks, self._tile_layers, *things)], -1
        )


def _changed(value: Tensor, *cases: tuple[Tensor, Tensor | int]) -> Tensor:
    """Return `value`, with each case's new value wherever its condition holds."""
    for condition, new in cases:
        value = torch.where(condition, new, value)
    return value
