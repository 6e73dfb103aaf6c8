"""Run the benchmarks: `python -m benchmarks [name ...]`. Exits with 1 if a goal is missed."""

import argparse
import importlib
import os
import platform
import subprocess
import sys

NAMES = ("pettingzoo_games", "suites", "vmas_resets", "scaling", "parallel", "collectors", "vmas_compiled", "fused")
NAMES += ("compiled_envs", "games", "learning", "training", "gpu")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; by default all but gpu")
    names = parser.parse_args().names or NAMES[:-1]
    if unknown := set(names) - set(NAMES):
        parser.error(f"unknown benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")
    if len(names) > 1:
        # A process each, so that one's imports and memory do not weigh on the next.
        return max(subprocess.call([sys.executable, "-m", "benchmarks", name]) != 0 for name in names)

    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    import torch

    print(f"\n{names[0]}: Python {platform.python_version()}, torch {torch.__version__}, {os.cpu_count()} cores\n")
    print("| Measure | Result | Goal | Detail |\n|---|---|---|---|")
    met = True
    for result in importlib.import_module(f"benchmarks.{names[0]}").run():
        print(result, flush=True)
        met &= result.met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
