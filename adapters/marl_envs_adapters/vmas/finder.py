"""Finds a simulator's state: what its objects hold, and the globals and class attributes that its code uses."""

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from marl_envs.tracing.paths import Path
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.private import Sim
from marl_envs_adapters.vmas.reach import RESET_HOOKS, STEP_HOOKS, Reach
from marl_envs_adapters.vmas.sandbox import Sandbox, unwrapped
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng
from marl_envs_adapters.vmas.state import Slot, kind_of, roots, walk


class StateFinder:
    """Lists the slots of a simulator's state, and makes the sandboxes and random streams that trials run in."""

    def __init__(self, sim: Sim) -> None:
        self.sim = sim
        self.read_code()

    def read_code(self) -> None:
        """Work out what the scenario's code, as it is now, can reach."""
        values: list[tuple[Path, Any]] = [((name,), top) for name, top in roots(self.sim).items()]
        values += [(path, slot.get()) for path, slot in walk(self.sim).items()]
        self.reset_reach = Reach(self.sim.scenario, values, (*RESET_HOOKS, private.RESET_OPTIONS))
        self.step_reach = Reach(self.sim.scenario, values, STEP_HOOKS)
        self.names = self.reset_reach.names | self.step_reach.names
        self.outside = list(dict(self.reset_reach.outside + self.step_reach.outside).items())
        self.read_all_code = self.reset_reach.complete and self.step_reach.complete
        self._skip = {("world", name) for name in private.REMADE_EACH_STEP if name not in self.reset_reach.names}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what holds other modules' globals. The new owner calls `read_code`."""
        return {name: value for name, value in vars(self).items() if "reach" not in name and name != "outside"}

    def find(self) -> dict[Path, Slot]:
        """Return every slot of the simulator, and those outside it that the scenario's code uses."""
        return walk(self.sim, None, self.outside, self.names, self._skip)

    def find_for_reset(self) -> dict[Path, Slot]:
        """Return the slots that the code of the reset, the observations and the info can reach."""
        reach = self.reset_reach
        return walk(self.sim, reach.follow, reach.outside, reach.names, self._skip)

    def sandbox(self) -> Sandbox:
        return Sandbox(self.sim, self.find)

    def trial_stream(self) -> AbstractContextManager[None]:
        # An unlikely seed: a trial that repeated the draws of the live env would see no change where there is one.
        return ScenarioRng(0x7A1A15ED, torch.device(self.sim.device)).installed()

    def step_reads(self, path: Path, value: Any) -> bool:
        """Return whether the code of a step may read the slot at `path`, which holds `value`."""
        reach = self.step_reach
        attribute = next((part for part in reversed(path) if part in self.names), None)
        # VMAS's code has words such as `index` of its own, and does not look for them on the scenario or its class.
        of_user = path[0] in ("global", "class", "closure") or path[:2] == ("scenario", attribute)
        if attribute in (reach.user_names if of_user else reach.names):
            return True
        # A step that computes attribute names may read anything, but hardly a count that only the reset names.
        return reach.follow is None and type(value) is not int

    def iterators(self) -> dict[Path, Slot]:
        """Return the slots of the iterators, queues and pipes that the scenario uses."""
        slots = walk(self.sim, self.names, self.outside)
        return {path: slot for path, slot in slots.items() if _hands_out_items(slot.get())}

    def can_put_back_items(self, slot: Slot) -> bool:
        """Return whether a sandbox can take back the use of one of the `iterators`."""
        source = unwrapped(slot.get())
        if hasattr(source, "__dict__"):
            return not self.reset_reach.is_foreign(type(source))
        return isinstance(source, Iterator) and not isinstance(source, io.IOBase) and slot.key != "__self__"

    def unwatchable(self) -> Path | None:
        """Return the path of a library's object that a reset can read, and in which a change would go unseen."""
        for path, slot in self.find_for_reset().items():
            if kind_of(cls := type(slot.get())) == "object" and self.reset_reach.is_foreign(cls):
                return path
        return None


def _hands_out_items(value: Any) -> bool:
    cls = type(unwrapped(value))
    return kind_of(cls) == "object" and (
        issubclass(cls, Iterator) or hasattr(cls, "get_nowait") or hasattr(cls, "recv")
    )
