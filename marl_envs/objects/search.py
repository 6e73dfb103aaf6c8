"""A walk whose caller decides which places lie inside each value."""

from collections.abc import Callable, Iterable
from typing import Any

from marl_envs.objects.places import Path, Place


def search(roots: Iterable[tuple[Path, Place]], inside: Callable[[Path, Place], dict[Any, Place]]) -> dict[Path, Place]:
    """Return `roots` and the places below them, nearest first. `inside` gives those within each place, by label."""
    found = list(roots)
    for path, place in found:  # The list grows as it is read.
        found += [((*path, label), part) for label, part in inside(path, place).items()]
    return dict(found)
