"""A policy as it was at one moment, on its way to the workers."""

from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch.nn.parameter import is_lazy

from marl_envs.collectors.policies import NotPartOfAPolicy, PolicyParts
from marl_envs.envs.player import Policy
from marl_envs.workers.pickling import Codec


class _AbsentCollector(NotPartOfAPolicy):
    """What a worker has in place of a collector that the policy refers to, as a trainer's method does."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"The policy read {name!r} of a collector, which stays in the main process. Keep that value on the policy, "
            "and send it with update_policy_weights_()."
        )


@dataclass(frozen=True)
class PolicyCopy:
    """The whole policy travels, so that an exploration rate or `eval()` arrives with the weights, and all at once."""

    version: int
    pickled: bytes
    classes: tuple[type, ...]
    """Those of the user's script. A worker that has been sent them can send their exceptions back as themselves."""

    @classmethod
    def of(cls, policy: Policy | None, version: int, weights: dict[str, Any] | None = None) -> Self:
        """Copy `policy`, with other `weights` if any are given."""
        # A function that can be imported is pickled by name, and a worker's import builds other networks behind it.
        parts = PolicyParts(policy)
        weights = parts.weights() if weights is None else weights
        modes = {name: layer.training for name, layer in parts.layers().items()}
        if lazy := [name for name, value in weights.items() if is_lazy(value)]:
            raise ValueError(
                f"{lazy[0]} is still lazy, so each worker would make up its own. Call the policy once on env.reset()."
            )
        codec = Codec({NotPartOfAPolicy: _AbsentCollector})
        try:
            pickled = codec.dumps((policy, weights, modes))[0]
        except Exception as error:
            raise TypeError(
                f"The policy cannot be sent to the workers, as it holds something that cannot be pickled: {error}"
            ) from error
        return cls(version, pickled, tuple(codec.ours.values()))

    def open(self, device: torch.device | str | int | None) -> Policy | None:
        policy, weights, modes = Codec().loads(self.pickled)
        parts = PolicyParts(policy)
        own = parts.weights()
        if odd := sorted(own.keys() ^ weights.keys()):
            raise ValueError(
                f"The workers import the policy's module afresh, and {odd[0]} is then "
                f"{'there, unlike here' if odd[0] in own else 'missing'}. Make the policy an nn.Module or a closure."
            )
        if any(own[name] is not weights[name] for name in own):
            parts.load_weights(weights)
        for name, layer in parts.layers().items():
            if layer.training != modes.get(name, layer.training):
                layer.training = modes[name]
        return policy.to(device) if device is not None and isinstance(policy, torch.nn.Module) else policy
