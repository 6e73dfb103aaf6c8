"""An env's specs as flat tables, worked out once so that a step need not walk them."""

import itertools

import numpy as np
import torch

from marl_envs.envs.clear_flags import ClearFlags
from marl_envs.episodes.levels import find_levels, no_flags
from marl_envs.leaves import Form, Key, Leaves, Nodes, forms_of, owner, public_key
from marl_envs.specs import Binary, Categorical, EnvSpecs, Leaf, MultiCategorical, OneHot

Table = dict[Key, Leaf]
LOST: Key = ("lost",)
"""Marks a step that was lost with its worker."""


class FlatSpecs:
    """The leaves that go into and come out of an env, by full key, and the level that each belongs to."""

    def __init__(self, tree: EnvSpecs) -> None:
        self.tree = tree
        """The same specs, nested. Nothing may change them."""
        self.batch_size, self.device = tree.batch_size, tree.device
        self.levels = find_levels(tree.done_spec, tree.respawn)
        self.root = self.levels[()]
        self.no_flags = no_flags(self.levels)
        self.clear_flags = ClearFlags(self.no_flags)
        self.masks = {group: (*group, "mask") for group in tree.groups}
        self.all_acting = {key: np.ones(self.levels[group].shape[:-1], bool) for group, key in self.masks.items()}
        self.signals = [*self.no_flags, *self.all_acting]
        """The keys of the flags and the groups' masks: all that the episode rules read."""

        reset_spec, self.input_spec = tree.reset_spec, tree.input_spec
        self.actions: Table = tree.action_spec.leaves()
        self.inputs: Table = self.input_spec.leaves()
        self.observations: Table = tree.observation_spec.leaves()
        self.rewards: Table = tree.reward_spec.leaves()
        self.current: Table = reset_spec.leaves()
        """All that a reset returns."""
        self.results: Table = self.current | self.rewards
        """All that a step returns."""
        self.declared_flags: Table = {
            key: spec for key, spec in tree.done_spec.leaves().items() if key[-1] in self.levels[key[:-1]].declared
        }
        self.step_outputs: Table = self.observations | self.rewards | self.declared_flags
        """What a `_step` hook must return."""
        self.nodes: Nodes = self.input_spec.nodes() | tree.reward_spec.nodes() | reset_spec.nodes() | tree.levels
        for node, size in self.nodes.items():
            self.nodes[node] = max(size, self.nodes[node[:-1]], key=len)
        self.level_of = {key: owner(key, self.levels) for key in self.inputs | self.results}
        self.action_masks = {key: mask for key in self.actions if (mask := _action_mask_key(key)) in self.observations}
        """The key of the mask of each action that has one."""
        self.choices = {
            mask: spans
            for key, mask in self.action_masks.items()
            if (spans := _choices(self.actions[key], self.observations[mask]))
        }
        """For each discrete action's mask, the slices of its last axis that must each contain a legal choice."""
        self.info: Table = {key: spec for key, spec in self.observations.items() if self.name_of(key) == "info"}
        self.never_nan = [
            key
            for key, spec in (self.observations | self.rewards).items()
            if spec.dtype.is_floating_point and spec.shape.numel() and key not in self.info
        ]
        self._refuse_clashes()

    def name_of(self, key: Key) -> str:
        """Return what `key` is at its level, such as "observation" for any part of a dict observation."""
        return key[len(self.level_of[key])]

    @property
    def transition_forms(self) -> dict[Key, Form]:
        """The leaves of a transition, with the results under "next"."""
        return forms_of(self.current | self.inputs | {("next", *key): spec for key, spec in self.results.items()})

    @property
    def transition_nbytes(self) -> int:
        return sum(shape.numel() * dtype.itemsize for shape, dtype in self.transition_forms.values())

    def passed_on(self, given: Leaves) -> Leaves:
        """Return the keys that a runner or wrapper passes to the envs inside it: all but its own outputs."""
        return {key: value for key, value in given.items() if key in self.inputs or key not in self.results}

    def carried_inputs(self, inputs: Leaves, results: Leaves) -> Leaves:
        """Return the inputs other than actions that go from a step into the reset after it."""
        return {key: results.get(key, inputs[key]) for key in self.inputs if key not in self.actions}

    def outline(self) -> dict[str, str]:
        """Describe the shape and dtype of each leaf but info: what must never change in a run."""
        return {
            f"spec of {public_key(key)!r}": f"{list(spec.shape)} {spec.dtype}"
            for key, spec in (self.inputs | self.results).items()
            if key not in self.info
        }

    def refuse_stray_action_masks(self) -> None:
        """Refuse an `action_mask` that fits no action, as random play would then take illegal ones."""
        advice = "To keep it as a plain observation, give it another name."
        used, acting = set(self.action_masks.values()), {self.level_of[key] for key in self.actions}
        for key in self.observations:
            if self.name_of(key) == "action_mask" and key not in used and self.level_of[key] in acting:
                raise ValueError(
                    f"{public_key(key)!r} is the mask of none of the actions {[*map(public_key, self.actions)]}. "
                    f"A mask has its action's key, with 'action_mask' for 'action'. {advice}"
                )
        for key, mask in self.action_masks.items():
            try:
                self.actions[key].rand_legal(self.observations[mask].zero(), generator=torch.Generator(self.device))
            except ValueError as error:
                raise ValueError(f"{public_key(mask)!r} does not fit its action. {error} {advice}") from None

    def _refuse_clashes(self) -> None:
        for key in self.inputs | self.results:
            if key[0] in ("next", "collector") or key[-1] == "_reset":
                raise ValueError(f"A spec uses the key {public_key(key)!r}, which the data layout needs. Rename it.")
        for key, spec in self.observations.items():
            if key in self.no_flags or key in self.rewards or key in self.actions:
                raise ValueError(f"observation_spec has {public_key(key)!r}, which is also a flag, reward or action.")
            if key in self.all_acting and (spec.shape, spec.dtype) != (self.current[key].shape, torch.bool):
                raise ValueError(f"{key!r} must be {Binary(self.current[key].shape)}, got {spec}.")
        for key, spec in self.rewards.items():
            if spec.ndim < len(shape := self.levels[self.level_of[key]].shape):
                raise ValueError(
                    f"The reward {public_key(key)!r} must have shape {list(shape)}, got {list(spec.shape)}. "
                    "Without the trailing 1 it would broadcast against the flags."
                )


def zeros(table: Table) -> Leaves:
    return {key: spec.zero() for key, spec in table.items()}


def _choices(action: Leaf, mask: Leaf) -> list[slice]:
    if isinstance(action, MultiCategorical) and action.shape.numel() and mask.ndim <= action.ndim + 1:
        ends = itertools.accumulate(action.nvec[(0,) * (mask.ndim - 1)].flatten().tolist(), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(ends)]
    return [slice(None)] if isinstance(action, Categorical | OneHot) else []


def _action_mask_key(action: Key) -> Key:
    return tuple("action_mask" if name == "action" else name for name in action)
