"""Notices, in microseconds, that something which a reset reads has changed, as under a curriculum."""

from operator import getitem, is_
from typing import Any

from torch import Tensor

from marl_envs.tracing.paths import Path
from marl_envs_adapters.vmas.sandbox import same, summarise
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.state import Slot, kind_of, roots


class Settings:
    """The Python-side state that the scenario's reset and observations can read, as it was when last taken."""

    def __init__(self, info: ScenarioInfo) -> None:
        self._info = info
        self._summary = self._take()

    def _take(self) -> dict[Path, Any]:
        info = self._info
        slots = {path: slot for path, slot in info.find_for_reset().items() if path not in info.scratch}
        watched = [(slot, slot.get()) for slot in slots.values() if not isinstance(slot.get(), Tensor)]
        self._holders = [slot.holder for slot, _ in watched]
        self._keys = [slot.key for slot, _ in watched]
        self._values = [value for _, value in watched]
        kinds = [(kind_of(type(value)), value) for value in self._values]
        self._sized = [value for kind, value in kinds if kind in ("list", "dict")]
        self._sized += [vars(top) for top in roots(info.sim).values()]
        self._sizes = list(map(len, self._sized))
        self._arrays = [(value, value.tobytes()) for kind, value in kinds if kind == "array"]
        self._sets = [(value, value.copy()) for kind, value in kinds if kind == "set"]
        return summarise(info.sim, slots)

    def untouched(self) -> bool:
        """Return whether every slot still holds the very same object, unchanged."""
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(is_, map(getitem, self._holders, self._keys), self._values))
                and all(array.tobytes() == content for array, content in self._arrays)
                and all(value == content for value, content in self._sets)
            )
        except (LookupError, AttributeError):
            return False

    def unchanged(self) -> bool:
        """Return whether the values are the same, whichever objects hold them now."""
        return self._take() == self._summary


def _holds_tensor(slots: dict[Path, Slot], path: Path) -> bool:
    return path in slots and isinstance(slots[path].get(), Tensor)


class Inputs:
    """The tensors that a reset read, with the values that they had."""

    def __init__(self, paths: list[Path], slots: dict[Path, Slot]) -> None:
        self._copies = {path: slots[path].get().detach().clone() for path in paths if _holds_tensor(slots, path)}
        self.bind(slots)

    def bind(self, slots: dict[Path, Slot]) -> None:
        """Look in these slots from now on."""
        self._slots = [(path, slots.get(path), copy) for path, copy in self._copies.items()]

    def changed(self) -> Path | None:
        """Return a tensor whose values have changed. Version counters would miss a write through NumPy or `.data`."""
        for path, slot, copy in self._slots:
            if not (slot is not None and isinstance(live := slot.get(), Tensor) and same(live, copy)):
                return path
        return None
