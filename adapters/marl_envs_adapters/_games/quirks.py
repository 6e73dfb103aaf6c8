"""What particular simulators get wrong, and what we do about it."""

import sys
from collections.abc import Callable
from typing import Any


def _is_from(game: Any, package: str) -> bool:
    return any(kind.__module__.startswith(package + ".") for kind in type(game).__mro__)


def carried_over(game: Any) -> Callable[[Any], list[tuple[Any, str, Any]]] | None:
    """Return a function that lists what the unwrapped `game` carries into its next episode, if it carries anything:
    each as an object, the name of its attribute, and the value that a new game has there.
    """
    if _is_from(game, "pettingzoo.butterfly") and hasattr(game, "zombie_spawn_interval"):
        return _zombie_timer
    return _players_squares if _is_from(game, "lbforaging") else None


def _zombie_timer(game: Any) -> list[tuple[Any, str, Any]]:
    return [(game.zombie_spawn_interval, "_current_step", 0)]


def _players_squares(game: Any) -> list[tuple[Any, str, Any]]:
    """lbforaging's reset avoids the squares where the last episode left its players."""
    return [(player, "position", None) for player in game.players]


def hides_its_generator(game: Any) -> bool:
    """Say whether the unwrapped `game` draws from a generator in native code, which can be seeded but not read."""
    return _is_from(game, "magent2") or _is_from(game, "ale_py") or _is_from(game, "pettingzoo.atari")


def sees_nothing(game: Any) -> bool:
    """Say whether the unwrapped `game` observes a screen that it does not draw on, for want of a render mode."""
    on_screen = any(_is_from(game, f"pettingzoo.butterfly.{name}") for name in ("cooperative_pong", "pistonball"))
    return on_screen and game.render_mode is None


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
