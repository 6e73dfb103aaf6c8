"""Transforms as a user would write them."""

import numpy as np
import pytest
import torch

import marl_envs as me
from tests.scripted import Arena, assert_same
from tests.transforms.subjects import OBSERVATION, REWARD, SCOUTS, Solo, Teams, game, of_agent, play


class Bonus(me.Transform):
    def __init__(self, amount, when="step"):
        self.amount, self.when = amount, when

    def on_step(self, td):
        for key in self.reward_keys:
            td[key] += self.amount * (1 if self.when == "step" else td[*key[:-1], "done"])


class Age(me.Transform):
    """Keeps one buffer, which it changes in place and hands out."""

    def setup(self, specs):
        spec = me.Unbounded((*specs.levels["agents",], 1))
        specs.observation_spec["agents", "age"], self.age = spec, spec.zero()

    def restart(self, masks):
        self.age[masks["agents",]] = 0

    def on_step(self, td):
        self.age += 1

    def on_observation(self, td):
        td["agents", "age"] = self.age


class Retire(me.Transform):
    """Ends each agent as its observation passes its own limit."""

    def __init__(self, limits, flag="terminated"):
        self.limits, self.flag = torch.tensor(limits)[:, None], flag

    def setup(self, specs):
        if self.flag not in specs.done_spec["agents"]:
            specs.done_spec["agents", self.flag] = me.Binary(specs.done_spec["agents", "done"].shape)

    def on_step(self, td):
        td["agents", self.flag] |= td[OBSERVATION] == self.limits


def hooked(hook, function):
    return type("Mine", (me.Transform,), {hook: lambda self, td, *masks: function(td)})()


def test_the_keys_come_from_the_groups_as_they_reach_the_transform():
    me.TransformedEnv(Teams(), me.AgentId(), mine := me.Transform())
    assert [key[-1] for key in mine.observation_keys] == ["position", "mode", "agent_id", "observation", "observation"]
    assert (mine.reward_keys[0], mine.action_keys[0]) == ((*SCOUTS, "reward"), (*SCOUTS, "action"))


def test_a_buffer_that_is_handed_out_and_changed_in_place_is_stored_right():
    data = next(me.Collector(me.TransformedEnv(Arena([2], limit=[3, 4]), Age()), frames_per_batch=12))
    for side in (data, data["next"]):
        assert torch.equal(side["agents", "age"], side[OBSERVATION])


def test_writing_in_place_changes_neither_the_stored_action_nor_the_env():
    env = me.TransformedEnv(Solo(torch.ones(3, 1)), hooked("on_action", lambda td: td.apply_(torch.zeros_like)))
    step = env.step(env.reset().set("action", torch.ones(2)))
    assert (env.received, step["action"].tolist(), step["observation"].tolist()) == ([[0, 0]], [1, 1], [1])


def test_a_hook_may_return_a_new_tensordict():
    double = hooked("on_observation", lambda td: td.clone().set(OBSERVATION, 2 * td[OBSERVATION]))
    assert of_agent(play(Arena(), 4, double)[OBSERVATION], 1) == [0, 2, 4, 6]


def test_the_dead_are_not_paid_even_in_the_eyes_of_a_later_transform():
    data = play(Arena(respawn=False), 4, Bonus(10), me.RewardSum())["next", "agents"]
    assert of_agent(data["reward"], 0) == [11, 11, 0, 0]
    assert of_agent(data["episode_reward"], 0) == [11, 22, 22, 22]


def test_a_later_transform_sees_an_end_after_it_has_travelled():
    data = play(Arena(lives=[9], limit=9), 3, me.StepCounter(2), Bonus(10, when="done"))
    assert of_agent(data["next", *REWARD], 0) == [1, 11, 1]


@pytest.mark.parametrize("flag", ["terminated", "done", "retired"])
def test_an_agent_that_a_transform_ends_stays_dead(flag):
    env = me.TransformedEnv(game(9), Retire([1, 3], flag), me.RewardSum())
    data = env.rollout(9)
    assert data["agents", "mask"].tolist() == [[True, True], [False, True], [False, True]]
    assert of_agent(data["next", "agents", "terminated"], 0) == [True, True, True]
    assert of_agent(data["next", "agents", "episode_reward"], 0) == [1, 2, 3]
    assert data["next", "terminated"].flatten().tolist() == [False, False, True]
    assert not env.reset()["agents", "done"].any()


@pytest.mark.parametrize(
    "build",
    [
        lambda: me.TransformedEnv(me.SerialEnv(2, lambda: game(3)), Retire([1, 9]), Bonus(10)),
        lambda: me.TransformedEnv(me.SerialEnv(2, lambda: me.TransformedEnv(game(3), Retire([1, 9]))), Bonus(10)),
        lambda: me.TransformedEnv(Arena((2,), lives=[9, 9], limit=3, respawn=False), Retire([1, 9]), Bonus(10)),
    ],
)
def test_what_the_game_pays_an_agent_that_a_transform_has_ended_is_kept(build):
    batch = next(me.Collector(build(), frames_per_batch=6))
    assert batch["agents", "mask"][..., 0].tolist() == [[True, False, False]] * 2
    assert batch["next", *REWARD][..., 0, 0].tolist() == [[11, 11, 11]] * 2
    assert me.evaluate(build(), episodes=1)["agents", "return"].flatten().tolist() == [33, 33]


def test_its_end_and_the_games_together_end_the_episode_and_survive_another_envs_reset():
    envs = me.SerialEnv(2, [lambda: game(2), lambda: game(9, deaths={"agent_1": 4})])
    data = play(envs, 5, Retire([1, 99]))[1]
    assert data["agents", "mask"][:, 0].tolist() == [True, False, False, False, True]
    assert data["next", "terminated"].flatten().tolist() == [False, False, False, True, False]


def test_an_agent_that_a_transform_ends_respawns_where_agents_do():
    assert of_agent(play(Arena(lives=[9, 9], limit=9), 5, Retire([2, 9]))[OBSERVATION], 0) == [0, 1, 0, 1, 0]


def test_present_and_fresh_tell_a_hook_who_is_there_and_what_is_new():
    class Watch(me.Transform):
        seen = ()

        def on_observation(self, td):
            self.seen += ([self.present(OBSERVATION).flatten().tolist(), self.fresh("agents").flatten().tolist()],)

    play(Arena(limit=9), 3, respawning := Watch())
    assert respawning.seen[3] == [[True, True], [True, False]]
    play(Arena(respawn=False), 3, dying := Watch())
    assert dying.seen[2:] == ([[True, True]] * 2, [[False, True]] * 2)


def test_its_draws_follow_the_seed_and_its_attributes_are_saved():
    class Drift(me.Transform):
        def on_observation(self, td):
            self.offset = getattr(self, "offset", 0) + torch.rand((), generator=self.rng)
            td[OBSERVATION] += self.offset

    assert_same(play(Arena(), 3, Drift()), play(Arena(), 3, Drift()))
    first, second = (me.TransformedEnv(Arena(), Drift(), Age()) for _ in range(2))
    blank = first.state_dict()
    first.rollout(3)
    second.load_state_dict(first.state_dict())
    assert_same(first.rand_step(), second.rand_step())
    first.load_state_dict(blank)
    assert not hasattr(first.transforms[0], "offset")


def test_state_that_cannot_be_saved_is_named():
    env = me.TransformedEnv(Arena(), mine := me.Transform())
    mine.history = np.zeros(3)
    with pytest.raises(NotImplementedError, match="give it state_dict.*history"):
        env.state_dict()


def test_the_repr_has_the_settings_and_no_addresses():
    assert repr(Bonus(np.tanh, when={"b", "a"})) == "Bonus(amount=<tanh>, when={'a', 'b'})"
    assert repr(Retire([1, 2])) == "Retire(limits=[[1], [2]], flag='terminated')"
    assert repr(me.TransformedEnv(Arena(), me.FrameStack(4, "agents"), me.RewardSum())) == (
        "TransformedEnv(Arena(batch_size=[], device=cpu), "
        "FrameStack(size=4, keys=['agents'], concat=False), RewardSum())"
    )


def test_a_subclass_of_a_built_in_transform_gets_a_tensordict():
    class Logged(me.ObservationNorm):
        def on_observation(self, td):
            super().on_observation(td)
            self.batch = td["agents"].batch_size

    assert_same(play(Arena([3]), 5, mine := Logged()), play(Arena([3]), 5, me.ObservationNorm()))
    assert mine.batch == (3, 2)


@pytest.mark.parametrize(
    ("hook", "function", "error", "text"),
    [
        ("on_step", lambda td: td.set("extra", torch.ones(1)), KeyError, "Mine returned 'extra', which no spec"),
        ("on_step", lambda td: td.exclude(REWARD), KeyError, "Mine did not return.*reward"),
        ("on_observation", lambda td: td.set(OBSERVATION, torch.ones(2, 5)), ValueError, "Mine's.*shape"),
        ("on_observation", lambda td: td[OBSERVATION] * 2, TypeError, "must edit its TensorDict or return one"),
        ("on_reset", lambda td: td.set("truncated", torch.tensor([True])), RuntimeError, "Mine set 'truncated'"),
        ("on_action", lambda td: td.set(("agents", "action"), torch.tensor([0, 7])), ValueError, "out of range"),
    ],
)
def test_a_faulty_hook_is_named(hook, function, error, text):
    with pytest.raises(error, match=text):
        play(Arena(), 1, hooked(hook, function), me.StepCounter())


def test_a_transform_serves_one_env():
    me.TransformedEnv(Arena(), used := me.RewardSum())
    with pytest.raises(ValueError, match="already serves"):
        me.TransformedEnv(Arena(), used)
    with pytest.raises(TypeError, match="Transform instances"):
        me.TransformedEnv(Arena(), me.RewardSum)
    with pytest.raises(RuntimeError, match="serves no env yet"):
        me.ObservationNorm().statistics()


def test_a_transform_goes_on_sharing_objects_with_its_user_after_an_evaluation():
    class Shaped(me.Transform):
        def __init__(self, weight, settings, log):
            self.weight, self.settings, self.log = weight, settings, log

        def on_step(self, td):
            self.log.append(1)
            td[REWARD] = torch.ones_like(td[REWARD]) * self.weight + self.settings["bonus"]

    weight, settings, log = torch.ones(()), {"bonus": 0}, []
    env = me.TransformedEnv(Arena(), Shaped(weight, settings, log))
    me.evaluate(env, episodes=1)
    weight.fill_(3)
    settings["bonus"] = 4
    assert env.rollout(1)["next", *REWARD].unique().tolist() == [7]
    assert log == [1]


def test_loading_refills_a_parameter_and_parts_attributes_that_began_as_one():
    class Holder(me.Transform):
        def __init__(self, gain):
            self.weight = torch.nn.Parameter(torch.tensor(gain))
            self.first = self.second = []

    saved, loaded = Holder(2.0), Holder(1.0)
    saved.first, saved.second, parameter = [1], [2], loaded.weight
    me.TransformedEnv(Arena(), loaded).load_state_dict(me.TransformedEnv(Arena(), saved).state_dict())
    assert loaded.weight is parameter
    assert (parameter.item(), loaded.first, loaded.second) == (2, [1], [2])


def test_an_attribute_of_the_env_inside_cannot_be_hidden_by_a_write():
    env = me.TransformedEnv(me.TransformedEnv(Arena(), me.RewardSum()), me.StepCounter())
    with pytest.raises(AttributeError, match=r"'limit' belongs to the env inside.*env\.base_env"):
        env.limit = 2
    env.note = "mine"
    assert env.note == "mine"


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("on_restart", "restart"),
        ("on_setup", "setup"),
        ("on_actions", "on_action"),
        ("on_observations", "on_observation"),
        ("on_steps", "on_step"),
        ("on_rest", "on_reset"),
    ],
)
def test_a_misspelt_hook_is_refused_unless_the_hook_is_there_too(name, hook):
    with pytest.raises(TypeError, match=f"Slip.{name} is not a hook. Did you mean {hook}?"):
        type("Slip", (me.Transform,), {name: lambda *_: None})
    assert hasattr(type("Helped", (me.Transform,), dict.fromkeys((name, hook), lambda *_: None)), name)


@pytest.mark.parametrize("name", ["on_update", "on_goal", "on_level_up", "step", "reset"])
def test_other_methods_are_the_users_own(name):
    assert hasattr(type("Own", (me.Transform,), {name: lambda *_: None}), name)
