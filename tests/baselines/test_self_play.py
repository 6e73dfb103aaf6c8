import json

import pytest
import torch

import marl_envs as me
from marl_envs import baselines
from marl_envs.baselines import self_play
from marl_envs.cli.training import parse

SHORT = "--env pettingzoo:classic/tictactoe --num-envs 4 --steps 10 --frames 160 --hidden 8 --epochs 1 --evaluations 0"


def settings(out, line=""):
    return parse(["self-play", "--no-compile", "--out", str(out), "--device", "cpu", *SHORT.split(), *line.split()])


def playing(choose):
    """A policy that takes the first or the last free square."""
    return lambda td: td.set(("agents", "action"), choose(td["agents", "action_mask"] * torch.arange(1, 10)))


FIRST, LAST = playing(lambda free: free.bool().byte().argmax(-1)), playing(lambda free: free.argmax(-1))


def test_the_learner_takes_each_seat_in_half_of_the_envs():
    env = me.make("pettingzoo:classic/tictactoe", num_envs=2, seed=0)
    agents = env.rollout(2, self_play.Match(FIRST, LAST, env))["agents"]
    assert agents["action"][agents["mask"]].view(2, 2).tolist() == [[0, 8], [8, 0]]


def test_blunders_are_legal_and_the_opponents_alone():
    torch.manual_seed(0)
    env = me.make("pettingzoo:classic/tictactoe", num_envs=80, seed=0)
    agents = env.rollout(2, self_play.Match(FIRST, LAST, env, blunders=0.5))["agents"]
    ours, theirs = agents["action"][agents["mask"]].view(80, 2)[::2].T
    assert not ours.any() and theirs.all() and 12 < (theirs == 8).sum() < 32 and len(theirs.unique()) > 5


def test_the_opponent_is_frozen_and_its_moves_teach_nothing(tmp_path, monkeypatch):
    seen, update = [], self_play.PPO.update

    def watched(ppo, batch, progress, playing):
        rows = ppo.policy[0].rows(batch.clone(), ppo.settings, playing)
        seen.append((rows.moves.view(4, 10, 2).any(1), rows.judged.view(4, 10, 2).any(1)))
        return update(ppo, batch, progress, playing)

    monkeypatch.setattr(self_play.PPO, "update", watched)
    policy = baselines.train(settings(tmp_path, "--freeze-every 1 --pool 3"))
    assert [rows.tolist() for both in seen for rows in both] == [[[True, False], [False, True]] * 2] * 8
    versions = [*torch.load(tmp_path / "checkpoint.pt")["pool"]["weights"], policy.state_dict()]
    assert len({weights["0.actor_in.weight"].sum().item() for weights in versions}) == len(versions) == 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_stopped_run_ends_with_the_same_weights(tmp_path, monkeypatch, device):
    line = f"--freeze-every 1 --latest 0.2 --save-every 0 --resume --evaluations 1 --eval-episodes 4 --device {device}"
    alone, update = baselines.train(settings(tmp_path / "alone", line)).state_dict(), self_play.PPO.update

    def until_halfway(ppo, batch, progress, playing):
        if progress >= 0.5:
            raise KeyboardInterrupt
        return update(ppo, batch, progress, playing)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(self_play.PPO, "update", until_halfway)
        baselines.train(settings(tmp_path, line))
    resumed = baselines.train(settings(tmp_path, line)).state_dict()
    assert all(resumed[name].equal(alone[name]) for name in alone)


@pytest.mark.slow
def test_it_learns_to_beat_random_play(tmp_path):
    line = (
        "--num-envs 32 --steps 12 --frames 7680 --hidden 64 --epochs 4 --lr 0.005 --evaluations 1 --eval-episodes 100"
    )
    baselines.train(settings(tmp_path, line))
    first, last = json.loads((tmp_path / "evaluations.json").read_text())
    assert sum(first["sampled_win_rate"]) < 55 and sum(last["win_rate"]) > 70
    assert last["win_rate"] == [float(score == 1) for score in last["return"]]
