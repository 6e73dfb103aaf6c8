"""What all collectors share: the count of frames, iteration and closing."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

from tensordict import TensorDict

from marl_envs.collectors.policy_paths import NotPartOfAPolicy
from marl_envs.collectors.policy_state import PolicyState
from marl_envs.counts import checked_count
from marl_envs.envs.policy import Policy, require_callable
from marl_envs.learn.sequences import REAL_FRAMES
from marl_envs.moments import Statistics

ResetOptions = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
open_collectors: "weakref.WeakSet[CollectorBase]" = weakref.WeakSet()
"""The collectors of this process that are built and not closed."""


class BatchSize(NamedTuple):
    """What a collector's batch holds: a number of frames, or a number of whole episodes."""

    frames_per_batch: int | None
    episodes_per_batch: int | None
    pad_to: int | None
    max_steps: int

    def checked(self, reset_at_each_iter: bool) -> "BatchSize":
        frames, episodes, pad_to, max_steps = self
        if frames is None and episodes is None:
            raise TypeError("A collector needs frames_per_batch, or episodes_per_batch for whole episodes.")
        if frames is not None and episodes is not None:
            raise ValueError("Give frames_per_batch or episodes_per_batch, not both.")
        if episodes is None and pad_to is not None:
            raise ValueError("pad_to pads whole episodes, so it needs episodes_per_batch in place of frames_per_batch.")
        if episodes is not None and reset_at_each_iter:
            raise ValueError("reset_at_each_iter cuts episodes, and episodes_per_batch gives whole ones. Leave it out.")
        given = {name: checked_count(name, value, 1) for name, value in self._asdict().items() if value is not None}
        return self._replace(**given | {"max_steps": checked_count("max_steps", max_steps, 1)})


class CollectorBase(NotPartOfAPolicy, ABC):
    """An iterator over batches of frames or of whole episodes, which stops after `total_frames`."""

    def __init__(
        self,
        policy: Policy | None,
        size: BatchSize,
        total_frames: int,
        init_random_frames: int,
        policy_state: Mapping[str, Any] | None,
    ) -> None:
        require_callable(policy)
        self.policy, self._policy_state = policy, PolicyState(policy, policy_state)
        self.frames_per_batch, self.episodes_per_batch, self.pad_to, self.max_steps = size
        self.total_frames = checked_count("total_frames", total_frames, -1)
        self.init_random_frames = checked_count("init_random_frames", init_random_frames, 0)
        self.frames = 0
        """How many frames the batches so far have held, not counting padding."""
        self.policy_version = 0
        """How often `update_policy_weights_` has been called."""
        self._closed = False
        self._midway = False
        self._ready: TensorDict | None = None
        """A finished batch that the caller has not taken yet."""

    @abstractmethod
    def _make_ready(self) -> None:
        """Put the next batch in `_ready`, unless one is there."""

    @abstractmethod
    def statistics(self) -> Statistics:
        """Return the running statistics of the env's transforms, for `evaluate(statistics=...)` on another env."""

    @abstractmethod
    def _close(self) -> None: ...

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorDict:
        """Collect a batch. After Ctrl-C or an error in the policy, the next call continues from the same step."""
        self._require_open()
        if 0 <= self.total_frames <= self.frames:
            raise StopIteration
        frames, batch = self.frames, None
        try:
            self._midway = True
            self._make_ready()
            batch = cast(TensorDict, self._ready)
            self._ready, self.frames, self._midway = None, frames + self._frames_in(batch), False
            return batch
        except StopIteration as error:
            raise RuntimeError("The policy or the env raised StopIteration, which would end the run.") from error
        except BaseException:
            if batch is not None:
                self._ready, self.frames, self._midway = batch, frames, True
            raise

    def __len__(self) -> int:
        if self.total_frames < 0:
            raise TypeError("This collector has no length, as total_frames is -1.")
        if self.frames_per_batch is None:
            raise TypeError("This collector has no length, as that depends on how long its episodes are.")
        return math.ceil(self.total_frames / self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        names = ("num_workers", "frames_per_batch", "episodes_per_batch", "frames", "total_frames", "policy_version")
        shown = [f"{name}={value}" for name in names if (value := getattr(self, name, None)) not in (None, -1)]
        env = [repr(self.env)] if hasattr(self, "env") else []
        return f"{type(self).__name__}({', '.join(env + shown + ['closed'] * self._closed)})"

    def close(self) -> None:
        """End any workers, and close the envs that the collector built. May be called again."""
        self._closed, self._ready = True, None
        open_collectors.discard(self)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _frames_in(self, batch: TensorDict) -> int:
        return self.frames_per_batch or int(batch.get(REAL_FRAMES).sum())

    def _random_steps(self, frames_before: int, envs: int) -> int:
        """Return how many more steps of `envs` envs must be random. If any must, a batch of episodes is all random."""
        return max(0, -((frames_before - self.init_random_frames) // envs))

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("This collector is closed.")

    def _require_whole_batch(self) -> None:
        self._require_open()
        if self._midway:
            raise RuntimeError(
                "This collector cannot be saved exactly: it stopped part-way through a batch. "
                "Take that batch with next(), or drop it with reset()."
            )
