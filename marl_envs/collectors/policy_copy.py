"""Copies a policy as it is at one moment, and opens that copy in a worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from marl_envs.collectors.policies import PolicyParts
from marl_envs.collectors.policy_globals import Assignment, assignments_for
from marl_envs.collectors.policy_paths import NotPartOfAPolicy
from marl_envs.collectors.policy_state import PolicyState
from marl_envs.envs.policy import Policy, modules_of
from marl_envs.workers.pickling import Codec


class _AbsentCollector(NotPartOfAPolicy):
    """What a worker has in place of a collector that the policy refers to, as a trainer's method does."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The policy read {name!r} of a collector, which stays in the main process. Keep that value on the policy, "
            "and send it with update_policy_weights_()."
        )


class _Content(NamedTuple):
    """Everything that is sent. It is one pickle, so that an object with several references stays one object."""

    policy: Policy | None
    declared: dict[str, Any]
    weights: dict[str, Any]
    training: dict[str, bool]
    first: dict[str, Any]
    assignments: list[Assignment]


@dataclass(frozen=True)
class PolicyCopy:
    """A pickle of the whole policy, so that an exploration rate or `eval()` arrives together with the weights."""

    version: int
    pickled: bytes
    classes: tuple[type, ...]
    """The classes from the user's script. A worker that has them can send back exceptions with their own types."""

    @classmethod
    def of(cls, policy: Policy | None, state: PolicyState, version: int, to_cpu: bool = False) -> Self:
        """Copy `policy`; with `to_cpu`, so that opening the copy starts no GPU."""
        parts = state.parts(policy)
        weights, training = parts.weights(), {name: layer.training for name, layer in parts.layers().items()}
        if lazy := [name for name, value in weights.items() if is_lazy(value)]:
            raise ValueError(
                f"{lazy[0]} is still lazy, so each worker would initialise it. Call the policy once on env.reset()."
            )
        assignments = assignments_for(parts.reach)
        content = _Content(policy, state.declared, weights, training, state.first, assignments)
        codec = _codec(to_cpu)
        try:
            try:
                pickled = codec.dumps(content)[0]
            except Exception:
                assignments = [part for each in assignments for part in each.picklable_parts(_can_pickle)]
                pickled = codec.dumps(content._replace(assignments=assignments))[0]
        except Exception as error:
            raise TypeError(
                f"The policy cannot be sent to the workers, as it holds something that cannot be pickled: {error}"
            ) from error
        return cls(version, pickled, tuple(codec.ours.values()))


class WorkerPolicyState(PolicyState):
    """Unpickles the copies that a worker is sent, and refuses a policy that uses any weights but those it was sent."""

    def __init__(self) -> None:
        super().__init__(None, None)
        self.generators: dict[str, Any] = {}
        """The random generators of the latest copy."""
        self._imported: dict[str, Tensor] | None = None
        """The weights that this worker built by importing modules. Its env may keep using them, as in an opponent."""

    def open(self, copy: PolicyCopy, device: torch.device | None) -> Policy | None:
        content: _Content = Codec().loads(copy.pickled)
        policy, weights = content.policy, content.weights
        sent = {id(value) for value in weights.values()}
        if self._imported is None:
            for assignment in content.assignments:
                assignment.owner()
            imported = PolicyParts(policy).weights() if content.assignments else {}
            self._imported = {name: w for name, w in imported.items() if isinstance(w, Tensor) and id(w) not in sent}
        for name, weight in self._imported.items():
            if not is_lazy(weight) and getattr(weights.get(name), "shape", None) == weight.shape:
                weight.detach().copy_(weights[name])
        for assignment in content.assignments:
            assignment.apply()
        self.declared, self.first = content.declared, content.first
        parts = self.parts(policy)
        _load_what_was_imported(parts, weights)
        for name, layer in parts.layers().items():
            if layer.training != content.training.get(name, layer.training):
                layer.training = content.training[name]
        for module in modules_of(policy) if device is not None else ():
            module.to(device)
        self.expect(parts)
        self.generators = parts.generators
        return policy

    def _on_new_weights(self, policy: Policy, found: list[Tensor]) -> None:
        self._calls = 0  # The next call is watched too.
        raise ValueError(
            f"The policy uses a parameter of shape {list(found[0].shape)} that this worker built "
            "itself, so it would not play the weights that you train. Keep that network in an attribute, a closure or "
            "a global of the policy; policy_state= cannot reach one behind a cache. If the policy builds it on its "
            "first call, call the policy once on env.reset()."
        )


def _load_what_was_imported(parts: PolicyParts, weights: Mapping[str, Any]) -> None:
    """Give the parent's values to the weights that did not come in the pickle, or refuse."""
    own = parts.weights()
    odd = [name for side, other in ((own, weights), (weights, own)) for name in _only_in(side, other)]
    if odd:
        raise ValueError(
            f"The workers import the policy's module afresh, and in their copy {odd[0]} is "
            f"{'there, unlike here' if odd[0] in own else 'missing'}. Make the policy an nn.Module or a closure."
        )
    sent = {id(value) for value in weights.values()}
    parts.load_weights({name: weights[name] for name, value in own.items() if id(value) not in sent})


def _only_in(weights: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
    ids = {id(value) for value in others.values()}
    return [name for name, value in weights.items() if name not in others and id(value) not in ids]


def _codec(to_cpu: bool = False) -> Codec:
    return Codec({NotPartOfAPolicy: _AbsentCollector}, to_cpu)


def _can_pickle(value: Any) -> bool:
    try:
        _codec().dumps(value)
    except Exception:
        return False
    return True
