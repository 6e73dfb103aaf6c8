"""The parent's side of a `ParallelEnv`: it passes each step through shared memory, and replaces lost workers."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs.envs import completion
from marl_envs.envs.checks import fits_exactly
from marl_envs.envs.completion import Outcome
from marl_envs.envs.flat_specs import LOST, FlatSpecs, zeros
from marl_envs.envs.info import with_all_info
from marl_envs.envs.row_stepper import Arrays
from marl_envs.envs.run_state import RunState
from marl_envs.envs.stepper import Call
from marl_envs.episodes.arrays import Masks
from marl_envs.episodes.levels import name_entry
from marl_envs.episodes.rules import touched_envs
from marl_envs.leaves import CPU, Form, Leaves, where
from marl_envs.runners import exchange
from marl_envs.runners.base import RunnerStepper, save_copy, seed_copy
from marl_envs.runners.copies import Profile, with_own_ranges
from marl_envs.runners.lost import added_observations, usual_value
from marl_envs.runners.shard import Changes, Shard, rebuilt
from marl_envs.saving import State
from marl_envs.seeds import copy_seed
from marl_envs.specs import EnvSpecs
from marl_envs.transfer import moved
from marl_envs.workers import WorkerError, WorkerPool

_CONSEQUENCE = (
    "Its open episodes end as truncated, on a step that is marked `lost` and has `mask` False. The new envs get fresh "
    "seeds and the values given to set_attr(), but nothing that call() had changed."
)
_NO_CHANGES = Changes(None, {}, {})


class Workers(NamedTuple):
    """The worker processes, the slice of copies in each, and the functions that rebuild them after a `restart`."""

    pool: WorkerPool
    spans: Sequence[slice]
    builders: Sequence[Callable[[], Shard]]
    restart: bool


class ParallelStepper(RunnerStepper):
    """Asks the workers to step. A step and the resets after it take one round trip."""

    computes_on_host = True

    def __init__(self, env: Any, run: RunState, specs: EnvSpecs, profiles: Sequence[Profile], workers: Workers) -> None:
        self._pool, self._spans, self._builders, self._restart = workers
        self._shared = shared = FlatSpecs(specs.to(CPU))
        """The leaves that have a place in the shared memory."""
        adds = self._restart and not profiles[0].traits.can_lose_steps
        self._added = added_observations(shared) if adds else {}
        super().__init__(env, run, self._with_additions(specs), profiles)
        self.traits = self.traits._replace(can_lose_steps=self.traits.can_lose_steps or self._restart)
        self._new_specs, self._copy_specs = profiles[0].specs, [profile.specs for profile in profiles]
        self._settings: dict[object, Mapping[int, Call]] = {}
        """The settings to apply, in order, to the copies of a restarted worker."""
        self._lost_envs = np.zeros(shared.root.shape, bool)
        """The envs whose episode has died with its worker."""
        self._stepped: dict[int, Changes] = {}
        """The workers that have taken the last step."""
        self._resets_too = False
        memory = exchange.allocate(shared)
        self._whole = exchange.Exchange(memory, shared)
        self._parts = [exchange.Exchange(memory, shared, span) for span in self._spans]
        self._attachment = memory, specs, all(profile.writes_rows for profile in profiles)
        self._pool.call("attach", *self._attachment)

    def check_copy_inputs(self, inputs: Leaves) -> None:
        """Check the inputs in a separate round trip, because no worker may step until all have accepted theirs."""
        self._pool.settle()
        self._whole.write(self._whole.inputs, inputs, self._whole.inputs)
        self._ask(dict.fromkeys(range(len(self._spans)), ("check_inputs",)))

    def step_and_reset(self, inputs: Leaves) -> Leaves:
        self._resets_too = True
        try:
            return super().step_and_reset(inputs)
        finally:
            self._resets_too = False

    def _step(self, inputs: Leaves) -> Outcome:
        whole, shared = self._whole, self._shared
        workers: Collection[int] = range(len(self._spans))
        if self._restart and self._lost_envs.any():
            workers = [worker for worker in workers if not self._lost_envs[self._spans[worker]].any()]
        self._pool.settle()
        whole.write(whole.inputs, inputs, whole.inputs)
        whole.gradients.fill(torch.is_grad_enabled())
        stepped = self._stepped = self._play(
            dict.fromkeys(workers, ("step_and_reset" if self._resets_too else "step",))
        )
        was_reset = [bool(part.was_reset[0]) for part in self._parts]
        pieces = [part.final if on else part.latest for part, on in zip(self._parts, was_reset, strict=True)]
        late = {worker: changes.final if was_reset[worker] else changes.latest for worker, changes in stepped.items()}
        leaves = self._read(pieces if any(was_reset) else [whole.latest], shared.results, late)
        if len(stepped) == len(self._spans):
            return completion.adopt(self.compute_specs, self.state, leaves)
        # The envs of a worker that was replaced keep their last observation, and are truncated.
        cleared = zeros(
            shared.rewards | {level.is_init: shared.results[level.is_init] for level in shared.levels.values()}
        )
        for worker in self._keep_rows(leaves, stepped, cleared):
            self._lost_envs[self._spans[worker]] = True
        leaves[LOST] = leaves[LOST] | torch.from_numpy(self._lost_envs)
        outcome = completion.adopt(self.compute_specs, self.state, leaves)
        return completion.add_ends(self.compute_specs, outcome, {shared.root.truncated: self._lost_envs.copy()})

    def _reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome:
        # These workers have already reset, right after their step.
        fresh = dict(self._stepped) if self._resets_too else {}
        if len(fresh) < len(self._spans):
            self._reset_workers(masks, self.specs.passed_on(inputs), options, fresh)
        leaves = self._read(
            [self._whole.latest], self._shared.current, {w: changes.latest for w, changes in fresh.items()}
        )
        self._keep_rows(leaves, fresh, {})
        self._lost_envs &= ~masks[()]
        if not self._lost_envs.any():
            return completion.adopt(self.compute_specs, self.state, leaves, masks)
        # The episodes of a dead worker show their last observation until the next step truncates them.
        specs, state = self.compute_specs, self.state._replace(current=self._current())
        lost = torch.from_numpy(self._lost_envs)
        shown = {key: where(lost, state.current[key], leaves[key]) for key in leaves if key not in specs.no_flags}
        return completion.complete_reset(specs, state, masks, shown, completion.read_signals(specs, state, shown))

    def _reset_workers(
        self, masks: Masks, inputs: Leaves, options: Mapping[str, Any], done: dict[int, Changes]
    ) -> None:
        """Reset in each worker that has a mask set and is not `done`, and add it to those."""
        whole, shared = self._whole, self._shared
        self._pool.settle()
        whole.gradients.fill(torch.is_grad_enabled())
        fitting = [key for key, spec in shared.inputs.items() if fits_exactly(inputs.get(key), spec)]
        whole.write(whole.inputs, inputs, fitting)
        for key, given in whole.given.items():
            given.fill(key in fitting)
        others = {key: value for key, value in inputs.items() if key not in fitting}
        while True:
            reachable = masks[()] | ~self._lost_envs  # A restarted worker can only do a full reset.
            for key, level in shared.levels.items():
                np.logical_and(masks[key], level.spread(reachable), out=whole.masks[key])
            touched = touched_envs(shared.levels, whole.masks)
            requests = {
                worker: ("reset", _sliced(others, span), dict(options)) if others or options else ("reset",)
                for worker, span in enumerate(self._spans)
                if worker not in done and touched[span].any()
            }
            done |= self._play(requests)
            if done.keys() >= requests.keys():
                return

    def _read(self, pieces: Sequence[Arrays], keys: Collection[Any], late: Mapping[int, Arrays]) -> Leaves:
        """Return the batch's leaves from shared memory, with each worker's `late` info."""
        leaves = self._whole.read(pieces, keys) | self._usual_additions()
        info = [(self._spans[w], key, torch.from_numpy(own[key])) for w, own in late.items() for key in own]
        for _, key, value in info:
            self.add_info({key: Form(torch.Size((self.count, *value.shape[1:])), value.dtype)})
        leaves = with_all_info(self.compute_specs, leaves)
        for span, key, value in info:
            leaves[key][span] = value
        return leaves

    def _keep_rows(self, leaves: Leaves, fresh: Collection[int], overrides: Leaves) -> list[int]:
        """Write the current observation, with `overrides`, over the rows of each worker that is not `fresh`."""
        if stale := [worker for worker in range(len(self._spans)) if worker not in fresh]:
            kept = self._current() | overrides
            for worker in stale:
                for key in leaves.keys() - self._added.keys():
                    leaves[key][self._spans[worker]] = kept[key][self._spans[worker]]
        return stale

    def _current(self) -> Leaves:
        return moved(completion.current_or_zeros(self.compute_specs, self.state), CPU)

    def _usual_additions(self) -> Leaves:
        return {key: usual_value(key, spec) for key, spec in self._added.items()}

    def _with_additions(self, specs: EnvSpecs) -> EnvSpecs:
        specs = specs.clone()
        specs.observation_spec.update(self._added)
        return specs

    # Requests.

    def map_inner(self, call: Call | Mapping[int, Call]) -> list[Any]:
        self.require_open()
        calls = self._for_each(call)
        shares = [_share(calls, span) for span in self._spans]
        results: dict[int, Any] = {}
        while requests := {worker: ("each", share) for worker, share in enumerate(shares) if share}:
            answers = self._ask(requests)
            for worker, (values, _) in answers.items():
                results.update(zip(shares[worker], values, strict=True))
                shares[worker] = {}
            self._follow({worker: changes for worker, (_, changes) in answers.items()})
            if call is save_copy:
                self._require_no_lost_envs()
        return [results[index] for index in calls]

    def configure(self, what: object, call: Call | Mapping[int, Call]) -> None:
        super().configure(what, call)
        if self._restart:
            self._settings.pop(what, None)
            self._settings[what] = self._for_each(call)

    def close(self) -> None:
        self._pool.close()
        del self._whole, self._parts, self._attachment  # Frees the shared memory, though the env may be kept.

    def _for_each(self, call: Call | Mapping[int, Call]) -> Mapping[int, Call]:
        return call if isinstance(call, Mapping) else dict.fromkeys(range(self.count), call)

    def _play(self, requests: Mapping[int, tuple[Any, ...]]) -> dict[int, Changes]:
        return self._follow(self._ask(requests))

    def _follow(self, answers: Mapping[int, Changes | None]) -> dict[int, Changes]:
        """Update the specs after any change that the workers report for their copies."""
        changed = {worker: changes.specs for worker, changes in answers.items() if changes and changes.specs}
        for worker, specs in changed.items():
            self._copy_specs[self._spans[worker]] = specs
        if changed:
            self.set_specs(self._with_additions(with_own_ranges(self._copy_specs)))
        return {worker: changes or _NO_CHANGES for worker, changes in answers.items()}

    def _ask(self, requests: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Have workers run `(method, *arguments)`, and return their answers. One that was replaced has none."""
        pool = self._pool
        for worker, request in requests.items():
            pool.send(worker, *request)
        try:
            answers = dict(zip(requests, pool.gather(requests, return_faults=self._restart), strict=True))
        except WorkerError as error:
            if not self._restart:
                error.add_note(
                    "This ParallelEnv can only be closed now. With restart=True it would replace the worker."
                )
            raise
        for worker in [worker for worker, answer in answers.items() if isinstance(answer, WorkerError)]:
            del answers[worker]
            self._replace(worker)
        return answers

    def _replace(self, worker: int) -> None:
        span, generator = self._spans[worker], self.env.rng
        self._lost_envs[span] = self.state.started[span]
        # The new copies get new seeds, because the original ones would replay the run's first episodes.
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
        seeding: Mapping[int, Call] = {
            index: functools.partial(seed_copy, seed=copy_seed(seed, index)) for index in range(self.count)
        }
        settings = [_share(calls, span) for calls in (seeding, *self._settings.values())]
        rebuild = functools.partial(rebuilt, self._builders[worker], self._new_specs, self._attachment, settings)
        self._pool.replace(worker, _CONSEQUENCE, rebuild)

    # Saved state leaves out what `restart` adds, so that any runner can load it.

    def describe(self) -> dict[str, str]:
        return {"env": self.identity()} | self._shared.outline()

    def save(self) -> State:
        self._require_no_lost_envs()
        state = super().save()
        current = {key: value for key, value in state["ledger"]["current"].items() if key not in self._added}
        return state | {"ledger": state["ledger"] | {"current": current}}

    def load(self, saved: State) -> None:
        with self._pool.starting():  # The timeout is for one step, and a game may replay many.
            super().load(saved)
        self._note_settings()

    def load_episodes(self, saved: State) -> None:
        current, started = saved["current"], saved["started"]
        shares = [{"current": _sliced(current, span), "started": started[span].clone()} for span in self._spans]
        self._ask({worker: ("load_episodes", share) for worker, share in enumerate(shares)})
        self._lost_envs.fill(False)
        super().load_episodes(saved | {"current": current and current | self._usual_additions()})

    def load_settings(self, saved: list[State]) -> None:
        super().load_settings(saved)
        self._note_settings()

    def _note_settings(self) -> None:
        if self._restart:
            settings = enumerate(self.map_inner(methodcaller("save_settings")))
            self._settings.pop("loaded", None)
            self._settings["loaded"] = {index: methodcaller("load_settings", [own]) for index, own in settings}

    def _require_no_lost_envs(self) -> None:
        if self._lost_envs.any():
            raise RuntimeError(
                f"Cannot save: the episode of {name_entry(self._lost_envs, len(self.specs.batch_size))} was lost with "
                "its worker. Reset it first, as step_and_maybe_reset() does."
            )


def _share(calls: Mapping[int, Call], span: slice) -> dict[int, Call]:
    return {index: calls[index] for index in range(span.start, span.stop) if index in calls}


def _sliced(leaves: Leaves, span: slice) -> Leaves:
    # A view would be pickled with all of its storage.
    return {key: v[span].detach().clone() if isinstance(v, torch.Tensor) else v[span] for key, v in leaves.items()}
