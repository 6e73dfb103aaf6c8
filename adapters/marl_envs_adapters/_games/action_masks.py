"""Action masks: the game's own, laid over the part of a padded action that is real."""

from typing import Any

import numpy as np

from marl_envs_adapters._games.spaces import Field, Key, Tree, branches, corner, envelope, fields
from marl_envs_adapters._games.values import Views, Writer, checked, joined

_BOOL, _INT8 = np.dtype(bool), np.dtype(np.int8)


def mask_shape(field: Field) -> tuple[int, ...]:
    return (int(field.counts.sum()),) if field.is_choice else field.shape


def describes(mask: Any, action: Tree) -> bool:
    """Say whether `mask` marks the legal choices of `action`, in gymnasium's nested form or end to end."""
    whole = {key: envelope([field]) for key, field in fields(action).items()}
    try:
        mask_writer(action, whole, lambda key: np.empty(mask_shape(whole[key]), bool), (), "")(mask)
    except ValueError:
        return False
    return mask is not None and any(field.is_choice for field in whole.values())


def mask_writer(action: Tree, group: dict[Key, Field], views: Views, key: Key, what: str) -> Writer:
    """Return a function that writes the game's mask for `action`; given None, it allows every real action.

    `group` holds the padded fields, and `views` their masks, under the action's keys.
    """
    if isinstance(action, Field):
        return _field_writer(action, group[key], views(key), what)
    parts = [(name, mask_writer(part, group, views, (*key, str(name)), what)) for name, part in branches(action)]
    write_parts, nothing = joined(parts, what), dict.fromkeys(name for name, _ in parts)
    return lambda mask: write_parts(nothing if mask is None else mask)


def _field_writer(field: Field, whole: Field, view: np.ndarray, what: str) -> Writer:
    allowed = np.zeros(view.shape, bool)
    if not field.is_choice:
        allowed[corner(field.shape)] = True

        def write_real_dimensions(_: Any) -> None:
            view[...] = allowed

        return write_real_dimensions

    sizes = whole.counts
    starts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape)
    own = zip(starts[corner(field.shape)].flat, field.counts.flat, strict=True)
    places = np.concatenate([np.arange(start, start + count) for start, count in own])
    allowed[starts] = True  # A choice that is all padding still needs one legal value to draw.
    allowed[places] = True
    shape, padded = places.shape, places.size < view.size

    def write(mask: Any) -> None:
        if mask is None:
            view[...] = allowed
            return
        if not (type(mask) is np.ndarray and mask.shape == shape and (mask.dtype is _INT8 or mask.dtype is _BOOL)):
            mask = checked(mask if field.kind == "Discrete" else _end_to_end(mask), shape, _BOOL, what)
        if padded:
            view[...] = allowed
            view[places] = mask
        else:
            view[...] = mask

    return write


def _end_to_end(mask: Any) -> np.ndarray:
    return np.concatenate([_end_to_end(part) for part in mask]) if isinstance(mask, tuple | list) else np.ravel(mask)
