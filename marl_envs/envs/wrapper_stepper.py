"""The stepper of an env that wraps another."""

from collections.abc import Mapping
from typing import Any

from marl_envs.envs.completion import Outcome
from marl_envs.envs.reserved import SAVING, refuse_overrides
from marl_envs.envs.run_state import Options, RunState, has_own
from marl_envs.envs.stepper import Call, Stepper
from marl_envs.episodes.arrays import Masks
from marl_envs.episodes.state import new_version
from marl_envs.leaves import Key, Leaves
from marl_envs.saving import State
from marl_envs.seeds import action_seed, copy_seed
from marl_envs.specs import EnvSpecs
from marl_envs.transfer import moved


class WrapperStepper(Stepper):
    """Steps the `inner` env, and shows its data as they are, on this env's device."""

    looks_ahead = True
    """Whether `_inward` has no side effect, so that it may also run before a step, to check the inputs."""

    def __init__(self, env: Any, run: RunState, specs: EnvSpecs, inner: Stepper) -> None:
        inner.use_batch()
        super().__init__(env, run, specs, inner.traits)
        self.inner, self._inner_specs = inner, inner.specs
        self.inner_version: int | None = None
        """The version of the inner state that this one follows from."""
        self.pending = inner.pending
        run.last_seed, run.static_seed = inner.run.last_seed, inner.run.static_seed
        if run.last_seed is not None:
            run.action_rng.manual_seed(action_seed(run.last_seed))
            self._seed_own_stream(run.last_seed)

    def validate(self, given: Leaves) -> Leaves:
        self.follow_specs()
        inputs = self._checked_inputs(given)
        super().check_inputs(inputs)  # The inner env checks its own inputs in `step`.
        return inputs

    def check_inputs(self, inputs: Leaves) -> None:
        super().check_inputs(inputs)
        if self.looks_ahead and self.inner.traits.has_input_check:
            self.inner.check_inputs(moved(self._inward(inputs), self.inner.compute_specs.device))

    def step(self, inputs: Leaves) -> Leaves:
        if self.inner.state.version != self.inner_version:
            raise RuntimeError(
                "The wrapped env was stepped or reset directly, behind its wrapper's back. Reset the wrapper."
            )
        # A refusal leaves the env usable, unlike an error in the step.
        return super().step(self.inner.validate(self._inward(inputs)))

    def random_inputs(self, current: Leaves) -> Leaves:
        self.follow_specs()
        return super().random_inputs(current)

    def follow_specs(self) -> None:
        self.inner.follow_specs()
        if self.inner.specs is not self._inner_specs:
            self._inner_specs = self.inner.specs
            self.set_specs(self._outward_specs(self.inner.specs.tree))

    def _step(self, inputs: Leaves) -> Outcome:
        return self._after_step(self._received(self.inner.step(inputs)))

    def _reset(self, masks: Masks, inputs: Leaves, options: Mapping[str, Any]) -> Outcome:
        current = self.inner.reset(masks, moved(self.specs.passed_on(inputs), self.inner.compute_specs.device), options)
        return self._after_reset(self._received(current), masks)

    def _received(self, leaves: Leaves) -> Leaves:
        """Return what the inner env has just given, in memory that its next step leaves alone."""
        self.inner_version = self.inner.state.version
        self.follow_specs()
        if self.inner.specs.device != self.specs.device:
            return moved(leaves, self.specs.device)
        return leaves | {key: leaves[key].clone() for key in self.inner.reused_keys}

    def _continue_from(self, current: Leaves, signals: Mapping[Key, Any], any_flags: bool) -> None:
        super()._continue_from(current, signals, any_flags)
        self.inner_version = self.inner.state.version

    def _must_check_actions(self) -> bool:
        return not self.inner.env.run_type_checks

    def _inward(self, inputs: Leaves) -> Leaves:
        return inputs

    def _outward_specs(self, inner: EnvSpecs) -> EnvSpecs:
        return inner.to(self.specs.device)

    def _after_step(self, results: Leaves) -> Outcome:
        current = {key: results[key] for key in self.specs.current}
        return Outcome(results, self.inner.state._replace(current=current, version=new_version()))

    def _after_reset(self, current: Leaves, masks: Masks) -> Outcome:
        return self._after_step(current)

    def map_inner(self, call: Call | Mapping[int, Call]) -> list[Any]:
        return [each(self.inner) for each in (call.values() if isinstance(call, Mapping) else [call])]

    def layers(self) -> list[Stepper]:
        return [self, *self.inner.layers()]

    def seed_inner(self, seed: int, static: bool) -> None:
        self.inner.env.set_seed(seed, static)
        self._seed_own_stream(seed)

    def _seed_own_stream(self, seed: int) -> None:
        self.env.rng.manual_seed(copy_seed(action_seed(seed), len(self.layers()) - 2))

    def set_reset_options(self, options: Options | list[Options]) -> None:
        self.inner.set_reset_options(options)

    def set_attribute(self, name: str, value: Any) -> None:
        if name.startswith("base_env.") or not has_own(self.env, name.partition(".")[0]):
            self.inner.set_attribute(name.removeprefix("base_env."), value)
        else:
            super().set_attribute(name, value)

    def unnormalized_rewards(self) -> Leaves:
        return moved(self.inner.unnormalized_rewards(), self.specs.device)

    def share_statistics(self) -> None:
        self.inner.share_statistics()

    def save_inner(self) -> State:
        refuse_overrides(self.inner.env, SAVING)
        return {"base": self.inner.save()}

    def load_inner(self, saved: State) -> None:
        self.inner.load(saved["base"])
        self.inner_version = self.inner.state.version
        self.follow_specs()


class DeviceStepper(WrapperStepper):
    """The stepper of `env.to(device)`. It saves as the inner env does, so a checkpoint opens with or without it."""

    def save(self) -> State:
        whole = super().save()
        return {**whole["own"]["base"], "moved": {name: whole[name] for name in ("ledger", "generators", "steps")}}

    def load(self, saved: State) -> None:
        if saved["own"].keys() != {"base"}:
            saved = (
                {name: saved[name] for name in ("ledger", "generators", "steps")}
                | saved.get("moved", {})
                | {"own": {"base": saved}}
            )
        super().load(saved)

    def save_settings(self) -> State:
        return self.inner.save_settings()

    def load_settings(self, saved: list[State]) -> None:
        self.fail()
        self.inner.load_settings(saved)
