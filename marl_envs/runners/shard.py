"""What a worker of `ParallelEnv` holds: a serial runner over its share of the copies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from marl_envs.envs.declared import stepper_of
from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.row_stepper import Arrays, plain_observations
from marl_envs.envs.stepper import Call
from marl_envs.leaves import CPU, Leaves, to_host
from marl_envs.runners.base import Runner
from marl_envs.runners.copies import Copies, Factory, Profile
from marl_envs.runners.exchange import Exchange
from marl_envs.runners.serial import RowsStepper, SerialStepper
from marl_envs.saving import State
from marl_envs.specs import EnvSpecs
from marl_envs.transfer import moved
from marl_envs.workers import SharedTensors, heartbeat, progress


class Changes(NamedTuple):
    """The part of a worker's answer that does not fit in the shared memory, whose layout was fixed at start-up."""

    specs: list[EnvSpecs] | None
    """The specs of each copy, if any of them have changed."""
    final: Arrays
    """The late info of a step's results, if something was reset after it."""
    latest: Arrays


class Shard:
    """Copies `first_index` onwards. The parent calls these methods; most steps involve no pickle either way."""

    def __init__(self, factories: Sequence[Factory], first_index: int) -> None:
        self._copies = Copies(factories, first_index, progress())
        self._span = slice(first_index, first_index + len(factories))

    def profiles(self) -> list[Profile]:
        return self._copies.profiles()

    def attach(self, shared: SharedTensors, specs: EnvSpecs, rows: bool) -> None:
        """Take the shared memory of a batch with these `specs`. `RowEnv`s write their observations straight into it."""
        own = FlatSpecs(specs[self._span].to(CPU) if rows else specs[self._span])
        self._exchange = exchange = Exchange(shared, own, self._span)
        direct = {key: exchange.latest[key] for key in plain_observations(own) if rows}
        for array in direct.values():
            array.fill(0)  # A worker that this one replaces may have left values.
        profiles = [replace(profile, seed=None) for profile in self.profiles()]  # The parent seeds the copies.
        arguments = (RowsStepper, self._copies, direct) if rows else (SerialStepper, self._copies)
        self._runner = Runner(own.tree, profiles, False, *arguments)
        self._stepper = cast(SerialStepper, stepper_of(self._runner))
        self._first_specs, self._reported = self._stepper.specs, self._stepper.copy_specs
        self._direct = direct.keys()

    def check_inputs(self) -> None:
        self._stepper.check_inputs(self._inputs())

    def step(self) -> Changes | None:
        latest = self._publish(self._stepper.step(self._inputs()))
        self._exchange.was_reset.fill(False)
        return self._changes({}, latest)

    def step_and_reset(self) -> Changes | None:
        stepper, exchange, inputs = self._stepper, self._exchange, self._inputs()
        late = self._publish(results := stepper.step(inputs))
        masks = stepper.due()
        exchange.was_reset.fill(masks is not None)
        if masks is None:
            return self._changes({}, late)
        for key, array in exchange.latest.items():
            exchange.final[key][...] = array
        return self._changes(
            late, self._publish(stepper.reset(masks, stepper.specs.carried_inputs(inputs, results), {}))
        )

    def reset(self, others: Leaves | None = None, options: Mapping[str, Any] | None = None) -> Changes | None:
        """Reset under the shared masks. `others` holds the caller's leaves that have no place in shared memory."""
        exchange = self._exchange
        masks = {key: mask.copy() for key, mask in exchange.masks.items()}
        inputs = {key: value for key, value in self._inputs().items() if exchange.given[key][0]}
        return self._changes({}, self._publish(self._stepper.reset(masks, inputs | (others or {}), options or {})))

    def each(self, calls: Mapping[int, Call]) -> tuple[list[Any], Changes | None]:
        """Return the result of a call on the stepper at each of these indices of the whole batch."""
        results = []
        for index, call in calls.items():
            heartbeat()
            results += self._copies.each({index - self._span.start: call})
        self._stepper.map_inner({})  # This calls no copy, but updates the runner's specs from theirs.
        return results, self._changes({}, {})

    def load_episodes(self, saved: State) -> None:
        """Take our rows of the parent's episodes, after the copies have been restored."""
        self._stepper.load_episodes(saved)

    def close(self) -> None:
        self._copies.close()

    def _inputs(self) -> Leaves:
        """Return a copy of the inputs, as an env may keep its action, and take over the parent's autograd mode."""
        exchange = self._exchange
        torch.set_grad_enabled(bool(exchange.gradients[0]))
        return moved(exchange.read([exchange.inputs], exchange.inputs), self._stepper.specs.device)

    def _publish(self, leaves: Leaves) -> Arrays:
        """Write `leaves` into the shared memory, and return those that do not fit there."""
        first, leaves = self._first_specs, moved(leaves, CPU)
        late = {}
        if self._stepper.specs is not first:
            info = {key: leaves[key] for key in self._stepper.specs.info}
            late = {
                key: to_host(v) for key, v in info.items() if key not in first.info or v.dtype != first.info[key].dtype
            }
        self._exchange.write(self._exchange.latest, leaves, leaves.keys() - self._direct - late.keys())
        return late

    def _changes(self, final: Arrays, latest: Arrays) -> Changes | None:
        changed, self._reported = self._stepper.copy_specs is not self._reported, self._stepper.copy_specs
        specs = [each.tree for each in self._reported] if changed else None
        return Changes(specs, final, latest) if changed or final or latest else None


def rebuilt(
    build: Callable[[], Shard],
    specs: EnvSpecs,
    attachment: tuple[SharedTensors, EnvSpecs, bool],
    settings: Sequence[Mapping[int, Call]],
) -> Shard:
    """Build the replacement of a dead worker's shard, check it against the original `specs`, and apply `settings`."""
    shard = build()
    if found := [difference for profile in shard.profiles() for difference in specs.differences(profile.specs)]:
        raise ValueError(
            f"After a restart the factory gave other specs than before: {'; '.join(dict.fromkeys(found))}."
        )
    shard.attach(*attachment)
    for calls in settings:
        shard.each(calls)
    return shard
