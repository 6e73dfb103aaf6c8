"""Keeps the reset that VMAS's constructor makes from using up entries of a scenario's dataset."""

import contextlib
import io
import queue
from typing import Any

from marl_envs.objects.code import is_library, module_of
from marl_envs.objects.iterators import TEE, forked_iterators, hides_position
from marl_envs.objects.places import Path, attributes, kind_of
from marl_envs.objects.snapshot import Snapshot, differences
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.finder import StateFinder, is_channel
from marl_envs_adapters.vmas.private import Sim
from marl_envs_adapters.vmas.state import record
from marl_envs_adapters.vmas.stepping import agent_observations, idle_actions, play


class FirstReset(contextlib.ExitStack):
    """Makes the constructor's reset when it is called. Afterwards, `rewind` puts back whatever that reset advanced.

    What the reset only sets up or draws is kept, so that a seed gives the same episodes as in VMAS. Build the
    env within `with`, because the scenario gets its iterators back on exit.
    """

    _before: Snapshot | None = None
    opens_episodes = False
    """Whether the reset took entries that cannot be put back, so that it has to start the first episodes."""

    def __init__(self, is_seeded: bool) -> None:
        super().__init__()
        self._is_seeded = is_seeded

    def __call__(self, sim: Sim) -> None:
        if not type(sim.scenario).__module__.startswith("vmas."):  # No bundled scenario has a dataset.
            self._finder = finder = StateFinder(sim)
            if finder.iterators():
                # An item of a queue, a file or a data loader cannot be put back, so try to do without the reset.
                with contextlib.suppress(Exception), finder.trial():
                    agent_observations(sim)
                    play(sim, idle_actions(sim))
                    return
                self.opens_episodes = _takes_for_good(finder)
            if not self.opens_episodes:
                self._before = record(finder.find())
                self.enter_context(forked_iterators(self._before))
            elif not self._is_seeded:  # Fixed draws let a run repeat under a seed that is set later.
                with finder.trial_stream():
                    private.reset(sim)
                return
        private.reset(sim)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if isinstance(error, AttributeError) and type(error.obj) is TEE:
            raise TypeError(
                f"The scenario uses .{error.name} of an iterator while the env is built, which could not be undone. "
                "Take its items with next() alone, or keep its state in attributes."
            ) from error

    def rewind(self) -> bool:
        """Put back the counters, lists and iterators that the reset advanced, and return whether there were any."""
        if (before := self._before) is None:
            return False
        advancing = None if self._finder.iterators() else self._advancing()
        # If the reset both created a value and advanced it, all that the reset did has to be undone.
        if advancing is None or any(before.values.get(path) is None for path in advancing):
            before.restore()
            return True
        for path in advancing:
            before.restore_at(path)
        return bool(advancing)

    def _advancing(self) -> list[Path] | None:
        """Return the state that differs between two resets in a row with the same draws, or None if they raise."""
        finder, states = self._finder, []
        with finder.trial():
            for _ in range(2):
                try:
                    with finder.trial_stream():
                        private.reset(finder.sim)
                except Exception:  # The dataset is so short that these trials came to its end.
                    return None
                state = {path: place for path, place in finder.find().items() if kind_of(place.get()) != "generator"}
                states.append(record(state).summary())
        return differences(*states)


def _takes_for_good(finder: StateFinder) -> bool:
    """Say whether a reset takes entries that neither a snapshot nor a stand-in for an iterator can put back."""
    names = finder.reset_reach.user_names

    def is_source(value: Any) -> bool:
        if is_channel(value):
            return not isinstance(value, queue.Queue) and names.isdisjoint({"put", "put_nowait", "send"})
        if issubclass(kind := type(value), io.IOBase):
            return hides_position(value) and "seek" not in names
        # A library's reader, such as a data loader, keeps part of its position in attributes.
        return hides_position(value) and bool(attributes(value)) and is_library(module_of(kind))

    return any(is_source(place.get()) for place in finder.find_for_reset().values())
