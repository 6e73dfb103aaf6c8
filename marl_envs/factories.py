"""Imports the callable that `module:name` or `path/to/file.py:name` refers to, and builds envs with it."""

import functools
import importlib.util
import inspect
import operator
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from marl_envs.envs import EnvBase
from marl_envs.options import parameters
from marl_envs.runners.copies import built


class Factory:
    """A user's function or class, called as the registry calls an adapter. With a `num_envs`, it batches natively.

    It holds only the reference. A worker loads that for itself, as it may be unable to import the file by name.
    """

    def __init__(self, reference: str, otherwise: str = "") -> None:
        self.reference = reference
        self.natively_batched = "num_envs" in parameters(load(reference, otherwise))

    @property
    def __signature__(self) -> inspect.Signature:
        declared = parameters(load(self.reference)).values()
        return inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in declared])

    def __call__(self, name: str, /, seed: int | None = None, **options: Any) -> EnvBase:
        env = built(functools.partial(load(self.reference), **options))
        if seed is not None:
            env.set_seed(seed)
        return env

    @property
    def default_num_envs(self) -> int | None:
        size = parameters(self)["num_envs"]
        return 1 if size.default is size.empty else size.default


def load(reference: str, otherwise: str = "") -> Callable[..., Any]:
    """Return the callable that `reference` names, from the current directory or from what is installed.

    `otherwise` is added to the error if there is no such module.
    """
    where, _, name = reference.rpartition(":")
    if where.endswith(".py"):
        if not Path(where).is_file():
            raise ValueError(f"There is no file {where}.")
        module = _import_file(Path(where).resolve())
    elif not all(part.isidentifier() for part in where.split(".")):
        raise ValueError(f"{reference!r} is not module:name.{otherwise}")
    elif "." not in where and Path(f"{where}.py").is_file():
        module = _import_file(Path(f"{where}.py").resolve())
    else:
        _add_to_path(Path.cwd())
        try:
            module = importlib.import_module(where)
        except ModuleNotFoundError as error:
            if not f"{where}.".startswith(f"{error.name}."):  # The module exists, but one of its own imports failed.
                raise
            raise ValueError(f"There is no module {where!r}, here or installed.{otherwise}") from None
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        hint = f" It defines {own}." if own else otherwise
        raise ValueError(f"{getattr(module, '__file__', None) or where} has no {name!r}.{hint}") from None
    if not callable(found):
        raise ValueError(f"{reference} must be a function or a class, got an instance of {type(found).__name__}.")
    return found


def _import_file(file: Path) -> ModuleType:
    """Import a file under its own name, or under a new one if that belongs to another module."""
    name = file.stem
    clashes = "." in name or _is_imported_from_elsewhere(file)
    if not clashes and name not in sys.modules and (other := importlib.util.find_spec(name)) is not None:
        clashes = other.origin is None or Path(other.origin).resolve() != file
    _add_to_path(file.parent, last=clashes)
    if clashes:
        name = f"{name.replace('.', '_')}_{zlib.crc32(bytes(file)):08x}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_path(folder: Path, last: bool = False) -> None:
    """Make a folder's modules importable. It goes last if one of them would hide a module that workers need."""
    if str(folder) not in sys.path:
        files = folder.glob("[!_]*.py")
        hides = (file.stem in sys.stdlib_module_names or _is_imported_from_elsewhere(file) for file in files)
        sys.path.insert(len(sys.path) if last or any(hides) else 0, str(folder))


def _is_imported_from_elsewhere(file: Path) -> bool:
    module = sys.modules.get(file.stem)
    return module is not None and Path(getattr(module, "__file__", None) or "").resolve() != file.resolve()
