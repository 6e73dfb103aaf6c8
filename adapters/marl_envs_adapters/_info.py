"""Reading the `info_spec` that every adapter takes."""

from collections.abc import Mapping
from typing import Any

import torch

import marl_envs as me
from marl_envs.leaves import Key

Declared = dict[Key, Any]
"""The spec of one agent's value under each key, or None for a key to leave out."""


def declared_info(info_spec: Any, key: Key = ()) -> Declared:
    """Flatten the user's `info_spec`: a dict or Composite of specs, with None for a key to leave out."""
    if not isinstance(info_spec, Mapping | me.Composite):
        raise TypeError(f"info_spec must be a dict from info keys to specs, got {info_spec!r}.")
    declared: Declared = {}
    for name, spec in info_spec.items():
        path = (*key, *map(str, name if isinstance(name, tuple) else (name,)))
        if isinstance(spec, Mapping | me.Composite):
            declared |= declared_info(spec, path)
        elif spec is None or (isinstance(getattr(spec, "dtype", None), torch.dtype) and hasattr(spec, "is_in")):
            declared[path] = spec
        else:
            raise TypeError(
                f"info_spec[{name!r}] must be the spec of one agent's value, such as me.Unbounded((), torch.int64), "
                f"or None to leave the key out. Got {spec!r}."
            )
    return declared


def is_under(key: Key, nodes: Any) -> bool:
    return any(key[:depth] in nodes for depth in range(1, len(key) + 1))
