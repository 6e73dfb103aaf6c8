"""What `Collector(compile=True)` needs of a `VmasEnv`: a traceable step and reset, and initial states for it."""

import contextlib
import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from marl_envs.envs.declared import declarations_of
from marl_envs.envs.run_state import Options
from marl_envs.leaves import Key
from marl_envs.objects.places import Path, Place, show
from marl_envs.saving import State
from marl_envs.tracing.graphs import plain_modes
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.scope import Scope
from marl_envs.tracing.support import EnvSupport
from marl_envs.tracing.trace import drawing_from, unobserved
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.compiled import VMAS, untraceable
from marl_envs_adapters.vmas.resets.replay import Replay
from marl_envs_adapters.vmas.resets.starts import Column, Starts, observe

_MARGIN = 1.1  # The reserve holds this many starts for each episode that is expected to end.
_STRETCHES = 8  # Once its starts have stayed valid, it is refilled for this many runs of compiled steps.
_RECORDINGS = 3  # How often a reset is recorded, since each change of a setting outdates the record.


class Reserve:
    """Initial states of single envs, called starts, which are drawn ahead because a scenario's reset cannot be traced.

    When an env ends, the compiled step copies the next start into it. The starts are packed into one 2-D tensor for
    each dtype, with a row for each start. The rows from `used` up to `size` have not been handed out yet.
    """

    def __init__(self, sample: Starts, room: int, device: torch.device) -> None:
        self.form, self.room, self.keys = _form(sample), room, list(sample.outputs)
        self.axes = [(column.axis, column.in_place) for column in sample.columns.values()]
        self.spans: list[tuple[torch.dtype, int, int, tuple[int, ...]]] = []
        widths = Counter[torch.dtype]()
        for part in _by_row(sample):
            start = widths[part.dtype]
            widths[part.dtype] += part.shape[1:].numel()
            self.spans.append((part.dtype, start, widths[part.dtype], tuple(part.shape[1:])))
        self.tables = {dtype: torch.zeros(room, width, dtype=dtype, device=device) for dtype, width in widths.items()}
        self.used, self.size = (torch.zeros((), dtype=torch.int64, device=device) for _ in range(2))

    def _parts(self, tables: Mapping[torch.dtype, Tensor]) -> list[Tensor]:
        """Return views `[rows, ...]` of some rows of the tables: the simulator's state, and then the outputs."""
        return [
            tables[dtype][:, start:stop].view(len(tables[dtype]), *shape) for dtype, start, stop, shape in self.spans
        ]

    def waiting(self, paths: list[Path]) -> Starts:
        """Return copies of the starts that have not been used."""
        rows = slice(int(self.used), int(self.size))
        parts = self._parts({dtype: table[rows] for dtype, table in self.tables.items()})
        columns = {
            path: Column(part.movedim(0, axis).clone(), axis, in_place)
            for path, part, (axis, in_place) in zip(paths, parts, self.axes, strict=False)
        }
        return Starts(columns, dict(zip(self.keys, map(Tensor.clone, parts[len(paths) :]), strict=True)), [])

    def add(self, rows: Mapping[torch.dtype, Tensor], left: int) -> int:
        """Put `rows` after the last `left` of the waiting starts, and return how many are now waiting."""
        stop = int(self.size) if left else 0
        for dtype, table in self.tables.items():
            size = left + len(rows[dtype])
            table[:left], table[left:size] = table[stop - left : stop].clone(), rows[dtype]
        self.used, self.size = torch.zeros_like(self.used), torch.full_like(self.size, size)
        return size

    def take(self, mask: Tensor, any_env: Tensor, places: list[Place]) -> dict[Key, Tensor]:
        """Write the next starts into `places` for the envs under `mask`, `[B]`, and return their first outputs."""
        counts = mask.cumsum(0)
        rows = (counts + (self.used - 1)).clamp(0, self.room - 1)
        self.used = self.used + counts[-1]
        if self.used > self.size:
            raise LookupError("The starts have run out.")
        parts = self._parts({dtype: table.index_select(0, rows) for dtype, table in self.tables.items()})
        for place, part, (axis, in_place) in zip(places, parts, self.axes, strict=False):
            live = place.get()
            under = mask.reshape([-1 if dim == axis else 1 for dim in range(live.ndim)])
            new = torch.where(under, part.movedim(0, axis).to(live.dtype), live)
            new = torch.where(any_env, new, live) if live.is_cpu else new  # Then most steps skip the work.
            live.copy_(new) if in_place else place.set(new)
        return dict(zip(self.keys, map(Tensor.contiguous, parts[len(places) :]), strict=True))


def _by_row(starts: Starts) -> list[Tensor]:
    states = (values.movedim(axis, 0) if axis else values for values, axis, _ in starts.columns.values())
    return [*states, *starts.outputs.values()]


def _tables(*batches: Starts) -> dict[Any, Tensor]:
    """Return the starts as rows of a `Reserve`'s tables."""
    columns = defaultdict(list)
    for parts in zip(*map(_by_row, batches), strict=True):
        rows = torch.cat(parts)
        columns[rows.dtype].append(rows.reshape(len(rows), rows.shape[1:].numel()))
    return {dtype: torch.cat(each, 1) for dtype, each in columns.items()}


def _form(starts: Starts) -> list[Any]:
    """Return all about some starts but their values and their number."""
    rows = [(part.shape[1:], part.dtype) for part in _by_row(starts)]
    return [*rows, *((path, *column[1:]) for path, column in starts.columns.items()), *starts.outputs]


class FusedVmas(EnvSupport):
    """Takes the env's steps and traced resets for a compiled collector, for as long as it is the env's `_fused`."""

    is_known = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.engine = dataclasses.replace(VMAS, constants=(*VMAS.constants, type(env)))
        self._scope: Scope | None = None
        self._stream = functools.partial(env._stream.installed, env._stream.torch_names)
        self._reserve: Reserve | None = None
        self._paths: list[Path] = []
        self._inputs: dict[Path, Tensor] = {}
        """The tensors that a reset reads, as they were before the traced step."""
        self._replay: Replay | None = None
        self._filled, self._recordings = False, _RECORDINGS
        self._room = env.batch_size[0] * min(32, max(8, 2**15 // env.batch_size[0]))

    @property
    def tracing(self) -> bool:
        return self._scope is not None

    def obstacle(self) -> str | None:
        return untraceable(self.env.unwrapped)

    def roots(self) -> list[Any]:
        env = self.env
        return [env.unwrapped, env._spaces, self._reserve, env.frame_skip]

    def prepare_resets(self, steps: int, episodes: float) -> int:
        env = self.env
        private.set_reset_options(env.unwrapped, dict(cast(Options, declarations_of(env).run.reset_options)))
        envs, reserve = env.batch_size[0], self._reserve
        wanted = max(envs, math.ceil(_MARGIN * episodes))
        lasts = reserve is not None and self._filled and env._in_own_modes(env._resets.pooled_starts_hold)
        self._replay = self._replay if lasts else None
        left = int(reserve.size - reserve.used) if reserve and lasts else 0
        if left < min(wanted, self._room - envs):
            goal = max(wanted, _STRETCHES * wanted if lasts else 0)
            count = min(math.ceil((goal - left) / envs), (self._room - left) // envs)
            if lasts and reserve and (replay := self._replay or env._in_own_modes(self._record, reserve)):
                with self._stream(), plain_modes(env.device):
                    left = reserve.add(replay(count), left)
            elif not (left := self._fill(env._in_own_modes(env._resets.pooled_starts, count), left)):
                return 0
        return max(1, min(steps, steps * left // wanted))

    def _record(self, reserve: Reserve) -> Replay | None:
        """Record a reset, if it is simple enough. For a few envs, VMAS's own takes longer than an episode's steps."""
        env, info = self.env, self.env._scenario_info
        if not self._recordings or env.device.type != "cpu":
            return None

        def reset() -> dict[Any, Tensor]:
            private.reset(env.unwrapped)
            outputs = observe(env._eager, info)
            with unobserved():
                found = info.find()
                if any(found[path].get() is not places[path].get() for path in self._paths):
                    raise NotCompilable("replaces the objects that hold its tensors", "")
            columns = {path: Column(places[path].get(), *x) for path, x in zip(self._paths, reserve.axes, strict=True)}
            return _tables(Starts(columns, outputs, []))

        places, left, self._recordings = info.find(), self._recordings - 1, 0
        with contextlib.suppress(NotCompilable), info.rehearsal(env._stream), env._stream.installed(), torch.no_grad():
            self._replay, self._recordings = Replay(reset, env.unwrapped), left
        return self._replay

    def _fill(self, batches: list[Starts], left: int = 0) -> int:
        """Add `batches` to the `left` starts that are waiting. Return how many wait now, or 0 if they do not match."""
        forms = [*map(_form, batches), *([self._reserve.form] if self._reserve and left else [])]
        self._filled = bool(batches) and all(form == forms[0] for form in forms)
        if not self._filled:
            return 0
        with torch.inference_mode(False), torch.no_grad():
            if self._reserve is None or self._reserve.form != forms[0]:
                self._reserve, self._paths = Reserve(batches[0], self._room, self.env.device), list(batches[0].columns)
            return self._reserve.add(_tables(*batches), left)

    def state_dict(self) -> State | None:
        return self._reserve.waiting(self._paths).state_dict() if self._reserve and self._filled else None

    def load_state_dict(self, state: State | None) -> None:
        self._filled, self._replay = False, None
        if state is not None:
            self._fill([Starts.from_state_dict(state, self.env._scenario_info)])

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Let the env step eagerly, because the few steps outside the collector's graph are not worth compiling."""
        self.env._fused = self
        try:
            yield
        finally:
            self.env._fused = None

    @contextlib.contextmanager
    def rehearsal(self, scope: Scope) -> Iterator[None]:
        names = {part for path in self._paths for part in path if isinstance(part, str)}
        scope.attributes |= names
        scope.users_attributes |= names
        sandbox = self.env._scenario_info.rehearsal(self.env._stream)
        try:
            self._scope = scope
            with self.standing_by(), torch.inference_mode(False), torch.no_grad(), sandbox:
                yield
        finally:
            self._scope = None

    def step(self, actions: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        env = self.env
        if self._scope is not None:
            with unobserved():
                found = env._scenario_info.find()
                self._inputs = {path: found[path].get() for path in env._resets.inputs if path in found}
        with env._stream.installed() if self._scope is None else drawing_from(self._stream, self._scope):
            results: dict[Key, Tensor] = env._eager(actions)
        return results

    def reset(self, mask: Tensor) -> dict[Key, Tensor]:
        """Reset the envs under `mask`, `[B, 1]`, in a traced step."""
        reserve = cast(Reserve, self._reserve)
        with unobserved() as recorder:
            found = self.env._scenario_info.find()
            for path, old in self._inputs.items():
                if found[path].get() is not old or recorder.was_written(old):
                    raise NotCompilable(f"changes {show(path)}, so that starts cannot be drawn ahead", "")
        return reserve.take(mask[:, 0], self.resetting, [found[path] for path in self._paths])
