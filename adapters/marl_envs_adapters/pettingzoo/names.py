"""Finding a game by name: PettingZoo's registry, which mpe2 adds to, and magent2, which registers nothing."""

import pkgutil
import re
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

from marl_envs_adapters._games.building import build, is_installed
from marl_envs_adapters._install import require
from marl_envs_adapters._naming import unknown_name

# What the games in PettingZoo's registry import, by the start of their names.
_NEEDS = {
    "atari/": ["multi_agent_ale_py", "pygame"],
    "butterfly/": ["pygame"],
    "butterfly/pistonball": ["pymunk"],
    "classic/": ["pygame"],
    "classic/chess": ["chess"],
    "classic/hanabi": ["shimmy", "pyspiel"],
    "classic/leduc": ["rlcard"],
    "classic/texas": ["rlcard"],
    "mpe/": ["mpe2"],
    "sisl/": ["pygame"],
    "sisl/multiwalker": ["Box2D"],
}
_VERSION = re.compile(r"[-_]v(\d+)$")


def _needs(name: str) -> list[str]:
    return [module for start, modules in _NEEDS.items() if name.startswith(start) for module in modules]


def _ids(families: tuple[str, ...] = ("mpe", "magent2")) -> list[str]:
    """Return every id with its version, those of `families` included where they are installed."""
    pettingzoo = require("pettingzoo", "pettingzoo")
    if "mpe" in families and is_installed("mpe2"):
        import_module("mpe2")
    ids = {*pettingzoo.aec_registry, *pettingzoo.parallel_registry}
    if "magent2" in families and is_installed("magent2"):
        modules = pkgutil.iter_modules(import_module("magent2.environments").__path__)
        ids |= {"magent2/" + _VERSION.sub(r"-v\1", each.name) for each in modules if _VERSION.search(each.name)}
    return sorted(ids, key=lambda each: (_VERSION.sub("", each), len(each), each))


def available() -> list[str]:
    if not is_installed("pettingzoo"):
        return []
    return sorted({_VERSION.sub("", each) for each in _ids() if all(map(is_installed, _needs(each)))})


def resolve(name: str) -> str:
    """Return the full id of `name`, which may leave out its version.

    >>> resolve("classic/tictactoe") == resolve("classic/tictactoe_v3") == "classic/tictactoe-v3"
    True
    """
    family = name.partition("/")[0]
    if family in ("mpe", "magent2"):
        require(*(("mpe2", "pettingzoo") if family == "mpe" else ("magent2", "games")))
    ids = _ids((family,))
    wanted = _VERSION.sub(r"-v\1", name)
    if wanted in ids:
        return wanted
    versions = [each for each in ids if _VERSION.sub("", each) == _VERSION.sub("", name)]
    if not versions:
        raise unknown_name("PettingZoo game", name, {_VERSION.sub("", each) for each in _ids()})
    if _VERSION.search(name):
        raise unknown_name("version of a PettingZoo game,", name, versions)
    return versions[-1]


def make(game_id: str, options: Mapping[str, Any]) -> Any:
    """Build the game with this full id: the parallel one, where there is one."""
    if game_id.startswith("magent2/"):
        module = import_module("magent2.environments." + game_id.removeprefix("magent2/").replace("-v", "_v"))
        return build(module.parallel_env, options, game_id, lambda: module.parallel_env)
    if game_id.startswith("atari/") and not is_installed("multi_agent_ale_py"):
        raise ModuleNotFoundError(f'{game_id} needs `pip install "pettingzoo[atari]"` and the ROMs, from AutoROM.')
    for needed in _needs(game_id):
        if not is_installed(needed):
            require(needed, "games")
    pettingzoo = import_module("pettingzoo")
    api = "parallel" if game_id in pettingzoo.parallel_registry else "aec"
    return build(partial(pettingzoo.make, api, game_id), options, game_id, partial(_constructor, api, game_id))


def _constructor(api: str, game_id: str) -> Any:
    """Return what takes the game's keywords. The bundled games hide it behind a function of `**kwargs`."""
    pettingzoo = import_module("pettingzoo")
    entry = pettingzoo.spec(api, game_id).entry_point
    if game_id.startswith("mpe/"):
        return getattr(
            import_module("mpe2.all_modules").mpe_environments.get(game_id.replace("-v", "_v")), "raw_env", None
        )
    if isinstance(entry, str):
        module, _, attribute = entry.partition(":")
        return getattr(import_module(module), "raw_env", None) or getattr(import_module(module), attribute)
    return entry
