import json
import re
from pathlib import Path

import pytest

from benchmarks import published
from marl_envs import baselines
from marl_envs.baselines import settings

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "benchmarks" / "evaluations"


def cells(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]


@pytest.mark.parametrize("task", published.TASKS, ids=lambda task: task.file)
def test_the_manual_gives_the_kept_evaluations_of_the_preset(task):
    outcome = published.Outcome.read(task, KEPT)
    assert outcome.cells() in cells((ROOT / "docs" / "baselines.md").read_text())
    preset = baselines.configure(task.algorithm, env=task.env, preset=task.family)
    assert outcome.curve.scores.shape == (3, preset.evaluations + 1)
    assert outcome.curve.frames[-1] == pytest.approx(preset.frames, rel=0.01) and preset.frames <= task.frames


@pytest.mark.parametrize(("score", "seconds", "met"), [(0.766, 600, True), (0.764, 10, False), (0.9, 601, False)])
def test_a_goal_needs_the_score_and_the_time(tmp_path, score, seconds, met):
    task = published.Task("mappo", "lbforaging:15x15-3p-5f", 0.77, 100, 10)
    rows = [",".join(published.COLUMNS), f"0,torch,50,1,9,{score}", f"0,torch,100,{seconds},9,0.5"]
    (tmp_path / task.file).write_text("\n".join(rows))
    assert published.Outcome.read(task, tmp_path).met == met


@pytest.mark.slow
def test_a_run_is_scored_on_the_original_and_kept(tmp_path, monkeypatch, capsys):
    preset = (settings.PRESETS / "lbforaging.toml").read_text().replace("8_000_000", "8192\ncompile = false")
    (tmp_path / "short.toml").write_text(re.sub(r"evaluations = \d+", "evaluations = 1", preset))

    def runs(task, seeds):
        return published.sweeps.plan([f"mappo --preset {tmp_path / 'short.toml'}"], [], [task.env], {}, seeds)

    monkeypatch.setattr(published.Task, "runs", runs)
    monkeypatch.setitem(published.ORIGINAL_EPISODES, "lbforaging", 7)
    assert published.main(["--only", "15x15-3p-5f", "--seeds", "9", "--device", "cpu", "--out", str(tmp_path)]) == 1
    assert "not reached" in capsys.readouterr().out and (tmp_path / "curves.pdf").exists()
    ((_, *rows),) = (file.read_text().splitlines() for file in tmp_path.glob("evaluations/*"))
    assert [row.split(",")[:3] + row.split(",")[4:5] for row in rows] == [
        ["9", "torch", "0", "100"],
        ["9", "torch", "8192", "100"],
        ["9", "python", "8192", "7"],
    ]
    options = json.loads(next(tmp_path.glob("*/*/9/settings.json")).read_text())["options"]
    assert options == {"food_levels": "1.x", "max_episode_steps": 50, "use_action_mask": False, "backend": "torch"}
