import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from tests.scripted import Arena
from tests.transforms.subjects import BLUE, OBSERVATION, SCOUTS, TANKS, Solo, Teams, game, of_agent, play, turns

NEXT = ("next", *OBSERVATION)


def test_a_respawn_refills_its_own_stack_and_does_not_advance_a_teammates():
    data = play(Arena(limit=9), 4, me.FrameStack(3))
    assert of_agent(data[OBSERVATION], 0) == [[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert of_agent(data[NEXT], 0) == [[0, 0, 1], [0, 1, 2], [0, 0, 1], [0, 1, 2]]
    assert of_agent(data[OBSERVATION], 1) == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


def test_a_teammate_sees_the_respawn_in_its_newest_frame():
    key = (*SCOUTS, "observation", "position")
    data = play(Teams(limit=10), 4, me.FrameStack(3))
    # The group's total age, plus 10. The other scout dies on the second step, when the total is 4.
    assert of_agent(data["next", *key][..., 1], 1)[1] == [10, 12, 14]
    assert of_agent(data[key][..., 1], 1)[2:] == [[10, 12, 12], [12, 12, 14]]


def test_a_partial_reset_leaves_the_other_stacks_alone():
    data = play(Arena([2], lives=[99], limit=[2, 5]), 5, me.FrameStack(2))[OBSERVATION][:, :, 0, :, 0]
    assert data.tolist() == [[[0, 0], [0, 1], [0, 0], [0, 1], [0, 0]], [[0, 0], [0, 1], [1, 2], [2, 3], [3, 4]]]


def test_a_stack_ends_with_the_last_real_frame_is_zero_in_death_and_starts_anew_on_a_comeback():
    data = play(game(6, start=1, deaths={"agent_0": 2}, returns={"agent_0": 4}), 5, me.FrameStack(2))
    assert of_agent(data[NEXT], 0) == [[1, 2], [2, 3], [0, 0], [5, 5], [5, 6]]


def test_a_late_joiners_stack_starts_when_it_joins():
    data = play(game(6, start=1, joins={"agent_1": 2}), 4, me.FrameStack(2))
    assert of_agent(data[OBSERVATION], 1) == [[0, 0], [0, 0], [3, 3], [3, 4]]


def test_in_turns_a_stack_holds_what_the_agent_acted_on():
    data = play(turns(6), 6, me.FrameStack(3))[OBSERVATION]
    assert of_agent(data, 0) == [[0, 0, 0], [0, 0, 1], [0, 0, 2], [0, 2, 3], [0, 2, 4], [2, 4, 5]]
    assert of_agent(data, 1) == [[0, 0, 0], [1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 3, 4], [1, 3, 5]]


def test_images_and_dicts_keep_their_dtypes_in_both_layouts():
    raw, stacked, joined = (
        play(Teams([2]), 3, *each) for each in ([], [me.FrameStack(2)], [me.FrameStack(2, concat=True)])
    )
    image, mode = (*TANKS, "observation"), (*SCOUTS, "observation", "mode")
    frames = [raw[image][:, 1], raw[image][:, 2]]
    assert stacked[image].dtype == joined[image].dtype == torch.uint8
    assert torch.equal(stacked[image][:, 2], torch.stack(frames, 2))
    assert torch.equal(joined[image][:, 2], torch.cat(frames, -1))
    assert stacked[mode][0, 2, 1].tolist() == joined[mode][0, 2, 1].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("spec", "stacked", "joined"),
    [
        (me.OneHot(2), me.OneHot(2, (2, 2)), me.Binary(4, torch.int64)),
        (me.Binary(2), me.Binary((2, 2)), me.Binary(4)),
        (me.MultiCategorical([2, 3]), me.MultiCategorical([2, 3], (2, 2)), me.MultiCategorical([2, 3, 2, 3])),
        (me.Bounded([0, 1], [2, 3]), me.Bounded([0, 1], [2, 3], (2, 2)), me.Bounded([0, 1, 0, 1], [2, 3, 2, 3])),
        (me.Unbounded(2, torch.uint16), me.Unbounded((2, 2), torch.uint16), me.Unbounded(4, torch.uint16)),
    ],
)
def test_every_kind_of_spec_is_stacked(spec, stacked, joined):
    sights = torch.tensor([[0, 1]] * 3).to(spec.dtype)
    for concat, expected in ((False, stacked), (True, joined)):
        env = me.SerialEnv(2, [lambda: Solo(sights, spec), lambda: Solo(sights[:2], spec)])
        env = me.TransformedEnv(env, me.FrameStack(2, concat=concat))
        assert env.observation_spec["observation"][0] == expected
        assert expected.is_in(play(env, 3)["observation"])


def test_keys_choose_groups_or_single_tensors():
    env = me.TransformedEnv(Teams(), me.FrameStack(5, ["blue", (*SCOUTS, "observation", "mode")]))
    shapes = {key[-2:]: list(spec.shape) for key, spec in env.observation_spec.leaves().items()}
    assert shapes == {
        ("observation", "position"): [2, 2],
        ("observation", "mode"): [2, 5],
        ("tanks", "observation"): [1, 2, 4, 3],
        ("blue", "observation"): [3, 5, 2],
    }
    assert play(game(state=True), 2, me.FrameStack(2, "state"))["state"][1].tolist() == [[0, 2], [1, 2]]


@pytest.mark.parametrize("keys", ["agnets", ("agents", "action_mask"), ["agents", "state"], []])
def test_keys_that_name_nothing_usable_are_refused(keys):
    with pytest.raises(ValueError, match=r"FrameStack finds nothing.*'observation'"):
        me.TransformedEnv(game(masks="info"), me.FrameStack(2, keys))


def test_a_policy_that_writes_into_its_input_does_not_change_the_history():
    def careless(td):
        seen.append(td[OBSERVATION][0].flatten().tolist())
        td[OBSERVATION].fill_(-1)
        return td.set(("agents", "action"), torch.zeros(1, dtype=torch.long))

    seen = []
    next(me.Collector(me.TransformedEnv(Arena(lives=[9]), me.FrameStack(2)), careless, frames_per_batch=3))
    assert seen == [[0, 0], [0, 1], [1, 2]]


def test_ids_join_vectors_images_and_dicts():
    raw, data = play(Teams([2]), 3), play(Teams([2]), 3, me.AgentId())
    assert torch.equal(data[*SCOUTS, "observation", "agent_id"], torch.eye(2).expand(2, 3, 2, 2))
    image, vector = data[*TANKS, "observation"], data[*BLUE, "observation"]
    assert torch.equal(image[..., :3], raw[*TANKS, "observation"])
    assert (image.dtype, image[..., 3:].unique().tolist()) == (torch.uint8, [255])
    assert torch.equal(vector[:, 0], torch.cat([raw[*BLUE, "observation"][:, 0], torch.eye(3).expand(2, 3, 3)], -1))
    assert vector[0, 2, :, 2:].tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 1]]  # The first has died.


def test_ids_can_run_across_groups_under_their_own_key():
    env = me.TransformedEnv(Teams(), me.AgentId("id", across_groups=True))
    td = env.reset()
    assert torch.equal(torch.cat([td[group]["id"] for group in env.group_map]), torch.eye(6))
    assert td[*BLUE, "observation"].shape == (3, 2)


def test_an_agent_that_has_yet_to_join_has_no_id_and_one_that_waits_has():
    assert of_agent(play(game(joins={"agent_1": 1}), 2, me.AgentId())[OBSERVATION], 1) == [[0, 0, 0], [1, 0, 1]]
    assert of_agent(play(turns(agents=3), 2, me.AgentId())[OBSERVATION], 2)[1] == [1, 0, 0, 1]


def test_an_id_cannot_be_appended_to_a_choice():
    with pytest.raises(ValueError, match=r"Categorical.*key='agent_id'"):
        me.TransformedEnv(Solo([0, 1], me.Categorical(2)), me.AgentId())


def test_a_single_agent_is_a_group_of_one():
    data = play(Solo([[5.0], [6.0], [7.0]]), 2, me.FrameStack(2, concat=True), me.AgentId(), me.GlobalState())
    assert data["observation"].tolist() == data["state"].tolist() == [[5, 5, 1], [5, 6, 1]]


def test_the_state_joins_every_group_and_shows_zeros_for_the_dead():
    data = play(Teams([2]), 3, me.GlobalState())
    for side in (data, data["next"]):
        parts = [side[*SCOUTS, "observation", "position"], side[*SCOUTS, "observation", "mode"]]
        parts += [side[*TANKS, "observation"], side[*BLUE, "observation"].clone()]
        parts[-1][:, 2 if side is data else 1 :, 0] = 0
        assert torch.equal(side["state"], torch.cat([part.flatten(2).double() for part in parts], -1))


def test_the_state_follows_the_group_map_and_keeps_a_common_dtype():
    env = Teams()
    env.group_map = {"blue": list("abc"), SCOUTS: list("de"), TANKS: ["f"]}
    td = me.TransformedEnv(env, me.GlobalState()).reset()
    assert torch.equal(td["state"][:6], td[*BLUE, "observation"].flatten())
    assert me.TransformedEnv(Teams(), me.GlobalState(TANKS)).reset()["state"].dtype == torch.uint8


def test_a_games_own_state_stays_unless_it_is_to_be_replaced():
    assert play(game(start=7, state=True), 1, me.GlobalState())["state"].tolist() == [[7, 2]]
    assert play(game(start=7, state=True), 1, me.GlobalState(replace=True))["state"].tolist() == [[7, 7]]


def test_a_reset_given_only_a_mask_shows_the_others_as_they_were():
    env = me.TransformedEnv(Arena([2], lives=[9, 9]), me.ObservationNorm(), me.FrameStack(2), me.GlobalState())
    before = env.rollout(2)[:, -1]["next"]
    after = env.reset(TensorDict({"_reset": torch.tensor([True, False])}, [2]))
    for key in (OBSERVATION, "state"):
        assert torch.equal(after[key][1], before[key][1])
        assert not torch.equal(after[key][0], before[key][0])
    # The history holds what the policy saw, though the statistics have moved since.
    assert torch.equal(env.rand_step(after)[NEXT][1, :, 0], before[OBSERVATION][1, :, 1])
