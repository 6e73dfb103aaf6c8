import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import marl_envs as me
import marl_envs_adapters
from marl_envs import baselines, cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def write_examples(page, folder):
    """Join a page's examples into one script. One that begins with `# name.py` is a file of that name instead."""
    for example in examples(page):
        name = re.match(r"# (\w+\.py)\n", example)
        with (folder / (name[1] if name else "examples.py")).open("a") as file:
            file.write(example)
    return folder / "examples.py"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, folder):
    runpy.run_path(str(write_examples(page, folder)), run_name="__main__")


@pytest.mark.slow
def test_the_commands_of_getting_started_take_its_game_to_a_table(folder, capfd):
    write_examples(page := ROOT / "docs" / "getting-started.md", folder)
    results = {}
    for line in "".join(examples(page, "sh")).splitlines()[1:]:
        _, *words = shlex.split(line, comments=True)
        assert cli.main([*words, "--json"]) == 0
        results[words[0]] = json.loads(capfd.readouterr().out)
    assert list(results) == ["check", "inspect", "train", "eval", "sweep", "crossplay"]
    assert results["train"]["scores"]["win_rate"] > 0.9 and results["eval"]["scores"]["win_rate"] > 0.9
    assert [(row["algorithm"], row["iqm"] > 0.9) for row in results["sweep"]["rows"]] == [("happo", 1), ("mappo", 1)]
    assert min(map(min, results["crossplay"]["returns"]["robot_0"])) > 0.8


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


@pytest.mark.slow
def test_the_site_builds_with_every_public_name_and_needs_no_network(tmp_path):
    built = subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, capture_output=True)
    assert built.returncode == 0, built.stderr.decode()
    anchors = set(re.findall(r'id="([\w.]+)"', (tmp_path / "reference.html").read_text()))
    modules = (me, me.learn, baselines, marl_envs_adapters)
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    members = {f"marl_envs.{name}" for name in ("EnvBase._step", "EnvBase.specs", "RayCollector.state_dict")}
    assert not (public | members) - anchors
    assert "reference.html#marl_envs.Collector" in (tmp_path / "search" / "search_index.json").read_text()
    for page in tmp_path.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)[^>]*"(?:https?:)?//[^>]*', page.read_text()), page.name
