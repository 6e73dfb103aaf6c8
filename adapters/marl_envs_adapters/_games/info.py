"""Writes the numeric part of a game's infos, and warns about the rest."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

import marl_envs as me
from marl_envs_adapters._games.conventions import MASK
from marl_envs_adapters._games.spaces import Key, flattened, torch_dtype
from marl_envs_adapters._games.values import Writer, array_writer
from marl_envs_adapters._info import Declared, is_under

Samples = Iterable[Mapping[Any, Any]]

_LISTS_OF_MOVES = {("legal_moves",)}
"""PettingZoo's name for a list whose length changes with every move."""


def numeric(value: Any) -> np.ndarray | None:
    """Return `value` as an array, if it is one or more numbers."""
    try:
        array = np.asarray(float(value) if type(value) is int and not -(2**63) <= value < 2**63 else value)
    except (ValueError, TypeError, RuntimeError, OverflowError):
        return None
    return array if array.dtype.kind in "biuf" and array.size and array.dtype.itemsize <= 8 else None


def info_specs(first: Samples, later: Samples, declared: Declared) -> tuple[dict[Key, Any], set[Key]]:
    """Return one agent's spec for each key that is declared or numeric, and the keys whose values vary in shape.

    `first` holds the infos of a reset, and `later` those of steps.
    """
    at_reset, in_steps = _arrays(first), _arrays(later)
    specs: dict[Key, Any] = {}
    ragged = set()
    for key in at_reset | in_steps:
        shapes = {array.shape for array in at_reset.get(key) or in_steps[key]}
        if len(shapes) > 1 or (key in _LISTS_OF_MOVES and key not in at_reset):
            ragged.add(key)
        elif not (is_under(key, declared) or _clashes(key, specs)):
            (shape,) = shapes
            arrays = (*at_reset.get(key, ()), *in_steps.get(key, ()))
            dtype = np.result_type(*{array.dtype for array in arrays})
            specs[key] = me.Unbounded(shape, torch_dtype(dtype))
    return specs | {key: spec for key, spec in declared.items() if spec is not None}, ragged


def _arrays(infos: Samples) -> dict[Key, list[np.ndarray]]:
    arrays: dict[Key, list[np.ndarray]] = {}
    for info in infos:
        for key, value in flattened(info).items():
            if (array := numeric(value)) is not None:
                arrays.setdefault(key, []).append(array)
    return arrays


def _clashes(key: Key, others: Iterable[Key]) -> bool:
    """Say whether `key` is above or below another, which one TensorDict cannot hold."""
    return any(other != key and other[: len(key)] == key[: len(other)] for other in others)


class Level(NamedTuple):
    """A group or the root: its key, its shape and the info keys in its specs."""

    key: Key
    shape: tuple[int, ...]
    info_keys: tuple[Key, ...]


class ExtraInfo:
    """The info values that the specs have no room for.

    Numbers are handed to the core, which widens the specs. Any other value is left out, with one warning for its key
    after the reset or step that shows it. A rollout joins those warnings into one.
    """

    def __init__(self, game: str, unwanted: Iterable[Key], ragged: Iterable[Key]) -> None:
        self.pending = False
        """Whether `hand_over` has anything to do."""
        self._game, self._unwanted, self._ragged = game, set(unwanted), {*ragged, *_LISTS_OF_MOVES}
        self._values: dict[tuple[Level, Key], dict[Any, np.ndarray | None]] = {}
        self._shapes: dict[Level, dict[Key, tuple[int, ...]]] = {}
        self._named: set[Key] = set()
        self._reasons: dict[Key, str] = {}
        self._gathering = False

    def add(self, level: Level, index: tuple[int, ...], key: Key, value: Any) -> None:
        """Take the `value` of the entry at `index`, which has no spec or does not fit it."""
        if is_under(key, self._unwanted):
            return
        array = numeric(value)
        if key not in level.info_keys and key not in (late := self._shapes.setdefault(level, {})):
            if isinstance(value, list | tuple | np.ndarray) and array is None:
                self._ragged.add(key)
            if array is None or key in self._ragged or _clashes(key, (*level.info_keys, *late)):
                self._name(key, "it is not numeric" if array is None else "its shape varies")
                return
            late[key] = array.shape
            if key == (MASK,):
                self._name(key, "a reset did not show it, so random play follows it only if it is declared")
        self._values.setdefault((level, key), {})[index] = array
        self.pending = True

    def forget(self) -> None:
        """Drop the values of a frame that is skipped."""
        self._values.clear()

    def hand_over(self, outputs: Mapping[Key, np.ndarray], late_outputs: dict[Key, np.ndarray]) -> None:
        """Put each level's values in `late_outputs`, over those in `outputs`, and warn of what is left out."""
        for (level, key), values in self._values.items():
            path = (*level.key, "info", *key)
            rows = (
                outputs[path] if key in level.info_keys else np.zeros((*level.shape, *self._shapes[level][key]), bool)
            )
            shape = rows.shape[len(level.shape) :]
            arrays = {index: self._fitted(key, array, shape) for index, array in values.items()}
            rows = late_outputs[path] = rows.astype(np.result_type(rows, *arrays.values()))
            for index, array in arrays.items():
                rows[index] = array
        self._values.clear()
        self.pending = False
        self._warn()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Hold the warning back until the end of the block."""
        self._gathering = True
        try:
            yield
        finally:
            self._gathering = False
        self._warn()

    def _fitted(self, key: Key, array: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
        if array is not None and (array.shape == shape or array.size == 1 == np.prod(shape)):
            return array.reshape(shape)
        self._name(key, f"where it is not numbers of shape {list(shape)}, it reads NaN")
        return np.full(shape, np.nan, np.float32)

    def _name(self, key: Key, reason: str) -> None:
        if key not in self._named:
            self._named.add(key)
            self._reasons[key], self.pending = reason, True

    def _warn(self) -> None:
        if self._reasons and not self._gathering:
            reasons, self._reasons = self._reasons, {}
            named = ", ".join(f"{key[0] if len(key) == 1 else key!r} ({why})" for key, why in reasons.items())
            warnings.warn(
                f"Info of {self._game} left out: {named}. Declare one agent's value, as in "
                "info_spec={key: me.Unbounded(shape, dtype)}, or drop a key quietly with info_spec={key: None}.",
                stacklevel=2,
            )


def info_writer(level: Level, index: tuple[int, ...], rows: Mapping[Key, np.ndarray], extra: ExtraInfo) -> Writer:
    """Return a function that writes an info dict at `index` of `level`, with zeros for the keys that it lacks."""
    place: Any = (*index, ...)
    views = {key: rows[(*level.key, "info", *key)][place] for key in level.info_keys}
    writers = {key: (view, array_writer(view, "it")) for key, view in views.items()}

    def write(info: Any) -> None:
        values = flattened(info if isinstance(info, Mapping) else {} if info is None else {"info": info})
        for key, (view, write_value) in writers.items():
            value = values.pop(key, None)
            if value is None:
                view.fill(0)
                continue
            try:
                write_value(value)
            except (ValueError, OverflowError):
                view.fill(0)
                extra.add(level, index, key, value)
        for key, value in values.items():
            if value is not None:
                extra.add(level, index, key, value)

    return write
