"""What every trainer shares: the folder, the checkpoint, the evaluations and the choices that a run makes."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from tqdm import tqdm

import marl_envs as me
from marl_envs import baselines
from marl_envs.baselines import scores
from marl_envs.baselines.trainer import Trainer
from marl_envs.cli import main
from marl_envs_adapters import GymEnv
from tests.baselines import test_ppo
from tests.baselines.puzzles import PUZZLE
from tests.baselines.runs import RECALL, curve, evaluations, same_weights, settings, train, words

ZOO, SPREAD = f"{test_ppo.__file__}:Zoo", "pettingzoo:mpe/simple_spread"
SAVED = {"navigation": "max_steps=20", "tictactoe": "--env pettingzoo:classic/tictactoe --recurrent"}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:--resume will start new episodes")]


class Walk(gymnasium.Env):
    """Pays 1 a step, and is won after `length` steps. With `shared`, its clock is one for the whole process."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    engine = [0]

    def __init__(self, length, shared):
        self.length, self.clock = length, self.engine if shared else [0]

    def reset(self, seed=None, options=None):
        self.clock[0] = 0
        return np.zeros(1, np.float32), {"won": False}

    def step(self, action):
        self.clock[0] += 1
        won = self.clock[0] >= self.length
        return np.zeros(1, np.float32), 1.0, won, False, {"won": won}


def walk(length=6, shared=False):
    return GymEnv(Walk(length, shared))


def test_an_evaluation_has_as_many_processes_as_the_training(tmp_path):
    line = "shared=true --num-workers 2 --frames 30 --evaluations 1 --eval-episodes 4 --eval-actions greedy --ippo"
    train(tmp_path, line, f"{__file__}:walk")
    assert [record["return"] for record in evaluations(tmp_path)] == [[6] * 4] * 2


def test_a_long_episode_is_played_out_or_said_to_be_cut(tmp_path):
    policy = train(tmp_path, "length=1200 --eval-episodes 1 --eval-actions sampled", f"{__file__}:walk")
    assert baselines.evaluate(policy, policy.settings) == {"return": [1200], "length": [1200], "win_rate": [1]}
    with pytest.warns(UserWarning, match="cut 1 of 1 episodes at 10 steps"):
        scores = baselines.evaluate(policy, policy.settings.replace(eval_steps=10))
    assert scores == {"return": [10], "length": [10], "win_rate": [0], "cut": [1]}


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("", {"return": 1}),
        ("--team-reward", {"return": 2}),
        ("reward=team", {"return": 1}),
        ("reward=both", {"return": 1}),
        ("reward=team end=leaving", {"return": 3}),
        ("groups=0", {"return": 1}),
        ("groups=2", {"return": 1, "red/return": 1, "blue/return": 1}),
        ("groups=2 --team-reward", {"return": 4}),
    ],
)
def test_the_return_of_perfect_play(tmp_path, line, metrics):
    class Perfect(torch.nn.Module):
        def forward(self, td):
            for key in [key for key in td.keys(True, True) if "observation" in (key, key[-1])]:
                td[(*key[:-1], "action") if isinstance(key, tuple) else "action"] = td[key][..., 0].long()
            return td

    scores = baselines.evaluate(
        Perfect(), settings(tmp_path, f"{line} --eval-actions greedy --eval-episodes 3", PUZZLE)
    )
    assert {name: values for name, values in scores.items() if name != "length"} == {
        k: [v] * 3 for k, v in metrics.items()
    }


def test_each_evaluation_is_logged(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, "--frames 120 --evaluations 2 --eval-episodes 30 --tensorboard", PUZZLE)
    records = evaluations(tmp_path)
    assert [record["frames"] for record in records] == [0, 60, 120]
    assert records[0]["return"] != records[0]["sampled_return"] and records[0]["seconds"] < records[2]["seconds"]
    board = EventAccumulator(str(tmp_path)).Reload()
    logged = [(event.step, event.value) for event in board.Scalars("eval/return")]
    assert logged == [(record["frames"], pytest.approx(sum(record["return"]) / 30)) for record in records]
    assert len(board.Scalars("train/agents/return")) == len(board.Scalars("train/agents/entropy")) == 4


@pytest.mark.filterwarnings("ignore:The evaluation cut")
@pytest.mark.parametrize("game", [RECALL, ZOO], ids=["recall", "endless"])
def test_evaluating_changes_no_weight(tmp_path, game):
    alone = train(tmp_path / "alone", "--recurrent", game).state_dict()
    line = "--recurrent --evaluations 2 --eval-episodes 3 --eval-steps 4"
    assert same_weights(train(tmp_path, line, game).state_dict(), alone)
    assert [record["length"] for record in evaluations(tmp_path)] == [[4] * 3] * 3


def big_state(num_envs, side=20):
    """A game with a picture of the whole board as its state."""

    class Board(me.Transform):
        def setup(self, specs):
            self.shape = (num_envs, side, side, 3)
            specs.observation_spec["state"] = me.Bounded(0, 255, self.shape, torch.uint8)

        def on_observation(self, td):
            td["state"] = torch.zeros(self.shape, dtype=torch.uint8)

    return me.TransformedEnv(me.make(PUZZLE, num_envs), Board())


@pytest.mark.parametrize(
    ("env", "line", "state"),
    [
        (f"{__file__}:big_state", "", (20, 20, 3)),
        (f"{__file__}:big_state", "--ippo", None),
        (f"{__file__}:big_state", "side=200", None),
        (f"{__file__}:big_state", "side=200 --critic-input state --image-size 16", (16, 16, 3)),
        (SPREAD, "--critic-input observations backend=python", None),
    ],
)
def test_a_batch_holds_the_state_only_if_the_critic_needs_it(tmp_path, env, line, state):
    with baselines.make_env(train(tmp_path, f"{line} --frames 30", env).settings, 1) as game:
        seen = game.reset().get("state", None)
        assert seen is None if state is None else seen.shape[1:] == state
        assert env != SPREAD or not isinstance(game, me.TransformedEnv)  # The simulator is not even asked for it.


def test_a_stack_of_colour_frames_is_convolved(tmp_path):
    (learner,) = train(tmp_path, "observation=picture stack=4 --frames 30", PUZZLE)
    assert learner.own.width == 0 and learner.actor_in.convolutions[0].layers[0].in_channels == 12


def test_without_the_action_mask_any_action_may_be_played(tmp_path):
    with pytest.raises(AssertionError, match="illegal action"):
        train(tmp_path, "action=masked_choice --no-action-mask", PUZZLE)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "batched in torch (backend=torch)"),
        ("backend=python", "stepped in Python (backend=python)"),
        ("num_agent_neighbors=1", "The Python original plays, because the torch game does not"),
    ],
)
def test_it_plays_the_torch_game_where_it_can_and_says_so(tmp_path, capsys, line, said):
    train(tmp_path, f"{line} --frames 30", SPREAD)
    assert said in capsys.readouterr().out
    backend = json.loads((tmp_path / "settings.json").read_text())["options"]["backend"]
    assert backend == ("python" if line else "torch")


def test_no_results_are_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["N=2", "N=3", "N=3 --lr 0.1", "N=3"]
    folders = [train(None, f"{line} --frames 30", SPREAD).settings.out for line in lines]
    start = "pettingzoo-mpe-simple_spread"
    assert [each.name.removeprefix(start) for each in folders] == [
        "-N=2-mappo-0", "-N=3-mappo-0", "-N=3-mappo-0-2", "-N=3-mappo-0-3"
    ]  # fmt: skip
    assert train(None, "N=3 --lr 0.1 --resume", SPREAD).settings.out == folders[2] and len(curve(folders[2])) == 2

    files = {file: file.read_bytes() for file in folders[0].iterdir()}
    with pytest.raises(ValueError, match="holds the results of a run"):
        train(folders[0], "N=2", SPREAD)
    with pytest.raises(ValueError, match=r"trained with \{'seed': 0\}"):
        train(folders[0], "N=2 --resume --seed 1", SPREAD)
    with pytest.raises(ValueError, match=r"trained with \{'algorithm': 'mappo'\}"):
        train(folders[0], "N=2 --resume", SPREAD, algorithm="happo")
    assert {file: file.read_bytes() for file in folders[0].iterdir()} == files


def test_a_run_that_is_under_way_keeps_its_folder_and_a_refused_one_leaves_none(tmp_path, monkeypatch):
    def start_others(policy, _):
        with pytest.raises(ValueError, match="is in use"):
            train(tmp_path / "x", "--resume")
        return True

    train(tmp_path / "x", stop=start_others)
    with pytest.raises(ValueError, match="vector"):
        train(tmp_path / "y", "reward=vector", PUZZLE)
    assert [each.name for each in tmp_path.iterdir()] == ["x"] and len(curve(tmp_path / "x")) == 1


@pytest.mark.parametrize("algorithm", ["mappo", "happo"])
def test_a_resumed_run_goes_on_exactly_and_repeats_no_evaluation(tmp_path, algorithm):
    line = "max_steps=5 --frames 120 --evaluations 2 --eval-episodes 2 --resume"
    weights = train(tmp_path / "alone", line, algorithm=algorithm).state_dict()
    train(tmp_path, line, stop=lambda _, point: point["frames"] == 60, algorithm=algorithm)
    assert same_weights(train(tmp_path, line, algorithm=algorithm).state_dict(), weights)
    resumed, alone = ([each | {"seconds": 0} for each in evaluations(out)] for out in (tmp_path, tmp_path / "alone"))
    assert resumed == alone and len(alone) == 3 and str(curve(tmp_path)) == str(curve(tmp_path / "alone"))


def test_a_compiled_run_resumes_exactly(tmp_path):
    line = "--env vmas:simple_spread max_steps=7 --compile --minibatches 2 --frames 120 --resume"
    alone = train(tmp_path / "alone", line).state_dict()
    train(tmp_path, line, stop=lambda _, point: point["frames"] == 60)
    assert same_weights(train(tmp_path, line).state_dict(), alone)


@pytest.mark.parametrize(("during", "call"), [("collect", 2), ("evaluate", 1), ("evaluate", 2)])
def test_sigterm_saves_and_exits_and_the_run_goes_on_exactly(tmp_path, monkeypatch, during, call):
    line = "max_steps=5 --frames 120 --evaluations 2 --eval-episodes 2 --resume"
    alone, handler = train(tmp_path / "alone", line).state_dict(), signal.getsignal(signal.SIGTERM)
    method, calls = getattr(Trainer, during), []

    def signalled(*args):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return method(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, during, staticmethod(signalled) if during == "evaluate" else signalled)
        assert main(["train", *words(tmp_path, line)]) == 143
    assert signal.getsignal(signal.SIGTERM) == handler
    assert len(torch.load(tmp_path / "checkpoint.pt")["curve"]) == (0 if call == 1 else 2)
    assert same_weights(train(tmp_path, line).state_dict(), alone)
    assert [each | {"seconds": 0} for each in evaluations(tmp_path)] == [
        each | {"seconds": 0} for each in evaluations(tmp_path / "alone")
    ]


def test_a_run_killed_and_resumed_ends_with_the_same_weights(tmp_path):
    line, out = "backend=python --recurrent --frames 300 --save-every 0", tmp_path / "killed"
    left_alone = train(tmp_path / "alone", line, SPREAD).state_dict()
    command = [sys.executable, "-m", "marl_envs.cli", "train", *words(out, line, SPREAD)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None and not (out / "checkpoint.pt").exists():
            time.sleep(0.005)
        run.kill()
    assert run.returncode == -signal.SIGKILL and len(torch.load(out / "checkpoint.pt")["curve"]) < 10
    seen = []
    resumed = train(out, f"{line} --resume --num-workers 2", SPREAD, lambda _, point: seen.append(point["frames"]))
    assert seen[0] > 30 and same_weights(resumed.state_dict(), left_alone)
    assert str(curve(out)) == str(curve(tmp_path / "alone"))


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def half_a_save(state, file):
        file.write(b"half")
        raise KeyboardInterrupt

    left_alone = train(tmp_path / "alone", "--frames 120").state_dict()
    for out, stop in ((tmp_path / "saved", lambda *_: True), (tmp_path / "never_saved", None)):
        if stop:
            train(out, "--frames 120", stop=stop)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(torch, "save", half_a_save)
            train(out, "--frames 120 --resume")
        assert same_weights(train(out, "--frames 120 --resume").state_dict(), left_alone)


@pytest.mark.parametrize(("name", "line"), SAVED.items())
def test_an_early_checkpoint_goes_on_as_it_did_and_loads(tmp_path, capsys, name, line):
    folder = Path(__file__).parent / "saved"
    shutil.copy(folder / f"{name}_after_30_frames.pt", tmp_path / "checkpoint.pt")
    assert same_weights(baselines.load(tmp_path).state_dict(), torch.load(tmp_path / "checkpoint.pt")["policy"])
    with pytest.warns(UserWarning, match="EpisodeStats leaves out"):
        weights = train(tmp_path, f"{line} --frames 90 --resume", "vmas:navigation").state_dict()
    assert "new episodes" not in capsys.readouterr().out
    torch.testing.assert_close(weights, torch.load(folder / f"{name}_weights_after_90_frames.pt"), atol=1e-5, rtol=0)
    assert same_weights(train(tmp_path, f"{line} --frames 90 --resume", "vmas:navigation").state_dict(), weights)


def test_an_env_that_cannot_be_saved_still_trains_and_goes_on_from_its_weights(tmp_path, capsys):
    with pytest.warns(UserWarning, match="new episodes.*_state_dict"):
        weights = train(tmp_path, env=ZOO).state_dict()
    assert same_weights(train(tmp_path, "--resume", ZOO).state_dict(), weights)
    assert "new episodes" in capsys.readouterr().out


def test_a_run_goes_on_with_another_number_of_envs(tmp_path, capsys):
    weights = train(tmp_path, "--recurrent").state_dict()
    assert same_weights(train(tmp_path, "--recurrent --resume --num-envs 3").state_dict(), weights)
    assert "new episodes (exact=False)" in capsys.readouterr().out
    train(tmp_path, "--recurrent --resume --num-envs 3 --frames 160")
    assert [point["frames"] for point in curve(tmp_path)] == [30, 60, 105, 150]


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:The evaluation cut")
@pytest.mark.parametrize(
    ("game", "line"),
    [
        ("vmas:navigation", "max_steps=20"),
        ("pettingzoo:classic/tictactoe", "--encoder conv"),
        (RECALL, "--recurrent --separate --team-reward"),
        (ZOO, ""),
    ],
    ids=["vmas", "pettingzoo", "recall", "zoo"],
)
def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(tmp_path, game, line):
    assert baselines.configure("mappo").device == "cuda"
    line += " --resume --evaluations 1 --eval-episodes 2 --eval-steps 3"
    for frames, device, other in ((30, "cuda", "cpu"), (60, "cpu", "cuda")):
        trained = train(tmp_path, f"{line} --frames {frames} --device {device}", game)
        assert {weight.device.type for weight in trained.parameters()} == {device}
        opened = train(tmp_path, f"{line} --frames {frames} --device {other}", game)
        assert same_weights(opened.cpu().state_dict(), trained.cpu().state_dict())
    train(tmp_path, f"{line} --frames 90 --device cuda", game)
    assert [point["frames"] for point in curve(tmp_path)] == [30, 60, 90]


@pytest.mark.cuda
@pytest.mark.parametrize("algorithm", ["mappo", "happo"])
def test_a_run_on_the_gpu_resumes_exactly(tmp_path, algorithm):
    line = "--recurrent --device cuda device=cuda --resume"
    alone = train(tmp_path / "alone", line, algorithm=algorithm).state_dict()
    train(tmp_path, line, stop=lambda *_: True, algorithm=algorithm)
    assert same_weights(train(tmp_path, line, algorithm=algorithm).state_dict(), alone)


def test_it_trains_with_progress_bars_turned_off(tmp_path, monkeypatch):
    monkeypatch.setattr("marl_envs.baselines.trainer.tqdm", functools.partial(tqdm, disable=True))
    train(tmp_path)
    assert len(curve(tmp_path)) == 2


def test_pictures_are_written_or_explained(tmp_path, capfd):
    line = "max_cycles=3 --video --recurrent --evaluations 1 --json"
    assert main(["train", *words(tmp_path, line, SPREAD)]) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["out"] == str(tmp_path) and report["frames"] == 60 and report["scores"]["length"] == 3
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "agents.gif").read_bytes().startswith(b"GIF")
    train(tmp_path / "blind", "--video")
    assert "No video: Recall cannot render" in capfd.readouterr().out


def test_a_resumed_run_with_no_checkpoint_keeps_the_curve_that_it_finds(tmp_path):
    train(tmp_path, "--frames 120")
    first = (tmp_path / "curve.csv").read_text()
    (tmp_path / "checkpoint.pt").unlink()
    train(tmp_path, "--resume")
    assert (tmp_path / "earlier-1" / "curve.csv").read_text() == first and len(curve(tmp_path)) == 2


def test_opponents_in_one_group_are_scored_one_by_one(tmp_path):
    with pytest.warns(UserWarning, match="they are opponents"):
        train(tmp_path, "--evaluations 1 --eval-episodes 4 --eval-actions sampled", "pettingzoo:classic/tictactoe")
    first = evaluations(tmp_path)[0]
    assert any(first["agents/0/return"]) and first["agents/0/return"] == [-each for each in first["agents/1/return"]]
    curves = scores.curves({"game": {"mappo": [{"seed": 0, "evaluations": [first]}]}}, ["return"])
    mean = sum(first["agents/0/return"]) / 4
    assert {curve.metric: curve.scores.item() for curve in curves} == {
        "agents/0/return": mean,
        "agents/1/return": -mean,
    }


@pytest.mark.parametrize("other", [{}, {"return": [2], "red/return": [0], "blue/return": [4]}])
def test_opponents_keep_their_rows_where_every_game_was_drawn(other):
    drawn = {"frames": 1, "return": [0]} | other
    ends = [drawn, drawn | {"red/0/return": [1], "red/1/return": [-1]}]
    seeds = [{"seed": seed, "evaluations": [end]} for seed, end in enumerate(ends)]
    found = {curve.metric: curve.scores.ravel().tolist() for curve in scores.curves({"a": {"b": seeds}}, ["return"])}
    assert found == {"red/0/return": [0, 1], "red/1/return": [0, -1]} | ({"blue/return": [4, 4]} if other else {})


def test_a_grid_of_a_few_whole_values_is_never_shrunk(tmp_path):
    with baselines.make_env(settings(tmp_path, "observation=grid --image-size 8", PUZZLE), 2) as env:
        assert env.reset()["agents", "observation"].shape[-2:] == (9, 8)


def test_any_matrix_is_convolved_on_request(tmp_path):
    policy = train(tmp_path, "observation=dict --encoder conv", PUZZLE)
    assert list(policy[0].own.images) == [("agents", "observation", "blank")]
