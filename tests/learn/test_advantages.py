import itertools
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from marl_envs.learn import gae, split_chunks, split_episodes


def row(reward=0.0, *, mask=True, next_mask=None, end="", dead=False, init=False, back=False, value=0.0, after=0.0):
    """One agent's frame. `end` holds "term", "trunc" or both."""
    return {
        "mask": mask,
        "done": [dead],
        "is_init": [init],
        "state_value": [value],
        ("next", "mask"): not end if next_mask is None else next_mask,
        ("next", "reward"): [reward],
        ("next", "done"): [bool(end)],
        ("next", "terminated"): ["term" in end],
        ("next", "is_init"): [back],
        ("next", "state_value"): [after],
    }


def as_batch(agents, envs=(), group=("agents",)):
    """Lay out the agents' lists of rows, env by env, as a batch `[*envs, T]`."""
    steps, n = len(agents[0]), len(agents) // math.prod(envs)
    now, after = TensorDict(batch_size=[*envs, steps, n]), TensorDict(batch_size=[*envs, steps, n])
    for key in agents[0][0]:
        leaf = torch.tensor([[frame[key] for frame in rows] for rows in agents])
        leaf = leaf.reshape(*envs, n, *leaf.shape[1:]).transpose(len(envs), len(envs) + 1)
        (now if isinstance(key, str) else after)[key if isinstance(key, str) else key[1]] = leaf
    return TensorDict({group: now, ("next", *group): after}, batch_size=[*envs, steps])


def results(rows, gamma=0.5, lmbda=1.0):
    agents = gae(as_batch([rows]), "agents", gamma=gamma, lmbda=lmbda)["agents"]
    return agents["advantage"].flatten().tolist(), agents["value_target"].flatten().tolist()


def test_the_loser_of_tic_tac_toe_is_charged_on_its_own_moves():
    def player(seat, payout):
        rows = [row(mask=t % 2 == seat, next_mask=t % 2 != seat) for t in range(4)]
        return [*rows, row(payout, mask=seat == 0, end="term")]

    agents = gae(as_batch([player(0, 1.0), player(1, -1.0)]), "agents", gamma=0.9, lmbda=1.0)["agents"]
    assert agents["advantage"][:, 0, 0].tolist() == pytest.approx([0.81, 0, 0.9, 0, 1])
    assert agents["advantage"][:, 1, 0].tolist() == pytest.approx([0, -0.9, 0, -1, 0])
    assert agents["value_target"][:, 1, 0].tolist() == pytest.approx([-0.81, -0.9, -0.9, -1, -1])


@pytest.mark.parametrize(("end", "target"), [("term", 1), ("trunc", 5), ("term trunc", 1)])
def test_only_a_pure_truncation_bootstraps_and_no_end_is_crossed(end, target):
    assert results([row(1.0, end=end, after=8.0), row(100.0, init=True)])[1] == [target, 100]


def test_a_perfect_critic_gives_the_same_targets_wherever_the_batch_ends():
    moves, rewards = [True, False, False, True, True, False, False], [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0]
    returns = [39.0, 38.0, 36.0, 64.0, 112.0, 96.0, 64.0]
    rows = [row(rewards[t], mask=moves[t], next_mask=moves[t + 1], after=returns[t + 1]) for t in range(6)]
    rows.append(row(64.0, mask=False, end="term"))
    for steps in range(1, 8):
        assert results(rows[:steps], lmbda=0.25)[1] == returns[:steps]


def test_nothing_is_read_from_a_dead_agent_and_its_next_life_is_its_own():
    nan = math.nan
    rows = [
        row(1.0, end="term", after=nan),
        row(nan, mask=False, dead=True, end="term", value=nan, after=nan),
        row(mask=False, dead=True, back=True, value=nan, after=7.0),
        row(3.0, init=True, value=7.0, after=2.0),
    ]
    assert results(rows) == ([1, 0, 0, -3], [1, 0, 0, 4])


def test_a_reset_that_no_flag_announced_is_not_crossed():
    assert results([row(1.0, after=4.0), row(100.0, init=True)])[1] == [3, 100]
    assert results([row(1.0, back=True, after=4.0), row(100.0, init=True)])[1] == [1, 100]
    batch = as_batch([[row(1.0, after=4.0), row(100.0)]])
    batch["collector", "traj_ids"] = torch.tensor([3, 9])
    assert gae(batch, "agents", gamma=0.5)["agents", "value_target"].flatten().tolist() == [3, 100]


@pytest.mark.parametrize(("end", "targets"), [("trunc", [3, 6, 100]), ("term", [0.5, -1, 100])])
def test_a_step_that_never_ran_teaches_nothing_but_a_lost_game_does(end, targets):
    batch = as_batch([[row(1.0, after=4.0), row(-1.0, end=end, value=6.0, after=8.0), row(100.0, init=True)]])
    batch["next", "lost"] = torch.tensor([[False], [True], [False]])
    agents = gae(batch, "agents", gamma=0.5, lmbda=1)["agents"]
    assert agents["value_target"].flatten().tolist() == targets
    assert agents["advantage"][1].item() == targets[1] - 6


def random_life(rng, steps, gamma, lmbda):
    """Invent one agent's rows from a list of whole lives, and work out each life's targets by the definition."""
    rows, targets = [], []
    while len(rows) < steps:
        length, end = rng.randint(1, 7), rng.choice(["term", "trunc", "term trunc"])
        if length > steps - len(rows):
            length, end = steps - len(rows), ""
        activity, joins = rng.choice([1.0, 0.5, 0.2]), rng.choice([0, 0, 2])
        moves = [t >= joins and rng.random() < activity for t in range(length + 1)]
        moves[-1] &= not end
        rewards, values = ([rng.uniform(-2, 2) for _ in range(length + 1)] for _ in range(2))
        for t in range(length):
            flags = {"mask": moves[t], "next_mask": moves[t + 1], "end": end * (t == length - 1), "init": t == 0}
            rows.append(row(rewards[t], value=values[t], after=values[t + 1], **flags))
            # The lambda-return is the weighted mean of the k-move returns, the longest taking the remaining weight.
            stops = [s for s in range(t + 1, length) if moves[s]] + [length]
            returns = []
            for k, stop in enumerate(stops):
                paid = sum(gamma ** sum(moves[t + 1 : s + 1]) * rewards[s] for s in range(t, stop))
                still_waiting = not moves[stop] and not end
                last = 0 if stop == length and "term" in end else values[stop]
                returns.append(paid + gamma ** (k + 1 - still_waiting) * last)
            weights = [(1 - lmbda) * lmbda**k for k in range(len(stops) - 1)] + [lmbda ** (len(stops) - 1)]
            targets.append(sum(w * g for w, g in zip(weights, returns, strict=True)))
        dead, comes_back = rng.choice([0, 0, 1, 3]), rng.random() < 0.5
        for t in range(dead):
            back = comes_back and t == dead - 1
            rows.append(row(mask=False, dead=True, end="" if back else end, back=back, value=9.0, after=9.0))
            targets.append(0.0)
    return rows[:steps], targets[:steps]


@settings(max_examples=150, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    envs=st.sampled_from([(), (1,), (3,), (2, 2)]),
    n=st.integers(1, 3),
    steps=st.integers(1, 14),
    gamma=st.floats(0, 1),
    lmbda=st.floats(0, 1),
    group=st.sampled_from([("agents",), ("red", "scouts")]),
)
def test_agrees_with_the_definition(seed, envs, n, steps, gamma, lmbda, group):
    rng = random.Random(seed)
    agents, targets = zip(*(random_life(rng, steps, gamma, lmbda) for _ in range(math.prod(envs) * n)), strict=True)
    batch = as_batch(agents, envs, group)
    before = batch.clone()
    out = gae(batch, group, gamma=gamma, lmbda=lmbda)[group]
    expected = torch.tensor(targets, dtype=torch.float32).reshape(*envs, n, steps).transpose(-1, -2).unsqueeze(-1)
    torch.testing.assert_close(out["value_target"], expected, atol=1e-4, rtol=0)
    advantage = (expected - out["state_value"]) * out["mask"].unsqueeze(-1)
    torch.testing.assert_close(out["advantage"], advantage, atol=1e-4, rtol=0)
    assert (batch.exclude((*group, "advantage"), (*group, "value_target")) == before).all()


def single_agent(shape=(4, 30)):
    rng = torch.Generator().manual_seed(0)
    value, after, reward = torch.randn(3, *shape, 1, generator=rng)
    terminated, truncated = torch.rand(2, *shape, 1, generator=rng) < 0.1
    done = terminated | truncated
    after[..., :-1, :] = torch.where(done[..., :-1, :], after[..., :-1, :], value[..., 1:, :])
    following = {"state_value": after, "reward": reward, "done": done, "terminated": terminated}
    return TensorDict({"state_value": value, "next": following}, batch_size=shape)


@pytest.mark.parametrize("agents", [None, 3])
def test_agrees_with_torchrl_where_nobody_dies_or_waits(agents):
    from torchrl.objectives.value import GAE

    batch, group = single_agent(), ()
    theirs = GAE(gamma=0.9, lmbda=0.8, value_network=None)
    if agents:
        group, stacked = ("agents",), single_agent((4, agents, 30)).transpose(1, 2).contiguous()
        batch = TensorDict({group: stacked.exclude("next"), "next": {group: stacked["next"]}}, batch_size=[4, 30])
        names = ["reward", "done", "terminated", "advantage", "value_target"]
        theirs.set_keys(value=(*group, "state_value"), **{name: (*group, name) for name in names})
    expected, got = theirs(batch.clone()), gae(batch, group, gamma=0.9, lmbda=0.8)
    for name in ("advantage", "value_target"):
        torch.testing.assert_close(got[*group, name], expected[*group, name])


def test_padded_episodes_get_the_targets_of_the_batch_they_came_from():
    batch = single_agent()
    episodes = gae(split_episodes(batch))
    real = episodes["collector", "mask"]
    torch.testing.assert_close(episodes["value_target"][real], gae(batch.clone())["value_target"].flatten(0, 1))
    assert not episodes["value_target"][~real].any()
    padded = gae(split_chunks(batch, 32))
    torch.testing.assert_close(padded["advantage"][:, :30], gae(batch)["advantage"])


def test_the_reward_comes_from_the_nearest_level_and_skips_the_dead():
    group = ("red", "scouts")
    # As many envs as steps as agents, so that a swapped axis would go unrefused.
    agents = [[row(), row()], [row(end="term"), row(mask=False, dead=True, end="term")]] * 2
    batch = as_batch(agents, (2,), group).exclude(("next", *group, "reward"))
    batch["next", "reward"] = torch.tensor([[1.0, 2.0], [4.0, 8.0]]).unsqueeze(-1)
    expected = torch.tensor([[[2.0, 1], [2, 0]], [[8, 4], [8, 0]]]).unsqueeze(-1)
    assert torch.equal(gae(batch, group, gamma=0.5, lmbda=1)[*group, "value_target"], expected)
    batch["next", "red", "reward"] = -batch["next", "reward"]
    assert torch.equal(gae(batch, group, gamma=0.5, lmbda=1)[*group, "value_target"], -expected)


def test_an_end_above_counts_for_agents_with_no_cause_of_their_own():
    batch = as_batch([[row(1.0, after=8.0), row(9.0)], [row(1.0, end="trunc", after=8.0), row(9.0)]])
    batch["next", "done"] = batch["next", "terminated"] = torch.tensor([[True], [False]])
    assert gae(batch, "agents", gamma=0.5)["agents", "value_target"][0].flatten().tolist() == [1, 5]


def test_results_carry_no_gradient_and_keep_double_precision():
    batch = single_agent().apply(lambda leaf: leaf.double().requires_grad_() if leaf.is_floating_point() else leaf)
    advantage = gae(batch)["advantage"]
    assert advantage.dtype == torch.float64 and not advantage.requires_grad


@pytest.mark.parametrize(
    "key", [("agents", "state_value")] + [("next", "agents", k) for k in ("state_value", "reward", "done", "mask")]
)
def test_a_missing_key_is_named(key):
    with pytest.raises(KeyError) as error:
        gae(as_batch([[row()]]).exclude(key), "agents")
    assert str(key) in str(error.value)


def test_done_alone_is_not_enough():
    with pytest.raises(KeyError, match="terminated.*time limit"):
        gae(single_agent().exclude(("next", "terminated")))


@pytest.mark.parametrize(
    "key",
    [
        *itertools.product(["agents"], ["state_value", "done", "is_init", "mask"]),
        *itertools.product(["next"], ["agents"], ["state_value", "reward", "done", "terminated", "mask"]),
    ],
)
def test_a_shape_that_would_broadcast_is_refused(key):
    batch = as_batch([[row(), row()]] * 4, (2,))
    batch[key] = batch[key].unsqueeze(-1) if key[-1] == "mask" else batch[key].squeeze(-1)
    with pytest.raises(ValueError, match=f"{key[-1]}'.* must have shape"):
        gae(batch, "agents")


def test_other_bad_input_is_refused():
    batch = as_batch([[row(), row()]] * 2, (2,))
    with pytest.raises(KeyError, match="no group.*'agents'"):
        gae(batch, "agent")
    with pytest.raises(ValueError, match="lmbda must lie between 0 and 1, got 95"):
        gae(batch, "agents", lmbda=95)
    with pytest.raises(ValueError, match="time last"):
        gae(batch.clone().refine_names("time", None), "agents")
    with pytest.raises(ValueError, match="time last"):
        gae(batch[0, 0], "agents")
    batch["agents", "mask"] = batch["agents", "mask"].float()
    with pytest.raises(TypeError, match="must be bool"):
        gae(batch, "agents")


@pytest.mark.slow
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("key", [("next", "reward"), ("next", "state_value"), "state_value"])
def test_a_nan_or_an_infinity_stays_in_its_episode(key, bad):
    clean = gae(single_agent((4, 37)))
    done = clean["next", "done"].long()
    episode = done.cumsum(1) - done
    for step in range(37):
        batch = single_agent((4, 37))
        batch[key][:, step] = bad
        others = episode != episode[:, step : step + 1]
        for name in ("advantage", "value_target"):
            assert torch.equal(gae(batch)[name][others], clean[name][others])
        if key == ("next", "reward"):
            assert not batch["advantage"][:, : step + 1][~others[:, : step + 1]].isfinite().any()


def test_a_long_episode_is_summed_to_single_precision():
    batch = single_agent((2, 3001))
    batch["next", "done"] = batch["next", "terminated"] = torch.zeros(2, 3001, 1, dtype=torch.bool)
    exact = (batch["next", "reward"].double().flip(1).cumsum(1).flip(1) + batch["next", "state_value"][:, -1:]).float()
    torch.testing.assert_close(gae(batch, gamma=1, lmbda=1)["value_target"], exact, atol=3e-5, rtol=0)


@pytest.mark.parametrize("level", [("agents",), ()])
def test_each_component_of_a_vector_reward_is_estimated_by_itself(level):
    rng = random.Random(0)
    batch = as_batch([random_life(rng, 3, 0.9, 0.8)[0] for _ in range(9)], (3,)).exclude(("next", "agents", "reward"))
    keys = [("agents", "state_value"), ("next", "agents", "state_value"), ("next", *level, "reward")]
    for key in keys:
        batch[key] = torch.randn([3] * (2 + len(key) - (key[0] == "next")), generator=torch.manual_seed(len(key)))
    gae(batch, "agents")
    for k in range(3):
        alone = gae(batch.clone().update({key: batch[key][..., k : k + 1] for key in keys}), "agents")
        for name in ("advantage", "value_target"):
            assert torch.equal(batch["agents", name][..., k : k + 1], alone["agents", name])
    with pytest.raises(ValueError, match="reward'.* must have shape.*each component"):
        gae(batch.update({key: batch[key][..., :1] for key in keys[:2]}), "agents")


def team_batch(team=(), end="term", after=0.0):
    """Three agents earn 1 a step for four steps, and the first dies on the second."""
    lives = [row(1.0)] * 3 + [row(1.0, end=end, after=after)]
    dies = [row(1.0), row(1.0, end="term")] + [row(mask=False, dead=True, end="term", after=after)] * 2
    batch = as_batch([dies, lives, lives], group=(*team, "agents"))
    last = torch.tensor([[False], [False], [False], [True]])
    batch["next", *team, "reward"] = batch["next", *team, "agents", "reward"].sum(-2)
    batch["next", *team, "done"], batch["next", *team, "terminated"] = last, last & (end == "term")
    return batch


def first_agent(batch, group="agents", lmbda=1, **options):
    agents = gae(batch, group, gamma=0.5, lmbda=lmbda, **options)[group]
    return [agents[name][..., 0, 0].tolist() for name in ("advantage", "value_target")]


@pytest.mark.parametrize("team", [(), ("red",)])
def test_a_dead_agent_is_credited_with_what_its_team_earns(team):
    batch, group = team_batch(team), (*team, "agents")
    assert batch["next", *team, "reward"].flatten().tolist() == [3, 3, 2, 2]
    assert first_agent(batch, group) == [[1.5, 1, 0, 0]] * 2
    assert first_agent(batch, group, team=team and "red") == [[5.25, 4.5, 0, 0], [5.25, 4.5, 3, 2]]
    assert batch[*group, "advantage"][:, 1, 0].tolist() == [5.25, 4.5, 3, 2]
    unmasked = batch.exclude((*group, "mask"), ("next", *group, "mask"))
    assert first_agent(unmasked, group, team=team) == [[5.25, 4.5, 0, 0], [5.25, 4.5, 3, 2]]


def test_the_teams_truncation_bootstraps_for_the_dead_too():
    assert first_agent(team_batch(end="trunc", after=16.0), team=())[1] == [6.25, 6.5, 7, 10]


def test_a_perfect_team_critic_gives_the_same_targets_wherever_the_batch_ends():
    batch = team_batch()
    batch["next", "agents", "state_value"] = torch.tensor([4.5, 3, 2, 99]).view(4, 1, 1).repeat(1, 3, 1)
    for start, stop in itertools.combinations(range(5), 2):
        assert first_agent(batch[start:stop].clone(), lmbda=0.5, team=())[1] == [5.25, 4.5, 3, 2][start:stop]


def test_team_returns_cross_neither_episodes_nor_padding():
    batch = torch.cat([team_batch(), team_batch()[2:]])
    assert first_agent(batch, team=())[1] == [5.25, 4.5, 3, 2, 3, 2]
    assert first_agent(split_episodes(batch), team=())[1] == [[5.25, 4.5, 3, 2], [3, 2, 0, 0]]


def test_a_team_that_has_ended_earns_nothing_while_the_root_plays_on():
    batch = torch.cat([team_batch(("red",)), team_batch(("red",))[3:]])
    batch["red", "done"] = torch.arange(5).unsqueeze(-1) == 4
    assert first_agent(batch, ("red", "agents"), team="red")[1] == [5.25, 4.5, 3, 2, 0]


def test_a_teammate_that_waits_is_discounted_by_its_moves_and_a_dead_one_by_steps():
    rows = [row(next_mask=False), row(mask=False, next_mask=True), row(end="term")]
    batch = as_batch([[*rows, row(mask=False, dead=True, end="term")]])
    batch["next", "reward"] = torch.tensor([[1.0], [2], [4], [8]])
    batch["next", "done"] = batch["next", "terminated"] = batch["next", "reward"] == 8
    assert first_agent(batch, team=()) == [[7, 0, 8, 0], [7, 6, 8, 8]]


def test_a_respawn_does_not_end_a_team_return():
    batch = as_batch([[row(end="term"), row(init=True, end="term")]])
    batch["next", "reward"] = torch.tensor([[1.0], [8]])
    batch["next", "done"] = batch["next", "terminated"] = batch["next", "reward"] == 8
    assert first_agent(batch, team=()) == [[5, 8]] * 2


def test_a_payout_after_death_is_credited_with_late_rewards():
    batch = team_batch()
    batch["next", "agents", "reward"][3, 0] = 16
    assert first_agent(batch) == [[3.5, 5, 0, 0]] * 2
    assert first_agent(batch, late_rewards=True) == [[3.5, 5, 0, 0], [3.5, 5, 8, 16]]


def gone(reward=0.0, end="term", **flags):
    return row(reward, mask=False, dead=True, end=end, value=math.nan, after=math.nan, **flags)


@pytest.mark.parametrize("end", ["term", "trunc"])
@pytest.mark.parametrize("lmbda", [0, 0.5, 1])
def test_a_late_payout_goes_to_the_last_move_without_the_critic(end, lmbda):
    rows = [row(end=end, after=100.0), gone(end=end), gone(5.0, end), gone(end=end)]
    assert results(rows, gamma=1, lmbda=lmbda) == ([5, 0, 0, 0], [5, 0, 0, 0])


def test_a_late_payout_stays_in_its_life_and_its_env():
    rows = [gone(64.0), row(1.0, end="term", init=True), gone(2.0), gone(4.0), gone(8.0, "", back=True)]
    rows += [row(1.0, end="term", init=True)]
    assert results(rows)[1] == [0, 3, 0, 0, 0, 1]
    batch = as_batch([[row(1.0, end="term"), gone(2.0), gone(4.0), gone(8.0)]])
    batch["collector", "traj_ids"] = torch.tensor([0, 0, 0, 1])
    assert first_agent(batch)[1] == [3, 0, 0, 0]
    batch["collector", "mask"] = torch.tensor([True, True, False, False])
    assert first_agent(batch)[1] == [2, 0, 0, 0]


@pytest.mark.parametrize("seed", range(10))
def test_late_payouts_equal_a_discounted_reward_on_the_last_row_of_the_life(seed):
    rng, paid, folded = random.Random(seed), [], []
    for _ in range(6):
        rows = random_life(rng, 25, 0.5, 0.8)[0]
        paid.append(rows), folded.append(plain := [dict(each) for each in rows])
        for t, each in enumerate(rows):
            if not each["done"][0]:
                last = t
            elif not each["next", "is_init"][0] and rng.random() < 0.5:
                each["next", "reward"] = [3.0]
                plain[last]["next", "reward"] = [plain[last]["next", "reward"][0] + 3 * 0.5 ** (t - last)]
                plain[last]["next", "terminated"] = [True]
    assert paid != folded
    got, expected = (gae(as_batch(each, (2,)), "agents", gamma=0.5, lmbda=0.8)["agents"] for each in (paid, folded))
    for name in ("advantage", "value_target"):
        torch.testing.assert_close(got[name], expected[name])


def test_each_component_of_a_late_payout_is_credited_by_itself():
    batch = as_batch([[row(end="trunc", after=8.0), gone(end="trunc")]])
    for key in (("agents", "state_value"), ("next", "agents", "state_value")):
        batch[key] = batch[key].repeat(1, 1, 2)
    batch["next", "agents", "reward"] = torch.tensor([[[0.0, 0]], [[0, 2]]])
    assert gae(batch, "agents", gamma=0.5)["agents", "value_target"].flatten().tolist() == [4, 1, 0, 0]


def test_a_team_must_hold_the_group_and_have_a_reward():
    with pytest.raises(KeyError, match="team=.'blue',. does not hold"):
        gae(team_batch(("red",)), ("red", "agents"), team="blue")
    with pytest.raises(KeyError, match="'next', 'reward'.*TeamReward"):
        gae(team_batch(("red",)), ("red", "agents"), team=())
