"""From one step's result to the next step's input."""

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.episodes.arrays import Masks, as_tensor, may_be_set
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
    where,
)
from marl_envs.objects.snapshot import equal


def step_mdp(tensordict: TensorDictBase) -> TensorDict:
    """Return the next step's input: a copy of a transition with `"next"` moved to the root, less actions and rewards.

    Actions and rewards are recognised by name: they are the keys at or under `"action"` and `"reward"`.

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


def forget(specs: FlatSpecs, memory: Leaves, masks: Masks) -> Leaves:
    """Return `memory` with zeros under the mask of each key's level."""
    kept = dict(memory)
    for key, value in memory.items():
        mask = masks[owner(key, specs.levels)]
        if may_be_set(mask):
            kept[key] = where(as_tensor(mask, value.device), value.new_zeros(()), value)
    return kept


def require_fit(key: Key, value: object, nodes: Nodes) -> None:
    """Raise unless a key that the env does not declare is a tensor with the batch size of its parent node."""
    shape, node = getattr(value, "shape", None), owner(key, nodes)
    if not hasattr(value, "stride") or shape is None:
        raise TypeError(f"{public_key(key)!r} must be a tensor, got {type(value).__name__}.")
    if shape[: len(nodes[node])] != nodes[node]:
        raise ValueError(f"The shape of {public_key(key)!r} must start with {list(nodes[node])}, got {list(shape)}.")


def fitted_nodes(given: Nodes, specs: FlatSpecs) -> Nodes:
    """Return the batch sizes of the env's nodes, and of those nodes in `given` that add an axis to their parent's.

    A node under "next" is listed without that prefix. A node that is not listed has its parent's batch size.
    """
    nodes = dict(specs.nodes)
    for key, size in given.items():
        node = key[1:] if key[:1] == ("next",) else key
        if node not in nodes and len(size) > len(nodes[owner(node, nodes)]):
            nodes[node] = size
    return nodes


def same_value(first: Tensor, second: Tensor) -> bool:
    """Compare two leaves, on any devices, with NaN equal to itself."""
    return equal(first, second.to(first.device))


def _is_reward(key: Key) -> bool:
    return "reward" in key and {"info", "observation", "state"}.isdisjoint(key)
