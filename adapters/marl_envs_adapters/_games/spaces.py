"""Reads the spaces of Gymnasium and of old Gym, without importing either, and turns them into specs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Union

import numpy as np
import torch

import marl_envs as me
from marl_envs.leaves import Key

Tree = Union["Field", dict[Any, "Tree"], tuple["Tree", ...]]
"""A space: a field, or a dict or tuple of trees."""


@dataclass(frozen=True, eq=False)
class Field:
    """A space of one array. `low` and `high` have its shape and are both included, for discrete kinds too."""

    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary"]
    dtype: np.dtype
    low: np.ndarray
    high: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def is_choice(self) -> bool:
        """Whether values are indices, which count from 0 in a TensorDict whatever the space's `start`."""
        return self.kind in ("Discrete", "MultiDiscrete")

    @property
    def counts(self) -> np.ndarray:
        return np.asarray(self.high - self.low + 1)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Field)
            and (self.kind, self.dtype) == (other.kind, other.dtype)
            and np.array_equal(self.low, other.low)
            and np.array_equal(self.high, other.high)
        )

    def __repr__(self) -> str:
        return f"{self.kind}({self.counts.tolist() if self.is_choice else list(self.shape)})"


def parse(space: Any, what: str) -> Tree:
    """Return the tree of `space`; `what` names it in the error for a space with no fixed size.

    >>> from gymnasium.spaces import Box, Dict, Discrete
    >>> parse(Dict(move=Discrete(3, start=5), aim=Box(-1, 1, (2,))), "the action space")
    {'move': Discrete(3), 'aim': Box([2])}
    """
    if isinstance(space, Field):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Dict" in kinds or isinstance(space, dict):
        return {name: parse(part, f"{what}[{name!r}]") for name, part in getattr(space, "spaces", space).items()}
    if "Tuple" in kinds or isinstance(space, list | tuple):
        return tuple(parse(part, f"{what}[{index}]") for index, part in enumerate(getattr(space, "spaces", space)))
    if "Box" in kinds:
        low, high = (np.broadcast_to(_compact(bound), np.shape(bound)) for bound in (space.low, space.high))
        return Field("Box", np.dtype(space.dtype), low, high)
    if "MultiBinary" in kinds:
        return Field("MultiBinary", np.dtype(np.int8), np.zeros(space.shape, np.int8), np.ones(space.shape, np.int8))
    if kinds & {"Discrete", "MultiDiscrete"}:
        single = "Discrete" in kinds
        counts = np.asarray(space.n if single else space.nvec, np.int64)
        low = np.broadcast_to(np.asarray(getattr(space, "start", 0), np.int64), counts.shape)
        return Field(
            "Discrete" if single else "MultiDiscrete", np.dtype(space.dtype), low, np.asarray(low + counts - 1)
        )
    raise TypeError(
        f"{what} is a {type(space).__name__} space, which has no fixed size as a tensor. Wrap the game so that it "
        "uses Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them."
    )


def choices(count: int) -> Field:
    """Return the field of one choice among `count`."""
    return Field("Discrete", np.dtype(np.int64), np.asarray(0), np.asarray(count - 1))


def unbounded(shape: tuple[int, ...]) -> Field:
    """Return the field of any float32 array of this shape."""
    return Field("Box", np.dtype(np.float32), np.full(shape, -np.inf), np.full(shape, np.inf))


class NumericParts(dict[Any, Tree]):
    """The tree of a dict with no declared space, whose other entries are left out."""


def infer(value: Any, nested: bool = False) -> Tree | None:
    """Return an unbounded tree for the numbers in `value`, or None if it has none.

    >>> infer({"map": np.zeros((2, 2)), "name": "den", "units": (3, [1, 2])})
    {'map': Box([2, 2]), 'units': (Box([]), Box([2]))}
    """
    if isinstance(value, Mapping):
        parts = {name: tree for name, part in value.items() if (tree := infer(part, nested=True)) is not None}
        return NumericParts(parts) or None
    try:
        array = np.asarray(value)
    except ValueError:  # A list of parts that differ in shape.
        array = np.asarray(None)
    if array.dtype.kind in "biuf":
        # A Python int among a game's variables may be a fraction on the next step.
        may_widen = nested and array.dtype == np.int64 and isinstance(value, int | list | tuple)
        dtype = np.dtype(np.float64) if may_widen else array.dtype
        return Field("Box", dtype, np.full(array.shape, -np.inf), np.full(array.shape, np.inf))
    trees = [infer(part, nested=True) for part in value] if isinstance(value, list | tuple) else [None]
    return None if None in trees else tuple(tree for tree in trees if tree is not None)


def branches(tree: dict[Any, Tree] | tuple[Tree, ...]) -> list[tuple[Any, Tree]]:
    """Return each part of a dict or tuple, with the name or position that the game knows it by."""
    return list(tree.items() if isinstance(tree, dict) else enumerate(tree))


def fields(tree: Tree, key: Key = ()) -> dict[Key, Field]:
    """Return the fields of `tree` under their keys, below `key`. A tuple's parts are named "0", "1" and so on."""
    if isinstance(tree, Field):
        return {key: tree}
    return {path: field for name, part in branches(tree) for path, field in fields(part, (*key, str(name))).items()}


def lowest(tree: Tree) -> Any:
    """Return the value in `tree` that is nearest to zero, as the game would take or give it."""
    if isinstance(tree, Field):
        value = np.asarray(np.clip(np.zeros(tree.shape, tree.dtype), tree.low, tree.high), tree.dtype)
        return value.item() if tree.kind == "Discrete" else value
    parts = {name: lowest(part) for name, part in branches(tree)}
    return parts if isinstance(tree, dict) else tuple(parts.values())


def corner(shape: Sequence[int]) -> tuple[Any, ...]:
    """Return the index of the real part of a padded array. It gives a view even where `shape` is empty."""
    return (*(slice(size) for size in shape), ...)


def envelope(members: Sequence[Field]) -> Field:
    """Return the smallest field that holds each of `members`, padded at the end of each dimension."""
    first = members[0]
    shape = tuple(map(max, zip(*(member.shape for member in members), strict=True)))
    dtype = np.result_type(*{member.dtype for member in members})
    if first.is_choice:
        high = np.zeros(shape, np.int64)
        for member in members:
            real = high[corner(member.shape)]
            np.maximum(real, member.counts - 1, out=real)
        return Field(first.kind, dtype, np.zeros(shape, np.int64), high)
    if all(member is first or member == first for member in members):
        return first
    low = np.full(shape, min(member.low.min() for member in members), dtype)
    return Field(first.kind, dtype, low, np.full(shape, max(member.high.max() for member in members), dtype))


def group_spec(members: Sequence[Field], group: tuple[int, ...], *, action: bool = False) -> Any:
    """Return the spec `[*group, ...]` of one field, given each agent's version of it. `group` is `(n,)` or `()`."""
    whole = envelope(members)
    shape = (*group, *whole.shape)
    dtype = torch.int64 if action and whole.dtype.kind in "iu" else torch_dtype(whole.dtype)
    if whole.kind == "Discrete":
        return me.Categorical(int(whole.counts), shape, dtype)
    if whole.kind == "MultiDiscrete":
        return me.MultiCategorical(whole.counts.tolist(), shape, dtype)
    if whole.kind == "MultiBinary" or whole.dtype.kind == "b":
        return me.Binary(shape, dtype)
    if action and whole is not members[0]:
        low, high = (np.broadcast_to(bound, shape).copy() for bound in (whole.low, whole.high))
        for index, member in enumerate(members):
            low[index, ...][corner(member.shape)], high[index, ...][corner(member.shape)] = member.low, member.high
        whole = replace(whole, low=low, high=high)
    elif group and not action:
        # An agent that is absent has a zero observation.
        whole = replace(whole, low=np.asarray(whole.low.clip(max=0)), high=np.asarray(whole.high.clip(min=0)))
    if np.isneginf(whole.low).all() and np.isposinf(whole.high).all():
        return me.Unbounded(shape, dtype)
    return me.Bounded(torch.from_numpy(_compact(whole.low)), torch.from_numpy(_compact(whole.high)), shape, dtype)


def _compact(bound: Any) -> np.ndarray:
    """Return a copy of `bound`, as one number if all are equal. An image's bounds take twice its memory."""
    bound = np.asarray(bound)
    return np.array(bound.flat[0] if bound.size and (bound == bound.flat[0]).all() else bound)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def flattened(nested: Mapping[Any, Any], key: Key = ()) -> dict[Key, Any]:
    """Return the values of a dict of dicts under their full keys."""
    flat = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            flat.update(flattened(value, (*key, str(name))))
        else:
            flat[(*key, str(name))] = value
    return flat
