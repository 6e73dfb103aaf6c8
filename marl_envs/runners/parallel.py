"""The runner that steps its copies in worker processes."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from marl_envs.envs import EnvBase
from marl_envs.envs.layout import LOST, Layout
from marl_envs.envs.rows import Arrays
from marl_envs.episodes.levels import name_entry
from marl_envs.episodes.masks import Masks, touched_envs
from marl_envs.leaves import Key, Leaves, to_device, where
from marl_envs.runners import copies, exchange
from marl_envs.runners.base import Runner
from marl_envs.runners.lost import added_observations, usual_value, void_lost_steps
from marl_envs.runners.shard import Report, Shard, rebuilt
from marl_envs.saving import State
from marl_envs.seeds import copy_seed
from marl_envs.specs import Leaf
from marl_envs.workers import WorkerError, WorkerPool, usable_cores
from marl_envs.workers.pool import DEFAULT_TIMEOUT

_CONSEQUENCE = (
    "Its open episodes end as truncated, on a step that is marked `lost` and has `mask` False. The new envs get fresh "
    "seeds and the values given to set_attr(), but nothing that call() had changed."
)


class ParallelEnv(Runner):
    """`n` copies of an env in worker processes, as one env of batch `[n, *inner]`, with the data of a `SerialEnv`.

    Args:
        factory: a function that builds one copy, or a list of `n` of them. Lambdas and closures work. Each
            worker has its own copy of what they refer to, so a counter or generator in one repeats across workers:
            to tell the copies apart, give a list.
        num_workers: by default, one for each core that this process may use; never more than `n`.
        timeout: the seconds after which a step or reset counts as hung; None for no limit.
        restart: whether a dead or hung worker is replaced, rather than a `WorkerError`. This adds the root key `lost`
            (`[*B, 1]`), True under "next" on the step that ends its episodes; there `mask` is False.
        start_method: "forkserver" (the default on Linux), "spawn" (elsewhere) or "fork".
        run_type_checks: whether steps are checked; by default, as the copies have it.

    >>> import marl_envs as me
    >>> from marl_envs_adapters import PettingZooEnv
    >>> with me.ParallelEnv(4, lambda: PettingZooEnv("mpe/simple_spread"), num_workers=2) as env:
    ...     env.reset(seed=0)["agents", "observation"].shape
    torch.Size([4, 3, 18])
    """

    def __init__(
        self,
        n: int,
        factory: copies.Factory | Sequence[copies.Factory],
        num_workers: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        restart: bool = False,
        start_method: str | None = None,
        run_type_checks: bool | None = None,
    ) -> None:
        factories = copies.listed_factories(n, factory)
        self._spans = _split(len(factories), usable_cores() if num_workers is None else num_workers)
        self._restart = restart
        self._attributes: dict[str, Any] = {}
        self._builders = [functools.partial(Shard, factories[span], span.start) for span in self._spans]
        self._pool = pool = WorkerPool(
            self._builders,
            timeout=timeout,
            start_method=start_method,
            labels=[
                f"env {s.start}" if s.stop - s.start == 1 else f"envs {s.start} to {s.stop - 1}" for s in self._spans
            ],
        )
        try:
            with pool.starting():
                reports: list[Report] = pool.call("report")
                super().__init__([profile for report in reports for profile in report.profiles], run_type_checks)
                self._connect(reports)
        except BaseException:
            pool.close()
            raise

    def _connect(self, reports: Sequence[Report]) -> None:
        self._inner = inner = Layout(self.specs)
        """The copies' own leaves, without what `restart` adds."""
        self._mend_transition = void_lost_steps if self._restart else reports[0].mend
        self._added = added_observations(inner, nested=reports[0].mend is not None) if self._restart else {}
        for key, spec in self._added.items():
            self.observation_spec[key] = spec
        self._orphans = np.zeros(inner.root.shape, bool)
        """The envs whose episode has died with its worker."""
        self._choosy = any(report.choosy for report in reports)
        shared = exchange.allocate(inner)
        self._whole = exchange.Exchange(shared, inner)
        self._parts = [exchange.Exchange(shared, inner, span) for span in self._spans]
        self._attachment = shared, all(report.all_rows for report in reports)
        self._pool.call("attach", *self._attachment)

    @property
    def num_workers(self) -> int:
        return len(self._spans)

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker, for monitoring."""
        return self._pool.pids

    def set_attr(self, name: str, value: Any) -> None:
        super().set_attr(name, value)
        if self._restart:
            self._attributes.pop(name, None)  # They are repeated in the order in which they were last set.
            self._attributes[name] = copy.deepcopy(value)

    def __getstate__(self) -> NoReturn:
        raise TypeError("A ParallelEnv owns processes and cannot be copied. Use state_dict(), or a factory.")

    def _is_choosy(self) -> bool:
        return self._choosy

    def _check_inputs(self, inputs: Leaves) -> None:
        if self._choosy:  # A round trip of its own, as no worker may step before all have agreed.
            self._pool.settle()
            self._whole.write(self._whole.inputs, inputs, self._whole.inputs)
            self._ask(dict.fromkeys(range(len(self._spans)), ("check",)))

    def _step_leaves(self, inputs: Leaves) -> Leaves:
        return self._advance("step", inputs)[0]

    def _step_reset_leaves(self, inputs: Leaves) -> tuple[Leaves, Leaves]:
        ledger = self._ledger
        results, stepped = self._advance("step_and_reset", inputs)
        if (masks := ledger.due()) is None:
            return results, ledger.current
        extra = self._inner.carried_inputs(inputs, results)
        return results, self._reset_copies(masks, extra, {}, finished=stepped)

    def _advance(self, command: str, inputs: Leaves) -> tuple[Leaves, Collection[int]]:
        """Step, and return the results and the workers that gave them. The others' step is lost."""
        whole, ledger = self._whole, self._ledger
        workers: Collection[int] = range(len(self._spans))
        if self._restart and self._orphans.any():
            workers = [worker for worker in workers if not self._orphans[self._spans[worker]].any()]
        try:
            self._pool.settle()
            whole.write(whole.inputs, inputs, whole.inputs)
            whole.gradients.fill(torch.is_grad_enabled())
            workers = self._ask(dict.fromkeys(workers, (command,))).keys()
            if len(workers) < len(self._spans):
                return self._adopt_with_losses(workers), workers
            if np.count_nonzero(whole.went_on):
                pieces = [part.final if part.went_on[0] else part.latest for part in self._parts]
            else:
                pieces = [whole.latest]
            return ledger.adopt(self._read(pieces, whole.latest)), workers
        except BaseException:
            ledger.fail()
            raise

    def _adopt_with_losses(self, stepped: Collection[int]) -> Leaves:
        """Complete a step in which the envs of all workers but `stepped` stood still, and truncate those."""
        ledger, inner = self._ledger, self._inner
        blank = {
            key: inner.results[key] for key in (*inner.rewards, *(level.is_init for level in inner.levels.values()))
        }
        still = ledger.current | inner.zeros(blank)
        pieces = []
        for worker, part in enumerate(self._parts):
            if worker in stepped:
                pieces.append(part.final if part.went_on[0] else part.latest)
            else:
                pieces.append(self._rows_of(still, worker, inner.results))
                self._orphans[self._spans[worker]] = True
        results = self._read(pieces, inner.results)
        results[LOST] = results[LOST] | to_device(self._orphans.copy(), self.device)
        return ledger.add_ends(ledger.adopt(results), {inner.root.truncated: self._orphans.copy()})

    def _reset_copies(
        self, masks: Masks, inputs: Leaves, options: Mapping[str, Any], finished: Collection[int] = ()
    ) -> Leaves:
        """The workers in `finished` have done their part already, along with their step."""
        ledger, inner = self._ledger, self._inner
        try:
            fresh = {*finished}
            if len(fresh) < len(self._spans):
                fresh |= self._reset_workers(masks, inputs, options, fresh)
            if len(fresh) == len(self._spans):
                pieces = [self._whole.latest]
            else:
                old = ledger.snapshot()
                pieces = [
                    part.latest if worker in fresh else self._rows_of(old, worker, inner.current)
                    for worker, part in enumerate(self._parts)
                ]
            current = self._read(pieces, inner.current)
            self._orphans &= ~masks[()]
            if not self._orphans.any():
                ledger.adopt(current, masks)
                return ledger.current
            # No worker knows the orphans: they show their last observation until the next step ends them.
            orphans, old = to_device(self._orphans, self.device), ledger.snapshot()
            shown = [key for key in current if key not in inner.no_flags]
            return ledger.reset(masks, {key: where(orphans, old[key], current[key]) for key in shown})
        except BaseException:
            ledger.fail(touched_envs(inner.levels, masks))
            raise

    def _reset_workers(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any], skip: set[int]) -> set[int]:
        """Reset in each worker that has a mask set, and return those workers."""
        whole, inner = self._whole, self._inner
        self._pool.settle()
        whole.gradients.fill(torch.is_grad_enabled())
        shared = [key for key, spec in inner.inputs.items() if _fits(inputs.get(key), spec)]
        whole.write(whole.inputs, inputs, shared)
        for key, given in whole.given.items():
            given.fill(key in shared)
        others = {key: value for key, value in inputs.items() if key not in shared}
        done: set[int] = set()
        while True:
            reachable = masks[()] | ~self._orphans  # In a new worker there is nothing to respawn into.
            for key, level in inner.levels.items():
                np.logical_and(masks[key], level.spread(reachable), out=whole.masks[key])
            touched = touched_envs(inner.levels, whole.masks)
            requests = {
                worker: ("reset", _sliced(others, span), dict(options)) if others or options else ("reset",)
                for worker, span in enumerate(self._spans)
                if worker not in skip and worker not in done and touched[span].any()
            }
            done.update(self._ask(requests))
            if done >= requests.keys():
                return done

    def _each(self, function: Callable[[EnvBase, Any], Any], arguments: Mapping[int, Any]) -> list[Any]:
        self._require_open()
        shares = [{i: arguments[i] for i in range(span.start, span.stop) if i in arguments} for span in self._spans]
        results: dict[int, Any] = {}
        while requests := {worker: ("each", function, share) for worker, share in enumerate(shares) if share}:
            for worker, answers in self._ask(requests).items():
                results.update(zip(shares[worker], answers, strict=True))
                shares[worker] = {}
            if function is copies.save:
                self._require_no_orphans()
        return [results[index] for index in arguments]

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
        span = self._spans[worker]
        self._orphans[span] = self._ledger.started[span]
        # The seeds that they had would play the run's first episodes again.
        seed = int(torch.randint(2**62, (), generator=self.rng, device=self.rng.device))
        indices = range(span.start, span.stop)
        changes: list[tuple[Any, dict[int, Any]]] = [(copies.seed, {i: (copy_seed(seed, i), False) for i in indices})]
        for change in self._attributes.items():
            changes.append((copies.set_attr, {index: copy.deepcopy(change) for index in indices}))
        specs = self._inner.specs[span]
        rebuild = functools.partial(rebuilt, self._builders[worker], specs, self._attachment, changes)
        self._pool.replace(worker, _CONSEQUENCE, rebuild)

    def _read(self, pieces: Sequence[Arrays], keys: Collection[Key]) -> Leaves:
        return self._whole.read(pieces, keys) | self._usual_additions()

    def _usual_additions(self) -> Leaves:
        return {key: usual_value(key, spec) for key, spec in self._added.items()}

    def _rows_of(self, leaves: Leaves, worker: int, keys: Collection[Key]) -> Arrays:
        return {key: self._whole.host(key, leaves[key][self._spans[worker]]) for key in keys}

    def _require_no_orphans(self) -> None:
        if self._orphans.any():
            raise RuntimeError(
                f"Cannot save: the episode of {name_entry(self._orphans, len(self.batch_size))} was lost with its "
                "worker. Reset it first, as step_and_maybe_reset() does."
            )

    # Saved state leaves out what `restart` adds, so that any runner can load it.

    def _describe_source(self) -> dict[str, str]:
        added = self._ledger.layout.outline().keys() - self._inner.outline().keys()
        return {name: value for name, value in super()._describe_source().items() if name not in added}

    def _save_whole(self) -> State:
        self._require_no_orphans()
        state = super()._save_whole()
        current = {key: value for key, value in state["ledger"]["current"].items() if key not in self._added}
        return state | {"ledger": state["ledger"] | {"current": current}}

    def _restore_whole(self, state: State) -> None:
        current, started = state["ledger"]["current"], state["ledger"]["started"]
        super()._restore_whole(
            state | {"ledger": state["ledger"] | {"current": current and current | self._usual_additions()}}
        )
        self._orphans.fill(False)
        ledgers = [{"current": _sliced(current, span), "started": started[span].clone()} for span in self._spans]
        try:
            self._ask({worker: ("resume", ledger) for worker, ledger in enumerate(ledgers)})
        except BaseException:
            self._ledger.fail()
            raise

    def _close(self) -> None:
        self._pool.close()
        for name in ("_whole", "_parts", "_attachment"):  # Frees the shared memory, though the env may be kept.
            vars(self).pop(name, None)


def _split(n: int, num_workers: int) -> list[slice]:
    """Return each worker's copies: runs whose lengths differ by one at most."""
    if operator.index(num_workers) < 1:
        raise ValueError(f"num_workers must be at least 1, got {num_workers}. SerialEnv runs in this process.")
    count = min(n, num_workers)
    return [slice(*ends) for ends in itertools.pairwise(-(-n * worker // count) for worker in range(count + 1))]


def _fits(value: Any, spec: Leaf) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == spec.shape and value.dtype == spec.dtype


def _sliced(leaves: Leaves, span: slice) -> Leaves:
    # A view would be pickled with all of its storage.
    return {key: v[span].detach().clone() if isinstance(v, torch.Tensor) else v[span] for key, v in leaves.items()}
