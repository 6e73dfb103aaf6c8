"""The one loop that plays a policy in an env, for rollouts, collectors and evaluation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDictBase

from marl_envs.envs.mdp import fitted_nodes, forget, require_fit, same_value, starting
from marl_envs.leaves import Key, Leaves, Nodes, as_key, cloned, flatten, nest, owner, split_next, with_next

if TYPE_CHECKING:
    from marl_envs.envs.base import EnvBase

Policy = Callable[[Any], Any]
"""Takes a TensorDict, and returns it or another with the actions. What it writes under "next" is its memory."""


class Player:
    """Plays on from an env's current observation, one step at a time, and keeps the policy's memory.

    Leaves that it returns are shared with the env and the policy: copy them before the next step.

    Args:
        start: leaves from the caller. Those that the env does not know stay in the policy's input.
        policy_device: where the policy's input goes, if not the env's device.
    """

    def __init__(
        self,
        env: "EnvBase",
        policy: Policy | None,
        start: Leaves | None = None,
        nodes: Nodes | None = None,
        policy_device: torch.device | None = None,
    ) -> None:
        require_callable(policy)
        self.env, self.policy = env, policy
        self.layout = layout = env._ledger.layout
        self.nodes = with_next(fitted_nodes(nodes or {}, layout))
        self.policy_device = None if policy_device == env.device else policy_device
        given = {key: value for key, value in (start or {}).items() if key[-1] != "_reset"}
        self._seen = env._ledger.current
        self.current = cloned(self._seen | {key: given[key] for key in layout.observations if key in given})
        self._carried = {key: given[key] for key in given if key not in layout.results and key not in layout.actions}
        self._fitted: set[Key] = set(layout.inputs | layout.results)
        self._last: tuple[Leaves, Leaves] | None = None
        self._presumed: list[Key] = []
        self.declared = self._declared_outputs()
        """Zeros for each key that the policy writes, if its `spec` covers them all."""
        self._blank = split_next(self.declared or {})[1]
        self.memory: Leaves = {key: self._carried.get(key, value).clone() for key, value in self._blank.items()}

    @property
    def overtaken(self) -> bool:
        """Whether someone else has stepped or reset the env."""
        return self.env._ledger.current is not self._seen

    def act(self, random: bool = False) -> tuple[Leaves, Leaves]:
        """Return the policy's input with its outputs, and what it wrote under "next". The env is not touched."""
        now = self._carried | self.memory | self.current
        if random or self.policy is None:
            return now | self.env._random_inputs(now), {}
        device = self.policy_device
        td = nest(now if device is None else _moved(now, device), self.nodes, device or self.layout.device)
        out = self.policy(td)
        if not isinstance(out, TensorDictBase):
            if out is not None:
                raise TypeError(f"A policy must return a TensorDict, got {type(out).__name__}.")
            out = td
        if self.env._ledger.current is not self._seen:
            self._rejoin()
        written = flatten(out)
        if not self._fitted.issuperset(written):
            flatten(out, nodes := dict(self.nodes))
            self.nodes = with_next(fitted_nodes(nodes, self.layout))
            for key in written.keys() - self._fitted:
                require_fit(key, written[key], self.nodes)
                self._fitted.add(key)
        if "next" not in out.keys():  # noqa: SIM118 (a TensorDict iterates over its batch)
            return now | written, {}
        written, memory = split_next(written)
        return now | written, {key: value for key, value in memory.items() if key not in self.layout.results}

    def remember(self, memory: Leaves) -> None:
        """Note the keys of the policy's memory, which are zeros from now on wherever it did not write them."""
        for key in memory.keys() - self._blank.keys():
            self._blank[key] = torch.zeros_like(memory[key])
            self.memory.setdefault(key, torch.zeros_like(memory[key]))

    def step(self, random: bool = False, reset: bool = True) -> tuple[Leaves, Leaves]:
        """Take a step and return its two sides. Without `reset`, call `restart` before the next one."""
        env, layout = self.env, self.layout
        now, memory = self.act(random)
        if self._presumed:
            now, memory = self._confirm_memory(now, memory)
        inputs = env._accept_inputs(now)
        if reset:
            results, self.current = env._step_reset_leaves(inputs)
        else:
            results = env._step_leaves(inputs)
            self.current, self._last = env._ledger.current, (inputs, results)
        self._seen = env._ledger.current
        if env._mend_transition is not None:
            env._mend_transition(now, results := dict(results), layout)
        if not (memory or self._blank):
            return now, results
        self.remember(memory)
        memory = self._blank | memory
        self.memory = cloned(memory)
        self._forget()
        return now, memory | results

    def restart(self) -> None:
        """Reset what has ended, if the last step did not."""
        if self.overtaken:
            self._rejoin()
        ledger = self.env._ledger
        if (masks := ledger.due()) is not None:
            if self._last is None and self.policy is not None:
                # Until the policy has run, any key from the caller may be its memory.
                self._presumed = [key for key in self._carried if key not in self.memory]
                self.memory |= {key: self._carried[key] for key in self._presumed}
            extra = {key: value for key, value in self._carried.items() if key in self.layout.inputs}
            self.current = (
                self.env._reset_ended(*self._last) if self._last else self.env._reset_leaves(masks, extra, {})
            )
            self._seen = ledger.current
            self._forget()

    def cut(self, results: Leaves) -> Leaves:
        """Truncate each episode that outlived the last step, which did not reset. Return that step's new `results`."""
        ledger, root = self.env._ledger, self.layout.root
        results = ledger.add_ends(results, {root.truncated: ~ledger.flags[root.done]})
        self._seen = ledger.current
        self.restart()
        return results

    def _confirm_memory(self, now: Leaves, memory: Leaves) -> tuple[Leaves, Leaves]:
        """Act again if a caller's key that was zeroed as memory has proved to be a constant."""
        presumed, self._presumed = self._presumed, []
        zeroed = {key: self.memory.pop(key) for key in presumed}
        constants = [key for key in presumed if key not in memory and same_value(now[key], zeroed[key])]
        if all(same_value(zeroed[key], self._carried[key]) for key in constants):
            return now, memory
        self.memory |= {key: zeroed[key] for key in presumed if key in memory}
        return self.act()

    def _rejoin(self) -> None:
        """Go on after a policy or callback has used the env, if play can."""
        env, seen = self.env, self._seen
        if not env.batch_locked:
            env._rebatch(self.layout.batch_size)
            env._ledger.read(seen, stepping=True)
        elif not all(same_value(seen[key], value) for key, value in env._ledger.snapshot().items()):
            raise RuntimeError(
                "The policy or callback stepped or reset the env that it is playing in, so the episodes cannot go on. "
                "Give it an env of its own, or put this one back with load_state_dict()."
            )
        env._ledger.current = seen

    def _forget(self) -> None:
        flags = self.env._ledger.flags
        if flags is not self.layout.no_flags:
            self.memory = forget(self.layout, self.memory, starting(self.layout, flags))

    def _declared_outputs(self) -> Leaves | None:
        spec, out_keys = getattr(self.policy, "spec", None), getattr(self.policy, "out_keys", None)
        if out_keys is None or not hasattr(spec, "items"):
            return None
        leaves = {as_key(key): leaf for key, leaf in spec.items(True, True) if leaf is not None}  # type: ignore[union-attr]
        # A spec may leave out the batch. Its actions show that, where a size that equals the batch's would hide it.
        unbatched = any(leaves[key].shape != own.shape for key, own in self.layout.actions.items() if key in leaves)
        declared: Leaves = {}
        for key in map(as_key, out_keys):
            below = [full for full in leaves if full[: len(key)] == key]
            if not below and key != ("_",):
                return None
            for full in below:
                shape, node = tuple(leaves[full].shape), self.nodes[owner(full, self.nodes)]
                shape = shape if shape[: len(node)] == node and not unbatched else (*self.layout.batch_size, *shape)
                if full not in self.layout.inputs:
                    device = self.policy_device or self.layout.device
                    declared[full] = torch.zeros(shape, dtype=leaves[full].dtype, device=device)
                    require_fit(full, declared[full], self.nodes)
        return declared


def require_callable(policy: object) -> None:
    if policy is not None and not callable(policy):
        raise TypeError(f"A policy must be callable, or None for random play; got {type(policy).__name__}.")


def _moved(leaves: Leaves, device: torch.device) -> Leaves:
    return {key: value.to(device) for key, value in leaves.items()}
