"""An env that is not batch-locked, and was last used with a batch that is not its own."""

import pytest
from tensordict import TensorDict

import marl_envs as me
from tests.envs.test_base import Slider, pushing
from tests.scripted import assert_same


def used_with_five(env):
    env.reset(TensorDict({}, [5]))
    return env


def test_a_collector_plays_saves_and_loads_the_envs_own_batch():
    env = used_with_five(Slider(batch_locked=False))
    collector = me.Collector(env, pushing(1), frames_per_batch=3)
    used_with_five(env)
    state = collector.state_dict()
    first = next(collector)
    assert first["observation"].tolist() == [[0], [1], [2]]
    used_with_five(env)
    collector.load_state_dict(state)
    assert_same(next(collector), first)


@pytest.mark.filterwarnings("error")
def test_evaluation_puts_it_back():
    env = used_with_five(Slider(batch_locked=False))
    assert me.evaluate(env, pushing(1), episodes=2)["length"].tolist() == [4, 4]
    assert env.rand_step().batch_size == (5,)
