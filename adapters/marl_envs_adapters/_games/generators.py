"""Keeping a game that draws from the global generators away from the caller's."""

import dis
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_TORCH_DRAWS = (
    torch.rand,
    torch.randn,
    torch.randint,
    torch.randperm,
    torch.normal,
    torch.multinomial,
    torch.bernoulli,
)


def _current() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy()


def _install(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(torch.from_numpy(states[2]))


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """Put the global generators of Python, NumPy and torch back as they were."""
    outer = _current()
    try:
        yield
    finally:
        _install(outer)


class PrivateGenerators:
    """A game's own version of the global generators, and whether it has ever touched them.

    `states` is where they stand, or a seed to start them from. It is replaced, never changed in place.

    >>> private = PrivateGenerators(1)
    >>> with private.installed():
    ...     draw = random.random()
    >>> private.used, draw == random.Random(1).random()
    (True, True)
    """

    def __init__(self, seed: int) -> None:
        self.used = False
        self.states: int | tuple[Any, ...] = seed

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in for the global generators."""
        with global_generators_kept():
            if isinstance(self.states, int):
                random.seed(self.states)
                np.random.seed(self.states % 2**32)
                torch.default_generator.manual_seed(self.states % 2**64)
            else:
                _install(self.states)
            before = None if self.used else _current()
            try:
                yield
            finally:
                after = _current()
                if before:
                    self.used = before[0] != after[0] or pickle.dumps(before[1:]) != pickle.dumps(after[1:])
                if self.used:
                    self.states = after


def names_global_generator(simulator: Any) -> bool:
    """Say whether a method of `simulator` or of its wrappers, or a function of its module that it calls, names a draw
    from a global generator. That finds a game whose first draw comes late, as when something spawns.
    """
    layers: list[Any] = []
    while hasattr(simulator, "__dict__") and not any(simulator is layer for layer in layers):
        layers.append(simulator)
        simulator = vars(simulator).get("env", vars(simulator).get("aec_env"))
    kinds: set[type] = {kind for layer in layers for kind in type(layer).__mro__}
    return any(map(_class_draws, kinds))


@lru_cache(256)
def _class_draws(kind: type) -> bool:
    methods = [getattr(each, "__func__", each) for name, each in vars(kind).items() if name != "__init__"]
    functions = [each for each in methods if isinstance(each, FunctionType)]
    for function in functions:  # It grows as the functions that these call are found.
        for named in _named(function.__code__, function.__globals__):
            if _is_global_draw(named):
                return True
            if isinstance(named, FunctionType) and named.__globals__ is function.__globals__ and named not in functions:
                functions.append(named)
    return False


def _named(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """Yield the global values, and the attributes of modules, that `code` names."""
    value = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            value = scope.get(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            value = vars(value).get(instruction.argval) or sys.modules.get(f"{value.__name__}.{instruction.argval}")
        else:
            value = None
            continue
        # A call of torch's that is given a generator looks like one that is not.
        if "generator" not in _constants(code) or getattr(value, "__module__", None) != "torch":
            yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named(constant, scope)


def _constants(code: CodeType) -> list[Any]:
    return [name for constant in code.co_consts if isinstance(constant, tuple) for name in constant]


def _is_global_draw(value: Any) -> bool:
    if not callable(value):
        return False
    owner = getattr(value, "__self__", None)
    owners = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
    return any(owner is each for each in owners) or any(value is each for each in _TORCH_DRAWS)
