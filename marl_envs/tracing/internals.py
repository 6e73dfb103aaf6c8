"""The one place that touches torch's private API: operator schemas, the dispatch hook, and Inductor, for GPUs."""

import functools
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from marl_envs.tracing.cache import lasting_cache
from marl_envs.tracing.refusal import NotCompilable

Kernel = Callable[[list[Tensor]], Sequence[Tensor]]  # It may empty the list that it is given.


class Traits(NamedTuple):
    name: str
    parameters: tuple[str, ...]
    foreign: bool  # It is not one of torch's own operators.
    composite: bool
    view: bool
    mutates: bool
    pointwise: bool
    random: bool
    sized: bool  # The shape of its result may depend on the data.
    several: bool


@functools.cache
def traits(op: Any) -> Traits:
    schema, tags = op._schema, op.tags
    name = op.overloadpacket.__name__
    return Traits(
        name=name,
        parameters=tuple(argument.name for argument in schema.arguments),
        foreign=op.namespace != "aten",
        composite=torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"),
        view=op.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view",
        mutates=schema.is_mutable,
        pointwise=torch.Tag.pointwise in tags or name in ("floor_divide", "rsub", "__lshift__", "__rshift__"),
        random=torch.Tag.nondeterministic_seeded in tags,
        sized=torch.Tag.dynamic_output_shape in tags,
        several=len(schema.returns) > 1 or isinstance(schema.returns and schema.returns[0].type, torch.ListType),
    )


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    return [getattr(packet, overload) for overload in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]


@functools.cache
def is_pointwise(name: str) -> bool:
    """Return whether the torch function of this name treats each element alone, however it is called."""
    return name not in ("min", "max") and any(torch.Tag.pointwise in op.tags for op in _overloads(name))


@functools.cache
def out_of_place(op: Any) -> Any:
    """Return the operator that returns what `op` writes into its first argument."""
    name = traits(op).name.removesuffix("_").replace("_index_put_impl", "index_put")
    kinds = [str(argument.type) for argument in op._schema.arguments]
    for other in _overloads(name):
        if [str(argument.type) for argument in other._schema.arguments] == kinds and not other._schema.is_mutable:
            return other
    raise NotCompilable(f"calls {op}, which has no form that leaves its input alone")


class Intercept(TorchDispatchMode):
    """While entered, this thread's tensor operations go to `run(op, args, kwargs)`.

    `nested` is for operations that `run` itself starts.
    """

    def __init__(self, run: Callable[..., Any], nested: bool = False) -> None:
        super().__init__()
        self._run, self._nested = run, nested

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (self._nested or torch.is_inference_mode_enabled()) and traits(func).composite:
            # Autograd's layer, which breaks these up at other times, is skipped in inference mode and inside `run`.
            with self:
                return func.decompose(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():  # The calls that `run` makes are not the step's.
            return self._run(func, args, kwargs or {})


def all_true(mask: Tensor) -> bool:
    """Return whether a mask is all True, unseen by `Intercept`."""
    with torch._C._DisableTorchDispatch():
        return bool(mask.all())


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def allocator(forms: Sequence[tuple[Sequence[int], torch.dtype]]) -> Callable[[], list[Tensor]]:
    """Return a function that makes an empty CPU tensor of each shape and dtype, without the dispatcher's cost."""
    shapes, dtypes = [tuple(shape) for shape, _ in forms], [dtype for _, dtype in forms]
    strides = [torch.empty(shape, device="meta").stride() for shape in shapes]
    empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
    return lambda: list(map(empty, shapes, strides, dtypes))


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this one is a view of, if torch has kept track."""
    return tensor._base


def has_hooks(tensor: Tensor) -> bool:
    """Return whether a function has been registered for the tensor's gradient."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def step_hooks(optimizer: Any) -> int:
    """Return how many functions have been registered for an optimiser's step."""
    home = sys.modules["torch.optim.optimizer"]
    own = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return own + len(home._global_optimizer_pre_hooks) + len(home._global_optimizer_post_hooks)


def weights_of(*outputs: Tensor) -> list[Tensor] | None:
    """Return the tensors to which the backward pass from `outputs` leads, or None if it runs Python code."""
    seen, stack = dict[Any, None](), [output.grad_fn for output in outputs]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen[node] = None
            stack += [earlier for earlier, _ in node.next_functions]
    weights = [node.variable for node in seen if getattr(node, "variable", None) is not None]
    custom = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in seen)
    return None if custom or any(map(has_hooks, weights)) else weights


def has_triton() -> bool:
    from torch.utils._triton import has_triton

    return has_triton()


def _scan(name: str, terms: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return getattr(torch, name)(terms, dim, **{"dtype": dtype} if dtype else {}).contiguous()


# Inductor 2.11 fails on a long running sum or product of several rows, if the terms broadcast (PyTorch's issue 180221).
# Under another name, such an operator is left to torch.
_SCANS, _LONGEST_SCAN = ("cumsum", "cumprod", "logcumsumexp"), 128
torch.library.define("marl_envs::scan", "(str name, Tensor terms, int dim, ScalarType? dtype=None) -> Tensor")
torch.library.impl("marl_envs::scan", "default", _scan)


def inductor(module: torch.fx.GraphModule, examples: list[Tensor]) -> Kernel:
    """Compile a graph for a GPU and inputs shaped like `examples`, or load it from the cache on disk.

    The result is called as it is: going through `torch.compile` would cost more in guards than a small step takes.
    """
    from torch._inductor import config, inductor_prims
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    options = {
        "pick_loop_orders": False,  # The graph's own order has the batch innermost.
        "comprehensive_padding": False,  # Results must be contiguous.
        "allow_buffer_reuse": False,  # Results must not share memory with scratch tensors.
        "use_post_grad_passes": False,
        "size_asserts": False,  # The caller has checked the inputs.
        "reorder_for_peak_memory": False,
        "emulate_precision_casts": True,  # Without fused multiply-add, it rounds as the eager step does.
    }
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        if not node.kwargs:
            # This copy transposes an input. Inductor would drop it, and make a strided read at every use.
            strides = list(torch.empty(node.meta["form"][0], device="meta").stride())
            node.target, node.args = inductor_prims.force_stride_order, (node.args[0], strides)
    for name in _SCANS:
        for node in module.graph.find_nodes(op="call_function", target=getattr(torch.ops.aten, name).default):
            if (shape := node.meta["form"][0]) and _LONGEST_SCAN < shape[node.args[1]] < math.prod(shape):
                node.target, node.args = torch.ops.marl_envs.scan.default, (name, *node.args)
    module.recompile()
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    fakes = [mode.from_tensor(example) for example in examples]
    with config.patch(options), lasting_cache(), torch._guards.tracing(torch._guards.TracingContext(mode)):
        with mode:
            lowered = make_fx(module, decomposition_table=select_decomp_table())(*fakes)
        lowered.graph.eliminate_dead_code()
        lowered.recompile()
        with warnings.catch_warnings():  # Inductor recommends less precise products, which is for the user to choose.
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")
            compiled: Any = compile_fx_inner(lowered, fakes, is_inference=True)
    return getattr(compiled, "current_callable", compiled)


def matcher(examples: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a quick test of whether its arguments have the examples' shapes, strides, dtypes and devices."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    sizes, strides = [list(each.shape) for each in examples], [list(each.stride()) for each in examples]
    return guards(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
