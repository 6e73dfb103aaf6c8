"""The runner that steps its copies one after another, in this process."""

from collections.abc import Mapping, MutableSequence, Sequence
from operator import methodcaller
from typing import Any, cast

import numpy as np
import torch

from marl_envs.envs import completion
from marl_envs.envs.completion import Outcome
from marl_envs.envs.row_stepper import Arrays, Rows, RowStepper
from marl_envs.envs.run_state import RunState
from marl_envs.envs.stepper import Call
from marl_envs.episodes.arrays import Masks
from marl_envs.episodes.rules import touched_envs
from marl_envs.leaves import Leaves
from marl_envs.runners.base import Runner, RunnerStepper
from marl_envs.runners.copies import (
    Copies,
    Factory,
    Profile,
    batch_specs,
    listed_factories,
    require_same_specs,
    with_own_ranges,
)
from marl_envs.specs import EnvSpecs


class SerialEnv(Runner):
    """`n` copies of an env, as one env of batch `[n, *inner]`.

    Args:
        factory: a function that builds one copy, or a list of `n` of them.
        run_type_checks: whether steps are checked; by default, as the copies have it.

    >>> import marl_envs as me
    >>> from marl_envs_adapters import PettingZooEnv
    >>> with me.SerialEnv(4, lambda: PettingZooEnv("mpe/simple_spread")) as env:
    ...     env.reset(seed=0)["agents", "observation"].shape
    torch.Size([4, 3, 18])
    """

    def __init__(self, n: int, factory: Factory | Sequence[Factory], *, run_type_checks: bool | None = None) -> None:
        copies = Copies(listed_factories(n, factory))
        try:
            profiles = copies.profiles()
            require_same_specs(specs := [profile.specs for profile in profiles])
            kind = RowsStepper if all(profile.writes_rows for profile in profiles) else SerialStepper
            super().__init__(batch_specs(specs), profiles, run_type_checks, kind, copies)
        except BaseException:
            copies.close()
            raise


class SerialStepper(RunnerStepper):
    """Steps each copy through its own stepper, and stacks the results."""

    def __init__(self, env: Any, run: RunState, specs: EnvSpecs, profiles: Sequence[Profile], copies: Copies) -> None:
        super().__init__(env, run, specs, profiles)
        self.copies = copies
        self.copy_specs = [stepper.specs for stepper in copies.steppers]
        """A new list whenever a copy's specs have changed."""

    def map_inner(self, call: Call | Mapping[int, Call]) -> list[Any]:
        self.require_open()
        results = self.copies.each(call if isinstance(call, Mapping) else dict.fromkeys(range(self.count), call))
        for stepper in self.copies.steppers:
            stepper.follow_specs()
        self._follow_copies()
        return results

    def check_copy_inputs(self, inputs: Leaves) -> None:
        self.copies.each({index: methodcaller("check_inputs", _row(inputs, index)) for index in self.checks_inputs})

    def report_progress(self, progress: MutableSequence[int]) -> None:
        self.copies.progress = progress

    def close(self) -> None:
        self.copies.close()

    def _step(self, inputs: Leaves) -> Outcome:
        copies, results = self.copies, []
        columns = {key: inputs[key].unbind() for key in self.specs.inputs}
        with copies.naming_the_copy():
            for index, stepper in enumerate(copies.steppers):
                copies.progress[0] = copies.first_index + index
                stepper.require_running()
                results.append(stepper.step({key: column[index] for key, column in columns.items()}))
                stepper.raise_pending()
        leaves = self._stacked(results)
        return completion.adopt(self.specs, self.state, leaves)

    def _reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome:
        touched = touched_envs(self.specs.levels, masks).reshape(self.count, -1).any(1)
        inputs = self.specs.passed_on(inputs)
        self.copies.each(
            {
                index: methodcaller("reset", _row(masks, index), _row(inputs, index), options)
                for index in np.flatnonzero(touched).tolist()
            }
        )
        leaves = self._stacked([completion.current_or_zeros(each.specs, each.state) for each in self.copies.steppers])
        return completion.adopt(self.specs, self.state, leaves, masks)

    def _stacked(self, results: Sequence[Leaves]) -> Leaves:
        self._follow_copies()
        info = self.specs.info
        leaves = {key: torch.stack([own[key] for own in results]) for key in results[0] if key not in info}
        for key, spec in info.items():
            blank = spec.zero()[0]
            leaves[key] = torch.stack([own.get(key, blank).to(spec.dtype) for own in results])
        return leaves

    def _follow_copies(self) -> None:
        if (specs := [stepper.specs for stepper in self.copies.steppers]) != self.copy_specs:
            self.set_specs(with_own_ranges([each.tree for each in specs]).to(self.specs.device))
            self.copy_specs = specs


class RowsStepper(SerialStepper):
    """Lets `RowEnv` copies write into the batch's arrays, so that the episode rules run once for all of them."""

    computes_on_host = True

    def __init__(
        self,
        env: Any,
        run: RunState,
        specs: EnvSpecs,
        profiles: Sequence[Profile],
        copies: Copies,
        shared: Arrays | None = None,
    ) -> None:
        super().__init__(env, run, specs, profiles, copies)
        steppers = cast(list[RowStepper], copies.steppers)
        self._rows = Rows(steppers, self.compute_specs, shared, copies.progress, copies.first_index)
        self.reused_keys = self._rows.reused_keys if self.compute_specs is self.specs else frozenset()

    def report_progress(self, progress: MutableSequence[int]) -> None:
        self.copies.progress = self._rows.progress = progress

    def _step(self, inputs: Leaves) -> Outcome:
        with self.copies.naming_the_copy():
            outcome = self._rows.step(self, inputs)
        self._follow_copies()
        return outcome

    def _reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome:
        with self.copies.naming_the_copy():
            outcome = self._rows.reset(self, masks, inputs, options)
        self._follow_copies()
        return outcome


def _row(leaves: Mapping[Any, Any], index: int) -> dict[Any, Any]:
    return {key: value[index] for key, value in leaves.items()}
