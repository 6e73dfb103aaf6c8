import pytest
import torch
from tensordict import TensorDict

from marl_envs.learn import split_chunks, split_episodes


def numbered(shape=(2, 5)):
    """Frames numbered from 1. The first env has the episodes 1-2, 3-5; the second is in mid-episode at both edges."""
    frame = torch.arange(1, 11).reshape(shape)
    agents = TensorDict(
        observation=frame.unsqueeze(-1) * torch.tensor([1.0, -1.0]),
        mask=torch.ones(*shape, 2, dtype=torch.bool),
        action_mask=torch.tensor([True, False]).expand(*shape, 2, 2),
        batch_size=[*shape, 2],
    )
    is_init, done = (torch.isin(frame, torch.tensor(at)).unsqueeze(-1) for at in ([1, 3, 7, 8], [2, 5, 6, 7]))
    batch = TensorDict(frame=frame, agents=agents, is_init=is_init, next={"done": done}, batch_size=shape)
    return batch.refine_names(..., "time")


@pytest.mark.parametrize("shape", [(2, 5), (1, 2, 5), (2, 1, 5), (10,)])
def test_every_frame_lands_in_its_episode(shape):
    episodes = split_episodes(numbered(shape))
    assert episodes["frame"].tolist() == [[1, 2, 0], [3, 4, 5], [6, 0, 0], [7, 0, 0], [8, 9, 10]]
    assert torch.equal(episodes["collector", "mask"], episodes["frame"] > 0)
    assert torch.equal(episodes["agents", "observation"][..., 1], -episodes["frame"].float())
    assert episodes["agents"].batch_size == (5, 3, 2) and episodes.names == [None, "time"]


def test_partial_episodes_can_be_dropped():
    assert split_episodes(numbered(), drop_partial=True)["frame"].tolist() == [[1, 2, 0], [3, 4, 5], [7, 0, 0]]
    assert split_episodes(numbered()[1, 2:], drop_partial=True).batch_size == (0, 0)


def test_an_episode_never_runs_on_into_the_next_env_or_trajectory():
    batch = numbered()
    batch["next", "done"] = batch["is_init"] = torch.zeros(2, 5, 1, dtype=torch.bool)
    assert torch.equal(split_episodes(batch)["frame"], batch["frame"])
    batch["collector", "traj_ids"] = torch.tensor([[0, 0, 0, 0, 2], [1, 1, 1, 1, 1]])
    assert split_episodes(batch)["collector", "mask"].sum(-1).tolist() == [4, 1, 5]


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (1, [[frame] for frame in range(1, 11)]),
        (3, [[1, 2, 3], [4, 5, 0], [6, 7, 8], [9, 10, 0]]),
        (5, [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]),
        (6, [[1, 2, 3, 4, 5, 0], [6, 7, 8, 9, 10, 0]]),
    ],
)
def test_a_chunk_never_holds_two_envs(length, expected):
    chunks = split_chunks(numbered((2, 1, 5)), length)
    assert chunks["frame"].tolist() == expected
    assert torch.equal(chunks["collector", "mask"], chunks["frame"] > 0)


def test_padding_has_no_acting_agent_and_only_legal_actions():
    chunks = split_chunks(numbered(), 3)
    real = chunks["collector", "mask"]
    assert not chunks["agents", "mask"][~real].any() and chunks["agents", "action_mask"][~real].all()
    assert not chunks["agents", "action_mask"][real][..., 1].any()


def test_padding_stays_padding_when_split_again():
    chunks = split_chunks(split_episodes(numbered()), 2)
    assert torch.equal(chunks["collector", "mask"], chunks["frame"] > 0)
    assert torch.equal(split_episodes(split_chunks(numbered(), 7))["frame"], split_episodes(numbered())["frame"])


@pytest.mark.parametrize("split", [split_episodes, lambda batch: split_chunks(batch, 5)])
def test_the_batch_is_left_alone(split):
    batch = numbered()
    split(batch).zero_()
    assert (batch == numbered()).all() and "collector" not in batch


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="positive integer, got 0"):
        split_chunks(numbered(), 0)
    with pytest.raises(ValueError, match="time last"):
        split_chunks(numbered().transpose(0, 1), 2)
    with pytest.raises(KeyError, match="'next', 'done'"):
        split_episodes(numbered().exclude("next"))
    with pytest.raises(ValueError, match=r"shape \[2, 5, 1\]"):
        split_episodes(numbered().set("is_init", torch.zeros(2, 5, 2, dtype=torch.bool)))
