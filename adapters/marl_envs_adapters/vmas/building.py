"""Builds a simulator from a name, a scenario or a built env, and refuses bad arguments."""

import copy
import difflib
import gc
import importlib
import importlib.util
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import marl_envs as me
from marl_envs.counts import checked_count
from marl_envs.objects.code import module_of, names
from marl_envs_adapters._install import require
from marl_envs_adapters._naming import unknown_name
from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.finder import ScenarioReach
from marl_envs_adapters.vmas.private import RESET_HOOKS, STEP_HOOKS, Sim, in_simulator
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng
from marl_envs_adapters.vmas.state import tensors, walk

_SWITCHES = ("continuous_actions", "multidiscrete_actions", "clamp_actions", "grad_enabled")
SIMULATOR_OPTIONS = ("max_steps", *_SWITCHES, "dict_spaces", "terminated_truncated")
_users: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def bundled() -> dict[str, str]:
    """Return the module of each scenario that comes with VMAS, by name, without importing VMAS."""
    spec = importlib.util.find_spec("vmas")
    if spec is None or spec.origin is None:
        return {}
    home = Path(spec.origin).parent
    files = sorted((file for file in home.glob("scenarios/**/*.py") if file.stem != "__init__"), key=lambda f: f.stem)
    return {file.stem: ".".join(("vmas", *file.relative_to(home).with_suffix("").parts)) for file in files}


def is_built(source: Any) -> bool:
    return isinstance(source, require("vmas.simulator.environment", "vmas").Environment)


def scenario_of(source: Any) -> Any:
    """Return the scenario object for a name, a scenario class, a scenario or a built env."""
    base = require("vmas.simulator.scenario", "vmas").BaseScenario
    if isinstance(source, str):
        modules = bundled()
        if (name := source.removesuffix(".py")) not in modules:
            raise unknown_name("VMAS scenario", source, modules)
        return importlib.import_module(modules[name]).Scenario()
    if isinstance(source, type) and issubclass(source, base):
        return source()
    if is_built(source):
        return source.scenario
    if not isinstance(source, base):
        raise TypeError(
            f"VmasEnv takes a scenario's name, a BaseScenario, or what vmas.make_env returns with no wrapper. "
            f"Got {source!r}."
        )
    return source


def name_of(scenario: Any) -> str:
    """Return a bundled scenario's name, or the class name of any other."""
    cls = type(scenario)
    return Path(cls.make_world.__code__.co_filename).stem if cls.__name__ == "Scenario" else str(cls.__name__)


def claim(scenario: Any, env: Any) -> None:
    """Note that `env` runs `scenario`, unless another env does. A second world would replace the first one."""
    if id(scenario) in _users:
        gc.collect()
    user = _users.get(id(scenario))
    if user is not None and not user.is_closed and "unwrapped" in vars(user):
        raise ValueError(
            f"This {name_of(scenario)} object already runs in another VmasEnv, and holds that env's world. "
            "Give each env a scenario object of its own, or pass the class."
        )
    _users[id(scenario)] = env


def require_switches(options: dict[str, Any]) -> None:
    """Refuse a string for an option that is on or off, since even "False" would turn it on."""
    for name in (*SIMULATOR_OPTIONS[1:], "compile", "pad", "fast_resets"):
        if isinstance(options.get(name), str):
            raise TypeError(f"{name} must be True or False, got {options[name]!r}.")


class _Keyword(str):
    """A keyword that notes when it is looked up in a dict, which finds keywords whose names the scenario computes."""

    found = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        equal = str.__eq__(self, other)
        self.found |= equal is True
        return equal


@contextmanager
def checked_keywords(scenario: Any, keywords: dict[str, Any], constructor: Any) -> Iterator[dict[str, Any]]:
    """Yield the keywords to build with. Afterwards, refuse any that the scenario neither names nor looked up."""
    reach, named = ScenarioReach(scenario, ("make_world", *RESET_HOOKS, *STEP_HOOKS)), set[str]()
    for code in (function.__code__ for function in reach.functions if not in_simulator(module_of(function))):
        named.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        named.update(filter(str.isidentifier, names(code).strings) if "kwargs" in code.co_varnames else ())
    doubtful = {key: _Keyword(key) for key in keywords if key not in named}

    def refusal(unused: list[str]) -> TypeError:
        known = {*named, *SIMULATOR_OPTIONS, *inspect.signature(constructor).parameters} - {
            *unused,
            "self",
            "batch_dim",
        }
        near = [match for key in unused for match in difflib.get_close_matches(key, sorted(known), n=2)]
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        return TypeError(
            f"The VMAS scenario {name_of(scenario)!r} takes no keyword {', '.join(map(repr, unused))}.{hint}"
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="Scenario kwargs: ")
        try:
            yield {doubtful.get(key, key): value for key, value in keywords.items()}
        except UserWarning as warning:
            if not str(warning).startswith("Scenario kwargs: "):
                raise
            raise refusal([key for key in keywords if f"{key!r}: " in str(warning)]) from None
    unused = [key for key, keyword in doubtful.items() if not keyword.found]
    if unused := [key for key in unused if not (key in reach.names and _kept(scenario, key, keywords[key]))]:
        raise refusal(unused)


def _kept(scenario: Any, key: str, value: Any) -> bool:
    """Say whether the scenario stored a keyword without looking it up, as `self.config = kwargs` does."""
    holders = (getattr(each, "__dict__", each) for each in (scenario, *vars(scenario).values()))
    return any(isinstance(holder, dict) and key in holder and holder[key] is value for holder in holders)


def require_reset_options(scenario: Any, options: Mapping[str, Any]) -> None:
    """Refuse options that the scenario's `reset_world_at` does not take as keywords."""
    try:
        inspect.signature(scenario.reset_world_at).bind_partial(None, **options)
    except TypeError as error:
        raise TypeError(
            f"The VMAS scenario {name_of(scenario)!r} cannot take the reset options {sorted(options)}: its "
            f"reset_world_at {error}. Give that method such keywords, or set attributes on env.scenario instead."
        ) from None


def build(
    scenario: Any,
    num_envs: int,
    device: torch.device,
    options: dict[str, Any],
    keywords: dict[str, Any],
    reset_options: Mapping[str, Any],
    first_reset: Callable[[Sim], None],
) -> Sim:
    """Build a simulator with VMAS's `options` and the scenario's `keywords`."""
    options = {"continuous_actions": not options.get("multidiscrete_actions"), **options}
    if options["continuous_actions"] and options.get("multidiscrete_actions"):
        raise ValueError("Actions cannot be both continuous and multi-discrete. Leave out continuous_actions=True.")
    if options.get("max_steps") is not None:
        options["max_steps"] = checked_count("max_steps", options["max_steps"], 1)
    options |= {"device": device, **keywords}
    if num_envs > 100_000:
        with ScenarioRng(0, device).installed():
            sample = private.build(copy.deepcopy(scenario), 7, options, reset_options)
        # The state, a step's results and a pool of starts are all held at once.
        needed = 3 * num_envs * sum(value.nbytes // 7 for value in tensors(walk(sample)).values() if 7 in value.shape)
        me.require_memory(needed, f"The VMAS scenario {name_of(scenario)!r} with num_envs={num_envs:,}", device)
    return private.build(scenario, num_envs, options, reset_options, first_reset)
