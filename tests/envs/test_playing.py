"""Rollouts that go on from a caller's data, and policies or callbacks that use the env themselves."""

import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from tests.envs.test_base import Slider, pushing
from tests.fused.parts import Walkers
from tests.scripted import Arena, assert_same


def idle(td):
    return td.set(("agents", "action"), torch.zeros(td["agents"].batch_size, dtype=torch.int64))


def counting(td):
    return idle(td).set(("next", "count"), td.get("count", torch.zeros(2)) + td.get("stride", 1))


@pytest.mark.parametrize("constants", [{}, {"stride": torch.ones(2)}])
def test_memory_restarts_when_an_episode_ends_between_two_rollouts(constants):
    env, options = Arena((2,), limit=(3, 9)), {"break_when_any_done": False}
    first = env.rollout(3, counting, tensordict=TensorDict(constants, [2]), **options)
    second = env.rollout(3, counting, auto_reset=False, tensordict=me.step_mdp(first[:, -1]), **options)
    assert second["count"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert all(second[key].eq(1).all() for key in constants)


def test_a_rollout_does_not_go_on_from_a_step_already_taken():
    env = Arena((2,))
    with pytest.raises(ValueError, match="step_mdp"):
        env.rollout(1, auto_reset=False, tensordict=env.rollout(1)[:, -1])


def test_nested_memory_has_the_batch_size_of_its_node_on_both_sides():
    def policy(td):
        td["next", "agents", "rnn", "hidden"] = torch.ones(3, 2, 5)
        td["next", "slots"] = TensorDict({"key": torch.ones(3, 7)}, [3, 7])
        return idle(td)

    collected = next(iter(me.Collector(Arena((3,)), policy, frames_per_batch=12)))
    for batch in (Arena((3,)).rollout(4, policy), collected):
        for side in (batch, batch["next"]):
            assert side["agents", "rnn"].batch_size == (3, 4, 2)
            assert side["slots"].batch_size == (3, 4, 7)
        assert batch["next", "agents"][:, :, 0]["rnn", "hidden"].shape == (3, 4, 5)
    env = Arena((3,))
    assert env.step_and_maybe_reset(policy(env.reset()))[1]["slots"].batch_size == (3, 7)


def test_a_policy_or_callback_that_moves_the_env_is_refused():
    env = Arena((2,))
    with pytest.raises(RuntimeError, match="stepped or reset the env that it is playing in"):
        env.rollout(3, callback=lambda env, step: env.reset())
    with pytest.raises(RuntimeError, match="stepped or reset the env that it is playing in"):
        env.rollout(3, lambda td: env.step(idle(td)))


def test_a_policy_may_look_ahead_if_it_puts_the_env_back():
    env = Arena((2,))

    def searching(td):
        state = env.state_dict()
        env.rand_step()
        env.load_state_dict(state)
        return idle(td)

    assert_same(env.rollout(6, searching), Arena((2,)).rollout(6, idle))


def test_a_policy_may_plan_in_the_unlocked_env_that_it_plays_in():
    env = Slider(batch_locked=False)

    def planner(td):
        env.rollout(9, pushing(1), auto_reset=False, tensordict=td.expand(7).clone())
        return pushing(1)(td)

    assert env.rollout(9, planner)["observation"].flatten().tolist() == [0, 1, 2, 3]
    env.reset()
    batch = next(iter(me.Collector(env, planner, frames_per_batch=6)))
    assert batch["observation"].flatten().tolist() == [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize("wrap", [me.TransformedEnv, lambda env: me.TransformedEnv(me.SerialEnv(1, lambda: env))])
def test_a_wrapped_unlocked_env_has_its_own_batch_size_and_refuses_other_states(wrap):
    inner = Slider(batch_locked=False)
    inner.reset(TensorDict({}, [5]))
    env = wrap(inner)
    td = pushing(1)(env.reset())
    assert td["observation"].numel() == 1
    env.step(td)
    with pytest.raises(ValueError, match="'observation' is not the current one"):
        env.step(td)


def test_masks_passed_under_torchrls_keyword_do_not_become_a_full_reset():
    env = Arena((2,))
    env.rollout(1)
    with pytest.raises(TypeError, match="first argument"):
        env.reset(tensordict=TensorDict({"_reset": torch.tensor([True, False])}, [2]))
    assert env.rand_step()["agents", "observation"].eq(1).all()


def test_an_unbatched_policy_spec_keeps_its_axes_when_a_size_equals_the_batch():
    def policy(td):
        return idle(td).set(("next", "hidden"), td["hidden"] + 1)

    policy.out_keys = [("agents", "action"), ("next", "hidden")]
    policy.spec = me.Composite(dict(zip(policy.out_keys, [me.Categorical(3, (2,)), me.Unbounded((2,))], strict=True)))
    assert Arena((2,)).rollout(3, policy)["hidden"].shape == (2, 3, 2)


def test_a_rollout_stores_actions_in_their_specs_dtype_as_a_collector_does():
    def policy(td):
        return td.set(("agents", "action"), torch.zeros(td["agents"].shape, dtype=torch.int32))

    batch = next(me.Collector(Arena(), policy, frames_per_batch=2))
    assert Arena().rollout(2, policy)["agents", "action"].dtype == batch["agents", "action"].dtype == torch.int64


@pytest.mark.parametrize("batch_size", [(300,), (2, 130)])
def test_many_envs_are_stored_as_they_were_stepped(batch_size):
    def policy(td):  # Its output is not contiguous.
        td["agents", "note"] = td["agents", "observation"].transpose(-1, -2).contiguous().transpose(-1, -2) + 1
        return td.set(("agents", "action"), td["agents", "observation"][..., 0].sign().long() + 1)

    env, twin = Walkers(batch_size), Walkers(batch_size)
    batch = next(me.Collector(env, policy, frames_per_batch=9 * env.batch_size.numel(), seed=0))
    assert batch["next", "done"].any()
    td = twin.reset(seed=0)
    for step in batch.unbind(-1):
        expected, td = twin.step_and_maybe_reset(policy(td))
        assert (step.select(*expected.keys(True, True)) == expected).all()
