"""Notices operations in a reset whose result one trial cannot predict for other random draws or other pasts."""

import sys
import traceback
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from marl_envs.objects.snapshot import equal
from marl_envs_adapters.vmas.private import RESET_HOOKS
from marl_envs_adapters.vmas.resets.starts import NotVectorisable

_TO_PYTHON = frozenset(
    {"__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item", "tolist", "numpy", "equal"}
    | {"allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
)
# These work along an axis. Each has the position of the argument that names the axis.
_ALONG = dict.fromkeys(
    {"any", "all", "sum", "nansum", "mean", "nanmean", "prod", "std", "var", "std_mean", "var_mean", "median", "mode"}
    | {"nanmedian", "min", "max", "amin", "amax", "aminmax", "argmin", "argmax", "count_nonzero", "logsumexp", "flip"}
    | {"cumsum", "cumprod", "cummin", "cummax", "sort", "argsort", "softmax", "log_softmax"},
    1,
) | dict.fromkeys({"norm", "linalg_norm", "linalg_vector_norm", "quantile", "topk", "kthvalue", "roll", "diff"}, 2)
# Rows that differ before one of these may come out equal for one random draw, and unequal for the next.
_FLATTENING = frozenset(
    {"lt", "le", "gt", "ge", "eq", "ne", "__lt__", "__le__", "__gt__", "__ge__", "__eq__", "__ne__", "long", "int"}
    | {"floor", "ceil", "round", "trunc", "sign", "clamp", "clip", "minimum", "maximum", "relu"}
)
# These modules branch only to check arguments or, in VMAS's spawning loops, to redraw the rows that need it.
_HARMLESS = ("vmas.simulator.", "torch.distributions.", "marl_envs_adapters.")
_EXTERNAL_CALLS = (
    *("time.time", "time.monotonic", "time.perf_counter", "datetime.now", "datetime.utcnow", "datetime.today"),
    *("io.open", "_io.open", "posix.stat", "posix.listdir", "posix.scandir", "nt.stat", "nt.listdir", "nt.scandir"),
)
_INCIDENTAL = ("logging", "warnings", "importlib", "frozen_importlib", "tqdm")  # Their reads are not the scenario's.


def _callers(frame: FrameType) -> Iterator[tuple[str, str]]:
    """Yield the module and the name of the function that runs in `frame`, and of each of its callers."""
    return ((str(each.f_globals.get("__name__")), each.f_code.co_name) for each, _ in traceback.walk_stack(frame))


def _in_scenarios_reset(frame: FrameType) -> bool:
    """Return whether the operation is the scenario's own, and part of its reset rather than of an observation."""
    modules = (f"{module}." for module, _ in _callers(frame))
    innermost = next(module for module in modules if module.startswith(_HARMLESS) or not module.startswith("torch."))
    return not innermost.startswith(_HARMLESS) and any(name == RESET_HOOKS[0] for _, name in _callers(frame))


class Mixing(TorchFunctionMode):
    """Watches a reset, and raises `NotVectorisable` on exit if the reset did something that only `reset_at` gets right.

    `num_envs` is the batch size for a reset of the whole batch, and None for a reset of one env. `uneven` turns True if
    the envs may draw their starts from different distributions.
    """

    def __init__(self, num_envs: int | None) -> None:
        super().__init__()
        self._envs = num_envs
        self.doubt: str | None = None
        self.uneven = False

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self.doubt and error[0] is None:
            raise NotVectorisable(self.doubt)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        to_python = name in _TO_PYTHON or (name == "where" and len(args) + len(kwargs) == 1)
        if (to_python or name in _ALONG or name in _FLATTENING) and _in_scenarios_reset(sys._getframe(1)):
            given = (*args, *kwargs.values())
            batched = [each for each in given if isinstance(each, Tensor) and self._envs in each.shape]
            if to_python:
                self.doubt = self.doubt or f"a reset takes a tensor's values into Python ({name}), and may branch"
            elif name in _FLATTENING:
                self.uneven |= any(rows_differ(each, each.shape.index(self._envs)) for each in batched)
            elif batched and _crosses(name, args, kwargs, batched[0].shape.index(self._envs), batched[0].ndim):
                self.doubt = self.doubt or f"a reset of the whole batch combines the rows of different envs ({name})"
        return func(*args, **kwargs)


class ExternalReads:
    """A profiler that notes in `call` when the code reads the clock, a file or an environment variable."""

    call: str | None = None

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            owner = getattr(function, "__self__", None)
            name = f"{function.__module__ or getattr(owner, '__module__', None)}.{function.__name__}"
            external = name.startswith(_EXTERNAL_CALLS)
        else:
            name = "os.environ"
            external = event == "call" and frame.f_code.co_qualname == "_Environ.__getitem__"
        if external and self.call is None:
            modules = takewhile(lambda module: not module.startswith("marl_envs"), (at for at, _ in _callers(frame)))
            self.call = None if any(module.lstrip("_").startswith(_INCIDENTAL) for module in modules) else name


def rows_differ(tensor: Tensor, axis: int) -> bool:
    """Return whether the envs along `axis` hold different values, counting NaN as equal to NaN."""
    return not equal(tensor, tensor.narrow(axis, 0, 1).expand_as(tensor))


def _crosses(name: str, args: Any, kwargs: dict[str, Any], axis: int, ndim: int) -> bool:
    named = [kwargs[key] for key in ("dim", "dims", "axis", "other") if key in kwargs]
    dims = next(iter([*named, *args[_ALONG[name] :]]), None)
    if isinstance(dims, Tensor):  # This is the elementwise min or max of two tensors.
        return False
    dims = dims if isinstance(dims, tuple | list) else [dims]
    return not dims or any(type(dim) is not int or dim % ndim == axis for dim in dims)
