"""Corrects what particular simulators get wrong."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from marl_envs_adapters._games.conventions import MASK
from marl_envs_adapters._games.members import attributes

_BUNDLED = (
    *("pettingzoo.", "mpe2.", "magent2.", "lbforaging.", "rware.", "ale_py."),
    *("gymnasium_robotics.envs.multiagent_mujoco.", "smacv2.", "marl_envs_adapters.suites."),
    *(
        f"{gym}.envs.{family}"
        for gym in ("gym", "gymnasium")
        for family in ("box2d", "classic_control", "mujoco", "toy_text")
    ),
)
_CHECKING_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit")
_ON_SCREEN = ("cooperative_pong", "pistonball")


def is_from(game: Any, package: str) -> bool:
    """Say whether the class of `game`, or one that it derives from, is defined in `package`."""
    return any(kind.__module__.startswith(package + ".") for kind in type(game).__mro__)


def is_bundled(layer: Any) -> bool:
    """Say whether `layer` is a game or wrapper known to count no resets, keep its spaces, and pay through `rewards`."""
    kind = type(layer)
    if kind.__module__.startswith(("gym.wrappers", "gymnasium.wrappers")):
        return kind.__name__ in _CHECKING_WRAPPERS
    return kind.__module__.startswith(_BUNDLED) or runs_starcraft(layer)


def runs_starcraft(layer: Any) -> bool:
    """Say whether `layer` is the `StarCraft2Env` of SMAC, of SMACv2, or of one of the copies that projects keep."""
    return {"_sc2_proc", "_episode_count"} <= attributes(layer).keys()


def carried_over(game: Any) -> Callable[[Any], list[tuple[Any, str, Any]]] | None:
    """Return a function that lists what the unwrapped `game` carries into its next episode, if it carries anything:
    each as an object, the name of its attribute, and the value that a new game has there.
    """
    if is_from(game, "pettingzoo.butterfly") and hasattr(game, "zombie_spawn_interval"):
        return _zombie_timer
    return _players_squares if is_from(game, "lbforaging") else None


def _zombie_timer(game: Any) -> list[tuple[Any, str, Any]]:
    return [(game.zombie_spawn_interval, "_current_step", 0)]


def _players_squares(game: Any) -> list[tuple[Any, str, Any]]:
    """lbforaging's reset avoids the squares where the last episode left its players."""
    return [(player, "position", None) for player in game.players]


def hides_its_generator(game: Any) -> bool:
    """Say whether the unwrapped `game` draws from a generator in native code, which can be seeded but not read."""
    return is_from(game, "magent2") or is_from(game, "ale_py") or is_from(game, "pettingzoo.atari")


def observes_its_screen(name: str) -> bool:
    """Say whether the game or module of this name observes a screen that it draws on only in a render mode."""
    return any(f"butterfly{separator}{game}" in name for game in _ON_SCREEN for separator in "/.")


def sees_nothing(game: Any) -> bool:
    """Say whether the unwrapped `game` observes a screen that it does not draw on, for want of a render mode."""
    return any(observes_its_screen(kind.__module__) for kind in type(game).__mro__) and game.render_mode is None


def hidden_time_limit(game: Any) -> Callable[[Any], bool] | None:
    """Return a test of whether only its step limit ended the unwrapped `game`, if it reports that as terminated."""
    return _food_is_left if is_from(game, "lbforaging") else _robots_are_busy if is_from(game, "rware") else None


def _food_is_left(game: Any) -> bool:
    return bool(game.current_step >= game._max_episode_steps and game.field.any())


def _robots_are_busy(game: Any) -> bool:
    stalled = game.max_inactivity_steps and game._cur_inactive_steps >= game.max_inactivity_steps
    return bool(game.max_steps and game._cur_steps >= game.max_steps and not stalled)


def with_later_infos(game: Any, infos: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
    """Return a reset's `infos` and what steps of the unwrapped `game` are known to make of them, with no trial."""
    if not (is_from(game, "gymnasium.envs.toy_text") and "prob" in infos.get("agent", {})):
        return [infos]
    return [infos, {"agent": {"prob": 0.5}}]  # FrozenLake's is an int at reset.


def beneath_autoreset(game: Any) -> Any:
    """Return `game` without old Gym's `AutoResetWrapper`, which would start an episode that is never played."""
    return game.env if type(game).__name__ == "AutoResetWrapper" and is_from(game, "gym") else game


def state_method(game: Any) -> Callable[[], Any]:
    """Return `game.state`, or for multiwalker a version that also works once a walker has fallen and is removed."""
    unwrapped = getattr(game, "unwrapped", game)
    return partial(_walkers_state, game, unwrapped) if is_from(unwrapped, "pettingzoo.sisl.multiwalker") else game.state


def _walkers_state(game: Any, unwrapped: Any) -> Any:
    """A removed walker's part is zero, like its observation."""
    removed = [walker for walker in unwrapped.env.walkers if walker.hull is None]
    for walker in removed:
        walker.get_observation = lambda: [0.0] * 24
    try:
        return game.state()
    finally:
        for walker in removed:
            del walker.get_observation


def unchanged_since_first_release(game: Any, checksums: dict[str, int]) -> dict[str, int]:
    """Return those `checksums`, saved by the first release, that a faithful replay of the unwrapped `game` meets."""
    changed = {"terminated", "truncated", "mask"}
    if any(observes_its_screen(kind.__module__) for kind in type(game).__mro__):
        changed |= {"observation", "state"}
    elif is_from(game, "pettingzoo.sisl.multiwalker"):
        changed.add("state")
    elif hasattr(game, "agent_iter") and not is_bundled(game):
        changed.add("reward")
    kept = (key for key in checksums if key.rpartition("/")[2] not in changed and MASK not in key.split("/"))
    return {key: checksums[key] for key in kept}


def takes_mode(game: Any) -> bool:
    """Say whether `render` takes the mode itself, as in old Gym, lbforaging, rware and SMAC."""
    render = getattr(getattr(game, "unwrapped", game), "render", None)
    return render is not None and "mode" in inspect.signature(render).parameters


def draw_in_mode(game: Any) -> Any:
    """Return a frame of the unwrapped `game`, which takes the mode. lbforaging and rware draw with pyglet."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and find_spec("pyglet"):
        import_module("pyglet").options["headless"] = True
    viewer = getattr(game, "viewer", None) or getattr(game, "renderer", None)
    if switch := getattr(getattr(viewer, "window", None), "switch_to", None):
        switch()  # They set their background first, in whichever window is current.
    return game.render(mode="rgb_array")


def close_game(game: Any, has_window: bool) -> None:
    """Call `game.close()`. Unless there is a window to take down, pygame stays up.

    PettingZoo's games close with `pygame.quit()`, which voids the fonts and screens of every other game.
    """
    if not hasattr(game, "close"):
        return
    pygame: Any = None if has_window else sys.modules.get("pygame")
    quits: dict[Any, Any] = {} if pygame is None else {module: module.quit for module in (pygame, pygame.display)}
    try:
        for module in quits:
            module.quit = lambda: None
        game.close()
    finally:
        for module, original in quits.items():
            module.quit = original
