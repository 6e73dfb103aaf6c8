"""Builds the functions that move one agent's values between a game and the rows on every step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from marl_envs_adapters._games.spaces import Field, Key, NumericParts, Tree, branches, corner

Views = Callable[[Key], np.ndarray]
"""Gives one agent's part of the array under a key."""
Writer = Callable[[Any], None]

_PYTHON_TYPES = {np.dtype(np.int64): int, np.dtype(np.float64): float, np.dtype(bool): bool}


def checked(value: Any, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
    """Return `value` in this shape and dtype. Only floats may lose precision, and nothing is broadcast.

    >>> checked([1.5], (1,), np.dtype("int8"), "the score")
    Traceback (most recent call last):
    ValueError: the score should fit int8, but [1.5] would be rounded or wrap around.
    """
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} should be numbers of shape {list(shape)}, got {value!r:.80}.")
    if array.shape != shape:
        if array.size != 1 or any(size != 1 for size in shape):
            raise ValueError(f"{what} should have shape {list(shape)}, got {list(array.shape)}.")
        array = array.reshape(shape)
    if dtype.kind == "f" or array.dtype == dtype:
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if not (cast == array).all():
        raise ValueError(f"{what} should fit {dtype}, but {value!r:.80} would be rounded or wrap around.")
    return cast


def array_writer(view: np.ndarray, what: str) -> Writer:
    """Return a function that copies a value into `view`, as `checked` allows."""
    shape, dtype = view.shape, view.dtype
    scalar = None if shape else _PYTHON_TYPES.get(dtype)
    ndarray = np.ndarray

    def write(value: Any) -> None:
        if (type(value) is ndarray and value.dtype is dtype and value.shape == shape) or type(value) is scalar:
            view[...] = value
        else:
            view[...] = checked(value, shape, dtype, what)

    return write


def writer(tree: Tree, views: Views, key: Key, what: str) -> Writer:
    """Return a function that writes a value of the space `tree` into the rows under `key`."""
    if isinstance(tree, Field):
        view = views(key)[corner(tree.shape)]
        if not (tree.is_choice and tree.low.any()):
            return array_writer(view, what)

        def write_from_zero(value: Any) -> None:
            view[...] = checked(value, tree.shape, np.dtype(np.int64), what) - tree.low

        return write_from_zero
    parts = [(name, writer(part, views, (*key, str(name)), f"{what}[{name!r}]")) for name, part in branches(tree)]
    return joined(parts, what, exact=not isinstance(tree, NumericParts))


def joined(parts: list[tuple[Any, Writer]], what: str, exact: bool = True) -> Writer:
    """Return a function that hands each part of a dict or tuple to its writer. If `exact`, there may be no others."""

    def write(value: Any) -> None:
        try:
            for name, write_part in parts:
                write_part(value[name])
            complete = len(value) == len(parts) or not exact
        except (LookupError, TypeError):
            complete = False
        if not complete:
            got = list(value) if isinstance(value, dict) else value
            raise ValueError(f"{what} should have the parts {[name for name, _ in parts]}, got {got!r:.80}.")

    return write


def reader(tree: Tree, views: Views, key: Key) -> Callable[[], Any]:
    """Return a function that gives the action under `key` as the game takes it."""
    if not isinstance(tree, Field):
        parts = {name: reader(part, views, (*key, str(name))) for name, part in branches(tree)}
        if isinstance(tree, dict):
            return lambda: {name: read() for name, read in parts.items()}
        return lambda: tuple(read() for read in parts.values())
    # The game gets a copy or a Python int, because games keep actions, and MPE changes a 0-d array in place.
    view = views(key)[corner(tree.shape)]
    if not tree.is_choice:
        return view.copy if view.dtype == tree.dtype else lambda: view.astype(tree.dtype)
    if not tree.low.any():
        return view.item if tree.kind == "Discrete" else lambda: view.astype(tree.dtype)
    return lambda: int(view + tree.low) if tree.kind == "Discrete" else (view + tree.low).astype(tree.dtype)
