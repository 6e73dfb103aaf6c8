"""The torch games on one core: compiled beside their JAX ports, and uncompiled beside their Python originals.

`python -m benchmarks.games spread` times only the tasks whose names contain one of the given words.
"""

import json
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.distributions import Categorical

import marl_envs as me
from benchmarks.fused import batches
from benchmarks.jaxmarl_peer import Peer
from benchmarks.timing import Result, race
from marl_envs.registry import has_torch_backend

SIZES = (64, 1024)
STEPS, BATCH_BYTES = 100, 2**28  # A batch has fewer steps where it would otherwise be larger than this.


@dataclass(frozen=True)
class Task:
    """A game, and its port. `peer` is what games_peer.py takes, and `goals` are ratios to it at each of `SIZES`."""

    id: str
    peer: tuple[str, str, dict[str, Any]]
    goals: tuple[float, float]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return " ".join([self.id, *(f"{key}={value}" for key, value in self.options.items())])

    def make(self, envs: int, backend: str = "torch", **options: Any) -> me.EnvBase:
        choice = {"backend": backend} if has_torch_backend(self.id) else {}
        return me.make(self.id, num_envs=envs, seed=0, **self.options, **choice, **options)


def _foraging(size: int, players: int, foods: int, coop: bool) -> tuple[str, str, dict[str, Any]]:
    generator = {"grid_size": size, "fov": size, "num_agents": players, "num_food": foods, "force_coop": coop}
    return "Jumanji", "lbf.LevelBasedForaging", {"generator": generator, "time_limit": 50}


def _warehouse(rows: int, columns: int, robots: int) -> tuple[str, str, dict[str, Any]]:
    sizes = {"shelf_rows": rows, "shelf_columns": columns, "column_height": 8, "sensor_range": 1}
    generator = sizes | {"num_agents": robots, "request_queue_size": robots}
    return "Jumanji", "robot_warehouse.RobotWarehouse", {"generator": generator}


# Each family has the task that it was tuned on, and then a large one, which must not be behind its peer.
TASKS = [
    Task("lbforaging:8x8-2p-2f-coop", _foraging(8, 2, 2, coop=True), (2, 3)),
    Task("lbforaging:15x15-4p-5f", _foraging(15, 4, 5, coop=False), (1, 1)),
    Task("rware:tiny-4ag", _warehouse(1, 3, 4), (10, 10)),
    Task("rware:medium-6ag", _warehouse(2, 5, 6), (1, 1)),
    Task("pettingzoo:mpe/simple_spread", ("JaxMARL", "MPE_simple_spread_v3", {}), (2, 3)),
    Task(
        "pettingzoo:mpe/simple_spread",
        ("JaxMARL", "MPE_simple_spread_v3", {"num_agents": 10, "num_landmarks": 10}),
        (1, 1),
        {"N": 10},
    ),
    Task("overcooked:cramped_room", ("JaxMARL", "overcooked", {"layout": "cramped_room"}), (1.5, 1.5)),
    Task("overcooked:asymmetric_advantages", ("JaxMARL", "overcooked", {"layout": "asymm_advantages"}), (1, 1)),
    Task("smax:2s3z", ("JaxMARL", "HeuristicEnemySMAX", {"scenario": "2s3z"}), (2, 3)),
    Task("smax:10m_vs_11m", ("JaxMARL", "HeuristicEnemySMAX", {"scenario": "10m_vs_11m"}), (1, 1)),
]


class Policy(nn.Module):
    """A 64-64 MLP that the agents share, which samples among their legal actions."""

    def __init__(self, env: me.EnvBase) -> None:
        super().__init__()
        features = math.prod(env.observation_spec["agents", "observation"].shape[2:])
        actions = env.action_spec["agents", "action"].n
        layers = nn.Linear(features, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, actions)
        self.net = nn.Sequential(*layers).to(env.device)
        self.masked = ("agents", "action_mask") in env.observation_spec

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        logits = self.net(td["agents", "observation"].flatten(2).float())
        law = Categorical(logits=torch.where(td["agents", "action_mask"], logits, -1e9) if self.masked else logits)
        td["agents", "action"] = action = law.sample()
        td["agents", "log_prob"] = law.log_prob(action)
        return td


def steps_within(env: me.EnvBase, batch_bytes: int = BATCH_BYTES) -> int:
    """Return how many steps to put in a batch of `env`."""
    return int(min(STEPS, max(2, batch_bytes // env.fake_tensordict().bytes())))


def collector(env: me.EnvBase, steps: int, compile: bool) -> me.Collector:
    torch.manual_seed(0)
    frames = steps * env.batch_size.numel()
    summed = me.TransformedEnv(env, me.RewardSum())
    made = me.Collector(summed, Policy(env), frames_per_batch=frames, seed=0, compile=compile)
    if made.compiled != compile:
        raise RuntimeError(f"The collector cannot compile: {made.compile_reason}.")
    return made


def _rates(speeds: dict[str, float]) -> str:
    return ", ".join(f"{name} {speed:,.0f}" for name, speed in speeds.items()) + " frames/s"


def against_peer(task: Task, peer: Peer, envs: int, goal: float) -> Result:
    """The clock is CPU time: this process's, and the peer's own count of its batches."""
    env, library, theirs = task.make(envs), task.peer[0], 0.0
    steps = steps_within(env)

    def port() -> int:
        nonlocal theirs
        answer = peer.ask([envs, steps])
        theirs += answer["seconds"]
        return int(answer["frames"])

    contenders = {"compiled": batches(collector(env, steps, compile=True)), library: port}
    speeds = race(contenders, rounds=6, warm_ups=2, clock=lambda: time.process_time() + theirs)
    name = f"{task.name}, {envs:,} envs, against {library}"
    return Result(name, speeds["compiled"] / speeds[library], at_least=goal, detail=_rates(speeds))


def against_original(task: Task, envs: int = SIZES[-1]) -> Result:
    """A turn of the original is a single step, as that takes up to seconds. So it pays for hardly any resets."""
    ours = task.make(envs)
    contenders = {
        "uncompiled": batches(collector(ours, steps_within(ours), compile=False)),
        "original": batches(collector(task.make(envs, "python"), 1, compile=False)),
    }
    speeds = race(contenders, rounds=3, clock=time.process_time)
    name = f"{task.name}, {envs:,} envs, uncompiled, against the original"
    return Result(name, speeds["uncompiled"] / speeds["original"], at_least=10, detail=_rates(speeds))


def chosen(words: Sequence[str]) -> list[Task]:
    """Return the tasks whose names contain one of `words`, or all of them if there are no words."""
    if tasks := [task for task in TASKS if not words or any(word in task.name for word in words)]:
        return tasks
    raise SystemExit(f"No task matches {list(words)}. The tasks are {[task.name for task in TASKS]}.")


def run(words: Sequence[str] = ()) -> Iterator[Result]:
    if hasattr(os, "sched_setaffinity"):  # XLA takes every core that it is given.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    for task in chosen(words):
        library, name, options = task.peer
        with Peer("games_peer.py", library, name, json.dumps(options)) as peer:
            yield from (against_peer(task, peer, envs, goal) for envs, goal in zip(SIZES, task.goals, strict=True))
        if has_torch_backend(task.id):
            yield against_original(task)


if __name__ == "__main__":
    for result in run(sys.argv[1:]):
        print(result, flush=True)
