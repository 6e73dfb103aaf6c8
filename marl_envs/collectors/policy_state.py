"""Saves and loads a policy's state: what was declared, and what the policy refers to."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from marl_envs import rng, upgrade
from marl_envs.collectors.policies import PolicyParts, is_pool, members
from marl_envs.collectors.policy_paths import NotPartOfAPolicy, PolicyReach
from marl_envs.collectors.policy_values import aliases_to_set, outlines, require_no_iterator, used_iterators
from marl_envs.collectors.watching import WeightWatcher
from marl_envs.envs.policy import Policy, call_policy
from marl_envs.objects.places import refill
from marl_envs.saving import State, plain_copy
from marl_envs.workers.compiled import eager_name, is_compiled

# Watching slows a call, so after the first few only one in so many is watched. A prime avoids a policy's own periods.
_WATCH_FIRST, _WATCH_EVERY = 16, 127


class PolicyState(NotPartOfAPolicy):
    """Saves and loads the policy that a collector plays, and watches that none of its weights is missed.

    Args:
        policy: the policy, as it is when the run begins.
        declared: a collector's `policy_state`.
    """

    def __init__(self, policy: Policy | None, declared: Mapping[str, Any] | None) -> None:
        self.declared = _checked(declared)
        self.first = outlines(PolicyReach(policy))
        self._unfound: list[Tensor] = []
        """The parameters that calls have used, and that a search just afterwards did not find."""
        self._known: dict[int, Any] | None = None
        self._calls, self._can_watch = 0, True

    def parts(self, policy: Policy | None) -> PolicyParts:
        return PolicyParts(policy, self.declared)

    def expect(self, parts: PolicyParts) -> None:
        """Take the weights of `parts` as all that there are, until a call uses another."""
        layers = parts.layers().values()
        weights = [*parts.parameters.values(), *(each for layer in layers for each in layer.parameters(False))]
        self._known = {id(weight): weight for weight in weights}
        # Under a watcher, compiled code would be compiled again, and attention takes a path that rounds differently.
        attends = any(isinstance(layer, torch.nn.MultiheadAttention) for layer in layers)
        self._can_watch = not (attends or any(is_compiled(place.get()) for place in parts.reach.places.values()))

    def call(self, policy: Policy, td: TensorDictBase) -> Any:
        """Return `policy(td)`. Now and then, watch the call for weights that are new."""
        self._calls += 1
        if self._known is None:
            self.expect(self.parts(policy))
        if not self._can_watch or (self._calls > _WATCH_FIRST and self._calls % _WATCH_EVERY):
            return call_policy(policy, td)
        with WeightWatcher(self._known or ()) as watcher:
            result = call_policy(policy, td)
        if watcher.found:
            self._on_new_weights(policy, list(watcher.found.values()))
        return result

    def state_dict(self, policy: Policy | None, exact: bool = True) -> State:
        """Return the policy's state, or refuse if it would lack weights that the policy has played with."""
        self.expect(parts := self.parts(policy))
        for weight in self._unfound:
            if id(weight) not in (self._known or ()):
                raise RuntimeError(
                    f"The policy uses a parameter of shape {list(weight.shape)} that it does not hold in an attribute, "
                    "a closure or a global, so the state would lack it. Pass its network to the collector, as in "
                    'policy_state={"actor": network}.'
                )
        if exact:
            require_no_iterator(used_iterators(parts.reach), "saved")
        return parts.state_dict(self.first)

    @contextlib.contextmanager
    def loading(self, policy: Policy | None, state: State, exact: bool = True) -> Iterator[None]:
        """Refuse the state of another policy on entry, and load it on exit unless the block raises."""
        state = state | {"weights": upgrade.name_watched_weights(state["weights"], self.declared)}
        with contextlib.ExitStack() as undo:
            parts = self._with_pools_as_saved(policy, state, undo)
            _require_match(parts, state, exact)
            yield
            undo.pop_all()
        parts.load_state_dict(state, exact)

    @contextlib.contextmanager
    def with_state(self, policy: Policy | None, state: State) -> Iterator[None]:
        """Within the block, give the policy a `state` that is known to be its own."""
        parts = self.parts(policy)
        with contextlib.ExitStack() as undo:
            undo.callback(parts.load_state_dict, plain_copy(parts.state_dict({}), "policy"))
            self._with_pools_as_saved(policy, state, undo).load_state_dict(state)
            yield

    def _on_new_weights(self, policy: Policy, found: list[Tensor]) -> None:
        """Search again, as the policy may have been given another network since the last search."""
        self.expect(self.parts(policy))
        self._unfound = [weight for weight in found if id(weight) not in (self._known or ())] or self._unfound

    def _with_pools_as_saved(self, policy: Policy | None, state: State, undo: contextlib.ExitStack) -> PolicyParts:
        """Give each pool the members that it had. One that is missing starts as a copy of a module of its shape."""
        parts, changed = self.parts(policy), False
        for name, saved in state["pools"].items():
            pool = place.get() if (place := parts.reach.find(name)) else None
            if is_pool(pool) and list(items := members(pool)) != list(saved):
                undo.callback(_refill, pool, dict(items))
                for key in saved.keys() - items.keys():
                    if (twin := _module_like(saved[key], state["weights"], [*items.values()], parts)) is not None:
                        items[key] = twin
                _refill(pool, {key: items[key] for key in saved if key in items})
                changed = True
        parts = self.parts(policy) if changed else parts
        for place, member in (aliases := aliases_to_set(parts.reach, state["values"])):
            undo.callback(place.set, place.get())
            place.set(member)
        return self.parts(policy) if aliases else parts


def _shapes_of(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {
        eager_name(f".{name}"): value.shape if isinstance(value, Tensor) and not is_lazy(value) else None
        for name, value in weights.items()
    }


def _module_like(name: str | None, weights: State, first: list[Module], parts: PolicyParts) -> Module | None:
    shapes = _shapes_of({key[len(f"{name}.") :]: value for key, value in weights.items() if key.startswith(f"{name}.")})
    candidates = (*first, *parts.layers().values()) if shapes else ()
    return next((copy.deepcopy(each) for each in candidates if _shapes_of(each.state_dict()) == shapes), None)


def _refill(pool: Any, items: dict[Any, Any]) -> None:
    refill(pool, items if isinstance(pool, dict) else items.values())


def _require_match(parts: PolicyParts, state: State, exact: bool) -> None:
    """Refuse a state with other weights or generators. Each may be saved under any of its names."""
    found, saved_weights = parts.as_saved(state), {eager_name(name): value for name, value in state["weights"].items()}
    weights, unsaved = found.weights(), list[str]()
    kinds = [(saved_weights, weights, parts.weights()), (state["generators"], found.generators, parts.generators)]
    for saved, places, own in kinds[: 1 + exact]:
        if missing := sorted(saved.keys() - places.keys()):
            raise ValueError(
                f"This state was saved with a different policy: only the saved one has {missing[0]}. If the policy "
                "builds that on its first call, call it once before loading. If it does not hold that in an attribute, "
                "a closure or a global, pass it in policy_state=."
            )
        loaded = {id(places[name]) for name in saved}
        unsaved += [name for name, value in own.items() if name not in saved and id(value) not in loaded]
    for name, was in saved_weights.items():
        sized = isinstance(was, Tensor) and isinstance(value := weights[name], Tensor) and not is_lazy(value)
        if sized and (was.shape, was.dtype) != (value.shape, value.dtype):
            raise ValueError(
                f"This state was saved with a different policy: its {name} is {list(was.shape)} {was.dtype}, "
                f"here it is {list(value.shape)} {value.dtype}."
            )
    if unsaved and not upgrade.excuses_unsaved_parts(state, unsaved):
        raise ValueError(f"This state was saved with a different policy: only this one has {min(unsaved)}.")


def _checked(declared: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(declared, Mapping | None):
        raise TypeError(f'policy_state must be a dict such as {{"actor": network}}, got {type(declared).__name__}.')
    for name, part in (declared or {}).items():
        if not (isinstance(name, str) and (isinstance(part, Module | Tensor) or rng.is_generator(part))):
            raise TypeError(
                f"policy_state maps names to modules, tensors and generators; got {name!r}: {type(part).__name__}."
            )
    return dict(declared or {})
