"""The stepper that runs a chain of transforms around an inner env."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from marl_envs.envs import completion
from marl_envs.envs.completion import Outcome
from marl_envs.envs.flat_specs import LOST, FlatSpecs
from marl_envs.envs.run_state import RunState
from marl_envs.envs.stepper import Carry, Stepper, saved_copies, saved_size
from marl_envs.envs.wrapper_stepper import WrapperStepper
from marl_envs.episodes import rules
from marl_envs.episodes.arrays import Flags, Masks, as_tensor, may_be_set, surely_full
from marl_envs.episodes.state import EpisodeState, new_version
from marl_envs.leaves import Leaves, public_key, to_host
from marl_envs.moments import Shares, Statistics, joined
from marl_envs.saving import State
from marl_envs.specs import EnvSpecs
from marl_envs.transforms.base import Transform
from marl_envs.transforms.context import Context
from marl_envs.transforms.presence import AgentPresence
from marl_envs.transforms.scaling import RewardNorm, RunningNorm
from marl_envs.transforms.stage import Stage

_SPECS = ("observation_spec", "action_spec", "reward_spec", "extra_input_spec")
_PRESENCE = ("present", "begun")  # The masks that last from one step to the next.


class TransformStepper(WrapperStepper):
    """Passes each step through the stages.

    Args:
        chain: the specs as they reach each transform, and as they leave the last.
    """

    def __init__(
        self,
        env: Any,
        run: RunState,
        specs: EnvSpecs,
        inner: Stepper,
        transforms: Sequence[Transform],
        chain: Sequence[EnvSpecs],
    ) -> None:
        super().__init__(env, run, specs, inner)
        if changed := self.specs.levels.keys() ^ inner.specs.levels.keys():
            raise ValueError(
                f"A transform cannot add or remove a level, as one did with {[*map(public_key, changed)]}."
            )
        self._chain = list(chain)
        flat = self._flat_chain()
        self._entry = flat[0]
        self._adds_flags = self.specs.no_flags.keys() != inner.specs.no_flags.keys()
        self.context = Context(AgentPresence(self._entry), env.rng, self.pending)
        self.stages = [
            Stage(each, self.context, *pair) for each, *pair in zip(transforms, flat, flat[1:], strict=False)
        ]
        self._acting = [stage for stage in reversed(self.stages) if stage.acts]
        self._all_flat = all(stage.flat for stage in self.stages)
        self.looks_ahead = all(stage.flat for stage in self._acting)  # A user's `on_action` may have state.
        self._same_actions = self.looks_ahead and specs.action_spec == inner.specs.tree.action_spec
        norms = [each for each in transforms if isinstance(each, RunningNorm)]
        self.traits = self.traits._replace(
            has_statistics=self.traits.has_statistics or bool(norms),
            normalizes_rewards=self.traits.normalizes_rewards or any(isinstance(each, RewardNorm) for each in norms),
        )

    def _must_check_actions(self) -> bool:
        """Say whether this env must check the actions itself, because the inner env's check could disagree."""
        if super()._must_check_actions() or not self._same_actions:
            return True
        mine, theirs = self.state, self.inner.state
        if self._all_flat:  # The bundled transforms never change who acts.
            return False
        others = theirs.flags | theirs.acting
        return any(may_be_set(own ^ others[key]) for key, own in (mine.flags | mine.acting).items() if key in others)

    def _inward(self, inputs: Leaves) -> Leaves:
        if not self._acting:
            return inputs
        leaves = self.state.current | inputs
        for stage in self._acting:
            leaves = stage.action(leaves)
        return {key: leaves[key] for key in self.inner.specs.inputs if key in leaves}

    def _after_step(self, results: Leaves) -> Outcome:
        specs, inner, check = self.specs, self.inner.state, self.env.run_type_checks
        comebacks = completion.comebacks(specs, inner, inner.flags) if inner.any_flags else None
        outcome = Outcome(results, inner)
        before = completion.opening_flags(specs, self.state, comebacks)
        if self._adds_flags or (before is not None and self._differs(before, inner.flags_before)):
            outcome = self._with_own_ends(outcome, before or specs.no_flags)
        self.context.presence.step(self.state.acting, outcome.leaves, outcome.state, comebacks)
        if self.traits.can_lose_steps and LOST in results:
            self.context.presence.discount(to_host(results[LOST]))
        for stage in self.stages:
            if comebacks is not None:
                stage.restart(comebacks)
            outcome = stage.step(outcome, check)
        return self._own(outcome, self.state)

    def _after_reset(self, current: Leaves, masks: Masks) -> Outcome:
        levels, inner, check = self.specs.levels, self.inner.state, self.env.run_type_checks
        outcome = Outcome(current, inner)
        flags = rules.restart(levels, self.state.flags, masks)
        if self._adds_flags or self._differs(flags, inner.flags):
            outcome = self._with_own_ends(outcome, flags)
        self.context.presence.reset(masks, outcome.leaves, outcome.state)
        touched = rules.touched_envs(levels, masks)
        kept = None if surely_full(touched) else as_tensor(~touched, self.specs.device)
        for stage in self.stages:
            outcome = stage.reset(outcome, masks, kept, check)
        return self._own(outcome, completion.after_starting(self.state, masks))

    def _own(self, outcome: Outcome, last: EpisodeState) -> Outcome:
        leaves, (_, flags, before, acting, any_flags, _, _) = outcome
        current = {key: leaves[key] for key in self.specs.current}
        return Outcome(leaves, EpisodeState(current, flags, before, acting, any_flags, last.unstarted, new_version()))

    def _differs(self, mine: Flags, theirs: Flags) -> bool:
        """Say whether transforms have set ends, or causes, that the inner env does not know."""
        ends = (flag for level in self.specs.levels.values() for flag in (level.terminated, level.truncated))
        return any(may_be_set(mine[flag] ^ theirs[flag]) for flag in ends)

    def _with_own_ends(self, given: Outcome, mine: Flags) -> Outcome:
        """Add to the inner env's outcome the `terminated` and `truncated` flags that transforms set on earlier steps.

        In a step, `mine` holds this env's flags from before that step. In a reset, it holds those from after it.
        """
        entry, (leaves, state) = self._entry, given
        flags = rules.keep_earlier_ends(entry.levels, mine, state.flags)
        return completion.add_ends(entry, Outcome(leaves, state._replace(flags=flags, flags_before=mine)), {})

    # Tracing.

    def carry(self) -> Carry:
        carry = super().carry()
        for name in _PRESENCE:
            for key, mask in getattr(self.context.presence, name).items():
                carry["host", name, key] = mask if isinstance(mask, Tensor) else torch.from_numpy(mask)
        for index, stage in enumerate(self.stages):
            carry |= {(place, index, key): each for (place, key), each in stage.carry(self.state.on_host).items()}
        return carry

    @contextlib.contextmanager
    def traced(self, carry: Carry) -> Iterator[None]:
        presence, kept = self.context.presence, [stage.carry(between_steps=False) for stage in self.stages]
        self.context.presence = presence.copy()
        try:
            with super().traced(carry):
                self._take(carry, lambda mask: mask)
                yield
        finally:
            self.context.presence = presence
            for stage, own in zip(self.stages, kept, strict=True):
                stage.resume(own)

    def resume(self, carry: Carry, steps: int) -> None:
        super().resume(carry, steps)
        self._take(carry, to_host)

    def _take(self, carry: Carry, as_flags: Callable[[Tensor], Any]) -> None:
        for name in _PRESENCE:
            setattr(self.context.presence, name, {key: as_flags(carry["host", name, key]) for key in self.specs.levels})
        for index, stage in enumerate(self.stages):
            stage.resume({(place, key): each for (place, owner, key), each in carry.items() if owner == index})

    # Specs.

    def _flat_chain(self) -> list[FlatSpecs]:
        """Return the specs before and after each stage. All get the outermost done spec, so that they share flags."""
        return [FlatSpecs(replace(each, done_spec=self.specs.tree.done_spec)) for each in self._chain]

    def _outward_specs(self, inner: EnvSpecs) -> EnvSpecs:
        """Pass each changed spec along the chain, as far as the transforms leave that leaf alone."""
        chain = [inner]
        for before, after in zip(self._chain, self._chain[1:], strict=False):
            chain.append(_with_changes(after, before, chain[-1]))
        outer = _with_changes(self.specs.tree, self._chain[-1], chain[-1])
        self._chain = chain
        self._same_actions &= outer.action_spec == inner.action_spec
        flat = self._flat_chain()
        self._entry = flat[0]
        for stage, *pair in zip(self.stages, flat, flat[1:], strict=False):
            stage.use_specs(*pair)
        return outer

    # Statistics and saving.

    def hold_statistics(self, held: bool) -> None:
        super().hold_statistics(held)
        self.context.held = held

    def unnormalized_rewards(self) -> Leaves:
        rewards = super().unnormalized_rewards()
        for stage in self.stages:
            rewards = stage.unnormalized_rewards(rewards)
        return rewards

    def statistics(self) -> Shares:
        own = {(*name, key): [share] for name, norm in self._norms() for key, share in norm.shares().items()}
        return joined([self.inner.statistics(), own])

    def set_statistics(self, statistics: Statistics, everywhere: bool = False) -> None:
        if self.inner.traits.has_statistics:
            self.inner.set_statistics(statistics, everywhere)
        for name, norm in self._norms():
            if everywhere or not (norm.frozen or norm.per_env):
                norm.take_shared({key: moments for (*own, key), moments in statistics.items() if tuple(own) == name})

    def _norms(self) -> Iterator[tuple[tuple[str, int], RunningNorm]]:
        """Yield each transform with running statistics, under a name that is the same in every copy of the env."""
        counts: Counter[str] = Counter()
        for layer in reversed(self.layers()):
            for stage in layer.stages if isinstance(layer, TransformStepper) else ():
                kind = type(stage.transform).__name__
                counts[kind] += 1
                if layer is self and isinstance(stage.transform, RunningNorm):
                    yield (kind, counts[kind]), stage.transform

    def save_inner(self) -> State:
        stages = [stage.state_dict() for stage in self.stages]
        return super().save_inner() | {"scene": self.context.presence.state_dict(), "transforms": stages}

    def load_inner(self, saved: State) -> None:
        super().load_inner(saved)
        self.context.presence.load_state_dict(saved["scene"])
        for stage, own in zip(self.stages, saved["transforms"], strict=True):
            stage.load_state_dict(own)

    def save_settings(self) -> State:
        stages = [{"own": _state_if_any(stage.transform)} for stage in self.stages]
        return super().save_settings() | {"own": {"base": self.inner.save_settings(), "transforms": stages}}

    def load_settings(self, saved: list[State]) -> None:
        saved = saved_copies(saved)
        if len(saved[0]["own"].get("transforms", ())) != len(self.stages):
            raise ValueError("This state was saved from an env whose transforms were nested in another way.")
        super().load_settings(saved)
        self.inner.load_settings([each["own"]["base"] for each in saved])
        for index, stage in enumerate(self.stages):
            if states := [own for each in saved if (own := each["own"]["transforms"][index]["own"]) is not None]:
                stage.transform._load_settings(states, saved_size(saved[0]))


def _state_if_any(transform: Transform) -> State | None:
    try:
        return transform.state_dict()
    except NotImplementedError:
        return None


def _with_changes(outer: EnvSpecs, old: EnvSpecs, new: EnvSpecs) -> EnvSpecs:
    """Return `outer`, which was made from `old`, with those changes from `old` to `new` that pass straight through."""
    changed = outer.clone()
    for name in _SPECS:
        mine, before = getattr(outer, name), getattr(old, name)
        for key, spec in getattr(new, name).leaves().items():
            info = (*new.level_of(key), "info")
            dropped = key not in before and info in before and info not in mine
            if before.get(key) == mine.get(key) and not dropped:
                getattr(changed, name)[key] = spec
    return changed
