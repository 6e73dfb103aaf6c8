"""What an env keeps from one episode to the next, apart from its simulator: seeds, reset options and set attributes."""

import copy
import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from marl_envs.episodes.arrays import Masks
from marl_envs.episodes.levels import Levels
from marl_envs.episodes.rules import touched_envs
from marl_envs.saving import State, packed, unpacked

Options = dict[str, Any]
_UNSAVED = "unsaved"


@dataclass
class RunState:
    """An env's seeds and settings. They are kept apart from the stepper, which cannot exist until the specs are set."""

    action_rng: torch.Generator
    """The stream of random actions, which must not disturb the env's own."""
    last_seed: int | None = None
    static_seed: bool = False
    reset_options: Options | list[Options] = field(default_factory=dict)
    """For every reset: one dict, or one for each env of the flattened batch."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """The values given to `set_attr`, in the order in which they were last set."""
    replaced_attributes: dict[str, Any] = field(default_factory=dict)
    """The value that each of those attributes had before it was first set."""
    steps: int = 0
    closed: bool = False

    def state_dict(self) -> State:
        attributes = {name: saved_setting(value) for name, value in self.attributes.items()}
        state = {"reset_options": saved_setting(self.reset_options), "attributes": attributes, "steps": self.steps}
        if isinstance(self.reset_options, list):  # Envs that share a dict reset together, which orders their draws.
            first: dict[int, int] = {}
            state["shared_with"] = [first.setdefault(id(own), env) for env, own in enumerate(self.reset_options)]
        return state

    def load_state_dict(self, env: Any, state: State) -> None:
        """Restore the settings in `state` on `env`. Where it has none, the present ones stay."""
        self.steps = state["steps"]
        if "reset_options" in state:
            self.reset_options = loaded_options(state, self.reset_options or None)
        if "attributes" in state:
            values = {
                name: loaded_setting(saved, self.attributes.get(name), f"set_attr({name!r}, ...)")
                for name, saved in state["attributes"].items()
            }
            for name in [name for name in reversed(self.attributes) if name not in values]:
                set_attribute(env, name, self.replaced_attributes.pop(name))
                del self.attributes[name]
            for name, value in values.items():
                self.set_attribute(env, name, value)

    def set_attribute(self, env: Any, name: str, value: Any) -> Any:
        """Set an attribute of `env`, note that it was set, and return its old value."""
        old = set_attribute(env, name, copy.deepcopy(value))
        self.replaced_attributes.setdefault(name, old)
        self.attributes.pop(name, None)
        self.attributes[name] = value
        return old


def checked_options(options: Any, envs: int) -> Options | list[Options]:
    """Return a copy of a caller's reset options: one dict, or a list with one for each of `envs` envs."""
    if isinstance(options, Sequence) and not isinstance(options, str):
        if len(options) != envs:
            raise ValueError(f"Got a list of {len(options)} reset options for {envs} envs. Give one dict, or one each.")
        copies = {id(each): _one_dict(each) for each in options}
        return [copies[id(each)] for each in options]
    return _one_dict(options)


def loaded_options(state: State, present: Any = None) -> Any:
    """Return the reset options in a saved `RunState`. Any that could not be saved must be the `present` ones."""
    options = loaded_setting(state["reset_options"], present, "set_reset_options")
    shared = "shared_with" in state and isinstance(options, list)
    return [options[env] for env in state["shared_with"]] if shared else options


def masks_by_options(levels: Levels, masks: Masks, options: Sequence[Options]) -> Iterator[tuple[Options, Masks]]:
    """Yield each of the `options` of the envs that are to reset, with the part of `masks` for the envs that have it."""
    touched, shares = touched_envs(levels, masks), dict[int, tuple[Options, np.ndarray]]()
    for index in np.flatnonzero(touched).tolist():
        shares.setdefault(id(options[index]), (options[index], np.zeros_like(touched)))[1].flat[index] = True
    for own, envs in shares.values():
        yield own, {key: masks[key] & level.spread(envs) for key, level in levels.items()}


def _one_dict(options: Any) -> Options:
    if options is not None and not (isinstance(options, Mapping) and all(isinstance(name, str) for name in options)):
        raise TypeError(f"Reset options are a dict from names to values, got {options!r:.80}.")
    return copy.deepcopy(dict(options or {}))


def set_attribute(env: Any, name: str, value: Any) -> Any:
    """Set an attribute on `env` or the simulator or scenario inside it, whichever has it, and return its old value."""
    path, _, last = name.rpartition(".")
    holder = operator.attrgetter(path)(env) if path else env
    while not has_own(holder, last):  # Setting it on a wrapper would only hide the real attribute.
        inside = (getattr(holder, link, None) for link in ("base_env", "unwrapped", "scenario"))
        if (inner := next((each for each in inside if each is not None and each is not holder), None)) is None:
            raise AttributeError(f"Neither {type(env).__name__} nor anything that it wraps has an attribute {name!r}.")
        holder = inner
    old = getattr(holder, last, None)
    setattr(holder, last, value)
    return old


def has_own(holder: object, name: str) -> bool:
    """Say whether `holder` has this attribute without asking what it wraps."""
    absent = object()
    return inspect.getattr_static(holder, name, absent) is not absent


def saved_setting(value: Any) -> tuple[str, Any]:
    """Return a setting as plain values. For a function or another object, return only the name of its type."""
    try:
        return packed(value)
    except TypeError:
        return _UNSAVED, type(value).__name__


def loaded_setting(saved: tuple[str, Any], present: Any, setter: str) -> Any:
    """Return the `saved` setting. If it could not be saved, return `present`, which the user must have set again."""
    if saved[0] != _UNSAVED:
        return unpacked(saved)
    if present is None:
        raise ValueError(f"The run had a setting that cannot be saved, a {saved[1]}. Call {setter} before loading.")
    return present
