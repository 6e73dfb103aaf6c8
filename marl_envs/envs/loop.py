"""The one loop that plays a policy in an env, for rollouts, collectors, evaluation and recording."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase

from marl_envs.envs.buffer import BatchBuffer
from marl_envs.envs.checks import declared_inputs, fits_exactly
from marl_envs.envs.clear_flags import ClearFlags
from marl_envs.envs.mdp import fitted_nodes, require_fit, same_value
from marl_envs.envs.policy import Act, Policy, by_group, call_policy, declared_outputs, is_by_group, random_inputs_of
from marl_envs.envs.run_state import Options, masks_by_options
from marl_envs.envs.stepper import Carry, Stepper
from marl_envs.envs.transition import Transition, carried_memory, check_results, take_step
from marl_envs.episodes.arrays import Masks
from marl_envs.leaves import CPU, Key, Leaves, Nodes, cloned, flatten, nest, split_next, to_host, with_next
from marl_envs.private_api import write_count
from marl_envs.transfer import moved

Call = Callable[[Policy, TensorDictBase], TensorDictBase]


class PolicyOutput(NamedTuple):
    """What one call of a policy gave."""

    now: Leaves
    """The policy's input, together with its outputs."""
    memory: Leaves
    """What the policy wrote under "next"."""


class RolloutLoop:
    """Plays a policy from an env's current observation, one step at a time, and keeps the policy's memory.

    Args:
        start: leaves from the caller. Those that the env does not know stay in the policy's input.
        policy_device: where the policy's input goes, if not the env's device.
        through: makes each call of the policy, in place of `call_policy`.
    """

    def __init__(
        self,
        stepper: Stepper,
        policy: Policy | None,
        start: Leaves | None = None,
        nodes: Nodes | None = None,
        policy_device: torch.device | None = None,
        through: Call = call_policy,
    ) -> None:
        specs = stepper.specs
        self.stepper = stepper
        self.use(policy, through)
        self.nodes = with_next(fitted_nodes(nodes or {}, specs))
        self.policy_device = policy_device or specs.device
        self._carried = {
            key: value
            for key, value in (start or {}).items()
            if key[-1] != "_reset" and key not in specs.actions and (key not in specs.results or key in specs.inputs)
        }
        self._start = {key: self._carried.pop(key) for key in specs.results if key in self._carried}
        """The caller's values of keys that are both inputs and observations, which hold for one step."""
        self._fitted: set[Key] = set(specs.inputs | specs.results)
        self._private_keys: list[Key] = []
        """Outputs named like "_ou_steps". TorchRL's exploration modules keep their memory so, not under "next"."""
        self._last: Transition | None = None
        self._clear_flags = ClearFlags(specs.no_flags)
        self._presumed: list[Key] = []
        self._note_state()
        declared, is_whole = self._declared_outputs(policy)
        self.declared = declared if is_whole else None
        """Zeros for each key that the policy writes, if its `spec` covers them all."""
        self._blank = split_next(declared)[1]
        self.memory: Leaves = {key: self._carried.get(key, value).clone() for key, value in self._blank.items()}

    def use(self, policy: Policy | None, through: Call = call_policy) -> None:
        """Switch to `policy`, or raise if it does not fit the env."""
        self._random_keys, self._checked_shape = random_inputs_of(policy, self.stepper.specs), list[Any]()
        self._by_group: Any = policy if is_by_group(policy) else None
        self.policy: Act | None = None if policy is None else partial(through, policy)

    @property
    def stepped_elsewhere(self) -> bool:
        """Whether other code has stepped or reset the env since this loop last did."""
        return self.stepper.state.version != self._seen.version

    def act(self, random: bool = False) -> PolicyOutput:
        """Call the policy on the current observation, or draw random actions. The env is not touched."""
        stepper = self.stepper
        if random or self.policy is None:
            now = self._carried | self.memory | stepper.state.current | self._start
            return PolicyOutput(now | self._drawn(now), {})
        random_keys = self._by_group is not None and self._random_input_keys()
        output = self._ask_policy(given := self._carried | stepper.state.current | self._start)
        if random_keys:
            drawn = self._drawn(given)
            output.now.update({key: drawn[key] for key in random_keys if key in drawn})
        return output

    def step(self, random: bool = False, reset: bool = True) -> Transition:
        """Take a step. Its results include the policy's memory. Without `reset`, call `restart` before the next."""
        return self._advance(self._decide(random), reset)

    def record(self, buffer: BatchBuffer, time: int, random: bool = False, reset: bool = True) -> Transition:
        """Take a step, and store it in `buffer` at `time`."""
        output, specs = self._decide(random), self.stepper.specs
        # A bad action gets the env's own error, which says more than the buffer's.
        if not all(fits_exactly(output.now.get(key), spec) for key, spec in specs.inputs.items()):
            inputs = declared_inputs(specs, output.now, {}, self.stepper.env.run_type_checks)
            output = output._replace(now=output.now | inputs)
        buffer.follow(specs)
        buffer.write_now(time, output.now, self.stepper.state.any_flags)  # Before the step overwrites the observation.
        transition = self._advance(output, reset)
        buffer.follow(self.stepper.specs)
        if transition.has_lost_steps:
            buffer.write_now(time, transition.now)
        buffer.write_next(time, transition.results, self.stepper.state.any_flags)  # A restart sets `is_init`.
        return transition

    def restart(self, options: Sequence[Options] | None = None, only_if: torch.Tensor | None = None) -> None:
        """Reset what has ended, if the last step did not. `options` holds each env's options for this reset only.

        In a traced step, nothing is reset if the flag `only_if` is False.
        """
        if self.stepped_elsewhere:
            self._rejoin()
        stepper, last = self.stepper, self._last
        if (masks := stepper.due()) is None:
            return
        if only_if is not None:
            masks = {key: only_if & mask for key, mask in masks.items()}
        if last is not None:
            extra = stepper.specs.carried_inputs(last.inputs, last.results)
        else:
            extra = {key: value for key, value in self._carried.items() if key in stepper.specs.inputs}
            if self.policy is not None:  # Until the policy has run, any key from the caller may be its memory.
                self._presumed = [key for key in self._carried if key not in self.memory]
                self.memory |= {key: self._carried[key].clone() for key in self._presumed}
        reset_each(stepper, masks, extra, options)
        self._note_state()
        self.memory, self._start = carried_memory(stepper, self.memory), {}

    def truncate(self, results: Leaves) -> Leaves:
        """Truncate every episode that the last step left open, and return that step's updated `results`."""
        results = self.stepper.truncate(results)
        self._note_state()
        return results

    def remember(self, memory: Leaves) -> None:
        """Register the keys of the policy's memory. From now on, each is zero on a step where it is not written."""
        for key in memory.keys() - self._blank.keys():
            self._blank[key] = torch.zeros_like(memory[key])
            self.memory.setdefault(key, torch.zeros_like(memory[key]))

    def _ask_policy(self, given: Leaves) -> PolicyOutput:
        stepper = self.stepper
        if self.policy_device == stepper.specs.device:
            # The policy gets copies, which it may change in place.
            clear = {} if stepper.state.any_flags or self.policy_device != CPU else self._clear_flags.get()
            copy = _copy_on_host if stepper.state.on_host else torch.Tensor.clone
            return self._call_policy({key: clear[key] if key in clear else copy(each) for key, each in given.items()})
        sent = moved(given, self.policy_device)
        writes = {key: write_count(value) for key, value in sent.items()}
        now, memory = self._call_policy(sent)
        # Only what the policy changed is copied back to the env's device, in one transfer.
        unchanged = {key: given[key] for key in sent if now[key] is sent[key] and write_count(sent[key]) == writes[key]}
        return PolicyOutput(moved(now | unchanged, stepper.specs.device), memory)

    def _call_policy(self, given: Leaves) -> PolicyOutput:
        now = given | self.memory
        td = nest(now, self.nodes, self.policy_device)
        try:
            out = self.policy(td)  # type: ignore[misc]
        except RuntimeError as error:
            if "device" in str(error) and self.policy_device == self.stepper.specs.device and len(error.args) == 1:
                error.args = (
                    f"{error} The policy's input is on {self.policy_device}. If its weights are elsewhere, pass "
                    "policy_device= (to rollout, auto_cast_to_device=True).",
                )
            raise
        if self.stepped_elsewhere:
            self._rejoin()
        return self._read_output(now, out)

    def carry(self) -> Carry:
        """Return the policy's memory, and in a traced step also the inputs that go on into a reset."""
        carry: Carry = {("device", "memory", key): value for key, value in self.memory.items()}
        if self._last is not None and not self.stepper.state.on_host:
            inputs = self.stepper.specs.carried_inputs(self._last.inputs, self._last.results)
            carry |= {("device", "input", key): value for key, value in inputs.items()}
        return carry

    @contextlib.contextmanager
    def traced(self, carry: Carry, policy: Policy | None) -> Iterator[None]:
        """Play `policy` from `carry` while the steppers are being traced, and restore this loop on exit."""
        kept = dict(vars(self))
        self.use(policy)
        self._blank = {key: torch.zeros_like(value) for key, value in self._blank.items()}
        self.resume(carry)
        try:
            yield
        finally:
            vars(self).update(kept)

    def resume(self, carry: Carry) -> None:
        """Continue from the tensors in `carry` and from the steppers' current state."""
        self.memory = {key: value for (_, kind, key), value in carry.items() if kind == "memory"}
        inputs = {key: value for (_, kind, key), value in carry.items() if kind == "input"}
        self._last = Transition({}, {}, inputs, has_lost_steps=False)
        self._note_state()

    def _decide(self, random: bool) -> PolicyOutput:
        output = self.act(random)
        if not self._presumed:
            return output
        # `restart` zeroed the caller's keys, taking them for memory. If one is a constant, act again with its value.
        presumed, self._presumed = self._presumed, []
        zeroed = {key: self.memory.pop(key) for key in presumed}
        constants = [key for key in presumed if key not in output.memory and same_value(output.now[key], zeroed[key])]
        if all(same_value(zeroed[key], self._carried[key]) for key in constants):
            return output
        self.memory |= {key: zeroed[key] for key in presumed if key in output.memory}
        return self.act()

    def _advance(self, output: PolicyOutput, reset: bool) -> Transition:
        transition = take_step(self.stepper, output.now, reset)
        self._last = Transition({}, transition.results, transition.inputs, has_lost_steps=False)
        self._note_state()
        self._start = {}
        if not (output.memory or self._blank):
            return transition
        self.remember(output.memory)
        memory = self._blank | output.memory
        self.memory = carried_memory(self.stepper, cloned(memory))
        return transition._replace(results=memory | transition.results)

    def _read_output(self, now: Leaves, out: TensorDictBase) -> PolicyOutput:
        specs, written = self.stepper.specs, flatten(out)
        if not self._fitted.issuperset(written):
            flatten(out, nodes := dict(self.nodes))
            self.nodes = with_next(fitted_nodes(nodes, specs))
            for key in written.keys() - self._fitted:
                require_fit(key, written[key], self.nodes)
                self._fitted.add(key)
                if key[0] != "next" and key[-1].startswith("_") and key[-1] != "_reset":
                    self._private_keys.append(key)
        memory = {key: written[key] for key in self._private_keys if key in written}
        if "next" in out.keys():  # noqa: SIM118 (a TensorDict iterates over its batch)
            written, after = split_next(written)
            memory |= {key: value for key, value in after.items() if key not in specs.results}
        return PolicyOutput(now | written, memory)

    def _note_state(self) -> None:
        self._seen, self._steps_seen = self.stepper.state, self.stepper.run.steps

    def _rejoin(self) -> None:
        """Continue after a policy or callback has used the env. Raise if it left the env in another state."""
        stepper, seen = self.stepper, self._seen
        if not stepper.env.batch_locked:
            stepper.use_batch(self.nodes[()])
        elif stepper.run.steps != self._steps_seen or not all(
            same_value(value, stepper.state.current[key]) for key, value in seen.current.items()
        ):
            raise RuntimeError(
                "The policy or callback stepped or reset the env that it is playing in, which ends its episodes. "
                "Give it an env of its own, or restore this one with load_state_dict()."
            )
        stepper.state = seen

    def _declared_outputs(self, policy: Policy | None) -> tuple[Leaves, bool]:
        """Return zeros for the keys that the policies declare, and whether each of them declares all of its own."""
        parts = [
            declared_outputs(each, group, self.stepper.specs, self.nodes, self.policy_device)
            for group, each in by_group(policy).items()
            if each is not None
        ]
        declared = {key: value for part in parts for key, value in (part or {}).items()}
        for key, value in declared.items():
            require_fit(key, value, self.nodes)
        return declared, policy is not None and None not in parts

    def _drawn(self, now: Leaves) -> Leaves:
        if self.stepper.traits.has_own_rand_action:
            raise TypeError(
                "The env overrides rand_action(), which random play would bypass. Pass that method as the "
                "policy, or give the env an action_mask."
            )
        return self.stepper.random_inputs(now)

    def _random_input_keys(self) -> list[Key]:
        """Return the inputs of the groups whose policy is None. The caller may change the dict at any time."""
        policies = self._by_group
        if (shape := [(group, each is None) for group, each in policies.items()]) != self._checked_shape:
            self._random_keys, self._checked_shape = random_inputs_of(policies, self.stepper.specs), shape
        return self._random_keys


def reset_each(stepper: Stepper, masks: Masks, inputs: Leaves, options: Sequence[Options] | None) -> None:
    """Reset under `masks`, with one of `options` for each env of the flattened batch, and check the observations."""
    if options is None:
        stepper.reset(masks, inputs, {})
    else:
        for own, own_masks in masks_by_options(stepper.specs.levels, masks, options):
            stepper.reset(own_masks, inputs, own)
    check_results(stepper, stepper.state.current)


def _copy_on_host(value: torch.Tensor) -> torch.Tensor:
    """Copy through NumPy if possible. With `clone` the heap grows, as glibc cannot reuse its large blocks."""
    plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad and value.dtype != torch.bfloat16
    return torch.from_numpy(to_host(value).copy()) if plain else value.clone()
