"""The runner that steps its copies one after another, in this process."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any, cast

import numpy as np
import torch

from marl_envs.envs import EnvBase, RowEnv
from marl_envs.envs.rows import Allocate, Rows
from marl_envs.envs.wrapper import layers
from marl_envs.episodes.masks import Masks, touched_envs
from marl_envs.leaves import Leaves
from marl_envs.runners import copies
from marl_envs.runners.base import Runner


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

    # A worker's runner sets these before `__init__`: its place in the whole batch, and where it notes the copy in use.
    _first_index = 0
    _progress: MutableSequence[int]

    def __init__(
        self, n: int, factory: copies.Factory | Sequence[copies.Factory], *, run_type_checks: bool | None = None
    ) -> None:
        vars(self).setdefault("_progress", [0])
        self._envs: list[EnvBase] = []
        factories = copies.listed_factories(n, factory)
        try:
            with self._naming_the_copy():
                for index, each in enumerate(factories):
                    self._progress[0] = self._first_index + index
                    self._envs.append(copies.built(each))
                    if index == 0:
                        copies.require_room(self._envs[0], n)
            _refuse_shared(self._envs, self._first_index)
            super().__init__([copies.profile(env) for env in self._envs], run_type_checks, self._first_index)
        except BaseException:
            self._close()
            raise
        self._mend_transition = self._envs[0]._mend_transition
        self._choosy = [index for index, env in enumerate(self._envs) if env._is_choosy()]
        self._rows: Rows | None = None
        self._use_rows()

    def _use_rows(self, allocate: Allocate | None = None) -> None:
        """Take the row path if every copy can, so that the episode logic runs once for the whole batch."""
        if all(isinstance(env, RowEnv) for env in self._envs):
            envs = cast(list[RowEnv], self._envs)
            self._rows = Rows(envs, self._ledger.layout, allocate, self._progress, self._first_index)

    def _is_choosy(self) -> bool:
        return bool(self._choosy)

    def _check_inputs(self, inputs: Leaves) -> None:
        if self._choosy:
            rows = {index: {key: value[index] for key, value in inputs.items()} for index in self._choosy}
            self._each(lambda env, row: env._vet_inputs(row), rows)

    def _step_leaves(self, inputs: Leaves) -> Leaves:
        ledger = self._ledger
        try:
            if self._rows is not None:
                return self._rows.step(ledger, inputs)
            columns = {key: inputs[key].unbind() for key in ledger.layout.inputs}
            results = []
            for index, env in enumerate(self._envs):
                self._progress[0] = self._first_index + index
                env._ledger.require_running()
                results.append(env._step_leaves({key: column[index] for key, column in columns.items()}))
        except BaseException as error:
            ledger.fail()
            self._name_the_copy(error)
            raise
        return ledger.adopt(_stacked(results))

    def _reset_copies(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Leaves:
        ledger = self._ledger
        with self._naming_the_copy():
            if self._rows is not None:
                return self._rows.reset(ledger, masks, inputs, options)
            touched = touched_envs(ledger.layout.levels, masks)
            try:
                for index in np.flatnonzero(touched.reshape(len(self._envs), -1).any(1)).tolist():
                    self._progress[0] = self._first_index + index
                    own_masks = {key: mask[index] for key, mask in masks.items()}
                    self._envs[index]._reset_leaves(own_masks, {key: inputs[key][index] for key in inputs}, options)
            except BaseException:
                ledger.fail(touched)
                raise
        ledger.adopt(_stacked([env._ledger.snapshot() for env in self._envs]), masks)
        return ledger.current

    def _each(self, function: Callable[[EnvBase, Any], Any], arguments: Mapping[int, Any]) -> list[Any]:
        results = []
        with self._naming_the_copy():
            for index, argument in arguments.items():
                self._progress[0] = self._first_index + index
                results.append(function(self._envs[index], argument))
        return results

    def _close(self) -> None:
        with contextlib.ExitStack() as stack:  # One that fails to close does not keep the others open.
            for env in self._envs:
                stack.callback(env.close)

    @contextlib.contextmanager
    def _naming_the_copy(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._name_the_copy(error)
            raise

    def _name_the_copy(self, error: BaseException) -> None:
        error.add_note(f"Raised in env {self._progress[0]} of the batch.")


def _stacked(results: Sequence[Leaves]) -> Leaves:
    return {key: torch.stack([result[key] for result in results]) for key in results[0]}


def _refuse_shared(envs: Sequence[EnvBase], first_index: int) -> None:
    owners: dict[int, int] = {}
    for index, env in enumerate(envs, first_index):
        simulator = getattr(inner := layers(env)[-1], "unwrapped", inner)
        if owners.setdefault(id(simulator), index) != index:
            raise ValueError(
                f"Envs {owners[id(simulator)]} and {index} share one {type(simulator).__name__} object. "
                "The factory must build a new one on each call."
            )
