"""What goes wrong in a worker, and how its exceptions and warnings reach the parent."""

import contextlib
import sys
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

from marl_envs.workers.pickling import Codec


class WorkerError(RuntimeError):
    """A worker process was lost: it died, or it hung and was killed. An env's own exception keeps its own type.

    >>> issubclass(WorkerError, RuntimeError)
    True
    """


class WorkerTimeoutError(WorkerError, TimeoutError):
    """A worker did not answer within `timeout` seconds, and was killed.

    >>> issubclass(WorkerTimeoutError, WorkerError) and issubclass(WorkerTimeoutError, TimeoutError)
    True
    """


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised in a worker: its traceback there."""


@dataclass
class PackedException:
    """An exception whose parts are pickled separately, so that one unpicklable part does not lose the others."""

    whole: bytes | None
    classes: list[bytes | None]
    args: bytes | None
    attributes: dict[str, tuple[bytes | None, str]]
    name: str
    message: str
    traceback: str

    @classmethod
    def pack(cls, error: BaseException, codec: Codec) -> "PackedException":
        return cls(
            whole=_dump(error, codec),
            classes=[_dump(base, codec) for base in type(error).__mro__ if issubclass(base, BaseException)],
            args=_dump(error.args, codec),
            attributes={name: (_dump(value, codec), _text(value)) for name, value in vars(error).items()},
            name=type(error).__qualname__,
            message=_text(error),
            traceback="".join(traceback.format_exception(error)),
        )

    def unpack(self, codec: Codec) -> BaseException:
        """Return the exception. If it does not unpickle, rebuild it from its class or the nearest loadable base."""
        error = _load(self.whole, codec, None)
        # An `__init__` that formats its arguments formats them a second time when it is unpickled.
        if not isinstance(error, BaseException) or _text(error) != self.message:
            error = self._rebuild(codec)
        error.__cause__ = RemoteTraceback("in the worker:\n" + self.traceback.rstrip())
        return error

    def _rebuild(self, codec: Codec) -> BaseException:
        for depth, pickled in enumerate(self.classes):
            with contextlib.suppress(Exception):
                cls = _load(pickled, codec, None)
                error = cls.__new__(cls)
                error.args = (f"{self.name}: {self.message}",) if depth else _load(self.args, codec, (self.message,))
                vars(error).update({name: _load(data, codec, text) for name, (data, text) in self.attributes.items()})
                if str(error) or not self.message:
                    return error
        return RuntimeError(f"{self.name}: {self.message}")


@dataclass(frozen=True)
class PackedWarning:
    """A warning with its file and line, so that the parent's warning filters can be applied to it."""

    message: str
    category: bytes | None
    filename: str
    line: int
    module: str | None

    @classmethod
    def pack(cls, caught: warnings.WarningMessage, codec: Codec) -> "PackedWarning":
        filename = caught.filename
        return cls(_text(caught.message), _dump(caught.category, codec), filename, caught.lineno, _module_of(filename))

    def emit(self, codec: Codec) -> None:
        category = _load(self.category, codec, UserWarning)
        warning = category.__new__(category)  # Its `__init__` may want more than a message.
        warning.args = (self.message,)
        if _text(warning) != self.message:
            warning = UserWarning(self.message)
        module = self.module or _module_of(self.filename) or "__main__"
        warnings.warn_explicit(warning, type(warning), self.filename, self.line, module)


def _module_of(filename: str) -> str | None:
    return next((name for name, module in sys.modules.copy().items() if _file(module) == filename), None)


def _file(module: Any) -> str | None:
    # Avoid getattr, because some entries of sys.modules import or warn when they are asked for an attribute.
    try:
        return object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None


def _text(value: Any) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _dump(value: Any, codec: Codec) -> bytes | None:
    try:
        return codec.dumps(value)[0]
    except Exception:
        return None


def _load(data: bytes | None, codec: Codec, default: Any) -> Any:
    try:
        return default if data is None else codec.loads(data)
    except Exception:
        return default
