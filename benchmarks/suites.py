"""What collecting from a benchmark suite costs, against its own package's raw loop.

Our side is a `Collector` with its checks on, which also draws random legal actions, and stores every frame with its
`state` and `action_mask`. The raw loop steps the bare game with actions drawn beforehand, and stores nothing.
"""

import itertools
import time
from collections.abc import Callable, Iterator

import gymnasium
import numpy as np

import marl_envs as me
from benchmarks.pettingzoo_games import Work, _detail
from benchmarks.timing import Result, race


def ours(task: str, copies: int, steps: int) -> Work:
    env = me.make(f"lbforaging:{task}", num_envs=copies, seed=0)
    batches = iter(me.Collector(env, frames_per_batch=copies * steps))
    return lambda: next(batches).numel()


def raw(task: str, copies: int, steps: int) -> Work:
    games = [gymnasium.make(f"lbforaging:{task}-v3", disable_env_checker=True).unwrapped for _ in range(copies)]
    for seed, game in enumerate(games):
        game.reset(seed=seed)
    actions = itertools.cycle(np.random.default_rng(0).integers(6, size=(997, games[0].n_agents)).tolist())

    def work() -> int:
        for _ in range(steps):
            for game in games:
                if game.step(next(actions))[2]:
                    game.reset()
        return copies * steps

    return work


def run(clock: Callable[[], float] = time.perf_counter) -> Iterator[Result]:
    for task in ("Foraging-8x8-2p-2f-coop", "Foraging-2s-10x10-3p-3f"):
        rates = race({"ours": ours(task, 32, 50), "raw": raw(task, 32, 50)}, clock=clock)
        name = f"32 copies of {task}, against a raw loop"
        yield Result(name, 100 * rates["ours"] / rates["raw"], "%", at_least=80, detail=_detail(rates))
