"""Lets a trial take items from a scenario's iterators without using them up."""

import contextlib
import copy
import io
import itertools
import warnings
from collections.abc import Iterator
from types import MethodWrapperType
from typing import Any

from marl_envs.objects.snapshot import Snapshot

TEE = type(itertools.tee([0])[0])
# A copy of any other iterator, such as a `cycle` or a `zip`, would take its items from the original's source.
_COPYABLE = {TEE, itertools.count, type(iter([0])), type(iter((0,))), type(iter(range(1)))}


class _Fork:
    """`trial` gives the items of `source`. Whatever it has taken, `rest` still begins with the first of them."""

    def __init__(self, source: Any) -> None:
        self.rest = source
        if type(source) in _COPYABLE:
            # From Python 3.14 on, a `count` has no copy.
            with contextlib.suppress(TypeError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self.trial = copy.copy(source)
                return
        self._buffered, self.trial = itertools.tee(map(self._note_use, source))

    def _note_use(self, item: Any) -> Any:
        self.rest = self._buffered
        return item


@contextlib.contextmanager
def forked_iterators(snapshot: Snapshot) -> Iterator[None]:
    """Replace each built-in iterator in `snapshot` by a stand-in. Restore the snapshot before the block ends.

    On exit each iterator is put back. If the block has advanced the iterator itself, a `tee` takes its place, which
    gives those items again.
    """
    iterators = {cls for cls in set(map(type, snapshot.values.values())) if hasattr(cls, "__next__")}
    forks, replaced = dict[int, _Fork](), []
    for path, held in snapshot.values.items() if iterators else ():
        method = held.__name__ if type(held) is MethodWrapperType else None  # It is something like `count().__next__`.
        source = held.__self__ if method else held
        if type(source) not in iterators or path in snapshot.contents or isinstance(source, io.IOBase):
            continue
        if path[-1] != "__self__":  # A method cannot be bound to another object.
            fork = forks.setdefault(id(source), _Fork(source))
            snapshot.values[path] = getattr(fork.trial, method) if method else fork.trial
            snapshot.places[path].set(snapshot.values[path])
            replaced.append((snapshot.places[path], fork, method))
    try:
        yield
    finally:
        for place, fork, method in replaced:
            place.set(getattr(fork.rest, method) if method else fork.rest)
