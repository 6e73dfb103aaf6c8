"""Compiled VMAS through `Collector`, resets included, against VMAS's own bare `step` and against TorchRL."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import marl_envs as me
from benchmarks.timing import Result, race
from benchmarks.vmas_coverage import reasons
from benchmarks.vmas_precheck import without_precheck
from marl_envs_adapters.vmas import state

SCENARIOS = ("navigation", "balance", "transport", "simple_spread")
EPISODE = 100
ACTION = ("agents", "action")

_START_UP = """
import sys, time
start = time.perf_counter()
import marl_envs as me
env = me.make("vmas:" + sys.argv[1], num_envs=64, max_steps=100, seed=0, compile=True)
env.rollout(5, break_when_any_done=False)
print(time.perf_counter() - start if env.compiled else "inf")
"""


def _actions(num_envs: int, agents: int, device: str) -> list[torch.Tensor]:
    """Return random actions drawn beforehand, so that no contender is timed on its way of drawing them."""
    return list((torch.rand(EPISODE + 1, num_envs, agents, 2) * 2 - 1).to(device))


def _finished(frames: int, device: str) -> int:
    if device == "cuda":
        torch.cuda.synchronize()
    return frames


def _stagger(sim: Any) -> None:
    sim.steps.copy_(torch.arange(sim.num_envs) % EPISODE)


def ours(scenario: str, num_envs: int, device: str, staggered: bool) -> Callable[[], int]:
    env = me.make(f"vmas:{scenario}", num_envs=num_envs, max_steps=EPISODE, seed=0, device=device, compile=True)
    actions = itertools.cycle(_actions(num_envs, env.n_agents, device))
    frames = num_envs * EPISODE
    collector = me.Collector(env, lambda td: td.set(ACTION, next(actions)), frames_per_batch=frames)
    next(collector)
    if staggered:
        _stagger(env.unwrapped)

    def work() -> int:
        next(collector)
        if not env.compiled:
            raise RuntimeError(f"{scenario} did not stay compiled: {env.compile_reason}")
        return _finished(frames, device)

    return work


class Bare:
    """VMAS's own `step`. Its world is reset as often as ours, which `clock` leaves out."""

    def __init__(self, scenario: str, num_envs: int, device: str, clock: Callable[[], float]) -> None:
        import vmas

        self._sim = vmas.make_env(scenario, num_envs, device=device, seed=0)
        self._actions = itertools.cycle([each.unbind(1) for each in _actions(num_envs, self._sim.n_agents, device)])
        self._device, self._clock, self._resetting = device, clock, 0.0

    def clock(self) -> float:
        return self._clock() - self._resetting

    def __call__(self) -> int:
        if self._sim.steps[0] >= EPISODE:
            start = self._clock()
            self._sim.reset()
            self._resetting += self._clock() - start
        for _ in range(10):
            self._sim.step(list(next(self._actions)))
        return _finished(10 * self._sim.num_envs, self._device)


def torchrl(scenario: str, num_envs: int) -> Callable[[], int]:
    """TorchRL's step and reset alone, without its collector, while 1 env in 100 ends on each step."""
    from torchrl.envs import VmasEnv

    env = VmasEnv(scenario, num_envs=num_envs, max_steps=EPISODE, seed=0)
    actions, td = itertools.cycle(_actions(num_envs, env.n_agents, "cpu")), env.reset()
    _stagger(env._env)

    def work() -> int:
        nonlocal td
        td = env.step_and_maybe_reset(td.set(ACTION, next(actions)))[1]
        return num_envs

    return work


def speed(
    scenario: str, num_envs: int, goal: float | None, device: str = "cpu", clock: Any = time.perf_counter
) -> Iterator[Result]:
    bare = Bare(scenario, num_envs, device, clock)
    contenders = {"ours": ours(scenario, num_envs, device, staggered=False), "VMAS": bare}
    if (num_envs, device) == (1024, "cpu"):
        contenders |= {"staggered": ours(scenario, num_envs, device, True), "TorchRL": torchrl(scenario, num_envs)}
    rates = race(contenders, clock=bare.clock)

    def result(name: str, one: str, other: str, at_least: float | None) -> Result:
        detail = f"{rates[one]:,.0f} against {rates[other]:,.0f} frames/s"
        title = f"{scenario}, {device}, {num_envs:,} envs{name}, against {other}"
        return Result(title, rates[one] / rates[other], at_least=at_least, detail=detail)

    yield result("", "ours", "VMAS", goal)
    if "TorchRL" in rates:
        yield result(", 1 in 100 ending", "staggered", "VMAS", None)
        yield result(", 1 in 100 ending", "staggered", "TorchRL", 10)


def _gaps(got: Any, expected: dict[Any, torch.Tensor]) -> torch.Tensor:
    """Return each env's largest difference, over all the results of a step."""
    pairs = ((got["next"][key], value) for key, value in expected.items())
    return torch.stack([(a.double() - b.double()).abs().flatten(1).amax(1) for a, b in pairs]).amax(0)


def agreement(scenario: str, steps: int = 1000) -> Iterator[Result]:
    """Before each step, a plain simulator is given the compiled one's tensors."""
    fast, plain = (
        me.make(f"vmas:{scenario}", num_envs=64, max_steps=EPISODE, seed=0, compile=flag) for flag in (True, False)
    )
    for env in (fast, plain):
        env.rollout(3, break_when_any_done=False)
    td, gaps, ends = fast.reset(), {False: [], True: []}, 0
    _stagger(fast.unwrapped)
    sources, targets = state.walk(fast.unwrapped), state.walk(plain.unwrapped)
    paths = list(state.tensors(sources))
    for step in range(steps):
        before = [sources[path].get().clone() for path in paths]
        got, td = fast.step_and_maybe_reset(fast.rand_action(td))
        ends += int(got["next", "done"].sum())
        for precheck in (False, True) if step % 5 == 0 else (False,):
            for path, tensor in zip(paths, before, strict=True):
                targets[path].set(tensor.clone())
            with contextlib.nullcontext() if precheck else without_precheck(plain.unwrapped):
                gaps[precheck].append(_gaps(got, plain._eager({ACTION: got[ACTION]})))
    without, with_it = torch.cat(gaps[False]), torch.cat(gaps[True])
    worst = without.max().item() if fast.compiled else float("inf")
    detail = f"{steps:,} steps of 64 envs, {ends} resets; {int((without > 1e-4).sum())} frames over 1e-4"
    yield Result(f"{scenario}, largest difference in one step, pre-check off", worst, "", at_most=1e-4, detail=detail)
    share, detail = (with_it > 1e-4).double().mean().item(), f"of {len(with_it):,} frames; at most {with_it.max():.2g}"
    yield Result(f"{scenario}, frames that differ from VMAS with its pre-check", 100 * share, "%", detail=detail)


def start_up(scenario: str) -> Iterator[Result]:
    """From a new process's first import to its fifth step."""
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        for name, goal in (("cold", 60), ("cached", 10)):
            command = [sys.executable, "-c", _START_UP, scenario]
            seconds = float(subprocess.run(command, env=variables, capture_output=True, check=True).stdout.split()[-1])
            yield Result(
                f"{scenario}, start-up, {name}", seconds, "s", at_most=goal, detail="64 envs, imports included"
            )


def run() -> Iterator[Result]:
    sizes = [(64, 5, "cpu"), (1024, 3, "cpu")]
    sizes += [(4096, 20, "cuda"), (32768, None, "cuda")] if torch.cuda.is_available() else []
    for num_envs, goal, device in sizes:
        for scenario in SCENARIOS:
            yield from speed(scenario, num_envs, goal, device)
    for measure in (agreement, start_up):
        for scenario in SCENARIOS:
            yield from measure(scenario)
    found = reasons()
    left = [scenario for scenario, reason in found.items() if reason]
    detail = f"of {len(found)}, by their recorded graphs; not {', '.join(left)}"
    yield Result("scenarios that compile", len(found) - len(left), "", at_least=30, detail=detail)
