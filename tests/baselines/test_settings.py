import subprocess
import sys

import pytest

import marl_envs as me
from marl_envs import baselines
from marl_envs.cli import main
from marl_envs.cli.training import parse
from tests.baselines.puzzles import PUZZLE, puzzle


def test_the_library_loads_no_trainer():
    code = "import sys, marl_envs as me; me.make; assert not any('baselines' in name for name in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_games_options_are_read_by_their_types():
    assert parse(["mappo"]).options == {"n_agents": 3, "max_steps": 100}
    chosen = parse(["mappo", "n_agents=5", "--frames", "2e6", "sizes=[1,2]"])
    assert chosen.options == {"n_agents": 5, "max_steps": 100, "sizes": [1, 2]} and chosen.frames == 2_000_000
    chosen = parse(["mappo", "--env", "pettingzoo:mpe/simple_spread", "continuous_actions=Off"])
    assert isinstance(baselines.make_env(chosen, 1).action_spec["agents", "action"], me.Categorical)


def test_an_env_may_be_a_function():
    chosen = baselines.configure("ippo", env=puzzle, options={"agents": 3})
    assert len(baselines.make_env(chosen, 1).group_map["agents"]) == 3
    with pytest.raises(ValueError, match="top level of a file"):
        baselines.configure("ippo", env=lambda: puzzle(1))
    with pytest.raises(ValueError, match="option stack=.* cannot be saved"):
        baselines.configure("ippo", env=PUZZLE, options={"stack": object()})


def test_a_flag_beats_the_presets_table_which_beats_its_top_level(tmp_path):
    (file := tmp_path / "mine.toml").write_text(
        'env = "rware:tiny-2ag"\nlr = 1\nhidden = 7\nteam_reward = true\n[options]\nmax_steps = 9\nsensor_range = 2\n'
        "[mappo]\nhidden = 5\nepochs = 2\n[mappo.options]\nmax_steps = 8\n"
    )
    chosen = parse(["mappo", "--preset", str(file), "--epochs", "3", "--no-team-reward", "sensor_range=3"])
    assert (chosen.env, chosen.lr, chosen.hidden, chosen.epochs, chosen.team_reward) == (
        "rware:tiny-2ag",
        1,
        5,
        3,
        False,
    )
    assert chosen.options == {"max_steps": 8, "sensor_range": 3}
    with pytest.warns(UserWarning, match="tuned for mappo, and not for happo"):
        assert baselines.configure("happo", preset=file).hidden == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hiden = 3", "no setting 'hiden'. Did you mean 'hidden'"),
        ("[mapo]\nlr = 1", "has a table 'mapo'"),
        ("lr = 'fast'", "lr must be of type float"),
        ("recurrent = 1", "recurrent must be of type bool"),
        ("options = 3", "options must map names to values"),
        ("lr =", "not valid TOML"),
    ],
)
def test_a_bad_preset_is_refused(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        baselines.configure("mappo", preset=tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dqn", "The algorithms are mappo, ippo"),
        ("mappo n_agents", "key=value"),
        ("mappo --frames 10", "less than one batch"),
        ("mappo --steps 0", "steps must be at least 1"),
        ("mappo --steps 1.5", "steps must be of type int"),
        ("mappo --gamma nan", "gamma must be at least 0 and at most 1"),
        ("mappo --device gpu", "torch cannot use 'gpu'"),
        ("mappo --pool 3", "unrecognized arguments"),
        ("mappo --preset nothing", "There is no preset 'nothing'"),
        ("happo --no-separate", "need separate weights"),
    ],
)
def test_bad_usage_is_refused(line, message, capfd):
    assert main(["train", *line.split()]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("algorithm", baselines.ALGORITHMS)
def test_the_help_gives_the_algorithms_flags_and_defaults(algorithm, capfd):
    assert main(["train", algorithm, "--help"]) == 0
    said = " ".join(capfd.readouterr().out.split())
    assert f"env steps to train for (default: {baselines.configure(algorithm).frames})" in said and "legacy" not in said
