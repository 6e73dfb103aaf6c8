"""A game's own version of the global generators."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from marl_envs import rng
from marl_envs_adapters._games.quirks import layers

_SAVED_ORDER = ("python", "numpy", "torch")
# These modules are slow to read, or name a draw or an import that their games never use while they play.
# MPE's draw is for noise, which would show in the first step.
_TRUSTED = (
    *("mpe2._mpe_utils.core", "rlcard", "gymnasium.spaces", "gym.spaces", "pettingzoo.utils"),
    *("gymnasium.envs.registration", "gymnasium.envs.mujoco.mujoco_rendering"),
    *(f"gymnasium_robotics.envs.multiagent_mujoco.many_segment_{robot}" for robot in ("ant", "swimmer")),
)


class GameRng:
    """The stream that replaces the global generators while `simulator` runs. `used` says whether it draws from them.

    >>> import random
    >>> private = GameRng(None)
    >>> with private.installed():
    ...     draw = random.random()
    >>> private.used, draw == random.Random(1).random()
    (True, True)
    """

    def __init__(self, simulator: Any) -> None:
        self._stream = rng.IsolatedRng(1, seeding=_seed_of, names=rng.HOST)
        self._simulator, self.used = simulator, False

    def search_for_draws(self) -> None:
        """Set `used` if the game's code may draw from a global generator, however late in a run."""
        self.used = self.used or rng.draws_globally(*layers(self._simulator), trusted=_TRUSTED)

    @property
    def states(self) -> int | tuple[Any, ...]:
        """The states of the generators, or the seed that they start from."""
        stream = self._stream
        return tuple(stream.states[name] for name in _SAVED_ORDER) if stream.states else stream.seed

    @states.setter
    def states(self, states: int | tuple[Any, ...]) -> None:
        if isinstance(states, int):
            self._stream.restart(states)
        else:
            self._stream.restart(0, dict(zip(_SAVED_ORDER, states, strict=True)))

    def installed(self) -> AbstractContextManager[None]:
        """Swap this stream in for the global generators."""
        return self._stream.installed() if self.used else self._watched()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Swap this stream in, and set `used` if the game draws from it."""
        stream, start = self._stream, self.states
        stream.states = before = {name: stream.state_of(name) for name in rng.HOST}
        try:
            with stream.installed():
                yield
        finally:
            self.used = stream.moved_from(before)
            if not self.used:
                self.states = start


def _seed_of(seed: int, name: str) -> int:
    return seed if name == "python" else seed % 2 ** (32 if name == "numpy" else 64)
