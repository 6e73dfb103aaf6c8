import pytest
import torch

import marl_envs as me
from tests.scripted import Arena
from tests.transforms.subjects import Solo


def clipped():
    return me.TransformedEnv(Solo(torch.zeros(9, 1)), me.ClipAction())


def test_the_env_gets_the_clipped_action_and_the_data_keeps_the_policys():
    env = clipped()
    step = env.step(env.reset().set("action", torch.tensor([-7.0, torch.inf])))
    assert env.received == [[-1, 5]]
    assert step["action"].tolist() == [-7, torch.inf]
    assert env.action_spec == env.base_env.action_spec


def test_it_works_inside_a_runner_and_under_other_transforms():
    env = me.TransformedEnv(me.SerialEnv(2, clipped), me.StepCounter())
    env.step(env.reset().set("action", torch.tensor([[3.0, 3.0], [0.5, -1.0]])))
    assert env.get_attr("received") == [[[1, 3]], [[0.5, 0]]]


def test_nan_is_refused_and_nothing_is_stepped():
    env = clipped()
    td = env.reset()
    with pytest.raises(ValueError, match="NaN"):
        env.step(td.set("action", torch.tensor([torch.nan, 0.0])))
    env.step(td.set("action", torch.zeros(2)))
    assert env.received == [[0, 0]]


def test_a_discrete_action_is_still_checked():
    env = me.TransformedEnv(Arena(), me.ClipAction())
    with pytest.raises(ValueError, match="out of range"):
        env.step(env.reset().set(("agents", "action"), torch.tensor([0, 3])))


def test_an_action_that_replaces_the_clipped_one_is_checked():
    class Choose(me.Transform):
        def setup(self, specs):
            specs.action_spec["action"] = me.Categorical(3)

        def on_action(self, td):
            td["action"] = torch.tensor([[-9.0, 0.0], [0.0, 1.0], [9.0, 9.0]])[td["action"]]

    env = me.TransformedEnv(Solo(torch.zeros(9, 1)), me.ClipAction(), Choose())
    with pytest.raises(ValueError, match="out of range"):
        env.step(env.reset().set("action", torch.tensor(-1)))
    env.step(env.reset().set("action", torch.tensor(2)))
    assert env.received == [[1, 5]]
