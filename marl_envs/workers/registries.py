"""Carries the games that a script has registered, with Gymnasium, Gym or PettingZoo, to its workers.

A worker does not run the script, so it lacks those ids. It imports each of the three libraries that its parent has
imported, and adds the parent's entries. It unpickles a game's constructor only when it makes that game.
"""

import contextlib
import copy
import importlib
import io
import operator
import sys
import warnings
from typing import Any

from marl_envs.workers.pickling import Codec

_REGISTRIES = [
    ("gymnasium", "envs.registry"),
    ("gym", "envs.registry"),
    ("pettingzoo", "aec_registry"),
    ("pettingzoo", "parallel_registry"),
]
_inherited: dict[str, tuple[Codec, bytes]] = {}
"""In a worker, the pickled constructors, by the attribute of this module that stands for each."""


class RegisteredGames:
    """The entries of this process's registries, pickled separately so that an unpicklable one affects no other."""

    def __init__(self, codec: Codec) -> None:
        self.constructors = {name: pickled for name, (_, pickled) in _inherited.items()}
        self.entries: dict[tuple[str, str], dict[str, bytes]] = {}
        for library, path in _REGISTRIES:
            for game_id, spec in list(_registry(library, path).items()):
                with contextlib.suppress(Exception):  # The id is skipped, so a worker will report it as unknown.
                    self.entries.setdefault((library, path), {})[game_id] = self._pickled(spec, codec)

    def register(self, codec: Codec) -> None:
        """Make these games known in a worker."""
        _inherited.update({name: (codec, pickled) for name, pickled in self.constructors.items()})
        # A package that registers its games on import will find them already registered, which is harmless.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        for (library, path), specs in self.entries.items():
            # Another machine may lack the library. The parent has shown the notice that old Gym prints.
            with contextlib.suppress(ImportError), contextlib.redirect_stderr(io.StringIO()):
                importlib.import_module(library)
            for game_id, pickled in specs.items():
                with contextlib.suppress(Exception):  # Its options need a module that this machine lacks.
                    _registry(library, path)[game_id] = codec.loads(pickled)

    def _pickled(self, spec: Any, codec: Codec) -> bytes:
        if callable(spec.entry_point):
            name, spec = f"constructor_{len(self.constructors)}", copy.copy(spec)
            self.constructors[name] = codec.dumps(spec.entry_point)[0]
            object.__setattr__(spec, "entry_point", f"{__name__}:{name}")  # PettingZoo's specs are frozen.
        return codec.dumps(spec)[0]


def __getattr__(name: str) -> Any:
    if name not in _inherited:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    codec, pickled = _inherited[name]
    return globals().setdefault(name, codec.loads(pickled))


def _registry(library: str, path: str) -> dict[str, Any]:
    """Return one of a library's registries; an empty one if the library is not imported, or too old to have it."""
    with contextlib.suppress(AttributeError):
        if isinstance(registry := operator.attrgetter(path)(sys.modules.get(library)), dict):
            return registry
    return {}
