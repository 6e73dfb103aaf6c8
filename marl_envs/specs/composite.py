"""The spec of a TensorDict."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase

from marl_envs.leaves import Key, NestedKey, Nodes, as_key, nest, public_key, resolve_device
from marl_envs.specs.base import Device, Leaf, Shape, Spec, as_size, expanded_size, indexed_size, leading_index


class Composite(Spec):
    """Specs by key, nested to any depth. Each one's shape starts with `shape`, the batch size of the data.

    >>> from marl_envs import Categorical
    >>> spec = Composite({"agents": Composite({"action": Categorical(5, (8, 3))}, shape=(8, 3))}, shape=(8,))
    >>> spec[0].rand()["agents", "action"].shape
    torch.Size([3])
    """

    def __init__(
        self,
        source: "Mapping[Any, Any] | Composite | None" = None,
        /,
        shape: Shape = (),
        *,
        device: Device = None,
        **specs: Spec,
    ) -> None:
        entries = [*(source.items() if source is not None else ()), *specs.items()]
        if device is None:
            device = next((spec.device for _, spec in entries if isinstance(spec, Spec)), None)
        self.shape = as_size(shape)
        self.device = resolve_device(device)
        self._specs: dict[str, Any] = {}
        self._locked = False
        for key, spec in entries:
            self[key] = spec

    def __getitem__(self, index: Any) -> Any:
        """Return the spec under a key, or index the batch dimensions."""
        if not _is_key(index):
            index = leading_index(index, self.ndim)
            return self._mapped(indexed_size(self.shape, index), lambda spec: spec[index])
        spec = self.get(index)
        if spec is None:
            raise KeyError(f"{index!r} is not in this spec, which has {self.keys(True, True)}.")
        return spec

    def get(self, key: NestedKey, default: Any = None) -> Any:
        spec: Any = self
        for name in as_key(key):
            if not isinstance(spec, Composite) or name not in spec._specs:
                return default
            spec = spec._specs[name]
        return spec

    def __setitem__(self, key: NestedKey, spec: Spec | Mapping[Any, Any]) -> None:
        """Store a copy of `spec`. A parent node that is missing, or that lacks the batch size, gets this spec's."""
        self._refuse_if_locked()
        name, *rest = as_key(key)
        if rest:
            child = self._specs.get(name, type(self)(shape=self.shape, device=self.device))
            if not isinstance(child, Composite):
                raise KeyError(f"Cannot set {key!r}: {name!r} is a tensor's spec.")
            child[tuple(rest)] = spec
            self._specs[name] = child
            return
        if isinstance(spec, Composite | Mapping):
            shape = getattr(spec, "shape", self.shape)
            spec = type(self)(
                spec, shape=self.shape if shape == self.shape[: len(shape)] else shape, device=self.device
            )
        elif isinstance(spec, Leaf):
            spec = spec.to(self.device)
        else:
            raise TypeError(f"{key!r} needs a spec, such as Unbounded(shape), got {type(spec).__name__}.")
        if spec.shape[: self.ndim] != self.shape:
            raise ValueError(
                f"The shape of {key!r}, {list(spec.shape)}, must start with that of the Composite that holds it, "
                f"{list(self.shape)}: shapes include the batch."
            )
        self._put(name, spec)

    def _put(self, name: str, spec: Spec) -> None:
        self._specs[name] = spec

    def __delitem__(self, key: NestedKey) -> None:
        *path, name = as_key(key)
        node = self[tuple(path)] if path else self
        node._refuse_if_locked()
        del node._specs[name]

    def __contains__(self, key: NestedKey) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def items(self, include_nested: bool = False, leaves_only: bool = False) -> list[tuple[NestedKey, Any]]:
        return [
            (public_key(key), spec)
            for key, spec in self._walk(())
            if (include_nested or len(key) == 1) and not (leaves_only and isinstance(spec, Composite))
        ]

    def keys(self, include_nested: bool = False, leaves_only: bool = False) -> list[NestedKey]:
        return [key for key, _ in self.items(include_nested, leaves_only)]

    def values(self, include_nested: bool = False, leaves_only: bool = False) -> list[Any]:
        return [spec for _, spec in self.items(include_nested, leaves_only)]

    def leaves(self) -> dict[Key, Leaf]:
        """Return each tensor's spec under its full key, always a tuple."""
        return {key: spec for key, spec in self._walk(()) if isinstance(spec, Leaf)}

    def nodes(self) -> Nodes:
        """Return the shape of each nested Composite under its full key, and this one's under `()`."""
        return {(): self.shape} | {key: spec.shape for key, spec in self._walk(()) if isinstance(spec, Composite)}

    def update(self, other: "Composite | Mapping[Any, Any]") -> Self:
        """Merge `other` into this spec, node by node."""
        for key, spec in other.items():
            mine = self.get(key)
            if isinstance(mine, Composite) and isinstance(spec, Composite | Mapping):
                shape = max(mine.shape, getattr(spec, "shape", ()), key=len)
                self[key] = Composite(mine, shape=shape).update(spec)
            else:
                self[key] = spec
        return self

    def lock_(self) -> Self:
        """Refuse any later change in place. Copies are not locked."""
        self._locked = True
        for spec in self._specs.values():
            if isinstance(spec, Composite):
                spec.lock_()
        return self

    def rand(self, shape: Shape = (), *, generator: torch.Generator | None = None) -> TensorDict:
        return self._filled(shape, lambda spec: spec.rand(shape, generator=generator))

    def zero(self, shape: Shape = ()) -> TensorDict:
        return self._filled(shape, lambda spec: spec.zero(shape))

    def is_in(self, value: Any) -> bool:
        """Say whether `value` has every key of this spec, each in range. Further keys are allowed."""
        return isinstance(value, TensorDictBase) and all(
            spec.is_in(value.get(name, None)) for name, spec in self._specs.items()
        )

    def project(self, value: TensorDictBase) -> TensorDictBase:
        return value.clone(False).update({key: spec.project(value[key]) for key, spec in self.leaves().items()})

    def expand(self, *shape: Shape) -> Self:
        size = expanded_size(self.shape, shape)
        return self._mapped(size, lambda spec: spec.expand(size + spec.shape[self.ndim :]))

    def to(self, device: Device) -> Self:
        return type(self)(self, shape=self.shape, device=resolve_device(device))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Composite) and (self.shape, self._specs) == (other.shape, other._specs)

    def __repr__(self) -> str:
        lines = [f"{name}: {spec!r}," for name, spec in self._specs.items()]
        body = textwrap.indent("\n".join([*lines, f"shape={list(self.shape)})"]), "    ")
        return f"Composite(\n{body}" if lines else f"Composite({body.strip()}"

    def _walk(self, prefix: Key) -> Iterator[tuple[Key, Spec]]:
        for name, spec in self._specs.items():
            yield (*prefix, name), spec
            if isinstance(spec, Composite):
                yield from spec._walk((*prefix, name))

    def _mapped(self, shape: torch.Size, change: Callable[[Any], Spec]) -> Self:
        return type(self)({name: change(spec) for name, spec in self._specs.items()}, shape=shape, device=self.device)

    def _filled(self, shape: Shape, fill: Callable[[Leaf], torch.Tensor]) -> TensorDict:
        nodes = {key: as_size(shape) + size for key, size in self.nodes().items()}
        return nest({key: fill(spec) for key, spec in self.leaves().items()}, nodes, self.device)

    def _refuse_if_locked(self) -> None:
        if self._locked:
            raise RuntimeError(
                "This spec belongs to an env that is in use, so it cannot change in place. "
                "Change a `.clone()` of it; an env accepts that if only its ranges differ."
            )


def _is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and all(map(_is_key, index)))
