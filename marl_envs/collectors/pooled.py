"""What the multi-process and Ray collectors share, which is all but the transport."""

import functools
import secrets
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from tensordict import TensorDict
from tensordict.nn import interaction_type

from marl_envs.collectors.assembly import Assembly
from marl_envs.collectors.base import CollectorBase
from marl_envs.collectors.policies import PolicyParts, placed
from marl_envs.collectors.policy_copy import PolicyCopy
from marl_envs.collectors.station import Parcel, Station
from marl_envs.envs import EnvBase
from marl_envs.envs.player import Policy
from marl_envs.leaves import resolve_device
from marl_envs.saving import State, load_or_roll_back, seal, unseal
from marl_envs.seeds import checked_seed, copy_seed, next_seed
from marl_envs.specs.base import Device
from marl_envs.workers import WorkerError, WorkerPool
from marl_envs.workers.pool import DEFAULT_TIMEOUT

Factories = Sequence[Callable[[], EnvBase]]

_CONSEQUENCE = (
    "Its unfinished batch is dropped, and its open episodes stop where its last batch ended. "
    "The new envs get fresh seeds and trajectory ids."
)


class PooledCollector(CollectorBase):
    """Runs a `Station` for each factory, in the `WorkerPool` that a subclass starts."""

    _sync: bool
    _shares_memory: bool

    def __init__(
        self,
        factories: Factories,
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        init_random_frames: int = 0,
        reset_at_each_iter: bool = False,
        seed: int | None = None,
        policy_device: Device | Sequence[Device] = None,
        env_device: Device | Sequence[Device] = None,
        storing_device: Device = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        restart: bool = False,
        start_method: str | None = None,
    ) -> None:
        super().__init__(policy, frames_per_batch, total_frames, init_random_frames)
        self._factories = _checked_factories(factories)
        self.num_workers = count = len(self._factories)
        self._restart, self._seeded = restart, seed is not None
        self._seed = secrets.randbits(63) if seed is None else checked_seed(seed)
        self._options = [
            {"reset_at_each_iter": reset_at_each_iter, "policy_device": first, "env_device": second}
            for first, second in zip(_each(policy_device, count), _each(env_device, count), strict=True)
        ]
        self._assembly = Assembly(count, resolve_device(storing_device))
        self._copy = self._copied(version=0)
        self._holding: dict[int, PolicyCopy] = dict.fromkeys(range(count), self._copy)
        """The copy of the policy that each worker is known to have been sent."""
        self._delivered, self._episodes, self._losses = [0] * count, [0] * count, [0] * count
        self._orders: dict[int, int] = {}
        """The number of random steps in the batch that each worker owes."""
        self._frames_ordered = 0
        self._asked: set[int] = set()
        self._pool = self._start_pool([self._builder(index) for index in range(count)], timeout, start_method)
        try:
            self._envs = self._compare_envs()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _start_pool(
        self, builders: Sequence[Callable[[], Station]], timeout: float | None, start_method: str | None
    ) -> WorkerPool: ...

    def update_policy_weights_(self) -> None:
        """Copy the policy as it is now, as the next version. A worker takes it up whole, as its next batch begins."""
        self._require_open()
        self._copy = self._copied(self.policy_version + 1)
        self.policy_version += 1

    def reset(self) -> None:
        """Drop the open episodes and any batch not yet taken. The next batches start new episodes, with new ids."""
        self._require_open()
        self._asked.clear()
        self._from_each(lambda index: self._pool.send(index, "reset"))
        self._midway = False

    def state_dict(self) -> State:
        """Return all that is needed to go on bit for bit: each worker's state, and the policy's weights."""
        self._require_sync()
        return seal(self._source, self._save())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()` of as many workers, on any transport. What is refused changes nothing."""
        self._require_sync()
        state = unseal(self._source, state_dict)
        PolicyParts(self.policy).require_match(state["policy"])
        with self._pool.starting():
            self._from_each(lambda index: self._pool.send(index, "check", state["workers"][index]))
        load_or_roll_back(self._restore, state, self._save)

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"A {type(self).__name__} owns workers and cannot be copied. Use state_dict().")

    def _close(self) -> None:
        self._pool.close()

    def _next_batch(self) -> TensorDict:
        if self._sync:
            parcels = self._from_each(self._ask)
            batch = self._assembly.stacked(parcels)
            for index, parcel in enumerate(parcels):
                self._note_delivery(index, parcel)
            return batch
        try:
            return self._first_ready()
        except KeyboardInterrupt:
            self._asked.clear()  # An answer may have been read and lost. Workers keep theirs, so ask again.
            raise

    def _first_ready(self) -> TensorDict:
        while True:
            for index in range(self.num_workers):
                if index not in self._asked:
                    self._ask(index)
            ready: Any = self._pool.ready()
            self._asked.discard(ready)
            held = self._holding.pop(ready, None)
            parcel = self._pool.result(ready, return_faults=self._restart)
            if not isinstance(parcel, WorkerError):
                break
            self._replace(ready)
        if held is not None:
            self._holding[ready] = held
        batch = self._assembly.alone(ready, parcel)
        self._note_delivery(ready, parcel)
        if not 0 <= self.total_frames <= self.frames + self.frames_per_batch:
            self._ask(ready)
        return batch

    def _ask(self, index: int) -> None:
        if self._sync:
            random_steps = self._random_steps(self.frames, self._envs * self.num_workers)
        else:
            if index not in self._orders:
                self._orders[index] = self._random_steps(self._frames_ordered, self._envs)
                self._frames_ordered += self.frames_per_batch
            random_steps = self._orders[index]
        self._send_with_policy(index, "collect", self._delivered[index], random_steps, interaction_type())
        self._asked.add(index)

    def _send_with_policy(self, index: int, method: str, *arguments: Any) -> None:
        self._pool.send(index, method, None if self._holding.get(index) is self._copy else self._copy, *arguments)
        self._holding[index] = self._copy

    def _note_delivery(self, index: int, parcel: Parcel) -> None:
        self._delivered[index], self._episodes[index] = parcel.number + 1, parcel.episodes
        self._orders.pop(index, None)

    def _from_each(self, send: Callable[[int], None]) -> list[Any]:
        """Send each worker a request and return the answers. One that is lost and replaced is asked again."""
        answers: dict[int, Any] = {}
        try:
            while owing := [index for index in range(self.num_workers) if index not in answers]:
                for index in owing:
                    send(index)
                for index, answer in zip(owing, self._pool.gather(owing, return_faults=self._restart), strict=True):
                    if isinstance(answer, WorkerError):
                        self._replace(index)
                    else:
                        answers[index] = answer
        except BaseException:
            self._holding.clear()  # A worker may have failed to open its copy.
            raise
        return [answers[index] for index in range(self.num_workers)]

    def _replace(self, index: int) -> None:
        self._losses[index] += 1
        self._pool.replace(index, _CONSEQUENCE, self._builder(index))
        self._holding[index] = self._copy

    def _builder(self, index: int) -> Callable[[], Station]:
        seed, losses = copy_seed(self._seed, index), self._losses[index]
        return functools.partial(
            Station,
            self._factories[index],
            self._copy,
            frames_per_batch=self.frames_per_batch,
            sharers=self.num_workers if self._sync else 1,
            # A replacement is always seeded, as a factory with a seed of its own would play the same episodes again.
            seed=copy_seed(next_seed(seed), losses) if losses else seed,
            seeds_env=self._seeded or losses > 0,
            episodes=self._episodes[index],
            shares_memory=self._shares_memory,
            **self._options[index],
        )

    def _copied(self, version: int, weights: dict[str, Any] | None = None) -> PolicyCopy:
        # A worker that is told where to run the policy may not have the device that it is on here.
        moves = all(options["policy_device"] is not None for options in self._options)
        return PolicyCopy.of(placed(self.policy, torch.device("cpu") if moves else None), version, weights)

    def _compare_envs(self) -> int:
        """Refuse workers whose batches would not fit together, and return the number of envs in each."""
        specs, seeds, caveats = zip(*self._pool.call("describe"), strict=True)
        for index, other in enumerate(specs[1:], 1):
            if found := list(specs[0].differences(other)):
                raise ValueError(
                    f"The specs of worker {index}'s env differ from those of worker 0's: {'; '.join(found)}. "
                    "All workers need the same specs."
                )
        given = [seed for seed in seeds if seed is not None]
        if len(set(given)) < len(given):
            warnings.warn(
                "The factories gave several workers' envs the same seed, so they will play the same episodes. "
                "Pass seed= to the collector instead.",
                stacklevel=3,
            )
        if len(specs) > 1 and any(caveats):
            warnings.warn(
                "Each worker's env keeps running statistics of its own, so the workers scale their data differently. "
                "Freeze the statistics, or use one Collector on a transformed ParallelEnv.",
                stacklevel=3,
            )
        return int(specs[0].batch_size.numel())

    @property
    def _source(self) -> dict[str, str]:
        return {"collector": "synchronous workers", "number of workers": str(self.num_workers)}

    def _require_sync(self) -> None:
        self._require_open()
        if not self._sync:
            raise NotImplementedError(
                "An asynchronous collector cannot be resumed exactly: the order of its batches, and the weights that "
                "play them, depend on timing. Use a synchronous one, or save the policy and start a new collector."
            )

    def _save(self) -> State:
        self._require_whole_batch()
        with self._pool.starting():
            workers = self._from_each(lambda index: self._send_with_policy(index, "save"))
        return {
            "workers": workers,
            "policy": PolicyParts(self.policy).state_dict(),
            "policy_version": self.policy_version,
            "frames": self.frames,
            "seed": self._seed,
            "losses": self._losses,
            "assembly": self._assembly.state_dict(),
        }

    def _restore(self, state: State) -> None:
        workers = [sealed["state"] for sealed in state["workers"]]
        # The workers play the weights of the last update, which the policy here may have moved on from.
        copy = self._copied(state["policy_version"], workers[0]["policy"]["weights"])
        with self._pool.starting():
            self._from_each(lambda index: self._pool.send(index, "load", copy, state["workers"][index]))
        PolicyParts(self.policy).load_state_dict(state["policy"])
        self._copy, self._holding = copy, dict.fromkeys(range(self.num_workers), copy)
        self.policy_version, self.frames, self._midway = state["policy_version"], state["frames"], False
        self._seed, self._losses = state["seed"], state["losses"]
        self._episodes = [worker["episodes"] for worker in workers]
        self._assembly.load_state_dict(state["assembly"])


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
