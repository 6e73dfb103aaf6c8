"""Runs one real step while recording its tensor operations and the Python code that it calls."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from marl_envs.objects.generators import HOST_GENERATORS, get_state
from marl_envs.tracing import internals
from marl_envs.tracing.graph import leaves
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.masks import Masks
from marl_envs.tracing.numbers import Number
from marl_envs.tracing.recorder import Recorder, Stream
from marl_envs.tracing.refusal import TRACED, NotCompilable
from marl_envs.tracing.rewrites import REWRITES
from marl_envs.tracing.scope import Scope, vet

# These reach a tensor's memory without an operation that the recorder would see.
_ESCAPES = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage", "apply_", "map_", "__set__"}
_ESCAPES |= {"backward", "register_hook", "requires_grad_", "__deepcopy__", "__reduce_ex__"}
_READS = {"tolist", "__repr__", "__format__"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "__getitem__", "__setitem__"}
# The recorder sees these, except when a constructor such as torch.Tensor([...]) calls them.
_TO_NUMBER = {"__float__", "__int__", "__index__", "__bool__", "__complex__", "item"}
_REWRITTEN = {function.__name__ for function in REWRITES}
_FLAT = (str, bytes, range, np.ndarray, np.generic, type)
_RECORDER: ContextVar[Recorder] = ContextVar("recorder")


class StepTrace(NamedTuple):
    """A traced step's results and graph, with the state that it could reach before and after."""

    actions: Mapping[Any, Tensor]
    results: dict[Any, Tensor]
    recorder: Recorder
    before: StateGuard
    after: StateGuard
    skipped_work: bool  # A pre-check of the engine left out some work, which the graph therefore lacks.
    new_code: bool  # The step ran code that no earlier step had, so `before` may have missed something.


def _inside(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif hasattr(item, "__len__") and hasattr(item, "__getitem__") and not isinstance(item, _FLAT):
            yield from _inside(item)


class _Observer(TorchFunctionMode):
    """Sees each call that the step makes: to torch as a mode, and to anything else as the thread's profiler."""

    def __init__(self, recorder: Recorder, scope: Scope, all_work: bool) -> None:
        super().__init__()
        self.skipped_work = False
        self._recorder, self.masks, self._scope, self._all_work = recorder, Masks(recorder), scope, all_work

    def profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            self._recorder.guarded(vet, function, frame)
        elif event in ("call", "return"):
            self._scope.add(frame.f_code, frame.f_globals)
            if self._scope.engine.starts_stage(frame):
                self._recorder.graph.next_stage()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.paused or (recorder.refusal and not self._all_work):
            return func(*args, **kwargs)
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            if self._scope.engine.is_precheck(func, sys._getframe(1)):
                recorder.paused = True
                near = self._all_work or bool(func(*args))
                recorder.paused = False
                self.skipped_work |= not near
                return near
            if self._scope.numbers.changing and any(True for _ in leaves((args, kwargs), Number)):
                return self._scope.numbers.call(self._call, func, args, kwargs)
            return self._call(func, args, kwargs)
        finally:
            sys.setprofile(None if recorder.refusal else profiler)

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        name, operations, given = getattr(func, "__name__", ""), recorder.operations, args
        if name in _REWRITTEN and func in REWRITES and (result := REWRITES[func](*args, **kwargs)) is not None:
            return result
        if func is Tensor.__bool__ and args[0].dtype != torch.bool:
            args = (self.masks.call(Tensor.ne, (args[0], 0), {}),)  # This is a branch, not a read.
        recorder.guarded(self._check, name, args, kwargs)
        result = self.masks.call(func, args, kwargs)
        if name in _TO_NUMBER and recorder.operations == operations:
            recorder.guarded(self._check, "tolist", given, kwargs)
        return result

    def _check(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in _ESCAPES:
            what = "hands a tensor to NumPy" if name in ("numpy", "__array__") else f"calls {name} on a tensor"
            raise NotCompilable(what)
        if name == "grad" and internals.weights_of(*leaves(args[:1], Tensor)) is None:
            raise NotCompilable("takes a gradient through a hook or a custom autograd function")
        if name in _READS:
            read = args[:1]
        elif name == "tensor_split":
            read = (*args[1:], *kwargs.values())
        elif name in _FROM_DATA:
            # A tensor that is passed as such is recorded, as is one in an index's outer tuple; one in a list is not.
            given = (*args, *kwargs.values())
            if name.startswith("__") and isinstance(args[1], tuple):
                given = (*args[1], *args[2:])
            read = tuple(_inside(each for each in given if not isinstance(each, Tensor)))
        else:
            return
        self._recorder.paused = True
        try:
            if not all(map(self._recorder.is_constant, leaves(read, Tensor))):
                raise NotCompilable("reads a tensor's value into Python, as .tolist() does")
        finally:
            self._recorder.paused = False


@contextlib.contextmanager
def profiled(profile: Callable[..., None] | None) -> Iterator[None]:
    """Make `profile` this thread's profiler, and afterwards put back the one that was there."""
    previous: Any = sys.getprofile()
    collecting = gc.isenabled()
    gc.disable()  # The finaliser of some other object would look like the step's own code.
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile's profiler is not a function
            previous.enable()
        if collecting:
            gc.enable()


def without_dynamo() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a `torch.compile`d module runs as it was written."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


@contextlib.contextmanager
def unobserved() -> Iterator[Recorder]:
    """Leave some bookkeeping of a traced step out of its graph and its scope."""
    recorder, profiler = _RECORDER.get(), sys.getprofile()
    sys.setprofile(None)
    paused, recorder.paused = recorder.paused, True
    try:
        yield recorder
    finally:
        recorder.paused = paused
        sys.setprofile(profiler)


@contextlib.contextmanager
def drawing_from(stream: Stream, scope: Scope) -> Iterator[None]:
    """Enter `stream()` in a traced step. The draws made within it are made there again for each run of the graph."""
    recorder, stack = _RECORDER.get(), contextlib.ExitStack()
    with unobserved():
        stack.enter_context(stream())
        stack.enter_context(_without_numpy_draws(recorder, scope))
    recorder.stream = stream
    try:
        yield
    finally:
        recorder.stream = contextlib.nullcontext
        with unobserved():
            stack.close()


@contextlib.contextmanager
def _without_numpy_draws(recorder: Recorder, scope: Scope) -> Iterator[None]:
    position = get_state(HOST_GENERATORS["numpy"])  # A profiler does not see the calls of NumPy's generators.
    yield
    if get_state(HOST_GENERATORS["numpy"]) != position:
        recorder.refuse(NotCompilable("draws from NumPy's random generator", scope.line_of("random")))


def trace_step(
    step: Callable[[Mapping[Any, Tensor]], dict[Any, Tensor]],
    actions: Mapping[Any, Tensor],
    root: Any,
    scope: Scope,
    batch: int,
    device: torch.device,
    all_work: bool = False,
    answers: Mapping[str, bool] | None = None,
    records: bool = True,
) -> StepTrace:
    """Call `step(actions)` once, record it, and add its code to `scope`.

    `root` is the object that holds the step's state. With `all_work`, the engine's pre-checks skip nothing. The
    branches that are named in `answers` go that way, whatever their tensors say. Without `records` the step only
    runs, as it does in an audit.
    """
    actions = {key: action.view_as(action) for key, action in actions.items()}  # Two groups may be given one tensor.
    known, formulas = len(scope.codes), len(scope.numbers.tensors)
    before = StateGuard(root, scope, everything=not known)
    if known:
        before.separate()
    recorder = Recorder([*actions.values(), *before.tensors], batch, device, answers)
    observer = _Observer(recorder, scope, all_work)
    with contextlib.ExitStack() as stack:
        stack.callback(TRACED.reset, TRACED.set((scope.engine, sys._getframe())))
        stack.callback(_RECORDER.reset, _RECORDER.set(recorder))
        stack.enter_context(_without_numpy_draws(recorder, scope))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The other kernels draw, and assume certain strides.
        stack.enter_context(without_dynamo())
        if records:
            stack.enter_context(scope.numbers.standing_in(before.numbers))
            stack.enter_context(internals.Intercept(recorder.run))
        else:
            recorder.refuse(NotCompilable("is not recorded", ""))
        with observer, profiled(observer.profile if records else None):
            results = step(actions)
    if len(scope.codes) > known:
        scope.foresee()
    after = StateGuard(root, scope, everything=not known)
    observer.masks.refuse_kept([*after.tensors, *results.values()])
    new_code = len(scope.codes) > known or len(scope.numbers.tensors) > formulas
    return StepTrace(actions, results, recorder, before, after, observer.skipped_work, new_code)
