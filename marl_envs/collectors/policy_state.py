"""Keeps track of a policy's state: what was declared, what it refers to, and what its calls were seen to use."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from marl_envs import rng
from marl_envs.collectors.dry_run import undisturbed
from marl_envs.collectors.policies import NamedParts, NotPartOfAPolicy, PolicyParts, members
from marl_envs.collectors.watching import WeightWatcher, parameters_of
from marl_envs.envs.policy import Policy, call_policy
from marl_envs.leaves import Nodes, cloned, flatten, nest
from marl_envs.saving import State, plain_copy
from marl_envs.tracing.paths import refill
from marl_envs.workers.compiled import eager_name

# Watching slows a call, so after the first few only one in so many is watched. A prime avoids a policy's own periods.
_WATCH_FIRST, _WATCH_EVERY = 16, 127


class PolicyState(NotPartOfAPolicy):
    """The weights and generators of the policy that a collector plays.

    Args:
        declared: a collector's `policy_state`.
    """

    def __init__(self, declared: Mapping[str, Any] | None) -> None:
        self.declared = _checked(declared)
        self.hidden: list[Any] = []
        """The modules and parameters that a call has used, and that no search finds, as behind `functools.cache`."""
        self._sample: State | None = None
        """An input on which the policy used weights that it did not have before."""
        self._known: dict[int, Any] | None = None
        self._calls, self._can_watch = 0, True

    def named(self) -> dict[str, Any]:
        return {f"policy.<used {index}>": part for index, part in enumerate(self.hidden)} | self.declared

    def parts(self, policy: Policy | None) -> PolicyParts:
        return PolicyParts(policy, self.named())

    def expect(self, parts: PolicyParts) -> None:
        """Take the weights of `parts` as all that there are, until a call uses another."""
        layers = parts.layers().values()
        weights = [*parts.parameters.values(), *(each for layer in layers for each in layer.parameters(False))]
        self._known = {id(weight): weight for weight in weights}
        # Under a watcher, compiled code would be compiled again, and attention takes a path that rounds differently.
        attends = any(isinstance(layer, torch.nn.MultiheadAttention) for layer in layers)
        self._can_watch = not (attends or parts.reach.has_compiled_parts)

    def call(self, policy: Policy, td: TensorDictBase) -> Any:
        """Return `policy(td)`. Now and then, watch the call for weights that are new."""
        self._calls += 1
        if self._known is None:
            self.expect(self.parts(policy))
        if not self._can_watch or (self._calls > _WATCH_FIRST and self._calls % _WATCH_EVERY):
            return call_policy(policy, td)
        return self._watched_call(policy, td)

    def try_out(self, policy: Policy, sample: State) -> None:
        """Call `policy` on `sample`, moving no generator, so that it builds and shows the weights that it uses."""
        self.expect(parts := self.parts(policy))
        devices = [weight.device for weight in parts.weights().values() if isinstance(weight, Tensor)]
        device = devices[0] if devices else torch.device("cpu")
        leaves = {key: value.to(device, copy=True) for key, value in sample["leaves"].items()}
        compiled = parts.reach.has_compiled_parts
        eagerly = torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext()
        with eagerly, undisturbed(policy), torch.no_grad():
            self._watched_call(policy, nest(leaves, sample["nodes"], device))
        self._sample = sample

    def state_dict(self, policy: Policy | None) -> State:
        return self.parts(policy).state_dict() | {"sample": self._sample}

    @contextlib.contextmanager
    def loading(self, policy: Policy | None, state: State, exact: bool = True) -> Iterator[None]:
        """Refuse the state of another policy on entry, and load it on exit unless the block raises."""
        parts = self.parts(policy)
        if policy is not None and state.get("sample") and state["weights"].keys() - parts.weights().keys():
            self.try_out(policy, state["sample"])
            parts = self.parts(policy)
        before = [(pool, members(pool)) for pool in parts.pools().values()]
        try:
            parts = self._with_pools_as_saved(policy, parts, state)
            namings = [parts, *parts.other_namings()]
            _require_match(namings, state, exact)
            yield
        except BaseException:
            for pool, items in before:
                _refill(pool, items)
            raise
        for naming in namings:
            naming.load_state_dict(state)

    @contextlib.contextmanager
    def with_weights(self, policy: Policy | None, state: State) -> Iterator[None]:
        """Within the block, give the policy the weights of a `state` that is known to be its own."""
        parts = self.parts(policy)
        pools = [(pool, members(pool)) for pool in parts.pools().values()]
        own = plain_copy(parts.state_dict(), "policy")
        try:
            resized = self._with_pools_as_saved(policy, parts, state)
            resized.load_arrays(state)
            for naming in (resized, *resized.other_namings()):
                naming.load_weights(state["weights"])
            yield
        finally:
            for pool, items in pools:
                _refill(pool, items)
            parts.load_arrays(own)
            parts.load_weights(own["weights"])

    def _on_new_weights(self, policy: Policy, found: list[Any], sample: State) -> None:
        self.expect(self.parts(policy))
        self.hidden += self._unknown(found)
        self._sample = sample
        self.expect(self.parts(policy))

    def _unknown(self, found: list[Any]) -> list[Any]:
        return [part for part in found if any(id(each) not in (self._known or ()) for each in parameters_of(part))]

    def _watched_call(self, policy: Policy, td: TensorDictBase) -> Any:
        nodes: Nodes = {(): td.batch_size}
        leaves = flatten(td, nodes)
        with WeightWatcher(self._known or ()) as watcher:
            result = call_policy(policy, td)
        if found := watcher.found():
            self._on_new_weights(policy, found, {"leaves": cloned(leaves), "nodes": nodes})
        return result

    def _with_pools_as_saved(self, policy: Policy | None, parts: PolicyParts, state: State) -> PolicyParts:
        """Give each pool the members that it had. One that is missing starts as a copy of a module of its shape."""
        saved = state.get("pools", {})
        pools = {name: pool for name, pool in parts.pools().items() if name in saved}
        changed = [name for name, pool in pools.items() if list(members(pool)) != list(saved[name])]
        for name in changed:
            items = members(pools[name])
            for key in saved[name].keys() - items.keys():
                if (twin := _module_like(saved[name][key], state["weights"], [*items.values()], parts)) is not None:
                    items[key] = twin
            _refill(pools[name], {key: items[key] for key in saved[name] if key in items})
        return self.parts(policy) if changed else parts


def shapes_of(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {
        eager_name(f".{name}"): value.shape if isinstance(value, Tensor) and not is_lazy(value) else None
        for name, value in weights.items()
    }


def _module_like(name: str | None, weights: State, first: list[Module], parts: PolicyParts) -> Module | None:
    shapes = shapes_of({key[len(f"{name}.") :]: value for key, value in weights.items() if key.startswith(f"{name}.")})
    candidates = (*first, *parts.layers().values()) if shapes else ()
    return next((copy.deepcopy(each) for each in candidates if shapes_of(each.state_dict()) == shapes), None)


def _refill(pool: Any, items: dict[Any, Any]) -> None:
    refill(pool, items if isinstance(pool, dict) else items.values())


def _require_match(namings: list[NamedParts], state: State, exact: bool) -> None:
    """Refuse a state with other weights or generators. Each may be saved under any of its names."""
    saved_weights = {eager_name(name): value for name, value in state["weights"].items()}
    weights = [naming.weights() for naming in namings]
    kinds = [(saved_weights, weights)] + [(state["generators"], [naming.generators for naming in namings])] * exact
    unsaved: list[str] = []
    for saved, tables in kinds:
        by_name = {name: value for table in tables for name, value in table.items()}
        loaded = {id(by_name[name]) for name in saved if name in by_name}
        missing = [name for name, value in tables[0].items() if name not in saved and id(value) not in loaded]
        # A state without "pools" holds only what the shallow search finds.
        shallow = {id(value) for value in tables[-1].values()}
        unsaved += [name for name in missing if "pools" not in state and id(by_name[name]) not in shallow]
        if odd := sorted({*saved.keys() - by_name.keys(), *missing} - {*unsaved}):
            holder = "the saved one" if odd[0] in saved else "this one"
            raise ValueError(f"This state was saved with a different policy: only {holder} has {odd[0]}.")
    for name, value in (pair for table in weights for pair in table.items()):
        was = saved_weights.get(name)
        sized = isinstance(was, Tensor) and isinstance(value, Tensor) and not is_lazy(value)
        if sized and was is not None and (was.shape, was.dtype) != (value.shape, value.dtype):
            raise ValueError(
                f"This state was saved with a different policy: its {name} is {list(was.shape)} {was.dtype}, "
                f"here it is {list(value.shape)} {value.dtype}."
            )
    if unsaved:
        warnings.warn(
            f"The release that saved this state did not find {unsaved[0]}, so {len(unsaved)} of the policy's weights "
            "and generators keep the values that they have here.",
            stacklevel=2,
        )


def _checked(declared: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(declared, Mapping | None):
        raise TypeError(f'policy_state must be a dict such as {{"actor": network}}, got {type(declared).__name__}.')
    for name, part in (declared or {}).items():
        if not (isinstance(name, str) and (isinstance(part, Module | Tensor) or rng.is_generator(part))):
            raise TypeError(
                f"policy_state maps names to modules, tensors and generators; got {name!r}: {type(part).__name__}."
            )
    return dict(declared or {})
