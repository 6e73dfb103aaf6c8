"""Converts one agent's specs and data to Gymnasium's spaces and values, and its actions back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

import marl_envs as me
from marl_envs.leaves import Key, numpy_dtype

Index = tuple[int, ...]
Arrays = dict[Key, np.ndarray]
Reader = Callable[[Arrays], Any]
Writer = Callable[[Any, Arrays], None]


def space_of(spec: Any, index: Index, *, action: bool = False) -> spaces.Space:
    """Return the space of the entry of `spec` at `index`. A one-hot action becomes an index."""
    if isinstance(spec, me.Composite):
        parts = _shaped({name: space_of(part, index, action=action) for name, part in spec.items()})
        return spaces.Tuple(parts) if isinstance(parts, tuple) else spaces.Dict(list(parts.items()))
    spec = spec[index] if index else spec
    shape, dtype = tuple(spec.shape), numpy_dtype(spec.dtype)
    if isinstance(spec, me.OneHot) and action:
        return _choices(np.full(shape[:-1], spec.n), np.dtype(np.int64))
    if isinstance(spec, me.Categorical | me.MultiCategorical) and dtype.kind != "b":
        counts = np.full(shape, spec.n) if isinstance(spec, me.Categorical) else spec.nvec.numpy(force=True)
        return _choices(counts, dtype)
    if isinstance(spec, me.Binary) and shape and (action or dtype == np.int8):
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if isinstance(spec, me.Bounded):
        return spaces.Box(spec.low.numpy(force=True).copy(), spec.high.numpy(force=True).copy(), shape, dtype.type)
    if not isinstance(spec, me.Unbounded) or dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype.type)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype.type)


def reader(spec: Any, key: Key, index: Index, *, scalars: bool = False) -> Reader:
    """Return a function that reads the entry at `index` under `key`. With `scalars`, a 0-d value is a scalar."""
    if isinstance(spec, me.Composite):
        parts = {name: reader(part, (*key, str(name)), index, scalars=scalars) for name, part in spec.items()}
        return lambda arrays: _shaped({name: read(arrays) for name, read in parts.items()})
    place: Any = index if scalars or isinstance(spec, me.Categorical) else (*index, ...)
    return lambda arrays: arrays[key][place]


def writer(spec: Any, key: Key, index: Index, what: str) -> Writer:
    """Return a function that writes one agent's action, refusing what would be broadcast, rounded or wrapped."""
    if isinstance(spec, me.Composite):
        parts = {name: writer(part, (*key, str(name)), index, f"{what}[{name!r}]") for name, part in spec.items()}

        def write_parts(action: Any, arrays: Arrays) -> None:
            named = {str(i): part for i, part in enumerate(action)} if isinstance(action, tuple | list) else action
            if not isinstance(named, Mapping) or named.keys() != parts.keys():
                raise ValueError(f"{what} must have the parts {list(parts)}, got {action!r}.")
            for name, write in parts.items():
                write(named[name], arrays)

        return write_parts

    space = space_of(spec, index, action=True)
    continuous, one_hot = spec.dtype.is_floating_point and isinstance(space, spaces.Box), isinstance(spec, me.OneHot)

    def write(action: Any, arrays: Arrays) -> None:
        value, target = np.asarray(action), arrays[key]
        fits = value.shape == space.shape and value.dtype.kind in ("biuf" if continuous else "biu")
        if fits and one_hot:
            value = value[..., None] == np.arange(spec.n)
            fits = bool(value.any(-1).all())
        if not fits or not (continuous or value.dtype == target.dtype or (value.astype(target.dtype) == value).all()):
            raise ValueError(f"{what} must be in {space}, got {action!r}. Nothing was stepped.")
        target[index] = value

    return write


def mask_form(space: spaces.Space, key: Key, index: Index, known: me.Composite) -> tuple[Any, Reader]:
    """Return the space and the reader of the mask that `space.sample` takes.

    A part that has no choices to mask reads as None, and then the mask has no space.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        named = space.spaces if isinstance(space, spaces.Dict) else {str(i): part for i, part in enumerate(space)}
        parts = {name: mask_form(part, (*key, name), index, known) for name, part in named.items()}
        forms = {name: form for name, (form, _) in parts.items()}
        whole = None
        if all(form is not None for form in forms.values()):
            whole = spaces.Dict(list(forms.items())) if isinstance(space, spaces.Dict) else spaces.Tuple(forms.values())
        return whole, lambda arrays: _shaped({name: read(arrays) for name, (_, read) in parts.items()})
    if key in known and isinstance(space, spaces.MultiBinary):
        shape = space.shape
        return spaces.Box(0, 2, shape, np.int8), lambda arrays: _bit_mask(arrays[key][index], shape)
    if key not in known or not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return None, lambda arrays: None
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    boxes = [spaces.Box(0, 1, (int(count),), np.int8) for count in counts.flat]
    cuts = counts.cumsum()[:-1]

    def read(arrays: Arrays) -> Any:
        return _folded(np.split(arrays[key][index].astype(np.int8).ravel(), cuts), counts.shape, tuple)

    return _folded(boxes, counts.shape, spaces.Tuple), read


def _bit_mask(legal: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return Gymnasium's mask of bits: 0 or 1 forces that value, and 2 leaves the bit free.

    `legal` is `[*shape, 2]`, whether 0 and 1 are allowed, or `shape`, where False marks padding.
    """
    mask = 2 * legal if legal.shape == shape else np.where(legal.all(-1), 2, legal[..., 1])
    return mask.astype(np.int8)


def _choices(counts: np.ndarray, dtype: np.dtype) -> spaces.Space:
    return spaces.MultiDiscrete(counts.copy(), dtype.type) if counts.ndim else spaces.Discrete(int(counts))


def _shaped(parts: dict[Any, Any]) -> Any:
    """Return `parts` as a tuple if its keys are "0", "1" and so on, and otherwise as the dict that it is."""
    positions = [str(position) for position in range(len(parts))]
    return tuple(parts[name] for name in positions) if parts and parts.keys() == set(positions) else parts


def _folded(items: Sequence[Any], shape: tuple[int, ...], join: Callable[[Any], Any]) -> Any:
    """Nest a flat list to `shape`."""
    if not shape:
        return items[0]
    size = len(items) // shape[0]
    return join([_folded(items[start : start + size], shape[1:], join) for start in range(0, len(items), size)])
