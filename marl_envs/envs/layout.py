"""An env's specs as flat tables, worked out once so that a step need not walk them."""

import warnings

import torch

from marl_envs.episodes.ends import no_flags
from marl_envs.episodes.levels import find_levels
from marl_envs.leaves import Key, Leaves, Nodes, owner, public_key
from marl_envs.specs import Binary, EnvSpecs, Leaf

Table = dict[Key, Leaf]
LOST: Key = ("lost",)
"""Marks a step that was lost with its worker."""


class Layout:
    """Which leaves go into and come out of an env, and the level that each belongs to."""

    def __init__(self, specs: EnvSpecs) -> None:
        self.specs = specs
        self.batch_size, self.device = specs.batch_size, specs.device
        self.levels = find_levels(specs.done_spec, specs.respawn)
        self.root = self.levels[()]
        self.no_flags = no_flags(self.levels)
        self.masks = {group: (*group, "mask") for group in specs.groups}

        reset_spec, input_spec = specs.reset_spec, specs.input_spec
        self.actions: Table = specs.action_spec.leaves()
        self.inputs: Table = input_spec.leaves()
        self.observations: Table = specs.observation_spec.leaves()
        self.rewards: Table = specs.reward_spec.leaves()
        self.current: Table = reset_spec.leaves()
        """All that a reset returns."""
        self.results: Table = self.current | self.rewards
        """All that a step returns."""
        self.declared_flags: Table = {
            key: spec for key, spec in specs.done_spec.leaves().items() if key[-1] in self.levels[key[:-1]].declared
        }
        self.step_outputs: Table = self.observations | self.rewards | self.declared_flags
        """What a `_step` hook must return."""
        self.nodes: Nodes = input_spec.nodes() | specs.reward_spec.nodes() | reset_spec.nodes() | specs.levels
        for node, size in self.nodes.items():
            self.nodes[node] = max(size, self.nodes[node[:-1]], key=len)
        self.level_of = {key: owner(key, self.levels) for key in self.inputs | self.results}
        self.action_masks = {key: mask for key in self.actions if (mask := _action_mask_key(key)) in self.observations}
        self._refuse_clashes()
        self._warn_of_unused_masks()

    def zeros(self, table: Table) -> Leaves:
        return {key: spec.zero() for key, spec in table.items()}

    @property
    def transition_nbytes(self) -> int:
        specs = (*self.current.values(), *self.inputs.values(), *self.results.values())
        return sum(spec.shape.numel() * spec.dtype.itemsize for spec in specs)

    def passed_on(self, given: Leaves) -> Leaves:
        """Return what a runner or wrapper hands to the envs inside it: not its own outputs, unless they are inputs."""
        return {key: value for key, value in given.items() if key in self.inputs or key not in self.results}

    def carried_inputs(self, inputs: Leaves, results: Leaves) -> Leaves:
        """Return the inputs other than actions that go from a step into the reset after it."""
        return {key: results.get(key, inputs[key]) for key in self.inputs if key not in self.actions}

    def outline(self) -> dict[str, str]:
        """Describe each leaf's shape and dtype: what must never change in a run."""
        return {
            f"spec of {public_key(key)!r}": f"{list(spec.shape)} {spec.dtype}"
            for key, spec in (self.inputs | self.results).items()
        }

    def _refuse_clashes(self) -> None:
        for key in self.inputs | self.results:
            if key[0] in ("next", "collector") or key[-1] == "_reset":
                raise ValueError(f"A spec uses the key {public_key(key)!r}, which the data layout needs. Rename it.")
        for key, spec in self.observations.items():
            if key in self.no_flags or key in self.rewards or key in self.actions:
                raise ValueError(f"observation_spec has {public_key(key)!r}, which is also a flag, reward or action.")
            if key in self.masks.values() and (spec.shape, spec.dtype) != (self.current[key].shape, torch.bool):
                raise ValueError(f"{key!r} must be {Binary(self.current[key].shape)}, got {spec}.")
        for key, spec in self.rewards.items():
            if spec.ndim < len(shape := self.levels[self.level_of[key]].shape):
                raise ValueError(
                    f"The reward {public_key(key)!r} must have shape {list(shape)}, got {list(spec.shape)}. "
                    "Without the trailing 1 it would broadcast against the flags."
                )

    def _warn_of_unused_masks(self) -> None:
        used = self.action_masks.values()
        for key in self.observations:
            level = self.level_of[key]
            actions = [public_key(action) for action in self.actions if self.level_of[action] == level]
            if key[len(level)] == "action_mask" and key not in used and actions:
                warnings.warn(
                    f"{public_key(key)!r} is the mask of none of the actions {actions}, so random play ignores it. "
                    "A mask has its action's key, with 'action_mask' for 'action'.",
                    stacklevel=1,
                )


def _action_mask_key(action: Key) -> Key:
    return tuple("action_mask" if name == "action" else name for name in action)
