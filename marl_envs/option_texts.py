"""Turns the text of `key=value` options into values."""

import ast
import math
import re
from inspect import Parameter
from typing import Any

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "-inf": -math.inf}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
"""These words are read as booleans, unless the option takes text."""


def is_bare_text(text: str) -> bool:
    """Return whether `text` is neither a Python literal nor one of the words for one, such as `false`."""
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text.strip().lower() not in _WORDS
    return False


def option_value(key: str, text: str, parameter: Parameter | None = None) -> Any:
    """Return the value that `text` stands for, going by the annotation and default of `parameter` if that is known.

    >>> [option_value("key", text) for text in ("5", "FALSE", "no", "cuda:0", "[1, 2.5]", "'7'")]
    [5, False, False, 'cuda:0', [1, 2.5], '7']
    """
    word, annotated, types = text.strip().lower(), *_types(parameter)
    if annotated - {"None"} == {"str"} and not text.startswith(("'", '"')):
        return None if word in ("none", "null") and "None" in types else text
    if not is_bare_text(text):
        value = _WORDS[word] if word in _WORDS else ast.literal_eval(text)
    elif word in _SWITCHES and ("str" not in types or "bool" in types):
        value = _SWITCHES[word]
    else:
        value = text
    if isinstance(value, str) and types - {"None"} == {"bool"}:
        raise ValueError(f"The option {key!r} takes true or false, got {text!r}.")
    return value


def _types(parameter: Parameter | None) -> tuple[set[str], set[str]]:
    """Return the names of the types in the annotation, and those together with the default's."""
    if parameter is None:
        return set(), set()
    annotation, default = parameter.annotation, parameter.default
    # The annotation is read as text, because it may be a string whose names only a type checker can resolve.
    text = "" if annotation is parameter.empty else annotation.__name__ if type(annotation) is type else str(annotation)
    names = re.findall(r"(\w+)(?![\w.])", re.sub(r"'[^']*'|\"[^\"]*\"", "str", text))
    synonyms = {"Optional": "None", "NoneType": "None"}
    annotated = {synonyms.get(name, name) for name in names} - {"Union", "Literal", "Any"}
    own = type(default).__name__
    return annotated, annotated if default is parameter.empty else annotated | {synonyms.get(own, own)}
