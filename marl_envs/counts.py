"""Checking an argument that counts something."""

import operator
from typing import Any


def checked_count(name: str, value: Any, least: int) -> int:
    if value is True or not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return operator.index(value)
