"""Every trainer learns every kind of space, reward and end, or refuses it by name."""

import pytest
import torch

import marl_envs as me
from marl_envs import baselines
from tests.baselines.puzzles import ACTIONS, OBSERVATIONS, PUZZLE

KINDS = {
    **{f"observation={name}": {"observation": name} for name in OBSERVATIONS if name != "picture"},
    "observation=stack_of_large_pictures": {"observation": "picture", "stack": 4},
    **{f"action={name}": {"action": name} for name in ACTIONS},
    **{f"reward={name}": {"reward": name} for name in ("team", "both", "vector")},
    **{f"end={name}": {"end": name} for name in ("truncated", "turns", "respawn", "leaving")},
    "end=leaving,reward=team": {"end": "leaving", "reward": "team"},
    "groups=0": {"groups": 0},
    "groups=2": {"groups": 2},
    "state=1000": {"state": 1000},
}
IMAGES = ("grid", "heat_map", "mixed_channels", "picture")

_PPO = {"steps": 2, "frames": 1536, "epochs": 2, "minibatches": 1, "lr": 0.02, "anneal_lr": False}
_REPLAY = {"frames": 384, "updates": 5, "batch_size": 64, "lr": 0.01, "tau": 0.3, "gamma": 0.5}
SETTINGS = {
    "mappo": _PPO,
    "ippo": _PPO,
    "happo": _PPO,
    "qmix": _REPLAY | {"pad_to": 4, "epsilon": 0.5},
    "vdn": _REPLAY | {"pad_to": 4, "epsilon": 0.5},
    "maddpg": _REPLAY | {"steps": 1, "frames": 768},
    "self-play": _PPO | {"blunders": 0},
}


def other_actions(*taken):
    return {f"action={name}": "action" for name in ACTIONS if name not in taken}


# What each trainer refuses, with a word that the refusal must have. None takes a vector of rewards.
_ONE_GROUP = dict.fromkeys(["groups=0", "groups=2"], "one group")
_DISCRETE = other_actions("choice", "masked_choice", "one_hot", "dials", "bits")
REFUSED = {
    "qmix": _DISCRETE | _ONE_GROUP,
    "vdn": _DISCRETE | _ONE_GROUP,
    "maddpg": other_actions("box", "10_to_30", "one_fixed") | _ONE_GROUP,
    "self-play": other_actions("choice", "masked_choice")
    | dict.fromkeys(["reward=team", "end=leaving,reward=team"], "a reward for each player")
    | dict.fromkeys(["groups=0", "groups=2"], "one group of two"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algorithm", baselines.ALGORITHMS)
def test_it_learns_or_refuses_by_name(algorithm, kind, tmp_path):
    options = {"action": "box" if algorithm == "maddpg" else "choice"} | KINDS[kind]
    common = {"num_envs": 32, "hidden": 16, "image_size": 8, "evaluations": 0, "compile": False, "device": "cpu"}
    settings = baselines.configure(algorithm, env=PUZZLE, options=options, out=tmp_path, **common | SETTINGS[algorithm])
    replays = hasattr(settings, "updates")
    if replays and options.get("end") in ("turns", "respawn"):  # An episode has two steps.
        settings = settings.replace(frames=1024)
    if options.get("end") == "leaving":  # Only one step in four teaches anything.
        more = {"updates": 15, "gamma": 0.95} if replays else {"epochs": 3, "lr": 0.01}
        more |= {"lr": 0.005, "hidden": 32, "noise": 0.7} if algorithm == "maddpg" else {}
        settings = settings.replace(frames=3072, **more | ({"steps": 4} if hasattr(settings, "steps") else {}))
    if options.get("observation") in IMAGES:  # Convolutions need the default learning rate.
        more = {"hidden": 32, "noise": 0.7, "batch_size": 32, "updates": 10} if algorithm == "maddpg" else {}
        settings = settings.replace(lr=2e-3, frames=settings.frames if replays else 640, **more)
    if word := ({"reward=vector": "reward.* vector"} | REFUSED.get(algorithm, {})).get(kind):
        with pytest.raises(ValueError, match=word):
            baselines.train(settings)
        return
    baselines.train(settings)

    # The policy comes from the folder, and plays in the bare game.
    final = me.evaluate(me.make(PUZZLE, 64, **options), baselines.load(tmp_path), episodes=64, seed=0)["final"]
    scores = torch.cat([value.reshape(64, -1) for key, value in final.items(True, True) if key[-1] == "right"], 1)
    assert scores.mean(0).min() > 0.85
