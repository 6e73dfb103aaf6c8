"""Building, evaluating, loading and drawing leave a game's place in its dataset alone."""

import threading
from collections import deque

import gymnasium
import numpy as np
import pytest
from pettingzoo.utils.wrappers import BaseParallelWrapper

import marl_envs as me
from marl_envs_adapters import GymEnv, PettingZooEnv
from tests.adapters.games import wild
from tests.adapters.games.test_replay import through_a_file

OWN = {
    "counter": wild.Counted,
    "native": wild.Native,
    "queue": lambda: wild.Queued(deque({"entry": entry} for entry in range(99))),
    "stack": lambda: wild.Queued([{"entry": entry} for entry in range(999)]),
    "last step": wild.OnItsLastStep,
    "alternating": wild.Alternating,
    "in a checking wrapper": lambda: BaseParallelWrapper(wild.Counted()),
    "sliced": lambda: wild.Sliced(list(range(99))),
    "shuffled": wild.Shuffled,
    "inherited slot": wild.InAnInheritedSlot,
    "tensor": wild.InATensor,
    "list of those taken": lambda: wild.Tallied([]),
    "set of those taken": lambda: wild.Tallied(set()),
}
OWN |= {f"{kind}, with no copy": lambda make=make: with_a_lock(make()) for kind, make in OWN.items()}
ALL = OWN | {"class": wild.InItsClass, "module": wild.InItsModule}


def with_a_lock(game):
    game.lock = threading.Lock()
    return game


@pytest.fixture(autouse=True)
def new_datasets():
    wild.InItsClass.taken = wild.taken = 0


def raw_entries(make, episodes):
    game, found = make(), []
    for _ in range(episodes):
        game.reset()
        found.append([game.step(dict.fromkeys(game.agents, 0))[1] for _ in range(3)][-1]["agent_0"])
    wild.InItsClass.taken = wild.taken = 0
    return found


def play_on(env, steps):
    rollout = env.rollout(steps, auto_reset=False, break_when_any_done=False)
    return rollout["next", "agents", "reward"][..., 0, 0][rollout["next", "done"][..., 0]].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("before", [1, 4])
@pytest.mark.parametrize("kind", ALL)
@pytest.mark.filterwarnings("error")
def test_episodes_take_the_raw_loops_entries_across_an_evaluation(kind, before):
    expected = raw_entries(ALL[kind], 7)
    env = PettingZooEnv(ALL[kind](), seed=0)
    env.reset()
    played = play_on(env, before)
    me.evaluate(env, None, episodes=5)
    assert played + play_on(env, 21 - before) == expected


@pytest.mark.slow
@pytest.mark.parametrize("before", [1, 16])
@pytest.mark.parametrize("kind", ALL)
def test_a_new_game_goes_on_from_a_saved_place(kind, before):
    expected = raw_entries(ALL[kind], 10)
    env = PettingZooEnv(ALL[kind](), seed=0)
    env.reset()
    played, state = play_on(env, before), through_a_file(env.state_dict())
    wild.InItsClass.taken = wild.taken = 0
    other = PettingZooEnv(ALL[kind]())
    other.load_state_dict(state)
    assert played + play_on(other, 30 - before) == expected


@pytest.mark.parametrize("kind", ["list", "class", "module"])
@pytest.mark.filterwarnings("error")
def test_copies_that_share_a_dataset_play_each_entry_once(kind):
    stack = [{"entry": entry} for entry in range(99, -1, -1)]
    make = (ALL | {"list": lambda: wild.Queued(stack)})[kind]
    env = me.SerialEnv(3, lambda: PettingZooEnv(make()))
    env.reset(seed=0)
    play_on(env, 1)
    me.evaluate(env, None, episodes=6)
    assert play_on(env, 5) == [0, 3, 1, 4, 2, 5]


def test_drawing_by_replay_takes_no_entry(monkeypatch):
    import pettingzoo

    spec = pettingzoo.EnvSpec("mine/dataset-v0", lambda render_mode=None: wild.InItsClass())
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    env = PettingZooEnv("mine/dataset")
    rollout = env.rollout(9, break_when_any_done=False, callback=lambda env, _: env.render())
    assert rollout["next", "agents", "reward"][2::3, 0, 0].tolist() == [0, 1, 2]


def test_a_games_log_keeps_what_an_evaluation_wrote():
    class Logging(wild.Dataset):
        def take(self):
            self.log.append("a reset")
            return 0

    game = Logging()
    game.log = []
    me.evaluate(PettingZooEnv(game), None, episodes=3)
    assert len(game.log) >= 3


def test_a_dataset_of_one_entry_is_enough_to_build():
    assert PettingZooEnv(wild.Iterated(iter([7]))).rollout(3)["next", "agents", "reward"][2, 0] == 7


def test_a_file_of_entries_is_read_from_its_first_line(tmp_path):
    (tmp_path / "entries").write_text("\n".join(map(str, range(20))))
    with open(tmp_path / "entries") as lines:
        env = PettingZooEnv(wild.Iterated(lines))
        env.reset()
        assert play_on(env, 9) == [0, 1, 2]


def test_a_set_that_resets_use_up_refuses_an_evaluation_in_mid_run():
    class Unordered(wild.Iterated):
        def take(self):
            return self.entries.pop()

    env = PettingZooEnv(game := Unordered(set(range(9))))
    assert game.entries == set(range(9))
    env.reset()
    with pytest.raises(ValueError, match="takes entries out of `entries`"):
        me.evaluate(env, None, episodes=2)
    assert len(game.entries) == 8
    assert play_on(env, 3)[0] not in game.entries
    assert len(me.evaluate(PettingZooEnv(Unordered(set(range(9)))), None, episodes=2)) == 2


def test_a_wrappers_statistics_start_untouched_and_resume():
    def make():
        return gymnasium.wrappers.NormalizeReward(
            gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1", max_episode_steps=4))
        )

    env, other = GymEnv(game := make(), seed=0), GymEnv(make())
    assert game.env.obs_rms.count == make().env.obs_rms.count
    first = env.rollout(10, break_when_any_done=False)["observation"][0]
    assert np.array_equal(first, make().reset(seed=0)[0])
    other.load_state_dict(through_a_file(env.state_dict()))
    rests = [each.rollout(9, auto_reset=False, break_when_any_done=False) for each in (env, other)]
    assert (rests[0] == rests[1]).all()
