"""A seed gives the batches that it gave in earlier releases."""

import pytest
import torch

from tests.saved.seeded import BATCHES, RUNS, batches_of


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_gives_the_recorded_batches(name):
    recorded, frames = torch.load(BATCHES / f"{name}.pt"), batches_of(name)
    # Another processor may round differently, and a later release may add keys.
    torch.testing.assert_close({key: frames[key] for key in recorded}, recorded, rtol=1e-4, atol=1e-4)
