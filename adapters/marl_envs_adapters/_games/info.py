"""The numeric part of a game's infos, and the warning about the rest."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import marl_envs as me
from marl_envs_adapters._games.spaces import Key, flattened, torch_dtype
from marl_envs_adapters._games.values import Writer, array_writer
from marl_envs_adapters._info import Declared, is_under


def info_specs(samples: Iterable[Mapping[Any, Any]], declared: Declared) -> dict[Key, Any]:
    """Return the spec of one agent's value under each key that is declared, or numeric and alike in `samples`."""
    arrays: dict[Key, list[np.ndarray | None]] = {}
    for sample in samples:
        for key, value in flattened(sample).items():
            arrays.setdefault(key, []).append(_numeric(value))
    specs = {}
    for key, found in arrays.items():
        numeric = [array for array in found if array is not None]
        if len({array.shape for array in numeric}) == 1 and not is_under(key, declared):
            dtype = torch_dtype(np.result_type(*{array.dtype for array in numeric}))
            specs[key] = me.Unbounded(numeric[0].shape, dtype)
    return specs | {key: spec for key, spec in declared.items() if spec is not None}


def _numeric(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" and array.size and array.dtype.itemsize <= 8 else None


class LeftOut:
    """The info keys that could not be kept.

    Each is named once, after the reset or step that shows it. A rollout gathers them into one warning.
    """

    def __init__(self, game: str, unwanted: Iterable[Key]) -> None:
        self.reasons: dict[Key, str] = {}
        """Why each key that is yet to be named was left out."""
        self._game = game
        self._unwanted = set(unwanted)
        self._seen: set[Key] = set()
        self._gathering = False

    def note(self, key: Key, value: Any, misfit: str | None = None) -> None:
        if key not in self._seen:
            self._seen.add(key)
            if not is_under(key, self._unwanted):
                late = "it is not numeric" if _numeric(value) is None else "the first reset did not show its shape"
                self.reasons[key] = f"{misfit}, so it reads 0 there" if misfit else late

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Hold the warning back until the end of the block."""
        self._gathering = True
        try:
            yield
        finally:
            self._gathering = False
        self.warn()

    def warn(self) -> None:
        if self.reasons and not self._gathering:
            reasons, self.reasons = self.reasons, {}
            named = ", ".join(f"{key[0] if len(key) == 1 else key!r} ({why})" for key, why in reasons.items())
            warnings.warn(
                f"Info of {self._game} left out: {named}. Keep a numeric key by declaring one agent's value, as in "
                "info_spec={key: me.Unbounded(shape, dtype)}, or drop a key quietly with info_spec={key: None}.",
                stacklevel=2,
            )


def info_writer(views: dict[Key, np.ndarray], left_out: LeftOut) -> Writer:
    """Return a function that writes one info dict into `views`, with zeros for the keys that it lacks."""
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
            except (ValueError, OverflowError) as error:
                view.fill(0)
                left_out.note(key, value, str(error).rstrip("."))
        for key, value in values.items():
            left_out.note(key, value)

    return write
