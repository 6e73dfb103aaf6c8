"""Refuses a subclass that hides a name which the library needs, or overrides a method which the library bypasses."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

_SETTINGS = frozenset(
    {"batch_size", "device", "respawn", "group_map", "clipped_keys", "specs"}
    | {"observation_spec", "action_spec", "reward_spec", "done_spec", "input_spec"}
)
STEPPING = ("reset", "step", "step_and_maybe_reset")
"""The public methods that rollouts, runners, transforms and collectors bypass."""
SAVING = ("state_dict", "load_state_dict")
"""The methods for saving, which runners and transforms bypass."""


def no_hook(env: object, tensordict: object) -> NoReturn:
    """The placeholder for `_reset` and `_step` in an env class that does not use these hooks."""
    raise TypeError(f"{type(env).__name__} has no _reset or _step hook. Call reset() or step().")


def check_subclass(cls: type) -> None:
    """Refuse an author's class that hides one of the env's settings, or has a hook that nothing would call."""
    for name in sorted(_SETTINGS):
        if not _is_ours(next(base for base in cls.__mro__ if name in vars(base) or base is object)):
            raise TypeError(
                f"{cls.__name__} defines {name!r} on the class, which hides the env's own {name}. "
                "Set it in __init__ if it is that setting, or else rename it."
            )
    for name in ("_reset", "_step"):
        unused = any(vars(base).get(name) is no_hook for base in cls.__mro__[1:])
        if unused and vars(cls).get(name, no_hook) is not no_hook and f"{name}_row" not in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines {name}, which its base class never calls. Put the change in a Transform, "
                f"in a wrapper of the game, or for a RowEnv in {name}_row."
            )


def is_overridden(env: object, name: str) -> bool:
    """Say whether the method `name` of `env` comes from outside the core: from a subclass, or the instance itself."""
    return name in vars(env) or not _is_ours(next(base for base in type(env).__mro__ if name in vars(base)))


def refuse_overrides(env: object, names: Iterable[str]) -> None:
    """Raise if `env` overrides one of these public methods, because the caller is about to bypass it."""
    for name in names:
        if is_overridden(env, name):
            hooks = (
                "_state_dict and _load_state_dict hooks" if name in SAVING else "_reset and _step hooks, or a Transform"
            )
            raise TypeError(
                f"{type(env).__name__} overrides {name}(), which this call would bypass, as rollouts, runners, "
                f"transforms and collectors do. Put the change in the {hooks}."
            )


def _is_ours(cls: type) -> bool:
    """Say whether `cls` is of the core. The bundled games are not: they subclass it as a user's env does."""
    module = cls.__module__
    return cls is object or (module.startswith("marl_envs.") and not module.startswith("marl_envs.games."))


class SetOnce:
    """An attribute that cannot change once it is set. It defines no `__get__`, so that reading it costs no call."""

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
