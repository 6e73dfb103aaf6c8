import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from marl_envs import baselines, cli
from marl_envs.baselines import figures, report, scores, sources, sweeps
from marl_envs.baselines.sweep_folder import Run, claim

pytestmark = pytest.mark.slow
# Scores its seed plus BONUS at the end. While a file `stop` lies beside it, seed 1 dies half-way.
SCRIPT = """
import argparse, json, pathlib, sys, time
from bonus import BONUS
parser = argparse.ArgumentParser()
parser.add_argument("options", nargs="*")
for name in ("env", "seed", "frames", "device", "out", "sleep", "lr"):
    parser.add_argument("--" + name)
parser.add_argument("--resume", action="store_true")
args = parser.parse_intermixed_args()
time.sleep(float(args.sleep or 0))
path = pathlib.Path(args.out, "evaluations.json")
resumed = args.resume and path.exists()
print("resumed" if resumed else "began", args.env, *args.options, args.device)
records = [{"frames": 0, "seconds": 0, "return": [0, 0], "win_rate": 0}]
path.write_text(json.dumps(records))
if args.seed == "1" and pathlib.Path("stop").exists():
    sys.exit("out of luck")
score = int(args.seed) + BONUS
records.append({"frames": int(args.frames), "seconds": 2, "return": [0, 2 * score], "win_rate": 1})
path.write_text(json.dumps(records))
"""
COMMAND = ["sweep", "--script", "toy.py", "--env", "sim:a/b n=2", "--frames", "10"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(figures, "curves", lambda *_: None)
    monkeypatch.setattr(figures, "save", lambda *_: None)
    Path("toy.py").write_text(SCRIPT)
    Path("bonus.py").write_text("BONUS = 0")


def toy(env="sim:a", **how):
    rows = baselines.sweep(envs=env, scripts="toy.py", **{"frames": 10, "seeds": [0]} | how)
    return {(row.task, row.algorithm): row.scores for row in rows}


def logs():
    return {path.parent.relative_to("runs").as_posix(): path.read_text() for path in Path("runs").rglob("log.txt")}


def test_finished_runs_are_skipped_and_stopped_ones_resumed(capfd):
    Path("stop").touch()
    assert cli.main([*COMMAND, "--device", "cpu"]) == 1
    assert "out of luck" in capfd.readouterr().err
    assert "| 0.00, 2.00 |" in Path("runs/table.md").read_text()

    Path("stop").unlink()
    assert cli.main([*COMMAND, "--json"]) == 0
    (row,) = json.loads(capfd.readouterr().out)["rows"]
    assert list(row.values()) == ["sim:a/b n=2", "return", "toy", 10, 1, 0, 2, 1, 1, {"0": 0, "1": 1, "2": 2}, 2]
    assert logs()["sim-a-b-n=2/toy/0"] == logs()["sim-a-b-n=2/toy/2"] == "began sim:a/b n=2 cpu\n"
    assert logs()["sim-a-b-n=2/toy/1"].endswith("resumed sim:a/b n=2 None\n")


def test_runs_that_differ_in_anything_are_kept_side_by_side():
    toy(seeds=[0, 1], lr=1)
    assert toy(frames=20, lr=1) == {("sim:a", "toy --frames 10"): {0: 0, 1: 1}, ("sim:a", "toy --frames 20"): {0: 0}}
    rows = toy(["sim:a x=a/b", "sim:a x=a:b", "sim:a x=A:B", "..", f"{'é' * 300}1", f"{'é' * 300}2"])
    assert len(rows) == 8 and len(before := logs()) == 9 and all(log.count("began") == 1 for log in before.values())
    assert cli.main(shlex.split("sweep --script 'toy.py --lr 1' --frames 20 --env sim:a --seeds 0")) == 0
    assert logs() == before


def test_a_changed_script_or_module_runs_again_and_the_old_results_stay():
    toy(seeds=[0, 1])
    first = Path("runs/sim-a/toy/0/result.json").read_bytes()
    Path("bonus.py").write_text("BONUS = 5")
    assert toy() == {("sim:a", "toy"): {0: 5}}
    Path("toy.py").write_text(SCRIPT.replace("+ BONUS", "- BONUS"))
    assert toy() == {("sim:a", "toy"): {0: -5}}

    Path("toy.py").write_text(SCRIPT)
    Path("bonus.py").write_text("BONUS = 0")
    assert toy() == {("sim:a", "toy"): {0: 0, 1: 1}}
    assert logs() == dict.fromkeys([f"sim-a/toy{x}" for x in ("/0", "/1", "-2/0", "-3/0")], "began sim:a None\n")
    assert Path("runs/sim-a/toy/0/result.json").read_bytes() == first


def test_a_folder_of_the_released_runner_is_reported_skipped_and_resumed():
    shutil.copytree(Path(__file__).with_name("released_sweep"), "runs")
    assert [row.scores for row in baselines.sweep()] == [{0: 0, 2: 2}]
    assert cli.main(COMMAND) == 0
    assert [row.scores for row in baselines.sweep()] == [{0: 0, 1: 1, 2: 2}]
    assert [log.splitlines()[-1].split()[0] for _, log in sorted(logs().items())] == ["began", "resumed", "began"]
    Path("bonus.py").write_text("BONUS = 5")
    assert toy("sim:a/b n=2") == {("sim:a/b n=2", "toy"): {0: 5}}


def test_a_folder_with_other_files_is_left_alone():
    Path("runs/sim-a/toy/0").mkdir(parents=True)
    Path("runs/sim-a/toy/0/evaluations.json").write_text("mine")
    assert toy() == {("sim:a", "toy"): {0: 0}}
    assert Path("runs/sim-a/toy/0/evaluations.json").read_text() == "mine"


def test_only_the_part_of_a_preset_that_an_algorithm_reads_counts():
    def folder(text):
        Path("my.toml").write_text(text)
        return claim(Run("mappo", ("train", "mappo", "--preset", "my.toml"), "a", 0), Path("runs")).parent.name

    texts = [
        "[mappo]\nlr = 1",
        "# A note\n[mappo]\nlr = 1\n[happo]\nlr = 2",
        "[mappo]\nlr = 2",
        "seed=1\n[mappo]\nlr=1",
    ]
    assert [folder(text) for text in texts] == ["mappo", "mappo", "mappo-2", "mappo-3"]


def test_the_sources_are_the_named_files_and_what_they_import_from_beside_them():
    files = {"a/run.py": "import os, nets.mlp", "a/nets/mlp.py": "from . import init", "a/nets/init.py": "import run"}
    files |= {"game.py": "def f():\n from maps import big", "maps.py": "(", "pkg/env.py": "", "c.yaml": ""}
    for name, text in (files | {"a/unused.py": "", "out.txt": ""}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    words = ["a/run.py", "--config=c.yaml", "--log", "out.txt", "--env", "game.py:f", "pkg.env:make", "x" * 5000]
    assert list(sources.digests(words)) == sorted(files)


def test_a_grid_takes_settings_switches_and_options():
    grid = {"lr": ["1e-3"], "recurrent": [True, "false"], "sizes": ["[1, 2]"]}
    runs = sweeps.plan(["wide=mappo --hidden 9 --lr 1"], [], ["a"], grid, [0, 1], ["--hidden", "3", "n=2", "--clip=1"])
    assert [run.seed for run in runs] == [0, 0, 1, 1] and runs[0].algorithm == "wide lr=1e-3 recurrent=True"
    assert runs[1].arguments == shlex.split(
        "train mappo --hidden 9 --lr 1e-3 --no-recurrent --clip=1 --env a n=2 'sizes=[1, 2]'"
    )


def test_two_sweeps_in_one_folder_do_each_run_once():
    def work():
        sweeps.complete(sweeps.plan([], ["toy.py --sleep 0.2 --frames 1"], ["a"], {}, [0, 1]), "runs", 1, None)

    (other := threading.Thread(target=work)).start()
    work()
    other.join()
    assert list(logs().values()) == ["began a None\n"] * 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_no_more_than_jobs_run_at_once_and_a_signal_ends_them(monkeypatch, number, status):
    started, popen, naps = [], subprocess.Popen, iter(range(99))
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[-1])
    monkeypatch.setattr(time, "sleep", lambda _: next(naps) == 5 and signal.getsignal(number)(number, sys._getframe()))
    assert cli.main([*COMMAND, "--sleep", "60", "--jobs", "2"]) == status
    assert len(started) == 2 and all(process.returncode for process in started)
    assert not list(Path("runs").rglob("result.json"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--script toy.py --env a --seeds 1 1", "twice"),
        ("--script x=missing.py --env a", "missing.py"),
        ("--script toy.py --env a --jobs 0", "--jobs"),
        ("--script toy.py", "and an env"),
        ("--script toy.py --env a --seed 3", "--seeds"),
        ("--script toy.py --env a b", "got 'b'"),
        ('--script toy.py --env "a \'b"', "quote"),
        ("--script toy.py --env a --grid lr", "key=value,value"),
        ("--algo mapo --env a", "no algorithm 'mapo'"),
        ("--algo mappo --env smax:3m --grid lr=1,-1", "lr must be at least 0"),
        ("--algo mappo --env smax:3m --grid separate=1,2", "true or false"),
        ("--algo self-play --algo mappo --env smax:3m --pool 3", "--pool"),
        ("--algo mappo --env smax:3m --evaluations 0", "--evaluations"),
        ("--algo mappo --env smax:3m --preset none", "no preset"),
        ("--algo mappo --env smax:3m --env missing.py:make", "missing.py"),
        ("", "no finished run"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(capfd, line, message):
    assert cli.main(["sweep", *shlex.split(line)])
    assert message in capfd.readouterr().err
    assert not Path("runs").exists()


def test_a_failed_run_raises_in_python_once_the_report_is_written():
    Path("stop").touch()
    with pytest.raises(RuntimeError, match="(?s)1 of the runs failed.*out of luck"):
        toy(seeds=[0, 1])
    assert all(Path("runs", name).exists() for name in report.FILES if "curves" not in name)


def test_runs_on_different_games_or_returns_are_reported_as_different_tasks():
    def finish(name, team_reward, **options):
        (run,) = sweeps.plan([f"{name}=mappo"], [], ["game.py:make"], {}, [0])
        folder = sweeps.claim(run, Path("runs"))
        (folder / "settings.json").write_text(json.dumps({"team_reward": team_reward, "options": options}))
        (folder / "evaluations.json").write_text('[{"frames": 1, "return": [1]}]')
        sweeps.keep_result(folder, 0)
        return {task.removeprefix("game.py:make"): list(own) for task, own in scores.read_results("runs").items()}

    Path("game.py").write_text("reward = 1")
    finish("a", False, backend="torch")
    assert finish("b", False) == {"": ["a", "b"]}
    assert finish("c", True, n=3) == {" (return=agent)": ["a", "b"], " (n=3 return=team)": ["c"]}
    Path("game.py").write_text("reward = 100")
    assert sorted(finish("d", False).values()) == [["a", "b"], ["c"], ["d"]]


def test_a_games_option_in_the_grid_stays_an_option_beside_a_script():
    Path("own.py").touch()
    runs = sweeps.plan(["mappo"], ["own.py"], ["vmas:balance"], {"n_agents": [4], "lr": [0.1]}, [0])
    assert [(run.task, run.command[-2:]) for run in runs] == [("vmas:balance n_agents=4", ("--lr", "0.1"))] * 2
