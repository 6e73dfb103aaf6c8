"""The form that a graph takes between torch and C++: expressions over arrays, and the steps that store them.

An expression stands for a tensor that is not in memory yet. A view of it is the same view of each of its loads, so
views cost nothing, and a chain of pointwise operators is one loop.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

View = Callable[[Tensor], Tensor]


class Unsupported(Exception):
    """An operator has no form in C++ for these arguments, so torch will run it."""


@dataclass(frozen=True, eq=False)
class Array:
    size: int
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Load:
    """Elements of an array. `layout` is a tensor on the meta device, whose strides and offset select them."""

    array: Array
    layout: Tensor
    offsets: "Load | None" = None
    """For a read through an index: how many times `step` is added to each element's place."""
    step: int = 1

    @property
    def dtype(self) -> torch.dtype:
        return self.array.dtype

    def viewed(self, view: View) -> "Load":
        return Load(self.array, view(self.layout), self.offsets and self.offsets.viewed(view), self.step)


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any
    dtype: torch.dtype
    layout: Tensor

    def viewed(self, view: View) -> "Constant":
        return Constant(self.value, self.dtype, view(self.layout))


@dataclass(frozen=True, eq=False)
class Call:
    """A C++ expression, with `{0}`, `{1}`, ... for operands that all have one shape."""

    code: str
    operands: tuple["Expression", ...]
    dtype: torch.dtype

    @property
    def layout(self) -> Tensor:
        return self.operands[0].layout

    def viewed(self, view: View) -> "Call":
        return Call(self.code, tuple(operand.viewed(view) for operand in self.operands), self.dtype)


Expression = Load | Constant | Call
SELECT = "{0}[0] ? {1} : {2}"
"""The code of a `where` whose mask is one flag. Unless the flag is set, the second operand is not evaluated."""


def terms(expression: Expression) -> Iterator[Expression]:
    """Yield an expression and all of its subexpressions."""
    yield expression
    if isinstance(expression, Call):
        for operand in expression.operands:
            yield from terms(operand)
    elif isinstance(expression, Load) and expression.offsets:
        yield expression.offsets


def allocate(shape: Any, dtype: torch.dtype, last: int | None = None) -> Load:
    """Return a new contiguous array. If `last` is given, that axis comes last in memory."""
    order = sorted(range(len(shape)), key=lambda dim: dim == last)
    layout = torch.empty([shape[dim] for dim in order], dtype=torch.uint8, device="meta")
    return Load(Array(layout.numel(), dtype), layout.permute([order.index(dim) for dim in range(len(shape))]))


def constant(value: Any, dtype: torch.dtype, shape: Any) -> Constant:
    return Constant(value, dtype, allocate((), dtype).layout.expand(shape))


class Reduction(NamedTuple):
    combine: str
    """The C++ that combines two values, written as in a `Call`."""
    identity: str


@dataclass(frozen=True, eq=False)
class Loop:
    """Stores `value`. Its last axis runs across a vector's lanes, and the `reduced` axes before that are combined.

    If the target varies along a reduced axis, it gets the running total, as for `cumsum`.
    """

    target: Load
    value: Expression
    reduced: int = 0
    reduction: Reduction | None = None


@dataclass(frozen=True, eq=False)
class Accumulate(Loop):
    """Reduces over the batch. Each thread combines its tiles into one vector, and `target` is the first thread's."""


@dataclass(frozen=True, eq=False)
class Product:
    """Stores `weights @ value`: `[rows, depth]` times `[depth, columns, batch]`.

    With `bfloat16`, each element of both holds a pair of factors.
    """

    target: Load
    value: Expression
    weights: Load
    bfloat16: bool


@dataclass(frozen=True, eq=False)
class Outer:
    """Sums outer products over the batch, as a weight's gradient does.

    `left` is `[rows, columns, batch]` and `value` is `[features, columns, batch]`. Each thread adds their product over
    the last two axes to its part of `target`, `[threads, rows, features]`, whose rows are padded to whole `span`s.
    """

    target: Load
    value: Expression
    left: Expression
    span: int
    bfloat16: bool


@dataclass(frozen=True, eq=False)
class Routine:
    """A C++ statement that works on whole arrays, with `{0}` for the target's address and then the operands'."""

    target: Load
    operands: tuple[Load, ...]
    code: str


@dataclass(frozen=True, eq=False)
class Eager:
    """An operator that torch runs between two calls of the generated code."""

    targets: list[Load | None]
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Tiled = Loop | Product | Outer
Step = Tiled | Routine | Eager
