"""One transform in an env's chain, and the rules that hold between it and the next."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl_envs.envs import completion
from marl_envs.envs.checks import checked_outputs
from marl_envs.envs.completion import Outcome
from marl_envs.envs.flat_specs import FlatSpecs, Table
from marl_envs.episodes import rules
from marl_envs.episodes.arrays import Flags, Masks, as_tensor, is_set, may_be_set
from marl_envs.leaves import CPU, Key, Leaves, cloned, flatten, nest, public_key, where
from marl_envs.private_api import write_count
from marl_envs.saving import State
from marl_envs.transfer import moved
from marl_envs.transforms.base import Transform
from marl_envs.transforms.context import Context
from marl_envs.transforms.scaling import RewardNorm, RewardScale
from marl_envs.transforms.teams import TeamReward

_HOOKS = {"action": ["on_action"], "step": ["on_step", "on_observation"], "reset": ["on_reset", "on_observation"]}


class Stage:
    """Runs one transform's hooks and then applies the episode rules, so that a chain equals nested `TransformedEnv`s.

    A user's hooks get a TensorDict of copies, and their results are checked and copied. The built-in transforms work on
    the flat leaves, which takes a tenth of the time.
    """

    def __init__(self, transform: Transform, context: Context, before: FlatSpecs, after: FlatSpecs) -> None:
        self.transform, self._context = transform, context
        transform._context = context
        kind = type(transform)
        self.flat = vars(kind).get("_flat", False)
        self._hooks = {
            event: [name for name in names if getattr(kind, name) is not getattr(Transform, name)]
            for event, names in _HOOKS.items()
        }
        self.acts = bool(self._hooks["action"])
        self._shown: Leaves = {}
        """This transform's last observations. In a partial reset, the envs that are not reset keep these."""
        self._given: Leaves = {}
        """The last step of an evaluation, as it reached this transform."""
        self.use_specs(before, after)

    def use_specs(self, before: FlatSpecs, after: FlatSpecs) -> None:
        """Take the specs of the data as it reaches this transform, and as it leaves."""
        self.specs, self._nodes = after, before.nodes | after.nodes
        self._new_rewards = [
            key
            for key, spec in after.rewards.items()
            if key not in before.rewards or before.rewards[key].shape != spec.shape
        ]
        self._outputs = [key for key in after.current if key not in after.no_flags]

    def action(self, leaves: Leaves) -> Leaves:
        return self._run("action", leaves)

    def step(self, given: Outcome, check: bool) -> Outcome:
        """Return a step's outcome after this transform."""
        if not self._hooks["step"]:
            return given
        specs, state = self.specs, given.state
        self._context.raised = {}
        if self._context.held:
            self._given = given.leaves
        leaves = self._run("step", given.leaves)
        if self.flat:
            outcome, raised = Outcome(leaves, state), self._context.raised
        else:
            leaves = self._checked(leaves, specs.observations | specs.rewards, check)
            self._drop_bonuses_of_the_ended(leaves, given)
            written = self._signals(leaves, given)
            flags = state.flags
            if state.any_flags:
                flags = rules.relabel(specs.levels, state.flags_before, flags, written)
            raised = self._raised(written, state.flags, flags)
            outcome = completion.publish(specs, state, leaves, written, flags, state.flags_before, state.any_flags)
        if raised:
            outcome = completion.add_ends(specs, outcome, raised)
        self._note(outcome.leaves, given.leaves)
        return outcome

    def reset(self, given: Outcome, masks: Masks, kept: Tensor | None, check: bool) -> Outcome:
        """Return a reset's outcome after this transform. `kept` (`[*B, 1]`) marks any envs with no mask set."""
        specs, state, tensors = self.specs, given.state, self.restart(masks)
        if not self._hooks["reset"]:
            return given
        leaves = self._run("reset", given.leaves, tensors)
        leaves = leaves if self.flat else self._checked(leaves, specs.observations, check)
        for key in self._outputs:
            if kept is not None and key in leaves and leaves[key] is not given.leaves.get(key):
                leaves[key] = where(kept, self._shown.get(key, leaves[key].new_zeros(())), leaves[key])
        outcome = Outcome(leaves, state)
        if not self.flat:
            written = self._signals(leaves, given)
            for key, flag in self._raised(written, state.flags, state.flags).items():
                if is_set(flag & masks[key[:-1]]):
                    raise RuntimeError(
                        f"{type(self.transform).__name__} set {public_key(key)!r} in a reset. An episode needs at "
                        "least one step: set flags in on_step."
                    )
            outcome = completion.publish(specs, state, leaves, written, state.flags, state.flags_before)
        self._note(outcome.leaves, given.leaves)
        return outcome

    def unnormalized_rewards(self, rewards: Leaves) -> Leaves:
        """Apply this transform to `rewards`, the values that they would have without any earlier `RewardNorm`."""
        transform = self.transform
        if self._given and isinstance(transform, RewardNorm):
            return {key: self._given[key] for key in transform._levels} | rewards
        if not rewards:
            return rewards
        if self._given and type(transform) in (RewardScale, TeamReward):  # These keep no state, so they can run twice.
            again = self._run("step", self._given | rewards)
            return {key: again[key] for key in self.specs.rewards}
        unknown = {key: self.specs.rewards[key].zero().float().fill_(torch.nan) for key in self._new_rewards}
        return {key: reward for key, reward in rewards.items() if key in self.specs.rewards} | unknown

    def restart(self, masks: Masks) -> dict[Key, Tensor]:
        tensors = {key: as_tensor(mask, self.specs.device) for key, mask in masks.items()}
        self.transform.restart(tensors)
        return tensors

    def carry(self, between_steps: bool) -> dict[tuple[str, Any], Tensor]:
        """Return the tensors that a traced step carries for this stage: its last observations and its host tensors."""
        shown = {} if between_steps and self._hooks["step"] else self._shown
        on_host = {("host", name): getattr(self.transform, name) for name in self.transform._on_host}
        return {("device", key): value for key, value in shown.items()} | on_host

    def resume(self, carry: dict[tuple[str, Any], Tensor]) -> None:
        self._shown = {key: value for (place, key), value in carry.items() if place == "device"}
        for name in self.transform._on_host:
            setattr(self.transform, name, carry["host", name])

    def state_dict(self) -> State:
        return {"own": self.transform.state_dict(), "shown": self._shown}

    def load_state_dict(self, state: State) -> None:
        self.transform.load_state_dict(state["own"])
        self._shown = moved(state["shown"], self.specs.device)

    def _run(self, event: str, given: Leaves, masks: dict[Key, Tensor] | None = None) -> Leaves:
        copies = dict(given) if self.flat else cloned(given)
        data: Any = copies if self.flat else nest(copies, self._nodes, self.specs.device)
        # Writes are counted only on a GPU. On the CPU, NumPy's writes escape the count, and reading flags is cheap.
        watched = () if self.flat or self.specs.device == CPU else self.specs.signals
        writes = {key: write_count(copies[key]) for key in watched if key in copies}
        for name in self._hooks[event]:
            result = getattr(self.transform, name)(data, *([masks] if name == "on_reset" else []))
            if result is not None:
                if not isinstance(result, TensorDictBase):
                    raise TypeError(
                        f"{type(self.transform).__name__}.{name} must edit its TensorDict or return one, "
                        f"got {type(result).__name__}."
                    )
                data = result
        if self.flat:
            return data
        leaves = flatten(data)
        # Reading a flag from a GPU needs a sync, so the flags that the hooks did not change are passed on unread.
        untouched = {
            key: given[key]
            for key in writes
            if leaves.get(key) is copies[key] and write_count(copies[key]) == writes[key]
        }
        return cloned({key: value for key, value in leaves.items() if key not in untouched}) | untouched

    def _signals(self, leaves: Leaves, given: Outcome) -> Flags:
        """Return the flags and the groups' masks as the hooks left them."""
        known = given.state.flags | given.state.acting
        kept = {key: known[key] for key in known if key in leaves and leaves[key] is given.leaves[key]}
        changed = {key: leaves[key] for key in known if key in leaves and key not in kept}
        return kept | completion.read_signals(self.specs, given.state, changed)

    def _checked(self, leaves: Leaves, required: Table, check: bool) -> Leaves:
        try:
            return checked_outputs(self.specs, leaves, required, type(self.transform).__name__, check)
        except (KeyError, TypeError, ValueError) as error:
            error.add_note("A transform that adds, drops or reshapes a key says so by editing the specs in its setup.")
            raise

    def _drop_bonuses_of_the_ended(self, leaves: Leaves, given: Outcome) -> None:
        """Zero the reward that a transform gave to an entry that had already ended, unless the game rewarded it too."""
        for key in self.specs.rewards:
            ended = given.state.flags_before[self.specs.levels[self.specs.level_of[key]].done]
            if may_be_set(ended):
                unpaid = as_tensor(ended, self.specs.device)
                if key in given.leaves:
                    unpaid &= (given.leaves[key] == 0).reshape(*ended.shape[:-1], -1).all(-1, keepdim=True)
                leaves[key] = where(unpaid, leaves[key].new_zeros(()), leaves[key])

    def _raised(self, written: Flags, given: Flags, relabelled: Flags) -> Flags:
        """Return the ends that the transform added to the `given` flags, beyond those that it `relabelled`."""
        raised: Flags = {}
        for level in self.specs.levels.values():
            new = {key: written[key] & ~(given[key] | relabelled[key]) for key in level.flags if key in written}
            if (done := new.pop(level.done, None)) is not None:
                # A lone `done` means terminated, whichever flags the env itself declares.
                lone = done & ~new[level.truncated] if level.truncated in new else done
                new[level.terminated] = new[level.terminated] | lone if level.terminated in new else lone
            raised |= {key: flag for key, flag in new.items() if may_be_set(flag)}
        return raised

    def _note(self, leaves: Leaves, given: Leaves) -> None:
        self._shown = {key: leaves[key] for key in self._outputs if not self.flat or leaves[key] is not given.get(key)}
