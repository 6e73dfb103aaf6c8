"""Lists what a user's game holds and calls, in order to tell what can safely be done with it."""

import array
import io
import math
import sys
from collections.abc import Iterator
from queue import Queue
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from marl_envs.objects.code import Reach, is_library, is_shared, module_of, names
from marl_envs.objects.iterators import hides_position
from marl_envs.objects.places import Path, Place, is_plain, is_transparent, kind_of
from marl_envs.objects.snapshot import Snapshot
from marl_envs_adapters._games.quirks import is_bundled, layers

BUFFERS = (bytearray, array.array)
_HOOKS = "reset step seed observe last state action_space observation_space get_obs get_state get_avail_actions"
_MOST_PLACES, _MOST_ENTRIES, _MOST_BYTES = 20_000, 300, 2**20

# Objects of these classes hold nothing that changes how a game plays.
_STATELESS = {"lock", "RLock", "Surface", "Font", "Clock", "datetime", "timedelta", "Decimal", "_abc_data"}
_SHARING = {"_queue", "mmap"} | {
    f"multiprocessing.{name}" for name in ("queues", "sharedctypes", "shared_memory", "managers", "heap")
}
# In the sets below, a name that ends in a dot stands for a whole module.
_SIDE_EFFECTS = frozenset(
    {"print", "input", "sleep", "wait", "exit", "open", "write", "write_text", "write_bytes", "writerow", "writerows"}
    | {"touch", "mkdir", "unlink", "save", "savez", "savetxt", "dump", "tofile", "to_csv", "add_scalar", "execute"}
    | {"send", "sendall", "recv", "post", "urlopen", "connect", "Logger", "RecordVideo", "HumanRendering", "Monitor"}
    | {"os.", "posix.", "nt.", "shutil.", "subprocess.", "socket.", "signal.", "logging.", "threading."}
)
_FETCHING = frozenset({"fetchone", "fetchmany", "fetchall", "recv", "urlopen"})
_READING = frozenset({"read", "readline", "read_text", "load"})
_WRITING = frozenset({"write", "write_text", "dump", "save", "unlink", "rename"})
_UNSEEDED = frozenset({"urandom", "SystemRandom", "secrets.", "uuid.", "time.", "datetime."})


class Holdings:
    """The objects that `game` holds, and those that its code reaches. The method named `skipped` is not read."""

    def __init__(self, game: Any, skipped: str = "") -> None:
        self.hidden: dict[Path, Any] = {}
        """The objects whose state we cannot record: native objects, sources of entries, and a bundled game."""
        self.calls: set[str] = set()
        """The globals and attributes that the code names, and the true names of the objects that it reaches."""
        self.is_complete = True
        """Whether every object has been listed, and none is too large to copy."""
        self._attribute_names: list[tuple[Any, set[str]]] = []
        self._skipped, self._unread = ("render", "close", skipped), set[int]()
        reach = Reach({"game": game}, _HOOKS.split(), enter=self._enter, limit=_MOST_PLACES)
        self.is_complete &= reach.complete
        self.places = {path[1:]: place for path, place in reach.places.items()}
        self.functions, self.mentioned = reach.functions, reach.names
        code = [names(function.__code__) for function in reach.functions]
        self.calls.update(*(each.globals | each.attributes for each in code))
        self.assigned = set[str]().union(*(each.assigned for each in code))
        self.consulted = set[str]().union(*(each.consulted for each in code))
        if "Thread" in self.calls or self.calls.isdisjoint({"put", "put_nowait"}):  # Someone else fills its queues.
            self.hidden |= {path: own for path, place in self.places.items() if isinstance(own := place.get(), Queue)}
        self.sources = {path: own for path, own in self.hidden.items() if _is_source(own) or isinstance(own, Queue)}
        """The iterators, queues and shared memory from which the game may take its episodes."""
        keeps_a_file = self.calls & _READING and self.calls & _WRITING
        has_buffer = any(isinstance(value, BUFFERS) for value in self.hidden.values())
        self.takes_entries = bool(self.sources or self.calls & _FETCHING or keeps_a_file or has_buffer)
        """Whether the game may use up an entry that nothing can put back."""
        self.has_native = not all(map(is_bundled, self.hidden.values()))
        has_window = getattr(getattr(game, "unwrapped", game), "render_mode", None) == "human"
        always_draws = "render" in self.calls and "render_mode" not in self.calls
        self.has_side_effects = has_window or always_draws or not self.calls.isdisjoint(_SIDE_EFFECTS)

    def snapshot(self) -> Snapshot:
        """Record everything but the hidden objects and the very large arrays."""
        return Snapshot(self.places, lambda _, value: id(value) not in self._unread)

    def restore(self, snapshot: Snapshot) -> None:
        """Put `snapshot` back, and remove the attributes that the game has since given to a class or a function."""
        snapshot.restore()
        for owner, known in self._attribute_names:
            for name in (vars(owner).keys() - known) & self.assigned:
                delattr(owner, name)

    def outside_influence(self) -> str | None:
        """Name something other than its seed and its actions on which the game's episodes may depend."""
        for value in self.hidden.values():
            module = module_of(type(value)).partition(".")[0]
            is_connection = any(hasattr(type(value), method) for method in ("execute", "cursor", "fileno"))
            is_plain_code = callable(value) or hasattr(value, "__next__") or module == "builtins"
            if is_connection or (module in sys.stdlib_module_names and not is_plain_code):
                return f"{module}.{type(value).__name__}"
        return min(self.calls & (_UNSEEDED | _FETCHING), default="").rstrip(".") or None

    def _enter(self, path: Path, place: Place) -> bool:
        value = place.get()
        kind = kind_of(value)
        if kind in ("function", "wrapper") and place.key in self._skipped:
            return False
        self.calls.update(_true_names(value))
        if isinstance(value, type | FunctionType) and not is_library(module_of(value)):
            self._attribute_names.append((value, set(vars(value))))
        if kind in ("array", "tensor") and math.prod(value.shape) * value.itemsize > _MOST_BYTES:
            self.is_complete = False
        elif kind in ("list", "tuple", "dict", "set") and len(value) > _MOST_ENTRIES:
            self.is_complete &= is_plain(next(iter(value.values() if kind == "dict" else value)))
            return False
        elif _is_source(value) or (is_bundled(value) and layers(value) and getattr(value, "unwrapped", value) is value):
            self.hidden[path[1:]] = value
        elif type(value).__name__ not in _STATELESS and not isinstance(value, io.IOBase):
            # A bare `object()` in an attribute stands for something outside, and in a global it is a mere sentinel.
            if _is_native(value) or (type(value) is object and not is_shared(place)):
                self.hidden[path[1:]] = value
            return True
        self._unread.add(id(value))
        return False


def _true_names(value: Any) -> Iterator[str]:
    """Yield the name of an object's class, and those of a module or a library's function, which an import may hide."""
    yield type(value).__name__
    if isinstance(value, ModuleType):
        yield module_of(value).partition(".")[0] + "."
    elif kind_of(value) in ("function", "wrapper") and is_library(module := getattr(value, "__module__", None)):
        yield from (getattr(value, "__name__", ""), str(module).partition(".")[0] + ".")


def _is_source(value: Any) -> bool:
    """Say whether `value` hands out entries, and keeps its position where we cannot read it."""
    return hides_position(value) or module_of(type(value)) in _SHARING


def _is_native(value: Any) -> bool:
    """Say whether `value` keeps state outside its attributes, as a MuJoCo model or a cached function does."""
    kind: Any = type(value)
    if kind is not BuiltinFunctionType and (kind_of(value) != "object" or is_transparent(kind)):
        return False
    name = getattr(value, "__name__", None) if callable(value) else None
    if name is None:
        return not hasattr(kind, "__get__")  # A descriptor is code.
    # PettingZoo's template caches `action_space` and `observation_space`.
    return not (name.endswith("_space") or is_library(getattr(value, "__module__", None)))
