"""`marl-envs eval` and `marl-envs crossplay`."""

import json
import shlex

import pytest
import torch

from marl_envs import baselines
from marl_envs.baselines.matches import Lineup
from marl_envs.baselines.results import means
from marl_envs.cli import main
from tests.baselines.puzzles import PUZZLE
from tests.baselines.runs import evaluations, train

SPREAD = "pettingzoo:mpe/simple_spread"


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capfd.readouterr()
        assert main([*shlex.split(line), "--json"]) == status
        return json.loads(capfd.readouterr().out)

    return run


def always(folder, action, line=""):
    """Leave a run whose agents all play `action`."""
    train(folder, line, PUZZLE)
    saved = torch.load(folder / "checkpoint.pt")
    for name, weight in saved["policy"].items():
        if "logits" in name and name.endswith("bias"):
            weight[action] = 100
    torch.save(saved, folder / "checkpoint.pt")


def test_eval_repeats_the_last_evaluation_and_leaves_the_folder_alone(tmp_path, command):
    train(run := tmp_path / "run", "max_cycles=5 --evaluations 1 --eval-episodes 6", SPREAD)
    files = {file: file.read_bytes() for file in run.iterdir()}
    last = {name: values for name, values in evaluations(run)[-1].items() if isinstance(values, list)}
    assert command("eval run")["scores"] == means(last)
    assert command("eval run --seed 1")["scores"]["return"] != means(last)["return"]
    other = command("eval run max_cycles=3 backend=python --episodes 4 --actions sampled --video clip.gif")
    assert other["episodes"]["length"] == [3] * 4 and other["scores"].keys() == {"return", "length"}
    assert (tmp_path / "clip.gif").stat().st_size
    assert files == {file: file.read_bytes() for file in run.iterdir()}


def test_the_rows_run_plays_the_chosen_agents_and_the_columns_run_the_others(tmp_path, command):
    for action in (0, 1):
        always(tmp_path / f"lr={action}", action, "reward=team")
    (returns,) = baselines.crossplay(["lr=0", "lr=1"], episodes=40).values()
    # The team earns the mean over its two agents of whether each played its bit, so opposite actions add up to 1.
    assert (returns[0, 0] + returns[1, 1]).eq(1).all() and (returns[0, 1] + returns[1, 0]).eq(1).all()
    assert not returns[0, 1].equal(returns[0, 0]) and not returns[0, 1].equal(returns[1, 1])
    said = command("crossplay lr=0 lr=1 --episodes 40 --agents agent_1")
    assert said["returns"] == {"agent_1": returns.mean(-1).T.tolist()}


def test_each_group_has_a_matrix_of_its_own_return(tmp_path, command):
    for action in (0, 1):
        always(tmp_path / str(action), action, "groups=2")
    matrices = baselines.crossplay(["0", "1"], episodes=20)
    assert list(matrices) == ["red", "blue", "red_0", "blue_0"]
    for returns in matrices.values():  # An agent's reward depends on its own action alone.
        assert returns[:, 0].equal(returns[:, 1]) and (returns[0] + returns[1]).eq(1).all()


def test_recurrent_policies_in_a_lineup_each_keep_their_own_memory(tmp_path):
    policies = [train(tmp_path / str(size), f"--recurrent --hidden {size}") for size in (8, 12)]
    lineup = Lineup(policies, {("agents",): torch.tensor([0, 1])}, {("agents",): [("agents", "action")]})
    with baselines.make_env(policies[0].settings, 3, 0) as env, torch.no_grad():
        env.set_seed(0)
        mixed = env.rollout(4, lineup)
        for number, policy in enumerate(policies):
            env.set_seed(0)
            alone = env.rollout(4, policy)  # What an agent sees does not depend on the actions.
            assert mixed["next", "agents", f"memory of run {number}"].equal(alone["next", "agents", "memory"])
            assert mixed["agents", "action"][..., number].equal(alone["agents", "action"][..., number])


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("eval nowhere", 1, "There is no nowhere/checkpoint.pt"),
        ("crossplay a", 2, "at least two runs"),
        ("crossplay a b", 1, "The option reward was its default in a, and team in b"),
        ("crossplay a a --agents nobody", 1, "There is no team, group or agent 'nobody'"),
        ("crossplay a a --agents agents", 1, "is all of the agents"),
    ],
)
def test_bad_input_is_refused(tmp_path, command, line, status, message):
    train(tmp_path / "a", "", PUZZLE), train(tmp_path / "b", "reward=team", PUZZLE)
    assert message in command(line, status)["error"]
