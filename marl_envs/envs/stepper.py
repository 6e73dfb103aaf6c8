"""The interface through which collectors, transforms and runners reach an env."""

# ruff: noqa: B027 (an optional method does nothing unless a subclass has a use for it)

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs import upgrade
from marl_envs.envs import completion
from marl_envs.envs.checks import PendingChecks, checked_actions, declared_inputs
from marl_envs.envs.completion import Outcome
from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.info import with_all_info, with_info
from marl_envs.envs.reserved import is_overridden
from marl_envs.envs.run_state import Options, RunState
from marl_envs.episodes.arrays import Masks, is_set
from marl_envs.episodes.levels import name_entry
from marl_envs.episodes.rules import touched_envs
from marl_envs.episodes.state import EpisodeState, new_version
from marl_envs.leaves import CPU, Form, Key, Leaves, forms_of
from marl_envs.moments import Shares, Statistics, joined
from marl_envs.saving import State, checksum
from marl_envs.specs import EnvSpecs
from marl_envs.transfer import moved

Call = Callable[["Stepper"], Any]
Carry = dict[tuple[Any, ...], torch.Tensor]
"""The library's own tensors that a traced step takes and returns. The first part of a key, "host" or "device", says
where an eager step keeps that tensor."""


class Traits(NamedTuple):
    """Properties of an env that the code which steps it must handle. A wrapper or runner inherits its inner envs'."""

    has_input_check: bool = False
    """The env may refuse inputs that fit its specs."""
    can_lose_steps: bool = False
    """The env replaces dead workers, and marks their last step as `lost`."""
    unlocked: bool = False
    """The env has `batch_locked=False`. Inside a wrapper or runner it can still step only from its current state."""
    has_statistics: bool = False
    """A transform in the env keeps running statistics."""
    normalizes_rewards: bool = False
    """One of those transforms is a `RewardNorm`."""
    has_own_rand_action: bool = False
    """A subclass overrides `rand_action`, which random play would bypass."""


class Stepper(ABC):
    """Steps, resets and saves one env, on flat leaves. `stepper_of(env)` gives it.

    A subclass writes `_step` and `_reset`, and `map_inner` if it holds other envs. The leaves that a stepper returns
    must not be written to, and those in `reused_keys` are overwritten by its next step or reset.
    """

    computes_on_host = False
    """Whether the work is done on the CPU whatever the env's device, with one transfer each way."""
    reused_keys: frozenset[Key] = frozenset()

    def __init__(self, env: Any, run: RunState, specs: EnvSpecs, *inner: Traits) -> None:
        self._env = weakref.ref(env)  # The env owns this, and closes its workers as soon as it is dropped.
        self.run, self.pending = run, PendingChecks()
        own = Traits(
            has_input_check=is_overridden(env, "_check_inputs"),
            unlocked=not env.batch_locked,
            has_own_rand_action=is_overridden(env, "rand_action"),
        )
        self.traits = Traits(*map(any, zip(own, *inner, strict=True)))
        self._use_specs(specs)
        self.specs.refuse_stray_action_masks()
        self.state: EpisodeState = completion.initial_state(self.specs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_env": self.env}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _env=weakref.ref(state["_env"]))

    @property
    def env(self) -> Any:
        return self._env()

    # Stepping.

    @abstractmethod
    def _step(self, inputs: Leaves) -> Outcome: ...

    @abstractmethod
    def _reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome: ...

    def validate(self, given: Leaves) -> Leaves:
        """Return the declared inputs among `given`, or refuse them. Nothing has stepped if it does."""
        inputs = self._checked_inputs(given)
        self.raise_pending()
        self.check_inputs(inputs)
        return inputs

    def check_inputs(self, inputs: Leaves) -> None:
        """Raise if the env refuses `inputs`, which already fit the specs. Nothing is stepped."""
        self.env._check_inputs(inputs)

    def step(self, inputs: Leaves) -> Leaves:
        """Step with validated `inputs`, and return the observations, rewards, flags and masks."""
        try:
            return self._commit(self._step(inputs))
        except BaseException:
            self.fail()
            raise

    def reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Leaves:
        """Reset under effective `masks`, and return the observations, flags and masks of the whole batch."""
        try:
            self._commit(self._reset(masks, inputs, options))
        except BaseException:
            self.fail(touched_envs(self.specs.levels, masks))
            raise
        return self.state.current

    def step_and_reset(self, inputs: Leaves) -> Leaves:
        """Step, restart what has ended, and return the step's results. The next observations are in `state`."""
        results = self.step(inputs)
        if (masks := self.due()) is not None:
            results = results | {key: results[key].clone() for key in self.reused_keys}
            self.reset(masks, self.specs.carried_inputs(inputs, results), {})
        return results

    def due(self) -> Masks | None:
        """Return the effective masks that restart what has ended, or None if nothing can restart."""
        return completion.due_masks(self.specs, self.state)

    def truncate(self, results: Leaves) -> Leaves:
        """Truncate every episode that the last step left open, and return that step's updated `results`."""
        root = self.specs.root
        raised = {root.truncated: ~self.state.flags[root.done]}
        results, self.state = completion.add_ends(self.specs, Outcome(results, self.state), raised)
        return results

    def random_inputs(self, current: Leaves) -> Leaves:
        """Draw legal actions, and any other declared input that `current` lacks."""
        specs, generator = self.specs, self.run.action_rng
        drawn: Leaves = {}
        for key, spec in specs.inputs.items():
            if (legal := current.get(specs.action_masks.get(key, ()))) is not None:
                drawn[key] = spec.rand_legal(legal, generator=generator)
            elif key in specs.actions or key not in current:
                drawn[key] = spec.rand(generator=generator)
        return drawn

    def require_open(self) -> None:
        if self.run.closed:
            raise RuntimeError(f"This {type(self.env).__name__} is closed.")

    def require_running(self) -> None:
        """Refuse to step if any env's episode has ended or not begun."""
        self.require_open()
        state, ndim = self.state, len(self.specs.batch_size)
        if state.unstarted is not None:
            place = name_entry(state.unstarted, ndim)
            raise RuntimeError(f"Cannot step: {place} was never reset, or failed since. Call reset() first.")
        if state.any_flags and is_set(done := state.flags["done",]):
            raise RuntimeError(
                f"Cannot step: {name_entry(done, ndim)} is done. Reset it, or use step_and_maybe_reset()."
            )

    def raise_pending(self) -> None:
        """Raise the error of any deferred check that has failed since the last call. On a GPU this needs a sync."""
        if self.pending.checks and (failed := self.pending.first_failed()) is not None:
            if failed.needs_reset:
                self.fail()
            raise failed.error(failed.faults)

    def fail(self, envs: np.ndarray | None = None) -> None:
        """Note that `envs` (`[*B, 1]`; all by default) failed part-way, so that they must be reset."""
        self.state = self.state.with_started(self.state.started & (~envs if isinstance(envs, np.ndarray) else False))

    def _checked_inputs(self, given: Leaves) -> Leaves:
        self.require_running()
        check = self.env.run_type_checks
        inputs = declared_inputs(self.compute_specs, given, self.state.current, check)
        if check and self._must_check_actions():
            inputs = checked_actions(self.compute_specs, self.state, inputs, self.pending)
            self.raise_pending()
        return inputs

    def _must_check_actions(self) -> bool:
        return True

    def _commit(self, outcome: Outcome) -> Leaves:
        leaves, self.state = outcome
        if self.compute_specs is not self.specs:
            leaves = moved(leaves, self.specs.device)
            self.state = self.state._replace(current={key: leaves[key] for key in self.specs.current})
        return leaves

    # Tracing.

    def carry(self) -> Carry:
        """Return this stepper's tensors: what `traced` takes before a trace, and what `resume` takes after one."""
        carry: Carry = {("device", "current", key): value for key, value in self.state.current.items()}
        signals = {} if self.state.on_host else self.state.flags | self.state.acting
        return carry | {("host", "signal", key): value for key, value in signals.items()}

    @contextlib.contextmanager
    def traced(self, carry: Carry) -> Iterator[None]:
        """Step from `carry` with the flags as tensors, so that no branch depends on them. Restore the state on exit."""
        kept, steps = dict(vars(self)), self.run.steps
        current = {key: carry["device", "current", key] for key in self.specs.current}
        self._continue_from(current, current, any_flags=True)
        try:
            yield
        finally:
            vars(self).update(kept)
            self.run.steps = steps
            self.pending.checks.clear()

    def resume(self, carry: Carry, steps: int) -> None:
        """Continue eagerly from the `carry` that `steps` traced steps have produced."""
        current = {key: carry["device", "current", key] for key in self.specs.current}
        signals = {key: carry["host", "signal", key].numpy().copy() for key in self.specs.signals}
        self._continue_from(current, signals, any(is_set(signals[key]) for key in self.specs.no_flags))
        self.run.steps += steps

    def _continue_from(self, current: Leaves, signals: Mapping[Key, Any], any_flags: bool) -> None:
        flags, acting = ({key: signals[key] for key in keys} for keys in (self.specs.no_flags, self.specs.all_acting))
        self.state = EpisodeState(current, flags, flags, acting, any_flags, None, new_version())

    # Specs.

    def set_specs(self, specs: EnvSpecs) -> None:
        """Replace the specs with ones that differ only in their ranges or their info. No info key is ever removed."""
        self._use_specs(with_info(specs, forms_of(self.own_specs.info)) or specs)
        if self.state.current:
            self.state = self.state._replace(current=with_all_info(self.specs, self.state.current))

    def add_info(self, forms: Mapping[Key, Form]) -> None:
        """Add info keys of these shapes and dtypes to the specs, or widen the dtypes of existing ones."""
        if (grown := with_info(self.specs.tree, forms)) is not None:
            self.set_specs(grown)

    def follow_specs(self) -> None:
        """Update the specs after any change to the ranges or the info of a wrapped env."""

    def use_batch(self, batch_size: torch.Size | None = None) -> None:
        """Switch an env that is not batch-locked to `batch_size`, or back to its own."""

    def take_state(self, given: Leaves, stepping: bool) -> None:
        """Let an env that is not batch-locked take its state from a caller's leaves."""

    def _use_specs(self, specs: EnvSpecs) -> None:
        self.specs = self.own_specs = FlatSpecs(specs.lock_())
        """`own_specs` differs only while an env that is not batch-locked plays a caller's batch."""
        self.compute_specs = FlatSpecs(specs.to(CPU)) if self.computes_on_host and specs.device != CPU else self.specs
        """The specs on the device where the env computes its step."""

    # The envs inside, and settings.

    def map_inner(self, call: Call | Mapping[int, Call]) -> list[Any]:
        """Call `call` on the `Stepper` of each env directly inside this one, and return the results in a list.

        Those envs are a runner's copies, or the env that a wrapper wraps. For a copy in a worker, `call` runs in that
        worker. If `call` is a dict of functions by index, only those envs are called, and only they have a result.
        """
        return []

    def layers(self) -> list["Stepper"]:
        """Return this stepper and those of the envs that it wraps, the innermost last. The list ends at a runner."""
        return [self]

    def report_progress(self, progress: MutableSequence[int]) -> None:
        """Make a serial runner write the index of the copy that it is calling to `progress[0]`, for error messages."""

    def seed_inner(self, seed: int, static: bool) -> None:
        """Seed the envs inside this one from its `seed`."""

    def given_seed(self) -> int | None:
        """Return a number that is equal for envs with the same seeds; None if unseeded or seeded with `static_seed`."""
        if self.run.last_seed is not None:
            return None if self.run.static_seed else self.run.last_seed
        inner = self.map_inner(methodcaller("given_seed"))
        return checksum(inner) if len(set(inner)) > 1 else next(iter(inner), None)

    def set_reset_options(self, options: Options | list[Options]) -> None:
        self.run.reset_options = options

    def set_attribute(self, name: str, value: Any) -> None:
        """Set an attribute of the env or of its simulator, in a way that is saved."""
        old = self.run.set_attribute(self.env, name, value)
        if hasattr(type(self.env), "_attribute_was_set"):
            self.env._attribute_was_set(name, old, value)

    def keep_for_evaluation(self, keep: bool) -> None:
        """Tell the envs inside whether an evaluation is starting, after which a load will restore their current state.

        Raises:
            RuntimeError: if an env knows that it could not be restored.
        """
        if hasattr(type(self.env), "_keep_for_evaluation"):
            self.env._keep_for_evaluation(keep)
        self.map_inner(methodcaller("keep_for_evaluation", keep))

    def hold_statistics(self, held: bool) -> None:
        """Stop, or resume, the updates of running statistics anywhere inside, so that episodes can repeat."""
        self.map_inner(methodcaller("hold_statistics", held))

    def statistics(self) -> Shares:
        """Return the running statistics of each transform inside."""
        return joined(self.map_inner(methodcaller("statistics"))) if self.traits.has_statistics else {}

    def set_statistics(self, statistics: Statistics, everywhere: bool = False) -> None:
        """Give `statistics` to those transforms. Frozen and per-env ones take them only with `everywhere`."""
        self.map_inner(methodcaller("set_statistics", statistics, everywhere))

    def unnormalized_rewards(self) -> Leaves:
        """Return the last step's rewards as they were before any `RewardNorm` scaled them; NaN where that is unknown.

        They are recorded only between `hold_statistics(True)` and `hold_statistics(False)`.
        """
        return {}

    def share_statistics(self) -> None:
        """Give the copies in any runner inside one set of running statistics."""

    # Saving and drawing.

    def identity(self) -> str:
        return str(self.env._identity())

    def render(self, index: int) -> np.ndarray:
        frame: np.ndarray = self.env._render(index)
        return frame

    def describe(self) -> dict[str, str]:
        """Describe the env, so that the state of another is refused."""
        return {"env": self.identity()} | self.specs.outline()

    def save(self) -> State:
        """Return the whole state, which may share memory with the env."""
        episodes = {"current": self.state.current, "started": torch.from_numpy(self.state.started)}
        generators = [generator.get_state() for generator in (self.env.rng, self.run.action_rng)]
        return {"own": self.env._state_dict(), "ledger": episodes, "generators": generators, **self.run.state_dict()}

    def load(self, saved: State) -> None:
        """Restore the state that `save` returned."""
        self.fail()  # If loading fails part-way, the env must be reset.
        self.run.load_state_dict(self.env, saved)
        self._load_own(saved["own"])
        self.load_episodes(saved["ledger"])
        for generator, state in zip((self.env.rng, self.run.action_rng), saved["generators"], strict=True):
            if state.shape == generator.get_state().shape:
                generator.set_state(state)
            else:  # The generator was saved on another kind of device.
                generator.manual_seed(checksum(state))

    def _load_own(self, saved: State) -> None:
        self.env._load_state_dict(saved)

    def load_episodes(self, saved: State) -> None:
        """Take over the current observation and flags in `saved`, once the simulators have been restored."""
        self.pending.checks.clear()
        state = completion.initial_state(self.specs)
        if current := saved["current"]:
            self.add_info(forms_of({key: current[key] for key in current if self.specs.tree.is_info(key)}))
            current = moved(upgrade.current_observation(self, current), self.specs.device)
            state = completion.adopt(self.specs, state, with_all_info(self.specs, current)).state
        self.state = state.with_started(saved["started"].numpy())

    def save_settings(self) -> State:
        """Return the part of `save` that does not depend on the open episodes or on the batch size."""
        return {"own": {}, "envs": self.specs.batch_size.numel(), **self.run.state_dict()}

    def load_settings(self, saved: list[State]) -> None:
        """Load the settings from the exact or inexact states of one or more envs. The env then needs a reset."""
        self.fail()
        present = self.run.reset_options
        self.run.load_state_dict(self.env, saved_copies(saved)[0])
        options = self.run.reset_options
        if isinstance(options, list) and len(options) != self.specs.batch_size.numel():
            self.run.reset_options = present


def saved_copies(saved: list[State]) -> list[State]:
    """Return these saved envs, with each runner replaced by its copies."""
    found = []
    for each in saved:
        copies = each["own"].get("copies") if isinstance(each["own"], dict) else None
        is_runner = isinstance(copies, list) and copies and all(isinstance(c, dict) and "own" in c for c in copies)
        found += saved_copies(copies) if is_runner else [each]  # type: ignore[arg-type]
    return found


def saved_size(saved: State) -> int:
    """Return the number of envs in the batch of a saved env, whose state may be exact or inexact."""
    return int(saved["envs"] if "envs" in saved else saved["ledger"]["started"].numel())
