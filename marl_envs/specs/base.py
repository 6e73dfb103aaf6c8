"""What every spec can do, and what the specs of single tensors share."""

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from marl_envs.leaves import placed_on, resolve_device, supported_dtype, widened

Shape = int | Sequence[int]
Device = torch.device | str | int | None


def as_size(shape: Shape) -> torch.Size:
    """Return `shape` as a `torch.Size`, refusing negative and fractional sizes."""
    size = torch.Size(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if any(length < 0 for length in size):
        raise ValueError(f"A shape cannot have a negative size, got {list(size)}.")
    return size


def expanded_size(old: torch.Size, sizes: tuple[Shape, ...]) -> torch.Size:
    """Return the shape that the arguments of `expand` give. It must end in `old`, whose sizes of 1 may grow."""
    new = as_size(sizes[0] if len(sizes) == 1 else sizes)  # type: ignore[arg-type]
    if len(new) < len(old) or any(was not in (1, now) for was, now in zip(old[::-1], new[::-1], strict=False)):
        raise ValueError(f"Cannot expand shape {list(old)} to {list(new)}: give the whole shape, new dimensions first.")
    return new


def leading_index(index: Any, ndim: int) -> tuple[Any, ...]:
    """Replace any `...` in an index into the first `ndim` dimensions, so that later dimensions are not indexed."""
    parts = index if isinstance(index, tuple) else (index,)
    used = 0
    for part in parts:
        if part is not None and part is not Ellipsis:
            as_tensor = None if isinstance(part, slice) else torch.as_tensor(part, device="cpu")
            used += as_tensor.ndim if as_tensor is not None and as_tensor.dtype == torch.bool else 1
    if used > ndim:
        raise IndexError(f"Index {index!r} reaches {used} dimensions, but this spec has {ndim} that can be indexed.")
    rest = (slice(None),) * (ndim - used)
    return tuple(each for part in parts for each in (rest if part is Ellipsis else (part,)))


def indexed_size(shape: torch.Size, index: tuple[Any, ...]) -> torch.Size:
    return torch.empty((), device="cpu").expand(shape)[index].shape


class Spec(ABC):
    """A description of data. Its `shape` includes the batch."""

    shape: torch.Size
    device: torch.device

    @abstractmethod
    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> Any:
        """Draw a value `[*shape, *self.shape]`, from torch's global generator unless one is given."""

    @abstractmethod
    def zero(self, shape: Shape = ()) -> Any:
        """Return zeros `[*shape, *self.shape]`, whether or not zero is in range."""

    @abstractmethod
    def is_in(self, value: Any) -> bool:
        """Say whether `value` has this dtype, range and shape; further leading dimensions are allowed."""

    @abstractmethod
    def project(self, value: Any) -> Any:
        """Return the nearest value that is in this spec."""

    @abstractmethod
    def expand(self, *shape: Shape) -> Self:
        """Return this spec with a larger shape, given whole, as for `Tensor.expand`."""

    @abstractmethod
    def to(self, device: Device) -> Self:
        """Return a copy of this spec on `device`."""

    def clone(self) -> Self:
        return self.to(self.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Leaf(Spec):
    """The spec of one tensor."""

    _tensors: ClassVar[tuple[str, ...]] = ()
    """Attributes that hold one value for each element, and so follow the shape."""
    _fixed_dims: ClassVar[int] = 0
    """How many trailing dimensions make up one value, and so cannot be indexed."""
    implied = False
    """True on a done flag that the env did not declare, and that the library derives from its other flags."""

    def __init__(self, shape: Shape, dtype: torch.dtype, device: Device) -> None:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch dtype such as torch.float32, got {dtype!r}.")
        self.shape = as_size(shape)
        self.device = resolve_device(device)
        self.dtype = supported_dtype(dtype, self.device)

    @abstractmethod
    def valid(self, value: Tensor) -> Tensor:
        """Mark the elements of `value` that are in range."""

    @abstractmethod
    def _nearest(self, value: Tensor) -> Tensor:
        """Bring `value`, which has no NaN, into range."""

    def interval(self) -> tuple[float, float] | None:
        """Return bounds between which a value is valid in every element, or None if the spec has no such bounds."""
        return None

    def rand_legal(self, legal: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Draw a value that the action mask `legal` allows."""
        return torch.where(self._checked_mask(legal, self.shape), self.rand(generator=generator), self.blank())

    def zero(self, shape: Shape = ()) -> Tensor:
        return torch.zeros(self._draw_size(shape), dtype=self.dtype, device=self.device)

    def blank(self) -> Tensor:
        """Return the valid value nearest to zero."""
        return self.project(self.zero())

    def is_in(self, value: Any) -> bool:
        fits = isinstance(value, Tensor) and value.dtype == self.dtype and self._ends_in_shape(value)
        return fits and bool(self.valid(value.to(self.device)).all())

    def project(self, value: Tensor) -> Tensor:
        if not self._ends_in_shape(value):
            raise ValueError(f"Cannot project a value of shape {list(value.shape)} into {self}.")
        if value.is_floating_point():
            value = torch.where(value.isnan(), 0, value)
            value = value if self.dtype.is_floating_point else widened(value).round()
        return self._nearest(value).to(self.dtype, copy=True)

    def expand(self, *shape: Shape) -> Self:
        size = expanded_size(self.shape, shape)
        if self._fixed_dims and size[-1] != self.shape[-1]:
            raise ValueError(f"Cannot expand the last dimension of {self}.")
        return self._reshaped(size, lambda tensor: tensor.expand(size))

    def __getitem__(self, index: Any) -> Self:
        index = leading_index(index, self.ndim - self._fixed_dims)
        return self._reshaped(indexed_size(self.shape, index), lambda tensor: tensor[index])

    def to(self, device: Device) -> Self:
        target = resolve_device(device)
        moved = self._reshaped(self.shape, lambda tensor: placed_on(compact(tensor), target, True).expand(self.shape))
        moved.device, moved.dtype = target, supported_dtype(self.dtype, target)
        return moved

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Leaf)
            and (type(self), self.shape, self.dtype, self.device)
            == (type(other), other.shape, other.dtype, other.device)
            and self.ranges() == other.ranges()
        )

    def __repr__(self) -> str:
        fields = [f"{name}={_abridged(value)}" for name, value in self.ranges().items()]
        fields += [f"shape={list(self.shape)}", f"dtype={self.dtype}"]
        fields += [] if self.device.type == "cpu" else [f"device={self.device}"]
        return f"{type(self).__name__}({', '.join(fields)})"

    def ranges(self) -> dict[str, Any]:
        """Return the arguments that set the range, as plain values that are equal for equal ranges."""
        return {name: _plain(getattr(self, name)) for name in self._tensors}

    def _reshaped(self, shape: torch.Size, change: Callable[[Tensor], Tensor]) -> Self:
        other = copy.copy(self)
        other.shape = shape
        for name in self._tensors:
            setattr(other, name, change(getattr(self, name)))
        return other

    def _draw_size(self, shape: Shape) -> torch.Size:
        return self.shape if shape == () else as_size(shape) + self.shape

    def _ends_in_shape(self, value: Tensor) -> bool:
        return value.ndim >= self.ndim and value.shape[value.ndim - self.ndim :] == self.shape

    def _checked_mask(self, legal: Tensor, shape: Sequence[int]) -> Tensor:
        if legal.shape != tuple(shape):
            raise ValueError(f"The action mask of {self} must have shape {list(shape)}, got {list(legal.shape)}.")
        return legal.bool()


def compact(tensor: Tensor) -> Tensor:
    """Undo `expand`, so that a bound shared by a huge batch costs no memory."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def _plain(tensor: Tensor) -> Any:
    tensor = compact(tensor)
    if not tensor.numel():
        return []
    for dim in range(tensor.ndim):
        first = tensor.narrow(dim, 0, 1)
        tensor = first if bool((tensor == first).all()) else tensor
    while tensor.ndim and tensor.shape[0] == 1:
        tensor = tensor[0]
    return tensor.tolist()


def _abridged(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:60]} ... {text[-15:]}"
