"""Reads and writes through a boolean mask, whose sizes depend on the data, recorded as operations of fixed size.

`x[mask]` is stood in for by all of `x`. Whatever treats the selected rows one by one is done to the stand-in too, and
`y[mask] = ...` then keeps the rows of it that the mask names. Any other use of a selection is refused.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.tracing import internals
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
    whole: Tensor  # [mask.numel(), ...]
    mask: Value
    line: str | None


def _parts(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_basic(part: Any) -> bool:
    return part is None or part is Ellipsis or type(part) in (int, slice)


class Masks:
    """Stands between the scenario's calls to torch and the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._selections: dict[int, _Selection] = {}

    def _find(self, tensor: Any) -> _Selection | None:
        found = self._selections.get(id(tensor))
        return found if found is not None and found.tensor() is tensor else None

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a torch function for real, and see that it is recorded."""
        recorder, name = self._recorder, getattr(func, "__name__", "")
        if name in ("__getitem__", "__setitem__") and self._masked(*args[:2]):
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

    def _masked(self, tensor: Tensor, key: Any) -> bool:
        """Return whether `key` is one mask, with only slices before it and only plain indices after it."""
        others = [part for part in _parts(key) if not _is_basic(part)]
        if len(others) != 1 or not isinstance(mask := others[0], Tensor) or mask.dtype != torch.bool or not mask.ndim:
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
