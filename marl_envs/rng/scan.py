"""Finding out whether some objects' code can draw from the global generators, without running it.

The search follows what the objects hold and what their code names, through every module. Where it cannot tell it
says yes, which only costs time.
"""

import dis
import gc
import logging
import random
import re
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from marl_envs.rng.states import global_generators

MODULES = {"numpy": np.random, "python": random}
_FUNCTIONS = {id(f) for m in MODULES.values() for n in m.__all__ if not isinstance(f := getattr(m, n), type)}
_FUNCTIONS.discard(id(np.random.default_rng))
_MAX_OBJECTS, _MAX_ITEMS, _MAX_FUNCTIONS = 50_000, 2_000, 3_000

# The code of these packages is not read: it draws only through the names below, or under an `IsolatedRng`.
_KNOWN = sys.stdlib_module_names | {
    *("numpy", "torch", "tensordict", "marl_envs", "marl_envs_adapters"),
    *("pygame", "pyglet", "matplotlib", "PIL", "cv2", "imageio", "pytest", "_pytest"),
}
_TORCH_DRAW = re.compile(
    r"rand(n|int|perm)?(_like)?|normal|multinomial|bernoulli|poisson|binomial|(manual_)?seed|default_generator"
    r"|\w*dropout\w*|gumbel_softmax|rrelu|distributions|init|random",
    re.IGNORECASE,
)
_TORCH_WAY = re.compile(f"{_TORCH_DRAW.pattern}|nn|functional", re.IGNORECASE)
_TENSOR_DRAWS = frozenset(
    {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_"}
    | {"bernoulli", "multinomial"}
)
_DYNAMIC = frozenset({"eval", "exec", "__import__", "import_module", "spec_from_file_location"})
_LEAVES = (str, bytes, int, float, type(None), np.generic, torch.Tensor, FrameType, logging.Logger, threading.Thread)
_ROUTABLE = "routable"
# These are too large to read. A function of theirs that can draw takes a seed, and without one uses these generators.
_BY_CONVENTION = {"scipy": ["numpy"], "networkx": ["numpy", "python"], "pandas": [_ROUTABLE]}
_SEED_PARAMETERS = frozenset({"random_state", "rng", "seed"})
_DRAW, _NOT_IMPORTED = object(), object()


def draws_globally(*users: object, trusted: tuple[str, ...] = ()) -> bool:
    """Say whether a method of one of `users` may draw from a global generator, or seed it.

    The code of the modules and packages that `trusted` names is not read.

    >>> draws_globally({"noise": np.random}), draws_globally({"noise": np.random.default_rng()})
    (True, False)
    """
    return any(_Search(users, trusted).findings())


class _Reference(NamedTuple):
    """A global name, or with `level` an imported module, and the attributes that the code then takes from it."""

    root: str
    attributes: list[str]
    level: int | None = None


class _Code(NamedTuple):
    """What a function mentions: names and strings, references, and how many calls have a `generator=`."""

    names: frozenset[str]
    references: list[_Reference]
    generators_given: int


class _Search:
    """A breadth-first walk over objects and code. In an installed library it follows only members that are named."""

    def __init__(self, users: Iterable[object], trusted: tuple[str, ...] = ()) -> None:
        self._trusted = tuple(f"{name}." for name in trusted)
        self._queue = deque(users)
        self._seen: dict[int, object] = {}
        self._own = {kind for user in self._queue for kind in type(user).__mro__}
        self._names = {"step", "reset", "observe", "state", "forward"}
        self._unnamed: dict[str, list[object]] = defaultdict(list)
        self._classes: set[type] = set()
        self._functions = 0
        self._globals = {id(generator): name for name, generator in global_generators().items()}

    def findings(self) -> Iterator[str]:
        """Yield the name of each generator that is held, and `_ROUTABLE` for each other way to draw."""
        while self._queue:
            value: Any = self._queue.popleft()
            kind = type(value)  # Not `isinstance`, which would ask a proxy for its class.
            if issubclass(kind, _LEAVES) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if kind in (list, tuple, dict):
                self._add_parts(value)
            elif id(value) in self._globals:
                yield self._globals[id(value)]
            elif id(value) in _FUNCTIONS or _is_torch_draw(value) or any(value is each for each in MODULES.values()):
                yield _ROUTABLE
            elif kind is FunctionType:
                yield from self._read(value)
            elif issubclass(kind, ModuleType):
                self._add_module(vars(value))
            elif issubclass(kind, type):
                self._add_class(value, constructed=True)
            elif not str(getattr(kind, "__module__", "")).startswith("marl_envs_adapters."):  # They isolate their own.
                if kind not in self._classes and _is_torch_draw(kind):
                    yield _ROUTABLE
                self._add_class(kind, constructed=False)
                self._add_parts(value)

    def _add_parts(self, value: Any) -> None:
        if issubclass(type(value), np.ndarray):
            parts = value.flat[:_MAX_ITEMS] if value.dtype == object else []
        elif type(value) is dict and "__spec__" in value:
            parts = []  # The globals of a compiled function.
        else:
            parts = gc.get_referents(value)
        if len(self._seen) < _MAX_OBJECTS:
            self._queue.extend([part for part in parts[:_MAX_ITEMS] if part is not type(value)])

    def _add_class(self, kind: type, constructed: bool) -> None:
        """Follow the members of `kind`. An object that exists already will not run its constructor again."""
        for base in kind.__mro__ if constructed or kind not in self._classes else ():
            module = str(getattr(base, "__module__", "builtins"))
            if self._is_read(module):
                if constructed:
                    self._queue.append(vars(base).get("__init__"))
                if base not in self._classes:
                    self._add_members(vars(base), base in self._own or not _is_installed(module))
            self._classes.add(base)

    def _add_module(self, scope: Mapping[str, object]) -> None:
        """Follow the members of a module that is passed around, or imported inside a function."""
        name = str(scope.get("__name__"))
        if self._is_read(name):
            self._add_members(scope, not _is_installed(name))
        elif name.partition(".")[0] in ("numpy", "torch"):
            self._add_members({key: each for key, each in scope.items() if _TORCH_WAY.fullmatch(key)}, False)

    def _add_members(self, members: Mapping[str, object], unnamed_too: bool) -> None:
        for name, member in list(members.items()):
            special = name.startswith("__")  # Python calls these without their being named.
            if not special or (name != "__init__" and type(member) in (FunctionType, staticmethod)):
                (self._queue if unnamed_too or special or name in self._names else self._unnamed[name]).append(member)

    def _read(self, function: FunctionType) -> Iterator[str]:
        scope, module = function.__globals__, str(function.__globals__.get("__name__"))
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._queue.extend(cell for name, cell in cells if name != "__class__")  # That one is only for `super()`.
        self._queue.extend(filter(None, (function.__defaults__, function.__kwdefaults__, vars(function))))
        if drawn_from := _BY_CONVENTION.get(module.partition(".")[0]):
            if _SEED_PARAMETERS.intersection(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]):
                yield from drawn_from
            return
        if not self._is_read(module):
            return
        self._functions += 1
        if self._functions > _MAX_FUNCTIONS:
            yield _ROUTABLE
            return
        names, references, generators_given = _named_by(code)
        for name in names - self._names:
            self._queue.extend(self._unnamed.pop(name, ()))
        self._names |= names
        by_user = not _is_installed(module)
        dynamic = names & _DYNAMIC or names >= {"sys", "modules"}
        if (names & _TENSOR_DRAWS and (by_user or "torch" in scope)) or (by_user and dynamic):
            yield _ROUTABLE
        if by_user and "globals" in names:
            self._add_module(scope)
        values = [_resolve(reference, scope) for reference in references]
        torch_calls = sum(type(value) is BuiltinFunctionType and _is_torch_draw(value) for value in values)
        for value in values:
            if torch_calls <= generators_given and type(value) is BuiltinFunctionType and _is_torch_draw(value):
                continue
            if value is _DRAW or (value is _NOT_IMPORTED and by_user):
                yield _ROUTABLE
            self._queue.append(value)

    def _is_read(self, module: str) -> bool:
        return not (_is_known(module) or f"{module}.".startswith(self._trusted))


def _resolve(reference: _Reference, scope: dict[str, Any]) -> object:
    """Follow `reference` as far as it leads through modules, and import nothing."""
    if reference.level is None:
        value = scope.get(reference.root)
    else:
        package = str(scope.get("__package__") or "").rsplit(".", max(reference.level - 1, 0))[0]
        value = _imported(f"{package}.{reference.root}".rstrip(".") if reference.level else reference.root)
    for attribute in reference.attributes:
        if not issubclass(type(value), ModuleType):
            break
        module, members = value, vars(value)
        value = members[attribute] if attribute in members else _imported(f"{members.get('__name__')}.{attribute}")
        if id(value) in _FUNCTIONS and any(module is each for each in MODULES.values()):
            return _DRAW
    return value


def _imported(module: str) -> Any:
    if module == "scipy.stats" and module not in sys.modules:
        return global_generators()["numpy"]  # Its distributions will hold that.
    return sys.modules.get(module, None if _is_known(module) else _NOT_IMPORTED)


@lru_cache(4096)
def _named_by(code: CodeType) -> _Code:
    """Read `code` and the code within it."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())}
    references: list[_Reference] = []
    chain: list[str] = []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
            continue
        chain = []
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            references.append(_Reference(instruction.argval, chain))
        elif instruction.opname == "IMPORT_NAME":
            level, taken = (each.argval for each in instructions[index - 2 : index])
            references += [_Reference(instruction.argval, [name] if name else [], level) for name in taken or [""]]
    loaded = [code.co_consts[each.arg or 0] for each in instructions if each.opcode in dis.hasconst]
    given = sum(type(constant) is tuple and "generator" in constant for constant in loaded)
    for inner in (_named_by(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        names |= inner.names
        references += inner.references
        given += inner.generators_given
    return _Code(frozenset(names), references, given)


def _is_known(module: str) -> bool:
    return module.partition(".")[0] in _KNOWN


def _is_installed(module: str) -> bool:
    """Tell a library from the user's own code. A wrong answer widens the search, or narrows it to what is named."""
    return "-packages" in (getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or "")


def _is_torch_draw(value: object) -> bool:
    if issubclass(type(value), ModuleType):
        path = str(vars(value).get("__name__"))
    elif issubclass(type(value), type | FunctionType | BuiltinFunctionType):
        path = f"{getattr(value, '__module__', '')}.{value.__name__}"  # type: ignore[attr-defined]
    else:
        return False
    return path.startswith("torch.") and any(map(_TORCH_DRAW.fullmatch, path.split(".")))
