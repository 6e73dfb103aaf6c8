"""The collector that plays in this process."""

import math
import operator
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from tensordict import TensorDict

from marl_envs.collectors.dry_run import undisturbed
from marl_envs.collectors.tape import Tape, forms_of
from marl_envs.envs import EnvBase
from marl_envs.envs.player import Player, Policy
from marl_envs.envs.rollout import nest_in_time
from marl_envs.leaves import Leaves


class Collector:
    """Yields batches `[*B, T]` of a policy's play, without gradients. Episodes run on from one batch to the next.

    Each batch has `("collector", "traj_ids")`, unique for each episode, and `("collector", "random")`, True on frames
    that were played at random; both are `[*B, T]`.

    Args:
        env: an env, or a function that builds one, which the collector then closes.
        policy: any callable from TensorDict to TensorDict; None plays at random.
        frames_per_batch: `T` times the number of envs.
        total_frames: when to stop, rounded up to whole batches; -1 never does.
        init_random_frames: how many frames to play at random first, rounded up to whole steps of the batch.
        reset_at_each_iter: whether each batch ends all episodes, by truncation.

    >>> import marl_envs as me
    >>> env = me.make("pettingzoo:mpe/simple_spread", num_envs=2, seed=0)
    >>> [batch["agents", "observation"].shape for batch in Collector(env, frames_per_batch=10, total_frames=10)]
    [torch.Size([2, 5, 3, 18])]
    """

    def __init__(
        self,
        env: EnvBase | Callable[[], EnvBase],
        policy: Policy | None = None,
        *,
        frames_per_batch: int,
        total_frames: int = -1,
        init_random_frames: int = 0,
        reset_at_each_iter: bool = False,
    ) -> None:
        for name, value, least in (
            ("frames_per_batch", frames_per_batch, 1),
            ("total_frames", total_frames, -1),
            ("init_random_frames", init_random_frames, 0),
        ):
            if not hasattr(value, "__index__") or operator.index(value) < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
        self._owns_env = not isinstance(env, EnvBase)
        self.env = env if isinstance(env, EnvBase) else _built(env)
        self.policy = policy
        self.frames_per_batch, self.total_frames = frames_per_batch, total_frames
        self.init_random_frames, self.reset_at_each_iter = init_random_frames, reset_at_each_iter
        self.frames = 0
        """How many frames the batches so far have held."""
        self._closed = False
        self._time = 0
        self._player: Player | None = None
        self._keys_known = policy is None
        try:
            self._tape = self._new_tape()
            Player(self.env, policy)  # Refuses a bad policy now.
        except BaseException:
            self.close()
            raise
        self._ids = np.zeros(self.env.batch_size, np.int64)
        self._episodes = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        """Collect a batch. After an error in the policy, the next call goes on from the same step."""
        if self._closed:
            raise RuntimeError("This collector is closed.")
        if 0 <= self.total_frames <= self.frames:
            raise StopIteration
        with torch.no_grad():
            player = self._player or self._start()
            if player.overtaken:
                raise RuntimeError(
                    "The env was stepped or reset since the last batch, so the open episodes cannot go on. "
                    "Give other work an env of its own, or call the collector's reset()."
                )
            self._tape.begin()
            while self._time < self._tape.length:
                self._play_step(player)
                self._time += 1
        self._time = 0
        self.frames += self.frames_per_batch
        return nest_in_time(self._tape.finish(), player.nodes, self._tape.length, self._tape.device)

    def __len__(self) -> int:
        if self.total_frames < 0:
            raise TypeError("This collector has no length, as total_frames is -1.")
        return math.ceil(self.total_frames / self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def reset(self) -> None:
        """Drop the open episodes and any unfinished batch. The next batch starts new episodes, with new ids."""
        self._player, self._time = None, 0
        self._tape.finish()

    def close(self) -> None:
        self._closed = True
        if self._owns_env:
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_tape(self) -> Tape:
        layout, count = self.env._ledger.layout, self.env.batch_size.numel()
        if self.frames_per_batch % count:
            lower = self.frames_per_batch // count * count
            raise ValueError(
                f"frames_per_batch={self.frames_per_batch} must be a multiple of the number of envs, {count}, "
                f"such as {f'{lower} or ' if lower else ''}{lower + count}."
            )
        tape = Tape(self.env.batch_size, self.frames_per_batch // count, self.env.device)
        specs = layout.current | layout.inputs | {("next", *key): spec for key, spec in layout.results.items()}
        forms = {key: (spec.shape, spec.dtype) for key, spec in specs.items()}
        forms["collector", "traj_ids"] = (self.env.batch_size, torch.int64)
        forms["collector", "random"] = (self.env.batch_size, torch.bool)
        tape.expect(forms.items())
        return tape

    def _start(self) -> Player:
        self.env.reset()
        player = Player(self.env, self.policy)
        if player.declared is not None:
            self._tape.expect(forms_of(player.declared))
            self._keys_known = True
        elif not self._keys_known and self.frames < self.init_random_frames:
            # With no warm-up, the policy's first real call shows its keys.
            with undisturbed(self.policy):
                now, memory = Player(self.env, self.policy, nodes=player.nodes).act()
            self._tape.expect(forms_of(now | {("next", *key): value for key, value in memory.items()}))
            self._keys_known = True
        player.remember(self._memory_zeros())
        self._number_episodes(np.ones(self._ids.shape, bool))
        self._player = player
        return player

    def _memory_zeros(self) -> Leaves:
        results = self.env._ledger.layout.results
        return {
            key[1:]: torch.zeros(shape, dtype=dtype, device=self.env.device)
            for key, (shape, dtype) in self._tape.forms.items()
            if key[0] == "next" and key[1:] not in results
        }

    def _play_step(self, player: Player) -> None:
        random = self.policy is None or self.frames + self._time * self._ids.size < self.init_random_frames
        cut = self.reset_at_each_iter and self._time == self._tape.length - 1
        now, after = player.step(random, reset=not cut)
        if cut:
            after = player.cut(after)
        self._tape.write(self._time, now, after, expected=not self._keys_known)
        self._tape.mark(self._time, traj_ids=self._ids, random=random)
        self._keys_known = True
        ledger = self.env._ledger
        if ledger.flags is not ledger.layout.no_flags:
            self._number_episodes(ledger.flags[ledger.layout.root.is_init][..., 0])

    def _number_episodes(self, fresh: np.ndarray) -> None:
        count = np.count_nonzero(fresh)
        self._ids[fresh] = np.arange(self._episodes, self._episodes + count)
        self._episodes += int(count)


def _built(factory: Callable[[], EnvBase]) -> EnvBase:
    env = factory() if callable(factory) else factory
    if not isinstance(env, EnvBase):
        raise TypeError(f"A collector needs an EnvBase or a function that builds one, got {type(env).__name__}.")
    return env
