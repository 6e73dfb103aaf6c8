"""A batch of start states from one whole-batch reset, and the writing of some of them into the live simulator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.layout import Key
from marl_envs_adapters.vmas.sandbox import same
from marl_envs_adapters.vmas.state import Path, Slot, show
from marl_envs_adapters.vmas.stepping import PlainStep, agent_infos, agent_observations
from marl_envs_adapters.vmas.survey import INTERLEAVED, Survey


class NotVectorisable(Exception):
    """A whole-batch reset cannot stand in for `reset_at`; the message says why."""


class Column(NamedTuple):
    """One state tensor's start values, the axis of its envs, and whether a reset writes it in place or replaces it."""

    values: Tensor
    axis: int
    in_place: bool


@dataclass
class Starts:
    """`columns` is the state that a reset writes, `outputs` the first observations, and `read` what they came from."""

    columns: dict[Path, Column]
    outputs: dict[Key, Tensor]
    read: list[Path]


def observe(step: PlainStep, survey: Survey, between: Callable[[], object] = tuple) -> dict[Key, Tensor]:
    """Return the batch's observations and info after a reset. Info that only a step refreshes is zero."""
    outputs = step.stack_observations(agent_observations(step.sim))
    between()
    infos = agent_infos(step.sim) if survey.info_at_reset else [{} for _ in step.sim.agents]
    return outputs | step.stack_infos([{k: v for k, v in info.items() if k not in survey.stale_info} for info in infos])


def draw(step: PlainStep, survey: Survey, after_reset: Callable[[], object] = tuple) -> tuple[Starts, dict[Path, Slot]]:
    """Reset the whole batch in a sandbox. Return the starts, and the slots of the live state, which is unchanged."""
    survey.prepare()
    before_info: set[Path] = set()
    with survey.sandbox() as box:
        private.reset(step.sim)
        after_reset()
        outputs = observe(step, survey, lambda: before_info.update(box.touched()))
        effects = box.effects()
    for path in effects.python:
        if path not in survey.scratch:
            raise NotVectorisable(f"a reset changes {show(path)}, which is not a tensor with a row for each env")
    columns = {}
    for path in filter(effects.written.__contains__, box.originals):
        old, new = box.originals[path], effects.tensors[path]
        axis = survey.axis(path, box.slots[path], new) if new.shape == old.shape else None
        if axis is not None and axis != INTERLEAVED:
            columns[path] = Column(new, axis, path in effects.in_place)
        elif not same(old, new):
            raise NotVectorisable(f"a reset changes {show(path)}, which does not have one row for each env")
    read = effects.read - (survey.scratch - before_info)
    return Starts(columns, outputs, [path for path in box.originals if path in read]), box.slots


def write(columns: dict[Path, Column], slots: dict[Path, Slot], targets: Tensor, sources: Tensor) -> None:
    """Give the envs `targets` the starts `sources`, replacing a tensor or writing into it as the reset does."""
    for path, (values, axis, in_place) in columns.items():
        slot = slots[path]
        live = slot.get()
        rows = values.index_select(axis, sources.to(values.device)).to(live.dtype)
        if in_place and not (live.requires_grad or rows.requires_grad):
            live.index_copy_(axis, targets.to(live.device), rows)
        else:
            slot.set(live.index_copy(axis, targets.to(live.device), rows))


def _as_records(array: np.ndarray) -> np.ndarray:
    """View a C-contiguous array as one record for each row, which NumPy copies by index several times faster."""
    return np.ndarray(len(array), f"V{array.nbytes // len(array)}", array)


class _HostColumn:
    """A column on the CPU, written through NumPy, where a call costs a fraction of torch's."""

    __slots__ = ("array", "constant", "dtype", "holder", "in_place", "key", "records", "rows", "shape", "tensor")

    def __init__(self, column: Column, slot: Slot) -> None:
        values = np.ascontiguousarray(column.values.numpy())
        self.holder, self.key, self.in_place = slot.holder, slot.key, column.in_place
        self.shape, self.dtype = values.shape, values.dtype
        self.rows = _as_records(values)
        content = values.tobytes()
        self.constant = content if content == values[0].tobytes() * len(values) else None
        self.tensor: Any = None
        self.array = values


class Pool:
    """Starts that are handed out in order, each once."""

    def __init__(self, starts: Starts, slots: dict[Path, Slot], used: int = 0) -> None:
        self.starts, self.used = starts, used
        self.size = len(next(iter(starts.outputs.values())))
        self._outputs = {key: value.clone() for key, value in starts.outputs.items()}
        self._host_outputs, self._other_outputs = [], []
        for key, value in starts.outputs.items():
            if not _on_host(value):
                self._other_outputs.append(key)
            elif not bool((value == value[:1]).all()):
                self._host_outputs.append((_as_records(self._outputs[key].numpy()), _as_records(value.numpy())))
        self.bind(slots)

    def bind(self, slots: dict[Path, Slot]) -> None:
        """Write to these slots from now on."""
        self._slots = slots
        columns = self.starts.columns
        host = [path for path, column in columns.items() if column.axis == 0 and _on_host(column.values)]
        self._host = [(path, _HostColumn(columns[path], slots[path])) for path in host]
        self._others = {path: column for path, column in columns.items() if path not in host}

    def take(self, targets: np.ndarray) -> dict[Key, Tensor]:
        """Start the envs `targets` afresh. Return outputs whose rows `targets` are theirs, until the next call."""
        first, self.used = self.used, self.used + len(targets)
        sources = slice(first, self.used)
        others = self._others
        for path, column in self._host:
            live = column.holder[column.key]
            if live is column.tensor:
                array = column.array
            elif live.requires_grad or (array := live.numpy()).shape != column.shape or array.dtype != column.dtype:
                others = others | {path: self.starts.columns[path]}
                continue
            if column.constant is not None and array.tobytes() == column.constant:
                column.tensor, column.array = live, array
                continue
            if not column.in_place:
                array = array.copy()
                live = column.holder[column.key] = torch.from_numpy(array)
            if array.flags.c_contiguous:
                np.ndarray(self.size, column.rows.dtype, array)[targets] = column.rows[sources]
                column.tensor, column.array = live, array
            else:
                others = others | {path: self.starts.columns[path]}
        for records, rows in self._host_outputs:
            records[targets] = rows[sources]
        if others or self._other_outputs:
            index, rows_taken = torch.from_numpy(targets), torch.arange(first, self.used)
            write(others, self._slots, index, rows_taken)
            for key in self._other_outputs:
                output = self._outputs[key]
                output.index_copy_(0, index.to(output.device), self.starts.outputs[key][sources])
        return self._outputs


def _on_host(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.numel() > 0 and tensor.dtype != torch.bfloat16
