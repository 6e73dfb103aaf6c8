"""From one step's result to the next step's input."""

from collections.abc import Mapping

import numpy as np
from tensordict import TensorDict, TensorDictBase

from marl_envs.envs.layout import Layout
from marl_envs.episodes.masks import Masks
from marl_envs.leaves import (
    Key,
    Leaves,
    Nodes,
    cloned,
    flatten,
    nest,
    owner,
    public_key,
    split_next,
    to_device,
    where,
    with_next,
)


def step_mdp(tensordict: TensorDictBase) -> TensorDict:
    """Return the next step's input: a copy of a transition with `"next"` moved to the root, less actions and rewards.

    >>> import torch
    >>> step = TensorDict({"observation": 0, "action": 1, "next": {"observation": 5, "reward": torch.ones(1)}})
    >>> step_mdp(step).to_dict()
    {'observation': tensor(5)}
    """
    nodes: Nodes = {(): tensordict.batch_size}
    now, after = split_next(flatten(tensordict, nodes))
    if not after:
        raise KeyError("step_mdp needs a transition, with results under 'next': pass what step() returned.")
    for node, size in list(nodes.items()):
        if node[:1] == ("next",):
            nodes[node[1:]] = max(size, nodes.get(node[1:], size), key=len)
    leaves = {key: value for key, value in now.items() if "action" not in key} | after
    kept = {key: value for key, value in leaves.items() if key[-1] != "_reset" and not _is_reward(key)}
    return nest(cloned(kept), nodes, tensordict.device)


def forget(layout: Layout, memory: Leaves, masks: Masks) -> Leaves:
    """Return `memory` with zeros under the mask of each key's level."""
    kept = dict(memory)
    for key, value in memory.items():
        mask = masks[owner(key, layout.levels)]
        if np.count_nonzero(mask):
            kept[key] = where(to_device(mask, value.device), value.new_zeros(()), value)
    return kept


def starting(layout: Layout, flags: Mapping[Key, np.ndarray]) -> Masks:
    """Return the masks of the entries that are at their first observation, whether by a reset or by the game's will."""
    return {key: flags[level.is_init] for key, level in layout.levels.items()}


def require_fit(key: Key, value: object, nodes: Nodes) -> None:
    """Refuse a key from outside the env whose value does not have the batch size of the node that it is under."""
    shape, node = getattr(value, "shape", None), owner(key, nodes)
    if not hasattr(value, "stride") or shape is None:
        raise TypeError(f"{public_key(key)!r} must be a tensor, got {type(value).__name__}.")
    if shape[: len(nodes[node])] != nodes[node]:
        raise ValueError(f"The shape of {public_key(key)!r} must start with {list(nodes[node])}, got {list(shape)}.")


def fitted_nodes(given: Nodes, layout: Layout) -> Nodes:
    """Return the env's nodes, and those of a caller's that add an axis. The others take their parent's batch size."""
    nodes = with_next(layout.nodes)
    return {key: size for key, size in given.items() if len(size) > len(nodes[owner(key, nodes)])} | layout.nodes


def _is_reward(key: Key) -> bool:
    return "reward" in key and {"info", "observation", "state"}.isdisjoint(key)
