"""Copies a game and plays the copy at random, to see what only steps show: rewards and late info keys."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from marl_envs.objects.generators import HOST_GENERATORS
from marl_envs_adapters._games.action_masks import end_to_end
from marl_envs_adapters._games.conventions import MASK, Step
from marl_envs_adapters._games.holdings import Holdings
from marl_envs_adapters._games.info import numeric
from marl_envs_adapters._games.quirks import layers, runs_starcraft
from marl_envs_adapters._games.spaces import Field, Tree, branches, flattened

MOST_STEPS = 100
_OWN_COPYING = frozenset({"__deepcopy__", "__setstate__", "__reduce__", "__reduce_ex__"})


def deep_copy(value: Any) -> Any:
    """Copy `value`, but not a global generator, which `copy.deepcopy` would clone behind `np.random.rand`."""
    return copy.deepcopy(value, {id(generator): generator for generator in HOST_GENERATORS.values()})


def faithful_copy(game: Any, simulator: Any, holdings: Holdings) -> tuple[Any, Any] | None:
    """Return a deep copy of `game` and its `simulator`, or None if playing it might differ or affect the original.

    A deep copy shares globals, class attributes and closures with the original. The caller can restore those, unless
    one of them is hidden, as a global iterator is.
    """
    hidden = holdings.hidden.values()
    is_rebuilt = any(path[-1:] == ("_ezpickle_args",) for path in holdings.places)
    is_rebuilt = is_rebuilt or any(hasattr(each, "_ezpickle_args") or runs_starcraft(each) for each in hidden)
    copies_itself = any(function.__name__ in _OWN_COPYING for function in holdings.functions)
    # The copy of a queue or of shared memory may be a second handle to the same entries.
    has_queue = not all(hasattr(source, "__next__") for source in holdings.sources.values())
    if is_rebuilt or copies_itself or has_queue or not holdings.is_complete:
        return None
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        copied = deep_copy((game, simulator))
        # A lambda that the game made in its constructor still refers to the original.
        originals = {*map(id, hidden), *map(id, layers(simulator))}
        if originals.isdisjoint(id(place.get()) for place in Holdings(copied[1]).places.values()):
            return copied
    return None


def distinct_infos(steps: Iterator[Step]) -> list[Mapping[Any, Any]]:
    """Take at most `MOST_STEPS` of `steps`, and return a copy of each of their infos that differs in keys or types."""
    found: dict[Any, Mapping[Any, Any]] = {}
    with suppress(Exception):  # The game need not accept random play, and real play will meet any real fault.
        for step in islice(steps, MOST_STEPS):
            arrays = {key: numeric(value) for key, value in flattened(step.infos).items()}
            form = frozenset((key, array.shape, array.dtype) for key, array in arrays.items() if array is not None)
            if form not in found:
                found[form] = copy.deepcopy(dict(step.infos))
    return list(found.values())


def random_action(space: Tree, observation: Any, info: Any, rng: np.random.Generator) -> Any:
    """Draw an action as the game takes it, following the action mask in `observation` or `info`."""
    masks = [each[MASK] for each in (observation, info) if isinstance(each, Mapping) and MASK in each]
    return _draw(space, masks[0] if masks else None, rng)


def _draw(space: Tree, mask: Any, rng: np.random.Generator) -> Any:
    if not isinstance(space, Field):
        masks = mask if isinstance(mask, Mapping) else dict(enumerate(() if mask is None else mask))
        parts = {name: _draw(part, masks.get(name), rng) for name, part in branches(space)}
        return parts if isinstance(space, dict) else tuple(parts.values())
    if space.is_choice:
        counts = space.counts.ravel()
        legal = np.ones(counts.sum()) if mask is None or end_to_end(mask).size != counts.sum() else end_to_end(mask)
        scores = np.split(rng.uniform(1, 2, legal.size) * (legal != 0), counts.cumsum()[:-1])
        action = np.reshape([part.argmax() for part in scores], space.shape) + space.low
        return int(action) if space.kind == "Discrete" else action.astype(space.dtype)
    if space.kind == "MultiBinary":
        bits = rng.integers(2, size=space.shape)
        return (bits if np.shape(mask) != space.shape else np.where(np.equal(mask, 2), bits, mask)).astype(space.dtype)
    return np.asarray(np.clip(rng.uniform(-1, 1, space.shape), space.low, space.high), space.dtype)
