"""Finds out by trials which of a simulator's state is per env, and which a step overwrites without reading."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from marl_envs.leaves import Key
from marl_envs.objects.places import Path, Place, kind_of
from marl_envs.objects.snapshot import equal
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.finder import StateFinder
from marl_envs_adapters.vmas.private import Sim
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng
from marl_envs_adapters.vmas.state import Places, tensors, walk
from marl_envs_adapters.vmas.stepping import agent_infos, agent_observations, idle_actions, play

INTERLEAVED = -1  # This stands for an axis that grows with the batch but has another size, such as `[B * n]`.


def shifted(tensor: Tensor, direction: int) -> Tensor:
    """Return values far above (`direction` 1) or below (-1) the tensor's, to see what depends on them."""
    if tensor.dtype == torch.bool:
        return torch.full_like(tensor, direction > 0)
    if tensor.is_floating_point():
        return tensor + 100.5 * direction
    return tensor + 1 if direction > 0 else torch.zeros_like(tensor)


def _family(path: Path) -> Path:
    """Return a path without its digits, so that the same attribute of two numbered agents has one name."""
    return tuple(re.sub(r"\d+", "", str(part)) for part in path)


def _with_containers(scratch: set[Path], places: Places) -> set[Path]:
    """Add the lists and dicts that hold nothing but scratch."""
    holding, needed = set[Path](), set[Path]()
    for path in reversed(places):
        if path in holding and path not in needed and kind_of(places[path].get()) in ("list", "dict"):
            scratch.add(path)
        (holding if path in scratch else needed).add(path[:-1])
    return scratch


class ScenarioInfo(StateFinder):
    """Facts about a scenario, found by trials that leave the simulator unchanged.

    Attributes:
        observations, infos: each agent's leaves after a first step.
        stepped: the tensors that a step writes.
        scratch: the tensors that a step overwrites without reading them, such as reward terms.
        stale_info: the info keys that a reset leaves at the last episode's values.
    """

    def __init__(self, sim: Sim, keywords: dict[str, Any], fast_resets: bool = True) -> None:
        self.fast_resets, self._keywords = fast_resets, keywords
        super().__init__(sim)
        with self.trial():
            try:
                agent_infos(sim)
                self.info_at_reset = True
            except (AttributeError, KeyError, TypeError):  # The info reads something that only `reward` creates.
                self.info_at_reset = False
            _, self.observations, self.infos, *_ = play(sim, idle_actions(sim))
            with self.sandbox(watch=True) as box:
                play(sim, idle_actions(sim))
                box.finish()
            self.stepped = box.written
            self.scratch = _with_containers((box.written & box.originals.keys()) - box.read, box.places)
            self.stale_info = self._stale_info() if self.info_at_reset and any(self.infos) else set()

    @contextlib.contextmanager
    def rehearsal(self, stream: ScenarioRng) -> Iterator[None]:
        """Undo all that the block does to the simulator and to its random `stream`."""
        position = stream.states
        try:
            with self.sandbox():
                yield
        finally:
            stream.states = position

    def step_reads(self, path: Path, value: Any) -> bool:
        """Return whether the code of a step may read the place at `path`, which holds `value`."""
        reach = self.step_reach
        attribute = next((part for part in reversed(path) if part in self.names), None)
        # VMAS's own code uses names such as `index`, but never looks them up on the scenario or in the user's globals.
        of_user = path[0] in ("global", "class") or path[:2] == ("scenario", attribute)
        is_named = attribute in (reach.user_names if of_user else reach.names)
        # A step that computes attribute names may read anything, but it hardly reads a count that only the reset names.
        return path not in self.scratch and (is_named or (reach.followed is None and type(value) is not int))

    def _stale_info(self) -> set[Key]:
        refreshed: set[Path] = set()
        with self.sandbox(watch=True) as box:
            if not self.iterators():
                private.reset_first_env(self.sim)
                refreshed = box.touched()
                agent_observations(self.sim)
                box.finish()
                refreshed |= box.written
            before = agent_infos(self.sim)
            for path, value in tensors(state := self.find()).items():
                if path in self.scratch and path not in refreshed:
                    state[path].set(~value if value.dtype == torch.bool else shifted(value, 1))
            try:
                after = agent_infos(self.sim)
            except (IndexError, RuntimeError, ValueError):
                return {key for info in before for key in info}
        return {
            key
            for old, new in zip(before, after, strict=True)
            for key, value in old.items()
            if isinstance(value, Tensor) and not (key in new and equal(value, new[key]))
        }

    @cached_property
    def _twin(self) -> tuple[int, dict[Path, tuple[int, ...]]]:
        """Return another batch size, and the shapes that the scenario's state has when it is built with that size."""
        sim, size = self.sim, 11 if self.sim.num_envs == 7 else 7
        shapes: dict[Path, tuple[int, ...]] = {}
        if self.iterators():
            return size, shapes
        options = {name: getattr(sim, name) for name in ("device", "continuous_actions", "multidiscrete_actions")}
        with self.trial(), warnings.catch_warnings(action="ignore"):
            try:
                twin = private.build(sim.scenario, size, options | self._keywords, private.reset_options(sim))
                play(twin, idle_actions(twin))
            except Exception:  # The scenario may need its keywords, which are unknown if the env came built.
                return size, shapes
            for path, place in walk(twin, None, self.outside, self.names).items():
                if (shape := _shape(place.get())) is not None:
                    shapes[path] = shape
                    shapes.setdefault(_family(path), shape)
        return size, shapes

    def prepare(self) -> None:
        """Do the trial that `axis` needs now, so that it does not happen in the middle of another."""
        _ = self._twin

    def has_distinct_size(self) -> bool:
        """Return whether the batch size is so unlike other sizes that an axis of that size must run over envs."""
        world = self.sim.world
        counts = map(len, (self.sim.agents, world.agents, world.landmarks, world.entities))
        return bool(self.sim.num_envs > 16 and self.sim.num_envs not in counts)

    def axis(self, path: Path, place: Place, value: Any) -> int | None:
        """Return the axis of a tensor, array or list that runs over envs, `INTERLEAVED`, or None if all envs share it.

        A size alone does not tell, since a batch of 2 looks like a position. So we compare with another batch size.
        """
        shape, envs = _shape(value) or (), self.sim.num_envs
        size, shapes = self._twin
        other = shapes.get(path) or shapes.get(_family(path))
        if other is not None and len(other) == len(shape):
            grown = [axis for axis, (a, b) in enumerate(zip(shape, other, strict=True)) if a and a * size == b * envs]
            if len(grown) == 1 and shape[grown[0]] == envs:
                return grown[0]
            return INTERLEAVED if grown else None
        if shape[:1] == (envs,) and (path == ("env", "steps") or private.holds_rows(place.owner)):
            return 0
        return shape.index(envs) if shape.count(envs) == 1 and self.has_distinct_size() else None

    def has_fixed_shape(self, path: Path, value: Any) -> bool:
        """Return whether state is known to have the same shape or length at another batch size."""
        return self._twin[1].get(path) == _shape(value)

    def likely_axis(self, path: Path, place: Place, value: Any) -> int | None:
        """Return `axis`. For state that no trial has seen, assume that a first axis of the batch's size is the envs."""
        axis, shapes = self.axis(path, place, value), self._twin[1]
        if axis is None and (_shape(value) or ())[:1] == (self.sim.num_envs,):
            return None if path in shapes or _family(path) in shapes else 0
        return axis


def _shape(value: Any) -> tuple[int, ...] | None:
    kind = kind_of(value)
    return tuple(value.shape) if kind in ("tensor", "array") else (len(value),) if kind in ("list", "dict") else None
