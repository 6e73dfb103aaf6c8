"""Every release runs the training scripts that users copied from earlier ones, and resumes their checkpoints."""

import runpy
import shutil
import sys
import tarfile

import pytest
import torch

from marl_envs import rng
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction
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


@pytest.mark.slow
@pytest.mark.parametrize("name", [*RUNS, "simple_mappo"])
def test_a_released_script_still_runs_and_ends_as_it_did(name, tmp_path, monkeypatch):
    """scripts.tar.gz holds the trainers of tutorials/ as they were released."""
    with tarfile.open(FOLDER.parent / "scripts.tar.gz") as scripts:
        scripts.extractall(tmp_path, filter="data")
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))
    script, line = RUNS.get(name, (name, "max_steps=5 --num-envs 2 --steps 10 --frames 40 --epochs 1"))
    words = [*line.split(), "--device", "cpu"]
    main = runpy.run_path(str(tmp_path / f"{script.replace('-', '_')}.py"))["main"]
    with rng.forked():
        if name not in RUNS:
            assert abs(main(words)["agents"]) < 10
            return
        shutil.copy(FOLDER / f"{name}.pt", tmp_path / "checkpoint.pt")
        main([*words, "--resume", "--out", str(tmp_path)])
    saved = torch.load(tmp_path / "checkpoint.pt")
    weights = dict(saved["target"] if "target" in saved else saved["policy"])
    torch.testing.assert_close(weights, torch.load(FOLDER / f"{name}_final_weights.pt"), atol=1e-4, rtol=0)
