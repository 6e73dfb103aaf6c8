"""Makes an env from its id."""

import contextlib
import difflib
import functools
import operator
import pkgutil
import re
import warnings
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from marl_envs.envs import EnvBase
from marl_envs.factories import Factory
from marl_envs.option_texts import is_bare_text, option_value
from marl_envs.options import parameters, simulator_options
from marl_envs.runners import ParallelEnv, SerialEnv

_GROUP = "marl_envs.adapters"
_WORKER_OPTIONS = ("timeout", "restart", "start_method")
# The families that `backend="torch"` plays, by the start of their ids.
_IN_TORCH: dict[str, str] = {
    "lbforaging:": "marl_envs.games.foraging:Foraging",
    "overcooked:": "marl_envs.games.overcooked:Overcooked",
    "pettingzoo:mpe/": "marl_envs.games.mpe:Mpe",
    "rware:": "marl_envs.games.warehouse:Warehouse",
}


def make(
    id: str, num_envs: int | None = None, num_workers: int | None = 0, seed: int | None = None, **kwargs: Any
) -> EnvBase:
    """Build the env `"<adapter>:<name>"`, with batch `[num_envs]`. Other keywords go to the adapter.

    Args:
        id: or `"file.py:factory"` or `"module:factory"`, for a function or class of your own that builds an env. One
            that has a `num_envs` argument batches natively.
        num_envs: None gives an unbatched env, or a batch of one from a natively batched simulator.
        num_workers: the number of processes for the copies; 0 keeps them in this one, and None uses every core.
            The data is the same either way.
        kwargs: `timeout`, `restart` and `start_method` go to the `ParallelEnv`, and so need workers. A game that has
            an option of one of those names gets it instead. `backend="torch"` plays MPE, Level-Based Foraging, RWARE
            or Overcooked as a batch of tensors, in place of the Python original.

    >>> make("pettingzoo:mpe/simple_spread", num_envs=4, seed=0).group_map
    {'agents': ['agent_0', 'agent_1', 'agent_2']}
    """
    adapter, name = find_adapter(id, kwargs.pop("backend", None) if has_torch_backend(id) else None)
    if num_envs is not None and operator.index(num_envs) < 1:
        raise ValueError(f"num_envs must be at least 1, got {num_envs}.")
    if num_workers is not None and operator.index(num_workers) < 0:
        raise ValueError(f"num_workers must be 0 or more, got {num_workers}.")
    natively_batched = getattr(adapter, "natively_batched", False)
    if natively_batched and num_workers:
        warnings.warn(
            f"{id} is batched by its simulator and runs in this process; num_workers is unused.", stacklevel=2
        )
    elif num_envs is None and num_workers:
        raise ValueError("num_workers shares out a batch of envs, so it needs num_envs.")
    env: EnvBase
    if natively_batched or num_envs is None or num_workers == 0:
        try:
            if natively_batched:
                size = num_envs or getattr(adapter, "default_num_envs", 1)
                return adapter(name, num_envs=size, seed=seed, **kwargs)
            if num_envs is None:
                return adapter(name, seed=seed, **kwargs)
            env = SerialEnv(num_envs, functools.partial(adapter, name, **kwargs))
        except (TypeError, ValueError) as error:
            if refused := _worker_options_named(error, kwargs):
                advice = "It always runs in this process." if natively_batched else "Pass num_envs and num_workers."
                raise ValueError(
                    f"{id} refused {refused[0]}={kwargs[refused[0]]!r}, and has no worker processes for it to apply "
                    f"to. {advice} ({error})"
                ) from error
            raise
    else:
        for_workers = {key: kwargs.pop(key) for key in _for_workers(adapter, name, kwargs)}
        factory = functools.partial(adapter, name, **kwargs)
        env = ParallelEnv(num_envs, factory, num_workers and min(num_workers, num_envs), **for_workers)
    if seed is not None:
        env.set_seed(seed)
    return env


def _for_workers(adapter: Any, name: str, options: dict[str, Any]) -> list[str]:
    """List the options that go to the `ParallelEnv`. This builds one copy, to see whether the game takes them."""
    keys = [key for key in _WORKER_OPTIONS if key in options and key not in parameters(adapter)]
    if not keys:
        return []
    try:
        copy = adapter(name, **{key: value for key, value in options.items() if key not in keys})
    except TypeError as error:
        if not (required := _worker_options_named(error, options)):
            raise
        return [key for key in keys if key not in required]
    with copy:
        return [key for key in keys if key not in simulator_options(copy)]


def _worker_options_named(error: Exception, options: dict[str, Any]) -> list[str]:
    # Gymnasium appends every option to a message, after the cause.
    cause = str(error).partition(" was raised from ")[0]
    return [key for key in _WORKER_OPTIONS if key in options and re.search(rf"\b{key}\b", cause)]


def adapters() -> list[str]:
    """Return the names of the installed adapters."""
    return sorted(entry_points(group=_GROUP).names)


def load_adapter(name: str) -> Any:
    """Return the class that an installed package registered under `name`."""
    return entry_points(group=_GROUP)[name].load()


def parse_options(id: str, texts: Mapping[str, str]) -> dict[str, Any]:
    """Read options that were typed as text, as the command line does, and return them as `make` takes them.

    >>> parse_options("smax:3m", {"max_steps": "20"})
    {'max_steps': 20}
    """
    declared = parameters(find_adapter(id, "torch" if texts.get("backend") == "torch" else None)[0])
    # A word such as `no` is text or a boolean depending on the option's type, which only a built game reveals.
    unknown = sorted(key for key, text in texts.items() if key not in declared and is_bare_text(text))
    options = {key: option_value(key, text, declared.get(key)) for key, text in texts.items() if key not in unknown}
    if unknown:
        # This build may fail for lack of an option. The real build reports any other failure or warning.
        with (
            contextlib.suppress(Exception),
            warnings.catch_warnings(action="ignore"),
            make(id, seed=0, **options) as env,
        ):
            declared = simulator_options(env)
    return options | {key: option_value(key, texts[key], declared.get(key)) for key in unknown}


def has_torch_backend(id: str) -> bool:
    """Say whether `id` is of a family that `backend="torch"` plays."""
    return str(id).startswith(tuple(_IN_TORCH))


def is_natively_batched(id: str, backend: str | None = None) -> bool:
    """Say whether `make(id, backend=backend)` steps its whole batch as tensors, and so has no use for workers.

    >>> is_natively_batched("rware:tiny-2ag"), is_natively_batched("rware:tiny-2ag", "torch")
    (False, True)
    """
    return getattr(find_adapter(id, backend if has_torch_backend(id) else None)[0], "natively_batched", False)


def find_adapter(id: str, backend: str | None = None) -> tuple[Any, str]:
    """Split an id into what builds it (an adapter, a torch game or a user's factory) and the name within that."""
    if not isinstance(id, str):
        raise TypeError(f"An id is a string such as 'vmas:navigation', got {type(id).__name__}.")
    if backend not in (None, "python", "torch"):
        raise ValueError(f"backend must be 'python' or 'torch', got {backend!r}.")
    for start, game in _IN_TORCH.items() if backend == "torch" else ():
        if id.startswith(start):
            return pkgutil.resolve_name(game), id.removeprefix(start)
    prefix, colon, name = id.partition(":")
    known = adapters()
    if colon and prefix in known:
        return load_adapter(prefix), name
    near = [f"{other}:{name}" for other in difflib.get_close_matches(prefix, known)] if colon else _ids_like(id, known)
    hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    unknown = f"Unknown id {id!r}. {hint}An id is '<adapter>:<name>' or 'file.py:factory'. The adapters are {known}."
    if not colon:
        raise ValueError(unknown)
    return Factory(id, otherwise=f" {unknown}"), name


def _ids_like(name: str, known: list[str]) -> list[str]:
    ids = []
    for prefix in known:
        try:
            names: list[str] = getattr(load_adapter(prefix), "available", list)()
        except ImportError:
            continue
        near = difflib.get_close_matches(name, names, n=2, cutoff=0.7)
        ids += [f"{prefix}:{other}" for other in near]
    return ids
