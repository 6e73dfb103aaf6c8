"""Playing a number of steps and stacking them in time, with their gradients."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict

from marl_envs.envs.player import Player, Policy
from marl_envs.leaves import Leaves, Nodes, cloned, nest, public_key
from marl_envs.memory import require_memory

if TYPE_CHECKING:
    from marl_envs.envs.base import EnvBase


def roll_out(
    env: "EnvBase",
    max_steps: int,
    policy: Policy | None,
    start: Leaves,
    nodes: Nodes,
    callback: Callable[[Any, Any], object] | None,
    break_when_any_done: bool,
    auto_cast_to_device: bool,
) -> TensorDict:
    """Do the work of `EnvBase.rollout`. What ends on the last step is left for the next call to reset."""
    ledger = env._ledger
    if break_when_any_done or not ledger.current:
        ledger.require_running()
    if not break_when_any_done:
        size = max_steps * ledger.layout.transition_nbytes
        require_memory(2 * size, f"A rollout of {max_steps:,} steps of {list(env.batch_size)} envs", env.device)
    player = Player(env, policy, start, nodes, _device_of(policy) if auto_cast_to_device else None)
    steps: list[Leaves] = []
    dtypes = {key: spec.dtype for key, spec in ledger.layout.inputs.items()}
    for _ in range(max_steps):
        player.restart()
        now, after = player.step(reset=False)
        now = {key: torch.zeros_like(value) for key, value in player.memory.items()} | now
        step = now | {("next", *key): value for key, value in after.items()}
        steps.append({key: value.to(env.device, dtypes.get(key), copy=True) for key, value in step.items()})
        ended = break_when_any_done and env._ledger.flags["done",].any()
        if callback is not None:
            callback(env, nest(cloned(steps[-1]), player.nodes, env.device))
        if ended:
            break
    return nest_in_time(_stacked(steps, len(player.nodes[()])), player.nodes, len(steps), env.device)


def nest_in_time(leaves: Leaves, nodes: Nodes, length: int, device: torch.device) -> TensorDict:
    """Build a batch `[*B, T]` from leaves `[*B, T, ...]` and the nodes of one step."""
    ndim = len(nodes[()])
    timed = {key: torch.Size((*size[:ndim], length, *size[ndim:])) for key, size in nodes.items()}
    batch = nest(leaves, timed, device)
    batch.names = [*[None] * ndim, "time"]
    return batch


def _stacked(steps: list[Leaves], dim: int) -> Leaves:
    """Stack steps, with zeros where one lacks a key."""
    stacked: Leaves = {}
    for key, like in {key: value for step in steps for key, value in step.items()}.items():
        zeros = torch.zeros_like(like)
        values = [step.get(key, zeros) for step in steps]
        if odd := [value for value in values if (value.shape, value.dtype) != (like.shape, like.dtype)]:
            raise ValueError(
                f"{public_key(key)!r} changed from {list(odd[0].shape)} {odd[0].dtype} to {list(like.shape)} "
                f"{like.dtype}. A key keeps its shape and dtype for the whole run."
            )
        stacked[key] = torch.stack(values, dim)
    return stacked


def _device_of(policy: Policy | None) -> torch.device | None:
    if isinstance(policy, torch.nn.Module):
        return next((tensor.device for tensor in (*policy.parameters(), *policy.buffers())), None)
    return None
