"""MAgent2 states from before its first step and its walls were corrected still load, and go on as they did."""

import gzip
import io
from pathlib import Path

import pytest
import torch

import marl_envs as me
from tests.adapters.games.test_replay import through_a_file

SAMPLES = Path(__file__).parent / "second_release" / "magent2.pt.gz"


@pytest.mark.parametrize("name", ["battle", "tiger_deer"])
def test_an_open_episode_goes_on_and_can_be_saved_again(name):
    """A sample has the state after 3 random steps, and the actions and observations of the next."""
    sample = torch.load(io.BytesIO(gzip.decompress(SAMPLES.read_bytes())))[name]
    env, again = (me.make(f"pettingzoo:magent2/{name}", map_size=16) for _ in range(2))
    env.load_state_dict(sample["state"])
    again.load_state_dict(through_a_file(env.state_dict()))

    def policy(td):
        return td.update({group: {"action": action} for group, action in sample["actions"].items()})

    for each in (env, again):
        after = each.rollout(1, policy, auto_reset=False)["next"][0]
        for group, seen in sample["observations"].items():
            assert torch.equal(after[group, "observation"], seen)
