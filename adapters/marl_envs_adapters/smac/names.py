"""Finding a map in SMAC, SMACv2 or SMAClite. None of the three is on PyPI."""

import ast
import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from marl_envs_adapters._games.building import build
from marl_envs_adapters._naming import unknown_name
from marl_envs_adapters.gym import names as gym_names

_OWNERS = {"smac": "oxwhirl", "smacv2": "oxwhirl", "smaclite": "uoe-agents"}
_LITE = "smaclite/"
_CUSTOM = "smaclite/custom"  # It needs a map_file.
_MAPS = "env.starcraft2.maps.smac_maps"


def available() -> list[str]:
    """Return the maps of the packages that are installed."""
    found: list[str] = []
    for package in _OWNERS:
        try:
            found += [name for name in _listed(package) if _package_of(name, {}) == package and name != _CUSTOM]
        except ModuleNotFoundError:
            continue
    return sorted(found)


def make(name: str, options: Mapping[str, Any]) -> Any:
    """Build the simulator for the map `name`."""
    package = _package_of(name, options)
    imported = {each for each in ("smac", "smacv2") if f"{each}.{_MAPS}" in sys.modules}
    if imported and package not in {*imported, "smaclite"}:
        raise RuntimeError(
            f"{name} needs {package}, but this process has imported {imported.pop()}. The two define the same maps, so "
            "neither could launch StarCraft once both are imported. Use a process for each."
        )
    if name.removesuffix("-v0") not in (maps := _maps(package)):
        raise unknown_name(f"map of {package}:", name, maps)
    if package == "smaclite":
        return gym_names.make(name, options)[1]
    kind = core = _require(package, "env.starcraft2.starcraft2").StarCraft2Env
    if package == "smacv2":
        if "capability_config" not in options:
            raise TypeError(f"{name} draws its teams and their places from capability_config=. Pass one of SMACv2's.")
        kind = _require(package, "env.starcraft2.wrapper").StarCraftCapabilityEnvWrapper
    return build(partial(kind, map_name=name), options, name, lambda: core)


def _package_of(name: str, options: Mapping[str, Any]) -> str:
    if name.startswith(_LITE):
        return "smaclite"
    return "smacv2" if name.startswith("10gen_") or "capability_config" in options else "smac"


def _listed(package: str) -> list[str]:
    """Return the maps of `package`. SMAC and SMACv2 cannot both be imported, so their source is parsed instead."""
    if package == "smaclite" or f"{package}.{_MAPS}" in sys.modules:
        return _maps(package)
    for folder in getattr(find_spec(package), "submodule_search_locations", None) or ():
        source = Path(folder, *_MAPS.split(".")).with_suffix(".py")
        for statement in ast.parse(source.read_bytes()).body if source.is_file() else ():
            match statement:
                case ast.Assign([ast.Name("map_param_registry")], ast.Dict(keys)):
                    return [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    return []


def _maps(package: str) -> list[str]:
    if package != "smaclite":
        return list(_require(package, _MAPS).get_smac_map_registry())
    _require(package, "env")
    return [name.removesuffix("-v0") for name in import_module("gymnasium").registry if name.startswith(_LITE)]


def _require(package: str, module: str) -> ModuleType:
    try:
        return import_module(f"{package}.{module}")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        advice = f"Run `pip install git+https://github.com/{_OWNERS[package]}/{package}.git`"
        advice += "." if package == "smaclite" else ", and install StarCraft II and the maps as its README says."
        advice += ' The "smac" on PyPI is an unrelated optimiser.' * (package == "smac")
        raise ModuleNotFoundError(f"{package} is not installed. {advice}", name=package) from error
