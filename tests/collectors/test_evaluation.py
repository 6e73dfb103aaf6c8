import random

import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.collectors.subjects import Hookless, Unreliable, arena, dreamer, global_draws, spread
from tests.games import ScriptedGame
from tests.scripted import Arena, RowArena, assert_same
from tests.transforms.subjects import still


@pytest.mark.parametrize(("episodes", "lengths"), [(10, [2, 20] * 5), (3, [2, 20, 2]), (1, [2])])
def test_short_episodes_are_not_favoured(episodes, lengths):
    scores = me.evaluate(Arena((2,), lives=(99, 99), limit=[2, 20]), None, episodes=episodes)
    assert scores.batch_size == (episodes,) and scores["agents"].batch_size == (episodes, 2)
    assert scores["length"].tolist() == lengths
    assert scores["agents", "return"].tolist() == [[[length]] * 2 for length in lengths]


@pytest.mark.parametrize("batch_size", [(), (1,), (2, 3)])
@pytest.mark.parametrize(("respawn", "returns"), [(True, [5, 5]), (False, [2, 5])])
def test_a_return_covers_the_roots_episode(batch_size, respawn, returns):
    scores = me.evaluate(Arena(batch_size, limit=5, respawn=respawn), None, episodes=7)
    assert scores["agents", "return"].squeeze(-1).tolist() == [returns] * 7
    assert scores["length"].tolist() == [5] * 7


def test_a_reward_that_comes_while_an_agent_waits_counts():
    def first_free_cell(td):
        return td.set(("agents", "action"), td["agents", "action_mask"].int().argmax(-1))

    scores = me.evaluate("pettingzoo:classic/tictactoe", first_free_cell, episodes=2)
    assert scores["length"].tolist() == [7, 7]
    assert scores["agents", "return"].squeeze(-1).tolist() == [[1, -1]] * 2


def test_a_group_with_no_reward_shares_the_roots_while_it_lives():
    class Shared(Arena):
        def __init__(self):
            super().__init__((2,), limit=5, respawn=False)
            self.reward_spec = me.Composite({"reward": me.Unbounded((2, 1)), "cost": me.Unbounded((2, 1))}, shape=(2,))

        def _step(self, tensordict):
            paid = TensorDict(reward=torch.full((2, 1), 3.0), cost=torch.ones(2, 1), batch_size=[2])
            return super()._step(tensordict).exclude(("agents", "reward")).update(paid)

    scores = me.evaluate(Shared(), None, episodes=1)
    assert (scores["return"].tolist(), scores["cost_return"].tolist()) == ([[15]], [[5]])
    assert scores["agents", "return"].tolist() == [[[6], [15]]]


def test_a_seed_gives_the_raw_games_episode():
    from mpe2.simple_spread.simple_spread import parallel_env

    game, totals = parallel_env(), 0
    game.reset(seed=5)
    while game.agents:
        totals += torch.tensor(list(game.step(dict.fromkeys(game.agents, 1))[1].values()))
    scores = me.evaluate(
        "pettingzoo:mpe/simple_spread", lambda td: td.set(("agents", "action"), torch.ones(3).long()), 1, seed=5
    )
    torch.testing.assert_close(scores["agents", "return"].flatten(), totals.float())


def test_a_seed_repeats_and_nothing_else_moves():
    env, policy, before = spread(), dreamer(inputs=18, actions=5), global_draws()
    first = me.evaluate(env, policy, 3, seed=1)
    assert global_draws() == before and policy.calls == 0
    torch.rand(1)
    assert_same(first, me.evaluate(env, policy, 3, seed=1))
    assert_same(first, me.evaluate(spread, policy, 3, seed=1))
    assert (first["agents", "return"] != me.evaluate(env, policy, 3, seed=2)["agents", "return"]).all()


def test_unseeded_calls_play_new_episodes_that_follow_from_the_envs_seed():
    runs = [
        [me.evaluate(env, None, 2)["agents", "return"] for _ in range(3)] for env in (spread(seed=0), spread(seed=0))
    ]
    assert torch.stack(runs[0]).equal(torch.stack(runs[1]))
    assert len({scores.sum().item() for scores in runs[0]}) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "factory",
    [arena, lambda: me.SerialEnv(2, lambda: RowArena(noise=0.5)), lambda: me.make("vmas:navigation", 2, max_steps=5)],
)
@pytest.mark.parametrize("which", ["itself", "its base", "a wrapper"])
def test_the_training_env_is_left_alone_even_when_it_is_the_one_evaluated(factory, which):
    envs = [me.TransformedEnv(factory(), me.RewardSum()) for _ in range(2)]
    collector, twin = (me.Collector(env, frames_per_batch=6, seed=0) for env in envs)
    for _ in range(3):
        evaluated = {"itself": envs[0], "its base": envs[0].base_env}.get(which)
        me.evaluate(evaluated or me.TransformedEnv(envs[0], me.StepCounter(3)), None, 2, seed=1)
        assert_same(next(collector), next(twin))


def test_the_env_is_put_back_after_an_error_too():
    collector, twin = (me.Collector(spread, frames_per_batch=6, seed=0) for _ in range(2))
    next(collector), next(twin)
    with pytest.raises(RuntimeError, match="max_steps=2"):
        me.evaluate(collector.env, None, 2, max_steps=2)
    assert_same(next(collector), next(twin))


def test_an_env_that_cannot_be_saved_is_refused_only_while_a_collector_plays_in_it():
    env = Hookless((2,))
    env.rollout(1)
    assert me.evaluate(env, None, 2)["length"].tolist() == [4, 4]
    with pytest.raises(RuntimeError, match=r"Call reset\(\) first"):
        env.rand_step()
    with me.Collector(env, frames_per_batch=2) as collector:
        next(collector)
        with pytest.raises(RuntimeError, match="A collector has open episodes.*second env"):
            me.evaluate(env, None, 2)
        assert next(collector)["agents", "observation"].flatten().tolist() == [1] * 4
    assert len(me.evaluate(env, None, 2)) == 2


def test_a_shared_evaluation_seed_does_not_become_the_training_seed():
    starts = []
    for seed in (0, 1):
        env = Hookless(noise=0.5)
        env.set_seed(seed)
        me.evaluate(env, None, 1, seed=7)
        starts.append(env.reset()["agents", "observation"])
    assert (starts[0] != starts[1]).all()


class Drifting(ScriptedGame):
    """Its seed does not fix its start, which it shows, or its prize, which it pays at the end."""

    def __init__(self, shows=True, holds=None):
        super().__init__()
        self.shows, self.holds = shows, holds

    def reset(self, seed=None, options=None):
        self.prize = [{"worth": random.SystemRandom().randrange(2**20)}]
        self.start = self.prize[0]["worth"] * self.shows
        return super().reset(seed, options)

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, 0 if self.agents else self.prize[0]["worth"]), *rest


@pytest.mark.parametrize("shows", [True, False])
@pytest.mark.filterwarnings("error")
def test_a_game_that_does_not_replay_keeps_its_open_episodes(shows):
    games = [Drifting(shows, torch.ones(2)) for _ in range(2)]
    env = me.TransformedEnv(me.SerialEnv(2, [lambda game=game: PettingZooEnv(game) for game in games]), me.RewardSum())
    with me.Collector(env, None, frames_per_batch=4) as collector:
        next(collector)
        prizes = [game.prize[0]["worth"] for game in games]
        assert me.evaluate(env, None, 4)["length"].tolist() == [4] * 4
        assert next(collector)["next", "agents", "episode_reward"][:, -1, 0, 0].tolist() == prizes


def test_one_that_cannot_be_copied_either_is_refused_while_a_collector_plays_it():
    env = PettingZooEnv(game := Drifting(holds=object()))
    with me.Collector(env, None, frames_per_batch=2) as collector:
        next(collector)
        prize = game.prize[0]["worth"]
        with pytest.raises(RuntimeError, match="open episodes.*different starts.*second env"):
            me.evaluate(env, None, 2)
        assert next(collector)["next", "agents", "reward"][-1, 0].item() == prize
    assert me.evaluate(env, None, 2)["length"].tolist() == [4, 4]


def test_an_endless_episode_is_an_error_but_only_where_it_counts():
    env = Arena((2,), limit=[3, 10**9])
    with pytest.raises(RuntimeError, match="env 1 has not ended after max_steps=3.*StepCounter.*respawn"):
        me.evaluate(env, None, 2, max_steps=3)
    assert me.evaluate(env, None, 1, max_steps=3)["length"].tolist() == [3]


def test_the_progress_bar_counts_episodes(capsys):
    me.evaluate(arena, None, 3)
    assert capsys.readouterr().err == ""
    me.evaluate(arena, None, 3, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_only_an_env_that_evaluate_built_is_closed():
    env = arena()
    me.evaluate(env, None, 1)
    assert not env.is_closed
    me.evaluate(lambda: env, None, 1)
    assert env.is_closed


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"episodes": 0}, ValueError, "episodes must be"),
        ({"episodes": 10**14}, MemoryError, "episodes needs"),
        ({"max_steps": 2.5}, ValueError, "max_steps must be"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"policy": 5}, TypeError, "must be callable"),
        ({"env": 5}, TypeError, "Expected an EnvBase"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        me.evaluate(**{"env": arena(), **options})


def test_running_statistics_stand_still_and_move_on_afterwards():
    def watching(td):
        seen.append(td["agents", "observation"].flatten().tolist())
        return env.rand_action(td)

    seen, env, twin = [], *(me.TransformedEnv(Arena((1,), lives=(99,)), me.ObservationNorm()) for _ in range(2))
    env.rollout(3), twin.rollout(3)
    me.evaluate(env, watching, 2)
    assert seen[:4] == seen[4:]
    assert env.rollout(4)["agents", "observation"].equal(twin.rollout(4)["agents", "observation"])


def test_an_episode_that_is_lost_with_its_worker_is_played_again(tmp_path):
    env = me.ParallelEnv(1, lambda: Unreliable("die", 7, tmp_path / "flag"), restart=True)
    with env, pytest.warns(RuntimeWarning, match="being restarted"):
        assert me.evaluate(env, None, 6)["length"].tolist() == [5] * 6


def test_statistics_stand_still_in_an_env_that_is_built_for_the_evaluation():
    seen = set()

    class Watcher(me.Transform):
        def on_step(self, td):
            seen.add(self.learning)

    me.evaluate(lambda: me.TransformedEnv(Arena(), Watcher()), episodes=1)
    assert seen == {False}


class Costly(Arena):
    """Has a second reward and a second observation, neither of the usual name."""

    def __init__(self):
        super().__init__(lives=(99, 99))
        self.observation_spec["radar"], self.reward_spec["cost"] = me.Unbounded((1,)), me.Unbounded((1,))

    def _reset(self, tensordict):
        return super()._reset(tensordict).set("radar", self.clock)

    def _step(self, tensordict):
        return super()._step(tensordict).set("radar", self.clock).set("cost", torch.full((1,), 3.0))


@pytest.mark.filterwarnings("error")
def test_observations_and_rewards_are_told_apart_by_the_specs():
    def policy(td):
        return td.set(("agents", "action"), torch.zeros(2, dtype=torch.int64))

    training = me.TransformedEnv(Costly(), me.ObservationNorm(["radar"]), me.RewardNorm(keys=["cost"]))
    with me.Collector(training, policy, frames_per_batch=8) as collector:
        next(collector)
        scores = me.evaluate(me.TransformedEnv(Costly(), me.RewardNorm(keys=["cost"])), policy, episodes=1)
        assert scores["cost_return"].item() == 12
        with pytest.raises(ValueError, match=r"scale \('radar',\), and the env has no norm"):
            me.evaluate(Costly(), policy, statistics=collector.statistics())


def test_statistics_that_the_env_would_not_use_are_refused():
    collector = me.Collector(me.TransformedEnv(Arena((2,)), me.ObservationNorm(), me.RewardNorm()), frames_per_batch=4)
    next(collector)
    with pytest.raises(ValueError, match=r"scale \('agents', 'observation'\), and the env has no norm"):
        me.evaluate(Arena(), statistics=collector.statistics())
    # Reward scaling is rightly left out.
    assert len(me.evaluate(me.TransformedEnv(Arena(), me.ObservationNorm()), statistics=collector.statistics())) == 10


class ShowReward(me.Transform):
    """Shows each agent its last reward, and then halves that."""

    def setup(self, specs):
        specs.observation_spec["agents", "last_reward"] = me.Unbounded(specs.reward_spec["agents", "reward"].shape)

    def on_reset(self, td, masks):
        td["agents", "last_reward"] = torch.zeros(*td["agents"].shape, 1)

    def on_step(self, td):
        td["agents", "last_reward"] = td["agents", "reward"].clone()
        td["agents", "reward"] /= 2


def normalized(*after, batch_size=()):
    return me.TransformedEnv(Arena(batch_size, limit=5, respawn=False), me.RewardSum(), me.RewardNorm(), *after)


@pytest.mark.parametrize(
    "build",
    [
        lambda: normalized(me.TeamReward()),
        lambda: normalized(me.RewardNorm(0.5), me.TeamReward(), me.RewardNorm(keys=["reward"]), batch_size=(2, 2)),
        lambda: me.TransformedEnv(normalized(ShowReward()), me.TeamReward()),
        lambda: me.SerialEnv(2, lambda: normalized(me.TeamReward(), batch_size=(2,))),
        pytest.param(lambda: me.TransformedEnv(me.ParallelEnv(2, normalized), me.TeamReward()), marks=pytest.mark.slow),
    ],
)
def test_a_training_env_with_a_reward_norm_gives_the_games_return(build):
    with build() as env, build() as twin:
        ours, theirs = (me.Collector(each, still, frames_per_batch=12) for each in (env, twin))
        next(ours), next(theirs)
        scores = me.evaluate(env, still, episodes=5)
        assert_same(next(ours)["next"], next(theirs)["next"])
    assert scores["agents", "return"].squeeze(-1).tolist() == [[2, 5]] * 5
    assert scores["return"].flatten().tolist() == [7] * 5
    assert scores["final", "agents", "reward"].squeeze(-1).tolist() == [[0, 1]] * 5


@pytest.mark.parametrize("order", [1, -1])
def test_a_fixed_reward_scale_counts_on_either_side_of_a_norm(order):
    env = me.TransformedEnv(Arena(limit=5, respawn=False), *[me.RewardScale(-2), me.RewardNorm()][::order])
    env.rollout(5)
    assert me.evaluate(env, episodes=1)["agents", "return"].flatten().tolist() == [-4, -10]


def test_a_policy_that_sees_rewards_sees_them_normalized_as_in_training():
    def policy(td):
        seen.append(td["agents", "last_reward"][1].item())
        return still(td)

    seen, env = [], normalized(ShowReward())
    env.rollout(5)
    me.evaluate(env, policy, episodes=1)
    std = env.transforms[1].statistics()["agents", "reward"]["var"].sqrt().item()
    assert seen == pytest.approx([0, *[1 / std] * 4]) and abs(std - 1) > 0.1


def test_a_reward_that_a_users_transform_makes_from_normalized_ones_is_refused():
    class Total(me.Transform):
        def setup(self, specs):
            specs.reward_spec["reward"] = me.Unbounded(1)

        def on_step(self, td):
            td["reward"] = td["agents", "reward"].sum(0)

    with pytest.raises(ValueError, match="what 'reward' would be without RewardNorm"):
        me.evaluate(normalized(Total()), episodes=1)
    env = me.TransformedEnv(Arena(limit=5, respawn=False), Total(), me.RewardNorm())
    assert me.evaluate(env, episodes=1)["return"].item() == 7


@pytest.mark.slow
def test_a_replaced_worker_goes_on_giving_the_games_return(tmp_path):
    def build():
        return me.TransformedEnv(Unreliable("die", 7, tmp_path / "flag"), me.RewardNorm())

    with me.ParallelEnv(2, build, num_workers=2, restart=True) as env, pytest.warns(RuntimeWarning, match="restarted"):
        scores = me.evaluate(env, None, 6)
    assert scores["agents", "return"].equal(
        me.evaluate(Unreliable("die", 7, tmp_path / "flag"), None, 6)["agents", "return"]
    )


def test_episode_stats_has_the_games_return_from_a_reward_sum_before_the_norm():
    ended = me.learn.EpisodeStats().update(normalized().rollout(5))
    assert ended["final", "agents", "episode_reward"].flatten().tolist() == [2, 5]


@pytest.mark.parametrize("in_copies", [False, True])
def test_a_norm_that_has_seen_nothing_is_refused_before_the_env_changes(in_copies, tmp_path):
    def build():
        return me.TransformedEnv(Arena(), me.ObservationNorm())

    env = me.SerialEnv(2, build) if in_copies else build()
    with me.Collector(build(), still, frames_per_batch=4):  # It has no data either.
        for play in (me.evaluate, lambda *given: me.record(*given, tmp_path / "clip.gif")):
            with pytest.raises(ValueError, match=r"statistics=collector\.statistics\(\).*statistics=False"):
                play(env, still)
    assert len(me.evaluate(env, None, episodes=1)) == 1  # Random play reads no observation.


@pytest.mark.parametrize("in_copies", [False, True])
def test_a_reset_alone_gives_a_norm_no_statistics(in_copies):
    def build(**options):
        return me.TransformedEnv(Arena(), me.ObservationNorm(**options))

    env, seen = me.SerialEnv(2, build) if in_copies else build(), ("final", "agents", "observation")
    env.reset()  # As when a lazy network is built before its weights are loaded.
    with pytest.raises(ValueError, match="no data beyond a reset"):
        me.evaluate(env, still)
    with me.Collector(build(), still, frames_per_batch=8) as collector:
        next(collector)
        expected = me.evaluate(env, still, 1, statistics=collector.statistics())[seen]
        assert me.evaluate(env, still, 1)[seen].equal(expected)

    shape = env.observation_spec["agents", "observation"].shape[-1:]
    given = {("agents", "observation"): {"count": 1, "mean": torch.zeros(shape), "var": torch.ones(shape)}}
    frozen = build(statistics=given, frozen=True, clip=None)
    frozen.reset()
    torch.testing.assert_close(me.evaluate(frozen, still, 1)[seen], me.evaluate(Arena(), still, 1)[seen])


@pytest.mark.parametrize("steps", [0, 4])
def test_statistics_false_leaves_observations_unscaled(steps):
    env = me.TransformedEnv(Arena(), norm := me.ObservationNorm(clip=None))
    if steps:
        env.rollout(steps)
    before, seen = norm.statistics(), ("final", "agents", "observation")
    torch.testing.assert_close(me.evaluate(env, still, 1, statistics=False)[seen], me.evaluate(Arena(), still, 1)[seen])
    torch.testing.assert_close(norm.statistics(), before)
