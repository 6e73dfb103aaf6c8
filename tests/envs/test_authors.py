"""The ways in which authors spell their specs and their classes."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch

import marl_envs as me
from tests.envs.test_base import Slider
from tests.scripted import Arena, RowArena, assert_same

OBSERVATION = {("agents", "observation"): me.Unbounded((4, 2, 3))}
ACTION = {("agents", "action"): me.Categorical(3, (4, 2))}
REWARD = {("agents", "reward"): me.Unbounded((4, 2, 1))}
DEATHS = {("agents", "done"): me.Binary((4, 2, 1))}


class Keyed(me.EnvBase):
    """Specs by nested keys alone. Every declared flag is set on the first step."""

    def __init__(self, observation=OBSERVATION, action=ACTION, reward=REWARD, done=None, **options):
        super().__init__([4], **options)
        self.observation_spec, self.action_spec = me.Composite(observation), me.Composite(action)
        self.reward_spec, self.done_spec = me.Composite(reward), me.Composite(done)
        self.ends = {key: ~spec.zero() for key, spec in (done or {}).items()}

    def _reset(self, tensordict):
        return self.observation_spec.zero()

    def _step(self, tensordict):
        return self.observation_spec.zero().update(self.reward_spec.zero()).update(self.ends)


def test_group_map_gives_nested_keys_their_agent_axis():
    env = Keyed(reward={"reward": me.Unbounded((4, 1))})
    env.group_map = {"agents": ["a", "b"]}
    assert env.rollout(3)["agents", "mask"].shape == (4, 3, 2)
    env = Keyed(reward={"reward": me.Unbounded((4, 1))})
    env.group_map = {"agents": ["a", "b", "c"]}
    with pytest.raises(ValueError, match=r"group_map names \['agents'\]"):
        env.reset()


def test_a_node_that_only_holds_a_reward_does_not_keep_the_episode_open():
    env = Keyed(reward={("shared", "reward"): me.Unbounded((4, 1))}, done=DEATHS, respawn=False)
    assert env.rollout(5)["next", "terminated"].tolist() == [[[True]]] * 4


def test_a_reward_without_its_trailing_axis_is_refused():
    with pytest.raises(ValueError, match=r"'reward'\) must have shape \[4, 2, 1\], got \[4, 2\]"):
        Keyed(reward={("agents", "reward"): me.Unbounded((4, 2))}, done=DEATHS).reset()


@pytest.mark.parametrize("action", [ACTION, {"action": me.Categorical(3, (4,))}])
def test_nested_inputs_of_a_group_have_its_agent_axis(action):
    env = Keyed(action=action)
    env.input_spec["agents", "weather", "wind"] = me.Unbounded((4, 2, 1))
    assert env.rollout(3)["agents", "weather"].batch_size == (4, 3, 2)


@pytest.mark.parametrize(
    ("action", "error"),
    [
        ({("agents", "action", "move"): me.Categorical(3, (4, 2))}, "is the mask of none of the actions"),
        ({("agents", "action"): me.Categorical(5, (4, 2))}, "does not fit its action"),
    ],
)
def test_an_action_mask_that_fits_no_action_is_refused(action, error):
    observation = OBSERVATION | {("agents", "action_mask"): me.Binary((4, 2, 3))}
    with pytest.raises(ValueError, match=f"{error}.*plain observation"):
        Keyed(observation, action).reset()


@pytest.mark.parametrize("name", ["respawn", "group_map", "action_spec"])
def test_a_subclass_or_mixin_cannot_hide_what_the_core_depends_on(name):
    with pytest.raises(TypeError, match=f"Mine defines '{name}'"):
        type("Mine", (RowArena,), {name: False})
    with pytest.raises(TypeError, match=f"Mine defines '{name}'"):
        type("Mine", (type("Mixin", (), {name: False}), RowArena), {})


def test_the_core_keeps_no_private_name_that_an_author_might_choose():
    hooks = {"_reset", "_step", "_check_inputs", "_set_seed", "_render", "_close", "_identity", "_abc_impl"}
    hooks |= {"_state_dict", "_load_state_dict", "_reset_row", "_step_row", "_bind_rows"}
    for env in (Arena(), RowArena(), me.TransformedEnv(me.SerialEnv(1, Arena))):
        env.rollout(1)
        assert {name for name in dir(env) if name.startswith("_") and "__" not in name} <= hooks


class Doubled(Arena):
    def step(self, td):
        td = super().step(td)
        return td.set(("next", "agents", "reward"), 2 * td["next", "agents", "reward"])


def patched_reset():
    env = Arena()
    env.reset = functools.partial(env.reset, start=3.0)
    return env


@pytest.mark.parametrize("build", [Doubled, patched_reset])
@pytest.mark.parametrize(
    "use",
    [
        lambda env: env.rollout(2),
        lambda env: env.step_and_maybe_reset(env.rand_action(env.reset())),
        lambda env: me.Collector(env, frames_per_batch=2),
        lambda env: me.SerialEnv(1, lambda: env),
        me.TransformedEnv,
        me.evaluate,
    ],
)
def test_an_override_is_refused_where_it_would_be_bypassed(build, use):
    with pytest.raises(TypeError, match=r"overrides (step|reset)\(\)"):
        use(build())


def test_an_override_is_honoured_where_it_is_called():
    env = Doubled()
    assert env.rand_step(env.reset())["next", "agents", "reward"].flatten().tolist() == [2, 2]


def test_other_overrides_are_refused_only_by_the_calls_that_bypass_them():
    class Fussy(Arena):
        def rand_action(self, td=None):
            return td.set(("agents", "action"), torch.ones(td["agents"].shape, dtype=torch.int64))

        def state_dict(self):
            return super().state_dict() | {"extra": 1}

    env = me.SerialEnv(2, Fussy)
    assert env.rollout(2, Fussy().rand_action)["agents", "action"].unique().tolist() == [1]
    with pytest.raises(TypeError, match="overrides rand_action"):
        env.rollout(2)
    with pytest.raises(TypeError, match="overrides state_dict"):
        env.state_dict()
    with pytest.raises(TypeError, match="defines _step, which its base class never calls"):
        type("Mine", (me.TransformedEnv,), {"_step": lambda self, td: td})


def test_batch_locked_may_be_a_class_attribute():
    class Unlocked(Slider):
        batch_locked = False

    assert [Unlocked().batch_locked, Unlocked(batch_locked=True).batch_locked] == [False, True]


def test_attributes_that_an_author_sets_again():
    env = Arena((2,))
    env.device, env.batch_size = "cpu", [2]
    assert (env.device, env.batch_size) == (torch.device("cpu"), torch.Size([2]))
    with pytest.raises(AttributeError, match="batch_size .* super"):
        env.batch_size = 32
    with pytest.raises(TypeError, match="respawn must be True, False or a list"):
        env.respawn = 5
    env.rng = np.random.default_rng()
    with pytest.raises(TypeError, match="must stay a torch.Generator"):
        env.set_seed(0)


def test_a_hook_may_be_any_callable():
    env = Arena((2,))
    env._reset = functools.partial(env._reset, start=1.0)
    assert env.reset()["agents", "observation"].eq(1).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_running_env_goes_on_alike(duplicate):
    env = me.TransformedEnv(me.SerialEnv(2, lambda: Arena(noise=1.0)), me.RewardSum())
    env.reset(seed=0)
    env.rand_step()
    assert_same(*(each.rollout(7, auto_reset=False, break_when_any_done=False) for each in (duplicate(env), env)))


def test_specs_set_before_the_base_class_is_built():
    with pytest.raises(RuntimeError, match=r"Call super\(\).__init__\(\) before setting action_spec"):
        Arena.__new__(Arena).action_spec = me.Categorical(2)
