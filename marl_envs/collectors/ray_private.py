"""All our uses of Ray's private API. The main one is a local cluster that cannot be reached from the network."""

import os
from typing import Any

from ray._private import node, parameter, services
from ray.experimental.internal_kv import _internal_kv_del as store_delete
from ray.experimental.internal_kv import _internal_kv_get as store_get
from ray.experimental.internal_kv import _internal_kv_put as store_put

from marl_envs.workers.signals import job_signals_blocked

__all__ = ["LocalCluster", "cluster_to_join", "store_delete", "store_get", "store_put"]


def cluster_to_join() -> str | None:
    """Return the address that `ray.init()` would join: `RAY_ADDRESS`, or else that of the last `ray start`."""
    address: str | None = services.get_ray_address_from_environment(None, None)
    return None if address == "local" else address


class LocalCluster(node.Node):
    """A cluster of one node that listens on loopback alone, and does not end on the job's signals.

    The cluster that `ray.init()` starts listens on the machine's public address, with no password. Build this one in a
    worker process, so that all of Ray's processes are killed with that worker.
    """

    def __init__(self) -> None:
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        options = parameter.RayParams(node_ip_address="127.0.0.1", include_dashboard=False)
        with job_signals_blocked():
            super().__init__(options, head=True, shutdown_at_exit=False)

    def loopback_address(self) -> str:
        """Return the address for `ray.init`, which would replace a plain 127.0.0.1 with the one on the network."""
        return f"[::ffff:127.0.0.1]:{self.gcs_address.rpartition(':')[2]}"

    def start_api_server(self, **options: Any) -> None:
        """Do nothing. Even with the dashboard and usage reports off, that server queries clouds' metadata services."""
