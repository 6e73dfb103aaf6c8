"""The storage that a rollout or a collector writes its steps into."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from marl_envs.envs.checks import can_stand_in
from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.info import wider_dtype
from marl_envs.leaves import CPU, Form, Key, Leaves, Nodes, forms_of, nest, numpy_dtype, public_key, to_host
from marl_envs.memory import require_memory
from marl_envs.recycling import Recycler
from marl_envs.transfer import moved

_MANY_ENVS = 256


class _Column(NamedTuple):
    """One key's storage, with time first. On the CPU it is an array, as NumPy writes small rows far faster."""

    rows: Any
    form: Form
    on_host: bool
    records: np.ndarray | None
    """For many envs, `rows` as `[T, envs]` with each env's entry as one element, which NumPy copies faster."""


class BatchBuffer:
    """Stores the batch that is being collected: for each key, a tensor `[*B, T, ...]` that no other batch shares.

    The env's keys are written on every step. Other keys, such as the policy's, are zero on steps that lack them.
    """

    def __init__(self, specs: FlatSpecs, length: int, device: torch.device, what: str | None = None) -> None:
        self.batch_size, self.length, self.device = specs.batch_size, length, device
        self.forms: dict[Key, Form] = {}
        """The shape and dtype of each key in one step."""
        self.warns_of_new_keys = False
        self._what = what or f"A batch of {length * self.batch_size.numel():,} frames"
        self._recycler = Recycler()
        self._stored: Leaves = {}
        self._columns: tuple[dict[Key, _Column], dict[Key, _Column]] = ({}, {})
        self._without_column: list[Key] = []  # Compiled steps need no columns, so the first eager step makes them.
        self._with_gradients: dict[Key, dict[int, Tensor]] = {}
        self._untouched_from = [0, 0]
        """The first step that has not been written: for the current keys, and for the keys under "next"."""
        self._specs = specs
        self.expect(specs.transition_forms)
        self._always_written = {key for key, form in self.forms.items() if form.dtype is not torch.bool}

    def expect(self, forms: Mapping[Key, Form]) -> None:
        """Add keys to this batch and every later one, if they fit in memory."""
        new = {key: Form(*form) for key, form in forms.items() if key not in self.forms}
        waiting = [form for key, form in (self.forms | new).items() if key not in self._stored]
        if new:
            size = self.length * sum(shape.numel() * dtype.itemsize for shape, dtype in waiting)
            require_memory(size, self._what, self.device)
        self.forms |= new
        if self._stored:
            self.begin()

    def follow(self, specs: FlatSpecs) -> None:
        """Add storage for the info keys that the env's `specs` have gained, and widen dtypes to match them."""
        if specs is self._specs:
            return
        self._specs = specs
        forms = forms_of(specs.info | {("next", *key): spec for key, spec in specs.info.items()})
        for key in forms.keys() & self.forms.keys():
            self.forms[key] = Form(forms[key].shape, wider_dtype(forms[key].dtype, self.forms[key].dtype))
            if key in self._stored:
                self._store(key, self._stored[key].to(self.forms[key].dtype))
        self.expect(forms)

    def begin(self) -> None:
        """Allocate storage for each expected key that has none yet."""
        ndim = len(self.batch_size)
        for key, (shape, dtype) in self.forms.items():
            if key not in self._stored:
                size = (*shape[:ndim], self.length, *shape[ndim:])
                if not self._is_on_host(dtype):
                    self._store(key, torch.zeros(size, dtype=dtype, device=self.device))
                elif key in self._always_written:
                    self._store(key, torch.from_numpy(self._recycler.empty(key, size, numpy_dtype(dtype))))
                else:
                    self._store(key, torch.from_numpy(np.zeros(size, numpy_dtype(dtype))))

    def write_now(self, time: int, now: Leaves, any_flags: bool = True) -> None:
        """Store the observation and the policy's outputs at `time`. A step that failed may be written again.

        `any_flags=False` promises that no flag is set, which saves looking at them.
        """
        self._write(0, time, now, any_flags)

    def write_next(self, time: int, after: Leaves, any_flags: bool = True) -> None:
        """Store what goes under "next" at `time`."""
        self._write(1, time, after, any_flags)

    def write_steps(self, time: int, steps: Leaves, copy: Callable[[Tensor, Tensor, int, int], None]) -> None:
        """Store some steps from `time` on. Their leaves have full keys, and time as the first axis."""
        if new := {key: rows[0] for key, rows in steps.items() if key not in self.forms}:
            self._add_keys(new)
        stop = time + len(steps["done",])
        self._untouched_from = [max(first, stop) for first in self._untouched_from]
        for key, rows in moved(steps, self.device).items():
            if (rows.shape[1:], rows.dtype) != self.forms[key]:
                self._fitted(key, rows[0])
            copy(self._stored[key], rows, len(self.batch_size), time)

    def span(self, key: Key, start: int, stop: int) -> Tensor:
        """Return the storage of `key` for these steps, `[*B, stop - start, ...]`."""
        return self._stored[key].narrow(len(self.batch_size), start, stop - start)

    def fill(self, key: Key, values: np.ndarray, start: int = 0) -> None:
        """Store `values`, `[*B, steps]`, from the step `start` on."""
        self.span(key, start, start + values.shape[-1]).copy_(moved({key: torch.from_numpy(values)}, self.device)[key])

    def finish(self) -> Leaves:
        """Return the batch, and start a new one in new storage."""
        stored, ndim = self._stored, len(self.batch_size)
        for key, steps in self._with_gradients.items():
            stored[key] = torch.stack([steps.get(time, row) for time, row in enumerate(stored[key].unbind(ndim))], ndim)
        self._stored, self._columns, self._with_gradients, self._untouched_from = {}, ({}, {}), {}, [0, 0]
        self._without_column = []
        return stored

    def _is_on_host(self, dtype: torch.dtype) -> bool:
        return self.device == CPU and dtype is not torch.bfloat16

    def _store(self, key: Key, tensor: Tensor) -> None:
        self._stored[key] = tensor
        self._without_column.append(key)

    def _add_column(self, key: Key, tensor: Tensor) -> None:
        on_host, side = self._is_on_host(tensor.dtype), key[0] == "next"
        rows = tensor.movedim(len(self.batch_size), 0)
        records, envs = None, self.batch_size.numel()
        if on_host and envs >= _MANY_ENVS and tensor.numel():
            records = np.ndarray((envs, self.length), f"V{tensor.nbytes // envs // self.length}", tensor.numpy()).T
        self._columns[side][key[side:]] = _Column(rows.numpy() if on_host else rows, self.forms[key], on_host, records)

    def _write(self, side: int, time: int, leaves: Leaves, any_flags: bool) -> None:
        columns, clear = self._columns[side], () if any_flags else self._specs.no_flags
        if not columns.keys() >= leaves.keys():
            named = {("next",) * side + key: value for key, value in leaves.items()}
            if new := {key: value for key, value in named.items() if key not in self._stored}:
                self._add_keys(new)
        while self._without_column:
            self._add_column(key := self._without_column.pop(), self._stored[key])
        if time < self._untouched_from[side]:
            for key, column in columns.items():
                if ("next",) * side + key not in self._always_written:
                    column.rows[time] = 0
        self._untouched_from[side] = max(self._untouched_from[side], time + 1)
        for key, value in moved(leaves, self.device).items():
            if key in clear:
                continue
            rows, (shape, dtype), on_host, records = columns[key]
            if value.shape != shape or value.dtype != dtype:
                value = self._fitted(("next",) * side + key, value)
            if value.requires_grad and torch.is_grad_enabled():
                self._with_gradients.setdefault(("next",) * side + key, {})[time] = value.clone()
            elif not on_host:
                rows[time] = value
            else:
                array = to_host(value)
                # Most leaves are flags, and most flags are clear: looking is cheaper than a scattered write.
                if dtype is torch.bool and not np.count_nonzero(array):
                    continue
                if records is None:
                    rows[time] = array
                else:
                    records[time] = np.frombuffer(np.ascontiguousarray(array), records.dtype)

    def _add_keys(self, new: Leaves) -> None:
        self.expect(policy_forms(new))
        if self.warns_of_new_keys:
            warnings.warn(
                f"The policy wrote {[public_key(key) for key in new]} for the first time. It is kept, with zeros in "
                "the frames before, but earlier batches lack it. Write it on every call, or declare it in policy.spec.",
                stacklevel=2,
            )

    def _fitted(self, key: Key, value: Tensor) -> Tensor:
        shape, dtype = self.forms[key]
        is_info = key[key[0] == "next" :] in self._specs.info
        if value.shape != shape or not (is_info or can_stand_in(value.dtype, dtype)):
            raise ValueError(
                f"{public_key(key)!r} must stay {list(shape)} {dtype} all run, got {list(value.shape)} {value.dtype}."
            )
        return value.to(dtype)


def policy_forms(written: Leaves) -> dict[Key, Form]:
    """Return the shapes and dtypes to store for a policy's outputs. Its memory is stored now and under "next"."""
    return forms_of({key[1:]: value for key, value in written.items() if key[0] == "next"} | written)


def nest_in_time(leaves: Leaves, nodes: Nodes, length: int, device: torch.device) -> TensorDict:
    """Build a batch `[*B, T]` from leaves `[*B, T, ...]` and the nodes of one step."""
    ndim = len(nodes[()])
    timed = {key: torch.Size((*size[:ndim], length, *size[ndim:])) for key, size in nodes.items()}
    batch = nest(leaves, timed, device)
    batch.names = [*[None] * ndim, "time"]
    return batch
