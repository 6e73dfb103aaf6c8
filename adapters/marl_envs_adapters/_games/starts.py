"""Resets a game for an episode: from a seed, or from where the last one left the game's own random stream."""

import copy
from collections.abc import Callable
from typing import Any

from marl_envs_adapters._games import corrections
from marl_envs_adapters._games.conventions import ResetCall, Start
from marl_envs_adapters._games.driver import Driver
from marl_envs_adapters._games.episode import Episode, episode_seed
from marl_envs_adapters._games.game_rng import GameRng
from marl_envs_adapters._games.members import Path
from marl_envs_adapters._games.quirks import carried_over
from marl_envs_adapters._games.streams import alike, find_generators, read_generators, write_generators

MOST_DRAWS = 1000
"""How many starts in a row may be over before their first step."""


class Starter:
    """Resets `game` as a raw loop does, with a seed once and then without, and notes what it takes to do so again.

    `simulator` is the user's object behind `game`. The caller installs `private` around each reset, if need be.
    """

    def __init__(self, game: Any, driver: type[Driver], simulator: Any, private: GameRng, name: str) -> None:
        self.reseed = True
        """Whether every reset gets a seed, rather than going on with the game's own stream."""
        self.follows_seed = True
        """False once two resets from one seed have shown different first observations."""
        self._game, self._driver, self._simulator, self._private, self._name = game, driver, simulator, private, name
        self._reset = ResetCall(game)
        self._unwrapped = getattr(simulator, "unwrapped", simulator)
        corrections.prepare(self._unwrapped, name)
        self._list_carried, self._correct = carried_over(self._unwrapped), corrections.after_reset(self._unwrapped)
        self._mends = corrections.before_reset(simulator)
        self._paths: list[Path] | None = None

    def stream_repeats(self, options: dict[str, Any], undo: Callable[[], None] | None = None) -> bool:
        """Say whether a seed also fixes the next episode. Many games take a fresh one from the system instead."""
        opening, seeded, later, rest = [], [], [], []
        for _ in range(2):
            self._private.states = 1
            with self._private.installed():
                start = self.start(Episode(0, options))
                opening.append(copy.deepcopy(self._driver.first_observation(self._game, start)))
                self.follows_seed = alike(opening[0], opening[-1])
                seeded.append(self._generator_states())
                try:
                    start = self._restart(None, options)
                except Exception:
                    return False  # It insists on a seed, or has nothing more to play.
                seen = copy.deepcopy(self._driver.first_observation(self._game, start))
            later.append(self._generator_states())
            rest.append((seen, self._private.states if self._private.used else None))
            if undo:
                undo()
        # More seeds would not help a generator that ignores them, as that of a space does.
        deaf = {path for path, state in seeded[0].items() if not alike(state, seeded[1].get(path, state))}
        return alike(*rest) and alike(*({path: each[path] for path in each.keys() - deaf} for each in later))

    def inheritance(self) -> dict[str, Any]:
        """Return what an episode that starts now, without a seed, takes over from the last."""
        if self._paths is None:
            self._paths = find_generators(self._simulator)
        return {
            "own": read_generators(self._simulator, self._paths),
            "global": self._private.states,
            "carried": [getattr(holder, name) for holder, name, _ in self._carried()],
        }

    def rewind(self, episode: Episode) -> None:
        """Bring the game's generators to just before `episode`. A seed may set more than those, so it goes first."""
        self._private.states = episode.seed
        with self._private.installed():
            self.start(Episode(episode.seed, episode.options))
        if (inherited := episode.inherited) is not None:
            write_generators(self._simulator, inherited["own"])
            self._private.states = inherited["global"]
            for (holder, name, _), value in zip(self._carried(), inherited["carried"], strict=True):
                setattr(holder, name, value)

    def start(self, episode: Episode) -> Start:
        """Reset the game for `episode`. A start that is already over is drawn again."""
        if episode.inherited is not None:
            start = self._restart(None, episode.options)
        else:
            start = self._seeded(episode.seed, episode.options)
        draws = 1
        while self._driver.is_over_at_start(self._game, start):
            if draws == MOST_DRAWS:
                raise ValueError(
                    f"{self._name} has no agents after its reset, {MOST_DRAWS} times in a row. "
                    "At least one must be there from the start, and not yet ended."
                )
            seed = episode_seed(~episode.seed, draws + 1) if self.reseed else None
            start, draws = self._restart(seed, episode.options), draws + 1
        return start

    def _seeded(self, seed: int, options: dict[str, Any] | None) -> Start:
        self._paths = None
        for holder, name, fresh in self._carried():
            setattr(holder, name, fresh)  # So that a seed alone fixes the episode.
        try:
            return self._restart(seed, options)
        except Exception:
            if seed < 2**31:
                raise
            # Hanabi, and games that call np.random.seed, take only 32 bits.
            return self._restart(episode_seed(~seed, 1), options)

    def _restart(self, seed: int | None, options: dict[str, Any] | None) -> Start:
        for mend in self._mends:
            mend()
        result = self._reset(seed, options and copy.deepcopy(options))
        if self._correct:
            self._correct()
        return self._driver.read_start(self._game, result)

    def _generator_states(self) -> dict[Path, Any]:
        return read_generators(self._simulator, find_generators(self._simulator))

    def _carried(self) -> list[tuple[Any, str, Any]]:
        return self._list_carried(self._unwrapped) if self._list_carried else []
