import pytest
import torch

import marl_envs as me
from marl_envs import learn
from tests.scripted import Arena


def test_a_collector_and_its_statistics_show_how_far_they_are():
    stats = learn.EpisodeStats(window=5)
    assert repr(stats) == "EpisodeStats(window=5, count=0)"
    with me.Collector(Arena([2], limit=3), frames_per_batch=8, total_frames=16) as collector:
        returned = stats.update(next(collector))["agents", "return"].mean()
    assert repr(stats) == f"EpisodeStats(window=5, count=2, length=3, agents/return={returned:.4g})"
    assert repr(collector) == (
        "Collector(Arena(batch_size=[2], device=cpu), frames_per_batch=8, frames=8, total_frames=16, policy_version=0, "
        "closed)"
    )


@pytest.mark.slow
def test_a_pooled_collector_shows_its_workers():
    with me.MultiSyncCollector([lambda: Arena([2])], episodes_per_batch=2) as collector:
        assert repr(collector) == "MultiSyncCollector(num_workers=1, episodes_per_batch=2, frames=0, policy_version=0)"


def test_a_value_norm_shows_its_statistics():
    norm = learn.ValueNorm()
    norm.update(torch.tensor([10.0, 30.0]))
    assert repr(norm) == "ValueNorm(decay=1.0, min_std=0.01, count=2, mean=20, std=10)"
    assert repr(learn.ValueNorm(0.9, shape=[4])) == "ValueNorm(decay=0.9, min_std=0.01, shape=[4], count=0)"
