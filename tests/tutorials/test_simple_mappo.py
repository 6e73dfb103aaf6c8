from pathlib import Path

import pytest

import marl_envs as me
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction
from tests.baselines.puzzles import PUZZLE
from tutorials import mappo, simple_mappo
from tutorials.two_teams import GROUPS

TUTORIALS = Path(simple_mappo.__file__).parent
SHORT = "--num-envs 2 --steps 10 --frames 40 --epochs 1"


def train(env, line):
    return simple_mappo.main(["--env", env, *line.split()])


def one_game(max_cycles):
    return me.make("pettingzoo:mpe/simple_spread", max_cycles=max_cycles)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("env", "options", "groups"),
    [
        ("vmas:navigation", "max_steps=5", ["agents"]),
        ("pettingzoo:mpe/simple_tag", "max_cycles=5 continuous_actions=no", ["adversary", "agent"]),
        ("pettingzoo:classic/tictactoe", "", ["agents"]),
        (f"{__file__}:one_game", "max_cycles=3", ["agents"]),
        (f"{TUTORIALS / 'recall.py'}:Recall", "max_steps=8", ["agents"]),
        (f"{TUTORIALS / 'two_teams.py'}:Raid", "max_steps=4", GROUPS),
    ],
    ids=["continuous", "two groups", "turns and masks", "factory", "respawns", "teams"],
)
def test_trains_and_scores_each_group(env, options, groups, device):
    returns = train(env, f"{SHORT} {options} --device {device}")
    assert list(returns) == groups and all(abs(value) < 100 for value in returns.values())


@pytest.mark.slow
def test_compile_trains_each_group_as_the_plain_update_does(monkeypatch):
    monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))
    line = f"{SHORT} max_cycles=5 --device cpu"
    with pytest.warns(UserWarning) as caught:
        compiled = train("pettingzoo:mpe/simple_tag", f"{line} --compile")
    assert not any("The update" in str(each.message) for each in caught)
    assert compiled == pytest.approx(train("pettingzoo:mpe/simple_tag", line), abs=2e-3)


@pytest.mark.slow
def test_an_agent_learns_to_reach_its_goal():
    line = "n_agents=1 collisions=false max_steps=30 --num-envs 64 --steps 15 --frames 9600 --epochs 4 --lr 0.005"
    assert train("vmas:navigation", f"{line} --device cpu")["agents"] > 0.7  # Random play gets about 0.


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("gym:CartPole-v1", ""),
        ("vmas:navigation", "continuous_actions=false multidiscrete_actions=true"),
        (PUZZLE, "action=above_10"),
        (PUZZLE, "observation=dict"),
    ],
)
def test_what_it_cannot_train_is_sent_to_the_full_script(env, options):
    with pytest.raises(SystemExit, match=r"Use `marl-envs train`"):
        train(env, f"{SHORT} {options}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "least"),
    [
        ("action=10_to_30 observation=thousands", 0.9),
        ("action=one_fixed", 0.9),
        ("action=whole", 0.9),
        ("end=leaving", 2.7),
    ],
)
def test_it_learns_in_any_unit_and_from_a_late_payout(options, least):
    line = "--num-envs 32 --steps 2 --frames 2560 --epochs 2 --minibatches 1 --lr 0.01 --device cpu"
    assert train(PUZZLE, f"{line} {options}")["agents"] > least


@pytest.mark.slow
def test_the_example_of_calling_the_trainer_loads_what_it_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert -100 < mappo.main(frames=1500, compile=False, evaluations=0) < 0
