"""Which of VMAS's scenarios compile: `python -m benchmarks.vmas_coverage [--build] [scenario ...]`."""

import argparse
import re
import time
import warnings
from collections.abc import Iterable
from unittest import mock

import marl_envs as me
from marl_envs.tracing import kernels
from marl_envs_adapters import VmasEnv
from marl_envs_adapters.vmas.compiled import CompiledStep


def reason(scenario: str, *, build: bool = False) -> str | None:
    """Play a scenario with `compile=True`, through a reset, and return why it fell back, if it did.

    Without `build` the recorded graph is run as it is, which takes seconds where compiling takes minutes.
    """
    backend = CompiledStep.backend if build else kernels.uncompiled
    with warnings.catch_warnings(), mock.patch.object(CompiledStep, "backend", staticmethod(backend)):
        warnings.simplefilter("ignore")
        with me.make(f"vmas:{scenario}", num_envs=16, seed=0, compile=True) as env:
            for steps in (4, 2):
                td = env.reset()
                for _ in range(steps):
                    td = env.step_and_maybe_reset(env.rand_action(td))[1]
            return env.compile_reason and re.sub(r"\([^(]*/vmas/(scenarios/)?", "(", env.compile_reason)


def reasons(scenarios: Iterable[str] | None = None, *, build: bool = False) -> dict[str, str | None]:
    """Return, for each scenario that comes with VMAS, why it does not compile, or None if it does."""
    return {scenario: reason(scenario, build=build) for scenario in scenarios or VmasEnv.available()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help="all by default")
    parser.add_argument("--build", action="store_true", help="compile each graph, rather than only record it")
    arguments = parser.parse_args()
    for scenario in arguments.scenarios or VmasEnv.available():
        start = time.perf_counter()
        why = reason(scenario, build=arguments.build)
        print(f"| {scenario} | {why or 'compiles'} | {time.perf_counter() - start:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
