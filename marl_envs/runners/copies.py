"""Building the copies in a runner, and what a runner asks of each one. All of it can run in a worker."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from marl_envs.envs import EnvBase
from marl_envs.memory import require_memory
from marl_envs.saving import State
from marl_envs.specs import EnvSpecs

Factory = Callable[[], EnvBase]

# Far below what any env object takes, generators and specs included.
_LEAST_BYTES_A_COPY = 16_384


@dataclass(frozen=True)
class Profile:
    """What a runner must know of a copy that it has built."""

    specs: EnvSpecs
    run_type_checks: bool
    seed: int | None
    identity: str
    caveat: str | None
    unlocked: bool


def listed_factories(n: int, factory: Factory | Sequence[Factory]) -> list[Factory]:
    """Return one factory for each of `n` copies."""
    if operator.index(n) < 1:
        raise ValueError(f"A runner needs at least one env, got n={n}.")
    require_memory(n * _LEAST_BYTES_A_COPY, f"A batch of {n:,} envs")
    factories = list(factory) if isinstance(factory, Sequence) else [factory] * n
    if len(factories) != n:
        raise ValueError(f"Got {len(factories)} factories for {n} envs. Give one, or one for each env.")
    for each in factories:
        if not callable(each):
            raise TypeError(f"A runner takes a function that builds an env, such as `lambda: Arena()`; got {each!r}.")
    return factories


def built(factory: Factory) -> EnvBase:
    env = factory()
    if not isinstance(env, EnvBase):
        raise TypeError(f"The factory returned {type(env).__name__}, not an EnvBase. Wrap a simulator in its adapter.")
    env._own_batch()
    return env


def require_room(first: EnvBase, n: int) -> None:
    """Refuse a batch of `n` envs like `first` if even one step of it could not fit."""
    require_memory(n * first._ledger.layout.transition_nbytes, f"One step of {n:,} envs", first.device)


def profile(env: EnvBase, _: None = None) -> Profile:
    specs, unlocked = env._ledger.layout.specs, env._hides_unlocked or not env.batch_locked
    return Profile(specs, env.run_type_checks, env._last_seed, env._identity(), env._runner_caveat(), unlocked)


def seed(env: EnvBase, seeding: tuple[int, bool]) -> None:
    env.set_seed(*seeding)


def render(env: EnvBase, index: int) -> np.ndarray:
    return env._render(index)


def save(env: EnvBase, _: None) -> State:
    return env._save_whole()


def restore(env: EnvBase, state: State) -> None:
    env._restore_whole(state)


def call(env: EnvBase, request: tuple[str, tuple[Any, ...], dict[str, Any]]) -> Any:
    name, args, kwargs = request
    return operator.attrgetter(name)(env)(*args, **kwargs)


def get_attr(env: EnvBase, name: str) -> Any:
    return operator.attrgetter(name)(env)


def set_attr(env: EnvBase, change: tuple[str, Any]) -> None:
    """Set an attribute on the object that has it: set on a wrapper, it would only hide the real one."""
    path, _, name = change[0].rpartition(".")
    holder: Any = operator.attrgetter(path)(env) if path else env
    absent = object()
    while inspect.getattr_static(holder, name, absent) is absent:
        inner = getattr(holder, "base_env", None)
        inner = getattr(holder, "unwrapped", holder) if inner is None else inner
        if inner is holder:
            raise AttributeError(
                f"Neither {type(env).__name__} nor anything that it wraps has an attribute {change[0]!r}."
            )
        holder = inner
    setattr(holder, name, change[1])
