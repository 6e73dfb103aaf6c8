"""Gives a game or a policy its own random stream, by swapping it into the global generators while that code runs."""

import secrets
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from marl_envs.objects.generators import get_state, set_state
from marl_envs.rng.states import derived_seed, global_generators, plain_state, same_state, seeded_state
from marl_envs.rng.swapping import Swap

States = Mapping[str, Any]


def global_state() -> dict[str, Any]:
    """Return the states of the global generators, by name."""
    with Swap({}):  # This waits until no other thread's stream is installed.
        return {name: get_state(generator) for name, generator in global_generators().items()}


def set_global_state(states: States) -> None:
    """Restore what `global_state` returned. Generators that this process does not have are skipped."""
    with Swap({}):
        for name in global_generators().keys() & states.keys():
            set_state(global_generators()[name], states[name])


class IsolatedRng:
    """A random stream that replaces the global generators' own within `installed()`.

    Another thread that draws meanwhile takes numbers from this stream, which does not hand them out a second time.

    Args:
        seed: starts each generator that `states` lacks.
        states: the state of each generator, by name.
        seeding: turns `seed` and a generator's name into that generator's seed.
        names: the generators to replace. By default these are all of them, with CUDA's if it has been started.

    >>> import random
    >>> stream = IsolatedRng(1, seeding=lambda seed, name: seed)
    >>> with stream.installed():
    ...     random.random() == random.Random(1).random()
    True
    """

    def __init__(
        self,
        seed: int,
        states: States | None = None,
        *,
        seeding: Callable[[int, str], Any] = derived_seed,
        names: Collection[str] | None = None,
    ) -> None:
        self.seed, self._states = seed, dict(states or {})
        self._seeding, self._names = seeding, names
        self._installed: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_states": self.states}  # A copy must not share NumPy's bit generator.

    @property
    def states(self) -> dict[str, Any]:
        """The state of each generator that has been started. The dict is replaced, never changed in place."""
        self._states = {name: plain_state(state) for name, state in self._states.items()}
        return self._states

    @states.setter
    def states(self, states: States) -> None:
        self._states = dict(states)

    def restart(self, seed: int, states: States | None = None) -> None:
        """Replace `seed` and `states`. Call this outside `installed()`."""
        self.seed, self.states = seed, states or {}

    def state_of(self, name: str) -> Any:
        """Return the state of the generator `name`. Call this outside `installed()`."""
        if name in self._states:
            return plain_state(self._states[name])
        return seeded_state(name, self._seeding(self.seed, name))

    def moved_from(self, states: States) -> bool:
        """Say whether any generator's state differs from that in `states`."""
        return not all(same_state(state, self.state_of(name)) for name, state in states.items())

    @contextmanager
    def installed(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Replace the global generators' states, or only those of `names`, which is faster. Calls may be nested."""
        outer, own = self._installed, self._states
        names = names or self._names or global_generators()
        states = {name: own[name] if name in own else self.state_of(name) for name in names if name not in outer}
        try:
            self._installed = outer.union(states)
            with Swap(states):
                yield
        finally:
            self._states, self._installed = self._states | states, outer


def forked(repeatable: bool = True) -> AbstractContextManager[None]:
    """Return a context whose draws come from a temporary stream, so that the global generators do not move.

    The stream is not a copy of the global generators, because another thread that drew from a copy would get the same
    numbers again afterwards. Its seeds are derived from their states, or are random if `repeatable` is False.

    >>> import random
    >>> before = random.getstate()
    >>> with forked():
    ...     draw = random.random()
    >>> random.getstate() == before, draw == random.random()
    (True, False)
    """
    if not repeatable:
        return IsolatedRng(secrets.randbits(64)).installed()
    seeds = {
        name: zlib.crc32(state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(state).encode())
        for name, state in global_state().items()
    }
    return IsolatedRng(0, seeding=lambda _, name: seeds[name], names=seeds).installed()
