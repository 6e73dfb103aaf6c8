"""The collector that plays in this process."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict.nn import InteractionType, interaction_type, set_interaction_type

from marl_envs import rng
from marl_envs.collectors.base import BatchSize, CollectorBase, ResetOptions, open_collectors
from marl_envs.collectors.dry_run import items_put_back, undisturbed
from marl_envs.collectors.episodes import EpisodeRecorder, Frames, padded, piece_length, require_room
from marl_envs.collectors.fused import FusedRollout
from marl_envs.collectors.interrupts import DeferredInterrupt
from marl_envs.collectors.policies import PolicyParts, placed
from marl_envs.collectors.resuming import LOAD_HINT, SAVE_HINT, Progress, exact_state, progress_in, suggesting
from marl_envs.collectors.schedule import MAX_STEPS, EpisodeSchedule
from marl_envs.envs import EnvBase
from marl_envs.envs.buffer import BatchBuffer, nest_in_time, policy_forms
from marl_envs.envs.declared import stepper_of
from marl_envs.envs.loop import Call, RolloutLoop
from marl_envs.envs.policy import Policy, call_policy, is_random, random_inputs_of
from marl_envs.envs.stepper import Stepper
from marl_envs.leaves import Form, Leaves, Nodes, placed_on, resolve_device
from marl_envs.moments import Statistics, totals
from marl_envs.runners.copies import built
from marl_envs.saving import State, seal
from marl_envs.seeds import checked_seed
from marl_envs.specs.base import Device

_SOURCE = {"collector": "Collector"}
_left_open: "weakref.WeakKeyDictionary[Stepper, int]" = weakref.WeakKeyDictionary()
_NOTES = {"traj_ids": np.int64, "random": np.bool_, "policy_version": np.int64}


class Collector(CollectorBase):
    """Yields batches `[*B, T]` of a policy's play, without gradients. Episodes run on from one batch to the next.

    Under `"collector"` each batch has, all `[*B, T]`: `"traj_ids"`, unique for each episode; `"random"`, True on
    frames that were played at random; and `"policy_version"`, the number of `update_policy_weights_` calls before.

    Args:
        env: an env, or a function that builds one, which the collector then closes.
        policy: any callable from TensorDict to TensorDict, or a dict with one for each group; None plays at random.
        frames_per_batch: `T` times the number of envs.
        episodes_per_batch: in place of that, makes each batch `[episodes, longest]`: a whole, new episode in each row,
            with `("collector", "mask")` False on padding. The envs play equal shares.
        pad_to: the length of every such row. A longer episode is an error.
        max_steps: without `pad_to`, a whole episode that lasts longer than this is an error.
        total_frames: when to stop, rounded up to whole batches; -1 never does.
        init_random_frames: how many frames to play at random first, rounded up to whole steps of the batch, or to
            whole batches of episodes.
        reset_at_each_iter: whether each batch ends all episodes, by truncation.
        seed: seeds the env, and gives the policy's draws from the global generators a stream of their own.
        compile: whether to run the policy, the env, the transforms and the resets as one graph; see `compiled`.
        policy_state: modules, tensors and generators to save under these names, beside those that are found.
        policy_device: where the policy runs; by default, on the env's device. A module that is elsewhere is copied.
        env_device: where the env's data goes, as by `env.to`.
        storing_device: where batches are kept; by default, on the env's device.

    >>> import marl_envs as me
    >>> env = me.make("pettingzoo:mpe/simple_spread", num_envs=2, seed=0)
    >>> [batch["agents", "observation"].shape for batch in Collector(env, frames_per_batch=10, total_frames=10)]
    [torch.Size([2, 5, 3, 18])]
    """

    _sharers = 1
    """The number of workers whose frames make up `frames_per_batch`."""

    def __init__(
        self,
        env: EnvBase | Callable[[], EnvBase],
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
        policy_device: Device = None,
        env_device: Device = None,
        storing_device: Device = None,
    ) -> None:
        size = BatchSize(frames_per_batch, episodes_per_batch, pad_to, max_steps).checked(reset_at_each_iter)
        super().__init__(policy, size, total_frames, init_random_frames, policy_state)
        self._interrupt = DeferredInterrupt()
        self.reset_at_each_iter = reset_at_each_iter
        self._stream = None if seed is None else rng.IsolatedRng(checked_seed(seed))
        self._policy_device = None if policy_device is None else resolve_device(policy_device)
        self._acting = placed(policy, self._policy_device)
        self._time = self._episodes = 0
        self._loop: RolloutLoop | None = None
        self._recorder: EpisodeRecorder | None = None
        self._nodes: Nodes = {}
        """The nodes of a step, as the last loop that played whole episodes knew them."""
        self._recorded = -1
        """The version of the env's state after the last step that was stored whole."""
        self._keys_known = policy is None
        self._owns_env = not isinstance(env, EnvBase)
        self.env = env if isinstance(env, EnvBase) else built(env)
        try:
            self.env = self.env if env_device is None else self.env.to(env_device)
            self._stepper = stepper_of(self.env)
            self._stepper.use_batch()
            self._buffer = self._new_buffer(
                self.env.device if storing_device is None else resolve_device(storing_device)
            )
            self._new_loop()  # Refuses a bad policy.spec now.
            if self.episodes_per_batch is not None:
                require_room(self._buffer, self.episodes_per_batch, self.pad_to or 1)
            if seed is not None:
                self.env.set_seed(seed)
            self._fused = FusedRollout(self._stepper, self._policy_device) if compile else None
        except BaseException:
            self.close()
            raise
        self._ids = np.zeros(self.env.batch_size, np.int64)
        self._notes: dict[str, np.ndarray] = {
            name: np.zeros((*self._ids.shape, self._buffer.length), kind) for name, kind in _NOTES.items()
        }
        self._noted = 0
        """The batch already holds the `"collector"` keys of the steps before this one."""
        open_collectors.add(self)

    @property
    def compiled(self) -> bool:
        """Whether steps take the compiled path. It can turn False during a run, with a warning."""
        return self.compile_reason is None

    @property
    def compile_reason(self) -> str | None:
        """Why `compiled` is False, or None if it is True."""
        return "compile=True was not passed" if self._fused is None else self._fused.reason

    @property
    def torch_operators(self) -> list[str]:
        """The operators in the compiled step that torch still runs, because they have no generated code."""
        return [] if self._fused is None else self._fused.torch_operators

    def statistics(self) -> Statistics:
        """Return the running statistics of the env's transforms, for `evaluate(statistics=...)` on another env."""
        return totals(self._stepper.statistics())

    def set_reset_options(self, options: ResetOptions) -> None:
        """Give `options` to every later reset of the env, as `env.set_reset_options` does."""
        self._require_open()
        self.env.set_reset_options(options)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of the env, or of each copy or simulator inside it. The value is saved."""
        self._require_open()
        self._stepper.set_attribute(name, value)

    def update_policy_weights_(self) -> None:
        """Begin the next policy version, and renew the copy on `policy_device` if there is one.

        Without such a copy the collector calls the policy itself, so new weights are in use even without this call.
        """
        self._require_open()
        self._use(self.policy, self.policy_version + 1)

    def reset(self) -> None:
        """Drop the open episodes and any unfinished batch. The next batch starts new episodes, with new ids."""
        self._loop, self._time, self._midway, self._ready, self._recorder = None, 0, False, None, None
        self._noted = 0
        self._buffer.finish()
        if self._fused is not None:
            self._fused.restart()

    def state_dict(self, exact: bool = True) -> State:
        """Return all that is needed to resume bit for bit, including the policy's weights, memory and generators.

        With `exact=False`, return only what `load_state_dict(state, exact=False)` needs. That works with any env, and
        after any error.
        """
        self._require_open()
        state = {
            "policy": self._policy_state.state_dict(self.policy, exact),
            "policy_version": self.policy_version,
            "stream_seed": self._stream and self._stream.seed,
            "generators": rng.global_state() if self._stream is None else self._stream.states,
            "frames": self.frames,
            "episodes": self._episodes,
        }
        if not exact:
            return seal(_SOURCE, state | {"env": self.env.state_dict(exact=False), "exact": False})
        with suggesting(SAVE_HINT):
            self._require_whole_batch()
            loop, first = self._loop, self._policy_state.first
            if loop is not None:
                _refuse_if_stepped_elsewhere(loop)
            self._stepper.use_batch()
            state |= {
                "env": self.env.state_dict(),
                "policy_copy": None if self._acting is self.policy else PolicyParts(self._acting).state_dict(first),
                "traj_ids": torch.from_numpy(self._ids),
                "forms": {key: tuple(form) for key, form in self._buffer.forms.items()},
                "keys_known": self._keys_known,
                "player": loop and {"memory": loop.memory, "nodes": loop.nodes},
                "nodes": self._nodes,
            }
            if self._fused is not None:
                state["fused"] = self._fused.state_dict()
        return seal(_SOURCE, state)

    def load_state_dict(self, state_dict: Mapping[str, Any], exact: bool = True) -> None:
        """Resume from a `state_dict()`. State from another env, policy or format is refused, and nothing changes.

        With `exact=False`, keep the weights, counters and statistics, and start new episodes with new ids. The state
        may then be from any kind of collector, with any number of envs, and its game need not replay.
        """
        self._require_open()
        self._stepper.use_batch()
        if not exact:
            self._load_progress(progress_in(state_dict))
            return
        state = exact_state(_SOURCE, state_dict)
        with self._policy_state.loading(self.policy, state["policy"]), suggesting(LOAD_HINT):
            buffer = self._new_buffer(self._buffer.device)
            buffer.expect(state["forms"])
            self.env.load_state_dict(state["env"])
        self._buffer, self._keys_known = buffer, state["keys_known"]
        self.reset()
        self._use(self.policy, state["policy_version"])
        if self._acting is not self.policy:
            PolicyParts(self._acting).load_state_dict(state["policy_copy"] or state["policy"])
        self.frames, self._ids, self._episodes = state["frames"], state["traj_ids"].numpy(), state["episodes"]
        self._nodes = state["nodes"]
        if state["player"] is not None and self.episodes_per_batch is None:
            self._resume(**state["player"])
        if self._fused is not None:
            self._fused.load_state_dict(state.get("fused"))
        self._load_stream(state["stream_seed"], state["generators"])

    def _load_progress(self, progress: Progress) -> None:
        with self._policy_state.loading(self.policy, progress.policy, exact=False):
            if progress.envs:
                self.env.load_state_dict(progress.envs, exact=False)
        self.reset()
        self._use(self.policy, progress.policy_version)
        self.frames, self._episodes = progress.frames, max(progress.unused_id, self._episodes)
        if progress.generators is not None:
            self._load_stream(progress.seed, progress.generators)
        elif self._stream is not None:
            self._stream = rng.IsolatedRng(progress.new_seed(self._stream.seed))

    def _load_stream(self, seed: int | None, generators: State) -> None:
        self._stream = None if seed is None else rng.IsolatedRng(seed, generators)
        if seed is None:
            rng.set_global_state(generators)

    def _resume(self, memory: Leaves, nodes: Nodes) -> None:
        self._loop, self._recorded = self._new_loop(nodes), self._stepper.state.version
        self._loop.memory = {
            key: placed_on(value, self._policy_device or self.env.device) for key, value in memory.items()
        }
        self._loop.remember(self._loop.memory)

    def _use(self, policy: Policy | None, version: int) -> None:
        """Switch to `policy`. A new copy on `policy_device` takes over the generator states of the previous copy."""
        random_inputs_of(policy, self._stepper.specs)
        acting = placed(policy, self._policy_device)
        if acting is not policy or policy is not self.policy:
            PolicyParts(acting).take_streams(PolicyParts(self._acting))
        self.policy, self._acting, self.policy_version = policy, acting, version
        if self._loop is not None:
            self._loop.use(acting, self._call())

    def _close(self) -> None:
        if self._owns_env:
            self.env.close()
        elif self._loop is not None and not self._loop.stepped_elsewhere:
            innermost = self._loop.stepper.layers()[-1]
            _left_open[innermost] = innermost.state.version

    def _call(self) -> Call:
        """Return what calls the policy. A copy on another device is not watched: its weights are the policy's."""
        return self._policy_state.call if self._acting is self.policy else call_policy

    def _make_ready(self) -> None:
        if self._ready is not None:
            return
        buffer, random_steps = self._buffer, self._random_steps(self.frames, self._ids.size)
        with self._interrupt:
            if self.episodes_per_batch is None:
                self._ready = nest_in_time(*self._collect(random_steps), buffer.length, buffer.device)
            else:
                pieces = self._collect_episodes(self.episodes_per_batch, random_steps > 0)
                self._ready = padded(pieces, buffer.forms, self._nodes, self.pad_to, buffer.device)

    def _collect(self, random_steps: int) -> tuple[Leaves, Nodes]:
        """Fill a batch whose first `random_steps` are random. Return its leaves, and the nodes of one step."""
        buffer = self._buffer
        with self._playing(warming_up=random_steps > 0) as loop:
            buffer.begin()
            while self._time < buffer.length:
                self._interrupt.deliver()
                self._play_some(loop, self._time < random_steps, buffer.length - self.reset_at_each_iter - self._time)
            self._store_notes(buffer.length)
        return buffer.finish(), loop.nodes

    def _collect_episodes(self, count: int, warming_up: bool) -> list[Frames]:
        """Reset every env and play `count` whole episodes. No episode is left open, so none is of an older policy."""
        stepper = self._stepper
        with self._playing(warming_up) as loop:
            if self._recorder is None:
                schedule = EpisodeSchedule(stepper, count, first=self._episodes)
                self._recorder = EpisodeRecorder(schedule, self._buffer, first_id=self._episodes)
                self._episodes += count
            schedule = self._recorder.schedule
            name, limit = ("pad_to", self.pad_to) if self.pad_to else ("max_steps", self.max_steps)
            while not schedule.complete:
                self._interrupt.deliver()
                schedule.refuse_overlong(name, limit)
                loop.restart()
                self._recorded = stepper.state.version
                self._play_some(loop, warming_up, limit - schedule.longest_open)
        pieces = self._recorder.finish()
        self._loop, self._recorder, self._nodes = None, None, loop.nodes
        return pieces

    @contextlib.contextmanager
    def _playing(self, warming_up: bool) -> Iterator[RolloutLoop]:
        """Yield the loop that plays the rest of a batch, under the policy's streams and modes."""
        stepper = self._stepper
        stream = contextlib.nullcontext() if self._stream is None else self._stream.installed()
        # By default a probabilistic module takes the mode of its distribution, and would never explore.
        with stream, torch.no_grad(), set_interaction_type(interaction_type() or InteractionType.RANDOM):
            loop = self._loop or self._start(warming_up)
            _refuse_if_stepped_elsewhere(loop)
            if stepper.state.version != self._recorded:
                raise RuntimeError(
                    "An error or Ctrl-C came after the env had stepped and before that step was stored, so the open "
                    "episodes would have a gap. Call the collector's reset()."
                )
            yield loop
        stepper.raise_pending()
        self._share_statistics()
        self._time = self._noted = 0

    def _store_notes(self, stop: int) -> None:
        """Write the `"collector"` keys of the eager steps before `stop` into the batch."""
        for name, values in self._notes.items() if self._noted < stop else ():
            self._buffer.fill(("collector", name), values[..., self._noted : stop], self._noted)

    def _play_some(self, loop: RolloutLoop, warming_up: bool, most: int) -> None:
        """Play at `most` this many steps with the compiled graph, or else one eager step."""
        fused = None if warming_up or not self.compiled else self._fused
        if fused is None or not self._play_fused(fused, loop, most):
            with contextlib.nullcontext() if fused is None else fused.eager_step():
                self._play_step(loop, is_random(self.policy) or warming_up)
                self._time, self._recorded = self._time + 1, self._stepper.state.version

    def _play_fused(self, fused: FusedRollout, loop: RolloutLoop, most: int) -> bool:
        """Play some steps with the compiled graph. Return False if the next one has to be eager."""
        start, buffer, recorder = self._time, self._buffer, self._recorder
        times = range(start, start + most) if recorder is None else recorder.free_times()[:most]
        left = None if recorder is None else recorder.schedule.left
        played = fused.play(loop, self._acting, buffer, times, self._ids, self._episodes, left)
        if not played.steps:
            return False
        if recorder is not None:
            recorder.count(times[: played.steps], is_random(self.policy), self.policy_version)
            self._time, self._recorded = start + played.steps, self._stepper.state.version
            return True
        self._store_notes(start)
        self._time = self._noted = start + played.steps
        self._ids, self._episodes = played.ids, played.episodes
        for name, value in (("random", is_random(self.policy)), ("policy_version", self.policy_version)):
            buffer.span(("collector", name), start, self._time).fill_(value)
        if played.paused:
            loop.restart()
            self._number_episodes(self._stepper.state.flags["is_init",][..., 0])
        self._recorded = self._stepper.state.version
        return True

    def _share_statistics(self) -> None:
        self._stepper.share_statistics()

    def _new_buffer(self, device: torch.device) -> BatchBuffer:
        specs, frames = self._stepper.specs, self.frames_per_batch
        envs = specs.batch_size.numel() * self._sharers
        if frames is not None and frames % envs:
            lower, where = frames // envs * envs, " in all workers" if self._sharers > 1 else ""
            raise ValueError(
                f"frames_per_batch={frames} must be a multiple of the number of envs{where}, {envs}, "
                f"such as {f'{lower} or ' if lower else ''}{lower + envs}."
            )
        buffer = BatchBuffer(specs, piece_length(specs) if frames is None else frames // envs, device)
        dtypes = {name: torch.from_numpy(np.empty(0, kind)).dtype for name, kind in _NOTES.items()}
        buffer.expect({("collector", name): Form(specs.batch_size, dtype) for name, dtype in dtypes.items()})
        return buffer

    def _new_loop(self, nodes: Nodes | None = None) -> RolloutLoop:
        return RolloutLoop(self._stepper, self._acting, None, nodes, self._policy_device, self._call())

    def _start(self, warming_up: bool) -> RolloutLoop:
        self.env.reset()
        loop = self._new_loop(self._nodes)
        if loop.declared is not None:
            self._buffer.expect(policy_forms(loop.declared))
            self._keys_known = True
        elif not self._keys_known and warming_up:
            # With no warm-up, the policy's first real call shows its keys.
            with items_put_back(self._acting), undisturbed((self._acting, self._stepper.run.action_rng)):
                trial = self._new_loop()
                now, memory = trial.act()
            loop.nodes |= trial.nodes
            self._buffer.expect(policy_forms(now | {("next", *key): value for key, value in memory.items()}))
            self._keys_known = True
        loop.remember(self._memory_zeros())
        if self.episodes_per_batch is None:
            self._number_episodes(np.ones(self._ids.shape, bool))
        if self._fused is not None and self.episodes_per_batch is None:
            self._fused.restart()
        self._loop, self._recorded = loop, self._stepper.state.version
        return loop

    def _memory_zeros(self) -> Leaves:
        results = self._stepper.specs.results
        return {
            key[1:]: torch.zeros(shape, dtype=dtype, device=self._policy_device or self.env.device)
            for key, (shape, dtype) in self._buffer.forms.items()
            if key[0] == "next" and key[1:] not in results
        }

    def _play_step(self, loop: RolloutLoop, random: bool) -> None:
        time, buffer, notes = self._time, self._buffer, self._notes
        buffer.warns_of_new_keys = self._keys_known
        if self._recorder is not None:
            self._recorder.record(loop, random, self.policy_version)
            self._keys_known = True
            return
        if self.reset_at_each_iter and time == buffer.length - 1:
            buffer.write_next(time, loop.truncate(loop.record(buffer, time, random, reset=False).results))
            loop.restart()
        else:
            loop.record(buffer, time, random)
        notes["traj_ids"][..., time], notes["random"][..., time] = self._ids, random
        notes["policy_version"][..., time], self._keys_known = self.policy_version, True
        if (state := self._stepper.state).any_flags:
            self._number_episodes(state.flags["is_init",][..., 0])

    def _number_episodes(self, fresh: np.ndarray) -> None:
        count = np.count_nonzero(fresh)
        self._ids[fresh] = np.arange(self._episodes, self._episodes + count)
        self._episodes += int(count)


def is_abandoned(stepper: Stepper) -> bool:
    """Say whether the open episodes of an env were last played by a collector that has been closed."""
    innermost = stepper.layers()[-1]
    return _left_open.get(innermost) == innermost.state.version


def steppers_in_play() -> list[Stepper]:
    """Return the steppers of the envs in which a collector of this process has open episodes."""
    loops = (each._loop for each in open_collectors if isinstance(each, Collector))
    return [loop.stepper for loop in loops if loop is not None and not loop.stepped_elsewhere]


def _refuse_if_stepped_elsewhere(loop: RolloutLoop) -> None:
    if loop.stepped_elsewhere:
        raise RuntimeError(
            "The env was stepped or reset since the last batch, so the open episodes cannot continue. "
            "Give other work an env of its own, or call the collector's reset()."
        )
