"""The collectors whose workers are processes of this machine."""

from collections.abc import Callable, Sequence

from marl_envs.collectors.pooled import PooledCollector
from marl_envs.collectors.worker_collector import WorkerCollector
from marl_envs.workers import WorkerPool


class _ProcessCollector(PooledCollector):
    _shares_memory = True

    def _start_pool(
        self, builders: Sequence[Callable[[], WorkerCollector]], timeout: float | None, start_method: str | None
    ) -> WorkerPool:
        return WorkerPool(builders, timeout=timeout, start_method=start_method)

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker, for monitoring."""
        return self._pool.pids


class MultiSyncCollector(_ProcessCollector):
    """Yields batches `[workers, *B, T]` of `frames_per_batch` frames in all. Workers play only while you wait for one.

    Each worker process runs a copy of the policy beside its env; `update_policy_weights_()` renews the copies.
    It takes `Collector`'s arguments, with these differences.

    Args:
        factories: for each worker, a function that builds its env. Lambdas and closures work.
        seed: gives each worker's env and policy a random stream that is derived from it.
        policy_device: one device, or a list with one for each worker. `env_device` takes the same forms.
        storing_device: by default, the CPU.
        timeout: the seconds after which a step, including the policy's call, counts as hung. None sets no limit.
        restart: whether to replace a dead or hung worker. Otherwise the collector raises `WorkerError`.
        start_method: "forkserver" (the default on Linux), "spawn" (elsewhere) or "fork".

    >>> import marl_envs as me
    >>> factories = [lambda: me.make("pettingzoo:mpe/simple_spread", num_envs=3)] * 2
    >>> with MultiSyncCollector(factories, frames_per_batch=30) as collector:
    ...     next(collector).shape
    torch.Size([2, 3, 5])
    """

    _sync = True


class MultiAsyncCollector(_ProcessCollector):
    """Yields one worker's batch `[*B, T]` of `frames_per_batch` frames as soon as it is ready.

    The workers play on while the caller learns, so a batch may come from older weights:
    `("collector", "policy_version")` says which. It takes `MultiSyncCollector`'s arguments. Its saved state
    holds no open episodes, and loads with `exact=False`.

    >>> import marl_envs as me
    >>> factories = [lambda: me.make("pettingzoo:mpe/simple_spread", num_envs=3)] * 2
    >>> with MultiAsyncCollector(factories, frames_per_batch=30) as collector:
    ...     next(collector).shape
    torch.Size([3, 10])
    """

    _sync = False
