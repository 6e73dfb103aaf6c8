"""Records indexing whose meaning depends on the data: by a boolean mask, or by an integer that is in a tensor.

The size of `x[mask]` is not fixed, so the graph keeps all of `x` in its place. An operation that treats the selected
rows one by one is applied to all rows, and `y[mask] = ...` then keeps those that the mask names. Any other use of a
selection is refused, unless the mask is the same for every env and on every step.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.tracing import internals, kernels, views
from marl_envs.tracing.graph import Value, leaves, swap
from marl_envs.tracing.recorder import Recorder
from marl_envs.tracing.refusal import NotCompilable, current_line

_SIZE = "uses a masked read whose size depends on the data"
_SAME_FOR_ANY_SIZE = (Tensor.dtype, Tensor.device, Tensor.ndim)
_ELEMENTWISE = {"clone", "to", "float", "double", "long", "int", "bool", "where", "clip", "square", "__invert__"}
_ELEMENTWISE |= {
    f"__{side}{name}__"
    for side in ("", "r", "i")
    for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "eq", "ne")
}
_ALONG_AN_AXIS = {"squeeze", "unsqueeze", "sum", "mean", "any", "all", "amin", "amax", "norm", "linalg_vector_norm"}


class _Selection(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    whole: Tensor  # All rows, selected or not: [mask.numel(), ...]
    mask: Value
    line: str | None


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or type(part) in (int, slice)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == torch.bool


def _axes_taken(parts: Iterable[Any]) -> int:
    """Return how many axes of a tensor these parts of a key stand for, not counting an ellipsis."""
    return sum(part.ndim if _is_mask(part) else part is not None and part is not Ellipsis for part in parts)


class Masks:
    """Passes the step's calls to torch on to the recorder, after rewriting those that index in these ways."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._selections: dict[int, _Selection] = {}

    def _find(self, tensor: Any) -> _Selection | None:
        found = self._selections.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a torch function for real, and see that it is recorded."""
        recorder, name = self._recorder, getattr(func, "__name__", "")
        indexes = name in ("__getitem__", "__setitem__")
        if indexes and not self._find(args[0]) and (simpler := self._simpler(*args)):
            return self.call(func, (*simpler, *args[2:]), kwargs)
        if indexes and self._masked(*args[:2]):
            work = self._select if name == "__getitem__" else self._assign
            planned = recorder.guarded(work, *args)
        elif self._selections and any(map(self._find, leaves((args, kwargs), Tensor))):
            planned = recorder.guarded(self._rowwise, func, name, args, kwargs)
        else:
            return func(*args, **kwargs)
        with self._recorder.unrecorded():
            result = func(*args, **kwargs)
        if planned is not None and isinstance(result, Tensor):
            self._selections[id(result)] = _Selection(weakref.ref(result), planned[0], planned[1], current_line())
        return result

    def refuse_kept(self, tensors: Iterable[Tensor]) -> None:
        """Refuse the step if one of the tensors that it leaves behind is a selection."""
        for selection in filter(None, map(self._find, tensors)):
            self._recorder.refuse(NotCompilable(_SIZE, selection.line))

    def _simpler(self, tensor: Tensor, key: Any, *value: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
        """Return a tensor and a key that index the same elements in a way that is easier to record, if there is one."""
        recorder, parts = self._recorder, _parts(key)
        for place, part in enumerate(parts):
            if not isinstance(part, Tensor) or self._find(part):
                continue
            before, after = parts[:place], parts[place + 1 :]
            from_end = any(each is Ellipsis for each in before)
            dim = tensor.ndim - _axes_taken(parts[place:]) if from_end else _axes_taken(before)
            if not part.ndim and part.dtype in (torch.int32, torch.int64) and 0 <= dim < tensor.ndim:
                if torch.is_grad_enabled() and any(x.requires_grad for x in leaves((tensor, value), Tensor)):
                    return None  # The backward pass would keep this step's position as a Python number.
                with recorder.unrecorded():
                    entry = tensor.select(dim, int(part))
                recorder.guarded(self._record_entry, entry, tensor, dim, part)
                return entry, (*before, *after)
            # One value for all selected entries can be written through any mask.
            if _is_mask(part) and part.ndim and not (value and (not isinstance(value[0], Tensor) or not value[0].ndim)):
                fits = part.shape == tensor.shape[dim : dim + part.ndim]
                if fits and (indices := recorder.guarded(self._fixed_indices, part, dim)):
                    return tensor, (*before, *indices, *after)
        # torch takes a view for the 0 in `grid[rows, 0, x, y]`, and a write to a view would copy the whole of the grid.
        kinds = [type(part) is int or (isinstance(part, Tensor) and part.ndim and not _is_mask(part)) for part in parts]
        mixed = all(kinds) and int in map(type, parts) and isinstance(parts[0], Tensor)
        if mixed and recorder.edits.is_large(tensor.shape):
            return tensor, tuple(
                torch.tensor([part], device=tensor.device) if type(part) is int else part for part in parts
            )
        return None

    def _record_entry(self, entry: Tensor, tensor: Tensor, dim: int, index: Tensor) -> None:
        recorder, size = self._recorder, tensor.shape[dim]
        recorder.require((index >= -size) & (index < size))
        place = recorder.read((index.long() % size).view(1))
        with recorder.unrecorded():
            buffer = views.Entry(recorder.graph, recorder.view(tensor), dim, place)
            recorder.bind(entry, views.View(buffer, (), buffer.value.shape).reshape(tuple(entry.shape)))

    def _fixed_indices(self, mask: Tensor, dim: int) -> list[Tensor] | None:
        """Return the indices of a mask that is a constant, or a setting such as `~self.eye`, which each step checks."""
        recorder = self._recorder
        inputs = {node for node in kernels.needed([recorder.read(mask).node]) if node.op is None and node.data is None}
        # A matrix over agents may have as many rows as there are envs.
        shapes = {node.shape for node in inputs if node.shape != mask.shape or mask.ndim == 1}
        for_each_env = any(shape[:1] == (recorder.graph.batch,) for shape in shapes)
        if inputs and (not dim or for_each_env or any(draw.node in inputs for draw in recorder.draws)):
            return None
        with recorder.unrecorded():
            found, indices = mask.tolist(), mask.nonzero().T.tolist()
        recorder.require(mask == torch.tensor(found, device=mask.device))
        return [torch.tensor(each, dtype=torch.int64, device=mask.device) for each in indices]

    def _masked(self, tensor: Tensor, key: Any) -> bool:
        """Return whether `key` is one mask, with only slices before it and only plain indices after it."""
        others = [part for part in _parts(key) if not _is_basic(part)]
        if len(others) != 1 or not _is_mask(mask := others[0]) or not mask.ndim:
            return False
        return not (self._find(tensor) or self._find(mask))

    def _split(self, tensor: Tensor, key: Any) -> tuple[Tensor, Tensor, int]:
        """Return what `key` would give if its mask were slices, the mask, and the axis at which the mask starts."""
        parts = _parts(key)
        place = next(i for i, part in enumerate(parts) if isinstance(part, Tensor))
        mask, before, after = parts[place], parts[:place], parts[place + 1 :]
        whole = tensor[(*before, *[slice(None)] * mask.ndim, *after)]
        if Ellipsis in before:
            return whole, mask, whole.ndim - mask.ndim - sum(type(part) is not int for part in after)
        return whole, mask, sum(type(part) is not int for part in before)

    def _select(self, tensor: Tensor, key: Any) -> tuple[Tensor, Value]:
        whole, mask, axis = self._split(tensor, key)
        if axis:
            raise NotCompilable(_SIZE)
        return whole.flatten(0, mask.ndim - 1).clone(), self._recorder.read(mask)

    def _assign(self, tensor: Tensor, key: Any, value: Any) -> None:
        whole, mask, axis = self._split(tensor, key)
        trailing = whole.ndim - axis - mask.ndim
        if selection := self._find(value):
            if axis or selection.mask != self._recorder.read(mask) or value.ndim != trailing + 1:
                raise NotCompilable(_SIZE)
            value = selection.whole.unflatten(0, mask.shape)
        else:
            if not isinstance(value, Tensor):
                value = torch.tensor(value, dtype=whole.dtype, device=whole.device)
            while value.ndim > trailing and value.shape[0] == 1:
                value = value[0]
            if value.ndim > trailing:
                raise NotCompilable(_SIZE)
        new = torch.where(mask.reshape(mask.shape + (1,) * trailing), value.to(whole.dtype), whole)
        with self._recorder.unrecorded():
            self._recorder.write(whole, self._recorder.read(new))

    def _rowwise(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Apply `func` to all rows of the selections among its arguments, or refuse it if it mixes rows."""
        if getattr(func, "__self__", None) in _SAME_FOR_ANY_SIZE or name == "dim":
            return None
        tensors = list(leaves((args, kwargs), Tensor))
        selections = [found for found in map(self._find, tensors) if found]
        mask, rank = selections[0].mask, selections[0].whole.ndim
        fits = all(each.mask == mask and each.whole.ndim == rank for each in selections)
        fits &= all(self._find(each) or each.ndim < rank or each.shape[:1] == (1,) for each in tensors)
        fits &= all(each.ndim <= rank for each in tensors) and "out" not in kwargs
        if name in ("__getitem__", "__setitem__"):
            parts = _parts(args[1])
            spares_rows = parts[0] == slice(None) or (parts[0] is Ellipsis and len(parts) <= rank)
            fits &= all(map(_is_basic, parts)) and spares_rows and len(selections) == 1 and bool(self._find(args[0]))
            fits &= name == "__getitem__" or not isinstance(args[2], Tensor)
        elif name in _ALONG_AN_AXIS:
            dim = kwargs.get("dim", args[1] if len(args) > 1 and "norm" not in name else None)
            fits &= isinstance(dim, int) and dim % (rank + (name == "unsqueeze")) != 0
        else:
            fits &= (name in _ELEMENTWISE or internals.is_pointwise(name)) and (name != "where" or len(args) == 3)
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            fits &= not in_place or bool(self._find(args[0]))
        if not fits:
            raise NotCompilable(_SIZE)
        args, kwargs = swap((args, kwargs), Tensor, lambda each: found.whole if (found := self._find(each)) else each)
        whole = func(*args, **kwargs)
        return (whole, mask) if isinstance(whole, Tensor) else None
