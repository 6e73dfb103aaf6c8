"""Decides whether some objects' code can draw from the global generators, without running it.

When the search cannot tell, it says yes. That only costs time, whereas a wrong no would keep a seed from repeating.
"""

import random
import re
import threading
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from marl_envs.objects import code
from marl_envs.objects.generators import HOST_GENERATORS
from marl_envs.objects.places import Path, Place, is_plain, kind_of

_FUNCTIONS = [getattr(module, name) for module in (random, np.random) for name in module.__all__]
_DRAWS = {id(each) for each in _FUNCTIONS if not isinstance(each, type) and each is not np.random.default_rng}
_DRAWS |= set(map(id, (random, np.random, HOST_GENERATORS["python"], HOST_GENERATORS["numpy"])))
_TORCH_DRAW = re.compile(
    r"rand(n|int|perm)?(_like)?|normal|multinomial|bernoulli|poisson|binomial|(manual_)?seed|default_generator"
    r"|\w*dropout\w*|gumbel_softmax|rrelu|distributions|init|random",
    re.IGNORECASE,
)
_TENSOR_DRAW = re.compile(r"(uniform|(log_)?normal|random|exponential|geometric|cauchy)_|bernoulli_?|multinomial")
_RUNS_UNSEEN_CODE = frozenset({"eval", "exec", "__import__", "import_module", "spec_from_file_location"})
# These kinds of library draw only through the functions above, or within an `IsolatedRng`, so their code is not read.
_NOT_READ = ("core", "graphics")


def draws_globally(*users: object, trusted: tuple[str, ...] = (), counting_torch: bool = True) -> bool:
    """Say whether a method of one of `users` may draw from a global generator, or seed it.

    The code of the modules and packages that `trusted` names is not read.

    >>> draws_globally({"noise": np.random}), draws_globally({"noise": np.random.default_rng()})
    (True, False)
    """
    prefixes, found = tuple(f"{name}." for name in trusted), False

    def reads(module: str) -> bool:
        return code.library_kind(module) not in _NOT_READ and not f"{module}.".startswith(prefixes)

    def enter(_: Path, place: Place) -> bool:
        nonlocal found
        value = place.get()
        found = found or id(value) in _DRAWS or _is_unknown(place) or (counting_torch and _is_torch_draw(value))
        if not found and type(value) is FunctionType and reads(module := code.module_of(value)):
            if code.library_kind(module) == "science":
                # These are too large to read. A function of theirs that can draw takes a seed, which is optional.
                parameters = value.__code__.co_varnames[: value.__code__.co_argcount + value.__code__.co_kwonlyargcount]
                found = not {"random_state", "rng", "seed"}.isdisjoint(parameters)
                return hasattr(value, "__wrapped__")
            used = code.names(value.__code__).mentioned
            found = not code.is_library(module) and bool(used & _RUNS_UNSEEN_CODE or used >= {"sys", "modules"})
            if counting_torch and ("torch" in value.__globals__ or not code.is_installed(module)):
                found = found or any(map(_TENSOR_DRAW.fullmatch, used))
        return not found and _may_hold_code(value)

    hooks = {"step", "reset", "forward", *(name for user in users for cls in type(user).__mro__ for name in vars(cls))}
    reach = code.Reach({"users": list(users)}, hooks, enter=enter, reads=reads, exhaustive=True)
    # Code that passes NumPy around, or imports it inside a function, shows only by its names that it takes `random`.
    passes_numpy = "random" in reach.names and any(place.get() is np for place in reach.places.values())
    return found or passes_numpy or not reach.complete


def _may_hold_code(value: Any) -> bool:
    """Say whether to look inside `value`. Plain data is skipped, and so are adapters, which have their own streams."""
    if kind_of(value) == "dict":  # A dict with `__spec__` is all the globals of a module.
        return not ("__spec__" in value or (type(value) is dict and all(map(is_plain, value.items()))))
    if type(value) in (list, set):
        return not all(map(is_plain, value))
    is_adapter = code.module_of(type(value)).startswith("marl_envs_adapters.")
    return not (is_adapter or issubclass(type(value), FrameType | threading.Thread))


def _is_unknown(place: Place) -> bool:
    """Say whether the value at `place` is known only once an import or a proxy has run, and may then draw."""
    value, function = place.get(), place.owner
    if type(value) is not code.Unloaded:
        return code.is_lazy_import(value) and code.library_kind(code.module_of(value)) != "graphics"
    # In an installed game, a proxy is the handle of a native library, and a late import for rendering is a viewer.
    is_harmless = value.module is None or "render" in f"{function.__name__} {value.module}"
    if is_harmless and code.is_installed(code.module_of(function)):
        return False
    return value.module is None or code.library_kind(value.module) not in _NOT_READ


def _is_torch_draw(value: Any) -> bool:
    """Say whether `value` is a function, class, layer or module of torch that can draw."""
    kind = type(value)
    if kind is ModuleType:
        path = code.module_of(value).split(".")
    else:
        named = value if issubclass(kind, type | FunctionType | BuiltinFunctionType) else kind
        path = f"{getattr(named, '__module__', '')}.{named.__name__}".split(".")
    if any(value is each for each in (torch, torch.nn, torch.nn.functional, torch.default_generator)):
        return True
    is_method = kind is BuiltinFunctionType and bool(_TENSOR_DRAW.fullmatch(path[-1]))
    return is_method or (path[0] == "torch" and any(map(_TORCH_DRAW.fullmatch, path)))
