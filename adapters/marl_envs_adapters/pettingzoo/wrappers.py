"""Bypasses PettingZoo's own wrappers for speed, wherever that cannot change a result."""

from itertools import chain
from operator import attrgetter
from typing import Any

from marl_envs.objects.code import module_of
from marl_envs.objects.places import attributes
from marl_envs_adapters._games.conventions import Start
from marl_envs_adapters._games.parallel import ParallelDriver
from marl_envs_adapters._games.quirks import layers

_RECORDS = ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos", "_cumulative_rewards")
_PASSED_ON = (*_RECORDS, "observe", "last", "step", "action_space")

_HARMLESS_TO_OBSERVE = ("mpe2.", "pettingzoo.butterfly.", "pettingzoo.sisl.")
"""Calling `observe` on the games of these packages draws no random number and changes nothing."""


class Checked:
    """A turn-based game in PettingZoo's checking wrappers, each of which adds microseconds to every read and move.

    `bare` is the game without those wrappers, and is used for reading. `ruled` keeps only the wrappers that may change
    a move or need to see the mover's observation.
    """

    def __init__(self, game: Any) -> None:
        from gymnasium.spaces import Discrete
        from pettingzoo.utils import wrappers

        asserting = (wrappers.OrderEnforcingWrapper, wrappers.AssertOutOfBoundsWrapper)
        self.game, self._discrete = game, Discrete
        self.ruled = _beneath(game, asserting)
        self.bare = _beneath(game, (*asserting, wrappers.ClipOutOfBoundsWrapper, wrappers.TerminateIllegalWrapper))

    def step(self, action: Any) -> None:
        """Make a move. The wrappers' assertions are skipped only for an integer that is within a `Discrete` space."""
        if type(action) is int:
            space = self.bare.action_space(self.bare.agent_selection)
            if type(space) is self._discrete and 0 <= action - space.start < space.n:
                self.ruled.step(action)
                return
        self.game.step(action)


def _beneath(game: Any, kinds: tuple[type, ...]) -> Any:
    while type(game) in kinds and vars(game).keys().isdisjoint(_PASSED_ON):
        game = game.env
    return game


class ConvertedDriver(ParallelDriver):
    """Plays a parallel game. Most bundled ones are turn-based inside, and PettingZoo's conversion computes each
    observation twice: before the agent's move, only to drop it, and after the round. This driver skips the first.
    """

    _direct: "_Direct | None" = None

    def begin(self, start: Start) -> None:
        self._direct = _Direct.of(self.game)
        super().begin(start)

    def _step_game(self, actions: dict[Any, Any]) -> Any:
        game, direct = self.game, self._direct
        if direct is None or game.aec_env is not direct.game:
            return game.step(actions)
        game.aec_env = direct
        try:
            return game.step(actions)
        finally:
            game.aec_env = direct.game


def turn_based_layer(game: Any) -> Any:
    """Return the wrapper in `game` that shows a turn-based game as a parallel one, a move to a step, or None."""
    return _layer_of_class(game, "turn_based_aec_to_parallel_wrapper")


def observes_only_on_turns(game: Any) -> bool:
    """Say whether `game` is in one of the SuperSuit wrappers that give an agent what it saw on its latest turn.

    Before the agent's first turn they raise, or give what it saw in the last episode.
    """
    return _layer_of_class(game, "shared_wrapper_aec") is not None


def joins_episodes(game: Any) -> bool:
    """Say whether the turn-based `game` is in a `MultiEpisodeEnv`, which resets it within its last empty turn."""
    return getattr(_layer_of_class(game, "MultiEpisodeEnv"), "_num_episodes", 1) > 1


def _layer_of_class(game: Any, name: str) -> Any:
    return next((layer for layer in layers(game) if any(kind.__name__ == name for kind in type(layer).__mro__)), None)


class TurnsInParallelDriver(ParallelDriver):
    """Drives a game behind `turn_based_aec_to_parallel`, which takes everyone's action and uses only the mover's."""

    def __init__(self, game: Any, *arguments: Any) -> None:
        super().__init__(game, *arguments)
        self._turns = turn_based_layer(game).aec_env

    def _mark_actors(self) -> bool:
        if not self.is_over():
            mover = self._turns.agent_selection
            for row in self._live:
                row.acts[0] = row.agent == mover
        return True


class _Direct(Checked):
    """Stands in for a turn-based game during a round. Moves are checked, and reads go to the bare game."""

    agents = property(attrgetter("bare.agents"))
    agent_selection = property(attrgetter("bare.agent_selection"))
    rewards = property(attrgetter("bare.rewards"))
    terminations = property(attrgetter("bare.terminations"))
    truncations = property(attrgetter("bare.truncations"))
    infos = property(attrgetter("bare.infos"))
    observe = property(attrgetter("bare.observe"))

    @classmethod
    def of(cls, game: Any) -> "_Direct | None":
        from pettingzoo.utils.conversions import aec_to_parallel_wrapper

        if type(game) is not aec_to_parallel_wrapper or "step" in vars(game):
            return None
        direct = cls(game.aec_env)
        bare = direct.bare
        # An MPE game leaves the work to its scenario, and some others to an inner `env`. Either may be the user's.
        parts = [bare, *(vars(bare)[name] for name in ("scenario", "env") if name in vars(bare))]
        return direct if all(map(_is_bundled, parts)) else None

    def last(self, observe: bool = True) -> Any:
        return self.bare.last(observe=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.game, name)


def _is_bundled(part: Any) -> bool:
    """Say whether `part` is of a class that is harmless to observe, and holds no function from another package."""
    kinds = [kind for kind in type(part).__mro__ if kind.__module__.startswith(_HARMLESS_TO_OBSERVE)]
    # `module_of` is not misled by `functools.wraps`, which copies a function's `__module__`.
    held = chain(attributes(part).values(), *(vars(kind).values() for kind in kinds))
    homes = {module_of(getattr(each, "__func__", each)) for each in filter(callable, held)}
    return type(part) in kinds and all(home.startswith(_HARMLESS_TO_OBSERVE) for home in homes)
