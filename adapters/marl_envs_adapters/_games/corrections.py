"""Corrects what particular games get wrong about themselves, whichever adapter plays them."""

import sys
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from marl_envs_adapters._games.quirks import is_from, layers


def prepare(game: Any, name: str) -> None:
    """Mend the unwrapped `game` before its first reset, or refuse options with which it would go wrong later."""
    if is_from(game, "lbforaging"):
        _check_foraging(game, name)
        _bound_rows_and_columns(game)
    elif is_from(game, "rware"):
        _check_warehouse(game, name)


def before_reset(simulator: Any) -> list[Callable[[], None]]:
    """Return what to call before each reset of `simulator`, which has its wrappers.

    Once would not do, as a PettingZoo game that is pickled or copied is built anew.
    """
    mends = {
        "pettingzoo.classic.go": _keep_the_board_size,
        "pettingzoo.classic.hanabi": _start_with_the_drawn_player,
        "supersuit.generic_wrappers": _forget_the_last_mover,
    }
    return [
        partial(mends[package], layer) for layer in layers(simulator) for package in mends if is_from(layer, package)
    ]


def _keep_the_board_size(game: Any) -> None:
    """Go keeps the board's size in a module, where each new game overwrites it."""
    for method in ("reset", "step", "render"):
        vars(game).setdefault(method, partial(_on_its_own_board, game, method))


def _on_its_own_board(game: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
    if game._N != sys.modules["pettingzoo.classic.go.go_base"].N:
        game._overwrite_go_global_variables(game._N)
    return getattr(type(game), method)(game, *arguments, **keywords)


def _start_with_the_drawn_player(game: Any) -> None:
    """Hanabi's reset selects the first player, even where `random_start_player` has drawn another."""
    vars(game).setdefault("reset", partial(_reset_hanabi, game))  # Wrappers read the selection within their reset.


def _reset_hanabi(game: Any, *arguments: Any, **keywords: Any) -> None:
    type(game).reset(game, *arguments, **keywords)
    game.agent_selection = game.hanabi_env.agent_selection


def _forget_the_last_mover(wrapper: Any) -> None:
    """SuperSuit's `frame_skip_v0` would begin a turn-based game with the agent that it selected last."""
    vars(wrapper).pop("agent_selection", None)


def after_reset(game: Any) -> None:
    """Bring up to date what the unwrapped `game`'s own reset has left stale.

    MAgent2 counts its teams before it adds their units, so on the first step all would take the first team's actions.
    It also reads the walls for `state()` only when it is built.
    """
    if not is_from(game, "magent2"):
        return
    sizes = [game.env.get_num(team) for team in game.handles]
    # `state()` puts extra features after two channels for each entry here, so gather's food needs an entry too.
    game.team_sizes = sizes + [0] * (len(game._all_handles) - len(sizes))
    x, y = game.env._get_walls_info().T
    game.base_state = np.zeros_like(game.base_state)
    game.base_state[x, y, 0] = 1


def _bound_rows_and_columns(game: Any) -> None:
    """lbforaging bounds a row by the number of columns and the reverse, and asserts those bounds on every step."""
    rows, columns = game.field.shape
    for space in game.observation_space if rows != columns else ():
        if space.high.ndim == 1:
            space.high[space.low == -1] = np.resize([rows - 1, columns - 1], np.count_nonzero(space.low == -1))


def _check_foraging(game: Any, name: str) -> None:
    _require_numbers(name, 0, max_episode_steps=game._max_episode_steps, sight=game.sight)
    _require_numbers(name, 0, min_food_level=min(game.min_food_level, default=0))
    _require_numbers(name, 0, min_player_level=min(game.min_player_level, default=0))
    _require_numbers(name, -np.inf, penalty=game.penalty)
    if min(game.field.shape) < 3 or not game.max_num_food or not 0 < len(game.players) < game.field.size:
        raise ValueError(f"{name} needs a field of 3x3 or more, with room for a food and at least one player.")
    weakest = sum(sorted(game.min_player_level)[:3])
    if game.max_food_level is None and not game.force_coop and max(game.min_food_level) > weakest:
        raise ValueError(
            f"In {name}, a food's level is at most the sum of the three lowest player levels, which may be {weakest}. "
            f"That is below min_food_level={max(game.min_food_level)}. Pass max_food_level, or raise min_player_level."
        )


def _check_warehouse(game: Any, name: str) -> None:
    _require_numbers(name, 0, max_steps=game.max_steps or 0, max_inactivity_steps=game.max_inactivity_steps or 0)
    if type(game.reward_type).__name__ != "RewardType":
        raise TypeError(f"{name} would never pay with reward_type={game.reward_type!r}. Pass a `rware.RewardType`.")
    if game.request_queue_size >= (shelves := np.count_nonzero(game.highways == 0)):
        raise ValueError(
            f"{name} has {shelves} shelves, and each delivery requests one that is not requested yet. "
            f"So request_queue_size must be below {shelves}, got {game.request_queue_size}."
        )
    for layer in game.image_observation_layers if game.image_dict_obs else ():
        if getattr(layer, "name", None) in ("AGENT_DIRECTION", "AGENT_LOAD"):
            raise ValueError(
                f"{name} swaps x and y in its {layer.name} layer. Leave it out of image_observation_layers."
            )
    if game.normalised_coordinates and not (game.fast_obs or game.image_dict_obs):
        raise ValueError(
            f"{name} rounds normalised_coordinates down to whole numbers in a DICT observation. Use FLATTENED."
        )


def _require_numbers(name: str, least: float, **options: Any) -> None:
    for option, value in options.items():
        if not (isinstance(value, Real) and float(value) >= least):
            raise ValueError(f"In {name}, {option} must be a number{'' if least else ', 0 or more'}, got {value!r}.")
