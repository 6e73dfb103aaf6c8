"""Hands out envs' initial states (starts) that were made ahead of time, in as few tensor operations as can be."""

from collections import defaultdict, deque
from collections.abc import Collection
from operator import getitem, setitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.leaves import Key
from marl_envs.objects.places import Path
from marl_envs.tracing.guard import describe
from marl_envs_adapters.vmas.resets.mixing import rows_differ
from marl_envs_adapters.vmas.resets.starts import Column, Starts, write
from marl_envs_adapters.vmas.state import Places


def _on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > 0 and tensor.dtype != torch.bfloat16 and not tensor.requires_grad


class _Rows:
    """Start values `[m, B, ...]` to copy from. On the CPU, NumPy copies each row as one record, faster than torch."""

    def __init__(self, values: Tensor) -> None:
        self._values = values = values.contiguous()
        self._records = None
        if _on_host(values):
            self._records = np.ndarray(values.shape[:2], f"V{values[0, 0].nbytes}", values.numpy())

    def copy_to(self, tensor: Tensor, targets: np.ndarray, sources: slice) -> None:
        if (records := self._records) is not None:
            np.ndarray(records.shape, records.dtype, tensor.numpy())[:, targets] = records[:, sources]
        else:
            tensor.index_copy_(1, torch.from_numpy(targets).to(tensor.device), self._values[:, sources])


class _Bundle:
    """State tensors of one shape and dtype, which a reset replaces together, with one `stack` and one `unbind`."""

    def __init__(self, columns: dict[Path, Column], places: Places, form: tuple[Any, ...]) -> None:
        self.columns, self._forms = columns, [form] * len(columns)
        self._holders, self._keys = [places[path].holder for path in columns], [places[path].key for path in columns]
        self._rows = _Rows(torch.stack([column.values.to(form[1]) for column in columns.values()]))

    def restart(self, targets: np.ndarray, sources: slice) -> bool:
        """Write the starts `sources` into the envs `targets`, or return False if a tensor has changed its form."""
        tensors: list[Any] = list(map(getitem, self._holders, self._keys))
        if list(map(describe, tensors)) != self._forms:
            return False
        stacked = torch.stack(tensors).contiguous()
        self._rows.copy_to(stacked, targets, sources)
        deque(map(setitem, self._holders, self._keys, stacked.unbind(0)), maxlen=0)
        return True


class Pool:
    """Starts that are handed out in order, each once. `stepped` holds the tensors that a step is known to write."""

    def __init__(self, starts: Starts, places: Places, stepped: Collection[Path], used: int = 0) -> None:
        self.starts, self.used, self._stepped = starts, used, stepped
        self.size = len(next(iter(starts.outputs.values())))
        self._outputs = {key: value.contiguous().clone() for key, value in starts.outputs.items()}
        varied = [key for key, value in starts.outputs.items() if rows_differ(value, 0)]
        self._varied = [(self._outputs[key][None], _Rows(starts.outputs[key][None])) for key in varied]
        self.bind(places)

    def bind(self, places: Places) -> None:
        """Write to these places from now on."""
        self._places = places
        self._others: dict[Path, Column] = {}
        self._at_rest: list[tuple[Any, Any, Tensor, np.ndarray, bytes]] = []
        alike: dict[tuple[Any, ...], dict[Path, Column]] = defaultdict(dict)
        for path, column in self.starts.columns.items():
            place, live = places[path], places[path].get()
            still = path not in self._stepped and column.axis == 0 and _on_host(live)
            if still and not rows_differ(live, 0) and torch.equal(live, column.values):
                # A tensor such as a wall's velocity needs no write for as long as it equals every start's.
                array = live.numpy()
                self._at_rest.append((place.holder, place.key, live, array, array.tobytes()))
            elif column.in_place or column.axis or live.requires_grad or live.shape != column.values.shape:
                self._others[path] = column
            else:
                alike[describe(live)][path] = column
        self._bundles = [_Bundle(columns, places, form) for form, columns in alike.items()]

    def take(self, targets: np.ndarray) -> dict[Key, Tensor]:
        """Give the envs `targets` new starts. Those rows of the returned outputs are valid until the next call."""
        for holder, key, tensor, array, content in self._at_rest:
            if holder[key] is not tensor or array.tobytes() != content:
                self.bind(self._places)
                break
        sources = slice(self.used, self.used + len(targets))
        self.used = sources.stop
        others = self._others
        for bundle in self._bundles:
            if not bundle.restart(targets, sources):
                others = others | bundle.columns
        if others:
            write(others, self._places, torch.from_numpy(targets), torch.arange(sources.start, sources.stop))
        for output, rows in self._varied:
            rows.copy_to(output, targets, sources)
        return self._outputs
