"""The collector whose workers are Ray actors."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from marl_envs.collectors.pooled import Factories, PooledCollector
from marl_envs.collectors.worker_collector import WorkerCollector
from marl_envs.envs.policy import Policy
from marl_envs.workers import WorkerPool


class RayCollector(PooledCollector):
    """`MultiSyncCollector`, or with `sync=False` `MultiAsyncCollector`, on Ray actors, which may be on other machines.

    It joins the cluster that this process is connected to, or that `RAY_ADDRESS` names, or that `ray start` has
    started. If there is none it starts a local one, which listens on loopback alone and ends with the collector.

    Args:
        restart: whether to replace an actor that dies, hangs or loses its node. Otherwise `WorkerError` is raised.
        remote_options: Ray's options for each actor, such as `{"num_gpus": 0.5}`.
        options: the other arguments of `MultiSyncCollector`, except `start_method`.

    Starting Ray takes too long for an example here; `docs/collectors.md` has one.
    """

    _shares_memory = False

    def __init__(
        self,
        factories: Factories,
        policy: Policy | None = None,
        *,
        sync: bool = True,
        restart: bool = True,
        remote_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ImportError('RayCollector needs Ray. In the marl_envs checkout, run: pip install ".[ray]"')
        if "start_method" in options:
            raise TypeError("RayCollector takes no start_method: Ray starts its actors.")
        self._sync, self._remote_options = sync, remote_options or {}
        super().__init__(factories, policy, restart=restart, **options)

    def _start_pool(
        self, builders: Sequence[Callable[[], WorkerCollector]], timeout: float | None, start_method: str | None
    ) -> WorkerPool:
        from marl_envs.collectors.ray_pool import RayPool  # Imports Ray.

        return RayPool(builders, timeout, self._remote_options)
