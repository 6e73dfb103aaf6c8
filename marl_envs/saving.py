"""Wraps saved state with its format version and a description of the object that it was saved from."""

import contextlib
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from marl_envs import upgrade

FORMAT_VERSION = 2
_ESCAPE = "\0marl_envs:"

State = dict[str, Any]


def seal(source: Mapping[str, str], state: State) -> State:
    """Wrap a copy of `state`. `source` describes its owner; only an owner with an equal description may open it."""
    return {"format_version": FORMAT_VERSION, "source": dict(source), "state": plain_copy(state, "state", _escaped)}


def unseal(
    source: Mapping[str, str], sealed: Mapping[str, Any], compared: Callable[[str], bool] = lambda name: True
) -> State:
    """Return a copy of the state in `sealed`, or refuse it if an entry of `source` that is `compared` differs."""
    sealed = readable(sealed)
    for name in filter(compared, {**source, **sealed["source"]}):
        saved, mine = sealed["source"].get(name, "absent"), source.get(name, "absent")
        if saved != mine:
            raise ValueError(
                f"This state was saved from something different: its {name} is {saved}, here it is {mine}."
            )
    return plain_copy(sealed["state"], "state", _unescaped)


def readable(sealed: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `sealed` in the current format. Refuse what is not saved state, or is of a later format."""
    if not isinstance(sealed, Mapping) or not {"format_version", "source", "state"} <= sealed.keys():
        raise ValueError("This is not the result of a marl_envs state_dict(): it has no format version.")
    if sealed["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This state has format version {sealed['format_version']}, and this marl_envs reads up to "
            f"{FORMAT_VERSION}. Upgrade marl_envs."
        )
    if sealed["format_version"] < FORMAT_VERSION:
        upgrade.to_current(sealed := plain_copy(dict(sealed), "state"))
    return sealed


def load_or_roll_back(load: Callable[[State], None], state: State, save: Callable[[], State]) -> None:
    """Load `state`. If that fails, restore the previous state and raise the error."""
    try:
        previous = plain_copy(save(), "state")
    except RuntimeError:  # What cannot be saved, such as an env that has failed, may still be loaded over.
        previous = None
    try:
        load(state)
    except Exception:
        if previous is not None:
            with contextlib.suppress(Exception):  # The first error is the one that explains.
                load(previous)
        raise


def plain_copy(value: Any, path: str, recode: Callable[[Any], Any] = lambda value: value) -> Any:
    """Copy nested state to the CPU, refusing all but tensors and plain values. `recode` maps each of the latter."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.Size):
        return recode(value)
    if type(value) in (list, tuple):
        return type(value)(plain_copy(item, f"{path}[{index}]", recode) for index, item in enumerate(value))
    if isinstance(value, dict):
        return {
            plain_copy(key, path, recode): plain_copy(item, f"{path}[{key!r}]", recode) for key, item in value.items()
        }
    raise TypeError(
        f"{path} is a {type(value).__name__}, which torch.load refuses by default. "
        "Saved state may hold only tensors, numbers, strings, lists, tuples and dicts."
    )


def _escaped(value: Any) -> Any:
    """Write as text the two plain values that `torch.load` refuses by default: empty bytes and a huge integer."""
    if type(value) is int and value.bit_length() > 2000:
        return f"{_ESCAPE}{value:x}"
    return _ESCAPE if value == b"" else value


def _unescaped(value: Any) -> Any:
    if not (type(value) is str and value.startswith(_ESCAPE)):
        return value
    return b"" if value == _ESCAPE else int(value.removeprefix(_ESCAPE), 16)


def packed(value: Any) -> tuple[str, Any]:
    """Return a user's `value`, which may hold NumPy's arrays and numbers, in a form that `plain_copy` takes."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(np.array(value))
    if type(value) is dict:
        return "dict", [(packed(name), packed(part)) for name, part in value.items()]
    if type(value) is tuple and all(type(part) is int for part in value):
        return "plain", value
    if type(value) in (list, tuple):
        return type(value).__name__, [packed(part) for part in value]
    if value is None or type(value) in (bool, int, float, str, torch.Tensor):
        return "plain", value.detach().clone() if isinstance(value, torch.Tensor) else value
    raise TypeError(f"a {type(value).__name__} is not a number, a string, an array, a list or a dict")


def unpacked(saved: tuple[str, Any], device: str | None = None) -> Any:
    """Return the value that was `packed`, with its tensors on `device` if that is given."""
    kind, value = saved
    if kind in ("array", "scalar"):
        array = value.cpu().numpy().copy()
        return array if kind == "array" else array[()]
    if kind == "dict":
        return {unpacked(name): unpacked(part, device) for name, part in value}
    if kind == "plain":
        return value.to(device) if device and isinstance(value, torch.Tensor) else value
    return (list if kind == "list" else tuple)(unpacked(part, device) for part in value)


def checksum(state: Any, start: int = 0) -> int:
    """Return 32 bits that follow from all the values in a plain `state`."""
    if isinstance(state, torch.Tensor):
        return zlib.crc32(
            state.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data, start
        )
    if isinstance(state, dict | list | tuple):
        for part in state.values() if isinstance(state, dict) else state:
            start = checksum(part, start)
        return start
    return zlib.crc32(repr(state).encode(), start)
