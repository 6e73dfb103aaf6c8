"""Calling a policy to learn its keys, without moving any generator or running statistic."""

import contextlib
import inspect
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from marl_envs.generators import global_generators_kept


@contextlib.contextmanager
def undisturbed(policy: object) -> Iterator[None]:
    """On exit, restore the global generators, and the generators and module buffers that `policy` refers to."""
    with global_generators_kept(), contextlib.ExitStack() as stack:
        for part in _parts(policy, {}, depth=4):
            if isinstance(part, torch.Generator | np.random.RandomState):
                stack.callback(part.set_state, part.get_state())  # type: ignore[arg-type]
            elif isinstance(part, np.random.Generator):
                stack.callback(setattr, part.bit_generator, "state", part.bit_generator.state)
            elif type(part) is random.Random:
                stack.callback(part.setstate, part.getstate())
            elif isinstance(part, torch.nn.Module):
                for name, buffer in part.named_buffers(recurse=False):
                    if not torch.nn.parameter.is_lazy(buffer):
                        stack.callback(setattr, part, name, buffer)
                        stack.callback(buffer.detach().copy_, buffer.detach().clone())
        yield


def _parts(value: Any, seen: dict[int, Any], depth: int) -> Iterator[Any]:
    """Yield `value` and what it refers to, through attributes, containers, closures and globals."""
    if id(value) in seen or depth < 0 or isinstance(value, torch.Tensor | type) or inspect.ismodule(value):
        return
    seen[id(value)] = value
    yield value
    if isinstance(value, torch.nn.Module):
        for child in value.children():
            yield from _parts(child, seen, depth)
    if isinstance(value, dict | list | tuple):
        inside = list(value.values() if isinstance(value, dict) else value)[:1000]
    elif inspect.isfunction(value):
        inside = [value.__globals__.get(name) for name in value.__code__.co_names] + list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is still empty.
                inside.append(cell.cell_contents)
    else:
        bound = (getattr(type(value), name, None) and getattr(value, name) for name in ("__self__", "args", "keywords"))
        inside = [*getattr(value, "__dict__", {}).values(), *bound]
    for each in inside:
        yield from _parts(each, seen, depth - 1)
