"""Timing contenders side by side, and reporting each ratio against its goal."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


def race(
    contenders: Mapping[str, Callable[[], int]],
    *,
    rounds: int = 15,
    seconds: float = 0.2,
    warm_ups: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Return each contender's frames a second, over `rounds` turns of at least `seconds`.

    A contender does some work and returns the number of frames in it. They take many short turns, as the speed of a
    shared machine can halve from one second to the next.
    """
    for work in contenders.values():
        for _ in range(warm_ups):
            work()
    counts, times = dict.fromkeys(contenders, 0), dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, work in contenders.items():
            start, frames = clock(), 0
            while (elapsed := clock() - start) < seconds or not frames:
                frames += work()
            counts[name] += frames
            times[name] += elapsed
    return {name: counts[name] / times[name] for name in contenders}


@dataclass(frozen=True)
class Result:
    """One measured figure. `detail` gives the raw numbers behind it; a figure with no bound is only reported."""

    name: str
    value: float
    unit: str = "x"
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self) -> str:
        bounds = [
            f"{sign} {bound:g}" for sign, bound in ((">=", self.at_least), ("<=", self.at_most)) if bound is not None
        ]
        goal = f"{', '.join(bounds)}: {'met' if self.met else 'MISSED'}" if bounds else ""
        return f"| {self.name} | {self.value:.3g} {self.unit} | {goal} | {self.detail} |"
