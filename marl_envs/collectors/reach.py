"""Finding the networks and generators behind a policy, which may be any callable."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from itertools import islice
from types import CodeType
from typing import Any

import torch

_DEPTH = 4
_MOST_ITEMS = 1000


def reachable(policy: object, skip: type | tuple[type, ...] = ()) -> dict[str, Any]:
    """Return `policy` and what it refers to, through attributes, containers, closures and globals, by dotted name.

    The same code gives the same names in any process. Instances of `skip` are left out, with all behind them.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    layer = [("policy", policy)]
    for _ in range(_DEPTH + 1):
        below: list[tuple[str, Any]] = []
        for name, value in layer:
            if id(value) in seen or isinstance(value, (type, skip)) or inspect.ismodule(value):
                continue
            seen.add(id(value))
            found[name] = value
            if isinstance(value, torch.nn.Module):
                layer += [(f"{name}.{label}", child) for label, child in value.named_children()]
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
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                yield name, cell.cell_contents
        yield from ((name, value.__globals__[name]) for name in _names(value.__code__) if name in value.__globals__)
        yield from enumerate(value.__defaults__ or ())
        yield from (value.__kwdefaults__ or {}).items()
    elif isinstance(value, functools.partial):
        yield from [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    elif inspect.ismethod(value) or inspect.isbuiltin(value):
        yield "self", value.__self__
    elif not isinstance(value, torch.Tensor):
        yield from list(getattr(value, "__dict__", {}).items())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
