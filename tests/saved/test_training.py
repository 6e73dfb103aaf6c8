"""Every release resumes the checkpoints that the training scripts of earlier ones wrote."""

import shutil

import pytest
import torch

from marl_envs import rng
from tests.saved.training import FOLDER, RUNS, final_weights


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_released_checkpoint_ends_with_the_weights_that_it_did(name, tmp_path, capsys):
    shutil.copy(FOLDER / f"{name}.pt", tmp_path / "checkpoint.pt")
    with rng.forked():
        weights = final_weights(name, tmp_path)
    said = capsys.readouterr().out
    assert "new episodes" not in said and "from the beginning" not in said
    torch.testing.assert_close(weights, torch.load(FOLDER / f"{name}_final_weights.pt"), atol=1e-4, rtol=0)
