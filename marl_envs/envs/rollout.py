"""Playing a number of steps and stacking them in time, with their gradients."""

from collections.abc import Callable

import torch
from tensordict import TensorDict

from marl_envs.envs.buffer import BatchBuffer, nest_in_time
from marl_envs.envs.loop import RolloutLoop
from marl_envs.envs.stepper import Stepper
from marl_envs.leaves import Form, Key, Leaves, cloned, nest
from marl_envs.memory import require_memory

_PIECE_BYTES = 2**25
"""A rollout that may end early is stored in pieces, which double in length up to about this size."""


def roll_out(
    loop: RolloutLoop, max_steps: int, callback: Callable[[TensorDict], object] | None, break_when_any_done: bool
) -> TensorDict:
    """Do the work of `EnvBase.rollout`. What ends on the last step is left for the next call to reset."""
    stepper = loop.stepper
    if break_when_any_done or not stepper.state.current:
        stepper.require_running()
    what = f"A rollout of {max_steps:,} steps of {list(stepper.specs.batch_size)} envs"
    longest = max(1, _PIECE_BYTES // stepper.specs.transition_nbytes) if break_when_any_done else max_steps
    pieces: list[Leaves] = []
    forms: dict[Key, Form] = {}
    steps, ended = 0, False
    while steps < max_steps and not ended:
        length = min(max_steps - steps, longest, max(steps, 64) if break_when_any_done else max_steps)
        buffer = BatchBuffer(stepper.specs, length, stepper.specs.device, what)
        buffer.expect(forms)
        buffer.begin()
        for time in range(length):
            ended = _play(loop, buffer, time, callback) and break_when_any_done
            steps += 1
            if ended:
                break
        pieces.append(buffer.finish())
        forms = buffer.forms
    stepper.raise_pending()
    stepper.share_statistics()
    return nest_in_time(_joined(pieces, steps, stepper, what), loop.nodes, steps, stepper.specs.device)


def _play(loop: RolloutLoop, buffer: BatchBuffer, time: int, callback: Callable[[TensorDict], object] | None) -> bool:
    """Store one step, and say whether it ended an episode."""
    loop.restart()
    stepper = loop.stepper
    copied = {key: stepper.state.current[key].clone() for key in stepper.reused_keys} if callback is not None else {}
    transition = loop.record(buffer, time, reset=False)
    ended = bool(stepper.state.flags["done",].any())
    if callback is not None:
        step = {key: torch.zeros_like(value) for key, value in loop.memory.items()} | transition.now | copied
        step |= {("next", *key): value for key, value in transition.results.items()}
        callback(nest(cloned(step), loop.nodes, None).to(stepper.specs.device))
    return ended


def _joined(pieces: list[Leaves], steps: int, stepper: Stepper, what: str) -> Leaves:
    """Concatenate the first `steps` of `pieces`, with zeros for missing keys. `pieces` is emptied to save memory."""
    time = len(stepper.specs.batch_size)
    lengths = [piece["done",].shape[time] for piece in pieces]
    if lengths == [steps]:
        return pieces[0]
    lengths[-1] -= sum(lengths) - steps
    joined = {}
    for key, like in list(pieces[-1].items()):
        require_memory(like.nbytes // like.shape[time] * steps, what, like.device)
        blank = like.new_zeros(()).expand(*like.shape[:time], max(lengths), *like.shape[time + 1 :])
        parts = [piece.pop(key, blank).narrow(time, 0, length) for piece, length in zip(pieces, lengths, strict=True)]
        joined[key] = torch.cat([part.to(like.dtype) for part in parts], time)
    return joined
