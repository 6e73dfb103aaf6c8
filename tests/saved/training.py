"""A checkpoint of each training script, taken halfway through a short run, beside the weights that the run ended with.

`python -m tests.saved.training` records the runs that have no file yet. Never rewrite one.
"""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch

from marl_envs import baselines
from marl_envs.cli.training import parse

FOLDER = Path(__file__).parent / "checkpoints"
_PPO = "--num-envs 2 --steps 10 --frames 80 --epochs 1 --hidden 8 --evaluations 0 --save-every 0"
_OFF_POLICY = "--num-envs 2 --frames 24 --updates 2 --batch-size 4 --buffer-size 10 --hidden 8 --evaluations 2"
RUNS = {
    "mappo": ("mappo", f"--env vmas:navigation max_steps=7 {_PPO}"),
    "mappo_compiled": ("mappo", f"--env vmas:navigation max_steps=7 --compile {_PPO}"),
    "self_play": ("self-play", f"--env pettingzoo:classic/tictactoe --freeze-every 1 {_PPO}"),
    "qmix": ("qmix", f"--env pettingzoo:mpe/simple_spread max_cycles=4 --pad-to 5 --eval-episodes 2 {_OFF_POLICY}"),
    "maddpg": ("maddpg", f"--env vmas:navigation max_steps=4 --steps 3 --eval-episodes 2 {_OFF_POLICY}"),
}


def final_weights(name, out):
    """Run the script to its end, from the checkpoint in `out` if there is one."""
    script, line = RUNS[name]
    words = [*line.split(), "--device", "cpu", "--resume", "--out", str(out)]
    baselines.train(parse([script, *words]))
    saved = torch.load(out / "checkpoint.pt")
    if "target" in saved:  # QMIX's head has since been wrapped.
        return {name.replace("head.logits.", "head."): value for name, value in saved["target"].items()}
    return dict(saved["policy"])


def record(name, out):
    """Keep the second checkpoint that the run renames into place."""
    renamed, replace = [], os.replace

    def keep_the_second(source, target):
        if Path(target).name == "checkpoint.pt":
            renamed.append(target)
            if len(renamed) == 2:
                shutil.copy(source, FOLDER / f"{name}.pt")
        replace(source, target)

    with mock.patch("os.replace", keep_the_second):
        torch.save(final_weights(name, out), FOLDER / f"{name}_final_weights.pt")
    assert len(renamed) > 2


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in RUNS:
        if not (FOLDER / f"{name}.pt").exists():
            with tempfile.TemporaryDirectory() as folder:
                record(name, Path(folder))
