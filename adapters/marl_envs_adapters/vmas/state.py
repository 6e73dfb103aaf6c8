"""Lists the places that hold a simulator's state, by paths that are the same in every process."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from marl_envs.objects import places
from marl_envs.objects.places import Path, Place, kind_of
from marl_envs.objects.snapshot import Snapshot
from marl_envs_adapters.vmas.private import Sim

Places = dict[Path, Place]

# These attributes describe or draw the simulator, and play no part in an episode.
NOT_STATE = frozenset({"action_space", "observation_space", "viewer", "headless", "visible_display", "text_lines"})


def is_ours(value: Any) -> bool:
    """Return whether an object is this library's. A scenario may refer to its `VmasEnv`, which is not state."""
    return str(type(value).__module__).startswith(("marl_envs.", "marl_envs_adapters."))


def roots(sim: Sim) -> dict[str, Any]:
    """Return the objects that paths start from. An entity is named, so its path does not depend on who refers to it."""
    found = {"env": sim, "scenario": sim.scenario, "world": sim.world}
    counts: Counter[str] = Counter()
    for entity in sim.world.entities:
        counts[entity.name] += 1
        found[f"<{entity.name}>" + "'" * (counts[entity.name] - 1)] = entity
    return found


def walk(
    sim: Sim,
    names: Collection[str] | None = None,
    outside: Mapping[Path, Place] | None = None,
    outside_names: Collection[str] | None = None,
    skip: Collection[Path] = (),
) -> Places:
    """Return the roots and every place below them, parents first, and then the places in and below `outside`.

    If `names` or `outside_names` is given, that part of the walk follows only the attributes with those names.
    """
    tops = roots(sim)
    labels = {id(top): name for name, top in tops.items()}
    left_out, entered = {*skip, *(("env", name) for name in NOT_STATE)}, set[int]()

    def enter(path: Path, place: Place) -> bool:
        value = place.get()
        if path in left_out or is_ours(value):
            left_out.add(path)
            return False
        is_new = id(value) not in entered
        entered.add(id(value))
        return is_new and kind_of(value) not in ("set", "array")

    found = places.walk([((name,), Place.of(top)) for name, top in tops.items()], enter, names, labels)
    found |= places.walk((outside or {}).items(), enter, outside_names, labels)
    for path in left_out:
        found.pop(path, None)
    return found


def tensors(state: Places) -> dict[Path, Tensor]:
    """Return the tensors that the places hold now."""
    return {path: value for path, place in state.items() if issubclass(type(value := place.get()), Tensor)}


def record(state: Places, with_tensors: bool = True) -> Snapshot:
    """Take a snapshot of the state. A parameter is never copied: it belongs to a model that the scenario only uses."""
    snapshot = Snapshot(state, lambda _, value: not issubclass(type(value), Tensor))
    for path, value in snapshot.values.items() if with_tensors else ():
        # An expanded tensor cannot be written, so it needs no copy.
        if issubclass(cls := type(value), Tensor) and cls is not Parameter and 0 not in value.stride():
            snapshot.contents[path] = value.clone()  # This copy keeps the graph, which `Snapshot`'s own would not.
    return snapshot
