"""What a collector does with a policy besides calling it: saving its weights and generators, and moving it."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from marl_envs.collectors.reach import reachable
from marl_envs.collectors.streams import generator_state, is_generator, is_global, set_generator_state
from marl_envs.envs import EnvBase
from marl_envs.envs.player import Policy
from marl_envs.saving import State


class PolicyParts:
    """The modules, free parameters and generators that a policy refers to, by name."""

    def __init__(self, policy: Policy | None) -> None:
        parts = reachable(policy, opaque=(EnvBase, NotPartOfAPolicy))
        modules = {name: part for name, part in parts.items() if isinstance(part, Module)}
        inner = {id(part) for module in modules.values() for part in (*module.children(), *module.parameters(False))}
        outer = {name: part for name, part in parts.items() if id(part) not in inner}
        self.modules: dict[str, Module] = {name: modules[name] for name in outer if name in modules}
        self.parameters: dict[str, Tensor] = {name: part for name, part in outer.items() if _is_parameter(part)}
        self.generators = {name: part for name, part in outer.items() if is_generator(part) and not is_global(part)}
        # All that a policy can take from an env is `rand_action`.
        self.generators |= {name: part._action_rng for name, part in outer.items() if isinstance(part, EnvBase)}

    def weights(self) -> dict[str, Any]:
        """Return the parameters and buffers themselves, not copies."""
        weights: dict[str, Any] = dict(self.parameters)
        for name, module in self.modules.items():
            weights |= module.state_dict(prefix=f"{name}.", keep_vars=True)
        # A functional network keeps an empty template of itself on the meta device.
        return {name: value for name, value in weights.items() if not getattr(value, "is_meta", False)}

    def layers(self) -> dict[str, Module]:
        """Return the modules and all that are below them."""
        return {name: layer for prefix, top in self.modules.items() for name, layer in top.named_modules(prefix=prefix)}

    def load_weights(self, weights: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                if weights.get(name) is not None:
                    parameter.copy_(weights[name])
        for name, module in self.modules.items():
            own = module.state_dict(keep_vars=True)  # Its metadata tells each layer the version of its keys.
            for key in list(own):
                own[key] = weights.get(f"{name}.{key}")
                if own[key] is None:
                    del own[key]
            module.load_state_dict(own, strict=False)

    def state_dict(self) -> State:
        return {
            "weights": {name: None if is_lazy(value) else value for name, value in self.weights().items()},
            "generators": {name: generator_state(generator) for name, generator in self.generators.items()},
        }

    def require_match(self, state: State) -> None:
        """Refuse the state of a policy with other weights or generators."""
        weights = self.weights()
        for saved, mine in ((state["weights"], weights), (state["generators"], self.generators)):
            if odd := sorted(saved.keys() ^ mine.keys()):
                holder = "the saved one" if odd[0] in saved else "this one"
                raise ValueError(f"This state was saved with a different policy: only {holder} has {odd[0]}.")
        for name, value in weights.items():
            was = state["weights"][name]
            sized = isinstance(was, Tensor) and isinstance(value, Tensor) and not is_lazy(value)
            if sized and (was.shape, was.dtype) != (value.shape, value.dtype):
                raise ValueError(
                    f"This state was saved with a different policy: its {name} is {list(was.shape)} {was.dtype}, "
                    f"here it is {list(value.shape)} {value.dtype}."
                )

    def load_state_dict(self, state: State) -> None:
        self.load_weights(state["weights"])
        for name, generator in self.generators.items():
            set_generator_state(generator, state["generators"][name])

    def take_streams(self, earlier: "PolicyParts") -> None:
        """Let the generators go on from where those of an `earlier` copy of the policy are."""
        for name in self.generators.keys() & earlier.generators.keys():
            set_generator_state(self.generators[name], generator_state(earlier.generators[name]))


class NotPartOfAPolicy:
    """The base of the collectors. A policy may refer to its collector, as a trainer's method does."""


def placed(policy: Policy | None, device: torch.device | None) -> Policy | None:
    """Return `policy`, or a copy on `device` if it is a module whose weights are elsewhere."""
    if device is None or not isinstance(policy, Module):
        return policy
    if all(tensor.device == device for tensor in (*policy.parameters(), *policy.buffers())):
        return policy
    return copy.deepcopy(policy).to(device)


def _is_parameter(value: object) -> bool:
    trainable = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    return trainable or isinstance(value, torch.nn.Parameter)
