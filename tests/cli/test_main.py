import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from PIL import Image

from marl_envs import registry
from marl_envs.cli import main, timing
from marl_envs.cli.targets import Target

MY_ENVS = """
import atexit, os, warnings
import numpy as np, torch
import marl_envs as me

class Walk(me.EnvBase):
    def __init__(self, num_envs, top=9.0, leaky=False):
        super().__init__([num_envs])
        self.observation_spec = me.Bounded(0, top, (num_envs, 1))
        self.action_spec = me.Categorical(2, (num_envs,))
        self.reward_spec, self.done_spec = me.Unbounded((num_envs, 1)), me.Binary((num_envs, 1))
        self.place, self.leaky = torch.zeros(num_envs, 1), leaky

    def _reset(self, td):
        self.place = self.place * ~(td["_reset"] | self.leaky)
        return {"observation": self.place}

    def _step(self, td):
        self.place = self.place + 1
        return {"observation": self.place, "reward": td["action"][:, None].float(), "done": self.place >= 3}

    def _render(self, index):
        return np.full((4, 4, 3), 50 * int(self.place[index]), np.uint8)

class Broken(Walk):
    def _step(self, td):
        return 1 / 0  # broken

def single(top=9.0):
    return Walk(1, top)

def noisy(forever=False):
    print("from Python")
    os.write(1, b"from C\\n")
    warnings.warn("two\\nlines")
    if forever:
        atexit.register(print, "at exit")
    return Walk(1)

def typed(flag=True, mode="fast", name: str = "", tag: "str | None" = "", free=None, **rest):
    calls.append([flag, mode, name, tag, free])
    return Walk(1)

def interrupted():
    raise KeyboardInterrupt

def raw():
    return object()

calls = []

def policy(td):
    calls.append(td["observation"].flatten().tolist())
    return td.set("action", torch.zeros(td.batch_size, dtype=torch.long))
"""
BROKEN_LINE = MY_ENVS.splitlines().index("        return 1 / 0  # broken") + 1


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A user's folder, as the current directory."""
    (tmp_path / "my_envs.py").write_text(MY_ENVS)
    (tmp_path / "needy.py").write_text("import a_package_that_is_missing")
    (tmp_path / "quitter.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_envs", None)


@pytest.fixture
def run(capfd):
    def run(line, status=0):
        returned = main(line.split())
        out, err = capfd.readouterr()
        assert returned == status, err
        return (json.loads(out, parse_constant=pytest.fail) if "--json" in line else out), err

    return run


def test_help_imports_neither_torch_nor_numpy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "marl_envs.cli", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy"}
    assert all(command in done.stdout for command in ("list", "inspect", "check", "bench", "record"))


@pytest.mark.slow
def test_the_installed_command_keeps_stdout_clean_with_a_noisy_factory_in_workers():
    command = Path(sysconfig.get_path("scripts")) / "marl-envs"
    line = "bench my_envs:noisy forever=true --num-envs 2 --num-workers 0,1 --seconds 0.01 --json"
    done = subprocess.run([command, *line.split()], capture_output=True, text=True, check=True)
    results = json.loads(done.stdout)["results"]
    assert [result["num_workers"] for result in results] == [0, 1]
    assert done.stderr.count("from C") == 4
    assert "at exit" in done.stderr


def test_what_a_simulator_prints_goes_to_stderr(run):
    result, err = run("inspect my_envs:noisy --json")
    assert result["batch_size"] == [1]
    assert err.splitlines() == ["from Python", "from C", "marl-envs: warning: two lines"]


def test_list_prints_ids_that_contain_the_text(run):
    ids = run("list pettingzoo:mpe/simple_s")[0].split()
    assert "pettingzoo:mpe/simple_spread" in ids
    assert all(each.startswith("pettingzoo:mpe/simple_s") for each in ids)


def test_list_goes_on_past_a_broken_adapter(run, monkeypatch):
    def load(name, real=registry.load_adapter):
        if name != "gym":
            raise OSError("libfoo.so is missing")
        return real(name)

    monkeypatch.setattr(registry, "load_adapter", load)
    result, err = run("list --json")
    assert "gym:CartPole-v1" in result["ids"]
    assert "libfoo.so" in result["unavailable"]["vmas"]
    assert "vmas: OSError: libfoo.so" in err


def test_inspect_draws_teams_groups_and_dicts(run):
    lines = run("inspect tests.transforms.subjects:Teams batch_size=[5]")[0].splitlines()
    assert lines[:7] == [
        "tests.transforms.subjects:Teams  (batch [5] on cpu; sets truncated)",
        "├── red  (team; sets terminated; respawns)",
        "│   ├── scouts  (group of 2: red_scouts_0, red_scouts_1; sets terminated; respawns)",
        "│   │   ├── observation",
        "│   │   │   ├── position  Bounded(low=[1.0, 0.0], high=[99.0, 200.0], shape=[5, 2, 2], float32)",
        "│   │   │   └── mode      Categorical(n=3, shape=[5, 2], int64)",
        "│   │   ├── action  Bounded(low=-1.0, high=1.0, shape=[5, 2, 2], float32)",
    ]
    assert "└── blue  (group of 3: blue_0, blue_1, blue_2; sets terminated)" in lines


def test_options_reach_the_simulator_before_and_after_flags(run):
    result = run("inspect pettingzoo:mpe/simple_spread N=2 --json continuous_actions=true num_envs=3")[0]
    assert result["levels"][1]["agents"] == ["agent_0", "agent_1"]
    assert [spec for spec in result["specs"] if spec["role"] == "action"] == [
        {"key": ["agents", "action"], "role": "action", "type": "Bounded", "shape": [3, 2, 5], "dtype": "float32"}
        | {"low": 0, "high": 1}
    ]


def test_an_open_bound_is_null_in_json(run):
    assert run("inspect my_envs:Walk top=inf --json")[0]["specs"][0]["high"] is None


@pytest.mark.parametrize(
    ("target", "batch_size"),
    [
        ("pettingzoo:classic/tictactoe", [2]),
        ("my_envs:Walk", [2]),
        ("my_envs:Walk --num-envs 5", [5]),
        ("./my_envs.py:single", [1]),
        ("my_envs:single --num-envs 3", [3, 1]),
    ],
)
def test_check_passes_a_sound_env(run, target, batch_size):
    result = run(f"check {target} --steps 4 --json")[0]
    assert (result["passed"], result["batch_size"]) == (True, batch_size)


def test_check_lists_each_fault(run):
    result, err = run("check my_envs:Walk top=2 leaky=true --steps 4 --json", status=1)
    assert result["passed"] is False
    assert ["misses its spec" in result["faults"][0], "disturbs other envs" in result["faults"][1]] == [True, True]
    assert err == f"marl-envs: error: {result['error']}\n"


def test_bench_counts_the_steps_of_single_envs(run, monkeypatch):
    class Clock:
        """Each reading is a quarter of a second after the last, and a step falls between two readings."""

        now = 0.0

        def perf_counter(self):
            self.now += 0.25
            return self.now

    monkeypatch.setattr(timing, "time", Clock())
    result = run("bench my_envs:Walk --num-envs 8 --seconds 5 --json")[0]
    assert (result["results"], result["num_workers"]) == ([{"num_workers": 0, "steps_per_second": 3 * 8}], 0)


def test_bench_says_how_many_workers_to_use(run, monkeypatch):
    rates = iter([1000.0, 1900.0, 1950.0])
    monkeypatch.setattr(timing, "usable_cores", lambda: 4)
    monkeypatch.setattr(timing, "steps_a_second", lambda env, seconds: next(rates))
    monkeypatch.setattr("marl_envs.registry.ParallelEnv", lambda n, factory, workers: factory())
    lines = run("bench my_envs:single")[0].splitlines()
    assert [line.split() for line in lines[2:5]] == [["0", "1,000"], ["2", "1,900"], ["4", "1,950"]]
    assert lines[5:] == ["Use num_workers=2."]


def test_record_plays_a_policy_into_a_file_named_after_the_game(run):
    assert run("record my_envs:Walk --num-envs 2 --policy my_envs:policy")[0] == "Wrote 4 pictures to Walk.gif.\n"
    assert sys.modules["my_envs"].calls == [[0, 0], [1, 1], [2, 2]]
    with Image.open("Walk.gif") as gif:
        assert (gif.n_frames, gif.size) == (4, (8, 4))


def test_record_takes_its_settings(run):
    line = "record my_envs:Walk --num-envs 2 --index 1 --episodes 9 --steps 4 --max-size 2 --fps 5 -o a/b.gif --json"
    assert run(line)[0] == {"id": "my_envs:Walk", "path": "a/b.gif", "pictures": 6}
    with Image.open("a/b.gif") as gif:
        assert (gif.size, gif.info["duration"]) == ((2, 2), 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("", 2, "required: COMMAND"),
        ("inspct x", 2, "invalid choice"),
        ("list a b", 2, "unknown argument 'b'"),
        ("check my_envs:Walk --stepz 3", 2, "unknown argument '--stepz'"),
        ("check my_envs:Walk top", 2, "key=value"),
        ("check my_envs:Walk top=1 top=2", 2, "twice"),
        ("check my_envs:Walk top=[1,", 2, "not a Python literal"),
        ("check my_envs:Walk num_envs=0", 2, "at least 1"),
        ("bench my_envs:Walk --seconds nan", 2, "above 0"),
        ("list gym:nothing", 1, "No installed id contains"),
        ("inspect pettingzo:mpe/simple", 1, "Did you mean 'pettingzoo:mpe/simple'?"),
        ("inspect pettingzoo:mpe/simple_sprad", 1, "mpe/simple_spread"),
        ("inspect pettingzoo:mpe/simple max_cycle=3", 1, "max_cycle"),
        ("inspect pettingzoo:mpe/simple continuous_actions=flase", 1, "'continuous_actions' takes true or false"),
        ("inspect vmas:navigation shared_rew=nope", 1, "'shared_rew' takes true or false"),
        ("inspect my_envs:typed flag='false'", 1, "'flag' takes true or false"),
        ("inspect pettingzoo:mpe/simple timeout=3", 1, "no worker processes"),
        ("check my_envs:Wlak", 1, "has no 'Wlak'. It defines ['Walk',"),
        ("check my_envs:calls", 1, "must be a function or a class"),
        ("check my_envs:raw", 1, "not an EnvBase"),
        ("check gone.py:Walk", 1, "no file gone.py"),
        ("check needy:Env", 1, "No module named 'a_package_that_is_missing' (needy.py:1)"),
        ("check quitter:Env", 1, "SystemExit: 0 (quitter.py:1)"),
        ("check my_envs:Broken", 1, f"ZeroDivisionError: division by zero (my_envs.py:{BROKEN_LINE})"),
        ("bench my_envs:Broken", 1, f"ZeroDivisionError: division by zero (my_envs.py:{BROKEN_LINE})"),
        ("bench my_envs:Walk --num-workers 2", 1, "batched natively"),
        ("record my_envs:single --num-workers 2", 1, "needs --num-envs"),
        ("record my_envs:Walk -o clip.avi", 1, ".gif or .mp4"),
        ("inspect my_envs:interrupted", 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line_and_a_status(run, line, status, text):
    out, err = run(line, status)
    assert not out
    assert err.startswith("marl-envs: error: ")
    assert err.count("\n") == 1
    assert text in err
    assert text in run(f"{line} --json", status)[0]["error"]


def test_the_traceback_comes_on_request(run):
    assert "return 1 / 0" in run("check my_envs:Broken --traceback", status=1)[1]


@pytest.mark.slow
@pytest.mark.parametrize("id", ["pettingzoo:mpe/simple", "vmas:simple"])
@pytest.mark.parametrize(
    ("word", "kind"), [("FALSE", "Categorical"), ("no", "Categorical"), ("Off", "Categorical"), ("YES", "Bounded")]
)
def test_every_spelling_of_a_boolean_reaches_the_simulator(run, id, word, kind):
    specs = run(f"inspect {id} continuous_actions={word} --json")[0]["specs"]
    assert [spec["type"] for spec in specs if spec["role"] == "action"] == [kind]


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("flag=NO mode=no name=no tag=off free=off", [False, "no", "no", "off", False]),
        ("flag=on mode=None name=none tag=NULL free=null", [True, None, "none", None, None]),
        ("flag=0 mode=3 name=7 tag='none' free=text", [0, 3, "7", "none", "text"]),
    ],
)
def test_text_stays_text_for_an_option_that_takes_it(run, words, values):
    run(f"inspect my_envs:typed {words}")
    assert sys.modules["my_envs"].calls == [values]


def test_text_stays_text_for_a_registered_games_option():
    class Lit(CartPoleEnv):
        def __init__(self, lights="dim", wind=True):
            super().__init__()
            self.given = lights, wind

    gymnasium.register("MarlEnvsLit-v0", Lit)
    with Target("gym:MarlEnvsLit-v0", {"lights": "off", "wind": "off"}).build(None, 0, 0) as env:
        assert env.unwrapped.unwrapped.given == ("off", False)


def write_game(name):
    """Write a file that needs both the module whose name it has, and a sibling."""
    Path("games").mkdir()
    Path("games", f"beside_{name}.py").write_text(MY_ENVS)
    Path("games", f"{name}.py").write_text(
        f"import {name} as real\nfrom beside_{name} import Walk\n"
        "assert getattr(real, '__file__', '') != __file__\nclass Own(Walk): pass\ndef make():\n    return Own(1)\n"
    )


@pytest.mark.parametrize("name", ["random", "time", "torch", "colorsys", "rware"])
def test_a_file_may_have_the_name_of_another_module(run, name):
    write_game(name)
    assert run(f"inspect games/{name}.py:make --json")[0]["batch_size"] == [1]
    assert not hasattr(sys.modules[name], "Own")


@pytest.mark.slow
def test_such_a_file_works_in_fresh_workers():
    write_game("random")
    line = "check games/random.py:make --num-workers 1 --steps 2"
    done = subprocess.run([sys.executable, "-m", "marl_envs.cli", *line.split()], capture_output=True, text=True)
    assert "passes" in done.stdout, done.stderr
