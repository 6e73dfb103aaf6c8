"""Short runs, set up as the command line does."""

import csv
import json
from pathlib import Path

import torch

from marl_envs import baselines
from marl_envs.cli.training import parse

RECALL = f"{Path(__file__).parents[2] / 'tutorials' / 'recall.py'}:Recall"
SHORT = "--num-envs 2 --steps 15 --frames 60 --epochs 1 --hidden 8 --evaluations 0 --device cpu --no-compile"


def words(out, line="", env=RECALL, algorithm="mappo"):
    return [algorithm, "--env", env, *(["--out", str(out)] if out else []), *SHORT.split(), *line.split()]


def settings(out, line="", env=RECALL, algorithm="mappo"):
    return parse(words(out, line, env, algorithm))


def train(out, line="", env=RECALL, stop=None, algorithm="mappo"):
    return baselines.train(settings(out, line, env, algorithm), stop=stop)


def curve(out):
    with (out / "curve.csv").open() as file:
        return [{name: float(x) for name, x in row.items() if name != "seconds"} for row in csv.DictReader(file)]


def evaluations(out):
    return json.loads((out / "evaluations.json").read_text())


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
