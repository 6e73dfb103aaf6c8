import io
import itertools
import os
from functools import partial

import numpy as np
import pytest
import torch
from supersuit import sticky_actions_v0

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from marl_envs_adapters._games import env as game_env
from marl_envs_adapters._games import replay
from tests.adapters.pettingzoo.oracle import raw_game
from tests.games import ScriptedGame, ScriptedTurns


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


def eventful():
    script = {"deaths": {"agent_1": 1}, "returns": {"agent_1": 4}, "joins": {"agent_2": 2}}
    return ScriptedGame(5, 3, noise=True, state=True, masks="info", info=lambda agent, steps: {"n": steps}, **script)


def advance(env, steps):
    td = env.reset()
    for _ in range(steps):
        _, td = env.step_and_maybe_reset(env.rand_action(td))
    return td


def go_on(env, td):
    return env.rollout(12, auto_reset=False, tensordict=td.clone(), break_when_any_done=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: PettingZooEnv(eventful()),
        lambda: PettingZooEnv(ScriptedGame(9, noise=True), frame_skip=2),
        lambda: PettingZooEnv(ScriptedTurns(5, 3, deaths={"player_1": 2}, masks=True)),
        lambda: me.SerialEnv(2, lambda: PettingZooEnv(eventful())),
    ],
)
@pytest.mark.parametrize("steps", [0, 1, 3, 4, 5, 7])
def test_a_run_goes_on_bit_for_bit_through_later_episodes(make, steps):
    env, other = make(), make()
    td = advance(env, steps)
    advance(other, 2)
    other.load_state_dict(through_a_file(env.state_dict()))
    assert (go_on(env, td) == go_on(other, td)).all()


@pytest.mark.parametrize("steps", [0, 99])
def test_saved_before_the_first_reset_or_between_episodes(steps):
    env, other = PettingZooEnv(eventful()), PettingZooEnv(eventful())
    if steps:
        env.rollout(steps)
    other.rollout(2)
    other.load_state_dict(through_a_file(env.state_dict()))
    with pytest.raises(RuntimeError, match="is done" if steps else "never reset"):
        other.rand_step()
    assert (env.rollout(12, break_when_any_done=False) == other.rollout(12, break_when_any_done=False)).all()


def test_only_the_open_episode_is_kept_and_replayed():
    env, game = PettingZooEnv(ScriptedGame()), ScriptedGame()
    advance(env, 43)
    PettingZooEnv(game).load_state_dict(env.state_dict())
    assert game.received == env.received
    assert len(game.received) == 3


def test_reset_options_are_replayed_as_they_were_given():
    env, game = PettingZooEnv(ScriptedGame()), ScriptedGame()
    start = np.float32([1, 2])
    env.reset(start=start, rest=({"level": np.int8(3)}, [None, "x"]))
    start[0] = 9
    PettingZooEnv(game).load_state_dict(through_a_file(env.state_dict()))
    assert repr(game.options) == repr({"start": np.float32([1, 2]), "rest": ({"level": np.int8(3)}, [None, "x"])})
    env.reset(hook=print)
    with pytest.raises(RuntimeError, match="reset options: a builtin"):
        env.state_dict()


@pytest.mark.parametrize(
    ("given", "received"), [({"a": 1}, {"a": 1}), (None, None), (1, {"options": 1}), ({"options": 1}, {"options": 1})]
)
def test_options_are_unwrapped_only_if_they_are_a_dict(given, received):
    env = PettingZooEnv(ScriptedGame())
    env.reset(options=given)
    assert env.options == received


@pytest.mark.parametrize(
    "runner", [me.SerialEnv, pytest.param(partial(me.ParallelEnv, num_workers=1), marks=pytest.mark.slow)]
)
def test_attributes_set_in_mid_episode_are_replayed_at_their_steps(runner):
    with runner(2, lambda: PettingZooEnv(Hoarding(9))) as env, runner(2, lambda: PettingZooEnv(Hoarding(9))) as other:
        env.set_attr("reward", 2.0)
        env.reset()
        for reward in (4.0, 8.0):
            env.rand_step()
            env.set_attr("reward", reward)
        me.evaluate(env, None, episodes=2)
        other.load_state_dict(through_a_file(env.state_dict()))
        for each in (env, other):
            assert each.rand_step()["next", "agents", "observation"].unique().tolist() == [3 + 2 + 4 + 8]


def test_a_twin_draws_with_the_attributes_that_were_set(monkeypatch):
    import pettingzoo

    monkeypatch.setitem(pettingzoo.parallel_registry, "mine/hoard-v0", pettingzoo.EnvSpec("mine/hoard-v0", Hoarding))
    env = me.make("pettingzoo:mine/hoard", num_envs=1)
    env.set_attr("reward", 2.0)
    env.reset()
    for reward, hoard in ((4.0, 3), (8.0, 8), (1.0, 17)):
        env.rand_step()
        env.set_attr("reward", reward)
        assert env.render(0).max() == hoard


class Hoarding(ScriptedGame):
    """Its observation also sums its rewards."""

    def reset(self, seed=None, options=None):
        self.start = 0
        return super().reset(seed, options)

    def step(self, actions):
        self.start += self.reward
        return super().step(actions)


class Unseeded(ScriptedGame):
    def reset(self, seed=None, options=None):
        return super().reset(int.from_bytes(os.urandom(4)))


class Lengthening(ScriptedGame):
    """Keeps its count of resets in a tuple, which is not carried over."""

    tally = ()

    def reset(self, seed=None, options=None):
        self.tally += (None,)
        result, self.length = super().reset(seed), 0
        return result

    def step(self, actions):
        self.length = len(self.tally)
        return super().step(actions)


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize(
    ("make", "reason"),
    [(lambda: Unseeded(noise=True), "another 'agents/observation'"), (lambda: Lengthening(0), "ended early")],
)
def test_a_game_that_does_not_replay_is_refused_with_the_reason(make, reason, running):
    env, other = PettingZooEnv(make()), PettingZooEnv(make())
    advance(env, 75)
    if running:
        other.reset()
    with pytest.raises(RuntimeError, match=f"does not replay.*{reason}"):
        other.load_state_dict(env.state_dict())
    assert len(other.rollout(1)) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: PettingZooEnv("mpe/simple", max_cycles=9), lambda: PettingZooEnv("mpe/simple")),
        (lambda: PettingZooEnv("mpe/simple", frame_skip=2), lambda: PettingZooEnv("mpe/simple")),
        (lambda: PettingZooEnv(ScriptedGame(8)), lambda: PettingZooEnv(ScriptedGame(9))),
    ],
)
def test_state_from_other_options_is_refused_before_anything_changes(first, second):
    env, other = first(), second()
    env.rollout(1)
    td = advance(other, 2)
    kept = second()
    kept.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="something different"):
        other.load_state_dict(env.state_dict())
    assert (go_on(other, td) == go_on(kept, td)).all()


def test_the_record_of_an_endless_episode_stops_growing(monkeypatch):
    for module in (game_env, replay):
        monkeypatch.setattr(module, "RECORD_LIMIT", 160)
    env = PettingZooEnv(ScriptedGame(999))
    env.rollout(50)
    assert len(env._episode.actions) == 160
    with pytest.raises(RuntimeError, match="StepCounter"):
        env.state_dict()


def test_a_game_made_by_name_is_drawn_as_if_built_to_draw():
    env, raw = PettingZooEnv("mpe/simple_spread", seed=4), raw_game("mpe/simple_spread", render_mode="rgb_array")
    env.reset()
    raw.reset(seed=4)
    for steps in (0, 3, 1):
        for _ in range(steps):
            raw.step(dict(zip(raw.agents, env.rand_step()["agents", "action"].tolist(), strict=True)))
        assert np.array_equal(env.render(), raw.render())
    env.reset(seed=5)
    raw.reset(seed=5)
    assert np.array_equal(env.render(), raw.render())
    assert env.unwrapped.render_mode is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["classic/chess", "classic/hanabi", "classic/rps", "sisl/multiwalker", "sisl/pursuit", "magent2/battle"]
)
@pytest.mark.filterwarnings("ignore:Info of classic/chess")
def test_drawing_needs_no_render_mode_and_changes_no_data(name):
    def draw(env, _):
        frames.append(env.render())

    frames = []
    with PettingZooEnv(name, seed=0) as env:
        watched = env.rollout(2, callback=draw)
        env.set_seed(0)
        assert (watched == env.rollout(2)).all()
    assert all(frame.dtype == np.uint8 and frame.shape[2] == 3 for frame in frames)
    assert all((first != second).any() for first, second in itertools.pairwise(frames))


def test_closing_one_game_does_not_stop_another_from_drawing():
    env = PettingZooEnv("mpe/simple_reference", seed=0)
    env.rollout(2)
    frame = env.render()
    PettingZooEnv("mpe/simple").close()
    assert np.array_equal(env.render(), frame)


def test_closing_a_wrapped_game_does_not_stop_another_from_drawing():
    env = PettingZooEnv("mpe/simple_reference", seed=0)
    env.reset()
    frame = env.render()
    PettingZooEnv(sticky_actions_v0(raw_game("mpe/simple"), 0.5)).close()
    assert np.array_equal(env.render(), frame)


def test_a_built_game_draws_itself_or_says_what_to_pass():
    env, blind = PettingZooEnv(ScriptedGame(render_mode="rgb_array")), PettingZooEnv(ScriptedGame())
    with pytest.raises(RuntimeError, match="reset"):
        env.render()
    env.rollout(3)
    assert np.array_equal(env.render(), np.full((8, 12, 3), 3))
    blind.reset()
    with pytest.raises(RuntimeError, match='render_mode="rgb_array"'):
        blind.render()


def test_a_game_that_was_changed_by_hand_is_not_drawn_wrongly():
    env = PettingZooEnv("mpe/simple", seed=0)
    env.reset()
    env.world.agents[0].state.p_pos += 0.5
    env.rand_step()
    with pytest.raises(RuntimeError, match='Pass render_mode="rgb_array"'):
        env.render()
