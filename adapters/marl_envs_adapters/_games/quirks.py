"""Corrects what particular simulators get wrong."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from marl_envs.objects.code import module_of
from marl_envs.objects.places import attributes

_BUNDLED = (
    *("pettingzoo.", "mpe2.", "magent2.", "lbforaging.", "rware.", "ale_py."),
    *("gymnasium_robotics.envs.multiagent_mujoco.", "smacv2.", "marl_envs_adapters.suites."),
    *(
        f"{gym}.envs.{family}"
        for gym in ("gym", "gymnasium")
        for family in ("box2d", "classic_control", "mujoco", "toy_text")
    ),
)
_QUITTING_PYGAME = (
    *("pettingzoo.classic.", "pettingzoo.butterfly.", "pettingzoo.sisl.", "mpe2."),
    *(f"{gym}.envs.{family}" for gym in ("gym", "gymnasium") for family in ("box2d", "classic_control", "toy_text")),
)
_CHECKING_WRAPPERS = ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit")
_ON_SCREEN = ("cooperative_pong", "pistonball")


def is_from(game: Any, package: str) -> bool:
    """Say whether the class of `game`, or one that it derives from, is defined in `package`."""
    return f" {package}." in _modules_of(type(game))  # type: ignore[arg-type]


@lru_cache(256)
def _modules_of(kind: type) -> str:
    return "".join(f" {base.__module__}" for base in kind.__mro__)


def layers(game: Any) -> list[Any]:
    """Return `game` and each game that it wraps, from the outside in."""
    found: list[Any] = []
    while hasattr(game, "step") and not any(game is layer for layer in found):
        found.append(game)
        game = attributes(game).get("env", attributes(game).get("aec_env"))
    return found


def is_bundled(layer: Any) -> bool:
    """Say whether `layer` is a known game or wrapper: it has no dataset, keeps its spaces and pays in `rewards`."""
    kind = type(layer)
    if module_of(kind).startswith(("gym.wrappers", "gymnasium.wrappers")):
        return kind.__name__ in _CHECKING_WRAPPERS
    return module_of(kind).startswith(_BUNDLED) or runs_starcraft(layer)


def runs_starcraft(layer: Any) -> bool:
    """Say whether `layer` is the `StarCraft2Env` of SMAC, of SMACv2, or of one of the copies that projects keep."""
    return {"_sc2_proc", "_episode_count"} <= attributes(layer).keys()


def carried_over(game: Any) -> list[tuple[Any, str, Any]]:
    """List what the unwrapped `game` carries into its next episode.

    Each entry is an object, the name of its attribute, and the value that the attribute has in a new game.
    """
    if is_from(game, "pettingzoo.butterfly") and hasattr(game, "zombie_spawn_interval"):
        return [(game.zombie_spawn_interval, "_current_step", 0)]
    # lbforaging's reset avoids the squares where the last episode left its players.
    return [(player, "position", None) for player in game.players] if is_from(game, "lbforaging") else []


def hides_its_generator(game: Any) -> bool:
    """Say whether the unwrapped `game` draws from a generator in native code, which can be seeded but not read."""
    return any(is_from(game, each) for each in ("magent2", "ale_py", "pettingzoo.atari", "pettingzoo.classic.hanabi"))


def keeps_native_state(game: Any) -> bool:
    """Say whether the unwrapped `game` keeps its physics world between episodes, and so does not replay."""
    return type(game).__name__ == "BipedalWalker"


def observes_its_screen(name: str) -> bool:
    """Say whether the game or module of this name observes a screen that it draws on only in a render mode."""
    return any(f"butterfly{separator}{game}" in name for game in _ON_SCREEN for separator in "/.")


def sees_nothing(game: Any) -> bool:
    """Say whether the unwrapped `game` observes a screen that it does not draw on, because it has no render mode."""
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
    """Return a reset's `infos`, and the forms that they are known to take in steps of the unwrapped `game`."""
    if not (is_from(game, "gymnasium.envs.toy_text") and "prob" in infos.get("agent", {})):
        return [infos]
    return [infos, {"agent": {"prob": 0.5}}]  # FrozenLake's `prob` is an int at reset, and later a float.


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
        switch()  # These games set their background colour in whichever window is current.
    return game.render(mode="rgb_array")


def close_game(game: Any, has_window: bool) -> None:
    """Call `game.close()`, but leave out the `close` of a bundled game that has no window and only shuts pygame down.

    `pygame.quit()` would invalidate the fonts and screens of every other game in the process.
    """
    inner = getattr(game, "unwrapped", game)
    if has_window or not module_of(getattr(type(inner), "close", None)).startswith(_QUITTING_PYGAME):
        getattr(game, "close", lambda: None)()
    elif not all(map(is_bundled, layers(game))):  # A wrapper may have a video to finish.
        attributes(inner).setdefault("close", lambda: None)
        game.close()
