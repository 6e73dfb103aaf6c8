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
_AUDITED_RESETS = 2
_AUDIT_SPACING = 100  # After those, the graph runs for at least this many times as long as an audit has taken.
_KEEPS_CHANGING = "reads {}, which keeps changing"
_Built = TypeVar("_Built")


def depends_on_machine(reason: str) -> bool:
    """Return whether a step that fell back for this reason may compile elsewhere, so that a copy should try again."""
    return reason.startswith(("no C++ compiler", "Triton is not", "the step could not be compiled"))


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
    casts = torch.is_autocast_enabled(device.type)
    uncast = torch.autocast(device.type, enabled=False) if casts else contextlib.nullcontext()
    with torch.inference_mode(False), torch.no_grad(), uncast, selected:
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
        self._graphs: dict[tuple[Any, ...], Any] = {}
        self._current: Current | None = None
        self._changed: Path | None = None
        self._misses = self._trace_time = self._compiles = 0
        self._resets_to_audit, self._audit_interval = _AUDITED_RESETS, 0.0
        self._until_audit = 0.0
        """For how many more seconds the graph may run before the next audit."""

    @property
    def torch_operators(self) -> list[str]:
        """The names of the operators that have no generated code, and that torch therefore runs."""
        return [] if self.reason else sorted(self._library.torch_operators)

    def fall_back(self, reason: str) -> None:
        """Stop compiling for good, with one warning."""
        if self.reason is None:
            self.reason, self._graphs, self._current = reason, {}, None
            warnings.warn(f"{self.owner} goes on uncompiled: {reason}.", stacklevel=2)

    def _audit_is_due(self, at_reset: bool) -> bool:
        return self._until_audit <= 0 or (at_reset and self._resets_to_audit > 0)

    @contextlib.contextmanager
    def _auditing(self, at_reset: bool) -> Iterator[None]:
        """Time an audit, and if it passes, put off the next one. An audit changes no data, so time may decide this."""
        start = time.perf_counter()
        yield
        growth = 2 if self._until_audit <= 0 else 1
        self._audit_interval = max(growth * self._audit_interval, _AUDIT_SPACING * (time.perf_counter() - start))
        self._until_audit, self._resets_to_audit = self._audit_interval, self._resets_to_audit - at_reset

    def _count_compiled(self, steps: int) -> None:
        if self._misses or self._trace_time:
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
        return self._graphs.get((*setting, *guard.outcomes, *guard.signature.items()))

    def _keep(self, graph: _Built, guard: StateGuard, setting: list[Any]) -> _Built:
        """Keep a graph for this state, or a refusal if a step from this state has to be eager."""
        if len(self._graphs) >= self.limits.graphs:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[*setting, *guard.outcomes, *guard.signature.items()] = graph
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
        level = logging.WARNING if self.backend is kernels.compiled else logging.DEBUG  # A warning shows by default.
        self.log.log(level, "Compiling %s%s: %d operations. Later runs load it from a cache.", self.name, why, size)
        start = time.perf_counter()
        self._library.build(parts)
        self._compiles += 1
        self._until_audit = self._audit_interval = 0.0
        self.log.info("Compiled %s in %.1f s.", self.name, time.perf_counter() - start)
        if self.torch_operators:
            self.log.info("In %s, torch runs these operators: %s.", self.name, ", ".join(self.torch_operators))
