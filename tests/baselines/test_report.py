import csv
import io
import json

import numpy as np
import pytest
from scipy import stats

from marl_envs.baselines import figures, report, scores, tables


def runs(*seeds):
    """Each seed is a list of evaluations, given as their returns or their metrics."""
    return [
        {
            "seed": seed,
            "evaluations": [
                {"frames": 10 * i} | (each if isinstance(each, dict) else {"return": each})
                for i, each in enumerate(own)
            ],
        }
        for seed, own in enumerate(seeds)
    ]


def rows(results, *metrics):
    return [scores.row(curve) for curve in scores.curves(results, metrics or ["return"])]


TAG = {"return": [0], "red/return": [3], "blue/return": [-3], "length": [9]}
TAG |= {"sampled_return": [0], "sampled_red/return": [2], "sampled_blue/return": [-2]}


@pytest.mark.parametrize(
    "records",
    [[], {}, [{"frames": 1}], *([{"frames": 1, "return": value}] for value in ([], [float("nan")], "high", None))],
)
def test_evaluations_without_a_score_are_refused(tmp_path, records):
    (tmp_path / "evaluations.json").write_text(json.dumps(records))
    with pytest.raises(ValueError, match="evaluations.json"):
        scores.read_evaluations(tmp_path / "evaluations.json")


@pytest.mark.parametrize("seeds", [2, 3, 4, 7, 10])
def test_the_interquartile_mean_and_its_interval_are_scipys(seeds):
    sample = np.random.default_rng(seeds).normal(size=(seeds, 2))
    mean, low, high = scores.interquartile_mean([sample])
    theirs = stats.bootstrap([sample], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0)
    assert mean == pytest.approx(stats.trim_mean(sample, 0.25))
    assert np.array([low, high]) == pytest.approx(np.array(theirs.confidence_interval), abs=0.12)
    assert np.isnan(scores.interquartile_mean([sample[:1]]).low).all()


def test_a_row_has_the_last_and_the_best_evaluation_even_if_the_seeds_have_different_numbers_of_them():
    (row,) = rows({"a": {"x": runs([0, 4, 1], [0, 9, 6, 9, [2, 4]])}})
    assert (row.scores, row.mean, row.best, row.frames) == ({0: 1, 1: 3}, 2, 5, 30)


def test_pooled_tasks_are_scaled_and_their_seeds_redrawn_apart():
    results = {"small": {"a": runs(*[[0, 1, 0]] * 2)}, "large": {"a": runs(*[[-100, 100, 100]] * 2)}}
    curves = scores.curves(results | {"tag": {"a": runs([TAG] * 3)}}, ["return"])
    estimate = scores.interquartile_mean(scores.normalized(curves)["a"])
    assert estimate.mean.tolist() == estimate.low.tolist() == estimate.high.tolist() == [0, 1, 0.5]
    assert not scores.normalized(scores.curves(results | {"short": {"a": runs([0, 1])}}, ["return"]))


def test_a_task_is_reported_by_the_first_metric_that_all_its_runs_have():
    plain, won = runs([3]), runs([{"return": 3, "win_rate": 0.5}])
    results = {"all": {"a": won, "b": won}, "some": {"a": won, "b": plain}}
    assert [(row.metric, row.iqm) for row in rows(results, "win_rate", "return")[::2]] == [
        ("win_rate", 0.5),
        ("return", 3),
    ]
    with pytest.raises(ValueError, match="on some share no metric win_rate, only return"):
        rows(results, "win_rate")


def test_opposing_teams_are_reported_apart_and_groups_that_are_paid_alike_together():
    results = {"sim:tag": {"a": runs([TAG])}, "sim:talk": {"a": runs([{"one/return": [1], "two/return": [1]}])}}
    assert [(row.metric, row.iqm) for row in rows(results)] == [("blue/return", -3), ("red/return", 3), ("return", 1)]
    assert [row.iqm for row in rows(results, "sampled_return", "return")] == [-2, 2, 1]
    assert [row.iqm for row in rows(results, "red/return", "return")] == [-3, 3, 1]
    nested = report.marl_eval(results)
    assert {name: list(tasks) for name, tasks in nested.items()} == {
        "sim (blue)": ["tag"],
        "sim (red)": ["tag"],
        "sim": ["talk"],
    }
    last = nested["sim (red)"]["tag"]["a"]["seed_0"]["absolute_metrics"]
    assert last == {"length": [9], "return": [3], "sampled_return": [2]}


def test_a_metric_of_a_team_or_of_the_whole_game_is_given_once_under_its_own_name():
    record = {"red/a/return": 1, "red/b/return": 2, "blue/return": 3, "red/win_rate": 1, "blue/win_rate": 0}
    results = {"war": {"x": runs([record | {"length": 9}])}}
    assert [(row.metric, row.iqm) for row in rows(results, "win_rate")] == [("blue/win_rate", 0), ("red/win_rate", 1)]
    assert [(row.metric, row.iqm) for row in rows(results, "length")] == [("length", 9)]


def test_marl_eval_gets_the_same_metrics_throughout_and_no_comma_in_a_name():
    results = {"sim:a/b n=2": {"x n=[1,2]": runs([0, {"return": [0, 4], "cut": [1, 0]}]), "y": runs([1, 2])}}
    assert report.marl_eval(results)["sim"]["a/b n=2"]["x n=[1;2]"]["seed_0"] == {
        "step_0": {"step_count": 0, "return": [0]},
        "step_1": {"step_count": 10, "return": [0, 4]},
        "absolute_metrics": {"return": [0, 4]},
    }


def test_small_scores_keep_their_digits_and_the_csv_keeps_them_all():
    found = rows({"a": {"x": runs([0.00123456], [0.002])}, "b": {"x": runs([-0.001]), "y": runs([5])}})
    assert report.latex(found).splitlines()[4:7] == [
        r"a & return & x & 0.0016 & 0.0012 to 0.0020 \\",
        r"b & return & x & 0.00 & one seed \\",
        r" &  & y & 5.00 & one seed \\",
    ]
    first, second, _ = csv.DictReader(io.StringIO(report.csv(found)))
    assert (first["seed_0"], second["iqm"], second["low"], second["seed_1"]) == ("0.00123456", "-0.001", "", "")


def test_users_text_stays_text_in_every_table():
    cells = [["=a|b_c *d* <e>\n_f", -1.5], [r"[50%] & $\x^2~#{}--", "-2 ± 1"]]
    assert [" ".join(line.split()) for line in tables.markdown("AB", cells).splitlines()[2:]] == [
        r"| =a\|b_c \*d\* \<e\> \_f | -1.5 |",
        r"| \[50%\] \& \$\\x^2\~#{}-- | -2 ± 1 |",
    ]
    assert list(csv.reader(io.StringIO(tables.csv("AB", cells))))[1] == [f"'{cells[0][0]}", "-1.5"]
    assert tables.latex("AB", cells).splitlines()[4:6] == [
        r"=a\textbar{}b\_c {*}d{*} \textless{}e\textgreater{} \_f & $-$1.5 \\",
        r"{[}50\%{]} \& \$\textbackslash{}x\textasciicircum{}2\textasciitilde{}\#\{\}-{}- & $-$2 $\pm$ 1 \\",
    ]


@pytest.mark.slow
def test_a_figure_has_a_panel_for_each_task_and_side_and_prints_well(tmp_path):
    names = {"_mine": runs([0, 1], [0, 2]), r"$\oops$": runs([0, 3], [1, 1])}
    curves = scores.curves({r"a $\oops$": names, "b": names, "tag": {"_mine": runs([TAG])}}, ["return"])
    figures.save(figure := figures.curves(curves, published={"b": 2.5}), tmp_path / "curves")
    assert [axes.get_ylabel() for axes in figure.axes][1:4] == ["return", "blue/return", "red/return"]
    assert [list(line.get_ydata()) for line in figure.axes[1].lines] == [[0, 1.5], [0.5, 2], [2.5, 2.5]]
    assert [text.get_text() for text in figure.legends[0].texts] == [r"$\oops$", "_mine", "published"]
    assert int.from_bytes((tmp_path / "curves.png").read_bytes()[16:20]) == 2025  # The width, in pixels.
    assert b"/FontFile2" in (pdf := (tmp_path / "curves.pdf").read_bytes()) and b"/Type3" not in pdf


def test_the_latex_table_shows_the_frames_where_they_are_unequal():
    equal, unequal = ({"task": {"x": runs([0, 1]), "y": runs(other)}} for other in ([0, 1], [0, 1, 2]))
    assert "Frames" not in report.latex(rows(equal, "return")) and "Frames" in report.latex(rows(unequal, "return"))
