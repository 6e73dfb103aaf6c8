"""Done specs, and finding the levels that get flags."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from marl_envs.leaves import Key, NestedKey, Nodes, as_key, owner, public_key
from marl_envs.specs.base import Leaf, Spec
from marl_envs.specs.composite import Composite
from marl_envs.specs.discrete import Binary

FLAGS = ("done", "terminated", "truncated")
_DATA_NODES = frozenset({"observation", "action", "action_mask", "info", "state", "reward"})


class DoneSpec(Composite):
    """A Composite of flags, which refuses those of one level that differ in shape."""

    completion: Callable[["DoneSpec"], None] | None = None
    """Adds the implied flags when the spec is next read. Adding them on each write would take quadratic time."""

    @property
    def _specs(self) -> dict[str, Any]:
        if (completion := self.completion) is not None:
            self.completion = None
            completion(self)
        return self._flags

    @_specs.setter
    def _specs(self, specs: dict[str, Any]) -> None:
        self._flags = specs

    def __setitem__(self, key: NestedKey, spec: Spec | Mapping[Any, Any]) -> None:
        completion, self.completion = self.completion, None
        try:
            super().__setitem__(key, spec)
        finally:
            self.completion = completion

    def _put(self, name: str, spec: Spec) -> None:
        if isinstance(spec, Leaf):
            if spec.dtype != torch.bool:
                raise TypeError(f"The flag {name!r} must be bool, got {spec}. Declare it as Binary(shape).")
            spec = spec if isinstance(spec, Binary) else Binary(spec.shape, device=spec.device)
            for other, flag in self._specs.items():
                if other != name and isinstance(flag, Binary) and not flag.implied and flag.shape != spec.shape:
                    raise ValueError(
                        f"The flags of one level must have one shape, but {other!r} has {list(flag.shape)} and "
                        f"{name!r} has {list(spec.shape)}. Flags of agents belong in their group's Composite."
                    )
        super()._put(name, spec)

    def check_shapes(self) -> None:
        for key, flag in self.leaves().items():
            if flag.shape[-1:] != (1,) or flag.ndim <= self.ndim or (len(key) == 1 and flag.ndim != self.ndim + 1):
                raise ValueError(
                    f"The flag {public_key(key)!r} must have its level's shape and a trailing 1 "
                    f"({[*self.shape, 1]} at the root), got {list(flag.shape)}."
                )


def complete_specs(
    observation: Composite,
    action: Composite,
    reward: Composite,
    group_map: Mapping[NestedKey, list[str]],
    done: DoneSpec,
) -> None:
    """Give every level all three flags in `done`, and each node one shape in all the specs, in place."""
    named_groups = {as_key(key): len(agents) for key, agents in group_map.items()}
    done.check_shapes()
    nodes = _agreed_nodes(observation, action, reward, done)
    _add_agent_axes(nodes, named_groups, observation.leaves() | action.leaves())
    acting = {*action.nodes(), *reward.nodes(), *done.nodes(), *named_groups}
    # A node that only holds a reward is no level: it could never end, and would keep its parent from ending.
    paid = {key[:-1] for key in reward.leaves() if key[-1] == "reward"}
    levels = {key[:-1] for key in done.leaves()} | (paid & action.nodes().keys())
    for node, shape in nodes.items():
        adds_axis = node and len(shape) > len(nodes[node[:-1]]) and _DATA_NODES.isdisjoint(node)
        if adds_axis and (node in acting or (*node, "observation") in observation):
            levels.add(node)
    for spec in (observation, action, reward, done):
        for node in list(spec.nodes())[1:]:
            _widen(spec[node], node, nodes[node])
    holders = {key[:depth] for key in levels for depth in range(len(key) + 1)} | {()}
    for level in (node for node in nodes if node in holders):
        if level and level not in done:
            done[level] = Composite(shape=nodes[level])
        for name in FLAGS:
            flag = done.get((*level, name))
            if flag is None or (flag.implied and flag.shape[:-1] != nodes[level]):
                flag = Binary((*nodes[level], 1))
                flag.implied = True
                done[(*level, name)] = flag
    for key, flag in done.leaves().items():
        if flag.shape[:-1] != nodes[key[:-1]]:
            raise ValueError(f"The flag {key!r} must have shape {[*nodes[key[:-1]], 1]}, got {list(flag.shape)}.")


def _agreed_nodes(observation: Composite, action: Composite, reward: Composite, done: Composite) -> Nodes:
    """Return each node's longest shape in any spec. The shapes of flags and rewards can reveal an agent axis too."""
    named = {"observation_spec": observation, "action_spec": action, "reward_spec": reward, "done_spec": done}
    claims = [(name, node, shape) for name, spec in named.items() for node, shape in spec.nodes().items()]
    order = {node: None for _, node, _ in claims}
    claims += [("done_spec", key[:-1], flag.shape[:-1]) for key, flag in done.leaves().items()]
    claims += [
        ("reward_spec", key[:-1], leaf.shape[:-1])
        for key, leaf in reward.leaves().items()
        if len(key) > 1 and key[-1] == "reward" and leaf.shape[-1:] == (1,) and leaf.ndim > reward[key[:-1]].ndim
    ]
    nodes: Nodes = {}
    sources: dict[Key, str] = {}
    for name, node, shape in sorted(claims, key=lambda claim: (len(claim[1]), -len(claim[2]))):
        if node not in nodes:
            nodes[node], sources[node] = max(shape, nodes.get(node[:-1], shape), key=len), name
        if nodes[node][: len(shape)] != shape:
            raise ValueError(
                f"{public_key(node)!r} has shape {list(nodes[node])} in {sources[node]} but {list(shape)} in {name}."
            )
    return {node: nodes[node] for node in order}


def _add_agent_axes(nodes: Nodes, named_groups: Mapping[Key, int], leaves: Mapping[Key, Leaf]) -> None:
    """Add the agent axis to each group in `group_map` that was declared by nested keys and whose leaves have it."""
    shapes = {
        group: torch.Size((*nodes[group], size))
        for group, size in named_groups.items()
        if group in nodes and len(nodes[group]) == len(nodes[group[:-1]])
    }
    for key, leaf in leaves.items():
        if (group := owner(key, shapes)) in shapes and leaf.shape[: len(shapes[group])] != shapes[group]:
            del shapes[group]
    for node, old in nodes.items():
        nodes[node] = max(old, shapes.get(owner((*node, ""), shapes), old), key=len)


def _widen(spec: Composite, node: Key, shape: torch.Size) -> None:
    for name, child in spec.items():
        if isinstance(child, Leaf) and child.shape[: len(shape)] != shape:
            raise ValueError(f"The shape of {(*node, name)!r}, {list(child.shape)}, must start with {list(shape)}.")
    spec.shape = shape
