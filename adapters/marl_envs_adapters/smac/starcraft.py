"""The StarCraft II process behind SMAC, SMACv2 and their forks. All use of their private attributes is here."""

from typing import Any, Self

from marl_envs_adapters._games.quirks import layers, runs_starcraft


class StarCraft:
    """Controls when `core`, a `StarCraft2Env`, launches the game, which it does at a reset if no episode has ended."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._bonuses = getattr(core, "max_reward", None)
        """What kills and a win add to `max_reward`. The simulator adds the enemies' health at every launch."""
        if core._sc2_proc is not None and hasattr(core, "reward_win"):
            self._bonuses = core.n_enemies * core.reward_death_value + core.reward_win

    @classmethod
    def inside(cls, simulator: Any) -> Self | None:
        """Return the control for `simulator`, if it or a layer in it plays StarCraft."""
        return next((cls(layer) for layer in layers(simulator) if runs_starcraft(layer)), None)

    def keep_running(self) -> None:
        """Let the next reset use the game that is running, rather than leave it behind and launch another."""
        if self._core._sc2_proc is not None:
            self._core._episode_count = max(self._core._episode_count, 1)

    def relaunch_with(self, seed: int) -> None:
        """Let the next reset launch the game again, as it takes a seed only then."""
        self._core.close()
        self._core._sc2_proc, self._core._episode_count, self._core._seed = None, 0, seed % 2**32
        if self._bonuses is not None:
            self._core.max_reward = self._bonuses

    def scale_rewards(self) -> None:
        """Scale the rewards of the battle that has just begun by the most that it can pay.

        The simulator counts only its first battle's enemies, and counts them again while it waits for units to appear.
        """
        if self._bonuses is not None and (enemies := getattr(self._core, "enemies", None)):
            self._core.max_reward = self._bonuses + sum(unit.health_max + unit.shield_max for unit in enemies.values())

    def rewind(self) -> None:
        """Let the next reset start from the seed that the simulator was built with, if it was given one."""
        if self._core._seed is not None:
            self.relaunch_with(self._core._seed)

    def cut_episodes(self) -> int:
        """Return how many episodes have run out of time or lost the game. A step reports both as `terminated`."""
        return int(self._core.timeouts + self._core.force_restarts)
