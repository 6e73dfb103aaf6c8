"""The error for a name that a simulator does not know."""

import difflib
from collections.abc import Iterable


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """Build the error for an unknown `name`, with its near matches among `known`, or all of them if none is near."""
    names = sorted(known)
    near = difflib.get_close_matches(name, names, n=4)
    near += [other for other in names if name in other and other not in near][:4]
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else f"Known: {', '.join(names) or 'none'}."
    return ValueError(f"Unknown {kind} {name!r}. {hint}")
