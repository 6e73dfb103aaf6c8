"""Finding the keys that a transform works on."""

from collections.abc import Iterable

from marl_envs.leaves import Key, NestedKey, as_key, owner, public_key
from marl_envs.specs import EnvSpecs, Leaf

Keys = str | Iterable[NestedKey] | None


def observed(specs: EnvSpecs, names: tuple[str, ...] = ("observation",)) -> dict[Key, Leaf]:
    """Return the specs of the tensors at or under any level's `names`."""
    levels = specs.levels
    leaves = specs.observation_spec.leaves()
    return {key: spec for key, spec in leaves.items() if key[len(owner(key, levels))] in names}


def listed(keys: Keys) -> list[NestedKey] | None:
    """Read a `keys` argument. A bare tuple is one nested key, as everywhere in tensordict."""
    if keys is None:
        return None
    return [public_key(as_key(key)) for key in ([keys] if isinstance(keys, str | tuple) else keys)]


def chosen(
    specs: EnvSpecs, keys: list[NestedKey] | None, usual: dict[Key, Leaf], allowed: dict[Key, Leaf], user: object
) -> dict[Key, Leaf]:
    """Return the specs that `keys` select: `usual` ones under a level's key, and `allowed` ones under any other."""
    found: dict[Key, Leaf] = {}
    levels = specs.levels
    for prefix in [()] if keys is None else map(as_key, keys):
        among = usual if prefix in levels else allowed
        below = {key: spec for key, spec in among.items() if key[: len(prefix)] == prefix}
        if not below:
            found = {}
            break
        found |= below
    if not found:
        place = "in this env" if keys is None else f"under one of {keys}"
        options = f"Name some of {[*map(public_key, allowed)]} in `keys`." if allowed else "Leave it out."
        raise ValueError(f"{type(user).__name__} finds nothing that it can use {place}. {options}")
    return found


def without_masks(specs: EnvSpecs) -> dict[Key, Leaf]:
    """Return all of `observation_spec` but `mask` and `action_mask`, whose form the core relies on."""
    masks = observed(specs, ("mask", "action_mask"))
    return {key: spec for key, spec in specs.observation_spec.leaves().items() if key not in masks}


def declare(specs: EnvSpecs, key: Key, spec: Leaf, user: object) -> None:
    """Add a new key to `observation_spec`."""
    if key in specs.observation_spec:
        raise ValueError(f"{user} would overwrite {public_key(key)!r}, which the env already gives.")
    specs.observation_spec[key] = spec
