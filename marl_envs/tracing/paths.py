"""The places in Python objects that hold values, and the paths to them."""

import enum
import types
from operator import is_
from typing import Any

import numpy as np
import torch

Path = tuple[str | int, ...]

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic, torch.device, torch.dtype)


class Attributes:
    """The holder of attributes that live outside a `__dict__`: those of `__slots__`, classes and closure cells."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getitem__(self, name: str) -> Any:
        return getattr(self.target, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.target, name, value)


class Items:
    """The holder of the items of the tuple in `holder[key]`. Setting one puts a new tuple there."""

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    def __getitem__(self, index: int) -> Any:
        return self.holder[self.key][index]

    def __setitem__(self, index: int, value: Any) -> None:
        old = self.holder[self.key]
        if old[index] is not value:
            self.holder[self.key] = getattr(type(old), "_make", type(old))((*old[:index], value, *old[index + 1 :]))


def declared_slots(cls: type) -> list[str]:
    """Return the attributes that a class keeps in `__slots__`."""
    if not hasattr(cls, "__slots__"):
        return []
    members = (member for base in cls.__mro__ if vars(base).get("__slots__") for member in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """Return the cells of a function's closure by name, but for those that are not bound yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != types.CellType()}


def refill(container: Any, content: Any) -> None:
    """Make a list, deque, set or dict hold the very objects in `content`. It is emptied only if its keys differ."""
    if len(container) != len(content) or not all(map(is_, container, content)):
        container.clear()
        container.update(content) if isinstance(container, dict | set) else container.extend(content)
    elif isinstance(container, dict):
        for key, value in content.items():
            if container[key] is not value:
                container[key] = value


def show(path: Path) -> str:
    """Spell a path for a message, such as `scenario.goals[0]`."""
    return str(path[0]) + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path[1:])
