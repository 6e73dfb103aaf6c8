"""The collector inside a worker, be that a process or a Ray actor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from marl_envs import rng
from marl_envs.collectors.collector import Collector
from marl_envs.collectors.episodes import frame_forms, joined_frames
from marl_envs.collectors.policy_copy import PolicyCopy, WorkerPolicyState
from marl_envs.envs import EnvBase
from marl_envs.envs.checkpoint import opened
from marl_envs.envs.flat_specs import LOST
from marl_envs.envs.loop import RolloutLoop
from marl_envs.envs.stepper import Call
from marl_envs.envs.transition import ROOT_MASK
from marl_envs.leaves import CPU, Key, Leaves, Nodes
from marl_envs.moments import Shares, Statistics
from marl_envs.runners.lost import added_observations, lost_step, usual_value
from marl_envs.saving import State
from marl_envs.specs import EnvSpecs
from marl_envs.transfer import moved
from marl_envs.workers import SharedTensors, heartbeat, progress

TRAJ_IDS: Key = ("collector", "traj_ids")


@dataclass(frozen=True)
class WorkerBatch:
    """One worker's batch: `[*B, T]`, or the `[frames]` of whole episodes.

    If the batch is in shared memory, the worker overwrites it when it is asked for the next batch.
    """

    number: int
    content: Leaves | SharedTensors
    nodes: Nodes
    episodes: int
    statistics: Shares
    places: tuple[np.ndarray, np.ndarray] | None
    """For whole episodes, the index of each frame's episode, and the frame's time step within it."""
    open_episodes: dict[Key, Any] | None

    @property
    def leaves(self) -> Leaves:
        return self.content.tensors if isinstance(self.content, SharedTensors) else self.content


class EnvReport(NamedTuple):
    """What a worker reports about the env that it has built."""

    specs: EnvSpecs
    seed: int | None
    """The seed that the factory gave the env or its copies, unless it passed `static_seed=True`."""
    added: list[Key]
    """The keys that `restart` adds to each side of a step."""


class WorkerCollector(Collector):
    """Plays one batch for each request.

    Args:
        sharers: the number of workers whose frames make up `frames_per_batch`.
        seed: seeds the policy's random streams, and the env too if `seeds_env` is set.
        episodes: how many trajectory ids have been used by the workers that this one replaces.
        settings: the changes that were made to those workers' envs, which are repeated here in order.
        shares_memory: whether the parent is on this machine.
        restart: whether a lost worker is replaced, so that batches need the keys that mark a lost step.
        lost_episodes: the `open_episodes()` of the worker that this one replaces. Its first frame ends them.
    """

    _policy_state: WorkerPolicyState

    def __init__(
        self,
        factory: Callable[[], EnvBase],
        policy: PolicyCopy,
        *,
        sharers: int,
        seed: int,
        seeds_env: bool,
        episodes: int,
        settings: Sequence[Call],
        shares_memory: bool,
        restart: bool,
        lost_episodes: dict[Key, Any] | None,
        **options: Any,
    ) -> None:
        self._sharers = sharers
        super().__init__(factory, seed=seed if seeds_env else None, **options)
        for call in settings:
            self.tell_env(call)
        self._stream, self._episodes = rng.IsolatedRng(seed), episodes
        self._shares_memory, self._slot = shares_memory, progress()
        self._last_batch: WorkerBatch | None = None
        self._restart, self._lost_episodes = restart and self.episodes_per_batch is None, lost_episodes
        adds = self._restart and not self._stepper.traits.can_lose_steps
        self._added = added_observations(self._stepper.specs) if adds else {}
        self._policy_state, self._generators = WorkerPolicyState(), dict[str, Any]()
        self._receive(policy)
        self._keys_known = self.policy is None
        self._new_loop()  # Refuses a bad policy.spec now.
        self._stepper.layers()[-1].report_progress(self._slot)

    def describe(self) -> EnvReport:
        return EnvReport(self.env.specs.to("cpu"), self._stepper.given_seed(), list(self._added))

    def tell_env(self, call: Call) -> Any:
        return call(self._stepper)

    def collect(
        self,
        policy: PolicyCopy | None,
        statistics: Statistics,
        number: int,
        random_steps: int,
        episodes: int | None,
        interaction: InteractionType | None,
    ) -> WorkerBatch:
        """Return batch `number`. If an error kept the parent from taking the last batch, it is sent again.

        `episodes` is this worker's share, if batches hold whole episodes.
        """
        self._receive(policy)
        last = self._last_batch
        if last is not None and last.number == number:
            return last
        if not self._time:
            self._take_statistics(statistics)
        with set_interaction_type(interaction):
            leaves, nodes, places = self._play(random_steps, episodes)
        content = self._packed(self._marked(leaves), last)
        self._lost_episodes = None
        self._last_batch = WorkerBatch(
            number, content, nodes, self._episodes, self._stepper.statistics(), places, self.open_episodes()
        )
        return self._last_batch

    def reset(self) -> None:
        super().reset()
        self._last_batch = self._lost_episodes = None

    def open_episodes(self) -> dict[Key, Any] | None:
        """Return the current observations and trajectory ids, which a replacement worker needs for its lost step."""
        if self._loop is None or not self._restart or self.reset_at_each_iter:
            return self._lost_episodes
        current = moved(self._stepper.state.current, CPU) | {TRAJ_IDS: torch.from_numpy(self._ids)}
        # Arrays are pickled many times faster than tensors.
        return {
            key: v.clone() if v.dtype == torch.bfloat16 else v.numpy(force=True).copy() for key, v in current.items()
        }

    def save(self, policy: PolicyCopy | None, statistics: Statistics) -> State:
        self._receive(policy)
        self._take_statistics(statistics)
        return self.state_dict() | ({"lost_episodes": _tensors(self._lost_episodes)} if self._lost_episodes else {})

    def save_progress(self, statistics: Statistics) -> State:
        self._take_statistics(statistics)
        return {"env": self.env.state_dict(exact=False), "episodes": self._episodes}

    def check(self, state: State) -> None:
        """Refuse the state of another env, before any worker has loaded its own."""
        opened(self._stepper, state["state"]["env"])

    def load(self, policy: PolicyCopy, state: State) -> None:
        self._receive(policy)
        self.load_state_dict(state)
        self._lost_episodes = state.get("lost_episodes") if self._restart else None

    def load_progress(self, envs: list[State], seed: int, episodes: int) -> None:
        """Take the statistics and settings of the saved `envs`, and start new episodes on the streams of `seed`."""
        if envs:
            self.env.load_state_dict(envs, exact=False)
        self.env.set_seed(seed)
        self.reset()
        self._stream, self._episodes = rng.IsolatedRng(seed), max(episodes, self._episodes)
        for name, generator in self._generators.items():
            rng.set_seed(generator, rng.derived_seed(seed, name))

    def _play(self, random_steps: int, episodes: int | None) -> tuple[Leaves, Nodes, Any]:
        if episodes is None:
            return *self._collect(random_steps), None
        pieces = self._collect_episodes(episodes, random_steps > 0) if episodes else []
        leaves, rows, times = joined_frames(pieces, frame_forms(self._buffer.forms, self._ids.ndim))
        return leaves, self._nodes or self._new_loop().nodes, (rows, times)

    def _start(self, warming_up: bool) -> RolloutLoop:
        loop, stepper = super()._start(warming_up), self._stepper
        if self._lost_episodes is not None:
            old = moved(_tensors(self._lost_episodes), stepper.specs.device)
            now, after = lost_step(stepper.specs, {key: old.get(key, v) for key, v in stepper.state.current.items()})
            self._buffer.begin()
            self._buffer.write_now(0, now | stepper.random_inputs(stepper.state.current | now))
            self._buffer.write_next(0, after)
            for name, value in (
                ("traj_ids", old[TRAJ_IDS].cpu()),
                ("random", True),
                ("policy_version", self.policy_version),
            ):
                self._notes[name][..., 0] = value
            self._time = 1
        return loop

    def _marked(self, leaves: Leaves) -> Leaves:
        """Add the keys that mark a lost step to a batch, and mark its first frame if that is one."""
        time = self._ids.ndim
        for key, spec in self._added.items():
            if key in leaves or ("next", *key) in leaves:
                raise ValueError(
                    f"restart=True marks a lost step with the root key {key[0]!r}, which the policy writes. "
                    "Rename it, or pass restart=False."
                )
            usual = usual_value(key, spec).unsqueeze(time).repeat_interleave(self._buffer.length, time)
            leaves |= {key: usual, ("next", *key): usual.clone()}
        if self._lost_episodes is not None:
            leaves["next", *LOST].select(time, 0).fill_(True)
            if ROOT_MASK in leaves and leaves[ROOT_MASK].shape == leaves[TRAJ_IDS].shape:
                leaves[ROOT_MASK].select(time, 0).fill_(False)
        return leaves

    def _take_statistics(self, statistics: Statistics) -> None:
        if statistics:
            self._stepper.set_statistics(statistics)

    def _share_statistics(self) -> None:
        """Do nothing, because the parent merges the statistics of all workers."""

    def _receive(self, copy: PolicyCopy | None) -> None:
        if copy is None or self._stream is None:
            return
        policy = self._policy_state.open(copy, self._policy_device)
        earlier, self._generators = self._generators, self._policy_state.generators
        # Every worker's copy arrives with the same generator states, so each worker must set its own.
        for name, generator in self._generators.items():
            if name in earlier:
                rng.set_state(generator, rng.get_state(earlier[name]))
            else:
                rng.set_seed(generator, rng.derived_seed(self._stream.seed, name))
        self.policy = policy
        self._use(policy, copy.version)

    def _packed(self, leaves: Leaves, last: WorkerBatch | None) -> Leaves | SharedTensors:
        if not self._shares_memory:
            return {key: value.cpu() for key, value in leaves.items()}
        layout = {key: (tuple(value.shape), value.dtype) for key, value in leaves.items()}
        shared = last and last.content
        if not (isinstance(shared, SharedTensors) and shared.layout == layout):
            shared = SharedTensors(layout)
        for key, value in leaves.items():
            shared.tensors[key].copy_(value)
        return shared

    def _play_step(self, loop: RolloutLoop, random: bool) -> None:
        heartbeat()
        self._slot[0] = -1  # The policy runs first, and an error in it must not be blamed on an env.
        super()._play_step(loop, random)


def _tensors(arrays: Mapping[Key, Any]) -> Leaves:
    return {key: torch.as_tensor(value) for key, value in arrays.items()}
