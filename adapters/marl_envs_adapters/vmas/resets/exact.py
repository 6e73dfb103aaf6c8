"""Partial resets that run the scenario's own reset on the live simulator, and undo what it does to other envs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from marl_envs.leaves import Key
from marl_envs.objects.places import Path, show
from marl_envs_adapters.vmas import private, quirks
from marl_envs_adapters.vmas.resets.rows import KeptEnvs
from marl_envs_adapters.vmas.resets.starts import observe
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.stepping import EagerStep


class ResetAtFailed(Exception):
    """The scenario's reset of one env raised an error, which is the `__cause__` of this one."""


class SharedRedraw(ValueError):
    """A partial reset changes a value that all envs share. The simulator is as it was before that reset."""


def reset_exactly(
    step: EagerStep, info: ScenarioInfo, indices: Sequence[int], shared_redraws: str | None, whole: bool = False
) -> dict[Key, Tensor]:
    """Reset the envs `indices` one by one, or with `whole` by one reset of the whole batch, and return the outputs.

    Raises:
        SharedRedraw: if the reset changes what all envs share, and `shared_redraws` does not say what to do about it.
    """
    sim = step.sim
    keep = torch.ones(sim.num_envs, dtype=torch.bool)
    keep[list(indices)] = False
    kept, histories = KeptEnvs(info, keep, True, shared_redraws != "apply"), quirks.Histories(sim.scenario)
    try:
        if whole:
            private.reset(sim)
        for index in () if whole else indices:
            try:
                private.reset(sim, index)
            except Exception as error:
                raise ResetAtFailed(f"a reset of one env raised {error!r}") from error
        outputs = observe(step, info)
    finally:
        histories.align(~keep)
        undone = kept.put_back()
    if not undone:
        return outputs
    # The new episodes are played under the old values, so they must observe those.
    with info.sandbox(watch=shared_redraws != "hold") as box:
        outputs = observe(step, info)
        if shared_redraws == "hold":
            return outputs
        box.finish()
    # What the observations themselves keep up to date, such as a statistic for logging, is no redraw.
    by_observing = {*box.python, *box.written}
    if redrawn := [path for path in undone if not any(each[: len(path)] == path for each in by_observing)]:
        kept.before.restore()
        raise SharedRedraw(
            f"The scenario's reset_world_at changes {', '.join(map(show, redrawn[:5]))}, which all envs share, while "
            "other envs are in mid-episode. Nothing was reset. To vary a value from episode to episode, keep it in a "
            "tensor with a row for each env. Otherwise give VmasEnv shared_redraws='hold', which keeps the old value "
            "until all envs end together, or shared_redraws='apply', which changes it in the open episodes too, as "
            "VMAS does. You can also set env.shared_redraws and reset again."
        )
    return outputs


def shared_state(info: ScenarioInfo) -> Path | None:
    """Return the state, shared by all envs and read by steps, that a trial reset of one env changes, if any."""
    with info.trial():
        kept = KeptEnvs(info, torch.arange(info.sim.num_envs, device="cpu") > 0, after_reset=True, shared=True)
        private.reset_first_env(info.sim)
        undone = kept.put_back()
    return undone[0] if undone and info.sim.num_envs > 1 else None
