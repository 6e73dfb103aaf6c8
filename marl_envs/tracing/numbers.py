"""Makes inputs of the graph out of Python numbers that change between runs, such as an annealed epsilon."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from marl_envs.objects.places import Path, Place
from marl_envs.tracing.graph import leaves, swap
from marl_envs.tracing.refusal import NotCompilable

Formula = tuple[Any, ...]  # A function and the formulas of its arguments, or (None, path), or (type, constant, None).

_TYPES = (int, float, np.float64)
# These take a tensor in place of a number.
_OPERATORS = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "rdiv", "truediv", "lt", "le", "gt", "ge", "eq", "ne"}
_OPERATORS |= {
    "where",
    "masked_fill",
    "fill",
    "setitem",
    "clamp",
    "clamp_min",
    "clamp_max",
    "clip",
    "broadcast_tensors",
}
_OPERATORS |= {"pow", "rpow", "lerp", "remainder", "mod", "floordiv", "floor_divide", "normal"}
_CONSTRUCTORS = {"full", "full_like", "new_full", "new_tensor", "tensor", "as_tensor", "scalar_tensor"}


class Numbers:
    """The numbers that a step reads and that have changed, with all that its code has computed from them.

    During a trace each is replaced by a `Number`. What goes on into a torch call becomes one of the `tensors`. What
    Python itself looks at, such as the outcome of a comparison, joins the `conditions` that choose the graph.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.last: dict[Path, Any] = {}
        self.changing: dict[Path, bool] = {}
        """Whether each number that has changed is an input. If a trace failed with it, it is built in again."""
        self.tensors: dict[tuple[Formula, bool], Tensor] = {}
        self.conditions: dict[Formula, None] = {}

    def notice(self, values: Mapping[Path, Any]) -> bool:
        """Compare the numbers among a guard's `values` with the last ones, and return whether any is a new input."""
        now = {path: float(value) for path, value in values.items() if type(value) in _TYPES}
        new = {path: True for path in now if self.last.get(path, now[path]) != now[path] and path not in self.changing}
        self.last, self.changing = self.last | now, self.changing | new
        return bool(new)

    def is_input(self, path: Path, value: Any) -> bool:
        return type(value) in (*_TYPES, Number) and self.changing.get(path, False)

    def give_up(self) -> None:
        """Build the numbers into the graph again."""
        self.changing, self.tensors, self.conditions = dict.fromkeys(self.changing, False), {}, {}

    def update(self, values: Mapping[Path, Any]) -> list[Any]:
        """Fill the `tensors` for these values of the numbers, and return all else that a graph depends on."""
        outcomes: list[Any] = [each.__class__ for each in values.values()]
        outcomes += [repr(_evaluate(formula, values)) for formula in self.conditions]
        for (formula, whole), tensor in self.tensors.items():
            outcomes.append(type(value := _evaluate(formula, values)))
            if type(value) in _TYPES and whole == (type(value) is int):
                tensor.copy_(torch.tensor(value, dtype=tensor.dtype))
        return outcomes

    @contextlib.contextmanager
    def standing_in(self, places: Mapping[Path, Place]) -> Iterator[None]:
        """Keep a `Number` in each of `places` for the length of a trace."""
        made = [(place, Number(self, (None, path), place.get())) for path, place in places.items()]
        for place, number in made:
            place.set(number)
        try:
            yield
        finally:
            kept = [place.set(number.value) for place, number in made if place.get() is number]
        if len(kept) < len(made):
            raise NotCompilable("assigns to a number that changes")

    def call(self, run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        """Return `run(func, args, kwargs)`, with tensors in place of the `Number`s if `func` allows that."""
        name = getattr(func, "__name__", "").strip("_")
        exact = all(each.dtype == torch.float32 or not each.is_floating_point() for each in leaves(args, Tensor))
        if name in _CONSTRUCTORS and type(args[-1]) is Number and kwargs.get("dtype") != torch.float64 and exact:
            made = run(func, (*swap(args[:-1], Number, Number.fix), args[-1].value), swap(kwargs, Number, Number.fix))
            return made.copy_(args[-1].as_tensor())
        if func in (Tensor.uniform_, Tensor.normal_) and len(args) == 3 and exact:
            drawn, start, other = run(func, args[:1], kwargs), args[1], args[2]
            self.call(run, Tensor.mul_, (drawn, other - start if name == "uniform" else other), {})
            return self.call(run, Tensor.add_, (drawn, start), {})
        if name not in _OPERATORS or not exact or "alpha" in kwargs:
            return run(func, *swap((args, kwargs), Number, Number.fix))
        args, kwargs = swap((args, kwargs), Number, Number.as_tensor)
        if name in ("clamp", "clip"):  # Either both bounds are tensors, or neither is.
            args, kwargs = swap((args, kwargs), int | float, lambda each: torch.tensor(each, device=self.device))
        return run(func, args, kwargs)


def _evaluate(formula: Formula, values: Mapping[Path, Any]) -> Any:
    """Return the value of a formula, or None if it has none. A step that divides by a number may first test it."""
    function, *parts = formula
    with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
        if function is None:
            return getattr(values[parts[0]], "value", values[parts[0]])
        return parts[0] if parts[-1] is None else function(*(_evaluate(part, values) for part in parts))
    return None


class Number:
    """Stands for `value` in a traced step. It is no subclass of float, because C code could then read it unseen."""

    def __init__(self, numbers: Numbers, formula: Formula, value: Any) -> None:
        self.numbers, self.formula, self.value = numbers, formula, value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    def fix(self) -> Any:
        """Return the value, and make the graph depend on it."""
        self.numbers.conditions[self.formula] = None
        return self.value

    def as_tensor(self) -> Tensor:
        """Return the graph's input that holds this number. The guard of the next trace will know a new one."""
        key = self.formula, type(self.value) is int
        if key not in self.numbers.tensors:
            with torch.inference_mode(False):
                dtype = torch.int64 if key[1] else torch.get_default_dtype()
                self.numbers.tensors[key] = torch.tensor(self.value, dtype=dtype, device=self.numbers.device)
        return self.numbers.tensors[key]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = swap((args, kwargs or {}), Number, Number.fix)
        return func(*args, **kwargs)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(type(each) in (*_TYPES, bool, Number) for each in others):
            return NotImplemented
        operands = [*others, self] if reflected else [self, *others]
        parts = [each.formula if type(each) is Number else (type(each), each, None) for each in operands]
        values = [each.value if type(each) is Number else each for each in operands]
        result = Number(self.numbers, (function, *parts), function(*values))
        return result if function in _ARITHMETIC else result.fix()

    return method


_ARITHMETIC = [
    getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs")
]
_READS = [*(getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne", "index")), bool, int, float, round]
for _function in (*_ARITHMETIC, *_READS, hash, repr):
    setattr(Number, f"__{_function.__name__}__", _method(_function))
for _function in _ARITHMETIC[:-2]:
    setattr(Number, f"__r{_function.__name__}__", _method(_function, reflected=True))
