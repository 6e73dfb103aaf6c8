"""Converts states that earlier releases saved to the current format. No other module knows their forms.

Two releases wrote version 1. The second added keys without raising the version, so a state of the first is told by
the keys that it lacks.
"""

import contextlib
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from marl_envs.objects.code import follow, value_at
from marl_envs.objects.places import show

State = dict[str, Any]

# Each kind of record is known by some of its keys. Beside them are the values of the keys that it may lack.
_ADDED_KEYS: list[tuple[set[str], State]] = [
    ({"own", "ledger", "generators"}, {"steps": 0}),
    ({"policy", "policy_version", "player"}, {"nodes": {}}),
    ({"weights", "generators", "pools"}, {"values": {}, "may_lack_parts": False}),
    # These three are a VMAS env, its simulator and its partial resets.
    ({"simulator", "stream", "resets", "stepped_aside"}, {"rewound": False}),
    ({"objects", "memory", "outside"}, {"on_cpu": True}),
    ({"plans", "read", "change", "flags", "pool"}, {"lent": False, "trials": (0, False)}),
    # The first release searched a policy less deeply.
    ({"weights", "generators"}, {"arrays": {}, "pools": {}, "values": {}, "may_lack_parts": True}),
]
_advanced: dict[int, Iterator[Any]] = {}
"""The iterators that a load has advanced, by id. A second game that shares one could not go back to its own entry."""


def to_current(value: Any) -> None:
    """Convert, in place, a sealed state of version 1 and the sealed states inside it."""
    if isinstance(value, dict):
        if value.keys() >= {"format_version", "source", "state"}:
            value["from_first_release"] = "steps" not in value["state"]
            value["format_version"] = 2
        if value.keys() >= {"reseed", "watched_steps", "episode"} and "saved_by" not in value:
            _convert_game(value)
        for known, added in _ADDED_KEYS:
            if value.keys() >= known:
                value.update(added | value)
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        to_current(part)


def specs_changed_since(sealed: Mapping[str, Any], source: Mapping[str, str]) -> set[str]:
    """Return the entries of an env's description that the first release wrote differently for the same game.

    It left out a game's dict of state, and it kept a `MultiBinary` action's mask where the game had put it.
    """
    saved = sealed["source"]
    if not sealed.get("from_first_release"):
        return set()
    changed = {name for name in source if name.startswith("spec of ('state', ") and name not in saved}
    if any("'action_mask'" in name and form != saved.get(name) for name, form in source.items()):
        changed |= {name for name in (*source, *saved) if "'action_mask'" in name or "'observation'" in name}
    return changed


def current_observation(stepper: Any, saved: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the `saved` observation of a `Stepper` whose simulators have been loaded, with the keys of today's specs.

    The keys that `specs_changed_since` allows to differ are read from the simulators instead.
    """
    specs = stepper.specs.current
    kept = {
        key: value
        for key, value in saved.items()
        if key in specs and ("action_mask" not in key or specs[key].shape == value.shape)
    }
    return kept if kept.keys() >= specs.keys() - stepper.specs.info.keys() else _observed_inside(stepper) | kept


def _observed_inside(stepper: Any) -> dict[Any, Any]:
    """Return the observations in a `RowEnv`'s arrays, or those of the envs inside a wrapper or a runner."""
    specs = stepper.specs
    keys = specs.observations.keys() - specs.info.keys()
    if getattr(stepper, "attached", False):
        rows = {key: torch.tensor(stepper.env.outputs[key], device="cpu") for key in keys}
        for key in specs.action_masks.values():
            if (acting := rows.get(specs.masks.get(specs.level_of[key]))) is not None:
                rows[key][~acting] = True
        return rows
    inner = stepper.map_inner(lambda each: each.state.current or _observed_inside(each))
    stacked = {key: torch.stack([each[key] for each in inner]) for key in keys if inner and key in inner[0]}
    return {key: value[0] for key, value in stacked.items()} if len(stepper.layers()) > 1 else stacked


def name_watched_weights(weights: State, declared: Iterable[str]) -> State:
    """Give the names in `policy_state=` to the networks that the second release found only by watching a call.

    It saved them as `policy.<used 0>` and so on. They take, in order, the declared names that the state lacks.
    """
    unsaved = [name for name in declared if not any(f"{saved}.".startswith(f"{name}.") for saved in weights)]
    for index, name in enumerate(unsaved):
        weights = {saved.replace(f"policy.<used {index}>", name): value for saved, value in weights.items()}
    return weights


def excuses_unsaved_parts(state: State, unsaved: list[str]) -> bool:
    """Say whether a policy's `state` is of the first release, which found fewer parts. If it is, warn of `unsaved`."""
    if state.get("may_lack_parts"):
        warnings.warn(
            f"The release that saved this state did not find {unsaved[0]}, so {len(unsaved)} of the policy's weights "
            "and generators keep the values that they have here.",
            stacklevel=3,
        )
    return bool(state.get("may_lack_parts"))


def _convert_game(state: State) -> None:
    """Convert the state of a PettingZoo, Gym or SMAC game."""
    state["saved_by"] = "second release" if "carryover" in state else "first release"
    state.setdefault("set_attributes", ())
    if episode := state["episode"]:
        # MAgent2's first step was not corrected yet, so an episode that has taken it must be replayed as it was.
        episode.update({"settings": (), "corrected": not len(episode["actions"])} | episode)
    for record in filter(None, (state, episode)):
        labelled, record["carryover"], record["positions"] = record.get("carryover", {}), {}, {}
        for label, (by_index, (kind, value)) in labelled.items():
            # A label was a path joined by dots, with "[:]" for contents. It also spelt out the way to a base class.
            names = re.sub(r"\.__bases__\.\d+", "", label.removesuffix("[:]")).split(".")
            path = tuple(int(name) if name.isdigit() else name for name in names)
            if not label.endswith("[:]"):
                is_absent = kind == "plain" and not value
                slot = ("plain", None) if is_absent else (kind, value[0]) if kind == "plain" else value[0]
                record["carryover"].setdefault(path, (False, "absent" if is_absent else "value", slot))
            elif kind == "plain" and isinstance(value, int | tuple):
                record["positions"][path] = value  # A file's offset, or an iterator's epoch and position.
            else:
                record["carryover"][path] = True, "indices" if by_index else "value", (kind, value)


@contextlib.contextmanager
def iterators_advanced(state: State, starter: Any, episode: Any) -> Iterator[None]:
    """Bring a game's iterators and files to the positions that the second release saved, while `episode` is replayed.

    During the replay, an iterator over the entries that the episode took is in the place of the game's own.
    """
    originals, ends = [], state.get("positions", {})
    starts = state["episode"].get("positions", {}) if episode else ends
    if episode and not any(start == (0, 0) for start in starts.values()):
        starter.opening = None  # The constructor's reset took the first entry, and this episode has another.
    taken = starter.resets
    if episode and not taken and not all(hasattr(value_at(starter.simulator, path), "__next__") for path in starts):
        starter.rewind(episode)  # The game creates it in its first reset, and positions were counted from there.
    for path, start in starts.items():
        source = value_at(starter.simulator, path)
        entries = _advance(source, start, ends.get(path, start), taken, starter.opening is not None)
        if entries is None:
            raise RuntimeError(
                f"This state has a position in the iterator `{show(path)}`, which can only be reached in a new game "
                "that shares the iterator with no other and is in its first epoch. Load with exact=False."
            )
        if episode:
            state["episode"]["carryover"][path] = False, "value", ("plain", entries)
            originals.append((path, source))
    try:
        yield
    finally:
        for path, source in originals:
            follow(starter.simulator, path).set(source)  # type: ignore[union-attr]


def _advance(source: Any, start: Any, end: Any, resets: int, has_first_entry: bool) -> Iterator[Any] | None:
    """Move `source` to `end`, and return an iterator over its entries from `start`, or None if that is impossible."""
    if isinstance(source, io.IOBase):
        source.seek(start)
        rest = source.read()
        source.seek(end)
        return io.StringIO(rest) if isinstance(rest, str) else io.BytesIO(rest)
    # We know what a game has taken only if it is new, or if its constructor's one reset took one entry.
    is_known = not resets or (resets == end[1] - start[1] == 1 and (start[1] or has_first_entry))
    if not hasattr(source, "__next__") or end[0] or not is_known or id(source) in _advanced:
        return None
    _advanced[id(source)] = source
    return iter(list(itertools.islice(source, max(start[1] - resets, 0), end[1] - resets)))


def checksums_of(state: State, game: Any, is_bundled: bool, ends_a_turn: bool) -> dict[str, int]:
    """Return those checksums in `state` that a faithful replay of the unwrapped `game` still meets.

    `ends_a_turn` says whether an agent of a turn-based game ended on the last step.
    """
    homes, changed = " ".join(kind.__module__ for kind in type(game).__mro__), set[str]()
    if "saved_by" in state:
        changed |= {"state"} if "magent2." in homes else set()  # It showed the walls from construction.
        # Final observations were read before the agents' empty turns.
        changed |= {"observation", "action_mask"} if ends_a_turn else set()
    if state.get("saved_by") == "first release":
        changed |= {"terminated", "truncated", "mask", "action_mask"}
        if "butterfly.cooperative_pong" in homes or "butterfly.pistonball" in homes:
            changed |= {"observation", "state"}
        elif "sisl.multiwalker" in homes:
            changed.add("state")
        elif hasattr(game, "agent_iter") and not is_bundled:
            changed.add("reward")
    return {key: value for key, value in state["checksums"].items() if changed.isdisjoint(key.split("/"))}
