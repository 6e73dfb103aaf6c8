"""What a game carries from one episode into the next: its counters, its place in a list, a wrapper's statistics."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from marl_envs.objects.code import follow, value_at
from marl_envs.objects.places import ABSENT, Path, Place, attributes, is_attribute, is_plain, kind_of, show
from marl_envs.objects.snapshot import contents, equal, write
from marl_envs.saving import unpacked
from marl_envs_adapters._games.episode import packed
from marl_envs_adapters._games.holdings import BUFFERS, Holdings
from marl_envs_adapters._games.quirks import is_bundled, layers

Record = dict[Path, tuple[Any, Any]]
"""The object at each path, and a copy of what it held."""
Saved = dict[Path, tuple[bool, str, Any]]
"""For each slot: whether it is written in place, its form ("value", "indices" or "absent"), and the packed value."""

_NOTHING = (ABSENT, ABSENT)
_MOST_NOTED = 4
"""A list that grows by more entries than this from one reset to the next is taken for a log."""


class Carryover:
    """Reads and writes the slots in which `game` carries values over, so that an episode can be started again.

    A slot is the path to such a value, as `("sampler", "cursor")` is for `game.sampler.cursor`. The slots are learnt by
    comparing the attributes of the game, or of a copy of it, from one reset to the next.
    """

    def __init__(self, game: Any, holdings: Holdings | None) -> None:
        self.slots: dict[Path, bool | None] = {}
        """True where the game changes an object in place, False where it replaces it, None where it creates it once."""
        self.used_up: dict[Path, bool] = {}
        """The iterators, queues and sets that resets take entries from, and whether that is certain yet."""
        self.resets_to_watch = 0
        """How many more of the game's own resets are to be learnt from, because it had no copy to try."""
        self._game = game
        self.first = self._latest = _record(holdings) if holdings else {}

    def read(self) -> Record:
        """Record the slots or, while they are still being learnt, everything."""
        if self.resets_to_watch:
            return _record(Holdings(self._game))
        return {path: (value := value_at(self._game, path), contents(value)) for path in self.slots}

    def saved(self, record: Record, slots: Iterable[Path] | None = None) -> Saved:
        """Return the slots of `record` as tensors and plain values. An entry of a dataset is named by its index."""
        state: Saved = {}
        for path in self.slots if slots is None else slots:
            (value, held), in_place = record.get(path, _NOTHING), self.slots[path]
            dataset = self.first.get(path, _NOTHING)[1]
            indices = {id(entry): index for index, entry in enumerate(dataset)} if type(dataset) is list else {}
            if value is ABSENT or value is None:
                state[path] = False, "absent" if value is ABSENT else "value", packed(None, "")
            elif in_place is None or not (_is_value(value) or kind_of(value) in ("list", "set", "generator")):
                continue
            elif indices and type(held) is list and _is_part(held, dataset) and not all(map(_is_value, held)):
                state[path] = in_place, "indices", packed(np.array([indices[id(entry)] for entry in held], int), "")
            else:
                held = value if held is ABSENT else list(held) if type(held) is set else held
                state[path] = in_place, "value", packed(held, f"the entries of its {show(path)}")
        return state

    def write(self, state: Saved) -> bool:
        """Put back what `saved` returned. Return False if the game has yet to create an object that is needed."""
        complete = True
        for path, (in_place, form, value) in state.items():
            value = ABSENT if form == "absent" else copy.deepcopy(unpacked(value))
            value = [self.first[path][1][index] for index in value] if form == "indices" else value
            self.slots.setdefault(path, None if value is ABSENT or value is None else in_place)
            place = follow(self._game, path) or self._new_place(path)
            if place is None or (in_place and (place.get() is ABSENT or place.get() is None)):
                complete &= value is ABSENT
            elif in_place:
                write(place.get(), value)
            else:
                place.set(value)
        return complete

    def _new_place(self, path: Path) -> Place | None:
        if (holder := value_at(self._game, path[:-1])) is not ABSENT and kind_of(holder) == "object":
            holder = attributes(holder)
        return Place(holder, path[-1]) if isinstance(holder, dict) else None

    def watch(self) -> None:
        """Learn from the reset that the game has just made."""
        self._latest = self.learn(self._game, self._latest)
        self.resets_to_watch -= 1

    def learn(self, game: Any, before: Record, after_trial: bool = False) -> Record:
        """Add the slots in which `game`, just reset, differs from its record `before`. Return its new record."""
        holdings = Holdings(game)
        after = _record(holdings)
        self.used_up = {path: True for path, is_certain in self.used_up.items() if is_certain}
        for path, (new, held) in after.items() if before else ():
            old, was = before.get(path, _NOTHING)
            holder = after[path[:-1]][0]
            if not path or before.get(path[:-1], _NOTHING)[0] is not holder or is_bundled(holder):
                continue  # Each reset makes a new holder for it, or it is a checking wrapper's.
            if path in holdings.sources:
                # Only the next reset will show whether one that the first reset has made lasts.
                if old is new or (before is self.first and (old is None or old is ABSENT)):
                    self.used_up[path] = old is new
            elif isinstance(new, BUFFERS):
                self.used_up |= {path: before is not self.first} if old is new and was != held else {}
            elif _is_value(new):
                # A flag that flips once may stand for a native object that has been set up, so only later flips count.
                if _is_number(new) or not (holdings.hidden and (after_trial or self.resets_to_watch > 1)):
                    self._learn_value(game, holdings, path, before, after)
            elif held is not ABSENT and (old is new or type(old) is type(new) is list):
                is_later, kind = before is not self.first, kind_of(new)
                may_grow = is_later and not after_trial and path[-1] in holdings.consulted
                if kind in ("set", "dict") and not after_trial and set() < set(held) < set(was):
                    self.used_up[path] = is_later
                elif kind in ("list", "set") and _has_moved_on(was, held, old is new, may_grow):
                    self._add(path, in_place=old is new)
                elif kind == "generator" and path in self.first and not (is_later and self.resets_to_watch):
                    self._add(path, in_place=True)  # It has outlasted a seeded reset.
        return after

    def _learn_value(self, game: Any, holdings: Holdings, path: Path, before: Record, after: Record) -> None:
        """Add a number, an array, a flag or a string if it has changed, or if it may change later."""
        (old, was), new = before.get(path, _NOTHING), after[path][0]
        if is_plain(new) and kind_of(after[path[:-1]][0]) in ("list", "set", "tuple"):
            return  # It is recorded with its container.
        # The very first reset also sets things up, so only a number that was there before it counts as a counter.
        is_counter = _is_number(new) and (_is_value(old) or ("__class__", path[-1]) in before)
        if not equal(old if was is ABSENT else was, new) and (is_counter or before is not self.first):
            self._add(path, in_place=old is new)
            if type(new) is int and holdings.calls & {"shuffle", "permutation"}:
                self._add_orders(path[:-1], before, after)
        elif _is_number(new) and path in self.first and self._may_change_later(game, holdings, path):
            self._add(path, in_place=False)
            if path[:-1] == ("__class__",):  # An instance may come to override its class's default.
                self._add(path[1:], in_place=False)

    def _may_change_later(self, game: Any, holdings: Holdings, path: Path) -> bool:
        """Say whether a number is a wrapper's statistic, or a level that may rise after a win though none has yet."""
        place, stack = holdings.places[path], layers(game)
        in_wrapper = any(place.owner is layer for layer in stack[:-1])
        if is_attribute(place) and (in_wrapper or type(place.owner).__name__ == "RunningMeanStd"):
            return True
        in_game = place.owner is stack[-1] or kind_of(place.owner) in ("function", "namespace")
        return in_game and path[-1] in holdings.assigned and is_plain(now := place.get()) and self.first[path][0] is now

    def _add(self, path: Path, in_place: bool) -> None:
        """Add a slot. If a reset created an object on the way to it, going back to before that reset removes it."""
        for prefix in (path[:depth] for depth in range(1, len(path))):
            if prefix not in self.first or self.first[prefix][0] is None:
                self.slots.setdefault(prefix, None)
                break
        self.slots[path] = in_place and self.slots.get(path) is not False

    def _add_orders(self, parent: Path, before: Record, after: Record) -> None:
        """Add the lists and index arrays beside a counter in `parent`, because a new epoch may shuffle them."""
        for path, (value, held) in after.items():
            if path and path[:-1] == parent and held is not ABSENT:
                if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu":
                    self._add(path, in_place=False)
                elif type(value) is list and path in before and _is_part(held, before[path][1]):
                    self._add(path, in_place=True)


def _record(holdings: Holdings) -> Record:
    """Record all that a game holds. Classes and functions are left out, so that the env can still be pickled."""
    snapshot = holdings.snapshot()
    held = snapshot.contents | {path: bytes(own) for path, own in holdings.hidden.items() if isinstance(own, BUFFERS)}
    return {
        path: (... if kind_of(value) in ("namespace", "function") else value, held.get(path, ABSENT))
        for path, value in snapshot.values.items()
    }


def _is_part(entries: list[Any], whole: Any) -> bool:
    return type(whole) is list and set() < set(map(id, entries)) <= set(map(id, whole))


def _has_moved_on(was: Any, held: Any, in_place: bool, may_grow: bool) -> bool:
    """Say whether a list has lost or reordered entries, or a list or set has noted the entries that were taken."""
    if len(held) > len(was):
        return in_place and may_grow and len(held) - len(was) <= _MOST_NOTED and all(map(is_plain, held))
    if type(held) is set or equal(was, held):
        return False
    return _is_part(held, was) or (in_place and all(map(_is_value, (*was, *held))))


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "iuf" and value.nbytes <= 2**20
    return type(value) in (int, float) or (type(value) is torch.Tensor and value.is_cpu and not value.requires_grad)


def _is_value(value: Any) -> bool:
    return type(value) in (bool, str) or _is_number(value)
