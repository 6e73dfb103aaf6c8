"""Lists, saves and loads a policy's weights and generators, and moves the policy to a device."""

import collections
import contextlib
import copy
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from marl_envs import rng
from marl_envs.collectors.policy_paths import PolicyReach
from marl_envs.collectors.policy_values import aliases_to_set, load_values, saved_values
from marl_envs.envs import EnvBase
from marl_envs.envs.declared import declarations_of
from marl_envs.envs.policy import Policy, is_by_group, modules_of
from marl_envs.objects.snapshot import write
from marl_envs.saving import State
from marl_envs.workers.compiled import eager, eager_name

_MODULE_ATTRIBUTES = frozenset(vars(Module()))


class NamedParts:
    """The modules, generators and parameters outside any module that are found among some named objects."""

    def __init__(self, objects: Mapping[str, Any], declared: Mapping[str, Any] | None = None) -> None:
        declared = {name: eager(part) for name, part in (declared or {}).items()}
        taken = {id(part) for part in declared.values()}
        for module in (*objects.values(), *declared.values()):
            if isinstance(module, Module):
                taken |= {id(eager(part)) for part in (*module.children(), *module.parameters(False))}
        outer = {name: part for name, part in objects.items() if id(eager(part)) not in taken} | declared
        self.modules: dict[str, Module] = {name: part for name, part in outer.items() if isinstance(part, Module)}
        self.parameters: dict[str, Tensor] = {
            name: part
            for name, part in outer.items()
            if is_parameter(part) or (name in declared and isinstance(part, Tensor))
        }
        self.generators = {
            name: part for name, part in outer.items() if rng.is_generator(part) and not rng.is_global(part)
        }
        # A policy that holds an env may call its `rand_action`, so that generator counts as a part of the policy.
        self.generators |= {
            name: declarations_of(part).run.action_rng for name, part in outer.items() if isinstance(part, EnvBase)
        }

    def weights(self) -> dict[str, Any]:
        """Return the parameters and buffers themselves, not copies."""
        weights: dict[str, Any] = dict(self.parameters)
        for name, module in self.modules.items():
            weights |= module.state_dict(prefix=f"{name}.", keep_vars=True)
        # A functional network keeps an empty template of itself on the meta device.
        return {eager_name(name): value for name, value in weights.items() if not getattr(value, "is_meta", False)}

    def layers(self) -> dict[str, Module]:
        """Return the modules and all that are below them."""
        below = [pair for prefix, top in self.modules.items() for pair in top.named_modules(prefix=prefix)]
        return {eager_name(name): layer for name, layer in below}

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Copy in each of `weights` whose name matches a parameter or buffer here."""
        weights = {eager_name(name): value for name, value in weights.items() if value is not None}
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                if eager_name(name) in weights:
                    parameter.copy_(weights[eager_name(name)])
        for name, module in self.modules.items():
            own = module.state_dict(keep_vars=True)  # Its metadata tells each layer the version of its keys.
            for key in list(own):
                own[key] = weights.get(eager_name(f"{name}.{key}"))
                if own[key] is None:
                    del own[key]
            if own:
                module.load_state_dict(own, strict=False)


class PolicyParts(NamedParts):
    """The parts of a policy: those that are `declared`, under those names, and all others that it refers to."""

    def __init__(self, policy: Policy | None, declared: Mapping[str, Any] | None = None) -> None:
        self.reach, self._declared = PolicyReach(policy), declared or {}
        super().__init__(self.reach.objects, declared)

    def pools(self) -> dict[str, Any]:
        """Return the lists, deques and dicts that hold only modules or nothing, such as past opponents."""
        inside_modules = {id(vars(layer).get(name)) for layer in self.layers().values() for name in _MODULE_ATTRIBUTES}
        return {
            name: value
            for name, value in self.reach.objects.items()
            if is_pool(value) and id(value) not in inside_modules and value is not self.reach.policy
        }

    def arrays(self) -> dict[str, Tensor]:
        """Return views of the other tensors and NumPy arrays that the policy's code reads, such as a Q-table."""
        weights = {id(value) for value in self.weights().values()}
        found = {name: place.get() for name, place in self.reach.used.items()}
        views = {name: _writable_view(value) for name, value in found.items() if id(value) not in weights}
        return {name: view for name, view in views.items() if view is not None}

    def state_dict(self, first: dict[str, Any]) -> State:
        """Return the policy's state. `first` holds the `outlines` of its values when the run began."""
        names = {id(layer): name for name, layer in self.layers().items()}
        return {
            "weights": {name: None if is_lazy(value) else value for name, value in self.weights().items()},
            "arrays": self.arrays(),
            "values": saved_values(self.reach, first),
            "generators": {name: rng.get_state(generator) for name, generator in self.generators.items()},
            "pools": {
                name: {key: names.get(id(eager(item))) for key, item in members(pool).items()}
                for name, pool in self.pools().items()
            },
        }

    def as_saved(self, state: State) -> NamedParts:
        """Look up the parts that `state` names, and return them under their saved names."""
        saved = [*map(eager_name, state["weights"]), *state["generators"]]
        starts = tuple(f"{name}." for name in saved)
        declared = {
            name: part for name, part in self._declared.items() if any(s.startswith(f"{name}.") for s in starts)
        }
        return NamedParts(self.reach.objects_along(saved), declared)

    def load_state_dict(self, state: State, exact: bool = True) -> None:
        """Load the saved parts that this policy has. An array of another shape, such as a cache, stays as it is."""
        load_values(self.reach, state["values"], exact)
        if state["values"]:  # They may have replaced objects that the search had found.
            self.reach = PolicyReach(self.reach.policy)
        for variable, member in aliases_to_set(self.reach, state["values"]):
            variable.set(member)
        for name, was in state["arrays"].items():
            own = _writable_view(place.get()) if (place := self.reach.find(name)) else None
            if own is not None and (was.shape, was.dtype) == (own.shape, own.dtype):
                write(own, was.to(own.device))
        saved = self.as_saved(state)
        saved.load_weights(state["weights"])
        for name in saved.generators.keys() & state["generators"].keys():
            rng.set_state(saved.generators[name], state["generators"][name])

    def take_streams(self, earlier: "PolicyParts") -> None:
        """Give the generators the states that they had in an `earlier` copy of the policy."""
        for name in self.generators.keys() & earlier.generators.keys():
            rng.set_state(self.generators[name], rng.get_state(earlier.generators[name]))


def is_pool(value: Any) -> bool:
    """Say whether `value` is a list, a deque or a dict that holds only modules, or nothing."""
    return type(value) in (list, collections.deque, dict, collections.OrderedDict) and all(
        type(key) in (int, str) and isinstance(item, Module) for key, item in members(value).items()
    )


def is_network(value: Any) -> bool:
    """Say whether `value` is a module or a parameter, or a plain container with one."""
    items = members(value).values() if isinstance(value, dict | list | tuple | collections.deque) else [value]
    return any(isinstance(item, Module | torch.nn.Parameter) for item in items)


def members(pool: Any) -> dict[Any, Any]:
    return dict(pool) if isinstance(pool, dict) else dict(enumerate(pool))


def placed(policy: Policy | None, device: torch.device | None) -> Policy | None:
    """Return `policy`, or a copy on `device` if it is a module whose weights are elsewhere, or a dict with one."""
    tensors = (tensor for module in modules_of(policy) for tensor in (*module.parameters(), *module.buffers()))
    if device is None or all(tensor.device == device for tensor in tensors):
        return policy
    memo: dict[int, Any] = {}  # Groups that share a network go on sharing its copy.

    def moved(each: Any) -> Any:
        return copy.deepcopy(eager(each), memo).to(device) if isinstance(each, Module) else each

    if isinstance(policy, Mapping) and is_by_group(policy):
        return {group: moved(each) for group, each in policy.items()}
    return cast(Policy, moved(policy))


def _writable_view(value: Any) -> Tensor | None:
    """Return `value` as a tensor on the same memory, unless it is computed, read-only or no dense array of numbers."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        with contextlib.suppress(TypeError, ValueError):
            value = torch.from_numpy(value)
    if type(value) is not Tensor or value.requires_grad or value.is_meta or value.is_nested:
        return None
    return value if value.layout == torch.strided and 0 not in value.stride() else None


def is_parameter(value: object) -> bool:
    """Say whether `value` is a tensor that an optimiser may train."""
    trainable = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    return trainable or isinstance(value, torch.nn.Parameter)
