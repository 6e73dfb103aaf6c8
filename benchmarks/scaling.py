"""Memory over a long run, and time and memory at ten times the envs or the agents."""

import tracemalloc
from collections.abc import Callable, Iterator

import psutil

import marl_envs as me
from benchmarks.timing import Result, race
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame

STEPS = 50
# Linear growth is 10x. The margin is for timing noise and for data that no longer fits the processor's cache.
LINEAR = 12


def scripted(envs: int, agents: int) -> me.EnvBase:
    return me.SerialEnv(envs, lambda: PettingZooEnv(ScriptedGame(25, agents)))


def dispersion(envs: int, agents: int) -> me.EnvBase:
    return me.make("vmas:dispersion", envs, n_agents=agents, n_food=4, max_steps=25, seed=0)


def collector(env: me.EnvBase) -> me.Collector:
    return me.Collector(env, frames_per_batch=STEPS * env.batch_size.numel())


def footprint(build: Callable[[], me.EnvBase]) -> int:
    """Return the most bytes that Python and NumPy held while an env was built and gave a batch, the batch included."""
    tracemalloc.start()
    next(collector(build()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(name: str, build: Callable[[int, int], me.EnvBase], envs: int, agents: int) -> Iterator[Result]:
    sizes = {"base": (envs, agents), "envs": (10 * envs, agents), "agents": (envs, 10 * agents)}
    collectors = {axis: collector(build(*size)) for axis, size in sizes.items()}
    rates = race({axis: lambda each=each: next(each).shape[-1] for axis, each in collectors.items()}, rounds=7)
    peaks = {axis: footprint(lambda size=size: build(*size)) for axis, size in sizes.items()}
    for axis in ("envs", "agents"):
        what = f"{name}, 10x the {axis} (from {envs} envs of {agents})"
        times = f"{1e3 / rates['base']:.2f} to {1e3 / rates[axis]:.2f} ms a step"
        yield Result(f"Time, {what}", rates["base"] / rates[axis], at_most=LINEAR, detail=times)
        memory = f"{peaks['base'] / 2**20:.1f} to {peaks[axis] / 2**20:.1f} MiB"
        yield Result(f"Memory, {what}", peaks[axis] / peaks["base"], at_most=LINEAR, detail=memory)


def drift(id: str, envs: int, **options: int) -> Result:
    batches, resident = collector(me.make(id, envs, seed=0, **options)), []
    for _ in range(110):
        next(batches)
        resident.append(psutil.Process().memory_info().rss / 2**20)
    detail = f"resident {resident[9]:.0f} MiB after 10 batches, {resident[-1]:.0f} MiB 100 later"
    return Result(f"Memory growth over 100 batches, {id}", resident[-1] - resident[9], "MiB", at_most=5, detail=detail)


def run() -> Iterator[Result]:
    yield drift("pettingzoo:mpe/simple_spread", 4)
    yield drift("vmas:simple_spread", 256, max_steps=25)
    yield from growth("scripted PettingZoo game", scripted, 32, 3)
    yield from growth("VMAS dispersion", dispersion, 256, 3)
