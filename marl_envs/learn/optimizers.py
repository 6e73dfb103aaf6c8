"""Spells out `backward()`, gradient clipping and the steps of `torch.optim` in operations that a graph can record."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, optim
from torch.overrides import TorchFunctionMode

from marl_envs.objects.code import returns_result
from marl_envs.tracing import internals
from marl_envs.tracing.refusal import NotCompilable
from marl_envs.tracing.trace import unobserved

KINDS = (optim.Adam, optim.AdamW, optim.RMSprop, optim.SGD)
FIRST_STEP = "creates the state of an optimiser each time"
_SWITCHES = ("weight_decay", "decoupled_weight_decay", "momentum", "nesterov", "amsgrad", "centered", "maximize")
_FOREACH = {f"_foreach_{name}" for name in ("norm", "mul_", "clamp_min_", "clamp_max_", "zero_")}


def settings(optimizer: optim.Optimizer, group: dict[str, Any]) -> tuple[tuple[Any, ...], Tensor]:
    """Return what a group's graph is built for, and the numbers that are an input of it, such as the learning rate."""
    weights, rates = group["params"], group.get("betas") or (group.get("alpha", group.get("dampening", 0)), 0)
    numbers = group["lr"], group["weight_decay"], group.get("eps", 0), group.get("momentum", 0), *(1 - x for x in rates)
    key = id(optimizer), internals.step_hooks(optimizer), *map(id, weights), *(bool(group.get(x)) for x in _SWITCHES)
    return key, weights[0].new_tensor(numbers, dtype=torch.promote_types(weights[0].dtype, torch.float32))


def record_step(given: dict[int, Tensor], state: Any, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """Take an optimiser's step, as a hook that runs before it. torch then steps a copy that has no weights."""
    with unobserved() as recorder:
        work = [(w, group) for group in optimizer.param_groups for w in group["params"] if w.grad is not None]
        stateful = (w for w, group in work if group.get("momentum") or "eps" in group)
        groups = (group for group in optimizer.param_groups if group["params"])
        moved = (id(each) not in given or not given[id(each)].equal(settings(optimizer, each)[1]) for each in groups)
        for applies, what in (
            (type(optimizer) not in KINDS, f"uses {type(optimizer).__name__} in place of Adam, AdamW, RMSprop or SGD"),
            (any((*args[1:], *kwargs.values())), "gives its optimiser a closure"),
            (internals.step_hooks(optimizer) > 1, "uses an optimiser that has a hook"),
            (optimizer.defaults.get("differentiable"), "uses an optimiser with differentiable=True"),
            (any(weight.is_complex() for weight, _ in work), "optimises complex numbers"),
            (not all(map(optimizer.state.get, stateful)), FIRST_STEP),
            (state is not None and any(moved), "changes a learning rate, which a scheduler may do between calls only"),
        ):
            if applies or recorder.refusal:
                return recorder.refuse(NotCompilable(what))
        (idle := copy.copy(optimizer)).param_groups = [group | {"params": []} for group in optimizer.param_groups]
    with torch.no_grad():
        for weight, group in work:
            _descend(weight, state.get(weight, {}), group, given[id(group)])
    return (idle,), {}


def _descend(weight: Any, state: dict[str, Tensor], group: dict[str, Any], numbers: Tensor) -> None:
    lr, decay, eps, momentum, rate, square_rate = numbers.unbind()
    change = -weight.grad if group["maximize"] else weight.grad
    if group["weight_decay"] and group.get("decoupled_weight_decay"):
        weight.mul_(1 - lr * decay)
    elif group["weight_decay"]:
        change = change + decay * weight
    step = state["step"].add_(1) if "step" in state else 0
    if "betas" in group:  # Adam and AdamW
        mean = state["exp_avg"].add_(rate * (change - state["exp_avg"]))
        square = state["exp_avg_sq"].mul_(1 - square_rate).add_(square_rate * change * change)
        square = state["max_exp_avg_sq"].clamp_min_(square) if group["amsgrad"] else square
        bias, square_bias = (-(step * (-each).log1p()).expm1() for each in (rate, square_rate))  # 1 - beta ** step
        change, lr = mean / (square.sqrt() * square_bias.rsqrt() + eps), lr / bias
    elif "alpha" in group:  # RMSprop
        square = state["square_avg"].mul_(1 - rate).add_(rate * change * change)
        if group["centered"]:
            square = square - state["grad_avg"].add_(rate * (change - state["grad_avg"])).square()
        change = change / (square.sqrt() + eps)
        change = state["momentum_buffer"].mul_(momentum).add_(change) if group["momentum"] else change
    elif group["momentum"]:  # SGD
        velocity = state["momentum_buffer"].mul_(momentum).add_(rate * change)
        change = change + momentum * velocity if group["nesterov"] else velocity
    weight.sub_(lr * change)


class Gradients(TorchFunctionMode):
    """While entered in a trace, the code may set the `grad` of `weights`, and return `loss.item()`."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._known = set(map(id, weights))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        sets = func == Tensor.grad.__set__ and id(args[0]) in self._known  # type: ignore[union-attr]
        if sets or "_record_function" in name or (name == "requires_grad_" and args[1:] == (args[0].requires_grad,)):
            with unobserved():
                return func(*args, **kwargs)
        if func is Tensor.item and _goes_to_the_caller(sys._getframe(1)):
            return args[0].detach().reshape(()).clone()
        if name in _FOREACH and not kwargs:
            each = zip(*(x if isinstance(x, list | tuple) else [x] * len(args[0]) for x in args), strict=True)
            return [getattr(Tensor, name.removeprefix("_foreach_"))(*own) for own in each]
        if func is not Tensor.backward or kwargs["create_graph"] or kwargs["inputs"] is not None:
            return func(*args, **kwargs)
        with unobserved() as recorder:
            weights = internals.weights_of(args[0])
            if weights is None:
                recorder.refuse(NotCompilable("takes a gradient through a hook or a custom autograd function"))
        if not weights or recorder.refusal or not self._known.issuperset(map(id, weights)):
            return func(*args, **kwargs)
        found = torch.autograd.grad(args[0], weights, kwargs["gradient"], kwargs["retain_graph"], allow_unused=True)
        for weight, gradient in zip(weights, found, strict=True):
            total = gradient.clone() if weight.grad is None else weight.grad.add_(gradient)
            with unobserved():
                weight.grad = total
        return None


def _goes_to_the_caller(frame: Any) -> bool:
    """Return whether the update returns the result of its current call untouched, alone or in a dict."""
    with unobserved():
        while returns_result(frame):  # The update may wrap another function, and return its result.
            if (frame := frame.f_back).f_globals.get("__name__") == f"{__package__}.updates":
                return True
        return False
