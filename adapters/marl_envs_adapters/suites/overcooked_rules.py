"""A kitchen's orders, prices and cooking times, from its layout and the user's options.

`overcooked-ai` keeps these in its `Recipe` class, which all kitchens share, and takes a price or a time of 0 for its
default of 20. So each kitchen gets a table with an entry for every soup, which is put in place while it is played.
"""

import copy
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from itertools import combinations_with_replacement
from numbers import Real
from typing import Any

from marl_envs_adapters._naming import unknown_name

_PACKAGE = "overcooked_ai_py.mdp.overcooked_mdp"
_DEFAULT = 20
_PRICES = ("delivery_reward", "recipe_values", "onion_value", "tomato_value")
_TIMES = ("cook_time", "recipe_times", "onion_time", "tomato_time")
"""Each is set in one of three ways: for all soups, for each order, or for each onion and tomato."""
_recipe_lock = threading.Lock()


def build_gridworld(layout: str, options: Mapping[str, Any]) -> Any:
    """Return the package's `OvercookedGridworld` for `layout`, with `options` in place of the layout's own."""
    package = import_module(_PACKAGE)
    settings = _overridden(package.read_layout_dict(layout), options)
    grid = [row.strip() for row in str(settings.pop("grid")).strip().split("\n")]
    start = settings.pop("start_state", None)
    most = settings.get("max_num_ingredients", 3)
    if require_number("max_num_ingredients", most, least=1) % 1:
        raise ValueError(f"max_num_ingredients must be a whole number, got {most!r}.")
    require_number(f"The order_bonus of {layout}", settings.get("order_bonus", 2))
    settings["max_num_ingredients"] = most = int(most)
    sizes = range(1, most + 1)
    soups = [soup for size in sizes for soup in combinations_with_replacement(("onion", "tomato"), size)]
    every_order = [{"ingredients": soup} for soup in soups]
    settings["start_all_orders"] = settings.get("start_all_orders") or every_order
    orders = [_soup(order, soups) for order in settings["start_all_orders"]]
    for order in settings.get("start_bonus_orders", ()):
        if _soup(order, soups) not in orders:
            raise ValueError(
                f"The bonus order {order} of {layout} is not in start_all_orders. Pass start_bonus_orders."
            )
    settings["rew_shaping_params"] = _shaping(package.BASE_REW_SHAPING_PARAMS, settings.get("rew_shaping_params") or {})

    try:
        with _recipe_lock:
            mdp = package.OvercookedGridworld.from_grid(grid, {**settings, "layout_name": layout})
    except (AssertionError, IndexError) as error:
        raise ValueError(f"The grid {grid} is not a kitchen: {error}.") from error
    mdp.log_object_potting = _log_nothing
    mdp.recipe_config = {
        "max_num_ingredients": most,
        "all_orders": every_order,
        "recipe_values": _table(settings, _PRICES, orders, soups, least=-math.inf),
        "recipe_times": _table(settings, _TIMES, orders, soups, least=0),
    }
    if start:
        with recipes_of(mdp):
            own = {"all_orders": mdp.start_all_orders, "bonus_orders": mdp.start_bonus_orders}
            mdp.start_state = package.OvercookedState.from_dict(start | own)
    return mdp


@contextmanager
def recipes_of(mdp: Any) -> Iterator[None]:
    """Let the package use the prices and cooking times of `mdp`. Kitchens in other threads wait meanwhile."""
    recipe = import_module(_PACKAGE).Recipe
    with _recipe_lock:
        if recipe.configuration != mdp.recipe_config:
            recipe.configure(mdp.recipe_config)
        yield


def require_number(name: str, value: Any, least: float = -math.inf) -> Any:
    """Return `value`, if it is a finite number and no less than `least`."""
    if not (isinstance(value, Real) and math.isfinite(value) and float(value) >= least):
        bound = f", {least} or more" if math.isfinite(least) else ""
        raise ValueError(f"{name} must be a finite number{bound}, got {value!r}.")
    return value


def _log_nothing(*event: Any) -> None:
    """The package rates each ingredient that goes into a pot for its event log, and fails if no soup pays above 0."""


def _overridden(layout: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """An option that sets prices or times in one way replaces the layout's other ways, which the package refuses."""
    given = {name: copy.deepcopy(value) for name, value in options.items() if value is not None}
    for names in (_PRICES, _TIMES):
        for way in (names[:1], names[1:2], names[2:]):
            if given.keys() & way:
                layout = {name: value for name, value in layout.items() if name in way or name not in names}
    return layout | given


def _soup(order: Any, soups: list[tuple[str, ...]]) -> tuple[str, ...]:
    soup = tuple(sorted(order.get("ingredients", ()))) if isinstance(order, Mapping) else ()
    if soup not in soups:
        raise ValueError(
            f'An order looks like {{"ingredients": ["onion", "tomato"]}}, with no more of them than '
            f"max_num_ingredients={len(soups[-1])}. Got {order!r}."
        )
    return soup


def _shaping(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    for name, amount in given.items():
        if name not in defaults:
            raise unknown_name("key of rew_shaping_params", name, defaults)
        require_number(name, amount)
    return {**defaults, **given}


def _table(
    settings: Mapping[str, Any], names: tuple[str, ...], orders: list[Any], soups: list[Any], least: float
) -> list[float]:
    """Return the price, or the cooking time, of each of `soups`."""
    for_all, for_orders, *for_ingredients = names
    if for_ingredients[0] in settings:
        onion, tomato = (require_number(name, settings[name], least) for name in for_ingredients)
        return [onion * soup.count("onion") + tomato * soup.count("tomato") for soup in soups]
    amounts = [require_number(f"Each of {for_orders}", each, least) for each in settings.get(for_orders, ())]
    listed = dict(zip(orders, amounts, strict=False))  # The package has compared their lengths.
    rest = require_number(for_all, settings.get(for_all, _DEFAULT), least)
    return [listed.get(soup, rest) for soup in soups]
