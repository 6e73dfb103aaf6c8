"""Importing an optional dependency."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the extra which installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name!r} is not installed. It comes with the extra {extra!r}: "
            f'in the marl_envs checkout, run `pip install ".[{extra}]"`.',
            name=error.name,
        ) from error
