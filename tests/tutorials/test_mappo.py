import csv
import functools
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

import marl_envs as me
from benchmarks.learning import right_answers
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame
from tutorials import mappo

TUTORIALS = Path(mappo.__file__).parent
RECALL = f"{TUTORIALS / 'recall.py'}:Recall"
SHORT = "--num-envs 2 --steps 15 --frames 60 --epochs 1 --hidden 8 --evaluations 0 --device cpu"

SAVED = {"navigation": "max_steps=20", "tictactoe": "--env pettingzoo:classic/tictactoe --recurrent"}


def arguments(out, line, env=RECALL):
    return ["--env", env, "--out", str(out), *SHORT.split(), *line.split()]


def train(out, line="", env=RECALL, stop=None):
    return mappo.train(mappo.parse_args(arguments(out, line, env)), stop)


def curve(out):
    with (out / "curve.csv").open() as file:
        return [
            {name: float(value) for name, value in row.items() if name != "seconds"} for row in csv.DictReader(file)
        ]


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


@pytest.fixture(autouse=True)
def quick_plots(request, monkeypatch):
    if "picture" not in request.node.name:
        monkeypatch.setattr(mappo, "plot", lambda *_: None)


class Zoo(me.EnvBase):
    """A nested group with every kind of observation and action, paid through its team. It refuses illegal moves."""

    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        shape = (num_envs, 2)

        def group(**specs):
            return me.Composite({("red", "scouts"): me.Composite(specs, shape=shape)}, shape=[num_envs])

        seen = {"image": me.Bounded(0, 255, (*shape, 2, 2), torch.uint8), "kind": me.Categorical(3, shape)}
        legal = {"dials": me.Binary((*shape, 5)), "pick": me.Binary((*shape, 3)), "push": me.Binary((*shape, 2))}
        self.observation_spec = group(observation=seen, action_mask=legal)
        self.action_spec = group(
            action={
                "dials": me.MultiCategorical([2, 3], (*shape, 2)),
                "pick": me.OneHot(3, (*shape, 3)),
                "switches": me.Binary((*shape, 2, 2)),
                "push": me.Bounded([2, 0], [3, torch.inf], (*shape, 2)),
                "count": me.Bounded(-3, 3, shape, torch.int64),
                "free": me.Unbounded((*shape, 1)),
            }
        )
        self.reward_spec = me.Composite({("red", "reward"): me.Unbounded((num_envs, 1))}, shape=[num_envs])

    def _reset(self, tensordict):
        out = self.observation_spec.rand(generator=self.rng)
        legal = out["red", "scouts", "action_mask"]
        legal["dials"][:] = torch.tensor([False, True, True, False, True])
        legal["pick"][:] = torch.tensor([False, True, True])
        return out

    def _step(self, tensordict):
        action = tensordict["red", "scouts", "action"]
        assert (action["dials"] != torch.tensor([0, 1])).all() and not action["pick"][..., 0].any()
        return self._reset(tensordict).set(("red", "reward"), action["push"].mean((1, 2)).unsqueeze(-1))


class Beacon(me.EnvBase):
    """Each agent sees a picture with one bright pixel, and earns 1 for naming its half. The team wins if both do."""

    def __init__(self, num_envs, channels_first: bool = False):
        super().__init__(batch_size=[num_envs])
        shape, self.channels_first = (num_envs, 2), channels_first
        picture = me.Bounded(0, 255, (*shape, *((3, 10, 12) if channels_first else (10, 12, 3))), torch.uint8)
        self.observation_spec["agents"] = me.Composite(observation=picture, shape=shape)
        self.observation_spec["info", "won"] = me.Binary((num_envs, 1))
        self.action_spec["agents"] = me.Composite(action=me.Categorical(2, shape), shape=shape)
        self.reward_spec["agents"] = me.Composite(reward=me.Unbounded((*shape, 1)), shape=shape)
        self.done_spec["terminated"] = me.Binary((num_envs, 1))

    def _reset(self, tensordict):
        self.pixel = torch.randint(120, (*self.batch_size, 2), generator=self.rng)
        picture = (
            (255 * (self.pixel[..., None] == torch.arange(120))).byte().view(-1, 2, 10, 12, 1).repeat(1, 1, 1, 1, 3)
        )
        seen = picture.movedim(-1, 2) if self.channels_first else picture
        return self.observation_spec.zero().set(("agents", "observation"), seen)

    def _step(self, tensordict):
        right = tensordict["agents", "action"] == self.pixel // 60
        out = self._reset(tensordict).set(("agents", "reward"), right.float().unsqueeze(-1))
        out["info", "won"] = right.all(1, keepdim=True)
        return out.set("terminated", torch.ones_like(out["info", "won"]))

    def _state_dict(self):
        return {"pixel": self.pixel}

    def _load_state_dict(self, state):
        self.pixel = state["pixel"]


GAMES = [
    ("vmas:navigation", "max_steps=7", ["agents"]),
    ("vmas:simple_speaker_listener", "continuous_actions=False multidiscrete_actions=true", ["speaker", "listener"]),
    ("pettingzoo:mpe/simple_tag", "--ippo num_obstacles=1", ["adversary", "agent"]),
    ("pettingzoo:butterfly/knights_archers_zombies", "--recurrent max_cycles=10", ["archer", "knight"]),
    ("pettingzoo:classic/tictactoe", "--recurrent --chunk 4", ["agents"]),
    ("gym:Pendulum-v1", "--recurrent", [""]),
    ("gym:FrozenLake-v1", "", [""]),
    (f"{__file__}:Zoo", "", ["red"]),
    (f"{__file__}:Zoo", "--separate --recurrent --encoder conv", ["red"]),
    (f"{__file__}:Beacon", "", ["agents"]),
    (f"{__file__}:Beacon", "--separate channels_first=yes", ["agents"]),
    (RECALL, "--team-reward", ["agents", ""]),
    (RECALL, "--recurrent agents=1", ["agents"]),
]


@pytest.mark.filterwarnings("ignore:--resume will start new episodes")
@pytest.mark.parametrize(("env", "line", "levels"), GAMES, ids=[env.rpartition(":")[2] for env, _, _ in GAMES])
def test_trains_every_weight_and_replays_the_probabilities_it_acted_with(tmp_path, env, line, levels):
    args, first = mappo.parse_args(arguments(tmp_path, line, env)), {}

    def keep_the_first(policy, _):
        first.update({k: v.clone() for k, v in policy.named_parameters()} | first)

    policy = mappo.train(args, keep_the_first)
    assert [list(point) for point in curve(tmp_path)] == [["frames", *(f"{g}/return".lstrip("/") for g in levels)]] * 2
    for name, weight in policy.named_parameters():
        assert weight.isfinite().all() and not torch.equal(weight, first[name]), name

    with mappo.with_team_reward(mappo.make_env(args, 3, seed=5), args) as game:
        batch = next(me.Collector(game, policy, frames_per_batch=42))
    for learner in policy:
        rows = learner.rows(batch, args)
        assert rows.moves.sum() == batch[*learner.group, "mask"].sum()
        # With an advantage of 1 and a clip of 0, the gain is 1 only if no probability has fallen.
        terms = learner.terms(rows._replace(advantage=torch.ones_like(rows.advantage)), clip=0)
        assert terms.gain.item() == pytest.approx(1, abs=1e-5) and terms.kl.item() == pytest.approx(0, abs=1e-6)


def evaluations(out):
    return json.loads((out / "evaluations.json").read_text())


@pytest.mark.slow
def test_a_convolution_learns_from_pictures_and_each_evaluation_is_logged(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    line = "--num-envs 50 --steps 2 --frames 1200 --epochs 3 --minibatches 2 --hidden 16 --lr 0.005"
    policy = train(tmp_path, f"{line} --evaluations 2 --eval-episodes 100 --tensorboard", f"{__file__}:Beacon")
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in policy.modules()) == 6
    first, _, last = records = evaluations(tmp_path)
    assert [record["frames"] for record in records] == [0, 600, 1200]
    for record in records:
        for prefix in ("", "sampled_"):
            assert record[f"{prefix}win_rate"] == [float(score == 1) for score in record[f"{prefix}return"]]
    assert sum(first["sampled_win_rate"]) < 40 and sum(last["win_rate"]) > 70
    assert first["return"] != first["sampled_return"]

    board = EventAccumulator(str(tmp_path)).Reload()
    wins = [(event.step, event.value) for event in board.Scalars("eval/win_rate")]
    assert wins == [(record["frames"], pytest.approx(sum(record["win_rate"]) / 100)) for record in records]
    assert len(board.Scalars("train/agents/return")) == len(board.Scalars("train/agents/entropy")) == 12


@pytest.mark.filterwarnings("ignore:--resume will start new episodes")
@pytest.mark.parametrize("game", [RECALL, f"{__file__}:Zoo"], ids=["recall", "endless"])
def test_evaluating_changes_no_weight_and_cuts_long_episodes(tmp_path, game):
    alone = train(tmp_path / "alone", "--recurrent", game).state_dict()
    line = "--recurrent --evaluations 2 --eval-episodes 3 --eval-steps 4"
    assert same_weights(train(tmp_path, line, game).state_dict(), alone)
    assert [record["length"] for record in evaluations(tmp_path)] == [[4] * 3] * 3


def test_a_resumed_run_repeats_no_evaluation(tmp_path):
    line = "max_steps=5 --frames 120 --evaluations 2 --eval-episodes 2 --resume"
    train(tmp_path / "alone", line)
    train(tmp_path, line, stop=lambda _, point: point["frames"] == 60)
    train(tmp_path, line)
    resumed, alone = ([each | {"seconds": 0} for each in evaluations(out)] for out in (tmp_path, tmp_path / "alone"))
    assert resumed == alone and len(alone) == 3 and str(curve(tmp_path)) == str(curve(tmp_path / "alone"))


def test_with_separate_weights_no_agents_rows_move_anothers_actor(tmp_path):
    args = mappo.parse_args(arguments(tmp_path, "--separate --recurrent"))
    env = mappo.make_env(args, 2, seed=0)
    (learner,) = policy = mappo.build_policy(env, args)
    batch = next(me.Collector(env, policy, frames_per_batch=30))
    rows = learner.rows(batch, args, playing=torch.tensor([True, False]))
    mappo.PPO(policy, args).loss(learner, rows, torch.arange(len(rows.moves))).backward()
    layers = [layer for layer in learner.modules() if type(layer).__name__ == "PerAgent"]
    assert len(layers) == 7
    for first, second in layers:
        assert all(weight.grad.any() for weight in first.parameters())
        assert not any(weight.grad.any() for weight in second.parameters())


def test_with_a_team_reward_the_critic_learns_what_follows_a_death(tmp_path):
    def game():
        return PettingZooEnv(ScriptedGame(length=5, deaths={"agent_0": 2}, masks="observation"))

    judged = {}
    for line in ("", "--team-reward"):
        args = mappo.parse_args(arguments(tmp_path, line))
        env = mappo.with_team_reward(me.SerialEnv(1, game), args)
        (learner,) = policy = mappo.build_policy(env, args)
        batch = next(me.Collector(env, policy, frames_per_batch=5))
        rows = learner.rows(batch, args)
        assert rows.moves[:, 0].tolist() == [True, True, False, False, False]
        judged[line] = rows.judged[:, 0].sum(), batch["agents", "value_target"][0, -1, 0]
    assert judged[""] == (2, 0) and judged["--team-reward"][0] == 5 and judged["--team-reward"][1] != 0


def updated_twice(tmp_path, line):
    """Return a PPO after two batches. Each has minibatches of two sizes, and gradients large enough to be clipped."""
    args = mappo.parse_args(arguments(tmp_path, f"--minibatches 4 --hidden 12 --entropy 5 {line}"))
    torch.manual_seed(0)
    with mappo.make_env(args, 2, seed=0) as env:
        ppo = mappo.PPO(mappo.build_policy(env, args), args)
        for index, batch in enumerate(me.Collector(env, ppo.policy, frames_per_batch=10, total_frames=20)):
            ppo.update(batch, index / 2)
    return ppo


@pytest.mark.parametrize("line", ["", "--recurrent --chunk 1 --separate"])
def test_the_compiled_update_is_the_plain_one(tmp_path, monkeypatch, line):
    if line:
        monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))
    compiled, plain = (updated_twice(tmp_path, f"--epochs 2 {line} {flag}") for flag in ("--compile", ""))
    for update in (*compiled.compiled_steps.values(), *(each.compiled for each in compiled.critics.values())):
        assert update.compile_reason is None and all(each.compiled_steps for each in update._by_size.values())
    assert len(compiled.compiled_steps) == len(compiled.policy)
    torch.testing.assert_close(compiled.policy.state_dict(), plain.policy.state_dict(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(*(ppo.optimizer.state_dict()["state"] for ppo in (compiled, plain)))


def test_a_compiled_run_resumes_exactly(tmp_path):
    line = "--env vmas:simple_spread max_steps=7 --compile --minibatches 2 --frames 120 --resume"
    alone = train(tmp_path / "alone", line).state_dict()
    train(tmp_path, line, stop=lambda _, point: point["frames"] == 60)
    assert same_weights(train(tmp_path, line).state_dict(), alone)


def test_it_trains_with_progress_bars_turned_off(tmp_path, monkeypatch):
    monkeypatch.setattr("ppo.results.tqdm", functools.partial(tqdm, disable=True))
    train(tmp_path, "--frames 60")
    assert len((tmp_path / "curve.csv").read_text().splitlines()) == 3


def test_an_update_that_cannot_be_compiled_runs_plainly(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="goes on uncompiled: no C") as caught:
        fallen_back = updated_twice(tmp_path, "--compile")
    assert len({str(each.message) for each in caught}) == 1
    plain = updated_twice(tmp_path, "")
    torch.testing.assert_close(fallen_back.policy.state_dict(), plain.policy.state_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("name", "line"), SAVED.items())
def test_a_checkpoint_of_version_0_1_0_goes_on_as_it_did_there(tmp_path, capsys, name, line):
    folder = Path(__file__).parent / "saved"
    shutil.copy(folder / f"{name}_after_30_frames.pt", tmp_path / "checkpoint.pt")
    with pytest.warns(UserWarning, match="EpisodeStats leaves out"):
        weights = train(tmp_path, f"{line} --frames 90 --resume", "vmas:navigation").state_dict()
    assert "new episodes" not in capsys.readouterr().out
    torch.testing.assert_close(weights, torch.load(folder / f"{name}_weights_after_90_frames.pt"), atol=1e-5, rtol=0)
    assert same_weights(train(tmp_path, f"{line} --frames 90 --resume", "vmas:navigation").state_dict(), weights)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:--resume will start new episodes")
@pytest.mark.parametrize(
    ("game", "line"),
    [
        ("vmas:navigation", "max_steps=20"),
        ("pettingzoo:classic/tictactoe", "--encoder conv"),
        (RECALL, "--recurrent --separate --team-reward"),
        (f"{__file__}:Zoo", ""),
    ],
    ids=["vmas", "pettingzoo", "recall", "zoo"],
)
def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(tmp_path, game, line):
    assert mappo.parse_args([]).device == "cuda"
    line += " --resume --evaluations 1 --eval-episodes 2 --eval-steps 3"
    for frames, device, other in ((30, "cuda", "cpu"), (60, "cpu", "cuda")):
        trained = train(tmp_path, f"{line} --frames {frames} --device {device}", game)
        assert {weight.device.type for weight in trained.parameters()} == {device}
        opened = train(tmp_path, f"{line} --frames {frames} --device {other}", game)
        assert same_weights(opened.cpu().state_dict(), trained.cpu().state_dict())
    train(tmp_path, f"{line} --frames 90 --device cuda", game)
    assert [point["frames"] for point in curve(tmp_path)] == [30, 60, 90]


@pytest.mark.cuda
def test_a_run_on_the_gpu_resumes_exactly(tmp_path):
    line = "--recurrent --device cuda device=cuda --resume"
    alone = train(tmp_path / "alone", line).state_dict()
    train(tmp_path, line, stop=lambda *_: True)
    assert same_weights(train(tmp_path, line).state_dict(), alone)


@pytest.mark.slow
def test_only_a_recurrent_policy_recalls_the_cue(tmp_path):
    line = "longest_wait=2 --num-envs 20 --steps 12 --frames 4800 --epochs 4 --hidden 32 --lr 0.01"
    with mappo.make_env(mappo.parse_args(arguments(tmp_path, "longest_wait=2")), 20, seed=9) as env:
        assert right_answers(env, train(tmp_path, f"{line} --recurrent")).mean() > 0.95
        assert right_answers(env, train(tmp_path, line)).mean() < 0.3


def test_the_recall_task_keeps_the_contract():
    env = mappo.make_env(mappo.parse_args(["--env", RECALL, "--device", "cpu"]), 3, seed=0)
    me.check_env_specs(env)
    steps = env.rollout(20)
    assert (steps["agents", "is_init"][:, 1:].sum(2) == 1).any() and not steps["is_init"][:, 1:].any()


def test_only_the_central_critic_sees_the_other_agents(tmp_path):
    for line, central in (("", True), ("--ippo", False)):
        (learner,) = train(tmp_path, line)
        td = mappo.make_env(mappo.parse_args(["--env", RECALL, "--device", "cpu"]), 1, seed=0).reset()
        before = learner.value(*learner.critic_inputs(td))[0, 0]
        td["agents", "observation"][0, 1] += 1
        assert torch.equal(learner.value(*learner.critic_inputs(td))[0, 0], before) != central


def test_the_curve_counts_each_life_once_however_long_an_agent_lies_dead(tmp_path, monkeypatch):
    def game():
        return PettingZooEnv(ScriptedGame(length=5, deaths={"agent_0": 2}, masks="observation"))

    monkeypatch.setattr(mappo, "make_env", lambda *_: me.SerialEnv(2, game))
    train(tmp_path)
    assert curve(tmp_path) == [{"frames": 30, "agents/return": 3.5}, {"frames": 60, "agents/return": 3.5}]


@pytest.mark.slow
def test_a_run_killed_and_resumed_ends_with_the_same_weights(tmp_path):
    game, line = "pettingzoo:mpe/simple_spread", "--recurrent --frames 300 --save-every 0"
    left_alone = train(tmp_path / "alone", line, game).state_dict()
    out = tmp_path / "killed"
    command = [sys.executable, TUTORIALS / "mappo.py", *arguments(out, line, game)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None and not (out / "checkpoint.pt").exists():
            time.sleep(0.005)
        run.kill()
    assert run.returncode == -signal.SIGKILL and len(torch.load(out / "checkpoint.pt")["curve"]) < 10
    seen = []
    resumed = train(out, f"{line} --resume --num-workers 2", game, lambda _, point: seen.append(point["frames"]))
    assert seen[0] > 30 and same_weights(resumed.state_dict(), left_alone)
    assert str(curve(out)) == str(curve(tmp_path / "alone"))


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def half_a_save(state, file):
        file.write(b"half")
        raise KeyboardInterrupt

    line, game = "max_steps=20 --frames 120", "vmas:navigation"
    left_alone = train(tmp_path / "alone", line, game).state_dict()
    train(tmp_path, line, game, stop=lambda *_: True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", half_a_save)
        train(tmp_path, f"{line} --resume", game)
    assert same_weights(train(tmp_path, f"{line} --resume", game).state_dict(), left_alone)


def test_a_checkpoint_is_neither_misread_nor_lost(tmp_path, capsys):
    weights = train(tmp_path, "--resume").state_dict()
    assert "starts from the beginning" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="trained with {'seed': 0}"):
        train(tmp_path, "--resume --seed 1")
    assert same_weights(train(tmp_path, "--resume").state_dict(), weights)
    assert not same_weights(train(tmp_path, "--seed 1").state_dict(), weights)
    assert same_weights(torch.load(tmp_path / "checkpoint.pt.old")["policy"], weights)


def test_an_env_that_cannot_be_saved_still_trains_and_goes_on_from_its_weights(tmp_path, capsys):
    game = f"{__file__}:Zoo"
    with pytest.warns(UserWarning, match="new episodes.*_state_dict"):
        weights = train(tmp_path, env=game).state_dict()
    assert same_weights(torch.load(tmp_path / "checkpoint.pt")["policy"], weights)
    assert same_weights(train(tmp_path, "--resume", game).state_dict(), weights)
    assert "new episodes" in capsys.readouterr().out


@pytest.mark.parametrize("game", [RECALL, "pettingzoo:mpe/simple_spread"])
def test_a_run_goes_on_with_another_number_of_envs(tmp_path, capsys, game):
    weights = train(tmp_path, "--recurrent", game).state_dict()
    assert same_weights(train(tmp_path, "--recurrent --resume --num-envs 3", game).state_dict(), weights)
    assert "new episodes (exact=False)" in capsys.readouterr().out
    train(tmp_path, "--recurrent --resume --num-envs 3 --frames 160", game)
    assert [point["frames"] for point in curve(tmp_path)] == [30, 60, 105, 150]


def test_pictures_are_written(tmp_path):
    mappo.main(arguments(tmp_path, "max_cycles=3 --video --recurrent", "pettingzoo:mpe/simple_spread"))
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "agents.gif").read_bytes().startswith(b"GIF")


def test_pictures_that_cannot_be_made_are_explained(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    mappo.main(arguments(tmp_path, "--video"))
    said = capsys.readouterr().out
    assert ".[tutorials]" in said and "No video: Recall cannot render" in said and len(curve(tmp_path)) == 2


def test_simulator_options():
    assert mappo.parse_args([]).options == {"n_agents": 3, "max_steps": 100}
    args = mappo.parse_args(["n_agents=5", "--compile", "name=a=b", "sizes=[1,2]"])
    assert args.options == {"n_agents": 5, "max_steps": 100, "compile": True, "name": "a=b", "sizes": [1, 2]}
    args = mappo.parse_args(["--env", RECALL, "--compile", "a=FALSE", "b=no", "c=True", "d=none"])
    assert args.options == {"a": False, "b": False, "c": True, "d": None}


@pytest.mark.parametrize("word", ["FALSE", "no", "Off"])
def test_a_word_for_false_reaches_the_game_as_false(tmp_path, word):
    args = mappo.parse_args(arguments(tmp_path, f"continuous_actions={word}", "pettingzoo:mpe/simple_spread"))
    assert isinstance(mappo.make_env(args, 1, seed=0).action_spec["agents", "action"], me.Categorical)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("n_agents", "key=value"),
        ("--frames 10", "less than one batch"),
        ("--steps 0", "at least 1"),
        ("--device gpu", "torch cannot use 'gpu'"),
    ],
)
def test_bad_arguments_are_refused(line, message, capsys):
    with pytest.raises(SystemExit):
        mappo.parse_args(line.split())
    assert message in capsys.readouterr().err
