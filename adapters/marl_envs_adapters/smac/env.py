"""The SMAC adapter."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from marl_envs.counts import checked_count
from marl_envs.leaves import Key
from marl_envs_adapters._games.quirks import draw_in_mode, layers, takes_mode
from marl_envs_adapters.smac import names
from marl_envs_adapters.smac.interface import Battle, require_interface
from marl_envs_adapters.suites.env import SuiteEnv


class SmacEnv(SuiteEnv):
    """A simulator with `get_obs`, `get_state`, `get_avail_actions` and `get_env_info`, as an env with batch size `[]`.

    The root holds `state`, the team's `reward` `[1]` and `("info", "battle_won")`. The group "agents" holds
    `observation` `[n, ...]`, `action` `[n]`, `action_mask` `[n, actions]` and `mask` `[n]`. A unit that dies is
    terminated, and the simulator is sent its no-op from then on. A battle that is undecided at the limit is truncated.

    Args:
        simulator: a built one, or a map: SMAC's "3m", SMACv2's "10gen_protoss" or SMAClite's "smaclite/2s3z".
        episode_limit: truncate after this many steps, if the simulator has no limit or a later one.
        seed: goes to `reset(seed=)` or `seed()`. If neither takes one, the simulator's generators are seeded.
        keywords: those of `SuiteEnv`, and the simulator's own for a map that is given by name.
    """

    _shares_reward = _shares_info = True
    _new_seed: int | None = None
    """A seed that waits for the next reset. Seeding the simulator at once would change the open episode."""

    def __init__(
        self, simulator: Any, *, episode_limit: int | None = None, seed: int | None = None, **keywords: Any
    ) -> None:
        if keywords.get("frame_skip", 1) != 1:
            raise ValueError("frame_skip would repeat actions that are no longer legal. In SMAC, set step_mul instead.")
        self._own_limit = None if episode_limit is None else checked_count("episode_limit", episode_limit, 1)
        super().__init__(simulator, **keywords)
        self._new_seed = None  # Without a seed from the user, a simulator keeps the one that it was built with.
        if seed is not None:
            self.set_seed(seed)
        elif self._game.starcraft:
            self._game.starcraft.rewind()

    @staticmethod
    def available() -> list[str]:
        """Return the maps of those of SMAC, SMACv2 and SMAClite that are installed."""
        return names.available()

    def _make(self, task: str, options: Mapping[str, Any]) -> tuple[str, Any]:
        return task, names.make(task, options)

    def _adopt(self, simulator: Any) -> Any:
        require_interface(simulator)
        return simulator

    def _as_parallel(self, simulator: Any, name: str) -> Any:
        return Battle(simulator, name, self._own_limit)

    def _identity(self) -> str:
        return f"{self._described}, episode_limit={self._own_limit}"

    def _set_seed(self, seed: int) -> None:
        super()._set_seed(seed)
        self._new_seed = int(seed)

    def _reset_row(self, masks: Any, **options: Any) -> None:
        if self._new_seed is not None:
            self._game.seed_from_outside(self._new_seed)
            self._new_seed = None
        super()._reset_row(masks, **options)

    def _check_inputs(self, inputs: Mapping[Key, Tensor]) -> None:
        """Refuse an illegal action, which SMAC would meet with a failed assertion and a lost episode."""
        for group in self._layout.groups if self._episode else ():
            if group.has_action_mask:
                actions = inputs[(*group.key, "action")].numpy(force=True).astype(np.int64)
                legal, acting = (self.outputs[(*group.key, name)] for name in ("action_mask", "mask"))
                for index in np.flatnonzero(acting & ~(legal & (np.arange(legal.shape[1]) == actions[:, None])).any(1)):
                    raise ValueError(
                        f"In {self._name}, the action of {list(group.spaces)[index]!r} is {actions[index]}, and only "
                        f"{np.flatnonzero(legal[index]).tolist()} are legal now. Follow `action_mask`."
                    )

    def _state_dict(self) -> dict[str, Any]:
        if self._game.starcraft and self._episode is not None:
            raise RuntimeError(
                f"{self._name} cannot be saved exactly: the battle and its generator are in StarCraft's own process. "
                "Save the collector with state_dict(exact=False)."
            )
        return super()._state_dict() | {"new_seed": self._new_seed}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        super()._load_state_dict(state)
        self._new_seed = state["new_seed"]

    def _draw(self) -> Any:
        # SMACv2's wrapper does not pass the mode on, and PyMARL's base class has a `render` that only raises.
        drawer = next(filter(takes_mode, layers(self._simulator)), None)
        with suppress(NotImplementedError):
            if drawer is not None:
                return draw_in_mode(getattr(drawer, "unwrapped", drawer))
            return super()._draw() if hasattr(self._simulator, "render") else None

    def _close(self) -> None:
        with suppress(NotImplementedError):
            super()._close()
