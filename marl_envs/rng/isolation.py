"""Giving a game or a policy its own version of the global generators.

In a program with one thread their states are swapped, which nobody can notice. Beside other threads they are left
alone, and this thread's draws are routed to other generators. Both ways give the same numbers.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from marl_envs.rng.routing import current_generator, routed, routes
from marl_envs.rng.scan import make_routable
from marl_envs.rng.states import (
    HOST,
    derived_seed,
    exchange_state,
    get_state,
    global_generators,
    new_generator,
    plain_state,
    same_state,
    set_seed,
    set_state,
)

States = Mapping[str, Any]

# The threads of these packages run none of the user's code, and draw nothing.
_QUIET = ("marl_envs.workers.", "tqdm.", "ipykernel.", "IPython.", "tensorboard.", "wandb.", "ray.", "execnet.")

# The global generators belong to the process, so only one thread at a time can swap them.
_swapping = threading.RLock()
os.register_at_fork(after_in_child=_swapping._at_fork_reinit)  # type: ignore[attr-defined]
_spares: dict[str, list[Any]] = defaultdict(list)


def global_state() -> dict[str, Any]:
    """Return the states of the global generators as this thread sees them, by name."""
    return {name: get_state(current_generator(name)) for name in global_generators()}


def set_global_state(states: States) -> None:
    """Put back what `global_state` returned, but for the generators that this process does not have."""
    for name in global_generators().keys() & states.keys():
        set_state(current_generator(name), states[name])


class IsolatedRng:
    """A version of the global generators that is in place only within `installed()`, and only for that thread.

    Args:
        seed: starts each generator that `states` lacks.
        states: where the generators stand, by name.
        seeding: turns `seed` and a generator's name into that generator's seed.
        names: the generators to stand in for. By default all, with CUDA's if it has been started.
        users: the objects whose code will draw. Beside other threads they are searched for references that go round
            the routes. Where one cannot be rebound, as in SciPy, that generator is swapped after all.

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
        users: Iterable[object] = (),
    ) -> None:
        self.seed, self._states = seed, dict(states or {})
        self._seeding, self._names = seeding, names
        self._installed: frozenset[str] = frozenset()
        self._users = tuple(users)
        self._held: frozenset[str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}  # A copy of a stand-in is the function itself.

    @property
    def states(self) -> dict[str, Any]:
        """Where each generator that has been started stands. The dict is replaced, never changed in place."""
        self._states = {name: plain_state(state) for name, state in self._states.items()}
        return self._states

    @states.setter
    def states(self, states: States) -> None:
        self._states = dict(states)

    def used_by(self, *users: object) -> None:
        """Replace `users`. The same objects are not searched again."""
        if list(map(id, users)) != list(map(id, self._users)):
            self._users, self._held = users, None

    def restart(self, seed: int, states: States | None = None) -> None:
        """Replace `seed` and `states`. Call this outside `installed()`."""
        self.seed, self.states = seed, states or {}

    def state_of(self, name: str) -> Any:
        """Return where the generator `name` stands. Call this outside `installed()`."""
        if name in self._states:
            return plain_state(self._states[name])
        generator = _spare(name)
        set_seed(generator, self._seeding(self.seed, name))
        return _given_back(name, generator)

    def moved_from(self, states: States) -> bool:
        """Say whether any generator has moved on from `states`."""
        return not all(same_state(state, self.state_of(name)) for name, state in states.items())

    @contextmanager
    def installed(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Stand in for the global generators, or only for `names`, which is faster. It is re-entrant."""
        outer, own = self._installed, self._states
        names = names or self._names or global_generators()
        states = {name: own[name] if name in own else self.state_of(name) for name in names if name not in outer}
        swapped = states.keys() if _is_alone() else (states.keys() - HOST) | (states.keys() & self._held_generators())
        try:
            self._installed = outer.union(states)
            with _standing_in(states, swapped):
                yield
        finally:
            self._states, self._installed = self._states | states, outer

    def _held_generators(self) -> frozenset[str]:
        if self._held is None:
            self._held = make_routable(*self._users)
        return self._held


def forked() -> AbstractContextManager[None]:
    """Return a context in which this thread draws from copies of the global generators, which are then dropped.

    Beside other threads, a draw that cannot be routed moves the real generator: to rewind it would repeat theirs too.

    >>> import random
    >>> with forked():
    ...     draw = random.random()
    >>> draw == random.random()
    True
    """
    states = global_state()
    return _standing_in(states, tuple(states)) if _is_alone() else _standing_in({n: states[n] for n in HOST}, ())


@contextmanager
def _standing_in(states: dict[str, Any], swapped: Collection[str]) -> Iterator[None]:
    """Let this thread's draws go on from `states`, and write back into it where they stop."""
    generators, outer, theirs = global_generators(), routes(), {}
    detours = {name: _spare(name) for name in states if name not in swapped}
    inner = {name: to for name, to in outer.items() if name not in states} | detours
    for name, generator in detours.items():
        set_state(generator, plain_state(states[name]))
    with _swapping if swapped else nullcontext(), routed(inner) if detours or outer else nullcontext():
        try:
            for name in swapped:
                theirs[name] = exchange_state(generators[name], states[name])
            yield
        finally:
            for name, state in theirs.items():
                states[name] = exchange_state(generators[name], state)
            for name, generator in detours.items():
                states[name] = _given_back(name, generator)


def _spare(name: str) -> Any:
    """Lend a generator, as a new one takes longer to make than a game's step."""
    try:
        return _spares[name].pop()
    except IndexError:
        return new_generator(name)


def _given_back(name: str, generator: Any) -> Any:
    """Take back a spare generator, and return where it stands."""
    state = get_state(generator)
    _spares[name].append(generator)
    return state


def _is_alone() -> bool:
    """Say whether no other thread can draw."""
    current = threading.current_thread()
    return all(thread is current or _is_quiet(thread) for thread in threading.enumerate())


def _is_quiet(thread: threading.Thread) -> bool:
    work = getattr(thread, "_target", None) or type(thread)
    return str(getattr(work, "__module__", "")).startswith(_QUIET)
