"""Corrections for the scenarios that come with VMAS, which no trial can find out."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def _bundled_file(method: Any) -> str | None:
    """Return the name of the bundled scenario whose file defines `method`, or None if it is defined elsewhere."""
    import vmas

    file = Path(getattr(getattr(method, "__code__", None), "co_filename", ""))
    return file.stem if file.is_relative_to(Path(vmas.__file__).parent / "scenarios") else None


@functools.lru_cache(maxsize=256)
def _bundled_name(cls: type) -> str | None:
    """Return the name of the bundled scenario that this class is or extends."""
    return next(filter(None, (_bundled_file(vars(base).get("make_world")) for base in cls.__mro__)), None)


def shared_redraws(scenario: Any) -> str | None:
    """Return "hold" for a bundled reset, whose shared values (masses, timers) must not change in an open episode."""
    return "hold" if _bundled_file(scenario.reset_world_at) else None


def clear_last_episode(scenario: Any, index: int | None) -> None:
    """Clear what the scenario's own reset would carry into the next episode of env `index`, or of every env."""
    from vmas.simulator.utils import TorchUtils

    def with_rows(old: Tensor, new: Tensor) -> Tensor:
        return new if index is None else TorchUtils.where_from_index(index, new, old)

    name = _bundled_name(scenario.__class__)
    if name in ("give_way", "goal", "circle_trajectory"):  # With dt_delay, these queue the actions.
        for owner in (scenario, *scenario.world.agents):
            if queue := getattr(owner, "input_queue", None):
                queue[:] = [with_rows(action, torch.zeros_like(action)) for action in queue]
    elif name == "wind_flocking":  # Each step rescales the wind on the big agent.
        scenario.big_agent.gravity = with_rows(scenario.big_agent.gravity, scenario.wind)
    elif name == "road_traffic":  # The first reward compares its steering with the step before.
        for ring in (scenario.observations.past_action_vel, scenario.observations.past_action_steering):
            ring.buffer[:, slice(None) if index is None else index] = 0


def clear_last_seed(scenario: Any) -> None:
    """Clear what a scenario keeps across episodes on purpose, so that a seed repeats."""
    if (
        _bundled_name(scenario.__class__) == "road_traffic"
    ):  # With map_type="2", episodes may start before a past crash.
        scenario.initial_state_buffer.reset()


def draws_depend_on_other_envs(scenario: Any) -> bool:
    """Return whether this is `football` with a scripted team, which draws only for envs where it has the ball."""
    teams = (
        (scenario.red_controller, scenario.blue_controller) if _bundled_name(scenario.__class__) == "football" else ()
    )
    return any(team is not None and not team.disabled for team in teams)


class Histories:
    """`road_traffic`'s ring buffers, which hold a row for each env but one write position for all of them.

    A reset moves that position. As it is put back for the open episodes, the new episodes' rows must move with it.
    """

    def __init__(self, scenario: Any) -> None:
        has_rings = _bundled_name(scenario.__class__) == "road_traffic"
        rings = [scenario.state_buffer, *vars(scenario.observations).values()] if has_rings else []
        self._positions = [(ring, ring.pointer) for ring in rings if hasattr(ring, "pointer")]

    def align(self, restarted: Tensor) -> None:
        """Turn the rows of the envs in `restarted`, `[B]`, so that their latest entry is at the old position."""
        for ring, position in self._positions:
            ring.buffer[:, restarted] = ring.buffer[:, restarted].roll(position - ring.pointer, 0)
            ring.pointer = position
