"""Finds a simulator's state: what its objects hold, and the globals and class attributes that its code uses."""

import argparse
import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from marl_envs import rng
from marl_envs.objects.code import Reach, is_installed, is_library, is_shared, module_of
from marl_envs.objects.places import Path, kind_of
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.private import RESET_HOOKS, STEP_HOOKS, Sim, in_simulator
from marl_envs_adapters.vmas.sandbox import Sandbox
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng
from marl_envs_adapters.vmas.state import Places, is_ours, walk

# Instances of these classes, and of these packages' classes, keep their settings in tensors or plain attributes.
_SIMPLE_CLASSES = (object, SimpleNamespace, argparse.Namespace, type(np.mean))
_SIMPLE_PACKAGES = ("vmas", "torch", "abc", "_abc", "typing")


def is_channel(value: Any) -> bool:
    """Say whether `value` is a queue or a pipe."""
    return hasattr(kind := type(value), "recv") or (hasattr(kind, "put") and hasattr(kind, "empty"))


class ScenarioReach(Reach):
    """What some `hooks` of a scenario can reach. Only VMAS, the scenario's packages and the user's files are read."""

    def __init__(self, scenario: Any, hooks: Iterable[str], *others: Any) -> None:
        own = (module_of(cls) for cls in type(scenario).__mro__)
        self._packages = {"vmas", *(module.partition(".")[0] for module in own if not is_library(module))}
        super().__init__(
            {"scenario": scenario, "others": others},
            hooks,
            enter=lambda _, place: not is_ours(place.get()),
            reads=self.is_read,
            engine=in_simulator,
            named_only=True,
            limit=sys.maxsize,
        )
        self.followed = None if self.by_computed_name else self.names
        """The names of the attributes that the code can read, or None if it may read any."""
        self.outside: Places = {}
        """The globals and class attributes that it uses, apart from those of VMAS's simulator."""
        for place in filter(is_shared, self.places.values()):
            is_descriptor = kind_of(place.get()) == "object" and hasattr(type(place.get()), "__get__")
            if not (is_descriptor or place.holder is sys.modules or in_simulator(module := module_of(place.owner))):
                home = ("class", place.owner.__qualname__) if isinstance(place.owner, type) else ("global", module)
                self.outside[*home, place.key] = place
        self.outside = dict(sorted(self.outside.items()))

    def is_read(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages or not (is_library(module) or is_installed(module))


class StateFinder:
    """Lists the places of a simulator's state, and runs trials of the scenario's code that leave it unchanged."""

    def __init__(self, sim: Sim) -> None:
        self.sim = sim
        self.read_code()

    def read_code(self) -> None:
        """Work out what the scenario's code, as it is now, can reach."""
        scenario, options = self.sim.scenario, private.reset_options(self.sim)
        self.reset_reach = reset = ScenarioReach(scenario, (*RESET_HOOKS, private.RESET_OPTIONS), options)
        self.step_reach = step = ScenarioReach(scenario, STEP_HOOKS)
        self.names, self.outside = reset.names | step.names, reset.outside | step.outside
        self._skip = {("world", name) for name in private.NOT_CARRIED_OVER if name not in reset.names}
        self._draws_outside_torch: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what refers to the globals of other modules. The copy's owner calls `read_code` again."""
        return {name: value for name, value in vars(self).items() if "reach" not in name and name != "outside"}

    def find(self) -> Places:
        """Return every place in the simulator, and those outside it that the scenario's code uses."""
        return walk(self.sim, None, self.outside, self.names, self._skip)

    def find_for_reset(self) -> Places:
        """Return the places that the code of the reset, the observations and the info can reach."""
        reach = self.reset_reach
        return walk(self.sim, reach.followed, reach.outside, reach.names, self._skip)

    def sandbox(self, watch: bool = False) -> Sandbox:
        return Sandbox(self.find, watch)

    def trial_stream(self) -> contextlib.AbstractContextManager[None]:
        # The seed is an unlikely one, because a trial that repeated the live env's draws would see no change.
        stream = ScenarioRng(0x7A1A15ED, torch.device(self.sim.device))
        return stream.installed(self.trial_generators(stream))

    def trial_generators(self, stream: ScenarioRng) -> list[str]:
        """Return the generators that trials replay and watch. Other threads keep those that the scenario never uses."""
        if self._draws_outside_torch is None and threading.active_count() > 1:
            self._draws_outside_torch = rng.draws_globally(self.sim.scenario, counting_torch=False)
        return stream.torch_names if self._draws_outside_torch is False else [*stream.torch_names, "numpy", "python"]

    @contextlib.contextmanager
    def trial(self) -> Iterator[Sandbox]:
        """Run code in a sandbox, without gradients, and with random numbers that are the same in every trial."""
        with self.trial_stream(), torch.no_grad(), self.sandbox() as box:
            yield box

    def iterators(self) -> list[Path]:
        """Return the paths of the iterators, queues and pipes that the scenario uses."""
        state = walk(self.sim, self.names, self.outside, self.names)
        objects = {path: value for path, place in state.items() if kind_of(value := place.get()) == "object"}
        return [path for path, value in objects.items() if hasattr(type(value), "__next__") or is_channel(value)]

    def unwatchable(self) -> Path | None:
        """Return the path of a library's object that a reset can read, and in which we would not see a change."""
        for path, place in self.find_for_reset().items():
            for base in type(place.get()).__mro__ if kind_of(place.get()) == "object" else ():
                is_simple = base in _SIMPLE_CLASSES or module_of(base).partition(".")[0] in _SIMPLE_PACKAGES
                if not (is_simple or self.reset_reach.is_read(module_of(base))):
                    return path
        return None
