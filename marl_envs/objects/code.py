"""Reads the names that a user's code mentions, and finds everything that it can reach through them."""

import dataclasses
import dis
import functools
import gc
import importlib.util
import inspect
import itertools
import re
import site
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from marl_envs.objects.places import (
    ABSENT,
    Attributes,
    Enter,
    Path,
    Place,
    attributes,
    is_attribute,
    is_plain,
    kind_of,
    parts,
)

_LIBRARIES = {
    "core": {*sys.stdlib_module_names - {"__main__"}, "typing_extensions", "pytest", "_pytest", "ray"}
    | {"marl_envs", "marl_envs_adapters", "torch", "tensordict", "torchrl", "numpy"},
    "science": {"scipy", "sympy", "pandas", "networkx", "jax"},
    "simulator": {"gym", "gymnasium", "pettingzoo", "supersuit", "vmas", "mujoco"},
    "graphics": {"matplotlib", "pygame", "pyglet", "PIL", "cv2", "imageio"},
}
_LIBRARY_KINDS = {package: kind for kind, packages in _LIBRARIES.items() for package in packages}
_BY_COMPUTED_NAME = frozenset(
    {"getattr", "setattr", "vars", "globals", "__dict__", "__getattribute__", "attrgetter", "eval", "import_module"}
)
_APPENDING = ("append", "extend", "add")
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__", "__init_subclass__"})


def library_kind(module: object) -> str | None:
    """Return "core", "science", "simulator" or "graphics" for a module of a well-known library, and otherwise None."""
    return _LIBRARY_KINDS.get(str(module or "builtins").partition(".")[0])


def is_library(module: object) -> bool:
    """Say whether a module is of the standard library or a well-known package, whose globals hold no user's state."""
    return library_kind(module) is not None


def is_installed(module: object) -> bool:
    """Say whether a module was installed as a package, rather than being among the user's own files."""
    file = attributes(sys.modules.get(str(module))).get("__file__") or ""
    return "-packages" in file or file.startswith(tuple(site.getsitepackages()))


def module_of(code: Any) -> str:
    """Return the name of the module that defines a function or a class, or of a module itself."""
    if issubclass(type(code), type):  # `isinstance` would ask a lazy module for its class, and so load it.
        # A class that is made by calling `type` may name `abc` or `types` as its module.
        home = str(getattr(code, "__module__", "builtins"))
        made = home in ("abc", "types") and getattr(sys.modules[home], code.__name__, None) is not code
        return "__main__" if made else home
    return str((code.__globals__ if type(code) is FunctionType else attributes(code)).get("__name__"))


class Reference(NamedTuple):
    """A global, or with `level` an imported module, and the attributes that the code then takes from it in turn."""

    root: str
    attributes: tuple[str, ...]
    level: int | None = None


class Names(NamedTuple):
    """What a function mentions, together with the functions and comprehensions inside it."""

    attributes: frozenset[str]
    globals: frozenset[str]
    strings: frozenset[str]
    """Its string constants, which may be given to `getattr` or be the names of keyword arguments."""
    assigned: frozenset[str]
    """The attributes, globals and closure variables that it assigns to."""
    consulted: frozenset[str]
    """The names that it uses for more than appending to them. A list that is only appended to is a log."""
    read: frozenset[str]
    """Those of them that it uses other than in the target of an assignment, as `counts[action] += 1` uses `counts`."""
    references: tuple[Reference, ...]
    mentioned: frozenset[str]
    """Its attributes, globals and strings together."""


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions of `code` itself, without those of the functions inside it."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=8192)
def names(code: CodeType) -> Names:
    """Read the names in `code`. The answer is the same in every version of Python.

    >>> found = names((lambda env: [np.random.rand() for _ in env.agents]).__code__)
    >>> sorted(found.attributes), found.references
    (['agents', 'rand', 'random'], (Reference(root='np', attributes=('random', 'rand'), level=None),))
    """
    attribute_names, assigned, references = set[str](), set[str](), list[tuple[str, list[str], int | None]]()
    consulted, read, constants = set[str](), set[str](), list[Any]()
    for each in with_nested(code):
        steps, chain = instructions(each), list[str]()
        constants += each.co_consts
        targets = {_start_of(step) for step in steps if step.opname.startswith("STORE_")} - {None}
        for index, step in enumerate(steps):
            name, operation = step.argval, step.opname
            if operation.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
                attribute_names.add(name)
            if operation in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                assigned.add(name)
            if operation.startswith("LOAD_") and isinstance(name, str) and not _appends(steps[index + 1 : index + 8]):
                consulted.add(name)
                read.update(() if _start_of(step) in targets else [name])
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(name)
                continue
            chain = []
            if operation.endswith(("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS")):
                references.append((name, chain, None))
            elif operation == "IMPORT_NAME":
                level, taken = (before.argval for before in steps[index - 2 : index])
                references += [(name, [member] if member else [], level) for member in taken or [""]]
    for constant in constants:  # The list grows as it is read.
        constants += constant if isinstance(constant, tuple | frozenset) else ()
    strings = frozenset(each for each in constants if isinstance(each, str))
    global_names = frozenset(root for root, _, level in references if level is None)
    found = sorted({Reference(root, tuple(chain), level) for root, chain, level in references}, key=repr)
    mentioned = global_names | attribute_names | strings
    uses = frozenset(assigned), frozenset(consulted), frozenset(read)
    return Names(frozenset(attribute_names), global_names, strings, *uses, tuple(found), mentioned)


def _start_of(step: dis.Instruction) -> tuple[int | None, int] | None:
    """Return the line and column at which an instruction's expression begins, if Python has kept them."""
    at = step.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)


def _appends(steps: list[dis.Instruction]) -> bool:
    """Say whether `steps` append to the value that has just been loaded, or to one of its items."""
    while len(steps) > 2 and (steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]"):
        steps = steps[2:]
    return bool(steps) and steps[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and steps[0].argval in _APPENDING


def branches_on(code: CodeType, name: str) -> bool:
    """Say whether `code` compares the local variable `name`, or branches on it.

    >>> branches_on((lambda seed: 0 if seed is None else seed).__code__, "seed")
    True
    >>> branches_on((lambda seed: int(seed)).__code__, "seed")
    False
    """
    steps = [step for step in instructions(code) if not step.opname.startswith(("LOAD_CONST", "LOAD_SMALL", "COPY"))]
    return any(
        step.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        and name in (step.argval if isinstance(step.argval, tuple) else (step.argval,))
        and any(word in following.opname for word in ("JUMP_", "IS_OP", "COMPARE_OP", "TO_BOOL"))
        for step, following in itertools.pairwise(steps)
    )


def returns_result(frame: types.FrameType) -> bool:
    """Say whether `frame` goes on to return the result of its current call untouched, alone or in a dict."""
    later = [each for each in instructions(frame.f_code) if each.offset > frame.f_lasti]
    depths = itertools.accumulate(dis.stack_effect(each.opcode, each.arg) for each in later)
    taker = next((i for i, depth in enumerate(depths) if depth <= 0), 0)  # It takes the result off the stack.
    returns = re.match(r"(BUILD_\w*MAP )?RETURN_VALUE", " ".join(each.opname for each in later[taker : taker + 2]))
    return bool(returns) and not any("JUMP" in each.opname for each in later[:taker])


def imported_by(function: FunctionType) -> list[str]:
    """Return the full names of the modules that a function imports when it runs, or looks up in `sys.modules`."""
    used, found = names(function.__code__), []
    for root, taken, level in used.references:
        package = function.__globals__.get("__package__")
        if level is not None and (package or not level):
            name = importlib.util.resolve_name("." * level + root, package)
            found += [name.partition(".")[0], name, *(f"{name}.{member}" for member in taken)]
    return list(dict.fromkeys(found + sorted(used.strings if used.mentioned & {"import_module", "modules"} else ())))


@dataclasses.dataclass(frozen=True)
class Unloaded:
    """A value that is unknown until code runs. `module` is the name of its module, or None if a proxy hides that."""

    module: str | None


def is_lazy_import(value: Any) -> bool:
    """Say whether `value` stands for a module or a member that is imported on first use. It is not imported here."""
    kind = type(value)
    is_deferred = issubclass(kind, ModuleType) and kind.__getattribute__ is not ModuleType.__getattribute__
    return is_deferred or kind is getattr(types, "LazyImportType", None)


def resolve(reference: Reference, scope: dict[str, Any]) -> Any:
    """Follow a reference from the globals `scope` as far as it leads through modules, and import nothing.

    >>> resolve(Reference("sys", ("exit",)), globals()), resolve(Reference("late", (), level=0), {})
    (<built-in function exit>, Unloaded(module='late'))
    """
    name, package = "." * (reference.level or 0) + reference.root, scope.get("__package__")
    if reference.level is None:
        value = scope.get(name)
        if name not in scope:  # It is a builtin, or a global that has yet to be assigned.
            return None
    else:
        name = importlib.util.resolve_name(name, package) if package else name
        value = sys.modules.get(name, Unloaded(name))
    for attribute in reference.attributes:
        if type(value) is Unloaded or is_lazy_import(value):
            break
        if type(value) is not ModuleType and inspect.getattr_static(value, attribute, ABSENT) is ABSENT:
            return Unloaded(None)
        if not issubclass(type(value), ModuleType):
            break
        name = f"{module_of(value)}.{attribute}"
        own = attributes(value)
        may_come = not own.keys().isdisjoint({"__getattr__", "__path__"})
        value = own.get(attribute, sys.modules.get(name, Unloaded(name) if may_come else None))
    return value


def _is_users(module: str) -> bool:
    return not is_library(module)


def members(place: Place, reads: Callable[[str], bool] = _is_users) -> dict[Any, Place]:
    """Return the `parts` of the value at `place`, and the places that code reaches from it, by label.

    Those are an object's `__class__`, the attributes of a class or a module, and the globals and the imported modules
    that a function names. Only modules for which `reads` is true are looked into.
    """
    value, found = place.get(), parts(place)
    kind = kind_of(value)
    if kind == "namespace" and isinstance(value, type):
        for base in value.__mro__:
            holder = Attributes(base)
            for name in list(vars(base)) if reads(module_of(base)) else ():
                # An overridden method is still reached through `super()`.
                label = name if name not in found else f"{base.__name__}.{name}"
                found[label] = Place(holder, name, base)
    elif kind == "namespace" and reads(module_of(value)):
        found = {name: Place(own, name, value) for own in [attributes(value)] for name in list(own)}
    elif kind == "function" and reads(module_of(value)):
        scope = value.__globals__
        used = sorted(names(value.__code__).globals & scope.keys())
        imported = [name for name in imported_by(value) if name in sys.modules and reads(name)]
        found = {name: Place(scope, name, value) for name in used} | found
        found |= {name: Place(sys.modules, name, value) for name in imported if name not in found}
        if "globals" in names(value.__code__).globals and module_of(value) in sys.modules:
            found["globals"] = Place(sys.modules, module_of(value), value)
    elif kind in ("object", "list", "tuple", "dict") and any(reads(module_of(base)) for base in type(value).__mro__):
        found["__class__"] = Place((type(value),), 0, value)
    return found


def follow(root: Any, path: Path) -> Place | None:
    """Return the place to which the labels in `path` lead from `root`, or None if there is none.

    >>> follow({"levels": [4, 5]}, ("levels", 1)).get(), follow({}, ("levels",))
    (5, None)
    """
    place: Place | None = Place.of(root)
    for label in path:
        if place is None:
            break
        value = place.get()
        own = attributes(value) if kind_of(value) == "object" else {}
        place = Place(own, label, value) if label in own else members(place).get(label)
    return place


def value_at(root: Any, path: Path) -> Any:
    """Return the value at the place that `follow` finds, or `ABSENT`. It is quick enough to call at every reset.

    >>> value_at({"levels": [4, 5]}, ("levels", 1)), value_at({}, ("levels", 1)) is ABSENT
    (5, True)
    """
    value = root
    for label in path:
        kind = type(value)
        own = value if kind is dict else vars(value) if issubclass(kind, type) else attributes(value)
        if label in own or (kind is list and label in range(len(own := value))):
            value = own[label]
        elif label == "__class__" and kind_of(value) == "object":
            value = kind
        elif kind is FunctionType and label in names(value.__code__).globals and label in value.__globals__:
            value = value.__globals__[label]
        elif (place := members(Place.of(value)).get(label)) is None:
            return ABSENT
        else:
            value = place.get()
    return value


def is_shared(place: Place) -> bool:
    """Say whether `place` is a global or a class attribute, so that it belongs to no one instance."""
    owner = place.owner
    if isinstance(owner, FunctionType):
        return place.holder is owner.__globals__ or place.holder is sys.modules
    return kind_of(owner) == "namespace" and (type(place.holder) is Attributes or place.holder is attributes(owner))


class Reach:
    """Everything that some objects hold, and everything that their code can get at, found without running it.

    A member of a class or a module is followed once some code that has been read mentions its name. So the search errs
    on the side of too much: a name stands for every member of that name.

    Args:
        roots: the objects to start from, by name.
        hooks: the methods that a library will call on them, such as `"step"`.
        enter: says whether to look inside the value at a place. By default every value is entered.
        reads: says whether to read the code and the globals of a module. By default all but libraries are read.
        engine: says whether a module is of the simulator that calls the user's code. Its code is read, but is taken to
            run no constructor and to look up nothing of the user's by a computed name.
        named_only: whether an object's own attributes also wait until some code mentions them.
        unwrap: returns the object to look into in place of a wrapper around it.
        exhaustive: whether to follow every method of the user's own classes, and all that native objects such as
            iterators refer to. A function then leads straight to what each `Reference` resolves to, under that key.
            These places cannot be written, and their paths cannot be saved.
        limit: the most places to visit. If there are more, `complete` is False.
    """

    def __init__(
        self,
        roots: dict[str, Any],
        hooks: Iterable[str] = (),
        *,
        enter: Enter | None = None,
        reads: Callable[[str], bool] = _is_users,
        engine: Callable[[str], bool] = lambda module: False,
        named_only: bool = False,
        unwrap: Callable[[Any], Any] = lambda value: value,
        exhaustive: bool = False,
        limit: int = 50_000,
    ) -> None:
        self.places: dict[Path, Place] = {}
        """Every place that was reached, nearest first. One object may be in several."""
        self.functions: list[FunctionType] = []
        """The functions whose code was read."""
        self.names = set(hooks)
        """The hooks, and all that those functions mention."""
        self.user_names = set(self.names)
        """The same, without the names that only the engine mentions."""
        self._reads, self._engine, self._named_only = reads, engine, named_only
        self._exhaustive = exhaustive
        self._waiting: dict[str, list[tuple[Path, Place]]] = defaultdict(list)
        self._checked: dict[tuple[str, bool], int] = {}
        """How many of those waiting under a name are known not to be due, without and with `by_computed_name`."""
        self._queue = deque(((name,), Place.of(root)) for name, root in roots.items())
        seen: dict[int, Any] = {}
        while (self._queue or self._release_named()) and len(self.places) < limit:
            path, place = self._queue.popleft()
            self.places[path], value = place, unwrap(place.get())
            if not is_plain(value) and id(value) not in seen and (enter is None or enter(path, place)):
                seen[id(value)] = value
                self._open(path, place if value is place.get() else Place.of(value))
        self.complete = not self._queue

    @property
    def by_computed_name(self) -> bool:
        """Whether some code looks a member up by a name that it computes, so that it may read any."""
        return not self.user_names.isdisjoint(_BY_COMPUTED_NAME) or self.user_names >= {"sys", "modules"}

    def _open(self, path: Path, place: Place) -> None:
        value = place.get()
        if type(value) is FunctionType and self._reads(module_of(value)):
            self.functions.append(value)
            self.names |= (mentioned := names(value.__code__).mentioned)
            self.user_names.update(() if self._engine(module_of(value)) else mentioned)
        is_namespace = kind_of(value) == "namespace"
        # An object that exists will not run its constructor again, but code that names a class may call it.
        constructs = is_namespace and path[-1] != "__class__"
        found = members(place, self._reads)
        if self._exhaustive and self.functions and self.functions[-1] is value:
            taken = {each: resolve(each, value.__globals__) for each in names(value.__code__).references}
            found = {label: part for label, part in found.items() if label == "globals" or not is_shared(part)}
            found |= {each: Place(taken, each, value) for each in taken}
        if self._exhaustive and kind_of(value) in ("object", "dict"):
            known = {id(attributes(value)), id(type(value)), *(id(part.get()) for part in found.values())}
            hidden = (each for each in gc.get_referents(value) if id(each) not in known and not is_plain(each))
            found |= {f"<{index}>": Place.of(each) for index, each in enumerate(hidden)}
        for label, part in found.items():
            if not (is_namespace or (self._named_only and is_attribute(part))):
                self._queue.append(((*path, label), part))
            elif not str(part.key).startswith("__"):
                self._waiting[part.key].append(((*path, label), part))
            elif type(method := part.get()) is FunctionType and (
                part.key not in _CONSTRUCTORS or (constructs and not self._engine(module_of(method)))
            ):
                self._queue.append(((*path, label), part))  # Python calls these without their being named.

    def _release_named(self) -> bool:
        computed = self.by_computed_name
        for name, entries in list(self._waiting.items()):
            if name in self.names:
                self._queue += self._waiting.pop(name)
            elif (checked := self._checked.get((name, computed), 0)) < len(entries):
                waiting = entries[:checked]
                for entry in entries[checked:]:
                    if self._is_due_unnamed(entry[1], computed):
                        self._queue.append(entry)
                    else:
                        waiting.append(entry)
                self._waiting[name] = waiting
                self._checked[name, computed] = len(waiting)
        return bool(self._queue)

    def _is_due_unnamed(self, place: Place, computed: bool) -> bool:
        """Say whether a member may be used though no code that was read mentions it."""
        value, owner = place.get(), place.owner
        if self._exhaustive and kind_of(owner) == "namespace":
            return (computed or isinstance(owner, type)) and not is_installed(module_of(owner))
        if kind_of(value) not in ("function", "wrapper", "namespace"):
            return computed and not (isinstance(owner, ModuleType) and place.key.startswith("_"))
        # A library calls the methods that override its own.
        bases = owner.__mro__ if isinstance(owner, type) else ()
        return any(place.key in vars(base) and not self._reads(module_of(base)) for base in bases)
