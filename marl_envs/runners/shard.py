"""What a worker of `ParallelEnv` holds: a serial runner over its share of the copies."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from marl_envs.envs import EnvBase, RowEnv
from marl_envs.envs.layout import Layout
from marl_envs.envs.rows import Allocate
from marl_envs.leaves import Key, Leaves
from marl_envs.runners import copies
from marl_envs.runners.exchange import Exchange
from marl_envs.runners.serial import SerialEnv
from marl_envs.saving import State
from marl_envs.specs import EnvSpecs
from marl_envs.workers import SharedTensors, heartbeat, progress


@dataclass(frozen=True)
class Report:
    """What a worker tells of the copies that it has built."""

    profiles: list[copies.Profile]
    all_rows: bool
    choosy: bool
    """Whether a copy may refuse inputs that fit its specs."""
    mend: Callable[[Leaves, Leaves, Layout], None] | None


class _Copies(SerialEnv):
    def __init__(self, factories: Sequence[copies.Factory], first_index: int) -> None:
        self._first_index, self._progress = first_index, progress()
        super().__init__(len(factories), factories)
        self._shared_seed, self._caveat = False, None  # The parent sees the whole batch, and gives these warnings.

    def _use_rows(self, allocate: Allocate | None = None) -> None:
        if allocate is not None:  # Wait for the shared memory, and for word that the whole batch takes the row path.
            super()._use_rows(allocate)


class Shard:
    """Copies `first_index` onwards. The parent calls these methods; those without arguments involve no pickle."""

    def __init__(self, factories: Sequence[copies.Factory], first_index: int) -> None:
        self._env = _Copies(factories, first_index)
        self._span = slice(first_index, first_index + len(factories))
        self._layout = self._env._ledger.layout

    def report(self) -> Report:
        envs = self._env._envs
        rows = all(isinstance(env, RowEnv) for env in envs)
        return Report([*map(copies.profile, envs)], rows, self._env._is_choosy(), self._env._mend_transition)

    def attach(self, shared: SharedTensors, rows: bool) -> None:
        """Take the shared memory. On the row path the envs write their observations straight into it."""
        layout = self._layout
        self._exchange = exchange = Exchange(shared, layout, self._span)
        if not rows:
            return
        completed = {*layout.masks.values(), *layout.action_masks.values(), *layout.inputs}
        direct = layout.observations.keys() - completed

        def allocate(key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            return exchange.latest[key] if key in direct else np.zeros(shape, dtype)

        for key in direct:
            exchange.latest[key].fill(0)  # A worker before us may have left values.
        self._env._use_rows(allocate)
        # The episode rules never read those, so our ledger is not told of them and makes no copy.
        lean = self._env._ledger.layout = copy.copy(layout)
        lean.observations = {key: spec for key, spec in layout.observations.items() if key not in direct}
        lean.current = {key: spec for key, spec in layout.current.items() if key not in direct}

    def check(self) -> None:
        self._env._check_inputs(self._exchange.read([self._exchange.inputs], self._exchange.inputs))

    def step(self) -> None:
        self._step()
        self._exchange.went_on.fill(False)

    def step_and_reset(self) -> None:
        env, exchange = self._env, self._exchange
        inputs, results = self._step()
        due = env._ledger.due() is not None
        exchange.went_on.fill(due)
        if due:
            for key, array in exchange.latest.items():
                exchange.final[key][...] = array
            self._publish(env._reset_ended(inputs, results))

    def reset(self, others: Leaves | None = None, options: Mapping[str, Any] | None = None) -> None:
        """Reset under the shared masks. `others` holds the caller's leaves that have no place in shared memory."""
        exchange = self._exchange
        torch.set_grad_enabled(bool(exchange.gradients[0]))
        masks = {key: mask.copy() for key, mask in exchange.masks.items()}
        inputs = exchange.read([exchange.inputs], [key for key, given in exchange.given.items() if given[0]])
        self._publish(self._env._reset_leaves(masks, inputs | (others or {}), options or {}))

    def each(self, function: Callable[[EnvBase, Any], Any], arguments: Mapping[int, Any]) -> list[Any]:
        """Return `function(env, argument)` for the copies at these indices of the whole batch."""
        results = []
        for index, argument in arguments.items():
            heartbeat()
            results += self._env._each(function, {index - self._span.start: argument})
        return results

    def resume(self, ledger: State) -> None:
        """Take our rows of the parent's ledger, after the copies have been restored."""
        self._env._ledger.load_state_dict(ledger)

    def close(self) -> None:
        self._env.close()

    def _step(self) -> tuple[Leaves, Leaves]:
        exchange = self._exchange
        torch.set_grad_enabled(bool(exchange.gradients[0]))
        inputs = exchange.read([exchange.inputs], exchange.inputs)  # A copy, as an env may keep its action.
        results = self._env._step_leaves(inputs)
        self._publish(results)
        return inputs, results

    def _publish(self, leaves: Leaves) -> None:
        self._exchange.write(self._exchange.latest, leaves, leaves)


def rebuilt(
    build: Callable[[], Shard],
    specs: EnvSpecs,
    attachment: tuple[SharedTensors, bool],
    changes: Sequence[tuple[Callable[[EnvBase, Any], Any], Mapping[int, Any]]],
) -> Shard:
    """Build the successor of a lost shard, which had `specs`, and bring it up to date."""
    shard = build()
    if found := list(specs.differences(shard._layout.specs)):
        raise ValueError(f"After a restart the factory gave other specs than before: {'; '.join(found)}.")
    shard.attach(*attachment)
    for function, arguments in changes:
        shard.each(function, arguments)
    return shard
