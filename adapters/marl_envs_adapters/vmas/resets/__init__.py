"""Resets some envs of a VMAS batch and leaves the others as they are, by the fastest method that is right.

- "pool": one whole-batch reset makes a start and its observation for every row; each is used once, by whichever env
  ends next. A partial reset is then a few row copies.
- "masked": a whole-batch reset for each partial one, of which each ended env takes its own row.
- "reset_at": the scenario's reset of one env, for each; what that does to the other envs is taken back.
- "whole_batch": the same with one reset of the whole batch, for a scenario whose reset of one env raises.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.tracing.paths import Path, show
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.layout import Key
from marl_envs_adapters.vmas.resets.exact import ResetAtFailed, SharedRedraw, reset_exactly
from marl_envs_adapters.vmas.resets.guard import Inputs, Settings
from marl_envs_adapters.vmas.resets.pool import Pool
from marl_envs_adapters.vmas.resets.probe import Plan, Probe, why_not_pooled
from marl_envs_adapters.vmas.resets.starts import Column, NotVectorisable, Starts, draw, draw_more, observe, write
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.state import Slot
from marl_envs_adapters.vmas.stepping import EagerStep

# Trials cost about as much as this many calls of reset_at.
_FEW = 24
_RESTLESS = Plan("reset_at", "what a reset reads has been changing from one reset to the next")


class Resets:
    """Resets one simulator. Each reset returns the batch's observations and info, right in the rows it reset."""

    def __init__(self, step: EagerStep, info: ScenarioInfo) -> None:
        self._step, self._info = step, info
        self._plan: Plan | None = None
        self._first_plan: Plan | None = None
        self._preview: Plan | None = None
        self._settings: Settings | None = None
        self._inputs: Inputs | None = None
        self._read: list[Path] = []
        self._pool: Pool | None = None
        self._change_seen: Path | None = None
        self._restless = False  # the last partial reset, too, found changed settings
        self._untried = False  # settings have changed since the last trials
        self._lent = False  # nothing has changed since the last `pooled_starts`

    @property
    def plan(self) -> Plan:
        """The method in use. Asking before the first partial reset gives a forecast, and changes no later draw."""
        if self._plan is None and self._preview is None:
            self._preview = Probe(self._step, self._info).plan(thorough=True)
        if self._untried:
            return _RESTLESS
        return self._plan or self._preview  # type: ignore[return-value]

    def everything(self) -> dict[Key, Tensor]:
        """Reset the whole batch, as VMAS does."""
        with self._step.stream.installed():
            if self._step.sim.grad_enabled:
                self._cut_graph()
            private.reset(self._step.sim)
            return observe(self._step, self._info)

    def _cut_graph(self) -> None:
        """Detach what steps wrote. A reward term that is zeroed in place would otherwise drag the old graph along."""
        for path, slot in self._info.find().items():
            if path in self._info.stepped and getattr(value := slot.get(), "grad_fn", None) is not None:
                slot.set(value.detach().clone())

    def some(self, targets: np.ndarray, shared_redraws: str | None = None) -> dict[Key, Tensor]:
        """Reset the envs at the indices `targets`."""
        plan = self._review(len(targets))
        if plan.method == "pool" and self._pool is not None and self._pool.used + len(targets) <= self._pool.size:
            return self._pool.take(targets)
        position = self._step.stream.state_dict() if shared_redraws is None else None
        try:
            return self._run_reset(plan, targets, shared_redraws)
        except SharedRedraw:
            self._step.stream.load_state_dict(position)  # type: ignore[arg-type]
            raise

    def _run_reset(self, plan: Plan, targets: np.ndarray, shared_redraws: str | None) -> dict[Key, Tensor]:
        exactly = functools.partial(reset_exactly, self._step, self._info, targets.tolist(), shared_redraws)
        with self._step.stream.installed():
            if plan.fast:
                try:
                    return self._from_new_starts(plan, targets)
                except NotVectorisable as reason:
                    plan = self._adopt(Plan("reset_at", str(reason)))
            try:
                return exactly(whole=plan.method == "whole_batch")
            except ResetAtFailed as failure:
                reason_for_whole = str(failure)
            outputs = exactly(whole=True)
        self._adopt(Plan("whole_batch", reason_for_whole))
        self._untried = False
        return outputs

    def _from_new_starts(self, plan: Plan, targets: np.ndarray) -> dict[Key, Tensor]:
        with torch.set_grad_enabled(self._step.sim.grad_enabled and torch.is_grad_enabled()):
            starts, slots = draw(self._step, self._info)
        if plan.method == "pool" and (reason := why_not_pooled(starts, slots, self._info)) is not None:
            plan = self._adopt(Plan("masked", reason))
        shared = [path for path in starts.read if not self._per_env(path, slots)]
        self._watch(starts.read if plan.method == "pool" else shared, slots)
        if plan.method == "pool":
            self._pool = Pool(starts, slots, self._info.stepped)
            return self._pool.take(targets)
        index = torch.from_numpy(targets)
        write(starts.columns, slots, index, index)
        return starts.outputs

    def pooled_starts_hold(self) -> bool:
        """Return whether the last `pooled_starts` are still what a reset could give."""
        return self._review(_FEW + 1).method == "pool" and self._lent

    def pooled_starts(self, batches: int) -> list[Starts]:
        """Return the starts of that many whole-batch resets, if any env can take any of them; otherwise none."""
        if self._review(_FEW + 1).method != "pool":
            return []
        with self._step.stream.installed():
            try:
                starts, slots = draw(self._step, self._info)
                if (why := why_not_pooled(starts, slots, self._info)) is not None:
                    self._adopt(Plan("masked", why))
                    return []
                more = draw_more(self._step, self._info, starts, batches - 1) if batches > 1 else []
            except NotVectorisable as reason:
                self._adopt(Plan("reset_at", str(reason)))
                return []
        self._watch(starts.read, slots)
        self._lent = True
        return [starts, *more]

    def _per_env(self, path: Path, slots: dict[Path, Slot]) -> bool:
        return path in slots and self._info.axis(path, slots[path], slots[path].get()) is not None

    def _watch(self, read: list[Path], slots: dict[Path, Slot]) -> None:
        self._read, self._inputs = read, Inputs(read, slots)

    def _adopt(self, plan: Plan) -> Plan:
        self._plan, self._pool, self._inputs, self._read = plan, None, None, []
        return plan

    def _change(self) -> Path | None:
        """Return what a reset reads that has changed since the last one: a tensor's path, or () for a setting."""
        if self._change_seen is not None or self._settings is None:
            return self._change_seen
        if not self._settings.untouched():
            slots = self._info.find()
            if not self._settings.unchanged() or (self._pool and not self._pool.starts.columns.keys() <= slots.keys()):
                self._change_seen = ()
                return ()
            for watcher in (self._pool, self._inputs):
                if watcher is not None:
                    watcher.bind(slots)
        self._change_seen = None if self._inputs is None else self._inputs.changed()
        return self._change_seen

    def _review(self, count: int) -> Plan:
        """Return the plan for resetting `count` envs now, made anew if what it rests on has changed."""
        plan = self._plan
        if plan is not None and not plan.fast:
            return plan
        change = self._change()
        restless, self._restless, self._change_seen = self._restless, change is not None, None
        if plan is not None and change is None and not self._untried:
            return plan
        self._lent = False
        if change and not self._untried and self._per_env(change, self._info.find()):
            return self._adopt(Plan("masked", f"a reset reads {show(change)}, which changes as the envs run"))
        if change is not None and restless and count <= _FEW:
            self._untried, self._pool, self._settings = True, None, Settings(self._info)
            self._watch(self._read, self._info.find())
            return _RESTLESS
        self._info.read_code()
        found = Probe(self._step, self._info).plan(thorough=plan is None)
        # A step back to a faster method would be undone by whatever ruled it out before.
        plan = self._adopt(plan if plan is not None and plan.method == "masked" and found.method == "pool" else found)
        self._first_plan = self._first_plan or plan
        self._untried, self._settings = False, Settings(self._info)
        return plan

    def restart(self) -> None:
        """Forget what was drawn and learnt since the last seed, so that a seed gives the same episodes every time."""
        changed = self._plan != self._first_plan or self._untried
        if self._plan is None or changed or (self._plan.fast and self._change() is not None):
            self._plan = self._first_plan = self._preview = self._settings = None
        self._pool = self._inputs = self._change_seen = None
        self._read, self._restless, self._untried, self._lent = [], False, False, False

    def state_dict(self) -> dict[str, Any]:
        change = None if self._plan is None or not self._plan.fast else self._change()
        pool = None
        if self._pool is not None and change is None:
            starts = self._pool.starts
            pool = {
                "columns": {path: (each.values.clone(), *each[1:]) for path, each in starts.columns.items()},
                "outputs": {key: value.clone() for key, value in starts.outputs.items()},
                "used": self._pool.used,
            }
        plans = [plan and tuple(plan) for plan in (self._plan, self._first_plan)]
        flags = self._restless, self._untried
        read = list(self._read)
        return {"plans": plans, "read": read, "change": change, "flags": flags, "pool": pool, "lent": self._lent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load after the simulator's own state, as the guards are taken from it."""
        if not self._info.fast_resets and any(plan and Plan(*plan).fast for plan in state["plans"]):
            self._plan = None  # The user's choice outranks the saved run's method.
            self.restart()
            return
        self._plan, self._first_plan = (plan and Plan(*plan) for plan in state["plans"])
        self._change_seen, (self._restless, self._untried) = state["change"], state["flags"]
        self._lent = state.get("lent", False)
        self._info.read_code()
        slots = self._info.find()
        self._settings, self._pool = self._plan and Settings(self._info), None
        self._watch(state["read"], slots)
        if (pool := state["pool"]) is not None:
            columns = {
                path: Column(values.to(slots[path].get().device, copy=True), *rest)
                for path, (values, *rest) in pool["columns"].items()
            }
            outputs = {key: value.to(self._step.sim.device, copy=True) for key, value in pool["outputs"].items()}
            self._pool = Pool(Starts(columns, outputs, self._read), slots, self._info.stepped, pool["used"])
