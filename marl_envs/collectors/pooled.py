"""The base of the multi-process and Ray collectors, which differ only in how they reach their workers."""

import functools
import secrets
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from operator import methodcaller
from typing import Any, NoReturn

import torch
from tensordict.nn import InteractionType, interaction_type

from marl_envs.collectors.base import BatchSize, CollectorBase, ResetOptions, open_collectors
from marl_envs.collectors.interrupts import BackgroundJob
from marl_envs.collectors.policies import placed
from marl_envs.collectors.policy_copy import PolicyCopy
from marl_envs.collectors.resuming import LOAD_HINT, SAVE_HINT, Progress, exact_state, progress_in, suggesting
from marl_envs.collectors.schedule import MAX_STEPS
from marl_envs.collectors.stacker import BatchStacker
from marl_envs.collectors.worker_collector import EnvReport, WorkerBatch, WorkerCollector
from marl_envs.envs import EnvBase
from marl_envs.envs.checkpoint import dealt_options
from marl_envs.envs.policy import Policy
from marl_envs.envs.run_state import checked_options
from marl_envs.envs.stepper import Call, Stepper
from marl_envs.leaves import CPU, resolve_device
from marl_envs.moments import Statistics, joined, pooled, totals
from marl_envs.runners.base import seed_copy
from marl_envs.runners.copies import require_same_specs, separated_seeds
from marl_envs.saving import State, load_or_roll_back, seal
from marl_envs.seeds import checked_seed, copy_seed, next_seed
from marl_envs.specs.base import Device
from marl_envs.workers import WorkerError, WorkerPool
from marl_envs.workers.pool import DEFAULT_TIMEOUT

Factories = Sequence[Callable[[], EnvBase]]

_CONSEQUENCE = (
    "Its unfinished batch is dropped, and its open episodes end as truncated, on a frame that is marked `lost` and has "
    "`mask` False. The new envs get fresh seeds and trajectory ids."
)


class PooledCollector(CollectorBase):
    """Runs a `WorkerCollector` for each factory, in the `WorkerPool` that a subclass starts.

    A background thread fetches each batch, so that Ctrl-C interrupts only the wait and never cuts a message in half.
    """

    _sync: bool
    _shares_memory: bool

    def __init__(
        self,
        factories: Factories,
        policy: Policy | None = None,
        *,
        frames_per_batch: int | None = None,
        episodes_per_batch: int | None = None,
        pad_to: int | None = None,
        max_steps: int = MAX_STEPS,
        total_frames: int = -1,
        init_random_frames: int = 0,
        reset_at_each_iter: bool = False,
        seed: int | None = None,
        compile: bool = False,
        policy_state: Mapping[str, Any] | None = None,
        policy_device: Device | Sequence[Device] = None,
        env_device: Device | Sequence[Device] = None,
        storing_device: Device = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        restart: bool = False,
        start_method: str | None = None,
    ) -> None:
        size = BatchSize(frames_per_batch, episodes_per_batch, pad_to, max_steps).checked(reset_at_each_iter)
        super().__init__(policy, size, total_frames, init_random_frames, policy_state)
        self._factories = _checked_factories(factories)
        self.num_workers = count = len(self._factories)
        self._restart, self._seeded = restart, seed is not None
        self._seed = secrets.randbits(63) if seed is None else checked_seed(seed)
        shared = size._asdict() | {"reset_at_each_iter": reset_at_each_iter, "compile": compile}
        self._options = [
            shared | {"policy_device": first, "env_device": second}
            for first, second in zip(_each(policy_device, count), _each(env_device, count), strict=True)
        ]
        self._stacker = BatchStacker(count, resolve_device(storing_device))
        self._copy = self._copied(version=0)
        self._holding: dict[int, PolicyCopy] = dict.fromkeys(range(count), self._copy)
        """The copy of the policy that each worker is known to have been sent."""
        self._delivered, self._episodes, self._losses = [0] * count, [0] * count, [0] * count
        self._open_episodes: list[Any] = [None] * count
        """The episodes that each worker's last batch left unfinished. If it is lost, its replacement truncates them."""
        self._orders: dict[int, int] = {}
        """The number of random steps in the batch that each worker has been asked for and has yet to deliver."""
        self._frames_ordered = 0
        self._statistics: Statistics = {}
        """The transforms' running statistics over all workers. Each worker loads them when its next batch begins."""
        self._settings: dict[object, Sequence[Call]] = {}
        """For each setting that was changed, oldest first, the calls that repeat the change in a replacement worker."""
        self._asked: set[int] = set()
        self._job: BackgroundJob | None = None
        self._interaction: InteractionType | None = None
        self._pool = self._start_pool([self._builder(index) for index in range(count)], timeout, start_method)
        try:
            self._envs = self._compare_envs()
        except BaseException:
            self.close()
            raise
        open_collectors.add(self)

    @abstractmethod
    def _start_pool(
        self, builders: Sequence[Callable[[], WorkerCollector]], timeout: float | None, start_method: str | None
    ) -> WorkerPool: ...

    def update_policy_weights_(self) -> None:
        """Copy the policy as it is now, as the next version. Each worker switches to it when its next batch begins."""
        self._require_open()
        self._copy = self._copied(self.policy_version + 1)
        self.policy_version += 1

    def statistics(self) -> Statistics:
        """Return the running statistics of the envs' transforms, for `evaluate(statistics=...)` on another env."""
        return self._statistics

    def set_reset_options(self, options: ResetOptions) -> None:
        """Give `options` to every later reset: one dict, or a list with one for each env, worker by worker."""
        own, size = checked_options(options, self.num_workers * self._envs), self._envs
        starts = range(0, self.num_workers * size, size)
        shares = [own[start : start + size] if isinstance(own, list) else own for start in starts]
        self._configure("options", [functools.partial(_set_reset_options, share) for share in shares])

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of each worker's env, or of each copy or simulator inside it. It is saved."""
        call = methodcaller("set_attribute", name, deepcopy(value))
        self._configure(("attribute", name), [call] * self.num_workers)

    def reset(self) -> None:
        """Drop the open episodes and any batch not yet taken. The next batches start new episodes, with new ids."""
        self._pause()
        self._from_each(lambda index: self._pool.send(index, "reset"))
        self._midway, self._ready, self._open_episodes = False, None, [None] * self.num_workers

    def state_dict(self, exact: bool = True) -> State:
        """Return what is needed to resume bit for bit: each worker's state, and the policy's weights.

        With `exact=False`, return only what `load_state_dict(state, exact=False)` needs. That works with any env, and
        after any error. It is all that an asynchronous collector saves, as its batches depend on timing.
        """
        self._pause()
        if exact and self._sync:
            with suggesting(SAVE_HINT):
                return seal(self._source, self._save())
        return seal(self._source, self._state_with(self._progress_of_workers()) | {"exact": False})

    def load_state_dict(self, state_dict: Mapping[str, Any], exact: bool = True) -> None:
        """Resume from the state of as many workers, be they processes or Ray actors. A refused load changes nothing.

        With `exact=False`, keep the weights, counters and statistics, and start new episodes with new ids. The state
        may then be from any kind of collector, with any number of workers and envs, and its game need not replay.
        """
        self._pause()
        if not exact:
            self._load_progress(progress_in(state_dict))
            return
        if not self._sync:
            with suggesting(LOAD_HINT):
                raise ValueError("An asynchronous collector cannot be resumed exactly: its batches depend on timing.")
        state = exact_state(self._source, state_dict)
        with self._policy_state.loading(self.policy, state["policy"]), suggesting(LOAD_HINT):
            with self._pool.starting():
                self._from_each(lambda index: self._pool.send(index, "check", state["workers"][index]))
            load_or_roll_back(self._restore, state, self._save)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} owns workers and cannot be copied. Use state_dict().")

    def _close(self) -> None:
        if self._job is not None:
            self._pool.stop_waiting()
            self._job.cancel(seconds=1)
        self._pool.close()

    def _pause(self) -> None:
        """Free the pool for other requests. Those discard pending answers, but each worker can resend its batch."""
        self._require_open()
        if self._job is not None:
            self._job.wait()
        self._job = None
        self._asked.clear()

    def _configure(self, what: object, calls: Sequence[Call]) -> None:
        """Change a setting of each worker's env. A later change of the same `what` replaces it."""
        self._pause()
        self._from_each(lambda index: self._pool.send(index, "tell_env", calls[index]))
        self._settings.pop(what, None)
        self._settings[what] = calls

    def _make_ready(self) -> None:
        if self._job is None and self._ready is None:
            self._interaction = interaction_type()
            self._job = BackgroundJob(self._fetch_from_all if self._sync else self._fetch_from_first)
        if (job := self._job) is not None:  # A signal handler that saves may clear `_job` during the wait.
            job.wait()
            error, self._job = job.error, None
            if error is not None:
                raise error

    def _fetch_from_all(self) -> None:
        batches = self._from_each(self._ask)
        if self.episodes_per_batch is None:
            self._ready = self._stacker.stacked(batches)
        else:
            in_turn = sorted(range(self.num_workers), key=self._turn)
            self._ready = self._stacker.episodes({index: batches[index] for index in in_turn}, self.pad_to)
        self._statistics = totals(joined(batch.statistics for batch in batches))
        for index, batch in enumerate(batches):
            self._note_delivery(index, batch)

    def _fetch_from_first(self) -> None:
        while True:
            for index in range(self.num_workers):
                if index not in self._asked:
                    self._ask(index)
            first: Any = self._pool.ready()
            self._asked.discard(first)
            held = self._holding.pop(first, None)
            batch = self._pool.result(first, return_faults=self._restart)
            if not self._recovered(first, batch):
                break
        if held is not None:
            self._holding[first] = held
        if self.episodes_per_batch is None:
            self._ready = ready = self._stacker.alone(first, batch)
        else:
            self._ready = ready = self._stacker.episodes({first: batch}, self.pad_to)
            self._frames_ordered += self._frames_in(ready)  # The length of whole episodes is known only now.
        self._statistics = totals(batch.statistics) | {
            name: pooled([known, *(share.unshared for share in batch.statistics.get(name, ()))])
            for name, known in self._statistics.items()
        }
        self._note_delivery(first, batch)
        if not 0 <= self.total_frames <= self.frames + self._frames_in(ready):
            self._ask(first)

    def _recovered(self, index: int, answer: Any) -> bool:
        """Replace a worker if it is lost. Return whether it must be asked again."""
        if isinstance(answer, WorkerError):
            self._losses[index] += 1
            self._pool.replace(index, _CONSEQUENCE, self._builder(index))
            self._holding.pop(index, None)
        return isinstance(answer, WorkerError)

    def _ask(self, index: int) -> None:
        episodes = self.episodes_per_batch
        if self._sync:
            random_steps = self._random_steps(self.frames, self._envs * self.num_workers)
            episodes = episodes and len(range(self._turn(index), episodes, self.num_workers))
        else:
            if index not in self._orders:
                self._orders[index] = self._random_steps(self._frames_ordered, self._envs)
                self._frames_ordered += self.frames_per_batch or 0
            random_steps = self._orders[index]
        self._send_with_policy(index, "collect", self._delivered[index], random_steps, episodes, self._interaction)
        self._asked.add(index)

    def _turn(self, index: int) -> int:
        """Return the row of a worker's first episode in the next batch. Rows go round-robin, across batches too."""
        return (index - sum(self._episodes)) % self.num_workers

    def _send_with_policy(self, index: int, method: str, *arguments: Any) -> None:
        copy = self._copy  # After Ctrl-C, the caller may renew it meanwhile.
        self._pool.send(index, method, None if self._holding.get(index) is copy else copy, self._statistics, *arguments)
        self._holding[index] = copy

    def _note_delivery(self, index: int, batch: WorkerBatch) -> None:
        self._delivered[index], self._episodes[index] = batch.number + 1, batch.episodes
        self._open_episodes[index] = batch.open_episodes
        self._orders.pop(index, None)

    def _from_each(self, send: Callable[[int], None]) -> list[Any]:
        """Send each worker a request and return the answers. One that is lost and replaced is asked again."""
        answers: dict[int, Any] = {}
        try:
            while owing := [index for index in range(self.num_workers) if index not in answers]:
                for index in owing:
                    send(index)
                for index, answer in zip(owing, self._pool.gather(owing, return_faults=self._restart), strict=True):
                    if not self._recovered(index, answer):
                        answers[index] = answer
        except BaseException:
            self._holding.clear()  # A worker may have failed to open its copy.
            raise
        return [answers[index] for index in range(self.num_workers)]

    def _builder(self, index: int) -> Callable[[], WorkerCollector]:
        seed, losses = copy_seed(self._seed, index), self._losses[index]
        return functools.partial(
            WorkerCollector,
            self._factories[index],
            self._copy,
            sharers=self.num_workers if self._sync else 1,
            # A replacement is always seeded, as a factory with a seed of its own would play the same episodes again.
            seed=copy_seed(next_seed(seed), losses) if losses else seed,
            seeds_env=self._seeded or losses > 0,
            episodes=self._episodes[index],
            settings=[calls[index] for calls in self._settings.values()],
            shares_memory=self._shares_memory,
            restart=self._restart,
            lost_episodes=self._open_episodes[index],
            **self._options[index],
        )

    def _copied(self, version: int) -> PolicyCopy:
        # A worker that is told where to run the policy may not have the device that it is on here.
        moves = all(options["policy_device"] is not None for options in self._options)
        to_cpu = moves and all(torch.device(options["policy_device"]) == CPU for options in self._options)
        return PolicyCopy.of(placed(self.policy, CPU if moves else None), self._policy_state, version, to_cpu)

    def _compare_envs(self) -> int:
        """Check that the workers' specs match, reseed any that share a seed, and return the envs in each worker."""
        reports: list[EnvReport] = self._pool.call("describe")
        require_same_specs([report.specs for report in reports], "worker")
        self._added = reports[0].added
        seeds = separated_seeds([report.seed for report in reports])
        for index, seed in seeds.items():
            self._pool.send(index, "tell_env", functools.partial(seed_copy, seed=seed))
        self._pool.gather(seeds)
        return int(reports[0].specs.batch_size.numel())

    @property
    def _source(self) -> dict[str, str]:
        kind = "synchronous workers" if self._sync else "asynchronous workers"
        return {"collector": kind, "number of workers": str(self.num_workers)}

    def _save(self) -> State:
        self._require_whole_batch()
        with self._pool.starting():
            return self._state_with(self._from_each(lambda index: self._send_with_policy(index, "save")))

    def _progress_of_workers(self) -> list[State]:
        """Return each worker's statistics and episode count. For a lost worker, only the count is known."""
        with self._pool.starting():
            for index in range(self.num_workers):
                self._pool.send(index, "save_progress", self._statistics)
            answers = self._pool.gather(return_faults=True)
        return [
            {"state": {"env": None, "episodes": episodes} if isinstance(answer, WorkerError) else answer}
            for answer, episodes in zip(answers, self._episodes, strict=True)
        ]

    def _state_with(self, workers: list[State]) -> State:
        return {
            "workers": workers,
            "policy": self._policy_state.state_dict(self.policy, exact=False),
            "policy_version": self.policy_version,
            "frames": self.frames,
            "seed": self._seed,
            "losses": self._losses,
            "assembly": self._stacker.state_dict(left_out=self._added),  # So that it loads without `restart` too.
        }

    def _restore(self, state: State) -> None:
        workers = [sealed["state"] for sealed in state["workers"]]
        # The workers play the weights of the last update, and the caller's policy may have been trained since then.
        with self._policy_state.with_state(self.policy, workers[0]["policy"]):
            copy = self._copied(state["policy_version"])
        with self._pool.starting():
            self._from_each(lambda index: self._pool.send(index, "load", copy, state["workers"][index]))
        self._copy, self._holding = copy, dict.fromkeys(range(self.num_workers), copy)
        self.policy_version, self.frames = state["policy_version"], state["frames"]
        self._seed, self._losses, self._midway, self._ready = state["seed"], state["losses"], False, None
        self._episodes = [worker["episodes"] for worker in workers]
        self._stacker.load_state_dict(state["assembly"])
        self._note_loaded()

    def _note_loaded(self) -> None:
        """After a load, fetch the workers' statistics, and the episodes and settings that a replacement would need."""
        if self._restart:
            self._open_episodes = self._from_each(lambda index: self._pool.send(index, "open_episodes"))
            saved = self._from_envs("save_settings")
            self._settings.pop("loaded", None)
            self._settings["loaded"] = [methodcaller("load_settings", [own]) for own in saved]
        self._statistics = totals(joined(self._from_envs("statistics")))

    def _from_envs(self, method: str) -> list[Any]:
        """Return what a method of each worker's stepper returns."""
        return self._from_each(lambda index: self._pool.send(index, "tell_env", methodcaller(method)))

    def _load_progress(self, progress: Progress) -> None:
        seed, episodes = progress.new_seed(self._seed), -(-progress.unused_id // self.num_workers)

        def send(index: int) -> None:
            # An env takes its settings from the first state, and pools the statistics of all.
            first = index % max(len(progress.envs), 1)
            envs = progress.envs[first:] + progress.envs[:first]
            self._pool.send(index, "load_progress", envs, copy_seed(seed, index), episodes)

        with self._policy_state.loading(self.policy, progress.policy, exact=False), self._pool.starting():
            options = dealt_options([env["state"] for env in progress.envs], self._from_envs("save_settings"))
            self._from_each(send)
            if options:
                self.set_reset_options(options)
        self._copy = self._copied(progress.policy_version)
        self.policy_version, self.frames = progress.policy_version, progress.frames
        self._seed, self._episodes = seed, [max(episodes, own) for own in self._episodes]
        self._orders, self._frames_ordered, self._midway, self._ready = {}, progress.frames, False, None
        self._note_loaded()


def _set_reset_options(options: ResetOptions, stepper: Stepper) -> None:
    stepper.env.set_reset_options(options)


def _checked_factories(factories: Any) -> list[Callable[[], EnvBase]]:
    if not (isinstance(factories, Sequence) and factories and all(map(callable, factories))):
        raise TypeError(
            "Expected a list with a function for each worker that builds its env, such as `[make_env] * 4`; "
            f"got {factories!r}."
        )
    return list(factories)


def _each(device: Device | Sequence[Device], count: int) -> list[Any]:
    if not isinstance(device, list | tuple):
        return [device] * count
    if len(device) != count:
        raise ValueError(f"Got {len(device)} devices for {count} workers. Give one, or one for each worker.")
    return list(device)
