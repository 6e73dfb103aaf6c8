"""A truncated row holds the game's own action mask, whoever truncates it and whichever runner plays it."""

from functools import partial

import pytest
import torch

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.fused.parts import Twins, Walkers
from tests.games import ScriptedGame

LEGAL = ("next", "agents", "action_mask")
ANY, THIRD = [True, True, True], [False, False, True]


class Watcher(me.Transform):
    def on_step(self, td):
        td["agents", "reward"] += 1


def game(length, masks="info", **options):
    return PettingZooEnv(ScriptedGame(length, 3, masks=masks, deaths={"agent_1": 1, "agent_2": 2}, **options))


@pytest.mark.slow
@pytest.mark.parametrize("runner", [me.SerialEnv, partial(me.ParallelEnv, num_workers=1)], ids=["serial", "parallel"])
def test_whoever_truncates_a_game_its_last_mask_is_kept(runner):
    builders = [lambda: game(2, "observation"), lambda: game(2, "info")]
    assert runner(2, builders).rollout(2)[LEGAL][:, 1].tolist() == [[THIRD, ANY, ANY]] * 2

    endless = runner(2, lambda: game(9))
    forced = next(me.Collector(endless, frames_per_batch=4, reset_at_each_iter=True))
    counted = me.TransformedEnv(endless, me.StepCounter(2), Watcher()).rollout(5)
    inside = runner(2, lambda: me.TransformedEnv(game(9), me.StepCounter(2))).rollout(5)
    for batch in (forced, counted, inside):
        assert batch["next", "truncated"][:, 1].all() and not batch["next", "agents", "mask"][:, 1].any()
        assert batch[LEGAL][:, 1].tolist() == [[THIRD, ANY, ANY]] * 2


def test_a_terminated_row_allows_everything():
    assert game(2, end="terminated").rollout(2)[LEGAL][1].all()


class Cornered(Walkers):
    """The first agent has no legal action at the time limit."""

    def observe(self):
        seen = super().observe()
        first = torch.arange(3)[:, None] == 0
        seen["agents", "action_mask"] = seen["agents", "action_mask"] & ~(first & (self.clock >= self.limit)[..., None])
        return seen


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 3])
def test_a_torch_env_keeps_its_last_mask_unless_it_is_empty_also_when_compiled(limit):
    twins = Twins(lambda: me.TransformedEnv(Cornered(masked=True), me.StepCounter(limit)))
    after = twins.compare()["next"]
    twins.assert_fused()
    agents = after["agents"]
    cut = (agents["truncated"] & ~agents["terminated"])[..., 0]
    own = (torch.arange(3) != after["step_count"][..., None] % 3).expand_as(agents["action_mask"]).clone()
    if limit is None:
        own[:, :, 0] = True
    assert cut[..., 0].any() and cut[..., 1].any()
    assert torch.equal(agents["action_mask"][cut], own[cut])
