"""Where compiled code is kept between runs."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def cache_home() -> Path:
    """Return this library's folder among the user's caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "marl_envs").expanduser()


def cache_folder() -> Path:
    """Return the folder that the user chose for torch's compiler, or else one that lasts across reboots."""
    chosen = Path(os.environ.get(_VARIABLE, ""))
    # torch sets the variable itself, to a folder in the temporary directory.
    if chosen.name and not (chosen.name.startswith("torchinductor_") and chosen.parent == Path(tempfile.gettempdir())):
        return chosen.absolute()
    with contextlib.suppress(OSError):  # A container may have no home to write to.
        (lasting := cache_home() / "compiled").mkdir(parents=True, exist_ok=True)
        if os.access(lasting, os.W_OK):
            return lasting
    return Path(_for_this_run().name)


@functools.cache
def _for_this_run() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="marl_envs_")


@contextlib.contextmanager
def lasting_cache() -> Iterator[None]:
    """Have torch's compiler use `cache_folder`."""
    before, os.environ[_VARIABLE] = os.environ.get(_VARIABLE), str(cache_folder())
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE) if before is None else os.environ.update({_VARIABLE: before})
