"""Draws envs' initial states (starts) with one whole-batch reset, and writes some of them into the live simulator."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from marl_envs.leaves import Key
from marl_envs.objects.places import Path, show
from marl_envs.objects.snapshot import equal
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.sandbox import Sandbox
from marl_envs_adapters.vmas.scenario_info import INTERLEAVED, ScenarioInfo
from marl_envs_adapters.vmas.state import Places
from marl_envs_adapters.vmas.stepping import EagerStep, agent_infos, agent_observations


class NotVectorisable(Exception):
    """A whole-batch reset cannot stand in for `reset_at`; the message says why."""


class Column(NamedTuple):
    """One state tensor's start values, the axis of its envs, and whether a reset writes it in place or replaces it."""

    values: Tensor
    axis: int
    in_place: bool


class Starts(NamedTuple):
    """`columns` is the state that a reset writes, `outputs` the first observations, and `read` the tensors read."""

    columns: dict[Path, Column]
    outputs: dict[Key, Tensor]
    read: list[Path]

    def state_dict(self) -> dict[str, Any]:
        columns = {path: (each.values.clone(), *each[1:]) for path, each in self.columns.items()}
        return {"columns": columns, "outputs": {key: value.clone() for key, value in self.outputs.items()}}

    @classmethod
    def from_state_dict(cls, saved: dict[str, Any], info: ScenarioInfo) -> "Starts":
        """Copy saved starts onto the devices of the live tensors at their paths."""
        state, columns = info.find(), {}
        for path, (values, *rest) in saved["columns"].items():
            columns[path] = Column(values.to(state[path].get().device, copy=True), *rest)
        return cls(columns, {key: value.to(info.sim.device, copy=True) for key, value in saved["outputs"].items()}, [])


def observe(step: EagerStep, info: ScenarioInfo, between: Callable[[], object] = tuple) -> dict[Key, Tensor]:
    """Return the batch's observations and info after a reset. Info that only a step refreshes is zero."""
    outputs = step.stack_observations(agent_observations(step.sim))
    between()
    infos = agent_infos(step.sim) if info.info_at_reset else [{} for _ in step.sim.agents]
    return outputs | step.stack_infos([{k: v for k, v in each.items() if k not in info.stale_info} for each in infos])


def draw(step: EagerStep, info: ScenarioInfo, after_reset: Callable[[], object] = tuple) -> tuple[Starts, Places]:
    """Reset the whole batch in a sandbox. Return the starts, and the places of the live state, which is unchanged."""
    info.prepare()
    before_info: set[Path] = set()
    with info.sandbox(watch=True) as box:
        private.reset(step.sim)
        after_reset()
        outputs = observe(step, info, lambda: before_info.update(box.touched()))
        box.finish()
    read = box.read - (info.scratch - before_info)
    return Starts(_columns(box, info), outputs, [path for path in box.originals if path in read]), box.places


def draw_more(step: EagerStep, info: ScenarioInfo, like: Starts, batches: int) -> list[Starts]:
    """Return the starts of more resets like the one that gave `like`, which did not depend on the state before it.

    Entering a sandbox takes longer than a reset, so they share one if they write the same tensors of the same objects.
    """
    drawn = []
    with info.sandbox(watch=True) as box:
        places = {path: box.places[path] for path in like.columns}
        for _ in range(batches):
            private.reset(step.sim)
            outputs = observe(step, info)
            columns = {path: Column(places[path].get().clone(), *each[1:]) for path, each in like.columns.items()}
            drawn.append(Starts(columns, outputs, like.read))
        box.finish()
        in_same_objects = all(box.tensors.get(path) is place.get() for path, place in places.items())
    if in_same_objects and _columns(box, info).keys() == like.columns.keys():
        return drawn
    return [draw(step, info)[0] for _ in range(batches)]


def _columns(box: Sandbox, info: ScenarioInfo) -> dict[Path, Column]:
    for path in box.python:
        if path not in info.scratch:
            raise NotVectorisable(f"a reset changes {show(path)}, which is not a tensor with a row for each env")
    columns = {}
    for path in filter(box.written.__contains__, box.originals):
        old, new = box.originals[path], box.tensors[path]
        axis = info.axis(path, box.places[path], new) if new.shape == old.shape else None
        if axis is not None and axis != INTERLEAVED:
            columns[path] = Column(new, axis, path in box.in_place)
        elif not equal(old, new):
            raise NotVectorisable(f"a reset changes {show(path)}, which does not have one row for each env")
    return columns


def write(columns: dict[Path, Column], places: Places, targets: Tensor, sources: Tensor) -> None:
    """Give the envs `targets` the starts `sources`, replacing a tensor or writing into it as the reset does."""
    for path, (values, axis, in_place) in columns.items():
        place = places[path]
        live = place.get()
        rows = values.index_select(axis, sources.to(values.device)).to(live.dtype)
        if in_place and not (live.requires_grad or rows.requires_grad):
            live.index_copy_(axis, targets.to(live.device), rows)
        else:
            place.set(live.index_copy(axis, targets.to(live.device), rows))
