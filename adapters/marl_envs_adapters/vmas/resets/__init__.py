"""Resets some envs of a VMAS batch and leaves the others as they are, by the fastest method that is right.

- "pool": one reset of the whole batch makes a start for every row. Each is used once, by whichever env ends next.
- "masked": each partial reset runs a reset of the whole batch, from which each ended env takes its own row.
- "reset_at": the scenario's reset of one env runs for each ended env. What it does to the other envs is undone.
- "whole_batch": the scenario's reset of one env raises, so that of the whole batch runs and is undone in the others.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.leaves import Key
from marl_envs.objects.places import Path, kind_of, show
from marl_envs.objects.snapshot import Snapshot, differences, equal
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.resets.exact import ResetAtFailed, SharedRedraw, reset_exactly
from marl_envs_adapters.vmas.resets.pool import Pool
from marl_envs_adapters.vmas.resets.probe import Plan, Probe, why_not_pooled
from marl_envs_adapters.vmas.resets.starts import NotVectorisable, Starts, draw, draw_more, observe, write
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.state import Places, tensors
from marl_envs_adapters.vmas.stepping import EagerStep

_TRIAL_COST = 24  # The trials take about as long as this many calls of `reset_at`.
_TRIAL_SPACING = 100  # A compiled collector repeats the trials at most once in this many requests for starts.
_KEEPS_CHANGING = Plan("reset_at", "what a reset reads has been changing from one reset to the next")


class Resets:
    """Resets one simulator. Each reset returns the batch's observations and info, valid in the rows that it reset."""

    def __init__(self, step: EagerStep, info: ScenarioInfo) -> None:
        self._step, self._info = step, info
        self._plan: Plan | None = None
        self._first_plan: Plan | None = None
        self._preview: Plan | None = None
        self._settings: Snapshot | None = None  # The Python-side state that a reset can read.
        self.inputs: dict[Path, Tensor] = {}  # The values of the tensors that the last reset read.
        self._state: Places = {}
        self._pool: Pool | None = None
        self._change_seen: Path | None = None
        self._changed_last_time = False  # Whether the last partial reset found changed settings.
        self._has_reset_exactly = False
        self._untried = False  # Whether settings have changed since the last trials.
        self._handed_out_valid = False  # Whether nothing has changed since the last `pooled_starts`.
        self._until_trials = 0
        self._was_partial = False  # Whether the last reset was. Another partial one would run any trials that are due.

    @property
    def plan(self) -> Plan:
        """The method in use. Asking before the first partial reset gives a forecast, and changes no later draw."""
        if self._plan is None and self._preview is None:
            self._preview = Probe(self._step, self._info).plan(thorough=True)
        return _KEEPS_CHANGING if self._untried else self._plan or self._preview  # type: ignore[return-value]

    def everything(self) -> dict[Key, Tensor]:
        """Reset the whole batch, as VMAS does."""
        self._was_partial = False
        with self._step.stream.installed():
            # Detach what steps wrote. A reward term that is zeroed in place would otherwise keep the old graph alive.
            for path, place in self._info.find().items() if self._step.sim.grad_enabled else ():
                if path in self._info.stepped and getattr(value := place.get(), "grad_fn", None) is not None:
                    place.set(value.detach().clone())
            private.reset(self._step.sim)
            return observe(self._step, self._info)

    def some(self, targets: np.ndarray, shared_redraws: str | None) -> dict[Key, Tensor]:
        """Reset the envs at the indices `targets`."""
        plan, self._was_partial = self._review(len(targets)), True
        if plan.method == "pool" and self._pool is not None and self._pool.used + len(targets) <= self._pool.size:
            return self._pool.take(targets)
        if plan.fast and (drawn := self._draw(1)):
            if self.plan.method == "pool":
                self._pool = Pool(drawn[0], self._state, self._info.stepped)
                return self._pool.take(targets)
            write(drawn[0].columns, self._state, torch.from_numpy(targets), torch.from_numpy(targets))
            return drawn[0].outputs
        stream = self._step.stream
        # Reading the stream takes a tenth of a reset's time. A shared redraw nearly always shows in the first reset.
        position = None if self._has_reset_exactly else stream.state_dict()
        try:
            with stream.installed():
                outputs = self._reset_exactly(targets.tolist(), shared_redraws)
        except SharedRedraw:
            if position is not None:
                stream.load_state_dict(position)
            raise
        self._has_reset_exactly = True
        return outputs

    def _reset_exactly(self, indices: list[int], shared_redraws: str | None) -> dict[Key, Tensor]:
        try:
            return reset_exactly(self._step, self._info, indices, shared_redraws, self.plan.method == "whole_batch")
        except ResetAtFailed as failure:
            reason = str(failure)
        outputs = reset_exactly(self._step, self._info, indices, shared_redraws, whole=True)
        self._adopt(Plan("whole_batch", reason))
        self._untried = False
        return outputs

    def _draw(self, batches: int) -> list[Starts]:
        """Draw starts for the whole batch that many times. Switch to a slower method if a reset shows the need."""
        step, info = self._step, self._info
        try:
            with step.stream.installed(), torch.set_grad_enabled(step.sim.grad_enabled and torch.is_grad_enabled()):
                starts, self._state = draw(step, info)
                if self.plan.method == "pool" and (why := why_not_pooled(starts, self._state, info)) is not None:
                    self._adopt(Plan("masked", why))
                pooled = self.plan.method == "pool"
                self._watch([path for path in starts.read if pooled or not self._per_env(path, self._state)])
                return [starts, *(draw_more(step, info, starts, batches - 1) if pooled and batches > 1 else ())]
        except NotVectorisable as reason:
            self._adopt(Plan("reset_at", str(reason)))
            return []

    def pooled_starts_hold(self) -> bool:
        """Return whether the last `pooled_starts` are still what a reset could give."""
        return self._may_pool() and self._handed_out_valid

    def pooled_starts(self, batches: int) -> list[Starts]:
        """Return the starts of that many resets of the whole batch if any env can take any of them, and else none."""
        if not self._may_pool():
            return []
        drawn = self._draw(batches)
        self._handed_out_valid = self.plan.method == "pool"
        return drawn if self._handed_out_valid else []

    def _may_pool(self) -> bool:
        """Return whether starts may be drawn ahead. If settings change often, eager resets cost less than trials."""
        self._until_trials = max(0, self._until_trials - 1)
        if self._plan is not None and self._plan.fast and (self._untried or self._change() is not None):
            if self._until_trials and not self._was_partial:
                return False
            self._until_trials = _TRIAL_SPACING
        return self._review(_TRIAL_COST + 1).method == "pool"

    def _per_env(self, path: Path, places: Places) -> bool:
        return path in places and self._info.axis(path, places[path], places[path].get()) is not None

    def _watch(self, read: Iterable[Path]) -> None:
        found = tensors({path: self._state[path] for path in read if path in self._state})
        self.inputs = {path: tensor.detach().clone() for path, tensor in found.items()}

    def _adopt(self, plan: Plan) -> Plan:
        self._plan, self._pool, self.inputs = plan, None, {}
        return plan

    def _record_settings(self) -> Snapshot:
        found = self._info.find_for_reset().items()
        state = {at: place for at, place in found if at not in self._info.scratch and kind_of(place.get()) != "tensor"}
        return Snapshot(state, lambda _, value: kind_of(value) != "generator")

    def _change(self) -> Path | None:
        """Return what a reset reads that has changed since the last one: a tensor's path, or () for a setting."""
        if self._change_seen is not None or self._settings is None:
            return self._change_seen
        if not self._settings.untouched():  # Some object has been replaced, but perhaps by an equal one.
            old, self._settings, self._state = self._settings, self._record_settings(), self._info.find()
            missing = self._pool and self._pool.starts.columns.keys() - self._state.keys()
            if missing or differences(old.summary(), self._settings.summary()):
                self._change_seen = ()
                return ()
            if self._pool is not None:
                self._pool.bind(self._state)
        # Values are compared, because version counters would miss a write through NumPy or `.data`.
        for path, copy in self.inputs.items():
            if (place := self._state.get(path)) is None or not equal(place.get(), copy):
                self._change_seen = path
                break
        return self._change_seen

    def _review(self, count: int) -> Plan:
        """Return the plan for resetting `count` envs now, and repeat the trials first if a setting has changed."""
        plan = self._plan
        if plan is not None and not plan.fast:
            return plan
        change = self._change()
        again, self._changed_last_time, self._change_seen = self._changed_last_time, change is not None, None
        if plan is not None and change is None and not self._untried:
            return plan
        self._handed_out_valid = False
        if change and not self._untried and self._per_env(change, self._info.find()):
            return self._adopt(Plan("masked", f"a reset reads {show(change)}, which changes as the envs run"))
        if change is not None and again and count <= _TRIAL_COST:
            self._untried, self._pool, self._settings = True, None, self._record_settings()
            self._state = self._info.find()
            self._watch(self.inputs)
            return _KEEPS_CHANGING
        self._info.read_code()
        found = Probe(self._step, self._info).plan(thorough=plan is None)
        # Do not return from "masked" to "pool": whatever ruled out the pool would do so again.
        plan = self._adopt(plan if plan is not None and plan.method == "masked" and found.method == "pool" else found)
        self._first_plan = self._first_plan or plan
        self._untried, self._settings = False, self._record_settings()
        return plan

    def restart(self) -> None:
        """Forget what was drawn and learnt since the last seed, so that a seed gives the same episodes every time."""
        changed = self._plan != self._first_plan or self._untried
        if self._plan is None or changed or (self._plan.fast and self._change() is not None):
            self._plan = self._first_plan = self._preview = self._settings = None
        self._pool, self.inputs, self._change_seen = None, {}, None
        self._changed_last_time = self._untried = self._handed_out_valid = False
        self._until_trials = 0

    def state_dict(self) -> dict[str, Any]:
        change = None if self._plan is None or not self._plan.fast else self._change()
        pool = self._pool if change is None else None
        return {
            "plans": [plan and tuple(plan) for plan in (self._plan, self._first_plan)],
            "read": list(self.inputs),
            "change": change,
            "flags": (self._changed_last_time, self._untried),
            "pool": pool and pool.starts.state_dict() | {"used": pool.used},
            "lent": self._handed_out_valid,
            "trials": (self._until_trials, self._was_partial),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this after the simulator's own state is loaded, because later changes are measured from that state."""
        if not self._info.fast_resets and any(plan and Plan(*plan).fast for plan in state["plans"]):
            self._plan = None  # `fast_resets=False` overrides the method of the saved run.
            self.restart()
            return
        self._plan, self._first_plan = (plan and Plan(*plan) for plan in state["plans"])
        self._change_seen, (self._changed_last_time, self._untried) = state["change"], state["flags"]
        self._handed_out_valid = state["lent"]
        self._until_trials, self._was_partial = state["trials"]
        self._info.read_code()
        self._state, self._settings, self._pool = self._info.find(), self._plan and self._record_settings(), None
        self._watch(state["read"])
        if (pool := state["pool"]) is not None:
            self._pool = Pool(Starts.from_state_dict(pool, self._info), self._state, self._info.stepped, pool["used"])
