import io
import math

import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from marl_envs.learn import EpisodeStats, episodes, split_episodes
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame
from tests.scripted import Arena, assert_same

pytestmark = pytest.mark.filterwarnings("error:EpisodeStats")


def frames(text, ids=None):
    """One env's frames, a letter each: S starts an episode, E ends it, L is lost. Two agents earn 1 and 2 a step."""

    def flag(letters):
        return torch.tensor([[letter in letters] for letter in text])

    reward = torch.tensor([[1.0], [2.0]]).repeat(len(text), 1, 1)
    agents = TensorDict({"reward": reward}, batch_size=[len(text), 2])
    after = {"done": flag("EL"), "terminated": flag("E"), "lost": flag("L"), "agents": agents}
    batch = TensorDict({"is_init": flag("S"), "next": after}, batch_size=[len(text)])
    return batch if ids is None else batch.set(("collector", "traj_ids"), torch.tensor(ids))


def lengths(stats, *batches):
    return [stats.update(batch)["length"].tolist() for batch in batches]


def by_hand(batch):
    """Return the length and the agents' returns of each whole episode in `[envs, T]`, by time and then by env."""
    open_rows, found = [[] for _ in batch], []
    for step in batch["next"].unbind(1):
        for rows, reward, done in zip(open_rows, step["agents", "reward"], step["done"], strict=True):
            rows.append(reward)
            if done:
                found.append((len(rows), torch.stack(rows).sum(0)))
                rows.clear()
    return [length for length, _ in found], torch.stack([paid for _, paid in found])


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 4, 20])
@pytest.mark.parametrize("game", ["classic/tictactoe", "respawn", "stay dead"])
def test_each_episode_is_counted_once_across_batch_edges_and_checkpoints(game, steps):
    if "/" in game:
        env = me.make(f"pettingzoo:{game}", num_envs=3)
    else:
        env = Arena([3], limit=[3, 5, 7], respawn=game == "respawn")
    batches = list(me.Collector(env, frames_per_batch=3 * steps, total_frames=60, seed=0))
    stats, results = EpisodeStats(), []
    for batch in batches:
        results.append(stats.update(batch))
        torch.save(stats.state_dict(), file := io.BytesIO())
        stats = EpisodeStats()
        stats.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    ended, (length, paid) = torch.cat(results), by_hand(torch.cat(batches, 1))
    assert ended["length"].tolist() == length and stats.count == len(length)
    assert torch.equal(ended["agents", "return"], paid)
    assert ended["agents"].shape == ended["final", "agents"].shape == (len(length), 2)
    assert ended["final", "done"].all()
    assert_same(stats.recent, ended)


def test_the_returns_are_those_of_evaluate():
    env = me.TransformedEnv(Arena([2], limit=4), me.RewardSum())
    scores = me.evaluate(env, lambda td: td.update(env.action_spec.zero()), episodes=2)
    ended = EpisodeStats().update(env.rollout(9, lambda td: td.update(env.action_spec.zero())))
    assert_same(ended.exclude("final"), scores.exclude("final"))


@pytest.mark.slow
@pytest.mark.parametrize("collector", [me.MultiSyncCollector, me.MultiAsyncCollector])
def test_workers_episodes_are_kept_apart(collector):
    factories = [lambda: Arena([2], limit=[5, 7]), lambda: Arena([2], limit=[11, 13])]
    stats, ends = EpisodeStats(), 0
    with collector(factories, frames_per_batch=8, total_frames=400, start_method="fork") as batches:
        for batch in batches:
            ended = stats.update(batch)
            ends += int(batch["next", "done"].sum())
            assert set(ended["length"].tolist()) <= {5, 7, 11, 13}
    assert stats.count == ends > 10


def test_batches_of_different_workers_may_come_in_any_order():
    batches = frames("S.", [0, 0]), frames("S.", [1, 1]), frames("..", [1, 1]), frames("ES", [0, 2]), frames("E", [1])
    assert lengths(EpisodeStats(), *batches) == [[], [], [], [3], [5]]


def test_a_collectors_reset_drops_the_open_episodes():
    collector, stats = me.Collector(Arena([2], limit=5), frames_per_batch=6), EpisodeStats()
    stats.update(next(collector))
    collector.reset()
    assert lengths(stats, next(collector), next(collector)) == [[], [5, 5]]


def test_dropped_episodes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(episodes, "_MOST_OPEN", 16)
    stats = EpisodeStats()
    lengths(stats, *(frames("S", [number]) for number in range(20)))
    assert len(stats.state_dict()["open"]["length",]) == 16
    assert lengths(stats, frames("E", [19])) == [[2]]


def test_a_reused_id_starts_from_zero():
    assert lengths(EpisodeStats(), frames("S.", [0, 0]), frames("S", [0]), frames("E", [0])) == [[], [], [2]]


def test_rollouts_go_on_in_the_same_row():
    assert lengths(EpisodeStats(), frames("S."), frames(".ES"), frames("E"), frames("S.SE")) == [[], [4], [2], [2]]


def test_padding_is_not_counted():
    padded = split_episodes(frames("S..ESE", [0, 0, 0, 0, 1, 1]))
    padded["next", "agents", "reward"][1, 2:] = math.nan
    padded["next", "done"][1, 2:] = True
    ended = EpisodeStats().update(padded)
    assert ended["length"].tolist() == [2, 4]
    assert ended["agents", "return"].flatten().tolist() == [2, 4, 4, 8]


def test_an_episode_that_was_lost_with_its_worker_is_left_out_but_a_lost_game_is_not():
    batch = frames("S.LSE")
    assert lengths(EpisodeStats(), batch) == [[2]]
    batch["next", "terminated"] = batch["next", "done"]
    assert lengths(EpisodeStats(), batch) == [[3, 2]]


def test_an_episode_whose_beginning_was_not_seen_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="beginning") as caught:
        assert lengths(EpisodeStats(), frames("."), frames(".ES.E")) == [[], [3]]
    assert caught[0].filename == __file__


def test_team_vector_late_and_other_rewards():
    batch = frames("S.E")
    dead = torch.tensor([[False, False], [False, True], [False, True]]).unsqueeze(-1)
    for group in ("agents", "unpaid"):
        batch[group] = TensorDict({"done": dead}, batch_size=[3, 2])
    batch["next", "unpaid"] = batch["unpaid"].clone()
    batch["next", "reward"] = torch.tensor([1.0, 10.0]).repeat(3, 1)
    batch["next", "agents", "cost"] = batch["next", "agents", "state_value"] = torch.ones(3, 2, 1)
    ended = EpisodeStats().update(batch)[0].exclude("final", "length")
    assert {key: value.tolist() for key, value in ended.items(True, True)} == {
        "return": [3, 30],
        ("agents", "return"): [[3], [6]],
        ("agents", "cost_return"): [[3], [3]],
        ("unpaid", "return"): [[3, 30], [1, 10]],
    }


def test_a_nan_stays_in_its_episode():
    batch = frames("SESE")
    batch["next", "agents", "reward"][0] = math.nan
    assert EpisodeStats().update(batch)["agents", "return"][1].tolist() == [[2], [4]]


def test_recent_holds_a_window_and_infos_that_appear_late():
    stats, late = EpisodeStats(window=2), frames("S.E")
    assert stats.recent.shape == (0,)
    lengths(stats, frames("SESESE"), frames("S"))
    assert stats.recent["length"].tolist() == [2, 2, 2]
    late["next", "agents", "info", "won"] = torch.tensor([[0, 0], [0, 0], [1, 7]])
    stats.update(late)["length"].zero_()
    assert stats.recent["length"].tolist() == [2, 3]
    assert stats.recent["final", "agents", "info", "won"].tolist() == [[0, 0], [1, 7]]


def test_bad_input_is_refused():
    with pytest.raises(KeyError, match="is_init"):
        EpisodeStats().update(frames("SE").exclude("is_init"))
    with pytest.raises(ValueError, match="time last"):
        EpisodeStats().update(frames("SE")[0])
    with pytest.raises(ValueError, match="window"):
        EpisodeStats(0)
    with pytest.raises(ValueError, match="not the state of an EpisodeStats"):
        EpisodeStats().load_state_dict({"frames": 3})


@pytest.mark.parametrize("steps", [1, 2, 5, 7])
def test_an_agent_that_left_early_keeps_the_info_that_it_left_with(steps):
    def build():
        game = ScriptedGame(5, 3, deaths={"agent_0": 1, "agent_1": 3}, info=lambda _, step: {"gold": 10.0 + step})
        return PettingZooEnv(game)

    stats, gold = EpisodeStats(), ("final", "agents", "info", "gold")
    for batch in me.Collector(me.SerialEnv(2, build), frames_per_batch=2 * steps, total_frames=20):
        stats.update(batch)
    assert stats.recent[gold].tolist() == [[11, 13, 15]] * 4
    assert me.evaluate(me.SerialEnv(2, build), None, 3)[gold].tolist() == [[11, 13, 15]] * 3


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_a_scalar_info_may_be_unsigned(dtype):
    with me.make("pettingzoo:mpe/simple_spread", num_envs=2, max_cycles=3) as env:
        batch = env.rollout(3)
    batch["next", "info", "score"] = torch.arange(6).view(2, 3).to(dtype)
    scores = EpisodeStats().update(batch)["final", "info", "score"]
    assert (scores.dtype, scores.tolist()) == (dtype, [2, 5])
