import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("error")
def test_own_game_tutorial(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "tutorials/own_pettingzoo_game.py"))["main"](["--frames", "800"])
    printed = capsys.readouterr().out
    at_random, scripted = map(float, re.findall(r"([\d.]+) gold a miner", printed))
    assert scripted > 10 > 3 > at_random > 0
    assert "resumed bit for bit: True" in printed
