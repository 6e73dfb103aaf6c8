"""Every release opens what earlier ones saved."""

import pytest
import torch

from marl_envs import rng
from marl_envs.saving import FORMAT_VERSION
from tests.saved.samples import BUILDERS, FOLDER, NO_LONGER_SAVED, play_on


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("version_*/*.pt")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_a_saved_sample_goes_on_as_it_did(path):
    sample = torch.load(path)
    with rng.forked(), BUILDERS[path.stem](1) as subject:
        subject.load_state_dict(sample["state"])
        frames = play_on(subject)
    # The first release read 0 for FrozenLake's fractional `prob`.
    then = {key: value for key, value in sample["then"].items() if key[-1] != "prob"}
    # Another processor may round differently, and a later release may add keys.
    torch.testing.assert_close({key: frames[key] for key in then}, then, rtol=1e-4, atol=1e-4)


def test_the_current_format_has_its_samples():
    found = {path.stem for path in FOLDER.glob(f"version_{FORMAT_VERSION}*/*.pt")}
    assert found == BUILDERS.keys() - NO_LONGER_SAVED, "Run: python -m tests.saved.samples"
