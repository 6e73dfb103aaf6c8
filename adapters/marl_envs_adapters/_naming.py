"""Naming a game: in the error for an unknown one, and in a saved state."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_INCIDENTAL = ("render_mode", "seed")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """Build the error for an unknown `name`, with its near matches among `known`, or all of them if none is near."""
    names = sorted(known)
    near = difflib.get_close_matches(name, names, n=4)
    near += [other for other in names if name in other and other not in near][:4]
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"Known: {', '.join(names) or 'none'}."
    return ValueError(f"Unknown {kind} {name!r}. {hint}")


def describe_named(name: str, options: Mapping[str, Any]) -> str:
    """Describe a game by its name and options, in text that is the same in every process.

    >>> describe_named("mpe/simple-v3", {"max_cycles": 5, "render_mode": "human", "hook": len})
    'mpe/simple-v3(hook=builtin_function_or_method, max_cycles=5)'
    """
    listed = ", ".join(f"{key}={_text(options[key])}" for key in sorted(options) if key not in _INCIDENTAL)
    return f"{name}({listed})"


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return _text(value.tolist())
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{_text(key)}: {_text(part)}" for key, part in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    if isinstance(value, set | frozenset):
        return _text(sorted(map(_text, value)))
    text = repr(value)
    return type(value).__name__ if ("0x" in text and not isinstance(value, str)) or callable(value) else text
