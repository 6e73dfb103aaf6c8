"""The multi-robot warehouse, from the package `rware`."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from marl_envs_adapters._games.building import is_installed
from marl_envs_adapters._install import require
from marl_envs_adapters._naming import unknown_name
from marl_envs_adapters.gym import names
from marl_envs_adapters.gym.interface import ManyAgents
from marl_envs_adapters.suites.env import SuiteEnv

_TASKS = ("tiny-2ag", "tiny-2ag-hard", "tiny-4ag", "tiny-4ag-hard", "small-4ag", "small-4ag-hard", "medium-6ag")
_DIRECTIONS = np.eye(4)


class RwareEnv(SuiteEnv):
    """A warehouse task, such as "tiny-2ag", "small-4ag-hard" or "rware-tiny-4ag-v2".

    `state` holds each robot's x, y, direction (one-hot) and whether it is loaded. Two flattened maps follow: the
    shelves, and those of them that are requested. See `SuiteEnv` for the arguments.

    >>> RwareEnv("tiny-2ag", seed=0).reset()["agents", "observation"].shape
    torch.Size([2, 71])
    """

    @staticmethod
    def available() -> list[str]:
        """Return the tasks that papers use most, if the package is installed. Any that it registers can be named."""
        return list(_TASKS) if is_installed("rware") else []

    def _make(self, task: str, options: Mapping[str, Any]) -> tuple[str, Any]:
        kinds = require("rware.warehouse", "rware").ObservationType
        if not isinstance(kind := options.get("observation_type", kinds.FLATTENED), kinds):  # It would mean DICT.
            raise TypeError(f"observation_type must be a `rware.warehouse.ObservationType`, got {kind!r}.")
        if kind is kinds.DICT and not options.get("msg_bits"):
            raise ValueError("rware's DICT observations fit their space only with msg_bits=1 or more. Use FLATTENED.")
        name = "rware-" + task.removeprefix("rware-")
        specs = [spec for spec in import_module("gymnasium").registry.values() if spec.name.startswith("rware-")]
        if not any(name in (spec.id, spec.name) for spec in specs):
            versioned = re.search(r"-v\d+$", name)
            known = [(spec.id if versioned else spec.name).removeprefix("rware-") for spec in specs]
            raise unknown_name("RWARE task", task, known)
        return names.make(name, options)

    def _as_parallel(self, simulator: Any, name: str) -> Any:
        return _Robots(simulator, name)


class _Robots(ManyAgents):
    def state(self) -> np.ndarray:
        game = self.unwrapped
        robots = [(each.x, each.y, *_DIRECTIONS[each.dir.value], bool(each.carrying_shelf)) for each in game.agents]
        maps = np.zeros((2, *game.grid_size), np.float32)
        for layer, shelves in zip(maps, (game.shelfs, game.request_queue), strict=True):
            layer[[shelf.y for shelf in shelves], [shelf.x for shelf in shelves]] = 1
        return np.concatenate([np.ravel(robots), maps.ravel()], dtype=np.float32)
