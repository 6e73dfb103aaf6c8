"""Supervised worker processes and their shared memory, on which `ParallelEnv` and the multi-process collectors run.

Nothing here knows about envs. Start reading at `WorkerPool`. Inside a worker, `progress` and `heartbeat` tell the
parent how far the work has got. Only the two errors are public, through `marl_envs`.
"""

from marl_envs.memory import usable_cores
from marl_envs.workers.errors import WorkerError, WorkerTimeoutError
from marl_envs.workers.launch import start_methods
from marl_envs.workers.memory import SharedTensors
from marl_envs.workers.pool import WorkerPool
from marl_envs.workers.serve import heartbeat, progress, without_timeout

__all__ = [
    "SharedTensors",
    "WorkerError",
    "WorkerPool",
    "WorkerTimeoutError",
    "heartbeat",
    "progress",
    "start_methods",
    "usable_cores",
    "without_timeout",
]
