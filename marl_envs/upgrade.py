"""Converts states that earlier releases saved to the current format. No other module knows their forms.

Two releases wrote version 1. The second added keys without raising the version, so a state of the first is told by
the keys that it lacks.
"""

from collections.abc import Iterable, Mapping
from typing import Any

State = dict[str, Any]

# Each kind of record is known by some of its keys. Beside them are the values of the keys that it may lack.
_ADDED_KEYS: list[tuple[set[str], State]] = [
    ({"own", "ledger", "generators"}, {"steps": 0}),
    ({"policy", "policy_version", "player"}, {"nodes": {}}),
    ({"weights", "generators", "pools"}, {"values": {}, "may_lack_parts": False}),
    # The first release searched a policy less deeply.
    ({"weights", "generators"}, {"arrays": {}, "pools": {}, "values": {}, "may_lack_parts": True}),
]


def to_current(value: Any) -> None:
    """Convert, in place, a sealed state of version 1 and the sealed states inside it."""
    if isinstance(value, dict):
        if value.keys() >= {"format_version", "source", "state"}:
            value["from_first_release"] = "steps" not in value["state"]
            value["format_version"] = 2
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


def name_watched_weights(weights: State, declared: Iterable[str]) -> State:
    """Give the names in `policy_state=` to the networks that the second release found only by watching a call.

    It saved them as `policy.<used 0>` and so on. They take, in order, the declared names that the state lacks.
    """
    unsaved = [name for name in declared if not any(f"{saved}.".startswith(f"{name}.") for saved in weights)]
    for index, name in enumerate(unsaved):
        weights = {saved.replace(f"policy.<used {index}>", name): value for saved, value in weights.items()}
    return weights
