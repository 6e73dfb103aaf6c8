"""Keeping a subclass's names from silently replacing those that the core depends on."""

import warnings
from collections.abc import Callable
from typing import Any

_HOOKS = frozenset(
    {"_reset", "_step", "_check_inputs", "_set_seed", "_render", "_close", "_state_dict", "_load_state_dict"}
    | {"_identity", "_reset_row", "_step_row", "_bind_rows"}
)
_SETTINGS = frozenset(
    {"batch_size", "device", "respawn", "group_map", "clipped_keys", "specs"}
    | {"observation_spec", "action_spec", "reward_spec", "done_spec", "input_spec"}
)
_BYPASSED = frozenset({"reset", "step", "step_and_maybe_reset", "rand_action"})


def check_subclass(cls: type) -> None:
    """Refuse an author's class that redefines the core's own names, and warn of overrides that would be bypassed."""
    core = [base for base in cls.__mro__ if base.__module__.startswith("marl_envs.")]
    taken = {name for base in core for name in vars(base)}
    for name in sorted(taken):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        if owner in core or name in _HOOKS or name == "_abc_impl":
            continue
        if name in _SETTINGS:
            raise TypeError(
                f"{cls.__name__} defines {name!r} on the class, which hides the env's own {name}. "
                "Set it in __init__ if it is that setting, or else rename it."
            )
        if name.startswith("_") and "__" not in name:
            raise TypeError(f"{cls.__name__} defines {name!r}, which its base class uses for itself. Rename it.")
        if name in _BYPASSED and owner is cls:
            warnings.warn(
                f"{cls.__name__} overrides {name}(), which rollouts, runners, transforms and collectors do not go "
                "through. Put the change in the _reset and _step hooks, or in a Transform.",
                stacklevel=4,
            )


class SetOnce:
    """An attribute that the constructor sets. With no `__get__`, reading it costs no call."""

    def __init__(self, normalise: Callable[[Any], Any]) -> None:
        self.normalise = normalise

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, env: object, value: Any) -> None:
        value = self.normalise(value)
        if (kept := vars(env).setdefault(self.name, value)) != value:
            raise AttributeError(
                f"This env's {self.name} is {kept}, and cannot become {value}. Pass it to super().__init__()."
            )
