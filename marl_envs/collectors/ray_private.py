"""The only use of Ray's private API: Ray has no public way to keep a local cluster off the network."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

from ray._private import node, ray_constants, services

_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def cluster_to_join() -> str | None:
    """Return the address that `ray.init()` would join: `RAY_ADDRESS`, or else that of the last `ray start`."""
    address: str | None = services.get_ray_address_from_environment(None, None)
    return None if address == "local" else address


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Let the nodes that start in this block listen on loopback alone, and ask nothing of any other host.

    Left to itself Ray listens, with no password, on the address that faces the internet. Its API server starts even
    with the dashboard and usage reports off, and then queries three clouds' metadata services.
    """
    before = {name: os.environ.get(name) for name in _ENVIRONMENT}
    os.environ.update(_ENVIRONMENT)
    try:
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
