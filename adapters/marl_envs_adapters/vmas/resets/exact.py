"""Partial resets that run the scenario's own reset on the live simulator, and undo what it does to other envs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from marl_envs.tracing.paths import Path, show
from marl_envs_adapters.vmas import private, quirks
from marl_envs_adapters.vmas.layout import Key
from marl_envs_adapters.vmas.resets.rows import KeptEnvs
from marl_envs_adapters.vmas.resets.starts import observe
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.stepping import EagerStep


class ResetAtFailed(Exception):
    """The scenario's reset of one env raised the error that is this one's cause."""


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
    keep[list(map(int, indices))] = False
    kept, histories = KeptEnvs(info, keep, True, shared_redraws != "apply"), quirks.Histories(sim.scenario)
    try:
        if whole:
            private.reset(sim)
        else:
            _one_by_one(sim, indices)
        outputs = observe(step, info)
    finally:
        histories.align(~keep)
        undone = kept.put_back()
    if not undone:
        return outputs
    with info.sandbox() as box:  # The new episodes are played under the old values, so they must observe those.
        if shared_redraws:
            box.stop_watching()
            return observe(step, info)
        outputs, effects = observe(step, info), box.effects()
    # What the observations themselves keep up to date, such as a statistic for logging, is no redraw.
    by_observing = {*effects.python, *effects.written}
    if redrawn := [path for path in undone if not any(each[: len(path)] == path for each in by_observing)]:
        kept.put_back_all()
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
    info.prepare()
    with info.trial_stream(), info.sandbox() as box:
        box.stop_watching()
        kept = KeptEnvs(info, torch.arange(info.sim.num_envs, device="cpu") > 0, after_reset=True, shared=True)
        try:
            _one_by_one(info.sim, [0])
        except ResetAtFailed:
            private.reset(info.sim)
        undone = kept.put_back()
    return undone[0] if undone and info.sim.num_envs > 1 else None


def _one_by_one(sim: private.Sim, indices: Sequence[int]) -> None:
    try:
        for index in indices:
            private.reset(sim, index)
    except Exception as error:
        raise ResetAtFailed(f"a reset of one env raised {error!r}") from error
