"""Keeps the graphs that have been compiled for a step, and decides when to stop compiling."""

import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from marl_envs.objects.places import Path
from marl_envs.tracing import kernels
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.recorder import MAX_NODES, TOO_LARGE
from marl_envs.tracing.refusal import NotCompilable, summary

MAX_MISSES = 16
_KEEPS_CHANGING = "reads {}, which keeps changing"
_Built = TypeVar("_Built")


class Limits(NamedTuple):
    """How much work a step is worth before it goes on uncompiled."""

    graphs: int  # How many are kept at a time.
    compiles: int
    trace_cost: int  # How many compiled steps make up for the time of one trace.
    traces: int  # How many traces may be waiting to be made up for.


class Current(NamedTuple):
    """The graph in use, its guard, and all else that it depends on, such as torch's modes."""

    graph: Any
    guard: StateGuard
    setting: list[Any]


@contextlib.contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """Turn off torch's modes, such as autocast, because a recorded graph already includes their effect."""
    selected = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), selected:
        yield


class GraphCache:
    """The graphs of one step, by the state that each was traced in. `reason` is None until the step falls back.

    `_misses` measures how often the graph has failed lately. A step that has to be eager adds 2, and a compiled step
    takes off 1. Above `MAX_MISSES`, compiling no longer pays.
    """

    backend: kernels.Backend = staticmethod(kernels.compiled)
    limits: Limits
    owner: str  # Messages say "{owner} goes on uncompiled" and "Compiling {name}".
    name: str
    log: logging.Logger

    def __init__(self, backend: kernels.Backend, batch: int, device: torch.device) -> None:
        self.reason: str | None = None
        self._device, self._library = device, kernels.Library(backend, batch, device)
        self._programs: dict[tuple[Any, ...], Any] = {}
        self._current: Current | None = None
        self._changed: Path | None = None
        self._misses = self._trace_time = self._compiles = 0

    def fall_back(self, reason: str) -> None:
        """Stop compiling for good, with one warning."""
        if self.reason is None:
            self.reason, self._programs, self._current = reason, {}, None
            warnings.warn(f"{self.owner} goes on uncompiled: {reason}.", stacklevel=2)

    def _count_compiled(self, steps: int) -> None:
        self._misses, self._trace_time = max(0, self._misses - steps), max(0, self._trace_time - steps)

    def _count_trace(self, guard: StateGuard) -> None:
        self._trace_time += self.limits.trace_cost
        if self._trace_time > self.limits.traces * self.limits.trace_cost:
            raise guard.blame(_KEEPS_CHANGING, self._changed)

    def _look_up(self, guard: StateGuard, setting: list[Any]) -> Any:
        """Return what has been kept for this state, or None. Note how the state differs from the last one."""
        if self._current is not None:
            self._changed = guard.difference(self._current.guard) or self._changed
        self._current = None
        return self._programs.get((*setting, *guard.signature.items()))

    def _keep(self, graph: _Built, guard: StateGuard, setting: list[Any]) -> _Built:
        """Keep a graph for this state, or a refusal if a step from this state has to be eager."""
        if len(self._programs) >= self.limits.graphs:
            del self._programs[next(iter(self._programs))]
        self._programs[*setting, *guard.signature.items()] = graph
        return graph

    def _build(self, parts: list[kernels.Part], guard: StateGuard, link: Callable[[], _Built]) -> _Built:
        """Compile those of `parts` that are new, and return `link()`. Any error becomes a refusal."""
        size = sum(len(part.nodes) for part in self._library.missing(parts))
        if size > MAX_NODES:
            raise NotCompilable(TOO_LARGE, "")
        if size and self._compiles >= self.limits.compiles:
            raise guard.blame(_KEEPS_CHANGING, self._changed)
        try:
            with plain_modes(self._device):
                if size:
                    self._compile(parts, size, guard)
                return link()
        except NotCompilable:
            raise
        except Exception as error:
            self.log.debug("Compiling failed", exc_info=True)
            raise NotCompilable(f"could not be compiled: {summary(error)}", "") from error

    def _compile(self, parts: list[kernels.Part], size: int, guard: StateGuard) -> None:
        why = guard.blame(" again, since {} changed", self._changed).what if self._changed and self._compiles else ""
        self._compiles += 1
        level = logging.WARNING if self.backend is kernels.compiled else logging.DEBUG  # A warning shows by default.
        self.log.log(level, "Compiling %s%s: %d operations. Later runs load it from a cache.", self.name, why, size)
        start = time.perf_counter()
        self._library.build(parts)
        self.log.info("Compiled %s in %.1f s.", self.name, time.perf_counter() - start)
