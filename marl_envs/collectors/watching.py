"""Notices when a policy computes with weights that no search has found, such as those behind `functools.cache`."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch.nn import Parameter
from torch.overrides import TorchFunctionMode


class WeightWatcher(TorchFunctionMode):
    """Within `with`, notes each parameter that this thread computes with, unless its id is in `known`."""

    def __init__(self, known: Collection[int]) -> None:
        super().__init__()
        self._known = known
        self.found = weakref.WeakValueDictionary[int, Parameter]()
        """Those parameters by id. One that the call made and dropped again does not stay here."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            for value in argument if type(argument) in (list, tuple) else (argument,):
                if isinstance(value, Parameter) and id(value) not in self._known:
                    self.found[id(value)] = value
        return func(*args, **kwargs)
