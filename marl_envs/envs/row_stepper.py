"""The NumPy row path: host-side envs write straight into the arrays of their batch."""

from collections.abc import Mapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch

from marl_envs.envs import completion
from marl_envs.envs.completion import Outcome
from marl_envs.envs.flat_specs import FlatSpecs, Table
from marl_envs.envs.info import with_all_info
from marl_envs.envs.stepper import Stepper
from marl_envs.episodes.arrays import Array, Masks
from marl_envs.episodes.levels import first_index, name_entry
from marl_envs.episodes.rules import touched_envs
from marl_envs.leaves import CPU, Form, Key, Leaves, numpy_dtype, to_host
from marl_envs.saving import State
from marl_envs.transfer import moved

Arrays = dict[Key, np.ndarray]

_LARGE = 2**20
"""An observation of this many bytes is returned without a copy, so the next step overwrites it."""


class RowStepper(Stepper):
    """The stepper of one `RowEnv`. In a runner, the runner's `Rows` step the env, and this only saves it."""

    computes_on_host = True
    _rows: "Rows | None" = None
    attached = False

    def attach(self, inputs: Arrays, outputs: Arrays) -> None:
        """Give the env the arrays that it reads and writes."""
        env = self.env
        env.inputs, env.outputs, self._rows, self.attached = inputs, outputs, None, True
        env.late_outputs.clear()
        env._bind_rows()

    def reset_row(self, masks: Masks, options: Mapping[str, Any]) -> None:
        standing = self.run.reset_options
        self.env._reset_row(masks, **{**(standing[0] if isinstance(standing, list) else standing), **options})

    def _step(self, inputs: Leaves) -> Outcome:
        return self._own_rows().step(self, inputs)

    def _reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome:
        return self._own_rows().reset(self, masks, inputs, options)

    def save(self) -> State:
        rows = self._outputs()
        return super().save() | {"rows": {key: torch.from_numpy(row.copy()) for key, row in rows.items()}}

    def load(self, saved: State) -> None:
        rows = self._outputs()
        super().load(saved)
        self.env.late_outputs.clear()
        for key in rows.keys() & saved["rows"].keys():
            if rows[key].shape == saved["rows"][key].shape:
                rows[key][...] = saved["rows"][key].numpy()

    def _outputs(self) -> Arrays:
        if not self.attached:
            self._own_rows()
        outputs: Arrays = self.env.outputs
        return outputs

    def _own_rows(self) -> "Rows":
        if self._rows is None:
            if self.attached:
                raise RuntimeError("This env is a copy in a runner: step and reset the runner instead.")
            self._rows = rows = Rows([self], self.compute_specs)
            self.reused_keys = rows.reused_keys if self.compute_specs is self.specs else frozenset()
        return self._rows


class Rows:
    """The arrays of a batch of `RowEnv`s, or of one alone, and the loop over them.

    Args:
        shared: arrays in shared memory, into which the envs write these outputs directly.
        progress: its first element is set to `first_index` plus the index of the env that is being called.
    """

    def __init__(
        self,
        steppers: Sequence[RowStepper],
        specs: FlatSpecs,
        shared: Arrays | None = None,
        progress: MutableSequence[int] | None = None,
        first_index: int = 0,
    ) -> None:
        self.progress, self._first = [0] if progress is None else progress, first_index
        self._steppers, self._batched = steppers, bool(specs.batch_size)
        self._envs = [stepper.env for stepper in steppers]
        self._late = [env.late_outputs for env in self._envs]
        returning = {level.is_init: specs.current[level.is_init] for level in specs.levels.values() if level.key}
        self._inputs = _zeros(specs.inputs)
        self._outputs = _zeros(specs.step_outputs | returning) | (shared or {})
        self._returning = [self._outputs[key] for key in returning]
        self._signals = {key: self._outputs[key] for key in specs.signals if key in self._outputs}
        data = {key: array for key, array in self._outputs.items() if key not in self._signals}
        self.reused_keys = frozenset(key for key in plain_observations(specs) if shared or data[key].nbytes >= _LARGE)
        self._uncopied = {key: torch.from_numpy(data[key]) for key in self.reused_keys}
        self._copied = {key: array for key, array in data.items() if key not in self.reused_keys}
        for index, stepper in enumerate(steppers):
            stepper.attach(self._row(self._inputs, index), self._row(self._outputs, index))

    def step(self, owner: Stepper, inputs: Leaves) -> Outcome:
        """Step every env, and complete the step of the batch that `owner` stands for."""
        self._write_inputs(inputs)
        for array in self._returning:
            array.fill(False)
        progress = self.progress
        for progress[0], env in enumerate(self._envs, self._first):
            env._step_row()
        leaves = self._leaves(owner)
        return completion.complete_step(owner.compute_specs, owner.state, leaves, self._signals)

    def reset(self, owner: Stepper, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome:
        """Reset the envs that have a mask set, and complete the reset of the batch."""
        self._write_inputs(inputs)
        for key, array in self._outputs.items():
            array[masks[key[:-1]] if key in owner.compute_specs.no_flags else masks[()][..., 0]] = 0
        for index in np.flatnonzero(touched_envs(owner.compute_specs.levels, masks)).tolist():
            self.progress[0] = self._first + index
            self._steppers[index].reset_row(self._row(masks, index), options)
        leaves = self._leaves(owner)
        specs, state = owner.compute_specs, owner.state
        # The arrays still hold the other envs' observations, but not the info that they gave late.
        if specs is not owner.specs and state.current:
            state = state._replace(current=moved({key: state.current[key] for key in specs.info}, CPU))
        whole = leaves.keys() - specs.info.keys()
        return completion.complete_reset(specs, state, masks, leaves, self._signals, whole, self._blame)

    def _write_inputs(self, inputs: Leaves) -> None:
        for key, array in self._inputs.items():
            if key in inputs:
                array[...] = to_host(inputs[key])

    def _leaves(self, owner: Stepper) -> Leaves:
        """Return the observations and rewards, with the late info of this call."""
        leaves = self._uncopied | {key: torch.from_numpy(array.copy()) for key, array in self._copied.items()}
        if not any(self._late):
            return with_all_info(owner.compute_specs, leaves) if owner.compute_specs.info else leaves
        late = [
            (index, key, torch.from_numpy(np.array(own[key]))) for index, own in enumerate(self._late) for key in own
        ]
        for own in self._late:
            own.clear()
        for _, key, value in late:
            if not owner.specs.tree.is_info(key):
                raise KeyError(f"late_outputs holds {key!r}, but only a key under a level's 'info' can come late.")
            owner.add_info({key: Form(owner.specs.batch_size + value.shape, value.dtype)})
        leaves = with_all_info(owner.compute_specs, leaves)
        for index, key, value in late:
            leaves[key][index if self._batched else ...] = value
        return leaves

    def _blame(self, marked: Array, batch_ndim: int) -> str:
        """Name the first marked env by its index in the whole batch, and write that index to `progress`."""
        if not self._batched:
            return name_entry(marked, batch_ndim)
        self.progress[0] = self._first + first_index(marked)[0]
        return f"env {self.progress[0]}"

    def _row(self, arrays: Arrays, index: int) -> Arrays:
        return {key: array[index, ...] for key, array in arrays.items()} if self._batched else dict(arrays)


def plain_observations(specs: FlatSpecs) -> list[Key]:
    """Return the observation keys that reach the caller exactly as the env wrote them."""
    completed = {*specs.all_acting, *specs.action_masks.values(), *specs.inputs, *specs.info}
    return [key for key in specs.observations if key not in completed]


def _zeros(table: Table) -> Arrays:
    return {key: np.zeros(tuple(spec.shape), numpy_dtype(spec.dtype)) for key, spec in table.items()}
