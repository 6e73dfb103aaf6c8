"""Sorts a simulator's agents into groups."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from marl_envs.leaves import public_key

GroupKey = str | tuple[str, ...]

_RESERVED = frozenset(
    {"action", "action_mask", "collector", "done", "info", "is_init", "mask", "next", "observation", "reward"}
    | {"state", "terminated", "truncated", "_reset"}
)


def group_agents(
    signatures: Mapping[Any, object], group_map: Mapping[GroupKey, Sequence[Any]] | None = None
) -> dict[GroupKey, list[Any]]:
    """Return the groups of the agents in `signatures`; agents may share a group only if their signatures are equal.

    Without a `group_map`, agents are grouped by name without the trailing number, and split further where they differ.

    >>> group_agents({"red_0": 4, "red_1": 4, "blue_0": 4, "blue_1": 6})
    {'red': ['red_0', 'red_1'], 'blue_0': ['blue_0'], 'blue_1': ['blue_1']}
    """
    return _by_name(signatures) if group_map is None else _checked(signatures, group_map)


def _by_name(signatures: Mapping[Any, object]) -> dict[GroupKey, list[Any]]:
    families: dict[str, list[list[Any]]] = {}
    for agent, signature in signatures.items():
        kinds = families.setdefault(re.sub(r"[_\s-]*\d+$", "", str(agent)) or "agents", [])
        for kind in kinds:
            if signatures[kind[0]] == signature:
                kind.append(agent)
                break
        else:
            kinds.append([agent])
    groups: dict[GroupKey, list[Any]] = {}
    for family, kinds in families.items():
        for kind in kinds:
            name = family if len(kinds) == 1 else str(kind[0])
            while name in _RESERVED or name in groups:
                name += "_group"
            groups[name] = kind
    return {"agents": next(iter(groups.values()))} if len(groups) == 1 else groups


def _checked(
    signatures: Mapping[Any, object], group_map: Mapping[GroupKey, Sequence[Any]]
) -> dict[GroupKey, list[Any]]:
    paths = [(key,) if isinstance(key, str) else key for key in group_map]
    prefixes = Counter(path[:depth] for path in paths if isinstance(path, tuple) for depth in range(1, len(path) + 1))
    for path, agents in zip(paths, group_map.values(), strict=True):
        if not (isinstance(path, tuple) and path and all(isinstance(name, str) for name in path)):
            raise TypeError(f"group_map key {path!r} must be a string or a tuple of strings.")
        if reserved := _RESERVED.intersection(path):
            raise ValueError(f"group_map key {path!r} uses {min(reserved)!r}, which the data layout needs. Rename it.")
        if prefixes[path] > 1:
            raise ValueError(f"group_map uses {path!r} twice, or as both a group and a team. A team holds only groups.")
        if isinstance(agents, str) or not len(agents):
            raise ValueError(f"group_map[{path!r}] must be a non-empty list of agent names, got {agents!r}.")
    counts = Counter(agent for agents in group_map.values() for agent in agents)
    for fault, culprits in (
        ("names unknown agents", [agent for agent in counts if agent not in signatures]),
        ("repeats", [agent for agent, count in counts.items() if count > 1]),
        ("drops", [agent for agent in signatures if agent not in counts]),
    ):
        if culprits:
            raise ValueError(f"group_map {fault} {culprits}. Put each of {list(signatures)} in exactly one group.")
    for key, (first, *others) in group_map.items():
        for agent in others:
            if signatures[agent] != signatures[first]:
                raise ValueError(
                    f"Group {key!r} mixes agents whose spaces differ: {first!r} has {signatures[first]} and {agent!r} "
                    f"has {signatures[agent]}. Put them in separate groups, or pass pad=True."
                )
    return {public_key(path): list(agents) for path, agents in zip(paths, group_map.values(), strict=True)}
