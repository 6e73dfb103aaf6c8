"""Runs a scenario's code on copies of its state, reports what the code reads and writes, and undoes all of it."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from marl_envs.objects.iterators import forked_iterators
from marl_envs.objects.places import Path
from marl_envs.objects.snapshot import differences, equal
from marl_envs_adapters.vmas.state import Places, record, tensors

_SHAPE_ONLY = frozenset(
    {"dim", "ndimension", "size", "numel", "__len__", "is_floating_point", "new_zeros", "new_ones", "new_empty"}
    | {"new_full", "new_tensor", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"}
)
_SHAPE_PROPERTIES = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda"})
_OVERWRITING = frozenset({"zero_", "fill_", "copy_", "uniform_", "normal_", "random_"})


class _Untouched(Tensor):
    """The class of a watched tensor. It becomes `Tensor` again when its values are read or are all overwritten."""

    @classmethod
    def __torch_function__(cls, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        blind = name in _SHAPE_ONLY or (
            name == "__get__" and getattr(func.__self__, "__name__", "") in _SHAPE_PROPERTIES
        )
        whole = name in _OVERWRITING or (name == "__setitem__" and _selects_all(args[1]))
        spared = args[0] if args and (blind or whole) else None
        # A reset of one env writes its row with `x[i] = ...` or with `torch.where(mask, new, x)`.
        target = args[0] if name == "__setitem__" else args[2] if name == "where" and len(args) == 3 else None
        if type(target) is _Untouched:
            target.__dict__["patched"] = True
        _touch([*args[spared is not None :], *kwargs.values()])
        if type(spared) is not _Untouched:
            return func(*args, **kwargs)
        spared.__class__ = Tensor  # type: ignore[assignment]
        if whole:
            spared.__dict__["overwritten"] = True
        try:
            return func(*args, **kwargs)
        finally:
            if blind:
                spared.__class__ = _Untouched


def _selects_all(index: Any) -> bool:
    if isinstance(index, tuple):
        return all(map(_selects_all, index))
    return index is None or index is Ellipsis or (isinstance(index, slice) and index == slice(None))


def _touch(values: Any) -> None:
    for value in values:
        if type(value) is _Untouched:
            value.__class__ = Tensor  # type: ignore[assignment]
        elif isinstance(value, list | tuple):
            _touch(value)
        elif isinstance(value, slice):
            _touch((value.start, value.stop, value.step))


def _copies(originals: dict[Path, Tensor]) -> dict[Path, Tensor]:
    """Copy each tensor once. Copies that have no graph share memory where the originals do."""
    unique = {id(tensor): tensor for tensor in originals.values()}
    homes = {key: tensor.untyped_storage().data_ptr() for key, tensor in unique.items()}
    users = Counter(homes.values())
    storages: dict[int, Any] = {}
    copies = {}
    for key, tensor in unique.items():
        if tensor.requires_grad or not tensor.numel() or (users[homes[key]] == 1 and tensor.is_contiguous()):
            copies[key] = tensor.clone()
        else:
            if homes[key] not in storages:
                storages[homes[key]] = tensor.untyped_storage().clone()
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            copies[key] = tensor.new_empty(0).set_(storages[homes[key]], *place)
            copies[key].__dict__["aliased"] = True
    return {path: copies[id(tensor)] for path, tensor in originals.items()}


class Sandbox:
    """Within `with Sandbox(find)`, the simulator runs on copies of its state. Afterwards its own objects are back.

    `places` and `originals` (the tensors) describe the state on entry. With `watch`, the sandbox notes what is used.
    """

    def __init__(self, find: Callable[[], Places], watch: bool) -> None:
        self._find, self._watch = find, watch

    def __enter__(self) -> "Sandbox":
        self.places = self._find()
        self.originals = tensors(self.places)
        self._before = record(self.places, with_tensors=False)
        self._forks = contextlib.ExitStack()
        self._forks.enter_context(forked_iterators(self._before))
        # Parameters stay in their places, because an optimiser knows them by identity.
        self._copies = _copies({at: each for at, each in self.originals.items() if type(each) in (Tensor, _Untouched)})
        for path, tensor in self._copies.items():
            with contextlib.suppress(AttributeError, TypeError):  # The arguments of a partial cannot be replaced.
                self.places[path].set(tensor)
                tensor.__class__ = _Untouched if self._watch else Tensor
        return self

    def touched(self) -> set[Path]:
        """Return the tensors whose values on entry have been read so far."""
        return {path for path, each in self._copies.items() if type(each) is Tensor and "overwritten" not in vars(each)}

    def consulted(self) -> set[Path]:
        """Return the touched tensors, apart from those whose first use only replaced some of their rows."""
        return {path for path in self.touched() if "patched" not in vars(self._copies[path])}

    def finish(self) -> None:
        """Stop watching, and note what has been done since entry.

        `tensors` holds the tensors as they are now. `read`, `written` and `in_place` hold the paths of those that were
        used in that way, and `python` the paths of all other changes.
        """
        state, self.python = self.places, []
        if not self._before.untouched():
            state = self._find()
            self.python = differences(self._before.summary(), record(state, with_tensors=False).summary())
        self.tensors = now = tensors(state)
        written = {path for path, tensor in now.items() if tensor is not self._copies.get(path, tensor)}
        written |= now.keys() - self.originals.keys()
        _touch([now[path] for path in written])  # Moving a tensor to another place counts as reading it.
        self.read = self.touched() | (self.originals.keys() - self._copies.keys())
        for tensor in self._copies.values():
            tensor.__class__ = Tensor
        self.in_place = set[Path]()
        for path, tensor in self._copies.items():
            if now.get(path) is tensor:
                may_differ = path in self.read or "aliased" in vars(tensor)
                if "overwritten" in vars(tensor) or (may_differ and not equal(tensor, self.originals[path])):
                    self.in_place.add(path)
        self.written = written | self.in_place

    def __exit__(self, *_: object) -> None:
        untouched = self._before.untouched()  # This cannot see the attributes of a global that the walk passed over.
        for path in self.places:
            if not untouched or path[0] in ("global", "class") or path in self.originals:
                self._before.restore_at(path)
        self._forks.close()
