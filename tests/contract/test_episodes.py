import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame
from tests.scripted import assert_same

T, F = True, False


def rows(tensor):
    return tensor.squeeze(-1).tolist()


def test_the_worked_example_with_respawn(arenas):
    steps = arenas(4).rollout(9)[0]
    assert steps.names == ["time"]
    assert rows(steps["agents", "observation"]) == [[0, 0], [1, 1], [0, 2], [1, 3]]
    assert rows(steps["next", "agents", "observation"]) == [[1, 1], [2, 2], [1, 3], [2, 4]]
    assert rows(steps["next", "agents", "terminated"]) == [[F, F], [T, F], [F, F], [T, F]]
    assert rows(steps["next", "agents", "truncated"]) == [[F, F], [F, F], [F, F], [T, T]]
    assert rows(steps["agents", "is_init"]) == [[T, T], [F, F], [T, F], [F, F]]
    assert rows(steps["is_init"]) == [T, F, F, F]
    assert rows(steps["next", "truncated"]) == [F, F, F, T]
    assert not steps["next", "terminated"].any()
    assert steps["agents", "mask"].all()


def test_the_worked_example_without_respawn(arenas):
    steps = arenas(4, respawn=False).rollout(9)[0]
    assert steps["agents", "mask"].tolist() == [[T, T], [T, T], [F, T], [F, T]]
    assert rows(steps["next", "agents", "terminated"]) == [[F, F], [T, F], [T, F], [T, F]]
    assert rows(steps["next", "agents", "truncated"]) == [[F, F], [F, F], [F, F], [F, T]]
    assert rows(steps["next", "agents", "reward"]) == [[1, 1], [1, 1], [0, 1], [0, 1]]
    assert rows(steps["next", "truncated"]) == [F, F, F, T]
    assert not steps["next", "terminated"].any()


def test_the_last_death_terminates_the_root_where_nobody_respawns(arenas):
    steps = arenas(9, lives=(1, 3), respawn=False).rollout(9)[0]
    assert rows(steps["next", "terminated"]) == [F, F, T]
    assert not steps["next", "truncated"].any()


def test_only_what_ended_is_reset(arenas):
    steps = arenas(2, 5, lives=(99,)).rollout(6, break_when_any_done=False)
    assert steps["agents", "observation"].flatten(1).tolist() == [[0, 1, 0, 1, 0, 1], [0, 1, 2, 3, 4, 0]]
    assert steps["next", "agents", "observation"].flatten(1).tolist() == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 4, 5, 1]]
    assert not any("_reset" in key for key in steps.keys(True))


def test_a_callers_masks(arenas):
    env = arenas(9, 9, 9, lives=(99, 99))
    env.reset()
    current = me.step_mdp(env.rand_step(me.step_mdp(env.rand_step())))
    assert_same(env.reset(TensorDict({"_reset": torch.zeros(3, 1, dtype=bool)}, [3])), current)

    masks = {"_reset": torch.tensor([T, F, F]), ("agents", "_reset"): torch.tensor([[F, F], [F, T], [F, F]])}
    after = env.reset(TensorDict(masks, [3]), start=7.0)
    assert rows(after["agents", "observation"]) == [[7, 7], [2, 7], [2, 2]]
    assert rows(after["agents", "is_init"]) == [[T, T], [F, T], [F, F]]
    assert rows(after["is_init"]) == [T, F, F]
    assert_same(after[2], current[2])
    assert rows(env.rand_step(after)["next", "agents", "observation"]) == [[8, 8], [3, 8], [3, 3]]


def test_a_hand_written_loop_matches_the_built_in_one(arenas):
    env = arenas(3, 4)
    expected, td = env.rollout(7, break_when_any_done=False), env.reset()
    for time in range(7):
        td["agents", "action"] = expected["agents", "action"][:, time]
        assert env.step(td) is td
        assert_same(td, expected[:, time])
        td = env.reset(me.step_mdp(td).update(me.reset_masks(td["next"], env.done_spec)))


def test_bad_masks_are_refused(arenas):
    env = arenas(4, 4, respawn=False)
    env.reset()
    for masks, error, message in [
        ({"_reset": torch.ones(2, 2, dtype=bool)}, ValueError, r"shape \[2, 1\] or \[2\], got \[2, 2\]"),
        ({"_reset": torch.ones(2)}, TypeError, "must be bool"),
        ({("agent", "_reset"): torch.ones(2, 2, dtype=bool)}, KeyError, "not the mask of a level"),
        ({("agents", "_reset"): torch.tensor([[F, F], [T, F]])}, ValueError, "env 1.*does not respawn"),
    ]:
        with pytest.raises(error, match=message):
            env.reset(TensorDict(masks, [2]))


def test_stepping_needs_a_running_episode(arenas):
    env = arenas(5, 1)
    with pytest.raises(RuntimeError, match="env 0 was never reset"):
        env.step(env.rand_action())
    td = env.reset(TensorDict({"_reset": torch.tensor([T, F])}, [2]))
    with pytest.raises(RuntimeError, match="env 1 was never reset"):
        env.rand_step(td)
    td = me.step_mdp(env.rand_step(env.reset()))
    assert rows(env.is_done) == [F, T]
    with pytest.raises(RuntimeError, match="env 1 is done"):
        env.rand_step(td)
    env.close()
    env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.reset()


@pytest.mark.parametrize(
    "wrap", [lambda make: make(), lambda make: me.TransformedEnv(me.SerialEnv(1, make), me.RewardSum())]
)
def test_an_agent_that_comes_back_brings_its_team_back_but_not_its_teammates(wrap):
    teams = {("red", "a"): ["agent_0"], ("red", "b"): ["agent_1"], ("blue", "a"): ["agent_2"]}
    script = {"deaths": {"agent_0": 1, "agent_1": 1, "agent_2": 4}, "returns": {"agent_0": 3}}
    steps = wrap(lambda: PettingZooEnv(ScriptedGame(6, 3, **script), group_map=teams)).rollout(20)
    assert steps["next", "red", "done"].flatten().tolist() == [T, T, F, F, F, T]
    assert steps["next", "red", "b", "terminated"].flatten().tolist() == [T] * 6
    assert steps["next", "red", "a", "reward"].flatten().tolist() == [1, 0, 0, 1, 1, 1]
    assert steps["next", "truncated"].flatten().tolist() == [F] * 5 + [T]
