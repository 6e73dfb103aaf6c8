"""Recognises iterators whose position cannot be read, and lets a trial take their items without using them up."""

import contextlib
import copy
import io
import itertools
import os
import warnings
from collections.abc import Iterator
from types import MethodWrapperType
from typing import Any

from marl_envs.objects.places import Place, attributes, is_transparent, show
from marl_envs.objects.snapshot import Snapshot

TEE = type(itertools.tee([0])[0])
# A copy of any other iterator, such as a `cycle` or a `zip`, would take its items from the original's source.
_COPYABLE = {TEE, itertools.count, type(iter([0])), type(iter((0,))), type(iter(range(1)))}


def hides_position(value: Any) -> bool:
    """Say whether `value` is a native iterator, such as a generator or an input file, or an iterator that holds one.

    >>> hides_position(iter([1])), hides_position(io.StringIO("data")), hides_position(io.StringIO())
    (True, True, False)
    """
    return hasattr(type(value), "__next__") and any(map(_is_native, (value, *attributes(value).values())))


def _is_native(value: Any) -> bool:
    if issubclass(kind := type(value), io.IOBase):
        return not value.closed and value.readable() and not _is_log(value)
    return hasattr(kind, "__next__") and not is_transparent(kind)  # type: ignore[arg-type]


def _is_log(file: Any) -> bool:
    """Say whether `file` can be written, and has nothing left to read."""
    if not file.writable():
        return False
    try:
        size = len(file.getvalue()) if hasattr(file, "getvalue") else os.fstat(file.fileno()).st_size
        return bool(file.tell() >= size)
    except OSError:  # It is a pipe, or a text file that is being iterated over.
        return False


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

    def put_back(self, place: Place, method: str | None) -> None:
        _put(place, self.rest, method)


def _put(place: Place, iterator: Any, method: str | None) -> None:
    place.set(getattr(iterator, method) if method else iterator)


@contextlib.contextmanager
def forked_iterators(snapshot: Snapshot) -> Iterator[None]:
    """Replace each built-in iterator in `snapshot` by a stand-in. Restore the snapshot before the block ends.

    On exit each iterator is put back. If the block has advanced the iterator itself, a `tee` takes its place, which
    gives those items again.
    """
    iterators = {cls for cls in set(map(type, snapshot.values.values())) if hasattr(cls, "__next__")}
    forks = dict[int, _Fork]()
    with contextlib.ExitStack() as afterwards:
        for path, held in snapshot.values.items() if iterators else ():
            method = held.__name__ if type(held) is MethodWrapperType else None  # It is like `count().__next__`.
            source, place = held.__self__ if method else held, snapshot.places[path]
            is_forked = type(source) in iterators and _is_native(source) and not isinstance(source, io.IOBase)
            if is_forked and place.key != "__self__":  # A method cannot be bound to another object.
                if id(source) not in forks:
                    forks[id(source)] = _Fork(source)
                fork = forks[id(source)]
                try:
                    _put(place, fork.trial, method)
                except AttributeError:
                    raise TypeError(f"Keep the iterator {show(path)} in an attribute: a trial may use it up.") from None
                snapshot.values[path] = place.get()
                afterwards.callback(fork.put_back, place, method)
        yield
