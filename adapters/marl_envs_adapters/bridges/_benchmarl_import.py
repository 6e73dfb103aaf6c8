"""Imports BenchMARL 1.5, which was written for TorchRL 0.11, so that it runs on TorchRL 0.15."""

from functools import partial
from importlib import import_module
from types import ModuleType
from unittest import mock

from marl_envs_adapters._install import require


def import_benchmarl() -> ModuleType:
    """Import `benchmarl` with stand-ins for two of TorchRL's names, and leave TorchRL's modules as they were.

    BenchMARL binds both names while it is imported, so it keeps the stand-ins and nothing else sees them.
    """
    collectors, modules = require("torchrl.collectors", "torchrl"), import_module("torchrl.modules")
    # TorchRL has renamed SyncDataCollector, and its preallocated batch drops a recurrent policy's log-probabilities.
    collector = partial(collectors.Collector, use_buffers=False)
    # TorchRL's check of the action's shape counts the agent axis of BenchMARL's specs twice.
    q_values = partial(modules.QValueModule, strict_shape=False)
    try:
        with (
            mock.patch.object(collectors, "SyncDataCollector", collector, create=True),
            mock.patch.object(modules, "QValueModule", q_values),
        ):
            return import_module("benchmarl")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name!r} is not installed. Run `pip install --no-deps benchmarl==1.5.2 pyyaml`; with its "
            "dependencies, BenchMARL would bring an older TorchRL.",
            name=error.name,
        ) from error
