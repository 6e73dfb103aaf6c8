"""Finding a game in Gymnasium's registry, or in old Gym's."""

import re
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

from marl_envs_adapters._games.building import build, is_installed
from marl_envs_adapters._install import require
from marl_envs_adapters._naming import unknown_name

# What each of Gymnasium's own families imports.
_NEEDS = {"box2d": "Box2D", "mujoco": "mujoco", "phys2d": "jax", "tabular": "jax"}
_SUITES = {"Foraging-": "lbforaging", "rware-": "rware"}
"""The package that registers each family of ids; its extra has the same name."""
_VERSION = re.compile(r"-v(\d+)$")


def available() -> list[str]:
    if not is_installed("gymnasium"):
        return []
    return sorted(name for name, spec in import_module("gymnasium").registry.items() if _can_load(spec.entry_point))


def _can_load(entry_point: Any) -> bool:
    if not isinstance(entry_point, str):
        # Gymnasium keeps the ids that it has dropped, with a function that only raises.
        return not getattr(entry_point, "__module__", "").startswith("gymnasium.")
    if entry_point.startswith("shimmy."):
        return False  # A wrapper that needs a game passed to it.
    family = re.match(r"gymnasium\.envs\.(\w+)", entry_point)
    return not (family and family[1] in _NEEDS) or is_installed(_NEEDS[family[1]])


def make(name: str, options: Mapping[str, Any]) -> tuple[str, Any]:
    """Return the full id and the game for `name`, which may leave out its version and start with `module:`."""
    module, _, name = name.rpartition(":")
    if module:
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if error.name == "gymnasium":
                require("gymnasium", "gym")
            error.add_note(f"The id '{module}:{name}' imports {module!r} first, so that it can register {name!r}.")
            raise
    elif name.startswith(tuple(_SUITES)) and not _is_registered(name):
        package = _SUITES[name[: name.index("-") + 1]]
        require(package, package)
    # Old Gym's registry is searched only if the user's code has already imported that package.
    old = sys.modules.get("gym")
    libraries = [require("gymnasium", "gym")] if old is None or is_installed("gymnasium") else []
    libraries += [old] if old is not None and isinstance(old.envs.registry, dict) else []
    for library in libraries:
        registry = library.envs.registry
        versions = sorted((each for each in registry if name in (each, _VERSION.sub("", each))), key=_version)
        if versions:
            game_id = versions[-1]
            # The checker warns of a list of rewards, and the adapter makes checks of its own.
            maker = partial(library.make, game_id, disable_env_checker=True)
            return game_id, build(maker, options, game_id, partial(_constructor, registry[game_id].entry_point))
    unknown = unknown_name("Gym game", name, {each for library in libraries for each in library.envs.registry})
    raise ValueError(f"{unknown} A game from another package is named '<module>:<id>'.")


def _is_registered(name: str) -> bool:
    libraries = [sys.modules[each] for each in ("gymnasium", "gym") if sys.modules.get(each)]
    return any(isinstance(each.envs.registry, dict) and name in each.envs.registry for each in libraries)


def _version(game_id: str) -> int:
    return int(found[1]) if (found := _VERSION.search(game_id)) else -1


def _constructor(entry_point: Any) -> Any:
    if not isinstance(entry_point, str):
        return entry_point
    module, _, attribute = entry_point.partition(":")
    return getattr(import_module(module), attribute)
