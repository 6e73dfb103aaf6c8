"""The plain, compiled and fused VMAS collectors on a GPU, beside raw VMAS and TorchRL with the same policy.

The torch games follow. `python -m benchmarks.gpu games` times those alone, and further words choose among them.
"""

import functools
import itertools
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait

import torch
from tensordict.nn import TensorDictModule

import marl_envs as me
from benchmarks import games
from benchmarks.timing import Result, race
from benchmarks.training import time_to_a_score

SCENARIO, EPISODE, STEPS = "navigation", 100, 25
SIZES = (1024, 8192, 65536)
SEEN, ACTION = ("agents", "observation"), ("agents", "action")
DEVICE = "cuda"
GAME_SIZES = {1024: 8, 65536: 3}
"""For each number of envs, how many games compile at a time. Ten of the large ones do not fit in 80 GB."""
GAME_BATCH_BYTES = 2**31

Work = Callable[[], int]


class Actor(torch.nn.Module):
    """A 64-64 MLP with tanh-squashed Gaussian actions."""

    def __init__(self) -> None:
        super().__init__()
        linear, tanh = torch.nn.Linear, torch.nn.Tanh
        self.net = torch.nn.Sequential(linear(18, 64), tanh(), linear(64, 64), tanh(), linear(64, 2))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        mean = self.net(observation)
        return (mean + 0.5 * torch.randn_like(mean)).tanh()


def finished(frames: int) -> int:
    torch.cuda.synchronize()
    return frames


def ours(num_envs: int, actor: Actor, path: str) -> Work:
    options = {"max_steps": EPISODE, "seed": 0, "device": DEVICE, "compile": path == "compiled"}
    env = me.make(f"vmas:{SCENARIO}", num_envs=num_envs, **options)
    collector = me.Collector(
        env, lambda td: td.set(ACTION, actor(td[SEEN])), frames_per_batch=num_envs * STEPS, compile=path == "fused"
    )

    def work() -> int:
        next(collector)
        owner = {"compiled": env, "fused": collector}.get(path)
        if owner is not None and not owner.compiled:
            raise RuntimeError(f"The {path} collector fell back: {owner.compile_reason}")
        return finished(num_envs * STEPS)

    return work


def raw_vmas(num_envs: int, actor: Actor) -> Work:
    """VMAS's own loop, which stores nothing and resets only the whole batch, once an episode."""
    import vmas

    sim = vmas.make_env(SCENARIO, num_envs, device=DEVICE, seed=0)
    observations, steps = sim.reset(), 0

    @torch.no_grad()
    def work() -> int:
        nonlocal observations, steps
        for _ in range(STEPS):
            observations = sim.step(list(actor(torch.stack(observations, 1)).unbind(1)))[0]
            if (steps := steps + 1) % EPISODE == 0:
                observations = sim.reset()
        return finished(num_envs * STEPS)

    return work


def torchrl(num_envs: int, actor: Actor) -> Work:
    from torchrl.collectors import Collector
    from torchrl.envs import VmasEnv

    env = VmasEnv(SCENARIO, num_envs=num_envs, max_steps=EPISODE, seed=0, device=DEVICE)
    policy = TensorDictModule(actor, in_keys=[SEEN], out_keys=[ACTION])
    batches = iter(Collector(env, policy, frames_per_batch=num_envs * STEPS, total_frames=-1, device=DEVICE))
    return lambda: finished(next(batches).numel())


def collectors(num_envs: int, paths: tuple[str, ...] = ("plain", "compiled", "fused")) -> Iterator[Result]:
    torch.manual_seed(0)
    actor = Actor().to(DEVICE)
    makers = {path: functools.partial(ours, path=path) for path in paths} | {"raw VMAS": raw_vmas, "TorchRL": torchrl}
    contenders, starts = {}, {}
    for name, make in makers.items():
        start = time.perf_counter()
        try:
            work = make(num_envs, actor)
            for _ in range(EPISODE // STEPS + 1):
                work()
        except Exception as error:  # The others' rows are still worth having.
            traceback.print_exc()
            yield Result(f"{SCENARIO}, {num_envs:,} envs, {name}", 0, at_least=1, detail=f"failed: {error!r:.200}")
        else:
            contenders[name], starts[name] = work, time.perf_counter() - start
    # Eight turns are two whole episodes for the slowest, so that each pays for its resets.
    rates = race(contenders, rounds=8, seconds=0.2, warm_ups=0)
    goals = {("fused", "raw VMAS"): 20, ("plain", "TorchRL"): 1, ("compiled", "TorchRL"): 1}
    for path in filter(rates.__contains__, paths):
        for peer in filter(rates.__contains__, ("raw VMAS", "TorchRL")):
            detail = f"{rates[path]:,.0f} against {rates[peer]:,.0f} frames/s; {starts[path]:.0f} s to warm up"
            name = f"{SCENARIO}, {num_envs:,} envs, {path} collector, against {peer}"
            yield Result(name, rates[path] / rates[peer], at_least=goals.get((path, peer)), detail=detail)


def _started(task: games.Task, num_envs: int) -> Work:
    env = task.make(num_envs, device=DEVICE)
    batches = games.batches(games.collector(env, games.steps_within(env, GAME_BATCH_BYTES), compile=True))
    batches()
    return lambda: finished(batches())


def _compile(task: games.Task, num_envs: int) -> None:
    _started(task, num_envs)


def torch_games(words: Sequence[str] = ()) -> Iterator[Result]:
    """Time the games of `benchmarks.games` through the compiled collector, one at a time."""
    chosen = games.chosen(words)
    # Compiling takes most of the time, so several processes fill the cache first. An error shows again below.
    for num_envs, processes in GAME_SIZES.items():
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            wait([pool.submit(_compile, task, num_envs) for task in reversed(chosen)])
    for task, num_envs in itertools.product(chosen, GAME_SIZES):
        name = f"{task.name}, {num_envs:,} envs, compiled collector"
        try:
            rate = race({name: _started(task, num_envs)}, rounds=5, warm_ups=2)[name]
        except Exception as error:  # The others' rows are still worth having.
            traceback.print_exc()
            yield Result(name, 0, at_least=1, detail=f"failed: {error!r:.200}")
        else:
            yield Result(name, rate / 1e6, "M frames/s", detail=f"{1e6 * num_envs / rate:,.0f} µs a step")


def _device() -> Result:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    return Result("GPUs", torch.cuda.device_count(), "", detail=torch.cuda.get_device_name())


def run() -> Iterator[Result]:
    yield _device()
    for num_envs in SIZES:
        yield from collectors(num_envs)
    yield from time_to_a_score(DEVICE, seeds=[0])
    yield from torch_games()


if __name__ == "__main__":
    if sys.argv[1:2] != ["games"]:
        raise SystemExit("Usage: python -m benchmarks.gpu games [word ...]. For everything: python -m benchmarks gpu")
    print(_device())
    for result in torch_games(sys.argv[2:]):
        print(result, flush=True)
