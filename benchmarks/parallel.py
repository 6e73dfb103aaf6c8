"""ParallelEnv against a raw one-core loop, SuperSuit and TorchRL: speed, start-up, memory, and scaling over cores.

Every contender plays random actions that were drawn beforehand, and a frame is one step of one env. Ours runs through
`Collector` with checks on, and keeps both sides of every transition. SuperSuit's observations are copied into one
standing buffer, the least that a learner does. The others keep nothing. No peer fetches the game's `state()`, so we
leave it out too, and report what it costs.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch

import marl_envs as me
from benchmarks.timing import Result, race
from marl_envs.workers import usable_cores

SPREAD, PISTONBALL = "mpe/simple_spread", "butterfly/pistonball"
# Without this, pistonball does not draw the ball into its observations.
OPTIONS = {PISTONBALL: {"render_mode": "rgb_array"}}
Work = Callable[[], int]


def raw_game(name: str) -> Any:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    import mpe2  # noqa: F401  (registers its games)
    import pettingzoo

    return pettingzoo.make("parallel", name, **OPTIONS.get(name, {}))


def torchrl_game(name: str) -> Any:
    from torchrl.envs import PettingZooWrapper

    return PettingZooWrapper(raw_game(name), categorical_actions=True)


@contextlib.contextmanager
def raw_loop(name: str, envs: int, steps: int) -> Iterator[Work]:
    games = [raw_game(name) for _ in range(envs)]
    for game in games:
        game.reset()
    actions = [{agent: games[0].action_space(agent).sample() for agent in games[0].agents} for _ in range(steps)]

    def work() -> int:
        for action in actions:
            for game in games:
                game.step(action)
                if not game.agents:
                    game.reset()
        return steps * envs

    yield work


def _serve_raw_loop(connection: Any, name: str, envs: int, steps: int) -> None:
    with raw_loop(name, envs, steps) as work:
        while connection.recv():
            connection.send(work())


@contextlib.contextmanager
def two_raw_loops(name: str, envs: int, steps: int) -> Iterator[Work]:
    """Half of the envs in each of two processes that exchange nothing: what the second core is worth just now."""
    context = multiprocessing.get_context("fork")
    ends, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
    processes = [context.Process(target=_serve_raw_loop, args=(end, name, envs // 2, steps)) for end in theirs]
    for process in processes:
        process.start()

    def work() -> int:
        for end in ends:
            end.send(True)
        return sum(end.recv() for end in ends)

    try:
        yield work
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def ours(name: str, envs: int, steps: int, workers: int = 2, state: bool = False) -> Iterator[Work]:
    with me.make(
        f"pettingzoo:{name}", num_envs=envs, num_workers=workers, seed=0, state=state, **OPTIONS.get(name, {})
    ) as env:
        [key] = env.action_keys
        actions, clock = [env.action_spec[key].rand() for _ in range(steps)], iter(range(sys.maxsize))
        policy = lambda td: td.set(key, actions[next(clock) % steps])  # noqa: E731
        batches = iter(me.Collector(env, policy, frames_per_batch=steps * envs))
        yield lambda: next(batches).numel()


@contextlib.contextmanager
def supersuit(name: str, envs: int, steps: int) -> Iterator[Work]:
    import supersuit

    env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(raw_game(name)), envs, num_cpus=2)
    kept = np.stack([env.reset(seed=0)[0]] * steps)
    actions = [np.stack([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(steps)]

    def work() -> int:
        for time_step, action in enumerate(actions):
            kept[time_step] = env.step(action)[0]
        return steps * envs

    try:
        yield work
    finally:
        env.close()


@contextlib.contextmanager
def torchrl(name: str, envs: int, steps: int, processes: int) -> Iterator[Work]:
    """TorchRL with one process for each env, or with a SerialEnv in each of fewer."""
    from torchrl.envs import ParallelEnv, SerialEnv

    factory = functools.partial(torchrl_game, name)
    if processes < envs:
        factory = functools.partial(SerialEnv, envs // processes, factory)
    env = ParallelEnv(processes, factory, mp_start_method="fork")
    current = env.reset()
    [key] = env.action_keys
    actions = [env.full_action_spec[key].rand() for _ in range(steps)]

    def work() -> int:
        nonlocal current
        for action in actions:
            _, current = env.step_and_maybe_reset(current.set(key, action))
        return steps * envs

    try:
        yield work
    finally:
        env.close()


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def megabytes() -> float:
    """The memory of this process and all below it, with each shared page counted once."""
    gc.collect()
    usage = [process.memory_full_info() for process in family()]
    return sum(getattr(used, "pss", used.uss) for used in usage) / 1e6


def speed(name: str, envs: int, steps: int, *, over_raw: float | None, rounds: int) -> Iterator[Result]:
    # Those that fork come first, so that they inherit none of our memory.
    contenders = {
        "SuperSuit": supersuit(name, envs, steps),
        "TorchRL with 2 processes": torchrl(name, envs, steps, 2),
        f"TorchRL with {envs} processes": torchrl(name, envs, steps, envs),
        "two raw loops": two_raw_loops(name, envs, steps),
        "raw": raw_loop(name, envs, steps),
        "ours": ours(name, envs, steps),
        "with state": ours(name, envs, steps, state=True),
    }
    with contextlib.ExitStack() as stack:
        rates = race({who: stack.enter_context(manager) for who, manager in contenders.items()}, rounds=rounds)
    title = f"{name}, {envs} envs, 2 workers"
    best = max((contender for contender in rates if contender.startswith("TorchRL")), key=rates.__getitem__)
    for peer, goal in (("raw", over_raw), ("two raw loops", None), ("SuperSuit", 1.0), (best, 1.0)):
        detail = f"{rates['ours']:,.0f} against {rates[peer]:,.0f} frames/s"
        yield Result(f"{title}: ours / {peer}", rates["ours"] / rates[peer], at_least=goal, detail=detail)
    detail = f"{rates['with state']:,.0f} frames/s; the raw loop does not call state()"
    yield Result(f"{title}: ours with state(), the default / raw", rates["with state"] / rates["raw"], detail=detail)


def in_new_interpreter(expression: str) -> float:
    """Return the value of an expression over this module's names, untouched by what this process has done."""
    code = f"from benchmarks.parallel import *; print({expression})"
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    return float(output.split()[-1])


def footprint(contender: contextlib.AbstractContextManager[Work]) -> float:
    with contender as work:
        for _ in range(3):
            work()
        return megabytes()


def memory() -> Result:
    calls = {
        "ours": "ours(PISTONBALL, 4, 10)",
        "SuperSuit": "supersuit(PISTONBALL, 4, 10)",
        "TorchRL": "torchrl(PISTONBALL, 4, 10, 2)",
    }
    sizes = {who: in_new_interpreter(f"footprint({call})") for who, call in calls.items()}
    detail = "all processes, with torch imported; " + "; ".join(f"{who}: {size:,.0f} MB" for who, size in sizes.items())
    return Result(f"{PISTONBALL}, 4 envs, 2 workers, 10 steps: memory", sizes["ours"] / 1000, "GB", detail=detail)


def seconds_to_start(library: str) -> float:
    """Return the seconds from nothing, but the library imported, to the first observations of 8 envs."""
    if library == "torchrl":
        from torchrl.envs import ParallelEnv

        build = functools.partial(ParallelEnv, 8, functools.partial(torchrl_game, SPREAD))
    else:
        build = functools.partial(me.make, f"pettingzoo:{SPREAD}", num_envs=8, num_workers=8)
    start = time.perf_counter()
    env = build()
    env.reset()
    seconds = time.perf_counter() - start
    env.close()
    return seconds


def start_up() -> Result:
    """Each library with its default start method and 8 processes, in a new interpreter: our fork server is cold."""
    seconds = {library: in_new_interpreter(f"seconds_to_start({library!r})") for library in ("marl_envs", "torchrl")}
    detail = f"{seconds['marl_envs']:.1f} s against {seconds['torchrl']:.1f} s"
    return Result(
        "starting 8 envs: ours / TorchRL", seconds["marl_envs"] / seconds["torchrl"], at_most=0.5, detail=detail
    )


def endurance(frames: int = 1_000_000) -> Iterator[Result]:
    with ours("mpe/simple", 32, 100) as work:
        for _ in range(5):
            work()
        before = megabytes(), sum(process.num_fds() for process in family())
        while frames > 0:
            frames -= work()
        after = megabytes(), sum(process.num_fds() for process in family())
    title = "mpe/simple, a million env steps"
    detail = f"{before[0]:.0f} MB to {after[0]:.0f} MB, workers included"
    yield Result(f"{title}: memory after / before", after[0] / before[0], at_most=1.02, detail=detail)
    yield Result(f"{title}: open files gained", after[1] - before[1], "files", at_most=0, detail=f"{after[1]} in all")


def scaling() -> Iterator[Result]:
    """16 envs a core, on 1, 2, 4 and so on up to all cores."""
    cores = usable_cores()
    counts = sorted({2**power for power in range(cores.bit_length())} | {cores})
    with contextlib.ExitStack() as stack:
        work = {str(count): stack.enter_context(ours(SPREAD, 16 * cores, 25, count)) for count in counts}
        rates = race({"raw": stack.enter_context(raw_loop(SPREAD, 16 * cores, 25)), **work})
    for count in work:
        title = f"{SPREAD}, {16 * cores} envs, workers on {count} of {cores} cores: ours / raw"
        yield Result(title, rates[count] / rates["raw"], detail=f"{rates[count]:,.0f} frames/s")


def run() -> Iterator[Result]:
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield from speed(SPREAD, 32, 25, over_raw=1.6, rounds=15)
        yield from speed(PISTONBALL, 4, 10, over_raw=None, rounds=10)
        yield memory()
        yield start_up()
        yield from endurance()
        if usable_cores() > 2:
            yield from scaling()
