"""The envelope around saved state: its format version, and what it was saved from."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

FORMAT_VERSION = 1

State = dict[str, Any]


def seal(source: Mapping[str, str], state: State) -> State:
    """Wrap a copy of `state`. `source` describes its owner; only an owner with an equal description may open it."""
    return {"format_version": FORMAT_VERSION, "source": dict(source), "state": plain_copy(state, "state")}


def unseal(source: Mapping[str, str], sealed: Mapping[str, Any]) -> State:
    """Return a copy of the state in `sealed`, or refuse it."""
    if not isinstance(sealed, Mapping) or not {"format_version", "source", "state"} <= sealed.keys():
        raise ValueError("This is not the result of a marl_envs state_dict(): it has no format version.")
    if sealed["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This state has format version {sealed['format_version']}, and this marl_envs reads up to "
            f"{FORMAT_VERSION}. Upgrade marl_envs."
        )
    for name in {**source, **sealed["source"]}:
        saved, mine = sealed["source"].get(name, "absent"), source.get(name, "absent")
        if saved != mine:
            raise ValueError(
                f"This state was saved from something different: its {name} is {saved}, here it is {mine}."
            )
    return plain_copy(sealed["state"], "state")


def load_or_roll_back(load: Callable[[State], None], state: State, save: Callable[[], State]) -> None:
    """Load `state`; if that fails, put back what was there."""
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


def plain_copy(value: Any, path: str) -> Any:
    """Copy nested state, refusing whatever `torch.load` would not open by default."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.Size):
        return value
    if type(value) in (list, tuple):
        return type(value)(plain_copy(item, f"{path}[{index}]") for index, item in enumerate(value))
    if isinstance(value, dict):
        return {plain_copy(key, path): plain_copy(item, f"{path}[{key!r}]") for key, item in value.items()}
    raise TypeError(
        f"{path} is a {type(value).__name__}, which torch.load refuses by default. "
        "Saved state may hold only tensors, numbers, strings, lists, tuples and dicts."
    )
