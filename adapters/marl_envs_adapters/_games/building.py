"""Builds a game by name, explains a wrong keyword, and describes a built game for a saved state."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from marl_envs_adapters._naming import describe_named, unknown_name


def is_installed(module: str) -> bool:
    return sys.modules[module] is not None if module in sys.modules else find_spec(module) is not None


def build(make: Callable[..., Any], options: Mapping[str, Any], game: str, maker: Callable[[], Any]) -> Any:
    """Return `make(**options)`. If the game refuses a keyword, the error suggests similar ones from `maker()`."""
    try:
        return make(**options)
    except TypeError as error:
        refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not refused or refused[1] not in options:
            raise
        known = _parameters(maker())
        hint = str(unknown_name(f"option of {game}:", refused[1], known)) if known else None
        raise TypeError(hint or f"Unknown option of {game}: {refused[1]!r}.") from error


def _parameters(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def describe_built(game: object, options: Mapping[str, Any]) -> tuple[str, str]:
    """Return the name and the description of a game that the user has built, and refuse any `options` for it.

    The description holds the numbers that the game keeps under the names of its constructor's parameters.
    """
    if options:
        raise TypeError(
            f"Got the keywords {sorted(options)}, but this {type(game).__name__} is already built. "
            "Check their spelling; a game's own options go to its constructor, or with its name."
        )
    game = getattr(game, "unwrapped", game)
    kept = {name: vars(game).get(name) for name in _parameters(type(game))} if hasattr(game, "__dict__") else {}
    numbers = {name: value for name, value in kept.items() if isinstance(value, int | float)}
    title = (getattr(game, "metadata", None) or {}).get("name") or type(game).__name__
    return title, describe_named(title, numbers)
