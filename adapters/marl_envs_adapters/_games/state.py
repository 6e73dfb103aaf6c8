"""Reads a game's global state, for a central critic."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from marl_envs.objects.places import attributes
from marl_envs_adapters._games.driver import Driver
from marl_envs_adapters._games.spaces import Key, Tree, fields, infer, parse
from marl_envs_adapters._games.values import writer


def declared_state_space(game: Any, name: str) -> Tree | None:
    """Return the space of `state()` in a game that has not been reset, or None if it has no state.

    Raises:
        LookupError: if only a reset can tell.
    """
    inner = getattr(game, "unwrapped", game)
    try:
        inner.state()
    except Exception as error:
        if isinstance(error, NotImplementedError) or not hasattr(inner, "state"):
            return None
    if getattr(game, "state_space", None) is None:
        raise LookupError(f"{name} declares no state_space.")
    return parse(game.state_space, f"The state space of {name} (state=False leaves it out)")


def state_space(game: Any, name: str, required: bool) -> Tree | None:
    """Return the space of `state()` in a game that has just been reset, or None if it has no state."""
    declared = getattr(game, "state_space", None)
    try:
        sample = game.state()
    except Exception as error:
        # Every PettingZoo game has the method. Those that have no state raise errors of various kinds.
        if declared is not None and not isinstance(error, NotImplementedError):
            error.add_note(f"The state() of {name} failed. Pass state=False to do without it.")
            raise
        sample = None
    if sample is not None and declared is not None:
        return parse(declared, f"The state space of {name} (state=False leaves it out)")
    if (inferred := infer(sample)) is None and required:
        raise ValueError(f"state=True, but {name} has no working state(). Leave the argument out.")
    return inferred


def state_writer(space: Tree, rows: Mapping[Key, np.ndarray], driver: Driver) -> Callable[[], None]:
    """Return a function that copies the `state()` of the driver's game into the rows."""
    write = writer(space, rows.__getitem__, ("state",), f"In {driver.name}, the state (state=False leaves it out)")
    read = driver.state_method()

    def write_state() -> None:
        try:
            write(read())
        except Exception as error:
            if not (driver.is_over() and write_final_state()):
                raise RuntimeError(
                    f"The state() of {driver.name} failed, so a critic would have nothing to see: {error!r}. Make it "
                    "work on every step, also after an agent has ended, or pass state=False and use GlobalState."
                ) from error

    def write_final_state() -> bool:
        """Call `state()` again with the last agents back in the game's list, from which many games build it."""
        own = attributes(getattr(driver.game, "unwrapped", driver.game))
        if "agents" in own:
            listed, own["agents"] = own["agents"], [agent for agent in driver.rows if agent in driver.agents.leaving]
            try:
                with suppress(Exception):
                    write(read())
                    return True
            finally:
                own["agents"] = listed
        # No value is bootstrapped from a termination. magent2 has no state once a team is wiped out.
        for key in fields(space, ("state",)):
            rows[key].fill(0)
        return driver.has_terminated()

    return write_state
