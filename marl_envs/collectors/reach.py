"""Finds what a policy, which may be any callable, refers to, without calling it."""

import collections
import contextlib
import dis
import enum
import functools
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import torch

from marl_envs.tracing.paths import cells_of, declared_slots
from marl_envs.workers.compiled import eager, is_compiled

_DEPTH = 4
_MOST_ITEMS = 1000
_MOST_OBJECTS = 50_000
_LIBRARIES = sys.stdlib_module_names | {"marl_envs", "numpy", "tensordict", "torch", "torchrl"}
_OTHER_LIBRARIES = {"gym", "gymnasium", "marl_envs_adapters", "pettingzoo", "ray", "scipy", "vmas"}
# The modules of the standard library whose objects only hold other objects.
_HOLDERS = {"argparse", "builtins", "collections", "functools", "queue", "types", "_thread"}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__"}
_READS_BY_NAME = {"getattr", "globals", "vars", "attrgetter", "__dict__", "import_module", "modules"}
_ATOMS = (bool, int, float, complex, str, bytes, type(None))


def nearby(policy: object, opaque: tuple[type, ...], through_compiled: bool = True) -> dict[str, Any]:
    """Return `policy` and what it refers to in four steps, through attributes, containers, closures and globals.

    The dotted names are keys of saved state, so what this finds and calls them must not change.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    layer = [("policy", policy)]
    for _ in range(_DEPTH + 1):
        below: list[tuple[str, Any]] = []
        for name, value in layer:
            value = eager(value) if through_compiled else value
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


class Variable(NamedTuple):
    """A global, or an attribute of a class or a function. A pickle leaves these to the importing process."""

    owner: Any
    name: str
    value: Any


class Reach:
    """All that a policy refers to: `nearby`, then at any depth, through classes, slots and the methods that it names.

    The same code gives the same names in any process. Instances of `opaque` are not looked into.
    """

    def __init__(self, policy: object, opaque: tuple[type, ...] = ()) -> None:
        self.nearby = nearby(policy, opaque)
        self.objects = dict(self.nearby)
        """Everything, by dotted name."""
        self.variables: list[Variable] = []
        self.local_imports: set[str] = set()
        """The user's modules that a function imports only when it runs."""
        self.has_compiled_parts = False
        self._opaque = opaque
        self._names_in_code: set[str] = {"forward"}
        self._unread: dict[tuple[int, str], tuple[str, Variable]] = {}
        """The attributes of modules and classes that no code seen so far has named."""
        self._read: set[tuple[int, str]] = set()
        self._queue = collections.deque([("policy", policy)])
        self._walk()

    def is_read(self, name: str) -> bool:
        """Say whether the policy's code names each attribute on the way to an object: not a trainer's replay buffer."""
        labels = name.split(".")
        holders = (self.objects.get(".".join(labels[:end])) for end in range(1, len(labels)))
        return all(
            label in self._names_in_code or label not in attributes_of(holder) or isinstance(holder, type | ModuleType)
            for holder, label in zip(holders, labels[1:], strict=True)
        )

    def _walk(self) -> None:
        names = {id(value): name for name, value in self.nearby.items()}
        seen: dict[int, Any] = {}
        while (self._queue or self._follow_named_attributes()) and len(seen) < _MOST_OBJECTS:
            name, value = self._queue.popleft()
            if type(value) in _ATOMS or id(value) in seen:
                continue
            self.has_compiled_parts |= is_compiled(value)
            if eager(value) is not value:
                self._queue.appendleft((name, eager(value)))
                continue
            seen[id(value)] = value
            name = names.get(id(value), name)
            while self.objects.setdefault(name, value) is not value:
                name += "_"
            if not isinstance(value, (*self._opaque, torch.Tensor)):
                self._queue += [(f"{name}.{label}", part) for label, part in self._parts(name, value)]

    def _parts(self, name: str, value: Any) -> Iterator[tuple[object, Any]]:
        kind = type(value)
        if inspect.ismodule(value) or isinstance(value, type):
            self._add_namespace(name, value)
        elif inspect.isfunction(value):
            yield from self._function_parts(name, value)
        elif isinstance(value, property | functools.cached_property | functools.partialmethod):
            yield "func", value.fget if isinstance(value, property) else value.func
        elif isinstance(value, staticmethod | classmethod):
            yield "func", value.__func__
        elif inspect.ismethod(value) or inspect.isbuiltin(value):
            yield from _inside(value)
        elif isinstance(value, torch.nn.Module) or kind.__module__ in _HOLDERS or is_users(kind.__module__):
            if isinstance(value, torch.nn.Module):
                yield from value.named_children()
            if isinstance(value, dict | MappingProxyType):
                yield from _items(value, _MOST_OBJECTS)
            elif isinstance(value, list | tuple | collections.deque | set | frozenset):
                yield from enumerate(islice(value, _MOST_OBJECTS))
            elif isinstance(value, functools.partial):
                yield from _inside(value)
            yield from attributes_of(value).items()
            yield "__class__", kind

    def _function_parts(self, name: str, function: FunctionType) -> Iterator[tuple[object, Any]]:
        yield from ((label, cell.cell_contents) for label, cell in cells_of(function).items())
        yield from enumerate(function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        home = function.__globals__.get("__name__")
        if not is_users(home):
            return
        uses = _uses(function.__code__)
        self._names_in_code |= uses.names
        module = sys.modules.get(home or "")
        for label in uses.globals:
            if label in function.__globals__:
                yield label, function.__globals__[label]
                if getattr(module, "__dict__", None) is function.__globals__:
                    self._note(Variable(module, label, function.__globals__[label]))
        for label, value in vars(function).items():
            yield label, value
            if not label.startswith("_"):
                self._note(Variable(function, label, value))
        if function.__defaults__ and all(type(each) in _ATOMS or is_network(each) for each in function.__defaults__):
            self._note(Variable(function, "__defaults__", function.__defaults__))
        if "globals" in uses.names:
            yield "globals", module
        for label in uses.imports:
            with contextlib.suppress(ImportError, KeyError):
                label = importlib.util.resolve_name(label, function.__globals__.get("__package__"))
                if is_users(label) and label != "__main__":
                    yield label, sys.modules[label]
                    self.local_imports.add(label)

    def _add_namespace(self, name: str, owner: Any) -> None:
        if inspect.ismodule(owner):
            owners = [owner] if is_users(owner.__name__) else []
        else:
            owners = [each for each in owner.__mro__ if is_users(each.__module__)]
        for each in owners:
            for label, value in list(vars(each).items()):
                if (id(each), label) not in self._read:
                    self._unread.setdefault((id(each), label), (f"{name}.{label}", Variable(each, label, value)))

    def _follow_named_attributes(self) -> bool:
        for key, (name, variable) in list(self._unread.items()):
            if self._may_be_read(*variable):
                del self._unread[key]
                self._queue.append((name, variable.value))
                self._note(variable)
        return bool(self._queue)

    def _may_be_read(self, owner: Any, name: str, value: Any) -> bool:
        is_code = inspect.isroutine(value) or isinstance(value, property | type)
        if name.startswith("__"):
            return isinstance(owner, type) and inspect.isfunction(value) and name not in _CONSTRUCTORS
        if name in self._names_in_code:
            return True
        by_name = not _READS_BY_NAME.isdisjoint(self._names_in_code)
        if not isinstance(owner, type):
            return by_name and not name.startswith("_") and (type(value) in _ATOMS or is_network(value))
        if is_code:  # A library's code may call the methods that its own classes have.
            return any(name in vars(base) for base in owner.__mro__ if not is_users(base.__module__))
        return not name.startswith("_")

    def _note(self, variable: Variable) -> None:
        if (key := (id(variable.owner), variable.name)) not in self._read:
            self._read.add(key)
            if not isinstance(variable.owner, enum.EnumMeta):
                self.variables.append(variable)


def is_users(module: str | None) -> bool:
    """Say whether a module's code may be the user's, rather than a library's that we know."""
    return not _in_a_library(module) and (module or "").partition(".")[0] not in _OTHER_LIBRARIES


def is_network(value: Any) -> bool:
    """Say whether `value` is a module or a parameter, or a plain container with one."""
    if isinstance(value, dict | list | tuple | collections.deque):
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return any(isinstance(item, torch.nn.Module | torch.nn.Parameter) for item in items)
    return isinstance(value, torch.nn.Module | torch.nn.Parameter)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what is in an object's `__dict__` and its `__slots__`."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for name in declared_slots(type(value)):
        with contextlib.suppress(AttributeError):  # The slot is empty.
            found[name] = object.__getattribute__(value, name)
    return found


class _Uses(NamedTuple):
    """The names in a function's code: all of them, those of its globals, and those of the modules that it imports."""

    names: frozenset[str]
    globals: tuple[str, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType) -> _Uses:
    steps = [step for each in _nested(code) for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
    texts = [step.argval for step in steps if step.opname == "LOAD_CONST" and isinstance(step.argval, str)]
    names = frozenset((*_names(code), *texts))
    imports = [
        "." * steps[index - 2].argval + step.argval for index, step in enumerate(steps) if step.opname == "IMPORT_NAME"
    ]
    imports += [each.partition(".")[0] for each in imports if "." in each[1:] and each[0] != "."]
    imports += texts if names & {"import_module", "modules"} else []
    loaded = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    return _Uses(names, tuple(loaded), tuple(imports))


def _items(mapping: Any, most: int) -> Iterator[tuple[object, Any]]:
    for index, (key, item) in enumerate(islice(mapping.items(), most)):
        yield (key if isinstance(key, str | int | tuple) else index), item


def _inside(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict):
        yield from _items(value, _MOST_ITEMS)
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:_MOST_ITEMS])
    elif inspect.isfunction(value):
        names = list(_names(value.__code__))
        for name, cell in cells_of(value).items():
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


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names(code: CodeType) -> Iterator[str]:
    return itertools.chain.from_iterable(each.co_names for each in _nested(code))
