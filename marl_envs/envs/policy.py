"""What a policy is: one callable for the whole env, or a dict with one for each group."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch.nn import Module, ModuleDict

from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.leaves import Key, Leaves, Nodes, as_key, flatten, nest, owner, public_key

Act = Callable[[Any], Any]
"""Takes a TensorDict, and returns it or another with the actions. What it writes under "next" is its memory."""
Policy = Act | Mapping[Any, Act | None]
"""In a dict, each policy gets its own group's TensorDict, and None plays that group at random."""


def is_by_group(policy: object) -> bool:
    """Say whether `policy` is a dict of policies. A `ModuleDict` is one, unless it has a `forward`."""
    if callable(policy):
        return isinstance(policy, ModuleDict) and type(policy).forward is Module.forward
    return isinstance(policy, Mapping)


def by_group(policy: Policy | None) -> dict[Key, Act | None]:
    """Return the policies in `policy` by the full key of their group. A single policy has the root's key, `()`."""
    if not is_by_group(policy):
        return {(): cast("Act | None", policy)}
    return {as_key(group): each for group, each in cast("Mapping[Any, Act | None]", policy).items()}


def modules_of(policy: Policy | None) -> list[Module]:
    """Return the policies in `policy` that are modules."""
    return [each for each in by_group(policy).values() if isinstance(each, Module)]


def is_random(policy: Policy | None) -> bool:
    return policy is None or (is_by_group(policy) and all(each is None for each in by_group(policy).values()))


def require_callable(policy: Any) -> None:
    """Raise unless `policy` is a callable, None, or a flat dict of those."""
    for group, each in by_group(policy).items():
        if each is not None and (not callable(each) or is_by_group(each)):
            whose = f"The policy of {public_key(group)!r}" if group else "A policy"
            raise TypeError(
                f"{whose} must be callable, or None for random play; got {type(each).__name__}. "
                "For a policy for each group, give one flat dict {group: policy}."
            )
    if is_by_group(policy) and len(by_group(policy)) < len(policy):
        raise ValueError(f"The dict of policies names a group twice: {list(policy)}.")


def random_inputs_of(policy: Policy | None, specs: FlatSpecs) -> list[Key]:
    """Return the inputs that a dict of policies leaves to random play. Refuse one that does not fit the env."""
    require_callable(policy)
    if not is_by_group(policy):
        return []
    groups, known = by_group(policy), f"The env's groups are {[*map(public_key, specs.masks)]}"
    if unknown := [public_key(group) for group in groups if group not in specs.levels]:
        raise ValueError(f"The dict of policies has {unknown}, which is no group or team of the env. {known}.")
    if left_out := {specs.level_of[key]: None for key in specs.actions if owner(key, groups) not in groups}:
        raise ValueError(
            f"The dict of policies leaves out {[*map(public_key, left_out)]}. Give each a policy, or None for random "
            f"play. {known}, and () is the root."
        )
    acting = {specs.level_of[key] for key in specs.actions}
    for group in groups:
        if group and (outer := owner(group, groups)) in groups and outer not in acting:
            raise ValueError(f"The dict of policies has {public_key(group)!r} twice: also in {public_key(outer)!r}.")
    return [key for key in specs.inputs if groups.get(owner(key, groups), ...) is None]


def call_policy(policy: Policy, td: TensorDictBase) -> TensorDictBase:
    """Return the output of `policy` for `td`. For a dict of policies, it holds only the groups that have a policy."""
    if not is_by_group(policy):
        return _called(cast(Act, policy), td)
    written: Leaves = {}
    nodes: Nodes = {(): td.batch_size}
    for group, each in sorted(by_group(policy).items(), key=lambda item: len(item[0])):
        if each is not None:
            given, below = td.get(group) if group else td, Nodes()
            nodes[group] = nodes["next", *group] = given.batch_size
            leaves = flatten(_called(each, given, group), below)
            written |= {full_key(group, key): value for key, value in leaves.items()}
            nodes = {full_key(group, key): size for key, size in below.items()} | nodes
    return nest(written, nodes, None)


def declared_outputs(policy: Act, group: Key, specs: FlatSpecs, nodes: Nodes, device: torch.device) -> Leaves | None:
    """Return zeros for the policy's outputs other than actions, or None if its `spec` lacks any of its `out_keys`."""
    spec: Any = getattr(policy, "spec", None)
    out_keys = getattr(policy, "out_keys", None)
    if out_keys is None or not hasattr(spec, "items"):
        return None
    leaves = {full_key(group, as_key(key)): leaf for key, leaf in spec.items(True, True) if leaf is not None}
    # A policy's spec may omit the batch axes, or the agent axis too. Its action specs show which axes are missing.
    lacking = [
        own.shape[: max(own.ndim - len(leaves[key].shape), len(specs.batch_size))]
        for key, own in specs.actions.items()
        if key in leaves and leaves[key].shape != own.shape
    ]
    declared: Leaves = {}
    for key in map(as_key, out_keys):
        prefix = full_key(group, key)
        below = [full for full in leaves if full[: len(prefix)] == prefix]
        if not below and key != ("_",):
            return None
        for full in below:
            shape, node = tuple(leaves[full].shape), nodes[owner(full, nodes)]
            if lacking or shape[: len(node)] != node:
                shape = (*(lacking[0] if lacking and group else specs.batch_size), *shape)
            if full not in specs.inputs:
                declared[full] = torch.zeros(shape, dtype=leaves[full].dtype, device=device)
    return declared


def full_key(group: Key, key: Key) -> Key:
    """Return where a `key` of a group's own TensorDict is in the env's."""
    return ("next", *group, *key[1:]) if key[0] == "next" else (*group, *key)


def _called(policy: Act, td: TensorDictBase, group: Key = ()) -> TensorDictBase:
    out = policy(td)
    if not isinstance(out, TensorDictBase | None):
        whose = f"The policy of {public_key(group)!r}" if group else "A policy"
        raise TypeError(f"{whose} must return a TensorDict, got {type(out).__name__}.")
    return td if out is None else out
