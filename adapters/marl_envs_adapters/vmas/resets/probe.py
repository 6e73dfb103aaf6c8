"""Finds out, by experiment, whether rows of a whole-batch reset can stand in for a scenario's own `reset_at`."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.objects.places import show
from marl_envs.objects.snapshot import differences
from marl_envs.tracing.trace import profiled
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.resets.draws import ReplayedDraws
from marl_envs_adapters.vmas.resets.exact import ResetAtFailed, reset_exactly
from marl_envs_adapters.vmas.resets.indices import only_picks_rows
from marl_envs_adapters.vmas.resets.mixing import ExternalReads, Mixing, rows_differ
from marl_envs_adapters.vmas.resets.rows import along
from marl_envs_adapters.vmas.resets.starts import NotVectorisable, Starts, draw, observe, write
from marl_envs_adapters.vmas.sandbox import Sandbox
from marl_envs_adapters.vmas.scenario_info import INTERLEAVED, ScenarioInfo, shifted
from marl_envs_adapters.vmas.state import Places, record, tensors
from marl_envs_adapters.vmas.stepping import EagerStep, idle_actions, play


class Plan(NamedTuple):
    """How partial resets are done ("pool", "masked", "reset_at" or "whole_batch"), and why no faster method is used."""

    method: str
    reason: str

    @property
    def fast(self) -> bool:
        """Whether starts come from a sandbox, which is right only until a setting that the trials used changes."""
        return self.method in ("pool", "masked")


def _close(a: Tensor, b: Tensor, tolerance: float = 1e-5) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), tolerance, tolerance, equal_nan=True)


def why_not_pooled(starts: Starts, places: Places, info: ScenarioInfo) -> str | None:
    """Return why `starts` cannot be kept for other envs or for later, judging by the tensors that the reset read."""
    for path in filter(starts.columns.__contains__, starts.read):
        return f"a reset depends on {show(path)} from the episode before"
    for path in starts.read:
        axis = info.axis(path, places[path], value := places[path].get())
        if axis is not None and (axis == INTERLEAVED or rows_differ(value, axis)):
            return f"a reset reads {show(path)}, which differs between envs"
    return None


class Probe:
    """Compares the two ways to reset, each in a sandbox and with the same random numbers."""

    def __init__(self, step: EagerStep, info: ScenarioInfo) -> None:
        self.step, self.info, self.sim = step, info, step.sim
        self._uneven = False

    def plan(self, thorough: bool) -> Plan:
        """Return the fastest method that is right. After a mere change of settings, fewer trials are needed."""
        if not self.info.fast_resets:
            return Plan("reset_at", "fast_resets=False was passed")
        if self.sim.num_envs == 1:
            return Plan("reset_at", "there is only one env")
        for source in self.info.iterators():
            return Plan("reset_at", f"the scenario uses up items of {show(source)}, which a trial could not put back")
        if (path := self.info.unwatchable()) is not None:
            return Plan("reset_at", f"a reset can read {show(path)}, a library's object in which we cannot see changes")
        self.info.prepare()
        try:
            with self.info.trial(), warnings.catch_warnings(action="ignore"):
                return self._plan(thorough)
        except NotVectorisable as reason:
            return Plan("reset_at", str(reason))
        except ResetAtFailed as failure:
            if isinstance(failure.__cause__, NotVectorisable):
                return Plan("reset_at", str(failure.__cause__))
            with self.info.trial():  # The reset of one env may have failed only because it was being watched.
                return Plan("reset_at" if private.reset_first_env(self.sim) else "whole_batch", str(failure))
        except Exception as error:  # If the fault is real, the scenario's own reset will raise it again.
            return Plan("reset_at", f"a trial of its reset raised {error!r}")

    def _plan(self, thorough: bool) -> Plan:
        last = self.sim.num_envs - 1
        if thorough:
            self._push()
        for path, place in self.info.find_for_reset().items():
            if not isinstance(value := place.get(), Tensor) and self.info.axis(path, place, value) is not None:
                raise NotVectorisable(f"a reset uses {show(path)}, which keeps per-env state outside tensors")
        starts = self._compare([last, 0] if thorough else [last], follow=thorough)
        with self.info.sandbox(watch=True) as box:
            private.reset(self.sim, last)
            self._require_no_other_reads(box, starts)
        # What a reset keeps of the last episode shows only if that episode left something to keep.
        pasts: list[tuple[int, Tensor | None]] = [(1, None), (-1, None)]
        places = self.info.find()
        if any(self.info.axis(path, places[path], places[path].get()) is not None for path in starts.read):
            # Whether one env's past gets into another's start shows only if their pasts differ.
            chosen = torch.arange(self.sim.num_envs) == last // 2
            pasts += [(1, chosen), (1, ~chosen)]
        for direction, rows_to_shift in pasts:
            with self.info.sandbox():
                self._shift(direction, rows_to_shift)
                self._compare([last // 2], follow=False)
        with self._started(starts):
            uniform = only_picks_rows(self.sim)
        if not uniform:
            self._compare_every_env()
            with self.info.sandbox():
                self._shift(1)
                self._compare_every_env()
        with self.info.sandbox(), profiled(external := ExternalReads()):
            private.reset(self.sim)
            observe(self.step, self.info)
        if external.call:
            raise NotVectorisable(f"a reset reads {external.call}, in which we cannot see changes")
        if self.sim.grad_enabled:
            return Plan("masked", "starts made ahead of time would not carry gradients")
        if (reason := why_not_pooled(starts, places, self.info)) is not None:
            return Plan("masked", reason)
        if self._uneven:
            return Plan("masked", "a reset compares or rounds values that depend on which env it is")
        rows = {show(path): column.values.movedim(column.axis, 0) for path, column in starts.columns.items()}
        for name, values in (rows | {".".join(key): value for key, value in starts.outputs.items()}).items():
            if not _close(values, values[:1].expand_as(values)):
                return Plan("masked", f"the start of {name} depends on which env it is")
        return Plan("pool", "starts depend neither on the env nor on its past")

    @contextlib.contextmanager
    def _started(self, starts: Starts, index: int | None = None) -> Iterator[None]:
        """Enter a sandbox in which env `index`, or every env, has taken its own row of `starts`."""
        rows = torch.arange(self.sim.num_envs) if index is None else torch.tensor([index])
        with self.info.sandbox() as box:
            write(starts.columns, box.places, rows, rows)
            yield

    def _require_no_other_reads(self, box: Sandbox, starts: Starts) -> None:
        alone = box.consulted() - set(starts.read)
        for path in filter(alone.__contains__, box.originals):
            if self.info.axis(path, box.places[path], box.originals[path]) is not None:
                raise NotVectorisable(f"a reset of one env reads {show(path)}, and a reset of all does not")

    def _compare_every_env(self) -> None:
        """Raise unless both ways give the same start to each env. This takes as long as one `reset_at` for each."""
        with ReplayedDraws(self.info) as drawn:
            starts, _ = draw(self.step, self.info, drawn.observing)
        with self.info.sandbox(watch=True) as box:
            for index in range(self.sim.num_envs):
                with ReplayedDraws(self.info, drawn.draws[: drawn.in_reset]), Mixing(None):
                    private.reset(self.sim, index)
            self._require_no_other_reads(box, starts)
            with ReplayedDraws(self.info, drawn.draws[drawn.in_reset :]):
                observe(self.step, self.info)
            theirs = self._rows(None)
        with self._started(starts):
            self._agree(self._rows(None), theirs)

    def _push(self) -> list[Tensor]:
        """Take one step with actions that move every agent; return the rewards and observations."""
        actions = idle_actions(self.sim)
        for agent, action in zip(self.sim.agents, actions, strict=True):
            action[:, : agent.action_size] = agent.action.u_range_tensor / 2 if self.sim.continuous_actions else 1
        played = play(self.sim, actions)
        observations = [leaf for leaves in played.observations for leaf in leaves.values()]
        return [*played.rewards, *observations, played.done, *played.agents_done]

    def _shift(self, direction: int, rows: Tensor | None = None) -> None:
        """Make up a past, by moving all per-env state far up or down, in every env or only in `rows`."""
        places = self.info.find()
        done: set[int] = set()
        for path, tensor in tensors(places).items():
            fixed = 0 in tensor.stride() or isinstance(tensor, torch.nn.Parameter)
            axis = self.info.axis(path, places[path], tensor)
            if not fixed and axis is not None and id(tensor) not in done:
                done.add(id(tensor))
                moved = shifted(tensor, direction)
                if rows is not None and axis != INTERLEAVED:
                    moved = torch.where(along(rows, axis, tensor), moved, tensor)
                tensor.copy_(moved)

    def _compare(self, indices: list[int], follow: bool) -> Starts:
        """Raise unless both ways give each of `indices` the same state and outputs; with `follow`, the same steps."""
        with ReplayedDraws(self.info) as drawn, Mixing(self.sim.num_envs) as whole:
            starts, _ = draw(self.step, self.info, drawn.observing)
        self._uneven |= whole.uneven
        for index in indices:
            with self.info.sandbox():
                with ReplayedDraws(self.info, drawn.draws), Mixing(None):
                    outputs = reset_exactly(self.step, self.info, [index], "hold")
                theirs = self._rows(index)
                after = self._play_on() if follow else []
            with self._started(starts, index):
                self._agree(self._rows(index), theirs)
                self._agree({k: v[index] for k, v in starts.outputs.items()}, {k: v[index] for k, v in outputs.items()})
                if follow and not all(_close(a, b, 1e-3) for a, b in zip(self._play_on(), after, strict=True)):
                    raise NotVectorisable("the steps after a reset differ between the two ways to reset")
            follow = False
        return starts

    def _play_on(self) -> list[Tensor]:
        with self.info.trial_stream():
            return self._push() + self._push()

    def _rows(self, index: int | None) -> dict[Any, Any]:
        """Return all that one env's next step can read: its rows (with None, all rows) and what the envs share."""
        places = self.info.find()
        state: dict[Any, Any] = record(places, with_tensors=False).summary()
        for path, tensor in tensors(places).items():
            axis = self.info.axis(path, places[path], tensor)
            whole = index is None or axis in (None, INTERLEAVED)
            state[path] = (tensor if whole else tensor.select(axis or 0, index or 0)).clone()
        return {path: value for path, value in state.items() if path not in self.info.scratch}

    def _agree(self, ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> None:
        for path in differences(ours, theirs):
            a, b = ours.get(path), theirs.get(path)
            if not (isinstance(a, Tensor) and isinstance(b, Tensor) and _close(a, b)):
                raise NotVectorisable(f"a reset of one env and a reset of all treat {show(path)} differently")
