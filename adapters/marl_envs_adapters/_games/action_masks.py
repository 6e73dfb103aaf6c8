"""Writes action masks: the game's own, laid over the part of a padded action that is real."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from marl_envs_adapters._games.spaces import Field, Key, Tree, branches, corner, envelope, fields
from marl_envs_adapters._games.values import Views, Writer, checked, joined

_BOOL, _INT8 = np.dtype(bool), np.dtype(np.int8)


def mask_shape(field: Field, from_game: bool = False) -> tuple[int, ...]:
    """Return the shape of an action's mask. Where the game masks bits, each has two entries: may be 0, and may be 1."""
    if field.is_choice:
        return (int(field.counts.sum()),)
    return (*field.shape, 2) if from_game and field.kind == "MultiBinary" else field.shape


def is_maskable(action: Tree) -> bool:
    """Say whether `action` has a discrete part."""
    return any(field.kind != "Box" for field in fields(action).values())


def describes(mask: Any, action: Tree) -> bool:
    """Say whether `mask` marks the legal choices of `action`, in Gymnasium's nested form or end to end."""
    whole = {key: envelope([field]) for key, field in fields(action).items()}
    try:
        mask_writer(action, whole, lambda key: np.empty(mask_shape(whole[key], True), bool), (), "")(mask)
    except ValueError:
        return False
    return mask is not None and is_maskable(action)


def mask_writer(action: Tree, group: dict[Key, Field], views: Views, key: Key, what: str) -> Writer:
    """Return a function that writes the game's mask for `action`; given None, it allows every real action.

    `group` holds the padded fields, and `views` their masks, under the action's keys.
    """
    if isinstance(action, Field):
        return _field_writer(action, group[key], views(key), what)
    parts = [(name, mask_writer(part, group, views, (*key, str(name)), what)) for name, part in branches(action)]
    write_parts, nothing = joined(parts, what), dict.fromkeys(name for name, _ in parts)

    def write(mask: Any) -> None:
        # A dict may leave out the parts that it does not restrict.
        write_parts(nothing if mask is None else nothing | dict(mask) if isinstance(mask, Mapping) else mask)

    return write


def _bits_writer(field: Field, view: np.ndarray, what: str) -> Writer:
    """Return a writer for Gymnasium's mask of bits: 0 and 1 force that value, and 2 leaves it free, as True does."""
    real = view[corner(field.shape)]

    def write(mask: Any) -> None:
        codes = np.full(field.shape, 2) if mask is None else checked(mask, field.shape, _INT8, what)
        if np.asarray(mask).dtype == _BOOL:
            codes = 2 * codes
        if ((codes < 0) | (codes > 2)).any():
            raise ValueError(f"{what} should hold 0 (must be 0), 1 (must be 1) or 2 (free), got {mask!r:.80}.")
        view[...] = True, False
        real[..., 0], real[..., 1] = codes != 1, codes != 0

    return write


def _field_writer(field: Field, whole: Field, view: np.ndarray, what: str) -> Writer:
    if field.kind == "MultiBinary" and view.ndim > len(field.shape):
        return _bits_writer(field, view, what)
    allowed = np.zeros(view.shape, bool)
    if not field.is_choice:
        allowed[corner(field.shape)] = True

        def write_real_dimensions(_: Any) -> None:
            view[...] = allowed

        return write_real_dimensions

    places = np.concatenate(_own_choices(field, whole, np.arange(view.size)))
    allowed[_starts(whole)] = True  # A choice that is all padding still needs one legal value to draw.
    allowed[places] = True
    shape, padded = places.shape, places.size < view.size

    def write(mask: Any) -> None:
        if mask is None:
            view[...] = allowed
            return
        if not (type(mask) is np.ndarray and mask.shape == shape and (mask.dtype is _INT8 or mask.dtype is _BOOL)):
            mask = checked(mask if field.kind == "Discrete" else end_to_end(mask), shape, _BOOL, what)
        if padded:
            view[...] = allowed
            view[places] = mask
        else:
            view[...] = mask

    return write


def _starts(whole: Field) -> np.ndarray:
    """Return where each choice of a group's action begins in its mask."""
    return (whole.counts.cumsum() - whole.counts.ravel()).reshape(whole.counts.shape)


def _own_choices(field: Field, whole: Field, mask: np.ndarray) -> list[np.ndarray]:
    """Return a view of the padded `mask` for each real choice of `field`."""
    own = zip(_starts(whole)[corner(field.shape)].flat, field.counts.flat, strict=True)
    return [mask[start : start + count] for start, count in own]


def move_check(action: Tree, group: dict[Key, Field], views: Views) -> Callable[[], bool]:
    """Return a function that says whether the mask in `views` allows the agent anything.

    If it does, each choice that has no legal value is left with its first, which is what Gymnasium's `sample` gives.
    """
    choices, others = [], []
    for key, field in fields(action, ("action",)).items():
        if field.is_choice:
            choices += _own_choices(field, group[key], views(key))
        else:
            others.append(views(key)[..., 1] if field.kind == "MultiBinary" else views(key))

    def has_a_move() -> bool:
        if all(map(np.count_nonzero, choices)):
            return True
        if not any(map(np.count_nonzero, choices + others)):
            return False
        for choice in choices:
            choice[0] |= not choice.any()
        return True

    return has_a_move


def end_to_end(mask: Any) -> np.ndarray:
    """Return the masks of several choices as one flat array."""
    return np.concatenate([end_to_end(part) for part in mask]) if isinstance(mask, tuple | list) else np.ravel(mask)
