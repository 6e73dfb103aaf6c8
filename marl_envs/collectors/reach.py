"""Finding the networks and generators behind a policy, which may be any callable."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType
from typing import Any

import torch

_DEPTH = 4
_MOST_ITEMS = 1000
_LIBRARIES = sys.stdlib_module_names | {"marl_envs", "numpy", "tensordict", "torch", "torchrl"}


def reachable(policy: object, opaque: tuple[type, ...] = ()) -> dict[str, Any]:
    """Return `policy` and what it refers to, through attributes, containers, closures and globals, by dotted name.

    The same code gives the same names in any process. Instances of `opaque` are not looked into.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    layer = [("policy", policy)]
    for _ in range(_DEPTH + 1):
        below: list[tuple[str, Any]] = []
        for name, value in layer:
            if id(value) in seen or isinstance(value, type) or inspect.ismodule(value):
                continue
            seen.add(id(value))
            found[name] = value
            if isinstance(value, torch.nn.Module):
                layer += [(f"{name}.{label}", child) for label, child in value.named_children()]
            if not isinstance(value, opaque):
                below += [(f"{name}.{label}", part) for label, part in _inside(value)]
        layer = below
    return found


def _inside(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict):
        for index, (key, item) in enumerate(islice(value.items(), _MOST_ITEMS)):
            yield (key if isinstance(key, str | int | tuple) else index), item
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:_MOST_ITEMS])
    elif inspect.isfunction(value):
        names = list(_names(value.__code__))
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                yield from _through_modules(name, cell.cell_contents, names, _DEPTH)
        for name in () if _in_a_library(value.__globals__.get("__name__")) else names:
            if name in value.__globals__:
                yield from _through_modules(name, value.__globals__[name], names, _DEPTH)
        yield from enumerate(value.__defaults__ or ())
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, functools.partial):
        yield from [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    elif inspect.ismethod(value) or inspect.isbuiltin(value):
        yield from [("self", value.__self__), ("func", getattr(value, "__func__", None))]
    elif not isinstance(value, torch.Tensor):
        yield from list(getattr(value, "__dict__", {}).items())
        for name in ("forward", "__call__"):
            if inspect.isfunction(method := getattr(type(value), name, None)):
                yield name, method


def _through_modules(name: str, value: Any, names: list[str], depth: int) -> Iterator[tuple[str, Any]]:
    """Yield `value` or, of one of the user's Python modules, the attributes that code with these `names` may read."""
    if not inspect.ismodule(value):
        yield name, value
    elif depth and not _in_a_library(value.__name__):
        for attribute in names:
            if attribute in vars(value):
                yield from _through_modules(f"{name}.{attribute}", vars(value)[attribute], names, depth - 1)


def _in_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
