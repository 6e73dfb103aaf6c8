import shlex
from pathlib import Path

import pytest

from benchmarks import baselines

ROOT = Path(__file__).parents[2]


@pytest.fixture
def planned(monkeypatch):
    """Calls the command, and returns the runs that it would make."""
    monkeypatch.chdir(ROOT)
    runs = []
    monkeypatch.setattr(baselines.sweeps, "complete", lambda planned, *_: runs.extend(planned))
    monkeypatch.setattr(baselines.sweeps, "conclude", lambda *_: [])
    return lambda line="": baselines.main(shlex.split(line)) or runs


def test_each_run_has_a_name_of_its_own_and_first_seeds_come_first(planned):
    runs = planned()
    assert len({(run.task, run.algorithm, run.seed) for run in runs}) == len(runs)
    assert [run.seed for run in runs] == sorted(run.seed for run in runs)
    assert {run.task for run in runs if run.seed == 2} == {baseline.task for baseline in baselines.BASELINES}


def test_only_chooses_tasks_and_refuses_a_word_that_fits_none(planned, capsys):
    runs = planned("--only two_step")
    assert [(run.algorithm, run.seed) for run in runs] == [(name, i) for i in range(3) for name in ("qmix", "vdn")]
    assert {run.command[-2:] for run in runs} == {("--frames", "4000")}
    with pytest.raises(SystemExit):
        planned("--only two_step chess")
    assert "no task contains 'chess'" in capsys.readouterr().err
