"""Pickles the values that two processes exchange. It extends cloudpickle with shared memory and class identity."""

import io
import marshal
import pickle
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, NoReturn

import cloudpickle
import torch
from torch.nn.utils.parametrize import is_parametrized

from marl_envs.workers.compiled import eager
from marl_envs.workers.memory import SharedTensors


class Codec:
    """Pickles and unpickles messages at one end of a connection.

    A class from a script or a notebook is sent by value. When one is sent back, in an exception or an attribute,
    cloudpickle would overwrite the original's methods with copies that cannot see the script's globals. So each end
    remembers which classes came from the other end, and sends those back as references.

    An instance of a class in `stand_ins` is not sent. The other end gets a new instance of the class that it maps to.
    A `torch.compile` wrapper is removed, and a computed tensor is detached. With `to_cpu`, GPU tensors, generators and
    devices are replaced by CPU ones, so that unpickling them does not start CUDA.
    """

    def __init__(self, stand_ins: Mapping[type, type] | None = None, to_cpu: bool = False) -> None:
        self.stand_ins, self.to_cpu = stand_ins or {}, to_cpu
        self.ours: dict[int, type] = {}
        self.theirs: dict[type, int] = {}

    def dumps(self, value: Any) -> tuple[bytes, list[int]]:
        """Return the pickle, and the descriptors of the shared memory in it, which must be sent along."""
        file = io.BytesIO()
        pickler = _Pickler(file, self)
        pickler.dump(value)
        pickler.dump(pickler.by_value)
        self.ours.update(pickler.by_value)
        return file.getvalue(), pickler.descriptors

    def loads(self, data: bytes | bytearray, descriptors: Sequence[int] = ()) -> Any:
        unpickler = _Unpickler(io.BytesIO(data), self, descriptors)
        value = unpickler.load()
        self.theirs.update({cls: number for number, cls in unpickler.load().items()})
        return value


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, codec: Codec) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.codec = codec
        self.by_value: dict[int, type] = {}
        self.descriptors: list[int] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SharedTensors):
            if isinstance(value.handle, str):
                return SharedTensors, (value.layout, value.handle)
            self.descriptors.append(value.handle)
            return _shared_tensors, (value.layout, len(self.descriptors) - 1)
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:  # It would arrive as a trainable tensor.
            return _itself, (value.detach(),)
        if isinstance(value, torch.nn.Module) and is_parametrized(value):  # Its own `__getstate__` only raises.
            return object.__new__, (type(value),), torch.nn.Module.__getstate__(value)
        if self.codec.to_cpu and (moved := _on_cpu(value)) is not value:
            return _itself, (moved,)
        if type(value) is torch.Tensor and value.dtype in (torch.uint16, torch.uint32, torch.uint64):
            return torch.tensor, (value.numpy(force=True),)  # torch cannot load its own pickle of these.
        if isinstance(value, CodeType):  # cloudpickle drops the file name, and tracebacks need it.
            return marshal.loads, (marshal.dumps(value),)
        if eager(value) is not value:
            return _itself, (eager(value),)
        for kind, stand_in in self.codec.stand_ins.items():
            if isinstance(value, kind):
                return stand_in, ()
        if not isinstance(value, type):
            return super().reducer_override(value)
        if value in self.codec.theirs:
            return _own_class, (self.codec.theirs[value],)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            self.by_value[id(value)] = value
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, codec: Codec, descriptors: Sequence[int]) -> None:
        super().__init__(file)
        self.bound = {
            "_own_class": codec.ours.__getitem__,
            "_shared_tensors": lambda layout, position: SharedTensors(layout, descriptors[position]),
        }

    def find_class(self, module: str, name: str) -> Any:
        return self.bound[name] if module == __name__ and name in self.bound else super().find_class(module, name)


def _on_cpu(value: Any) -> Any:
    device = value.device if isinstance(value, torch.Tensor | torch.Generator) else value
    if not isinstance(device, torch.device) or device.type in ("cpu", "meta"):
        return value
    if isinstance(value, torch.Tensor):
        copy = value.detach().cpu().requires_grad_(value.requires_grad)
        return torch.nn.Parameter(copy, value.requires_grad) if isinstance(value, torch.nn.Parameter) else copy
    return (
        torch.device("cpu") if isinstance(value, torch.device) else torch.Generator().manual_seed(value.initial_seed())
    )


def _itself(value: Any) -> Any:
    return value


# These two are only placeholder names in a pickle. `_Unpickler` replaces them with functions for its own message.
def _own_class(number: int) -> NoReturn:
    raise pickle.UnpicklingError("Only a Codec can load this pickle")


def _shared_tensors(layout: Any, position: int) -> NoReturn:
    raise pickle.UnpicklingError("Only a Codec can load this pickle")
