"""Resets a game for an episode, either with a seed or by going on with the game's own random stream."""

import copy
from typing import Any

from marl_envs import rng
from marl_envs.objects.code import value_at
from marl_envs.objects.generators import get_state, is_generator, is_global, set_state
from marl_envs.objects.places import Path, Place, is_plain, kind_of, walk
from marl_envs_adapters._games import corrections
from marl_envs_adapters._games.conventions import ResetCall, Start
from marl_envs_adapters._games.driver import Driver
from marl_envs_adapters._games.episode import Episode, episode_seed
from marl_envs_adapters._games.game_rng import GameRng
from marl_envs_adapters._games.quirks import carried_over

MOST_DRAWS = 1000
"""How many starts in a row may be over before their first step."""
_MOST_OBJECTS = 20_000


class Starter:
    """Resets `game` as a raw loop does, first with a seed and then without, and records how to repeat each reset.

    `simulator` is the user's object behind `game`. The caller installs `private` around each reset, if need be.
    """

    def __init__(self, game: Any, driver: type[Driver], simulator: Any, private: GameRng, name: str) -> None:
        self.reseed = True
        """Whether every reset gets a seed, rather than going on with the game's own stream."""
        self.opening: tuple[Episode, Start] | None = None
        """The constructor's reset, if it took an entry that cannot be put back. It opens the first episode."""
        self.resets = 0
        self.game, self.simulator, self._driver, self._private, self._name = game, simulator, driver, private, name
        self._reset = ResetCall(game)
        self._unwrapped = getattr(simulator, "unwrapped", simulator)
        corrections.prepare(self._unwrapped, name)
        self._mends = corrections.before_reset(simulator)
        self._paths: list[Path] | None = None

    def two_starts(self, options: dict[str, Any]) -> list[tuple[Any, dict[Path, Any]]]:
        """Reset with a fixed seed and then with none. Return what the game shows, and its generators' states."""
        self._private.states, found = 1, []
        for seed in (0, None):
            with self._private.installed():
                try:
                    start = self._restart(None, options) if seed is None else self.start(Episode(seed, options))
                except Exception:
                    break  # The game insists on a seed, or has nothing more to play.
                seen = copy.deepcopy(self._driver.first_observation(self.game, start))
            states = {path: get_state(generator) for path, generator in find_generators(self.simulator).items()}
            found.append((seen, states | {(): self._private.states if self._private.used else None}))
        return found

    def inheritance(self) -> dict[str, Any]:
        """Return what an episode that starts now, without a seed, takes over from the last."""
        if self._paths is None:
            self._paths = list(find_generators(self.simulator))
        return {
            "own": {path: get_state(generator) for path, generator in self._generators_at(self._paths)},
            "global": self._private.states,
            "carried": [getattr(holder, name) for holder, name, _ in carried_over(self._unwrapped)],
        }

    def rewind(self, episode: Episode) -> None:
        """Bring the game's generators to just before `episode`. A seeded reset comes first, as it may create them."""
        self._private.states = episode.seed
        with self._private.installed():
            self.start(Episode(episode.seed, episode.options))
        if (inherited := episode.inherited) is not None:
            for path, generator in self._generators_at(inherited["own"]):
                set_state(generator, inherited["own"][path])
            self._private.states = inherited["global"]
            for (holder, name, _), value in zip(carried_over(self._unwrapped), inherited["carried"], strict=True):
                setattr(holder, name, value)

    def start(self, episode: Episode) -> Start:
        """Reset the game for `episode`. If the episode is over as it begins, reset again."""
        if self.opening:
            (opened, start), self.opening = self.opening, None
            if episode.seed != opened.seed:
                seed_generators(self.simulator, episode.seed)  # The start has been drawn, but the rest can follow.
        elif episode.inherited is not None:
            start = self._restart(None, episode.options)
        else:
            start = self._seeded(episode.seed, episode.options)
        draws = 1
        while self._driver.is_over_at_start(self.game, start):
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
        for holder, name, fresh in carried_over(self._unwrapped):
            setattr(holder, name, fresh)  # A seed alone must fix the episode.
        try:
            return self._restart(seed, options)
        except Exception:
            if seed < 2**31:
                raise
            # Hanabi, and games that call np.random.seed, take only 32 bits.
            return self._restart(episode_seed(~seed, 1), options)

    def _restart(self, seed: int | None, options: dict[str, Any] | None) -> Start:
        self.resets += 1
        for mend in self._mends:
            mend()
        result = self._reset(seed, options and copy.deepcopy(options))
        corrections.after_reset(self._unwrapped)
        return self._driver.read_start(self.game, result)

    def _generators_at(self, paths: Any) -> list[tuple[Path, Any]]:
        found = ((path, value_at(self.simulator, path)) for path in paths)
        return [(path, value) for path, value in found if is_generator(value) and not is_global(value)]


def find_generators(game: Any) -> dict[Path, Any]:
    """Return each generator of NumPy, Python or torch that `game` holds, by its shortest path.

    A game may hold a global generator, as SciPy's distributions do. That one is the caller's, so it is left out.

    >>> import random
    >>> list(find_generators({"dice": [None, random.Random()], "global": random.random.__self__}))
    [('dice', 1)]
    """
    budget = iter(range(_MOST_OBJECTS))

    def enter(_: Path, place: Place) -> bool:
        kind = kind_of(value := place.get())
        is_data = kind == "list" and len(value) > 300 and is_plain(value[0])
        return kind in ("object", "list", "tuple", "dict") and not is_data and next(budget, None) is not None

    found: dict[int, tuple[Path, Any]] = {}
    for path, place in walk([((), Place.of(game))], enter).items():
        if is_generator(value := place.get()) and not is_global(value):
            found.setdefault(id(value), (path, value))
    return dict(found.values())


def seed_generators(game: Any, seed: int) -> None:
    """Seed each generator that `game` holds, from outside."""
    for number, generator in enumerate(find_generators(game).values()):
        rng.set_seed(generator, episode_seed(seed, number) % 2**32)
