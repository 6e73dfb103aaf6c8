"""What particular simulators get wrong, and what we do about it."""

import sys
from collections.abc import Callable
from typing import Any


def _is_from(game: Any, package: str) -> bool:
    return any(kind.__module__.startswith(package + ".") for kind in type(game).__mro__)


def history_eraser(game: Any) -> Callable[[Any], None] | None:
    """Return a function that clears what the unwrapped `game` would carry into its next episode, if anything.

    With that left in place, a seed alone would not fix an episode.
    """
    if _is_from(game, "pettingzoo.butterfly") and hasattr(game, "zombie_spawn_interval"):
        return _restart_zombie_timer
    return _lift_players if _is_from(game, "lbforaging") else None


def _restart_zombie_timer(game: Any) -> None:
    game.zombie_spawn_interval.reset()


def _lift_players(game: Any) -> None:
    """lbforaging's reset avoids the squares where the last episode left its players."""
    for player in game.players:
        player.position = None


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
